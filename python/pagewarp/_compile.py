"""Lists and compiles the kernels of a plan, with no GPU."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from pagewarp import _native, _tensors


@dataclass(frozen=True)
class Kernel:
    """One specialisation of a kernel. Equal ones share an entry of the cache."""

    entry: str
    text: str = field(repr=False)
    arch: int
    feature_arch: int
    _compile: _native.Function = field(compare=False, repr=False)

    def compile(self) -> tuple[str, bool]:
        """Puts the kernel in the cache. Returns the compiler's log, and whether it was there."""
        log, from_cache = self._compile()
        return str(log), from_cache


def attention_kernels(
    arch: int,
    kernel_set: str | None = None,
    *,
    query_heads: int,
    kv_heads: int,
    head_dim: int,
    dtype: object,
    page_size: int | None = None,
    max_requests: int = 1,
    max_query_tokens: int,
    max_query_len: int | None = None,
) -> list[Kernel]:
    """Every kernel that such an `AttentionPlan` can launch on a GPU of this architecture.

    `kernel_set` is a value of PAGEWARP_KERNELS; None takes it from the environment.
    """
    rows = _native.function("attention_kernels")(
        arch,
        os.environ.get("PAGEWARP_KERNELS", "") if kernel_set is None else kernel_set,
        _native.device("cuda", 0),
        _tensors.dtype_name("attention.kernels", dtype),
        *(query_heads, kv_heads, head_dim, page_size),
        *(max_requests, max_query_tokens, max_query_len),
    )
    return [Kernel(str(entry), str(text), *rest) for entry, text, *rest in rows]
