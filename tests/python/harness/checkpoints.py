"""Random quantized layers, and their tensors as each checkpoint format stores them."""

from dataclasses import dataclass

import torch

from pagewarp._packed import pack_weights

FORMATS = ("gptq", "gptq_v2", "awq", "compressed-tensors")


def words(codes, bits, order=None):
    """Packs the last axis into int32, first code lowest."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))
    if order is not None:
        fields = fields[..., order]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


@dataclass
class Layer:
    bits: int
    group_size: int | None
    codes: torch.Tensor  # [..., channels, depth]
    scales: torch.Tensor  # [..., channels, groups]
    zeros: torch.Tensor | None
    groups: torch.Tensor  # [depth]
    act_order: bool

    def exact(self):
        """The weights, rounded once to the type of the scales, in float64."""
        zeros = 1 << (self.bits - 1) if self.zeros is None else self.zeros[..., self.groups]
        weights = (self.codes - zeros) * self.scales.double()[..., self.groups]
        return weights.to(self.scales.dtype).double()

    def arguments(self, format="gptq_v2"):
        """The keywords of `pack_weights`."""
        order = [0, 2, 4, 6, 1, 3, 5, 7] if format == "awq" else None
        tensors = {"scales": self.scales.mT}
        tensors["weights"] = (
            words(self.codes.mT, self.bits, order) if order else words(self.codes, self.bits).mT
        )
        if self.zeros is not None:
            tensors["zeros"] = words(self.zeros.mT - int(format == "gptq"), self.bits, order)
        turned = format == "compressed-tensors"
        tensors = {name: (t.mT if turned else t).contiguous() for name, t in tensors.items()}
        if self.act_order:
            tensors["group_index"] = self.groups.int().expand(*self.codes.shape[:-2], -1)
        return tensors | {"format": format, "bits": self.bits, "group_size": self.group_size}

    def pack(self, format="gptq_v2"):
        return pack_weights(**self.arguments(format))


def random_layer(
    *shape, bits=4, group_size=128, dtype=torch.bfloat16, zeros=False, shards=0, seed=0
):
    """`shape` is any experts, channels and depth. With `shards` it has act-order, and is one of so
    many shards along the depth. The weights are of about the size of 1."""
    generator = torch.Generator().manual_seed(seed)
    depth = shape[-1]
    whole = depth * max(shards, 1)
    groups = torch.arange(whole) // (group_size or whole)
    terms = (*shape[:-1], int(groups[-1]) + 1)
    if shards:
        groups = groups[torch.randperm(whole, generator=generator)[:depth]]
    codes = torch.randint(1 << bits, shape, generator=generator)
    scales = (torch.rand(terms, generator=generator) + 0.25) * 4 / (1 << bits)
    points = torch.randint(1, 1 << bits, terms, generator=generator) if zeros else None
    return Layer(bits, group_size, codes, scales.to(dtype), points, groups, shards > 0)


def placed(target, weights):
    """The same weights on a target."""
    return weights._with_data(target.put(weights.data))
