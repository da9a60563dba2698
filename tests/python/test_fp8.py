"""FP8 queries, caches and outputs, and scales of every kind, against float64."""

from dataclasses import replace

import pytest
import torch
from harness import oracle
from harness.batch import Batch
from harness.case import E4M3, E5M2, SCALE_KINDS, Case, cases
from harness.forms import (
    FP8_CACHE,
    FULL_FP8,
    SPLIT,
    TOKEN_SCALES,
    UNSPLIT,
    in_every_form,
    with_options,
)
from harness.step import Step, check, exact_results
from harness.targets import every_kernel_set

MIXED = Case([(1, 200), (3, 129), (40, 275)])
both_kinds = with_options(fp8_cache=FP8_CACHE, full_fp8=FULL_FP8)


@pytest.mark.only("cpu", "gpu")
@every_kernel_set
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@both_kinds
def test_paged_prefill_that_flashinfer_cannot_compile_on_hopper(target, options, causal):
    check(target, Case([(2000, 2000)], heads=(4, 1), page_size=64, causal=causal, **options))


@every_kernel_set
@in_every_form
@with_options(
    fp8_cache=FP8_CACHE,
    full_fp8=FULL_FP8,
    fp8_cache_token_scales=FP8_CACHE | TOKEN_SCALES,
)
def test_e4m3(target, options, case):
    check(target, replace(case, **options))


@cases(unsplit=UNSPLIT, split=replace(SPLIT, views="odd", index="ragged"))
@with_options(
    fp16_over_e5m2={"dtype": torch.float16, "kv_dtype": E5M2, "out_dtype": torch.float32},
    all_e4m3={"dtype": E4M3, "out_dtype": E4M3, "out_scale": "token"},
    e5m2_over_e4m3={"dtype": E5M2, "kv_dtype": E4M3, "out_dtype": E5M2, "out_scale": "number"},
    full_fp8_token_scales=FULL_FP8 | TOKEN_SCALES,
    e4m3_over_bf16={"dtype": E4M3, "kv_dtype": torch.bfloat16, "out_dtype": torch.float16},
)
def test_other_types(target, options, case):
    check(target, replace(case, **options))


@pytest.mark.only("cpu")
@pytest.mark.parametrize("dtype", oracle.BOUNDS, ids=str)
@pytest.mark.parametrize("kv_dtype", [None, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("out_dtype", [*oracle.BOUNDS, torch.float32], ids=str)
def test_every_mix_of_types(target, dtype, kv_dtype, out_dtype):
    check(target, replace(MIXED, dtype=dtype, kv_dtype=kv_dtype, out_dtype=out_dtype))


@every_kernel_set
@cases(unsplit=replace(MIXED, views="odd"), split=SPLIT)
@with_options(
    rows_aligned_to_8_bytes=FULL_FP8 | {"head_dim": 72, "out_dtype": E4M3},
    largest_head=FP8_CACHE | {"head_dim": 256},
)
def test_head_sizes(target, options, case):
    check(target, replace(case, **options))


@pytest.mark.parametrize("kind", SCALE_KINDS)
@cases(
    paged=replace(MIXED, **FP8_CACHE),
    strided=replace(MIXED, **FP8_CACHE, layout="HND", views="odd", index="table", page_size=3),
    full_fp8=replace(MIXED, **FULL_FP8, index="ragged", layout="HND", margin=2),
)
def test_kinds_of_scale(target, case, kind):
    check(target, replace(case, q_scale=kind, k_scale=kind, v_scale=kind, out_scale=kind))


@pytest.mark.parametrize("name", ["q_scale", "k_scale", "v_scale", "out_scale"])
@pytest.mark.parametrize("kind", ["number", "head"])
def test_one_scale_alone_on_16_bit_data_with_split_keys(target, name, kind):
    check(target, replace(SPLIT, heads=(2, 2), **{name: kind}))


def test_fp8_output_saturates(target):
    batch = Batch(replace(MIXED, dtype=E4M3, out_dtype=E4M3, out_scale="token"))
    batch.tensors["out_scale"] /= 200
    for request in batch.requests:
        request.scales["out"] = batch.tensors["out_scale"][request.rows]
    out, _ = check(target, batch)
    assert (out.float().abs() == 448).float().mean() > 0.1


def test_every_e4m3_value_is_read_exactly(target):
    """With one key, each row is its value. bf16 holds all of them, subnormals too."""
    batch = Batch(Case([(1, 1), (20, 1)], index="ragged", causal=False, **FP8_CACHE))
    values = torch.arange(256).to(torch.uint8).view(E4M3).float().nan_to_num().view(2, 128)
    batch.tensors["v"][:] = values.to(E4M3)
    for request in batch.requests:
        request.v = values[None]
    out, _ = check(target, batch)
    assert (out.float() == values.repeat_interleave(2, 0)).all()


@both_kinds
@pytest.mark.parametrize("scores", ["zero", "rising", "falling"])
def test_equal_and_drifting_scores(target, options, scores):
    check(target, Case([(1, 1500), (24, 1100), (70, 70)], heads=(2, 1), scores=scores, **options))


@both_kinds
@pytest.mark.parametrize("length", [256, 257])
def test_window_longer_than_the_prompt(target, options, length, pytestconfig):
    heads = (4, 1) if pytestconfig.getoption("target") == "sim" else (32, 8)
    check(target, Case([(length, length)], heads=heads, window_left=511, **options))


@cases(
    small=Case([(1, 1), (1, 3)], page_size=3),
    window=Case([(1, 170), (30, 231)], window_left=40),
    ragged=Case([(1, 17), (30, 131)], index="ragged", margin=3),
)
@with_options(fp8_cache=FP8_CACHE | TOKEN_SCALES, full_fp8=FULL_FP8)
def test_unused_slots_and_scales_do_not_change_a_bit(target, options, case):
    case = replace(case, **options)
    zeroed = Batch(case)
    for name, tensor in zeroed.tensors.items():
        if name.removesuffix("_scale") in ("q", "k", "v"):
            tensor.copy_(tensor.float().nan_to_num(0))
    for with_nans, with_zeros in zip(check(target, case), check(target, zeroed), strict=True):
        oracle.assert_same_bits(with_nans, with_zeros)


@pytest.mark.only("cpu", "gpu")
@pytest.mark.parametrize("queries", [4, 32], ids=["narrow", "wide"])
@both_kinds
def test_error_does_not_grow_with_the_keys(target, options, queries):
    """The least workspace leaves no room to split, so one accumulator takes every key."""

    def error(keys):
        case = Case([(queries, keys)], heads=(4, 1), positive_values=True, workspace=0, **options)
        step = Step(target, Batch(case))
        step.enqueue()
        out, _ = step.verify()
        return oracle.overall_error(out, exact_results(step.batch, target.oracle_device)[0])

    assert error(32768 if target.device == "cpu" else 131072) <= 2 * error(4096)
