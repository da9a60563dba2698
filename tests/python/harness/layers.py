"""What the tests of norms, gates and RoPE share: rows with poison around them, and their bounds."""

import torch

from harness.cache_writes import as_bytes, poisoned
from harness.targets import storage_of

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E5M2, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
LARGEST = {E4M3: 448, E5M2: 57344, INT8: 127}


def gapped(*shape, dtype, gap=8):
    """Poison, with `gap` more elements before each row. A gap of 8 keeps rows aligned."""
    return poisoned(*shape[:-1], gap + shape[-1], dtype=dtype)[..., gap:]


def normal(*shape, dtype=BF16, gap=8, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return gapped(*shape, dtype=dtype, gap=gap).copy_(values)


def assert_gaps_poisoned(tensor):
    storage = storage_of(tensor).clone()
    rows = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    rows.copy_(
        poisoned(*tensor.shape, dtype=tensor.dtype) if tensor.ndim else poisoned(4).view(F32)[0]
    )
    assert (as_bytes(storage) == 0xFF).all()


def assert_rounded(stored, exact, slack):
    """Each element is a number within `slack` of `exact`, rounded once. One-byte types saturate."""
    if stored.dtype == INT8:
        exact, step = exact.clamp(-128, 127), 1
    else:
        limits = torch.finfo(stored.dtype)
        exact = exact.clamp(-limits.max, limits.max) if stored.itemsize == 1 else exact
        step = (exact.abs() + slack).clamp(min=limits.tiny).log2().floor().exp2() * limits.eps
    wrong = ~((stored.double() - exact).abs() <= step / 2 + slack)
    assert not wrong.any(), (wrong.nonzero()[:4], stored.double()[wrong][:4], exact[wrong][:4])
