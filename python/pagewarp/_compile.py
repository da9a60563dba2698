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
    rows = _native.function("attention_kernels")(
        arch,
        os.environ.get("PAGEWARP_KERNELS", "") if kernel_set is None else kernel_set,
        *_spec.pack(operation, _tensors.Device("cuda", 0), spec),
        _variant.handle(operation, variant),
        *features,
    )
    return [Kernel(str(entry), str(text), *rest) for entry, text, *rest in rows]
