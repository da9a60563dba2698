"""Mutated traces, test lists, model configs and PAGEWARP_TUNE are read right or refused clearly."""

import contextlib
import io
import json
import os
import re
import shlex
from pathlib import Path

import pytest
from harness.capped import assert_clear, fuzz
from harness.mutations import INTEGERS, mutated_json, saved

from pagewarp import _cli, _compile, _deepseek_kernels, _precompile, _trace
from pagewarp._product_kernels import Weights, product_kernels
from pagewarp.bench import _flags, _replay, _runner
from pagewarp.bench._report import Measurement
from pagewarp.bench._sweep import records
from pagewarp.bench._sweep.report import report

DATA = Path(__file__).parent / "data"
CALLS = [
    json.loads(line)
    for path in sorted(DATA.glob("trace-*.jsonl"))
    for line in path.read_text().splitlines()
]


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return type(whole) is type(part) and whole == part


def checked_call(path, draw):
    """As both commands check a trace before they use it. None if it is refused."""
    data = saved(draw, mutated_json(draw, CALLS))
    path.write_bytes(data)
    try:
        (call,) = _trace.read_trace(path)
        assert _trace.kernels_of(path, call, draw.choice((80, 90)))
    except ValueError as error:
        assert_clear(str(error), f"--trace {path}")
        assert re.search(r", line \d+: |holds no call|NUL bytes", str(error)), error
        return None
    assert holds(json.loads(data), call.fields)
    return call


def test_traces(request, tmp_path):
    fuzz(request, lambda draw: "read" if checked_call(tmp_path / "t", draw) else "refused", 800)


@pytest.fixture
def small_machine(monkeypatch):
    """Of 6 MiB, so that whatever passes the benchmark's check of memory is small."""
    sizes = {"SC_PHYS_PAGES": 1536, "SC_PAGE_SIZE": 4096}
    monkeypatch.setattr(os, "sysconf", lambda name, real=os.sysconf: sizes.get(name) or real(name))


def test_replay_counts_memory_that_is_not_in_the_tensors_of_a_call(small_machine):
    calls = {call["op"]: call for call in CALLS}
    cascade, schedule = calls["cascade"], calls["indexer_schedule"] | {"requests": 2**14}
    for call in (cascade | {"spec": cascade["spec"] | {"max_query_tokens": 2**20}}, schedule):
        (result,) = _replay.run(_trace.Call(1, call), "cpu", with_peers=False)
        assert "the tensors take" in result.failure


def test_traces_that_are_read_can_be_replayed(request, tmp_path, monkeypatch, small_machine):
    def check_once(work, set_up, device):
        candidate = set_up()
        return Measurement(1, candidate.check(lambda: candidate.call(0)))

    def attempt(draw):
        if not (call := checked_call(tmp_path / "t", draw)):
            return "refused"
        (result,) = _replay.run(call, "cpu", with_peers=False)
        refusal = r"RuntimeError: the tensors take |(Value|Type)Error: [\w.]+: "
        assert not result.failure or re.match(refusal, result.failure), (result.failure, call)
        return "read" if result.measurement else "refused"

    monkeypatch.setattr(_runner, "measure", check_once)
    fuzz(request, attempt, 500)


HEADS = {"batch_size": 3, "s_qo": 2, "s_kv": 21, "num_qo_heads": 4, "page_size": 4}
ATTENTION = HEADS | {"num_kv_heads": 2, "head_dim_qk": 64, "head_dim_vo": 64, "random_seed": 1}
LINES = [
    *({"routine": name} | ATTENTION for name in (_flags.DECODE, _flags.PAGED, _flags.RAGGED)),
    {"routine": _flags.MLA} | HEADS | {"head_dim_ckv": 512, "head_dim_kpe": 64},
]
WORDS = (
    *("", "-", "--", "-vv", "-h", "@list", "nan", "1e3", "0x10", "٣", "9" * 3000, "a\x1b[2Jb"),
    *("--causal", "--random_actual_seq_len", "--q_dtype=fp8_e4m3", "--kv_dtype=fp8_e5m2"),
    *("--out_dtype=float16", "--backends", "--case_tag", "--case_tag=-a", "--json=x"),
)


def test_test_lists(request, tmp_path):
    path = tmp_path / "list"

    def attempt(draw):
        flags = dict(draw.choice(LINES))
        for name in draw.sample(list(flags), draw.randrange(3)):
            flags[name] = draw.choice(draw.choice((INTEGERS[:15], INTEGERS, WORDS)))
        words = [str(word) for name, value in flags.items() for word in (f"--{name}", value)]
        line = shlex.join(words + draw.sample(WORDS, draw.randrange(3)))
        path.write_bytes(data := saved(draw, line))
        try:
            routine, *_ = _flags.read_testlist(path, {})
        except ValueError as error:
            assert_clear(str(error), f"--testlist {path}")
            assert re.search(r", line \d+: |has 0 cases|NUL bytes", str(error)), error
            return "refused"
        assert routine.case.name.isprintable()
        if data == line.encode():
            assert len(routine.requests) == flags["batch_size"]
            assert routine.flags.num_qo_heads == flags["num_qo_heads"]
            assert max(queries for queries, _ in routine.requests) <= flags["s_qo"]
        path.write_text(routine.command.removeprefix("pagewarp bench "))
        assert _flags.read_testlist(path, {})[0].case == routine.case
        return "read"

    fuzz(request, attempt, 400)


DENSE = {"num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 512, "dtype": "float16"}
LAYERS = DENSE | {"intermediate_size": 1024, "rms_norm_eps": 1e-5, "vocab_size": 1000}
GROUPS = {"g": {"weights": {"type": "int", "num_bits": 4, "group_size": 128, "symmetric": True}}}
CONFIGS = [
    DENSE | {"head_dim": 64, "multi_query": False, "attn_config": {"alibi": True}},
    {"text_config": LAYERS | {"partial_rotary_factor": 0.5, "attn_logit_softcapping": 30.0}},
    LAYERS | {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 64}},
    LAYERS
    | {"hidden_act": "gelu", "num_experts": 8, "moe_intermediate_size": 256}
    | {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": GROUPS}},
    LAYERS
    | {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"index_n_heads": 32, "n_routed_experts": 16, "n_group": 2, "scoring_func": "sigmoid"}
    | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
]  # fmt: skip


def test_model_configs(request, tmp_path, monkeypatch):
    path = tmp_path / "config.json"

    def attempt(draw):
        path.write_bytes(data := saved(draw, mutated_json(draw, CONFIGS)))
        out, errors = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
            status = _cli.main(["precompile", "--config", str(path), "--arch", "90"])
        if status:
            assert status == 2, errors.getvalue()
            assert_clear(message := errors.getvalue().removesuffix("\n"))
            # Flags may override the heads, so the library's refusal of them names no file.
            assert f"--config {path}" in message or re.search(r"(_heads|_dim) is ", message)
            return "refused"
        for notice in errors.getvalue().splitlines():
            assert_clear(notice, " left out: ")
        config = json.loads(data)
        heads = config.get("text_config", config)["num_attention_heads"]
        assert f"heads {heads}/" in out.getvalue()
        return "read"

    monkeypatch.setenv("PAGEWARP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_precompile, "_compile_all", lambda kernels: 0)
    fuzz(request, attempt, 200)


SPEC = {"query_heads": 8, "kv_heads": 2, "head_dim": 64, "dtype": "float16", "max_query_tokens": 99}
ATTENTION_FIELDS = (
    *("math_warps", "fragments", "tile_keys", "kv_stages", "query_stages", "blocks_per_sm"),
    *("query_in_registers", "max_head_shift", "least_box_keys", "item_cost", "least_piece"),
    *("step_time", "head_dim", "kind", "kv_type", "features", "segmented"),
)
GEMM_FIELDS = (
    *("warpgroups", "slabs", "columns", "panels", "stages", "cluster", "blocks_per_sm"),
    *("splits", "token_rows"),
)


def attention(draw, arch):
    return _compile.attention_kernels(arch, "", **SPEC, batch_invariant=draw.random() < 0.5)


def gemm(draw, arch):
    return product_kernels(arch, Weights(draw.choice(("int4", "fp8"))), "float16", 256, 256)


def mla(draw, arch):
    return _deepseek_kernels.mla_kernels(arch, "bfloat16", "16-bit", sparse=draw.random() < 0.5)


TUNED = [
    ("wide", ATTENTION_FIELDS, attention),
    ("narrow", ATTENTION_FIELDS, attention),
    ("gemm", GEMM_FIELDS, gemm),
    ("mla", ("teams", "split"), mla),
]


def test_tuning(request):
    def attempt(draw):
        kernel, fields, kernels_of = draw.choice(TUNED)
        text = ",".join(
            f"{kernel}.{name}={draw.choice(draw.choice((INTEGERS[:6], INTEGERS, WORDS)))}"
            for name in draw.sample(fields, draw.choice((1, 1, 2)))
        )
        os.environb[b"PAGEWARP_TUNE"] = saved(draw, text).replace(b"\0", b"")
        try:
            assert kernels_of(draw, draw.choice((80, 90)))
        except ValueError as error:
            assert_clear(str(error), "PAGEWARP_TUNE has ")
            return "refused"
        return "read"

    fuzz(request, attempt, 800)


def test_the_names_in_a_sweep_are_safe_to_print(tmp_path):
    sample, path = json.loads((DATA / "sweep-1.json").read_text()), tmp_path / "sweep.json"
    sample["shapes"][0]["name"] = "a\ud800\x1bb"
    path.write_text(json.dumps(sample))
    assert r"a\ud800\x1bb" in report(records.read("--report", path))


def test_sweeps(request, tmp_path):
    sample, path = json.loads((DATA / "sweep-1.json").read_text()), tmp_path / "sweep.json"

    def attempt(draw):
        path.write_bytes(saved(draw, mutated_json(draw, [sample])))
        try:
            shapes = records.read("--report", path)
        except ValueError as error:
            assert_clear(str(error), f"--report {path}")
            return "refused"
        assert report(shapes).encode()
        return "read"

    fuzz(request, attempt, 400)
