"""The kernels of a model's layers other than attention, from its Hugging Face config."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from pagewarp import _product_kernels as products
from pagewarp._compile import Kernel
from pagewarp._layer_kernels import layer_kernels, rope_kernels
from pagewarp._model_config import HIDDEN_SIZE, Model, count, flag, required_count
from pagewarp._product_kernels import Weights
from pagewarp._sampling_kernels import draft_kernels, score_kernels
from pagewarp._text_files import shown

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_INNER = ("intermediate_size",)
_SCORINGS = ("softmax", "sigmoid", "identity")
_RECORD_DEPTH = 128
_Activation = Literal["silu", "gelu", "gelu_tanh"]
_ACTIVATIONS: dict[str, _Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Rank(NamedTuple):
    """One of `ranks` tensor-parallel GPUs. The model's heads are already its share."""

    model: Model
    ranks: int
    dtype: str

    @property
    def config(self) -> dict[str, Any]:
        return self.model.config or {}

    @property
    def width(self) -> int:
        return required_count(self.config, HIDDEN_SIZE)

    def share(self, keys: tuple[str, ...]) -> int:
        whole = required_count(self.config, keys)
        if whole % self.ranks:
            raise ValueError(f"{keys[0]} is {whole}; --tensor-parallel-size must divide it")
        return whole // self.ranks


def default_operations(model: Model) -> list[str]:
    config = model.config or {}
    needed = {
        "layers": config.get("intermediate_size"),
        "sampling": config.get("vocab_size"),
        "products": config.get("quantization_config"),
        "experts": any(map(config.get, _EXPERTS)),
    }
    return [name for name, is_needed in needed.items() if is_needed]


def _layers(arch: int, rank: Rank) -> Iterator[Kernel]:
    config, dtype, head_dim = rank.config, rank.dtype, rank.model.head_dim
    is_rms = "rms_norm_eps" in config
    norm: Literal["rms", "layer"] = "rms" if is_rms else "layer"
    for residual in (False, True):
        yield from layer_kernels(
            arch, norm, dtype, rank.width, residual=residual, weights=1 if is_rms else 2
        )
    latents = [count(config, (key,)) for key in ("q_lora_rank", "kv_lora_rank")]
    for width in filter(None, latents if any(latents) else [head_dim if is_rms else None]):
        yield from layer_kernels(arch, "rms", dtype, width, weights=1)
    yield from _rope(arch, rank)
    yield from layer_kernels(arch, _activation(config), dtype, rank.share(_INNER))


def _rope(arch: int, rank: Rank) -> Iterator[Kernel]:
    """An engine picks the table, and whether the same kernel writes the cache."""
    config, dtype = rank.config, rank.dtype
    latent_part = count(config, ("qk_rope_head_dim",))
    head_dim = latent_part or rank.model.head_dim
    rotary_dim = _rotary_dim(config, head_dim)
    for table in (None, "float32", dtype):
        for value_dim in [None] if latent_part else [None, rank.model.value_dim or head_dim]:
            yield from rope_kernels(
                arch,
                dtype,
                head_dim,
                rotary_dim=rotary_dim,
                interleaved=flag(config, "rope_interleave", bool(latent_part)),
                cos_sin_dtype=table,
                value_dim=value_dim,
            )


def _rotary_dim(config: dict[str, Any], head_dim: int) -> int:
    """As in Transformers, a value in `rope_parameters` comes first. GPT-NeoX has its own name."""
    key, nested = "partial_rotary_factor", config.get("rope_parameters")
    fraction = (isinstance(nested, dict) and nested.get(key)) or config.get(key)
    if not fraction:
        key, fraction = "rotary_pct", config.get("rotary_pct") or 1
    if not isinstance(fraction, int | float) or not 0 < fraction <= 1:
        raise ValueError(f"{key} is {shown(fraction)}; it must be in (0, 1]")
    if (rotary_dim := int(head_dim * fraction)) == 0:
        raise ValueError(f"{key} is {fraction}, which leaves no channel to rotate")
    return rotary_dim


def _sampling(arch: int, rank: Rank) -> Iterator[Kernel]:
    for dtype, kind in ((rank.dtype, "logits"), ("float32", "logits"), ("float32", "probs")):
        yield from score_kernels(arch, dtype, kind)
    yield from draft_kernels(arch, "float32")


def _products(arch: int, rank: Rank) -> Iterator[Kernel]:
    """Q, K and V are one matrix, and so are the gate and the rows that it multiplies."""
    model, width, weights = rank.model, rank.width, _weights(rank.config)
    if weights.kind == "plain":
        raise ValueError("quantization_config is missing")
    value_dim, inner = model.value_dim or model.head_dim, rank.share(_INNER)
    qkv = (model.query_heads + model.kv_heads) * model.head_dim + model.kv_heads * value_dim
    matrices = (
        (qkv, width),
        (width, model.query_heads * value_dim),
        (2 * inner, width),
        (width, inner),
    )
    for channels, depth in matrices:
        yield from products.product_kernels(arch, weights, rank.dtype, channels, depth)
        yield from products.quantizer_kernels(arch, weights, rank.dtype, depth)


def _experts(arch: int, rank: Rank) -> Iterator[Kernel]:
    config = rank.config
    experts, groups = required_count(config, _EXPERTS), count(config, ("n_group",)) or 1
    scoring = _choice("scoring_func", config.get("scoring_func", "softmax"), _SCORINGS)
    biased = config.get("topk_method") == "noaux_tc"
    for dtype in (rank.dtype, "float32"):
        yield from products.routing_kernels(arch, dtype, experts, scoring, groups, biased)
    shape = (experts, rank.width, rank.share(("moe_intermediate_size", *_INNER)))
    yield from products.expert_kernels(
        arch, _weights(config), rank.dtype, _activation(config), shape
    )


def _activation(config: dict[str, Any]) -> _Activation:
    name = config.get("hidden_activation") or config.get("hidden_act") or "silu"
    return _ACTIVATIONS[_choice("hidden_act", name, tuple(_ACTIVATIONS))]


def _choice(key: str, value: object, names: tuple[str, ...]) -> str:
    if value not in names:
        found = ascii(value[:60]) if isinstance(value, str) else shown(value)
        raise ValueError(f"{key} is {found}; it must be one of {', '.join(names)}")
    return str(value)


def _weights(config: dict[str, Any]) -> Weights:
    """A pattern's keys are the settings that a format requires."""
    match config.get("quantization_config"):
        case None:
            return Weights("plain")
        case {"quant_method": "fp8", "weight_block_size": [128, 128]}:
            return Weights("fp8block")
        case {"quant_method": "fp8"} as given if not given.get("weight_block_size"):
            return Weights("fp8")
        case {"quant_method": "gptq", "bits": 4 | 8 as bits} as given:
            return _packed(bits, given, not flag(given, "sym", True), flag(given, "desc_act"))
        case {"quant_method": "awq", "bits": 4} as given:
            return _packed(4, given, flag(given, "zero_point", True), False)
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)} if groups:
            return _compressed(next(iter(groups.values())))
    raise ValueError(
        "quantization_config must be of FP8, GPTQ, AWQ or compressed-tensors, in 4 or 8 bits"
    )


def _compressed(scheme: object) -> Weights:
    match scheme:
        case {"weights": {"type": "float", "num_bits": 8} as given}:
            return Weights("fp8block" if given.get("strategy") == "block" else "fp8")
        case {"weights": {"type": "int", "num_bits": 8}, "input_activations": {"num_bits": 8}}:
            return Weights("w8a8")
        case {"weights": {"type": "int", "num_bits": 4 | 8 as bits} as given}:
            zero_points = not flag(given, "symmetric", True)
            return _packed(bits, given, zero_points, given.get("actorder") in ("group", "dynamic"))
    raise ValueError("config_groups must have weights of FP8, or of 4-bit or 8-bit integers")


def _packed(bits: int, given: dict[str, Any], zero_points: bool, act_order: bool) -> Weights:
    size = None if given.get("group_size") == -1 else count(given, ("group_size",))
    group = math.gcd(size or _RECORD_DEPTH, _RECORD_DEPTH)
    return Weights(f"int{bits}", group, zero_points, act_order and size is not None)


OPERATIONS: dict[str, Callable[[int, Rank], Iterable[Kernel]]] = {
    "layers": _layers,
    "sampling": _sampling,
    "products": _products,
    "experts": _experts,
}
