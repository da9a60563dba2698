"""packed_gemm with 2:4 sparse weights, against float64."""

import math
import random

import pytest
import torch
from harness.checkpoints import placed
from harness.gemm import spread
from harness.sparse import FP8, sparse_weights, two_of_four
from harness.targets import every_kernel_set
from harness.tiles import Tile, each_tile

from pagewarp._packed import packed_gemm
from pagewarp._sparse import pack_sparse_fp8

F16, BF16 = torch.float16, torch.bfloat16
both_kinds = pytest.mark.parametrize("kind", ["fp8", "int4"])
not_simulated = pytest.mark.only("cpu", "gpu")


def normal(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(dtype)


def run(target, weights, a, out_dtype, workspace_bytes=1 << 20, **terms):
    """The output, after checking that nothing around it was written."""
    unwritten = spread(torch.full((len(a), weights.shape[0]), math.nan, dtype=out_dtype), math.nan)
    out = target.put(unwritten)
    packed_gemm(
        target.put(spread(a, math.nan)),
        placed(target, weights),
        **{name: target.put(tensor) for name, tensor in terms.items()},
        out=out,
        workspace=target.poisoned_bytes(workspace_bytes),
    )
    got = target.get(out)
    result = got.clone()
    got.fill_(math.nan)
    assert got.as_strided((len(a) + 1, got.stride(0)), got.stride(), 0).isnan().all()
    return result


def check(target, weights, tokens, scale_rows=None, fp8_out=BF16, **options):
    channels, depth = weights.exact.shape
    a = normal(tokens, depth, dtype=getattr(torch, weights.packed.dtype))
    fp8 = a.dtype == FP8
    dtype = fp8_out if fp8 else a.dtype
    terms = {"bias": normal(channels, dtype=dtype)}
    if fp8:
        terms["a_scales"] = 0.25 + normal(scale_rows or tokens, 1, dtype=torch.float32).abs()
    got = run(target, weights.packed, a, dtype, **terms, **options)
    real = a.double() * terms.get("a_scales", 1)
    got, real, exact, bias = (
        t.to(target.oracle_device).double() for t in (got, real, weights.exact, terms["bias"])
    )
    wanted = real @ exact.T + bias
    sum_error = 2**-11 if fp8 else 4e-6  # Hopper's FP8 sums keep about 14 bits.
    bound = torch.finfo(dtype).eps / 2 * wanted.abs() + sum_error * (real.abs() @ exact.abs().T + 1)
    assert ((got - wanted).abs() <= bound).all()


def one_hot_outputs(target, weights, out_dtype):
    eye = torch.eye(weights.shape[1]).to(getattr(torch, weights.dtype))
    return torch.cat([run(target, weights, part, out_dtype) for part in eye.split(16)]).T.double()


@every_kernel_set
def test_one_hot_tokens_give_every_fp8_code_exactly(target):
    codes = torch.arange(72 * 144).view(72, 144) % 253
    codes = (codes + (codes >= 0x7F)) * two_of_four(72, 144)
    dense = codes.to(torch.uint8).view(FP8)
    weights = pack_sparse_fp8(dense, torch.tensor(0.5))
    assert torch.equal(one_hot_outputs(target, weights, BF16), dense.double() / 2)


@pytest.mark.parametrize(
    ("dtype", "group_size", "zeros"),
    [
        (BF16, 128, False),
        (F16, 32, True),
        pytest.param(BF16, 64, True, marks=not_simulated),
        pytest.param(F16, None, False, marks=not_simulated),
    ],
)
def test_one_hot_tokens_give_every_4_bit_weight_exactly(target, dtype, group_size, zeros):
    weights = sparse_weights("int4", 72, 136, dtype=dtype, group_size=group_size, zeros=zeros)
    assert torch.equal(one_hot_outputs(target, weights.packed, dtype), weights.exact)


@both_kinds
@pytest.mark.parametrize(
    "tokens", [1, *(pytest.param(n, marks=not_simulated) for n in (17, 64, 100)), 260]
)
def test_partial_tiles_and_steps(target, kind, tokens):
    check(target, sparse_weights(kind, 264, 336), tokens)


@both_kinds
@pytest.mark.parametrize("workspace_bytes", [0, 2 * 4 * 5 * 72, 1 << 20])
def test_a_deep_product_with_any_workspace(target, kind, workspace_bytes):
    check(target, sparse_weights(kind, 72, 1664), 5, workspace_bytes=workspace_bytes)


@both_kinds
@each_tile(
    *(Tile(2, 128, cluster) for cluster in (2, 1)),
    *(Tile(1, columns) for columns in (96, 144, 192)),
    Tile(1, 64),
    *(Tile(1, n, blocks_per_sm=2) for n in (16, 32)),
    *(Tile(1, n, warpgroups=1, blocks_per_sm=2) for n in (32, 64)),
)
def test_every_way_to_split(target, request, kind, tile):
    for tokens, channels, partial_bytes in tile.each_split(request):
        check(target, sparse_weights(kind, channels, 848), tokens, workspace_bytes=partial_bytes)


@each_tile(*(Tile(1, columns, warpgroups=3) for columns in (192, 144)))
def test_4_bit_tiles_of_three_warpgroups(target, request, tile):
    for tokens, channels, partial_bytes in tile.each_split(request):
        check(target, sparse_weights("int4", channels, 848), tokens, workspace_bytes=partial_bytes)


@not_simulated
def test_one_scale_for_all_tokens_and_a_float16_output(target):
    check(target, sparse_weights("fp8", 72, 144), 9, scale_rows=1, fp8_out=F16)


def test_long_fp8_sums_keep_their_small_terms(target):
    """A large first term would swamp the rest in the tensor cores' own accumulator."""
    dense = two_of_four(8, 8192).float()
    dense[:, :4] = torch.tensor([256.0, 0, 0, 0])
    a = torch.ones(1, 8192)
    a[0, 0], a[0, 1:512] = 256, 0
    weights = pack_sparse_fp8(dense.to(FP8), torch.tensor(1.0))
    got = run(target, weights, a.to(FP8), BF16, 0, bias=torch.full((8,), -65536, dtype=BF16))
    assert (got == (8192 - 512) / 2).all()


@not_simulated
@both_kinds
@pytest.mark.parametrize("seed", range(4))
def test_random_layers(target, kind, seed):
    draw = random.Random(seed)
    weights = sparse_weights(
        kind,
        8 * draw.randint(1, 70),
        16 * draw.randint(1, 100),
        seed,
        group_size=draw.choice([32, 64, 96, 128, 256, None]),
        dtype=draw.choice([F16, BF16]),
        zeros=draw.random() < 0.5,
    )
    check(target, weights, int(300 ** draw.random()))


@pytest.mark.only("gpu")
@both_kinds
def test_sizes_that_fit_no_tile(target, kind):
    weights = sparse_weights(kind, 2888, 2880)
    for tokens in (7, 2000):
        check(target, weights, tokens)


@pytest.mark.only("gpu")
@both_kinds
def test_split_sums_repeat_bit_for_bit(target, kind):
    weights = sparse_weights(kind, 256, 8192).packed.to(target.device)
    a = normal(16, 8192, dtype=getattr(torch, weights.dtype)).to(target.device)
    first, *others = (packed_gemm(a, weights) for _ in range(20))
    assert all(torch.equal(first, other) for other in others)
