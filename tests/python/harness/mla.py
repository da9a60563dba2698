"""Cases for dense and sparse MLA: poisoned inputs, a float64 oracle, and the comparison."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch

from harness.oracle import BOUNDS, assert_lse_close, assert_rows_close, bits
from pagewarp import BlockTable, PageLists, Status
from pagewarp._mla import MlaPlan, mla_workspace_size, sparse_mla, sparse_mla_workspace_size
from pagewarp._mla_cache import MlaCache

LATENT, ROPE, GROUP = 512, 64, 128
SCALE = 1 / math.sqrt(192)
FP8 = torch.float8_e4m3fn
WILD_ID = 1 << 30
# How a cache is stored. FP8 has one scale as a number, one in a tensor, or one for each group.
FORMATS = ("16-bit", "fp8", "fp8-tensor", "fp8-groups", "record")
ROPES = ("joined", "separate", "none")


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def poisoned(shape, dtype, padding=0):
    """All ones, which is NaN in every float type. `padding` elements follow each row."""
    *outer, width = shape
    memory = torch.full((*outer, (width + padding) * dtype.itemsize), 0xFF, dtype=torch.uint8)
    return memory.view(dtype)[..., :width]


def put(target, value):
    if isinstance(value, tuple):
        return type(value)(*(put(target, part) for part in value))
    return target.put(value) if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class Model:
    """What dense and sparse cases have in common."""

    heads: int = 16
    dtype: torch.dtype = torch.bfloat16
    page_size: int = 64
    format: str = "16-bit"
    rope: str = "joined"
    separate_q_rope: bool = False
    power_of_two_scales: bool = True
    padded: bool = False
    query_gain: float = 1.0
    seed: int = 0

    @property
    def bound(self):
        """Other scales round each key once more, when stored * scale becomes 16 bits."""
        return BOUNDS[self.dtype] * (1 if self.power_of_two_scales else 1.5)

    def queries(self, tokens, generator):
        """The arguments `q` and `q_rope`, and their real values."""
        width = LATENT if self.rope == "none" else LATENT + ROPE
        values = torch.randn(tokens, self.heads, width, generator=generator) * self.query_gain / 2
        stored = values.to(self.dtype)
        separate = self.separate_q_rope and self.rope != "none"
        parts = stored.split(LATENT, -1) if separate else (stored,)
        q, *rest = (self.output(tokens, part.shape[-1]).copy_(part) for part in parts)
        return q, rest[0] if rest else None, stored.double()

    def output(self, tokens, width=LATENT):
        return poisoned((tokens, self.heads, width), self.dtype, 8 * self.padded)

    def cache(self, pages, used_slots, generator):
        """A cache that is NaN but for `used_slots`, and its real values as [slots, width]."""
        values = torch.randn(len(used_slots), LATENT + ROPE, generator=generator)
        latent, rope, scales, real = self._quantised(values, generator)

        def spread(rows):
            shape = pages * self.page_size, rows.shape[-1]
            memory = poisoned(shape, rows.dtype, 16 * self.padded)
            bits(memory)[used_slots] = bits(rows)
            return memory.unflatten(0, (pages, self.page_size))

        exact = torch.full((pages * self.page_size, LATENT + ROPE), math.nan, dtype=torch.float64)
        exact[used_slots] = real
        if self.format == "record":
            parts = [part.contiguous().view(torch.uint8) for part in (latent, scales[0], rope)]
            return MlaCache(spread(torch.cat(parts, -1))), exact
        if self.format == "fp8-groups":
            scales = spread(scales[0]), scales[1]
        if self.rope == "none":
            return MlaCache(spread(latent), None, scales[0]), exact[:, :LATENT]
        if self.rope == "separate":
            return MlaCache(spread(latent), spread(rope), *scales), exact
        joined = torch.cat([bits(latent), bits(rope)], -1).view(latent.dtype)
        return MlaCache(spread(joined), None, *scales), exact

    def _quantised(self, values, generator):
        """The stored latent and rotary channels, their two scales, and the real values."""
        latent, rope = values.split(LATENT, -1)
        if self.format == "16-bit":
            stored = values.to(self.dtype)
            return *stored.split(LATENT, -1), (None, None), stored.double()
        latent_scale, rope_scale = (2**-5, 2**-4) if self.power_of_two_scales else (0.03, 0.07)
        latent_scale, rope_scale = torch.tensor([latent_scale]), torch.tensor(rope_scale)
        per_channel = latent_scale
        if self.format in ("fp8-groups", "record"):
            exponents = torch.rand(len(values), LATENT // GROUP, generator=generator) * 3 - 6
            latent_scale = (exponents.round() if self.power_of_two_scales else exponents).exp2()
            per_channel = latent_scale.repeat_interleave(GROUP, -1)
        if self.format == "record":
            rope_scale = torch.tensor(1.0)
        latent = (latent / per_channel).clamp(-448, 448).to(FP8)
        rope = (rope / rope_scale).to(torch.bfloat16 if self.format == "record" else FP8)
        real = torch.cat([latent.double() * per_channel, rope.double() * rope_scale], -1)
        if self.format == "fp8":
            latent_scale, rope_scale = float(latent_scale), float(rope_scale)
        return latent, rope, (latent_scale, rope_scale), real


def attend(q, keys, visible=None, *, sinks=None, q_scale=1, out_scale=1, lse_base2=False):
    """`q` is [tokens, heads, width], `keys` is [keys, width], and `visible` is [tokens, keys]."""
    scores = q @ keys.T * (SCALE * float(q_scale))
    if visible is not None:
        scores = scores.masked_fill(~visible[:, None], -math.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.to(lse))
    weights = torch.where(scores == -math.inf, 0.0, (scores - lse[..., None]).exp())
    out = weights @ keys[:, :LATENT] / float(out_scale)
    return out, lse / math.log(2) if lse_base2 else lse


class _Case:
    """`expected` maps the first token of each range that must be written to its exact results."""

    def __init__(self, target, model, tokens, cache_slots, generator):
        self.target, self.model, self.tokens = target, model, tokens
        self.q, self.q_rope, self.exact_q = model.queries(tokens, generator)
        self.cache, self.exact_keys = model.cache(*cache_slots, generator)

    def call(self, function, *arguments, **options):
        """Returns `out` and `lse` on the CPU."""
        target, model = self.target, self.model
        out = target.put(model.output(self.tokens))
        lse = target.put(poisoned((self.tokens, model.heads), torch.float32, 3 * model.padded))
        options = {name: put(target, value) for name, value in options.items()}
        inputs = [put(target, value) for value in (self.q, self.cache, *arguments)]
        q_rope = put(target, self.q_rope)
        function(*inputs, scale=SCALE, q_rope=q_rope, out=out, lse=lse, **options)
        return target.get(out), target.get(lse)

    def compare(self, results, expected):
        out, lse = results
        written = torch.zeros(self.tokens, dtype=torch.bool)
        for first, (exact_out, exact_lse) in expected.items():
            rows = slice(first, first + len(exact_out))
            written[rows] = True
            assert_rows_close(out[rows], exact_out, self.model.bound, f"out from token {first}")
            assert_lse_close(lse[rows], exact_lse, self.model.bound, f"lse from token {first}")
        assert (bits(out)[~written] == -1).all()
        assert (bits(lse)[~written] == -1).all()
        if self.model.padded:
            assert (bits(out.as_strided((*out.shape[:2], 8), out.stride(), LATENT)) == -1).all()
        return results


class Dense(_Case):
    """A batch of (queries, keys) lengths on scattered pages, with one token that no request owns.

    Tests may edit `page_ids`, `kv_lens` and `query_indptr` before `schedule`.
    """

    def __init__(self, target, lengths, model=Model(), form=BlockTable):
        generator = torch.Generator().manual_seed(model.seed)
        self.lengths, self.form = lengths, form
        self.kv_lens = [keys for _, keys in lengths]
        self.query_indptr = list(accumulate((queries for queries, _ in lengths), initial=0))
        counts = [-(-keys // model.page_size) for keys in self.kv_lens]
        self.pages = sum(counts) + 2
        order = torch.randperm(self.pages, generator=generator)[2:]
        self.page_ids = [ids.tolist() for ids in order.split(counts)]
        self.slots = [
            (ids[:, None] * model.page_size + torch.arange(model.page_size)).flatten()[:keys]
            for ids, keys in zip(order.split(counts), self.kv_lens, strict=True)
        ]
        cache_slots = self.pages, torch.cat(self.slots)
        super().__init__(target, model, self.query_indptr[-1] + 1, cache_slots, generator)

    def spec(self):
        return {
            "heads": self.model.heads,
            "dtype": self.model.dtype,
            "page_size": self.model.page_size,
            "max_requests": len(self.lengths),
            "max_query_tokens": self.tokens,
            "max_query_len": max(1, *(queries for queries, _ in self.lengths)),
            "device": self.target.device,
        }

    def make_plan(self, size="preferred", **changes):
        spec = self.spec() | changes
        size_bytes = getattr(mla_workspace_size(**spec), size)
        self.workspace = self.target.poisoned_bytes(size_bytes)
        return MlaPlan(**spec, workspace=self.workspace)

    def kv_index(self):
        if self.form is BlockTable:
            width = max(map(len, self.page_ids))
            rows = [ids + [WILD_ID] * (width - len(ids)) for ids in self.page_ids]
            return BlockTable(int32(rows), int32(self.kv_lens))
        indptr = list(accumulate(map(len, self.page_ids), initial=0))
        last = [(keys - 1) % self.model.page_size + 1 for keys in self.kv_lens]
        pages = [page for ids in self.page_ids for page in ids]
        return PageLists(int32(indptr), int32([*pages, WILD_ID]), int32(last))

    def schedule(self, plan=None, causal=True):
        plan = plan or self.make_plan()
        self._index = put(self.target, int32(self.query_indptr)), put(self.target, self.kv_index())
        plan.schedule(*self._index, causal=causal)
        return plan

    def expected(self, causal=True, dropped=(), **options):
        results, first = {}, 0
        for index, (queries, _) in enumerate(self.lengths):
            keys = self.exact_keys[self.slots[index]]
            limits = torch.arange(queries)[:, None] + (len(keys) - queries)
            visible = torch.arange(len(keys)) <= limits if causal else None
            if queries > 0 and index not in dropped:
                q = self.exact_q[first : first + queries]
                results[first] = attend(q, keys, visible, **options)
            first += queries
        return results

    def check(self, plan=None, status=Status.OK, dropped=(), **options):
        """Runs `plan`, which is scheduled, or else a new one. Returns the results."""
        plan = plan or self.schedule(causal=options.get("causal", True))
        results = self.call(plan.run, **options)
        assert plan.take_status() == status
        return self.compare(results, self.expected(dropped=dropped, **options))


class Sparse(_Case):
    """Tokens that choose `width` slots each, of which about the share `holes` are -1.

    Tests may edit `slots`, and set `counts`.
    """

    def __init__(self, target, tokens, width, model=Model(), holes=0.1):
        generator = torch.Generator().manual_seed(model.seed)
        pages = 2 * width // model.page_size + 2
        self.capacity = pages * model.page_size
        used = torch.randperm(self.capacity - 1, generator=generator)[: width + 1] + 1
        picks = torch.rand(tokens, len(used), generator=generator).argsort()[:, :width]
        self.slots = poisoned((tokens, width + 1), torch.int32, 2 * model.padded)[:, :width]
        self.slots.copy_(used[picks])
        self.slots[torch.rand(tokens, width, generator=generator) < holes] = -1
        self.counts = None
        super().__init__(target, model, tokens, (pages, used), generator)

    def expected(self, **options):
        results = {}
        for token, row in enumerate(self.slots):
            live = row if self.counts is None else row[: max(int(self.counts[token]), 0)]
            keys = self.exact_keys[live[(live >= 0) & (live < self.capacity)].long()]
            results[token] = attend(self.exact_q[token : token + 1], keys, **options)
        return results

    def check(self, status=Status.OK, size="preferred", **options):
        target = self.target
        sizes = sparse_mla_workspace_size(heads=self.model.heads, device=target.device)
        workspace, flags = target.poisoned_bytes(getattr(sizes, size)), target.put(int32([0]))

        def run(*arguments, **keywords):
            sparse_mla(*arguments, workspace=workspace, status=flags, **keywords)

        results = self.call(run, self.slots, counts=self.counts, **options)
        assert Status(int(target.get(flags))) == status
        return self.compare(results, self.expected(**options))
