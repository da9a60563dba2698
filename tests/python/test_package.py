"""The package as a Python user meets it: imports, kinds of tensor, lifetimes and threads."""

import gc
import re
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import pagewarp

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


def test_public_names():
    assert sorted(pagewarp.__all__) == [
        "AttentionPlan",
        "BlockTable",
        "PageLists",
        "RaggedKV",
        "Status",
        "WorkspaceSize",
        "__version__",
        "attention",
        "attention_workspace_size",
    ]
    assert (Path(pagewarp.__file__).parent / "py.typed").is_file()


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
