"""The workload of each kind of case that times one operation."""

from collections.abc import Callable
from typing import Any

from pagewarp.bench._cases import OperationCase
from pagewarp.bench._deepseek_cases import IndexerCase, MlaCase, TopKCase
from pagewarp.bench._gemm import GemmWorkload
from pagewarp.bench._gemm_cases import GemmCase
from pagewarp.bench._indexer import IndexerWorkload
from pagewarp.bench._layer_cases import LayerCase, RopeCase
from pagewarp.bench._layers import LayerWorkload
from pagewarp.bench._mla import MlaWorkload
from pagewarp.bench._moe import MoeWorkload
from pagewarp.bench._moe_cases import MoeCase
from pagewarp.bench._packed import PackedWorkload
from pagewarp.bench._packed_cases import PackedCase
from pagewarp.bench._rope import RopeWorkload
from pagewarp.bench._sampling import SamplingWorkload
from pagewarp.bench._sampling_cases import SamplingCase
from pagewarp.bench._sparse import SparseWorkload
from pagewarp.bench._sparse_cases import SparseCase
from pagewarp.bench._top_k import TopKWorkload
from pagewarp.bench._workload import Workload

WORKLOADS: dict[type, Callable[[Any, str], Workload]] = {
    MlaCase: MlaWorkload,
    IndexerCase: lambda case, device: IndexerWorkload(case.shape, device),
    TopKCase: lambda case, device: TopKWorkload(
        case.rows, case.columns, case.k, case.dtype, device
    ),
    SamplingCase: SamplingWorkload,
    LayerCase: LayerWorkload,
    RopeCase: RopeWorkload,
    GemmCase: GemmWorkload,
    PackedCase: PackedWorkload,
    SparseCase: SparseWorkload,
    MoeCase: MoeWorkload,
}


def workload_of(case: OperationCase, device: str) -> Workload:
    return WORKLOADS[type(case)](case, device)
