"""Calls that read no index from the device. They have nothing to corrupt."""

import torch

import pagewarp
from harness.gemm import Product
from harness.scenes.base import BF16, F32, I32, Faults, Scene, unwritten


def _assert_close(got, exact):
    assert torch.allclose(got.double(), exact, rtol=2**-7, atol=1e-3)


class Norm(Scene):
    def __init__(self):
        super().__init__()
        self.inputs = {"x": self.normal(3, 4096), "weight": self.normal(4096)}
        self.outputs["out"] = unwritten(3, 4096, dtype=BF16)

    def run(self, on):
        pagewarp.norm(on["x"], on["weight"], out=on["out"])

    def check(self, data, got, clean):
        x = data["x"].double()
        _assert_close(got["out"], x * x.square().mean(1, keepdim=True).rsqrt() * data["weight"])
        return Faults()


class Merge(Scene):
    def __init__(self):
        super().__init__()
        for state in "ab":
            self.inputs[f"out_{state}"] = self.normal(7, 3, 128)
            self.inputs[f"lse_{state}"] = self.normal(7, 3, dtype=F32)
        self.outputs = {"out": unwritten(7, 3, 128, dtype=BF16), "lse": unwritten(7, 3, dtype=F32)}

    def run(self, on):
        outs, lses = ([on[f"{name}_a"], on[f"{name}_b"]] for name in ("out", "lse"))
        pagewarp.merge_states(outs, lses, out=on["out"], lse=on["lse"])

    def check(self, data, got, clean):
        outs, lses = (torch.stack([data[f"{n}_a"], data[f"{n}_b"]]).double() for n in self.outputs)
        _assert_close(got["out"], (outs * lses.softmax(0)[..., None]).sum(0))
        _assert_close(got["lse"], lses.logsumexp(0))
        return Faults()


class Route(Scene):
    def __init__(self):
        super().__init__()
        self.inputs["logits"] = self.normal(5, 64, dtype=F32)
        self.outputs = {"ids": unwritten(5, 4, dtype=I32), "weights": unwritten(5, 4, dtype=F32)}

    def run(self, on):
        pagewarp.route_tokens(on["logits"], 4, ids=on["ids"], weights=on["weights"])

    def check(self, data, got, clean):
        weights, ids = data["logits"].double().softmax(1).topk(4)
        assert got["ids"].tolist() == ids.tolist()
        _assert_close(got["weights"], weights)
        return Faults()


class ScaledGemm(Scene):
    def __init__(self, kind, tokens, channels, depth):
        super().__init__()
        self._product = Product(kind, tokens, channels, depth)
        self.inputs = {name: t.contiguous() for name, t in self._product.inputs.items()}
        self.outputs["out"] = unwritten(tokens, channels, dtype=BF16)

    def workspace_bytes(self, device):
        return 1 << 16

    def run(self, on):
        pagewarp.scaled_gemm(**on)

    def check(self, data, got, clean):
        self._product.assert_right(got["out"])
        return Faults()
