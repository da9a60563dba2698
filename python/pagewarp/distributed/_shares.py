"""Which rank holds which token."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Length = TypeVar("Length", int, Tensor)


class Share(NamedTuple):
    """The new tokens that a rank computes in one step. All are int64 [tokens], on its device."""

    rows: Tensor
    """Each token's index among the new tokens of the whole batch, laid request after request."""
    positions: Tensor
    """Its position in its request, as RoPE needs it."""
    slots: Tensor
    """Its slot in this rank's cache, as `append_kv` takes it; -1 if this rank does not hold it."""


def share_len(length: Length, rank: int, world_size: int) -> Length:
    """How many of a request's first `length` tokens the rank holds.

    `length` is an int or an integer tensor, and is not negative.
    """
    if not 0 <= rank < world_size:
        raise ValueError(
            f"distributed.share_len: rank is {rank}; "
            f"it must be at least 0 and below world_size={world_size}"
        )
    return (length + (world_size - 1 - rank)) // world_size


def share_lens(lengths: Tensor, world_size: int) -> Tensor:
    """From [requests] to [ranks, requests]."""
    return torch.stack([share_len(lengths, rank, world_size) for rank in range(world_size)])


def indptr_of(counts: Tensor) -> Tensor:
    """Running sums along the last axis, from 0."""
    return torch.nn.functional.pad(counts.cumsum(-1), (1, 0))


def list_tokens(first: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The request and the index of each token, if request b has `counts[b]` from `first[b]` on."""
    requests = torch.repeat_interleave(counts)
    offsets = first - indptr_of(counts)[:-1]
    return requests, torch.arange(len(requests), device=counts.device) + offsets[requests]
