"""Every plan compiles, through the real NVRTC and with no GPU. `--full` runs all, not a sample."""

import os
import random
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import pytest
from harness import kernel_samples, variants
from harness.pairwise import pairwise
from harness.step import library_variant

import pagewarp
from pagewarp import _deepseek_kernels as deepseek
from pagewarp import _native
from pagewarp._compile import FEATURES, attention_kernels
from pagewarp._product_kernels import Weights, expert_kernels

ARCHS = (80, 86, 89, 90, 100, 120)
SAMPLE_PER_ARCH = 2

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"

# To cover a new option, add a line. `compile_plan` turns them into keywords.
OPTIONS = {
    "dtype": ("bfloat16", "float16", E4M3, E5M2),
    "kv_dtype": ("16-bit", E4M3, E5M2),
    "out_dtype": ("bfloat16", "float16", "float32", E4M3, E5M2),
    "head_dim": (32, 64, 72, 96, 128, 160, 192, 248, 256),
    "value_dim": (None, 40, 128, 256),
    "batch_invariant": (False, True),
    "variant": (None, "EVERY_HOOK", "SIGMOID"),
    **dict.fromkeys(FEATURES, (False, True)),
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
    for dtype in ("bfloat16", "float16")
    for head_dim in (64, 128, 256)
    for page_size in (None, 1, 16)
]
TUNED += [
    DEFAULTS | {"head_dim": 128, "page_size": page_size} | options
    for options in (
        {"kv_dtype": E4M3},
        {"dtype": E4M3},
        {"head_dim": 192, "value_dim": 128},
        {"soft_cap": True},
        {"tree_mask": True},
    )
    for page_size in (None, 16)
]
TUNED += [options | {"max_query_len": 1} for options in TUNED]

MLA_FORMATS = [
    (dtype, cache)
    for dtype, cache in product(deepseek.HALF_DTYPES, deepseek.CACHE_FORMATS)
    if (dtype, cache) != ("float16", "records")
]
# By name: what lists the kernels of MLA, the indexer and top-k for an architecture.
DEEPSEEK = {
    **{
        f"{'sparse_' * sparse}mla-{dtype}-{cache}": partial(
            deepseek.mla_kernels, dtype=dtype, cache=cache, sparse=sparse, kernel_set="auto"
        )
        for dtype, cache in MLA_FORMATS
        for sparse in (False, True)
    },
    **{
        f"indexer-fp{4 if fp4 else 8}-h{heads}-{tokens or 'ragged'}": partial(
            deepseek.indexer_kernels, fp4=fp4, heads=heads, tokens=tokens, kernel_set="auto"
        )
        for fp4, heads, tokens in product((False, True), (32, 64), (None, 1, 2, 4, 8))
    },
    "indexer_schedule": deepseek.indexer_schedule_kernels,
    **{
        f"top_k-{dtype}": partial(deepseek.top_k_kernels, dtype=dtype, kernel_set="auto")
        for dtype in deepseek.SCORE_DTYPES
    },
    **{
        f"append_mla-{dtype}-{cache}": partial(
            deepseek.append_mla_kernels, dtype=dtype, cache=cache
        )
        for dtype, cache in MLA_FORMATS
    },
    **{
        f"append_indexer-{dtype}-fp{4 if fp4 else 8}": partial(
            deepseek.append_indexer_kernels, dtype=dtype, fp4=fp4
        )
        for dtype, fp4 in product(deepseek.SCORE_DTYPES, (False, True))
    },
}
TUNED_DEEPSEEK = (
    "mla-bfloat16-16-bit",
    "mla-bfloat16-fp8",
    "sparse_mla-bfloat16-16-bit",
    "sparse_mla-bfloat16-records",
    "indexer-fp8-h64-1",
    "indexer-fp8-h64-2",
    "indexer-fp8-h64-ragged",
    "indexer-fp4-h64-1",
    "indexer_schedule",
    "top_k-float32",
    "append_mla-bfloat16-records",
    "append_indexer-bfloat16-fp4",
)
SAMPLES = kernel_samples.TUNED | kernel_samples.OTHERS

# ptxas reports these as mere information.
SLOW_CODE = re.compile(r"[1-9]\d* bytes spill|Performance Loss|injected|setmaxnreg.*ignored")
# ptxas 13.0 can give a cp.async that has an L2 policy a descriptor in an odd register. It says
# nothing, and the GPU stops with "illegal instruction". A warp-uniform addend in the shared address
# brings it on.
ILLEGAL_COPY = re.compile(r"LDGSTS.*desc\[UR\d*[13579]\].*")


def name_of(value):
    if isinstance(value, str):
        return value
    if not isinstance(value, dict):
        return f"sm_{value}"
    return "-".join(name if v is True else str(v) for name, v in value.items() if v is not False)


def deepseek_cases(full):
    """The sample has one kernel of MLA and one other for each architecture."""
    if full:
        return list(product(ARCHS, DEEPSEEK))
    mla = [name for name in DEEPSEEK if name.startswith(("mla-", "sparse_mla-"))]
    others = [name for name in DEEPSEEK if name not in mla]
    return [(arch, random.Random(arch).choice(names)) for arch in ARCHS for names in (mla, others)]


def pytest_generate_tests(metafunc):
    full = metafunc.config.getoption("full")
    if "sample" in metafunc.fixturenames:
        names = SAMPLES if full else kernel_samples.TUNED
        metafunc.parametrize(
            ("arch", "sample"), list(product(ARCHS if full else (80, 90), names)), ids=name_of
        )
        return
    if "arch" not in metafunc.fixturenames:
        return
    if "name" in metafunc.fixturenames:
        metafunc.parametrize(("arch", "name"), deepseek_cases(full), ids=name_of)
        return
    rows = pairwise(OPTIONS)
    if full:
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
    keywords["features"] = [name for name in FEATURES if keywords.pop(name, False)]
    if keywords.get("kv_dtype") == "16-bit":  # fp16 and bf16 do not mix.
        keywords["kv_dtype"] = {E4M3: "bfloat16", E5M2: "float16"}.get(keywords["dtype"])
    if keywords.get("variant"):
        keywords["variant"] = library_variant(getattr(variants, keywords["variant"]))
    kernels = attention_kernels(arch, max_requests=64, max_query_tokens=4096, **heads, **keywords)
    return compile_kernels(arch, kernels)


def compile_kernels(arch, kernels):
    assert kernels
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        logs = list(pool.map(lambda kernel: kernel.compile()[0], kernels))
    for kernel, log in zip(kernels, logs, strict=True):
        assert re.search(rf"entry function '{kernel.entry}' for 'sm_{arch}a?'", log), log
    return logs


def test_plan_compiles(arch, options):
    compile_plan(arch, options)


def assert_legal_copies(logs, folder):
    """A cache entry is a header line, the cubin, and its log."""
    tools = _native._package_folders("nvidia")
    path = os.pathsep.join([*(str(root / "cu13/bin") for root in tools), os.environ["PATH"]])
    if not shutil.which("cuobjdump", path=path):
        pytest.skip("it compiles, but reading its instructions needs cuobjdump")
    cache, cubin = Path(_native.function("describe_cache")()[0]), folder / "kernel.cubin"
    entries = sorted(cache.glob("*/*.kernel"), key=os.path.getmtime, reverse=True)
    for log in map(str.encode, logs):
        entry = next(data for data in map(Path.read_bytes, entries) if data.endswith(log))
        cubin.write_bytes(entry.partition(b"\n")[2].removesuffix(log))
        code = subprocess.check_output(["cuobjdump", "-sass", cubin], env={"PATH": path}, text=True)
        assert "EXIT" in code
        assert not ILLEGAL_COPY.findall(code)


def test_deepseek_kernels_compile(arch, name, tmp_path):
    assert_legal_copies(compile_kernels(arch, DEEPSEEK[name](arch)), tmp_path)


def test_other_kernels_compile(arch, sample, tmp_path, pytestconfig):
    """By default, one kernel of each file. On sm_90, a tuned config's must be fast code."""
    kernels = SAMPLES[sample](arch)
    if not pytestconfig.getoption("full"):
        kernels = [k for k in kernels if k in kernel_samples.one_of_each_file(arch).values()]
    logs = compile_kernels(arch, kernels)
    if arch == 90 and sample in kernel_samples.TUNED:
        assert_fast(logs)
    assert_legal_copies(logs, tmp_path)


@pytest.mark.parametrize("kind", ["plain", "int4", "int8"])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_fused_experts_compile_to_fast_code(kind, activation, tmp_path, pytestconfig):
    """By default, only the sort and the widest tile that gates and gathers."""
    kernels = expert_kernels(90, Weights(kind), "bfloat16", activation, (128, 2048, 768))
    if not pytestconfig.getoption("full"):
        if (kind, activation) != ("plain", "silu"):
            pytest.skip("needs --full")
        kernels = kernels[-2:]
    logs = compile_kernels(90, kernels)
    assert_fast(logs)
    assert_legal_copies(logs, tmp_path)


def test_nvrtc_names_the_line_of_a_variants_error():
    broken = pagewarp.Variant("bool keep(Place at) {\n  return at.missing;\n}")
    spec = {"query_heads": 2, "kv_heads": 2, "head_dim": 64, "max_query_tokens": 1}
    kernels = attention_kernels(90, variant=broken, dtype="float16", **spec)
    with pytest.raises((ValueError, RuntimeError), match=r"\bvariant\(2\).*missing"):
        next(kernel for kernel in kernels if "missing" in kernel.text).compile()


@pytest.mark.parametrize("options", TUNED, ids=name_of)
def test_tuned_plan_compiles_to_fast_code(options):
    assert_fast(compile_plan(90, options))


@pytest.mark.parametrize("tuned", TUNED_DEEPSEEK)
def test_tuned_deepseek_kernels_compile_to_fast_code(tuned, tmp_path):
    logs = compile_kernels(90, DEEPSEEK[tuned](90))
    assert_fast(logs)
    assert_legal_copies(logs, tmp_path)


def assert_fast(logs):
    for log in logs:
        assert "bytes spill" in log, f"the log has no report to judge:\n{log}"
        assert not SLOW_CODE.search(log), log
