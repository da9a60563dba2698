"""Rotary embeddings in float64."""

import math

import torch

SLACK = 1e-5  # For normal data, whose sines and cosines are within about 1e-6.


def exact_angles(positions, rotary_dim, rope=None, ramp=None):
    """[tokens, rotary_dim]: cosines, then sines."""
    theta, scale = rope or (1e4, 1)
    radians = theta ** (-torch.arange(0, rotary_dim, 2).double() / rotary_dim)
    kept = 0
    if ramp:
        low, high, context = ramp
        kept = ((radians * context / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    angles = positions.double()[:, None] * (kept * radians + (1 - kept) * radians / scale)
    return torch.cat([angles.cos(), angles.sin()], 1)


def table_of(positions, rotary_dim):
    return exact_angles(torch.arange(positions), rotary_dim).float()


def rotated(x, cos_sin, interleaved=False):
    """Of [tokens, heads, dim]."""
    cos, sin = cos_sin.double()[:, None].chunk(2, -1)
    pairs, out = cos.shape[-1], x.double().clone()
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b = x.double()[..., first], x.double()[..., second]
    out[..., first], out[..., second] = a * cos - b * sin, b * cos + a * sin
    return out
