"""What the tests of the MLA and indexer cache writers share: inputs, and bytes to expect."""

import torch

E4M3 = torch.float8_e4m3fn
POISON = 0xFF  # NaN in every type.


def poisoned(*shape, dtype=torch.uint8):
    *outer, last = shape
    return torch.full((*outer, last * dtype.itemsize), POISON, dtype=torch.uint8).view(dtype)


def new_rows(tokens, channels, dtype, seed=0):
    """Each 32 channels have a size of their own, and each row has a gap after it."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 6 ** torch.randn(tokens, channels // 32, 1, generator=generator).clamp(-4, 4)
    values = torch.randn(tokens, channels // 32, 32, generator=generator) * sizes
    rows = poisoned(tokens, channels + 8, dtype=dtype)[:, :channels]
    return rows.copy_(values.flatten(1))


def add_extremes(rows):
    """Rows 0 to 5 get zeros, tiny and huge values, infinities and NaN."""
    limits = torch.finfo(rows.dtype)
    rows[0] = 0
    rows[1] = rows[1].sign() * limits.tiny / 4
    rows[2, ::50] = limits.max
    rows[3, ::37], rows[3, 1::37] = torch.inf, -torch.inf
    rows[4, ::41] = torch.nan
    rows[5] = torch.nan


def some_slots(tokens, capacity, seed=0):
    return torch.randperm(capacity, generator=torch.Generator().manual_seed(seed))[:tokens].int()


def largest_magnitudes(rows, group):
    """float32 [tokens, groups], over the finite values."""
    return rows.float().nan_to_num(0, 0, 0).abs().unflatten(1, (-1, group)).amax(-1)


def power_of_two_above(scales):
    return scales.double().log2().ceil().exp2().float()


def divided(dividend, divisor):
    """Correctly rounded to float32, whatever PyTorch does for a constant divisor."""
    return (dividend.double() / torch.as_tensor(divisor).double()).float()


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def fp8_bytes(rows, scales):
    """`scales` is [tokens or 1, groups]."""
    values = divided(rows, scales.repeat_interleave(rows.shape[1] // scales.shape[1], 1))
    return as_bytes(values.clamp(-448, 448).to(E4M3)).masked_fill(values.isnan(), 0x7F)
