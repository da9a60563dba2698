"""Inputs of the indexer with everything unused poisoned, and their logits in float64."""

from dataclasses import dataclass, replace

import torch

from pagewarp._indexer import PagedIndexerKeys, RaggedIndexerKeys

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
WILD_PAGE = 0x7FFFFFF0
# Of the sum of the terms' sizes. Hopper's FP8 products keep about 14 bits.
FP8_ERROR, FP4_ERROR = 1e-3, 1e-5


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def random_fp4(generator, shape, exponents):
    """Bytes, scale words, and the values that they stand for."""
    codes = torch.randint(16, (*shape, 128), generator=generator)
    scales = torch.randint(*exponents, (*shape, 4), generator=generator)
    values = E2M1[codes % 8] * (1 - 2 * (codes // 8))
    values *= (2.0 ** (scales.double() - 127)).repeat_interleave(32, -1)
    data = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    return data, scales.to(torch.uint8).view(torch.int32)[..., 0], values


def random_fp8(generator, shape):
    data = torch.randn(*shape, 128, generator=generator).to(torch.float8_e4m3fn)
    scales = torch.rand(shape, generator=generator) + 0.5
    return data, scales, data.double() * scales.double()[..., None]


@dataclass(frozen=True)
class Format:
    fp4: bool = False
    heads: int = 64
    key_exponents: tuple = (124, 129)
    query_exponents: tuple = (124, 131)

    def keys(self, generator, count):
        if self.fp4:
            return random_fp4(generator, (count,), self.key_exponents)
        return random_fp8(generator, (count,))

    def queries(self, generator, rows):
        if self.fp4:
            return random_fp4(generator, (rows, self.heads), self.query_exponents)
        data, _, _ = random_fp8(generator, (rows, self.heads))
        return data, None, data.double()


@dataclass
class Inputs:
    q: torch.Tensor
    q_scales: torch.Tensor | None
    weights: torch.Tensor
    keys: PagedIndexerKeys | RaggedIndexerKeys
    q_values: torch.Tensor
    key_values: list  # For each row, of every key that its columns stand for.
    spans: list

    def with_keys(self, **fields):
        return replace(self, keys=self.keys._replace(**fields))

    def arguments(self, target):
        def put(value):
            return target.put(value) if isinstance(value, torch.Tensor) else value

        keys = type(self.keys)(*map(put, self.keys))
        values = {"q": self.q, "weights": self.weights, "q_scales": self.q_scales}
        return {"keys": keys, **{name: put(value) for name, value in values.items()}}

    def exact(self, columns):
        """The logits, how far off each may be, and which of them exist."""
        logits, slack = torch.zeros(2, len(self.spans), columns, dtype=torch.float64)
        valid = torch.zeros(logits.shape, dtype=torch.bool)
        error = FP8_ERROR if self.q_scales is None else FP4_ERROR
        for row, (begin, end) in enumerate(self.spans):
            own = slice(max(begin, 0), max(min(end, columns, len(self.key_values[row])), 0))
            dots = self.key_values[row][own] @ self.q_values[row].T
            weights = self.weights[row].double()
            logits[row, own] = dots.relu() @ weights
            slack[row, own] = error * (dots.abs() @ weights.abs())
            valid[row, own] = True
        return logits, slack, valid

    def check(self, out, fill=False):
        """`out` held NaN before the call."""
        logits, slack, valid = self.exact(out.shape[1])
        if out.dtype != torch.float32:
            slack += torch.finfo(out.dtype).eps / 2 * logits.abs() + 2.0**-24
        wrong = valid & ~((out.double() - logits).abs() <= slack)
        assert not wrong.any(), f"{int(wrong.sum())} wrong logits, from {wrong.nonzero()[0]}"
        assert (out[~valid] == -torch.inf).all() if fill else out[~valid].isnan().all()


def _inputs(generator, form, keys, key_values, spans):
    q, q_scales, q_values = form.queries(generator, len(spans))
    weights = torch.randn(len(spans), form.heads, generator=generator)
    return Inputs(q, q_scales, weights, keys, q_values, key_values, spans)


def paged(lengths, form, *, tokens=1, page_size=64, interleaved=False, seed=0):
    """`lengths` has a number or a list for each request. Pages are shuffled and padded."""
    generator = torch.Generator().manual_seed(seed)
    ends = [n if isinstance(n, list) else range(n - tokens + 1, n + 1) for n in lengths]
    counts = [max(*row, 0) for row in ends]
    needed = [-(-count // page_size) for count in counts]
    width = 64 if form.fp4 else 128
    pool = torch.full((sum(needed) + 1, page_size * (width + 4) + 16), 0xFF, dtype=torch.uint8)
    table = torch.full((len(lengths), max(needed, default=0)), WILD_PAGE, dtype=torch.int32)
    free = torch.randperm(len(pool), generator=generator)[1:].split(needed or [0])
    key_values = []
    for request, count in enumerate(counts):
        table[request, : needed[request]] = free[request].int()
        data, scales, values = form.keys(generator, count)
        key_values += [values] * len(ends[request])
        page = free[request][torch.arange(count) // page_size, None]
        offset = torch.arange(count)[:, None] % page_size
        word = 4 * (offset % 32) + offset // 32 if interleaved else offset
        pool[page, offset * width + torch.arange(width)] = data.view(torch.uint8)
        scale_bytes = scales.reshape(-1, 1).clone(memory_format=torch.contiguous_format)
        pool[page, page_size * width + 4 * word + torch.arange(4)] = scale_bytes.view(torch.uint8)
    cache = pool[:, :-16].unflatten(1, (page_size, width + 4))
    keys = PagedIndexerKeys(cache, table, ints(lengths), None, interleaved)
    return _inputs(generator, form, keys, key_values, [(0, end) for row in ends for end in row])


def ragged(spans, count, form, *, seed=0):
    generator = torch.Generator().manual_seed(seed)
    data, scales, values = form.keys(generator, count)
    bounds = ints(spans).reshape(-1, 2)
    keys = RaggedIndexerKeys(data, scales, bounds[:, 0], bounds[:, 1])
    return _inputs(generator, form, keys, [values] * len(spans), spans)
