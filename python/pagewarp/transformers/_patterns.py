"""The mask function: finds the structure in the predicate that transformers describes a mask by."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from transformers import masking_utils

from pagewarp.transformers import _requests
from pagewarp.transformers._batch import Batch
from pagewarp.transformers._mask import Mask
from pagewarp.transformers._tracing import may_wait, uncompiled


def _code(factory: str, arguments: int, *captured: str) -> object:
    """The code that all of a factory's closures share, if this release has it with those variables.

    Otherwise it matches no predicate, and the mask is built in full.
    """
    try:
        code = getattr(masking_utils, factory)(*[1] * arguments).__code__
    except (AttributeError, TypeError):
        return object()
    return code if set(code.co_freevars) == set(captured) else object()


_ALL_OF = _code("and_masks", 0, "mask_functions")
_WINDOW = _code("sliding_window_overlay", 1, "sliding_window")
_PACKED = _code("packed_sequence_mask_function", 1, "packed_sequence_mask")
_BY_POSITION = _code("remap_positions_for_packed_sequence", 2, "mask_function", "position_ids")


@dataclass
class _Pattern:
    causal: bool = False
    window: int | None = None
    sequence_ids: torch.Tensor | None = None
    by_position: bool = False


def _captured(predicate: Any, name: str) -> Any:
    return predicate.__closure__[predicate.__code__.co_freevars.index(name)].cell_contents


def _read(predicate: Any, pattern: _Pattern) -> bool:
    """Adds a predicate's terms to `pattern`, and returns whether it knows them all."""
    if predicate is masking_utils.causal_mask_function:
        pattern.causal = True
        return True
    if predicate is masking_utils.bidirectional_mask_function:
        return True
    code = getattr(predicate, "__code__", None)
    if code is _ALL_OF:
        return all(_read(term, pattern) for term in _captured(predicate, "mask_functions"))
    if code is _BY_POSITION:
        pattern.by_position = True
        return _read(_captured(predicate, "mask_function"), pattern)
    if code is _WINDOW and pattern.window is None:
        pattern.window = _captured(predicate, "sliding_window")
        return isinstance(pattern.window, int) and pattern.window > 0
    if code is _PACKED and pattern.sequence_ids is None:
        pattern.sequence_ids = _captured(predicate, "packed_sequence_mask")
        return True
    return False


def _real_keys(arguments: dict[str, Any]) -> torch.Tensor | None:
    """bool [rows, keys], or None if no key is padding."""
    padding, keys, first = (arguments[x] for x in ("attention_mask", "kv_length", "kv_offset"))
    if padding is None:
        return None
    real = padding[:, first : first + keys].bool()
    real = torch.nn.functional.pad(real, (0, keys - real.shape[1]))  # A static cache is longer.
    return real.expand(arguments["batch_size"], keys)


def _structured(arguments: dict[str, Any], real: torch.Tensor | None) -> Batch | None:
    pattern = _Pattern()
    if not _read(arguments["mask_function"], pattern) or (pattern.window and not pattern.causal):
        return None
    rows, queries, keys = (arguments[x] for x in ("batch_size", "q_length", "kv_length"))
    first_query = arguments["q_offset"] - arguments["kv_offset"]
    if pattern.sequence_ids is not None:
        # Within a sequence, positions are as far apart as indices, so either gives the same mask.
        if real is not None or pattern.sequence_ids.shape != (rows, keys) or queries != keys:
            return None
        batch = _requests.packed(pattern.sequence_ids)._replace(causal=pattern.causal)
    elif pattern.by_position:
        return None
    else:
        batch = _requests.whole_rows(rows, queries, keys, torch.device(arguments["device"]))
        if real is not None:
            batch = _requests.without_padding(batch, real)
        if pattern.causal:
            batch = _requests.causal_from(batch, first_query, queries)
    return batch._replace(window_left=pattern.window - 1) if pattern.window else batch


def _build(arguments: dict[str, Any]) -> Mask:
    real = _real_keys(arguments)
    if real is not None and may_wait(real.device) and real.all():
        real = None
    if (batch := _structured(arguments, real)) is not None:
        return Mask(batch, real is None, arguments)
    visible: Any = masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False)  # Never None.
    rows, _, queries, keys = visible.shape
    return Mask(_requests.dense(visible, rows, queries, keys), False, arguments)


_build_from_closures = uncompiled(_build)  # torch.compile cannot read the cells of a closure.


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | Mask | None = None,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Mask:
    if isinstance(attention_mask, Mask):  # With a static cache, `generate` has made it already.
        return attention_mask
    if isinstance(q_offset, torch.Tensor):
        q_offset = q_offset.clone()  # A static cache counts on in place.
    arguments = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "device": device,
        "dtype": kwargs.get("dtype", torch.float32),
        "use_vmap": kwargs.get("use_vmap", False),
    }
    is_causal = mask_function is masking_utils.causal_mask_function
    if is_causal or mask_function is masking_utils.bidirectional_mask_function:
        return _build(arguments)
    return _build_from_closures(arguments)
