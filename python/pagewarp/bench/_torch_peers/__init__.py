"""PyTorch's ways to compute each workload. `_jobs.py` says how each one's job compares.

None waits for the GPU, so each can be captured in a graph. None is compiled with `torch.compile`.
"""

from collections.abc import Callable
from typing import Any

from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._gemm import GemmWorkload
from pagewarp.bench._indexer import IndexerWorkload
from pagewarp.bench._layers import LayerWorkload
from pagewarp.bench._mla import MlaWorkload
from pagewarp.bench._moe import MoeWorkload
from pagewarp.bench._packed import PackedWorkload
from pagewarp.bench._rope import RopeWorkload
from pagewarp.bench._sampling import SamplingWorkload
from pagewarp.bench._sparse import SparseWorkload
from pagewarp.bench._top_k import TopKWorkload
from pagewarp.bench._torch_peers import attention, experts, layers, products, scores
from pagewarp.bench._torch_peers.common import Peers
from pagewarp.bench._workload import Workload

_PEERS: dict[type, Callable[[Any], Peers]] = {
    AttentionWorkload: attention.of_attention,
    MlaWorkload: attention.of_mla,
    IndexerWorkload: scores.of_indexer,
    TopKWorkload: scores.of_top_k,
    SamplingWorkload: scores.of_sampling,
    LayerWorkload: layers.of_layer,
    RopeWorkload: layers.of_rope,
    GemmWorkload: products.of_scaled,
    PackedWorkload: products.of_packed,
    SparseWorkload: products.of_sparse,
    MoeWorkload: experts.of_experts,
}


def peers_of(work: Workload) -> Peers:
    """By name, the set-up of each installed peer that takes this shape."""
    return _PEERS[type(work)](work)
