"""What the mixed, cascade and block-sparse wrappers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from pagewarp.flashinfer.utils import _ceil_pow2

PlanT = TypeVar("PlanT")


class KeptPlan(Generic[PlanT]):
    """A native plan with a workspace of its own, made again only when its keywords change."""

    def __init__(self, make: Callable[..., PlanT]) -> None:
        self._make = make
        self._plan: PlanT | None = None
        self.spec: dict[str, Any] = {}

    def fit(self, **spec: Any) -> PlanT:
        if self._plan is None or spec != self.spec:
            self._plan, self.spec = self._make(**spec), spec
        return self._plan

    def get(self, operation: str) -> PlanT:
        if self._plan is None:
            raise ValueError(f"{operation}: there is no plan; call plan before run")
        return self._plan


def rounded_maxima(query_indptr: torch.Tensor) -> dict[str, int]:
    """The maxima of a plan for these ranges, rounded up so that later batches fit too."""
    bounds = query_indptr.cpu()
    longest = int(bounds.diff().max()) if len(bounds) > 1 else 0
    return {
        "max_requests": _ceil_pow2(len(bounds) - 1),
        "max_query_tokens": _ceil_pow2(int(bounds[-1])),
        "max_query_len": _ceil_pow2(longest),
    }


def check_rows(operation: str, q: torch.Tensor, planned_rows: int) -> None:
    if len(q) < planned_rows:
        raise ValueError(f"{operation}: q has {len(q)} rows; the plan needs {planned_rows}")


def check_stride_variant(variant: str) -> None:
    if variant != "independent":
        raise ValueError(
            f"prewarm_paged_kv_stride_variant: variant is {variant!r}; it must be 'independent'"
        )


def index_on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(device, torch.int32).contiguous()
