"""`flashinfer.norm`: RMSNorm and LayerNorm. Launches always overlap, whatever `enable_pdl` is."""

from __future__ import annotations

from typing import cast

from torch import Tensor

from pagewarp._layers import norm
from pagewarp.flashinfer._common import as_float32

__all__ = [
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "rmsnorm",
    "rmsnorm_quant",
]


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """Of [tokens, width] or [tokens, heads, width]."""
    return cast(Tensor, norm(input, weight, eps=eps, out=out))


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """`rmsnorm` with 1 + `weight`."""
    return cast(Tensor, norm(input, weight, eps=eps, weight_offset=1.0, out=out))


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`residual` becomes the sum of the two, and `input` its norm."""
    norm(input, weight, eps=eps, residual=residual, out=input)


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`fused_add_rmsnorm` with 1 + `weight`."""
    norm(input, weight, eps=eps, weight_offset=1.0, residual=residual, out=input)


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Stores the norm divided by `scale` in `out`, which is FP8."""
    norm(input, weight, eps=eps, out=out, scale=as_float32(scale))


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`residual` becomes the sum of the two, and `out` its norm divided by `scale`."""
    norm(input, weight, eps=eps, residual=residual, out=out, scale=as_float32(scale))


def layernorm(input: Tensor, gemma: Tensor, beta: Tensor, eps: float = 1e-6) -> Tensor:
    """`gemma` is the gain, and `beta` the bias."""
    return cast(Tensor, norm(input, gemma, beta, kind="layer", eps=eps))
