"""`scaled_gemm` against float64."""

import random

import pytest
import torch
from harness.gemm import Product
from harness.targets import every_kernel_set
from harness.tiles import Tile, each_tile

from pagewarp import _native
from pagewarp._gemm import gemm_workspace_bytes, scaled_gemm
from pagewarp.bench._checks import WrongResultError
from pagewarp.bench._gemm import GemmWorkload
from pagewarp.bench._gemm_cases import GemmCase

KINDS = ("fp8", "int8", "block")
WORKSPACE_BYTES = 1 << 21


def zeros_for(kind):
    return "row" if kind == "int8" else None


def touched_bytes(target, workspace):
    return int((target.get(workspace) != 0xFF).sum())


@every_kernel_set
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("tokens", "channels", "depth"), [(1, 8, 16), (13, 136, 400), (16, 264, 2192), (2, 8, 9232)]
)
def test_few_tokens(target, kind, tokens, channels, depth):
    product = Product(kind, tokens, channels, depth, zeros=zeros_for(kind))
    product.assert_right(product.run(target))
    product.assert_right(product.run(target, WORKSPACE_BYTES))


@pytest.mark.parametrize("kind", KINDS)
def test_many_tokens(target, kind):
    product = Product(kind, 261, 328, 272, zeros=zeros_for(kind), out_dtype=torch.float16)
    product.assert_right(product.run(target))


def check_each_split(target, request, kind, tile):
    product, outs = None, []
    for tokens, channels, partial_bytes in tile.each_split(request):
        product = product or Product(kind, tokens, channels, 592, zeros=zeros_for(kind))
        inputs = {name: target.put(tensor) for name, tensor in product.inputs.items()}
        out = target.put(torch.full((tokens, channels), torch.nan, dtype=torch.bfloat16))
        workspace = target.poisoned_bytes(partial_bytes + 16)
        scaled_gemm(**inputs, out=out, workspace=workspace)
        outs.append(target.get(out))
        product.assert_right(outs[-1])
        assert (touched_bytes(target, workspace) > 0) == (partial_bytes > 0)
    # A cluster adds the splits in the same order as the second kernel.
    assert tile.cluster > 1 or torch.equal(outs[0], outs[-1])


@pytest.mark.parametrize("kind", ["fp8", "block"])
@each_tile(
    Tile(1, 128, cluster=2, warpgroups=3, token_rows=1),
    Tile(1, 128, warpgroups=3, token_rows=1),
    Tile(2, 128, cluster=2, token_rows=1),
    *(Tile(1, width, token_rows=1) for width in (64, 128)),
    *(Tile(1, n, warpgroups=1, blocks_per_sm=2) for n in (16, 32, 64)),
)
def test_every_way_to_split(target, request, kind, tile):
    check_each_split(target, request, kind, tile)


@pytest.mark.parametrize("kind", ["fp8", "int8"])
@each_tile(
    Tile(1, 144),
    *(Tile(1, n, token_rows=1) for n in (96, 160)),
    Tile(2, 128, token_rows=1),
    Tile(1, 128, warpgroups=3, token_rows=1),
)
def test_every_way_to_split_in_tiles_of_other_widths(target, request, kind, tile):
    check_each_split(target, request, kind, tile)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes(target, kind, seed):
    draw = random.Random(f"{kind}{seed}")
    for _ in range(2):
        tokens = draw.randint(8 << seed, 32 << seed)
        sizes = tokens, 8 * draw.randint(1, 50), 16 * draw.randint(1, 100)
        product = Product(kind, *sizes, bias=draw.random() < 0.5, seed=seed)
        product.assert_right(product.run(target, draw.choice([0, WORKSPACE_BYTES])))


@pytest.mark.parametrize("a_scales", [None, "tensor", "row"])
@pytest.mark.parametrize("weight_scales", [None, "tensor", "row"])
def test_any_mix_of_scales(target, a_scales, weight_scales):
    for kind, zeros in (("fp8", None), ("int8", None), ("int8", "tensor")):
        product = Product(kind, 3, 24, 1040, a_scales, weight_scales, zeros)
        product.assert_right(product.run(target))
        product.assert_right(product.run(target, WORKSPACE_BYTES))


@pytest.mark.parametrize("tokens", [7, 150])
def test_fast_sums(target, tokens):
    product = Product("fp8", tokens, 72, 1040)
    product.assert_right(product.run(target, fast_sums=True), sum_error=2**-10)


@pytest.mark.parametrize("workspace_bytes", [0, WORKSPACE_BYTES])
def test_the_largest_int8_sums_are_exact(target, workspace_bytes):
    """The sums are near 2^30, and the zero points cancel all but a few units of them."""
    depth = 1 << 16
    a = torch.full((2, depth), -128, dtype=torch.int8)
    a[0, -1], a[1, 777] = -127, -125
    weights = torch.full((8, depth), -127, dtype=torch.int8)
    zeros, sums = torch.tensor([-128], dtype=torch.int32), weights.sum(1).int()
    out = target.put(torch.full((2, 8), torch.nan, dtype=torch.float16))
    scaled_gemm(
        target.put(a),
        target.put(weights),
        a_zeros=target.put(zeros),
        weight_sums=target.put(sums),
        out=out,
        workspace=target.poisoned_bytes(workspace_bytes),
    )
    assert target.get(out).tolist() == [[-127] * 8, [-381] * 8]


@pytest.mark.parametrize("kind", ["fp8", "block"])
def test_long_positive_sums_do_not_drift(target, kind):
    product = Product(kind, 2, 8, 1 << 15, bias=False, out_dtype=torch.float16)
    for name in ("a", "weights"):
        product.inputs[name].view(torch.uint8).bitwise_and_(0x7F)
    product.assert_right(product.run(target), sum_error=2**-10)


@every_kernel_set
def test_every_finite_fp8_code(target):
    codes = torch.arange(256, dtype=torch.uint8).reshape(16, 16)
    values = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(torch.float8_e4m3fn)
    identity = target.put(torch.eye(16).to(torch.float8_e4m3fn))
    out = target.put(torch.full((16, 16), torch.nan, dtype=torch.bfloat16))
    scaled_gemm(target.put(values), identity, out=out)
    assert torch.equal(target.get(out), values.bfloat16())
    scaled_gemm(identity, target.put(values), out=out)
    assert torch.equal(target.get(out), values.bfloat16().T)


@pytest.mark.parametrize("kind", ["fp8", "block"])
def test_a_nan_stays_in_its_token(target, kind):
    product = Product(kind, 5, 24, 1040)
    clean = product.run(target, WORKSPACE_BYTES)
    product.inputs["a_scales"][3] = torch.nan
    out = product.run(target, WORKSPACE_BYTES)
    assert out[3].isnan().all()
    assert torch.equal(out[[0, 1, 2, 4]], clean[[0, 1, 2, 4]])


@pytest.mark.only("sim", "gpu")
@pytest.mark.parametrize("workspace_bytes", [16, 1 << 13, 3 << 12, WORKSPACE_BYTES])
def test_splits_fit_any_workspace_and_repeat(target, monkeypatch, workspace_bytes):
    monkeypatch.setenv("PAGEWARP_TUNE", "gemm.splits=8")
    product = Product("fp8", 8, 64, 4096)
    inputs = {name: target.put(tensor) for name, tensor in product.inputs.items()}
    workspace = target.poisoned_bytes(workspace_bytes)
    outs = [target.put(torch.full((8, 64), torch.nan, dtype=torch.bfloat16)) for _ in range(4)]
    for out in outs:
        scaled_gemm(**inputs, out=out, workspace=workspace)
    product.assert_right(target.get(outs[0]))
    assert all(torch.equal(target.get(out), target.get(outs[0])) for out in outs)
    assert (touched_bytes(target, workspace) > 0) == (workspace_bytes > 16)


@pytest.mark.parametrize(("tokens", "channels"), [(0, 8), (3, 0)])
def test_no_outputs(target, tokens, channels):
    assert Product("fp8", tokens, channels, 32).run(target).shape == (tokens, channels)


@pytest.mark.only("cpu", "gpu")
@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, torch.bfloat16), ({"out_dtype": "float16"}, torch.float16), (None, torch.float16)],
)
def test_out_and_workspace_are_allocated(target, options, dtype):
    product = Product("int8", 3, 64, 4096, bias=options is None, out_dtype=dtype)
    inputs = {name: target.put(tensor) for name, tensor in product.inputs.items()}
    out = scaled_gemm(**inputs, **options or {})
    assert out.dtype == dtype
    product.assert_right(out.cpu())


def test_numpy():
    product = Product("int8", 3, 16, 64, out_dtype=torch.float16)
    out = scaled_gemm(**{name: tensor.numpy() for name, tensor in product.inputs.items()})
    product.assert_right(torch.from_numpy(out))


@pytest.mark.only("gpu")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tokens", "channels", "depth"), [(9, 33000, 528), (2700, 1800, 400)])
def test_blocks_take_several_tiles(target, kind, tokens, channels, depth):
    product = Product(kind, tokens, channels, depth, zeros=zeros_for(kind))
    product.assert_right(product.run(target, gemm_workspace_bytes()))


@pytest.mark.only("gpu")
@pytest.mark.parametrize("tokens", [3, 300])
def test_rows_past_32_bits(target, tokens):
    def far_apart(tensor):
        stride = (5 << 30) // tensor.itemsize // (len(tensor) - 1) // 16 * 16
        return tensor.new_empty_strided(tensor.shape, (stride, 1), device=target.device).copy_(
            tensor
        )

    product = Product("int8", tokens, 264, 1040)
    inputs = {name: target.put(tensor) for name, tensor in product.inputs.items()}
    inputs |= {name: far_apart(inputs[name]) for name in ("a", "weights")}
    out = far_apart(torch.full((tokens, 264), torch.nan, dtype=torch.bfloat16))
    product.assert_right(scaled_gemm(**inputs, out=out).cpu())


@pytest.mark.only("gpu")
def test_a_graph_replays_on_new_inputs(target):
    first, second = (Product("fp8", 4, 128, 4096, seed=seed) for seed in range(2))
    inputs = {name: target.put(tensor) for name, tensor in first.inputs.items()}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = scaled_gemm(**inputs)
    for name, tensor in second.inputs.items():
        target.write(inputs[name], tensor)
    graph.replay()
    second.assert_right(out.cpu())


@pytest.mark.parametrize("arch", [80, 86, 90, 120])
@pytest.mark.parametrize("block_scales", [False, True])
@pytest.mark.parametrize(("channels", "depth"), [(8, 16), (4096, 14336), (28672, 4096)])
def test_a_few_kernels_serve_every_number_of_tokens(arch, block_scales, channels, depth):
    form = "float8_e4m3fn", "bfloat16", block_scales, False
    kernels = _native.function("scaled_gemm_kernels")(arch, "auto", *form, channels, depth)
    assert 2 <= len(kernels) <= 12


@pytest.mark.parametrize("kind", ["fp8", "int8", "fp8block"])
def test_the_benchmark_checks_its_result(kind):
    workload = GemmWorkload(GemmCase(kind, 3, 136, 272), "cpu")
    candidate = workload.candidate()
    assert candidate.check(lambda: candidate.call(0)) > 0
    with pytest.raises(WrongResultError):
        candidate.check(lambda: candidate.call(0).mul_(1.01))
