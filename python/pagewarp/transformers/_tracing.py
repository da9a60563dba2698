"""What may be done while PyTorch compiles a model or captures a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """Makes torch.compile break its graph here rather than trace the function."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def may_wait(device: torch.device) -> bool:
    """Whether the host is allowed to read a tensor's values."""
    return not torch.compiler.is_compiling() and not is_capturing(device)
