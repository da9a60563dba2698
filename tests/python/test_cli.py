"""The `pagewarp` command."""

import json
import os
import subprocess
import sys

import pytest

import pagewarp
from pagewarp import _cli, _precompile
from pagewarp import _deepseek_kernels as deepseek
from pagewarp._compile import attention_kernels
from pagewarp._layer_kernels import layer_kernels, rope_kernels
from pagewarp._product_kernels import Weights, expert_kernels, product_kernels, routing_kernels
from pagewarp._sampling_kernels import score_kernels

LLAMA = {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "torch_dtype": "bfloat16",
}
WHOLE_LLAMA = LLAMA | {"intermediate_size": 14336, "rms_norm_eps": 1e-5, "vocab_size": 128256}
DEEPSEEK = LLAMA | {
    "head_dim": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGEWARP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("PAGEWARP_KERNELS", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and returns its exit status, output and errors."""

    def run(*arguments):
        try:
            status = _cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def requested(monkeypatch):
    """The kernels that `precompile` asks for, which are then not compiled."""
    kernels = []
    monkeypatch.setattr(_precompile, "_compile_all", lambda found: kernels.extend(found) or 0)
    return kernels


@pytest.fixture
def config_file(tmp_path):
    def write(content):
        path = tmp_path / "config.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


def in_new_process(*arguments, **variables):
    # Hiding PyTorch shows that it is not needed, and saves the seconds of its import.
    program = """
import runpy, sys
sys.modules["torch"] = None
runpy.run_module("pagewarp", run_name="__main__")
"""
    return subprocess.run(
        [sys.executable, "-c", program, *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )


def assert_refused(result, status, text):
    assert result[:2] == (status, "")
    assert text in result[2]
    assert result[2].startswith("pagewarp")
    assert result[2].count("\n") == 1


def test_version(command):
    assert command("--version") == (0, f"pagewarp {pagewarp.__version__}\n", "")


@pytest.mark.parametrize(("arguments", "text"), [
    ("", "required: COMMAND"),
    ("compile", "invalid choice: 'compile'"),
    ("cache purge", "invalid choice: 'purge'"),
    ("bench --cases nothing", "nothing"),
    ("precompile", "give --config, or --query-heads and --head-dim"),
    ("precompile --query-heads 0", "--query-heads: '0' is not a positive integer"),
    ("precompile --query-heads 8 --head-dim 100", "head_dim is 100; it must be a multiple of 8"),
    ("precompile --query-heads 8 --kv-heads 3 --head-dim 64", "multiple of kv_heads=3"),
    ("precompile --query-heads 8 --head-dim 64 --arch 75", "sm_75; it must be one of sm_80"),
    ("precompile --query-heads 8 --head-dim 64 --arch hopper", "'hopper' is not an architecture"),
    ("precompile --query-heads 8 --head-dim 64 --dtype float32", "invalid choice: 'float32'"),
    ("precompile --query-heads 8 --head-dim 64 --tensor-parallel-size 3", "must divide the 8"),
    ("precompile --query-heads 8 --head-dim 64 --value-dim 260", "value_dim is 260; it must be"),
    ("precompile --query-heads 8 --head-dim 64 --features rope,cap", "'cap' is not one of"),
    ("precompile --query-heads 8 --head-dim 64 --kv-dtype float16", "16-bit types do not mix"),
    ("precompile --config missing.json", "missing.json cannot be read: No such file"),
])  # fmt: skip
def test_bad_usage_is_one_line(command, arguments, text):
    assert_refused(command(*arguments.split()), 2, text)


@pytest.mark.parametrize(("content", "text"), [
    ("{", "is not JSON"),
    ("[]", "it must hold a JSON object"),
    ({"hidden_size": 4096}, "num_attention_heads is missing"),
    ({"num_attention_heads": 32}, "hidden_size is missing"),
    (LLAMA | {"head_dim": "128"}, 'head_dim is "128"; it must be a positive integer'),
    (LLAMA | {"kv_lora_rank": 512}, "qk_nope_head_dim is missing"),
])  # fmt: skip
def test_bad_config_is_one_line(command, config_file, content, text):
    assert_refused(command("precompile", "--config", config_file(content)), 2, text)


@pytest.mark.parametrize(("content", "flags", "summary"), [
    (LLAMA, "", "heads 32/8, head size 128, bfloat16,"),
    (LLAMA, "--tensor-parallel-size 4", "heads 8/2, head size 128, bfloat16,"),
    (LLAMA, "--tensor-parallel-size 16", "heads 2/1, head size 128, bfloat16,"),
    (LLAMA, "--head-dim 64 --dtype float16", "heads 32/8, head size 64, float16,"),
    (LLAMA | {"head_dim": None, "num_key_value_heads": None}, "", "heads 32/32, head size 128,"),
    ({"dtype": "float16", "text_config": {"num_attention_heads": 8, "head_dim": 256}}, "",
     "heads 8/8, head size 256, float16,"),
    ({"n_head": 12, "n_embd": 768, "multi_query": True, "torch_dtype": "float32"}, "",
     "heads 12/1, head size 64, bfloat16 and float16,"),
    (DEEPSEEK, "--operation attention", "heads 32/32, head size 192/128, bfloat16, sm_"),
    (DEEPSEEK | {"kv_lora_rank": 256}, "", "heads 32/32, head size 192/128, bfloat16, sm_"),
    (DEEPSEEK, "", "attention and mla and append_mla, heads 32/32, head size 192/128,"),
    (DEEPSEEK | {"index_n_heads": 16}, "",
     "attention and mla and append_mla and sparse_mla and top_k, heads"),
    (LLAMA | {"attn_logit_softcapping": None, "alibi": False}, "",
     "heads 32/8, head size 128, bfloat16, sm_"),
    (LLAMA | {"attn_logit_softcapping": 50.0, "alibi": True}, "",
     "heads 32/8, head size 128, bfloat16, features soft_cap+alibi,"),
    (LLAMA | {"attn_config": {"alibi": True}}, "",
     "heads 32/8, head size 128, bfloat16, features alibi,"),
    (LLAMA | {"model_type": "bloom"}, "", "heads 32/8, head size 128, bfloat16, features alibi,"),
    (LLAMA | {"alibi": True}, "--features none --features rope",
     "heads 32/8, head size 128, bfloat16, features none and rope,"),
])  # fmt: skip
def test_config_gives_the_shapes_of_one_rank(
    command, config_file, requested, content, flags, summary
):
    status, out, _ = command("precompile", "--config", config_file(content).parent, *flags.split())
    assert status == 0
    assert out.startswith(summary)
    assert f": {len(requested)} compiled" in out


def test_precompile_covers_a_deepseek_v32_model(command, config_file, requested):
    config = config_file(DEEPSEEK | {"index_n_heads": 64, "index_head_dim": 128})
    assert command("precompile", "--config", config, "--arch", "90")[0] == 0
    needed = {
        *deepseek.mla_kernels(90, "bfloat16", "16-bit", sparse=False),
        *deepseek.indexer_schedule_kernels(90),
        *deepseek.top_k_kernels(90, "float32"),
    }
    for cache in ("16-bit", "records"):
        needed.update(deepseek.mla_kernels(90, "bfloat16", cache, sparse=True))
        needed.update(deepseek.append_mla_kernels(90, "bfloat16", cache))
    for fp4 in (False, True):
        needed.update(deepseek.append_indexer_kernels(90, "bfloat16", fp4))
        for tokens in (None, *range(1, 9)):
            needed.update(deepseek.indexer_kernels(90, fp4, 64, tokens))
    assert needed < set(requested)
    assert len(set(requested)) == len(requested)
    assert not set(deepseek.indexer_kernels(90, False, 32, 1)) & set(requested)


def test_precompile_covers_the_other_layers_of_a_rank(command, config_file, requested):
    flags = ("--tensor-parallel-size", 2, "--arch", 90)
    status, out, err = command("precompile", "--config", config_file(WHOLE_LLAMA), *flags)
    assert (status, err) == (0, "")
    assert out.startswith("attention and layers and sampling, heads 16/4,")
    assert set(requested) > {
        *layer_kernels(90, "rms", "bfloat16", 4096, residual=True, weights=1),
        *layer_kernels(90, "silu", "bfloat16", 7168),
        *rope_kernels(90, "bfloat16", 128, cos_sin_dtype="float32", value_dim=128),
        *score_kernels(90, "float32", "logits"),
    }
    assert len(set(requested)) == len(requested)


@pytest.mark.parametrize("settings", [
    {"partial_rotary_factor": 0.25, "rope_parameters": {"rope_theta": 1e4}},
    {"rope_parameters": {"partial_rotary_factor": 0.25}},
    {"rotary_pct": 0.25},
    {"partial_rotary_factor": 0.5, "rope_parameters": {"partial_rotary_factor": 0.25}},
])  # fmt: skip
def test_precompile_finds_the_rotated_share_of_a_head(command, config_file, requested, settings):
    config = config_file(WHOLE_LLAMA | settings)
    assert command("precompile", "--config", config, "--arch", 90)[0] == 0
    assert set(requested) > set(rope_kernels(90, "bfloat16", 128, rotary_dim=32))


def compressed(activations=None, **weights):
    scheme = {"weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}}


@pytest.mark.parametrize(("quantization", "weights"), [
    ({"quant_method": "fp8"}, Weights("fp8")),
    ({"quant_method": "fp8", "weight_block_size": [128, 128]}, Weights("fp8block")),
    ({"quant_method": "gptq", "bits": 8, "group_size": -1, "desc_act": True}, Weights("int8")),
    ({"quant_method": "gptq", "bits": 4, "group_size": 96, "desc_act": True},
     Weights("int4", 32, act_order=True)),
    ({"quant_method": "awq", "bits": 4, "group_size": 64}, Weights("int4", 64, zero_points=True)),
    (compressed({"num_bits": 8}, type="int", num_bits=8), Weights("w8a8")),
    (compressed(type="int", num_bits=4, group_size=128), Weights("int4")),
])  # fmt: skip
def test_precompile_reads_the_format_of_the_weights(
    command, config_file, requested, quantization, weights
):
    config = config_file({"text_config": WHOLE_LLAMA, "quantization_config": quantization})
    assert command("precompile", "--config", config, "--arch", 90)[0] == 0
    assert {k for k in requested if k.entry.startswith(("gemm_", "packed_"))} == {
        kernel
        for shape in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
        for kernel in product_kernels(90, weights, "bfloat16", *shape)
    }


def test_precompile_covers_experts(command, config_file, requested):
    router = {"scoring_func": "sigmoid", "n_group": 8, "topk_method": "noaux_tc"}
    config = config_file(
        WHOLE_LLAMA | router | {"n_routed_experts": 256, "moe_intermediate_size": 768}
    )
    assert command("precompile", "--config", config, "--arch", 90)[0] == 0
    assert set(requested) > {
        *routing_kernels(90, "float32", 256, "sigmoid", 8, True),
        *expert_kernels(90, Weights("plain"), "bfloat16", "silu", (256, 4096, 768)),
    }


@pytest.mark.parametrize(("operation", "settings", "text"), [
    ("layers", {"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
    ("layers", {"partial_rotary_factor": "half"}, 'partial_rotary_factor is "half"'),
    ("products", {"quantization_config": {"quant_method": "gptq", "bits": 3}}, "in 4 or 8 bits"),
    ("products", {"quantization_config": compressed(type="float", num_bits=4)}, "config_groups"),
    ("experts", {"num_experts": 8, "moe_intermediate_size": 12}, "a multiple of 8"),
])  # fmt: skip
def test_layers_with_no_kernel_are_an_error_only_if_named(
    command, config_file, requested, operation, settings, text
):
    flags = ("precompile", "--config", config_file(WHOLE_LLAMA | settings))
    status, out, err = command(*flags)
    assert status == 0
    assert operation not in out.partition(":")[0]
    assert f"{operation} left out: " in err
    assert_refused(command(*flags, "--operation", operation), 2, text)
    assert_refused(command("precompile", "--operation", operation), 2, "needs --config")


def test_deepseek_operations_need_no_model(command, requested):
    status, out, _ = command("precompile", "--operation", "top_k", "--arch", "80")
    assert (status, {kernel.entry for kernel in requested}) == (0, {"top_k"}), out
    flags = "precompile --operation mla --kv-dtype float8_e5m2"
    assert_refused(command(*flags.split()), 2, "MLA has no kernel for these types")


@pytest.mark.parametrize("query_heads", [8, 32, 512])
def test_precompile_covers_every_plan_of_the_model(command, requested, query_heads):
    flags = f"--query-heads {query_heads} --kv-heads 8 --head-dim 128 --arch sm_90a --arch 80"
    assert command("precompile", *flags.split())[0] == 0
    needed = {
        kernel
        for arch in (80, 90)
        for dtype in ("float16", "bfloat16")
        for page_size in (None, 1, 16, 256)
        for requests, tokens, longest in ((1, 1, 1), (256, 256, 1), (64, 256, 4), (9, 10**6, None))
        for kernel in attention_kernels(
            arch,
            query_heads=query_heads,
            kv_heads=8,
            head_dim=128,
            dtype=dtype,
            page_size=page_size,
            max_requests=requests,
            max_query_tokens=tokens,
            max_query_len=longest,
        )
    }
    assert set(requested) == needed
    assert len(requested) == len(needed)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_precompile_follows_the_types_and_features(command, requested, batch_invariant):
    flags = """--query-heads 8 --head-dim 192 --value-dim 128 --dtype float16 --arch 90
        --kv-dtype float8_e4m3fn --out-dtype float32
        --features none --features soft_cap,key_scales"""
    assert command("precompile", *flags.split(), *["--batch-invariant"] * batch_invariant)[0] == 0
    assert set(requested) == {
        kernel
        for features in ((), ("key_scales", "soft_cap"))
        for kernel in attention_kernels(
            90,
            features=features,
            query_heads=8,
            kv_heads=8,
            head_dim=192,
            value_dim=128,
            dtype="float16",
            kv_dtype="float8_e4m3fn",
            out_dtype="float32",
            max_query_tokens=999,
            batch_invariant=batch_invariant,
        )
    }
    assert len(requested) == (3 if batch_invariant else 5)


def test_precompile_refuses_a_cache_it_cannot_write(command, cache):
    cache.write_text("a file where the folder should be")
    assert_refused(
        command("precompile", "--query-heads", 1, "--head-dim", 32), 1, "cannot be written"
    )


def test_precompile_fills_a_cache_that_serves_without_a_compiler(command, cache):
    flags = ["--query-heads=1", "--head-dim=32", "--dtype=float16", "--arch=80"]
    no_compiler = {"PAGEWARP_NVRTC_LIBRARY": str(cache / "missing.so")}
    failed = in_new_process("precompile", *flags, **no_compiler)
    assert failed.returncode == 1
    assert failed.stderr.splitlines()[-1].startswith("pagewarp precompile: NVRTC")

    count = len(
        attention_kernels(
            80, query_heads=1, kv_heads=1, head_dim=32, dtype="float16", max_query_tokens=999
        )
    )
    first = in_new_process("precompile", *flags)
    assert first.stdout.endswith(f"{count} compiled, 0 already in {cache}\n"), first.stderr
    assert f"{count}/{count}" in first.stderr
    second = in_new_process("precompile", *flags, **no_compiler)
    assert second.stdout.endswith(f"0 compiled, {count} already in {cache}\n"), second.stderr

    (cache / "notes.txt").write_text("not pagewarp's")
    assert command("cache")[1].startswith(f"{cache}: {count} kernels, ")
    assert command("cache", "clear")[1].startswith(f"{cache}: removed {count} kernels, ")
    assert command("cache", "show") == (0, f"{cache}: 0 kernels, 0.0 MiB\n", "")
    assert (cache / "notes.txt").exists()


def test_doctor_passes_with_or_without_a_gpu(cache):
    result = in_new_process("doctor")
    assert result.returncode == 0, result.stdout
    findings = [line.split()[:2] for line in result.stdout.splitlines()]
    assert all(["ok", topic] in findings for topic in ("nvrtc", "cache", "compile"))
    assert ["ok", "run"] in findings or "no GPU" in result.stdout
    assert str(cache) in result.stdout


def test_doctor_gives_the_remedy(cache):
    result = in_new_process("doctor", PAGEWARP_NVRTC_LIBRARY=str(cache / "missing.so"))
    assert "missing.so" in result.stdout
    assert "unset PAGEWARP_NVRTC_LIBRARY" in result.stdout
