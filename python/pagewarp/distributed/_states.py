"""Merging the attention states of any number of ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pagewarp._merge import merge_states

_MOST_IN_ONE_MERGE = 8


class State(NamedTuple):
    """Some queries' result over some keys. Both are float32, so the output is rounded only once."""

    out: Tensor
    lse: Tensor


def merge_into_first(states: Sequence[State]) -> State:
    outs, lses = zip(*states, strict=True)
    return State(*merge_states(outs, lses, out=outs[0], lse=lses[0]))


class LastMerge:
    """Turns states into the output. The sinks join here, and so are counted once."""

    def __init__(self, value_dim: int, device: torch.device) -> None:
        self._zeros = torch.zeros(value_dim, dtype=torch.float32, device=device)
        self._no_sink = torch.full((1,), -math.inf, dtype=torch.float32, device=device)

    def __call__(self, states: Sequence[State], sinks: Tensor | None, out: Tensor) -> Tensor:
        """Fills `out`, and returns its log-sum-exp. It may overwrite the states."""
        states = list(states)
        if sinks is not None or len(states) == 1:
            lse = self._no_sink if sinks is None else sinks
            states.append(State(self._zeros.expand(out.shape), lse.expand(out.shape[:2])))
        while len(states) > _MOST_IN_ONE_MERGE:
            states[:_MOST_IN_ONE_MERGE] = [merge_into_first(states[:_MOST_IN_ONE_MERGE])]
        outs, lses = zip(*states, strict=True)
        return merge_states(outs, lses, out=out)[1]
