"""The cases of sampling, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SamplingCase:
    name: str
    rows: int
    top_k: int
    top_p: float
    vocabulary: int = 128256
    dtype: str = "float32"
    filters: bool = False  # Whether `filter_scores` is timed, and not `sample`.


SAMPLING = [
    SamplingCase(f"sample-{filters}-b{rows}", rows, top_k, 0.9)
    for filters, top_k in (("k50-p0.9", 50), ("p0.9", 0))
    for rows in (1, 64, 256)
]
