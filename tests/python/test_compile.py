"""Every plan compiles, through the real NVRTC and with no GPU. `--full` runs all, not a sample."""

import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.pairwise import pairwise

from pagewarp._compile import attention_kernels

ARCHS = (80, 86, 89, 90, 100, 120)
SAMPLE_PER_ARCH = 2

# To cover a new option, add a line. Each is a keyword of `attention_kernels`, but for the ratio.
OPTIONS = {
    "dtype": ("bfloat16", "float16"),
    "head_dim": (32, 64, 72, 96, 128, 160, 192, 248, 256),
    "page_size": (None, 1, 16, 24),
    "max_query_len": (1, 4096),
    "head_ratio": (1, 4, 7, 160),
    "kernel_set": ("auto", "portable", "portable:sm_86"),
}
DEFAULTS = {
    "dtype": "bfloat16",
    "page_size": 16,
    "max_query_len": 4096,
    "head_ratio": 4,
    "kernel_set": "auto",
}
TUNED = [
    DEFAULTS | {"dtype": dtype, "head_dim": head_dim, "page_size": page_size}
    for dtype in OPTIONS["dtype"]
    for head_dim in (64, 128, 256)
    for page_size in (None, 1, 16)
]
TUNED += [options | {"max_query_len": 1} for options in TUNED]

# ptxas reports these as mere information.
SLOW_CODE = re.compile(r"[1-9]\d* bytes spill|Performance Loss|injected|setmaxnreg.*ignored")


def name_of(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else f"sm_{value}"


def pytest_generate_tests(metafunc):
    if "arch" not in metafunc.fixturenames:
        return
    rows = pairwise(OPTIONS)
    if metafunc.config.getoption("full"):
        plans = [(arch, row) for arch in ARCHS for row in rows]
        plans += [
            (arch, DEFAULTS | {"head_dim": d}) for arch in (86, 90) for d in range(32, 257, 8)
        ]
    else:
        plans = [(a, row) for a in ARCHS for row in random.Random(a).sample(rows, SAMPLE_PER_ARCH)]
    metafunc.parametrize(("arch", "options"), plans, ids=name_of)


def compile_plan(arch, options):
    """Returns ptxas's log for each kernel that such a plan can launch."""
    keywords = dict(options)
    heads = {"query_heads": 2 * keywords.pop("head_ratio"), "kv_heads": 2}
    kernels = attention_kernels(arch, max_requests=64, max_query_tokens=4096, **heads, **keywords)
    assert kernels
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        logs = list(pool.map(lambda kernel: kernel.compile()[0], kernels))
    for kernel, log in zip(kernels, logs, strict=True):
        assert re.search(rf"entry function '{kernel.entry}' for 'sm_{arch}a?'", log), log
    return logs


def test_plan_compiles(arch, options):
    compile_plan(arch, options)


@pytest.mark.parametrize("options", TUNED, ids=name_of)
def test_tuned_plan_compiles_to_fast_code(options):
    for log in compile_plan(90, options):
        assert "bytes spill" in log, f"the log has no report to judge:\n{log}"
        assert not SLOW_CODE.search(log), log
