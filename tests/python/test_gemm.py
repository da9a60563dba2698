"""`scaled_gemm` against float64. The simulator compiles each kernel, so cases share a few."""

import random

import pytest
import torch
from harness.gemm import Product

KINDS = ("fp8", "int8", "block")
WORKSPACE_BYTES = 1 << 20


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("tokens", "channels", "depth"), [(1, 8, 16), (13, 136, 400), (16, 264, 2192)]
)
def test_few_tokens(target, kind, tokens, channels, depth):
    product = Product(kind, tokens, channels, depth, zeros="row" if kind == "int8" else None)
    product.assert_right(product.run(target))
    product.assert_right(product.run(target, WORKSPACE_BYTES))


@pytest.mark.parametrize("kind", KINDS)
def test_many_tokens(target, kind):
    zeros = "row" if kind == "int8" else None
    product = Product(kind, 261, 328, 272, zeros=zeros, out_dtype=torch.float16)
    product.assert_right(product.run(target))


@pytest.mark.only("cpu", "gpu")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes(target, kind, seed):
    draw = random.Random(f"{kind}{seed}")
    for _ in range(3):
        tokens = draw.randint(16 << seed >> 1, 32 << seed)
        sizes = tokens, 8 * draw.randint(1, 100), 16 * draw.randint(1, 130)
        product = Product(kind, *sizes, bias=draw.random() < 0.5, seed=seed)
        product.assert_right(product.run(target, draw.choice([0, 8 * WORKSPACE_BYTES])))
