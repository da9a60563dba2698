"""A decode step in plain PyTorch, against which the benchmark checks what it times."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.batch import Batch
from engine.cache import Cache
from engine.linear import Int4Linear, Linear
from engine.model import Model


def stored_weight(linear: Linear) -> Tensor:
    weight: Tensor = linear.packed.unpack() if isinstance(linear, Int4Linear) else linear.weight
    return weight.to(linear.device)


def decode_logits(model: Model, cache: Cache, batch: Batch, dtype: torch.dtype) -> Tensor:
    """For the benchmark's model: every layer is a copy of the first, with nothing that Llama 3
    lacks. The requests have one length, and their last slots in the cache are not read."""
    config, layer, length = model.config, model.layers[0], int(batch.kv_lens[0])
    products = (layer.qkv, layer.out, layer.gate_up, layer.down)
    qkv, out, gate_up, down = (stored_weight(linear).to(dtype).T for linear in products)
    pairs = torch.arange(0, config.head_dim, 2, dtype=torch.float64, device=model.device)
    angles = (length - 1) * config.rope.theta ** (-pairs / config.head_dim)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, (config.width,), weight.to(dtype), config.eps)

    def rotate(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def history(stored: Tensor, new: Tensor) -> Tensor:
        old = stored[batch.pages.long()].flatten(1, 2)[:, : length - 1]
        return torch.cat([old.to(dtype), new[:, None]], 1)

    x = model.embeddings[batch.tokens.long()].to(dtype)
    for stored in cache.layers:
        heads = (norm(x, layer.attention_norm) @ qkv).view(len(x), -1, config.head_dim)
        q, k, v = heads.split_with_sizes([config.query_heads, config.kv_heads, config.kv_heads], 1)
        groups = rotate(q).view(len(x), config.kv_heads, -1, config.head_dim)
        scores = torch.einsum("bhgd,bnhd->bhgn", groups, history(stored.k, rotate(k)))
        weights = (scores * config.head_dim**-0.5).softmax(-1)
        x = x + torch.einsum("bhgn,bnhd->bhgd", weights, history(stored.v, v)).flatten(1) @ out
        gate, up = (norm(x, layer.mlp_norm) @ gate_up).chunk(2, -1)
        x = x + (functional.silu(gate) * up) @ down
    return norm(x, model.last_norm) @ model.head.to(dtype).T
