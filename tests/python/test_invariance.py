"""In a batch-invariant plan, a row's bits depend on neither its batch nor its prompt's chunks."""

from dataclasses import replace
from itertools import pairwise

import torch
from harness import oracle
from harness.batch import Batch
from harness.case import Case
from harness.forms import FP8_CACHE, FULL_FP8, TOKEN_SCALES, with_options
from harness.masks import Custom, Items
from harness.step import Step

every_config = with_options(
    bf16={},
    fp16={"dtype": torch.float16},
    rising_scores={"scores": "rising"},
    window_and_sinks={"window_left": 150, "sinks": True, "v_scale": "head"},
    soft_cap={"soft_cap": 2.0},
    alibi={"alibi": True},
    rope={"rope": (1e4, 1.0), "positions": "first_key"},
    custom_mask={"masks": (Custom(packed=True),)},
    item_mask={"masks": (Items(prefix=100),)},
    fp8_cache=FP8_CACHE | {"k_scale": "number"},
    token_scales=FP8_CACHE | TOKEN_SCALES,
    full_fp8=FULL_FP8,
)


def results_by_request(target, case, requests):
    """Checks a batch of these requests against float64, and returns each one's (out, lse)."""
    step = Step(target, Batch(case, requests))
    step.enqueue()
    out, lse = step.verify()
    return [(out[request.rows], lse[request.rows]) for request in step.batch.requests]


def assert_same_results(first, second):
    for one, other in zip(first, second, strict=True):
        oracle.assert_same_bits(one, other)


@every_config
def test_alone_and_in_any_batch(target, options):
    """Any other plan would split the first request when it is alone."""
    case = Case([(1, 2100), (40, 275), (3, 129)], heads=(3, 1), batch_invariant=True, **options)
    requests = Batch(case).requests
    together = results_by_request(target, case, requests)
    for request, expected in zip(requests, together, strict=True):
        assert_same_results(results_by_request(target, case, [request])[0], expected)
    other = replace(case, index="table", page_size=3, margin=1, headroom=4, workspace=0, seed=1)
    reordered = results_by_request(target, other, [requests[i] for i in (2, 1, 2, 0)])
    for actual, index in zip(reordered, (2, 1, 2, 0), strict=True):
        assert_same_results(actual, together[index])


@every_config
def test_however_the_prompt_is_chunked(target, options):
    case = Case([(300, 420)], heads=(3, 1), batch_invariant=True, **options)
    (prompt,) = Batch(case).requests
    (whole,) = results_by_request(target, case, [prompt])
    cuts = (0, 1, 8, 9, 10, 77, 137, 263, 264, 265, 299, 300)
    chunks = results_by_request(target, case, [prompt.chunk(*ends) for ends in pairwise(cuts)])
    assert_same_results(map(torch.cat, zip(*chunks, strict=True)), whole)

    # A plan for decode alone, whose max_query_len is 1.
    tokens = [0, 7, 8, 150, 299]
    decoded = results_by_request(target, case, [prompt.chunk(i, i + 1) for i in tokens])
    assert_same_results(map(torch.cat, zip(*decoded, strict=True)), (r[tokens] for r in whole))


@with_options(
    bf16={},
    rising_scores={"scores": "rising"},
    window={"window_left": 9000, "window_hint": False},
    full_fp8=FULL_FP8,
)
def test_long_requests_whether_split_or_not(target, options):
    """The prompt's rows end on both sides of key 12288, where a new segment begins."""
    case = Case([(50, 12320)], heads=(3, 1), batch_invariant=True, **options)
    (prompt,) = Batch(case).requests
    (split,) = results_by_request(target, case, [prompt])
    (unsplit,) = results_by_request(target, replace(case, workspace=0), [prompt])
    assert_same_results(split, unsplit)
    for first, end in [(0, 1), (17, 19), (49, 50)]:
        (chunk,) = results_by_request(target, case, [prompt.chunk(first, end)])
        assert_same_results(chunk, (result[first:end] for result in split))
