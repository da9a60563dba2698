"""Writing keys and values into a cache. The native library checks every argument."""

from __future__ import annotations

from pagewarp import _native, _tensors
from pagewarp._options import Layout
from pagewarp._tensors import Tensor

_OPERATION = "append_kv"
_ARGUMENTS = (
    *("k", "v", "k_cache", "v_cache", "slots", "status"),
    *("layout", "k_scale", "v_scale", "compute_scales"),
)


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    layout: Layout = "NHD",
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    compute_scales: bool = False,
    status: Tensor | None = None,
) -> None:
    """Writes each token's key and value to its slot of the cache, quantising them if it is FP8.

    On a GPU it only enqueues a kernel on the current stream.

    Args:
        k: [tokens, kv_heads, head_dim], of the cache's type, or float16 or bfloat16 for an FP8
            cache.
        v: [tokens, kv_heads, value_dim], of the type of `k`.
        k_cache: [pages, page_size, kv_heads, head_dim], or [kv_tokens, kv_heads, head_dim] if it
            is not paged.
        v_cache: The shape and type of `k_cache` but for `value_dim`, with strides of its own.
        slots: int32 or int64 [tokens]: page * page_size + offset, each at most once. A token is
            skipped if its slot is negative or past the cache.
        layout: "HND" if the cache and its scales have their head axis before their token axis.
        k_scale, v_scale: Only for quantising: the stored value is the real one divided by this.
            A positive number, or a float32 tensor: of one element, or [kv_heads], or the shape of
            the cache without its last axis, where the heads may be 1.
        compute_scales: Whether to set the scale of each new (token, head) so that its largest
            element just fits. Both scales must then have an entry for each row of the cache.
        status: One int32, in which a slot past the cache sets `Status.BAD_PAGE_ID`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    function = _native.function("append_kv")
    values = (k, v, k_cache, v_cache, slots, status, layout, k_scale, v_scale, compute_scales)
    try:
        function(*values)
    except Exception as error:
        written = written_parts(compute_scales)
        _tensors.call_again(_OPERATION, function, _ARGUMENTS, values, error, written)


def written_parts(compute_scales: object) -> tuple[str, ...]:
    """The names of a cache's tensors that an append writes."""
    computes = _tensors.is_bool(compute_scales) and compute_scales
    return ("k_cache", "v_cache", *(("k_scale", "v_scale") if computes else ()))
