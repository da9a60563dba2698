"""Attention for one request."""

from __future__ import annotations

import functools
from typing import Any

import torch

from pagewarp._attention import attention
from pagewarp._options import CustomMask
from pagewarp.flashinfer import _common
from pagewarp.flashinfer._common import DType, Scale


def single_prefill_with_kv_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale_q: torch.Tensor | None = None,
    scale_k: torch.Tensor | None = None,
    scale_v: torch.Tensor | None = None,
    o_dtype: DType | None = None,
    custom_mask: torch.Tensor | None = None,
    packed_custom_mask: torch.Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: object = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> Any:
    """Returns `out`, or `(out, lse)` with the log-sum-exp in base 2.

    Unlike FlashInfer, it applies every scale to every type, gives zeros for causal rows that come
    before the first key, and gives bfloat16 for FP8 queries with no `o_dtype`. `backend` and
    `use_fp16_qk_reduction` change nothing, and NVFP4 is refused.
    """
    operation = "single_prefill_with_kv_cache"
    _common.refuse(operation, _common.NVFP4, kv_cache_sf=kv_cache_sf)
    options = _common.score_options(
        operation,
        sm_scale=sm_scale,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        pos_encoding_mode=pos_encoding_mode,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
    )
    if packed_custom_mask is not None:
        options["mask"] = CustomMask(packed_custom_mask.reshape(-1))
    elif custom_mask is not None:
        options["mask"] = CustomMask(custom_mask.bool().contiguous())
    else:
        options["causal"] = bool(causal)
    if o_dtype is not None:
        options["out_dtype"] = _common.torch_dtype(operation, "o_dtype", o_dtype)
    options["q_scale"] = _common.as_float32(scale_q)
    options["k_scale"] = _common.product(scale_k, k_scale)
    options["v_scale"] = _common.product(scale_v, v_scale)
    out, lse = _attend(operation, (q, k, v), kv_layout, return_lse, options)
    return (out, lse) if return_lse else out


single_prefill_with_kv_cache_return_lse = functools.partial(
    single_prefill_with_kv_cache, return_lse=True
)


def single_decode_with_kv_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention for one query [heads, dim]. Returns `out`, or `(out, lse)` in base 2.

    Unlike FlashInfer, an FP8 query gives bfloat16. `use_tensor_cores` changes nothing.
    """
    operation = "single_decode_with_kv_cache"
    if q.ndim != 2:
        raise ValueError(f"{operation}: q has shape {list(q.shape)}; it must be [heads, dim]")
    options = _common.score_options(
        operation,
        sm_scale=sm_scale,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        pos_encoding_mode=pos_encoding_mode,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
    )
    for name, scale in (("q_scale", q_scale), ("k_scale", k_scale), ("v_scale", v_scale)):
        options[name] = _common.as_float32(scale)
    out, lse = _attend(operation, (q[None], k, v), kv_layout, return_lse, options)
    return (out[0], lse[0]) if return_lse else out[0]


def _attend(
    operation: str,
    qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    kv_layout: str,
    return_lse: bool,
    options: dict[str, Any],
) -> tuple[torch.Tensor, Any]:
    q, k, v = qkv
    layout = _common.checked_layout(operation, kv_layout)
    _common.torch_dtype(operation, "k.dtype", k.dtype)
    if not return_lse:
        return attention(q, k, v, layout=layout, **options), None
    out, lse = attention(q, k, v, layout=layout, return_lse=True, lse_base2=True, **options)
    if "alibi" in options:  # FlashInfer measures the bias from the query's row, not its position.
        earlier_keys = k.shape[0 if layout == "NHD" else 1] - len(q)
        lse.add_(_common.alibi_slopes(q.shape[1], q.device), alpha=earlier_keys * _common.LOG2_E)
    return out, lse
