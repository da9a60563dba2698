"""Products of 8-bit activations and 8-bit weights. The native library checks every tensor."""

from __future__ import annotations

from typing import Any

from pagewarp import _allocate, _native, _tensors
from pagewarp._tensors import Tensor

_OPERATION = "scaled_gemm"
_NAMES = (
    *("a", "weights", "a_scales", "weight_scales", "bias", "a_zeros", "weight_sums"),
    *("out", "workspace", "fast_sums"),
)
_OUT_DTYPES = ("float16", "bfloat16")


def scaled_gemm(
    a: Tensor,
    weights: Tensor,
    a_scales: Tensor | None = None,
    weight_scales: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    a_zeros: Tensor | None = None,
    weight_sums: Tensor | None = None,
    fast_sums: bool = False,
    out_dtype: object = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Any:
    """`a_scales * weight_scales * (a @ weights.T - a_zeros * weight_sums) + bias`.

    INT8 sums are exact. On a GPU it only enqueues one or two kernels.

    Args:
        a: float8_e4m3fn or int8 [tokens, depth]. The depth is a multiple of 16.
        weights: [channels, depth], of the type of `a`. Channels are a multiple of 8.
        a_scales: float32: one value, [tokens] or [tokens, 1]. With weights scaled in blocks,
            [tokens, ceil(depth / 128)]. None is 1.
        weight_scales: float32: one value, [channels] or [channels, 1]. For FP8 it may be
            [ceil(channels / 128), ceil(depth / 128)], as DeepSeek stores it. None is 1.
        bias: [channels], of the type of `out`.
        a_zeros: int32: one value, [tokens] or [tokens, 1]. It needs `weight_sums`. None is 1.
        weight_sums: For int8: int32 [channels], the sum of each row of `weights`. None is 0.
        fast_sums: Whether FP8 sums may stay in Hopper's tensor cores, which keep about 14 bits.
        out_dtype: float16 or bfloat16. None is the type of `out` or of `bias`, or else bfloat16.
        out: [tokens, channels]. None allocates it.
        workspace: Memory of any size and content, with which a GPU runs small products faster.
            `gemm_workspace_bytes()` serves every shape. None takes it from PyTorch if `a` is a
            PyTorch tensor and the product would use it.

    Returns:
        `out`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    if out is None:
        out = _new_out(a, weights, getattr(bias, "dtype", None) if out_dtype is None else out_dtype)
    elif out_dtype is not None:
        _require_dtype(out, out_dtype)
    tensors = (a, weights, a_scales, weight_scales, bias, a_zeros, weight_sums, out)
    multiply(tensors, workspace, fast_sums=fast_sums, vllm_layout=False)
    return out


def gemm_workspace_bytes() -> int:
    """No product uses more workspace than this, whatever its shape."""
    return int(_native.function("gemm_workspace_bytes")())


def multiply(
    tensors: tuple[Any, ...], workspace: Tensor | None, *, fast_sums: bool, vllm_layout: bool
) -> None:
    """`tensors` are those from `a` to `out`, in the order of the native function."""
    function = _native.function("scaled_gemm")
    a = tensors[0]
    can_allocate = workspace is None and hasattr(a, "new_empty")
    arguments = (can_allocate, vllm_layout, *tensors, workspace, fast_sums)
    try:
        wanted_bytes = function(*arguments)
    except Exception as error:
        wanted_bytes = _tensors.call_again(_OPERATION, function, _NAMES, arguments, error)
    if wanted_bytes:
        arguments = (False, vllm_layout, *tensors, a.new_empty(wanted_bytes), fast_sums)
        _tensors.call(_OPERATION, function, _NAMES, arguments)


def _new_out(a: Any, weights: Any, dtype: object) -> Any:
    name = "bfloat16" if dtype is None else _tensors.dtype_name(_OPERATION, dtype, "out_dtype")
    if name not in _OUT_DTYPES:
        raise TypeError(
            f"{_OPERATION}: out_dtype, or else the type of bias, is {name}; "
            "it must be float16 or bfloat16"
        )
    shape = _tensors.row_count(a), _tensors.row_count(weights)
    return _allocate.empty(_OPERATION, "a", a, shape, name)


def _require_dtype(out: Any, dtype: object) -> None:
    wanted, actual = _tensors.dtype_name(_OPERATION, dtype, "out_dtype"), _tensors.dtype_of(out)
    if actual not in (None, wanted):
        raise TypeError(f"{_OPERATION}: out has dtype {actual}; it must be out_dtype, {wanted}")
