"""Every refusal of the API: its exception, its operation, its argument, its value and its rule."""

import re
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import pagewarp
from pagewarp import (
    BlockMask,
    BlockTable,
    CustomMask,
    ItemMask,
    PageLists,
    Positions,
    RaggedKV,
    Rope,
    TreeMask,
    Variant,
)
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


def flags(*shape):
    return torch.ones(shape, dtype=torch.bool)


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

HEAD_DIM_RULE = "it must be a multiple of 8 from 8 to 256"
INPUT_RULE = "it must be float16, bfloat16, float8_e4m3fn or float8_e5m2"
OUTPUT_RULE = "it must be float16, bfloat16, float8_e4m3fn, float8_e5m2 or float32"
MIX_RULE = "the two 16-bit types do not mix"
# fmt: off
REFUSED_SPECS = [
    # Tensor cores multiply floats of up to 16 bits at full rate, and wider ones only by rounding.
    ({"dtype": "float32"}, TypeError, f"dtype is float32; {INPUT_RULE}"),
    ({"kv_dtype": torch.float32}, TypeError, f"kv_dtype is float32; {INPUT_RULE}"),
    # Engines keep FP8, and pairs of FP4, in byte tensors, so bytes do not say what they hold.
    ({"kv_dtype": "uint8"}, TypeError, f"kv_dtype is uint8; {INPUT_RULE}"),
    # Both factors of a product have one type, and neither of these holds all of the other's values.
    ({"kv_dtype": "bfloat16"}, TypeError,
     f"kv_dtype is bfloat16, but dtype is float16; {MIX_RULE}"),
    ({"dtype": "bfloat16", "kv_dtype": "float16"}, TypeError,
     f"kv_dtype is float16, but dtype is bfloat16; {MIX_RULE}"),
    # Sums are held in float32.
    ({"out_dtype": "float64"}, TypeError, f"out_dtype is float64; {OUTPUT_RULE}"),
    # Each query head reads exactly one KV head.
    ({"query_heads": 5}, ValueError, "query_heads is 5; it must be a multiple of kv_heads=2"),
    ({"query_heads": 1}, ValueError, "query_heads is 1; it must be a multiple of kv_heads=2"),
    # Rows are copied and converted eight elements at a time.
    ({"head_dim": 68}, ValueError, f"head_dim is 68; {HEAD_DIM_RULE}"),
    ({"value_dim": 4}, ValueError, f"value_dim is 4; {HEAD_DIM_RULE}"),
    # A tensor-core tile is at most 256 wide, and its sums then fill half a thread's registers.
    ({"head_dim": 264}, ValueError, f"head_dim is 264; {HEAD_DIM_RULE}"),
    ({"value_dim": 264}, ValueError, f"value_dim is 264; {HEAD_DIM_RULE}"),
    # There must be something to compute.
    ({"head_dim": 0}, ValueError, f"head_dim is 0; {HEAD_DIM_RULE}"),
    ({"value_dim": 0}, ValueError, "value_dim is 0; it must be positive, or None"),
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
        {"head_dim": 8, "value_dim": 256},
        {"head_dim": 256, "value_dim": 8},
        {"dtype": torch.float8_e5m2, "kv_dtype": "bfloat16", "out_dtype": "float16"},
        {"kv_dtype": torch.float8_e4m3fn, "out_dtype": np.float32},
        {"batch_invariant": np.True_},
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
    ({"kv_dtype": 8}, TypeError,
     "kv_dtype is 8; it must be a PyTorch or NumPy data type, or its name"),
    ({"batch_invariant": 1}, TypeError, "batch_invariant is an int; it must be a bool"),
    ({"heads": 4}, TypeError, "heads is not an argument that it takes"),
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


def test_plan_without_a_required_argument():
    with refused(TypeError, "attention.plan: kv_heads is missing"):
        pagewarp.AttentionPlan(query_heads=1, head_dim=8, dtype="float16", max_query_tokens=1)


def test_unknown_feature():
    with refused(ValueError, "attention.kernels: 'window' is not a feature"):
        attention_kernels(90, features=["rope", "window"], **SPEC)


# ---- schedule

INDPTR = ints(0, 1, 3)
LISTS = PageLists(ints(0, 1, 2), ints(4, 2), ints(8, 3))
TABLE = BlockTable(ints([4, 0], [2, 0]), ints(8, 3))
WINDOW_RULE = "it must be 0 or more, or be left out for no window"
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
    ({"window_left": -1}, ValueError, f"window_left is -1; {WINDOW_RULE}"),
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
     "v has shape [4, 8, 2, 64]; it must be [pages=5, page_size=8, kv_heads=2, value_dim=64]"),
    ({"v": halves(5, 8, 2, 64).float()}, TypeError, "v has dtype float32; it must be float16"),
    ({"out": halves(4, 4, 64)}, ValueError,
     "out has shape [4, 4, 64]; it must be [tokens=3, query_heads=4, value_dim=64]"),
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


def test_rows_of_an_odd_multiple_of_8_bytes_are_aligned_to_8():
    cache = torch.zeros(9, 2, 88, dtype=torch.float8_e4m3fn)
    q = halves(3, 4, 72)
    assert pagewarp.attention(q, cache[..., 8:80], cache[..., :72]).eq(0).all()
    message = "k starts 4 bytes past a multiple of 8; it must be aligned to 8 bytes"
    with refused(ValueError, f"attention: {message}"):
        pagewarp.attention(q, cache[..., 4:76], cache[..., :72])


# ---- Options, for a batch of two requests

Q_SCALE_RULE = "it must have one element, or be [heads=4], or be [3, 4] with that many heads or 1"
KV_SCALE_RULE = (
    "it must have one element, or be [heads=2], or be [5, 8, 2] with that many heads or 1"
)
COVER_RULE = "it must cover the batch's 2 requests"
MASK_RULE = "it must be CustomMask, TreeMask, ItemMask or BlockMask"
ITEMS = ItemMask(ints(1, 1), ints([0] * 8, [0] * 8))
BLOCKS = BlockMask(flags(2, 1, 1), 8, 8)
# fmt: off
REFUSED_OPTIONS = [
    ({"window": 3}, TypeError, "window is not an argument that it takes"),
    ({"window_left": -1}, ValueError, f"window_left is -1; {WINDOW_RULE}"),
    ({"window_left": 2.0}, TypeError, "window_left is a float; it must be an int"),
    ({"soft_cap": 0}, ValueError, f"soft_cap is 0; {SCALE_RULE}"),
    ({"soft_cap": 1e-39}, ValueError, "soft_cap is 1e-39; it must be at least 2^-126"),
    ({"alibi": 0.5}, TypeError, "alibi is a float; it must be a bool, or a tensor of slopes"),
    ({"alibi": torch.ones(2)}, ValueError,
     "alibi_slopes has shape [2]; it must be [query_heads=4]"),
    ({"sinks": halves(4)}, TypeError, "sinks has dtype float16; it must be float32"),
    ({"sinks": torch.ones(8)[::2]}, ValueError,
     "sinks has shape [4] and strides [2]; its last axis must have stride 1"),
    ({"rope": True}, TypeError, "rope is of type bool; it must be Rope, or None"),
    ({"rope": Rope(theta=0)}, ValueError, f"rope.theta is 0; {SCALE_RULE}"),
    ({"rope": Rope(scale=float("inf"))}, ValueError, f"rope.scale is inf; {SCALE_RULE}"),
    ({"rope": Rope(scale=None)}, TypeError, "rope.scale is None; it must be a float"),

    ({"q_scale": 0.0}, ValueError, f"q_scale is 0; {SCALE_RULE}"),
    ({"k_scale": -2}, ValueError, f"k_scale is -2; {SCALE_RULE}"),
    ({"v_scale": float("nan")}, ValueError, f"v_scale is nan; {SCALE_RULE}"),
    ({"out_scale": [1.0]}, TypeError,
     "out_scale is a list or tuple; it must be a float, a tensor, or None"),
    ({"k_scale": torch.ones(2).bfloat16()}, TypeError,
     "k_scale has dtype bfloat16; it must be float32"),
    ({"q_scale": torch.ones(3)}, ValueError, f"q_scale has shape [3]; {Q_SCALE_RULE}"),
    ({"out_scale": torch.ones(4, 4)}, ValueError, f"out_scale has shape [4, 4]; {Q_SCALE_RULE}"),
    ({"k_scale": torch.ones(4)}, ValueError, f"k_scale has shape [4]; {KV_SCALE_RULE}"),
    ({"v_scale": torch.ones(5, 1, 2)}, ValueError, f"v_scale has shape [5, 1, 2]; {KV_SCALE_RULE}"),
    ({"v_scale": torch.ones(5, 8, 2, 1)}, ValueError,
     f"v_scale has shape [5, 8, 2, 1]; {KV_SCALE_RULE}"),
    ({"k_scale": np.ones(2, np.float32)[::-1]}, ValueError,
     "k_scale has shape [2] and strides [-1]; none may be negative"),

    ({"positions": ints(0, 0)}, TypeError,
     "positions is of type Tensor; it must be Positions, or None"),
    ({"positions": Positions(first_query=ints(0, 0), queries=ints(0, 1, 2))}, ValueError,
     "positions has both first_query and queries; it may have one of them"),
    ({"positions": Positions(first_query=ints(0))}, ValueError,
     f"positions.first_query has shape [1]; {COVER_RULE}"),
    ({"positions": Positions(first_key=ints(0, 0).long())}, TypeError,
     "positions.first_key has dtype int64; it must be int32"),
    ({"positions": Positions(queries=ints(0, 1))}, ValueError,
     "positions.queries has shape [2]; it must be [tokens=3]"),

    ({"mask": flags(3, 8)}, TypeError, f"a mask is of type Tensor; {MASK_RULE}"),
    ({"mask": [BLOCKS, None]}, TypeError, f"a mask is of type NoneType; {MASK_RULE}"),
    ({"mask": [BLOCKS, ITEMS, BLOCKS]}, ValueError,
     "mask has 2 of BlockMask; it may have one of each kind"),
    ({"mask": CustomMask(None)}, TypeError, "custom_mask.data is None; it must be a tensor"),
    ({"mask": CustomMask(flags(14))}, ValueError,
     "custom_mask.indptr is not given; a batch of 2 requests needs it"),
    ({"mask": CustomMask(flags(2, 7), INDPTR)}, ValueError,
     "custom_mask.data has shape [2, 7]; it must be [entries]"),
    ({"mask": CustomMask(halves(14), INDPTR)}, TypeError,
     "custom_mask.data has dtype float16; it must be bool or uint8"),
    ({"mask": CustomMask(flags(14), ints(0, 8))}, ValueError,
     f"custom_mask.indptr has shape [2]; {COVER_RULE}"),
    ({"mask": CustomMask(flags(14), INDPTR.short())}, TypeError,
     "custom_mask.indptr has dtype int16; it must be int32 or int64"),
    ({"mask": TreeMask(None)}, TypeError, "tree_mask.rows is None; it must be a tensor"),
    ({"mask": TreeMask(flags(2, 6))}, ValueError,
     "tree_mask has shape [2, 6]; it must be [tokens=3, width]"),
    ({"mask": TreeMask(flags(3, 5))}, ValueError,
     "tree_mask has shape [3, 5]; its width must be at least 6 for max_query_len=6"),
    ({"mask": TreeMask(flags(3, 0).byte())}, ValueError,
     "tree_mask has shape [3, 0]; its width must be at least 1 for max_query_len=6"),
    ({"mask": ITEMS._replace(prefix_lens=ints(1))}, ValueError,
     f"item_mask.prefix_lens has shape [1]; {COVER_RULE}"),
    ({"mask": ITEMS._replace(item_positions=ints([0] * 8))}, ValueError,
     f"item_mask.item_positions has shape [1, 8]; {COVER_RULE}"),
    ({"mask": ITEMS._replace(item_positions=ITEMS.item_positions.long())}, TypeError,
     "item_mask.item_positions has dtype int64; it must be int32 or uint16"),
    ({"mask": BLOCKS._replace(blocks=flags(1, 1))}, ValueError,
     "block_mask.blocks has shape [1, 1]; it must be [requests or 1, query blocks, key blocks]"),
    ({"mask": BLOCKS._replace(blocks=flags(0, 1, 1))}, ValueError,
     f"block_mask.blocks has shape [0, 1, 1]; {COVER_RULE}"),
    ({"mask": BLOCKS._replace(blocks=flags(2, 1, 1).byte())}, TypeError,
     "block_mask.blocks has dtype uint8; it must be bool"),
    ({"mask": BLOCKS._replace(block_keys=0)}, ValueError,
     "block_mask.block_keys is 0; it must be from 1 to 1073741824"),

    ({"variant": "float score();"}, TypeError,
     "variant is of type str; it must be Variant, or None"),
    ({"variant_args": {"alpha": 1}}, ValueError,
     "variant_args has ['alpha'], but there is no variant"),
]
# fmt: on


def run_two_requests(**options):
    plan = make_plan()
    plan.schedule(INDPTR, TABLE)
    return plan.run(**run_arguments(**options))


@pytest.mark.parametrize(("options", "kind", "message"), by_message(REFUSED_OPTIONS))
def test_option(options, kind, message):
    with refused(kind, f"attention.run: {message}"):
        run_two_requests(**options)


# ---- Variants

NAME_RULE = "it must be a letter, then any letters, digits and underscores"
# fmt: off
REFUSED_VARIANTS = [
    ({"source": None}, TypeError, "source is None; it must be a str"),
    ({"source": " " * 65537}, ValueError,
     "the size in bytes of the variant's source is 65537; it must be from 0 to 65536"),
    ({"source": "// a comment, then \0"}, ValueError,
     "the variant's source has a null character; it must be text"),
    ({"softmax": None}, TypeError, "softmax is None; it must be a bool"),
    ({"tensors": ["bias"]}, TypeError, "tensors is of type list; it must be a dict, or None"),
    ({"scalars": dict.fromkeys("abcdefghi", "int32")}, ValueError,
     "the variant's parameter count is 9; it must be from 0 to 8"),
    ({"scalars": {"a b": "int32"}}, ValueError, f"a variant parameter is named 'a b'; {NAME_RULE}"),
    ({"scalars": {"2a": "int32"}}, ValueError, f"a variant parameter is named '2a'; {NAME_RULE}"),
    ({"scalars": {"": "int32"}}, ValueError, f"a variant parameter is named ''; {NAME_RULE}"),
    ({"scalars": {"keep": "int32"}}, ValueError,
     "a variant parameter is named 'keep'; score, keep, total, output and Place are taken"),
    ({"scalars": {"a": "int32"}, "tensors": {"a": "bool"}}, ValueError,
     "a variant parameter is named 'a'; another has that name too"),
    ({"scalars": {"a": float}}, TypeError,
     "the dtype of a is <class 'float'>; it must be a PyTorch or NumPy data type, or its name"),
    ({"scalars": {"a": "float16"}}, TypeError,
     "variant scalar a has dtype float16; it must be float32, int32 or int64"),
    ({"tensors": {"a": torch.float64}}, TypeError,
     "variant tensor a has dtype float64; it must be float32, int32, int64, float16, bfloat16, "
     "uint8 or bool"),
]

VARIANT_ARGS = {"bias": torch.ones(4), "gain": 2, "reach": 3}
NO_SUM = "but the variant has no softmax; there is then no sum of exponentials"
REFUSED_VARIANT_RUNS = [
    ({"variant_args": {"bias": torch.ones(4)}}, ValueError,
     "variant_args has ['bias'], but the variant takes ['bias', 'gain', 'reach']"),
    ({"variant_args": [1.0]}, TypeError,
     "variant_args is of type list; it must be a dict, or None"),
    ({"variant_args": VARIANT_ARGS | {"bias": 1.0}}, TypeError,
     "variant argument bias is a float; it must be a tensor"),
    ({"variant_args": VARIANT_ARGS | {"bias": halves(4)}}, TypeError,
     "bias has dtype float16; it must be float32"),
    ({"variant_args": VARIANT_ARGS | {"bias": torch.ones(2, 3).T}}, ValueError,
     "bias has shape [3, 2] and strides [1, 3]; it must be contiguous"),
    ({"variant_args": VARIANT_ARGS | {"gain": torch.ones(1)}}, TypeError,
     "variant argument gain is a tensor; it must be a number"),
    ({"variant_args": VARIANT_ARGS | {"gain": None}}, TypeError,
     "variant_args.gain is None; it must be a number or a tensor"),
    ({"variant_args": VARIANT_ARGS | {"reach": 3.0}}, TypeError,
     "variant argument reach is a float; it must be an int"),
    ({"variant_args": VARIANT_ARGS | {"reach": 2**31}}, ValueError,
     "reach is 2147483648; it must be from -2147483648 to 2147483647"),
    ({"return_lse": True}, ValueError, f"lse is given, {NO_SUM}"),
    ({"sinks": torch.ones(4)}, ValueError, f"sinks is given, {NO_SUM}"),
    ({}, ValueError, "a variant is given, but the tensors are on the CPU; a variant needs a GPU"),
]
# fmt: on


@pytest.mark.parametrize(("changes", "kind", "message"), by_message(REFUSED_VARIANTS))
def test_variant(changes, kind, message):
    with refused(kind, f"attention.variant: {message}"):
        Variant(**{"source": "", **changes})


@pytest.mark.parametrize(("options", "kind", "message"), by_message(REFUSED_VARIANT_RUNS))
def test_run_of_a_variant(options, kind, message):
    scalars = {"gain": "float32", "reach": "int32"}
    variant = Variant("", tensors={"bias": "float32"}, scalars=scalars, softmax=False)
    with refused(kind, f"attention.run: {message}"):
        run_two_requests(**{"variant": variant, "variant_args": VARIANT_ARGS, **options})


# ---- attention

# fmt: off
REFUSED_SINGLES = [
    ({"q": halves(4, 64)}, ValueError,
     "q has shape [4, 64]; it must be [tokens, query_heads, head_dim]"),
    ({"q": halves(3, 4, 64).float()}, TypeError, f"q has dtype float32; {INPUT_RULE}"),
    ({"k": halves(9, 2, 64).byte()}, TypeError, f"k has dtype uint8; {INPUT_RULE}"),
    ({"k": halves(9, 2, 64).bfloat16()}, TypeError,
     f"k has dtype bfloat16, but q has dtype float16; {MIX_RULE}"),
    ({"v": halves(9, 2, 64).to(torch.float8_e5m2)}, TypeError,
     "v has dtype float8_e5m2; it must be float16"),
    ({"v": None}, TypeError, "v is None; it must be a tensor"),
    ({"v": halves(9, 2, 264)}, ValueError,
     "v has shape [9, 2, 264]; its value_dim must be a multiple of 8 from 8 to 256"),
    ({"out": halves(3, 4, 64).double()}, TypeError, f"out has dtype float64; {OUTPUT_RULE}"),
    ({"out_dtype": torch.int32}, TypeError, f"out_dtype is int32; {OUTPUT_RULE}"),
    ({"out": halves(3, 4, 64), "out_dtype": "float32"}, TypeError,
     "out has dtype float16; it must be out_dtype=float32"),
    ({"mask": CustomMask(flags(28))}, ValueError,
     "custom_mask.data has shape [28]; for 3 queries and 9 keys it must have 27 entries"),
    ({"mask": CustomMask(flags(3).byte())}, ValueError,
     "custom_mask.data has shape [3]; for 3 queries and 9 keys it must have 4 bytes"),
    ({"mask": CustomMask(flags(26), ints(0, 26))}, ValueError,
     "custom_mask.data has shape [26]; for 3 queries and 9 keys it must have at least 27 entries"),
    ({"mask": CustomMask(flags(9, 3))}, ValueError,
     "custom_mask.data has shape [9, 3]; it must be [tokens=3, kv_tokens=9]"),
    ({"mask": CustomMask(flags(9, 3).T)}, ValueError,
     "custom_mask.data has shape [3, 9] and strides [1, 3]; it must be contiguous"),
    ({"mask": BlockMask(flags(1, 2, 2), 2, 4)}, ValueError,
     "block_mask.blocks has shape [1, 2, 2]; for 3 queries and 9 keys it must be at least "
     "[1, 2, 3]"),
    ({"q": halves(3, 4, 20)}, ValueError,
     "q has shape [3, 4, 20]; its head_dim must be a multiple of 8 from 8 to 256"),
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
     "v has shape [8, 2, 64]; it must be [kv_tokens=9, kv_heads=2, value_dim=64]"),
]
# fmt: on


@pytest.mark.parametrize(("changes", "kind", "message"), by_message(REFUSED_SINGLES))
def test_single_request(changes, kind, message):
    arguments = {"q": halves(3, 4, 64), "k": halves(9, 2, 64), "v": halves(9, 2, 64), **changes}
    with refused(kind, f"attention: {message}"):
        pagewarp.attention(**arguments)


@pytest.mark.parametrize("name", ["q", "k", "v", "out", "lse"])
def test_single_request_keeps_its_workspace_apart(name):
    tensors = {"q": halves(3, 4, 64), "k": halves(9, 2, 64), "v": halves(9, 2, 64)}
    tensors |= {"out": halves(3, 4, 64), "lse": torch.zeros(3, 4)}
    rule = "an output must not overlap another tensor"
    with refused(ValueError, f"attention: workspace starts at the same address as {name}; {rule}"):
        pagewarp.attention(**tensors, workspace=tensors[name])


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
    for name, options in {
        "k_scale": {"k_scale": torch.ones(1)},
        "sinks": {"sinks": torch.ones(4)},
        "custom_mask.data": {"mask": CustomMask(flags(9))},
        "tree_mask": {"mask": TreeMask(flags(3, 3))},
        "bias": {
            "variant": Variant("", tensors={"bias": "bool"}),
            "variant_args": {"bias": flags(1)},
        },
    }.items():
        with refused(ValueError, f"attention: {name} is on device cpu; it must be on cuda:0"):
            pagewarp.attention(q, v, v, out=out, **options)


def test_missing_gpu_is_an_error_and_never_a_run_on_the_cpu():
    with pytest.raises((RuntimeError, ValueError), match=r"GPU|cuda:63"):
        make_plan(device="cuda:63")
