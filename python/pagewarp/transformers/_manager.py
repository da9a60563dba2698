"""Gets pagewarp past the lists of names in the manager of continuous batching.

Registering a name is not enough there. The manager swaps it for FlashAttention or refuses it, and
keeps block tables for FlashAttention alone. Models that use another name see no change.
"""

from __future__ import annotations

import functools
from typing import Any

from transformers.generation.continuous_batching import continuous_api, initialization
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pagewarp.transformers import _checks

NAME = "pagewarp"
# Older releases run continuous batching under a second name, for which they make no mask.
PAGED_NAME = f"paged|{NAME}" if "paged|sdpa" in ALL_ATTENTION_FUNCTIONS else NAME


def _is_ours(config: Any) -> bool:
    return config._attn_implementation in (NAME, PAGED_NAME)


def _keep_name(switch: Any) -> Any:
    @functools.wraps(switch)
    def wrapper(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_ours(model.config):
            switch(manager, model, *args, **kwargs)
            return
        _checks.require_half(model.dtype)  # An error in a step would only reach the log.
        if model.config._attn_implementation != PAGED_NAME:
            model.set_attn_implementation(PAGED_NAME)
            manager._original_attn_impl = NAME

    return wrapper


def _keep_block_tables(turn_off: Any) -> Any:
    @functools.wraps(turn_off)
    def wrapper(config: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_ours(config):
            turn_off(config, *args, **kwargs)

    return wrapper


def admit_pagewarp() -> None:
    for owner, name, wrap in (
        (continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_name),
        (initialization, "ensure_decode_fast_path_is_available", _keep_block_tables),
        (initialization, "ensure_block_table_is_available", _keep_block_tables),
    ):
        if hasattr(owner, name):
            setattr(owner, name, wrap(getattr(owner, name)))
