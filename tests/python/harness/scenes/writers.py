"""The writers of caches, and RoPE."""

import torch

import pagewarp
from harness.scenes.base import (
    BF16,
    E4M3,
    F32,
    I32,
    I64,
    Faults,
    Scene,
    assert_rows_kept,
    ints,
    rows_alike,
    unwritten,
)
from harness.stage import bytes_of
from pagewarp import Status

TOKENS, PAGES, PAGE_SIZE = 9, 2, 32
SLOTS = PAGES * PAGE_SIZE


def _joined(rows, *tensors):
    return torch.cat([bytes_of(tensor).view(rows, -1) for tensor in tensors], 1)


class Writer(Scene):
    """A token's bytes go to its slot, wherever that is, and no other slot changes."""

    def __init__(self, slot_dtype):
        super().__init__()
        self.add_index("slots", self.shuffled(SLOTS, slot_dtype)[:TOKENS], SLOTS)
        self.add_status()

    def add_cache(self, name, *row, dtype):
        self.outputs[name] = unwritten(PAGES, PAGE_SIZE, *row, dtype=dtype)

    def by_slot(self, tensors):
        """All that the caches hold, as bytes [slots, any]."""
        return _joined(SLOTS, *(tensors[n] for n in self.outputs if n.endswith(("cache", "scale"))))

    def by_token(self, got, clean):
        return self.by_slot(clean)[self.inputs["slots"]]

    def check(self, data, got, clean):
        slots, wanted, rows = data["slots"].long(), self.by_slot(self.outputs), self.by_slot(got)
        inside = (slots >= 0) & (slots < SLOTS)
        uses = slots[inside].bincount(minlength=SLOTS)
        assert not rows_alike(rows, wanted)[uses > 0].any(), "a token was not written"
        wanted[slots[inside]] = self.by_token(got, clean)[inside]
        assert_rows_kept(uses <= 1, {"the cache": rows}, {"the cache": wanted}, ["the cache"])
        return Faults.only(BAD_PAGE_ID=(slots >= SLOTS).any())


class AppendKv(Writer):
    def __init__(self):
        super().__init__(I64)
        for name in "kv":
            self.inputs[name] = self.normal(TOKENS, 2, 128)
            self.add_cache(f"{name}_cache", 2, 128, dtype=E4M3)
            self.add_cache(f"{name}_scale", 2, dtype=F32)

    def run(self, on):
        pagewarp.append_kv(**{name: on[name] for name in self.tensors}, compute_scales=True)


class AppendMla(Writer):
    def __init__(self):
        super().__init__(I32)
        self.inputs["rows"] = self.normal(TOKENS, 576)
        self.add_cache("cache", 656, dtype=torch.uint8)

    def run(self, on):
        pagewarp.append_mla(**{name: on[name] for name in self.tensors})


class AppendIndexer(Writer):
    def __init__(self):
        super().__init__(I64)
        self.inputs["k"] = self.normal(TOKENS, 128)
        self.add_cache("cache", 132, dtype=torch.uint8)

    def run(self, on):
        pagewarp.append_indexer(**{name: on[name] for name in self.tensors})

    def by_slot(self, tensors):
        return _joined(SLOTS, *tensors["cache"].flatten(1).split(PAGE_SIZE * 128, 1))


class RopeAndAppend(Writer):
    def __init__(self):
        super().__init__(I32)
        self.inputs |= {name: self.normal(TOKENS, 2, 128) for name in "qkv"}
        self.inputs["cos_sin"] = self.normal(20, 128, dtype=F32)
        self.add_index("positions", self.integers(0, 20, TOKENS, dtype=I64), 20)
        self.outputs |= {f"{name}_out": unwritten(TOKENS, 2, 128, dtype=BF16) for name in "qk"}
        for name in "kv":
            self.add_cache(f"{name}_cache", 2, 128, dtype=BF16)

    def run(self, on):
        cache = pagewarp.RopeCache(on["v"], on["k_cache"], on["v_cache"], on["slots"])
        names = ("q", "k", "positions", "cos_sin", "q_out", "k_out", "status")
        pagewarp.apply_rope(**{name: on[name] for name in names}, cache=cache)

    def by_token(self, got, clean):
        return _joined(TOKENS, got["k_out"], self.inputs["v"])

    def check(self, data, got, clean):
        nearest = data["positions"].clamp(0, 19)
        cos, sin = data["cos_sin"].double()[nearest, None].chunk(2, -1)
        for name in "qk":
            a, b = data[name].double().chunk(2, -1)
            wanted = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
            assert torch.allclose(got[f"{name}_out"].double(), wanted, rtol=2**-8, atol=1e-5), name
        faults = super().check(data, got, clean)
        if (nearest != data["positions"]).any():
            faults.add(Status.BAD_POSITION)
        return faults


class RopeOfRequests(Scene):
    """Whatever its position, a pair keeps its length."""

    def __init__(self):
        super().__init__()
        self.inputs["q"] = self.normal(TOKENS, 2, 128)
        self.add_index("indptr", ints([0, 3, 3, 4, TOKENS]), TOKENS + 1)
        self.add_index("offsets", ints([7, 1, 5000, 0]), 9999)
        self.outputs["q_out"] = unwritten(TOKENS, 2, 128, dtype=BF16)
        self.add_status()

    def run(self, on):
        pagewarp.apply_rope(**{name: on[name] for name in self.tensors})

    def check(self, data, got, clean):
        before, after = (torch.hypot(*t.double().chunk(2, -1)) for t in (data["q"], got["q_out"]))
        assert torch.allclose(after, before, rtol=2**-7, atol=0)
        if (data["indptr"].long().diff() >= 0).all():
            sound = self._positions(data) == self._positions(self.inputs)
            assert_rows_kept(sound, got, clean, ["q_out"])
        return Faults()

    @staticmethod
    def _positions(data):
        tokens, bounds = torch.arange(TOKENS)[:, None], data["indptr"].long()
        owned = (tokens >= bounds[:-1]) & (tokens < bounds[1:])
        return ((data["offsets"] + tokens - bounds[:-1]) * owned).sum(1)
