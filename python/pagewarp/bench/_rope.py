"""The workload of `apply_rope`, in bfloat16."""

from collections.abc import Callable

import torch

from pagewarp._rope import RopeCache, apply_rope
from pagewarp.bench._layer_cases import RopeCase
from pagewarp.bench._layers import BOUND, checked_error, sampled_rows
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate, require_memory

_POSITIONS = 8192


class RopeWorkload:
    """Slices of one projection, at random positions. A cache has its slots shuffled."""

    def __init__(self, case: RopeCase, device: str) -> None:
        self.case = case
        tokens, dim = case.tokens, case.head_dim
        input_bytes = 2 * tokens * (case.query_heads + case.kv_heads * (1 + case.appends)) * dim
        self.flops = 0
        self.bytes_moved = 2 * input_bytes
        require_memory(device, self.bytes_moved)
        self.copies = 1 if device == "cpu" else copies_for(input_bytes)
        generator = torch.Generator(device).manual_seed(0)
        heads = [case.query_heads, case.kv_heads, case.kv_heads]
        packed = torch.randn(tokens, sum(heads), dim, generator=generator, device=device)
        self.inputs = [torch.split(packed.bfloat16(), heads, 1) for _ in range(self.copies)]
        self._outs = [part.new_empty(part.shape) for part in self.inputs[0]]
        self.positions = torch.randint(_POSITIONS, (tokens,), generator=generator, device=device)
        self.slots = torch.randperm(tokens, generator=generator, device=device)
        frequencies = 1e4 ** (torch.arange(0, dim, 2, device=device).double() / -dim)
        angles = torch.arange(_POSITIONS, device=device).outer(frequencies)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        self._table = self.cos_sin.float() if case.table else None

    def candidate(self) -> Candidate:
        return Candidate(self._call, self._check)

    def _call(self, copy: int) -> object:
        (q, k, v), (q_out, k_out, v_out) = self.inputs[copy], self._outs
        return apply_rope(
            q,
            k,
            self.positions,
            cos_sin=self._table,
            q_out=q_out,
            k_out=None if self.case.appends else k_out,
            cache=RopeCache(v, k_out, v_out, self.slots) if self.case.appends else None,
        )

    def _check(self, compute: Callable[[], object]) -> float:
        for out in self._outs:
            out.fill_(torch.nan)
        compute()
        return self.error_of(*self._outs)

    def error_of(self, q_out: torch.Tensor, k_out: torch.Tensor, v_out: torch.Tensor) -> float:
        """With a cache, the last two are its rows. Otherwise `v_out` is not read."""
        rows = sampled_rows(self.slots)
        q, k, v = self.inputs[0]
        cos, sin = self.cos_sin[self.positions[rows], None].chunk(2, 2)
        a, b = torch.cat([q[rows], k[rows]], 1).chunk(2, 2)
        exact = [torch.cat([a * cos - b * sin, b * cos + a * sin], 2)]
        got = [q_out[rows], k_out[self.slots[rows] if self.case.appends else rows]]
        if self.case.appends:
            exact.append(v[rows].double())
            got.append(v_out[self.slots[rows]])
        return checked_error(torch.cat(got, 1), torch.cat(exact, 1), BOUND)
