"""The text readers at their limits, and each kind of fault that mutated input has found in them."""

import json
import os
import threading
from pathlib import Path

import pytest
from harness.capped import assert_clear, capped

from pagewarp import _compile, _model_layers, _trace
from pagewarp._model_config import read_model
from pagewarp._product_kernels import Weights, product_kernels
from pagewarp.bench import _flags

MIB = 1 << 20
CALL = '{"version":2,"op":"indexer_schedule","requests":2}'
VARIANT = (Path(__file__).parent / "data" / "trace-v1.jsonl").read_text().splitlines()[2]
CASE = f"-R {_flags.RAGGED} --s_kv 9 --num_qo_heads 1 --num_kv_heads 1 --head_dim_qk 64"
MODEL = {"num_attention_heads": 8, "hidden_size": 512, "intermediate_size": 1024}
# By flag: the reader, a valid file, and the limit in MiB.
READERS = {
    "--trace": (_trace.read_trace, CALL, 64),
    "--testlist": (lambda path: _flags.read_testlist(path, {}), f"{CASE} --batch_size 1", 1),
    "--config": (read_model, json.dumps(MODEL), 16),
}
each_reader = pytest.mark.parametrize("flag", READERS)


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "file"
    (tmp_path / "file").unlink(missing_ok=True)  # Some are large.


def outcome(flag, path, text=None):
    """The refusal, or "read"."""

    def attempt(_):
        try:
            assert READERS[flag][0](path)
        except ValueError as error:
            assert_clear(str(error), f"{flag} {path}")
            return str(error)
        return "read"

    if text is not None:
        path.write_bytes(text.encode())
    return next(iter(capped(attempt)))


@each_reader
def test_size_of_a_file(flag, path):
    _, valid, mib = READERS[flag]
    assert outcome(flag, path, f"{valid}\n#".ljust(mib * MIB)) == "read"
    for size in (mib * MIB + 1, 1 << 36):
        os.truncate(path, size)
        assert f"limit of {mib} MiB" in outcome(flag, path)


def test_number_of_lines(path):
    assert outcome("--trace", path, CALL + "\n" * 2**20) == "read"
    for text in (CALL + "\n" * 2**20 + "#", "\r" * (64 * MIB), "\n\ufeff" * (16 * MIB)):
        assert "limit of 1048576 lines" in outcome("--trace", path, text)


def test_length_of_a_line(path):
    assert outcome("--trace", path, CALL[:-1].ljust(MIB - 1) + "}") == "read"
    for line in (CALL[:-1].ljust(MIB) + "}", "[" + "[]," * (21 * MIB) + "0]"):
        assert "line 1: it is over the limit of 1048576" in outcome("--trace", path, line)
    tagged = f"{CASE} --batch_size 1 --case_tag "
    assert outcome("--testlist", path, tagged.ljust(4096, "x")) == "read"
    for line in (tagged.ljust(4097, "x"), "x" * MIB, "-v " * (MIB // 3)):
        assert "line 1: it is over the limit of 4096" in outcome("--testlist", path, line)


def test_number_of_calls(path):
    lines = [f'{CALL[:-1]},"n":{index}}}\n' for index in range(2**16 + 1)]
    assert outcome("--trace", path, "".join(lines[1:] * 2)) == "read"
    assert "has 65537 calls; the limit is 65536" in outcome("--trace", path, "".join(lines))


def test_requests_of_a_whole_list(path):
    line = f"{CASE} --batch_size 65536\n"
    assert outcome("--testlist", path, line * 16) == "read"
    assert "line 17: the batches so far" in outcome("--testlist", path, line * 1000)


@each_reader
def test_a_pipe_is_read_if_it_has_a_writer_and_is_never_waited_for(flag, path):
    os.mkfifo(path)
    assert "is a pipe that nothing writes to" in outcome(flag, path)
    writer = os.open(path, os.O_RDWR)
    late = threading.Timer(0.2, os.close, [writer])
    os.write(writer, READERS[flag][1].encode())
    reader = os.open(path, os.O_RDONLY)  # Keeps the content, however late the read is.
    late.start()
    assert READERS[flag][0](path)
    os.close(reader)


@each_reader
def test_a_folder_or_a_loop_of_links_is_refused(flag, path, tmp_path):
    assert "cannot be read" in outcome(flag, tmp_path)
    path.symlink_to(path)
    assert "cannot be read" in outcome(flag, path)


@pytest.mark.parametrize("flag", ["--trace", "--config"])
def test_json_of_any_depth_or_number_of_digits_is_refused_plainly(flag, path):
    key = "version" if flag == "--trace" else "n_head"
    assert "too many digits" in outcome(flag, path, f'{{"{key}":{"9" * 5000}}}')

    def attempt(depth):  # Near the interpreter's limit, a value may parse and yet not print.
        path.write_text(f'{{"{key}":{"[" * depth}{"]" * depth}}}')
        with pytest.raises(ValueError, match=rf"{key} is \[\[\[|nested too deeply"):
            READERS[flag][0](path)

    capped(attempt, [*range(900, 1000), *range(1480, 1500), *range(9980, 10_000), 200_000])


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("--trace", VARIANT.replace("// A", r"\ud800"), "variant.source is"),
        ("--trace", VARIANT.replace("// A", r"\u0000"), "variant.source is"),
        ("--trace", VARIANT.replace("[]", json.dumps(["rope"] * 17)), "up to 16 items"),
        ("--testlist", "-R \x1b[2J -\x1b[2J", r"-\x1b[2J"),
        ("--testlist", f"{CASE} --batch_size 1 --case_tag \x1b[2J", "must be printable"),
        ("--testlist", "''", "unrecognized arguments: ''"),
        ("--testlist", "--batch_size " + "9" * 4000, "is not an integer from 1 to 65536"),
        ("--config", json.dumps(MODEL | {"head_dim": 2**63}), "positive integer under 2^31"),
        ("--config", json.dumps(MODEL | {"head_dim": [0] * 9999}), "head_dim is [0, 0"),
        ("--config", json.dumps(MODEL | {"multi_query": "false"}), "must be true or false"),
        ("--config", json.dumps(MODEL | {"alibi": "false"}), "must be true or false"),
    ],
    ids=range(11),
)
def test_an_odd_value_is_refused_in_one_short_line(flag, text, message, path):
    assert message in outcome(flag, path, text)


@pytest.mark.parametrize(
    ("operation", "settings", "message"),
    [
        ("layers", {"partial_rotary_factor": 1e-9}, "leaves no channel to rotate"),
        ("layers", {"rope_interleave": "false"}, "rope_interleave is"),
        ("experts", {"num_experts": 8, "scoring_func": "\ud800"}, "scoring_func is"),
        (
            "products",
            {"quantization_config": {"quant_method": "gptq", "bits": 4, "sym": "false"}},
            "sym is",
        ),
    ],
)
def test_an_odd_setting_of_a_layer_is_not_misread(operation, settings, message, path):
    path.write_text(json.dumps(MODEL | settings))
    rank = _model_layers.Rank(read_model(path), 1, "float16")
    with pytest.raises(ValueError, match=message):
        list(_model_layers.OPERATIONS[operation](90, rank))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (b"wide.tile_keys=0", "from 8 to 1024"),
        (b"narrow.blocks_per_sm=0", "from 1 to 32"),
        (b"wide.head_dim=8", "no kernel's field"),
        (b"gemm.tile_keys=64", "no kernel's field"),
        (b"gemm.panels=33554432", "from 1 to 16"),
        (b"\xff" * 9999, r"'\?{80}\.\.\.'"),
    ],
    ids=range(6),
)
def test_tuning_that_the_host_cannot_compute_with_is_refused(entry, message):
    def attempt(_):
        os.environb[b"PAGEWARP_TUNE"] = entry
        spec = {"query_heads": 8, "kv_heads": 2, "head_dim": 64, "max_query_tokens": 99}
        with pytest.raises(ValueError, match=f"PAGEWARP_TUNE has .*{message}"):
            if entry.startswith(b"gemm"):
                product_kernels(90, Weights("fp8"), "float16", 256, 256)
            for invariant in (False, True):
                _compile.attention_kernels(
                    90, "", **spec, dtype="float16", batch_invariant=invariant
                )

    capped(attempt)


def test_one_process_tunes_several_families(monkeypatch):
    def sources():
        spec = {"query_heads": 8, "kv_heads": 2, "head_dim": 64, "max_query_tokens": 99}
        attention = _compile.attention_kernels(90, "", **spec, dtype="float16")
        return attention, product_kernels(90, Weights("fp8"), "float16", 256, 256)

    plain = sources()
    monkeypatch.setenv("PAGEWARP_TUNE", "wide.tile_keys=48,gemm.stages=2,mla.teams=3")
    assert all(tuned != usual for tuned, usual in zip(sources(), plain, strict=True))
