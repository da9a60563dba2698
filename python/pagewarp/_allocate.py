"""Uninitialised outputs and workspaces, in the framework and on the device of an input.

`like` is that input, and `name` and `output` are what an error calls it and the new tensor.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import Any

from pagewarp import _tensors
from pagewarp._tensors import Tensor


def empty(
    operation: str, name: str, like: Any, shape: Sequence[int], dtype: str, output: str = "out"
) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(like, torch.Tensor):
        kind = getattr(torch, dtype)
        # PyTorch reads separate sizes a microsecond faster than a tuple.
        return like.new_empty(*shape, dtype=kind) if shape else like.new_empty((), dtype=kind)
    if _tensors.dtype_of(like) is None:
        raise refusal(operation, name, like, output)
    if dtype in _tensors.ML_DTYPES and "ml_dtypes" not in sys.modules:
        raise TypeError(f"{operation}: out_dtype is {dtype}; for NumPy, import ml_dtypes first")
    return sys.modules["numpy"].empty(shape, dtype)


def rows(
    operation: str,
    name: str,
    like: Any,
    width: int | None = None,
    dtype: str | None = None,
    output: str = "out",
) -> Any:
    """Contiguous, with a row for each of `like`, and by default with its width and its type."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(like, torch.Tensor)):
        shape = getattr(like, "shape", ())
        shape = shape if width is None else (*shape[:-1], width)
        return empty(operation, name, like, shape, dtype or str(_tensors.dtype_of(like)), output)
    if like.layout is not torch.strided:
        raise TypeError(f"{operation}: {name} has layout {like.layout}; it must be a dense tensor")
    shape, kind = like.shape, dtype and getattr(torch, dtype)
    if width is None or (shape and shape[-1] == width):  # A microsecond faster than a shape.
        return torch.empty_like(like, dtype=kind, memory_format=torch.contiguous_format)
    return like.new_empty(*shape[:-1], width, dtype=kind)


def lse(operation: str, name: str, like: Any) -> Any:
    """float32, with one element for each row of `like`."""
    return empty(operation, name, like, getattr(like, "shape", ())[:2], "float32", "lse")


def workspace(operation: str, size_bytes: int, device: _tensors.Device) -> Tensor:
    """GPU memory from PyTorch's allocator, which knows about streams and graph capture."""
    try:
        import torch  # noqa: PLC0415
    except ImportError:
        pass
    else:
        if torch.cuda.is_available():
            return torch.empty(size_bytes, dtype=torch.uint8, device=torch.device(*device))
    raise ValueError(
        f"{operation}: workspace is None, and PyTorch is missing or cannot use the GPU; "
        f"pass {size_bytes} bytes on cuda:{device.ordinal}"
    )


def checked_size(operation: str, name: str, value: Any, least: int, most: int) -> int:
    """An argument that sizes an output, which the native library would check too late."""
    if _tensors.is_bool(value) or not hasattr(value, "__index__"):
        raise TypeError(f"{operation}: {name} is of type {type(value).__name__}; it must be an int")
    if not least <= (size := operator.index(value)) <= most:
        raise ValueError(f"{operation}: {name} is {value}; it must be from {least} to {most}")
    return size


def refusal(operation: str, name: str, like: object, output: str = "out") -> TypeError:
    """For an input that is neither a PyTorch tensor nor a NumPy array."""
    found = f"{name} is of type {type(like).__name__}"
    if not hasattr(like, "__dlpack__"):
        return TypeError(f"{operation}: {found}; it must be a tensor")
    return TypeError(
        f"{operation}: {output} is None, and {found}; "
        f"pass {output}, which is only allocated for PyTorch and NumPy"
    )
