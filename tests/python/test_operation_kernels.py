"""The kernels of cascades, merges and appends: what `precompile` lists, and what NVRTC says."""

from collections import Counter

import pytest

from pagewarp import _cli, _compile, _precompile

MODEL = ("--query-heads", "8", "--head-dim", "128", "--dtype", "bfloat16", "--arch", "90")


@pytest.fixture(autouse=True)
def default_kernel_set(monkeypatch):
    monkeypatch.delenv("PAGEWARP_KERNELS", raising=False)


@pytest.mark.parametrize(
    ("flags", "entries"),
    [
        ("--operation append_kv", {"append_kv": 1}),
        ("--operation append_kv --kv-dtype float8_e4m3fn", {"append_kv": 3}),
        ("--operation merge_states", {"merge_states": 14}),
        ("--operation merge_states --out-dtype float8_e5m2", {"merge_states": 7}),
        ("--operation cascade", {"cascade_place": 1, "merge_states": 7, "attention_schedule": 1}),
    ],
)
def test_precompile_lists_them(monkeypatch, tmp_path, flags, entries):
    kernels = []
    monkeypatch.setenv("PAGEWARP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_precompile, "_compile_all", lambda found: kernels.extend(found) or 0)
    assert _cli.main(["precompile", *MODEL, *flags.split()]) == 0
    counts = Counter(kernel.entry for kernel in kernels)
    assert {entry: counts[entry] for entry in entries} == entries


@pytest.mark.parametrize("arch", [80, 90])
def test_they_compile_to_registers_alone(arch):
    spec = {"query_heads": 8, "kv_heads": 2, "head_dim": 128, "max_query_tokens": 64}
    cascade = _compile.cascade_kernels(arch, dtype="bfloat16", **spec)
    for kernel in (
        *(kernel for kernel in cascade if not kernel.entry.startswith("attention")),
        *_compile.merge_kernels(arch, "float32", "float8_e4m3fn", 8, 1024),
        *_compile.append_kernels(arch, "bfloat16", "float8_e4m3fn", (1024, 72), True),
        *_compile.append_kernels(arch, "float16", "float16", (128, 128), False),
    ):
        log, _ = kernel.compile()
        assert " 0 bytes stack frame" in log, f"{kernel.entry}: {log}"
