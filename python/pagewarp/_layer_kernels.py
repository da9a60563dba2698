"""Lists the kernels of norms, gates, quantisers and RoPE, with no GPU.

Each is the kernel of a valid call whose rows are as aligned as their sizes allow. A type that is
None is `dtype`.
"""

from __future__ import annotations

from typing import Literal

from pagewarp._compile import Kernel, _listed


def layer_kernels(
    arch: int,
    operation: Literal["rms", "layer", "silu", "gelu", "gelu_tanh", "quantize"],
    dtype: str,
    width: int,
    *,
    out_dtype: str | None = None,
    scaling: Literal["given", "row", "group", "tensor"] = "given",
    residual: bool = False,
    weights: int = 0,
    weight_dtype: str | None = None,
    kernel_set: str | None = None,
) -> list[Kernel]:
    """`width` is that of the output. `weights` is 1 for a norm with a weight, and 2 with a bias."""
    output = (out_dtype or dtype, scaling)
    inputs = (residual, weights, weight_dtype or dtype)
    return _listed("layer_kernels", arch, kernel_set, operation, dtype, width, *output, *inputs)


def rope_kernels(
    arch: int,
    dtype: str,
    head_dim: int,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    cos_sin_dtype: str | None = None,
    q_out_dtype: str | None = None,
    k_out_dtype: str | None = None,
    value_dim: int | None = None,
    kv_dtype: str | None = None,
    compute_scales: bool = False,
    kernel_set: str | None = None,
) -> list[Kernel]:
    """There is a table only if `cos_sin_dtype` is given, and a cache only if `value_dim` is."""
    rotation = (head_dim, rotary_dim or head_dim, interleaved, cos_sin_dtype)
    outputs = (q_out_dtype or dtype, k_out_dtype or dtype)
    cache = (value_dim, kv_dtype or dtype, compute_scales)
    return _listed("rope_kernels", arch, kernel_set, dtype, *rotation, *outputs, *cache)
