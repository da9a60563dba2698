"""The cases of MLA, the indexer and top-k, as plain data."""

from dataclasses import dataclass
from typing import Any

from pagewarp.bench._requests import Requests

LATENT, ROPE, GROUP = 512, 64, 128


@dataclass(frozen=True)
class MlaCase:
    """Requests of equal lengths, unless `lengths` is given."""

    name: str
    requests: int
    queries: int
    keys: int
    heads: int = 128
    page_size: int = 64
    slots: int | None = None  # That each token draws from all its request's keys; None is dense.
    records: bool = False  # Whether the cache has FP8 records of 656 bytes.
    fp8: bool = False  # Whether it has plain FP8 rows.
    group_scales: bool = False  # Whether those have a scale for each 128 channels.
    dtype: str = "bfloat16"
    fp8_queries: bool = False  # Widening them is then part of each call.
    rope: bool = True
    causal: bool = True
    scale: float = (LATENT + ROPE) ** -0.5
    lengths: Requests | None = None
    maxima: tuple[int, int, int] | None = None  # Requests, tokens, query length; else the batch's.
    seed: int = 0

    @property
    def batch(self) -> Requests:
        return self.lengths or ((self.queries, self.keys),) * self.requests

    @property
    def channels(self) -> int:
        return LATENT + ROPE * self.rope

    @property
    def row_bytes(self) -> int:
        scales = 4 * LATENT // GROUP * (self.records or self.group_scales)
        return scales + (LATENT + 2 * ROPE if self.records else self.channels * (2 - self.fp8))

    def spec(self) -> dict[str, Any]:
        """The keywords of its plan."""
        query_lens = [queries for queries, _ in self.batch]
        maxima = self.maxima or (len(query_lens), sum(query_lens), max(query_lens))
        names = ("max_requests", "max_query_tokens", "max_query_len")
        shape = {"heads": self.heads, "dtype": self.dtype, "page_size": self.page_size}
        return shape | dict(zip(names, maxima, strict=True))

    def flops(self) -> int:
        pairs = sum(
            queries * self.slots
            if self.slots
            else queries * keys - self.causal * queries * (queries - 1) // 2
            for queries, keys in self.batch
        )
        return 2 * pairs * self.heads * (LATENT + self.channels)


MLA = {
    case.name: case
    for case in (
        MlaCase("mla-h16", 64, 1, 4096, heads=16),
        MlaCase("mla-h128", 64, 1, 4096),
        MlaCase("sparse-mla-decode", 128, 2, 8192, slots=2048, records=True),
        MlaCase("sparse-mla-prefill", 1, 4096, 32768, slots=2048),
    )
}


@dataclass(frozen=True)
class IndexerShape:
    requests: int
    keys: int
    tokens: int = 1
    fp4: bool = False
    heads: int = 64
    page_size: int = 64
    ragged: bool = False
    """One request, whose `tokens` are the last of its keys."""
    picks: int = 0
    """If not 0, the selection is timed."""


SHAPES = {
    "indexer-1x131072-n1": IndexerShape(1, 131072),
    "indexer-64x8192-n1": IndexerShape(64, 8192),
    "indexer-64x65536-n1": IndexerShape(64, 65536),
    "indexer-256x8192-n2": IndexerShape(256, 8192, tokens=2),
    "indexer-fp4-64x65536-n1": IndexerShape(64, 65536, fp4=True),
    "indexer-prefill-4096x32768": IndexerShape(1, 32768, tokens=4096, ragged=True),
    "select-64x65536": IndexerShape(64, 65536, picks=2048),
}
SCHEDULE_SHAPE = IndexerShape(2048, 1024)


@dataclass(frozen=True)
class IndexerCase:
    name: str
    shape: IndexerShape
    schedule: bool = False  # Whether the schedule is timed instead.


@dataclass(frozen=True)
class TopKCase:
    name: str
    rows: int
    columns: int
    k: int
    dtype: str = "float32"


DeepSeekCase = MlaCase | IndexerCase | TopKCase

DEEPSEEK: list[DeepSeekCase] = [
    *MLA.values(),
    *(IndexerCase(name, shape) for name, shape in SHAPES.items()),
    TopKCase("topk2048-1x131072", 1, 131072, 2048),
    TopKCase("topk2048-64x65536", 64, 65536, 2048),
    TopKCase("topk2048-4096x8192", 4096, 8192, 2048),
    TopKCase("topk8-256x4096", 256, 4096, 8),
    IndexerCase("cost-indexer-schedule-gpu", SCHEDULE_SHAPE, schedule=True),
]
