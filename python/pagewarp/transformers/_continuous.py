"""A layer of continuous batching, whose requests share one row and keep their keys in pages.

In transformers 5.17 the attention function is given the cache and must update it. In 5.27 the model
has done so, unless there is a block table, and has picked this layer's entry of each keyword.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pagewarp._attention import BlockTable
from pagewarp._kv_cache import append_kv
from pagewarp.transformers import _batch, _requests
from pagewarp.transformers._batch import Scores
from pagewarp.transformers._checks import PREFIX, refuse_release
from pagewarp.transformers._steps import step_of
from pagewarp.transformers._tracing import uncompiled


def is_step(kwargs: Mapping[str, Any]) -> bool:
    """One sign is enough: taken for another batch, a step would attend to its new keys alone."""
    return "write_index" in kwargs or "block_table" in kwargs or kwargs.get("cache") is not None


def _require(kwargs: Mapping[str, Any], *names: str) -> None:
    if not all(name in kwargs for name in names):
        refuse_release()


def _window_left(module: Any, kwargs: Mapping[str, Any]) -> int | None:
    """Some models leave the window to the mask, and here there is none."""
    window = kwargs.get("sliding_window")
    kinds = getattr(module.config, "layer_types", None)
    if window is None and (kinds is None or kinds[module.layer_idx] == "sliding_attention"):
        window = getattr(module.config, "sliding_window", None)
    return window - 1 if window else None


def _from_cache(module: Any, key: Tensor, value: Tensor, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Does to the keys, the values and `kwargs` what a model of 5.27 has done."""
    _require(kwargs, "max_seqlen_q", "read_index", "write_index")
    cache, layer = kwargs["cache"], module.layer_idx
    if not hasattr(cache, "layer_index_to_group_indices"):
        refuse_release()
    if isinstance(kwargs["cu_seq_lens_k"], dict):
        kind = "full_attention" if cache.sliding_windows[layer] == 1 else "sliding_attention"
        kwargs["cu_seq_lens_k"] = kwargs["cu_seq_lens_k"][kind]
    kwargs["max_length_q"] = kwargs["max_seqlen_q"]
    if kwargs.get("block_table") is None:
        gathered = cache.update(key, value, layer, kwargs["read_index"], kwargs["write_index"])
        key, value = (x.transpose(0, 1)[None] for x in gathered)
    else:
        group, index = cache.layer_index_to_group_indices[layer]
        kwargs["block_table"] = kwargs["block_table"][group]
        kwargs["k_cache"] = cache.key_cache[index].unflatten(0, (-1, cache.block_size))
        kwargs["v_cache"] = cache.value_cache[index].unflatten(0, (-1, cache.block_size))
    return key, value


def _last_slots(table: Tensor, kv_lens: Tensor, page_size: int) -> Tensor:
    """Where each request's newest token goes, and -1 for one that only pads the batch."""
    last = (kv_lens.long() - 1).clamp(min=0)
    pages = table.gather(1, (last // page_size)[:, None])[:, 0].long()
    return torch.where(kv_lens > 0, pages * page_size + last % page_size, -1)


@uncompiled
def _decode(
    module: Any, query: Tensor, key: Tensor, value: Tensor, scores: Scores, kwargs: dict[str, Any]
) -> Tensor:
    """Writes each request's one new token to the cache, and reads the pages in place."""
    _require(kwargs, "k_cache", "v_cache")
    q, k, v = map(_batch.by_token, (query, key, value))
    table, k_cache, v_cache = kwargs["block_table"], kwargs["k_cache"], kwargs["v_cache"]
    window_left = _window_left(module, kwargs)
    decodes = step_of(kwargs["cu_seq_lens_q"], module, q.device).decodes
    name = (*_batch.layer_shape(q, k, v), table.data_ptr(), window_left)
    if name not in decodes:
        kv_lens, page_size = kwargs["cu_seq_lens_k"].diff(), k_cache.shape[1]
        plan = _batch.new_plan(q, k, v, len(table), page_size=page_size, max_query_len=1)
        plan.schedule(kwargs["cu_seq_lens_q"], BlockTable(table, kv_lens), window_left=window_left)
        decodes[name] = plan, _last_slots(table, kv_lens, page_size)
    plan, slots = decodes[name]
    append_kv(k, v, k_cache, v_cache, slots)
    out = q.new_zeros((*q.shape[:2], v.shape[2]))
    plan.run(q, k_cache, v_cache, out=out, causal=True, window_left=window_left, **scores._asdict())
    return out[None]


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, scores: Scores, kwargs: dict[str, Any]
) -> Tensor:
    _require(kwargs, "cu_seq_lens_q", "cu_seq_lens_k")
    if kwargs.get("cache") is not None:
        key, value = _from_cache(module, key, value, kwargs)
    if not isinstance(kwargs["cu_seq_lens_k"], Tensor):
        raise ValueError(
            f"{PREFIX}: {type(module).__name__} has not updated the paged cache, so the model "
            "does not support continuous batching"
        )
    if kwargs.get("block_table") is not None:
        return _decode(module, query, key, value, scores, kwargs)
    cu_seq_lens_q = kwargs["cu_seq_lens_q"]
    batch = _requests.listed(cu_seq_lens_q, kwargs["cu_seq_lens_k"], query.device)._replace(
        causal=True,
        window_left=_window_left(module, kwargs),
        max_query_len=1 if kwargs.get("max_length_q") == 1 else None,
    )
    schedules = None
    if not torch.compiler.is_compiling():  # The manager makes a new view for each batch.
        schedules = step_of(cu_seq_lens_q, module, query.device).schedules
    return _batch.attend(query, key, value, batch, scores, schedules)
