"""Refuses what a model may ask of its attention function and pagewarp cannot compute."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import transformers

from pagewarp.transformers._tracing import uncompiled

PREFIX = "pagewarp.transformers"
USE_EAGER = 'use attn_implementation="eager"'

# Models pass many keywords that mean nothing to attention. These ones change its result.
_UNSUPPORTED = {
    "position_bias": "adds a bias to the scores",
    "head_mask": "weighs the heads",
    "indices": "picks keys with an indexer",
    "block_indices": "picks blocks of keys with an indexer",
    "sinks": "has a sink for each token",
}
_NO_GRADIENT = (
    f"{PREFIX}: a gradient is needed, and pagewarp has no backward pass; "
    f"run under torch.no_grad(), or {USE_EAGER}"
)


def require_half(dtype: torch.dtype) -> None:
    if dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(
            f"{PREFIX}: the model computes in {dtype}; it must be torch.float16 or "
            "torch.bfloat16, as with from_pretrained(..., dtype=torch.bfloat16)"
        )


def require_supported(module: torch.nn.Module, dropout: float, kwargs: Mapping[str, Any]) -> None:
    if dropout:
        raise ValueError(f"{PREFIX}: dropout is {dropout}; it must be 0, as after model.eval()")
    config = getattr(module, "config", None)
    if kwargs.get("output_attentions", getattr(config, "output_attentions", False)):
        raise ValueError(
            f"{PREFIX}: output_attentions is set, and pagewarp never forms the attention "
            f"weights; {USE_EAGER}"
        )
    for name, effect in _UNSUPPORTED.items():
        if kwargs.get(name) is not None:
            raise ValueError(
                f"{PREFIX}: {name} is given, so the model {effect}, which is not supported; "
                f"{USE_EAGER}"
            )


def refuse_release() -> NoReturn:
    raise RuntimeError(
        f"{PREFIX}: continuous batching is not supported in transformers "
        f"{transformers.__version__}; use generate, or transformers 5.17 or 5.27"
    )


def refuse_gradient() -> NoReturn:
    raise RuntimeError(_NO_GRADIENT)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        refuse_gradient()


@uncompiled
def forbid_backward(out: torch.Tensor, *inputs: torch.Tensor) -> Any:
    """Ties an output to its inputs, so that a backward pass fails rather than skips them."""
    return _NoBackward.apply(out, *inputs)  # type: ignore[no-untyped-call]
