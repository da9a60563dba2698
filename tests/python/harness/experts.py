"""Random layers of experts, and what they must give."""

from dataclasses import dataclass, replace

import torch

from harness import checkpoints
from harness.gemm import BLOCK, spread
from pagewarp._moe import expert_layer, expert_workspace_bytes
from pagewarp._packed import PackedWeights

_FP8 = torch.float8_e4m3fn
_ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}


def _quantised(rows):
    """What is left of the rows in FP8, with a scale for each block of a row."""
    blocks = []
    for block in rows.float().split(BLOCK, 1):
        scales = (block.abs().amax(1, keepdim=True) / 448).clamp(1e-30)
        blocks.append((block / scales).clamp(-448, 448).to(_FP8).double() * scales)
    return torch.cat(blocks, 1)


@dataclass
class Mixture:
    """`kind` is "plain", "fp8", "int4" or "int8". Tests may change `inputs`."""

    kind: str = "plain"
    tokens: int = 5
    experts: int = 4
    picks: int = 2
    width: int = 128
    inner: int = 64
    dtype: torch.dtype = torch.bfloat16
    activation: str = "silu"
    seed: int = 0

    def __post_init__(self):
        self._generator = torch.Generator().manual_seed(self.seed)
        draws = self._normal(self.tokens, self.experts)
        self.inputs = {
            "x": spread(self._normal(self.tokens, self.width).to(self.dtype), torch.nan),
            "ids": draws.topk(self.picks).indices.int(),
            "weights": 0.25 + self._normal(self.tokens, self.picks).abs(),
        }
        self._gate_up = self._add_matrices("gate_up", 2 * self.inner, self.width)
        self._down = self._add_matrices("down", self.width, self.inner)

    def workspace_bytes(self, tokens=None):
        return expert_workspace_bytes(tokens or self.tokens, self.picks, self.width, self.inner)

    def place(self, target, pass_tokens=None):
        """The keywords of `expert_layer`."""
        placed = {
            name: checkpoints.placed(target, t) if isinstance(t, PackedWeights) else target.put(t)
            for name, t in self.inputs.items()
        }
        unwritten = torch.full((self.tokens, self.width), torch.nan, dtype=self.dtype)
        return placed | {
            "activation": self.activation,
            "out": target.put(spread(unwritten, 7.0)),
            "workspace": target.poisoned_bytes(self.workspace_bytes(pass_tokens)),
            "status": target.put(torch.zeros(1, dtype=torch.int32)),
        }

    def check(self, target, pass_tokens=None, status=0):
        placed = self.place(target, pass_tokens)
        expert_layer(**placed)
        out = target.get(placed["out"])
        self.assert_right(out)
        assert int(target.get(placed["status"])) == status
        result = out.clone()
        out.fill_(7.0)
        assert (out.as_strided(((self.tokens + 1) * out.stride(0),), (1,), 0) == 7.0).all()
        return result

    def assert_right(self, out):
        """The float64 layer is rounded where ours is. What remains is the roundings that fall the
        other way, so the bound is a share of each row's size."""
        exact = self._exact()
        share = 0.08 if self.kind == "fp8" else 4 * torch.finfo(self.dtype).eps
        bound = share * exact.square().mean(1, keepdim=True).sqrt()
        error = out.double() - exact
        # Hopper's short FP8 sums tip some inner values to the next e4m3 code. A large one moves a
        # few outputs much further than the row as a whole.
        wrong = ~(error.abs() <= bound * (3 if self.kind == "fp8" else 1))
        wrong |= error.square().mean(1, keepdim=True).sqrt() > bound
        assert not wrong.any(), f"{int(wrong.sum())} wrong, first at {wrong.nonzero()[0].tolist()}"
        assert error.norm() <= share / 6 * exact.norm()

    def _exact(self):
        ids = self.inputs["ids"].long()
        if (table := self.inputs.get("expert_map")) is not None:
            known = (ids >= 0) & (ids < len(table))
            ids = table[ids * known].where(known, -1)
        out = torch.zeros(self.tokens, self.width, dtype=torch.float64)
        for expert in range(self.experts):
            tokens, picks = (ids == expert).nonzero().T
            rows = self._operand(self.inputs["x"][tokens].double())
            gate, up = self._rounded(rows @ self._gate_up[expert].T).chunk(2, 1)
            inner = self._operand(_ACTIVATIONS[self.activation](gate) * up)
            results = self._rounded(inner @ self._down[expert].T)
            out.index_add_(0, tokens, self.inputs["weights"][tokens, picks, None] * results)
        return out

    def _rounded(self, values):
        return values.to(self.dtype).double()

    def _operand(self, values):
        return _quantised(values) if self.kind == "fp8" else self._rounded(values)

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def _add_matrices(self, name, channels, depth):
        """Returns their values in float64."""
        shape, size = (self.experts, channels, depth), depth**-0.5
        if self.kind.startswith("int"):
            options = {"bits": int(self.kind[3:]), "group_size": 32, "dtype": self.dtype}
            layer = checkpoints.random_layer(*shape, **options, zeros=True, seed=channels)
            layer = replace(layer, scales=layer.scales * size)
            self.inputs[name] = layer.pack()
            return layer.exact()
        is_fp8 = self.kind == "fp8"
        values = self._normal(self.experts, channels + 1, depth)
        values[:, channels] = torch.nan
        values = values.to(_FP8) if is_fp8 else (values * size).to(self.dtype)
        values = self.inputs[name] = values[:, :channels]
        if not is_fp8:
            return values.double()
        blocks = (self.experts, -(-depth // BLOCK), -(-channels // BLOCK))
        scales = self.inputs[f"{name}_scales"] = (size * (0.5 + self._normal(*blocks).abs())).mT
        scales = scales.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)
        return values.double() * scales[:, :channels, :depth]
