"""Values near the ends of each format give right results, and a broken scale shows."""

from dataclasses import replace

import pytest
import torch
from harness.batch import Batch
from harness.case import Case
from harness.step import Step, check

NARROW_AND_WIDE = [(1, 3000), (20, 3000)]


def edited(case, edit):
    requests = Batch(case).requests
    for request in requests:
        edit(request)
    return Batch(case, requests)


def test_rotating_the_largest_e5m2_keys_under_an_fp16_query(target):
    """A rotation makes such a key up to 81096, which fp16 does not hold."""
    largest = torch.finfo(torch.float8_e5m2).max

    def saturate(request):
        request.k = (request.k.float().sign() * largest).to(torch.float8_e5m2)

    case = Case([(1, 200), (20, 200)], dtype=torch.float16, kv_dtype=torch.float8_e5m2)
    check(target, edited(replace(case, rope=(1e4, 1.0), scale=0.08 / largest), saturate))


def test_huge_scores_one_unit_in_the_last_place_apart(target):
    """Dot products of 2^30 and 2^30 + 128 are 16 bits apart as weights, more than fp16 holds."""

    def shape(request):
        request.q.zero_()
        request.k.zero_()
        request.q[..., 0] = request.k[..., 0] = 32768
        request.q[..., 1], request.k[:1000, :, 1] = 1, 128

    # A score's float32 has no bits left for the log of the sum, so only the output is compared.
    case = Case(NARROW_AND_WIDE, heads=(2, 1), dtype=torch.float16, with_lse=False)
    check(target, edited(case, shape))


def test_scores_past_the_range_of_float32_stay_finite(target):
    step = Step(target, Batch(Case(NARROW_AND_WIDE, heads=(2, 1), scale=3e37)))
    step.enqueue()
    assert step.results()[0].isfinite().all()


@pytest.mark.parametrize("name", ["q_scale", "k_scale"])
def test_a_scale_of_nan_is_not_hidden(target, name):
    batch = Batch(Case(NARROW_AND_WIDE, heads=(2, 1), **{name: "tensor"}))
    batch.tensors[name].fill_(torch.nan)
    batch.tensors["out"].zero_()
    step = Step(target, batch)
    step.enqueue()
    assert step.results()[0].isnan().all()
