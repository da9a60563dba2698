"""The layer of experts, against a float64 one."""

import random

import pytest
import torch
from harness import checkpoints
from harness.experts import Mixture

from pagewarp import Status, _compile
from pagewarp._moe import expert_layer, expert_workspace_bytes
from pagewarp.bench._moe import MoeWorkload
from pagewarp.bench._moe_cases import MoeCase

KINDS = ("plain", "fp8", "int4")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_weights(target, kind):
    Mixture(kind, tokens=7, width=288, inner=160).check(target)


@pytest.mark.only("cpu", "gpu")
@pytest.mark.parametrize("kind", [*KINDS, "int8"])
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_float16_and_gelu(target, kind, activation):
    Mixture(kind, dtype=torch.float16, activation=activation).check(target)


def test_random_routings_and_workspaces(target):
    for seed in range(4):
        draw = random.Random(seed)
        experts = draw.randint(3, 14)
        picks = min(draw.choice([1, 3, 9]), experts)
        mixture = Mixture(tokens=draw.randint(1, 8), experts=experts, picks=picks, seed=seed)
        if seed % 2:
            mixture.inputs["ids"] = mixture.inputs["ids"].long()
        mixture.check(target, pass_tokens=draw.randint(3, 8))


def test_one_hot_expert_that_tokens_pick_twice(target):
    mixture = Mixture(tokens=21, experts=16)
    mixture.inputs["ids"].fill_(11)
    mixture.check(target)


@pytest.mark.kernel_sets("hopper")
@pytest.mark.parametrize(
    ("kind", "tokens"), [("plain", 70), ("plain", 170), ("fp8", 140), ("int4", 140)]
)
def test_the_tiles_of_busy_experts(target, kind, tokens):
    Mixture(kind, tokens=tokens, experts=1, picks=1, width=144, inner=48).check(target)


def test_more_experts_than_a_block_has_threads(target):
    mixture = Mixture(tokens=2, experts=1100, width=8, inner=8)
    mixture.inputs["ids"][:] = torch.tensor([[1099, 3], [1024, 1023]])
    mixture.check(target)


def test_skipped_picks_add_nothing_whatever_their_weight(target):
    mixture = Mixture()
    mixture.inputs["ids"][1] = mixture.inputs["ids"][2, 0] = -1
    mixture.inputs["weights"][mixture.inputs["ids"] < 0] = torch.nan
    mixture.inputs["x"][1] = torch.nan
    mixture.check(target)
    mixture.inputs["ids"].fill_(-1)
    assert not mixture.check(target).any()


def test_expert_map(target):
    mixture = Mixture()
    mixture.inputs["expert_map"] = torch.tensor([-1, 2, 0, -1, 3, -1, 1, 9], dtype=torch.int32)
    mixture.inputs["ids"][:] = torch.tensor([[0, 1], [6, 4], [3, 5], [2, -1], [1, 6]])
    mixture.check(target)
    for bad in (7, 8):
        mixture.inputs["ids"][4, 0] = bad
        mixture.check(target, status=Status.BAD_EXPERT_ID)


@pytest.mark.parametrize("bad", [4, -2, 2**32 + 1])
def test_bad_ids_are_skipped_and_flagged(target, bad):
    mixture = Mixture()
    mixture.inputs["ids"] = mixture.inputs["ids"].long()
    mixture.inputs["ids"][3, 1] = bad
    mixture.check(target, status=Status.BAD_EXPERT_ID)


def test_in_place_in_the_least_workspace(target):
    mixture = Mixture(tokens=3)
    placed = mixture.place(target, pass_tokens=1)
    expert_layer(**placed | {"out": placed["x"]})
    mixture.assert_right(target.get(placed["x"]))


def test_a_token_of_nan_reaches_no_other(target):
    mixture = Mixture()
    clean = mixture.check(target)
    mixture.inputs["x"][2, 5] = torch.nan
    out = target.get(expert_layer(**mixture.place(target)))
    assert out[2].isnan().all()
    assert torch.equal(out[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@pytest.mark.only("gpu")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [40, 100, 200, 3000])
def test_graph_follows_any_routing(target, kind, tokens):
    mixture = Mixture(kind, tokens=tokens, experts=16, picks=5, width=384, inner=192)
    placed = mixture.place(target)
    first = expert_layer(**placed).clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        expert_layer(**placed)
    uniform = mixture.inputs["ids"]
    for ids in (torch.full_like(uniform, 9), uniform // 6 * 6 - 1, uniform):
        mixture.inputs["ids"] = ids
        placed["ids"].copy_(ids)
        graph.replay()
        mixture.assert_right(placed["out"].cpu())
    assert torch.equal(placed["out"], first)


@pytest.mark.only("gpu")
def test_more_pairs_than_a_pass_takes(target):
    Mixture(tokens=9000, experts=40, picks=32, width=64, inner=32).check(target)


def test_allocates_what_is_not_given():
    mixture = Mixture()
    mixture.assert_right(expert_layer(**mixture.inputs))
    assert expert_layer(**Mixture(tokens=0).inputs).shape == (0, 128)


def _packed(*shape, **options):
    return checkpoints.random_layer(*shape, group_size=32, **options).pack()


@pytest.mark.parametrize(
    ("kind", "name", "change", "message"),
    [
        ("plain", "x", lambda x: x.float(), "x has dtype float32"),
        ("plain", "x", lambda x: x[:, :64], r"down has shape \[4, 128, 64\]"),
        ("plain", "ids", lambda ids: ids[1:], "ids has shape"),
        ("plain", "ids", lambda ids: ids.repeat(1, 17), "picks is 34"),
        ("plain", "ids", lambda ids: ids.T.contiguous().T, "ids has .* contiguous"),
        ("plain", "weights", lambda weights: weights.half(), "weights has dtype"),
        ("plain", "gate_up", lambda matrices: matrices[:3], "gate_up has shape"),
        ("plain", "gate_up", lambda matrices: matrices.mT, "gate_up has .* stride 1"),
        ("plain", "down", lambda matrices: matrices.half(), "down has dtype"),
        ("plain", "down_scales", lambda _: torch.ones(4, 1, 1), "down_scales is given"),
        ("plain", "activation", lambda _: "relu", "activation is 'relu'"),
        ("plain", "expert_map", lambda _: torch.arange(4), "expert_map has dtype"),
        ("plain", "workspace", lambda _: torch.empty(64), "workspace"),
        ("fp8", "down_scales", lambda _: None, "down_scales is missing"),
        ("fp8", "gate_up_scales", lambda scales: scales[1:], "gate_up_scales has shape"),
        ("int4", "down_scales", lambda _: torch.ones(1), "packed weights hold their own"),
        ("int4", "down", lambda _: _packed(128, 64), "no axis of experts"),
        ("int4", "down", lambda _: _packed(4, 128, 64, dtype=torch.half), "packed for float16"),
    ],
)
def test_refuses(kind, name, change, message):
    inputs = Mixture(kind).inputs
    with pytest.raises((ValueError, TypeError), match=f"expert_layer: .*{message}"):
        expert_layer(**inputs | {name: change(inputs.get(name))})


@pytest.mark.parametrize(
    ("kind", "name"), [("plain", "gate_up"), ("fp8", "down_scales"), ("int4", "down")]
)
def test_a_workspace_may_not_be_the_weights(kind, name):
    inputs = Mixture(kind).inputs
    stored = inputs[name] = inputs[name] if kind == "int4" else inputs[name].contiguous()
    with pytest.raises(ValueError, match=f"workspace starts at the same address as {name}"):
        expert_layer(**inputs, workspace=stored.data)


def test_workspace_stops_growing():
    assert expert_workspace_bytes(2**24, 8, 64, 64) == expert_workspace_bytes(2**15, 8, 64, 64)
    with pytest.raises(ValueError, match="the inner width is 12; it must be a multiple of 8"):
        expert_workspace_bytes(1, 8, 64, 12)


@pytest.mark.parametrize("stored", ["plain", "fp8block", "int4"])
def test_lists_its_kernels(stored):
    layer = ("bfloat16", stored, "silu", 128, 2048, 768, 128, False)
    kernels = _compile._listed("expert_layer_kernels", 90, "auto", *layer)
    assert {kernel.entry for kernel in kernels} == {
        *("moe_scatter", "gemm_hopper", "layer", "moe_combine")
    }
    assert len({kernel.text for kernel in kernels}) == len(kernels)


@pytest.mark.parametrize("kind", ["bf16", "fp8block", "w4a16"])
def test_benchmark_checks_its_result(kind):
    candidate = MoeWorkload(MoeCase(kind, 3, 4, 2, 256, 128), "cpu").candidate()
    assert candidate.check(lambda: candidate.call(0)) > 0
