"""GPU kernels for serving large language models, with a CPU path for every operation.

Importing this package loads neither PyTorch nor the native library; the first call does.
"""

from pagewarp._append_indexer import append_indexer
from pagewarp._append_mla import append_mla
from pagewarp._attention import (
    AttentionPlan,
    BlockTable,
    PageLists,
    RaggedKV,
    Status,
    WorkspaceSize,
    attention,
    attention_workspace_size,
)
from pagewarp._cascade import CascadePlan, cascade_workspace_size
from pagewarp._gemm import gemm_workspace_bytes, scaled_gemm
from pagewarp._indexer import (
    PagedIndexerKeys,
    RaggedIndexerKeys,
    indexer_logits,
    indexer_schedule,
    indexer_schedule_rows,
    indexer_select,
    indexer_select_workspace_size,
)
from pagewarp._kv_cache import append_kv
from pagewarp._layers import gated_activation, norm, quantize
from pagewarp._merge import merge_states
from pagewarp._mla import MlaPlan, mla_workspace_size, sparse_mla, sparse_mla_workspace_size
from pagewarp._mla_cache import MlaCache
from pagewarp._moe import expert_layer, expert_workspace_bytes, route_tokens
from pagewarp._options import BlockMask, CustomMask, ItemMask, Positions, Rope, TreeMask
from pagewarp._packed import PackedWeights, pack_weights, packed_gemm
from pagewarp._rope import RopeCache, RopeRamp, apply_rope
from pagewarp._sampling import filter_scores, sample, sampling_workspace_bytes, verify_drafts
from pagewarp._sparse import pack_sparse_fp8, pack_sparse_int4
from pagewarp._top_k import top_k
from pagewarp._variant import Variant

__version__ = "0.1.0"

__all__ = [
    "AttentionPlan",
    "BlockMask",
    "BlockTable",
    "CascadePlan",
    "CustomMask",
    "ItemMask",
    "MlaCache",
    "MlaPlan",
    "PackedWeights",
    "PageLists",
    "PagedIndexerKeys",
    "Positions",
    "RaggedIndexerKeys",
    "RaggedKV",
    "Rope",
    "RopeCache",
    "RopeRamp",
    "Status",
    "TreeMask",
    "Variant",
    "WorkspaceSize",
    "__version__",
    "append_indexer",
    "append_kv",
    "append_mla",
    "apply_rope",
    "attention",
    "attention_workspace_size",
    "cascade_workspace_size",
    "expert_layer",
    "expert_workspace_bytes",
    "filter_scores",
    "gated_activation",
    "gemm_workspace_bytes",
    "indexer_logits",
    "indexer_schedule",
    "indexer_schedule_rows",
    "indexer_select",
    "indexer_select_workspace_size",
    "merge_states",
    "mla_workspace_size",
    "norm",
    "pack_sparse_fp8",
    "pack_sparse_int4",
    "pack_weights",
    "packed_gemm",
    "quantize",
    "route_tokens",
    "sample",
    "sampling_workspace_bytes",
    "scaled_gemm",
    "sparse_mla",
    "sparse_mla_workspace_size",
    "top_k",
    "verify_drafts",
]
