"""The first product of the experts on Hopper, which gathers its rows and applies the gate."""

import pytest
import torch
from harness.experts import Mixture

from pagewarp import Status
from pagewarp._moe import expert_layer
from pagewarp._product_kernels import Weights, expert_kernels

pytestmark = pytest.mark.kernel_sets("hopper")

# For the widest tile, of 160 tokens by 128 outputs. Every size ends within a tile.
BUSY = {"tokens": 250, "experts": 3, "picks": 2, "width": 72, "inner": 136}


@pytest.fixture
def check(target, monkeypatch):
    """Checks a mixture against float64, and that two orders of events give the same bits."""

    def run(mixture, **options):
        outs = []
        for seed in (mixture.seed, mixture.seed + 1):
            monkeypatch.setenv("PAGEWARP_SIM_SEED", str(seed))
            outs.append(mixture.check(target, **options).view(torch.int16))
        assert torch.equal(*outs)

    return run


@pytest.fixture
def _slow(pytestconfig):
    if pytestconfig.getoption("target") == "sim" and not pytestconfig.getoption("full"):
        pytest.skip("on the simulator it needs --full")


@pytest.mark.only("sim", "gpu")
def test_a_hot_expert_an_empty_one_and_bad_ids(check):
    mixture = Mixture(**BUSY)
    ids = mixture.inputs["ids"]
    ids[:, 0], ids[:, 1] = 2, -1
    ids[::9, 1], ids[7], ids[11, 0] = 0, -1, 3
    mixture.inputs["x"][7] = torch.nan
    check(mixture, status=Status.BAD_EXPERT_ID)
    ids.fill_(-1)
    check(mixture)


@pytest.mark.only("sim", "gpu")
@pytest.mark.parametrize(
    ("kind", "dtype", "activation", "tokens", "inner"),
    [("plain", torch.float16, "gelu", 40, 8), ("int4", torch.bfloat16, "gelu_tanh", 70, 192)],
)
def test_types_and_activations(check, kind, dtype, activation, tokens, inner):
    check(Mixture(kind, tokens, 1, 1, 160, inner, dtype, activation, seed=3))


@pytest.mark.only("sim", "gpu")
def test_few_tokens_in_several_passes_round_the_ring(check):
    check(Mixture(tokens=4, experts=2, width=1160, inner=8, seed=5), pass_tokens=2)


@pytest.mark.only("sim", "gpu")
@pytest.mark.usefixtures("_slow")
@pytest.mark.parametrize("tokens", [9, 20, 50, 80, 110, 330])
@pytest.mark.parametrize(
    ("kind", "inner"), [("plain", 200), ("int4", 192), ("int8", 64), ("int4", 96), ("fp8", 64)]
)
def test_every_tile(check, kind, inner, tokens):
    """Packed halves that meet within a slab, and FP8, keep a kernel for the gate."""
    activation = ("silu", "gelu", "gelu_tanh")[tokens // 10 % 3]
    check(Mixture(kind, tokens, 2, 2, 416, inner, activation=activation, seed=tokens))


@pytest.mark.only("sim", "gpu")
@pytest.mark.usefixtures("_slow")
@pytest.mark.parametrize("kind", ["plain", "int4", "int8"])
def test_many_tokens_round_the_ring(check, kind):
    check(Mixture(kind, 300, 3, 2, 672, 320))


@pytest.mark.only("sim", "gpu")
@pytest.mark.usefixtures("_slow")
def test_the_kernels_that_are_apart_give_the_same_bits(target, monkeypatch):
    """A tile of one slab cannot apply the gate, nor can a cluster gather."""
    mixture = Mixture(width=264, inner=136)
    fused = mixture.check(target)
    monkeypatch.setenv("PAGEWARP_TUNE", "gemm.slabs=1,gemm.cluster=2")
    assert torch.equal(mixture.check(target).view(torch.int16), fused.view(torch.int16))


@pytest.mark.only("sim", "gpu")
@pytest.mark.usefixtures("_slow")
def test_only_the_second_product_in_fp8(target, monkeypatch):
    mixture, fp8 = Mixture(tokens=90), Mixture("fp8")
    mixture.inputs |= {name: fp8.inputs[name] for name in ("down", "down_scales")}
    gathered = target.get(expert_layer(**mixture.place(target)))
    monkeypatch.setenv("PAGEWARP_TUNE", "gemm.cluster=2")
    assert torch.equal(target.get(expert_layer(**mixture.place(target))), gathered)


@pytest.mark.only("gpu")
@pytest.mark.parametrize("kind", ["plain", "int4"])
def test_many_tiles_for_each_block(check, kind):
    check(Mixture(kind, 3000, 24, 4, 1024, 448))


@pytest.mark.only("sim", "gpu")
def test_a_fused_gate_stores_no_factors(target):
    mixture = Mixture(**BUSY)
    mixture.inputs["ids"][10:] = -1
    placed = mixture.place(target)
    expert_layer(**placed)
    # Of the workspace's parts, the factors follow the rows.
    pairs = 2 * mixture.tokens
    factors = target.get(placed["workspace"])[pairs * 2 * mixture.width :]
    assert (factors[: pairs * 4 * mixture.inner] == 0xFF).all()


@pytest.mark.only("sim", "gpu")
def test_a_gather_asks_only_for_the_sort(target, monkeypatch, tmp_path):
    source = tmp_path / "moe/kernels/scatter.cuh"
    source.parent.mkdir(parents=True)
    source.write_text(
        'using namespace pagewarp::moe;\nstatic_assert(kConfig.step != Step::kSort, "sorts");\n'
    )
    monkeypatch.setenv("PAGEWARP_KERNEL_DIR", str(tmp_path))
    with pytest.raises((ValueError, RuntimeError), match=r"static assert.*sorts"):
        Mixture().check(target)


@pytest.mark.only("gpu")
def test_tokens_too_far_apart_to_gather(target):
    mixture = Mixture(tokens=2)
    placed = mixture.place(target)
    room = placed["x"].new_empty(2**31 + mixture.width)
    placed["x"] = room.as_strided(placed["x"].shape, (2**31, 1)).copy_(placed["x"])
    mixture.assert_right(target.get(expert_layer(**placed)))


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
def test_lists_its_kernels(arch, kind, inner, gates, gathers):
    kernels = expert_kernels(arch, Weights(kind, 32), "bfloat16", "silu", (8, 256, inner))
    texts = "".join(kernel.text for kernel in kernels)
    assert ("Gate(1)" in texts, "gathers = true" in texts) == (gates, gathers)
