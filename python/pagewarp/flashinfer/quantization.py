"""Packing of boolean masks, eight entries to a byte."""

from __future__ import annotations

import torch

from pagewarp.flashinfer import _batch

__all__ = ["packbits", "segment_packbits"]


def packbits(x: torch.Tensor, bitorder: str = "big") -> torch.Tensor:
    """Packs the elements of `x` into uint8. Attention masks need `bitorder="little"`."""
    _check_bitorder("packbits", bitorder)
    bits = torch.nn.functional.pad(x.flatten().bool(), (0, -x.numel() % 8))
    shifts = torch.arange(8, dtype=torch.uint8, device=x.device)
    if bitorder == "big":
        shifts = 7 - shifts
    return (bits.view(torch.uint8).view(-1, 8) << shifts).sum(1, dtype=torch.uint8)


def segment_packbits(
    x: torch.Tensor, indptr: torch.Tensor, bitorder: str = "big"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Packs each `x[indptr[b] : indptr[b + 1]]` from a new byte on.

    Returns the bytes, and each segment's offset among them. Their count depends on `indptr`, so
    this waits for a GPU that holds it.
    """
    _check_bitorder("segment_packbits", bitorder)
    bounds = indptr.tolist()
    lens = indptr.diff().tolist()
    if min(bounds[0], *lens, 0) < 0 or bounds[-1] > len(x):
        raise ValueError(
            f"segment_packbits: indptr goes from {bounds[0]} to {bounds[-1]}; "
            f"it must never fall, and stay within the {len(x)} elements of x"
        )
    zeros = x.new_zeros(7)
    pieces = [zeros[:0]]
    for segment in torch.split(x[bounds[0] : bounds[-1]], lens) if lens else ():
        pieces += (segment, zeros[: -len(segment) % 8])
    offsets = _batch.offsets((indptr.diff() + 7) // 8)
    return packbits(torch.cat(pieces), bitorder), offsets.to(x.device, torch.int32)


def _check_bitorder(operation: str, bitorder: str) -> None:
    if bitorder not in ("big", "little"):
        raise ValueError(f"{operation}: bitorder is {bitorder!r}; it must be 'big' or 'little'")
