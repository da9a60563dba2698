"""Every refusal of the API: its exception, its operation, its argument, its value and its rule."""

import re
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import pagewarp
from pagewarp import BlockTable, PageLists, RaggedKV
from pagewarp._compile import attention_kernels

SPEC = {
    "query_heads": 4,
    "kv_heads": 2,
    "head_dim": 64,
    "dtype": "float16",
    "page_size": 8,
    "max_requests": 2,
    "max_query_tokens": 6,
}


@contextmanager
def refused(kind, message):
    with pytest.raises(kind, match=f"^{re.escape(message)}$") as caught:
        yield
    assert caught.type is kind


def by_message(cases):
    return [pytest.param(*case, id=case[-1][:70]) for case in cases]


def halves(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def read_only(tensor):
    array = tensor.numpy()
    array.flags.writeable = False
    return array


class Foreign:
    """A tensor of a framework that pagewarp knows only through DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


def make_plan(**changes):
    return pagewarp.AttentionPlan(**{"device": "cpu", **SPEC, **changes})


def scheduled_plan(page_size=8):
    plan = make_plan(page_size=page_size)
    kv = BlockTable(ints([0]), ints(1)) if page_size else RaggedKV(ints(0, 1))
    plan.schedule(ints(0, 3), kv)
    return plan


def run_arguments(**changes):
    return {"q": halves(3, 4, 64), "k": halves(5, 8, 2, 64), "v": halves(5, 8, 2, 64), **changes}


# ---- The closed list of specs that are refused. Every other spec compiles.

HEAD_DIM_RULE = "it must be a multiple of 8 from 32 to 256"
# fmt: off
REFUSED_SPECS = [
    # Tensor cores multiply 16-bit floats at full rate, and wider types not without rounding.
    ({"dtype": "float32"}, TypeError, "dtype is float32; it must be float16 or bfloat16"),
    # An 8-bit type means nothing without its scale, and attention takes none.
    ({"dtype": torch.float8_e4m3fn}, TypeError,
     "dtype is float8_e4m3fn; it must be float16 or bfloat16"),
    # Each query head reads exactly one KV head.
    ({"query_heads": 5}, ValueError, "query_heads is 5; it must be a multiple of kv_heads=2"),
    ({"query_heads": 1}, ValueError, "query_heads is 1; it must be a multiple of kv_heads=2"),
    # Rows are copied in pieces of 16 bytes.
    ({"head_dim": 68}, ValueError, f"head_dim is 68; {HEAD_DIM_RULE}"),
    # Less than 64 bytes would fill under half of the 128-byte rows of a tile.
    ({"head_dim": 24}, ValueError, f"head_dim is 24; {HEAD_DIM_RULE}"),
    # A tensor-core tile is at most 256 wide, and its sums then fill half a thread's registers.
    ({"head_dim": 264}, ValueError, f"head_dim is 264; {HEAD_DIM_RULE}"),
    # There must be something to compute.
    ({"query_heads": 0}, ValueError, "query_heads is 0; it must be from 1 to 4096"),
    ({"kv_heads": 0}, ValueError, "kv_heads is 0; it must be from 1 to 4096"),
    ({"page_size": 0}, ValueError, "page_size is 0; it must be positive, or None"),
    ({"max_requests": 0}, ValueError, "max_requests is 0; it must be from 1 to 1048576"),
    ({"max_query_tokens": 0}, ValueError, "max_query_tokens is 0; it must be from 1 to 268435456"),
    ({"max_query_len": -1}, ValueError, "max_query_len is -1; it must be positive, or None"),
    # Kernels hold positions, packed rows and work items in 32-bit registers.
    ({"query_heads": 4098}, ValueError, "query_heads is 4098; it must be from 1 to 4096"),
    ({"page_size": 2**24 + 1}, ValueError, "page_size is 16777217; it must be from 1 to 16777216"),
    ({"max_requests": 2**20 + 1}, ValueError,
     "max_requests is 1048577; it must be from 1 to 1048576"),
    ({"max_query_tokens": 2**28 + 1}, ValueError,
     "max_query_tokens is 268435457; it must be from 1 to 268435456"),
    ({"max_query_len": 2**32 + 1}, ValueError,
     "max_query_len is 4294967297; it must fit in 32 bits"),
]
# fmt: on


@pytest.mark.parametrize(("changes", "kind", "message"), by_message(REFUSED_SPECS))
def test_spec_is_refused_before_any_driver_or_compiler_is_needed(changes, kind, message):
    for device in ("cpu", "cuda:63"):
        with refused(kind, f"attention.plan: {message}"):
            make_plan(device=device, **changes)
        with refused(kind, f"attention.workspace_size: {message}"):
            pagewarp.attention_workspace_size(device=device, **SPEC | changes)
    with refused(kind, f"attention.kernels: {message}"):
        attention_kernels(90, **SPEC | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"head_dim": 32},
        {"head_dim": 256},
        {"query_heads": 4096},
        {"page_size": 1},
        {"page_size": 2**24},
        {"max_requests": 2**20},
        {"max_query_tokens": 2**28},
        {"max_query_len": 7},
        {"dtype": np.float16},
        {"dtype": np.dtype("float16")},
        {"dtype": torch.bfloat16},
        {"kv_heads": np.int64(2)},
    ],
    ids=str,
)
def test_spec_at_a_limit_is_accepted(changes):
    assert make_plan(**changes).take_status() == pagewarp.Status.OK
    assert attention_kernels(90, "auto", **SPEC | changes)


DEVICE_RULE = "it must be 'cpu', 'cuda', 'cuda:N' or such a torch.device"
# fmt: off
REFUSED_PLANS = [
    ({"head_dim": 64.0}, TypeError, "head_dim is a float; it must be an int"),
    ({"kv_heads": True}, TypeError, "kv_heads is a bool; it must be an int"),
    ({"page_size": "8"}, TypeError, "page_size is a str; it must be an int"),
    ({"max_requests": None}, TypeError, "max_requests is None; it must be an int"),
    ({"max_requests": 2**70}, TypeError,
     "max_requests is an int beyond 64 bits; it must be one of 32 bits"),
    ({"dtype": "half"}, TypeError,
     "dtype is 'half'; it must be a data type such as float16 or bfloat16"),
    ({"dtype": 16}, TypeError, "dtype is 16; it must be a PyTorch or NumPy data type, or its name"),
    ({"device": 0}, TypeError, f"device is 0; {DEVICE_RULE}"),
    ({"device": "cuda:-1"}, ValueError, f"device is 'cuda:-1'; {DEVICE_RULE}"),
    ({"device": torch.device("meta")}, ValueError, f"device is 'meta'; {DEVICE_RULE}"),
    ({"workspace": 1024}, TypeError, "workspace is an int; it must be a tensor"),
    ({"workspace": halves(64)[::2]}, ValueError,
     "workspace has shape [32] and strides [2]; it must be contiguous"),
    ({"workspace": halves(64)[1:]}, ValueError,
     "workspace starts 2 bytes past a multiple of 16; it must be aligned to 16 bytes"),
]
# fmt: on


@pytest.mark.parametrize(("changes", "kind", "message"), by_message(REFUSED_PLANS))
def test_plan(changes, kind, message):
    with refused(kind, f"attention.plan: {message}"):
        make_plan(**changes)


# ---- schedule

INDPTR = ints(0, 1, 3)
LISTS = PageLists(ints(0, 1, 2), ints(4, 2), ints(8, 3))
TABLE = BlockTable(ints([4, 0], [2, 0]), ints(8, 3))
REQUESTS_RULE = "it must be [requests + 1], for 0 to max_requests=2 requests"
# fmt: off
REFUSED_SCHEDULES = [
    ({"query_indptr": [0, 1, 3]}, TypeError,
     "query_indptr is a list or tuple; it must be a tensor"),
    ({"query_indptr": INDPTR.long()}, TypeError, "query_indptr has dtype int64; it must be int32"),
    ({"query_indptr": INDPTR[None]}, ValueError,
     "query_indptr has shape [1, 3]; it must be [requests + 1]"),
    ({"query_indptr": ints()}, ValueError, f"query_indptr has shape [0]; {REQUESTS_RULE}"),
    ({"query_indptr": ints(0, 1, 2, 3)}, ValueError,
     f"query_indptr has shape [4]; {REQUESTS_RULE}"),
    ({"query_indptr": ints(0, 0, 1, 1, 3)[::2]}, ValueError,
     "query_indptr has shape [3] and strides [2]; its last axis must have stride 1"),
    ({"kv": tuple(LISTS)}, TypeError,
     "kv is of type tuple; it must be PageLists, BlockTable or RaggedKV"),
    ({"kv": RaggedKV(INDPTR)}, ValueError,
     "kv is ragged, but the plan has page_size 8; it must be page lists or a block table"),
    ({"kv": LISTS._replace(indptr=ints(0, 1))}, ValueError,
     "kv.indptr has shape [2]; it must be [requests + 1=3]"),
    ({"kv": LISTS._replace(pages=ints([4, 2]))}, ValueError,
     "kv.pages has shape [1, 2]; it must be [entries]"),
    ({"kv": LISTS._replace(pages=None)}, TypeError, "kv.pages is None; it must be a tensor"),
    ({"kv": LISTS._replace(last_page_len=INDPTR)}, ValueError,
     "kv.last_page_len has shape [3]; it must be [requests=2]"),
    ({"kv": TABLE._replace(pages=TABLE.pages[:1])}, ValueError,
     "kv.pages has shape [1, 2]; it must be [requests=2, width]"),
    ({"kv": TABLE._replace(pages=TABLE.pages.T)}, ValueError,
     "kv.pages has shape [2, 2] and strides [1, 2]; its last axis must have stride 1"),
    ({"kv": TABLE._replace(pages=TABLE.pages.numpy()[::-1])}, ValueError,
     "kv.pages has shape [2, 2] and strides [-2, 1]; none may be negative"),
    ({"kv": TABLE._replace(kv_lens=TABLE.kv_lens.float())}, TypeError,
     "kv.kv_lens has dtype float32; it must be int32"),
    ({"causal": None}, TypeError, "causal is None; it must be a bool"),
]
# fmt: on


@pytest.mark.parametrize(("changes", "kind", "message"), by_message(REFUSED_SCHEDULES))
def test_schedule(changes, kind, message):
    with refused(kind, f"attention.schedule: {message}"):
        make_plan().schedule(**{"query_indptr": INDPTR, "kv": LISTS, **changes})


@pytest.mark.parametrize(("kv", "form"), [(LISTS, "page lists"), (TABLE, "a block table")])
def test_ragged_plan_takes_no_pages(kv, form):
    message = f"kv is {form}, but the plan has no page_size; it must be ragged"
    with refused(ValueError, f"attention.schedule: {message}"):
        make_plan(page_size=None).schedule(INDPTR, kv)


def test_refused_schedule_leaves_the_last_one():
    plan = scheduled_plan()
    with pytest.raises(ValueError, match="kv_lens"):
        plan.schedule(ints(0), TABLE._replace(pages=TABLE.pages[:0]))
    out = plan.run(**run_arguments(v=halves(5, 8, 2, 64) + 1, out=halves(3, 4, 64)))
    assert out.eq(1).all()


# ---- run

SHARED = halves(5, 8, 2, 64)
OVERLAP_RULE = "the rows of an output must not overlap or interleave"
SCALE_RULE = "it must be positive and finite in float32"
# fmt: off
REFUSED_RUNS = [
    ({"q": [1.0]}, TypeError, "q is of type list; it must be a tensor"),
    ({"q": halves(3, 4, 64).to_sparse()}, TypeError,
     "q has layout torch.sparse_coo; it must be a dense tensor"),
    ({"q": halves(3, 256)}, ValueError,
     "q has shape [3, 256]; it must be [tokens, query_heads=4, head_dim=64]"),
    ({"q": halves(3, 2, 64)}, ValueError,
     "q has shape [3, 2, 64]; it must be [tokens, query_heads=4, head_dim=64]"),
    ({"q": halves(3, 4, 64).bfloat16()}, TypeError, "q has dtype bfloat16; it must be float16"),
    ({"q": halves(3, 4, 128)[..., ::2]}, ValueError,
     "q has shape [3, 4, 64] and strides [512, 128, 2]; its last axis must have stride 1"),
    ({"q": halves(3, 4, 68)[..., :64]}, ValueError,
     "q has shape [3, 4, 64] and strides [272, 68, 1]; each row must be aligned to 16 bytes"),
    ({"q": halves(3, 4, 72)[..., 4:68]}, ValueError,
     "q starts 8 bytes past a multiple of 16; it must be aligned to 16 bytes"),
    ({"q": halves(3, 4, 64).numpy()[::-1]}, ValueError,
     "q has shape [3, 4, 64] and strides [-256, 64, 1]; none may be negative"),
    ({"q": halves(1, 4, 64).expand(2**28 + 1, 4, 64), "out": halves(3, 4, 64)}, ValueError,
     "the token count of q is 268435457; it must be from 0 to 268435456"),
    ({"k": None}, TypeError, "k is None; it must be a tensor"),
    ({"k": halves(40, 2, 64)}, ValueError,
     "k has shape [40, 2, 64]; it must be [pages, page_size=8, kv_heads=2, head_dim=64]"),
    ({"layout": "HND"}, ValueError,
     "k has shape [5, 8, 2, 64]; it must be [pages, kv_heads=2, page_size=8, head_dim=64]"),
    ({"k": halves(*[1] * 7)}, ValueError, "k has 7 axes; no operation takes more than 6"),
    ({"k": torch.zeros(1, dtype=torch.complex64)}, TypeError,
     "k has a dtype that no operation takes (DLPack code 5, 64 bits)"),
    ({"k": halves(1, 8, 2, 64).expand(2**30 + 1, 8, 2, 64)}, ValueError,
     "the page count of k is 1073741825; it must be from 0 to 1073741824"),
    ({"v": halves(4, 8, 2, 64)}, ValueError,
     "v has shape [4, 8, 2, 64]; it must be [pages=5, page_size=8, kv_heads=2, head_dim=64]"),
    ({"v": halves(5, 8, 2, 64).float()}, TypeError, "v has dtype float32; it must be float16"),
    ({"out": halves(4, 4, 64)}, ValueError,
     "out has shape [4, 4, 64]; it must be [tokens=3, query_heads=4, head_dim=64]"),
    ({"out": halves(3, 4, 64).float()}, TypeError, "out has dtype float32; it must be float16"),
    ({"out": halves(1, 4, 64).expand(3, 4, 64)}, ValueError,
     f"out has shape [3, 4, 64] and strides [0, 64, 1]; {OVERLAP_RULE}"),
    ({"out": halves(768).as_strided((3, 4, 64), (192, 64, 1))}, ValueError,
     f"out has shape [3, 4, 64] and strides [192, 64, 1]; {OVERLAP_RULE}"),
    ({"v": SHARED, "out": SHARED.view(-1, 4, 64)[:3]}, ValueError,
     "out starts at the same address as v; an output must not overlap another tensor"),
    (dict.fromkeys(("q", "out"), halves(3, 4, 64)), ValueError,
     "out starts at the same address as q; an output must not overlap another tensor"),
    ({"out": read_only(halves(3, 4, 64))}, ValueError, "out is read-only; it must be writable"),
    ({"q": Foreign(halves(3, 4, 64))}, TypeError,
     "out is None, and q is of type Foreign; pass out, which is only allocated for PyTorch and "
     "NumPy"),
    ({"lse": halves(3, 4)}, TypeError, "lse has dtype float16; it must be float32"),
    ({"lse": torch.zeros(4, 3)}, ValueError,
     "lse has shape [4, 3]; it must be [tokens=3, query_heads=4]"),
    ({"lse": torch.zeros(3, 1).expand(3, 4)}, ValueError,
     f"lse has shape [3, 4] and strides [1, 0]; {OVERLAP_RULE}"),
    ({"lse": np.zeros((3, 4), np.float32)[:, ::-1]}, ValueError,
     "lse has shape [3, 4] and strides [4, -1]; none may be negative"),
    ({"lse": read_only(torch.zeros(3, 4))}, ValueError, "lse is read-only; it must be writable"),
    ({"scale": 0.0}, ValueError, f"scale is 0; {SCALE_RULE}"),
    ({"scale": -1}, ValueError, f"scale is -1; {SCALE_RULE}"),
    ({"scale": float("nan")}, ValueError, f"scale is nan; {SCALE_RULE}"),
    ({"scale": 1e39}, ValueError, f"scale is inf; {SCALE_RULE}"),
    ({"scale": torch.tensor(0.5)}, TypeError, "scale is a tensor; it must be a float, or None"),
    ({"causal": "yes"}, TypeError, "causal is a str; it must be a bool"),
    ({"causal": object()}, TypeError, "causal is an object of another type; it must be a bool"),
    ({"layout": "nhd"}, ValueError, "layout is 'nhd'; it must be 'NHD' or 'HND'"),
    ({"layout": 0}, TypeError, "layout is an int; it must be a str"),
    ({"return_lse": None}, TypeError, "return_lse is None; it must be a bool"),
]
# fmt: on


@pytest.mark.parametrize(("changes", "kind", "message"), by_message(REFUSED_RUNS))
def test_run(changes, kind, message):
    with refused(kind, f"attention.run: {message}"):
        scheduled_plan().run(**run_arguments(**changes))


def test_run_needs_a_schedule():
    with refused(ValueError, "attention.run: the plan has no schedule; call schedule before run"):
        make_plan().run(**run_arguments())


def test_ragged_run_takes_no_pages():
    message = "k has shape [5, 8, 2, 64]; it must be [kv_tokens, kv_heads=2, head_dim=64]"
    with refused(ValueError, f"attention.run: {message}"):
        scheduled_plan(page_size=None).run(**run_arguments())


@pytest.mark.parametrize("k", [torch.empty(1, device="meta"), np.array(["text"])], ids=str)
def test_tensor_that_dlpack_cannot_carry(k):
    with pytest.raises(TypeError, match=r"^attention\.run: k cannot be read through DLPack: .+$"):
        scheduled_plan().run(**run_arguments(k=k))


def test_stride_of_an_axis_of_size_one_is_ignored():
    plan = make_plan()
    plan.schedule(ints(0, 1), BlockTable(ints([0]), ints(8)))
    v = np.ones((1, 8, 2, 64), np.float16)
    v = np.lib.stride_tricks.as_strided(v, strides=(-6, *v.strides[1:]))
    assert plan.run(halves(1, 4, 64), halves(1, 8, 2, 64), v).eq(1).all()


# ---- attention

# fmt: off
REFUSED_SINGLES = [
    ({"q": halves(4, 64)}, ValueError,
     "q has shape [4, 64]; it must be [tokens, query_heads, head_dim]"),
    ({"q": halves(3, 4, 64).float()}, TypeError,
     "q has dtype float32; it must be float16 or bfloat16"),
    ({"q": halves(3, 4, 20)}, ValueError,
     "q has shape [3, 4, 20]; its head_dim must be a multiple of 8 from 32 to 256"),
    ({"q": halves(3, 0, 64)}, ValueError, "the head count of q is 0; it must be from 1 to 4096"),
    ({"k": halves(1, 9, 2, 64)}, ValueError,
     "k has shape [1, 9, 2, 64]; it must be [kv_tokens, kv_heads, head_dim]"),
    ({"layout": "HND"}, ValueError,
     "k has shape [9, 2, 64]; its kv_heads=9 must divide the query_heads=4 of q"),
    ({"k": halves(9, 0, 64)}, ValueError,
     "k has shape [9, 0, 64]; its kv_heads=0 must divide the query_heads=4 of q"),
    ({"k": halves(9, 2, 32)}, ValueError,
     "k has shape [9, 2, 32]; it must be [kv_tokens, kv_heads=2, head_dim=64]"),
    ({"k": halves(1, 2, 64).expand(2**30 + 1, 2, 64)}, ValueError,
     "the token count of k is 1073741825; it must be from 0 to 1073741824"),
    ({"v": halves(8, 2, 64)}, ValueError,
     "v has shape [8, 2, 64]; it must be [kv_tokens=9, kv_heads=2, head_dim=64]"),
]
# fmt: on


@pytest.mark.parametrize(("changes", "kind", "message"), by_message(REFUSED_SINGLES))
def test_single_request(changes, kind, message):
    arguments = {"q": halves(3, 4, 64), "k": halves(9, 2, 64), "v": halves(9, 2, 64), **changes}
    with refused(kind, f"attention: {message}"):
        pagewarp.attention(**arguments)


# ---- What needs a CUDA device


@pytest.mark.only("sim", "gpu")
def test_workspace_below_the_minimum(target):
    minimum = pagewarp.attention_workspace_size(device=target.device, **SPEC).minimum
    message = f"workspace has {minimum - 1} bytes; it must have at least {minimum} bytes"
    with refused(ValueError, f"attention.plan: {message}"):
        make_plan(device=target.device, workspace=target.poisoned_bytes(minimum - 1))


@pytest.mark.only("sim", "gpu")
def test_mixed_devices(target):
    with refused(ValueError, "attention.plan: workspace is on device cpu; it must be on cuda:0"):
        make_plan(device=target.device, workspace=halves(1 << 20))
    with refused(
        ValueError, "attention.schedule: query_indptr is on device cuda:0; it must be on cpu"
    ):
        make_plan().schedule(target.put(INDPTR), LISTS)
    q, out, v = (target.put(halves(3, 4, 64)) for _ in range(3))
    with refused(ValueError, "attention: k is on device cpu; it must be on cuda:0"):
        pagewarp.attention(q, halves(3, 4, 64), v, out=out)


def test_missing_gpu_is_an_error_and_never_a_run_on_the_cpu():
    with pytest.raises((RuntimeError, ValueError), match=r"GPU|cuda:63"):
        make_plan(device="cuda:63")
