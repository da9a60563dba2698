"""What an attention plan fixes, and its form on the way to bindings/spec.h."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypedDict

from pagewarp import _native, _tensors


class _RequiredSpec(TypedDict):
    query_heads: int
    kv_heads: int
    head_dim: int
    dtype: object
    max_query_tokens: int


class Spec(_RequiredSpec, total=False):
    """The keywords that describe a plan. `AttentionPlan` explains them."""

    value_dim: int | None
    kv_dtype: object
    out_dtype: object
    page_size: int | None
    max_requests: int
    max_query_len: int | None
    batch_invariant: bool


def pack(operation: str, device: _tensors.Device, spec: Mapping[str, Any]) -> tuple[object, ...]:
    """The arguments of `read_spec`."""
    for name in spec:
        if name not in Spec.__annotations__:
            raise TypeError(f"{operation}: {name} is not an argument that it takes")
    for name in _RequiredSpec.__annotations__:
        if name not in spec:
            raise TypeError(f"{operation}: {name} is missing")

    def optional_dtype(name: str) -> str | None:
        return None if spec.get(name) is None else _tensors.dtype_name(operation, spec[name], name)

    batch_invariant = spec.get("batch_invariant", False)
    return (
        _native.device(*device),
        _tensors.dtype_name(operation, spec["dtype"]),
        *(spec["query_heads"], spec["kv_heads"], spec["head_dim"], spec.get("page_size")),
        *(spec.get("max_requests", 1), spec["max_query_tokens"], spec.get("max_query_len")),
        *(spec.get("value_dim"), optional_dtype("kv_dtype"), optional_dtype("out_dtype")),
        bool(batch_invariant) if _tensors.is_bool(batch_invariant) else batch_invariant,
    )
