"""GPU kernels for serving large language models, with a CPU path for every operation.

Importing this package loads neither PyTorch nor the native library; the first call does.
"""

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
from pagewarp._kv_cache import append_kv
from pagewarp._merge import merge_states
from pagewarp._options import BlockMask, CustomMask, ItemMask, Positions, Rope, TreeMask
from pagewarp._variant import Variant

__version__ = "0.1.0"

__all__ = [
    "AttentionPlan",
    "BlockMask",
    "BlockTable",
    "CascadePlan",
    "CustomMask",
    "ItemMask",
    "PageLists",
    "Positions",
    "RaggedKV",
    "Rope",
    "Status",
    "TreeMask",
    "Variant",
    "WorkspaceSize",
    "__version__",
    "append_kv",
    "attention",
    "attention_workspace_size",
    "cascade_workspace_size",
    "merge_states",
]
