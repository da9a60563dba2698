"""`flashinfer.attn_scores`: the logits of DeepSeek's indexer. Nothing here waits for the GPU.

FlashInfer first spelled these calls with `context_lens, block_table, max_context_len`, in that
order, and with `sf_q`. That spelling works too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from pagewarp._indexer import PagedIndexerKeys, indexer_schedule
from pagewarp._paged_logits import padded_columns, paged_logits

__all__ = [
    "aligned_context_len",
    "compute_paged_mqa_logits_schedule",
    "fp4_paged_mqa_logits",
    "fp8_paged_mqa_logits",
    "min_block_table_width",
    "padded_context_len",
    "padded_seq_len",
    "precompile_paged_mqa_logits",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])

_SCALE_GROUP = 32
_FIRST_ORDER = ("seq_lens", "block_tables", "max_seq_len")
_FIRST_NAMES = {
    "context_lens": "seq_lens",
    "block_table": "block_tables",
    "max_context_len": "max_seq_len",
    "sf_q": "q_sf",
}
_FIRST_HINTS = ("num_epi_subtiles", "next_n_atom")


def _with_first_spelling(table_position: int | None = None) -> Callable[[_Function], _Function]:
    """A vector at the position of `block_tables` shows the first order."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            named = {
                _FIRST_NAMES.get(name, name): x
                for name, x in kwargs.items()
                if name not in _FIRST_HINTS
            }
            rest = () if table_position is None else args[table_position:]
            if 0 < len(rest) <= len(_FIRST_ORDER) and getattr(rest[0], "ndim", None) == 1:
                return function(
                    *args[:table_position], **dict(zip(_FIRST_ORDER, rest, strict=False)), **named
                )
            return function(*args, **named)

        return cast(_Function, call)

    return decorate


@_with_first_spelling()
def padded_seq_len(max_seq_len: int) -> int:
    """The columns that `out` needs."""
    return padded_columns(max_seq_len)


padded_context_len = aligned_context_len = padded_seq_len


def min_block_table_width(seq_len: int, block_size: int) -> int:
    """The entries of a block table that a request of this length reads."""
    return -(-seq_len // block_size)


@_with_first_spelling()
def compute_paged_mqa_logits_schedule(
    seq_lens: torch.Tensor,
    device: torch.device | str | None = None,
    *,
    next_n: int = 1,
    variant: str = "fp8",
    use_gpu_kernel: bool = True,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """A `schedule_meta` for any `next_n` and `variant`. A stale one is slower, but never wrong.

    Lengths on the CPU go to `device`, or to that of `out`, or to the current GPU if there is one.
    """
    if device is None and out is not None:
        device = out.device
    elif device is None and seq_lens.is_cpu and torch.cuda.is_available():
        device = "cuda"
    return indexer_schedule(seq_lens if device is None else seq_lens.to(device), out=out)


@_with_first_spelling(3)
def fp8_paged_mqa_logits(
    q: torch.Tensor,
    kv_fused: torch.Tensor,
    weights: torch.Tensor,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    max_seq_len: int,
    *,
    output_dtype: torch.dtype = torch.float32,
    epi_dtype: torch.dtype = torch.float32,
    acc_dtype: torch.dtype = torch.float32,
    schedule_meta: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns [requests * tokens, max_seq_len]. Columns past a row's keys are not written.

    Sums are float32, whatever `epi_dtype` and `acc_dtype` are.
    """
    keys = PagedIndexerKeys(kv_fused, block_tables, seq_lens, schedule_meta)
    return paged_logits(
        "fp8_paged_mqa_logits", (q, None, weights), keys, max_seq_len, output_dtype, out=out
    )


@_with_first_spelling(4)
def fp4_paged_mqa_logits(
    q: torch.Tensor,
    q_sf: torch.Tensor,
    kv_fused: torch.Tensor,
    weights: torch.Tensor,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    max_seq_len: int,
    *,
    sf_vec_size: int = 32,
    output_dtype: torch.dtype = torch.bfloat16,
    epi_dtype: torch.dtype = torch.float32,
    is_kv_sf_interleaved: bool = False,
    schedule_meta: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`fp8_paged_mqa_logits` for MXFP4 queries and keys."""
    operation = "fp4_paged_mqa_logits"
    if sf_vec_size != _SCALE_GROUP:
        raise ValueError(f"{operation}: sf_vec_size is {sf_vec_size}; it must be {_SCALE_GROUP}")
    keys = PagedIndexerKeys(
        kv_fused, block_tables, seq_lens, schedule_meta, bool(is_kv_sf_interleaved)
    )
    return paged_logits(operation, (q, q_sf, weights), keys, max_seq_len, output_dtype, out=out)


def precompile_paged_mqa_logits(
    device: torch.device | str | None = None,
    variants: Sequence[str] = ("fp8", "fp4"),
    output_dtypes: Sequence[torch.dtype] | None = None,
    batch_sizes: Sequence[int] | None = None,
) -> None:
    """Does nothing. No batch size compiles, and `pagewarp precompile` fills the cache."""
