"""The attention function that a model calls in each layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pagewarp.transformers import _batch, _checks, _continuous, _requests
from pagewarp.transformers._batch import Batch, Schedules, Scores
from pagewarp.transformers._checks import PREFIX
from pagewarp.transformers._mask import Mask


def _unmasked(module: Any, batch: Batch, kwargs: dict[str, Any]) -> Batch:
    """With no mask, the layer says whether it is causal."""
    causal = kwargs.get("is_causal")
    if not (getattr(module, "is_causal", False) if causal is None else causal):
        return batch
    window = kwargs.get("sliding_window")
    return batch._replace(causal=True, window_left=window - 1 if window else None)


def _listed(
    module: Any, query: Tensor, mask: object, kwargs: dict[str, Any]
) -> tuple[Batch, Schedules | None]:
    lengths = kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k")
    batch = _requests.listed(*lengths, query.device)
    if mask is None:
        return _unmasked(module, batch, kwargs), None
    if not (isinstance(mask, Mask) and mask.plain and mask.shape[2] == mask.shape[3]):
        raise ValueError(
            f"{PREFIX}: cu_seq_lens_q is given with padding, cached keys or a mask that is "
            "neither causal nor full; pack by position_ids alone, or by a 4-D attention_mask"
        )
    batch = batch._replace(causal=mask.batch.causal, window_left=mask.batch.window_left)
    return batch, mask.schedules(module, *lengths)


def _describe(
    module: Any, query: Tensor, key: Tensor, mask: Mask | Tensor | None, kwargs: dict[str, Any]
) -> tuple[Batch, Schedules | None]:
    """The layer's requests, and the plans of earlier layers that had the same."""
    rows, _, queries, _ = query.shape
    keys = key.shape[2]
    if isinstance(mask, Mask) and mask.may_be_edited():
        mask = mask.additive()
    if kwargs.get("cu_seq_lens_q") is not None:
        return _listed(module, query, mask, kwargs)
    if mask is None:
        whole = _requests.whole_rows(rows, queries, keys, query.device)
        return _unmasked(module, whole, kwargs), None
    if not isinstance(mask, Mask):
        return _requests.dense(mask, rows, queries, keys), None
    if mask.shape == (rows, 1, queries, keys):
        return mask.batch, mask.schedules(module)
    return _requests.dense(mask.additive(), rows, queries, keys), None


def _in_half(*tensors: Tensor) -> list[Tensor]:
    kind = tensors[0].device.type
    if torch.is_autocast_enabled(kind):
        tensors = tuple(x.to(torch.get_autocast_dtype(kind)) for x in tensors)
    for x in tensors:
        _checks.require_half(x.dtype)
    return [x.detach() if x.requires_grad else x for x in tensors]


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes tensors of [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim]."""
    _checks.require_supported(module, dropout, kwargs)
    sinks = kwargs.get("s_aux")
    tracked = [x for x in (query, key, value, sinks) if x is not None and x.requires_grad]
    may_need_gradient = torch.is_grad_enabled() and len(tracked) > 0
    if may_need_gradient and module.training:
        _checks.refuse_gradient()

    q, k, v = _in_half(query, key, value)
    scores = Scores(
        scaling, kwargs.get("softcap") or None, None if sinks is None else sinks.detach().float()
    )
    if _continuous.is_step(kwargs):
        out = _continuous.attend(module, q, k, v, scores, kwargs)
    else:
        batch, schedules = _describe(module, q, k, attention_mask, kwargs)
        out = _batch.attend(q, k, v, batch, scores, schedules)
    return (_checks.forbid_backward(out, *tracked) if may_need_gradient else out), None


def paged_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Under this name a model makes no mask, so any other batch would lose its padding."""
    if not _continuous.is_step(kwargs):
        raise RuntimeError(
            f"{PREFIX}: the model is set up for continuous batching; stop its manager, or call "
            'model.set_attn_implementation("pagewarp"), before forward or generate'
        )
    return attention(*args, **kwargs)
