"""`flashinfer.prefill`: attention for requests with any number of queries."""

from __future__ import annotations

import functools
from typing import Any

import torch

from pagewarp.flashinfer import _common, _failed_plan
from pagewarp.flashinfer._batch import Batch
from pagewarp.flashinfer._common import APPROXIMATE, Cache, DType, Scale
from pagewarp.flashinfer._plan_free import trtllm_batch_context_with_kv_cache
from pagewarp.flashinfer._prefill_base import PrefillWrapper
from pagewarp.flashinfer._single import (
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
)
from pagewarp.flashinfer._wrapper import VARIANTS

__all__ = [
    "BatchAttentionWithAttentionSinkWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "trtllm_batch_context_with_kv_cache",
]


class BatchPrefillWithPagedKVCacheWrapper(PrefillWrapper):
    """Attention over a paged cache. It runs on the device of `float_workspace_buffer`."""

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: torch.Tensor | None = None,
        paged_kv_indptr_buf: torch.Tensor | None = None,
        paged_kv_indices_buf: torch.Tensor | None = None,
        paged_kv_last_page_len_buf: torch.Tensor | None = None,
        custom_mask_buf: torch.Tensor | None = None,
        mask_indptr_buf: torch.Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, batch_invariant)
        _common.refuse(
            self._name,
            VARIANTS,
            jit_args=jit_args,
            jit_kwargs=jit_kwargs or None,
            variant_owns_mask=variant_owns_mask,
        )
        if use_cuda_graph:
            self._check_buffers(
                {
                    "qo_indptr_buf": qo_indptr_buf,
                    "paged_kv_indptr_buf": paged_kv_indptr_buf,
                    "paged_kv_indices_buf": paged_kv_indices_buf,
                    "paged_kv_last_page_len_buf": paged_kv_last_page_len_buf,
                }
            )
        self._keep_mask_buffers(custom_mask_buf, mask_indptr_buf)
        self._backend, self._max_total_num_rows = backend, max_total_num_rows
        self._qo_indptr_buf: Any = qo_indptr_buf
        self._paged_kv_indptr_buf: Any = paged_kv_indptr_buf
        self._paged_kv_indices_buf: Any = paged_kv_indices_buf
        self._paged_kv_last_page_len_buf: Any = paged_kv_last_page_len_buf

    @_failed_plan.recorded
    def plan(
        self,
        qo_indptr: torch.Tensor,
        paged_kv_indptr: torch.Tensor,
        paged_kv_indices: torch.Tensor,
        paged_kv_last_page_len: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: torch.Tensor | None = None,
        packed_custom_mask: torch.Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: torch.Tensor | None = None,
        token_pos_in_items_ptr: torch.Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: torch.Tensor | None = None,
        seq_lens: torch.Tensor | None = None,
        seq_lens_q: torch.Tensor | None = None,
        block_tables: torch.Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Schedules one step's batch for every layer. Index tensors may be on the CPU."""
        if v_sf_swizzled:
            _common.unsupported(self._plan_name, "v_sf_swizzled", _common.NVFP4)
        sizes = num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo or head_dim_qk, page_size
        dtypes = q_data_type, kv_data_type, o_data_type
        shape = self._shape(sizes, dtypes, fixed_split_size, disable_split_kv)
        given = Batch(qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len)
        self._check_restated(given, page_size, seq_lens, seq_lens_q, block_tables)
        self._set_scores(
            causal,
            pos_encoding_mode,
            window_left,
            logits_soft_cap,
            sm_scale,
            rope_scale,
            rope_theta,
        )
        batch = Batch(
            *self._place(
                {
                    "qo_indptr": qo_indptr,
                    "paged_kv_indptr": paged_kv_indptr,
                    "paged_kv_indices": paged_kv_indices,
                    "paged_kv_last_page_len": paged_kv_last_page_len,
                },
                (
                    self._qo_indptr_buf,
                    self._paged_kv_indptr_buf,
                    self._paged_kv_indices_buf,
                    self._paged_kv_last_page_len_buf,
                ),
            )
        )
        self._qo_indptr_buf, self._paged_kv_indptr_buf = batch[:2]
        self._paged_kv_indices_buf, self._paged_kv_last_page_len_buf = batch[2:]
        self._schedule_prefill(shape, given, batch)
        items = prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len
        self._set_masks(batch, page_size, (custom_mask, packed_custom_mask), items)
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
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: torch.Tensor | None = None,
        kv_cache_sf: Cache | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Any:
        """Computes one layer. Returns `out`, or `(out, lse)` if `return_lse`."""
        if skip_softmax_threshold_scale_factor or uses_spcompress:
            _common.refuse(
                self._run_name,
                APPROXIMATE,
                skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor or None,
                uses_spcompress=uses_spcompress,
            )
        k, v = _common.split_cache(self._run_name, paged_kv_cache, self._kv_layout)
        scales, options = self._read_scales(q, k, args, (q_scale, k_scale, v_scale), kv_cache_sf)
        arguments = q, k, v, *scales, out, lse, return_lse, window_left, sinks, options
        if lse_base == "log2" and lse_layout == "NH":
            return self._run(*arguments)
        return self._run_with_lse_form(lse_base, lse_layout, *arguments)

    def forward(
        self,
        q: torch.Tensor,
        paged_kv_cache: Cache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
            causal,
            pos_encoding_mode,
            window_left,
            logits_soft_cap,
            sm_scale,
            rope_scale,
            rope_theta,
        )
        self._forward_was_causal = self._causal
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale)

    def forward_return_lse(
        self,
        q: torch.Tensor,
        paged_kv_cache: Cache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
            causal,
            pos_encoding_mode,
            window_left,
            logits_soft_cap,
            sm_scale,
            rope_scale,
            rope_theta,
        )
        self._forward_was_causal = self._causal
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=True)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)


class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    """Paged prefill that is called as `run(q, paged_kv_cache, sinks, sm_scale, ...)`.

    The types, head sizes and window that count are those given to `plan`.
    """

    _takes_sinks = True

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: torch.Tensor | None = None,
        paged_kv_indptr_buf: torch.Tensor | None = None,
        paged_kv_indices_buf: torch.Tensor | None = None,
        paged_kv_last_page_len_buf: torch.Tensor | None = None,
        custom_mask_buf: torch.Tensor | None = None,
        mask_indptr_buf: torch.Tensor | None = None,
        backend: str = "auto",
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        q_data_type: DType = torch.bfloat16,
        kv_data_type: DType = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
    ) -> None:
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            qo_indptr_buf,
            paged_kv_indptr_buf,
            paged_kv_indices_buf,
            paged_kv_last_page_len_buf,
            custom_mask_buf,
            mask_indptr_buf,
            backend,
        )
        self._default_encoding = pos_encoding_mode


class BatchPrefillWithRaggedKVCacheWrapper(PrefillWrapper):
    """Attention over unpaged keys and values, on the device of `float_workspace_buffer`."""

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: torch.Tensor | None = None,
        kv_indptr_buf: torch.Tensor | None = None,
        custom_mask_buf: torch.Tensor | None = None,
        mask_indptr_buf: torch.Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, batch_invariant)
        _common.refuse(
            self._name,
            VARIANTS,
            jit_args=jit_args,
            jit_kwargs=jit_kwargs or None,
            variant_owns_mask=variant_owns_mask,
        )
        if use_cuda_graph:
            self._check_buffers({"qo_indptr_buf": qo_indptr_buf, "kv_indptr_buf": kv_indptr_buf})
        self._keep_mask_buffers(custom_mask_buf, mask_indptr_buf)
        self._backend = backend
        self._qo_indptr_buf: Any = qo_indptr_buf
        self._kv_indptr_buf: Any = kv_indptr_buf

    @_failed_plan.recorded
    def plan(
        self,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: torch.Tensor | None = None,
        packed_custom_mask: torch.Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: torch.Tensor | None = None,
        token_pos_in_items_ptr: torch.Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: torch.Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: torch.Tensor | None = None,
        seq_lens_q: torch.Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: torch.Tensor | None = None,
        o_indptr: torch.Tensor | None = None,
        qo_indptr_cpu: torch.Tensor | None = None,
        kv_indptr_cpu: torch.Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
    ) -> None:
        """Schedules one step's batch for every layer. Index tensors may be on the CPU."""
        if v_indptr is not None and v_indptr is not kv_indptr:
            _common.unsupported(self._plan_name, "v_indptr", "values follow kv_indptr")
        if o_indptr is not None and o_indptr is not qo_indptr:
            _common.unsupported(self._plan_name, "o_indptr", "the output follows qo_indptr")
        sizes = num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo or head_dim_qk, None
        dtypes = q_data_type, kv_data_type, o_data_type
        shape = self._shape(sizes, dtypes, fixed_split_size, disable_split_kv)
        if shape.dtype.itemsize == shape.out_dtype.itemsize == 1:
            shape = shape._replace(out_dtype=torch.bfloat16)
        given = Batch(qo_indptr, kv_indptr)
        self._check_restated(given, None, seq_lens, seq_lens_q)
        self._set_scores(
            causal,
            pos_encoding_mode,
            window_left,
            logits_soft_cap,
            sm_scale,
            rope_scale,
            rope_theta,
        )
        tensors = {"qo_indptr": qo_indptr, "kv_indptr": kv_indptr}
        batch = Batch(*self._place(tensors, (self._qo_indptr_buf, self._kv_indptr_buf)))
        self._qo_indptr_buf, self._kv_indptr_buf = batch[:2]
        self._schedule_prefill(shape, given, batch)
        items = prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len
        self._set_masks(batch, None, (custom_mask, packed_custom_mask), items)
        self._use_token_head_sf = use_token_head_sf

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *args: Any,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        o_scale: float | None = None,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: Cache | None = None,
    ) -> Any:
        """Computes one layer. Returns `out`, or `(out, lse)` if `return_lse`."""
        scales, options = self._read_scales(q, k, args, (q_scale, k_scale, v_scale), kv_cache_sf)
        if o_scale is not None:
            options["out_scale"] = options.get("out_scale", 1.0) * o_scale
        arguments = q, k, v, *scales, out, lse, return_lse, None, None, options
        if lse_base == "log2" and lse_layout == "NH":
            return self._run(*arguments)
        return self._run_with_lse_form(lse_base, lse_layout, *arguments)

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """`run`, after replacing the planned options with these, defaults included."""
        self._set_scores(
            causal,
            pos_encoding_mode,
            window_left,
            logits_soft_cap,
            sm_scale,
            rope_scale,
            rope_theta,
        )
        self._forward_was_causal = self._causal
        return self.run(q, k, v)

    def forward_return_lse(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """`forward`, returning `(out, lse)`."""
        self._set_scores(
            causal,
            pos_encoding_mode,
            window_left,
            logits_soft_cap,
            sm_scale,
            rope_scale,
            rope_theta,
        )
        self._forward_was_causal = self._causal
        return self.run(q, k, v, return_lse=True)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
