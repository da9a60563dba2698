"""Brings index tensors to a wrapper's device without waiting for it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

_CHUNK_ENTRIES = 1 << 16


def as_int32(operation: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"{operation}: {name} is of type {type(tensor).__name__}; it must be a tensor"
        )
    if tensor.ndim != 1:
        raise ValueError(f"{operation}: {name} has shape {list(tensor.shape)}; it must have 1 axis")
    if tensor.dtype is torch.int32:
        return tensor.contiguous()
    if tensor.dtype not in (torch.int64, torch.uint32):
        raise TypeError(f"{operation}: {name} has dtype {tensor.dtype}; it must be int32")
    return tensor.int()


class Uploader:
    """Packs the CPU tensors of one plan into pinned memory, and sends them in one copy.

    No part of a pinned chunk is written twice, and PyTorch's allocator keeps a dropped chunk until
    the copies from it have run. So a queued copy is safe however far the host runs ahead.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._chunk = torch.empty(0, dtype=torch.int32, device="cpu")
        self._entries = self._chunk.numpy()
        self._used = 0

    def upload(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Takes int32 vectors. Those that are on a GPU already are returned as they are."""
        arrays = [tensor.numpy() for tensor in tensors if tensor.is_cpu]
        if not arrays:
            return tensors
        sizes = [len(array) for array in arrays]
        span = self._reserve(sum(sizes))
        np.concatenate(arrays, out=self._entries[span])
        packed = self._chunk[span].to(self._device, non_blocking=True)
        parts = iter(packed.split_with_sizes(sizes))
        return [next(parts) if tensor.is_cpu else tensor for tensor in tensors]

    def _reserve(self, count: int) -> slice:
        if self._used + count > len(self._entries):
            size, pinned = max(_CHUNK_ENTRIES, 4 * count), self._device.type == "cuda"
            self._chunk = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=pinned)
            self._entries = self._chunk.numpy()
            self._used = 0
        self._used += count
        return slice(self._used - count, self._used)
