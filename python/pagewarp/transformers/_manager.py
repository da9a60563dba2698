"""Gets pagewarp past the lists of names in the manager of continuous batching.

Registering a name is not enough there. The manager swaps it for FlashAttention or refuses it, and
keeps block tables for FlashAttention alone. Models that use another name see no change.
The functions that decide this are private, so any release may lack them.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pagewarp.transformers import _checks

NAME = "pagewarp"
# Older releases run continuous batching under a second name, for which they make no mask.
PAGED_NAME = f"paged|{NAME}" if "paged|sdpa" in ALL_ATTENTION_FUNCTIONS else NAME

_MANAGER = "transformers:ContinuousBatchingManager"
_SETTINGS = "transformers.generation.continuous_batching.initialization:"


def _is_ours(config: Any) -> bool:
    return config._attn_implementation in (NAME, PAGED_NAME)


def _keep_name(switch: Any) -> Any:
    def wrapper(manager: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(model.config):
            return switch(manager, model, *args, **kwargs)
        _checks.require_half(model.dtype)  # An error in a step would only reach the log.
        if model.config._attn_implementation != PAGED_NAME:
            model.set_attn_implementation(PAGED_NAME)
            manager._original_attn_impl = NAME
        return None

    return wrapper


def _keep_block_tables(turn_off: Any) -> Any:
    def wrapper(config: Any, *args: Any, **kwargs: Any) -> Any:
        return None if _is_ours(config) else turn_off(config, *args, **kwargs)

    return wrapper


def _refuse(start: Any) -> Any:
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(model.config):
            _checks.refuse_release()
        return start(model, *args, **kwargs)

    return wrapper


def _wrap(path: str, name: str, parameters: list[str], wrap: Callable[[Any], Any]) -> bool:
    """Returns whether this release has that function, with those as its first parameters."""
    try:
        owner = pkgutil.resolve_name(path)
        function = getattr(owner, name)
    except (ImportError, AttributeError):
        return False
    if list(inspect.signature(function).parameters)[: len(parameters)] != parameters:
        return False
    setattr(owner, name, functools.wraps(function)(wrap(function)))
    return True


def admit_pagewarp() -> None:
    if not _wrap(_MANAGER, "switch_to_cb_friendly_attn", ["self", "model"], _keep_name):
        _wrap("transformers:GenerationMixin", "init_continuous_batching", ["self"], _refuse)
    # Without these, every step gathers its keys, which is only slower.
    for name in ("ensure_decode_fast_path_is_available", "ensure_block_table_is_available"):
        _wrap(_SETTINGS, name, ["config"], _keep_block_tables)
