"""Seeded chi-square tests against the exact distributions. The simulator is too slow for them."""

import pytest
import torch
from harness import sampling
from harness.sampling import chi_square_p_value, distribution, logits

pytestmark = pytest.mark.only("cpu", "gpu")

DRAWS = 200_000
PASSES = 1e-4  # The least p-value of a right distribution.
FAILS = 1e-9  # The largest of a wrong one.
ROW = logits(1, 300, spread=1.0)

# Each has a slightly wrong neighbour.
CASES = [
    ({}, {"temperature": 1.04}),
    ({"temperature": 0.6}, {"temperature": 0.615}),
    ({"top_k": 40}, {"top_k": 41}),
    ({"top_p": 0.9}, {"top_p": 0.905}),
    ({"top_p": 0.15}, {"top_p": 0.17}),
    ({"min_p": 0.1}, {"min_p": 0.095}),
    ({"top_k": 50, "top_p": 0.8}, {"top_p": 0.82}),
    ({"top_k": 100, "top_p": 0.6, "joint": True}, {"top_p": 0.61}),
    ({"top_p": 0.7, "min_p": 0.15, "temperature": 1.2}, {"temperature": 1.3}),
    ({"top_k": 80, "top_p": 0.95, "min_p": 0.1, "temperature": 0.8}, {"temperature": 0.84}),
]


def draw_many(target, row, **arguments):
    return sampling.sample(target, row, rows=torch.zeros(DRAWS).int(), **arguments).tokens


@pytest.mark.parametrize(("settings", "change"), CASES, ids=str)
def test_draws_follow_the_distribution_and_no_other(target, settings, change):
    tokens = draw_many(target, ROW, **settings)
    assert chi_square_p_value(tokens, distribution(ROW[0], **settings)) > PASSES
    wrong = distribution(ROW[0], **settings | change)
    assert (wrong[tokens.long()] > 0).all(), "the test itself must reject it"
    assert chi_square_p_value(tokens, wrong) < FAILS


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.5}, {"top_k": 10, "top_p": 0.9}], ids=str)
def test_probabilities_with_ties(target, settings):
    row = ROW.mul(2).round().exp().half()
    tokens = draw_many(target, row, kind="probs", **settings)
    assert chi_square_p_value(tokens, distribution(row[0], kind="probs", **settings)) > PASSES


@pytest.mark.parametrize("name", ["seed", "offset"])
def test_consecutive_seeds_and_offsets_are_independent(target, name):
    state = {"seed": torch.full((DRAWS,), 5), "offset": 0} | {name: torch.arange(DRAWS)}
    pairs = draw_many(target, ROW[:, :12], **state).view(-1, 2)
    probs = distribution(ROW[0, :12])
    assert chi_square_p_value(pairs[:, 0] * 12 + pairs[:, 1], probs.outer(probs).flatten()) > PASSES


@pytest.mark.only("gpu")
@pytest.mark.parametrize(
    "settings",
    [{"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}, {"top_k": 2000, "top_p": 0.9}],
    ids=str,
)
def test_a_real_vocabulary(target, settings):
    row = logits(1, 128256)
    tokens = sampling.sample(target, row, rows=torch.zeros(50_000).int(), **settings).tokens
    assert chi_square_p_value(tokens, distribution(row[0], **settings)) > PASSES


def test_speculative_tokens_follow_the_target(target):
    requests, drafts = DRAWS // 2, 2
    target_logits = logits(drafts + 1, 40, spread=1.0)
    draft_probs = (target_logits[:drafts] + logits(drafts, 40, seed=1, spread=0.7)).softmax(1)
    draft_tokens = draft_probs.multinomial(requests, True, generator=sampling.generator(2)).T
    tokens = sampling.verify_drafts(
        target,
        draft_probs.expand(requests, -1, -1),
        draft_tokens,
        target_logits.softmax(1).expand(requests, -1, -1),
    ).tokens
    for column, row in zip(tokens.T, target_logits, strict=True):
        assert chi_square_p_value(column[column >= 0], distribution(row)) > PASSES
        assert chi_square_p_value(column[column >= 0], distribution(row, temperature=1.08)) < FAILS


def test_drafts_may_be_drawn_with_the_seed_and_offset_that_verify_them(target):
    requests, state = DRAWS // 10, {"seed": 7, "offset": 30}
    draft, wanted = torch.tensor([[0.5, 0.5, 0, 0], [0.5, 0, 0.25, 0.25]])
    drafted = sampling.sample(target, draft.expand(requests, 4), kind="probs", **state).tokens
    first, second = sampling.verify_drafts(
        target,
        draft.expand(requests, 1, 4),
        drafted[:, None],
        wanted.expand(requests, 2, 4),
        **state,
    ).tokens.T
    assert chi_square_p_value(first, wanted.double()) > PASSES
    assert chi_square_p_value(second[second >= 0], wanted.double()) > PASSES
