"""What a shape needs of the library: its kernels and its workspace."""

from typing import Literal

from pagewarp import _deepseek_kernels
from pagewarp._attention import attention_workspace_size
from pagewarp._compile import Kernel, attention_kernels
from pagewarp._gemm import gemm_workspace_bytes
from pagewarp._indexer import indexer_select_workspace_size
from pagewarp._layer_kernels import layer_kernels, rope_kernels
from pagewarp._mla import mla_workspace_size, sparse_mla_workspace_size
from pagewarp._moe import expert_workspace_bytes
from pagewarp._product_kernels import Weights, expert_kernels, product_kernels
from pagewarp._sampling import sampling_workspace_bytes
from pagewarp._sampling_kernels import score_kernels
from pagewarp.bench._cases import AttentionCase, CalibrationCase, Case, CostCase
from pagewarp.bench._deepseek_cases import IndexerCase, IndexerShape, MlaCase, TopKCase
from pagewarp.bench._gemm_cases import GemmCase
from pagewarp.bench._layer_cases import LayerCase, RopeCase
from pagewarp.bench._moe_cases import MoeCase
from pagewarp.bench._packed_cases import PackedCase
from pagewarp.bench._sampling_cases import SamplingCase
from pagewarp.bench._sparse_cases import SparseCase
from pagewarp.bench._sweep.shape import E4M3, family_of

_BF16 = "bfloat16"
_WEIGHTS = {
    "gemm-fp8": Weights("fp8"),
    "gemm-int8": Weights("w8a8"),
    "gemm-fp8block": Weights("fp8block"),
    "gemm-w4a16": Weights("int4"),
    "gemm-sparse-fp8": Weights("sparse_fp8", group=0),
    "gemm-sparse-w4": Weights("sparse_int4"),
    "moe-bf16": Weights("plain"),
    "moe-fp8block": Weights("fp8block"),
    "moe-w4a16": Weights("int4"),
}
_LAYERS: dict[str, Literal["rms", "silu", "quantize"]] = {
    "rmsnorm": "rms",
    "add_rmsnorm": "rms",
    "silu": "silu",
    "quantize": "quantize",
}


def kernels_of(case: Case, arch: int) -> list[Kernel]:
    """Needs no GPU. A product's are those for any number of tokens."""
    match case:
        case AttentionCase():
            specs = case.kernel_specs()
            return [k for spec in specs for k in attention_kernels(arch, case.kernel_set, **spec)]
        case MlaCase():
            cache = "records" if case.records else "fp8" if case.fp8 else "16-bit"
            return _deepseek_kernels.mla_kernels(arch, case.dtype, cache, sparse=bool(case.slots))
        case IndexerCase():
            return _indexer_kernels(case.shape, arch)
        case TopKCase():
            return _deepseek_kernels.top_k_kernels(arch, case.dtype)
        case SamplingCase():
            return score_kernels(arch, case.dtype, "logits")
        case LayerCase():
            return _layer_kernels(case, arch)
        case RopeCase():
            table = "float32" if case.table else None
            value_dim = case.head_dim if case.appends else None
            return rope_kernels(
                arch, _BF16, case.head_dim, cos_sin_dtype=table, value_dim=value_dim
            )
        case GemmCase() | PackedCase() | SparseCase():
            weights = _WEIGHTS[family_of(case)]
            return product_kernels(arch, weights, _BF16, case.channels, case.depth)
        case MoeCase():
            sizes = case.experts, case.width, case.inner_width
            return expert_kernels(arch, _WEIGHTS[family_of(case)], _BF16, "silu", sizes)
        case CostCase():
            return kernels_of(case.batch, arch)
        case CalibrationCase():
            return []


def _indexer_kernels(shape: IndexerShape, arch: int) -> list[Kernel]:
    tokens = None if shape.ragged else shape.tokens
    to_float32, _ = _deepseek_kernels.indexer_kernels(arch, shape.fp4, shape.heads, tokens)
    selection = _deepseek_kernels.top_k_kernels(arch, "float32") if shape.picks else []
    return [to_float32, *_deepseek_kernels.indexer_schedule_kernels(arch), *selection]


def _layer_kernels(case: LayerCase, arch: int) -> list[Kernel]:
    operation = _LAYERS[case.operation]
    return layer_kernels(
        arch,
        operation,
        _BF16,
        case.width,
        out_dtype=E4M3 if case.fp8 else None,
        scaling=case.fp8 or "given",
        residual=case.operation == "add_rmsnorm",
        weights=int(operation == "rms"),
    )


def workspace_of(case: Case, device: str) -> int:
    """The preferred bytes; for a product, the most that any takes."""
    match case:
        case AttentionCase():
            return attention_workspace_size(**case.spec(), device=device).preferred
        case MlaCase(slots=None):
            return mla_workspace_size(**case.spec(), device=device).preferred
        case MlaCase():
            return sparse_mla_workspace_size(heads=case.heads, device=device).preferred
        case IndexerCase(shape=shape) if shape.picks:
            rows = shape.requests * shape.tokens
            return indexer_select_workspace_size(rows, shape.keys, device=device).preferred
        case SamplingCase():
            return sampling_workspace_bytes(case.rows, case.vocabulary, device=device)
        case GemmCase() | PackedCase() | SparseCase():
            return gemm_workspace_bytes()
        case MoeCase():
            return expert_workspace_bytes(case.tokens, case.picks, case.width, case.inner_width)
        case CostCase():
            return workspace_of(case.batch, device)
        case _:
            return 0
