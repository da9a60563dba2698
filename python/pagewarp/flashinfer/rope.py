"""`flashinfer.rope`: rotary position embeddings of q and k, which are [tokens, heads, head_dim].

Each `apply_*` returns new tensors, and has an `_inplace` twin that returns None.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pagewarp import _layers, _rope
from pagewarp._options import Rope
from pagewarp._rope import RopeRamp

__all__ = [
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "mla_rope_quantize_fp8",
    "rope_quantize_fp8",
]

_Pair = tuple[Tensor, Tensor]


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> _Pair:
    """The n-th token of request b is at position `offsets[b] + n`."""
    return _rope.apply_rope(
        q,
        k,
        indptr=indptr,
        offsets=offsets,
        rope=Rope(rope_theta, rope_scale),
        rotary_dim=rotary_dim,
        interleaved=interleave,
    )


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    _rope.apply_rope(
        q,
        k,
        indptr=indptr,
        offsets=offsets,
        rope=Rope(rope_theta, rope_scale),
        rotary_dim=rotary_dim,
        interleaved=interleave,
        q_out=q,
        k_out=k,
    )


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> _Pair:
    """At listed positions."""
    return _rope.apply_rope(
        q,
        k,
        pos_ids,
        rope=Rope(rope_theta, rope_scale),
        rotary_dim=rotary_dim,
        interleaved=interleave,
    )


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    _rope.apply_rope(
        q,
        k,
        pos_ids,
        rope=Rope(rope_theta, rope_scale),
        rotary_dim=rotary_dim,
        interleaved=interleave,
        q_out=q,
        k_out=k,
    )


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> _Pair:
    """`apply_rope`, where `rope_scale` applies only to the slow pairs."""
    return _rope.apply_rope(
        q,
        k,
        indptr=indptr,
        offsets=offsets,
        rope=Rope(rope_theta, rope_scale),
        ramp=RopeRamp(low_freq_factor, high_freq_factor, old_context_len),
        rotary_dim=rotary_dim,
        interleaved=interleave,
    )


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    _rope.apply_rope(
        q,
        k,
        indptr=indptr,
        offsets=offsets,
        rope=Rope(rope_theta, rope_scale),
        ramp=RopeRamp(low_freq_factor, high_freq_factor, old_context_len),
        rotary_dim=rotary_dim,
        interleaved=interleave,
        q_out=q,
        k_out=k,
    )


def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> _Pair:
    """The same at listed positions."""
    return _rope.apply_rope(
        q,
        k,
        pos_ids,
        rope=Rope(rope_theta, rope_scale),
        ramp=RopeRamp(low_freq_factor, high_freq_factor, old_context_len),
        rotary_dim=rotary_dim,
        interleaved=interleave,
    )


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    _rope.apply_rope(
        q,
        k,
        pos_ids,
        rope=Rope(rope_theta, rope_scale),
        ramp=RopeRamp(low_freq_factor, high_freq_factor, old_context_len),
        rotary_dim=rotary_dim,
        interleaved=interleave,
        q_out=q,
        k_out=k,
    )


def apply_rope_with_cos_sin_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> _Pair:
    """Here `query` and `key` are [tokens, heads * head_size]."""
    q, k = _split_heads("query", query, head_size), _split_heads("key", key, head_size)
    q, k = _rope.apply_rope(q, k, positions, cos_sin=cos_sin_cache, interleaved=not is_neox)
    return q.view(query.shape), k.view(key.shape)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    q, k = _split_heads("query", query, head_size), _split_heads("key", key, head_size)
    _rope.apply_rope(
        q, k, positions, cos_sin=cos_sin_cache, interleaved=not is_neox, q_out=q, k_out=k
    )


def rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rotates the first two, multiplies all four by their scale, and returns them in FP8.

    Keys may lack the axis of heads, as MLA's do. A part that is None has no columns.
    """
    q_nope = q_rope[..., :0] if q_nope is None else q_nope
    k_nope = k_rope[..., :0] if k_nope is None else k_nope
    given = (q_rope_out, k_rope_out, q_nope_out, k_nope_out)
    dtype = quantize_dtype or next(
        (out.dtype for out in given if out is not None), torch.float8_e4m3fn
    )
    q_out, k_out, q_rest, k_rest = (
        part.new_empty(part.shape, dtype=dtype) if out is None else out
        for part, out in zip((q_rope, k_rope, q_nope, k_nope), given, strict=True)
    )
    q_scale = _divisor("quant_scale_q", quant_scale_q)
    k_scale = _divisor("quant_scale_kv", quant_scale_kv)
    _rope.apply_rope(
        q_rope,
        _with_heads(k_rope),
        pos_ids,
        cos_sin=cos_sin_cache,
        interleaved=not is_neox,
        q_out=q_out,
        k_out=_with_heads(k_out),
        q_out_scale=q_scale,
        k_out_scale=k_scale,
    )
    for part, out, scale in ((q_nope, q_rest, q_scale), (k_nope, k_rest, k_scale)):
        if part.shape[-1] > 0:
            _layers.quantize(part, out, scale=scale)
    return q_out, k_out, q_rest, k_rest


mla_rope_quantize_fp8 = rope_quantize_fp8


def _split_heads(name: str, rows: Tensor, head_size: int) -> Tensor:
    if rows.ndim == 3 and rows.shape[2] == head_size:
        return rows
    if rows.ndim != 2 or head_size < 1 or rows.shape[1] % head_size != 0:
        raise ValueError(
            f"apply_rope_with_cos_sin_cache: {name} has shape {list(rows.shape)} and head_size is "
            f"{head_size}; {name} must be [tokens, heads * head_size]"
        )
    return rows.view(rows.shape[0], rows.shape[1] // head_size, head_size)


def _with_heads(keys: Tensor) -> Tensor:
    return keys.unsqueeze(1) if keys.ndim == 2 else keys


def _divisor(name: str, factor: float) -> float:
    if not 0 < factor < torch.inf:
        raise ValueError(f"rope_quantize_fp8: {name} is {factor}; it must be positive and finite")
    return 1 / factor
