"""One rank of an engine that serves a few requests in context parallel, and checks every step."""

import contextlib
import hashlib
import math
import os
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist

import pagewarp
from harness import oracle
from harness.targets import DriverTarget
from pagewarp import distributed

WILD_PAGE = 1 << 30


@dataclass(frozen=True)
class Story:
    chunks: list  # For each prefill step, the new tokens of each request.
    decodes: int = 2  # Steps after those. A request that is still empty is padding in them.
    heads: tuple = (4, 2)
    head_dim: int = 128
    value_dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype = torch.bfloat16
    out_dtype: torch.dtype = torch.bfloat16
    page_size: int = 16
    layout: str = "NHD"
    send: str | None = None
    scales: str | None = None  # "number", "head", "token" or "token-all-heads"
    alibi: bool | str = False  # Or "given".
    sinks: bool = False
    options: dict = field(default_factory=lambda: {"causal": True})
    zero_scores: bool = False  # The log-sum-exp then counts the visible keys exactly.
    seed: int = 0


class Engine:
    """Every rank draws the same whole requests, and gives the library only its own part."""

    def __init__(self, story, device="cpu", group=None):
        self.story, self.device = story, device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.lengths = [0] * len(story.chunks[0])
        self.digest = hashlib.sha256()  # Of every result.
        self._generator = torch.Generator().manual_seed(story.seed)
        totals = [sum(lens) + story.decodes for lens in zip(*story.chunks, strict=True)]
        self._head_scales = 0.3 + torch.rand(2, story.heads[1], generator=self._generator)
        self.requests = [self._draw_request(total) for total in totals]
        self._draw_options()
        self._make_cache(totals)
        spec = {
            name: getattr(story, name)
            for name in ("head_dim", "value_dim", "dtype", "kv_dtype", "out_dtype", "page_size")
        }
        spec.update(query_heads=story.heads[0], kv_heads=story.heads[1], group=group, device=device)
        spec.update(max_requests=max(len(totals), 1))
        most = max(1, *map(sum, story.chunks))
        self.prefill_plan = distributed.PrefillPlan(max_query_tokens=most, **spec)
        self.decode_plan = distributed.DecodePlan(**spec)

    def begin_prefill(self, new):
        """Schedules a step and fills the cache. Returns the arguments of its run."""
        self._advance(new)
        share = self.prefill_plan.schedule(self.table, self.lengths, new, send=self.story.send)
        self._own = [(b, p) for b, p in self._tokens if p % self.size == self.rank]
        assert [self._tokens[row] for row in share.rows.tolist()] == self._own
        assert share.positions.tolist() == [p for _, p in self._own]
        return self._store(share.slots)

    def begin_decode(self):
        self._advance([int(length > 0) for length in self.lengths])
        self.kv_lens.copy_(
            torch.tensor([n or -(2**31) * (b % 2) for b, n in enumerate(self.lengths)])
        )
        share = self.schedule_decode()
        self._own = [(b, length - 1) for b, length in enumerate(self.lengths)]
        assert share.rows.tolist() == list(range(len(self.lengths)))
        assert share.positions.tolist() == [max(p, 0) for _, p in self._own]
        holds = [p >= 0 and p % self.size == self.rank for _, p in self._own]
        assert (share.slots >= 0).tolist() == holds
        return self._store(share.slots)

    def schedule_decode(self):
        window = self.options.get("window_left")
        return self.decode_plan.schedule(self.table, self.kv_lens, window_left=window)

    def check(self, out, lse):
        """Against float64, and against one process that has all the keys."""
        out, lse, story = out.cpu(), lse.cpu(), self.story
        assert out.shape == (len(self._own), story.heads[0], story.value_dim)
        assert (out.dtype, lse.shape) == (story.out_dtype, out.shape[:2])
        bound = oracle.BOUNDS[story.dtype]
        if story.out_dtype != story.dtype:
            bound = max(bound, 0.005)
        for b, length in enumerate(self.lengths):
            rows = [row for row, (owner, _) in enumerate(self._own) if owner == b]
            if not rows:
                continue
            positions = torch.tensor([self._own[row][1] for row in rows])
            mine, my_lse = out[rows[0] : rows[-1] + 1], lse[rows]
            exact, exact_lse = self._exact(self.requests[b], length, positions)
            oracle.assert_rows_close(mine, exact, bound)
            counts = story.zero_scores and not story.alibi
            oracle.assert_lse_close(my_lse, exact_lse, 2e-5 if counts else bound)
            alone, alone_lse = self._alone(self.requests[b], length, positions)
            oracle.assert_rows_close(mine, alone.double(), bound, "out, against one process")
            oracle.assert_lse_close(my_lse, alone_lse.double(), bound)
        for tensor in (out, lse):
            self.digest.update(oracle.bits(tensor).numpy().tobytes())

    def run_and_check(self, plan, arguments):
        shape = (len(arguments[0]), self.story.heads[0], self.story.value_dim)
        out = self._poisoned(shape, self.story.out_dtype)
        first = plan.run(*arguments, out=out, return_lse=True, **self.options)
        assert first[0] is out
        self.check(*first)
        again = plan.run(*arguments, **self.options)
        assert torch.equal(oracle.bits(again), oracle.bits(out))
        assert plan.take_status() == pagewarp.Status.OK

    def _draw_request(self, tokens):
        story, generator = self.story, self._generator
        (heads, kv_heads), request = story.heads, {}
        q = torch.randn(tokens + 1, heads, story.head_dim, generator=generator)
        request["q"] = (q * (not story.zero_scores)).to(story.dtype)
        for i, (name, dim) in enumerate((("k", story.head_dim), ("v", story.value_dim))):
            scales = {None: torch.ones(1), "number": torch.tensor([0.25 + i])}.get(story.scales)
            if story.scales == "head":
                scales = self._head_scales[i]
            elif scales is None:
                width = kv_heads if story.scales == "token" else 1
                scales = 0.3 + torch.rand(tokens, width, generator=generator)
            request[f"{name}_scale"] = scales.expand(tokens, kv_heads)
            real = torch.randn(tokens, kv_heads, dim, generator=generator)
            request[name] = oracle.rounded(
                real / request[f"{name}_scale"][..., None], story.kv_dtype
            )
        return request

    def _draw_options(self):
        story, heads = self.story, self.story.heads[0]
        self._shared = dict(story.options)  # As the CPU takes them, but for the scales.
        if story.alibi:
            slopes = torch.rand(heads, generator=self._generator) / 4
            self._shared["alibi"] = slopes if story.alibi == "given" else True
        if story.sinks:
            self._shared["sinks"] = 2 + torch.randn(heads, generator=self._generator)
            self._shared["sinks"][1::3] = -math.inf
        self.options = {
            name: value.to(self.device) if torch.is_tensor(value) else value
            for name, value in self._shared.items()
        }
        self.options["layout"] = story.layout

    def _make_cache(self, totals):
        story, kv_heads = self.story, self.story.heads[1]
        held = [distributed.share_len(total, self.rank, self.size) for total in totals]
        width = -(-max(held, default=0) // story.page_size)
        count = len(totals) * width + 1 + self.rank
        order = torch.randperm(count, generator=torch.Generator().manual_seed(self.rank))
        self._pages = order[: len(totals) * width].view(len(totals), width).int()
        self.table = self._pages.to(self.device, copy=True)
        self.kv_lens = torch.zeros(len(totals), dtype=torch.int32, device=self.device)
        rows = {"k": (kv_heads, story.head_dim), "v": (kv_heads, story.value_dim)}
        for i, name in enumerate(("k_scale", "v_scale")):
            if story.scales == "number":
                self.options[name] = 0.25 + i
            elif story.scales == "head":
                self.options[name] = self._head_scales[i].to(self.device)
            elif story.scales:
                rows[name] = (kv_heads if story.scales == "token" else 1,)
        self._cache, self._given = {}, {}  # Views with the token axis first, and as in `layout`.
        for name, (heads, *dim) in rows.items():
            inner = (story.page_size, heads)[:: -1 if story.layout == "HND" else 1]
            dtype = story.kv_dtype if dim else torch.float32
            given = self._given[name] = self._poisoned((count, *inner, *dim), dtype)
            self._cache[name] = given.transpose(1, 2) if story.layout == "HND" else given
        self.options |= {name: self._given[name] for name in rows if name.endswith("scale")}

    def _poisoned(self, shape, dtype):
        return torch.full(shape, math.nan).to(dtype).to(self.device)

    def _advance(self, new):
        """Also takes away the pages, and poisons the keys, that the step must not need."""
        starts, self.lengths = self.lengths, [a + b for a, b in zip(self.lengths, new, strict=True)]
        spans = list(zip(starts, self.lengths, strict=True))
        self._tokens = [(b, p) for b, span in enumerate(spans) for p in range(*span)]
        table, page_size = torch.full_like(self._pages, WILD_PAGE), self.story.page_size
        window = self.options.get("window_left")
        for b, (start, end) in enumerate(spans):
            dead = 0 if window is None else len(range(self.rank, start - window, self.size))
            held = len(range(self.rank, end, self.size))
            used = slice(dead // page_size, -(-held // page_size))
            table[b, used] = self._pages[b, used]
            index = torch.arange(dead)
            places = self._pages[b, index // page_size].long(), index % page_size
            for cache in self._cache.values():
                oracle.bits(cache)[tuple(axis.to(self.device) for axis in places)] = -1  # NaN
        self.table.copy_(table)

    def _store(self, slots):
        def rows(name):
            first = self.requests[0][name][:0] if self.requests else self._draw_request(0)[name][:0]
            parts = [self.requests[b][name][max(p, 0) :][:1] for b, p in self._own]
            return torch.cat([oracle.bits(x) for x in (first, *parts)]).view(first.dtype)

        k, v = self._given["k"], self._given["v"]
        new_k, new_v = rows("k").to(self.device), rows("v").to(self.device)
        pagewarp.append_kv(new_k, new_v, k, v, slots, layout=self.story.layout)
        kept = slots[slots >= 0]
        for name in self._cache.keys() - {"k", "v"}:
            scales = rows(name).to(self.device)[slots >= 0, : self._cache[name].shape[2]]
            self._cache[name][kept // self.story.page_size, kept % self.story.page_size] = scales
        return rows("q").to(self.device), k, v

    def _exact(self, request, length, positions):
        k, v = (
            request[name][:length].double() * request[f"{name}_scale"][:length, :, None]
            for name in "kv"
        )
        options = dict(self._shared)
        slopes = options.pop("alibi", None)
        if slopes is True:
            slopes = oracle.standard_slopes(self.story.heads[0])
        q = request["q"].double()[positions.clamp(min=0)]
        return oracle.attend(q, k, v, positions=positions, slopes=slopes, **options)

    def _alone(self, request, length, positions):
        q = oracle.bits(request["q"])[positions.clamp(min=0)].view(self.story.dtype)
        whole = {name: request[name][:length] for name in ("k", "v", "k_scale", "v_scale")}
        at = pagewarp.Positions(queries=positions.int())
        return pagewarp.attention(
            q, **whole, positions=at, out_dtype=torch.float32, return_lse=True, **self._shared
        )


def serve(story, target="cpu", group=None):
    """Checks a whole story. Returns a digest of this rank's results in decode."""
    with running_on(target) as device:
        engine = Engine(story, device, group)
        for new in story.chunks:
            engine.run_and_check(engine.prefill_plan, engine.begin_prefill(new))
        engine.digest = hashlib.sha256()
        for _ in range(story.decodes):
            engine.run_and_check(engine.decode_plan, engine.begin_decode())
    return engine.digest.hexdigest()


def name_of(target):
    """What `running_on` takes for the fixture `target`."""
    return "sim" if isinstance(target, DriverTarget) else target.device


@contextlib.contextmanager
def running_on(target):
    """Gives the device for tensors. With "sim" that is the CPU, and each kernel that the package
    launches runs on the simulator, over copies."""
    if target != "sim":
        yield target
        return
    simulator = DriverTarget(os.environ["PAGEWARP_DRIVER_LIBRARY"])
    with (
        mock.patch.object(distributed._plan, "AttentionPlan", _simulated_plan(simulator)),
        mock.patch.object(distributed._states, "merge_states", _simulated_merge(simulator)),
    ):
        yield "cpu"


def _placed(simulator, value):
    if torch.is_tensor(value):
        return simulator.put(value)
    if hasattr(value, "_fields"):
        return type(value)(*(_placed(simulator, item) for item in value))
    return [_placed(simulator, item) for item in value] if isinstance(value, tuple) else value


def _call_on(simulator, function, arguments, keywords):
    placed = {name: _placed(simulator, value) for name, value in keywords.items()}
    function(*_placed(simulator, arguments), **placed)
    for name in keywords.keys() & {"out", "lse"}:
        keywords[name].copy_(simulator.get(placed[name]))


def _simulated_plan(simulator):
    class Plan(pagewarp.AttentionPlan):
        def __init__(self, device, **spec):
            size = pagewarp.attention_workspace_size(device=simulator.device, **spec).preferred
            workspace = simulator.poisoned_bytes(size)
            super().__init__(device=simulator.device, workspace=workspace, **spec)

        def schedule(self, *arguments, **keywords):
            _call_on(simulator, super().schedule, arguments, keywords)

        def run(self, *arguments, **keywords):
            _call_on(simulator, super().run, arguments, keywords)

    return Plan


def _simulated_merge(simulator):
    def merge(outs, lses, out, lse=None):
        lse = torch.full(out.shape[:2], math.nan) if lse is None else lse
        _call_on(simulator, pagewarp.merge_states, (outs, lses), {"out": out, "lse": lse})
        return out, lse

    return merge
