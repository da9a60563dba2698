"""The forward pass. A layer is four products, two norms, RoPE, attention and a gate."""

from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import tqdm

import pagewarp
from engine.batch import Batch
from engine.cache import Cache, LayerCache
from engine.config import HEAD, Config
from engine.linear import LINEARS, Linear, Rows


class Layer:
    def __init__(
        self, config: Config, read: Callable[[str], Tensor], prefix: str, kind: type[Linear]
    ) -> None:
        def fused(*names: str) -> Linear:
            """Products of the same input become one."""
            weight = torch.cat([read(f"{prefix}.{name}.weight") for name in names])
            biases = [read(f"{prefix}.{name}.bias") for name in names if name in config.biased]
            return kind(weight, torch.cat(biases) if biases else None)

        self.config = config
        self.attention_norm = read(f"{prefix}.input_layernorm.weight")
        self.qkv = fused("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        if config.head_norms:
            self.q_norm = read(f"{prefix}.self_attn.q_norm.weight")
            self.k_norm = read(f"{prefix}.self_attn.k_norm.weight")
        self.out = fused("self_attn.o_proj")
        self.mlp_norm = read(f"{prefix}.post_attention_layernorm.weight")
        self.gate_up = fused("mlp.gate_proj", "mlp.up_proj")
        self.down = fused("mlp.down_proj")

    def attention(
        self, x: Rows, batch: Batch, cache: LayerCache, plan: pagewarp.AttentionPlan
    ) -> Tensor:
        config = self.config
        heads = self.qkv(x).view(len(batch.tokens), -1, config.head_dim)
        q, k, v = heads.split_with_sizes([config.query_heads, config.kv_heads, config.kv_heads], 1)
        if config.head_norms:
            pagewarp.norm(q, self.q_norm, eps=config.eps, out=q)
            pagewarp.norm(k, self.k_norm, eps=config.eps, out=k)

        # One kernel rotates q in place, and writes the rotated k and v to the cache.
        append = pagewarp.RopeCache(
            v,
            cache.k,
            cache.v,
            batch.slots,
            k_scale=cache.k_scale,
            v_scale=cache.v_scale,
            compute_scales=cache.k_scale is not None,
        )
        pagewarp.apply_rope(
            q, k, batch.positions, rope=config.rope, ramp=config.ramp, q_out=q, cache=append
        )
        attended = plan.run(
            q,
            cache.k,
            cache.v,
            causal=True,
            window_left=config.window_left,
            k_scale=cache.k_scale,
            v_scale=cache.v_scale,
        )
        return self.out(Rows(attended.flatten(1)))

    def mlp(self, x: Rows) -> Tensor:
        gated = self.down.new_input(len(x.values))
        pagewarp.gated_activation(self.gate_up(x), "silu", out=gated.values, scales=gated.scales)
        return self.down(gated)


class Model:
    """`weights` is a key of `LINEARS`. The embeddings and the output head stay in 16 bits."""

    def __init__(
        self, config: Config, tensors: dict[str, Tensor], device: str, weights: str
    ) -> None:
        def read(name: str) -> Tensor:
            return tensors[name].to(device, config.dtype)

        self.config, self.device = config, device
        self.embeddings = read("model.embed_tokens.weight")
        self.layers = [
            Layer(config, read, f"model.layers.{index}", LINEARS[weights])
            for index in tqdm(range(config.layers), "Loading layers", leave=False, disable=None)
        ]
        self.last_norm = read("model.norm.weight")
        # As in transformers, a head that is stored counts, even if the settings call it tied.
        self.head = read(HEAD) if HEAD in tensors else self.embeddings

    def forward(self, batch: Batch, cache: Cache, plan: pagewarp.AttentionPlan) -> Tensor:
        """Caches the batch's keys and values, and returns the head's input for each token.

        It only enqueues kernels, and never reads a tensor, so a CUDA graph can hold it."""
        table = pagewarp.BlockTable(batch.pages, batch.kv_lens)
        plan.schedule(batch.query_indptr, table, window_left=self.config.window_left)
        residual = self.embeddings.index_select(0, batch.tokens)

        def add_and_norm(update: Tensor | None, weight: Tensor, out: Rows) -> Rows:
            """One kernel adds to the residual, norms it, and writes what the next product reads."""
            x, sums = (residual, None) if update is None else (update, residual)
            eps = self.config.eps
            pagewarp.norm(x, weight, eps=eps, residual=sums, out=out.values, scales=out.scales)
            return out

        tokens, update = len(residual), None
        for layer, layer_cache in zip(self.layers, cache.layers, strict=True):
            x = add_and_norm(update, layer.attention_norm, layer.qkv.new_input(tokens))
            update = layer.attention(x, batch, layer_cache, plan)
            x = add_and_norm(update, layer.mlp_norm, layer.gate_up.new_input(tokens))
            update = layer.mlp(x)
        return add_and_norm(update, self.last_norm, Rows(torch.empty_like(residual))).values
