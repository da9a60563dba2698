"""`flashinfer.mla`: multi-head latent attention over a paged cache."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from pagewarp._attention import BlockTable, PageLists
from pagewarp._mla import MlaPlan
from pagewarp._mla_cache import MlaCache
from pagewarp.flashinfer import _common, _failed_plan, _mla_arguments, _planned, _upload
from pagewarp.flashinfer._common import APPROXIMATE, NO_PROFILER, Cache, DType, Scale
from pagewarp.flashinfer._mla_plan_free import (
    trtllm_batch_decode_with_kv_cache_mla,
    xqa_batch_decode_with_kv_cache_mla,
)
from pagewarp.flashinfer._plans import LEAST_REQUESTS, LEAST_TOKENS
from pagewarp.flashinfer._wrapper import IndexOwner
from pagewarp.flashinfer.utils import _ceil_pow2

__all__ = [
    "BatchMLAPagedAttentionWrapper",
    "MLAPlanMetadata",
    "trtllm_batch_decode_with_kv_cache_mla",
    "xqa_batch_decode_with_kv_cache_mla",
]

_LISTS = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")


@dataclass(frozen=True, eq=False)
class MLAPlanMetadata:
    """A batch as page lists, as a block table, or as both, of which the lists are read."""

    qo_indptr: torch.Tensor | None = None
    kv_indptr: torch.Tensor | None = None
    kv_indices: torch.Tensor | None = None
    kv_len_arr: torch.Tensor | None = None
    cum_seq_lens_q: torch.Tensor | None = None
    block_tables: torch.Tensor | None = None
    seq_lens: torch.Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(
        cls,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        kv_indices: torch.Tensor,
        kv_len_arr: torch.Tensor,
    ) -> MLAPlanMetadata:
        """Page lists."""
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls,
        cum_seq_lens_q: torch.Tensor,
        block_tables: torch.Tensor,
        seq_lens: torch.Tensor,
        max_q_len: int | None = None,
    ) -> MLAPlanMetadata:
        """A block table."""
        return cls(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @classmethod
    def dual(
        cls,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        kv_indices: torch.Tensor,
        kv_len_arr: torch.Tensor,
        *,
        cum_seq_lens_q: torch.Tensor,
        block_tables: torch.Tensor,
        seq_lens: torch.Tensor,
        max_q_len: int | None = None,
    ) -> MLAPlanMetadata:
        """Both, for the same batch."""
        lists = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        return cls(*lists, cum_seq_lens_q, block_tables, seq_lens, max_q_len)


class BatchMLAPagedAttentionWrapper(IndexOwner):
    """MLA for any mix of query lengths. It runs on the device of `float_workspace_buffer`.

    Engines use the attributes that have FlashInfer's private names.
    """

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: torch.Tensor | None = None,
        kv_indptr: torch.Tensor | None = None,
        kv_indices: torch.Tensor | None = None,
        kv_len_arr: torch.Tensor | None = None,
        backend: str = "auto",
        fp8q_backend: str = "auto",
    ) -> None:
        super().__init__(float_workspace_buffer, use_cuda_graph)
        buffers: Any = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        if use_cuda_graph:
            self._check_buffers(dict(zip(_LISTS, buffers, strict=True)))
        self._keep_lists(*buffers)
        self._backend = backend
        self._int_workspace_buffer = torch.empty(0, dtype=torch.uint8, device=self.device)
        self._pin_memory_int_workspace_buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._cached_module = SimpleNamespace(plan=_FastPlan(self))
        self._plan = _planned.KeptPlan(MlaPlan)

    @_failed_plan.recorded
    def plan(
        self,
        qo_indptr: torch.Tensor | None = None,
        kv_indptr: torch.Tensor | None = None,
        kv_indices: torch.Tensor | None = None,
        kv_len_arr: torch.Tensor | None = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: DType | None = None,
        kv_data_type: DType | None = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: torch.Tensor | None = None,
        block_tables: torch.Tensor | None = None,
        seq_lens: torch.Tensor | None = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: DType | None = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
    ) -> None:
        """Schedules a batch. `kv_len_arr` and `seq_lens` count tokens.

        The keywords that announce the form of a run change nothing, as any run is taken.
        """
        operation = self._plan_name
        _common.refuse(operation, NO_PROFILER, use_profiler=use_profiler)
        _common.refuse(operation, APPROXIMATE, skip_softmax=skip_softmax)
        if lse_mode not in ("none", "base2", "basee"):
            raise ValueError(
                f"{operation}: lse_mode is {lse_mode!r}; it must be 'none', 'base2' or 'basee'"
            )
        needed: dict[str, Any] = {
            "num_heads": num_heads,
            "page_size": page_size,
            "causal": causal,
            "sm_scale": sm_scale,
            "q_data_type": q_data_type,
            "kv_data_type": kv_data_type,
        }
        if missing := [name for name, value in needed.items() if value is None]:
            raise TypeError(f"{operation}: {', '.join(missing)} must be given")
        _mla_arguments.check_widths(operation, head_dim_ckv=head_dim_ckv, head_dim_kpe=head_dim_kpe)
        q_dtype, kv_dtype = (
            _common.torch_dtype(operation, name, needed[name])
            for name in ("q_data_type", "kv_data_type")
        )
        out_dtype = (
            None
            if output_dtype is None
            else _common.torch_dtype(operation, "output_dtype", output_dtype)
        )
        dtype = _mla_arguments.working_dtype(operation, q_dtype, kv_dtype, out_dtype)
        lists = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        batch = metadata or MLAPlanMetadata(*lists, cum_seq_lens_q, block_tables, seq_lens)
        shape = {"heads": num_heads, "dtype": dtype, "page_size": page_size}
        if batch.kv_indptr is None and batch.block_tables is not None:
            self._plan_table(shape, batch, bool(causal))
        else:
            self._plan_lists(shape, batch, bool(causal))
        self._causal, self._page_size, self._sm_scale = bool(causal), page_size, needed["sm_scale"]
        self._q_data_type, self._kv_data_type = q_dtype, kv_dtype
        self._natural_lse = lse_mode == "basee"

    def run(
        self,
        q_nope: torch.Tensor | None = None,
        q_pe: torch.Tensor | None = None,
        ckv_cache: torch.Tensor | None = None,
        kpe_cache: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: torch.Tensor | None = None,
        kv_len: torch.Tensor | None = None,
        page_table: torch.Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        query: Cache | None = None,
        kv_cache: Cache | None = None,
        ckv_scale: Scale = None,
        ckv_scale_arr: torch.Tensor | None = None,
        kpe_scale: Scale = None,
        q_scale: Scale = None,
        sinks: torch.Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: Scale = None,
        bmm2_scale: Scale = None,
    ) -> Any:
        """Returns `out`, or `(out, lse)`, in base 2 unless `return_lse_base_on_e`.

        `query` and `kv_cache` are each a tensor of whole rows, or a pair of their two parts.
        """
        operation = self._run_name
        _common.refuse(operation, NO_PROFILER, profiler_buffer=profiler_buffer)
        _common.refuse(operation, "the batch is that of plan", kv_len=kv_len, page_table=page_table)
        _common.refuse(operation, _mla_arguments.HALF_OUTPUT, o_scale=o_scale)
        if skip_softmax_threshold_scale_factor:
            _common.unsupported(operation, "skip_softmax_threshold_scale_factor", APPROXIMATE)
        if self._plan_failed:
            _failed_plan.refuse(operation)
        plan = self._plan.get(operation)
        q, q_rope = self._parts(
            "query", (q_nope, q_pe) if query is None else query, self._q_data_type
        )
        rows, rope = self._parts(
            "kv_cache", (ckv_cache, kpe_cache) if kv_cache is None else kv_cache, self._kv_data_type
        )
        if q.shape[0] != self._tokens:
            plan = self._plan_for(q.shape[0])
        if (dtype := self._plan.spec["dtype"]) is not q.dtype:
            q, q_rope = q.to(dtype), None if q_rope is None else q_rope.to(dtype)
        cache = MlaCache(rows, rope)
        if bmm1_scale is None or not (ckv_scale is ckv_scale_arr is kpe_scale is None):
            cache = self._scaled(cache, ckv_scale, ckv_scale_arr, kpe_scale)
        scale = self._sm_scale if bmm1_scale is None else bmm1_scale
        return plan.run(
            q,
            cache,
            q_rope=q_rope,
            causal=bool(self._causal),
            out=out,
            lse=lse,
            return_lse=bool(return_lse),
            lse_base2=not (return_lse_base_on_e or self._natural_lse),
            **_mla_arguments.options(
                _common.product(scale, _on_host_as_number(q_scale)), bmm2_scale, sinks
            ),
        )

    def _keep_lists(self, *lists: torch.Tensor) -> None:
        self._qo_indptr_buf, self._kv_indptr_buf, self._kv_indices_buf, self._kv_len_arr_buf = lists

    def _plan_lists(self, shape: dict[str, Any], batch: MLAPlanMetadata, causal: bool) -> None:
        given = {name: getattr(batch, name) for name in _LISTS}
        buffers = (
            self._qo_indptr_buf,
            self._kv_indptr_buf,
            self._kv_indices_buf,
            self._kv_len_arr_buf,
        )
        self._keep_lists(*self._place(given, buffers))
        lengths = given["qo_indptr"], given["kv_indptr"], given["kv_len_arr"]
        if not all(tensor.is_cpu for tensor in lengths):
            lengths = self._qo_indptr_buf, self._kv_indptr_buf, self._kv_len_arr_buf
        self._schedule_lists(shape, lengths, causal)

    def _schedule_lists(
        self, shape: dict[str, Any], lengths: tuple[torch.Tensor, ...], causal: bool
    ) -> None:
        """`lengths` is `qo_indptr`, `kv_indptr` and `kv_len_arr`, on one device."""
        operation, names = self._plan_name, ("qo_indptr", "kv_indptr", "kv_len_arr")
        queries, indptr, kv_lens = (
            _upload.as_int32(operation, *pair) for pair in zip(names, lengths, strict=True)
        )
        if not len(queries) == len(indptr) == len(kv_lens) + 1:
            raise ValueError(
                f"{operation}: qo_indptr has {len(queries)} entries and kv_indptr {len(indptr)}; "
                f"both must have one more than the {len(kv_lens)} of kv_len_arr"
            )
        self._fit(shape, 2 * len(kv_lens), queries)
        lists = _mla_arguments.page_lists(queries, indptr, kv_lens, shape["page_size"])
        ranges, indptr, last_page_len = self._uploader.upload(lists) if self._uploader else lists
        self._schedule(ranges, PageLists(indptr, self._kv_indices_buf, last_page_len), causal)

    @_failed_plan.recorded
    def _plan_again(self, lists: Any, heads: int, head_dim_ckv: int, causal: bool) -> None:
        self._plan.get(self._plan_name)
        _mla_arguments.check_widths(self._plan_name, head_dim_ckv=head_dim_ckv, head_dim_kpe=0)
        shape = {"heads": heads, "dtype": self._plan.spec["dtype"], "page_size": self._page_size}
        self._schedule_lists(shape, lists, causal)

    def _plan_table(self, shape: dict[str, Any], batch: Any, causal: bool) -> None:
        operation = self._plan_name
        if self._use_cuda_graph:
            _common.unsupported(operation, "block_tables", "with use_cuda_graph, give page lists")
        queries, kv_lens = self._place(
            {"cum_seq_lens_q": batch.cum_seq_lens_q, "seq_lens": batch.seq_lens}, ()
        )
        self._fit(shape, len(kv_lens), batch.cum_seq_lens_q)
        self._schedule(
            queries, BlockTable(_planned.index_on(self.device, batch.block_tables), kv_lens), causal
        )

    def _fit(self, shape: dict[str, Any], requests: int, qo_indptr: torch.Tensor) -> None:
        """Makes room for a batch. A captured run points into its plan, so that can never change."""
        spec = self._plan.spec
        is_first_of_graph = self._use_cuda_graph and not spec  # The only wait for the device.
        tokens = int(qo_indptr[-1]) if qo_indptr.is_cpu or is_first_of_graph else None
        wanted = shape | {
            "max_requests": max(_ceil_pow2(requests), spec.get("max_requests", LEAST_REQUESTS)),
            "max_query_tokens": max(
                _ceil_pow2(tokens or 0), spec.get("max_query_tokens", LEAST_TOKENS)
            ),
        }
        self._refit(self._plan_name, wanted)
        self._tokens = tokens

    def _refit(self, operation: str, wanted: dict[str, Any]) -> MlaPlan:
        spec = self._plan.spec
        if self._use_cuda_graph and spec:
            for name, value in wanted.items():
                if value != spec[name]:
                    raise ValueError(
                        f"{operation}: {name} is {value}; with use_cuda_graph it must stay "
                        f"{spec[name]}, as after the first plan"
                    )
        return self._plan.fit(**spec | wanted | {"device": self.device})

    def _schedule(self, qo_indptr: torch.Tensor, kv: PageLists | BlockTable, causal: bool) -> None:
        self._plan.get(self._plan_name).schedule(qo_indptr, kv, causal=causal)
        self._batch = qo_indptr, kv

    def _plan_for(self, rows: int) -> MlaPlan:
        """Checks the rows of the queries, and grows the plan if it could not know them."""
        operation, tokens = self._run_name, self._tokens
        if tokens is not None and (rows < tokens or not self._use_cuda_graph):
            raise ValueError(
                f"{operation}: the queries have {rows} rows; "
                f"they must have the {tokens} of the plan"
            )
        if tokens is None and rows > self._plan.spec["max_query_tokens"]:
            self._refit(operation, {"max_query_tokens": _ceil_pow2(rows)})
            self._schedule(*self._batch, bool(self._causal))
        return self._plan.get(operation)

    def _parts(
        self, name: str, value: Any, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The whole rows or their latent part, and their rotary part if it is separate."""
        pair = value if isinstance(value, tuple | list) else (value, None)
        if len(pair) != 2 or not isinstance(pair[0], torch.Tensor):
            raise TypeError(f"{self._run_name}: {name} or its two parts must be given, as tensors")
        for part in pair:
            if part is not None and part.dtype is not dtype:
                raise TypeError(
                    f"{self._run_name}: {name} has dtype {part.dtype}; "
                    f"it must be the plan's {dtype}"
                )
        return pair[0], None if pair[1] is None or pair[1].shape[-1] == 0 else pair[1]

    def _scaled(
        self, cache: MlaCache, ckv_scale: Scale, ckv_scale_arr: Scale, kpe_scale: Scale
    ) -> MlaCache:
        rows: Any = cache.rows
        has_rope = cache.rope is not None or rows.shape[-1] > _mla_arguments.LATENT
        if rows.itemsize == 1 and (
            (ckv_scale is None) == (ckv_scale_arr is None) or (has_rope and kpe_scale is None)
        ):
            raise ValueError(
                f"{self._run_name}: the cache is FP8; it needs kpe_scale, "
                "and exactly one of ckv_scale and ckv_scale_arr"
            )
        latent_scale = _on_host_as_number(ckv_scale) if ckv_scale_arr is None else ckv_scale_arr
        return MlaCache(
            rows, cache.rope, latent_scale, _on_host_as_number(kpe_scale) if has_rope else None
        )


class _FastPlan:
    """Stands for FlashInfer's compiled planner, which SGLang calls with lengths on the host.

    The page ids are those that the engine has put in the wrapper's `kv_indices`.
    """

    def __init__(self, wrapper: BatchMLAPagedAttentionWrapper) -> None:
        self._wrapper = weakref.proxy(wrapper)

    def __call__(
        self,
        float_workspace_buffer: torch.Tensor,
        int_workspace_buffer: torch.Tensor,
        pin_memory_int_workspace_buffer: torch.Tensor,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        kv_len_arr: torch.Tensor,
        num_heads: int,
        head_dim_ckv: int,
        causal: bool,
    ) -> None:
        lists = qo_indptr, kv_indptr, kv_len_arr
        self._wrapper._plan_again(lists, num_heads, head_dim_ckv, bool(causal))

    default = __call__


def _on_host_as_number(scale: Scale) -> Any:
    if isinstance(scale, torch.Tensor) and not (scale.is_cpu and scale.numel() == 1):
        return scale.float()
    return None if scale is None else float(scale)
