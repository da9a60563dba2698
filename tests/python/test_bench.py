"""The benchmark and the demo, as far as they run with no GPU."""

import argparse
import json
import os
import subprocess
import sys

import pytest
import torch

from pagewarp import bench
from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._cases import AttentionCase, select_cases
from pagewarp.bench._checks import WrongResultError


def run_bench(*words):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.main(parser.parse_args(words))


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


def test_demo_checks_its_result():
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pagewarp.demo"]
    output = subprocess.check_output(command, env=variables, text=True)
    assert "device: CPU" in output
    assert "against float64: right" in output
