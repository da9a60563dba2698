"""FlashInfer's attention API, on top of pagewarp's own. It needs PyTorch and NumPy.

Write `import pagewarp.flashinfer as flashinfer`, or call `install()` before an engine is imported.
"""

import importlib
import pkgutil
import sys

from pagewarp.flashinfer import (
    attention,
    attn_scores,
    cascade,
    decode,
    mla,
    page,
    prefill,
    quantization,
    sparse,
    topk,
    utils,
)
from pagewarp.flashinfer.attention import BatchAttention
from pagewarp.flashinfer.attn_scores import (
    compute_paged_mqa_logits_schedule,
    fp4_paged_mqa_logits,
    fp8_paged_mqa_logits,
    min_block_table_width,
    padded_context_len,
    padded_seq_len,
    precompile_paged_mqa_logits,
)
from pagewarp.flashinfer.cascade import (
    MultiLevelCascadeAttentionWrapper,
    merge_state,
    merge_state_in_place,
    merge_states,
)
from pagewarp.flashinfer.decode import (
    BatchDecodeWithAttentionSinkWrapper,
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
    fast_decode_plan,
    single_decode_with_kv_cache,
)
from pagewarp.flashinfer.mla import BatchMLAPagedAttentionWrapper
from pagewarp.flashinfer.page import (
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
    get_seq_lens,
    nvfp4_quantize_append_paged_kv_cache_with_slot_mapping,
)
from pagewarp.flashinfer.prefill import (
    BatchAttentionWithAttentionSinkWrapper,
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
)
from pagewarp.flashinfer.quantization import packbits, segment_packbits
from pagewarp.flashinfer.sparse import BlockSparseAttentionWrapper
from pagewarp.flashinfer.topk import (
    TopKTieBreak,
    top_k,
    top_k_page_table_transform,
    top_k_ragged_transform,
)

# The release whose signatures these are.
__version__ = "0.7.8+pagewarp"

__all__ = [
    "BatchAttention",
    "BatchAttentionWithAttentionSinkWrapper",
    "BatchDecodeWithAttentionSinkWrapper",
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "BlockSparseAttentionWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "MultiLevelCascadeAttentionWrapper",
    "TopKTieBreak",
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "attention",
    "attn_scores",
    "cascade",
    "compute_paged_mqa_logits_schedule",
    "decode",
    "fast_decode_plan",
    "fp4_paged_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_batch_indices_positions",
    "get_seq_lens",
    "install",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "min_block_table_width",
    "mla",
    "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping",
    "packbits",
    "padded_context_len",
    "padded_seq_len",
    "page",
    "precompile_paged_mqa_logits",
    "prefill",
    "quantization",
    "segment_packbits",
    "single_decode_with_kv_cache",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "sparse",
    "top_k",
    "top_k_page_table_transform",
    "top_k_ragged_transform",
    "topk",
    "utils",
]


def install() -> None:
    """Makes `import flashinfer`, and its submodules, resolve to this package in this process.

    Raises:
        RuntimeError: Another `flashinfer` has been imported, so its names may be in use.
    """
    package = sys.modules[__name__]
    other = sys.modules.get("flashinfer")
    if other is not None and other is not package:
        raise RuntimeError(
            f"flashinfer.install: {other!r} is already imported; install must be called before that"
        )
    for module in pkgutil.iter_modules(__path__):
        submodule = importlib.import_module(f"{__name__}.{module.name}")
        sys.modules[f"flashinfer.{module.name}"] = submodule
    sys.modules["flashinfer"] = package
