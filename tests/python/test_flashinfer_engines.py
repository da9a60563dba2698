"""Drives the adapter as vLLM and SGLang do, over many steps with requests that come and go."""

import functools
import itertools
import random

import pytest
import torch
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

pytestmark = [pytest.mark.only("cpu", "gpu"), pytest.mark.kernel_sets("hopper")]

STEPS, SLOTS = 24, 6


def traffic(pool):
    """Yields each step's decoding requests, and its prompt chunks as {request: tokens}."""
    draw, names = random.Random(1), itertools.count()
    torch.manual_seed(0)
    prompts, decoding = {}, []
    for _ in range(STEPS):
        for request in [request for request in decoding if draw.random() < 0.15]:
            decoding.remove(request)
            pool.release(request)
        while len(prompts) + len(decoding) < SLOTS and draw.random() < 0.5:
            prompts[next(names)] = draw.randint(1, 200)
        chunks = {request: min(left, 70) for request, left in prompts.items()}
        yield list(decoding), chunks
        for request, tokens in chunks.items():
            prompts[request] -= tokens
            if prompts[request] == 0:
                del prompts[request]
                decoding.append(request)


def check(result, q, query_lens, pool, requests, **options):
    dense = [pool.dense[request] for request in requests]
    assert_attends(result, q, query_lens, dense, **{"causal": True, **options})


def token_pool(device):
    """SGLang's cache: one token to a page, as a pair of [slots, heads, dim] tensors."""
    k, v = torch.empty(2, 2000, KV_HEADS, DIM, dtype=DTYPE, device=device)
    return Pool(k[:, None], v[:, None]), (k, v)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_vllm(target, layout):
    device, page, scale, window = target.device, 16, 0.08, 99
    blocks = torch.empty(200, KV_HEADS, page, 2 * DIM, dtype=DTYPE, device=device)
    pool = Pool(*blocks.transpose(1, 2).split(DIM, -1))
    cache = (blocks.transpose(1, 2) if layout == "NHD" else blocks).split(DIM, -1)
    indptr, indices, last = (ints([0] * size, device) for size in (SLOTS + 1, 200, SLOTS))
    workspace = scratch(device)
    prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, layout)
    eager = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, layout, use_tensor_cores=True)
    graphed = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace, layout, True, True, indptr, indices, last
    )
    planned = {
        "sm_scale": scale,
        "window_left": window,
        "logits_soft_cap": None,
        "q_data_type": DTYPE,
        "kv_data_type": DTYPE,
        "fixed_split_size": -1,
        "disable_split_kv": False,
    }
    qkv = rows(SLOTS * 70, HEADS + 2 * KV_HEADS, device)
    q, out = qkv[:, :HEADS], rows(len(qkv), HEADS, device)

    def layer(wrapper, span):
        assert (wrapper._window_left, wrapper._logits_soft_cap) == (window, 0.0)
        assert wrapper._sm_scale == scale
        return wrapper.run(q[span], cache, q_scale=1.0, k_scale=1.0, v_scale=1.0, out=out[span])

    graphed.plan(offsets([0] * SLOTS), indices, ints([1] * SLOTS), *SIZES, page, "NONE", **planned)
    graphed.vllm_first_call = False
    replay, replays = captured(lambda: layer(graphed, slice(SLOTS)), device), 0
    for decoding, chunks in traffic(pool):
        lens = dict.fromkeys(decoding, 1) | chunks
        if not lens:
            continue
        for request, tokens in lens.items():
            pool.append(request, tokens)
        qkv.copy_(rows(*qkv.shape[:2], device))
        count, total = len(decoding), sum(lens.values())
        padding = [] if chunks else [None] * (SLOTS - count)
        host_indptr, pages, host_last = pool.lists([*lens, *padding])
        indices[: len(pages)] = pages.to(device)
        if chunks:
            lists = host_indptr[count:], indices, host_last[count:]
            prefill.plan(offsets(chunks.values()), *lists, *SIZES, page, causal=True, **planned)
            lists = host_indptr[: count + 1], indices, host_last[:count]
            eager.plan(*lists, *SIZES, page, **planned)
            assert prefill._causal
            layer(prefill, slice(count, total))
            layer(eager, slice(count))
        else:
            indptr.copy_(host_indptr)
            last.copy_(host_last)
            flashinfer.fast_decode_plan(
                graphed, host_indptr, indices, host_last, *SIZES, page, **planned
            )
            replay()
            replays += 1
            assert not out[count:SLOTS].any()
        check(
            out[:total], q[:total], list(lens.values()), pool, lens, scale=scale, window_left=window
        )
    assert replays > 1


def test_sglang_extends_by_merging_new_tokens_with_the_prefix(target):
    device = target.device
    (pool, cache), workspace = token_pool(device), scratch(device)
    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD")
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
    for decoding, chunks in traffic(pool):
        lens = chunks | dict.fromkeys(decoding, 1)
        if not lens:
            continue
        qo_indptr = offsets(lens.values(), device)
        ragged.begin_forward(qo_indptr, qo_indptr, *SIZES, q_data_type=DTYPE)
        paged.begin_forward(
            qo_indptr,
            *pool.lists(lens, device),
            *SIZES,
            1,
            q_data_type=DTYPE,
            custom_mask=None,
            non_blocking=True,
            fixed_split_size=None,
        )
        new = [pool.append(*request) for request in lens.items()]
        k, v = (torch.cat(parts).to(device) for parts in zip(*new, strict=True))
        for scale, cap in ((0.1, 0.0), (0.05, 1.5)):
            q, layer = rows(len(k), HEADS, device), {"sm_scale": scale, "logits_soft_cap": cap}
            own = ragged.forward_return_lse(q, k, v, causal=True, **layer)
            prefix = paged.forward_return_lse(q, cache, causal=False, **layer)
            merged = tuple(flashinfer.merge_state(*own, *prefix))
            check(
                merged, q, list(lens.values()), pool, lens, scale=scale, soft_cap=cap, bound=0.007
            )
        paged.end_forward()


def test_sglang_decodes_in_a_graph_with_fast_plans(target):
    device = target.device
    pool, cache = token_pool(device)
    indptr, ones = offsets([1] * SLOTS, device), ints([1] * SLOTS, device)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        scratch(device),
        "NHD",
        backend="fa2",
        use_cuda_graph=True,
        use_tensor_cores=True,
        paged_kv_indptr_buffer=indptr,
        paged_kv_indices_buffer=ints([0] * 2000, device),
        paged_kv_last_page_len_buffer=ones,
    )
    types = {"data_type": DTYPE, "q_data_type": DTYPE, "non_blocking": True}
    wrapper.begin_forward(indptr, wrapper._paged_kv_indices_buf, ones, *SIZES, 1, **types)
    wrapper.begin_forward = functools.partial(flashinfer.decode.fast_decode_plan, wrapper)
    q = rows(SLOTS, HEADS, device)

    def layers():
        first = wrapper.forward(q, cache, sm_scale=0.1, logits_soft_cap=0.0)
        return first, wrapper.forward(q, cache, sm_scale=0.05, logits_soft_cap=1.5, window_left=30)

    replay = captured(layers, device)
    for decoding, chunks in traffic(pool):
        for request in (dict.fromkeys(decoding, 1) | chunks).items():
            pool.append(*request)
        count = len(decoding)
        if count == 0:
            continue
        host_indptr, slots, _ = pool.lists(decoding + [None] * (SLOTS - count))
        indptr.copy_(host_indptr)
        stale = torch.zeros_like(wrapper._paged_kv_indices_buf)
        wrapper.begin_forward(
            indptr, stale, ones, *SIZES, 1, global_override_indptr_cpu=host_indptr, **types
        )
        wrapper._paged_kv_indices_buf[: len(slots)] = slots.to(device)
        q.copy_(rows(SLOTS, HEADS, device))
        first, second = replay()
        batch = q[:count], [1] * count, pool, decoding
        check(first[:count], *batch, scale=0.1)
        check(second[:count], *batch, scale=0.05, soft_cap=1.5, window_left=30)


def test_sglang_verifies_drafts_in_a_graph_with_a_mask(target):
    device, drafts = target.device, 3
    pool, cache = token_pool(device)
    mask_bytes = torch.zeros(SLOTS * drafts * 400 // 8, dtype=torch.uint8, device=device)
    buffers = (ints([0] * size, device) for size in (SLOTS + 1, SLOTS + 1, 2000, SLOTS))
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        scratch(device), "NHD", True, *buffers, mask_bytes, ints([0] * (SLOTS + 1), device), "fa2"
    )
    q, qo_indptr = rows(SLOTS * drafts, HEADS, device), offsets([drafts] * SLOTS, device)

    def plan(requests, mask):
        lists = pool.lists(requests + [None] * (SLOTS - len(requests)), device)
        wrapper.begin_forward(qo_indptr, *lists, *SIZES, 1, q_data_type=DTYPE, custom_mask=mask)

    plan([], mask_bytes)
    replay = captured(lambda: wrapper.forward(q, cache, causal=True, sm_scale=0.1), device)
    for decoding, chunks in traffic(pool):
        for request in (dict.fromkeys(decoding, drafts) | chunks).items():
            pool.append(*request)
        if not decoding:
            continue
        masks = [torch.rand(drafts, pool.length(request)) < 0.7 for request in decoding]
        plan(decoding, torch.cat([mask.flatten() for mask in masks]).to(device))
        q.copy_(rows(*q.shape[:2], device))
        used, lens = drafts * len(decoding), [drafts] * len(decoding)
        check(replay()[:used], q[:used], lens, pool, decoding, causal=False, masks=masks, scale=0.1)


def test_a_captured_prefill_follows_later_plans(target):
    device, tokens = target.device, SLOTS * 70
    blocks = torch.empty(200, 2, 16, KV_HEADS, DIM, dtype=DTYPE, device=device)
    pool, q = Pool(*blocks.unbind(1)), rows(tokens, HEADS, device)
    buffers = (ints([0] * size, device) for size in (SLOTS + 1, SLOTS + 1, 200, SLOTS))
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        scratch(device), "NHD", True, *buffers, max_total_num_rows=tokens
    )

    def plan(lens):
        padding = SLOTS - len(lens)
        lists = pool.lists([*lens, *[None] * padding])
        qo_indptr = offsets([*lens.values(), *[0] * padding])
        wrapper.plan(qo_indptr, *lists, *SIZES, 16, causal=True, q_data_type=DTYPE)

    plan({})
    replay = captured(lambda: wrapper.run(q, blocks, return_lse=True), device)
    for decoding, chunks in traffic(pool):
        lens = chunks | dict.fromkeys(decoding, 1)
        for request in lens.items():
            pool.append(*request)
        plan(lens)
        (out, lse), used = replay(), sum(lens.values())
        if used:
            check((out[:used], lse[:used]), q[:used], list(lens.values()), pool, lens)
