"""Attention for batches that mix prefill and decode."""

from __future__ import annotations

import torch

from pagewarp._attention import AttentionPlan, BlockTable, PageLists
from pagewarp.flashinfer import _common, _failed_plan, _planned, _upload
from pagewarp.flashinfer._common import Cache, DType, Scale
from pagewarp.flashinfer.prefill import BatchAttentionWithAttentionSinkWrapper

__all__ = ["BatchAttention", "BatchAttentionWithAttentionSinkWrapper"]


class BatchAttention(_failed_plan.Planner):
    """Paged attention for any mix of query lengths.

    Unlike FlashInfer, it takes only the workspace that its plan needs, and gives bfloat16 for FP8
    queries. The profiler and NVFP4 are refused.
    """

    def __init__(self, kv_layout: str = "NHD", device: str | torch.device = "cuda") -> None:
        self._kv_layout = _common.checked_layout("BatchAttention", kv_layout)
        self.device = torch.device(device)
        self._plan = _planned.KeptPlan(AttentionPlan)

    @_failed_plan.recorded
    def plan(
        self,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        kv_indices: torch.Tensor,
        kv_len_arr: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int,
        page_size: int,
        causal: bool = False,
        sm_scale: float | None = None,
        logits_soft_cap: float | None = None,
        q_data_type: DType = torch.bfloat16,
        kv_data_type: DType = torch.bfloat16,
        use_profiler: bool = False,
    ) -> None:
        """Schedules a batch. `kv_len_arr` counts tokens. The soft cap is that of each `run`."""
        operation = "BatchAttention.plan"
        _common.refuse(operation, _common.NO_PROFILER, use_profiler=use_profiler)
        lengths = {"qo_indptr": qo_indptr, "kv_indptr": kv_indptr, "kv_len_arr": kv_len_arr}
        query_bounds, indptr, kv_lens = (
            _upload.as_int32(operation, name, tensor).cpu() for name, tensor in lengths.items()
        )
        kv = self._kv_index(operation, indptr, kv_indices, kv_lens, page_size)
        plan = self._plan.fit(
            query_heads=num_qo_heads,
            kv_heads=num_kv_heads,
            head_dim=head_dim_qk,
            value_dim=head_dim_vo,
            dtype=_common.torch_dtype(operation, "q_data_type", q_data_type),
            kv_dtype=_common.torch_dtype(operation, "kv_data_type", kv_data_type),
            page_size=page_size,
            device=self.device,
            **_planned.rounded_maxima(query_bounds),
        )
        plan.schedule(_planned.index_on(self.device, qo_indptr), kv, causal=bool(causal))
        self._rows = int(query_bounds[-1])
        self._causal = bool(causal)
        self._sm_scale = sm_scale

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """Has nothing to compile: every kernel takes keys and values with strides of their own."""
        _planned.check_stride_variant(variant)

    def run(
        self,
        q: torch.Tensor,
        kv_cache: Cache,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        logits_soft_cap: float = 0.0,
        profiler_buffer: torch.Tensor | None = None,
        kv_cache_sf: object = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns `(out, lse)`, in base 2. Unlike FlashInfer, a cap needs none in `plan`."""
        operation = "BatchAttention.run"
        _common.refuse(operation, _common.NO_PROFILER, profiler_buffer=profiler_buffer)
        _common.refuse(operation, _common.NVFP4, kv_cache_sf=kv_cache_sf)
        if self._plan_failed:
            _failed_plan.refuse(operation)
        plan = self._plan.get(operation)
        _planned.check_rows(operation, q, self._rows)
        k, v = _common.split_cache(operation, kv_cache, self._kv_layout, "kv_cache")
        return plan.run(
            q,
            k,
            v,
            causal=self._causal,
            scale=self._sm_scale,
            layout=self._kv_layout,
            out=out,
            lse=lse,
            return_lse=True,
            lse_base2=True,
            soft_cap=logits_soft_cap or None,
            k_scale=_common.as_float32(k_scale),
            v_scale=_common.as_float32(v_scale),
        )

    def _kv_index(
        self,
        operation: str,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        kv_lens: torch.Tensor,
        page_size: int,
    ) -> PageLists | BlockTable:
        """`indptr` and `kv_lens` are on the CPU."""
        pages = _planned.index_on(self.device, indices)
        listed, needed = indptr.diff(), (kv_lens + (page_size - 1)) // page_size
        if listed.shape != needed.shape or (needed > listed).any():
            raise ValueError(
                f"{operation}: kv_len_arr needs {needed} pages; kv_indptr lists only {listed}"
            )
        if (needed == listed).all():
            last_page_len = _planned.index_on(self.device, kv_lens - (listed - 1) * page_size)
            return PageLists(_planned.index_on(self.device, indptr), pages, last_page_len)
        # Page lists cannot have spare pages at their end, but the rows of a table can.
        entries = (indptr[:-1, None] + torch.arange(int(needed.max()))).clamp_(max=len(pages) - 1)
        return BlockTable(pages[entries.to(self.device)], _planned.index_on(self.device, kv_lens))
