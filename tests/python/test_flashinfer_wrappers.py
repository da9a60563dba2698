"""The adapter's prefill and decode wrappers against float64."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import oracle
from harness.serving import (
    DIM,
    DTYPE,
    HEADS,
    KV_HEADS,
    SIZES,
    Pool,
    assert_attends,
    captured,
    ints,
    offsets,
    rows,
    scratch,
)

import pagewarp.flashinfer as flashinfer
from pagewarp.flashinfer._upload import Uploader

pytestmark = [pytest.mark.only("cpu", "gpu"), pytest.mark.kernel_sets("hopper")]

PAGE = 16
KINDS = ("paged", "ragged", "decode")
WRAPPERS = {
    "paged": flashinfer.BatchPrefillWithPagedKVCacheWrapper,
    "ragged": flashinfer.BatchPrefillWithRaggedKVCacheWrapper,
    "decode": flashinfer.BatchDecodeWithPagedKVCacheWrapper,
}
every_kind = pytest.mark.parametrize("kind", KINDS)
both_prefills = pytest.mark.parametrize("kind", KINDS[:2])


class Step:
    """One batch, and a wrapper of one kind for it."""

    def __init__(self, target, kind, query_lens=None, kv_lens=(37, 150, 0, 16), page=PAGE, **ctor):
        torch.manual_seed(0)
        self.kind, self.device, self.page = kind, target.device, page
        self.query_lens = list(query_lens or ((1,) * 4 if kind == "decode" else (5, 70, 3, 1)))
        self.kv_lens = list(kv_lens)
        pages = sum(kv_lens) // page + len(kv_lens)
        self.cache = torch.empty(pages, 2, page, KV_HEADS, DIM, dtype=DTYPE, device=self.device)
        self.pool = Pool(*self.cache.unbind(1))
        self.dense = [self.pool.append(*request) for request in enumerate(kv_lens)]
        self.q = rows(sum(self.query_lens), HEADS, self.device)
        self.kv = (self.cache,)
        if kind == "ragged":
            self.kv = tuple(torch.cat(x).to(self.device) for x in zip(*self.dense, strict=True))
        self.wrapper = WRAPPERS[kind](scratch(self.device), **ctor)

    def tensors(self, device="cpu"):
        queries = () if self.kind == "decode" else (offsets(self.query_lens, device),)
        if self.kind == "ragged":
            return *queries, offsets(self.kv_lens, device)
        return *queries, *self.pool.lists(range(len(self.kv_lens)), device)

    def plan(self, tensors=None, **options):
        page = () if self.kind == "ragged" else (self.page,)
        options.setdefault("q_data_type", DTYPE)
        assert self.wrapper.plan(*(tensors or self.tensors()), *SIZES, *page, **options) is None
        return self

    def run(self, *args, **options):
        return self.wrapper.run(self.q, *self.kv, *args, **options)

    def check(self, result, causal=False, **options):
        assert_attends(result, self.q, self.query_lens, self.dense, causal=causal, **options)

    def random_masks(self):
        return [torch.rand(size) < 0.5 for size in zip(self.query_lens, self.kv_lens, strict=True)]

    def quantise(self, k_scale, v_scale):
        """Stores the cache as FP8, which with these scales for each head stands for `dense`."""
        fp8 = torch.float8_e4m3fn
        self.kv = tuple(x.to(fp8) for x in self.kv)
        scales = [torch.as_tensor(s).double().cpu().reshape(-1, 1) for s in (k_scale, v_scale)]
        self.dense = [
            (k.to(fp8).double() * scales[0], v.to(fp8).double() * scales[1]) for k, v in self.dense
        ]


def packed(masks):
    parts = [np.packbits(mask.flatten().numpy(), bitorder="little") for mask in masks]
    return torch.from_numpy(np.concatenate(parts))


@every_kind
@pytest.mark.parametrize("indices_on_device", [False, True])
def test_defaults_and_base_2_lse(target, kind, indices_on_device):
    step = Step(target, kind)
    step.plan(step.tensors(target.device if indices_on_device else "cpu"))
    step.check(step.run())
    step.check(step.wrapper.run_return_lse(step.q, *step.kv))
    out, lse = torch.empty_like(step.q), torch.empty(step.q.shape[:2], device=step.device)
    result = step.run(out=out, lse=lse, return_lse=True)
    assert result[0] is out and result[1] is lse
    step.check(result)


@every_kind
def test_planned_options_until_forward_replaces_them(target, kind):
    step = Step(target, kind)
    causal = {} if kind == "decode" else {"causal": True}
    step.plan(sm_scale=0.05, window_left=20, **causal)
    step.check(step.run(return_lse=True), causal=True, scale=0.05, window_left=20)
    if kind != "ragged":
        step.check(step.run(window_left=-1), causal=True, scale=0.05)
    step.check(step.wrapper.forward_return_lse(step.q, *step.kv, logits_soft_cap=1.5), soft_cap=1.5)
    step.check(step.run(), soft_cap=1.5)
    step.check(step.wrapper.forward(step.q, *step.kv))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("page", [1, PAGE])
@pytest.mark.parametrize("as_pair", [False, True])
def test_cache_forms(target, layout, page, as_pair):
    step = Step(target, "decode", page=page, kv_layout=layout).plan()
    cache = step.cache.transpose(2, 3).contiguous() if layout == "HND" else step.cache
    cache = step.cache[:, :, 0] if page == 1 else cache
    step.check(step.wrapper.run(step.q, cache.unbind(1) if as_pair else cache))


@both_prefills
@pytest.mark.parametrize("form", ["bool", "bytes", "packed"])
def test_a_mask_replaces_causal_but_not_the_window(target, kind, form):
    step = Step(target, kind)
    masks = step.random_masks()
    flat = torch.cat([mask.flatten() for mask in masks])
    given = {
        "bool": {"custom_mask": flat.to(step.device)},
        "bytes": {"custom_mask": flat.byte()},
        "packed": {"packed_custom_mask": packed(masks).to(step.device), "custom_mask": ~flat},
    }
    step.plan(causal=True, window_left=30, **given[form])
    step.check(step.run(return_lse=True), masks=masks, window_left=30)
    step.check(step.plan(causal=True).run(), causal=True)


@pytest.mark.parametrize("graph", [False, True])
def test_multi_item_scoring(target, graph):
    device = target.device
    buffers = {}
    if graph:
        names = "qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len"
        sizes = zip(names, (3, 3, 9, 2), strict=True)
        buffers = {f"{name}_buf": ints([0] * size, device) for name, size in sizes}
    step = Step(target, "paged", (9, 8), (9, 24), use_cuda_graph=graph, **buffers)
    run = None
    for items in ([0, 1, 2, 0, 1, 0], [0, 1, 0, 1, 2, 3]):
        step.plan(
            prefix_len_ptr=torch.tensor([3, 18], dtype=torch.uint32).to(device),
            token_pos_in_items_ptr=torch.tensor([*items, 0] * 2, dtype=torch.uint16).to(device),
            token_pos_in_items_len=7,
            max_item_len_ptr=torch.tensor([3, 3], dtype=torch.uint16).to(device),
        )
        masks = []
        for prefix, queries, keys in ((3, 9, 9), (18, 8, 24)):
            p, j = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
            reach = torch.tensor([0] * prefix + items)[p]
            masks.append((j <= p) & ((j < prefix) | (j > p - reach)))
        run = (run or captured(step.run, device)) if graph else step.run
        step.check(run(), masks=masks)


@pytest.mark.parametrize("kind", ["paged", "decode"])
def test_alibi_lse_counts_from_the_row(target, kind):
    step = Step(target, kind).plan(pos_encoding_mode="ALIBI")
    out, lse = step.run(return_lse=True)
    slopes = oracle.standard_slopes(HEADS)
    shifts = (ints(step.kv_lens) - ints(step.query_lens)).repeat_interleave(ints(step.query_lens))
    step.check((out, lse.cpu() - shifts[:, None] * slopes / math.log(2)), slopes=slopes)


def test_fused_rope(target):
    step = Step(target, "decode").plan(pos_encoding_mode="ROPE_LLAMA", rope_theta=500, rope_scale=2)
    step.check(step.run(), rope=(500, 2), bound=0.01)


@every_kind
def test_sinks(target, kind):
    step = Step(target, kind).plan()
    sinks = torch.linspace(-1, 5, HEADS, device=step.device)
    if kind == "ragged":
        step.wrapper._sinks = sinks
    given = {} if kind == "ragged" else {"sinks": sinks}
    step.check(step.run(return_lse=True, **given), sinks=sinks)


@pytest.mark.parametrize("kind", ["paged", "decode"])
def test_sink_wrappers_take_their_scale_by_position(target, kind):
    step = Step(target, kind)
    classes = {
        "paged": flashinfer.BatchAttentionWithAttentionSinkWrapper,
        "decode": flashinfer.BatchDecodeWithAttentionSinkWrapper,
    }
    step.wrapper = classes[kind](scratch(step.device), window_left=9)
    sinks = torch.linspace(-1, 5, HEADS, device=step.device)
    out = step.plan(sm_scale=0.5, window_left=9).run(sinks, 0.07, v_scale=2.0)
    step.check(out / 2, sinks=sinks, scale=0.07, window_left=9)


@every_kind
@pytest.mark.parametrize("as_tensors", [False, True])
def test_fp8_cache_with_scales(target, kind, as_tensors):
    step = Step(target, kind).plan(kv_data_type="float8_e4m3fn")
    step.quantise(0.7, 1.9)
    scales = {"q_scale": 0.6, "k_scale": 0.7, "v_scale": 1.9}
    if as_tensors:
        scales = {name: torch.tensor(x, device=step.device) for name, x in scales.items()}
    step.check(step.run(return_lse=True, **scales), scale=0.6 * DIM**-0.5)


def test_ragged_fp8_query_has_scales_by_position_and_a_bfloat16_output(target):
    step = Step(target, "ragged").plan(q_data_type=torch.float8_e4m3fn)
    q_scale, k_scale, v_scale = (torch.rand(n, device=step.device) + 0.5 for n in (8, 2, 2))
    step.quantise(k_scale * 0.5, v_scale)
    step.q = step.q.to(torch.float8_e4m3fn)
    out = step.run(q_scale, k_scale, v_scale, k_scale=0.5, o_scale=4.0)
    assert out.dtype == torch.bfloat16
    step.q = step.q.double() * q_scale[:, None]
    step.check(out * 4, bound=0.02)


def test_scales_for_each_token_and_head(target):
    step = Step(target, "decode").plan(kv_data_type=torch.float8_e4m3fn, use_token_head_sf=True)
    step.quantise(0.5, 2.0)
    factors = torch.rand(step.cache.shape[:-1]) + 0.5
    for request, (k, v) in enumerate(step.dense):
        owned = (
            factors[step.pool.pages[request]].transpose(0, 1).flatten(1, 2)[:, : len(k), :, None]
        )
        step.dense[request] = k * owned[0], v * owned[1]
    step.check(step.run(kv_cache_sf=factors.to(step.device), k_scale=0.5, v_scale=2.0), bound=0.01)


@both_prefills
def test_natural_lse_with_heads_first(target, kind):
    step = Step(target, kind).plan()
    out, lse = step.run(return_lse=True, lse_base="ln", lse_layout="HN")
    assert lse.is_contiguous()
    step.check((out, lse.T / math.log(2)))


@pytest.mark.parametrize(
    ("options", "causal"),
    [({}, True), ({"is_causal": False}, False), ({"window_right": -1}, False)],
)
def test_several_queries_for_each_decode(target, options, causal):
    step = Step(target, "decode", (3,) * 4)
    step.check(step.plan(q_len_per_req=3, **options).run(), causal=causal)
    step.check(step.plan(**options).run(q_len_per_req=3), causal=causal)


@pytest.mark.parametrize("option", [{"fixed_split_size": 8}, {"disable_split_kv": True}])
def test_split_options_give_the_same_bits_in_any_batch(target, option):
    step = Step(target, "decode", kv_lens=(3000, 40, 900, 7)).plan(**option)
    together = step.run()
    step.check(together)
    assert step.wrapper._plan.shape.batch_invariant
    step.plan(step.pool.lists([0]), **option)
    oracle.assert_same_bits(step.wrapper.run(step.q[:1], step.cache), together[:1])


@pytest.mark.parametrize("indices_on_device", [False, True])
def test_a_batch_beyond_the_first_capacity(target, indices_on_device):
    step = Step(target, "ragged", [30] * 300, [2] * 300)
    step.plan((ints([0, 2]), ints([0, 2])))
    step.plan(step.tensors(target.device if indices_on_device else "cpu"))
    step.check(step.run())


def test_a_steady_plan_reuses_its_native_plans(target):
    step = Step(target, "paged")
    mixed = step.plan().wrapper._plan
    step.query_lens, step.q = [1, 1, 0, 1], step.q[:3]
    step.check(step.plan().run())
    assert step.wrapper._plan.max_query_len == 1
    step.query_lens = [0, 2, 0, 1]
    step.check(step.plan().run())
    assert step.wrapper._plan is mixed


@every_kind
def test_an_empty_batch(target, kind):
    step = Step(target, kind)
    step.query_lens, step.kv_lens, step.q = [], [], step.q[:0]
    assert step.plan().run().shape == (0, HEADS, DIM)


def test_uploads_keep_their_values_when_a_chunk_fills(target):
    uploader, source = Uploader(torch.device(target.device)), ints(range(30000))
    results = []
    for _ in range(12):
        results.append(uploader.upload([source[:5], source[5:]]))
        source += 1
    for number, parts in enumerate(results):
        assert torch.equal(torch.cat(list(parts)).cpu(), ints(range(30000)) + number)


@pytest.mark.only("gpu")
@every_kind
@pytest.mark.parametrize("indices_on_device", [False, True])
def test_plans_run_ahead_of_a_busy_gpu(target, kind, indices_on_device):
    step = Step(target, kind)
    place = target.device if indices_on_device else "cpu"
    batches = [step.tensors(place) for _ in range(40)]
    step.plan(batches[0]).run()
    outs, busy = torch.empty(40, *step.q.shape, dtype=DTYPE, device=step.device), torch.cuda.Event()
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    busy.record()
    for tensors, out in zip(batches, outs, strict=True):
        step.plan(tensors).run(out=out)
        for tensor in tensors:
            if tensor.is_cpu:
                tensor.zero_()
    assert not busy.query(), "plan or run waited for the GPU"
    step.check(outs[0])
    oracle.assert_same_bits(outs, outs[:1].expand_as(outs))


@pytest.fixture
def cpu():
    return SimpleNamespace(device="cpu")


@pytest.mark.parametrize(
    ("kind", "stage", "name", "value"),
    [
        *((kind, "ctor", "jit_args", ["name"]) for kind in KINDS),
        *((kind, "ctor", "jit_kwargs", {"a": 1}) for kind in KINDS),
        *((kind, "plan", "kv_data_type", torch.uint8) for kind in KINDS),
        *((kind, "plan", "seq_lens", ints([1, 2, 3, 4])) for kind in KINDS),
        *((kind, "run", "kv_cache_sf", (torch.ones(1), torch.ones(1))) for kind in KINDS),
        ("paged", "ctor", "variant_owns_mask", True),
        ("paged", "plan", "v_sf_swizzled", True),
        ("paged", "plan", "seq_lens_q", ints([1, 2, 3, 4])),
        ("paged", "run", "uses_spcompress", True),
        ("paged", "run", "skip_softmax_threshold_scale_factor", 0.1),
        ("decode", "run", "skip_softmax_threshold_scale_factor", 0.1),
        ("ragged", "plan", "v_indptr", ints([0] * 5)),
        ("ragged", "plan", "o_indptr", ints([0] * 5)),
    ],
)
def test_refusals_name_the_argument(cpu, kind, stage, name, value):
    given = {"ctor": {}, "plan": {}, "run": {}} | {stage: {name: value}}
    with pytest.raises(NotImplementedError, match=name):
        Step(cpu, kind, **given["ctor"]).plan(**given["plan"]).run(**given["run"])


@pytest.mark.parametrize("kind", ["paged", "decode"])
def test_seq_lens_are_checked_on_any_device_unless_fa2_would_ignore_them(target, kind):
    step = Step(target, kind)
    *_, indptr, _, last_page_len = tensors = step.tensors(target.device)
    seq_lens = flashinfer.get_seq_lens(indptr, last_page_len, PAGE)
    assert seq_lens[2] == PAGE  # Of the request with no pages.
    step.check(step.plan(tensors, seq_lens=seq_lens).run())
    step.plan(seq_lens=seq_lens.cpu())
    with pytest.raises(NotImplementedError, match="seq_lens"):
        step.plan(tensors, seq_lens=seq_lens - 1)
    step = Step(target, kind, backend="fa2")
    step.check(step.plan(seq_lens=seq_lens - 1).run())


@pytest.mark.parametrize("kind", ["paged", "decode"])
def test_block_tables_are_checked_for_back_ends_that_read_them(target, kind):
    step = Step(target, kind, backend="trtllm-gen")
    pages = step.pool.pages.values()
    table = ints([owned + [-1] * (10 - len(owned)) for owned in pages], target.device)
    step.check(step.plan(block_tables=table).run())
    for wrong in (table.flip(0), table[:, :9], table[:3]):
        with pytest.raises(NotImplementedError, match="block_tables"):
            step.plan(block_tables=wrong)
    step = Step(target, kind, backend="fa3")
    step.check(step.plan(block_tables=table.flip(0)).run())


@every_kind
def test_mistakes(cpu, kind):
    step = Step(cpu, kind)
    with pytest.raises(ValueError, match="call plan first"):
        step.run()
    with pytest.raises(ValueError, match="pos_encoding_mode is 'ROPE'"):
        step.plan(pos_encoding_mode="ROPE")
    with pytest.raises(TypeError, match=r"indptr has dtype torch\.float32"):
        step.plan([tensor.float() for tensor in step.tensors()])
    step.plan(seq_lens=ints(step.kv_lens))
    with pytest.raises(NotImplementedError, match="args"):
        step.run(torch.ones(HEADS))
    with pytest.raises(ValueError, match="q has 2 rows"):
        step.wrapper.run(step.q[:2], *step.kv)
    with pytest.raises(TypeError, match="float16"):
        step.wrapper.run(step.q.half(), *step.kv)


@every_kind
def test_nothing_runs_on_half_of_a_failed_plan(cpu, kind):
    step = Step(cpu, kind).plan()
    with pytest.raises(TypeError, match="indptr has dtype"):
        step.plan([tensor.float() for tensor in step.tensors()], sm_scale=9.0)
    for run in (step.run, lambda: step.wrapper.forward(step.q, *step.kv)):
        with pytest.raises(ValueError, match="the last call of plan failed"):
            run()
    step.check(step.plan().run())


def test_what_graph_mode_freezes(cpu):
    with pytest.raises(ValueError, match="qo_indptr_buf is None"):
        Step(cpu, "ragged", use_cuda_graph=True)
    buffers = {"qo_indptr_buf": ints([0] * 5), "kv_indptr_buf": ints([0] * 5)}
    step = Step(cpu, "ragged", use_cuda_graph=True, **buffers).plan()
    assert torch.equal(buffers["kv_indptr_buf"], offsets(step.kv_lens))
    with pytest.raises(ValueError, match="qo_indptr has 2 entries"):
        step.plan((ints([0, 1]), ints([0, 1])))
    with pytest.raises(ValueError, match="must be at most 79"):
        step.plan((ints([0, 1, 2, 3, 80]), offsets(step.kv_lens)))
    with pytest.raises(ValueError, match=r"dtype is torch\.float16"):
        step.plan(q_data_type="float16")
    with pytest.raises(ValueError, match="custom_mask_buf"):
        step.plan(custom_mask=torch.ones(20000, dtype=torch.bool))
