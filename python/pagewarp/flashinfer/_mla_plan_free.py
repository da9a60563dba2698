"""MLA over a dense block table or over chosen slots, with no `plan`. See _plan_free.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pagewarp._mla import MlaPlan, sparse_mla
from pagewarp.flashinfer import _common, _mla_arguments, _plan_free
from pagewarp.flashinfer._mla_arguments import LATENT
from pagewarp.flashinfer.utils import _ceil_pow2, _multiples

_OPERATION = "trtllm_batch_decode_with_kv_cache_mla"


def trtllm_batch_decode_with_kv_cache_mla(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    workspace_buffer: torch.Tensor,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor | None,
    max_seq_len: int,
    sparse_mla_top_k: int = 0,
    out: torch.Tensor | None = None,
    bmm1_scale: float | torch.Tensor = 1.0,
    bmm2_scale: float | torch.Tensor = 1.0,
    sinks: torch.Tensor | Sequence[torch.Tensor] | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    is_var_seq: bool = True,
    uses_shared_paged_kv_idx: bool = True,
    lse: torch.Tensor | None = None,
    return_lse: bool = False,
    cute_dsl_impl: str = "auto",
    kv_scale_format: str = "auto",
    cum_seq_lens_q: torch.Tensor | None = None,
    max_q_len: int | None = None,
    multi_ctas_kv_counter_buffer: torch.Tensor | None = None,
    sparse_mla_top_k_lens: torch.Tensor | None = None,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: torch.Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    return_lse_base: str | None = None,
    batch_invariant: bool = False,
) -> Any:
    """Causal MLA, or with `sparse_mla_top_k` MLA over the slots that `block_tables` then lists.

    Returns `out`, or `(out, lse)`, in base 2 unless `return_lse_base` is "basee". An FP8 query is
    widened, and gives bfloat16. A row that sees no key gets zeros and -inf, and the workspace may
    hold anything.

    These change nothing: `qk_nope_head_dim`, `max_seq_len`, `enable_pdl`, `backend`, `is_var_seq`,
    `cute_dsl_impl`, `kv_scale_format`, `multi_ctas_kv_counter_buffer` and `use_fp16_softmax`.
    """
    _plan_free.refuse_cache_options(
        _OPERATION, None, uses_shared_paged_kv_idx, skip_softmax_threshold_scale_factor
    )
    _common.refuse(
        _OPERATION, "the keys' splits depend on the batch", batch_invariant=batch_invariant
    )
    if enable_dcp or cp_world != 1 or cp_rank != 0 or causal_seqlens_kv_global is not None:
        _common.unsupported(_OPERATION, "enable_dcp", "MLA takes no positions")
    if return_lse_base not in (None, "base2", "basee"):
        raise ValueError(
            f"{_OPERATION}: return_lse_base is {return_lse_base!r}; it must be 'base2' or 'basee'"
        )
    _mla_arguments.check_widths(
        _OPERATION, kv_lora_rank=kv_lora_rank, qk_rope_head_dim=qk_rope_head_dim
    )
    if (
        query.ndim != (4 if cum_seq_lens_q is None else 3)
        or query.shape[-1] != LATENT + qk_rope_head_dim
    ):
        axes = "requests, tokens" if cum_seq_lens_q is None else "tokens"
        raise ValueError(
            f"{_OPERATION}: query has shape {list(query.shape)}; "
            f"it must be [{axes}, heads, {LATENT + qk_rope_head_dim}]"
        )
    dtype = _mla_arguments.working_dtype(
        _OPERATION, query.dtype, kv_cache.dtype, None if out is None else out.dtype
    )
    q, cache = query.flatten(0, -3).to(dtype), _without_head_axis(kv_cache)
    if out is None:
        out = q.new_empty(*query.shape[:-1], LATENT)
    if lse is None and return_lse:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    options = _mla_arguments.options(bmm1_scale, bmm2_scale, sinks)
    options["out"] = _by_token("out", out, (*query.shape[:-1], LATENT), (*q.shape[:2], LATENT))
    if lse is not None:
        options["lse"] = _by_token("lse", lse, query.shape[:-1], q.shape[:2])
        options["lse_base2"] = return_lse_base != "basee"
    seq_lens, cum_seq_lens_q, sparse_mla_top_k_lens = (
        None if lengths is None else _plan_free.signed(lengths)
        for lengths in (seq_lens, cum_seq_lens_q, sparse_mla_top_k_lens)
    )
    if sparse_mla_top_k > 0:
        slots = _by_token(
            "block_tables",
            block_tables.contiguous(),
            (*query.shape[:-2], sparse_mla_top_k),
            (len(q), sparse_mla_top_k),
        )
        counts = sparse_mla_top_k_lens
        if counts is None and seq_lens is not None:
            counts = _visible_keys(query, seq_lens, cum_seq_lens_q)
        counts = None if counts is None else counts.flatten().contiguous()
        workspace = workspace_buffer if q.is_cuda else None
        sparse_mla(q, cache, slots, counts=counts, workspace=workspace, **options)
    else:
        if seq_lens is None:
            raise TypeError(
                f"{_OPERATION}: seq_lens is None; without sparse_mla_top_k it must be a tensor"
            )
        indptr, longest = cum_seq_lens_q, _ceil_pow2(max_q_len or len(q))
        if indptr is None:
            longest = max(query.shape[1], 1)
            indptr = _multiples(query.shape[1] or 1, len(query) + 1, q.device)
        plan = _dense_plan(q, cache, workspace_buffer, len(indptr) - 1, longest)
        plan.schedule(indptr, _plan_free.block_table(block_tables, seq_lens, len(indptr) - 1))
        plan.run(q, cache, **options)
    return (out, lse) if return_lse else out


def xqa_batch_decode_with_kv_cache_mla(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    workspace_buffer: torch.Tensor,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    max_seq_len: int,
    out: torch.Tensor | None = None,
    bmm1_scale: float | torch.Tensor = 1.0,
    bmm2_scale: float | torch.Tensor = 1.0,
    sinks: torch.Tensor | Sequence[torch.Tensor] | None = None,
    enable_pdl: bool | None = None,
) -> Any:
    """`trtllm_batch_decode_with_kv_cache_mla`, with XQA's order of arguments."""
    widths = qk_nope_head_dim, kv_lora_rank, qk_rope_head_dim
    batch = block_tables, seq_lens, max_seq_len
    return trtllm_batch_decode_with_kv_cache_mla(
        query, kv_cache, workspace_buffer, *widths, *batch, 0, out, bmm1_scale, bmm2_scale, sinks
    )


def _without_head_axis(cache: torch.Tensor) -> torch.Tensor:
    if cache.ndim == 4 and 1 in cache.shape[1:3]:
        return cache[:, 0] if cache.shape[1] == 1 else cache[:, :, 0]
    if cache.ndim != 3:
        raise ValueError(
            f"{_OPERATION}: kv_cache has shape {list(cache.shape)}; "
            "it must be [pages, page_size, width], with or without a head axis of 1"
        )
    return cache


def _by_token(
    name: str, tensor: torch.Tensor, shape: Sequence[int], flat: Sequence[int]
) -> torch.Tensor:
    """A view with one axis for all tokens, of a tensor of either shape."""
    if tensor.shape not in (tuple(shape), tuple(flat)):
        raise ValueError(
            f"{_OPERATION}: {name} has shape {list(tensor.shape)}; it must be {list(shape)}"
        )
    try:
        return tensor.view(*flat)
    except RuntimeError:
        raise ValueError(
            f"{_OPERATION}: {name} has strides {list(tensor.stride())}; "
            "its tokens must be evenly spaced"
        ) from None


def _visible_keys(
    query: torch.Tensor, seq_lens: torch.Tensor, indptr: torch.Tensor | None
) -> torch.Tensor:
    """For each token, from lengths for each token or for the last token of each request."""
    requests = len(query) if indptr is None else len(indptr) - 1
    if seq_lens.shape != (requests,) or (indptr is None and query.shape[1] == 1):
        return seq_lens
    if indptr is None:
        tokens = query.shape[1]
        return seq_lens[:, None] + (_multiples(1, tokens, query.device) + (1 - tokens))
    ends = _multiples(1, len(query) + 1, query.device)[1:]
    owners = torch.searchsorted(indptr[1:-1].contiguous(), ends)
    return (seq_lens - indptr[1:])[owners] + ends


def _dense_plan(
    q: torch.Tensor, cache: torch.Tensor, workspace: torch.Tensor, requests: int, longest: int
) -> MlaPlan:
    tokens = _ceil_pow2(len(q))
    spec: dict[str, Any] = {
        "heads": q.shape[1],
        "dtype": q.dtype,
        "page_size": cache.shape[1],
        "max_requests": _ceil_pow2(requests),
        "max_query_tokens": tokens,
        "max_query_len": min(longest, tokens),
        "device": q.device,
    }
    return _plan_free.kept_plan(
        q, workspace, tuple(spec.values()), lambda memory: MlaPlan(**spec, workspace=memory)
    )
