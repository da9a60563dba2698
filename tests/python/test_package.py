"""The package as a Python user meets it: imports, kinds of tensor, lifetimes and threads."""

import gc
import pickle
import re
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import pagewarp
from pagewarp import flashinfer
from pagewarp._compile import attention_kernels

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True)


def random_qkv(dtype=torch.float16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(9, heads, 64, generator=generator).to(dtype) for heads in (4, 2, 2)]


def assert_is_attention(out, q, k, v):
    heads_first = [tensor.detach().double().transpose(0, 1) for tensor in (q, k, v)]
    exact = torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True)
    torch.testing.assert_close(out, exact.transpose(0, 1).to(q.dtype))


def test_package_is_marked_as_typed():
    assert (Path(pagewarp.__file__).parent / "py.typed").is_file()


@pytest.mark.parametrize("name", ["activation", "norm", "rope", "sampling"])
def test_adapter_has_at_its_top_level_what_flashinfer_has_there(name):
    only_in_modules = {
        "mla_rope_quantize_fp8",
        "rope_quantize_fp8",
        "top_k_renorm_prob",
        "top_p_renorm_prob",
    }
    module = getattr(flashinfer, name)
    exported = set(module.__all__) & set(flashinfer.__all__)
    assert exported == set(module.__all__) - only_in_modules
    assert all(getattr(flashinfer, each) is getattr(module, each) for each in exported)


def test_one_header_includes_every_other():
    folder = ROOT / "include" / "pagewarp"
    included = re.findall(
        r'#include "pagewarp/(.+)"', "".join(map(Path.read_text, folder.iterdir()))
    )
    assert set(included) == {header.name for header in folder.iterdir()} - {"pagewarp.h"}


def test_one_version_everywhere():
    version = re.escape(pagewarp.__version__)
    assert re.search(f'^version = "{version}"$', (ROOT / "pyproject.toml").read_text(), re.M)
    assert re.search(f"pagewarp VERSION {version} ", (ROOT / "CMakeLists.txt").read_text())


def test_import_loads_no_framework():
    program = "import sys, pagewarp, pagewarp._cli; print(*sys.modules)"
    assert not {"torch", "numpy", "tvm_ffi"} & set(python("-c", program).split())


def test_numpy_needs_no_pytorch():
    program = """
import sys
sys.modules["torch"] = None
import numpy, pagewarp
ones = numpy.ones((2, 1, 32), numpy.float16)
print(pagewarp.attention(ones, ones, ones * 3).mean())
"""
    assert float(python("-c", program)) == 3


def test_tensors_that_require_grad():
    qkv = [tensor.requires_grad_() for tensor in random_qkv()]
    out = pagewarp.attention(*qkv)
    assert not out.requires_grad
    assert_is_attention(out, *qkv)


@pytest.mark.parametrize("writeable", [True, False])
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_numpy_arrays(name, writeable):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else np.float16
    qkv = random_qkv(getattr(torch, name))
    # Every other row of a larger array, so that strides must survive the conversion.
    arrays = [t.view(torch.int16).numpy().view(dtype).repeat(2, axis=0)[1::2] for t in qkv]
    for array in arrays:
        array.flags.writeable = writeable
    out, lse = pagewarp.attention(*arrays, causal=np.False_, return_lse=True)
    assert (out.dtype, lse.dtype, lse.shape) == (dtype, np.float32, (9, 4))
    assert_is_attention(torch.from_numpy(out.view(np.int16)).view(qkv[0].dtype), *qkv)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_numpy_fp8_arrays_and_read_only_options(name):
    dtype = getattr(pytest.importorskip("ml_dtypes"), name)
    qkv = random_qkv(getattr(torch, name))
    scales = torch.tensor([0.5, 2.0])
    expected = pagewarp.attention(*qkv, v_scale=scales, out_dtype=name)
    arrays = [tensor.view(torch.uint8).numpy().view(dtype) for tensor in qkv]
    v_scale = scales.numpy()
    v_scale.flags.writeable = False
    out = pagewarp.attention(*arrays, v_scale=v_scale, k_scale=np.float32(1), out_dtype=dtype)
    assert out.dtype == dtype
    assert np.array_equal(out.view(np.uint8), expected.view(torch.uint8))
    assert pagewarp.attention(*arrays).dtype.name == "bfloat16"


@pytest.mark.parametrize(("dtype", "out_dtype", "expected"), [
    (torch.float16, None, torch.float16),
    (torch.float8_e4m3fn, None, torch.bfloat16),
    (torch.bfloat16, "float32", torch.float32),
    (torch.float16, torch.float8_e5m2, torch.float8_e5m2),
])  # fmt: skip
def test_allocated_output(dtype, out_dtype, expected):
    q, k, v = random_qkv(dtype)
    sizes = {"query_heads": 4, "kv_heads": 2, "head_dim": 64, "value_dim": 16}
    plan = pagewarp.AttentionPlan(
        **sizes, dtype=dtype, out_dtype=out_dtype, max_query_tokens=9, device="cpu"
    )
    indptr = torch.tensor([0, 9], dtype=torch.int32)
    plan.schedule(indptr, pagewarp.RaggedKV(indptr))
    v = v[..., :16]
    for out in (plan.run(q, k, v), pagewarp.attention(q, k, v, out_dtype=out_dtype)):
        assert (out.dtype, out.shape) == (expected, (9, 4, 16))


def test_none_turns_any_option_off():
    names = pagewarp._options.Options.__annotations__.keys() - {"causal", "layout", "lse_base2"}
    qkv = random_qkv()
    assert_is_attention(pagewarp.attention(*qkv, **dict.fromkeys(names)), *qkv)


@pytest.mark.parametrize("others", [{}, {"alibi": True}], ids=str)
@pytest.mark.parametrize("name", ["window_left", "soft_cap", "k_scale", "v_scale"])
def test_options_that_a_plan_passes_by_a_shorter_way(name, others):
    qkv = random_qkv()
    plan = pagewarp.AttentionPlan(
        query_heads=4, kv_heads=2, head_dim=64, dtype="float16", max_query_tokens=9, device="cpu"
    )
    indptr = torch.tensor([0, 9], dtype=torch.int32)
    plan.schedule(indptr, pagewarp.RaggedKV(indptr))
    out = plan.run(*qkv, causal=np.False_, **{name: 2}, **others)
    assert torch.equal(out, pagewarp.attention(*qkv, **{name: 2}, **others))
    assert not torch.equal(out, plan.run(*qkv, **others))


def test_remembered_rope_is_never_that_of_another_run():
    q, k, v = random_qkv()
    ropes = [pagewarp.Rope(theta, scale) for theta in (10, 1e4) for scale in (1, 4)]
    runs = [(q[..., :dim], k[..., :dim], v, rope) for dim in (32, 64) for rope in ropes]

    def run(q, k, v, rope):
        return pagewarp.attention(q, k, v, rope=rope)

    for arguments in runs + runs[::-1]:
        with ThreadPoolExecutor(1) as fresh:  # A new thread remembers nothing.
            assert torch.equal(run(*arguments), fresh.submit(run, *arguments).result())


def test_variant_can_be_sent_to_a_worker_process():
    variant = pagewarp.Variant("bool keep(Place at) { return at.key < n; }", scalars={"n": "int32"})
    spec = {"query_heads": 1, "kv_heads": 1, "head_dim": 64, "max_query_tokens": 1}
    original, copy = (
        attention_kernels(90, variant=each, dtype="float16", **spec)
        for each in (variant, pickle.loads(pickle.dumps(variant)))
    )
    assert copy == original
    assert "at.key < n" in copy[-1].text


def test_any_dlpack_producer():
    class Foreign:
        def __init__(self, tensor):
            self.tensor = tensor

        def __dlpack__(self, **options):
            return self.tensor.__dlpack__(**options)

    qkv = random_qkv()
    out = Foreign(torch.full_like(qkv[0], torch.nan))
    assert pagewarp.attention(*map(Foreign, qkv), out=out) is out
    assert_is_attention(out.tensor, *qkv)


def test_plan_keeps_its_workspace_and_page_ids_alive():
    workspace, pages = np.zeros(64, np.uint8), np.array([[1]], np.int32)
    watched = weakref.ref(workspace), weakref.ref(pages)
    plan = pagewarp.AttentionPlan(
        query_heads=1,
        kv_heads=1,
        head_dim=32,
        dtype="float16",
        page_size=1,
        max_query_tokens=1,
        device="cpu",
        workspace=workspace,
    )
    plan.schedule(np.array([0, 1], np.int32), pagewarp.BlockTable(pages, np.ones(1, np.int32)))
    del workspace, pages
    gc.collect()
    assert all(reference() is not None for reference in watched)

    cache = np.arange(2, dtype=np.float16).repeat(32).reshape(2, 1, 32)
    assert (plan.run(cache[:1], cache, cache) == 1).all()
    del plan
    assert all(reference() is None for reference in watched)


def test_other_threads_run_during_a_long_call():
    q = torch.zeros(4096, 2, 64, dtype=torch.float16)
    v, out = torch.ones_like(q), torch.zeros_like(q)
    written = out.numpy()[::64, :, 0]
    worker = threading.Thread(target=pagewarp.attention, args=(q, q, v), kwargs={"out": out})
    worker.start()
    counts = set()
    while worker.is_alive():
        counts.add(int(written.sum()))
        time.sleep(0.0005)
    assert counts - {0, written.size}, "this thread never saw the output partly written"


def test_python_example():
    assert python(ROOT / "examples" / "paged_attention.py").count("worst relative error") == 4


def test_deepseek_example():
    lines = python(ROOT / "examples" / "deepseek_decode.py").splitlines()
    assert len(lines) == 4
    assert "lengths [66, 2050, 5004, 8004], worst relative error" in lines[-1]


def test_variant_example():
    output = python(ROOT / "examples" / "variant.py")
    assert ("worst relative error" if torch.cuda.is_available() else "needs a GPU") in output
