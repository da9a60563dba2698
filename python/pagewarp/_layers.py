"""Norms, gated activations and quantisers. The native library checks every argument."""

from __future__ import annotations

from typing import Any, Literal

from pagewarp import _allocate, _native, _tensors
from pagewarp._tensors import Tensor

_OUTPUT = ("out", "scale", "scales", "power_of_two_scales")
_NORM = ("x", "residual", "weight", "bias", "kind", "eps", "weight_offset", *_OUTPUT)
_WRITTEN = ("residual", "scales")


def norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    kind: Literal["rms", "layer"] = "rms",
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    scale: float | Tensor | None = None,
    scales: Tensor | None = None,
    power_of_two_scales: bool = False,
) -> Any:
    """RMSNorm or LayerNorm of each row, times `weight + weight_offset`, plus `bias`.

    On a GPU it only enqueues a kernel on the current stream.

    Args:
        x: float16, bfloat16 or float32 [tokens, width] or [tokens, heads, width].
        weight: [width] or [heads, width], of the type of `x` or float32.
        bias: Of the shape and type of `weight`.
        kind: "layer" subtracts the row's mean first.
        eps: Added to the mean square.
        weight_offset: 1 for Gemma.
        residual: Like `x`. It becomes `x + residual`, and the norm is of that sum.
        out: Of the shape of `x`, and of its type, FP8 or int8. It may be `x`. If None, it is
            allocated with the type of `x`.
        scale, scales, power_of_two_scales: For an FP8 or int8 `out`, as in `quantize`.

    Returns:
        `out`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    if out is None:
        out = _allocate.rows("norm", "x", x)
    function = _native.function("norm")
    output = (out, scale, scales, power_of_two_scales)
    values = (x, residual, weight, bias, kind, eps, weight_offset, *output)
    try:
        function(*values)
    except Exception as error:
        _tensors.call_again("norm", function, _NORM, values, error, _WRITTEN)
    return out


def gated_activation(
    x: Tensor,
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
    *,
    out: Tensor | None = None,
    scale: float | Tensor | None = None,
    scales: Tensor | None = None,
    power_of_two_scales: bool = False,
) -> Any:
    """The activation of the first half of each row, times its second half.

    On a GPU it only enqueues a kernel on the current stream.

    Args:
        x: float16, bfloat16 or float32 [tokens, 2 * width] or [tokens, heads, 2 * width].
        activation: "gelu" is the exact form, and "gelu_tanh" its usual approximation.
        out: Half as wide as `x`, and of its type, FP8 or int8. If None, it is allocated with the
            type of `x`.
        scale, scales, power_of_two_scales: For an FP8 or int8 `out`, as in `quantize`.

    Returns:
        `out`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    operation = "gated_activation"
    if out is None:
        out = _allocate.rows(operation, "x", x, _tensors.row_size(x) // 2)
    function = _native.function(operation)
    values = (x, activation, out, scale, scales, power_of_two_scales)
    try:
        function(*values)
    except Exception as error:
        _tensors.call_again(
            operation, function, ("x", "activation", *_OUTPUT), values, error, _WRITTEN
        )
    return out


def quantize(
    x: Tensor,
    out: Tensor,
    *,
    scale: float | Tensor | None = None,
    scales: Tensor | None = None,
    power_of_two_scales: bool = False,
) -> Any:
    """Stores `x` divided by its scales, rounded to nearest even and saturated.

    On a GPU it only enqueues its work on the current stream.

    Args:
        x: float16, bfloat16 or float32 [tokens, width] or [tokens, heads, width].
        out: FP8 or int8, of the shape of `x`.
        scale: A positive number, or a float32 tensor of one element. None is 1.
        scales: Instead of `scale`: float32 with any strides, which receives the scales that make
            the largest finite magnitudes just fit. With the shape of `out` without its last axis,
            or with 1 there, it has one for each row. With `ceil(width / 128)` there, it has one
            for each 128 columns. With no axes, which only `quantize` takes, it has one in all.
        power_of_two_scales: Whether to round each of `scales` up to a power of two.

    Returns:
        `out`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    function = _native.function("quantize")
    values = (x, out, scale, scales, power_of_two_scales)
    try:
        function(*values)
    except Exception as error:
        _tensors.call_again("quantize", function, ("x", *_OUTPUT), values, error, _WRITTEN)
    return out
