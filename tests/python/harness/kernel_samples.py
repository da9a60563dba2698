"""Configs of sampling, layers, products and experts, for the compile test and tools/tidy.py.

Each lists its kernels for an architecture. `TUNED` has every kernel file between its entries.
"""

from functools import cache, partial

from pagewarp._layer_kernels import layer_kernels, rope_kernels
from pagewarp._product_kernels import Weights, expert_kernels, product_kernels, routing_kernels
from pagewarp._sampling_kernels import draft_kernels, score_kernels

BF16, F16, F32, E4M3 = "bfloat16", "float16", "float32", "float8_e4m3fn"


def _product(*weights, dtype=BF16, fast_sums=False):
    sizes = {"channels": 4096, "depth": 4096}
    return partial(
        product_kernels, weights=Weights(*weights), dtype=dtype, fast_sums=fast_sums, **sizes
    )


def _experts(kind):
    return partial(
        expert_kernels, weights=Weights(kind), dtype=BF16, activation="silu", shape=(128, 2048, 768)
    )


def _layer(operation, dtype, width, **options):
    return partial(layer_kernels, operation=operation, dtype=dtype, width=width, **options)


TUNED = {
    "logits": partial(score_kernels, dtype=F32, kind="logits"),
    "drafts": partial(draft_kernels, dtype=F32),
    "add_rmsnorm": _layer("rms", BF16, 4096, residual=True, weights=1),
    "rope": partial(rope_kernels, dtype=BF16, head_dim=128),
    "fp8": _product("fp8"),
    "fp8block": _product("fp8block"),
    "int4": _product("int4"),
    "int4_act_order": _product("int4", 128, False, True),
    "sparse_fp8": _product("sparse_fp8", 0),
    "sparse_int4": _product("sparse_int4"),
    "routing": partial(
        routing_kernels, dtype=BF16, experts=256, scoring="sigmoid", groups=8, biased=True
    ),
    "experts": _experts("plain"),
}
OTHERS = {
    **{
        f"{kind}_{dtype}": partial(score_kernels, dtype=dtype, kind=kind)
        for kind, dtype in (("logits", BF16), ("logits", F16), ("probs", F32), ("probs", F16))
    },
    "drafts_bfloat16": partial(draft_kernels, dtype=BF16),
    "layernorm": _layer(
        "layer", F16, 9001, out_dtype="int8", scaling="row", weights=2, weight_dtype=F32
    ),
    "gelu": _layer("gelu", BF16, 14336, out_dtype=E4M3, scaling="group"),
    "quantize": _layer("quantize", F32, 128, out_dtype="float8_e5m2", scaling="tensor"),
    "rope_append": partial(
        rope_kernels,
        dtype=F16,
        head_dim=72,
        rotary_dim=20,
        interleaved=True,
        cos_sin_dtype=F32,
        q_out_dtype=E4M3,
        value_dim=128,
        kv_dtype=E4M3,
        compute_scales=True,
    ),
    "fp8_fast_sums": _product("fp8", fast_sums=True),
    "w8a8": _product("w8a8", dtype=F16),
    "int4_zero_points": _product("int4", 64, True, dtype=F16),
    "int8": _product("int8", 32, True),
    "routing_softmax": partial(
        routing_kernels, dtype=F32, experts=128, scoring="softmax", groups=1, biased=False
    ),
    **{f"experts_{kind}": _experts(kind) for kind in ("fp8block", "int4", "int8")},
}


@cache
def one_of_each_file(arch):
    """By name, the first kernel of `TUNED` from each file. A product's is for the fewest tokens."""
    firsts = {}
    for name, kernels in TUNED.items():
        for kernel in kernels(arch):
            includes = tuple(line for line in kernel.text.splitlines() if "#include" in line)
            firsts.setdefault(includes, (f"{kernel.entry}_{name}", kernel))
    return dict(firsts.values())
