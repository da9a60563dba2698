"""PAGEWARP_TRACE, and the commands that read what it writes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import traced_deepseek
from harness.traced_calls import SECRET

from pagewarp import _cli, _precompile, _trace
from pagewarp.bench._replay import case_of
from pagewarp.bench._replay_deepseek import indexer_shape, mla_case

HERE = Path(__file__).parent
SAMPLE = HERE / "data" / "trace-v1.jsonl"  # Never rewritten: every later release must open it.
DEEPSEEK = HERE / "data" / "trace-v2.jsonl"  # Likewise.
FIRST = SAMPLE.read_text().splitlines()[0]
APPEND = """
import os, threading, numpy as np, pagewarp
def append(tokens, dim=8):
    new, caches = np.ones((tokens, 1, dim), "f2"), np.ones((2, 1, 1, dim), "f2")
    pagewarp.append_kv(new, new, *caches, np.full(tokens, -1, "i4"))
"""


def python(*words, **variables):
    env = os.environ | {name: str(value) for name, value in variables.items()}
    env["PYTHONPATH"] = os.pathsep.join([str(HERE), *map(os.path.abspath, sys.path)])
    child = subprocess.run(
        [sys.executable, *words], env=env, capture_output=True, text=True, check=False
    )
    assert child.returncode == 0, child.stderr
    return child.stdout


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_distinct_call_is_recorded_once_and_without_its_data(tmp_path):
    path = tmp_path / "trace"
    python("-m", "harness.traced_calls", "cpu", PAGEWARP_TRACE=path)
    assert str(SECRET) not in path.read_text()
    stored = [row | {"device": "cpu"} for row in records(SAMPLE) if not row.get("variant")]
    assert records(path) == stored


def test_deepseek_calls_are_recorded_without_their_inner_steps(tmp_path):
    path = tmp_path / "trace"
    python("-m", "harness.traced_deepseek", "cpu", PAGEWARP_TRACE=path)
    assert str(traced_deepseek.SECRET) not in path.read_text()
    assert records(path) == [row | {"device": "cpu"} for row in records(DEEPSEEK)]


def test_threads_and_processes_append_whole_lines(tmp_path):
    script = """
append(1)
children = [os.fork() for _ in range(2)]
def work():
    for tokens in range(2, 102):
        append(tokens)
threads = [threading.Thread(target=work) for _ in range(4)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
while True:
    try:
        os.wait()
    except ChildProcessError:
        break
"""
    path = tmp_path / "trace"
    python("-c", APPEND + script, PAGEWARP_TRACE=path)
    assert sorted(row["tokens"] for row in records(path)) == sorted([1, *[*range(2, 102)] * 4])


def test_a_process_full_of_sizes_still_records_a_new_kernel(tmp_path, capsys):
    path = tmp_path / "trace"
    python("-c", APPEND + "[append(n) for n in range(1, 4200)]; append(1, 16)", PAGEWARP_TRACE=path)
    *sizes, full, last = records(path)
    assert (len(sizes), full["op"], last["head_dim"]) == (4096, "full", 16)
    assert len(_trace.read_trace(path)) == 4097
    assert "a process reached its limit" in capsys.readouterr().err


def test_unwritable_file_is_an_error_once(tmp_path):
    script = """
for tokens in (1, 1, 2):
    try:
        append(tokens)
        print("ran")
    except RuntimeError as error:
        print(error)
"""
    path = tmp_path / "missing" / "trace"
    error, *later = python("-c", APPEND + script, PAGEWARP_TRACE=path).splitlines()
    assert f"PAGEWARP_TRACE is {path}, which cannot be written (No such file" in error
    assert later == ["ran", "ran"]


def test_stored_sample_of_version_1_opens():
    calls = _trace.read_trace(SAMPLE)
    operations = [call.fields["op"] for call in calls]
    assert operations == [*["attention"] * 4, "cascade", "merge_states", "append_kv"]
    assert any(
        '// A "gain".\n' in kernel.text for kernel in _trace.kernels_of(SAMPLE, calls[2], 90)
    )


def test_lengths_are_made_up_from_shapes():
    lists, table, _, single, cascade = map(case_of, _trace.read_trace(SAMPLE)[:5])
    assert (lists.requests, lists.soft_cap, lists.window_left) == (((1, 32),) * 2, 30.5, 99)
    assert (table.requests, table.block_table) == (((1, 720),) * 2, True)  # Half of the cache.
    assert single.requests == ((1, 40),)
    assert (cascade.shared_prefix, cascade.requests) == (32, ((1, 32),) * 2)


def test_deepseek_lengths_are_made_up_from_shapes():
    calls = {call.fields["op"]: call.fields for call in _trace.read_trace(DEEPSEEK)}
    assert mla_case(calls["mla"]).batch == ((1, 144),) * 2  # Half of the cache.
    sparse, paged = mla_case(calls["sparse_mla"]), indexer_shape(calls["indexer_select"])
    assert (sparse.batch, sparse.slots, sparse.records) == (((2, 288),), 3, True)
    assert (paged.requests, paged.tokens, paged.keys, paged.picks) == (2, 2, 192, 5)


@pytest.mark.parametrize("command", ["bench", "precompile"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"version":3}', "its format version is 3, and this pagewarp reads up to 2"),
        (json.dumps(records(DEEPSEEK)[0] | {"dtype": "float16"}), "records it must be bfloat16"),
        (json.dumps(records(DEEPSEEK)[5] | {"heads": 48}), "heads is 48"),
        (FIRST[:50], "it is not JSON"),
        ("[" * 100_000, "it is nested too deeply"),
        ("[]", "it is []; it must be an object"),
        ('{"version":1,"op":"gemm"}', 'op is "gemm"; it must be one of attention'),
        (FIRST.replace('"causal"', '"casual"'), "causal is missing"),
        (FIRST.replace('"requests":2', '"requests":-2'), "batches[0].requests is -2"),
        (FIRST.replace('"kv_heads":2', '"kv_heads":3'), "multiple of kv_heads=3"),
    ],
    ids=range(10),
)
def test_bad_line_is_refused_by_number(command, line, message, tmp_path, capsys):
    path = tmp_path / "trace"
    path.write_text(f"{FIRST}\n\n{line}\n")
    assert _cli.main([command, "--trace", str(path)]) == 2
    error = capsys.readouterr().err
    assert f"--trace {path}, line 3: " in error
    assert message in error


def test_large_file_is_refused(tmp_path):
    path = tmp_path / "trace"
    with path.open("wb") as file:
        file.truncate(1 << 32)
    with pytest.raises(ValueError, match="larger than the limit of 64 MiB"):
        _trace.read_trace(path)


def test_precompile_takes_a_trace_or_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PAGEWARP_CACHE_DIR", str(tmp_path))
    kernels = []
    monkeypatch.setattr(_precompile, "_compile_all", lambda wanted: kernels.extend(wanted) or 0)
    assert _cli.main(["precompile", "--trace", str(SAMPLE), "--head-dim", "64"]) == 2
    assert "--trace and --head-dim do not go together" in capsys.readouterr().err
    assert _cli.main(["precompile", "--trace", str(SAMPLE), "--arch", "80"]) == 0
    assert {kernel.arch for kernel in kernels} == {80}
    assert {"attention_schedule", "merge_states", "append_kv"} < {k.entry for k in kernels}


@pytest.mark.only("cpu", "gpu")
@pytest.mark.kernel_sets("hopper")
def test_bench_times_every_call_but_a_variant(target, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: target.device != "cpu")
    quantising = records(SAMPLE)[-1] | {"kv_dtype": "float8_e4m3fn", "compute_scales": True}
    trace, results = tmp_path / "trace", tmp_path / "results.json"
    trace.write_text(SAMPLE.read_text() + json.dumps(quantising | {"layout": "HND"}))
    assert _cli.main(["bench", "--trace", str(trace), "--json", str(results)]) == 0
    rows = json.loads(results.read_text())
    assert "variant" in rows.pop(2)["skipped"]
    assert len(rows) == 7
    assert all(row["us"] > 0 and row["error"] < 0.05 for row in rows)


@pytest.mark.only("cpu", "gpu")
@pytest.mark.kernel_sets("hopper")
def test_bench_times_every_deepseek_call_that_has_work(target, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: target.device != "cpu")
    append, dense, sparse, append_indexer, *_ = calls = records(DEEPSEEK)
    others = [{"cache": "fp8_groups", "dtype": "float16"}, {"cache": "fp8", "rope": False}]
    calls += [call | other for call in (append, dense) for other in others]
    calls += [append | {"cache": "16-bit"}, append_indexer | {"fp4": False}, sparse | {"slots": 0}]
    trace, results = tmp_path / "trace", tmp_path / "results.json"
    trace.write_text("\n".join(map(json.dumps, calls)))
    assert _cli.main(["bench", "--trace", str(trace), "--json", str(results)]) == 0
    *rows, empty = json.loads(results.read_text())
    assert "no keys" in empty["skipped"]
    assert [row["us"] > 0 for row in rows] == [True] * 14


@pytest.mark.only("sim")
@pytest.mark.kernel_sets("hopper")
@pytest.mark.parametrize("module", ["traced_calls", "traced_deepseek"])
def test_precompile_makes_exactly_the_kernels_of_the_traced_process(target, module, tmp_path):
    def entries(cache):
        files = (file for file in cache.rglob("*") if file.is_file())
        return {file.relative_to(cache): file.stat().st_ino for file in files}

    trace, used, made = tmp_path / "trace", tmp_path / "used", tmp_path / "made"
    process = ("-m", f"harness.{module}", target.library)
    python(*process, PAGEWARP_TRACE=trace, PAGEWARP_CACHE_DIR=used)
    python("-m", "pagewarp", "precompile", "--trace", trace, PAGEWARP_CACHE_DIR=made)
    before = entries(made)
    assert len(before) > 5
    assert before.keys() == entries(used).keys()
    python(*process, PAGEWARP_CACHE_DIR=made)
    assert entries(made) == before  # Compiling would have added or replaced a file.
