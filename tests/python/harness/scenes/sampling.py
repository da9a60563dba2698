"""Sampling, filtering and verifying drafts."""

import math

import torch

import pagewarp
from harness.scenes.base import F32, I32, I64, Faults, Scene, assert_rows_kept, ints, unwritten

ROWS, VOCABULARY = 4, 1203
PER_ROW = ("scores", "temperature", "top_k", "top_p", "min_p")


class Sampler(Scene):
    def add_seeds(self, draws):
        for name in ("seed", "offset"):
            self.add_index(name, self.integers(0, 999, draws, dtype=I64), 999)

    def add_valid(self, count):
        self.outputs["valid"] = torch.arange(count) % 2 == 0

    def workspace_bytes(self, device):
        return pagewarp.sampling_workspace_bytes(4 * ROWS, VOCABULARY, device=device)


class Filtered(Sampler):
    """Each row takes another way to its cut."""

    def __init__(self, top_k_dtype):
        super().__init__()
        self.add_index("scores", self.normal(ROWS, VOCABULARY, dtype=F32), 0)
        self.add_index("temperature", torch.tensor([0.7, 1.0, 1.3, 0.0]), 0)
        self.add_index("top_k", ints([40, 0, 900, 0], top_k_dtype), VOCABULARY + 1)
        self.add_index("top_p", torch.tensor([0.9, 0.5, 0.95, 1.0]), 0)
        self.add_index("min_p", torch.tensor([0.0, 0.02, 0.0, 0.0]), 0)

    @staticmethod
    def valid_rows(data):
        scores, temperature = data["scores"], data["temperature"]
        numbers = (scores < math.inf).all(1) & (scores > -math.inf).any(1)
        settings = ~(data["top_p"].isnan() | data["min_p"].isnan())
        return numbers & settings & (temperature >= 0) & temperature.isfinite()


class Sample(Filtered):
    def __init__(self):
        super().__init__(I32)
        self.add_index("rows", ints([2, 0, 3, 1, 1], I64), ROWS)
        self.add_seeds(5)
        self.outputs |= {"out": unwritten(5, dtype=I32), "log_probs": unwritten(5, dtype=F32)}
        self.add_valid(5)

    def run(self, on):
        pagewarp.sample(**on)

    def check(self, data, got, clean):
        rows, tokens = data["rows"].clamp(0, ROWS - 1), got["out"].long()
        is_row = rows == data["rows"]
        valid = is_row & self.valid_rows(data)[rows]
        assert got["valid"].tolist() == valid.tolist()
        assert ((tokens >= 0) & (tokens < VOCABULARY)).all(), f"the tokens are {tokens}"
        assert got["log_probs"].isnan().tolist() == (~valid).tolist()
        assert not tokens[~is_row].any()
        scores = data["scores"][rows].nan_to_num(-math.inf, math.inf, -math.inf)
        picked, best = scores[range(len(rows)), tokens], scores.amax(1)
        assert (picked > -math.inf)[valid].all(), "a token of no probability was drawn"
        assert (picked == best)[is_row & ~valid].all(), "an invalid row must give its largest"
        sound = self.sound_rows(data, *PER_ROW)[rows]
        sound &= self.sound_rows(data, "rows", "seed", "offset")
        assert_rows_kept(sound, got, clean, ["out", "log_probs"])
        return Faults()


class FilterScores(Filtered):
    def __init__(self):
        super().__init__(I64)
        self.outputs["out"] = unwritten(ROWS, VOCABULARY, dtype=F32)
        self.add_valid(ROWS)

    def run(self, on):
        pagewarp.filter_scores(**on)

    def check(self, data, got, clean):
        valid, probs = self.valid_rows(data), got["out"].double()
        assert got["valid"].tolist() == valid.tolist()
        assert probs[~valid].isnan().all()
        assert (probs[valid] >= 0).all(), "a valid row has NaN or a negative probability"
        assert ((probs[valid].sum(1) - 1).abs() < 1e-3).all(), f"the sums are {probs.sum(1)}"
        assert_rows_kept(self.sound_rows(data, *PER_ROW), got, clean, ["out"])
        return Faults()


class VerifyDrafts(Sampler):
    drafts = 3

    def __init__(self):
        super().__init__()
        target = self.normal(ROWS, self.drafts + 1, VOCABULARY, dtype=F32)
        draft = target[:, :-1] + 0.4 * self.normal(ROWS, self.drafts, VOCABULARY, dtype=F32)
        self.add_index("target_probs", target.softmax(-1), 0)
        self.add_index("draft_probs", draft.softmax(-1), 0)
        self.add_index("draft_tokens", self.integers(0, VOCABULARY, ROWS, self.drafts), VOCABULARY)
        self.add_seeds(ROWS)
        self.outputs["out"] = unwritten(ROWS, self.drafts + 1, dtype=I32)
        self.outputs |= {name: ints([0] * ROWS) for name in ("emitted", "accepted")}
        self.add_valid(ROWS)

    def run(self, on):
        pagewarp.verify_drafts(**on)

    def check(self, data, got, clean):
        rows = (t.tolist() for t in (got["out"], got["emitted"], data["draft_tokens"]))
        for tokens, count, drafts in zip(*rows, strict=True):
            assert 0 <= count <= self.drafts
            assert tokens[:count] == drafts[:count]
            assert all(0 <= token < VOCABULARY for token in tokens[: count + 1]), tokens
            assert tokens[count + 1 :] == [-1] * (self.drafts - count)
        assert got["valid"][self.sound_rows(data, "target_probs", "draft_probs")].all()
        assert_rows_kept(self.sound_rows(data, *self.inputs), got, clean, self.outputs)
        return Faults()
