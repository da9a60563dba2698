"""A step's chunks, as the tensors that the kernels read."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.cache import PAGE_SIZE
from engine.scheduler import Chunk


class Batch(NamedTuple):
    # For each token. The chunks lie end to end.
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # Where in the cache its key and value go.
    # For each request.
    query_indptr: Tensor
    pages: Tensor
    kv_lens: Tensor
    seeds: Tensor
    offsets: Tensor  # The count of its draws so far. With its seed, that fixes its next draw.

    def to(self, device: str) -> "Batch":
        return Batch(*(tensor.to(device) for tensor in self))


def make_batch(chunks: Sequence[Chunk], padding: int = 0) -> Batch:
    """On the CPU. A row of padding is a token with no keys and no slot, so it changes nothing."""
    requests = [chunk.request for chunk in chunks]
    places = [(r, r.cached + i) for r, tokens in chunks for i in range(len(tokens))]
    width = max((len(r.pages) for r in requests), default=0)

    def padded(values: list[Any], fill: object, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values + [fill] * padding, dtype=dtype)

    lengths = [len(chunk.tokens) for chunk in chunks] + [1] * padding
    return Batch(
        tokens=padded([token for chunk in chunks for token in chunk.tokens], 0),
        positions=padded([at for _, at in places], 0),
        slots=padded(
            [r.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for r, at in places], -1
        ),
        query_indptr=torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
        pages=padded([r.pages + [-1] * (width - len(r.pages)) for r in requests], [-1] * width),
        kv_lens=padded([r.cached + len(tokens) for r, tokens in chunks], 0),
        seeds=padded([r.seed for r in requests], 0, torch.int64),
        offsets=padded([len(r.output) for r in requests], 0, torch.int64),
    )
