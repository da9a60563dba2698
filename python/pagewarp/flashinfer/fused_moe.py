"""`flashinfer.fused_moe`: DeepSeek's routing. Nothing here waits for the GPU."""

from __future__ import annotations

import torch

from pagewarp import _moe

__all__ = ["fused_topk_deepseek"]


def fused_topk_deepseek(
    scores: torch.Tensor,
    bias: torch.Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    routed_scaling_factor: float,
    topk_values: torch.Tensor,
    topk_indices: torch.Tensor,
    launch_with_pdl: bool = True,
) -> None:
    """Fills the last two tensors, best first. `launch_with_pdl` changes nothing."""
    _moe.route_tokens(
        scores,
        topk,
        scoring="sigmoid",
        bias=bias,
        groups=n_group,
        kept_groups=topk_group,
        renormalize=True,
        scale=routed_scaling_factor,
        ids=topk_indices,
        weights=topk_values,
    )
