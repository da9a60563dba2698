"""The native plans behind a wrapper, whose own `plan` states no maxima."""

from __future__ import annotations

from typing import NamedTuple

import torch

from pagewarp._attention import AttentionPlan
from pagewarp.flashinfer.utils import _ceil_pow2

# A workspace is mostly scratch whose size does not depend on these, so they can be generous.
LEAST_REQUESTS = 256
LEAST_TOKENS = 8192


class Shape(NamedTuple):
    """The arguments of `AttentionPlan` that cannot grow."""

    query_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None
    page_size: int | None
    dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype
    batch_invariant: bool


class SizedPlan(NamedTuple):
    native: AttentionPlan
    shape: Shape
    max_requests: int
    max_tokens: int
    max_query_len: int | None


def make_plan(
    device: torch.device, shape: Shape, requests: int, tokens: int, query_len: int | None
) -> SizedPlan:
    native = AttentionPlan(
        device=device,
        max_requests=max(requests, 1),
        max_query_tokens=max(tokens, query_len or 1),
        max_query_len=query_len,
        **shape._asdict(),
    )
    return SizedPlan(native, shape, requests, tokens, query_len)


class GrowingPlans:
    """One plan for each shape and longest query, replaced when a batch outgrows it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._plans: dict[tuple[Shape, int | None], SizedPlan] = {}

    def get(self, shape: Shape, requests: int, tokens: int, query_len: int | None) -> SizedPlan:
        plan = self._plans.get((shape, query_len))
        if plan is None or requests > plan.max_requests or tokens > plan.max_tokens:
            requests = max(_ceil_pow2(requests), plan.max_requests if plan else LEAST_REQUESTS)
            tokens = max(_ceil_pow2(tokens), plan.max_tokens if plan else LEAST_TOKENS)
            plan = make_plan(self._device, shape, requests, tokens, query_len)
            self._plans[shape, query_len] = plan
        return plan


def require_fit(
    operation: str, plan: SizedPlan, shape: Shape, tokens: int, query_len: int | None
) -> None:
    """A captured run points into its plan's workspace, so graph mode can never change plans."""
    if shape != plan.shape or query_len != plan.max_query_len:
        names = (*Shape._fields, "q_len_per_req")
        values = zip(names, (*shape, query_len), (*plan.shape, plan.max_query_len), strict=True)
        name, new, old = next(entry for entry in values if entry[1] != entry[2])
        raise ValueError(
            f"{operation}: {name} is {new}; with use_cuda_graph it must stay {old}, "
            "as in the first plan"
        )
    if tokens > plan.max_tokens:
        raise ValueError(
            f"{operation}: qo_indptr ends at {tokens}; with use_cuda_graph it must be at most "
            f"{plan.max_tokens}, from the first plan or max_total_num_rows"
        )
