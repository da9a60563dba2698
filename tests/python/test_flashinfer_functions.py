"""The adapter's functions, and its mixed, cascade and block-sparse wrappers, against float64."""

import inspect
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np
import pytest
import torch
from harness import oracle

from pagewarp import AttentionPlan
from pagewarp.flashinfer import (
    attention,
    cascade,
    decode,
    page,
    prefill,
    quantization,
    sparse,
    utils,
)

pytestmark = pytest.mark.only("cpu", "gpu")

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
HEADS, KV_HEADS, DIM, PAGE = 8, 2, 128, 16
SCALE = 0.07
LOG2_E = math.log2(math.e)


@pytest.fixture
def device(target, monkeypatch):
    monkeypatch.setattr("pagewarp.flashinfer._plan_free._plans", {})  # Of another kernel set.
    torch.manual_seed(0)
    return target.device


def normal(device, *shape, dtype=BF16):
    return torch.randn(shape).to(dtype).to(device)


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def bounds(device, lens):
    return ints(device, [0, *accumulate(lens)])


def workspace(device):
    return torch.full((64 << 20 if device != "cpu" else 16,), 255, dtype=torch.uint8, device=device)


def exact(q, k, v, **options):
    out, lse = oracle.attend(q.cpu(), k.cpu(), v.cpu(), **options)
    return out, lse * LOG2_E


def assert_close(result, expected):
    out, lse = result if isinstance(result, tuple) else (result, None)
    oracle.assert_rows_close(out.cpu(), expected[0], 0.005)
    if lse is not None:
        oracle.assert_lse_close(lse.cpu(), expected[1], 0.005)


def joined(states):
    return tuple(torch.cat(parts) for parts in zip(*states, strict=True))


class Batch:
    """Requests in a shuffled HND cache, with room for `width` pages each."""

    def __init__(self, device, query_lens, kv_lens, width=8, kv_dtype=BF16):
        self.query_lens, self.kv_lens = query_lens, kv_lens
        pages = len(kv_lens) * width
        self.cache = normal(device, pages, 2, KV_HEADS, PAGE, DIM, dtype=kv_dtype)
        self.table = torch.randperm(pages).int().view(-1, width).to(device)
        self.q = normal(device, sum(query_lens), HEADS, DIM)
        self.query_indptr, self.seq_lens = bounds(device, query_lens), ints(device, kv_lens)
        self.workspace = workspace(device)

    def kv(self, request):
        pages = self.cache.cpu().float()[self.table[request].cpu()]
        return pages.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : self.kv_lens[request]]

    def exact(self, masks=None, v_scale=1, **options):
        options = {"causal": masks is None, "scale": SCALE} | options
        queries = self.q[: sum(self.query_lens)].split(self.query_lens)
        out, lse = joined(
            exact(q, *self.kv(i), mask=masks and masks[i], **options) for i, q in enumerate(queries)
        )
        return out * v_scale, lse

    def arguments(self):
        return self.q, self.cache, self.workspace, self.table, self.seq_lens

    def decode(self, bmm1_scale=SCALE, **options):
        call = decode.trtllm_batch_decode_with_kv_cache
        return call(*self.arguments(), 128, bmm1_scale, **options)

    def xqa(self, **options):
        call = decode.xqa_batch_decode_with_kv_cache
        return call(*self.arguments(), 128, SCALE, kv_layout="HND", **options)

    def context(self, **options):
        requests, page_counts = len(self.kv_lens), torch.zeros_like(self.query_indptr)
        return prefill.trtllm_batch_context_with_kv_cache(
            *self.arguments(),
            40,
            128,
            SCALE,
            1.0,
            requests,
            self.query_indptr,
            page_counts,
            **options,
        )


# ---- One request


def single_inputs(device, queries, keys):
    return normal(device, queries, HEADS, DIM), *normal(device, 2, keys, KV_HEADS, DIM)


def test_single_prefill(device):
    q, k, v = single_inputs(device, 40, 33)  # The first rows see nothing.
    per_head = torch.tensor([0.5, 2.0], device=device)
    hnd = k.transpose(0, 1), v.transpose(0, 1)
    options = {"causal": True, "window_left": 9}
    result = prefill.single_prefill_with_kv_cache_return_lse(
        q, *hnd, scale_k=per_head, k_scale=0.5, v_scale=2.0, kv_layout="HND", **options
    )
    assert_close(result, exact(q, k * per_head[:, None] / 2, v * 2, **options))


@pytest.mark.parametrize("packed", [False, True])
def test_a_single_mask_replaces_causal(device, packed):
    q, k, v = single_inputs(device, 21, 45)
    mask = (torch.rand(21, 45) < 0.5).to(device)
    masks = {"custom_mask": mask}
    if packed:
        masks = {"custom_mask": ~mask, "packed_custom_mask": quantization.packbits(mask, "little")}
    result = prefill.single_prefill_with_kv_cache(q, k, v, causal=True, **masks)
    assert_close(result, exact(q, k, v, causal=False, mask=mask))


def test_single_decode(device):
    q, k, v = single_inputs(device, 1, 90)
    scales = {"q_scale": 0.5, "k_scale": 3.0, "v_scale": 2.0}
    out, lse = decode.single_decode_with_kv_cache(
        q[0], k, v, sm_scale=SCALE, return_lse=True, **scales
    )
    assert_close((out[None], lse[None]), exact(q, k, v * 2, causal=False, scale=SCALE * 1.5))


def test_single_position_encodings():
    q, k, v = single_inputs("cpu", 5, 30)
    run = prefill.single_prefill_with_kv_cache_return_lse
    slopes = oracle.standard_slopes(HEADS)
    out, lse = exact(q, k, v, causal=False, slopes=slopes, soft_cap=2)
    result = run(q, k, v, pos_encoding_mode="ALIBI", logits_soft_cap=2)
    assert_close(result, (out, lse + slopes * 25 * LOG2_E))
    result = run(q, k, v, pos_encoding_mode="ROPE_LLAMA", rope_scale=2, rope_theta=500)
    assert_close(result, exact(q, k, v, causal=False, rope=(500, 2)))


# ---- Plan-free calls


def test_decode_with_scales_on_the_device_and_sinks(device):
    batch = Batch(device, [1] * 3, [100, 0, 17], kv_dtype=E4M3)
    batch.seq_lens = batch.seq_lens.view(torch.uint32)
    sinks = normal(device, HEADS, dtype=torch.float32)
    bmm1, bmm2 = torch.tensor([[SCALE], [3.0]], device=device)
    options = {"bmm2_scale": bmm2, "sinks": sinks, "window_left": 40, "return_lse": True}
    expected = batch.exact(v_scale=3, sinks=sinks.cpu(), window_left=40)
    assert_close(batch.decode(bmm1, **options), expected)
    assert_close(batch.decode(1.0, bmm1_scale_log2=bmm1 * LOG2_E, **options), expected)


def test_calls_share_a_workspace_and_fill_out_and_lse(device):
    prompts, steps = Batch(device, [40, 0, 3], [40, 9, 120]), Batch(device, [2, 2], [70, 2])
    steps.workspace = prompts.workspace
    for causal in (True, False):
        assert_close(prompts.context(causal=causal, return_lse=True), prompts.exact(causal=causal))
        out, lse = torch.zeros_like(steps.q), torch.zeros(4, HEADS, device=device)
        assert steps.decode(q_len_per_req=2, out=out, lse=lse) is out
        assert_close((out, lse), steps.exact())
        prompts.workspace.random_()


@pytest.mark.parametrize("query_lens", [[3, 3], [1, 3]], ids=["uniform", "ragged"])
def test_draft_masks(device, query_lens):
    batch = Batch(device, query_lens, [50, 19])
    words = torch.zeros(sum(query_lens), 2, dtype=torch.int16)
    words[:, 0] = torch.tensor([1, 6, 5, 7, 2, 4][: len(words)])
    masks = []
    for rows, keys in zip(words.split(query_lens), batch.kv_lens, strict=True):
        drafts = (rows[:, :1] >> torch.arange(len(rows))) & 1
        masks.append(torch.cat([torch.ones(len(rows), keys - len(rows)), drafts], 1).bool())
    mask = words.to(device).view(torch.uint16)
    if query_lens == [3, 3]:
        out = batch.xqa(q_len_per_req=3, mask=mask.view(2, 3, 2))
        assert out.shape == (2, 3, HEADS, DIM)
        out = out.flatten(0, 1)
    else:
        out = batch.xqa(q_len_per_req=3, mask=mask, q_cu_seq_lens=batch.query_indptr)
        ragged = {"q_len_per_req": None, "max_q_len": 3, "cum_seq_lens_q": batch.query_indptr}
        assert_close(batch.decode(**ragged), batch.exact())
    assert_close(out, batch.exact(masks))


def test_a_window_on_both_sides(device):
    batch = Batch(device, [40, 5], [60, 5])
    distances = [torch.arange(k - q, k)[:, None] - torch.arange(k) for q, k in ((40, 60), (5, 5))]
    masks = [(distance <= 7) & (distance >= -3) for distance in distances]
    assert_close(batch.context(causal=False, window_left=7, window_right=3), batch.exact(masks))


def test_one_rank_of_context_parallel_decode(device):
    batch, earlier = Batch(device, [2, 2, 2], [26, 0, 1]), [102, 0, 2]
    masks = [
        3 + 4 * torch.arange(keys) <= before + torch.arange(2)[:, None]
        for keys, before in zip(batch.kv_lens, earlier, strict=True)
    ]
    options = {"cp_world": 4, "cp_rank": 3, "causal_seqlens_kv_global": ints(device, earlier)}
    assert_close(batch.decode(q_len_per_req=2, return_lse=True, **options), batch.exact(masks))


def test_fp8_output_is_scaled_once():
    batch = Batch("cpu", [1], [30], kv_dtype=E4M3)
    out = batch.decode(bmm2_scale=8.0, o_scale=0.125, out_dtype=E4M3)
    assert out.dtype == E4M3
    assert_close(out, batch.exact(v_scale=8))


def test_the_cache_of_plans_does_not_keep_a_workspace(device):
    batch = Batch(device, [1], [5])
    batch.decode()
    reference = weakref.ref(batch.workspace)
    batch.workspace = None
    assert reference() is None


@pytest.mark.only("gpu")
def test_a_graph_of_plan_free_calls_follows_the_lengths(device):
    prompts, steps = Batch(device, [40, 1, 3], [40, 9, 120]), Batch(device, [1] * 3, [70, 2, 5])
    steps.workspace = prompts.workspace

    def compute():
        return prompts.context(return_lse=True), steps.decode(return_lse=True), steps.xqa()

    compute()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = compute()
    for query_lens, kv_lens in (([2, 40, 2], [128, 77, 2]), ([22, 0, 22], [22, 0, 99])):
        prompts.query_lens = query_lens
        prompts.query_indptr.copy_(bounds(device, query_lens))
        for batch in (prompts, steps):
            batch.kv_lens = kv_lens
            batch.seq_lens.copy_(ints(device, kv_lens))
            batch.table.copy_(batch.table.flip(0))
        prompts.workspace.random_()
        graph.replay()
        for result, batch in zip(results, (prompts, steps, steps), strict=True):
            assert_close(result, batch.exact())


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        *(
            (call, name, value)
            for call in ("decode", "context")
            for name, value in {
                "o_sf_scale": 1.0,
                "o_sf_vec_size": 16,
                "out_dtype": "nvfp4",
                "out": utils.FP4Tensor(torch.empty(0), torch.empty(0)),
                "kv_cache_sf": (),
                "skip_softmax_threshold_scale_factor": 0.5,
                "uses_shared_paged_kv_idx": False,
            }.items()
        ),
        ("decode", "enable_block_sparse_attention", True),
        ("decode", "sparse_top_k", 4),
        ("context", "uses_spcompress", True),
        ("context", "variable_window_token_ends", torch.zeros(1)),
        ("xqa", "kv_cache_sf", ()),
    ],
)
def test_refusals_name_the_argument(call, name, value):
    with pytest.raises(NotImplementedError, match=name):
        getattr(Batch("cpu", [1], [5]), call)(**{name: value})


# ---- Wrappers


@pytest.mark.parametrize("spare_pages", [False, True])
def test_batch_attention(device, spare_pages):
    wrapper = attention.BatchAttention("HND", device)
    for query_lens, kv_lens in (([1, 40, 2], [128, 41, 0]), ([2, 33, 1], [16, 100, 3])):
        batch = Batch(device, query_lens, kv_lens)
        counts = [8 if spare_pages else -(-keys // PAGE) for keys in kv_lens]
        pages = torch.cat([row[:count] for row, count in zip(batch.table, counts, strict=True)])
        index = bounds("cpu", query_lens), bounds(device, counts), pages, batch.seq_lens
        wrapper.plan(*index, HEADS, KV_HEADS, DIM, DIM, PAGE, causal=True, sm_scale=2 * SCALE)
        result = wrapper.run(batch.q, batch.cache, k_scale=0.5, v_scale=2.0)
        assert_close(result, batch.exact(v_scale=2))
    if device == "cpu":
        assert_close(
            wrapper.run(batch.q, batch.cache, k_scale=0.5, logits_soft_cap=1.0),
            batch.exact(soft_cap=1),
        )
    with pytest.raises(ValueError, match="q has 5 rows"):
        wrapper.run(batch.q[:5], batch.cache)
    wrapper.plan(*(x.to(torch.uint32) for x in index), HEADS, KV_HEADS, DIM, DIM, PAGE, True, SCALE)
    assert_close(wrapper.run(batch.q, batch.cache), batch.exact())
    with pytest.raises(TypeError, match="kv_len_arr has dtype"):
        wrapper.plan(*index[:3], batch.seq_lens.float(), HEADS, KV_HEADS, DIM, DIM, PAGE)
    with pytest.raises(ValueError, match="the last call of plan failed"):
        wrapper.run(batch.q, batch.cache)


def plan_cascade(wrapper, batch, levels, **options):
    """Each level but the last is one page, which all requests are made to share."""
    shared = levels - 1
    batch.table[:, :shared] = batch.table[0, :shared].clone()
    counts = [-(-keys // PAGE) - shared for keys in batch.kv_lens]
    own = [row[shared : shared + count] for row, count in zip(batch.table, counts, strict=True)]
    last_lens = [(keys - 1) % PAGE + 1 for keys in batch.kv_lens]
    wrapper.plan(
        [bounds("cpu", [sum(batch.query_lens)])] * shared + [bounds("cpu", batch.query_lens)],
        [bounds("cpu", [1])] * shared + [bounds("cpu", counts)],
        [*batch.table[0, :shared, None], torch.cat(own)],
        [ints("cpu", [PAGE])] * shared + [ints("cpu", last_lens)],
        *(HEADS, KV_HEADS, DIM, PAGE),
        causal=True,
        sm_scale=SCALE,
        q_data_type=BF16,
        **options,
    )


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_a_cascades_window_runs_across_its_levels(device, levels):
    batch = Batch(device, [1, 5], [40, 100])
    wrapper = cascade.MultiLevelCascadeAttentionWrapper(levels, batch.workspace, "HND")
    plan_cascade(wrapper, batch, levels, window_left=20)
    assert_close(wrapper.run(batch.q, batch.cache), batch.exact(window_left=20))


def test_a_cascade_in_graph_mode(device):
    batch = Batch(device, [3, 3], [40, 100])
    sizes = (2, 3), (2, 3), (4, 16), (1, 2)
    buffers = [[ints(device, [0] * size) for size in pair] for pair in sizes]
    wrapper = cascade.MultiLevelCascadeAttentionWrapper(2, batch.workspace, "HND", True, *buffers)
    plan_cascade(wrapper, batch, 2)
    out = wrapper.run(batch.q, batch.cache)
    if device != "cpu":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = wrapper.run(batch.q, batch.cache)
    batch.query_lens, batch.kv_lens = [5, 1], [128, 17]
    plan_cascade(wrapper, batch, 2)
    if device == "cpu":
        out = wrapper.run(batch.q, batch.cache)
    else:
        graph.replay()
    assert_close(out, batch.exact())
    batch.query_lens = [50, 1]
    with pytest.raises(ValueError, match="max_query_tokens"):
        plan_cascade(wrapper, batch, 2)
    with pytest.raises(ValueError, match="the last call of plan failed"):
        wrapper.run(batch.q, batch.cache)


@pytest.mark.parametrize("form", ["none", "mask", "packed_mask"])
def test_block_sparse(device, form):
    rows, keys, block_rows, block_keys = 17, 15, 5, 3
    layout = [[0, 3], [], [4, 1, 2], [2]]
    q, k, v = single_inputs(device, rows, keys)
    counts = [len(row) for row in layout]
    blocks = torch.rand(6, block_rows, block_keys) < (2 if form == "none" else 0.6)
    dense = torch.zeros(4, block_rows, 5, block_keys, dtype=torch.bool)
    by_row = [row.transpose(0, 1) for row in blocks.split(counts)]
    for row, columns in enumerate(layout):
        dense[row, :, columns] = by_row[row]
    packed = torch.cat([quantization.packbits(row, "little") for row in by_row])
    masks = {} if form == "none" else {form: blocks if form == "mask" else packed, "causal": True}
    wrapper = sparse.BlockSparseAttentionWrapper(workspace(device))
    indices = ints(device, [column for row in layout for column in row])
    wrapper.plan(
        *(
            bounds(device, counts),
            indices,
            rows,
            keys,
            block_rows,
            block_keys,
            HEADS,
            KV_HEADS,
            DIM,
        ),
        q_data_type=BF16,
        o_data_type=BF16,
        **masks,
    )
    visible = {"causal": False, "mask": dense.view(20, keys)[:rows]}
    assert_close(wrapper.run(q, k, v, return_lse=True), exact(q, k, v, **visible))
    assert_close(wrapper.forward(q, k, v, sm_scale=SCALE), exact(q, k, v, scale=SCALE, **visible))


def test_block_sparse_positions_and_refusals():
    q, k, v = single_inputs("cpu", 4, 12)
    wrapper = sparse.BlockSparseAttentionWrapper(workspace("cpu"))
    with pytest.raises(ValueError, match="call plan"):
        wrapper.run(q, k, v)
    matrix = ints("cpu", [0, 2]), ints("cpu", [1, 2]), 4, 12, 4, 4, HEADS, KV_HEADS, DIM
    wrapper.plan(*matrix, causal=True, pos_encoding_mode="ALIBI", q_data_type=BF16)
    slopes = oracle.standard_slopes(HEADS)
    out, lse = exact(q, k[4:], v[4:], causal=True, slopes=slopes)
    result = wrapper.run_return_lse(q, k, v)
    assert result[0].dtype == torch.float16
    assert_close(result, (out, lse + slopes * 4 * LOG2_E))
    with pytest.raises(NotImplementedError, match="block_mask"):
        wrapper.plan(*matrix, block_mask=torch.ones(1))
    with pytest.raises(ValueError, match="indices go from 1 to 3"):
        wrapper.plan(matrix[0], ints("cpu", [1, 3]), *matrix[2:])
    with pytest.raises(ValueError, match="the last call of plan failed"):
        wrapper.run(q, k, v)


# ---- Merges


def draw_states(device, count, heads=3):
    v, s = normal("cpu", 5, count, heads, DIM), 4 * torch.randn(5, count, heads)
    empty = torch.rand(s.shape) < 0.3
    empty[0] = True
    v[empty], s[empty] = math.nan, -math.inf
    lse = (s.double() / LOG2_E).logsumexp(1) * LOG2_E
    terms = (s - lse[:, None]).exp2()[..., None] * v
    return v.to(device), s.to(device), (torch.where(empty[..., None], 0, terms).sum(1), lse)


@pytest.mark.parametrize("count", [0, 1, 2, 9, 65])
def test_merge_states(device, count):
    v, s, expected = draw_states(device, count)
    result = cascade.merge_states(v, s)
    assert result[0].dtype == BF16
    assert_close(result, expected)


def test_merge_two_states(device):
    v, s, (out, lse) = draw_states(device, 2, heads=130)
    other = v[:, 1], s[:, 1]
    assert_close(cascade.merge_state(v[:, 0], s[:, 0], *other), (out, lse))
    own = v[:, 0].clone(), s[:, 0].clone()
    mask = torch.tensor([False, True, True, False, True])
    cascade.merge_state_in_place(*own, *other, mask=mask.to(device))
    assert_close(tuple(part.cpu()[mask] for part in own), (out[mask], lse[mask]))
    for after, before in zip(own, (v, s), strict=True):
        oracle.assert_same_bits(after.cpu()[~mask], before.cpu()[~mask, 0])
    cascade.merge_state_in_place(v[:, 0], s[:, 0], *(part.clone() for part in other))
    assert_close((v[:, 0], s[:, 0]), (out, lse))


# ---- Pages and bits


def test_lengths_and_positions(device):
    lens = page.get_seq_lens(ints(device, [2, 5, 5, 6]), ints(device, [3, 0, 16]), PAGE)
    assert (lens.tolist(), lens.dtype) == ([35, 0, 16], torch.int32)
    given = ints(device, [9] * 7)
    found = page.get_batch_indices_positions(ints(device, [1, 3, 3, 6]), lens, 7, positions=given)
    assert found[1] is given
    assert found[0].dtype == torch.int32
    assert [part.tolist() for part in found] == [
        [-1, 0, 0, 2, 2, 2, -1],
        [0, 33, 34, 13, 14, 15, 0],
    ]


def append_addresses(device):
    """Rows 0 to 2 go to (page, slot) (3, 15), (0, 0) and (2, 1). The rest have no place."""
    rows = ints(device, [0, 0, 1, -1, 0, 1, 2]), ints(device, [15, 16, 1, 0, 32, -1, 0])
    return rows, (ints(device, [3, 0, 2]), ints(device, [0, 2, 3]), ints(device, [1, 2]))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_append(device, layout):
    rows, table = append_addresses(device)
    new, cache = normal(device, 7, 2, KV_HEADS, DIM), normal(device, 4, 2, PAGE, KV_HEADS, DIM)
    expected = cache.clone()
    expected[[3, 0, 2], :, [15, 0, 1]] = new[:3]
    view = cache if layout == "NHD" else cache.transpose(2, 3)
    page.append_paged_kv_cache(*new.unbind(1), *rows, view, *table, layout)
    oracle.assert_same_bits(cache, expected)


def test_append_latents(device):
    rows, table = append_addresses(device)
    new, cache = normal(device, 7, 576), normal(device, 4, PAGE, 576)
    expected = cache.clone()
    expected[[3, 0, 2], [15, 0, 1]] = new[:3]
    page.append_paged_mla_kv_cache(*new.split(512, -1), *rows, *cache.split(512, -1), *table)
    oracle.assert_same_bits(cache, expected)


@pytest.mark.parametrize("order", ["big", "little"])
def test_packbits(device, order):
    bits, lens = torch.rand(40) < 0.5, [11, 0, 8, 17]
    packed = quantization.packbits(bits[:37].to(device), order)
    assert packed.dtype == torch.uint8
    assert packed.tolist() == np.packbits(bits[:37], bitorder=order).tolist()
    packed, offsets = quantization.segment_packbits(
        bits.to(device), bounds(device, lens) + 2, order
    )
    segments = [np.packbits(segment, bitorder=order) for segment in bits[2:38].split(lens)]
    assert packed.tolist() == np.concatenate(segments).tolist()
    assert offsets.tolist() == [0, 2, 2, 3, 6]


def test_what_vllm_imports(device):
    assert utils.get_device_sm_count(torch.device(device)) >= 1
    assert utils.get_trtllm_gen_multi_ctas_kv_counter_bytes(2, 8, 132) == 4 * 136
    assert utils.get_trtllm_gen_multi_ctas_kv_counter_bytes(32, 8, 132) == 4 * 256
    first, second = (utils._get_range_buf(count, device) for count in (5, 7))
    assert (first.tolist(), first.data_ptr()) == ([0, 1, 2, 3, 4], second.data_ptr())
    with pytest.raises(NotImplementedError, match="NVFP4"):
        page.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(*[None] * 7)


# ---- The parameters of FlashInfer 0.7.8, in order

SIGNATURES = {
    sparse.BlockSparseAttentionWrapper.__init__: ("float_workspace_buffer backend='auto' "),
    sparse.BlockSparseAttentionWrapper.reset_workspace_buffer: (
        "float_workspace_buffer int_workspace_buffer "
    ),
    sparse.BlockSparseAttentionWrapper.plan: (
        "indptr indices M N R C num_qo_heads num_kv_heads head_dim mask=None packed_mask=None "
        "causal=False pos_encoding_mode='NONE' use_fp16_qk_reduction=False logits_soft_cap=None "
        "sm_scale=None rope_scale=None rope_theta=None q_data_type='float16' kv_data_type=None "
        "o_data_type='float16' non_blocking=True block_mask=None kv_block_lens=None "
        "q2k_indices=None q2k_num=None kv_splits=None use_clc=None q_scale=None k_scale=None "
        "v_scale=None "
    ),
    sparse.BlockSparseAttentionWrapper.forward: (
        "q k v scale_q=None scale_k=None scale_v=None pos_encoding_mode='NONE' "
        "use_fp16_qk_reduction=False logits_soft_cap=None sm_scale=None rope_scale=None "
        "rope_theta=None "
    ),
    sparse.BlockSparseAttentionWrapper.run: (
        "q k v scale_q=None scale_k=None scale_v=None out=None lse=None return_lse=False "
        "enable_pdl=None "
    ),
    page.get_batch_indices_positions: (
        "append_indptr seq_lens nnz batch_indices=None positions=None "
    ),
    page.get_seq_lens: ("kv_indptr kv_last_page_len page_size "),
    page.append_paged_mla_kv_cache: (
        "append_ckv append_kpe batch_indices positions ckv_cache kpe_cache kv_indices kv_indptr "
        "kv_last_page_len "
    ),
    page.append_paged_kv_cache: (
        "append_key append_value batch_indices positions paged_kv_cache kv_indices kv_indptr "
        "kv_last_page_len kv_layout='NHD' "
    ),
    page.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping: (
        "append_key append_value slot_mapping paged_kv_cache kv_cache_sf k_scale v_scale "
        "kv_layout='NHD' nvfp4_4over6=None "
    ),
    cascade.merge_state: ("v_a s_a v_b s_b "),
    cascade.merge_state_in_place: ("v s v_other s_other mask=None "),
    cascade.merge_states: ("v s "),
    cascade.MultiLevelCascadeAttentionWrapper.__init__: (
        "num_levels float_workspace_buffer kv_layout='NHD' use_cuda_graph=False "
        "qo_indptr_buf_arr=None paged_kv_indptr_buf_arr=None paged_kv_indices_buf_arr=None "
        "paged_kv_last_page_len_buf_arr=None "
    ),
    cascade.MultiLevelCascadeAttentionWrapper.reset_workspace_buffer: (
        "float_workspace_buffer int_workspace_buffers "
    ),
    cascade.MultiLevelCascadeAttentionWrapper.plan: (
        "qo_indptr_arr paged_kv_indptr_arr paged_kv_indices_arr paged_kv_last_page_len "
        "num_qo_heads num_kv_heads head_dim page_size causal=False pos_encoding_mode='NONE' "
        "use_fp16_qk_reduction=False sm_scale=None window_left=-1 logits_soft_cap=None "
        "rope_scale=None rope_theta=None q_data_type='float16' kv_data_type=None "
    ),
    cascade.MultiLevelCascadeAttentionWrapper.prewarm_paged_kv_stride_variant: (
        "variant='independent' "
    ),
    cascade.MultiLevelCascadeAttentionWrapper.run: ("q paged_kv_cache "),
    prefill.single_prefill_with_kv_cache: (
        "q k v scale_q=None scale_k=None scale_v=None o_dtype=None custom_mask=None "
        "packed_custom_mask=None causal=False kv_layout='NHD' pos_encoding_mode='NONE' "
        "use_fp16_qk_reduction=False sm_scale=None window_left=-1 logits_soft_cap=None "
        "rope_scale=None rope_theta=None backend='auto' return_lse=False kv_cache_sf=None "
        "k_scale=None v_scale=None "
    ),
    prefill.trtllm_batch_context_with_kv_cache: (
        "query kv_cache workspace_buffer block_tables seq_lens max_q_len max_kv_len bmm1_scale "
        "bmm2_scale batch_size cum_seq_lens_q cum_seq_lens_kv window_left=-1 out=None "
        "out_dtype=None o_sf_scale=None o_sf_vec_size=None kv_layout='HND' enable_pdl=None "
        "sinks=None kv_cache_sf=None skip_softmax_threshold_scale_factor=None "
        "uses_shared_paged_kv_idx=True causal=True lse=None return_lse=False "
        "multi_ctas_kv_counter_buffer=None use_fp16_softmax=None uses_spcompress=None "
        "backend='trtllm-gen' window_right=-1 variable_window_token_starts=None "
        "variable_window_token_ends=None "
    ),
    decode.single_decode_with_kv_cache: (
        "q k v kv_layout='NHD' pos_encoding_mode='NONE' use_tensor_cores=False q_scale=None "
        "k_scale=None v_scale=None window_left=-1 logits_soft_cap=None sm_scale=None "
        "rope_scale=None rope_theta=None return_lse=False "
    ),
    decode.trtllm_batch_decode_with_kv_cache: (
        "query kv_cache workspace_buffer block_tables seq_lens max_seq_len bmm1_scale=1.0 "
        "bmm2_scale=1.0 window_left=-1 out=None out_dtype=None o_sf_scale=None o_sf_vec_size=None "
        "sinks=None kv_layout='HND' enable_pdl=None backend='auto' q_len_per_req=1 o_scale=1.0 "
        "mask=None max_q_len=None cum_seq_lens_q=None skip_softmax_threshold_scale_factor=None "
        "kv_cache_sf=None uses_shared_paged_kv_idx=True lse=None return_lse=False "
        "bmm1_scale_log2=None multi_ctas_kv_counter_buffer=None "
        "enable_block_sparse_attention=False cp_world=1 cp_rank=0 causal_seqlens_kv_global=None "
        "bf16q_fp8kv_transform_mode=None request_order=None request_order_plan=None "
        "sparse_top_k=0 length_aware_schedule=False "
    ),
    decode.xqa_batch_decode_with_kv_cache: (
        "query kv_cache workspace_buffer block_tables seq_lens max_seq_len bmm1_scale=1.0 "
        "bmm2_scale=1.0 window_left=-1 out=None sinks=None kv_layout='NHD' enable_pdl=None "
        "q_len_per_req=1 o_scale=1.0 mask=None kv_cache_sf=None q_cu_seq_lens=None "
    ),
    utils._get_range_buf: ("seq_len device "),
    utils.get_device_sm_count: ("device "),
    utils.get_trtllm_gen_multi_ctas_kv_counter_bytes: ("batch_size num_qo_heads sm_count "),
    utils.FP4Tensor.__init__: ("data scale scale_start_index=0 original_shape=None "),
    attention.BatchAttention.__init__: ("kv_layout='NHD' device='cuda' "),
    attention.BatchAttention.plan: (
        "qo_indptr kv_indptr kv_indices kv_len_arr num_qo_heads num_kv_heads head_dim_qk "
        "head_dim_vo page_size causal=False sm_scale=None logits_soft_cap=None "
        "q_data_type=torch.bfloat16 kv_data_type=torch.bfloat16 use_profiler=False "
    ),
    attention.BatchAttention.prewarm_paged_kv_stride_variant: ("variant='independent' "),
    attention.BatchAttention.run: (
        "q kv_cache out=None lse=None k_scale=None v_scale=None logits_soft_cap=0.0 "
        "profiler_buffer=None kv_cache_sf=None "
    ),
    quantization.packbits: ("x bitorder='big' "),
    quantization.segment_packbits: ("x indptr bitorder='big' "),
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__qualname__)
def test_signatures(function):
    parameters = inspect.signature(function).parameters.values()
    found = [p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in parameters]
    assert [name for name in found if name != "self"] == SIGNATURES[function].split()


def test_plan_free_decode_takes_the_positions_of_release_0_6_18(device):
    batch = Batch(device, [1] * 3, [70, 2, 5])
    call = decode.trtllm_batch_decode_with_kv_cache
    given = batch.q, batch.cache, batch.workspace, batch.table, batch.seq_lens, 70, SCALE
    defaults = [parameter.default for parameter in inspect.signature(call).parameters.values()]
    for transform_mode in (None, "k_only"):
        assert_close(call(*given, *defaults[len(given) : 30], transform_mode), batch.exact())


def test_ragged_plan_free_decode_needs_its_longest_query(device):
    batch = Batch(device, [3, 1, 2], [70, 2, 5])
    with pytest.raises(ValueError, match="max_q_len is None"):
        batch.decode(cum_seq_lens_q=batch.query_indptr)


@pytest.mark.only("cpu")
def test_threads_with_empty_workspaces_do_not_share_a_schedule(device, monkeypatch):
    batches = [Batch(device, [1] * 3, kv_lens) for kv_lens in ([70, 2, 5], [1, 90, 33])]
    for batch in batches:
        batch.workspace = torch.empty(0, dtype=torch.uint8)
    expected = [batch.decode() for batch in batches]
    both_scheduled, run = threading.Barrier(2, timeout=10), AttentionPlan.run

    def run_late(*args, **options):
        both_scheduled.wait()
        return run(*args, **options)

    monkeypatch.setattr(AttentionPlan, "run", run_late)
    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(Batch.decode, batches), expected))
