"""Reads the attention shapes of one tensor-parallel rank from a Hugging Face `config.json`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

from pagewarp import _text_files
from pagewarp._deepseek_kernels import INDEXER_HEADS

_MAX_MIB = 16
_MAX_COUNT = 2**31 - 1
_MLA_LATENT_DIM, _INDEXER_DIM = 512, 128
_COMMENT_LINE = re.compile(r"^[ \t]*(?:#|//).*", re.MULTILINE)  # No JSON string spans lines.

# Each setting's current name comes first, then those of GPT-2, Falcon, ChatGLM and MPT.
_QUERY_HEADS = ("num_attention_heads", "n_head", "n_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
_HEAD_DIM = ("qk_head_dim", "head_dim", "kv_channels")
HIDDEN_SIZE = ("hidden_size", "n_embd", "d_model")


class Model(NamedTuple):
    query_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None = None
    dtype: str | None = None
    features: tuple[str, ...] = ()
    operations: tuple[str, ...] = ("attention",)
    indexer_heads: int | None = None
    config: dict[str, Any] | None = None
    """All the language model's settings, for the operations other than attention."""


def read_model(path: Path) -> Model:
    """The language model that `path`, or the `config.json` in that folder, describes."""
    if path.is_dir():
        path /= "config.json"
    text = _text_files.read_text("--config", path, _MAX_MIB)
    try:
        return _model_of(_text_files.parse_json(_COMMENT_LINE.sub("", text)))
    except ValueError as error:
        raise _text_files.refusal("--config", path, error) from None


def shard(model: Model, ranks: int) -> Model:
    """One rank's share. With more ranks than KV heads, each rank has a copy of one."""
    if model.query_heads % ranks or (model.kv_heads % ranks and ranks % model.kv_heads):
        raise ValueError(
            f"--tensor-parallel-size is {ranks}; it must divide the {model.query_heads} query "
            f"heads, and divide or be a multiple of the {model.kv_heads} KV heads"
        )
    kv_heads = model.kv_heads // ranks if model.kv_heads % ranks == 0 else 1
    return model._replace(query_heads=model.query_heads // ranks, kv_heads=kv_heads)


def _model_of(outer: object) -> Model:
    if not isinstance(outer, dict):
        raise ValueError("it must hold a JSON object")
    nested = outer.get("text_config")
    config = nested if isinstance(nested, dict) else outer
    query_heads = required_count(config, _QUERY_HEADS)
    dtypes = (source.get(key) for source in (config, outer) for key in ("dtype", "torch_dtype"))
    return Model(
        query_heads=query_heads,
        kv_heads=_kv_heads(config, query_heads),
        head_dim=_head_dim(config, query_heads),
        value_dim=count(config, ("v_head_dim",)),
        dtype=next((dtype for dtype in dtypes if isinstance(dtype, str)), None),
        features=_features(config),
        operations=_operations(config),
        indexer_heads=count(config, ("index_n_heads",)),
        config={"quantization_config": outer.get("quantization_config")} | config,
    )


def _kv_heads(config: dict[str, Any], query_heads: int) -> int:
    if config.get("kv_lora_rank"):  # A latent cache expands to one KV head for each query head.
        return query_heads
    if flag(config, "multi_query") and not flag(config, "new_decoder_architecture"):
        return 1
    return count(config, _KV_HEADS) or query_heads


def _head_dim(config: dict[str, Any], query_heads: int) -> int:
    # In a model with a latent cache, `head_dim` may be only the rotated part.
    if config.get("kv_lora_rank") or config.get("qk_nope_head_dim"):
        parts = ("qk_nope_head_dim", "qk_rope_head_dim")
        return sum(required_count(config, (part,)) for part in parts)
    return count(config, _HEAD_DIM) or required_count(config, HIDDEN_SIZE) // query_heads


def _operations(config: dict[str, Any]) -> tuple[str, ...]:
    """A model with a latent cache still prefills in the expanded form."""
    if not config.get("kv_lora_rank") or count(config, ("kv_lora_rank",)) != _MLA_LATENT_DIM:
        return ("attention",)
    dense = ("attention", "mla", "append_mla")
    if not config.get("index_n_heads"):
        return dense
    indexer = config["index_n_heads"], config.get("index_head_dim", _INDEXER_DIM)
    has_kernels = indexer in [(heads, _INDEXER_DIM) for heads in INDEXER_HEADS]
    return (*dense, "sparse_mla", "indexer" if has_kernels else "top_k")


def _features(config: dict[str, Any]) -> tuple[str, ...]:
    # MPT nests its flag, and BLOOM has ALiBi without one.
    nested = config.get("attn_config")
    used = {
        "soft_cap": config.get("attn_logit_softcapping"),
        "alibi": flag(config, "alibi")
        or (isinstance(nested, dict) and flag(nested, "alibi"))
        or config.get("model_type") == "bloom",
    }
    return tuple(name for name, value in used.items() if value)


def flag(config: dict[str, Any], key: str, default: bool = False) -> bool:
    """A string is refused, because "false" would count as true."""
    value = config.get(key, default)
    if value not in (True, False, None):
        raise ValueError(f"{key} is {_text_files.shown(value)}; it must be true or false")
    return bool(value)


def count(config: dict[str, Any], keys: tuple[str, ...]) -> int | None:
    for key in keys:
        value = config.get(key)
        if value is None:
            continue
        if type(value) is not int or not 1 <= value <= _MAX_COUNT:
            raise ValueError(
                f"{key} is {_text_files.shown(value)}; it must be a positive integer under 2^31"
            )
        return value
    return None


def required_count(config: dict[str, Any], keys: tuple[str, ...]) -> int:
    value = count(config, keys)
    if value is None:
        raise ValueError(f"{keys[0]} is missing")
    return value
