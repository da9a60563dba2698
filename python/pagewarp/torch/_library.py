"""The namespace `torch.ops.pagewarp`.

Every op writes its results into arguments and returns nothing. Outputs are allocated by traced
code, so the compiler plans their memory, and a fake implementation has nothing left to compute.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

# `torch.library.custom_op` would add Python layers for autograd to every call.
_LIBRARY: Any = torch.library.Library("pagewarp", "DEF")  # type: ignore[no-untyped-call]
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


def register(name: str, declarations: Sequence[str], run: Callable[..., None]) -> Any:
    """Defines an op with these arguments, for every device, and returns it."""
    # Inductor's disk cache outlives an upgrade, and holds calls as text. With keywords alone, those
    # stay right when a function gains an argument.
    return _define(name, f"(*, {', '.join(declarations)}) -> ()", run, lambda **_: None)


def register_query(name: str, run: Callable[[Sequence[torch.Tensor]], torch.Tensor]) -> Any:
    """Defines an op that reads no data, and so is its own fake implementation."""
    return _define(name, "(Tensor[] tensors) -> Tensor", run, run)


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(name + schema, tags=_TAGS)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"pagewarp::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.pagewarp, name).default
