"""Random 2:4 sparse layers of both kinds."""

from dataclasses import dataclass

import torch

from harness.checkpoints import random_layer
from pagewarp._packed import PackedWeights
from pagewarp._sparse import pack_sparse_fp8, pack_sparse_int4

FP8 = torch.float8_e4m3fn


def two_of_four(channels, depth, seed=0):
    """True at exactly two of each aligned four columns."""
    noise = torch.rand(channels, depth // 4, 4, generator=torch.Generator().manual_seed(seed))
    return (noise.argsort(-1) < 2).flatten(1)


def with_bitmask(dense, kept):
    """The kept values and the bitmask, as `sparse-24-bitmask` stores them."""
    values = dense.view(torch.uint8)[kept].view(len(dense), -1).view(FP8)
    bits = kept.unflatten(1, (-1, 8)).long() << torch.arange(8)
    return values, bits.sum(-1).to(torch.uint8)


def fp8_matrix(channels, depth, seed=0):
    """Normal values, and where they are kept. A tenth of those are zeros too."""
    generator = torch.Generator().manual_seed(seed + 1)
    kept = two_of_four(channels, depth, seed)
    values = torch.randn(channels, depth, generator=generator)
    values *= kept & (torch.rand(channels, depth, generator=generator) > 0.1)
    return values.to(FP8), kept


def pruned_layer(channels, depth, seed=0, **options):
    """A 4-bit layer. Some of the kept weights are zeros too."""
    layer = random_layer(channels, depth, seed=seed, **options)
    zeros = 8 if layer.zeros is None else layer.zeros[:, layer.groups]
    layer.codes = layer.codes.where(two_of_four(channels, depth, seed + 1), zeros)
    return layer


def pack_pruned(layer, format="gptq_v2"):
    arguments = layer.arguments(format)
    del arguments["bits"]
    return pack_sparse_int4(**arguments)


@dataclass
class SparseWeights:
    packed: PackedWeights
    exact: torch.Tensor  # float64


def sparse_weights(kind, channels, depth, seed=0, **options):
    """`kind` is "fp8" or "int4". The options are those of `random_layer`, for "int4"."""
    if kind == "int4":
        layer = pruned_layer(channels, depth, seed, **options)
        return SparseWeights(pack_pruned(layer), layer.exact())
    dense, _ = fp8_matrix(channels, depth, seed)
    scales = 0.25 + torch.rand(channels, 1, generator=torch.Generator().manual_seed(seed))
    return SparseWeights(pack_sparse_fp8(dense, scales), dense.double() * scales)
