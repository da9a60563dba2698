"""What follows from a batch's lengths. All of it is computed on the device, with no waiting."""

from __future__ import annotations

from typing import NamedTuple

import torch

from pagewarp._options import CustomMask
from pagewarp.flashinfer import _common


class Batch(NamedTuple):
    """Index tensors, in the order of `plan`. Ragged keys have neither of the last two."""

    qo_indptr: torch.Tensor
    kv_indptr: torch.Tensor
    indices: torch.Tensor | None = None
    last_page_len: torch.Tensor | None = None

    def lengths(self, page_size: int | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Each request's queries and keys, as int64."""
        queries, spans = self.qo_indptr.diff().long(), self.kv_indptr.diff().long()
        if self.last_page_len is None or page_size is None:
            return queries, spans
        return queries, ((spans - 1) * page_size + self.last_page_len) * (spans > 0)


def custom_mask(
    entries: torch.Tensor, batch: Batch, page_size: int | None, *, packed: bool
) -> CustomMask:
    queries, keys = batch.lengths(page_size)
    sizes = queries * keys
    return CustomMask(entries, offsets((sizes + 7) // 8 if packed else sizes))


def packed_mask(entries: torch.Tensor, batch: Batch, page_size: int | None) -> CustomMask:
    """Packs bool entries, starting each request on a new byte.

    The exact size is known only on the device, so the result may end in unused bytes.
    """
    queries, keys = batch.lengths(page_size)
    sizes = queries * keys
    first_entries, first_bytes = offsets(sizes), offsets((sizes + 7) // 8)
    byte = torch.arange(len(entries) // 8 + len(sizes), device=entries.device)
    request = torch.searchsorted(first_bytes[1:], byte, right=True)
    starts = ((first_entries - 8 * first_bytes)[request] + 8 * byte).clamp_(0, len(entries))
    octets = torch.nn.functional.pad(entries.view(torch.uint8), (0, 8)).unfold(0, 8, 1)[starts]
    shifts = torch.arange(8, dtype=torch.uint8, device=entries.device)
    return CustomMask((octets << shifts).sum(1, dtype=torch.uint8), first_bytes)


def shift_alibi_lse(lse: torch.Tensor, batch: Batch, page_size: int | None, unit: float) -> None:
    """FlashInfer measures ALiBi's distances from a query's row, not from its position.

    That adds slope * (Lk - Lq) to all of a row's scores, which shows only in the log-sum-exp.
    """
    queries, keys = batch.lengths(page_size)
    rows = torch.arange(len(lse), dtype=torch.int32, device=lse.device)
    request = torch.searchsorted(batch.qo_indptr[1:], rows, right=True)
    shifts = torch.nn.functional.pad(keys - queries, (0, 1))[request]
    lse.add_(shifts[:, None] * _common.alibi_slopes(lse.shape[1], lse.device), alpha=unit)


def offsets(sizes: torch.Tensor) -> torch.Tensor:
    """Where each of these runs starts when they are laid end to end, and where the last ends."""
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
