"""Lists the kernels of MLA, the indexer and top-k, with no GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from pagewarp._compile import Kernel, _listed

HALF_DTYPES = ("bfloat16", "float16")
SCORE_DTYPES = (*HALF_DTYPES, "float32")
CACHE_FORMATS = ("16-bit", "fp8", "fp8_groups", "records")
INDEXER_HEADS = (32, 64)
_E4M3 = "float8_e4m3fn"
_SCHEDULE = "indexer_schedule"
# Between them, these have every kernel of the logits. None is for ragged keys.
_REQUEST_TOKENS = (None, 1, 2, 4, 8)


def mla_kernels(
    arch: int, dtype: str, cache: str, *, sparse: bool, kernel_set: str | None = None
) -> list[Kernel]:
    """Of any `MlaPlan`, or any call of `sparse_mla`, over a cache of one of `CACHE_FORMATS`."""
    return _listed("mla_kernels", arch, kernel_set, *_types(dtype, cache), sparse)


def append_mla_kernels(arch: int, dtype: str, cache: str) -> list[Kernel]:
    return _listed("append_mla_kernels", arch, None, *_types(dtype, cache))


def append_indexer_kernels(arch: int, dtype: str, fp4: bool) -> list[Kernel]:
    return _listed("append_indexer_kernels", arch, None, dtype, fp4)


def indexer_kernels(
    arch: int, fp4: bool, heads: int, tokens: int | None, kernel_set: str | None = None
) -> list[Kernel]:
    """Of the logits, for `tokens` query rows a request, or for ragged keys if that is None.

    The first writes float32, and the second 16 bits.
    """
    kernels = _listed("indexer_kernels", arch, kernel_set, fp4, tokens is None, heads, tokens or 1)
    return [kernel for kernel in kernels if kernel.entry != _SCHEDULE]


def indexer_schedule_kernels(arch: int) -> list[Kernel]:
    kernels = _listed("indexer_kernels", arch, None, False, False, INDEXER_HEADS[0], 1)
    return [kernel for kernel in kernels if kernel.entry == _SCHEDULE]


def top_k_kernels(arch: int, dtype: str, kernel_set: str | None = None) -> list[Kernel]:
    return _listed("top_k_kernels", arch, kernel_set, dtype)


def _types(dtype: str, cache: str) -> tuple[str, str, str, bool]:
    """Of the queries, the latent channels and the rotary ones; and whether groups have scales."""
    if cache == "16-bit":
        return dtype, dtype, dtype, False
    if cache == "records" and dtype != "bfloat16":
        raise ValueError(f"dtype is {dtype}; with a cache of records it must be bfloat16")
    return dtype, _E4M3, dtype if cache == "records" else _E4M3, cache != "fp8"


class Serving(NamedTuple):
    """What a model and its engine fix of these kernels."""

    dtype: str
    kv_dtype: str | None
    indexer_heads: Sequence[int]

    def dtypes(self) -> Sequence[str]:
        """An FP8 query is widened to a 16-bit type."""
        return [self.dtype] if self.dtype in HALF_DTYPES else HALF_DTYPES

    def caches(self, *, with_records: bool) -> Iterator[tuple[str, str]]:
        """Each query type and format. An engine may pick records whatever its cache's type is."""
        kv_dtype = self.kv_dtype or self.dtype
        for dtype in self.dtypes():
            if kv_dtype == dtype:
                yield dtype, "16-bit"
            if kv_dtype == _E4M3:
                yield from ((dtype, "fp8"), (dtype, "fp8_groups"))
            if dtype == "bfloat16" and (with_records or kv_dtype == _E4M3):
                yield dtype, "records"


def _mla(arch: int, serving: Serving) -> Iterator[Kernel]:
    for dtype, cache in serving.caches(with_records=False):
        yield from mla_kernels(arch, dtype, cache, sparse=False)


def _sparse_mla(arch: int, serving: Serving) -> Iterator[Kernel]:
    for dtype, cache in serving.caches(with_records=True):
        yield from mla_kernels(arch, dtype, cache, sparse=True)


def _append_mla(arch: int, serving: Serving) -> Iterator[Kernel]:
    for dtype, cache in serving.caches(with_records=True):
        yield from append_mla_kernels(arch, dtype, cache)


def _indexer(arch: int, serving: Serving) -> Iterator[Kernel]:
    """The logits, the schedule, the selection and the cache's writer, in FP8 and in MXFP4."""
    yield from (*indexer_schedule_kernels(arch), *top_k_kernels(arch, "float32"))
    for fp4 in (False, True):
        for heads, tokens in itertools.product(serving.indexer_heads, _REQUEST_TOKENS):
            yield from indexer_kernels(arch, fp4, heads, tokens)
        for dtype in (*serving.dtypes(), "float32"):
            yield from append_indexer_kernels(arch, dtype, fp4)


def _top_k(arch: int, _: Serving) -> Iterator[Kernel]:
    for dtype in SCORE_DTYPES:
        yield from top_k_kernels(arch, dtype)


OPERATIONS: dict[str, Callable[[int, Serving], Iterable[Kernel]]] = {
    "mla": _mla,
    "sparse_mla": _sparse_mla,
    "append_mla": _append_mla,
    "indexer": _indexer,
    "top_k": _top_k,
}
