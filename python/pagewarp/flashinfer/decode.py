"""`flashinfer.decode`: attention for requests that all have the same few queries."""

from __future__ import annotations

import functools
from typing import Any

import torch

from pagewarp.flashinfer import _common, _failed_plan, _restated
from pagewarp.flashinfer._batch import Batch
from pagewarp.flashinfer._common import APPROXIMATE, Cache, DType, Scale
from pagewarp.flashinfer._mla_plan_free import (
    trtllm_batch_decode_with_kv_cache_mla,
    xqa_batch_decode_with_kv_cache_mla,
)
from pagewarp.flashinfer._plan_free import (
    trtllm_batch_decode_with_kv_cache,
    xqa_batch_decode_with_kv_cache,
)
from pagewarp.flashinfer._plans import Shape
from pagewarp.flashinfer._single import single_decode_with_kv_cache
from pagewarp.flashinfer._wrapper import VARIANTS, Wrapper

# Engines import these two from here.
from pagewarp.flashinfer.page import get_seq_lens
from pagewarp.flashinfer.utils import _get_range_buf

__all__ = [
    "BatchDecodeWithAttentionSinkWrapper",
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "_get_range_buf",
    "fast_decode_plan",
    "get_seq_lens",
    "single_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache_mla",
    "xqa_batch_decode_with_kv_cache",
    "xqa_batch_decode_with_kv_cache_mla",
]


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    """Decoding over a paged cache. It runs on the device of `float_workspace_buffer`."""

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: torch.Tensor | None = None,
        paged_kv_indices_buffer: torch.Tensor | None = None,
        paged_kv_last_page_len_buffer: torch.Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, batch_invariant)
        _common.refuse(self._name, VARIANTS, jit_args=jit_args, jit_kwargs=jit_kwargs or None)
        if use_cuda_graph:
            self._check_buffers(
                {
                    "paged_kv_indptr_buffer": paged_kv_indptr_buffer,
                    "paged_kv_indices_buffer": paged_kv_indices_buffer,
                    "paged_kv_last_page_len_buffer": paged_kv_last_page_len_buffer,
                }
            )
        self._backend, self._use_tensor_cores = backend, use_tensor_cores
        self._paged_kv_indptr_buf: Any = paged_kv_indptr_buffer
        self._paged_kv_indices_buf: Any = paged_kv_indices_buffer
        self._paged_kv_last_page_len_buf: Any = paged_kv_last_page_len_buffer
        self._qo_indptr_buf: Any = None
        self._queries = (0, 0)  # The requests of `_qo_indptr_buf`, and the queries of each.

    @property
    def use_tensor_cores(self) -> bool:
        return self._use_tensor_cores

    @property
    def resolved_backend(self) -> str:
        return "pagewarp"

    @_failed_plan.recorded
    def plan(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        last_page_len: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        data_type: DType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: torch.Tensor | None = None,
        seq_lens: torch.Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Schedules one step's batch for every layer. Index tensors may be on the CPU."""
        if v_sf_swizzled:
            _common.unsupported(self._plan_name, "v_sf_swizzled", _common.NVFP4)
        if 0 < window_right < q_len_per_req - 1:
            _common.unsupported(
                self._plan_name, "window_right", "a query sees all later keys or none"
            )
        sizes = num_qo_heads, num_kv_heads, head_dim, head_dim, page_size
        dtypes = q_data_type or data_type or "float16", kv_data_type or data_type, o_data_type
        shape = self._shape(sizes, dtypes, fixed_split_size, disable_split_kv)
        if seq_lens is not None or block_tables is not None:
            given = Batch(indptr, indptr, indices, last_page_len)
            _restated.check_keys(
                self._plan_name, self._backend, given, page_size, seq_lens, block_tables
            )
        causal = window_right == 0 if is_causal is None else is_causal
        self._set_scores(
            causal,
            pos_encoding_mode,
            window_left,
            logits_soft_cap,
            sm_scale,
            rope_scale,
            rope_theta,
        )
        self._place_pages(indptr, indices, last_page_len)
        self._schedule_decode(shape, q_len_per_req)
        self._use_token_head_sf = use_token_head_sf

    def run(
        self,
        q: torch.Tensor,
        paged_kv_cache: Cache,
        *args: Any,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: torch.Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: Cache | None = None,
    ) -> Any:
        """Computes one layer. Returns `out`, or `(out, lse)` if `return_lse`."""
        if skip_softmax_threshold_scale_factor:
            _common.unsupported(self._run_name, "skip_softmax_threshold_scale_factor", APPROXIMATE)
        if q_len_per_req is not None and self._plan and q_len_per_req != self._queries[1]:
            self._schedule_decode(self._plan.shape, q_len_per_req)
        k, v = _common.split_cache(self._run_name, paged_kv_cache, self._kv_layout)
        scales, options = self._read_scales(q, k, args, (q_scale, k_scale, v_scale), kv_cache_sf)
        return self._run(q, k, v, *scales, out, lse, return_lse, window_left, sinks, options)

    def forward(
        self,
        q: torch.Tensor,
        paged_kv_cache: Cache,
        pos_encoding_mode: str = "NONE",
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """`run`, after replacing the planned options with these, defaults included."""
        self._set_scores(
            self._causal,
            pos_encoding_mode,
            window_left,
            logits_soft_cap,
            sm_scale,
            rope_scale,
            rope_theta,
        )
        return self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)

    def forward_return_lse(
        self,
        q: torch.Tensor,
        paged_kv_cache: Cache,
        pos_encoding_mode: str = "NONE",
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """`forward`, returning `(out, lse)`."""
        self._set_scores(
            self._causal,
            pos_encoding_mode,
            window_left,
            logits_soft_cap,
            sm_scale,
            rope_scale,
            rope_theta,
        )
        return self.run(
            q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=True
        )

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)

    def _place_pages(
        self, indptr: torch.Tensor, indices: torch.Tensor, last_page_len: torch.Tensor
    ) -> None:
        tensors = {"indptr": indptr, "indices": indices, "last_page_len": last_page_len}
        placed = self._place(tensors, self._pages())
        self._paged_kv_indptr_buf, self._paged_kv_indices_buf = placed[:2]
        self._paged_kv_last_page_len_buf = placed[2]

    def _pages(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return (
            self._paged_kv_indptr_buf,
            self._paged_kv_indices_buf,
            self._paged_kv_last_page_len_buf,
        )

    def _schedule_decode(self, shape: Shape, query_len: int) -> None:
        if query_len < 1:
            raise ValueError(
                f"{self._plan_name}: q_len_per_req is {query_len}; it must be positive"
            )
        requests = self._paged_kv_last_page_len_buf.numel()
        tokens, qo_indptr = requests * query_len, self._qo_indptr_buf
        if (requests, query_len) != self._queries:
            qo_indptr = torch.arange(
                0, tokens + 1, query_len, dtype=torch.int32, device=self.device
            )
        self._schedule(shape, Batch(qo_indptr, *self._pages()), tokens, query_len, self._causal)
        self._qo_indptr_buf, self._queries = qo_indptr, (requests, query_len)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper with `use_cuda_graph=True`."""

    def __init__(
        self,
        workspace_buffer: torch.Tensor,
        indptr_buffer: torch.Tensor,
        indices_buffer: torch.Tensor,
        last_page_len_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


class BatchDecodeWithAttentionSinkWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """Decoding that is called as `run(q, paged_kv_cache, sinks, sm_scale, ...)`.

    The types, head size and window that count are those given to `plan`.
    """

    _takes_sinks = True

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        backend: str = "auto",
        q_data_type: DType = torch.bfloat16,
        kv_data_type: DType = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, backend=backend, **kwargs)


@_failed_plan.recorded
def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    last_page_len: torch.Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: DType | None = None,
    kv_data_type: DType | None = None,
    data_type: DType | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: torch.Tensor | None = None,
) -> None:
    """`plan`, except that in graph mode it copies nothing and reads the constructor's buffers.

    Types that are not given stay those of the wrapper's last plan.
    """
    dtypes: tuple[DType, DType | None, DType | None]
    q_data_type, kv_data_type = q_data_type or data_type, kv_data_type or data_type
    if self._plan is None:
        dtypes, causal = (q_data_type or "float16", kv_data_type, None), True
    else:
        last, causal = self._plan.shape, self._causal
        dtypes = q_data_type or last.dtype, kv_data_type or last.kv_dtype, last.out_dtype
    sizes = num_qo_heads, num_kv_heads, head_dim, head_dim, page_size
    shape = self._shape(sizes, dtypes, fixed_split_size, disable_split_kv)
    self._set_scores(
        causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    )
    if self._use_cuda_graph:
        self._require_room("last_page_len", last_page_len, self._paged_kv_last_page_len_buf)
    else:
        self._place_pages(indptr, indices, last_page_len)
    self._schedule_decode(shape, q_len_per_req)
