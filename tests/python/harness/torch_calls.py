"""Calls of every op of `pagewarp.torch`, which between them fill every slot that an op writes.

Each is a function of a `Maker` and a size `n`, and returns a `Call`. Only `n` and the data differ
from one size to the next, so one compile must serve them all.
"""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import pagewarp.torch as pw

BF16, FP8, F32, I32, U8 = (
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float32,
    torch.int32,
    torch.uint8,
)
CALLS = {}


class Call(NamedTuple):
    function: object
    args: tuple
    kwargs: dict


def call(function, *args, **kwargs):
    return Call(function, args, kwargs)


def listed(function):
    CALLS[function.__name__] = function
    return function


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def bits(tensor):
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(U8)


def assert_same_bits(actual, expected):
    """Of two trees of tensors."""
    assert tensors_of(expected)
    for got, wanted in zip(tensors_of(actual), tensors_of(expected), strict=True):
        assert (got.shape, got.dtype, got.stride()) == (wanted.shape, wanted.dtype, wanted.stride())
        assert torch.equal(bits(got), bits(wanted))


class Maker:
    """Seeded tensors on a device."""

    def __init__(self, device, seed=0):
        self.device, self.generator = device, torch.Generator().manual_seed(seed)

    def randn(self, *shape, dtype=BF16):
        return torch.randn(shape, generator=self.generator).to(dtype).to(self.device)

    def rand(self, *shape):
        return (torch.rand(shape, generator=self.generator) + 0.5).to(self.device)

    def randint(self, high, *shape, dtype=I32):
        return torch.randint(high, shape, generator=self.generator).to(dtype).to(self.device)

    def ints(self, values, dtype=I32):
        return torch.tensor(list(values), dtype=dtype, device=self.device)

    def poison(self, *shape, dtype=BF16):
        """NaN, or -1."""
        size = torch.Size(shape).numel() * dtype.itemsize
        bits = torch.full((size,), 0xFF, dtype=U8).view(dtype).view(shape)
        return bits.to(self.device, copy=True)

    def status(self):
        return self.ints([0])

    def slots(self, n):
        """The last is past any cache, so that it sets the status."""
        return self.ints([*range(1, 2 * n - 1, 2), 1 << 20])

    def table(self, n, page_size=16):
        """n requests of two queries each, in a cache of 12 pages."""
        kv = pw.BlockTable(self.randint(12, n, 3), self.randint(2 * page_size, n) + 4)
        return self.ints(range(0, 2 * n + 1, 2)), kv

    def lists(self, n):
        indptr = [self.ints(range(0, 2 * n + 1, 2)) for _ in range(2)]
        return indptr[0], pw.PageLists(indptr[1], self.randint(12, 2 * n), self.randint(16, n) + 1)

    def qkv(self, n, dtype=BF16):
        return self.randn(2 * n, 4, 64), *(self.randn(12, 16, 2, 64, dtype=dtype) for _ in "kv")

    def workspace(self):
        return self.poison(1 << 20, dtype=U8)

    def packed(self, channels, depth, *experts):
        codes = torch.randint(1 << 31, (*experts, depth // 8, channels), generator=self.generator)
        scales = torch.rand((*experts, depth // 128, channels), generator=self.generator) / 64
        weights = pw.pack_weights(codes.int(), scales.to(BF16), format="gptq", group_size=128)
        return weights.to(self.device)


def new_plan(device, kind=pw.AttentionPlan, **spec):
    heads = {"query_heads": 4, "kv_heads": 2, "head_dim": 64}
    usual = {"dtype": BF16, "page_size": 16, "max_requests": 32, "max_query_tokens": 64}
    return kind(device=device, **({"heads": 16} if kind is pw.MlaPlan else heads), **usual | spec)


def planned(plan, batch, *args, **kwargs):
    plan.schedule(*batch)
    return plan.run(*args, **kwargs)


@listed
def attention_plan(m, n):
    options = {"window_left": 9, "soft_cap": 20.0, "sinks": m.rand(4), "alibi": True}
    options |= {"scale": 0.1, "causal": True, "return_lse": True, "lse_base2": True}
    return call(planned, new_plan(m.device), m.table(n), *m.qkv(n), **options)


@listed
def attention_plan_fp8(m, n):
    scales = {"k_scale": m.rand(2), "v_scale": 0.5, "q_scale": m.rand(1), "out_scale": 2.0}
    outputs = {"out": m.poison(2 * n, 4, 64), "lse": m.poison(2 * n, 4, dtype=F32)}
    plan = new_plan(m.device, kv_dtype=FP8)
    return call(planned, plan, m.lists(n), *m.qkv(n, FP8), **scales, **outputs)


@listed
def attention_plan_masks(m, n):
    batch = m.ints(range(0, 2 * n + 1, 2)), pw.RaggedKV(m.ints(range(0, 6 * n + 1, 6)))
    masks = [
        pw.CustomMask(m.randint(4, 12 * n, dtype=torch.bool), m.ints(range(0, 12 * n + 1, 12))),
        pw.TreeMask(m.randint(4, 2 * n, 2, dtype=torch.bool)),
        pw.ItemMask(m.ints([3] * n), m.randint(3, n, 3) + 1),
        pw.BlockMask(m.randint(4, n, 2, 3, dtype=torch.bool), 1, 2),
    ]
    options = {"mask": masks, "rope": pw.Rope(500.0), "alibi": m.rand(4)}
    options["positions"] = pw.Positions(first_key=m.randint(5, n))
    plan = new_plan(m.device, page_size=None, max_query_len=2)
    tensors = m.randn(2 * n, 4, 64), m.randn(6 * n, 2, 64), m.randn(6 * n, 2, 64)
    return call(planned, plan, batch, *tensors, **options)


@listed
def attention(m, n):
    tensors = m.randn(n, 4, 64), m.randn(2, 3 * n, 64), m.randn(2, 3 * n, 64)
    options = {"layout": "HND", "out_dtype": F32, "causal": True, "return_lse": True}
    return call(pw.attention, *tensors, **options)


@listed
def cascade_plan(m, n):
    shared = m.ints([0, 2 * n]), pw.BlockTable(m.randint(12, 1, 2), m.ints([32]))
    plan, batch = new_plan(m.device, pw.CascadePlan), ([shared, m.lists(n)],)
    return call(planned, plan, batch, *m.qkv(n), causal=True, return_lse=True)


@listed
def merge_states(m, n):
    outs, lses = [m.randn(n, 4, 64) for _ in range(3)], [m.rand(n, 4) for _ in range(3)]
    return call(pw.merge_states, outs, lses)


@listed
def merge_states_in_place(m, n):
    outs, lses = [m.randn(n, 4, 64) for _ in range(2)], [m.rand(n, 4) for _ in range(2)]
    return call(pw.merge_states, outs, lses, out=outs[0], lse=lses[0])


@listed
def mla_plan(m, n):
    cache = pw.MlaCache(m.randn(12, 16, 512), m.randn(12, 16, 64))
    options = {"q_rope": m.randn(2 * n, 16, 64), "scale": 0.05, "return_lse": True}
    plan = new_plan(m.device, pw.MlaPlan)
    return call(planned, plan, m.table(n), m.randn(2 * n, 16, 512), cache, **options)


@listed
def sparse_mla(m, n):
    tensors = m.randn(n, 16, 576), m.randn(12, 16, 576), m.randint(256, n, 64)
    return call(pw.sparse_mla, *tensors, scale=0.05, return_lse=True, status=m.status())


def _indexer_inputs(m, n):
    cache = torch.zeros(4, 64, 132, dtype=U8, device=m.device)
    pw.append_indexer(m.randn(256, 128), cache, m.ints(range(256)))
    keys = pw.PagedIndexerKeys(cache, m.randint(4, n, 2), m.ints([*range(9, 8 + n), 999]))
    return m.randn(n, 32, 128, dtype=FP8), m.rand(n, 32), keys


@listed
def indexer_logits(m, n):
    return call(pw.indexer_logits, *_indexer_inputs(m, n), fill=True, status=m.status())


@listed
def indexer_logits_ragged(m, n):
    ranges = m.randint(4, n), m.randint(n, n) + 4
    keys = pw.RaggedIndexerKeys(m.randn(4 * n, 128, dtype=FP8), m.rand(4 * n), *ranges)
    q = m.randn(n, 32, 128, dtype=FP8)
    return call(pw.indexer_logits, q, m.rand(n, 32), keys, fill=True, out_dtype=BF16)


@listed
def indexer_schedule(m, n):
    return call(pw.indexer_schedule, m.randint(900, n))


@listed
def indexer_select(m, n):
    outputs = {"status": m.status(), "workspace": m.workspace()}
    return call(pw.indexer_select, *_indexer_inputs(m, n), 8, ties="higher", **outputs)


@listed
def top_k(m, n):
    outputs = {"values": m.poison(n, 4), "raw_indices": m.poison(n, 4, dtype=I32)}
    rows = {"lengths": m.ints([*range(9, 8 + n), 999]), "offsets": m.randint(50, n)}
    return call(pw.top_k, m.randn(n, 40), 4, status=m.status(), **outputs, **rows)


def _append_kv(m, n, **options):
    caches = [m.poison(4, 16, 2, 64, dtype=FP8) for _ in "kv"]
    rows = m.randn(n, 2, 64), m.randn(n, 2, 64)
    return call(pw.append_kv, *rows, *caches, m.slots(n), status=m.status(), **options)


@listed
def append_kv(m, n):
    return _append_kv(m, n, k_scale=m.rand(2), v_scale=0.5)


@listed
def append_kv_computing_scales(m, n):
    k_scale, v_scale = m.rand(4, 16, 2), m.rand(4, 16, 2)
    return _append_kv(m, n, k_scale=k_scale, v_scale=v_scale, compute_scales=True)


@listed
def append_mla(m, n):
    return call(pw.append_mla, m.randn(n, 576), m.poison(4, 16, 576), m.slots(n), status=m.status())


@listed
def append_mla_computing_scales(m, n):
    parts = [m.poison(4, 16, width, dtype=FP8) for width in (512, 64)]
    cache = pw.MlaCache(*parts, m.rand(4, 16, 4), m.rand(1))
    return call(pw.append_mla, m.randn(n, 512), cache, m.slots(n), rope=m.randn(n, 64))


@listed
def append_mla_reading_a_scale(m, n):
    cache = pw.MlaCache(m.poison(4, 16, 576, dtype=FP8), latent_scale=m.rand(1))
    return call(pw.append_mla, m.randn(n, 576), cache, m.slots(n))


@listed
def append_indexer(m, n):
    cache = m.poison(2, 64, 132, dtype=U8)
    return call(pw.append_indexer, m.randn(n, 128), cache, m.slots(n), status=m.status())


def _advancing(m):
    return {"seed": m.ints([7], torch.int64), "offset": m.ints([3], torch.int64), "advance": True}


def _valid(m, n):
    return torch.zeros(n, dtype=torch.bool, device=m.device)


@listed
def sample(m, n):
    outputs = {"log_probs": m.poison(n, dtype=F32), "valid": _valid(m, n)}
    filters = {"temperature": m.rand(n), "top_k": 50, "top_p": 0.9}
    return call(pw.sample, m.randn(n, 200), **filters, **outputs, **_advancing(m))


@listed
def sample_by_numbers(m, n):
    random = {"seed": (1 << 64) - 5, "offset": 100 + n}
    return call(pw.sample, m.randn(n, 200), rows=m.randint(n, 3 * n), **random)


@listed
def filter_scores(m, n):
    return call(pw.filter_scores, m.randn(n, 200), top_k=m.randint(9, n) + 1, valid=_valid(m, n))


@listed
def verify_drafts(m, n):
    probs = m.rand(n, 3, 200).softmax(-1)
    counts = {"emitted": m.randint(9, n), "accepted": m.randint(9, n), "valid": _valid(m, n)}
    drafts = probs[:, :2].clone(), m.randint(200, n, 2)
    return call(pw.verify_drafts, *drafts, probs, **counts, **_advancing(m))


@listed
def norm(m, n):
    outputs = {"out": m.poison(n, 256, dtype=FP8), "scales": m.poison(n, dtype=F32)}
    return call(pw.norm, m.randn(n, 256), m.randn(256), residual=m.randn(n, 256), **outputs)


@listed
def norm_in_place(m, n):
    x = m.randn(n, 256)
    return call(pw.norm, x, m.randn(256), m.randn(256), kind="layer", eps=1e-5, out=x)


@listed
def gated_activation(m, n):
    return call(pw.gated_activation, m.randn(n, 512), "gelu")


@listed
def gated_activation_int8(m, n):
    outputs = {"out": m.poison(n, 256, dtype=torch.int8), "scales": m.poison(n, dtype=F32)}
    return call(pw.gated_activation, m.randn(n, 512), **outputs)


@listed
def quantize(m, n):
    out, scales = m.poison(n, 256, dtype=FP8), m.poison(n, 2, dtype=F32)
    return call(pw.quantize, m.randn(n, 256), out, scales=scales)


@listed
def apply_rope(m, n):
    tensors = m.randn(n, 4, 64), m.randn(n, 2, 64), m.randint(9000, n)
    return call(pw.apply_rope, *tensors, rope=pw.Rope(5e5, 8.0), ramp=pw.RopeRamp())


@listed
def apply_rope_into_cache(m, n):
    caches = [m.poison(4, 16, 2, 64, dtype=FP8) for _ in "kv"]
    scales = m.rand(4, 16, 2), m.rand(4, 16, 2)
    cache = pw.RopeCache(m.randn(n, 2, 64), *caches, m.slots(n), "NHD", *scales, True)
    q, k = m.randn(n, 4, 64), m.randn(n, 2, 64)
    return call(pw.apply_rope, q, k, m.randint(99, n), q_out=q, cache=cache, status=m.status())


@listed
def scaled_gemm(m, n):
    matrices = m.randn(n, 256, dtype=FP8), m.randn(128, 256, dtype=FP8)
    bias = m.randn(128, dtype=torch.float16)
    return call(pw.scaled_gemm, *matrices, m.rand(n), m.rand(128), bias=bias)


@listed
def packed_gemm(m, n):
    return call(pw.packed_gemm, m.randn(n, 256), m.packed(128, 256), bias=m.randn(128))


@listed
def route_tokens(m, n):
    return call(pw.route_tokens, m.randn(n, 8), 2, scoring="sigmoid", renormalize=True, scale=2.5)


def _expert_layer(m, n, gate_up, down, **options):
    ids = m.ints([*range(2 * n - 1), 99]).view(n, 2).clamp(max=4).clone()
    return call(pw.expert_layer, m.randn(n, 256), ids, m.rand(n, 2), gate_up, down, **options)


@listed
def expert_layer(m, n):
    matrices = m.randn(4, 256, 256), m.randn(4, 256, 128)
    return _expert_layer(m, n, *matrices, status=m.status(), workspace=m.workspace())


@listed
def expert_layer_packed(m, n):
    return _expert_layer(m, n, m.packed(256, 256, 4), m.packed(256, 128, 4))
