"""Lists the kernels of a matrix or a layer of experts by its weights' format, with no GPU."""

from __future__ import annotations

from typing import Literal, NamedTuple

from pagewarp._compile import Kernel, _listed
from pagewarp._layer_kernels import layer_kernels
from pagewarp._packed_kernels import packed_gemm_kernels

_E4M3 = "float8_e4m3fn"
# Of `scaled_gemm`: the operands' type, and the activations that share a scale.
_SCALED: dict[str, tuple[str, Literal["row", "group"]]] = {
    "fp8": (_E4M3, "row"),
    "fp8block": (_E4M3, "group"),
    "w8a8": ("int8", "row"),
}


class Weights(NamedTuple):
    """`kind` is "plain", one of `_SCALED`, or a packed kind, to which the other fields belong."""

    kind: str
    group: int = 128
    zero_points: bool = False
    act_order: bool = False


def product_kernels(
    arch: int, weights: Weights, dtype: str, channels: int, depth: int, fast_sums: bool = False
) -> list[Kernel]:
    """For any number of tokens, and an output of `dtype`."""
    if weights.kind in _SCALED:
        operands, scaling = _SCALED[weights.kind]
        form = (operands, dtype, scaling == "group", fast_sums)
        return _listed("scaled_gemm_kernels", arch, None, *form, channels, depth)
    return packed_gemm_kernels(
        arch,
        weights.kind,
        _E4M3 if weights.kind == "sparse_fp8" else dtype,
        channels,
        depth,
        group=weights.group,
        zero_points=weights.zero_points,
        act_order=weights.act_order,
        out_dtype=dtype,
    )


def quantizer_kernels(arch: int, weights: Weights, dtype: str, depth: int) -> list[Kernel]:
    """Of the `quantize` that computes the activations and scales of a product, if it needs one."""
    if weights.kind not in _SCALED:
        return []
    operands, scaling = _SCALED[weights.kind]
    return layer_kernels(arch, "quantize", dtype, depth, out_dtype=operands, scaling=scaling)


def routing_kernels(
    arch: int, dtype: str, experts: int, scoring: str, groups: int, biased: bool
) -> list[Kernel]:
    """With float32 weights, and a float32 bias if there is one."""
    types = (dtype, "float32" if biased else None, "float32")
    return _listed("route_tokens_kernels", arch, None, *types, experts, scoring, groups)


def expert_kernels(
    arch: int, weights: Weights, dtype: str, activation: str, shape: tuple[int, int, int]
) -> list[Kernel]:
    """`shape` is the experts, the width and the inner width."""
    layer = (dtype, weights.kind, activation, *shape, weights.group, weights.zero_points)
    return _listed("expert_layer_kernels", arch, None, *layer)
