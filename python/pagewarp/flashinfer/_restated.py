"""Checks the arguments of `plan` that say again what its index tensors say.

Only the index tensors are read here. Some of FlashInfer's back ends read these arguments instead,
so for those back ends they must agree. Comparing waits for any tensor that is on a GPU.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pagewarp.flashinfer import _common
from pagewarp.flashinfer._batch import Batch

_IGNORE_SEQ_LENS = ("fa2",)
_IGNORE_BLOCK_TABLES = ("auto", "fa2", "fa3")
_DIFFERS = "it differs from the index tensors, which are what is read"


def check_queries(operation: str, qo_indptr: torch.Tensor, seq_lens_q: torch.Tensor) -> None:
    if not np.array_equal(_host(seq_lens_q).ravel(), np.diff(_host(qo_indptr))):
        _common.unsupported(operation, "seq_lens_q", _DIFFERS)


def check_keys(
    operation: str,
    backend: str,
    batch: Batch,
    page_size: int | None,
    seq_lens: torch.Tensor | None,
    block_tables: torch.Tensor | None,
) -> None:
    lengths = None if backend in _IGNORE_SEQ_LENS else seq_lens
    if lengths is not None and not _has_lengths(batch, page_size, _host(lengths).ravel()):
        _common.unsupported(operation, "seq_lens", _DIFFERS)
    table = None if backend in _IGNORE_BLOCK_TABLES else block_tables
    if table is not None and not _has_pages(batch, _host(table)):
        _common.unsupported(operation, "block_tables", _DIFFERS)


def _has_lengths(batch: Batch, page_size: int | None, lengths: Any) -> bool:
    spans = np.diff(_host(batch.kv_indptr))
    if batch.last_page_len is None or page_size is None:
        return np.array_equal(lengths, spans)
    last_page_len = _host(batch.last_page_len)
    if not lengths.shape == last_page_len.shape == spans.shape:
        return False
    # For a request with no pages, `get_seq_lens` gives its `last_page_len` and not 0.
    same = lengths == np.maximum(spans - 1, 0) * page_size + last_page_len
    return bool((same | ((spans == 0) & (lengths == 0))).all())


def _has_pages(batch: Batch, table: Any) -> bool:
    indptr = _host(batch.kv_indptr)
    spans = np.diff(indptr)
    if batch.indices is None or table.ndim != 2 or len(table) < len(spans):
        return False
    listed = table[: len(spans)][np.arange(table.shape[1]) < spans[:, None]]
    return np.array_equal(listed, _host(batch.indices[indptr[0] : indptr[-1]]))


def _host(tensor: torch.Tensor) -> Any:
    return tensor.cpu().numpy()
