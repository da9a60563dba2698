"""Several tensors in one message. It is of bytes, as not every back end takes every type."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 16


class Parcel:
    """The layout of a message: tensors with equally many rows, one after the other.

    Args:
        parts: For each tensor, the shape of a row and the type.
    """

    def __init__(self, *parts: tuple[Sequence[int], torch.dtype]) -> None:
        self._parts = [(shape, dtype, math.prod(shape) * dtype.itemsize) for shape, dtype in parts]
        self.row_bytes = sum(row_bytes for *_, row_bytes in self._parts)

    def new(self, rows: int, device: torch.device) -> Tensor:
        """An uninitialised message. It is never empty, so no back end meets a null address."""
        size = sum(_aligned(rows * row_bytes) for *_, row_bytes in self._parts)
        return torch.empty(max(size, _ALIGNMENT), dtype=torch.uint8, device=device)

    def open(self, message: Tensor, rows: int) -> list[Tensor]:
        """Views of the tensors. Leading axes of `message` lead in them too."""
        tensors, start = [], 0
        for shape, dtype, row_bytes in self._parts:
            part = message[..., start : start + rows * row_bytes].view(dtype)
            tensors.append(part.view(*message.shape[:-1], rows, *shape))
            start += _aligned(rows * row_bytes)
        return tensors


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
