"""`flashinfer.activation`: the activation of the first half of each row, times its second half.

Each takes [..., 2 * width] to [..., width]. Launches always overlap, whatever `enable_pdl` is.
"""

from __future__ import annotations

from typing import Literal, cast

from torch import Tensor

from pagewarp._layers import gated_activation

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    return _gate("silu", input, out)


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    return _gate("gelu", input, out)


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    return _gate("gelu_tanh", input, out)


def _gate(
    activation: Literal["silu", "gelu", "gelu_tanh"], x: Tensor, out: Tensor | None
) -> Tensor:
    if x.ndim in (0, 2, 3):
        return cast(Tensor, gated_activation(x, activation, out=out))
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    if out is None:
        out = x.new_empty(shape)
    if out.shape != shape or not out.is_contiguous():
        raise ValueError(
            f"{activation}_and_mul: out has shape {list(out.shape)} and strides "
            f"{list(out.stride())}; it must be {list(shape)} and contiguous"
        )
    gated_activation(x[None].flatten(0, -2), activation, out=out[None].flatten(0, -2))
    return out
