"""Turns padding, packing and dense masks into ragged requests.

A ragged request's keys end where the next one's begin. So a request with no queries lies between
each two real ones, and takes the keys that neither has.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pagewarp.transformers._batch import Batch
from pagewarp.transformers._checks import PREFIX, USE_EAGER
from pagewarp.transformers._tracing import may_wait

# Older models hide a key with -10000, which bfloat16 rounds up.
_HIDDEN = -9984.0


def _doubled(values: Tensor) -> Tensor:
    return torch.stack((values, values), dim=1).flatten(0, 1)


def whole_rows(rows: int, queries: int, keys: int, device: torch.device) -> Batch:
    """Every query sees all the keys of its row."""
    entries = torch.arange(2 * rows, dtype=torch.int32, device=device)
    kv_rows, is_end = entries >> 1, entries & 1
    return Batch((kv_rows + is_end) * queries, is_end * keys, kv_rows, max_query_len=queries)


def without_padding(batch: Batch, real: Tensor) -> Batch:
    """Leaves whole rows only the keys where `real`, of [rows, keys], is true."""
    keys = real.shape[1]
    index = torch.arange(keys, dtype=torch.int32, device=real.device)
    begin = torch.where(real, index, keys).amin(1)
    end = torch.where(real, index, -1).amax(1) + 1
    if not may_wait(real.device) or (end - begin > real.sum(1)).any():
        # There may be gaps, as when generating after a prompt that was padded on the right.
        batch = batch._replace(visible_keys=_doubled(real)[:, None])
        begin = torch.zeros_like(begin)
    return batch._replace(kv_indptr=torch.stack((begin, end), dim=1).flatten())


def causal_from(batch: Batch, first_query: int | Tensor, queries: int) -> Batch:
    """Puts each row's first query at that key. A static cache has unused keys after the last."""
    return batch._replace(
        kv_indptr=batch.kv_indptr.clamp(max=first_query + queries).int(),
        first_query=(first_query - batch.kv_indptr).int(),
        causal=True,
    )


def packed(sequence_ids: Tensor) -> Batch:
    """Each run of equal ids in a row of [rows, tokens] is a sequence."""
    tokens, total = sequence_ids.shape[1], sequence_ids.numel()
    is_start = sequence_ids.diff(prepend=sequence_ids[:, :1] - 1).flatten() != 0
    index = torch.arange(total, dtype=torch.int32, device=is_start.device)
    if may_wait(index.device):
        starts = index[is_start]
    else:  # Any token may start one, and the rest are empty.
        starts = torch.where(is_start, index, total).sort().values
    ends = torch.nn.functional.pad(starts[1:], (0, 1), value=total)
    query_indptr = torch.stack((starts, ends), dim=1).flatten()
    kv_rows = _doubled(starts // tokens)
    return Batch(query_indptr, query_indptr - kv_rows * tokens, kv_rows, max_query_len=tokens)


def listed(cu_seq_lens_q: Tensor, cu_seq_lens_k: Tensor | None, device: torch.device) -> Batch:
    if not isinstance(cu_seq_lens_k, Tensor) or cu_seq_lens_k.shape != cu_seq_lens_q.shape:
        raise ValueError(f"{PREFIX}: cu_seq_lens_k must be a tensor as long as cu_seq_lens_q")
    return Batch(cu_seq_lens_q.to(device, torch.int32), cu_seq_lens_k.to(device, torch.int32))


def _visible(mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    if not mask.is_floating_point():
        raise TypeError(
            f"{PREFIX}: attention_mask has dtype {mask.dtype}; it must be bool or float"
        )
    visible = mask == 0
    is_plain = (visible | (mask <= _HIDDEN)).all()
    message = (
        f"{PREFIX}: attention_mask adds a bias to the scores; each entry must be 0, or "
        f"-10000 or less to hide a key. Otherwise {USE_EAGER}"
    )
    if not may_wait(mask.device):
        torch._assert_async(is_plain, message)
    elif not is_plain:
        raise ValueError(message)
    return visible


def dense(mask: Tensor, rows: int, queries: int, keys: int) -> Batch:
    """`mask` is true where a key is visible, or is additive."""
    shape = (rows, 1, queries, keys)
    if mask.ndim == 4 and mask.stride(1) == 0:
        mask = mask[:, :1]
    if mask.ndim != 4 or any(n not in (1, m) for n, m in zip(mask.shape, shape, strict=True)):
        raise ValueError(
            f"{PREFIX}: attention_mask has shape {list(mask.shape)}; it must broadcast to "
            f"[batch={rows}, 1, queries={queries}, keys={keys}], as all heads share it"
        )
    pairs = _visible(mask).expand(shape).contiguous().flatten()
    return whole_rows(rows, queries, keys, mask.device)._replace(visible_pairs=pairs)
