"""The products of a layer of experts under PAGEWARP_TUNE's gemm.gate, gather and bare."""

import pytest
import torch
from harness.experts import Mixture

from pagewarp import Status
from pagewarp._moe import expert_layer
from pagewarp._product_kernels import Weights, expert_kernels

pytestmark = pytest.mark.kernel_sets("hopper")

_tuning = "gemm.gate={},gemm.gather={},gemm.bare={}".format
GATE, GATHER, BARE = _tuning(1, 0, 0), _tuning(0, 1, 0), _tuning(0, 0, 1)
ALL, NONE = _tuning(1, 1, 1), _tuning(0, 0, 0)
# The one tile of packed weights that has two slabs.
TWO_SLABS = ",gemm.warpgroups=2,gemm.slabs=2,gemm.columns=128"
# For the widest tile, of 160 tokens by 128 outputs. Every size ends within a tile.
BUSY = {"tokens": 250, "experts": 3, "picks": 2, "width": 72, "inner": 136}


@pytest.fixture
def compare(target, monkeypatch):
    """Checks a mixture against float64, and that each tuning gives the same bits."""

    def run(mixture, *tunings, shape="", **options):
        monkeypatch.setenv("PAGEWARP_TUNE", NONE + shape)
        apart = mixture.check(target, **options)
        for seed, tuning in enumerate(tunings, mixture.seed):
            monkeypatch.setenv("PAGEWARP_SIM_SEED", str(seed))
            monkeypatch.setenv("PAGEWARP_TUNE", tuning + shape)
            fused = mixture.check(target, **options)
            assert torch.equal(fused.view(torch.int16), apart.view(torch.int16)), tuning

    return run


@pytest.fixture
def _slow(pytestconfig):
    if pytestconfig.getoption("target") == "sim" and not pytestconfig.getoption("full"):
        pytest.skip("on the simulator it needs --full")


@pytest.mark.only("sim", "gpu")
def test_a_hot_expert_an_empty_one_and_bad_ids(compare):
    mixture = Mixture(**BUSY)
    ids = mixture.inputs["ids"]
    ids[:, 0], ids[:, 1] = 2, -1
    ids[::9, 1], ids[7], ids[11, 0] = 0, -1, 3
    mixture.inputs["x"][7] = torch.nan
    compare(mixture, GATE, ALL, ALL, status=Status.BAD_EXPERT_ID)
    ids.fill_(-1)
    compare(mixture, ALL)


@pytest.mark.only("sim", "gpu")
@pytest.mark.parametrize(
    ("kind", "dtype", "activation", "tokens", "inner"),
    [("plain", torch.float16, "gelu", 40, 8), ("int4", torch.bfloat16, "gelu_tanh", 70, 192)],
)
def test_types_and_activations(compare, kind, dtype, activation, tokens, inner):
    mixture = Mixture(kind, tokens, 1, 1, 160, inner, dtype, activation, seed=3)
    compare(mixture, ALL, ALL, shape=TWO_SLABS if kind == "int4" else "")


@pytest.mark.only("sim", "gpu")
def test_few_tokens_in_several_passes_round_the_ring(compare):
    compare(Mixture(tokens=4, experts=2, width=1160, inner=8, seed=5), ALL, pass_tokens=2)


@pytest.mark.only("sim", "gpu")
@pytest.mark.usefixtures("_slow")
@pytest.mark.parametrize("tokens", [9, 20, 50, 80, 110, 330])
@pytest.mark.parametrize(
    ("kind", "inner"), [("plain", 200), ("int4", 192), ("int8", 64), ("int4", 96), ("fp8", 64)]
)
def test_every_tile(compare, kind, inner, tokens):
    """Packed halves that meet within a slab, and FP8, keep a kernel for the gate."""
    activation = ("silu", "gelu", "gelu_tanh")[tokens // 10 % 3]
    mixture = Mixture(kind, tokens, 2, 2, 416, inner, activation=activation, seed=tokens)
    compare(mixture, ALL)


@pytest.mark.only("sim", "gpu")
@pytest.mark.usefixtures("_slow")
@pytest.mark.parametrize(
    ("kind", "shape"), [("plain", ""), ("int4", TWO_SLABS), ("int8", TWO_SLABS)]
)
def test_each_switch_round_the_ring(compare, kind, shape):
    compare(Mixture(kind, 300, 3, 2, 672, 320), GATE, GATHER, BARE, ALL, ALL, shape=shape)


@pytest.mark.only("sim", "gpu")
@pytest.mark.usefixtures("_slow")
@pytest.mark.parametrize("shape", [",gemm.slabs=2", ",gemm.slabs=2,gemm.cluster=2"])
def test_tuned_tiles(compare, shape):
    compare(Mixture(width=264, inner=136), ALL, shape=shape)


@pytest.mark.only("sim", "gpu")
@pytest.mark.usefixtures("_slow")
def test_only_the_second_product_in_fp8(target, monkeypatch):
    mixture, fp8 = Mixture(tokens=90), Mixture("fp8")
    mixture.inputs |= {name: fp8.inputs[name] for name in ("down", "down_scales")}
    outs = []
    for tuning in (NONE, ALL):
        monkeypatch.setenv("PAGEWARP_TUNE", tuning)
        outs.append(target.get(expert_layer(**mixture.place(target))))
    assert torch.equal(*outs)


@pytest.mark.only("gpu")
@pytest.mark.parametrize("kind", ["plain", "int4"])
def test_many_tiles_for_each_block(compare, kind):
    compare(Mixture(kind, 3000, 24, 4, 1024, 448), GATE, GATHER, BARE, ALL)


@pytest.mark.only("sim", "gpu")
def test_a_fused_gate_stores_no_factors(target, monkeypatch):
    mixture = Mixture(**BUSY)
    mixture.inputs["ids"][10:] = -1
    written = []
    for tuning in (NONE, GATE):
        monkeypatch.setenv("PAGEWARP_TUNE", tuning)
        placed = mixture.place(target)
        expert_layer(**placed)
        # Of the workspace's parts, the factors follow the rows.
        pairs = 2 * mixture.tokens
        factors = target.get(placed["workspace"])[pairs * 2 * mixture.width :]
        written.append(bool((factors[: pairs * 4 * mixture.inner] != 0xFF).any()))
    assert written == [True, False]


@pytest.mark.only("sim", "gpu")
def test_a_gather_asks_only_for_the_sort(target, monkeypatch, tmp_path):
    source = tmp_path / "moe/kernels/scatter.cuh"
    source.parent.mkdir(parents=True)
    source.write_text(
        'using namespace pagewarp::moe;\nstatic_assert(kConfig.step != Step::kSort, "sorts");\n'
    )
    monkeypatch.setenv("PAGEWARP_KERNEL_DIR", str(tmp_path))
    monkeypatch.setenv("PAGEWARP_TUNE", GATHER)
    with pytest.raises((ValueError, RuntimeError), match=r"static assert.*sorts"):
        Mixture().check(target)


@pytest.mark.only("gpu")
def test_tokens_too_far_apart_to_gather(target, monkeypatch):
    monkeypatch.setenv("PAGEWARP_TUNE", ALL)
    mixture = Mixture(tokens=2)
    placed = mixture.place(target)
    room = placed["x"].new_empty(2**31 + mixture.width)
    placed["x"] = room.as_strided(placed["x"].shape, (2**31, 1)).copy_(placed["x"])
    mixture.assert_right(target.get(expert_layer(**placed)))


@pytest.mark.only("cpu", "sim", "gpu")
@pytest.mark.kernel_sets("portable")
def test_other_back_ends_ignore_it(target, monkeypatch):
    monkeypatch.setenv("PAGEWARP_TUNE", ALL)
    Mixture().check(target)


@pytest.mark.parametrize(
    ("arch", "kind", "inner", "gates", "gathers"),
    [
        (90, "plain", 8, True, True),
        (90, "int4", 768, True, True),
        (90, "int4", 96, False, True),
        (90, "fp8block", 768, False, False),
        (80, "plain", 768, False, False),
    ],
)
def test_lists_its_kernels(monkeypatch, arch, kind, inner, gates, gathers):
    def texts(tuning):
        monkeypatch.setenv("PAGEWARP_TUNE", tuning)
        kernels = expert_kernels(arch, Weights(kind, 32), "bfloat16", "silu", (8, 256, inner))
        return {kernel.text for kernel in kernels}

    added = "".join(texts(ALL) - texts(NONE))
    assert ("Gate(1)" in added, "gathers = true" in added) == (gates, gathers)
    assert ("bare = true" in added) == (arch == 90)
