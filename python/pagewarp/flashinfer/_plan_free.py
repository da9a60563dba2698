"""Attention over a dense block table, with no `plan`.

Each call schedules and runs in the caller's workspace, so nothing there has to survive between
calls, and a graph that captures one follows the lengths of each replay.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from pagewarp._attention import AttentionPlan, BlockTable
from pagewarp._mla import MlaPlan
from pagewarp._options import Positions, TreeMask
from pagewarp.flashinfer import _common
from pagewarp.flashinfer._common import APPROXIMATE, Cache, DType
from pagewarp.flashinfer.utils import FP4Tensor, _ceil_pow2, _multiples

_PlanT = TypeVar("_PlanT", AttentionPlan, MlaPlan)

_MAX_PLANS = 256
_plans: dict[tuple[object, ...], AttentionPlan | MlaPlan] = {}
_plans_lock = threading.Lock()

_FP4_OUTPUT = "NVFP4 outputs are not supported"
_ONE_TABLE = "all heads of the keys and values must share one block table"


def trtllm_batch_decode_with_kv_cache(
    query: torch.Tensor,
    kv_cache: Cache,
    workspace_buffer: torch.Tensor,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    max_seq_len: int,
    bmm1_scale: float | torch.Tensor = 1.0,
    bmm2_scale: float | torch.Tensor = 1.0,
    window_left: int = -1,
    out: torch.Tensor | FP4Tensor | None = None,
    out_dtype: DType | None = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    sinks: torch.Tensor | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    backend: str = "auto",
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: torch.Tensor | None = None,
    max_q_len: int | None = None,
    cum_seq_lens_q: torch.Tensor | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    kv_cache_sf: object = None,
    uses_shared_paged_kv_idx: bool = True,
    lse: torch.Tensor | None = None,
    return_lse: bool = False,
    bmm1_scale_log2: torch.Tensor | None = None,
    multi_ctas_kv_counter_buffer: torch.Tensor | None = None,
    enable_block_sparse_attention: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: torch.Tensor | None = None,
    bf16q_fp8kv_transform_mode: str | None = None,
    request_order: torch.Tensor | None = None,
    request_order_plan: object = None,
    sparse_top_k: int = 0,
    length_aware_schedule: bool = False,
) -> Any:
    """Decodes or verifies. Returns `out`, or `(out, lse)` with the log-sum-exp in base 2.

    Queries are causal, unless `mask` says which draft tokens each one sees. Unlike FlashInfer, a
    row that sees no key gets zeros and -inf, and the workspace may hold anything.

    These change nothing: `max_seq_len`, `enable_pdl`, `backend`, `o_scale` (`bmm2_scale` already
    divides by it), `multi_ctas_kv_counter_buffer`, `bf16q_fp8kv_transform_mode`, `request_order`,
    `request_order_plan` and `length_aware_schedule`. NVFP4, skipped softmax, and block tables for
    each head or for keys and values apart are refused.
    """
    operation = "trtllm_batch_decode_with_kv_cache"
    if o_sf_scale is not None or o_sf_vec_size is not None:
        _common.refuse(operation, _FP4_OUTPUT, o_sf_scale=o_sf_scale, o_sf_vec_size=o_sf_vec_size)
    if enable_block_sparse_attention or sparse_top_k:
        name = "sparse_top_k" if sparse_top_k else "enable_block_sparse_attention"
        _common.unsupported(operation, name, _ONE_TABLE)
    refuse_cache_options(
        operation, kv_cache_sf, uses_shared_paged_kv_idx, skip_softmax_threshold_scale_factor
    )
    options = _options(bmm1_scale, bmm2_scale, window_left, sinks)
    if bmm1_scale_log2 is not None:
        options.update(scale=math.log(2), k_scale=bmm1_scale_log2)
    longest = q_len_per_req if cum_seq_lens_q is None or max_q_len is None else max_q_len
    queries = _draft_queries(operation, query, cum_seq_lens_q, longest, mask, options)
    if max_q_len is None and cum_seq_lens_q is not None:
        _check_uniform(operation, query, *queries)
    if causal_seqlens_kv_global is not None:
        if cum_seq_lens_q is not None or mask is not None or window_left >= 0:
            reason = "it does not combine with cum_seq_lens_q, mask or window_left"
            _common.unsupported(operation, "causal_seqlens_kv_global", reason)
        options["positions"] = _rank_positions(
            causal_seqlens_kv_global, queries[1], cp_world, cp_rank
        )
    elif cp_rank != 0 or (cp_world != 1 and not isinstance(cp_world, str | None)):
        # In release 0.6.18, the hint `bf16q_fp8kv_transform_mode` had the position of `cp_world`.
        raise ValueError(
            f"{operation}: cp_world is {cp_world} and cp_rank is {cp_rank}; "
            "they must be 1 and 0 without causal_seqlens_kv_global"
        )
    out = _output(operation, query, kv_cache, out, out_dtype)
    if return_lse or lse is not None:
        options.update(lse=lse, return_lse=bool(return_lse), lse_base2=True)
    cache = (kv_cache, kv_layout, block_tables, seq_lens)
    return _attend(operation, query, queries, cache, workspace_buffer, out, options)


def trtllm_batch_context_with_kv_cache(
    query: torch.Tensor,
    kv_cache: Cache,
    workspace_buffer: torch.Tensor,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: float | torch.Tensor,
    bmm2_scale: float | torch.Tensor,
    batch_size: int,
    cum_seq_lens_q: torch.Tensor,
    cum_seq_lens_kv: torch.Tensor,
    window_left: int = -1,
    out: torch.Tensor | FP4Tensor | None = None,
    out_dtype: DType | None = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    sinks: torch.Tensor | None = None,
    kv_cache_sf: object = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    uses_shared_paged_kv_idx: bool = True,
    causal: bool = True,
    lse: torch.Tensor | None = None,
    return_lse: bool = False,
    multi_ctas_kv_counter_buffer: torch.Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
    backend: str = "trtllm-gen",
    window_right: int = -1,
    variable_window_token_starts: torch.Tensor | None = None,
    variable_window_token_ends: torch.Tensor | None = None,
) -> Any:
    """Prefills. Returns `out`, or `(out, lse)` with the log-sum-exp in base 2.

    Key lengths come from `seq_lens` alone. Unlike FlashInfer, a row that sees no key gets zeros
    and -inf, and the workspace may hold anything.

    These change nothing: `max_kv_len`, `cum_seq_lens_kv`, `enable_pdl`, `backend`,
    `multi_ctas_kv_counter_buffer` and `use_fp16_softmax`. NVFP4, skipped softmax,
    `uses_spcompress`, variable windows, and block tables for keys and values apart are refused.
    """
    operation = "trtllm_batch_context_with_kv_cache"
    _common.refuse(operation, _FP4_OUTPUT, o_sf_scale=o_sf_scale, o_sf_vec_size=o_sf_vec_size)
    _common.refuse(operation, APPROXIMATE, uses_spcompress=uses_spcompress)
    _common.refuse(
        operation,
        "give window_left and window_right",
        variable_window_token_starts=variable_window_token_starts,
        variable_window_token_ends=variable_window_token_ends,
    )
    refuse_cache_options(
        operation, kv_cache_sf, uses_shared_paged_kv_idx, skip_softmax_threshold_scale_factor
    )
    options = _options(bmm1_scale, bmm2_scale, window_left, sinks)
    query_indptr = signed(_first_rows(cum_seq_lens_q, batch_size + 1))
    options["causal"] = bool(causal) or window_right >= 0
    if window_right > 0 and not causal:  # A causal window, as seen from further right.
        earlier_keys = signed(_first_rows(seq_lens, batch_size)) - query_indptr.diff()
        options["positions"] = Positions(first_query=earlier_keys + window_right)
        if window_left >= 0:
            options["window_left"] += window_right
    out = _output(operation, query, kv_cache, out, out_dtype)
    if return_lse or lse is not None:
        options.update(lse=lse, return_lse=bool(return_lse), lse_base2=True)
    queries = (query_indptr, _ceil_pow2(int(max_q_len)))
    cache = (kv_cache, kv_layout, block_tables, seq_lens)
    return _attend(operation, query, queries, cache, workspace_buffer, out, options)


def xqa_batch_decode_with_kv_cache(
    query: torch.Tensor,
    kv_cache: Cache,
    workspace_buffer: torch.Tensor,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    max_seq_len: int,
    bmm1_scale: float | torch.Tensor = 1.0,
    bmm2_scale: float | torch.Tensor = 1.0,
    window_left: int = -1,
    out: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    kv_layout: str = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: torch.Tensor | None = None,
    kv_cache_sf: object = None,
    q_cu_seq_lens: torch.Tensor | None = None,
) -> torch.Tensor:
    """`trtllm_batch_decode_with_kv_cache` with XQA's names and defaults.

    With `q_cu_seq_lens`, `q_len_per_req` is the longest draft. Without it, an `out` allocated for
    drafts is [requests, q_len_per_req, heads, dim]. Drafts with no `mask` are causal.
    """
    operation = "xqa_batch_decode_with_kv_cache"
    refuse_cache_options(operation, kv_cache_sf, True, None)
    options = _options(bmm1_scale, bmm2_scale, window_left, sinks)
    queries = _draft_queries(operation, query, q_cu_seq_lens, q_len_per_req, mask, options)
    by_request = out is None and q_cu_seq_lens is None and queries[1] > 1
    out = _output(operation, query, kv_cache, out, None)
    rows = out.view(-1, *out.shape[2:]) if out.ndim == 4 else out
    cache = (kv_cache, kv_layout, block_tables, seq_lens)
    _attend(operation, query, queries, cache, workspace_buffer, rows, options)
    return torch.unflatten(out, 0, (len(out) // queries[1], queries[1])) if by_request else out


def refuse_cache_options(
    operation: str, kv_cache_sf: object, shared_table: bool, skip_threshold: float | None
) -> None:
    if kv_cache_sf is not None:
        _common.unsupported(operation, "kv_cache_sf", _common.NVFP4)
    if not shared_table:
        _common.unsupported(operation, "uses_shared_paged_kv_idx=False", _ONE_TABLE)
    if skip_threshold:
        _common.unsupported(operation, "skip_softmax_threshold_scale_factor", APPROXIMATE)


def _options(
    bmm1_scale: float | torch.Tensor,
    bmm2_scale: float | torch.Tensor,
    window_left: int,
    sinks: torch.Tensor | None,
) -> dict[str, Any]:
    options = {"causal": True, "v_scale": _common.as_float32(bmm2_scale)}
    if isinstance(bmm1_scale, torch.Tensor):
        options.update(scale=1.0, k_scale=bmm1_scale.float())
    else:
        options["scale"] = bmm1_scale
    if window_left >= 0:
        options["window_left"] = window_left
    if sinks is not None:
        options["sinks"] = sinks.float().flatten()
    return options


def _draft_queries(
    operation: str,
    query: torch.Tensor,
    indptr: torch.Tensor | None,
    longest: int | None,
    mask: torch.Tensor | None,
    options: dict[str, Any],
) -> tuple[torch.Tensor, int]:
    """Returns the query ranges and their longest length, and adds the mask to `options`."""
    tokens = query.shape[0]
    if longest is None or longest < 1 or (indptr is None and tokens % longest):
        raise ValueError(
            f"{operation}: q_len_per_req or max_q_len is {longest}; it must be positive, "
            f"and divide the {tokens} rows of query unless their ranges are given"
        )
    if mask is not None and longest > 1:
        if mask.dtype not in (torch.uint16, torch.int16, torch.uint32, torch.int32):
            raise TypeError(f"{operation}: mask has dtype {mask.dtype}; it must be uint16")
        rows = _first_rows(mask.view(torch.uint8).flatten(0, -2), tokens)
        options.update(causal=False, mask=TreeMask(rows))
    if indptr is None:
        return _multiples(longest, tokens // longest + 1, query.device), longest
    return signed(indptr), longest


def _check_uniform(operation: str, query: torch.Tensor, indptr: torch.Tensor, longest: int) -> None:
    """A request with more queries than `longest` would be left unwritten."""
    requests = indptr.shape[0] - 1
    if query.shape[0] > requests * longest:
        raise ValueError(
            f"{operation}: max_q_len is None; it must be given, as query has {query.shape[0]} rows "
            f"for {requests} requests and q_len_per_req is {longest}"
        )


def _rank_positions(earlier_keys: torch.Tensor, drafts: int, world: int, rank: int) -> Positions:
    """Each query's last visible key among those of a rank, which holds every `world`-th key."""
    positions = signed(earlier_keys)[:, None] + _multiples(1, drafts, earlier_keys.device)
    return Positions(queries=(positions.flatten() - rank) // world)


def _output(
    operation: str,
    query: torch.Tensor,
    kv_cache: Cache,
    out: torch.Tensor | FP4Tensor | None,
    out_dtype: DType | None,
) -> torch.Tensor:
    if isinstance(out, FP4Tensor):
        _common.unsupported(operation, "out of type FP4Tensor", _FP4_OUTPUT)
    if out_dtype is None:
        dtype = query.dtype if out is None else out.dtype
    elif out_dtype == "nvfp4":
        _common.unsupported(operation, "out_dtype='nvfp4'", _FP4_OUTPUT)
    else:
        dtype = _common.torch_dtype(operation, "out_dtype", out_dtype)
    if out is None:
        values = kv_cache if isinstance(kv_cache, torch.Tensor) else kv_cache[-1]
        return query.new_empty(*query.shape[:-1], values.shape[-1], dtype=dtype)
    if out.dtype is not dtype:
        raise TypeError(f"{operation}: out has dtype {out.dtype}; it must be out_dtype={dtype}")
    return out


def _attend(
    operation: str,
    query: torch.Tensor,
    queries: tuple[torch.Tensor, int],
    cache: tuple[Cache, str, torch.Tensor, torch.Tensor],
    workspace: torch.Tensor,
    out: torch.Tensor,
    options: dict[str, Any],
) -> Any:
    query_indptr, longest = queries
    kv_cache, kv_layout, block_tables, seq_lens = cache
    layout = _common.checked_layout(operation, kv_layout)
    if isinstance(kv_cache, torch.Tensor) and kv_cache.ndim == 5 and kv_cache.shape[1] == 1:
        kv_cache = (kv_cache[:, 0],) * 2  # The values are the keys.
    k, v = _common.split_cache(operation, kv_cache, layout, "kv_cache")
    query_shape, requests = query.shape, query_indptr.shape[0] - 1
    if len(query_shape) != 3 or k.ndim not in (3, 4):
        raise ValueError(
            f"{operation}: query has shape {list(query_shape)} and the keys {list(k.shape)}; "
            "they must have 3 axes, and 3 or 4"
        )
    maxima = (_ceil_pow2(requests), _ceil_pow2(query_shape[0]), longest)
    key = (
        query.device,
        maxima,
        layout,
        query_shape[1:],
        v.shape[1:],
        query.dtype,
        k.dtype,
        out.dtype,
    )

    def make(memory: torch.Tensor | None) -> AttentionPlan:
        return _new_plan(query, v if layout == "NHD" else v.transpose(1, 2), out, memory, maxima)

    plan = kept_plan(query, workspace, key, make)
    table = block_table(block_tables, seq_lens, requests)
    plan.schedule(
        query_indptr, table, causal=options["causal"], window_left=options.get("window_left")
    )
    return plan.run(query, k, v, layout=layout, out=out, **options)


def _new_plan(
    query: torch.Tensor,
    nhd_values: torch.Tensor,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
    maxima: tuple[int, int, int],
) -> AttentionPlan:
    requests, tokens, longest = maxima
    return AttentionPlan(
        query_heads=query.shape[1],
        kv_heads=nhd_values.shape[-2],
        head_dim=query.shape[2],
        value_dim=nhd_values.shape[-1],
        dtype=query.dtype,
        kv_dtype=nhd_values.dtype,
        out_dtype=out.dtype,
        page_size=nhd_values.shape[1] if nhd_values.ndim == 4 else 1,
        max_requests=requests,
        max_query_tokens=tokens,
        max_query_len=min(longest, tokens),
        device=query.device,
        workspace=workspace,
    )


def kept_plan(
    query: torch.Tensor,
    workspace: torch.Tensor,
    spec: tuple[object, ...],
    make: Callable[[torch.Tensor | None], _PlanT],
) -> _PlanT:
    """The plan in this workspace that `spec` stands for. `make` takes the workspace to use."""
    # On the CPU the schedule is in the plan and not in the workspace, so threads cannot share one.
    owner = workspace.data_ptr() if query.is_cuda else threading.get_ident()
    key = (owner, workspace.nbytes, spec)
    plan = _plans.get(key)
    if plan is None:
        plan = make(workspace if query.is_cuda else None)
        # The cache must not keep the caller's buffer alive. It finds the plan by the buffer's
        # address and size, so the plan runs only while a caller holds that memory.
        plan._workspace = None
        with _plans_lock:
            if len(_plans) >= _MAX_PLANS:
                del _plans[next(iter(_plans))]
            _plans[key] = plan
    return cast(_PlanT, plan)


def block_table(block_tables: torch.Tensor, seq_lens: torch.Tensor, requests: int) -> BlockTable:
    return BlockTable(
        signed(_first_rows(block_tables, requests)), signed(_first_rows(seq_lens, requests))
    )


def _first_rows(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return tensor if tensor.shape[0] == count else tensor[:count]


def signed(tensor: torch.Tensor) -> torch.Tensor:
    """FlashInfer's lengths may be uint32. A view needs no launch."""
    return tensor.view(torch.int32) if tensor.dtype is torch.uint32 else tensor
