"""The sweep's shapes and its runner, as far as they go with no GPU."""

import itertools
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from harness import sweep_workers
from harness.small_cases import small

from pagewarp import _precompile
from pagewarp._cli import main
from pagewarp.bench import _sweep
from pagewarp.bench._cases import CASES, AttentionCase
from pagewarp.bench._checks import WrongResultError
from pagewarp.bench._sweep import cliffs, measure, records
from pagewarp.bench._sweep.needs import kernels_of, workspace_of
from pagewarp.bench._sweep.report import report
from pagewarp.bench._sweep.shape import Shape, alike, family_of, sizes_of
from pagewarp.bench._sweep.supervisor import Supervisor
from pagewarp.bench._workload import Candidate

SHAPES = _sweep.select(["*"])
DRAWN = [shape for shape in SHAPES if shape.role == "drawn"]


def nameless(case):
    return replace(case, name="") if "name" in vars(case) else case


def test_over_300_shapes_are_drawn_and_none_is_built_in():
    assert len({shape.name for shape in SHAPES}) == len(SHAPES)
    assert len({shape.case for shape in DRAWN} - set(map(nameless, CASES))) == len(DRAWN) >= 300
    assert {family_of(shape.case) for shape in DRAWN} >= set(map(family_of, CASES)) - {
        "calibration",
        "schedule",
    }
    batches = {sizes_of(shape.case).get("requests") for shape in DRAWN}
    assert batches >= {1, 1024}
    assert _sweep.select(["*"]) == SHAPES


def test_each_series_is_one_run_of_rising_sizes():
    runs = itertools.groupby((s for s in SHAPES if s.series), lambda shape: shape.series)
    sizes = [(name, [int(s.name.rpartition("-")[2]) for s in run]) for name, run in runs]
    assert len(dict(sizes)) == len(sizes)
    assert all(len(run) > 1 and run == sorted(set(run)) for _, run in sizes)


def test_glob_brings_the_built_in_cases_of_its_families_only():
    roles = Counter(shape.role for shape in _sweep.select(["*-ladder-tokens-1?, rope-*"]))
    assert roles["calibration"] == 2 and roles["ladder"] > 4 and not roles["built-in"]
    built_in = [shape.name for shape in _sweep.select(["mla-h8-*"]) if shape.role == "built-in"]
    assert built_in == ["mla-h16", "mla-h128"]


def test_every_shape_has_kernels_for_an_h100():
    """Listing them also puts a plan's and a product's sizes through the library's checks."""
    for shape in SHAPES[2:]:
        assert kernels_of(shape.case, 90), shape.name
        assert workspace_of(shape.case, "cpu") >= 0
    assert len(_sweep.distinct_kernels(SHAPES, 90)) < 240  # Each is seconds of one core.


@pytest.mark.parametrize("family", sorted({family_of(shape.case) for shape in SHAPES[2:]}))
def test_scaled_down_shapes_pass_their_checks(family, request):
    cases = dict.fromkeys(
        small(s.case) for s in reversed(SHAPES[2:]) if family_of(s.case) == family
    )
    for case in itertools.islice(cases, None if request.config.getoption("full") else 3):
        candidate = measure.workload(case, "cpu").candidate()
        candidate.check(lambda: candidate.call(0))  # noqa: B023
    with pytest.raises(WrongResultError):
        candidate.check(lambda: None)


def test_quick_check_sees_the_last_request_and_any_nan():
    work = measure.workload(AttentionCase("", alike(40, 1, 9), 2, 1, 16), "cpu")
    candidate = work.candidate()
    for row, factor in ((39, 1.01), (0, 1.01), *((row, torch.nan) for row in range(40))):
        with pytest.raises(WrongResultError, match=f"row {row}"):
            candidate.check(lambda: candidate.call(0)[row].mul_(factor))  # noqa: B023


@pytest.mark.only("sim", "gpu")
def test_workspace_grows_no_faster_than_the_batch_or_the_length(target):
    sizes = [workspace_of(s.case, target.device) for s in SHAPES if s.role == "growth"]
    names = [shape.series for shape in SHAPES if shape.role == "growth"][::2]
    pairs = dict(zip(names, zip(sizes[::2], sizes[1::2], strict=True), strict=True))
    assert {name: pair for name, pair in pairs.items() if pair[1] > 10.02 * pair[0]} == {}
    for name in ("decode-growth-keys", "mla-growth-keys", "sparse-mla-growth-tokens"):
        assert 0 < pairs[name][0] == pairs[name][1]


@pytest.mark.parametrize(
    ("eager_us", "expected", "replays"), [(20, 7, 9), (700, 7, 5), (2900, 7, 3), (9000, 9000, None)]
)
def test_round_has_no_rest_and_is_shorter_for_slow_calls(eager_us, expected, replays, monkeypatch):
    asked, copies, checks = [], [], []

    class Timer:
        calls = 8

        def __init__(self, candidate, _):
            self.error = candidate.check(lambda: None)

        def samples(self, count, warm, rest_seconds):
            asked.append((count, rest_seconds))
            return [7] * count

    def gpu_samples(enqueue, count, warm, rest_seconds):
        assert rest_seconds == 0
        return [enqueue(index) or eager_us for index in range(warm + count)][warm:]

    monkeypatch.setattr(measure, "GraphTimer", Timer)
    monkeypatch.setattr(measure, "gpu_samples", gpu_samples)
    candidate = Candidate(copies.append, lambda run: checks.append(run()) or 0.5)
    assert measure.one_round(candidate, 2, "cuda") == (expected, 0.5)
    assert asked == ([(replays, 0)] if replays else [])
    assert set(copies) == {0, 1} and len(checks) == 1


def test_sweep_on_the_cpu_from_shapes_to_report(tmp_path):
    names = ["topk-growth-columns-*", "gemm-w4a16-phi3-mini-tp1-*"]
    shapes = [
        replace(s, case=small(s.case))
        for s in _sweep.select(names)
        if s.role in ("growth", "drawn")
    ]
    shapes.insert(0, Shape("bad", AttentionCase("", alike(1, 1, 9), head_dim=7), "drawn"))
    measured = _sweep.run(shapes, None, tmp_path / "sweep.json")
    assert records.read("--report", tmp_path / "sweep.json") == measured
    assert "head_dim" in measured[0].timings[0].failure
    assert round(cliffs.growth(measured)[0].work) == 10
    product = {t.impl: (t.job, bool(t.us)) for t in measured[-1].timings}
    # PyTorch has that 4-bit kernel only for CUDA.
    assert product == {
        "pagewarp": ("same", True),
        "torch-bf16": ("wider", True),
        "torch-int4": ("same", False),
    }
    assert "3 of 4 shapes were timed, 1 of them beside a peer" in report(measured)


def test_process_that_ends_or_hangs_is_replaced():
    def outcome(supervisor, name):
        record = supervisor.measure(replace(DRAWN[0], name=name))
        return [timing.failure or timing.us for timing in record.timings]

    with closing(Supervisor("cpu", sweep_workers.serve, silent_seconds=0.3)) as hasty:
        assert outcome(hasty, "pagewarp hangs") == ["there was no result after 0.3 s"]
    with closing(Supervisor("cpu", sweep_workers.serve)) as supervisor:
        assert outcome(supervisor, "pagewarp faults") == ["a fault"]
        assert outcome(supervisor, "well") == [1, 1]
        for _ in range(2):
            assert outcome(supervisor, "peer ends") == [1, "the process ended with status 3"]
        assert outcome(supervisor, "well") == [1, "barred"]


def test_command_compiles_first_and_writes_as_it_goes(monkeypatch, tmp_path, capsys):
    compiled = []
    monkeypatch.setattr(_precompile, "_archs_present", lambda: [90])
    monkeypatch.setattr(_sweep, "Supervisor", lambda on: Supervisor(on, sweep_workers.serve))
    monkeypatch.setattr(_sweep.Kernel, "compile", lambda kernel: compiled.append(kernel.entry))
    path = tmp_path / "sweep.json"
    assert main(["bench", "--sweep", "--cases", "topk-ladder-k-*", "--json", str(path)]) == 0
    printed = capsys.readouterr().out
    assert compiled == ["top_k"] * 3 and "7 of 7 shapes were timed" in printed
    assert main(["bench", "--report", str(path)]) == 0
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sweep --cases decoed-*", "no shape matches 'decoed-*'; each name starts with one of"),
        ("--sweep --json kept.json", "--sweep needs a GPU"),
        ("--sweep --plot a.png", "--sweep and --plot do not go together"),
        ("--sweep --batch_size 3", "--sweep and --batch_size do not go together"),
        ("--report kept.json --json kept.json", "--report and --json do not go together"),
    ],
)
def test_bad_command_is_refused(words, message, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(_precompile, "_archs_present", list)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept.json").write_text("kept")
    assert main(["bench", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "kept.json").read_text() == "kept"
