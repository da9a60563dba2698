"""Seeded ways to corrupt a tensor."""

import math

import torch

_FLOATS = (math.nan, math.inf, -math.inf, 0.0, -0.0, -1.0, 1.0, 2.0, 1e-45, 1e-30, 3e38, -3e38)


def noise(rng, count):
    return torch.frombuffer(bytearray(rng.randbytes(count)), dtype=torch.uint8)


def pattern(rng):
    """Bytes to repeat over a region: a fill, small integers, or noise."""
    if rng.random() < 0.5:
        return noise(rng, 1024)
    word = rng.choice([0, 1, 3, -1, 0x01010101, 0x7F7F7F7F, 2**31 - 1, -(2**31)])
    return torch.tensor([word], dtype=torch.int32).view(torch.uint8)


def _edges(dtype, limit):
    if dtype.is_floating_point:
        return _FLOATS
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    edges = [-2, -1, 0, limit - 1, limit, limit + 1, least, least + 1, most - 1, most]
    edges += [2**16, 2**24, 2**27, 2**30 - 1, 2**30, 2**30 + 1, -(2**30)]
    if dtype == torch.int64:  # The last two look sound if they are cut to 32 bits.
        edges += [2**31 - 1, 2**31, -(2**31), 2**32 + 1, 1 - 2**32]
    return edges


def damaged(rng, tensor, limit):
    """A corrupt copy. For integers, `limit` is one past the largest sound value."""
    result = tensor.clone()
    flat, edges = result.view(-1), _edges(tensor.dtype, limit)
    few = rng.sample(range(len(flat)), min(len(flat), rng.randint(1, 3)))
    random_bits = noise(rng, flat.nbytes).view(flat.dtype)
    match rng.choice(["edges"] * 4 + ["near"] * 3 + ["step", "bits", "descend", "fill", "noise"]):
        case "edges":
            for entry in few:
                flat[entry] = rng.choice(edges)
        case "near":
            for entry in few:
                whole = not flat.is_floating_point()
                flat[entry] = rng.randint(-2, limit + 2) if whole else rng.uniform(-0.5, 1.5)
        case "step":
            flat[few] += rng.choice([-1, 1])
        case "bits":
            flat[few] = random_bits[few]
        case "descend":
            flat.copy_(flat.sort(descending=True).values)
        case "fill":
            flat[few[0] if rng.random() < 0.5 else 0 :] = rng.choice(edges)
        case "noise":
            flat.copy_(random_bits)
    return result
