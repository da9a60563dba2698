"""The shape of a Llama-family model, from its `config.json`."""

from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import pagewarp
from engine import EngineError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "llama3")
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    inner_width: int
    query_heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    dtype: torch.dtype = torch.bfloat16
    eps: float = 1e-5
    rope: pagewarp.Rope = field(default_factory=pagewarp.Rope)
    ramp: pagewarp.RopeRamp | None = None
    window_left: int | None = None
    tied_head: bool = False
    head_norms: bool = False
    biased: tuple[str, ...] = ()  # The products that have a bias.

    def shapes(self, *, with_head: bool = False) -> dict[str, tuple[int, ...]]:
        """Every tensor that the model needs, by its name in a checkpoint."""
        queries, keys = self.query_heads * self.head_dim, self.kv_heads * self.head_dim
        products = {
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "mlp.gate_proj": (self.inner_width, self.width),
            "mlp.up_proj": (self.inner_width, self.width),
            "mlp.down_proj": (self.width, self.inner_width),
        }
        norms = {"input_layernorm": self.width, "post_attention_layernorm": self.width}
        if self.head_norms:
            norms |= {"self_attn.q_norm": self.head_dim, "self_attn.k_norm": self.head_dim}

        layer: dict[str, tuple[int, ...]] = {f"{name}.weight": products[name] for name in products}
        layer |= {f"{name}.bias": products[name][:1] for name in self.biased}
        layer |= {f"{name}.weight": (norms[name],) for name in norms}
        shapes = {f"model.layers.{i}.{n}": layer[n] for i in range(self.layers) for n in layer}
        shapes["model.embed_tokens.weight"] = (self.vocabulary, self.width)
        shapes["model.norm.weight"] = (self.width,)
        if with_head or not self.tied_head:
            shapes[HEAD] = (self.vocabulary, self.width)
        return shapes


def parse_config(stored: dict[str, Any]) -> Config:
    """Refuses a model that the engine would run wrongly."""
    family = stored.get("model_type")
    _require("model_type", family, FAMILIES)
    for architecture in stored.get("architectures") or ():
        _require("the architecture", architecture, (f"{str(family).title()}ForCausalLM",))
    if stored.get("quantization_config") or stored.get("quantization"):
        raise EngineError("the checkpoint is already quantised; give its original, and --weights")
    try:  # transformers knows each family's defaults, and the settings' older names.
        given = transformers.AutoConfig.for_model(**stored).to_dict()
    except Exception as error:
        raise EngineError(f"config.json is not valid: {' '.join(str(error).split())}") from error

    angles = given["rope_parameters"]
    _require("the RoPE type", angles["rope_type"], ROPE_TYPES)
    _require("partial_rotary_factor", angles.get("partial_rotary_factor", 1), (1,))
    _require("hidden_act", given["hidden_act"], ("silu", "swish"))
    _require("use_sliding_window", bool(given.get("use_sliding_window")), (False,))
    _require("is_causal", given.get("is_causal", True), (True,))
    if family == "mistral":  # Ministral goes by this name too, and has a window on some layers.
        for kind in given.get("layer_types") or ():
            _require("one of layer_types", kind, ("sliding_attention",))

    def count(name: str) -> int:
        if not (isinstance(value := given.get(name), int) and value > 0):
            raise EngineError(f"{name} is {value}; it must be a positive integer")
        return value

    width, query_heads = count("hidden_size"), count("num_attention_heads")
    windowed = family == "mistral" and given["sliding_window"] is not None
    scale = 1.0 if angles["rope_type"] == "default" else angles["factor"]
    ramp = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    config = Config(
        layers=count("num_hidden_layers"),
        width=width,
        inner_width=count("intermediate_size"),
        query_heads=query_heads,
        kv_heads=count("num_key_value_heads"),
        head_dim=count("head_dim") if given.get("head_dim") else width // query_heads,
        vocabulary=count("vocab_size"),
        context=count("max_position_embeddings"),
        dtype=torch.float16 if given.get("dtype") == "float16" else torch.bfloat16,
        eps=given["rms_norm_eps"],
        rope=pagewarp.Rope(angles["rope_theta"], scale),
        ramp=pagewarp.RopeRamp(*map(angles.get, ramp)) if angles["rope_type"] == "llama3" else None,
        window_left=count("sliding_window") - 1 if windowed else None,
        tied_head=given["tie_word_embeddings"],
        head_norms=family == "qwen3",
        biased=_biased(given),
    )
    _check_limits(config)
    return config


def _require(name: str, value: object, known: tuple[object, ...]) -> None:
    if value not in known:
        raise EngineError(f"{name} is {value}; the engine runs only {', '.join(map(str, known))}")


def _biased(given: dict[str, Any]) -> tuple[str, ...]:
    family, biased = given["model_type"], []
    if family == "qwen2":
        biased += [f"self_attn.{name}_proj" for name in "qkv"]
    if family in ("llama", "qwen3") and given["attention_bias"]:
        biased += [f"self_attn.{name}_proj" for name in "qkvo"]
    if family == "llama" and given["mlp_bias"]:
        biased += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    return tuple(biased)


def _check_limits(config: Config) -> None:
    """Asks the library, which knows its own."""
    try:
        pagewarp.attention_workspace_size(
            query_heads=config.query_heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            dtype=config.dtype,
            max_query_tokens=1,
            device="cpu",
        )
        q, positions = torch.zeros(1, 1, config.head_dim), torch.tensor([0])
        pagewarp.apply_rope(q, None, positions, rope=config.rope, ramp=config.ramp)
    except (TypeError, ValueError) as error:
        raise EngineError(f"pagewarp cannot run this model: {error}") from error
