"""Importing this makes `attn_implementation="pagewarp"` available in Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from pagewarp.transformers import _forward, _manager, _patterns

__all__: list[str] = []

AttentionInterface.register(_manager.NAME, _forward.attention)
AttentionMaskInterface.register(_manager.NAME, _patterns.make_mask)
if _manager.PAGED_NAME != _manager.NAME:
    AttentionInterface.register(_manager.PAGED_NAME, _forward.paged_attention)
_manager.admit_pagewarp()
