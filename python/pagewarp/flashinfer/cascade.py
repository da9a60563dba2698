"""Merging of attention states, and attention over shared prefixes. Every `s` is in base 2."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pagewarp import _merge
from pagewarp._attention import AttentionPlan, PageLists
from pagewarp._cascade import CascadePlan
from pagewarp.flashinfer import _common, _failed_plan, _planned
from pagewarp.flashinfer._common import Cache, DType

__all__ = [
    "MultiLevelCascadeAttentionWrapper",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
]

Tensors = Sequence[torch.Tensor]
State = tuple[torch.Tensor, torch.Tensor]

_MAX_STATES = 8  # Of a native merge, and so of a cascade's levels.
_BUFFERS = (
    "qo_indptr_buf_arr",
    "paged_kv_indptr_buf_arr",
    "paged_kv_indices_buf_arr",
    "paged_kv_last_page_len_buf_arr",
)
_INDICES = (
    "qo_indptr_arr",
    "paged_kv_indptr_arr",
    "paged_kv_indices_arr",
    "paged_kv_last_page_len",
)


def merge_state(
    v_a: torch.Tensor, s_a: torch.Tensor, v_b: torch.Tensor, s_b: torch.Tensor
) -> State:
    """Merges two states, with `v` [tokens, heads, dim] and `s` [tokens, heads]."""
    return _merge.merge_states((v_a, v_b), (s_a.float(), s_b.float()), lse_base2=True)


def merge_state_in_place(
    v: torch.Tensor,
    s: torch.Tensor,
    v_other: torch.Tensor,
    s_other: torch.Tensor,
    mask: torch.Tensor | None = None,
) -> None:
    """Merges the other state into `v` and `s`, except at tokens where `mask` is false."""
    if mask is None:
        _merge.merge_states((v, v_other), (s, s_other.float()), out=v, lse=s, lse_base2=True)
        return
    if mask.shape != v.shape[:1]:
        raise ValueError(
            f"merge_state_in_place: mask has shape {list(mask.shape)}; it must be [tokens={len(v)}]"
        )
    merged_v, merged_s = merge_state(v, s, v_other, s_other)
    chosen = mask.bool()[:, None]
    torch.where(chosen[..., None], merged_v, v, out=v)
    torch.where(chosen, merged_s, s, out=s)


def merge_states(v: torch.Tensor, s: torch.Tensor) -> State:
    """Merges along axis 1 of `v` [tokens, states, heads, dim] and `s` [tokens, states, heads].

    More than eight states take several launches, with float32 between them.
    """
    if v.ndim != 4 or s.shape != v.shape[:3]:
        raise ValueError(
            f"merge_states: v has shape {list(v.shape)} and s {list(s.shape)}; "
            "they must be [tokens, states, heads, dim] and [tokens, states, heads]"
        )
    tokens, count, heads, dim = v.shape
    if count == 0:
        empty = s.new_full((tokens, heads), -torch.inf, dtype=torch.float32)
        return v.new_zeros(tokens, heads, dim), empty
    states = list(zip(v.unbind(1), s.float().unbind(1), strict=True))
    while len(states) > _MAX_STATES:
        starts = range(0, len(states), _MAX_STATES)
        states = [_merged(states[i : i + _MAX_STATES], torch.float32) for i in starts]
    return _merged(states, v.dtype)


def _merged(states: list[State], dtype: torch.dtype) -> State:
    v, s = states[0]
    if len(states) == 1:
        states = [(v, s), (v, torch.full_like(s, -torch.inf))]
    outs, lses = zip(*states, strict=True)
    return _merge.merge_states(outs, lses, out=v.new_empty(v.shape, dtype=dtype), lse_base2=True)


class MultiLevelCascadeAttentionWrapper(_failed_plan.Planner):
    """Attention for requests that share prefixes, with 1 to 8 levels.

    Unlike FlashInfer, positions run on from one level to the next, so a window, RoPE and ALiBi
    give what they would over each request's keys laid end to end. The states of the levels are
    float32. `float_workspace_buffer` only names the device.
    """

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Tensors | None = None,
        paged_kv_indptr_buf_arr: Tensors | None = None,
        paged_kv_indices_buf_arr: Tensors | None = None,
        paged_kv_last_page_len_buf_arr: Tensors | None = None,
    ) -> None:
        operation = "MultiLevelCascadeAttentionWrapper"
        if num_levels > _MAX_STATES:
            _common.unsupported(operation, f"num_levels={num_levels}", "8 is the most")
        if num_levels < 1:
            raise ValueError(f"{operation}: num_levels is {num_levels}; it must be positive")
        self._num_levels = num_levels
        self._kv_layout = _common.checked_layout(operation, kv_layout)
        self.device = float_workspace_buffer.device
        buffers = (
            qo_indptr_buf_arr,
            paged_kv_indptr_buf_arr,
            paged_kv_indices_buf_arr,
            paged_kv_last_page_len_buf_arr,
        )
        self._buffers = self._by_level(operation, _BUFFERS, buffers) if use_cuda_graph else None
        self._plan: _planned.KeptPlan[Any] = _planned.KeptPlan(self._new_plan)

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._buffers is not None

    def reset_workspace_buffer(
        self, float_workspace_buffer: torch.Tensor, int_workspace_buffers: Tensors
    ) -> None:
        """Changes nothing, as the wrapper has a workspace of its own."""

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """Has nothing to compile: every kernel takes keys and values with strides of their own."""
        _planned.check_stride_variant(variant)

    @_failed_plan.recorded
    def plan(
        self,
        qo_indptr_arr: Tensors,
        paged_kv_indptr_arr: Tensors,
        paged_kv_indices_arr: Tensors,
        paged_kv_last_page_len: Tensors,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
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
    ) -> None:
        """Schedules a batch. Each list has a tensor for each level, the most widely shared first.

        `use_fp16_qk_reduction` changes nothing.
        """
        operation = "MultiLevelCascadeAttentionWrapper.plan"
        options = _common.score_options(
            operation,
            sm_scale=sm_scale,
            window_left=window_left,
            logits_soft_cap=logits_soft_cap,
            pos_encoding_mode=pos_encoding_mode,
            rope_scale=rope_scale,
            rope_theta=rope_theta,
        )
        lists = (qo_indptr_arr, paged_kv_indptr_arr, paged_kv_indices_arr, paged_kv_last_page_len)
        levels = self._by_level(operation, _INDICES, lists)
        request_bounds = qo_indptr_arr[-1].cpu()
        spec: dict[str, Any] = {
            "query_heads": num_qo_heads,
            "kv_heads": num_kv_heads,
            "head_dim": head_dim,
            "page_size": page_size,
            "dtype": _common.torch_dtype(operation, "q_data_type", q_data_type),
            "kv_dtype": _common.torch_dtype(operation, "kv_data_type", kv_data_type or q_data_type),
            **_planned.rounded_maxima(request_bounds),
        }
        spec["max_requests"] = max(spec["max_requests"], *(len(i) - 1 for i in qo_indptr_arr))
        if self._buffers is None:
            levels = [[_planned.index_on(self.device, i) for i in level] for level in levels]
        else:
            spec = self._graph_spec(operation, spec)
            levels = _copy_levels(operation, levels, self._buffers)
        plan = self._plan.fit(**spec)
        batch = [(query_indptr, PageLists(*kv)) for query_indptr, *kv in levels]
        arguments = batch[0] if self._num_levels == 1 else (batch,)
        plan.schedule(*arguments, causal=bool(causal), window_left=options.get("window_left"))
        self._rows = int(request_bounds[-1])
        self._options = {**options, "causal": bool(causal), "layout": self._kv_layout}

    begin_forward = plan

    def run(self, q: torch.Tensor, paged_kv_cache: Cache) -> torch.Tensor:
        """Returns the output, which is bfloat16 for FP8 queries."""
        operation = "MultiLevelCascadeAttentionWrapper.run"
        if self._plan_failed:
            _failed_plan.refuse(operation)
        plan = self._plan.get(operation)
        _planned.check_rows(operation, q, self._rows)
        k, v = _common.split_cache(operation, paged_kv_cache, self._kv_layout)
        out: torch.Tensor = plan.run(q, k, v, **self._options)
        return out

    forward = run

    def end_forward(self) -> None:
        """Does nothing."""

    def _new_plan(self, **spec: Any) -> AttentionPlan | CascadePlan:
        if self._num_levels == 1:
            return AttentionPlan(device=self.device, **spec)
        return CascadePlan(levels=self._num_levels, device=self.device, **spec)

    def _by_level(
        self, operation: str, names: Sequence[str], lists: Sequence[Any]
    ) -> list[Tensors]:
        for name, tensors in zip(names, lists, strict=True):
            if tensors is None or len(tensors) != self._num_levels:
                found = "is None" if tensors is None else f"has length {len(tensors)}"
                raise ValueError(
                    f"{operation}: {name} {found}; "
                    f"it must have a tensor for each of the {self._num_levels} levels"
                )
        return list(zip(*lists, strict=True))

    def _graph_spec(self, operation: str, spec: dict[str, Any]) -> dict[str, Any]:
        """A graph holds the first plan's workspace, so that plan must serve every later batch."""
        first = self._plan.spec or spec | {"max_query_len": None}
        for name in first.keys() - {"max_query_len"}:
            if spec[name] > first[name] if name.startswith("max_") else spec[name] != first[name]:
                raise ValueError(
                    f"{operation}: the batch needs {name}={spec[name]}; "
                    f"with use_cuda_graph, the first plan fixed it at {first[name]}"
                )
        return first


def _copy_levels(operation: str, levels: list[Tensors], buffers: list[Tensors]) -> list[Tensors]:
    """Returns the parts of the buffers that it filled."""
    for index, (level, own) in enumerate(zip(levels, buffers, strict=True)):
        for name, tensor, buffer in zip(_INDICES, level, own, strict=True):
            if len(tensor) > len(buffer):
                raise ValueError(
                    f"{operation}: {name}[{index}] has {len(tensor)} entries; "
                    f"its buffer holds only {len(buffer)}"
                )
    return [
        [buffer[: len(tensor)].copy_(tensor) for tensor, buffer in zip(level, own, strict=True)]
        for level, own in zip(levels, buffers, strict=True)
    ]
