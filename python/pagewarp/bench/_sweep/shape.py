"""A shape of the sweep, its family, and the sizes by which it is near to another."""

from dataclasses import dataclass
from typing import Literal

from pagewarp.bench._cases import AttentionCase, CalibrationCase, Case, CostCase
from pagewarp.bench._deepseek_cases import IndexerCase, MlaCase, TopKCase
from pagewarp.bench._gemm_cases import GemmCase
from pagewarp.bench._layer_cases import LayerCase, RopeCase
from pagewarp.bench._moe_cases import MoeCase
from pagewarp.bench._packed_cases import PackedCase
from pagewarp.bench._requests import Requests
from pagewarp.bench._sampling_cases import SamplingCase
from pagewarp.bench._sparse_cases import SparseCase

Role = Literal["calibration", "built-in", "drawn", "ladder", "growth"]

E4M3 = "float8_e4m3fn"
_MOST_VERIFIED_TOKENS = 16


@dataclass(frozen=True)
class Shape:
    name: str
    case: Case
    role: Role
    series: str | None = None  # The ladder, or the pair for growth, that it is part of.

    @property
    def has_peers(self) -> bool:
        """A series is compared only with itself."""
        return self.role in ("built-in", "drawn")


def alike(count: int, queries: int, keys: int) -> Requests:
    return ((queries, keys),) * count


def schedule_of(requests: Requests) -> CostCase:
    return CostCase("", "schedule-gpu", AttentionCase("", requests))


def family_of(case: Case) -> str:
    match case:
        case AttentionCase():
            types = "fp8-" if case.dtype == E4M3 else "fp8kv-" if case.has_fp8 else ""
            return types + _phase_of(case.requests)
        case MlaCase():
            return "sparse-mla" if case.slots else "mla"
        case IndexerCase():
            return "select" if case.shape.picks else "indexer"
        case TopKCase():
            return "topk"
        case SamplingCase():
            return "filter" if case.filters else "sample"
        case LayerCase():
            return "layer"
        case RopeCase():
            return "rope"
        case GemmCase():
            return f"gemm-{case.kind}"
        case PackedCase():
            return "gemm-w4a16"
        case SparseCase():
            return f"gemm-sparse-{case.kind}"
        case MoeCase():
            return f"moe-{case.kind}"
        case CostCase():
            return "schedule"
        case CalibrationCase():
            return "calibration"


def _phase_of(requests: Requests) -> str:
    query_lens = [queries for queries, _ in requests]
    if max(query_lens) <= _MOST_VERIFIED_TOKENS:
        return "decode" if max(query_lens) == 1 else "verify"
    return "mixed" if 1 in query_lens else "prefill"


def sizes_of(case: Case) -> dict[str, int]:
    """Each is at least 1, and the cases of a family have the same names."""
    match case:
        case AttentionCase():
            query_lens, kv_lens = zip(*case.requests, strict=True)
            lengths = {"requests": len(kv_lens), "queries": max(query_lens), "keys": max(kv_lens)}
            heads = _fields(case, "query_heads", "kv_heads", "head_dim")
            return lengths | heads | {"page_size": case.page_size or max(kv_lens)}
        case MlaCase():
            return _fields(case, "requests", "queries", "keys", "heads")
        case IndexerCase():
            bits = {"bits": 4 if case.shape.fp4 else 8}
            return _fields(case.shape, "requests", "tokens", "keys", "heads") | bits
        case TopKCase():
            return _fields(case, "rows", "columns", "k")
        case SamplingCase():
            return _fields(case, "rows", "vocabulary") | {"top_k": case.top_k or case.vocabulary}
        case LayerCase():
            return _fields(case, "tokens", "width")
        case RopeCase():
            return _fields(case, "tokens", "query_heads", "kv_heads", "head_dim")
        case GemmCase() | PackedCase() | SparseCase():
            return _fields(case, "tokens", "channels", "depth")
        case MoeCase():
            return _fields(case, "tokens", "experts", "picks", "width", "inner_width")
        case CostCase():
            return sizes_of(case.batch)
        case CalibrationCase():
            return {}


def _fields(holder: object, *names: str) -> dict[str, int]:
    return {name: getattr(holder, name) for name in names}
