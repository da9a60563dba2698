"""Each call that needs no plan: what prepares its outputs, and what it writes."""

from __future__ import annotations

import torch

import pagewarp
from pagewarp.torch import _prepare
from pagewarp.torch._op import Arguments, compilable


def _computes_scales(given: Arguments) -> object:
    return given.get("compute_scales")


def _cache_computes_scales(given: Arguments) -> object:
    return given["cache"].compute_scales


def _has_group_scales(given: Arguments) -> bool:
    scale = given["cache"].latent_scale
    return isinstance(scale, torch.Tensor) and scale.numel() != 1


def _advances(given: Arguments) -> object:
    return given.get("advance")


attention = compilable(pagewarp.attention, _prepare.attention, ("out", "lse", "workspace"))
merge_states = compilable(pagewarp.merge_states, _prepare.merge_states, ("out", "lse"))
sparse_mla = compilable(
    pagewarp.sparse_mla, _prepare.sparse_mla, ("out", "lse", "status", "workspace")
)

indexer_logits = compilable(pagewarp.indexer_logits, _prepare.indexer_logits, ("out", "status"))
indexer_schedule = compilable(pagewarp.indexer_schedule, _prepare.indexer_schedule, ("out",))
indexer_select = compilable(
    pagewarp.indexer_select, _prepare.indexer_select, ("out", "workspace", "status")
)
top_k = compilable(pagewarp.top_k, _prepare.top_k, ("out", "values", "raw_indices", "status"))

append_kv = compilable(
    pagewarp.append_kv,
    None,
    ("k_cache", "v_cache", "status"),
    {"k_scale": _computes_scales, "v_scale": _computes_scales},
)
append_mla = compilable(
    pagewarp.append_mla,
    None,
    ("cache", "cache.MlaCache.rows", "cache.MlaCache.rope", "status"),
    {"cache.MlaCache.latent_scale": _has_group_scales},
)
append_indexer = compilable(pagewarp.append_indexer, None, ("cache", "status"))

sample = compilable(
    pagewarp.sample,
    _prepare.sample,
    ("out", "log_probs", "valid", "workspace"),
    {"offset": _advances},
)
filter_scores = compilable(
    pagewarp.filter_scores, _prepare.filter_scores, ("out", "valid", "workspace")
)
verify_drafts = compilable(
    pagewarp.verify_drafts,
    _prepare.verify_drafts,
    ("out", "emitted", "accepted", "valid", "workspace"),
    {"offset": _advances},
)

norm = compilable(pagewarp.norm, _prepare.like_x, ("residual", "out", "scales"))
gated_activation = compilable(
    pagewarp.gated_activation, _prepare.gated_activation, ("out", "scales")
)
quantize = compilable(pagewarp.quantize, _prepare.like_x, ("out", "scales"))
apply_rope = compilable(
    pagewarp.apply_rope,
    _prepare.apply_rope,
    ("q_out", "k_out", "cache.RopeCache.k_cache", "cache.RopeCache.v_cache", "status"),
    {
        "cache.RopeCache.k_scale": _cache_computes_scales,
        "cache.RopeCache.v_scale": _cache_computes_scales,
    },
)

scaled_gemm = compilable(pagewarp.scaled_gemm, _prepare.scaled_gemm, ("out", "workspace"))
packed_gemm = compilable(pagewarp.packed_gemm, _prepare.packed_gemm, ("out", "workspace"))
route_tokens = compilable(pagewarp.route_tokens, _prepare.route_tokens, ("ids", "weights"))
expert_layer = compilable(pagewarp.expert_layer, _prepare.like_x, ("out", "workspace", "status"))
