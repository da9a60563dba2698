"""The workload of `apply_rope`, in bfloat16."""

from collections.abc import Callable

import torch

from pagewarp._rope import RopeCache, apply_rope
from pagewarp.bench._layer_cases import RopeCase
from pagewarp.bench._layers import BOUND, checked_error, sampled_rows
from pagewarp.bench._shaped import require_memory
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate

_HEADS, _KV_HEADS, _DIM = 32, 8, 128
_POSITIONS = 8192


class RopeWorkload:
    """Slices of one projection, at random positions. A cache has its slots shuffled."""

    def __init__(self, case: RopeCase, device: str) -> None:
        tokens = case.tokens
        input_bytes = 2 * tokens * (_HEADS + _KV_HEADS * (1 + case.appends)) * _DIM
        self.flops = 0
        self.bytes_moved = 2 * input_bytes
        require_memory(device, self.bytes_moved)
        self.copies = 1 if device == "cpu" else copies_for(input_bytes)
        generator = torch.Generator(device).manual_seed(0)
        heads = [_HEADS, _KV_HEADS, _KV_HEADS]
        packed = torch.randn(tokens, sum(heads), _DIM, generator=generator, device=device)
        self._inputs = [torch.split(packed.bfloat16(), heads, 1) for _ in range(self.copies)]
        self._outs = [part.new_empty(part.shape) for part in self._inputs[0]]
        self._positions = torch.randint(_POSITIONS, (tokens,), generator=generator, device=device)
        self._slots = torch.randperm(tokens, generator=generator, device=device)
        frequencies = 1e4 ** (torch.arange(0, _DIM, 2, device=device).double() / -_DIM)
        angles = torch.arange(_POSITIONS, device=device).outer(frequencies)
        self._cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        self._table = self._cos_sin.float() if case.table else None
        self._appends = case.appends

    def candidate(self) -> Candidate:
        return Candidate(self._call, self._check)

    def _call(self, copy: int) -> object:
        (q, k, v), (q_out, k_out, v_out) = self._inputs[copy], self._outs
        return apply_rope(
            q,
            k,
            self._positions,
            cos_sin=self._table,
            q_out=q_out,
            k_out=None if self._appends else k_out,
            cache=RopeCache(v, k_out, v_out, self._slots) if self._appends else None,
        )

    def _check(self, compute: Callable[[], object]) -> float:
        for out in self._outs:
            out.fill_(torch.nan)
        compute()
        rows = sampled_rows(self._slots)
        (q, k, v), (q_out, k_out, v_out) = self._inputs[0], self._outs
        cos, sin = self._cos_sin[self._positions[rows], None].chunk(2, 2)
        a, b = torch.cat([q[rows], k[rows]], 1).chunk(2, 2)
        exact = [torch.cat([a * cos - b * sin, b * cos + a * sin], 2)]
        got = [q_out[rows], k_out[self._slots[rows] if self._appends else rows]]
        if self._appends:
            exact.append(v[rows].double())
            got.append(v_out[self._slots[rows]])
        return checked_error(torch.cat(got, 1), torch.cat(exact, 1), BOUND)
