"""The benchmark and the demo, as far as they run with no GPU."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from pagewarp.bench import _adapter, _command, _operations, _plot, _runner
from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._cases import (
    ADAPTER,
    CASES,
    FP8,
    OPTIONS,
    AttentionCase,
    CalibrationCase,
    CostCase,
    select_cases,
)
from pagewarp.bench._checks import WrongResultError
from pagewarp.bench._deepseek_cases import DEEPSEEK, IndexerCase, MlaCase


def run_bench(*words):
    parser = argparse.ArgumentParser()
    _command.add_arguments(parser)
    return _command.main(parser.parse_args(words))


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_globs_may_repeat_or_be_joined_by_commas():
    names = [case.name for case in select_cases(["decode-1x*, verify-4", "decode-1x1k"])]
    assert names == ["verify-4", "decode-1x1k", "decode-1x32k"]


def test_glob_that_matches_nothing_is_refused(capsys):
    assert run_bench("--cases", "decode-*,decoed-*") == 2
    assert "no case matches 'decoed-*'" in capsys.readouterr().err


def test_without_a_gpu_only_cpu_cases_run(no_gpu, tmp_path, capsys):
    assert run_bench("--cases", "decode-1x1k") == 2
    path = tmp_path / "results.json"
    assert run_bench("--cases", "decode-1x1k,cost-cpu-decode-*", "--json", str(path)) == 0
    assert "no GPU: 1 of 2 cases are skipped" in capsys.readouterr().err
    rows = json.loads(path.read_text())
    assert [row["impl"] for row in rows] == ["pagewarp", "torch-float32"]
    assert all(row["us"] > 0 and row["device"].startswith("CPU") for row in rows)


def test_a_bad_count_of_threads_is_named(no_gpu, monkeypatch):
    monkeypatch.setenv("PAGEWARP_CPU_THREADS", "many")
    with pytest.raises(ValueError, match="PAGEWARP_CPU_THREADS is 'many'; it must be a number"):
        run_bench("--cases", "cost-cpu-decode*")


def test_wrong_result_is_not_timed(no_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("pagewarp.AttentionPlan.run", lambda *_, out, **__: out.zero_())
    path = tmp_path / "results.json"
    assert run_bench("--cases", "cost-cpu-decode-*", "--json", str(path)) == 1
    ours = json.loads(path.read_text())[0]
    assert ours["us"] is None
    assert "WrongResultError" in ours["failure"]


@pytest.mark.parametrize("page_size", [16, None])
@pytest.mark.parametrize(
    ("row", "factor"), [(0, 1.01), (299, 1.01), (300, 0), (123, torch.nan)], ids=str
)
def test_check_sees_first_and_last_rows_and_any_nan(page_size, row, factor):
    case = AttentionCase("", ((300, 333), (1, 70)), query_heads=4, kv_heads=2, page_size=page_size)
    work = AttentionWorkload(case, "cpu")
    candidate = work.candidate()
    assert 0 < candidate.check(lambda: candidate.call(0)) < 0.005
    with pytest.raises(WrongResultError, match=f"row {row}"):
        candidate.check(lambda: candidate.call(0)[row, 1].mul_(factor))


def shrunk(case):
    """The same types and options, on a batch that the CPU does at once."""
    requests = tuple((min(queries, 90), min(keys, 300)) for queries, keys in case.requests[:3])
    window_left = case.window_left and 50
    return replace(
        case, requests=requests, window_left=window_left, shared_prefix=case.shared_prefix // 64
    )


@pytest.mark.parametrize("case", [*FP8, *OPTIONS], ids=lambda case: case.name)
def test_fp8_and_option_cases_pass_their_check(case):
    candidate = AttentionWorkload(shrunk(case), "cpu").candidate()
    assert 0 < candidate.check(lambda: candidate.call(0)) < 0.005


@pytest.mark.parametrize("option", [{"window_left": 50}, {"soft_cap": 30}, {"tree": True}], ids=str)
def test_check_sees_a_dropped_option(option):
    plain = AttentionCase("", ((16, 300),) * 2)
    result = AttentionWorkload(plain, "cpu").candidate().call(0)
    with pytest.raises(WrongResultError):
        AttentionWorkload(replace(plain, **option), "cpu").error_of(result)


@pytest.mark.parametrize("case", ADAPTER, ids=lambda case: case.name)
def test_adapter_cases_check_the_calls_that_they_time(case, monkeypatch):
    work = AttentionWorkload(shrunk(case.batch), "cpu")
    monkeypatch.setattr(_adapter, "host_time", lambda call: (call(), 1.0)[1])
    assert 0 < _adapter.run_host(work).error < 0.005
    assert 0 < _adapter.plan_host(work).error < 0.005
    monkeypatch.setattr(_adapter, "host_time", lambda _: 1.0)
    with pytest.raises(WrongResultError):
        _adapter.plan_host(work)


def test_last_token_has_the_tighter_bound_in_fp8():
    candidate = AttentionWorkload(shrunk(FP8[0]), "cpu").candidate()
    assert candidate.check(lambda: candidate.call(0)[0].mul_(1.04)) < 0.005
    with pytest.raises(WrongResultError, match="last token"):
        candidate.check(lambda: candidate.call(0)[-1].mul_(1.04))


def shrunk_deepseek(case):
    if isinstance(case, MlaCase):
        return replace(
            case, requests=2, queries=min(case.queries, 3), keys=200, slots=case.slots and 70
        )
    if isinstance(case, IndexerCase):
        old = case.shape
        sizes = {"requests": min(old.requests, 3), "tokens": min(old.tokens, 9), "keys": 256}
        return replace(case, shape=replace(old, **sizes, picks=old.picks and 40))
    return replace(case, rows=3)


@pytest.mark.parametrize("case", DEEPSEEK, ids=lambda case: case.name)
def test_deepseek_cases_check_the_calls_that_they_time(case):
    work = _operations.workload_of(shrunk_deepseek(case), "cpu")
    candidate = work.scheduler() if getattr(case, "schedule", False) else work.candidate()
    assert candidate.check(lambda: candidate.call(0)) < 0.005
    with pytest.raises(WrongResultError):
        candidate.check(lambda: None)


def test_every_case_has_a_name_of_its_own_a_workload_and_room_in_the_plot():
    assert len({case.name for case in CASES}) == len(CASES) <= _plot.MAX_CASES
    kinds = {type(case) for case in CASES} - {AttentionCase, CalibrationCase, CostCase}
    assert kinds == set(_operations.WORKLOADS)


def test_case_whose_inputs_cannot_be_built_is_a_failed_row(monkeypatch):
    def refuse(*_):
        raise ValueError("no inputs")

    [case] = select_cases(["silu-mul-16"])
    monkeypatch.setitem(_operations.WORKLOADS, type(case), refuse)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    [row] = _runner.run_case(case, with_peers=False)
    assert "no inputs" in row.failure


def test_demo_checks_its_result():
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pagewarp.demo"]
    output = subprocess.check_output(command, env=variables, text=True)
    assert "device: CPU" in output
    assert "against float64: right" in output
