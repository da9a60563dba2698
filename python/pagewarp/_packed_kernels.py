"""Lists the kernels of `packed_gemm`, with no GPU."""

from __future__ import annotations

from pagewarp._compile import Kernel, _listed


def packed_gemm_kernels(
    arch: int,
    kind: str,
    dtype: str,
    channels: int,
    depth: int,
    *,
    group: int = 128,
    zero_points: bool = False,
    act_order: bool = False,
    out_dtype: str | None = None,
    kernel_set: str | None = None,
) -> list[Kernel]:
    """For any number of tokens. `group` is the stored one, which is 128 for a whole row."""
    weights = (kind, dtype, channels, depth, group, zero_points, act_order)
    return _listed("packed_gemm_kernels", arch, kernel_set, *weights, out_dtype or dtype)
