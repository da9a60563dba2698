"""Lists and compiles the kernels of a plan, with no GPU."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pagewarp import _native, _spec, _tensors, _variant

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The options of a run that have kernels of their own.
FEATURES = (
    *("soft_cap", "alibi", "rope", "key_scales", "value_scales"),
    *("custom_mask", "tree_mask", "item_mask", "block_mask"),
)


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
    features: Iterable[str] = (),
    variant: _variant.Variant | None = None,
    **spec: Unpack[_spec.Spec],
) -> list[Kernel]:
    """Every kernel that such an `AttentionPlan` can launch on a GPU of this architecture.

    `kernel_set` is a value of PAGEWARP_KERNELS; None takes it from the environment. The kernels
    are those of runs with exactly these `FEATURES` and this variant.
    """
    operation = "attention.kernels"
    packed = _spec.pack(operation, _tensors.Device("cuda", 0), spec)
    handle = _variant.handle(operation, variant)
    return _listed("attention_kernels", arch, kernel_set, *packed, handle, *features)


def cascade_kernels(
    arch: int, features: Iterable[str] = (), levels: int = 2, **spec: Unpack[_spec.Spec]
) -> list[Kernel]:
    """Likewise for a `CascadePlan`."""
    packed = _spec.pack("cascade.kernels", _tensors.Device("cuda", 0), spec)
    return _listed("cascade_kernels", arch, None, *packed, levels, *features)


def merge_kernels(arch: int, dtype: str, out_dtype: str, states: int, dim: int) -> list[Kernel]:
    """The kernel of a valid call of `merge_states`."""
    return _listed("merge_kernels", arch, None, dtype, out_dtype, states, dim)


def append_kernels(
    arch: int, dtype: str, kv_dtype: str, dims: tuple[int, int], compute_scales: bool
) -> list[Kernel]:
    """The kernel of a valid call of `append_kv`, with these sizes of a key and a value."""
    return _listed("append_kernels", arch, None, dtype, kv_dtype, *dims, compute_scales)


def _listed(function: str, arch: int, kernel_set: str | None, *arguments: object) -> list[Kernel]:
    if kernel_set is None:
        kernel_set = os.environ.get("PAGEWARP_KERNELS", "")
    rows = _native.function(function)(arch, kernel_set, *arguments)
    return [Kernel(str(entry), str(text), *rest) for entry, text, *rest in rows]
