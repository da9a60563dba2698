"""Products with packed weights, and the layer of experts."""

import torch

import pagewarp
from harness.checkpoints import random_layer
from harness.damage import damaged, noise, pattern
from harness.experts import Mixture
from harness.scenes.base import BF16, E4M3, I32, Faults, Scene, assert_rows_kept, unwritten
from harness.sparse import sparse_weights

TOKENS, CHANNELS, DEPTH = 5, 136, 256
HEADER_BYTES, RECORDS = 128, (3, 2)  # A record has 64 channels by 128 columns.
ASCENDING = torch.tensor([0x4, 0x8, 0x9, 0xC, 0xD, 0xE], dtype=torch.uint8)


class Packed(Scene):
    """Damage to a record stays in its 64 channels. Nothing reads the device's header."""

    def __init__(self, weights, exact, record_bytes, dtype=BF16):
        super().__init__()
        self._weights, self._exact, self._record_bytes = weights, exact, record_bytes
        self.inputs["x"] = self.normal(TOKENS, DEPTH, dtype=dtype)
        self.add_index("data", weights.data, 0)
        self.outputs["out"] = unwritten(TOKENS, CHANNELS, dtype=BF16)

    def workspace_bytes(self, device):
        return 1 << 16

    def run(self, on):
        weights = self._weights._with_data(on["data"])
        pagewarp.packed_gemm(on["x"], weights, out=on["out"], workspace=on["workspace"])

    def records(self, data):
        return data[HEADER_BYTES:][: 6 * self._record_bytes].view(*RECORDS, -1)

    def corrupt(self, rng):
        data = self.inputs["data"].clone()
        if rng.random() < 0.2:
            data[:HEADER_BYTES] = noise(rng, HEADER_BYTES)
        self.corrupt_body(rng, data)
        return self.inputs | {"data": data}

    def corrupt_body(self, rng, data):
        """Overwrites a stretch of one record, and returns that record."""
        record = self.records(data)[rng.randrange(RECORDS[0]), rng.randrange(RECORDS[1])]
        begin, end = sorted(rng.sample(range(len(record) + 1), 2))
        if rng.random() < 0.3:
            begin, end = 0, len(record)
        fill = pattern(rng)
        record[begin:end] = fill[torch.arange(begin, end) % len(fill)]
        return record

    def activations(self, data):
        return data["x"].double()

    def check(self, data, got, clean):
        blocks = (self.records(data["data"]) == self.records(self.inputs["data"])).flatten(1).all(1)
        sound = blocks.repeat_interleave(64)[:CHANNELS]
        x = self.activations(data)
        exact = x @ self._exact.T
        bound = 2**-8 * exact.abs() + 2**-10 * (x.abs() @ self._exact.abs().T)
        wrong = sound & ~((got["out"].double() - exact).abs() <= bound).all(0)
        assert not wrong.any(), f"channels {wrong.nonzero().flatten().tolist()} are wrong"
        return Faults()


class ActOrder(Packed):
    """A stored column whose entry in the order names no column is multiplied by zeros."""

    def __init__(self):
        layer = random_layer(CHANNELS, DEPTH, shards=1)
        weights = layer.pack()
        super().__init__(weights, layer.exact()[:, self._order(weights.data)], 4096 + 128)

    def corrupt_body(self, rng, data):
        if rng.random() < 0.3:
            super().corrupt_body(rng, data)
        else:
            self._order(data).copy_(damaged(rng, self._order(data), DEPTH))

    def activations(self, data):
        order = self._order(data["data"]).long()
        return data["x"].double()[:, order.clamp(0, DEPTH - 1)] * ((order >= 0) & (order < DEPTH))

    @staticmethod
    def _order(data):
        return data[-4 * DEPTH :].view(I32)


class TwoOfFour(Packed):
    """Positions that do not ascend are undefined to the instructions, so the simulator refuses
    them. With `ascending`, the positions of a damaged record are random ones that do."""

    def __init__(self, kind, ascending=True):
        weights = sparse_weights(kind, CHANNELS, DEPTH)
        survivors, scales, dtype = (4096, 0, E4M3) if kind == "fp8" else (2048, 128, BF16)
        super().__init__(weights.packed, weights.exact, survivors + 1024 + scales, dtype)
        self._positions, self._ascending = slice(survivors, survivors + 1024), ascending

    def corrupt_body(self, rng, data):
        record = super().corrupt_body(rng, data)
        if self._ascending:
            low, high = ASCENDING[noise(rng, 2048).long() % len(ASCENDING)].chunk(2)
            record[self._positions] = low | high << 4


class Experts(Scene):
    def __init__(self, kind, id_dtype, mapped):
        super().__init__()
        mixture = self._mixture = Mixture(kind)
        self._packed = {n: t for n, t in mixture.inputs.items() if not torch.is_tensor(t)}
        self.inputs = {
            name: (t.data if name in self._packed else t).contiguous()
            for name, t in mixture.inputs.items()
        }
        known = mixture.experts + 2 * mapped
        self.add_index(
            "ids", self.integers(0, known, *self.inputs["ids"].shape, dtype=id_dtype), known
        )
        if mapped:
            self.add_index("expert_map", (self.shuffled(known) - 2).clamp(-1), mixture.experts)
        self.outputs["out"] = unwritten(mixture.tokens, mixture.width, dtype=BF16)
        self.add_status()

    def workspace_bytes(self, device):
        return self._mixture.workspace_bytes()

    def run(self, on):
        packed = {name: weights._with_data(on[name]) for name, weights in self._packed.items()}
        pagewarp.expert_layer(**on | packed)

    def check(self, data, got, clean):
        experts, is_bad = self._experts(data)
        assert got["out"].isfinite().all()
        assert not got["out"][(experts < 0).all(1)].any(), "a token with no picks must get zeros"
        assert_rows_kept((experts == self._experts(self.inputs)[0]).all(1), got, clean, ["out"])
        if self._mixture.kind != "fp8":  # That bound is for many rows, and few may be left.
            self._mixture.inputs["ids"] = experts
            self._mixture.assert_right(got["out"])
        return Faults.only(BAD_EXPERT_ID=is_bad.any())

    def _experts(self, data):
        """Each pick's expert or -1, and whether it is a fault."""
        ids, count = data["ids"].long(), self._mixture.experts
        table = data.get("expert_map", torch.arange(count)).long()
        known = (ids >= 0) & (ids < len(table))
        local = table[ids * known].where(known, -1)
        is_expert = (local >= 0) & (local < count)
        return local.where(is_expert, -1), (~known & (ids != -1)) | (~is_expert & (local != -1))
