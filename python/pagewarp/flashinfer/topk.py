"""`flashinfer.topk`: the exact k largest entries of each row. Nothing here waits for the GPU.

Results always repeat and can be captured, so `deterministic` and `dsa_graph_safe` change nothing.
NaN ranks below every number.
"""

from __future__ import annotations

import enum
from typing import Literal

import torch

from pagewarp import _top_k

__all__ = ["TopKTieBreak", "top_k", "top_k_page_table_transform", "top_k_ragged_transform"]


class TopKTieBreak(enum.IntEnum):
    """Which of several equal entries are picked. `NONE` does as `SMALL` does."""

    NONE = 0
    SMALL = 1
    LARGE = 2


def top_k(
    input: torch.Tensor,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and their int64 columns: by rising column, or if `sorted` by falling value."""
    if input.ndim != 2 or not 1 <= k <= input.shape[1]:
        raise ValueError(
            f"top_k: input has shape {list(input.shape)} and k is {k}; "
            "input must be [rows, columns], and k from 1 to its columns"
        )
    values = input.new_empty(len(input), k)
    indices = torch.empty_like(values, dtype=torch.int64)
    _top_k.top_k(input, k, ties=_ties("top_k", tie_break), out=indices, values=values)
    if not sorted:
        return values, indices
    order = values.neg().argsort(stable=True)  # A rising sort leaves NaN last.
    return values.gather(1, order), indices.gather(1, order)


def top_k_page_table_transform(
    input: torch.Tensor,
    src_page_table: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    row_to_batch: torch.Tensor | None = None,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
    row_starts: torch.Tensor | None = None,
    page_table_row_starts: torch.Tensor | None = None,
    *,
    page_size: int = 1,
    out: torch.Tensor | None = None,
    out_raw_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each row's picks as cache slots: int32 [rows, k], by rising column and then -1s."""
    operation = "top_k_page_table_transform"
    if page_table_row_starts is None and row_starts is not None and page_size > 1:
        raise ValueError(
            f"{operation}: page_table_row_starts is None; "
            f"it must be given with row_starts, as page_size is {page_size}"
        )
    return _top_k.top_k(
        input,
        k,
        lengths=lengths,
        starts=row_starts,
        ties=_ties(operation, tie_break),
        page_table=src_page_table,
        page_size=page_size,
        table_rows=row_to_batch,
        table_starts=row_starts if page_table_row_starts is None else page_table_row_starts,
        out=out,
        raw_indices=out_raw_indices,
    )


def top_k_ragged_transform(
    input: torch.Tensor,
    offsets: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
    row_starts: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each row's picks plus its offset: int32 [rows, k], by rising column and then -1s."""
    ties = _ties("top_k_ragged_transform", tie_break)
    return _top_k.top_k(input, k, lengths=lengths, starts=row_starts, ties=ties, offsets=offsets)


def _ties(operation: str, tie_break: int) -> Literal["lower", "higher"]:
    if tie_break not in (0, 1, 2):
        raise ValueError(f"{operation}: tie_break is {tie_break!r}; it must be 0, 1 or 2")
    return "higher" if tie_break == TopKTieBreak.LARGE else "lower"
