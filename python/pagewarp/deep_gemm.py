"""DeepGEMM's calls for DeepSeek's indexer, on top of pagewarp's own. It needs PyTorch.

Write `from pagewarp import deep_gemm`. Nothing here waits for the GPU.
"""

from __future__ import annotations

from typing import Any

import torch

from pagewarp._indexer import (
    PagedIndexerKeys,
    RaggedIndexerKeys,
    indexer_logits,
    indexer_schedule,
    indexer_schedule_rows,
)
from pagewarp._paged_logits import as_bytes, new_logits, paged_logits

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_MAX_SMS = 65536


def get_num_sms() -> int:
    """The multiprocessors of the current GPU, or 1 without one."""
    return indexer_schedule_rows(device="cuda" if torch.cuda.is_available() else "cpu") - 1


def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """A schedule for any `block_kv`: int32 [num_sms + 1, 2]. A stale one is slower, never wrong."""
    operation = "get_paged_mqa_logits_metadata"
    _refuse_indices(operation, indices)
    if not 1 <= num_sms <= _MAX_SMS:
        raise ValueError(f"{operation}: num_sms is {num_sms}; it must be from 1 to {_MAX_SMS}")
    return indexer_schedule(
        context_lens, out=context_lens.new_empty(num_sms + 1, 2, dtype=torch.int32)
    )


def fp8_paged_mqa_logits(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """float32 [requests * tokens, max_context_len], for q [requests, tokens, heads, 128].

    `context_lens` is [requests, tokens], or [requests] for the last token of each. Columns past a
    row's keys are -inf if `clean_logits`, and else hold anything.
    """
    operation = "fp8_paged_mqa_logits"
    _refuse_indices(operation, indices)
    keys = PagedIndexerKeys(kv_cache, block_table, context_lens, schedule_meta)
    return paged_logits(
        operation, (q, None, weights), keys, max_context_len, torch.float32, fill=bool(clean_logits)
    )


def fp8_fp4_paged_mqa_logits(
    q: tuple[torch.Tensor, torch.Tensor | None],
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """`fp8_paged_mqa_logits`, where `q` is MXFP4 data and its scales, or FP8 data and None."""
    operation = "fp8_fp4_paged_mqa_logits"
    _refuse_indices(operation, indices)
    keys = PagedIndexerKeys(kv_cache, block_table, context_lens, schedule_meta)
    queries = (*_pair(operation, "q", q), weights)
    return paged_logits(
        operation, queries, keys, max_context_len, logits_dtype, fill=bool(clean_logits)
    )


def fp8_mqa_logits(
    q: torch.Tensor,
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> torch.Tensor:
    """float32 [rows, keys], for q [rows, heads, 128] and `kv`, which is the keys and their scales.

    With `max_seqlen_k` the result has that many columns, which count from each row's first key.
    Columns that are not a row's keys are -inf if `clean_logits`, and else hold anything.
    """
    spans = cu_seq_len_k_start, cu_seq_len_k_end
    return fp8_fp4_mqa_logits((q, None), kv, weights, *spans, clean_logits, max_seqlen_k)


def fp8_fp4_mqa_logits(
    q: tuple[torch.Tensor, torch.Tensor | None],
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """`fp8_mqa_logits`, where `q` is MXFP4 data and its scales, or FP8 data and None."""
    operation = "mqa_logits"
    (data, q_scales), (k, k_scales) = _pair(operation, "q", q), _pair(operation, "kv", kv)
    if max_seqlen_k < 0:
        raise ValueError(f"{operation}: max_seqlen_k is {max_seqlen_k}; it must not be negative")
    if q_scales is not None:
        data, k = as_bytes(data), as_bytes(k)
    keys = RaggedIndexerKeys(k, k_scales.flatten(), cu_seq_len_k_start, cu_seq_len_k_end)
    # Shifted rows take whatever is past the last key from one more column.
    logits = new_logits(data, len(data), len(k) + bool(max_seqlen_k), logits_dtype)
    indexer_logits(data, weights, keys, q_scales=q_scales, out=logits, fill=bool(clean_logits))
    if not max_seqlen_k:
        return logits
    columns = cu_seq_len_k_start.clamp(min=0)[:, None] + torch.arange(max_seqlen_k, device=k.device)
    return logits.gather(1, columns.clamp_(max=len(k)))


def _pair(operation: str, name: str, value: object) -> tuple[torch.Tensor, Any]:
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise TypeError(
            f"{operation}: {name} is of type {type(value).__name__}; "
            "it must be a pair of data and scales"
        )
    return value[0], value[1]


def _refuse_indices(operation: str, indices: torch.Tensor | None) -> None:
    if indices is not None:
        raise NotImplementedError(
            f"{operation}: indices is not supported: give each request the same number of tokens, "
            "or each token its own row of block_table"
        )
