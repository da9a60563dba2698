"""Writing keys into the indexer's cache. The native library checks every argument."""

from __future__ import annotations

from pagewarp import _native, _tensors
from pagewarp._tensors import Tensor

_OPERATION = "append_indexer"
_ARGUMENTS = ("k", "cache", "slots", "status", "power_of_two_scales", "interleaved_scales")


def append_indexer(
    k: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    power_of_two_scales: bool = False,
    interleaved_scales: bool = False,
    status: Tensor | None = None,
) -> None:
    """Quantises each token's key into its slot of the indexer's cache.

    With m = max(largest finite magnitude, 1e-4), the scale is m / 448 for a token in FP8, and
    m / 6 for each 32 channels in MXFP4. On a GPU the call only enqueues a kernel on the current
    stream.

    Args:
        k: float16, bfloat16 or float32 [tokens, 128].
        cache: uint8 [pages, page_size, 132] for FP8, or 68 wide for MXFP4, with pages of 32, 64 or
            128 tokens. It may have a head axis of 1 before the last.
        slots: int32 or int64 [tokens]: page * page_size + offset, each at most once. A token is
            skipped if its slot is negative or past the cache.
        power_of_two_scales: Whether FP8 scales are rounded up to a power of two. MXFP4 scales
            always are.
        interleaved_scales: Only MXFP4 with pages of 128: scale word s of a page belongs to token
            32 * (s % 4) + s // 4.
        status: One int32, in which a slot past the cache sets `Status.BAD_PAGE_ID`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    function = _native.function("append_indexer")
    values = (k, cache, slots, status, power_of_two_scales, interleaved_scales)
    try:
        function(*values)
    except Exception as error:
        _tensors.call_again(_OPERATION, function, _ARGUMENTS, values, error, ("cache",))
