"""Rotary position embeddings. The native library checks every argument."""

from __future__ import annotations

from typing import Any, NamedTuple

from pagewarp import _allocate, _native, _tensors
from pagewarp._kv_cache import written_parts
from pagewarp._options import Layout, Rope
from pagewarp._tensors import Tensor

_OPERATION = "apply_rope"
_NAMES = (
    *("q", "k", "q_out", "k_out", "positions", "indptr", "offsets", "cos_sin", "status"),
    *("rotary_dim", "interleaved", "q_out_scale", "k_out_scale"),
)


class RopeRamp(NamedTuple):
    """Llama 3.1 scales only the slow pairs. Let n be a pair's unscaled turns in `context`
    positions. `Rope.scale` applies fully up to n = `low`, not at all from n = `high`, and linearly
    between."""

    low: float = 1.0
    high: float = 4.0
    context: float = 8192.0


class RopeCache(NamedTuple):
    """Where `apply_rope` appends the rotated keys and `v`. The fields are as in `append_kv`."""

    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    layout: Layout = "NHD"
    k_scale: float | Tensor | None = None
    v_scale: float | Tensor | None = None
    compute_scales: bool = False


def apply_rope(
    q: Tensor,
    k: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    indptr: Tensor | None = None,
    offsets: Tensor | None = None,
    rope: Rope | None = None,
    ramp: RopeRamp | None = None,
    cos_sin: Tensor | None = None,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    q_out_scale: float | Tensor | None = None,
    k_out_scale: float | Tensor | None = None,
    cache: RopeCache | None = None,
    status: Tensor | None = None,
) -> tuple[Any, Any]:
    """Rotates queries and keys by their positions, and appends to a cache if one is given.

    On a GPU it only enqueues one kernel on the current stream.

    Args:
        q: float16, bfloat16 or float32 [tokens, query_heads, head_dim].
        k: [tokens, kv_heads, head_dim], of the type of `q`.
        positions: int32 or int64 [tokens].
        indptr, offsets: Instead of `positions`: int32 or int64 [requests + 1] and [requests].
            Token `indptr[r] + n` is at position `offsets[r] + n`, and one of no request is at 0.
        rope: Pair i turns by `theta ** (-2 * i / rotary_dim) / scale` radians for each position.
            None is `Rope()`.
        ramp: Limits `rope.scale` to the slow pairs.
        cos_sin: Instead of those two: float32 or the type of `q`, [positions, rotary_dim]: each
            position's cosines, then its sines.
        rotary_dim: How many leading columns turn. None is the width of `cos_sin`, or `head_dim`.
        interleaved: Whether pair i is columns (2i, 2i + 1), and not (i, i + rotary_dim / 2).
        q_out, k_out: Like the inputs, or FP8. Each may be its input. If None it is allocated,
            except that with a `cache` the keys then go only there.
        q_out_scale, k_out_scale: For an FP8 output: the stored value is the real one divided by
            this. A positive number, or a float32 tensor of one element.
        cache: Receives what `append_kv` would write, given the rotated keys.
        status: One int32. A position outside `cos_sin` takes its nearest row and sets
            `Status.BAD_POSITION`, and a slot past the cache sets `Status.BAD_PAGE_ID`.

    Returns:
        `q_out` and `k_out`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    if q_out is None:
        q_out = _allocate.rows(_OPERATION, "q", q, output="q_out")
    if k_out is None and k is not None and cache is None:
        k_out = _allocate.rows(_OPERATION, "k", k, output="k_out")
    if not (rope is None or isinstance(rope, Rope)):
        raise _wrong_kind("rope", rope, Rope)
    if not (ramp is None or isinstance(ramp, RopeRamp)):
        raise _wrong_kind("ramp", ramp, RopeRamp)
    if not (cache is None or isinstance(cache, RopeCache)):
        raise _wrong_kind("cache", cache, RopeCache)
    values = (
        *(q, k, q_out, k_out, positions, indptr, offsets, cos_sin, status),
        *(rotary_dim, interleaved, q_out_scale, k_out_scale),
        *((None,) if rope is None else (rope.theta, rope.scale)),
        *(ramp or (None,)),
        *(cache or ()),
    )
    function = _native.function(_OPERATION)
    try:
        function(*values)
    except Exception as error:
        written = ("q_out", "k_out", *(written_parts(cache.compute_scales) if cache else ()))
        last = cache._fields if cache else ()
        names = (*_NAMES, *["rope or ramp"] * (len(values) - len(_NAMES) - len(last)), *last)
        _tensors.call_again(_OPERATION, function, names, values, error, written)
    return q_out, k_out


def _wrong_kind(name: str, value: object, kind: type) -> TypeError:
    return TypeError(
        f"{_OPERATION}: {name} is of type {type(value).__name__}; "
        f"it must be a {kind.__name__} or None"
    )
