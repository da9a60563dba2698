"""Shapes that differ in one size: the ladders, and the pairs that show growth."""

from collections.abc import Callable, Iterator, Sequence

from pagewarp.bench._cases import AttentionCase, Case
from pagewarp.bench._deepseek_cases import IndexerCase, IndexerShape, MlaCase, TopKCase
from pagewarp.bench._gemm_cases import GemmCase
from pagewarp.bench._layer_cases import LayerCase, RopeCase
from pagewarp.bench._moe_cases import MoeCase
from pagewarp.bench._packed_cases import PackedCase
from pagewarp.bench._sampling_cases import SamplingCase
from pagewarp.bench._sparse_cases import SparseCase
from pagewarp.bench._sweep.shape import E4M3, Role, Shape, alike, family_of, schedule_of

_Make = Callable[[int], Case]


def _across(*thresholds: int, step: int = 1) -> list[int]:
    """The last size before each threshold, and the first after it."""
    return [size for last in thresholds for size in (last, last + step)]


def _attention(
    count: int, queries: int, keys: int, heads: int = 32, kv_heads: int = 8, dim: int = 128
) -> AttentionCase:
    return AttentionCase("", alike(count, queries, keys), heads, kv_heads, dim)


def _indexer(count: int, tokens: int, keys: int, picks: int = 0) -> IndexerCase:
    return IndexerCase("", IndexerShape(count, keys, tokens, picks=picks))


# The thresholds are those of an H100, with its 132 SMs.
_LADDERS: list[tuple[str, Sequence[int], _Make]] = [
    # The narrow kernel takes up to 16 rows for each KV head, and a wide tile has 128.
    ("group", _across(8, 16, 128), lambda n: _attention(64, 1, 4096, n, 1)),
    ("queries", [2, *_across(4), 8], lambda n: _attention(32, n, 4096)),
    ("queries-one-request", _across(4), lambda n: _attention(1, n, 8192)),
    ("queries", _across(32, 64), lambda n: _attention(32, n, 4096)),
    ("batch", [1, 2, *_across(4, 16, 33, 66, 132, 264)], lambda n: _attention(n, 1, 1000)),
    ("keys", _across(128, 512, 2048), lambda n: _attention(1, 1, n)),
    ("kv-heads", [4, 5, 6, 7, 8], lambda n: _attention(64, 1, 2048, 4 * n, n)),
    ("head-size", _across(64, 128, 192, step=8), lambda n: _attention(64, 1, 1024, 32, 8, n)),
    ("tokens", _across(128, 512, 1024, 2048), lambda n: _attention(1, n, n)),
    ("head-size", _across(64, 128, 192, step=8), lambda n: _attention(2, 2048, 2048, 32, 8, n)),
    ("page", [1, 7, 8, 12, 16], lambda n: AttentionCase("", alike(4, 2048, 2048), page_size=n)),
    # The two kernels share the SMs once decoding is under three quarters of the work.
    (
        "chunk",
        [128, 192, 224, 256, 288, 384, 512],
        lambda n: AttentionCase("", alike(64, 1, 2048) + alike(1, n, 4096)),
    ),
    ("requests", _across(256, 512, 1024), lambda n: schedule_of(alike(n, 1, 128))),
    (
        "prompt",
        [1, 128, 512, 1024, 2048, 4096, 8192],
        lambda n: schedule_of(alike(255, 1, 128) + alike(1, n, n)),
    ),
    # A tile of MLA has 64 rows, and a team up to 4 tiles, or 2 in a plan for over 8 queries.
    ("heads", [16, *_across(32, 64, 128)], lambda n: MlaCase("", 64, 1, 2048, n)),
    ("queries", _across(4, 8), lambda n: MlaCase("", 32, n, 2048, 16)),
    ("queries-h128", _across(2), lambda n: MlaCase("", 32, n, 2048)),
    ("batch", _across(33, 66, 132), lambda n: MlaCase("", n, 1, 1024)),
    ("batch", _across(33, 66), lambda n: MlaCase("", n, 1, 4096, slots=2048)),
    # The indexer rounds a request's tokens up to a power of two.
    ("tokens", [1, *_across(2, 4), 8], lambda n: _indexer(32, n, 16384)),
    ("batch", _across(128, 384), lambda n: _indexer(n, 1, 2048)),
    # A block of top-k holds a power of two of scores up to 8192, or 3 fewer if rows are unaligned.
    ("columns", [*_across(4096), 8188, 8191, *_across(8192)], lambda n: TopKCase("", 1024, n, 64)),
    # Few long rows get clusters of 8 or 4 blocks, and a large k one of 2.
    ("rows", [1, *_across(14, 28, 132, 264)], lambda n: TopKCase("", n, 65536, 2048)),
    ("k", [2048, 4096, 5632, 6144, 8192, 12288, 13312], lambda n: TopKCase("", 64, 65536, n)),
    # Sampling ranks the tokens of a small k in one block, and searches for a larger one's cut.
    ("k", [50, *_across(104), 200, 256, 1024], lambda n: SamplingCase("", 1, n, 0.9)),
    ("k-small-vocabulary", [50, *_across(83), 256], lambda n: SamplingCase("", 1, n, 0.9, 32000)),
    ("vocabulary", _across(50256), lambda n: SamplingCase("", 256, 50, 0.9, n)),
    ("batch", _across(16, 33, 66, 132, 264), lambda n: SamplingCase("", n, 0, 0.9)),
    ("percent", [20, 50, 70, 90, 99], lambda n: SamplingCase("", 1, 0, n / 100, filters=True)),
    ("k", [50, *_across(104), 512], lambda n: SamplingCase("", 1, n, 1.0, filters=True)),
    # Rows move 16 bytes at a time only at multiples of 8, and wide ones are read again.
    ("norm-width", [4095, 4096, 4100, 4104], lambda n: LayerCase("", "rmsnorm", 4096, n)),
    ("wide-norm", _across(24576, step=8), lambda n: LayerCase("", "rmsnorm", 1024, n)),
    ("add-norm-width", _across(16384, step=8), lambda n: LayerCase("", "add_rmsnorm", 1024, n)),
    ("gate-width", _across(11007), lambda n: LayerCase("", "silu", 2048, n)),
    ("head-size", [64, 72, 80, 96], lambda n: RopeCase("", 4096, head_dim=n)),
    # A product's tile and splits change with its tokens and its waves.
    (
        "tokens",
        _across(16, 32, 64, 128, 144, 192, 256, 288, 384, 512),
        lambda n: GemmCase("fp8", n, 14336, 4096),
    ),
    ("tokens-down", _across(32, 64, 128, 256, 512), lambda n: GemmCase("fp8", n, 4096, 14336)),
    ("channels", _across(8448, step=128), lambda n: GemmCase("fp8", 128, n, 4096)),
    ("channels-wave", _across(16896, step=128), lambda n: GemmCase("fp8", 64, n, 4096)),
    ("tokens", _across(32, 64, 128), lambda n: GemmCase("fp8block", n, 14336, 4096)),
    ("tokens", _across(16, 32, 64, 96, 128, 192, 2048), lambda n: PackedCase(n, 14336, 4096)),
    ("channels", _across(16896, 33792, step=128), lambda n: PackedCase(16, n, 2048)),
    ("tokens", _across(32, 64, 128), lambda n: SparseCase("fp8", n, 14336, 4096)),
    # An expert's tile holds 16, 32, 64, 96, 128 or 160 tokens: its mean and two deviations.
    ("tokens", _across(156, 360, 798, 1252, 1716), lambda n: MoeCase("bf16", n)),
    ("tokens", _across(360, 798), lambda n: MoeCase("fp8block", n)),
    ("tokens", _across(360, 960, 1316), lambda n: MoeCase("w4a16", n)),
]

_GROWTH = 10
# Each has its larger size.
_PAIRS: list[tuple[str, int, _Make]] = [
    ("keys", 1 << 20, lambda n: _attention(1, 1, n)),
    ("keys", 1 << 20, lambda n: AttentionCase("", alike(1, 1, n), kv_dtype=E4M3)),
    ("requests", 4096, lambda n: _attention(n, 1, 256)),
    ("tokens", 1 << 17, lambda n: _attention(1, n, n)),
    ("requests", 4096, lambda n: _attention(n, 32, 32)),
    ("requests", 4096, lambda n: AttentionCase("", alike(n, 1, 256) + alike(n // 400, 512, 512))),
    ("requests", 4096, lambda n: schedule_of(alike(n, 1, 128))),
    ("keys", 1 << 20, lambda n: MlaCase("", 1, 1, n)),
    ("requests", 4096, lambda n: MlaCase("", n, 1, 256, 16)),
    ("tokens", 4096, lambda n: MlaCase("", 1, n, 8192, 64, slots=2048)),
    ("pages", 1 << 14, lambda n: _indexer(1, 1, 64 * n)),
    ("requests", 4096, lambda n: _indexer(n, 1, 512)),
    ("pages", 1 << 14, lambda n: _indexer(4, 1, 64 * n, picks=2048)),
    ("columns", 1 << 20, lambda n: TopKCase("", 4, n, 2048)),
    ("rows", 4096, lambda n: TopKCase("", n, 16384, 2048)),
    ("rows", 4096, lambda n: SamplingCase("", n, 50, 0.9, 32000)),
    ("vocabulary", 1 << 20, lambda n: SamplingCase("", 64, 0, 0.9, n)),
    ("tokens", 1 << 17, lambda n: LayerCase("", "add_rmsnorm", n, 4096)),
    ("tokens", 1 << 17, lambda n: RopeCase("", n, table=True, appends=True)),
    ("tokens", 40960, lambda n: GemmCase("fp8", n, 6144, 4096)),
    ("tokens", 20480, lambda n: PackedCase(n, 4096, 2048)),
    ("tokens", 40960, lambda n: MoeCase("bf16", n)),
]


def ladder_shapes() -> list[Shape]:
    return [s for label, rungs, make in _LADDERS for s in _series("ladder", label, rungs, make)]


def growth_shapes() -> list[Shape]:
    pairs = ((label, (large // _GROWTH, large), make) for label, large, make in _PAIRS)
    return [shape for pair in pairs for shape in _series("growth", *pair)]


def _series(role: Role, label: str, sizes: Sequence[int], make: _Make) -> Iterator[Shape]:
    series = f"{family_of(make(sizes[-1]))}-{role}-{label}"
    return (Shape(f"{series}-{size}", make(size), role, series) for size in sizes)
