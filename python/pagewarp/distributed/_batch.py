"""A prefill batch, divided among the ranks. Every rank works out the counts of all, on the host."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pagewarp.distributed._shares import Share, indptr_of, list_tokens, share_lens


class VisibleKeys(NamedTuple):
    """The keys that any new token may see under one window: those that would have to travel."""

    counts: list[int]
    """Of each rank."""
    indptr: Tensor
    """[ranks, requests + 1], on the device like the next."""
    first: Tensor
    """[ranks, requests]: the index of the first, among the rank's keys of the request."""


class Batch:
    """Tensors of [ranks, ...] are int32, and on the device of `pages`."""

    def __init__(
        self,
        pages: Tensor,
        page_size: int,
        kv_lens: list[int],
        query_lens: list[int],
        rank: int,
        size: int,
    ) -> None:
        self.pages = pages
        self._page_size, self._rank, self._size = page_size, rank, size
        self._ends, self._new = torch.tensor([kv_lens, query_lens], dtype=torch.int64, device="cpu")
        self._starts = self._ends - self._new
        self._held, self._cached = share_lens(self._ends, size), share_lens(self._starts, size)
        self._visible: dict[int | None, VisibleKeys] = {}
        self._places: dict[int | None, tuple[Tensor, Tensor]] = {}

        queries = self._held - self._cached
        self.query_counts: list[int] = queries.sum(1).tolist()
        self.query_indptr = self._upload(indptr_of(queries))
        self.own_kv_lens = self._upload(self._held[rank])
        self._first_queries = self._upload(torch.stack([self._cached, self._cached - 1]))

    def first_query(self, query_rank: int, key_rank: int) -> Tensor:
        """Where one rank's first new tokens stand among another's keys: at the last key that is
        not after them. Token i of a lower rank comes before key i of a higher."""
        return self._first_queries[int(query_rank < key_rank), query_rank]

    def share(self) -> Share:
        first = self._cached[self._rank]
        requests, index = list_tokens(first, self._held[self._rank] - first)
        positions = index * self._size + self._rank
        rows = positions + (indptr_of(self._new)[:-1] - self._starts)[requests]
        page, offset = self._locate(requests, index)
        device = self.pages.device
        return Share(rows.to(device), positions.to(device), page * self._page_size + offset)

    def visible_keys(self, window: int | None) -> VisibleKeys:
        if window not in self._visible:
            first = self._first_visible(window)
            counts = self._held - first
            self._visible[window] = VisibleKeys(
                counts.sum(1).tolist(), self._upload(indptr_of(counts)), self._upload(first)
            )
        return self._visible[window]

    def own_places(self, window: int | None) -> tuple[Tensor, Tensor]:
        """The page id and the offset of each of this rank's visible keys."""
        if window not in self._places:
            first = self._first_visible(window)[self._rank]
            tokens = list_tokens(first, self._held[self._rank] - first)
            self._places[window] = self._locate(*tokens)
        return self._places[window]

    def _first_visible(self, window: int | None) -> Tensor:
        starts = self._starts
        first = torch.zeros_like(starts) if window is None else (starts - window).clamp(min=0)
        return share_lens(torch.where(self._new > 0, first, self._ends), self._size)

    def _locate(self, requests: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        requests, index = requests.to(self.pages.device), index.to(self.pages.device)
        return self.pages[requests, index // self._page_size].long(), index % self._page_size

    def _upload(self, values: Tensor) -> Tensor:
        return values.to(self.pages.device, torch.int32)
