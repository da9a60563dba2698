"""Random products for `scaled_gemm`, and what they must give."""

from dataclasses import dataclass

import torch

from pagewarp._gemm import scaled_gemm

BLOCK = 128
_PADDING = 16
# Of each product's share of the error of a sum. Hopper's FP8 sums keep about 14 bits.
_SUM_ERRORS = {torch.int8: 0, torch.float8_e4m3fn: 2**-12}


def spread(tensor, poison):
    """The same values with `poison` between the rows, or between the entries of a vector."""
    if tensor.ndim == 1:
        return torch.stack([tensor, torch.full_like(tensor, poison)], 1)[:, 0]
    rows, columns = tensor.shape
    wide = torch.full((rows + 1, columns + 2 * _PADDING), poison).to(tensor.dtype)
    view = wide[:rows, _PADDING:-_PADDING]
    view.copy_(tensor)
    return view


@dataclass
class Product:
    """`kind` is "fp8", "int8" or "block". Scales and zeros are None, "tensor" or "row"."""

    kind: str
    tokens: int
    channels: int
    depth: int
    a_scales: str | None = "row"
    weight_scales: str | None = "row"
    zeros: str | None = None
    bias: bool = True
    out_dtype: torch.dtype = torch.bfloat16
    seed: int = 0

    def __post_init__(self):
        self._generator = torch.Generator().manual_seed(self.seed)
        inputs = {"a": self._operand(self.tokens), "weights": self._operand(self.channels)}
        if self.kind == "block":
            blocks = -(-self.depth // BLOCK)
            inputs["a_scales"] = self._scales(blocks, self.tokens).T
            inputs["weight_scales"] = self._scales(-(-self.channels // BLOCK), blocks)
        else:
            if self.a_scales:
                inputs["a_scales"] = self._scales(self.tokens if self.a_scales == "row" else 1, 1)
            if self.weight_scales:
                count = self.channels if self.weight_scales == "row" else 1
                inputs["weight_scales"] = self._scales(count)
        if self.zeros:
            shape = (self.tokens if self.zeros == "row" else 1,)
            inputs["a_zeros"] = spread(self._integers(shape).int(), 1 << 20)
            inputs["weight_sums"] = spread(inputs["weights"].sum(1).int(), 1 << 20)
        if self.bias:
            bias = torch.randn(self.channels, generator=self._generator)
            inputs["bias"] = spread(bias.to(self.out_dtype), torch.nan)
        self.inputs = inputs

    def run(self, target, workspace_bytes=0, **options):
        """The output, after checking that nothing around it was written."""
        unwritten = torch.full((self.tokens, self.channels), torch.nan, dtype=self.out_dtype)
        out = target.put(spread(unwritten, 7.0))
        placed = {name: target.put(tensor) for name, tensor in self.inputs.items()}
        scaled_gemm(**placed, out=out, workspace=target.poisoned_bytes(workspace_bytes), **options)
        result = target.get(out)
        around = result.as_strided((self.tokens + 1, result.stride(0)), result.stride(), 0).clone()
        around[:-1, _PADDING:-_PADDING] = 7.0
        assert (around == 7.0).all()
        return result

    def assert_right(self, out, sum_error=None):
        a, weights = (self._real(name) for name in ("a", "weights"))
        products = a @ weights.T
        exact = products + (self.inputs["bias"].double() if self.bias else 0)
        if sum_error is None:
            sum_error = _SUM_ERRORS[self.inputs["a"].dtype]
        info = torch.finfo(self.out_dtype)
        bound = (0.501 * info.eps) * exact.abs().clamp(info.tiny) + 2**-21 * products.abs()
        bound += sum_error * (a.abs() @ weights.abs().T)
        wrong = ~((out.to(exact) - exact).abs() <= bound)
        assert not wrong.any(), f"{int(wrong.sum())} wrong, first at {wrong.nonzero()[0].tolist()}"

    def _real(self, name):
        """The numbers that an operand stands for."""
        values = self.inputs[name].double()
        if name == "a" and self.zeros:
            values -= self.inputs["a_zeros"][:, None]
        scales = self.inputs.get("a_scales" if name == "a" else "weight_scales")
        if scales is None:
            return values
        if self.kind != "block":
            return values * scales.reshape(-1, 1)
        if name == "weights":
            scales = scales.repeat_interleave(BLOCK, 0)[: self.channels]
        return values * scales.repeat_interleave(BLOCK, 1)[:, : self.depth]

    def _integers(self, shape):
        return torch.randint(-128, 128, shape, generator=self._generator, dtype=torch.int8)

    def _operand(self, rows):
        if self.kind == "int8":
            return spread(self._integers((rows, self.depth)), 127)
        values = torch.randn(rows, self.depth, generator=self._generator)
        return spread(values.to(torch.float8_e4m3fn), torch.nan)

    def _scales(self, *shape):
        size = 2**-6 if self.kind == "int8" else 1
        return spread(size * (0.25 + torch.rand(shape, generator=self._generator)), torch.nan)
