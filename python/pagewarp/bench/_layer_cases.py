"""The cases of norms, gates, quantisers and RoPE, as plain data."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class LayerCase:
    name: str
    operation: Literal["rmsnorm", "add_rmsnorm", "silu", "quantize"]
    tokens: int
    width: int  # Of the output.
    fp8: Literal["row", "group"] | None = None  # What shares a computed scale; None is bfloat16.


@dataclass(frozen=True)
class RopeCase:
    name: str
    tokens: int
    table: bool = False  # Whether cosines and sines are read, and not computed.
    appends: bool = False
    query_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128


LAYERS: list[LayerCase | RopeCase] = [
    LayerCase("add-rmsnorm-16", "add_rmsnorm", 16, 4096),
    LayerCase("add-rmsnorm-8192", "add_rmsnorm", 8192, 4096),
    LayerCase("silu-mul-16", "silu", 16, 14336),
    LayerCase("silu-mul-8192", "silu", 8192, 14336),
    LayerCase("rmsnorm-8192", "rmsnorm", 8192, 4096),
    LayerCase("add-rmsnorm-fp8-8192", "add_rmsnorm", 8192, 4096, "row"),
    LayerCase("silu-mul-fp8-8192", "silu", 8192, 14336, "group"),
    LayerCase("quantize-fp8-8192", "quantize", 8192, 7168, "group"),
    RopeCase("rope-8192", 8192),
    RopeCase("rope-append-16", 16, table=True, appends=True),
    RopeCase("rope-append-8192", 8192, table=True, appends=True),
]
