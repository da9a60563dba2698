"""Workloads for the sparse indexer: its logits, its selection and its schedule."""

from collections.abc import Callable
from functools import cached_property

import torch

from pagewarp._indexer import (
    PagedIndexerKeys,
    RaggedIndexerKeys,
    indexer_logits,
    indexer_schedule,
    indexer_select,
    indexer_select_workspace_size,
)
from pagewarp.bench._checks import WrongResultError, check_rows, sample_rows
from pagewarp.bench._deepseek_cases import IndexerShape
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate

_CHANNELS = 128
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_FP8_BOUND, _FP4_BOUND = 2e-3, 1e-5  # Hopper's FP8 products keep about 14 bits.
_CHECKED_ROWS = 8
_WIDENED_KEYS = 1 << 20  # In float64 at a time.


def _quantised(values: torch.Tensor, fp4: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes of each row's channels, and the four bytes of its scale."""
    if not fp4:
        scales = values.abs().amax(-1, keepdim=True) / 448
        return (values / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales.view(torch.uint8)
    blocks = torch.unflatten(values, -1, (4, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    grid = values.new_tensor(_E2M1)
    codes = torch.bucketize(blocks.abs() / exponents.exp2(), (grid[1:] + grid[:-1]) / 2)
    codes = (codes.to(torch.uint8) + 8 * (blocks < 0).to(torch.uint8)).flatten(-2)
    return codes[..., ::2] + 16 * codes[..., 1::2], (exponents[..., 0] + 127).to(torch.uint8)


def real_values(data: torch.Tensor, scales: torch.Tensor, fp4: bool) -> torch.Tensor:
    if not fp4:
        return data.view(torch.float8_e4m3fn).double() * scales.view(torch.float32).double()
    grid = torch.tensor([*_E2M1, *(-x for x in _E2M1)], dtype=torch.float64, device=data.device)
    codes = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    return grid[codes.long()] * (scales.double() - 127).exp2().repeat_interleave(32, -1)


class IndexerWorkload:
    """Requests of one length, in shuffled pages. The schedule is made beforehand."""

    def __init__(self, shape: IndexerShape, device: str = "cuda") -> None:
        self.shape = shape
        generator = torch.Generator(device).manual_seed(0)
        rows, count = shape.requests * shape.tokens, shape.requests * shape.keys

        def normal(*sizes: int) -> torch.Tensor:
            return torch.randn(sizes, generator=generator, device=device)

        self._q, self._q_scales = _quantised(normal(rows, shape.heads, _CHANNELS), shape.fp4)
        if not shape.fp4:
            self._q_scales = torch.ones(rows, shape.heads, 1, device=device).view(torch.uint8)
        self._weights = normal(rows, shape.heads)
        self._k, self._k_scales = _quantised(normal(count, _CHANNELS), shape.fp4)
        last = torch.arange(shape.keys - shape.tokens, shape.keys, device=device) + 1
        self._ends = last.int().repeat(shape.requests)
        order = torch.randperm(count // shape.page_size, generator=generator, device=device)
        self._pages = order.int().view(shape.requests, -1)

        key_bytes = self._k.nbytes + self._k_scales.nbytes
        logits = int(self._ends.sum())
        self.flops = 2 * logits * shape.heads * _CHANNELS
        self.bytes_moved = key_bytes + self._q.nbytes + 4 * (rows * shape.picks or logits)
        self.copies = 1 if device == "cpu" else copies_for(key_bytes)
        self.keys = [self._new_keys() for _ in range(self.copies)]

    def _new_keys(self) -> PagedIndexerKeys | RaggedIndexerKeys:
        shape = self.shape
        if shape.ragged:
            k = self._k.clone().view(torch.uint8 if shape.fp4 else torch.float8_e4m3fn)
            scales = self._k_scales.view(torch.int32 if shape.fp4 else torch.float32)
            return RaggedIndexerKeys(k, scales[:, 0].clone(), self._ends * 0, self._ends)
        count = self._pages.numel()
        pages = torch.cat([self._k.view(count, -1), self._k_scales.view(count, -1)], 1)
        cache = torch.empty_like(pages)
        cache[self._pages.flatten()] = pages
        lengths = self._ends[shape.tokens - 1 :: shape.tokens].contiguous()
        cache = cache.view(count, shape.page_size, -1)
        return PagedIndexerKeys(cache, self._pages, lengths, indexer_schedule(lengths))

    def _queries(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self.shape.fp4:
            return self._q, self._q_scales.view(torch.int32)[..., 0]
        return self._q.view(torch.float8_e4m3fn), None

    def _exact(self, row: int) -> torch.Tensor:
        shape = self.shape
        first = row // shape.tokens * shape.keys
        own = slice(first, first + int(self._ends[row]))
        k = real_values(self._k[own], self._k_scales[own], shape.fp4)
        q = real_values(self._q[row], self._q_scales[row], shape.fp4)
        return (k @ q.T).relu() @ self._weights[row].double()

    def _checked_rows(self) -> list[int]:
        rows = sample_rows(len(self._q))
        return [*rows[: -1 : -(-len(rows) // _CHECKED_ROWS)], rows[-1]]

    @cached_property
    def _reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self._checked_rows()
        exact = self._weights.new_zeros(len(rows), self.shape.keys, dtype=torch.float64)
        for line, row in zip(exact, rows, strict=True):
            line[: self._ends[row]] = self._exact(row)
        return torch.tensor(rows, device=exact.device), exact

    def error_of(self, logits: torch.Tensor, bound: float) -> float:
        """The worst error of a sampled row, over the keys that it sees."""
        unused = torch.arange(self.shape.keys, device=logits.device) >= self._ends[:, None]
        return check_rows(logits.masked_fill(unused, 0), *self._reference, bound)

    def widened(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The queries, the heads' weights and the keys in their order, as bfloat16."""
        fp4 = self.shape.fp4
        q = real_values(self._q, self._q_scales, fp4)
        parts = zip(
            *(torch.split(t, _WIDENED_KEYS) for t in (self._k, self._k_scales)), strict=True
        )
        k = torch.cat([real_values(data, scales, fp4).bfloat16() for data, scales in parts])
        return q.bfloat16(), self._weights.bfloat16(), k

    def candidate(self) -> Candidate:
        return self._selection() if self.shape.picks else self._logits()

    def _logits(self) -> Candidate:
        q, q_scales = self._queries()
        out = self._weights.new_empty(len(q), self.shape.keys)

        def call(copy: int) -> object:
            return indexer_logits(q, self._weights, self.keys[copy], q_scales=q_scales, out=out)

        def check(compute: Callable[[], object]) -> float:
            out.fill_(torch.nan)
            compute()
            return self.error_of(out, _FP4_BOUND if self.shape.fp4 else _FP8_BOUND)

        return Candidate(call, check)

    def _selection(self) -> Candidate:
        (q, q_scales), shape = self._queries(), self.shape
        out = self._ends.new_empty(len(q), shape.picks)
        size = indexer_select_workspace_size(len(q), shape.keys, device=q.device)
        workspace = self._q.new_empty(size.preferred)

        def call(copy: int) -> object:
            inputs = q, self._weights, self.keys[copy], shape.picks
            return indexer_select(*inputs, q_scales=q_scales, out=out, workspace=workspace)

        def check(compute: Callable[[], object]) -> float:
            out.fill_(-1)
            compute()
            return max(self._shortfall(row, out[row]) for row in self._checked_rows())

        return Candidate(call, check)

    def _shortfall(self, row: int, picks: torch.Tensor) -> float:
        """How far the worst pick is below the k-th logit, in standard deviations of the row."""
        shape, logits = self.shape, self._exact(row)
        slots = torch.arange(len(logits), device=picks.device)
        if not shape.ragged:
            pages = self._pages[row // shape.tokens, slots // shape.page_size]
            slots = pages * shape.page_size + slots % shape.page_size
        picked = logits[torch.isin(slots, picks)]
        wanted = min(shape.picks, len(logits))
        if len(picked) != wanted:
            raise WrongResultError(f"row {row} has {len(picked)} of its {wanted} picks")
        error = float((logits.topk(wanted).values[-1] - picked.min()) / logits.std())
        if not error < _FP8_BOUND:
            raise WrongResultError(f"a pick of row {row} is too low, by {error:.3g} deviations")
        return error

    def scheduler(self) -> Candidate:
        """Calls only `indexer_schedule`. Requests of one length must be spread evenly."""
        keys = self.keys[0]
        assert isinstance(keys, PagedIndexerKeys)
        lengths = torch.as_tensor(keys.lengths)
        out = indexer_schedule(lengths)
        even = torch.arange(len(out), device=out.device) * len(lengths) // (len(out) - 1)

        def check(compute: Callable[[], object]) -> float:
            out.fill_(-1)
            compute()
            if not torch.equal(out[:, 0], even.int()):
                raise WrongResultError("the schedule's shares are uneven")
            return 0.0

        return Candidate(lambda _: indexer_schedule(lengths, out=out), check)
