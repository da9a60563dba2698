"""The window, soft cap, ALiBi, sinks, RoPE, positions and head sizes, against float64."""

import math
from dataclasses import replace

import pytest
import torch
from harness import oracle
from harness.batch import Batch
from harness.case import POSITION_KINDS, Case, cases
from harness.forms import (
    EVERYTHING,
    FP8_CACHE,
    SPLIT,
    TOKEN_SCALES,
    UNSPLIT,
    in_every_form,
    with_options,
)
from harness.masks import Custom
from harness.step import Step, check
from harness.targets import every_kernel_set

ROPE = (1e4, 1.0)
MIXED = Case([(1, 200), (3, 129), (40, 275)])


@in_every_form
@with_options(
    window={"window_left": 37},
    long_window={"window_left": 1700},
    soft_cap={"soft_cap": 2.0},
    alibi={"alibi": True},
    sinks={"sinks": True},
    rope={"rope": ROPE},
    positions={"positions": "both"},
    everything=EVERYTHING,
)
def test_option(target, options, case):
    check(target, replace(case, **options))


@pytest.mark.parametrize("window_left", [0, 1, 63, 64, 127, 128, 129, 2**31 - 1])
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "open-right"])
def test_exact_window(target, window_left, causal):
    case = Case([(2, 290), (150, 300), (30, 9)], heads=(1, 1), scores="zero", causal=causal)
    check(target, replace(case, window_left=window_left))


@pytest.mark.parametrize("window_hint", [True, False], ids=["hinted", "unhinted"])
@cases(
    pages_of_16=SPLIT,
    pages_of_1=replace(SPLIT, page_size=1),
    pages_of_24=replace(SPLIT, page_size=24, index="table"),
    ragged=replace(SPLIT, index="ragged"),
)
def test_keys_before_the_window_are_not_read(target, case, window_hint):
    """Without the hint, most parts of a split see no key."""
    batch = Batch(replace(case, window_left=301, window_hint=window_hint))
    assert [int(unused.sum()) for unused in batch.unused_keys] == [2196, 0, 1779]
    check(target, batch)


def test_window_hint_does_not_apply_a_window(target):
    step = Step(target, Batch(replace(SPLIT, scores="zero")))
    windowed = Step(target, Batch(replace(SPLIT, window_left=10)))
    windowed.tensors, windowed.plan = step.tensors, step.plan
    windowed.schedule()
    step.run()
    step.verify()


@pytest.mark.parametrize("scores", ["large", "rising-steeply", "far-below-zero"])
def test_soft_cap_of_scores_far_past_it(target, scores):
    check(target, replace(MIXED, soft_cap=30.0, scores=scores))


def test_soft_cap_far_above_the_scores(target):
    check(target, replace(MIXED, soft_cap=1e4))


@pytest.mark.parametrize("alibi", [True, "given"], ids=["standard", "given"])
@pytest.mark.parametrize("heads", [(1, 1), (12, 3), (40, 2)], ids=str)
def test_alibi_slopes(target, heads, alibi):
    check(target, Case([(1, 150), (18, 70)], heads=heads, alibi=alibi, causal=False))


def test_row_that_sees_no_key_has_its_sink_as_lse(target):
    batch = Batch(Case([(2, 0), (30, 0), (30, 10)], sinks=True))
    out, lse = check(target, batch)
    assert batch.tensors["sinks"][1] == -math.inf
    assert (out[:52] == 0).all()
    torch.testing.assert_close(lse[:52], batch.tensors["sinks"].expand(52, -1))


@cases(unsplit=UNSPLIT, split=SPLIT)
def test_sinks_count_once(target, case):
    check(target, replace(case, sinks=True, scores="zero"))


def test_sinks_far_from_the_scores(target):
    batch = Batch(replace(MIXED, sinks=True))
    batch.tensors["sinks"][:] = torch.tensor([-1e4, 40, 1e4, -40])
    check(target, batch)


@pytest.mark.parametrize("kind", POSITION_KINDS)
@with_options(
    exact_window={"window_left": 70, "scores": "zero"},
    alibi={"alibi": True},
    rope={"rope": ROPE},
)
def test_positions(target, options, kind):
    check(target, replace(MIXED, positions=kind, margin=2, **options))


def test_listed_positions_with_split_keys(target):
    check(target, replace(SPLIT, positions="queries", window_left=1500, scores="zero"))


@pytest.mark.parametrize("rope", [ROPE, (5e5, 8.0)], ids=str)
def test_rope_at_positions_where_float32_angles_fail(target, rope):
    check(target, replace(MIXED, rope=rope, positions="both", first_key_limit=1 << 24))


@every_kernel_set
@in_every_form
def test_head_size_192_with_values_of_128(target, case):
    check(target, replace(case, head_dim=192, value_dim=128))


@every_kernel_set
@cases(unsplit=replace(UNSPLIT, views="fused"), split=replace(SPLIT, views="odd"))
def test_values_wider_than_keys_with_rope_on_a_partial_tile(target, case):
    check(target, replace(case, head_dim=40, value_dim=248, rope=ROPE, out_dtype=torch.float32))


@pytest.mark.only("cpu")
@pytest.mark.parametrize("head_dim", range(32, 257, 8))
def test_every_head_size(target, head_dim):
    check(target, replace(MIXED, head_dim=head_dim, value_dim=288 - head_dim, rope=ROPE))


def run_in_turn(target, case, changes):
    """One plan, scheduled once and told of no option, runs with each of the changes."""
    first = Step(target, Batch(case))
    first.enqueue()
    plain = first.verify()
    for options in changes:
        step = Step(target, Batch(replace(case, **options)))
        step.plan = first.plan
        step.run()
        step.verify()
    first.load(first.batch)
    first.run()
    for before, after in zip(plain, first.results(), strict=True):
        oracle.assert_same_bits(before, after)


@cases(unsplit=MIXED, split=SPLIT)
def test_options_change_between_runs_of_one_schedule(target, case):
    changes = [
        {"soft_cap": 30.0, "scale": 0.25},
        {"soft_cap": 2.0},
        {"window_left": 32},
        {"v_scale": "number", "sinks": True},
        {"rope": ROPE},
        {"rope": (100.0, 2.0)},
        {"alibi": "given"},
        {"alibi": True},
        {"masks": (Custom(),)},
    ]
    run_in_turn(target, case, changes)


def test_scales_change_between_runs_of_one_schedule(target):
    changes = [{"k_scale": "number"}, TOKEN_SCALES, {"k_scale": "head", "v_scale": "tensor"}]
    run_in_turn(target, replace(MIXED, **FP8_CACHE), changes)
