"""vLLM's routing operations."""

from __future__ import annotations

import torch

from pagewarp import _moe


def topk_softmax(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    e_score_correction_bias: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
) -> None:
    """Fills the first three. Tokens marked in `is_padding` get ids of -1."""
    outputs = topk_weights, topk_ids, token_expert_indices
    _fill("softmax", outputs, gating_output, renormalize, e_score_correction_bias, is_padding)


def topk_sigmoid(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    e_score_correction_bias: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
) -> None:
    """As `topk_softmax`."""
    outputs = topk_weights, topk_ids, token_expert_indices
    _fill("sigmoid", outputs, gating_output, renormalize, e_score_correction_bias, is_padding)


def grouped_topk(
    scores: torch.Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: torch.Tensor | None,
    scoring_func: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The float32 weights and int32 ids. `scoring_func` is 0 for none, or 1 for a sigmoid."""
    if scoring_func not in (0, 1):
        raise ValueError(f"grouped_topk: scoring_func is {scoring_func!r}; it must be 0 or 1")
    ids, weights = _moe.route_tokens(
        scores,
        topk,
        scoring="sigmoid" if scoring_func else "identity",
        bias=bias,
        groups=num_expert_group,
        kept_groups=topk_group,
        renormalize=renormalize,
        scale=routed_scaling_factor,
    )
    return weights, ids


def _fill(
    scoring: str,
    outputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    logits: torch.Tensor,
    renormalize: bool,
    bias: torch.Tensor | None,
    is_padding: torch.Tensor | None,
) -> None:
    weights, ids, places = outputs
    if is_padding is not None and is_padding.shape != logits.shape[:1]:
        raise ValueError(
            f"topk_{scoring}: is_padding has shape {list(is_padding.shape)}; "
            f"it must be {list(logits.shape[:1])}"
        )
    picks = ids.shape[-1] if ids.ndim else 0
    _moe.route(picks, logits, bias, ids, weights, scoring, renormalize, 1.0, 1, 1, places)
    if is_padding is not None:
        signed = ids.view(torch.int32) if ids.dtype == torch.uint32 else ids
        signed.masked_fill_(is_padding.bool()[:, None], -1)
