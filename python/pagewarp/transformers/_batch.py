"""Runs attention on tensors of [batch, heads, tokens, dim], reading the keys where they are."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagewarp._attention import AttentionPlan, RaggedKV
from pagewarp._options import BlockMask, CustomMask, Options, Positions
from pagewarp.transformers._checks import PREFIX
from pagewarp.transformers._tracing import uncompiled


class Batch(NamedTuple):
    """Which keys each query sees, as ragged requests. Queries count on through all rows."""

    query_indptr: Tensor
    kv_indptr: Tensor
    kv_rows: Tensor | None = None
    """The row that each entry of `kv_indptr` counts within. With None, they count on through all
    rows, and some queries may belong to no request."""
    first_query: Tensor | None = None
    visible_keys: Tensor | None = None
    """bool [requests, 1, keys]."""
    visible_pairs: Tensor | None = None
    """bool [rows * queries * keys]."""
    causal: bool = False
    window_left: int | None = None
    max_query_len: int | None = None


class Scores(NamedTuple):
    """The options that belong to a layer."""

    scale: float | None
    soft_cap: float | None
    sinks: Tensor | None


# The scheduled plans of one step, by shape of layer. Their workspaces go back to PyTorch's
# allocator with the step, which makes their reuse safe across threads, streams and graphs.
Schedules = dict[tuple[object, ...], tuple[AttentionPlan, Options]]


def _aligned(x: Tensor) -> Tensor:
    """`x`, or a copy if its rows do not start on multiples of 16 bytes."""
    *outer, inner = x.stride()
    if inner == 1 and x.data_ptr() % 16 == 0 and not any(stride % 8 for stride in outer):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def by_token(x: Tensor) -> Tensor:
    """[rows * tokens, heads, dim]. It is a view if `x` has one row or comes from a projection."""
    return _aligned(x.transpose(1, 2).flatten(0, 1))


def _pitch(x: Tensor) -> int | None:
    """How many tokens' strides there are from one row to the next, if that is a whole number."""
    if x.shape[0] == 1:
        return 0
    row, _, token, _ = x.stride()
    return row // token if token and row % token == 0 else None


def _as_ragged(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
    """Views in which row b starts at token b * pitch. The tokens between rows are other heads'."""
    k, v = _aligned(k), _aligned(v)
    rows, heads, tokens, _ = k.shape
    pitch = _pitch(k)
    if pitch is None or pitch != _pitch(v):
        return by_token(k), by_token(v), tokens
    length = (rows - 1) * pitch + tokens
    k, v = (
        x.as_strided((length, heads, x.shape[3]), (x.stride(2), x.stride(1), 1)) for x in (k, v)
    )
    return k, v, pitch


def new_plan(q: Tensor, k: Tensor, v: Tensor, requests: int, **spec: Any) -> AttentionPlan:
    """A plan for these tensors, whose last two axes are heads and dims."""
    return AttentionPlan(
        device=q.device,
        query_heads=q.shape[1],
        kv_heads=k.shape[-2],
        head_dim=q.shape[2],
        value_dim=v.shape[-1],
        dtype=q.dtype,
        max_requests=requests,
        max_query_tokens=q.shape[0],
        **spec,
    )


def layer_shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[object, ...]:
    return (q.shape, k.shape, v.shape, q.dtype, q.device)


def _schedule(
    batch: Batch, q: Tensor, k: Tensor, v: Tensor, pitch: int, keys: int
) -> tuple[AttentionPlan, Options]:
    if batch.query_indptr.device != q.device:  # The model is spread over several GPUs.
        batch = Batch._make(x.to(q.device) if isinstance(x, Tensor) else x for x in batch)
    kv_indptr = batch.kv_indptr
    if batch.kv_rows is not None:
        kv_indptr = kv_indptr.add(batch.kv_rows, alpha=pitch)
    plan = new_plan(q, k, v, len(kv_indptr) - 1, max_query_len=batch.max_query_len)
    plan.schedule(
        batch.query_indptr, RaggedKV(kv_indptr), causal=batch.causal, window_left=batch.window_left
    )
    options = Options(causal=batch.causal, window_left=batch.window_left)
    if batch.first_query is not None:
        options["positions"] = Positions(batch.first_query)
    if batch.visible_keys is not None:
        options["mask"] = BlockMask(batch.visible_keys, block_queries=len(q), block_keys=1)
    if batch.visible_pairs is not None:
        options["mask"] = CustomMask(batch.visible_pairs, batch.query_indptr.long() * keys)
    return plan, options


@uncompiled
def _attend(
    query: Tensor, key: Tensor, value: Tensor, batch: Batch, scores: Scores, schedules: Schedules
) -> Tensor:
    q = by_token(query)
    if batch.kv_rows is None:
        k, v, pitch = by_token(key), by_token(value), 0
        out = q.new_zeros((*q.shape[:2], v.shape[2]))
    else:
        k, v, pitch = _as_ragged(key, value)
        out = q.new_empty((*q.shape[:2], v.shape[2]))
    name = (*layer_shape(q, k, v), pitch, batch.causal, batch.window_left)
    if name not in schedules:
        schedules[name] = _schedule(batch, q, k, v, pitch, key.shape[2])
    plan, options = schedules[name]
    plan.run(q, k, v, out=out, **options, **scores._asdict())
    if q.is_cpu and (status := plan.take_status()):  # On a GPU this would wait.
        raise ValueError(
            f"{PREFIX}: cu_seq_lens_q and cu_seq_lens_k give {status!r}; they must rise, and "
            f"stay within the {len(q)} queries and the {len(k)} keys"
        )
    return out.view(query.shape[0], query.shape[2], *out.shape[1:])


@torch.library.custom_op("pagewarp_transformers::attend", mutates_args=())
def _attend_alone(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_indptr: Tensor,
    kv_indptr: Tensor,
    kv_rows: Tensor | None,
    first_query: Tensor | None,
    visible_keys: Tensor | None,
    visible_pairs: Tensor | None,
    causal: bool,
    window_left: int | None,
    max_query_len: int | None,
    scale: float | None,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """For torch.compile, whose CUDA graphs let no tensor outlive the operator that made it."""
    tensors = (query_indptr, kv_indptr, kv_rows, first_query, visible_keys, visible_pairs)
    batch = Batch(*tensors, causal, window_left, max_query_len)
    return _attend(query, key, value, batch, Scores(scale, soft_cap, sinks), {})


@_attend_alone.register_fake
def _new_out(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    rows, heads, tokens, _dim = query.shape
    return query.new_empty((rows, tokens, heads, value.shape[3]))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: Batch,
    scores: Scores,
    schedules: Schedules | None,
) -> Tensor:
    """Returns [rows, tokens, heads, dim]. Layers that share `schedules` must share their batch."""
    if torch.compiler.is_compiling():
        out: Tensor = _attend_alone(query, key, value, *batch, *scores)
        return out
    return _attend(query, key, value, batch, scores, {} if schedules is None else schedules)
