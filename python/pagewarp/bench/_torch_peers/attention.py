"""The peers of attention and MLA."""

from functools import partial
from itertools import accumulate

import torch
from torch.nn.attention import SDPBackend

from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._deepseek_cases import LATENT
from pagewarp.bench._mla import MlaWorkload
from pagewarp.bench._peers import attention_peers, dense_sdpa
from pagewarp.bench._torch_peers.common import ROW_BOUND, Peers, allocating, copies_of
from pagewarp.bench._workload import Candidate

_GATHERED_SLOTS = 1 << 20  # At a time.


def of_attention(work: AttentionWorkload) -> Peers:
    case, peers = work.case, attention_peers(work)
    if case.value_dim or case.soft_cap or case.tree or case.shared_prefix:
        return peers
    uniform = len(set(case.requests)) == 1 and case.window_left is None
    if case.has_fp8 and uniform:
        queries, keys = case.requests[0]
        has_cudnn = work.device != "cpu" and (not case.causal or queries in (1, keys))
        backend = SDPBackend.CUDNN_ATTENTION if has_cudnn else SDPBackend.FLASH_ATTENTION
        peers["torch-bf16"] = partial(dense_sdpa, work, backend, torch.bfloat16)
    if not (case.has_fp8 or uniform):
        peers["torch-varlen"] = partial(_varlen, work)
    return peers


def _varlen(work: AttentionWorkload) -> Candidate:
    """FlashAttention 2, on requests that lie end to end."""
    case = work.case
    query_lens, kv_lens = zip(*case.requests, strict=True)
    kv_starts = work.query_indptr.new_tensor(list(accumulate(kv_lens, initial=0)))
    k, v = (
        copies_of(torch.cat([work.tokens_of(cache, b) for b in range(len(kv_lens))]), work.copies)
        for cache in work.inputs[0][1:]
    )

    def compute(copy: int) -> list[torch.Tensor]:
        out, *_ = torch.ops.aten._flash_attention_forward(
            *(work.inputs[copy][0], k[copy], v[copy]),
            *(work.query_indptr, kv_starts, max(query_lens), max(kv_lens)),
            dropout_p=0.0,
            is_causal=case.causal,
            return_debug_mask=False,
            window_size_left=case.window_left,
        )
        return [out]

    return allocating(compute, work.error_of)


def of_mla(work: MlaWorkload) -> Peers:
    case = work.case
    if case.records or case.group_scales or case.fp8_queries or case.lengths:
        return {}
    if work.slots is not None:
        return {} if case.fp8 else {"torch-eager": partial(_sparse_mla, work, work.slots)}
    return {"torch-bf16" if case.fp8 else "torch-contiguous": partial(_dense_mla, work)}


def _dense_mla(work: MlaWorkload) -> Candidate:
    case, (q, cache) = work.case, work.inputs[0]
    pages = torch.as_tensor(cache.rows).to(q.dtype)[work.pages]
    tokens = pages.view(case.requests, -1, case.channels)
    keys = copies_of(tokens[:, : case.keys].contiguous(), work.copies)
    later = None
    if case.causal and case.queries > 1:
        later = q.new_ones(case.queries, case.queries, dtype=torch.bool).triu(1)
        later = later.repeat_interleave(case.heads, 0)

    def compute(copy: int) -> list[torch.Tensor]:
        rows = work.inputs[copy][0].view(case.requests, -1, case.channels)
        return [_attend(rows, keys[copy], case.scale, later).view(work.out.shape)]

    return allocating(compute, partial(work.error_of, bound=ROW_BOUND))


def _sparse_mla(work: MlaWorkload, slots: torch.Tensor) -> Candidate:
    step = max(_GATHERED_SLOTS // slots.shape[1], 1)

    def compute(copy: int) -> list[torch.Tensor]:
        q, cache = work.inputs[copy]
        rows = torch.as_tensor(cache.rows).flatten(0, 1)
        parts = [
            _attend(own, torch.nn.functional.embedding(picks, rows), work.case.scale)
            for own, picks in zip(torch.split(q, step), torch.split(slots, step), strict=True)
        ]
        return [torch.cat(parts) if len(parts) > 1 else parts[0]]

    return allocating(compute, partial(work.error_of, bound=ROW_BOUND))


def _attend(
    q: torch.Tensor, keys: torch.Tensor, scale: float, later: torch.Tensor | None = None
) -> torch.Tensor:
    """Of [batch, row, channel] tensors. `later` flags those of the last keys that a row skips."""
    scores = torch.bmm(q * scale, keys.mT)
    if later is not None:
        scores[..., -later.shape[1] :].masked_fill_(later, -torch.inf)
    return torch.bmm(scores.softmax(-1), keys[..., :LATENT])
