"""The keys and values of every layer, in pages. A page id means the same tokens in all layers."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.config import Config
from engine.linear import FP8

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class LayerCache(NamedTuple):
    """[pages, PAGE_SIZE, kv_heads, head_dim]. In FP8, each token's head has a scale of its own,
    which is computed as it is written, so no model needs calibrating."""

    k: Tensor
    v: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


class Cache:
    def __init__(self, config: Config, pages: int, device: str, *, fp8: bool = False) -> None:
        self.pages, self.dtype = pages, FP8 if fp8 else config.dtype
        heads = (2, pages, PAGE_SIZE, config.kv_heads)

        def new_layer() -> LayerCache:  # No slot is read before it is written.
            data = torch.empty(*heads, config.head_dim, dtype=self.dtype, device=device)
            scales = torch.empty(heads, dtype=torch.float32, device=device) if fp8 else ()
            return LayerCache(*data, *scales)

        self.layers = [new_layer() for _ in range(config.layers)]
