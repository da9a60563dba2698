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
from pagewarp._merge import merge_states
from pagewarp._mla import MlaPlan, mla_workspace_size, sparse_mla, sparse_mla_workspace_size
from pagewarp._mla_cache import MlaCache
from pagewarp._options import BlockMask, CustomMask, ItemMask, Positions, Rope, TreeMask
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
    "PageLists",
    "PagedIndexerKeys",
    "Positions",
    "RaggedIndexerKeys",
    "RaggedKV",
    "Rope",
    "Status",
    "TreeMask",
    "Variant",
    "WorkspaceSize",
    "__version__",
    "append_indexer",
    "append_kv",
    "append_mla",
    "attention",
    "attention_workspace_size",
    "cascade_workspace_size",
    "indexer_logits",
    "indexer_schedule",
    "indexer_schedule_rows",
    "indexer_select",
    "indexer_select_workspace_size",
    "merge_states",
    "mla_workspace_size",
    "sparse_mla",
    "sparse_mla_workspace_size",
    "top_k",
]
