"""vLLM's scaled products. The native library reads their layout, so that no view is made here."""

from __future__ import annotations

from typing import Any

import torch

from pagewarp._gemm import multiply

_NAMES = (
    "weights is b.T, a_scales is scale_a, weight_scales is scale_b.T, "
    "a_zeros is azp and weight_sums is azp_adj"
)


def cutlass_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`scale_a * scale_b * (a @ b) + bias`, for int8 or e4m3 `a` [..., K] and `b` [K, N].

    `b` is column-major. Scales are float32: one value, [M, 1] and [1, N], or for FP8 in blocks
    [M, ceil(K / 128)] and [ceil(K / 128), ceil(N / 128)].
    """
    return _product("cutlass_scaled_mm", out_dtype, (a, b, scale_a, scale_b, bias, None, None))


def cutlass_scaled_mm_azp(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    out_dtype: torch.dtype,
    azp_adj: torch.Tensor,
    azp: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`scale_a * scale_b * (a @ b - azp * azp_adj) + bias`, for int8.

    `azp_adj` is int32 [N]: the sum of each column of `b`. `azp` is int32 [M]: the zero point of
    each token. Without it, `azp_adj` already includes the one zero point of `a`.
    """
    inputs = (a, b, scale_a, scale_b, bias, azp, azp_adj)
    return _product("cutlass_scaled_mm_azp", out_dtype, inputs)


def _product(operation: str, out_dtype: torch.dtype, inputs: tuple[Any, ...]) -> torch.Tensor:
    a, b, scale_a, scale_b, bias, azp, azp_adj = inputs
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        raise TypeError(
            f"{operation}: a is of type {type(a).__name__} and b of type {type(b).__name__}; "
            "they must be PyTorch tensors"
        )
    if out_dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"{operation}: out_dtype is {out_dtype!r}; it must be float16 or bfloat16")
    if a.ndim == 0 or b.ndim != 2:
        raise ValueError(
            f"{operation}: a has shape {list(a.shape)} and b {list(b.shape)}; "
            "they must be [..., K] and [K, N]"
        )
    rows = out = a.new_empty(*a.shape[:-1], b.shape[1], dtype=out_dtype)
    if a.ndim != 2:
        a, rows = a[None].flatten(0, -2), out[None].flatten(0, -2)
        scale_a, azp = _token_rows(scale_a), _token_rows(azp)
    try:
        tensors = (a, b, scale_a, scale_b, bias, azp, azp_adj, rows)
        multiply(tensors, None, fast_sums=False, vllm_layout=True)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{operation}: {error} (here {_NAMES})") from None
    return out


def _token_rows(tensor: Any) -> Any:
    return tensor.flatten(0, -2) if isinstance(tensor, torch.Tensor) and tensor.ndim > 2 else tensor
