"""Attention under a block-sparse mask."""

from __future__ import annotations

import functools
from typing import Any

import torch

from pagewarp._attention import AttentionPlan, PageLists
from pagewarp._options import CustomMask
from pagewarp.flashinfer import _batch, _common, _failed_plan, _planned
from pagewarp.flashinfer._common import DType

__all__ = ["BlockSparseAttentionWrapper"]


class BlockSparseAttentionWrapper(_failed_plan.Planner):
    """Attention over the R x C blocks that a BSR matrix lists.

    As in FlashInfer, each row of blocks is a request whose keys are its blocks, laid end to end.
    So `causal`, RoPE and ALiBi count positions within those, and not within all N keys.
    `float_workspace_buffer` only names the device, and `backend` changes nothing.
    """

    def __init__(self, float_workspace_buffer: torch.Tensor, backend: str = "auto") -> None:
        self.device = float_workspace_buffer.device
        self._plan = _planned.KeptPlan(AttentionPlan)

    def reset_workspace_buffer(
        self, float_workspace_buffer: torch.Tensor, int_workspace_buffer: torch.Tensor
    ) -> None:
        """Changes nothing, as the wrapper has a workspace of its own."""

    @_failed_plan.recorded
    def plan(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        M: int,
        N: int,
        R: int,
        C: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: torch.Tensor | None = None,
        packed_mask: torch.Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType = "float16",
        non_blocking: bool = True,
        block_mask: torch.Tensor | None = None,
        kv_block_lens: torch.Tensor | None = None,
        q2k_indices: torch.Tensor | None = None,
        q2k_num: torch.Tensor | None = None,
        kv_splits: int | str | None = None,
        use_clc: bool | None = None,
        q_scale: torch.Tensor | None = None,
        k_scale: torch.Tensor | None = None,
        v_scale: torch.Tensor | None = None,
    ) -> None:
        """Schedules an M x N matrix. Either mask replaces `causal`.

        `mask` is [blocks, R, C]. In `packed_mask`, each row of blocks is an [R, blocks * C]
        matrix that starts on a new byte. `use_fp16_qk_reduction`, `non_blocking`, `kv_splits` and
        `use_clc` change nothing. The arguments that only FlashInfer's Blackwell back ends take are
        refused: patterns for each head, partly filled blocks, and the three scales.
        """
        operation = "BlockSparseAttentionWrapper.plan"
        _common.refuse(
            operation,
            "give whole blocks for all heads, in indptr and indices",
            block_mask=block_mask,
            kv_block_lens=kv_block_lens,
            q2k_indices=q2k_indices,
            q2k_num=q2k_num,
        )
        reason = "give run a scale for each head"
        _common.refuse(operation, reason, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
        _check_matrix(operation, indptr, indices, (M, N), (R, C))
        options = _common.score_options(
            operation,
            sm_scale=sm_scale,
            logits_soft_cap=logits_soft_cap,
            pos_encoding_mode=pos_encoding_mode,
            rope_scale=rope_scale,
            rope_theta=rope_theta,
        )
        indptr, indices = (_planned.index_on(self.device, index) for index in (indptr, indices))
        custom = _custom_mask(operation, indptr, len(indices), (R, C), (mask, packed_mask))
        visibility: dict[str, Any] = {"mask": custom} if custom else {"causal": bool(causal)}
        plan = self._plan.fit(
            query_heads=num_qo_heads,
            kv_heads=num_kv_heads,
            head_dim=head_dim,
            dtype=_common.torch_dtype(operation, "q_data_type", q_data_type),
            kv_dtype=_common.torch_dtype(operation, "kv_data_type", kv_data_type or q_data_type),
            out_dtype=_common.torch_dtype(operation, "o_data_type", o_data_type),
            page_size=C,
            max_requests=max(len(indptr) - 1, 1),
            max_query_tokens=max(M, 1),
            max_query_len=max(min(R, M), 1),
            device=self.device,
        )
        rows = torch.arange(len(indptr), dtype=torch.int32, device=self.device)
        query_indptr = (rows * R).clamp_(max=M)
        kv = PageLists(indptr, indices, torch.full_like(indptr[1:], C))
        plan.schedule(query_indptr, kv, causal=visibility.get("causal", False))
        self._earlier_keys = indptr.diff() * C - query_indptr.diff()
        self._shape, self._block = (M, N), (R, C)
        self._visibility, self._options = visibility, options

    begin_forward = plan

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale_q: torch.Tensor | None = None,
        scale_k: torch.Tensor | None = None,
        scale_v: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        """Returns `out`, or `(out, lse)` in base 2. The scales apply to every type."""
        operation = "BlockSparseAttentionWrapper.run"
        if self._plan_failed:
            _failed_plan.refuse(operation)
        plan = self._plan.get(operation)
        (rows, keys), (block_rows, block_keys) = self._shape, self._block
        if (len(q), len(k), len(v)) != (rows, keys, keys):
            raise ValueError(
                f"{operation}: q, k and v have {len(q)}, {len(k)} and {len(v)} rows; "
                f"they must have M={rows}, N={keys} and N={keys}"
            )
        if return_lse and lse is None:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        options = self._visibility | self._options
        for name, scale in (("q_scale", scale_q), ("k_scale", scale_k), ("v_scale", scale_v)):
            if scale is not None:
                options[name] = _common.as_float32(scale)
        k, v = (torch.unflatten(x, 0, (keys // block_keys, block_keys)) for x in (k, v))
        out = plan.run(q, k, v, out=out, lse=lse, lse_base2=True, **options)
        if lse is not None and "alibi" in options:
            # FlashInfer measures the bias from the query's row, not its position.
            earlier_keys = self._earlier_keys.repeat_interleave(block_rows)[:rows, None]
            slopes = _common.alibi_slopes(q.shape[1], q.device)
            lse.add_(earlier_keys * slopes, alpha=_common.LOG2_E)
        return (out, lse) if return_lse else out

    run_return_lse = functools.partialmethod(run, return_lse=True)

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale_q: torch.Tensor | None = None,
        scale_k: torch.Tensor | None = None,
        scale_v: torch.Tensor | None = None,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """`run`, after these settings have replaced the plan's, defaults included."""
        self._options = _common.score_options(
            "BlockSparseAttentionWrapper.forward",
            sm_scale=sm_scale,
            logits_soft_cap=logits_soft_cap,
            pos_encoding_mode=pos_encoding_mode,
            rope_scale=rope_scale,
            rope_theta=rope_theta,
        )
        return self.run(q, k, v, scale_q, scale_k, scale_v)

    def end_forward(self) -> None:
        """Does nothing."""


def _check_matrix(
    operation: str,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    shape: tuple[int, int],
    block: tuple[int, int],
) -> None:
    (rows, keys), (block_rows, block_keys) = shape, block
    if min(block) < 1 or keys % block_keys:
        raise ValueError(
            f"{operation}: R is {block_rows} and C is {block_keys}; "
            f"they must be positive, and C must divide N={keys}"
        )
    if len(indptr) != (entries := -(-rows // block_rows) + 1):
        raise ValueError(
            f"{operation}: indptr has {len(indptr)} entries; it must have ceil(M / R) + 1={entries}"
        )
    if len(indices) > 0:
        lowest, highest = map(int, indices.aminmax())
        if lowest < 0 or highest >= keys // block_keys:
            raise ValueError(
                f"{operation}: indices go from {lowest} to {highest}; "
                f"they must be from 0 to N / C - 1={keys // block_keys - 1}"
            )


def _custom_mask(
    operation: str,
    indptr: torch.Tensor,
    blocks: int,
    block: tuple[int, int],
    masks: tuple[torch.Tensor | None, torch.Tensor | None],
) -> CustomMask | None:
    (block_rows, block_keys), (mask, packed_mask) = block, masks
    bounds = indptr.long()
    if packed_mask is not None:
        sizes = (bounds.diff() * (block_rows * block_keys) + 7) // 8
        return CustomMask(packed_mask.to(indptr.device), _batch.offsets(sizes))
    if mask is None:
        return None
    if mask.shape != (blocks, *block):
        raise ValueError(
            f"{operation}: mask has shape {list(mask.shape)}; it must be {[blocks, *block]}"
        )
    # Blocks before the first row and after the last are moved as two rows more.
    edges = torch.cat([bounds.new_zeros(1), bounds, bounds.new_full((1,), blocks)])
    entries = torch.arange(blocks, device=indptr.device)[:, None]
    rows = torch.searchsorted(bounds, entries, right=True)
    first, count = edges[rows], edges[rows + 1] - edges[rows]
    lines = torch.arange(block_rows, device=indptr.device)
    data = torch.empty(blocks * block_rows, block_keys, dtype=torch.bool, device=indptr.device)
    data[first * block_rows + lines * count + (entries - first)] = mask.to(data)
    return CustomMask(data.flatten(), bounds * (block_rows * block_keys))
