"""The benchmark's cases, as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from pagewarp.bench._deepseek_cases import DEEPSEEK, DeepSeekCase
from pagewarp.bench._gemm_cases import GEMM_CASES, GemmCase
from pagewarp.bench._layer_cases import LAYERS, LayerCase, RopeCase
from pagewarp.bench._moe_cases import MOE_CASES, MoeCase
from pagewarp.bench._packed_cases import PACKED_CASES, PackedCase
from pagewarp.bench._requests import Requests
from pagewarp.bench._sampling_cases import SAMPLING, SamplingCase
from pagewarp.bench._sparse_cases import SPARSE_CASES, SparseCase

_E4M3 = "float8_e4m3fn"


@dataclass(frozen=True)
class AttentionCase:
    name: str
    requests: Requests
    query_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int | None = None
    dtype: str = "bfloat16"
    kv_dtype: str | None = None
    page_size: int | None = 16
    causal: bool = True
    window_left: int | None = None
    soft_cap: float | None = None
    tree: bool = False  # Each request's queries are the nodes of a binary tree, level by level.
    shared_prefix: int = 0  # Keys that come before each request's own, for a cascade.
    batch_invariant: bool = False
    kernel_set: str | None = None  # A value for PAGEWARP_KERNELS.

    @property
    def has_fp8(self) -> bool:
        return _E4M3 in (self.dtype, self.kv_dtype)

    @property
    def is_plain(self) -> bool:
        """Whether it has 16-bit data, one head size and no option but `causal`."""
        options = (self.value_dim, self.window_left, self.soft_cap, self.tree, self.shared_prefix)
        return not self.has_fp8 and not any(options)

    def spec(self) -> dict[str, Any]:
        """The keywords of a plan whose maxima are this batch."""
        query_lens = [queries for queries, _ in self.requests]
        return {
            "query_heads": self.query_heads,
            "kv_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "value_dim": self.value_dim,
            "dtype": self.dtype,
            "kv_dtype": self.kv_dtype,
            "page_size": self.page_size,
            "max_requests": len(query_lens),
            "max_query_tokens": sum(query_lens),
            "max_query_len": max(query_lens),
            "batch_invariant": self.batch_invariant,
        }

    def kernel_specs(self) -> list[dict[str, Any]]:
        """For each attention plan that the case runs, the keywords of `attention_kernels`."""
        used = {"soft_cap": self.soft_cap, "tree_mask": self.tree}
        spec = self.spec() | {"features": [name for name, value in used.items() if value]}
        if not self.shared_prefix:
            return [spec]
        spec["out_dtype"] = "float32"
        return [spec | {"max_query_len": spec["max_query_tokens"]}, spec]

    def flops(self) -> int:
        """Of the two products, over the visible pairs of query and key."""
        pairs = sum(
            self._keys_seen(query, queries, self.shared_prefix + keys)
            for queries, keys in self.requests
            for query in range(queries)
        )
        return 2 * pairs * self.query_heads * (self.head_dim + (self.value_dim or self.head_dim))

    def _keys_seen(self, query: int, queries: int, keys: int) -> int:
        if self.tree:
            return keys - queries + (query + 1).bit_length()
        position = query + keys - queries
        first = 0 if self.window_left is None else max(position - self.window_left, 0)
        return (position + 1 if self.causal else keys) - first


@dataclass(frozen=True)
class CalibrationCase:
    """Shows what the card itself can do today."""

    name: str
    kind: Literal["read", "gemm"]


@dataclass(frozen=True)
class CostCase:
    """A cost around the kernel, on the batch of an attention case."""

    name: str
    kind: Literal[
        "cold-start",
        "warm-start",
        "run-host",
        "schedule-host",
        "schedule-gpu",
        "cpu",
        "adapter-run-host",
        "adapter-plan-host",
        "adapter-gpu",
    ]
    batch: AttentionCase


ProductCase = GemmCase | PackedCase | SparseCase | MoeCase
OperationCase = DeepSeekCase | SamplingCase | LayerCase | RopeCase | ProductCase
Case = AttentionCase | CalibrationCase | CostCase | OperationCase


def _times(count: int, queries: int, keys: int) -> Requests:
    return ((queries, keys),) * count


_PROMPTS = tuple((tokens, tokens) for tokens in (37, 120, 333, 512, 700, 1111, 2048, 3331))

ATTENTION = {
    case.name: case
    for case in (
        AttentionCase("prefill-paged-4x4k", _times(4, 4096, 4096)),
        AttentionCase("prefill-paged-16x1k", _times(16, 1024, 1024)),
        AttentionCase("prefill-page1-4x4k", _times(4, 4096, 4096), page_size=1),
        AttentionCase("prefill-ragged-8k", _times(1, 8192, 8192), page_size=None),
        AttentionCase(
            "prefill-ragged-16k-full", _times(1, 16384, 16384), page_size=None, causal=False
        ),
        AttentionCase("prefill-varlen", _PROMPTS),
        AttentionCase("prefill-chunk", _times(4, 512, 16384)),
        AttentionCase(
            "prefill-small",
            _times(1, 2000, 2000),
            query_heads=4,
            kv_heads=1,
            page_size=64,
            causal=False,
        ),
        AttentionCase("mixed-chunk", _times(128, 1, 4096) + _times(1, 2048, 2048)),
        AttentionCase("mixed-long", _times(64, 1, 2048) + _times(1, 512, 16384)),
        AttentionCase("verify-4", _times(32, 4, 4096)),
        AttentionCase("decode-64x4k", _times(64, 1, 4096)),
        AttentionCase("decode-1x1k", _times(1, 1, 1024)),
        AttentionCase("decode-1x32k", _times(1, 1, 32768)),
        AttentionCase("decode-16x1k", _times(16, 1, 1024)),
        AttentionCase("decode-256x512", _times(256, 1, 512)),
        AttentionCase("decode-skewed", _times(127, 1, 512) + _times(1, 1, 65536)),
        AttentionCase("decode-page1", _times(64, 1, 4096), page_size=1),
        AttentionCase("decode-tp8", _times(64, 1, 4096), query_heads=8, kv_heads=1),
    )
}

PORTABLE = [
    replace(ATTENTION[name], name=f"portable-{name}", kernel_set="portable")
    for name in ("prefill-paged-4x4k", "prefill-varlen", "decode-64x4k", "decode-skewed")
]

FP8 = [
    replace(ATTENTION[like], name=name, dtype=dtype, kv_dtype=_E4M3)
    for name, like, dtype in (
        ("fp8-paged-4x4k", "prefill-paged-4x4k", _E4M3),
        ("fp8-ragged-16k-full", "prefill-ragged-16k-full", _E4M3),
        ("fp8-small", "prefill-small", _E4M3),
        ("fp8kv-paged-4x4k", "prefill-paged-4x4k", "bfloat16"),
        ("fp8kv-small", "prefill-small", "bfloat16"),
        ("fp8kv-decode-64x4k", "decode-64x4k", "bfloat16"),
    )
]

OPTIONS = [
    AttentionCase("prefill-window", _times(1, 8192, 8192), window_left=1023),
    AttentionCase("prefill-d64", _times(4, 4096, 4096), head_dim=64),
    AttentionCase("prefill-d256", _times(4, 4096, 4096), query_heads=16, head_dim=256),
    AttentionCase(
        "prefill-d192",
        _times(4, 4096, 4096),
        kv_heads=32,
        head_dim=192,
        value_dim=128,
        page_size=None,
    ),
    AttentionCase("prefill-softcap", _times(4, 4096, 4096), soft_cap=30),
    AttentionCase("verify-tree-16", _times(32, 16, 4096), tree=True),
    AttentionCase("decode-invariant", _times(64, 1, 4096), batch_invariant=True),
    AttentionCase("decode-cascade", _times(64, 1, 128), shared_prefix=16384),
]

CALIBRATION = [
    CalibrationCase("calibration-read", "read"),
    CalibrationCase("calibration-gemm", "gemm"),
]

# A plan for a mixed batch has the most kernels to compile and to launch.
SMALL_MIXED = AttentionCase("small-mixed", _times(15, 1, 256) + _times(1, 256, 256))
# It has narrow and wide requests, and long ones of each kind to split.
LARGE_MIXED = AttentionCase(
    "large-mixed", _times(246, 1, 512) + _times(1, 1, 32768) + _PROMPTS + _times(1, 128, 16384)
)

COSTS = [
    CostCase("cost-first-call-empty-cache", "cold-start", SMALL_MIXED),
    CostCase("cost-first-call-full-cache", "warm-start", SMALL_MIXED),
    CostCase("cost-run-host-decode", "run-host", ATTENTION["decode-16x1k"]),
    CostCase("cost-run-host-mixed", "run-host", SMALL_MIXED),
    CostCase("cost-schedule-host", "schedule-host", ATTENTION["decode-256x512"]),
    CostCase("cost-schedule-gpu", "schedule-gpu", ATTENTION["decode-256x512"]),
    CostCase("cost-schedule-gpu-mixed", "schedule-gpu", LARGE_MIXED),
    CostCase("cost-cpu-prefill-2k", "cpu", AttentionCase("prefill-2k", _times(1, 2048, 2048))),
    CostCase("cost-cpu-decode-16x1k", "cpu", ATTENTION["decode-16x1k"]),
]

ADAPTER = [
    CostCase("cost-adapter-run-host", "adapter-run-host", ATTENTION["decode-16x1k"]),
    CostCase("cost-adapter-run-host-prefill", "adapter-run-host", SMALL_MIXED),
    CostCase("cost-adapter-plan-host", "adapter-plan-host", ATTENTION["decode-256x512"]),
    CostCase("cost-adapter-plan-host-prefill", "adapter-plan-host", LARGE_MIXED),
    CostCase("adapter-decode-16x1k", "adapter-gpu", ATTENTION["decode-16x1k"]),
    CostCase("adapter-prefill-varlen", "adapter-gpu", ATTENTION["prefill-varlen"]),
]

CASES: list[Case] = [
    *CALIBRATION,
    *ATTENTION.values(),
    *PORTABLE,
    *FP8,
    *OPTIONS,
    *DEEPSEEK,
    *SAMPLING,
    *LAYERS,
    *GEMM_CASES,
    *PACKED_CASES,
    *SPARSE_CASES,
    *MOE_CASES,
    *COSTS,
    *ADAPTER,
]


def select_cases(globs: Iterable[str]) -> list[Case]:
    """The cases that match, in table order. Each glob may be a comma-separated list."""
    patterns = [pattern.strip() for glob in globs for pattern in glob.split(",")]
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in CASES):
            names = ", ".join(case.name for case in CASES)
            raise ValueError(f"no case matches {pattern!r}; the cases are {names}")
    return [case for case in CASES if any(fnmatchcase(case.name, p) for p in patterns)]


def needs_gpu(case: Case) -> bool:
    return not (isinstance(case, CostCase) and case.kind == "cpu")
