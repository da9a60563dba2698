"""`pagewarp bench` with FlashInfer's flags, its lists, its CSV and the plot."""

import codecs
import csv
import json
import re
import shlex
import sys
import types

import pytest
import torch

import pagewarp.flashinfer
from pagewarp import _cli
from pagewarp._model_config import read_model
from pagewarp.bench import _flags, _peers, _plot, _routines, _shaped
from pagewarp.bench._report import Measurement

HEADS = "--num_qo_heads 4 --num_kv_heads 2 --head_dim_qk 32 -n 2 -d 0 --refcheck"
PAGED = f"-R {_flags.PAGED} --page_size 4 --batch_size 3 --s_qo 9 --s_kv 21 {HEADS}"
DECODE = f"-R {_flags.DECODE} --page_size 4 --batch_size 3 --s_kv 21 {HEADS}"
RAGGED = f"-R {_flags.RAGGED} --batch_size 3 --s_qo 9 --s_kv 21 {HEADS}"
MLA = (
    f"-R {_flags.MLA} --page_size 4 --batch_size 3 --s_kv 21 --num_qo_heads 4 --num_kv_heads 4 "
    "--head_dim_ckv 512 --head_dim_kpe 64 -n 2 -d 0 --refcheck"
)
KNOWN_LINE = (
    "--routine BatchPrefillWithPagedKVCacheWrapper --page_size 64 --batch_size 1 --s_qo 2000 "
    "--s_kv 2000 --num_qo_heads 4 --num_kv_heads 1 --head_dim_qk 128 --head_dim_vo 128 -vv "
    "--refcheck --kv_dtype fp8_e4m3 --generate_repro_command --num_iters 20 --backends fa2 fa3"
)
ENCODINGS = {
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n")).encode(),
}


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch, pytestconfig):
    """Returns the exit status, the rows of the CSV and all that was printed."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytestconfig.option.target == "gpu")

    def run(line):
        path = tmp_path / "results.csv"
        try:
            status = _cli.main(["bench", *shlex.split(line), "--output_path", str(path)])
        except SystemExit as stop:
            status = stop.code
        rows = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
        return status, rows, "".join(capsys.readouterr())

    return run


@pytest.mark.only("cpu", "gpu")
@pytest.mark.kernel_sets("hopper")
@pytest.mark.parametrize("q_dtype", ["fp8_e4m3", "bfloat16"])
def test_line_written_for_flashinfer_passes_its_check(target, bench, q_dtype):
    for extra in ("", "--allow_output_mismatch -n 1 -d 0 --no_cuda_graph"):
        status, rows, text = bench(f"{KNOWN_LINE} --q_dtype {q_dtype} {extra}")
        assert status == 0, text
        assert (rows[0]["backend"], rows[0]["mismatch"]) == ("pagewarp", "")
        assert float(rows[0]["error"]) > 0


@pytest.mark.parametrize(
    "line",
    [
        DECODE,
        f"{DECODE} --s_qo 4 --random_actual_seq_len",
        f"{DECODE} --s_qo 4 --spec_dec_mask full --q_dtype float16 --kv_dtype fp8_e5m2",
        f"{PAGED} --causal --random_actual_seq_len --out_dtype fp8_e4m3",
        f"{PAGED} --q_dtype fp8_e5m2 --kv_dtype fp8_e5m2",
        f"{RAGGED} --head_dim_vo 64 --s_qo 30",
    ],
)
def test_every_routine_passes_its_check(bench, line):
    status, rows, text = bench(line)
    assert status == 0, text
    assert 0 < float(rows[0]["error"]) < 0.1


@pytest.mark.only("cpu", "gpu")
@pytest.mark.kernel_sets("hopper")
@pytest.mark.parametrize(
    "flags",
    [
        "--s_qo 3 --random_actual_seq_len",
        "--q_dtype fp8_e4m3 --kv_dtype fp8_e4m3",
        "--q_dtype float16 --kv_dtype float16 --head_dim_kpe 0",
    ],
)
def test_mla_routine_passes_its_check(target, bench, flags):
    status, rows, text = bench(f"{MLA} {flags}")
    assert status == 0, text
    assert 0 < float(rows[0]["error"]) < 0.005


def test_mla_is_counted_as_flashinfer_counts_it(bench):
    _, (row, *_), _ = bench(f"{MLA} --s_qo 2 --kv_dtype fp8_e4m3")
    assert (row["head_dim_ckv"], row["head_dim_kpe"], row["causal"]) == ("512", "64", "True")
    per_unit = float(row["median_time"]) * 1e9
    assert float(row["tflops"]) * per_unit == pytest.approx(3 * 2 * (42 - 2 + 1) * 4 * 1088)
    assert float(row["tb_per_sec"]) * per_unit == pytest.approx(3 * (2 * 4 * 1088 * 2 + 21 * 576))


def test_csv_has_flashinfers_columns_and_units(bench):
    _, (row, *_), _ = bench(f"{PAGED} --causal --case_tag 'a, b' --generate_repro_command")
    assert ", ".join(list(row)[:20]) == (
        "routine, median_time, std_time, tflops, tb_per_sec, backend, resolved_backend, s_qo, "
        "s_kv, head_dim_qk, head_dim_vo, head_dim_ckv, head_dim_kpe, causal, q_dtype, kv_dtype, "
        "avg_actual_seq_len, random_actual_seq_len, is_var_seq, cute_dsl_impl"
    )
    per_unit = float(row["median_time"]) * 1e9
    assert float(row["tflops"]) * per_unit == pytest.approx(3 * 9 * (42 - 9) * 4 * 64)
    assert float(row["tb_per_sec"]) * per_unit == pytest.approx(3 * (9 * 4 + 21 * 2) * 64 * 2)
    _, (again, *_), _ = bench(row["repro_command"].removeprefix("pagewarp bench"))
    assert (again["case_tag"], again["error"]) == ("a, b", row["error"])


def test_seed_reaches_the_data(bench):
    assert len({bench(f"{PAGED} --random_seed {seed}")[1][0]["error"] for seed in (1, 2)}) == 2


def test_wrong_result_is_timed_only_if_allowed(bench, monkeypatch):
    monkeypatch.setitem(_shaped._ROW_BOUNDS, "bfloat16", 1e-9)
    status, rows, text = bench(f"{PAGED} --backends pagewarp")
    assert (status, rows, "FAILED: WrongResultError" in text) == (1, [], True)
    status, rows, text = bench(f"{PAGED} --backends pagewarp --allow_output_mismatch")
    assert (status, "MISMATCH" in text) == (0, True)
    assert "sampled rows are over" in rows[0]["mismatch"]


def test_only_a_real_flashinfer_is_a_peer(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert re.search(
        "flashinfer-fa3 +skipped: FlashInfer is not", bench(f"{PAGED} --backends fa3")[2]
    )
    monkeypatch.setitem(sys.modules, "flashinfer", pagewarp.flashinfer)
    _, rows, text = bench(PAGED)
    assert "skipped: flashinfer is pagewarp's adapter" in text
    assert [row["backend"] for row in rows] == ["pagewarp"]
    wrapper = type("Wrapper", (), {"__module__": "flashinfer.decode"})
    monkeypatch.setitem(
        sys.modules, "flashinfer", types.SimpleNamespace(**{_flags.DECODE: wrapper})
    )
    assert _peers.flashinfer_absence() is None


@pytest.mark.parametrize("line", [DECODE, f"{PAGED} --causal", f"{RAGGED} --head_dim_vo 64", MLA])
def test_peer_is_driven_through_flashinfers_api(line, bench, monkeypatch):
    """The adapter stands in for FlashInfer."""
    monkeypatch.setitem(sys.modules, "flashinfer", pagewarp.flashinfer)
    monkeypatch.setattr(_routines, "_why_not", lambda *_: None)
    monkeypatch.setattr(_peers, "workspace", lambda: torch.zeros(1 << 20, dtype=torch.uint8))
    _, rows, text = bench(line if line == MLA else f"{line} --kv_dtype fp8_e4m3 --enable_pdl")
    assert [row["backend"] for row in rows] == ["pagewarp", "fa2"], text


@pytest.mark.parametrize(
    "flag", ["--use_cupti", "--autotune", "--autotune_cache x", "--enable_pdl", "--page_size 4"]
)
def test_flag_without_effect_says_so(bench, flag):
    status, _, text = bench(f"{RAGGED} {flag}")
    assert status == 0
    assert f"{flag.split()[0]} has no effect" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{PAGED} -R {_flags.MLA}", "needs --head_dim_ckv"),
        (f"{PAGED} --head_dim_ckv 512", "--head_dim_ckv is only for BatchMLA"),
        (
            f"{MLA} --head_dim_kpe 32",
            "--head_dim_kpe is 32; for this case of MLA it must be 64 or 0",
        ),
        (f"{MLA} --kv_dtype float16", "it must be bfloat16 or fp8_e4m3"),
        (f"{MLA} --num_qo_heads 257", "heads is 257"),
        (f"{PAGED} --page_size 0", "needs --page_size"),
        (f"{PAGED} --num_kv_heads 3", "multiple of kv_heads=3"),
        (f"{PAGED} --causal --s_qo 22", "must be at most --s_kv"),
        (f"{PAGED} --s_kv 1000000000", "the limit is 1073741824"),
        (f"{PAGED} --batch_size -1", "not an integer from 1 to 65536"),
        (f"{PAGED} --backends fa9", "invalid choice: 'fa9'"),
        (f"{PAGED} --casual", "unrecognized arguments: --casual"),
        ("--batch_size 1", "--routine is missing"),
    ],
)
def test_bad_case_is_refused_before_anything_runs(bench, tmp_path, line, message):
    path = tmp_path / "list.txt"
    path.write_text(f"# Cases\n{DECODE}\n\n{line}\n")
    status, rows, text = bench(line)
    assert (status, rows, message in text) == (2, [], True)
    status, rows, text = bench(f"--testlist {path}")
    assert (status, rows, message in text, "line 4: " in text) == (2, [], True, True)


@pytest.mark.parametrize("saved", ENCODINGS.values(), ids=ENCODINGS)
def test_files_read_alike_however_they_were_saved(tmp_path, saved):
    path = tmp_path / "file"
    path.write_bytes(
        saved(f"{DECODE} --case_tag a#1 # It's short\n # No\n{PAGED} --case_tag ' #'\n")
    )
    routines = _flags.read_testlist(path, {"s_kv": 5, "random_seed": 7})
    read = [(row.flags.case_tag, row.flags.s_kv, row.case.seed) for row in routines]
    assert read == [("a#1", 21, 7), (" #", 21, 7)]
    path.write_bytes(saved("// A\n # B\n" + json.dumps({"n_head": 4, "n_embd": 256}, indent=1)))
    assert read_model(path)[:3] == (4, 4, 64)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"# None\n", "has 0 cases"),
        (b"-v\n" * 1001, "has 1001 cases"),
        (b" " * (1 << 20) + b" ", "larger than the limit of 1 MiB"),
        (b"\n\xe9", "line 2: it is not valid UTF-8"),
        (b"--case_tag 'a", "line 1: No closing quotation"),
    ],
    ids=range(5),
)
def test_unfit_list_is_refused(bench, tmp_path, data, message):
    (tmp_path / "list").write_bytes(data)
    status, _, text = bench(f"--testlist {tmp_path / 'list'}")
    assert (status, message in text) == (2, True)


def test_output_never_replaces_the_list(bench, tmp_path):
    (tmp_path / "results.csv").write_text(DECODE)
    assert bench(f"--testlist {tmp_path / 'results.csv'}")[0] == 2
    assert (tmp_path / "results.csv").read_text() == DECODE


def test_limit_is_the_longer_of_moving_and_multiplying():
    read, gemm = Measurement(10, 0, bytes_moved=1000), Measurement(10, 0, flops=1000)
    assert _plot.limit_us(Measurement(1, 0, 100, 300), read, gemm, fp8=False) == 3
    assert _plot.limit_us(Measurement(1, 0, 800, 300), read, gemm, fp8=False) == 8
    assert _plot.limit_us(Measurement(1, 0, 800, 300), read, gemm, fp8=True) == 4


def test_plot_has_ours_the_peers_and_the_limit(bench, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "list").write_text(f"{DECODE}\n{RAGGED}\n")
    status, rows, _ = bench(f"--testlist {tmp_path / 'list'} --peers --plot {tmp_path / 'a.svg'}")
    assert status == 0
    drawn = (tmp_path / "a.svg").read_text()
    for label in (*(row["backend"] for row in rows), "hardware limit", "2:ragged-3x9x21"):
        assert label in drawn
    assert len(rows) >= 4


def test_plot_is_refused_early_without_matplotlib(bench, tmp_path, monkeypatch):
    assert "must end in .png" in bench(f"{DECODE} --plot {tmp_path / 'a.txt'}")[2]
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, rows, text = bench(f"{DECODE} --plot {tmp_path / 'a.png'}")
    assert (status, rows, "pip install matplotlib" in text) == (2, [], True)
