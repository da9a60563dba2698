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

__version__ = "0.1.0"

__all__ = [
    "AttentionPlan",
    "BlockTable",
    "PageLists",
    "RaggedKV",
    "Status",
    "WorkspaceSize",
    "__version__",
    "attention",
    "attention_workspace_size",
]
