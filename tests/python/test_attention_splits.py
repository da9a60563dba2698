"""Ways of dividing and merging attention that only a GPU of many SMs takes."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from harness.case import E4M3, Case, cases
from harness.step import check

pytestmark = [pytest.mark.only("sim", "gpu"), pytest.mark.kernel_sets("hopper")]

SMS = "132"
LONG = Case([(1, 9000)], heads=(2, 1))
WIDE = Case([(20, 2500)], heads=(2, 1))
UNEVEN = Case([(1, keys) for keys in (841, 0, 19, 1179, 29, 130)], heads=(8, 2))


def is_small_simulator(target):
    return hasattr(target, "library") and os.environ.get("PAGEWARP_SIM_SMS") != SMS


@pytest.fixture
def large(target):
    if is_small_simulator(target):
        pytest.skip(f"needs {SMS} SMs")
    return target


@pytest.mark.only("sim")
def test_this_file_on_a_large_simulated_gpu(target):
    if not is_small_simulator(target):
        pytest.skip("this is that run")
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    command += ["--target=sim", f"--simulator={target.library}"]
    variables = os.environ | {"PAGEWARP_SIM_SMS": SMS}
    child = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stdout
    assert " passed, 1 skipped" in child.stdout


@cases(
    groups_of_8=Case([(1, 33 * 128)], heads=(16, 1)),
    groups_of_16=LONG,
    two_items=Case([(2, 5000), (1, 4500)], heads=(5, 1)),
    fp8=replace(LONG, kv_dtype=E4M3),
    rows_across_warps=replace(LONG, requests=[(3, 3000)], head_dim=256),
    wrong_hint=replace(LONG, window_left=700, window_hint=False),
)
def test_pieces_merged_in_two_levels(large, monkeypatch, case):
    monkeypatch.setenv("PAGEWARP_TUNE", "narrow.merge_cost=0")
    check(large, case)


@cases(
    plain=WIDE,
    several_tiles=Case([(70, 900), (1, 300)], heads=(2, 1), sinks=True),
    float32=replace(WIDE, head_dim=72, out_dtype=torch.float32),
    fp8=replace(WIDE, kv_dtype=E4M3, out_dtype=E4M3, out_scale="head"),
    wrong_hint=replace(WIDE, window_left=100, window_hint=False),
)
def test_wide_pieces_merged_by_the_narrow_kernel(large, monkeypatch, case):
    monkeypatch.setenv("PAGEWARP_TUNE", "wide.least_merged_later=2")
    check(large, case)


@pytest.mark.parametrize("keys", [2500, 9000])
def test_many_wide_pieces_merged_as_the_schedule_chooses(large, keys):
    check(large, replace(WIDE, requests=[(20, keys)]))


@pytest.mark.parametrize("workspace", [0.1, 1])
@cases(
    apportioned=UNEVEN,
    apportioned_wide=replace(UNEVEN, requests=[(5, 1500), (9, 40), (40, 700)]),
    poured=replace(UNEVEN, requests=[(1 + b % 4, 37 * b % 301) for b in range(150)]),
)
def test_uneven_lengths(large, case, workspace):
    check(large, replace(case, workspace=workspace))


def test_more_items_than_the_schedule_keeps_in_shared_memory(large):
    check(large, Case([(1, b % 3) for b in range(900)], heads=(3, 3)))


def test_more_rounds_of_wide_items_than_are_ranked_exactly(large):
    check(large, Case([(17, 17 + 71 * b % 150) for b in range(115)], heads=(6, 6), head_dim=32))


def test_equal_items_that_do_not_fill_the_last_block(large):
    check(large, Case([(1, 300)] * 133, heads=(1, 1)))
