"""Checks of what never reaches the native library as the caller gave it."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

MAX_KV_LEN = 1 << 30


def check_names(operation: str, given: Mapping[str, object], taken: Mapping[str, object]) -> None:
    for name in given:
        if name not in taken:
            raise TypeError(f"{operation}: {name} is not an argument that it takes")


def check_tensor(
    operation: str,
    name: str,
    tensor: object,
    dtype: torch.dtype,
    device: torch.device,
    **axes: int | None,
) -> None:
    """An axis of None may have any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{operation}: {name} is of type {type(tensor).__name__}; it must be a PyTorch tensor"
        )
    if tensor.dtype != dtype:
        raise TypeError(f"{operation}: {name} has dtype {tensor.dtype}; it must be {dtype}")
    if tensor.device != device:
        raise ValueError(f"{operation}: {name} is on {tensor.device}; it must be on {device}")
    sizes = zip(axes.values(), tensor.shape, strict=False)
    if tensor.ndim != len(axes) or any(wanted not in (None, size) for wanted, size in sizes):
        rule = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{operation}: {name} has shape {list(tensor.shape)}; it must be [{rule}]")


def checked_count(operation: str, name: str, value: Any, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{operation}: {name} is {value!r}; it must be an int")
    count = int(value)
    if count < 0 or (most is not None and count > most):
        rule = "at least 0" if most is None else f"from 0 to {most}"
        raise ValueError(f"{operation}: {name} is {count}; it must be {rule}")
    return count


def checked_window(operation: str, window_left: object) -> int | None:
    if window_left is None:
        return None
    return min(checked_count(operation, "window_left", window_left), MAX_KV_LEN)


def checked_lengths(operation: str, name: str, lengths: object) -> list[int]:
    if not isinstance(lengths, Sequence):
        raise TypeError(
            f"{operation}: {name} is of type {type(lengths).__name__}; it must be a list of ints"
        )
    return [checked_count(operation, f"{name}[{b}]", n, MAX_KV_LEN) for b, n in enumerate(lengths)]


def check_most(operation: str, what: str, count: int, limit: str, most: int) -> None:
    if count > most:
        raise ValueError(
            f"{operation}: the batch has {count} {what}; it may have at most {limit}={most}"
        )
