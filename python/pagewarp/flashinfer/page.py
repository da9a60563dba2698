"""Page-table arithmetic, and writes into a paged cache. Nothing here waits for the GPU."""

from __future__ import annotations

from typing import NoReturn

import torch

from pagewarp._kv_cache import append_kv
from pagewarp.flashinfer import _common
from pagewarp.flashinfer._common import Cache, Scale

__all__ = [
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "get_batch_indices_positions",
    "get_seq_lens",
    "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping",
]


def get_seq_lens(
    kv_indptr: torch.Tensor, kv_last_page_len: torch.Tensor, page_size: int
) -> torch.Tensor:
    """Each request's tokens: those of its full pages, plus `kv_last_page_len`."""
    return (kv_indptr.diff() - 1).clamp_(min=0) * page_size + kv_last_page_len


def get_batch_indices_positions(
    append_indptr: torch.Tensor,
    seq_lens: torch.Tensor,
    nnz: int,
    batch_indices: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The request and the position of each of `nnz` new tokens, which `seq_lens` already counts.

    A row that no request owns gets request -1 and position 0.
    """
    for name, given in (("batch_indices", batch_indices), ("positions", positions)):
        if given is not None and given.shape != (nnz,):
            raise ValueError(
                f"get_batch_indices_positions: {name} has shape {list(given.shape)}; "
                f"it must be [nnz={nnz}]"
            )
    indptr = append_indptr.int().contiguous()
    rows = torch.arange(nnz, dtype=torch.int32, device=indptr.device)
    ends = torch.searchsorted(indptr, rows, right=True, out_int32=True)  # Request + 1.
    owned = (ends > 0) & (ends < len(indptr))
    shifts = torch.nn.functional.pad(seq_lens.int() - indptr[1:], (1, 1))
    requests = torch.where(owned, ends - 1, -1)
    places = torch.where(owned, rows + shifts[ends], 0)
    return (
        requests if batch_indices is None else batch_indices.copy_(requests),
        places if positions is None else positions.copy_(places),
    )


def append_paged_kv_cache(
    append_key: torch.Tensor,
    append_value: torch.Tensor,
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    paged_kv_cache: Cache,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_last_page_len: torch.Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Copies each row to its position in its request's pages.

    Unlike FlashInfer, it skips a row whose request is -1 or whose position is outside the
    request's pages, and it rounds 16-bit rows for an FP8 cache. The addresses do not depend on
    `kv_last_page_len`.
    """
    operation = "append_paged_kv_cache"
    layout = _common.checked_layout(operation, kv_layout)
    k_cache, v_cache = _common.split_cache(operation, paged_kv_cache, layout)
    page_size = 1 if k_cache.ndim == 3 else k_cache.shape[1 if layout == "NHD" else 2]
    slots = _slots(batch_indices, positions, kv_indices, kv_indptr, page_size)
    append_kv(append_key, append_value, k_cache, v_cache, slots, layout=layout)


def append_paged_mla_kv_cache(
    append_ckv: torch.Tensor,
    append_kpe: torch.Tensor,
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    ckv_cache: torch.Tensor,
    kpe_cache: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_last_page_len: torch.Tensor,
) -> None:
    """`append_paged_kv_cache` for rows [nnz, dim] and caches [pages, page_size, dim]."""
    slots = _slots(batch_indices, positions, kv_indices, kv_indptr, ckv_cache.shape[1])
    parts: tuple[torch.Tensor, ...] = (append_ckv, append_kpe, ckv_cache, kpe_cache)
    if append_kpe.shape[-1] == kpe_cache.shape[-1] == 0:  # Neither part may be empty.
        parts = (*append_ckv.chunk(2, -1), *ckv_cache.chunk(2, -1))
    k, v, k_cache, v_cache = (tensor.unsqueeze(-2) for tensor in parts)
    append_kv(k, v, k_cache, v_cache, slots)


def nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
    append_key: torch.Tensor,
    append_value: torch.Tensor,
    slot_mapping: torch.Tensor,
    paged_kv_cache: Cache,
    kv_cache_sf: Cache,
    k_scale: Scale,
    v_scale: Scale,
    kv_layout: str = "NHD",
    nvfp4_4over6: object = None,
) -> NoReturn:
    """Raises NotImplementedError. It exists because vLLM imports it for any cache."""
    operation = "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping"
    _common.unsupported(operation, "kv_cache_sf", _common.NVFP4)


def _slots(
    requests: torch.Tensor,
    positions: torch.Tensor,
    pages: torch.Tensor,
    indptr: torch.Tensor,
    page_size: int,
) -> torch.Tensor:
    """Each row's slot in the cache; negative if it has none."""
    if len(pages) == 0 or len(indptr) < 2:
        return torch.full_like(positions, -1)
    known = requests.clamp(0, len(indptr) - 2)
    entries = indptr[known] + positions // page_size
    listed = entries.clamp(0, len(pages) - 1)
    valid = (known == requests) & (listed == entries) & (positions >= 0)
    valid &= entries < indptr[1:][known]
    return torch.where(valid, pages[listed].long() * page_size + positions % page_size, -1)
