"""`x @ weight.T + bias`, with weights that are kept in 16 bits or quantised as they are loaded."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import pagewarp
from engine import EngineError
from engine.config import Config

FP8 = torch.float8_e4m3fn
GROUP = 128  # So many 4-bit weights share a scale and a zero point.


class Rows(NamedTuple):
    """A product's input. In FP8 it has a scale for each row."""

    values: Tensor
    scales: Tensor | None = None


class Linear:
    """A product with 16-bit weights is left to PyTorch."""

    multiple = 1  # Of every width.

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.depth, self.dtype, self.device = weight.shape[1], weight.dtype, weight.device
        self.bias = bias
        self.store(weight)

    def store(self, weight: Tensor) -> None:
        self.weight = weight

    def new_input(self, tokens: int) -> Rows:
        """For the norm or the gate before this product to write."""
        return Rows(torch.empty(tokens, self.depth, dtype=self.dtype, device=self.device))

    def __call__(self, x: Rows) -> Tensor:
        if x.values.is_cpu and len(x.values) > 8:  # Most CPUs multiply float32 far faster.
            bias = None if self.bias is None else self.bias.float()
            return functional.linear(x.values.float(), self.weight.float(), bias).to(self.dtype)
        return functional.linear(x.values, self.weight, self.bias)


class Fp8Linear(Linear):
    """Weights have a scale for each channel, and inputs one for each token."""

    multiple = 16

    def store(self, weight: Tensor) -> None:
        self.weight, self.scales = self._quantize(weight)

    def new_input(self, tokens: int) -> Rows:
        values = torch.empty(tokens, self.depth, dtype=FP8, device=self.device)
        return Rows(values, torch.empty(tokens, dtype=torch.float32, device=self.device))

    def __call__(self, x: Rows) -> Tensor:
        values, scales = self._quantize(x.values) if x.scales is None else x
        out: Tensor = pagewarp.scaled_gemm(
            values, self.weight, scales, self.scales, bias=self.bias, out_dtype=self.dtype
        )
        return out

    def _quantize(self, x: Tensor) -> Rows:
        rows = self.new_input(len(x))
        pagewarp.quantize(x, rows.values, scales=rows.scales)
        return rows


class Int4Linear(Linear):
    """Each weight goes to the nearest of 16 even steps across its group's range."""

    multiple = 8

    def store(self, weight: Tensor) -> None:
        # A row's last group may be short. Zeros fill it, as every range includes zero anyway.
        groups = functional.pad(weight.float(), (0, -self.depth % GROUP))
        groups = groups.view(len(weight), -1, GROUP)
        low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        scales = ((high - low) / 15).clamp(min=torch.finfo(self.dtype).tiny).to(self.dtype)
        zeros = (-low / scales).round().clamp(0, 15)
        codes = groups.div_(scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
        self.packed = pagewarp.pack_weights(
            _words(codes.flatten(1)[:, : self.depth]),
            scales.cpu(),
            _words(zeros.T).T,
            format="compressed-tensors",
            group_size=GROUP,
        ).to(self.device)

    def __call__(self, x: Rows) -> Tensor:
        out: Tensor = pagewarp.packed_gemm(x.values, self.packed, bias=self.bias)
        return out


def _words(codes: Tensor) -> Tensor:
    """Each eight 4-bit codes of a row as one int32, on the CPU."""
    small = codes.to(torch.uint8).contiguous()
    return (small[:, 0::2] | small[:, 1::2] << 4).cpu().view(torch.int32)


LINEARS = {"16bit": Linear, "fp8": Fp8Linear, "int4": Int4Linear}


def check_widths(config: Config, weights: str) -> None:
    multiple = LINEARS[weights].multiple
    for width in (config.width, config.inner_width, config.query_heads * config.head_dim):
        if width % multiple:
            raise EngineError(
                f"the model has a width of {width}; {weights} weights need multiples of {multiple}"
            )
