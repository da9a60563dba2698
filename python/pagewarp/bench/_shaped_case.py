"""Attention cases whose shapes come from a user: from FlashInfer's flags, or from a trace."""

from dataclasses import dataclass
from typing import Any

from pagewarp.bench._cases import AttentionCase

MAX_QUERY_TOKENS = 1 << 22
MAX_KEYS = 1 << 30


@dataclass(frozen=True)
class ShapedCase(AttentionCase):
    out_dtype: str = "bfloat16"
    heads_first: bool = False  # Whether the cache's memory is in HND order.
    block_table: bool = False
    maxima: tuple[int, int, int] | None = None  # Requests, tokens, query length; else the batch's.
    seed: int = 0

    def spec(self) -> dict[str, Any]:
        names = ("max_requests", "max_query_tokens", "max_query_len")
        maxima = dict(zip(names, self.maxima, strict=True)) if self.maxima else {}
        return super().spec() | maxima | {"out_dtype": self.out_dtype}

    @property
    def is_plain(self) -> bool:
        one_type = self.dtype == self.kv_dtype == self.out_dtype
        return super().is_plain and one_type and item_bytes(self.dtype) == 2

    def tensor_bytes(self, slots: int = 1) -> int:
        """Of q, out, k and v, with each request's keys rounded up to a multiple of `slots`."""
        value_dim = self.value_dim or self.head_dim
        tokens = sum(queries for queries, _ in self.requests)
        keys = self.shared_prefix + sum(-(-keys // slots) * slots for _, keys in self.requests)
        row = self.head_dim * item_bytes(self.dtype) + value_dim * item_bytes(self.out_dtype)
        key = (self.head_dim + value_dim) * item_bytes(self.kv_dtype or self.dtype)
        return tokens * self.query_heads * row + keys * self.kv_heads * key


def item_bytes(dtype: str) -> int:
    return 1 if dtype.startswith("float8") else 4 if dtype == "float32" else 2
