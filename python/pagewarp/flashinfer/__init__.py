"""FlashInfer's API, on top of pagewarp's own. It needs PyTorch and NumPy.

Write `import pagewarp.flashinfer as flashinfer`, or call `install()` before an engine is imported.
"""

import importlib
import pkgutil
import sys

from pagewarp.flashinfer import (
    activation,
    attention,
    attn_scores,
    cascade,
    decode,
    fused_moe,
    mla,
    norm,
    page,
    prefill,
    quantization,
    rope,
    sampling,
    sparse,
    topk,
    utils,
)
from pagewarp.flashinfer.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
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
from pagewarp.flashinfer.norm import (
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    rmsnorm,
    rmsnorm_quant,
)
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
from pagewarp.flashinfer.rope import (
    apply_llama31_rope,
    apply_llama31_rope_inplace,
    apply_llama31_rope_pos_ids,
    apply_llama31_rope_pos_ids_inplace,
    apply_rope,
    apply_rope_inplace,
    apply_rope_pos_ids,
    apply_rope_pos_ids_inplace,
    apply_rope_with_cos_sin_cache,
    apply_rope_with_cos_sin_cache_inplace,
)
from pagewarp.flashinfer.sampling import (
    chain_speculative_sampling,
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    softmax,
    top_k_mask_logits,
    top_k_renorm_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_renorm_probs,
    top_p_sampling_from_probs,
)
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
    "activation",
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "attention",
    "attn_scores",
    "cascade",
    "chain_speculative_sampling",
    "compute_paged_mqa_logits_schedule",
    "decode",
    "fast_decode_plan",
    "fp4_paged_mqa_logits",
    "fp8_paged_mqa_logits",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "fused_moe",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "get_batch_indices_positions",
    "get_seq_lens",
    "install",
    "layernorm",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "min_block_table_width",
    "min_p_sampling_from_probs",
    "mla",
    "norm",
    "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping",
    "packbits",
    "padded_context_len",
    "padded_seq_len",
    "page",
    "precompile_paged_mqa_logits",
    "prefill",
    "quantization",
    "rmsnorm",
    "rmsnorm_quant",
    "rope",
    "sampling",
    "sampling_from_logits",
    "sampling_from_probs",
    "segment_packbits",
    "silu_and_mul",
    "single_decode_with_kv_cache",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "softmax",
    "sparse",
    "top_k",
    "top_k_mask_logits",
    "top_k_page_table_transform",
    "top_k_ragged_transform",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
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
