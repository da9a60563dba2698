"""The indexer's paged logits in the shapes that FlashInfer and DeepGEMM share. It needs PyTorch."""

from __future__ import annotations

import operator

import torch

from pagewarp._indexer import PagedIndexerKeys, indexer_logits, indexer_schedule

_COLUMN_STEP = 256
_MAX_COLUMNS = 1 << 27
# Smaller batches balance themselves, and larger ones cannot have a schedule.
_SCHEDULED_REQUESTS = range(129, 16385)


def padded_columns(columns: int) -> int:
    return columns + -columns % _COLUMN_STEP


def as_bytes(data: torch.Tensor) -> torch.Tensor:
    """Pairs of 4-bit values come as any 1-byte type."""
    return data.view(torch.uint8) if data.itemsize == 1 else data


def new_logits(like: torch.Tensor, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """Its rows are padded, so that each starts on a cache line."""
    return like.new_empty(rows, padded_columns(columns), dtype=dtype)[:, :columns]


def paged_logits(
    operation: str,
    queries: tuple[torch.Tensor, torch.Tensor | None, torch.Tensor],
    keys: PagedIndexerKeys,
    columns: int,
    dtype: torch.dtype,
    *,
    out: torch.Tensor | None = None,
    fill: bool = False,
) -> torch.Tensor:
    """`queries` is q [requests, tokens, heads, width], its scales if it is MXFP4, and weights."""
    q, q_scales, weights = queries
    lengths = torch.as_tensor(keys.lengths)
    if q.ndim != 4 or lengths.shape not in (q.shape[:1], q.shape[:2]):
        raise ValueError(
            f"{operation}: q has shape {list(q.shape)} and the lengths {list(lengths.shape)}; "
            "they must be [requests, tokens, heads, width], and [requests] or [requests, tokens]"
        )
    if not 0 <= operator.index(columns) <= _MAX_COLUMNS:
        raise ValueError(
            f"{operation}: the longest length is {columns}; it must be from 0 to {_MAX_COLUMNS}"
        )
    rows = q.shape[0] * q.shape[1]
    logits = (
        new_logits(q, rows, columns, dtype)
        if out is None
        else _part_of(operation, out, rows, columns, dtype)
    )
    if getattr(keys.schedule, "device", None) != q.device:
        wanted = q.is_cuda and len(q) in _SCHEDULED_REQUESTS
        keys = keys._replace(schedule=indexer_schedule(lengths) if wanted else None)
    if q_scales is not None:
        q, q_scales = as_bytes(q), q_scales.flatten(0, 1)
    return indexer_logits(q.flatten(0, 1), weights, keys, q_scales=q_scales, out=logits, fill=fill)


def _part_of(
    operation: str, out: torch.Tensor, rows: int, columns: int, dtype: torch.dtype
) -> torch.Tensor:
    if out.ndim != 2 or len(out) < rows or out.shape[1] < padded_columns(columns):
        raise ValueError(
            f"{operation}: out has shape {list(out.shape)}; "
            f"it must be at least [{rows}, {padded_columns(columns)}]"
        )
    if out.dtype is not dtype:
        raise TypeError(f"{operation}: out has dtype {out.dtype}; it must be output_dtype={dtype}")
    return out[:rows, :columns]
