"""Attention, cascades and MLA. Every row is compared with float64, a faulty request's too."""

import torch

import pagewarp
from harness.scenes.base import (
    BF16,
    E4M3,
    F32,
    I64,
    Call,
    Faults,
    Scene,
    assert_rows_kept,
    ints,
    unwritten,
)
from harness.scenes.batches import ZEROS, Index, offsets
from pagewarp import Status

BOUND = 0.005  # That of sound bfloat16 calls.
HEADS = {"query_heads": 4, "kv_heads": 2, "head_dim": 128, "dtype": BF16}
MLA_HEADS, MLA_SCALE = 16, 576**-0.5


def _columns(rows, slots):
    """Each key's number, and as a column each query's usual position."""
    queries = rows.stop - rows.start
    return torch.arange(len(slots)), torch.arange(len(slots) - queries, len(slots))[:, None]


class Softmax(Scene):
    """Q, K and V never change, so a result follows from how often each row sees each slot."""

    def add_operands(self, q, k, v, scale):
        """`k` and `v` are [slots, KV heads, dim]. One more slot, the last, holds zeros."""
        k, v = (torch.cat([t.double(), torch.zeros(1, *t.shape[1:])]) for t in (k, v))
        grouped = q.double().unflatten(1, (k.shape[1], -1))
        self._weights = (torch.einsum("thgd,shd->htgs", grouped, k) * scale).exp().contiguous()
        self._values = v.transpose(0, 1).contiguous()
        self.outputs["out"] = unwritten(*q.shape[:2], v.shape[-1], dtype=BF16)
        self.outputs["lse"] = unwritten(*q.shape[:2], dtype=F32)

    def count_keys(self, data, counts, written, faults):
        """Fills `counts`, which is [tokens, slots], and marks the rows that are `written`."""
        raise NotImplementedError

    def check(self, data, got, clean):
        _, tokens, _, slots = self._weights.shape
        counts, written = torch.zeros(tokens, slots).double(), torch.zeros(tokens).bool()
        faults = Faults()
        self.count_keys(data, counts, written, faults)
        if counts[written, ZEROS].any():
            faults.add(Status.BAD_PAGE_ID)
        assert_rows_kept(~written, got, self.outputs, ["out", "lse"])

        weights = self._weights * counts[:, None]
        sums = weights.sum(-1, keepdim=True)
        out = (weights.flatten(1, 2) @ self._values).unflatten(1, (tokens, -1)) / sums.clamp(1e-300)
        out, lse = (t.transpose(0, 1).flatten(1, 2) for t in (out, sums.log()[..., 0]))
        right = (got["out"].double() - out).norm(dim=-1) <= BOUND * out.norm(dim=-1)
        right &= torch.isclose(got["lse"].double(), lse, rtol=0, atol=BOUND)
        wrong = written & ~right.all(1)
        assert not wrong.any(), f"tokens {wrong.nonzero().flatten().tolist()} are wrong"
        return faults

    @staticmethod
    def see(counts, rows, slots, visible, faults):
        """A bad page that no query sees need not be read."""
        if (slots == ZEROS).any():
            faults.add(Status.BAD_PAGE_ID, needed=False)
        counts[rows].index_add_(1, slots % counts.shape[1], visible.double())


class Planned(Softmax):
    """A causal batch. Subclasses set `index`, `spec`, `plan_type` and `sizer`."""

    def workspace_bytes(self, device):
        return self.sizer(**self.spec, device=device).preferred

    def bind(self, on, device):
        plan = self.plan_type(**self.spec, device=device, workspace=on["workspace"])
        arguments = self.schedule_arguments(on)
        return Call(lambda: self.run_plan(plan, on), plan, lambda: plan.schedule(*arguments))

    def maxima(self):
        return {
            "max_requests": 8,
            "max_query_tokens": self.index.max_tokens,
            "max_query_len": self.index.max_len,
        }

    def schedule_arguments(self, on):
        return self.index.arguments(on)

    def count_keys(self, data, counts, written, faults):
        for number, rows, slots in self.index.requests(data, faults):
            written[rows] = True
            self.see(counts, rows, slots, self.visible(data, number, rows, slots, faults), faults)

    def visible(self, data, number, rows, slots, faults):
        keys, positions = _columns(rows, slots)
        return keys <= positions


class Attention(Planned):
    """Narrow and wide requests, one of them long enough to be split."""

    requests = ((1, 530), (10, 70), (2, 0), (0, 9), (3, 33), (9, 9))
    plan_type, sizer = pagewarp.AttentionPlan, staticmethod(pagewarp.attention_workspace_size)

    def __init__(self, form, page_size, kv_dtype=BF16, **spec):
        super().__init__()
        pages = sum(-(-keys // page_size) for _, keys in self.requests) + 3
        self.index = Index(self, self.requests, form, page_size, pages)
        paging = {"page_size": None if form == "ragged" else page_size}
        self.spec = HEADS | self.maxima() | paging | {"kv_dtype": kv_dtype} | spec
        q = self.normal(self.index.tokens, 4, 128)
        k, v = (self.normal(pages * page_size, 2, 128, dtype=kv_dtype) for _ in "kv")
        shape = (-1, 2, 128) if form == "ragged" else (pages, page_size, 2, 128)
        self.inputs |= {"q": q, "k": k.view(shape), "v": v.view(shape)}
        self.add_operands(q, k, v, 128**-0.5)

    def options(self, on):
        return {}

    def run_plan(self, plan, on):
        tensors = {name: on[name] for name in ("q", "k", "v", "out", "lse")}
        plan.run(**tensors, causal=True, **self.options(on))


class Positioned(Attention):
    """A window, with the queries' positions in the tensor named `queries` or `first_query`."""

    window = 300

    def __init__(self, form, page_size, given):
        super().__init__(form, page_size)
        self._given = given
        usual = [range(5 + keys - queries, 5 + keys) for queries, keys in self.requests]
        listed = [p for run in usual for p in (run if given == "queries" else [run.start])]
        self.add_index(given, ints(listed), 540)
        self.add_index("first_key", ints([5] * len(usual)), 100)

    def options(self, on):
        positions = pagewarp.Positions(**{name: on[name] for name in (self._given, "first_key")})
        return {"window_left": self.window, "positions": positions}

    def visible(self, data, number, rows, slots, faults):
        given, keys = data[self._given].long(), torch.arange(len(slots))
        steps = torch.arange(rows.stop - rows.start)
        positions = given[rows] if self._given == "queries" else given[number] + steps
        positions = positions[:, None] - int(data["first_key"][number])
        return (keys <= positions) & (keys >= positions - self.window)


class Masked(Attention):
    """All four masks at once."""

    requests = ((1, 150), (10, 70), (2, 0), (3, 33), (9, 20))
    block = (4, 48)

    def __init__(self):
        super().__init__("table", 16)
        sizes = [-(-queries * keys // 8) for queries, keys in self.requests]
        count = len(sizes)
        self.add_index("mask_indptr", offsets(sizes).to(I64), sum(sizes) + 1)
        self.add_index("prefix_lens", ints([keys // 2 for _, keys in self.requests]), 151)
        self.add_index("item_positions", self.integers(0, 9, count, 80), 150)
        self.inputs |= {
            "mask": self.integers(0, 256, sum(sizes), dtype=torch.uint8) | 0x55,
            "tree": self.normal(self.index.tokens, self.index.max_len) > -1,
            "blocks": self.normal(count, 3, 4) > -1,
        }

    def options(self, on):
        masks = [
            pagewarp.CustomMask(on["mask"], on["mask_indptr"]),
            pagewarp.TreeMask(on["tree"]),
            pagewarp.ItemMask(on["prefix_lens"], on["item_positions"]),
            pagewarp.BlockMask(on["blocks"], *self.block),
        ]
        return {"mask": masks}

    def visible(self, data, number, rows, slots, faults):
        keys, positions = _columns(rows, slots)
        queries, length = torch.arange(len(positions))[:, None], len(keys)
        begin, end = data["mask_indptr"][number : number + 2].tolist()
        prefix = min(max(int(data["prefix_lens"][number]), 0), length)
        items = data["item_positions"][number].long()
        fits = begin >= 0 and end <= len(data["mask"]) and length - prefix <= len(items)
        if length == 0 or not fits or 8 * (end - begin) < len(queries) * length:
            if length > 0:
                faults.add(Status.BAD_MASK)
            return torch.zeros(len(queries), length, dtype=torch.bool)
        entries, drafts = queries * length + keys, keys - positions[0]
        return (
            (keys <= positions)
            & (data["mask"][begin + entries // 8] >> entries % 8 & 1).bool()
            & ((drafts < 0) | data["tree"][rows][:, drafts.clamp(0)])
            & ((keys < prefix) | (keys > positions - items[(positions - prefix).clamp(0)]))
            & data["blocks"][number][queries // self.block[0], keys // self.block[1]]
        )


class Cascade(Attention):
    """Two levels, under a window that counts through both."""

    requests = ((1, 40), (10, 70), (2, 5), (1, 17))
    plan_type, sizer = pagewarp.CascadePlan, staticmethod(pagewarp.cascade_workspace_size)
    window = 90

    def __init__(self):
        super().__init__("lists", 16)
        pages = self.index.cache_pages
        self._shared = Index(self, [(11, 100), (3, 32)], "table", 16, pages, prefix="shared_")
        self._shared.max_len = self._shared.max_tokens

    def schedule_arguments(self, on):
        return ([self._shared.arguments(on), self.index.arguments(on)],)

    def options(self, on):
        return {"window_left": self.window}

    def count_keys(self, data, counts, written, faults):
        own_positions = torch.zeros(len(counts), 1, dtype=I64)
        for _, rows, slots in self.index.requests(data, faults):
            keys, positions = _columns(rows, slots)
            written[rows], own_positions[rows] = True, positions
            visible = (keys <= positions) & (keys >= positions - self.window)
            self.see(counts, rows, slots, visible, faults)
        for _, rows, slots in self._shared.requests(data, faults):
            visible = torch.arange(-len(slots), 0) >= own_positions[rows] - self.window
            self.see(counts, rows, slots, visible, faults)


def _add_mla_operands(scene, tokens, pages, page_size, cache_dtype):
    q = scene.inputs["q"] = scene.normal(tokens, MLA_HEADS, 576)
    cache = scene.inputs["cache"] = scene.normal(pages, page_size, 576, dtype=cache_dtype)
    keys = cache.view(-1, 1, 576)
    scene.add_operands(q, keys, keys[..., :512], MLA_SCALE)


def _mla_arguments(on):
    cache = on["cache"]
    if cache.dtype == E4M3:
        cache = pagewarp.MlaCache(cache, latent_scale=1.0, rope_scale=1.0)
    return {"q": on["q"], "cache": cache, "out": on["out"], "lse": on["lse"], "scale": MLA_SCALE}


class DenseMla(Planned):
    requests = ((1, 250), (2, 50), (1, 0), (0, 9), (1, 3))
    plan_type, sizer = pagewarp.MlaPlan, staticmethod(pagewarp.mla_workspace_size)

    def __init__(self, form, page_size, cache_dtype=BF16):
        super().__init__()
        pages = sum(-(-keys // page_size) for _, keys in self.requests)
        self.index = Index(self, self.requests, form, page_size, pages)
        self.spec = {"heads": MLA_HEADS, "dtype": BF16, "page_size": page_size} | self.maxima()
        _add_mla_operands(self, self.index.tokens, pages, page_size, cache_dtype)

    def run_plan(self, plan, on):
        plan.run(**_mla_arguments(on))


class SparseMla(Softmax):
    def __init__(self):
        super().__init__()
        _add_mla_operands(self, 3, 2, 64, BF16)
        self.add_index("slots", self.integers(-1, 128, 3, 140), 128)
        self.add_index("counts", ints([140, 70, 5]), 141)
        self.add_status()

    def workspace_bytes(self, device):
        return pagewarp.sparse_mla_workspace_size(heads=MLA_HEADS, device=device).preferred

    def run(self, on):
        rest = {name: on[name] for name in ("slots", "counts", "status", "workspace")}
        pagewarp.sparse_mla(**_mla_arguments(on), **rest)

    def count_keys(self, data, counts, written, faults):
        written[:] = True
        for token, count in enumerate(data["counts"].tolist()):
            slots = data["slots"][token, : max(count, 0)].long()
            if ((slots < -1) | (slots >= 128)).any():
                faults.add(Status.BAD_PAGE_ID)
            slots = slots[(slots >= 0) & (slots < 128)]
            counts[token] = slots.bincount(minlength=counts.shape[1])
