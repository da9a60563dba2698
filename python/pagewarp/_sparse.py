"""Packs 2:4 sparse weights for `packed_gemm`. The native library checks every tensor."""

from __future__ import annotations

from typing import Any, Literal

from pagewarp import _tensors
from pagewarp._packed import _CHECKPOINT, PackedWeights, _call, _new_like
from pagewarp._tensors import Tensor


def pack_sparse_fp8(
    weights: Tensor, scales: Tensor, bitmask: Tensor | None = None
) -> PackedWeights:
    """Packs FP8 weights with at most two non-zeros in each aligned four columns, on the CPU.

    Args:
        weights: float8_e4m3fn [channels, depth], or with `bitmask` the kept values in order,
            [channels, depth / 2]. Channels are a multiple of 8, and the depth of 16.
        scales: float16, bfloat16 or float32: one value, [channels] or [channels, 1].
        bitmask: uint8 [channels, depth / 8], as in the `sparse-24-bitmask` format. Bit k % 8 of
            byte k // 8 is set if column k is kept.

    Returns:
        Weights on the CPU, for float8_e4m3fn activations.

    Raises:
        ValueError: The tensors do not fit each other, are not 2:4, or are not finite.
        TypeError: An argument has a wrong type.
    """
    values = (weights, scales, bitmask)
    return _pack("pack_sparse_fp8", ("weights", "scales", "bitmask"), values, weights)


def pack_sparse_int4(
    weights: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    format: Literal["gptq", "gptq_v2", "awq", "compressed-tensors"],
    group_size: int | None,
    dtype: object = None,
) -> PackedWeights:
    """Packs a 4-bit layer with at most two non-zeros in each aligned four columns, on the CPU.

    A weight is zero where its code equals its zero point. The arguments are those of
    `pack_weights`, without experts or act-order.

    Returns:
        Weights on the CPU, in a NumPy array if `weights` is one, and else a PyTorch tensor.

    Raises:
        ValueError: The tensors do not fit the format, are not 2:4, or cannot be packed.
        TypeError: An argument has a wrong type.
    """
    operation = "pack_sparse_int4"
    name = None if dtype is None else _tensors.dtype_name(operation, dtype)
    values = (format, 4, group_size, weights, scales, zeros, None, name)
    return _pack(operation, _CHECKPOINT, values, weights)


def _pack(
    operation: str, names: tuple[str, ...], values: tuple[Any, ...], like: Tensor
) -> PackedWeights:
    size = _call(operation, operation, (*names, "out"), (*values, None))
    data = _new_like(like, (size,), "uint8")
    _call(operation, operation, (*names, "out"), (*values, data))
    return PackedWeights(data)
