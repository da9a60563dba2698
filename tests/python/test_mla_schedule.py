"""How MLA's schedule divides a batch among the teams of a large GPU, read from the workspace."""

import os
import random
import subprocess
import sys
from itertools import accumulate, pairwise

import pytest
import torch
from harness.mla import Dense, Model, Sparse, int32, put

from pagewarp import BlockTable, Status
from pagewarp._mla import MlaPlan, mla_workspace_size

pytestmark = [pytest.mark.only("sim", "gpu"), pytest.mark.kernel_sets("portable")]

SMS = 132
STEP_KEYS = 64
PIECE_STEPS = 2  # What starting and finishing a piece costs.
TILE_ROWS = 32
BOUNDARIES_OFFSET = 128


def sms_of(target):
    if hasattr(target, "library"):
        return int(os.environ.get("PAGEWARP_SIM_SMS", "4"))
    return torch.cuda.get_device_properties(target.device).multi_processor_count


@pytest.fixture
def large(target):
    if sms_of(target) < SMS:
        pytest.skip(f"needs {SMS} SMs")
    return target


@pytest.mark.only("sim")
def test_this_file_on_a_large_simulated_gpu(target):
    if sms_of(target) >= SMS:
        pytest.skip("this is that run")
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    command += ["--target=sim", f"--simulator={target.library}"]
    variables = os.environ | {"PAGEWARP_SIM_SMS": str(SMS)}
    child = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stdout
    assert " passed, 1 skipped" in child.stdout


@pytest.fixture
def divide(large, monkeypatch):
    """Gives each team's pieces, as their steps, for requests of 16 heads."""

    def pieces_of(lengths, teams=SMS, size="preferred", tile_rows=TILE_ROWS):
        monkeypatch.setenv("PAGEWARP_TUNE", f"mla.teams={teams}")
        query_indptr = list(accumulate((queries for queries, _ in lengths), initial=0))
        spec = {"heads": 16, "dtype": "bfloat16", "page_size": 1 << 24, "device": large.device}
        spec |= {"max_requests": len(lengths), "max_query_tokens": query_indptr[-1]}
        spec["max_query_len"] = 1 if query_indptr[-1] == len(lengths) else 1 << 20
        workspace = large.poisoned_bytes(getattr(mla_workspace_size(**spec), size))
        plan = MlaPlan(**spec, workspace=workspace)
        table = BlockTable(int32([[0] * 64] * len(lengths)), int32([keys for _, keys in lengths]))
        plan.schedule(put(large, int32(query_indptr)), put(large, table))
        assert plan.take_status() == Status.OK
        words = large.get(workspace)[BOUNDARIES_OFFSET:].view(torch.int32)[: 2 * (teams + 1)]
        return stretches(words.view(-1, 2).tolist(), group_steps(lengths, tile_rows))

    return pieces_of


def group_steps(lengths, tile_rows=TILE_ROWS):
    tokens = tile_rows // 16
    return [
        max(-(-(keys - max(queries - end, 0)) // STEP_KEYS), 1)
        for queries, keys in lengths
        for end in range(tokens, queries + tokens, tokens)
    ]


def stretches(boundaries, steps):
    """Checks that the boundaries cover every step once, and cut no empty piece."""
    dealt, team_count = boundaries[0][0], len(boundaries) - 1
    assert dealt % team_count == boundaries[0][1] == 0
    assert boundaries[-1] == [len(steps), 0]
    teams = []
    for team, ((first, first_step), (last, last_step)) in enumerate(pairwise(boundaries)):
        assert (first, first_step) <= (last, last_step)
        pieces = steps[team:dealt:team_count] + [
            (last_step if group == last else steps[group]) - (first_step if group == first else 0)
            for group in range(first, last + (last_step > 0))
        ]
        assert all(piece > 0 for piece in pieces)
        teams.append(pieces)
    return teams


def busy(teams):
    return [pieces for pieces in teams if pieces]


def test_nearly_one_request_a_team_is_not_split(divide):
    assert busy(divide([(1, 4096)] * 64, teams=66)) == [[64]] * 64


def test_equal_requests_are_cut_into_equal_pieces(divide):
    assert busy(divide([(1, 4096)] * 64)) == [[32]] * 128


def test_one_request_too_many_is_split(divide):
    assert max(map(sum, divide([(1, 4096)] * 67, teams=66))) <= 67


def test_only_what_overflows_the_waves_is_split(divide):
    assert divide([(1, 1024)] * 133, teams=66) == [[16, 16, 1]] * 16 + [[16, 16]] * 50


@pytest.mark.kernel_sets("hopper")
def test_groups_that_share_more_keys_than_l2_holds_stay_in_step(divide):
    assert busy(divide([(9, 2048)] * 32, tile_rows=64)) == [[32]] * 96


def test_a_short_request_takes_a_team_for_each_step(divide):
    assert divide([(1, 4096)]) == [[1]] * 64 + [[]] * 68


def test_the_longest_request_is_shared_evenly(divide):
    totals = [sum(pieces) for pieces in divide([(1, 1 << 30)])]
    assert max(totals) - min(totals) <= 2


def test_the_least_workspace_splits_nothing(divide):
    assert busy(divide([(1, 1 << 20)], size="minimum")) == [[1 << 14]]


@pytest.mark.parametrize("seed", range(24))
def test_random_batches_are_balanced(divide, seed):
    rng = random.Random(seed)
    longest, teams = rng.choice([300, 3000, 100_000]), rng.choice([2, 33, 66, SMS])
    lengths = [(1, rng.randint(0, longest)) for _ in range(rng.choice([1, 5, 50, 600, 2100]))]
    if seed % 3 == 0:
        lengths.insert(rng.randint(0, len(lengths)), (rng.randint(2, 5000), longest))
    loads = [sum(pieces) + PIECE_STEPS * len(pieces) for pieces in divide(lengths, teams)]
    fair = sum(steps + PIECE_STEPS for steps in group_steps(lengths)) / teams
    assert max(loads) <= fair + 10  # A split, one more piece, and a sliver at each end.


@pytest.mark.parametrize("keys", [700, 17000])
def test_merging_many_pieces(large, keys):
    Dense(large, [(1, keys)], Model(heads=3)).check()
    Sparse(large, 1, keys, Model(heads=3)).check()
