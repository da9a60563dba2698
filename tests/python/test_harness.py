"""The checks can fail, and the oracle is right."""

import math
from itertools import combinations, product

import pytest
import torch
from harness import oracle
from harness.batch import Batch, Case
from harness.case import E4M3
from harness.masks import Items
from harness.pairwise import pairwise, spread
from harness.step import verify
from torch.nn.functional import scaled_dot_product_attention


def solved(case):
    """A batch, and its outputs as the oracle gives them."""
    batch = Batch(case)
    out, lse = batch.tensors["out"], batch.tensors["lse"]
    for request in batch.requests:
        rows = slice(request.first_row, request.first_row + len(request.q))
        out[rows], lse[rows] = oracle.attend(request.q, request.k, request.v, causal=case.causal)
    return batch, out, lse


SPOILERS = {
    "all-zero": lambda out, lse: out[1:-1].zero_(),
    "all-nan": lambda out, lse: out[1:-1].fill_(math.nan),
    "one-nan": lambda out, lse: out[2, 1, 5].fill_(math.nan),
    "one-row-1%-off": lambda out, lse: out[2, 1].mul_(1.01),
    "empty-row-not-zero": lambda out, lse: out[-2, 0, 0].fill_(1e-30),
    "unowned-row-nan": lambda out, lse: out[0].fill_(math.nan),
    "between-rows": lambda out, lse: out.as_strided((1,), (1,), 0).zero_(),
    "lse-in-base-2": lambda out, lse: lse[1:-1].div_(math.log(2)),
    "lse-nan": lambda out, lse: lse[2, 0].fill_(math.nan),
    "empty-lse-finite": lambda out, lse: lse[-2].fill_(-1e30),
    "unowned-lse": lambda out, lse: lse[-1].zero_(),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=list(SPOILERS))
def test_a_spoiled_result_is_rejected(spoil):
    batch, out, lse = solved(Case([(5, 40), (1, 0)], margin=1, views="fused"))
    verify(batch, out, lse)
    spoil(out, lse)
    with pytest.raises(AssertionError):
        verify(batch, out, lse)


def test_a_comparison_of_nothing_is_rejected():
    with pytest.raises(AssertionError, match="nothing to compare"):
        verify(*solved(Case([(0, 40)], margin=1)))
    nothing = torch.zeros(0, 4, dtype=torch.float64)
    for compare in (oracle.assert_rows_close, oracle.assert_lse_close):
        with pytest.raises(AssertionError, match="nothing to compare"):
            compare(nothing, nothing, 1)


def test_exact_mask_check_counts_a_single_key():
    batch, out, lse = solved(Case([(1, 4500)], scores="zero"))
    with pytest.raises(AssertionError, match="lse"):
        verify(batch, out, torch.full_like(lse, math.log(4499)))


def test_oracle_agrees_with_pytorch():
    request = Batch(Case([(7, 19)], heads=(6, 2))).requests[0]
    q, k, v = (t.double().transpose(0, 1) for t in (request.q, request.k, request.v))
    mask = torch.arange(19) <= torch.arange(7)[:, None] + 12
    expected = scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
    out, _ = oracle.attend(request.q, request.k, request.v, causal=True, scale=0.3)
    torch.testing.assert_close(out, expected.transpose(0, 1))


def test_fp8_output_may_differ_by_little_more_than_its_own_rounding():
    exact = torch.randn(50, 128, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    oracle.assert_rows_close((exact * 1.004).to(E4M3), exact, 0.005)
    with pytest.raises(AssertionError):
        oracle.assert_rows_close((exact * 1.04).to(E4M3), exact, 0.005)


def test_item_mask_hides_each_delimiter():
    """After a prefix of two keys come items of two tokens and of one, each after a delimiter."""
    visible = Items().visible((2, torch.tensor([0, 1, 2, 0, 1])), 6, 7)
    rows = ["".join(str(int(flag)) for flag in row) for row in visible]
    assert rows == ["1100000", "1100000", "1101000", "1101100", "1100000", "1100001"]


def test_oracle_has_the_published_alibi_slopes_and_rotation():
    assert oracle.standard_slopes(6).log2().tolist() == [-2, -4, -6, -8, -1, -3]
    turned = oracle.rotated(torch.tensor([[[1.0, 1, 0, 0]]]), torch.tensor([6]), 100, 2)
    expected = [math.cos(3), math.cos(0.3), math.sin(3), math.sin(0.3)]
    assert turned.flatten().tolist() == pytest.approx(expected)


def test_spread_covers_every_pair_of_nine_flags_in_eight_rows():
    options = dict.fromkeys("abcdefghi", (False, True))
    rows = spread(options, 8)
    for first, second in combinations(options, 2):
        assert len({(row[first], row[second]) for row in rows}) == 4


def test_pairwise_covers_every_pair_in_few_rows():
    options = {"a": range(7), "b": "xyz", "c": [None, 1], "d": range(4), "e": [True, False]}
    rows = pairwise(options)
    for first, second in combinations(options, 2):
        seen = {(row[first], row[second]) for row in rows}
        assert seen == set(product(options[first], options[second]))
    assert len(rows) < 40
