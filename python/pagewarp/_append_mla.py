"""Writing rows into an MLA cache. The native library checks every argument."""

from __future__ import annotations

from pagewarp import _mla_cache, _native, _tensors
from pagewarp._mla_cache import MlaCache
from pagewarp._tensors import Tensor

_OPERATION = "append_mla"
_ARGUMENTS = ("rows", "rope", *_mla_cache.ARGUMENTS, "slots", "status", "power_of_two_scales")


def append_mla(
    rows: Tensor,
    cache: MlaCache | Tensor,
    slots: Tensor,
    *,
    rope: Tensor | None = None,
    power_of_two_scales: bool = True,
    status: Tensor | None = None,
) -> None:
    """Writes each token's row to its slot of an MLA cache, quantising it if that is FP8.

    FP8 stores value / scale, saturating. If the cache has a scale for each 128 channels, that is
    computed and stored: max(largest finite magnitude / 448, 1e-4). On a GPU the call only enqueues
    a kernel on the current stream.

    Args:
        rows: float16 or bfloat16 [tokens, 576], or 512 wide for the latent channels alone.
        cache: Of the type of `rows`, or FP8, or records of 656 bytes.
        slots: int32 or int64 [tokens]: page * page_size + offset, each at most once. A token is
            skipped if its slot is negative or past the cache.
        rope: [tokens, 64], if `rows` is 512 wide and the cache has rotary channels.
        power_of_two_scales: Whether computed scales are rounded up to a power of two.
        status: One int32, in which a slot past the cache sets `Status.BAD_PAGE_ID`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    function = _native.function("append_mla")
    parts = _mla_cache.unpack(cache)
    values = (rows, rope, *parts, slots, status, power_of_two_scales)
    try:
        function(*values)
    except Exception as error:
        written = ["cache.rows", "cache.rope"]
        _, _, latent_scale, _ = parts
        if getattr(latent_scale, "size", 1) != 1:  # A single scale is only read.
            written.append("cache.latent_scale")
        _tensors.call_again(_OPERATION, function, _ARGUMENTS, values, error, written)
