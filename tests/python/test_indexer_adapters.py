"""`flashinfer.attn_scores`, `flashinfer.topk` and `deep_gemm`, against float64 and sorting."""

import math

import pytest
import torch
from harness import indexer
from harness.indexer import Format
from harness.serving import captured, ints

import pagewarp.flashinfer as flashinfer
from pagewarp import deep_gemm

pytestmark = pytest.mark.only("cpu", "gpu")

LENGTHS, COLUMNS = [300, 0, 65], 310
both_formats = pytest.mark.parametrize("fp4", [False, True], ids=["fp8", "fp4"])


def engine_form(target, inputs):
    """The queries, with their scales if they have any; the cache; weights; table; lengths."""
    placed = inputs.arguments(target)
    cache, table, lengths, *_ = placed["keys"]
    queries = [
        placed[name].unflatten(0, (len(table), -1))
        for name in ("q", "q_scales")
        if placed[name] is not None
    ]
    return queries, cache[:, :, None], placed["weights"], table, lengths


def check_keys_only(inputs, logits):
    """For an output whose other columns may hold anything."""
    inputs.check(logits.cpu().masked_fill(~inputs.exact(logits.shape[1])[2], math.nan))


@both_formats
def test_both_spellings(target, fp4):
    inputs = indexer.paged(LENGTHS, Format(fp4), tokens=2, page_size=128, interleaved=fp4)
    queries, cache, weights, table, lengths = engine_form(target, inputs)
    function = flashinfer.fp4_paged_mqa_logits if fp4 else flashinfer.fp8_paged_mqa_logits
    options = {"is_kv_sf_interleaved": True} if fp4 else {}
    first = *queries, cache, weights
    named = dict(zip(("q", "sf_q"), queries, strict=False), kv_fused=cache, weights=weights)
    for logits in (
        function(*first, table, lengths, COLUMNS, **options),
        function(*first, lengths, table, COLUMNS, num_epi_subtiles=2, **options),
        function(*first, lengths, block_table=table, max_context_len=COLUMNS, **options),
        function(
            **named, context_lens=lengths, block_table=table, max_context_len=COLUMNS, **options
        ),
    ):
        assert (logits.shape, logits.dtype) == (
            (6, COLUMNS),
            torch.bfloat16 if fp4 else torch.float32,
        )
        check_keys_only(inputs, logits)


@pytest.mark.parametrize("schedule", ["fresh", "stale", "none"])
def test_graph_with_an_out_and_growing_lengths(target, schedule):
    inputs = indexer.paged([257, 0, *range(1, 400, 3)], Format(heads=32))
    queries, cache, weights, table, final = engine_form(target, inputs)
    lengths = (final - 1).clamp(min=0)
    out = weights.new_empty(len(weights) + 1, flashinfer.padded_seq_len(400))
    meta = (
        None if schedule == "none" else flashinfer.compute_paged_mqa_logits_schedule(lengths.cpu())
    )

    def step():
        if schedule == "fresh":
            assert flashinfer.compute_paged_mqa_logits_schedule(lengths, out=meta) is meta
        return flashinfer.fp8_paged_mqa_logits(
            *queries, cache, weights, table, lengths, 400, schedule_meta=meta, out=out
        )

    replay = captured(step, target.device)
    lengths.copy_(final)
    out.fill_(math.nan)
    logits = replay()
    assert (logits.data_ptr(), logits.shape) == (out.data_ptr(), (len(weights), 400))
    inputs.check(out[:-1].cpu())
    assert out[-1].isnan().all()


def test_sizes_and_refusals_of_the_logits(target):
    assert [flashinfer.padded_context_len(n) for n in (0, 1, 256, 257)] == [0, 256, 256, 512]
    assert flashinfer.min_block_table_width(8001, 32) == 251
    assert flashinfer.precompile_paged_mqa_logits() is None
    (q,), cache, weights, table, lengths = engine_form(target, indexer.paged(LENGTHS, Format()))
    rest, function = (weights, table, lengths, COLUMNS), flashinfer.fp8_paged_mqa_logits
    for shape in ((2, 512), (3, COLUMNS)):
        with pytest.raises(ValueError, match=r"it must be at least \[3, 512\]"):
            function(q, cache, *rest, out=weights.new_empty(shape))
    with pytest.raises(TypeError, match="output_dtype"):
        function(q, cache, *rest, out=weights.new_empty(3, 512).half())
    with pytest.raises(ValueError, match="132"):
        function(q, cache[..., :128], *rest)
    with pytest.raises(ValueError, match=r"\[requests, tokens, heads, width\]"):
        function(q[:, 0], cache, *rest)
    with pytest.raises(NotImplementedError, match="indices"):
        deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 1, lengths)


@both_formats
def test_deep_gemm_paged(target, fp4):
    inputs = indexer.paged([[300, 7], [0, 0], [64, 65]], Format(fp4), tokens=2)
    queries, cache, weights, table, lengths = engine_form(target, inputs)
    sms = deep_gemm.get_num_sms()

    def step():
        meta = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, sms)
        assert meta.shape == (sms + 1, 2)
        rest = cache, weights, lengths, table, meta, COLUMNS, True
        if fp4:
            return deep_gemm.fp8_fp4_paged_mqa_logits(
                (queries[0].view(torch.int8), queries[1]), *rest, torch.bfloat16
            )
        return deep_gemm.fp8_paged_mqa_logits(*queries, *rest)

    logits = captured(step, target.device)()
    assert (logits.shape, logits.dtype) == ((6, COLUMNS), torch.bfloat16 if fp4 else torch.float32)
    inputs.check(logits.cpu(), fill=True)


@both_formats
def test_deep_gemm_prefill(target, fp4):
    spans = [(0, 40), (0, 41), (100, 100), (170, 200), (41, 86)]
    inputs = indexer.ragged(spans, 200, Format(fp4))
    placed = inputs.arguments(target)
    k, scales, *bounds = placed["keys"]
    function = deep_gemm.fp8_fp4_mqa_logits if fp4 else deep_gemm.fp8_mqa_logits
    q = (placed["q"], placed["q_scales"]) if fp4 else placed["q"]
    arguments = q, (k, scales), placed["weights"], *bounds
    logits = function(*arguments).cpu()
    assert logits.shape == (5, 200)
    inputs.check(logits, fill=True)
    shifted = captured(lambda: function(*arguments, max_seqlen_k=50), target.device)().cpu()
    for row, whole, (start, end) in zip(shifted, logits, spans, strict=True):
        assert row.tolist() == whole[start:end].tolist() + [-math.inf] * (50 - end + start)


def picks(scores, k, higher=False):
    """By rising column."""
    ranked = sorted(range(len(scores)), key=lambda x: (-scores[x], -x if higher else x))
    return sorted(ranked[:k])


def tied_scores(device):
    return torch.randint(9, (3, 90), generator=torch.Generator().manual_seed(0)).float().to(device)


@pytest.mark.parametrize("tie_break", list(flashinfer.TopKTieBreak))
def test_top_k(target, tie_break):
    scores = tied_scores(target.device)
    values, indices = flashinfer.top_k(scores, 15, tie_break=tie_break)
    assert indices.dtype == torch.int64 and torch.equal(values, scores.gather(1, indices))
    assert indices.tolist() == [picks(row, 15, tie_break == 2) for row in scores.tolist()]
    ranked, order = captured(
        lambda: flashinfer.top_k(scores, 15, True, tie_break=tie_break), target.device
    )()
    assert torch.equal(ranked, scores.topk(15).values) and torch.equal(
        ranked, scores.gather(1, order)
    )
    assert torch.equal(order.sort().values, indices)


def test_sorted_top_k_ends_in_nan(target):
    scores = torch.tensor([[math.nan, -math.inf, 2, 3]], device=target.device)
    assert flashinfer.top_k(scores, 4, sorted=True)[1].tolist() == [[3, 2, 1, 0]]


@pytest.mark.parametrize("page_size", [1, 4])
def test_transforms(target, page_size):
    device, k = target.device, 10
    scores, table = tied_scores(device), torch.randperm(200).int().view(2, 100).to(device)
    lengths, starts, owners, offsets = [60, 4, -1], [30, 5, 0], [1, 0, 1], [7, 1000, 3]
    firsts = starts if page_size == 1 else [2, 9, 0]
    raw = [
        picks(row[s : s + max(n, 0)], k)
        for row, s, n in zip(scores.tolist(), starts, lengths, strict=True)
    ]

    def listed(place):
        return [[place(i, x) for x in row] + [-1] * (k - len(row)) for i, row in enumerate(raw)]

    out, out_raw = torch.empty(2, 3, k, dtype=torch.int32, device=device)
    arguments = scores, table, ints(lengths, device), k, ints(owners, device)
    options = {"row_starts": ints(starts, device), "page_size": page_size}
    if page_size > 1:
        with pytest.raises(ValueError, match="page_table_row_starts is None"):
            flashinfer.top_k_page_table_transform(*arguments, **options)
        options["page_table_row_starts"] = ints(firsts, device)
    assert (
        flashinfer.top_k_page_table_transform(
            *arguments, **options, out=out, out_raw_indices=out_raw
        )
        is out
    )
    assert out_raw.tolist() == listed(lambda _, x: x)
    pages = table.tolist()
    assert out.tolist() == listed(
        lambda i, x: pages[owners[i]][firsts[i] + x // page_size] * page_size + x % page_size
    )
    with pytest.raises(ValueError, match=r"out has shape \[3, 9\].*10"):
        flashinfer.top_k_page_table_transform(*arguments, **options, out=out[:, :9])
    ragged = flashinfer.top_k_ragged_transform(
        scores, ints(offsets, device), ints(lengths, device), k, row_starts=ints(starts, device)
    )
    assert ragged.tolist() == listed(lambda i, x: x + offsets[i])


def test_top_k_refusals(target):
    with pytest.raises(ValueError, match="k is 91"):
        flashinfer.top_k(tied_scores(target.device), 91)
    with pytest.raises(ValueError, match="tie_break is 3"):
        flashinfer.top_k(tied_scores(target.device), 1, tie_break=3)
