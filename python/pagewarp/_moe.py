"""Mixture of experts: routing, and the layer of experts. The native library checks every tensor."""

from __future__ import annotations

from typing import Any, Literal

from pagewarp import _allocate, _native, _tensors
from pagewarp._packed import PackedWeights
from pagewarp._tensors import Tensor

_MOST_PICKS = 32
_ROUTING = (
    *("logits", "bias", "ids", "weights", "scoring", "renormalize", "scale", "groups"),
    *("kept_groups", "token_expert_indices"),
)
_ROUTED = ("ids", "weights", "token_expert_indices")
_LAYER = (
    *("gate_up", "gate_up", "gate_up_scales", "down", "down", "down_scales", "activation"),
    *("x", "ids", "weights", "expert_map", "out", "workspace", "status"),
)


def route_tokens(
    logits: Tensor,
    picks: int,
    *,
    scoring: Literal["softmax", "sigmoid", "identity"] = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    renormalize: bool = False,
    scale: float = 1.0,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
) -> tuple[Any, Any]:
    """Picks each token's best experts by score + bias, best first, with ties to the lower id.

    A NaN logit ranks last and scores 0, so a token's ids are always distinct and in range.

    Args:
        logits: float32, float16 or bfloat16 [tokens, experts], with at most 1024 experts.
        picks: From 1 to 32.
        scoring: From logits to scores. "identity" is for those that are scores already.
        bias: [experts], of any of those types. It affects the choice, and not the weights.
        groups: Equal runs of experts, at most 32. A group is worth its best score, or with a bias
            the sum of its two best biased scores.
        kept_groups: Picks come from this many of the best groups.
        renormalize: Whether to divide a token's weights by their sum, unless that is 0.
        scale: Then multiplies them.
        ids: int32, uint32 or int64 [tokens, picks]. None allocates int32.
        weights: float32, float16 or bfloat16 [tokens, picks]. None allocates float32.

    Returns:
        `ids` and `weights`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    if ids is None:
        ids = _new_picks("ids", logits, picks, "int32")
    if weights is None:
        weights = _new_picks("weights", logits, picks, "float32")
    route(picks, logits, bias, ids, weights, scoring, renormalize, scale, groups, kept_groups, None)
    return ids, weights


def route(picks: int, *arguments: object) -> None:
    """The native call, whose last argument is vLLM's `token_expert_indices` or None."""
    function = _native.function("route_tokens")
    _tensors.call("route_tokens", function, _ROUTING, (picks, *arguments), _ROUTED)


def expert_layer(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | PackedWeights,
    down: Tensor | PackedWeights,
    *,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    status: Tensor | None = None,
) -> Any:
    """The weighted sum of each token's experts, `(activation(x @ gate.T) * (x @ up.T)) @ down.T`.

    On a GPU it only enqueues kernels, so a graph of it follows any routing.

    Args:
        x: float16 or bfloat16 [tokens, width].
        ids: int32 or int64 [tokens, picks], with at most 32 picks. -1 is skipped. So is any other
            id that names no expert, which sets `Status.BAD_EXPERT_ID`.
        weights: float32 [tokens, picks].
        gate_up: [experts, 2 * inner width, width]: each expert's gate, then its other rows. It is
            of the type of `x`, or float8_e4m3fn, or packed 4-bit or 8-bit weights.
        down: [experts, width, inner width], likewise.
        gate_up_scales: Only for FP8: float32, one for each expert's blocks of 128 by 128.
        down_scales: Likewise.
        activation: Of the gate.
        expert_map: int32 [any], from an id to an index of the weights, or to -1 for an expert held
            elsewhere.
        out: Of the shape and type of `x`, which it may be. None allocates it.
        workspace: Memory of any content; see `expert_workspace_bytes`. None allocates it, if `x`
            is a PyTorch tensor or a NumPy array.
        status: One int32, in which faults set their bits.

    Returns:
        `out`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    operation = "expert_layer"
    if out is None:
        out = _allocate.rows(operation, "x", x)
    function = _native.function(operation)
    arguments = (
        *_stored("gate_up", gate_up, gate_up_scales),
        *_stored("down", down, down_scales),
        *(activation, x, ids, weights, expert_map, out),
    )
    if workspace is None:
        size = _tensors.call(operation, function, _LAYER, (True, *arguments, None, status))
        workspace = _allocate.empty(operation, "x", x, (size,), "uint8", "workspace")
    _tensors.call(operation, function, _LAYER, (False, *arguments, workspace, status))
    return out


def expert_workspace_bytes(tokens: int, picks: int, width: int, inner_width: int) -> int:
    """All that `expert_layer` can use for so many tokens, on any device and with any weights.

    Any workspace that is enough for one token works: the tokens then go in several passes, each of
    which reads the weights.
    """
    return int(_native.function("expert_workspace_bytes")(tokens, picks, width, inner_width))


def _stored(name: str, matrices: object, scales: object) -> tuple[bool, object, object]:
    if not isinstance(matrices, PackedWeights):
        return False, matrices, scales
    if scales is not None:
        raise ValueError(f"expert_layer: {name}_scales is given; packed weights hold their own")
    return True, matrices._info, matrices.data


def _new_picks(name: str, logits: Any, picks: Any, dtype: str) -> Any:
    """Bad arguments give an empty tensor, and the native library then refuses them."""
    columns = picks if hasattr(picks, "__index__") and 1 <= picks <= _MOST_PICKS else 0
    rows = getattr(logits, "shape", ())[:1]
    return _allocate.empty("route_tokens", "logits", logits, (*rows, columns), dtype, name)
