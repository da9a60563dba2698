"""The cache of multi-head latent attention, and its form on the way to bindings/mla_cache.h."""

from __future__ import annotations

from typing import NamedTuple

from pagewarp._tensors import Tensor


class MlaCache(NamedTuple):
    """One row for each token: 512 latent channels and, in most models, 64 rotary ones.

    A tensor may stand for `MlaCache(tensor)`. Last axes have stride 1, and each row starts on a
    multiple of 16 bytes.

    Attributes:
        rows: [pages, page_size, 576], or 512 wide for the latent channels alone; of the queries'
            type or float8_e4m3fn. uint8 [pages, page_size, 656] is DeepSeek V3.2's record: 512
            e4m3, four float32 scales and 64 bfloat16. It takes bfloat16 and no other field.
        rope: [pages, page_size, 64], of the type of `rows`, if those are 512 wide. Without it such
            a cache has no rotary channels.
        latent_scale: Only for FP8: the real value is the stored one times this. A positive number,
            or a float32 tensor of one element, or [pages, page_size, 4] for each 128 channels.
        rope_scale: Likewise for the rotary channels, but a tensor has one element.
    """

    rows: Tensor
    rope: Tensor | None = None
    latent_scale: float | Tensor | None = None
    rope_scale: float | Tensor | None = None


ARGUMENTS = tuple(f"cache.{field}" for field in MlaCache._fields)


def unpack(cache: MlaCache | Tensor) -> tuple[object, ...]:
    """One value for each of `ARGUMENTS`."""
    return cache if isinstance(cache, MlaCache) else (cache, None, None, None)
