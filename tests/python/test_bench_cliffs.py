"""The sweep's report, on made-up timings."""

import json
from pathlib import Path

import pytest

from pagewarp._cli import main
from pagewarp.bench._sweep import cliffs, records
from pagewarp.bench._sweep.records import Record, Timing

SAMPLE = Path(__file__).parent / "data" / "sweep-1.json"


def timed(name, us, *peers, role="drawn", family="decode", **facts):
    return Record(name, family, role, timings=(Timing("pagewarp", us=us), *peers), **facts)


def factors(found):
    return [(cliff.name, round(cliff.factor, 3)) for cliff in found]


def test_same_job_cliff_is_over_a_tenth_behind_the_fastest_such_peer():
    peers = Timing("slow", us=200), Timing("fast", us=100), Timing("broken", failure="no")
    easier = Timing("dense", "easier", us=10)
    shapes = [timed(str(us), us, *peers, easier) for us in (50, 109, 111, 300, None)]
    assert factors(cliffs.behind_same_job(shapes)) == [("300", 3), ("111", 1.11)]


@pytest.mark.parametrize("job", ["easier", "wider"])
def test_other_job_is_held_against_the_nearest_built_in_case_with_that_peer(job):
    def shape(name, us, batch, peer="dense", **rest):
        return timed(name, us, Timing(peer, job, us=100), sizes={"batch": batch}, **rest)

    shapes = [
        shape("small", 80, 1, role="built-in"),
        shape("large", 120, 256, role="built-in"),
        shape("other peer", 10, 32, "flash", role="built-in"),
        shape("other family", 10, 32, role="built-in", family="mla"),
        shape("near large in the logarithm", 131, 32),
        shape("behind large", 144, 32),
        shape("behind small", 96.8, 8),
        shape("alone", 999, 8, family="select"),
    ]
    found = cliffs.behind_other_job(shapes)
    assert factors(found) == [("behind small", 1.21), ("behind large", 1.2)]
    assert "large has 1.20" in found[1].detail


def series(role, name, *shapes):
    return [
        timed(
            f"{name}-{i}",
            us,
            role=role,
            series=name,
            **dict(zip(("flops", "bytes_moved", "workspace_bytes"), work, strict=False)),
        )
        for i, (us, *work) in enumerate(shapes)
    ]


@pytest.mark.parametrize(
    ("rungs", "expected"),
    [
        ([(10, 100, 0), (20, 200, 0), (24, 201, 0)], []),
        ([(10, 100, 100), (20, 200, 101)], []),  # Either kind of work may explain it.
        ([(10, 0, 100), (15, 0, 100), (30, 0, 110)], [("a-2", 1.818), ("a-1", 1.5)]),
        ([(30, 0, 4095), (10, 0, 4096)], [("a-0", 3)]),
        ([(30, 0, 300), (10, 0, 100)], []),
        ([(1.2, 0, 100), (2.1, 0, 100)], []),  # Under a microsecond.
        ([(10, 0, 100), (None, 0, 0), (20, 0, 100)], [("a-2", 2)]),
    ],
)
def test_step_is_time_that_the_work_does_not_explain(rungs, expected):
    shapes = series("ladder", "a", *rungs) + series("ladder", "b", (900, 1, 1))
    assert factors(cliffs.steps(shapes)) == expected


@pytest.mark.parametrize(
    ("large", "holds"),
    [((109, 1000, 0, 80), True), ((111, 1000, 0, 8), False), ((50, 1000, 0, 81), False)],
)
def test_growth_holds_if_time_and_workspace_keep_to_the_work(large, holds):
    [pair] = cliffs.growth(series("growth", "a", (10, 100, 0, 8), large))
    assert (pair.work, pair.holds) == (10, holds)


def test_file_is_whole_after_each_record(tmp_path):
    shapes, path = records.read("--report", SAMPLE), tmp_path / "sweep.json"
    with records.appending(path) as append:
        for count, record in enumerate(shapes):
            assert records.read("--report", path) == shapes[:count]
            append(record)
    assert path.read_text() == SAMPLE.read_text()


def test_report_marks_a_ratio_that_would_beat_the_hardware(tmp_path, capsys):
    stored = json.loads(SAMPLE.read_text())
    (built_in,) = (shape for shape in stored["shapes"] if shape["role"] == "built-in")
    built_in["timings"][1]["us"] = 120
    (tmp_path / "sweep.json").write_text(json.dumps(stored))
    main(["bench", "--report", str(tmp_path / "sweep.json")])
    assert "has 0.25; it would need 11.0 us, under its limit of 20.0" in capsys.readouterr().out


def test_report_of_the_stored_sample(capsys):
    assert main(["bench", "--report", str(SAMPLE)]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "made-up-drawn 60.0 20.0 dense 40.0 (easier), flash 50.0",
        "made-up-built-in 30.0 10.0 dense 30.0 (easier)",
        "1.20x made-up-drawn: 60.0 us; flash 50.0",
        "1.50x made-up-drawn: 60.0 us, 1.50 of dense; made-up-built-in has 1.00",
        "2.00x made-up-ladder-1: 20.0 us; made-up-ladder-0 10.0; work x1.00",
        "FASTER made-up-growth: work x10.0, time x20.0, workspace x1.0",
        "pagewarp on made-up-failure: RuntimeError: a fault",
        "broken, 1 in all, first on made-up-drawn: RuntimeError: no kernel",
        "6 of 7 shapes were timed, 2 of them beside a peer, in 0 s on no device.",
    } <= set(lines)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.pop("format"), 'its "format" must be'),
        (lambda stored: stored.update(version=2), 'its "version" is 2; it must be 1'),
        (lambda stored: stored.update(shapes=[{}] * 4001), "a list of up to 4000"),
        (lambda stored: stored["shapes"].append(3), 'shape 9 has no valid "name"'),
        (lambda stored: stored["shapes"][2].update(sizes={"n": 0}), 'shape 2 has no valid "sizes"'),
        (lambda stored: stored["shapes"][0].update(flops=10**400), 'no valid "flops"'),
        (lambda stored: stored["shapes"][0]["timings"][0].update(us=float("nan")), 'valid "us"'),
        (lambda stored: stored["shapes"][0]["timings"][0].update(job=[]), 'no valid "job"'),
    ],
)
def test_bad_file_is_refused_with_the_place(change, message, tmp_path, capsys):
    stored = json.loads(SAMPLE.read_text())
    change(stored)
    (tmp_path / "bad.json").write_text(json.dumps(stored))
    assert main(["bench", "--report", str(tmp_path / "bad.json")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "[]", "[" * 100_000, " " * (4 << 20 | 1)], ids=len)
def test_other_text_is_refused(text, tmp_path, capsys):
    (tmp_path / "bad.json").write_text(text)
    assert main(["bench", "--report", str(tmp_path / "bad.json")]) == 2
    assert "--report" in capsys.readouterr().err
