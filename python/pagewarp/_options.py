"""The options of an attention run, and their form on the way to bindings/options.cc."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from pagewarp import _native, _tensors, _variant
from pagewarp._tensors import Tensor
from pagewarp._variant import Variant

Layout = Literal["NHD", "HND"]


class Rope(NamedTuple):
    """Rotates the queries and the unrotated keys by their positions.

    Dim i pairs with dim i + head_dim / 2, and turns by theta^(-2i / head_dim) / scale radians for
    each position.
    """

    theta: float = 1e4
    scale: float = 1.0


class Positions(NamedTuple):
    """Moves requests along the sequence, for the causal test, the window, ALiBi and RoPE.

    All are int32. `first_query` and `first_key` are [requests]. `queries` is [tokens], and gives
    each query's own position instead of `first_query`. Without either, a request's last query
    stays at its last key.
    """

    first_query: Tensor | None = None
    first_key: Tensor | None = None
    queries: Tensor | None = None


class CustomMask(NamedTuple):
    """Each request's row-major [Lq, Lk] matrix, shared by all heads. True means visible.

    `data` is bool, or uint8 with eight entries to a byte, lowest bit first. `indptr` is int32 or
    int64 [requests + 1], and says where each request's elements of `data` start and end. A single
    request needs none, and its bool `data` may be [Lq, Lk].
    """

    data: Tensor
    indptr: Tensor | None = None


class TreeMask(NamedTuple):
    """Entry t of a query's row says whether it sees key Lk - Lq + t. It sees all earlier keys.

    `rows` is bool [tokens, at least max_query_len], or uint8 with rows of bits, lowest first.
    """

    rows: Tensor


class ItemMask(NamedTuple):
    """For scoring many items after one prefix.

    With p = i + Lk - Lq, a query inside the prefix is causal. A later one sees the prefix and the
    last `item_positions[request, p - prefix]` keys up to p. `prefix_lens` is int32 or uint32
    [requests], and `item_positions` is int32 or uint16 [requests, at least Lk - prefix].
    """

    prefix_lens: Tensor
    item_positions: Tensor


class BlockMask(NamedTuple):
    """Query i sees key j if `blocks[request, i // block_queries, j // block_keys]`.

    `blocks` is bool [requests or 1, query blocks, key blocks].
    """

    blocks: Tensor
    block_queries: int
    block_keys: int


Mask = CustomMask | TreeMask | ItemMask | BlockMask


class Options(TypedDict, total=False):
    """The keywords that every kind of run takes. `AttentionPlan.run` describes them."""

    causal: bool
    scale: float | None
    layout: Layout
    lse_base2: bool
    window_left: int | None
    soft_cap: float | None
    alibi: bool | Tensor
    sinks: Tensor | None
    rope: Rope | None
    positions: Positions | None
    mask: Mask | Sequence[Mask] | None
    q_scale: float | Tensor | None
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None
    out_scale: float | Tensor | None
    variant: Variant | None
    variant_args: Mapping[str, float | Tensor] | None


# Every call passes these three by position, as nearly every call gives one of them.
BASIC = ("causal", "scale", "layout")

_GROUPS = {"rope": Rope, "positions": Positions}
_MASKS = {
    CustomMask: "custom_mask",
    TreeMask: "tree_mask",
    ItemMask: "item_mask",
    BlockMask: "block_mask",
}
_FIELD_NAMES: dict[type, tuple[str, ...]] = {
    kind: tuple(f"{prefix}.{field}" for field in kind._fields)  # type: ignore[attr-defined]
    for kind, prefix in (*_MASKS.items(), *((kind, name) for name, kind in _GROUPS.items()))
}
_PLAIN = frozenset(Options.__annotations__) - {*BASIC, *_GROUPS, "mask", "variant", "variant_args"}


def call(
    operation: str,
    function: _native.Function,
    names: Sequence[str],
    values: Sequence[object],
    options: Mapping[str, Any],
) -> Any:
    """Calls a native function that ends by reading `RunOptions`.

    `names` and `values` are as for `_tensors.call`, and end with those of `BASIC`. `options` has
    the caller's other keywords.
    """
    flat = options if _PLAIN.issuperset(options) else _flatten(operation, options)
    arguments = (*values, ",".join(flat), *flat.values())
    try:
        return function(*arguments)
    except Exception as error:
        names = (*names, "options", *flat)
        return _tensors.call_again(operation, function, names, arguments, error)


def _flatten(operation: str, options: Mapping[str, Any]) -> dict[str, object]:
    """Gives each field of an option a name of its own, such as "rope.theta"."""
    flat: dict[str, object] = {}
    for name, value in options.items():
        if name in _PLAIN:
            flat[name] = value
        elif name not in Options.__annotations__:
            raise TypeError(f"{operation}: {name} is not an argument that it takes")
        elif value is None:
            continue
        elif name in _GROUPS:
            _add_fields(flat, _checked_group(operation, name, value))
        elif name == "mask":
            for mask in _checked_masks(operation, value):
                _add_fields(flat, mask)
        else:
            flat |= _variant.flatten(operation, options.get("variant"), options.get("variant_args"))
    return flat


def _add_fields(flat: dict[str, object], option: Any) -> None:
    flat.update(zip(_FIELD_NAMES[type(option)], option, strict=True))


def _checked_group(operation: str, name: str, value: object) -> object:
    if type(value) is not _GROUPS[name]:
        raise TypeError(
            f"{operation}: {name} is of type {type(value).__name__}; "
            f"it must be {_GROUPS[name].__name__}, or None"
        )
    return value


def _checked_masks(operation: str, value: Any) -> Sequence[object]:
    masks = value if type(value) in (list, tuple) else (value,)
    kinds = [type(mask) for mask in masks]
    for kind in kinds:
        if kind not in _MASKS:
            raise TypeError(
                f"{operation}: a mask is of type {kind.__name__}; "
                "it must be CustomMask, TreeMask, ItemMask or BlockMask"
            )
        if kinds.count(kind) > 1:
            raise ValueError(
                f"{operation}: mask has {kinds.count(kind)} of {kind.__name__}; "
                "it may have one of each kind"
            )
    return masks
