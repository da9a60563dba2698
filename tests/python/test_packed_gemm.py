"""packed_gemm against float64."""

import math
import random

import pytest
import torch
from harness.checkpoints import placed, random_layer
from harness.tiles import Tile, each_tile

from pagewarp._packed import PackedWeights, packed_gemm

F16, BF16 = torch.float16, torch.bfloat16


def normal(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(dtype)


def with_gaps(matrix):
    """The same rows, with NaN after each and below the last."""
    rows, columns = matrix.shape
    whole = torch.full((rows + 1, columns + 8), math.nan, dtype=matrix.dtype)
    whole[:rows, :columns] = matrix
    return whole[:rows, :columns]


def run(target, weights, a, bias=None, spare_bytes=1 << 20):
    out = target.put(with_gaps(torch.full((len(a), weights.shape[0]), math.nan, dtype=a.dtype)))
    gathered = weights.workspace_bytes(len(a)) - weights.workspace_bytes(0)
    result = packed_gemm(
        target.put(with_gaps(a)),
        placed(target, weights),
        bias=None if bias is None else target.put(bias),
        out=out,
        workspace=target.poisoned_bytes(gathered + spare_bytes + 16),
    )
    assert result is out
    got = target.get(out)
    whole = got.as_strided((len(a) + 1, got.shape[1] + 8), got.stride())
    assert whole[-1].isnan().all()
    assert whole[:, -8:].isnan().all()
    return got


def check(target, layer, tokens, **options):
    dtype = layer.scales.dtype
    channels, depth = layer.codes.shape
    a, bias = normal(tokens, depth, dtype=dtype), normal(channels, dtype=dtype)
    got = run(target, layer.pack(), a, bias, **options).to(target.oracle_device)
    a, bias, exact = (t.to(target.oracle_device).double() for t in (a, bias, layer.exact()))
    wanted = a @ exact.T + bias
    bound = torch.finfo(dtype).eps / 2 * wanted.abs() + 4e-6 * (a.abs() @ exact.abs().T + 1)
    assert ((got - wanted).abs() <= bound).all()


@pytest.mark.parametrize(
    ("bits", "dtype", "group_size", "zeros"),
    [
        (4, BF16, 128, False),
        (4, F16, 32, True),
        (8, BF16, 64, True),
        pytest.param(8, F16, None, False),
        pytest.param(4, BF16, 64, True, marks=pytest.mark.only("cpu", "gpu")),
        pytest.param(8, BF16, 32, False, marks=pytest.mark.only("cpu", "gpu")),
    ],
)
def test_one_hot_tokens_give_every_weight_exactly(target, bits, dtype, group_size, zeros):
    layer = random_layer(72, 136, bits=bits, dtype=dtype, group_size=group_size, zeros=zeros)
    if zeros:
        layer.zeros[:2] = torch.tensor([[0], [(1 << bits) - 1]])
    weights = layer.pack()
    rows = [run(target, weights, part) for part in torch.eye(136, dtype=dtype).split(16)]
    assert torch.equal(torch.cat(rows).T.double(), layer.exact())


@pytest.mark.parametrize(
    "tokens",
    [1, 100, *(pytest.param(n, marks=pytest.mark.only("cpu", "gpu")) for n in (17, 64)), 130],
)
def test_partial_tiles_and_steps(target, tokens):
    check(target, random_layer(264, 328), tokens)


@pytest.mark.parametrize("spare_bytes", [0, 2 * 4 * 5 * 72, 1 << 20])
def test_a_deep_product_with_any_workspace(target, spare_bytes):
    check(target, random_layer(72, 1664), 5, spare_bytes=spare_bytes)


@pytest.mark.parametrize("shards", [1, 4])
def test_act_order(target, shards):
    check(target, random_layer(64, 640, dtype=F16, group_size=32, zeros=True, shards=shards), 11)


def test_a_damaged_order_reads_zeros(target):
    layer = random_layer(8, 256, shards=1)
    data = layer.pack().data
    order = data[-4 * 256 :].view(torch.int32)
    a = normal(3, 256, dtype=BF16)
    without = a.index_fill(1, order[:3].long(), 0)
    wanted = run(target, PackedWeights(data), without)
    order[:3] = torch.tensor([256, -(2**31), 2**31 - 1])
    assert torch.equal(run(target, PackedWeights(data), a), wanted)


def test_a_nan_stays_in_its_token(target):
    weights, a = random_layer(72, 136).pack(), normal(4, 136, dtype=BF16)
    clean = run(target, weights, a)
    a[2, 135] = math.nan
    got = run(target, weights, a)
    assert got[2].isnan().all()
    assert torch.equal(got[[0, 1, 3]], clean[[0, 1, 3]])


def test_no_tokens(target):
    weights = random_layer(8, 256, shards=1).pack()
    assert run(target, weights, torch.empty(0, 256, dtype=BF16)).shape == (0, 8)


@pytest.mark.only("cpu", "gpu")
@pytest.mark.parametrize("seed", range(6))
def test_random_layers(target, seed):
    draw = random.Random(seed)
    layer = random_layer(
        8 * draw.randint(1, 70),
        8 * draw.randint(1, 200),
        bits=draw.choice([4, 8]),
        group_size=draw.choice([32, 64, 96, 128, 256, None]),
        dtype=draw.choice([F16, BF16]),
        zeros=draw.random() < 0.5,
        shards=draw.choice([0, 0, 1, 2]),
        seed=seed,
    )
    check(target, layer, int(300 ** draw.random()))


@pytest.mark.only("gpu")
@pytest.mark.parametrize("tokens", [7, 2000])
def test_sizes_that_fit_no_tile(target, tokens):
    check(target, random_layer(2880, 2880, group_size=64, zeros=True), tokens)


@pytest.mark.only("gpu")
@pytest.mark.parametrize("bits", [4, 8])
def test_every_range_of_tokens(target, bits):
    layer = random_layer(28680, 136, bits=bits, group_size=32, zeros=True)
    for tokens in (9, 30, 60, 90, 120, 190, 1100, 1660):
        check(target, layer, tokens)


@pytest.mark.only("sim")
@pytest.mark.kernel_sets("hopper")
@pytest.mark.parametrize(
    "shape",
    [
        "slabs=1,columns=176,cluster=1",
        "slabs=2,columns=128,cluster=2",
        "slabs=1,columns=208,cluster=2",
    ],
)
def test_the_tiles_of_large_products(target, monkeypatch, shape):
    shape += ",warpgroups=2,blocks_per_sm=1"
    monkeypatch.setenv("PAGEWARP_TUNE", "gemm." + shape.replace(",", ",gemm."))
    check(target, random_layer(264, 328), 200)


@each_tile(
    *(Tile(1, columns) for columns in (144, 176, 128, 112, 96, 64)),
    *(Tile(2, 128, cluster) for cluster in (1, 2)),
    Tile(1, 208, cluster=2),
    *(Tile(1, columns, blocks_per_sm=2) for columns in (16, 32)),
    *(Tile(1, columns, warpgroups=1, blocks_per_sm=2) for columns in (16, 32, 64)),
)
def test_every_way_to_split(target, request, tile):
    for tokens, channels, partial_bytes in tile.each_split(request):
        check(target, random_layer(channels, 584), tokens, spare_bytes=partial_bytes)


@pytest.mark.only("gpu")
def test_split_sums_repeat_bit_for_bit(target):
    weights, a = random_layer(512, 8192).pack().to(target.device), normal(16, 8192, dtype=BF16)
    first, *others = (packed_gemm(a.to(target.device), weights) for _ in range(20))
    assert all(torch.equal(first, other) for other in others)
