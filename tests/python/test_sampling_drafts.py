"""`verify_drafts` against float64, token by token."""

import math

import pytest
import torch
from harness import sampling
from harness.sampling import logits, padded, verify_drafts

from pagewarp import _sampling


def chains(requests, drafts, vocabulary, noise=1.0, dtype=torch.float32):
    target = logits(requests * (drafts + 1), vocabulary).view(requests, drafts + 1, vocabulary)
    draft = (target + logits(drafts + 1, vocabulary, seed=1, spread=noise)).softmax(2)
    tokens = draft.flatten(0, 1).multinomial(1, generator=sampling.generator(2)).view(requests, -1)
    return draft[:, :drafts].to(dtype), tokens[:, :drafts], target.softmax(2).to(dtype)


def check(target, draft_probs, draft_tokens, target_probs):
    result = verify_drafts(target, draft_probs, draft_tokens, target_probs, seed=3, offset=4)
    assert result.valid.all()
    drafts, vocabulary = draft_probs.shape[1:]
    for i, chain in enumerate(draft_tokens.tolist()):
        draft, wanted = draft_probs[i].double(), target_probs[i].double()
        passes = [
            0 <= token < vocabulary
            and sampling.fraction(3, 4, i, sampling.TRIES + 1 + j) * draft[j, token].item()
            < wanted[j, token].item()
            for j, token in enumerate(chain)
        ]
        end = [*passes, False].index(False)
        assert (result.emitted[i], result.accepted[i]) == (end, sum(passes))
        tokens = result.tokens[i].tolist()
        assert tokens[:end] + tokens[end + 1 :] == chain[:end] + [-1] * (drafts - end)
        refused = end < drafts and 0 <= chain[end] < vocabulary
        weights = wanted[end] - draft[end] if refused else wanted[end]
        share = sampling.fraction(3, 4, i, sampling.RESIDUAL_PICK)
        assert tokens[end] in sampling.tokens_at(weights.clamp(min=0), share)
    return result


@pytest.mark.parametrize(
    ("dtype", "vocabulary", "lead"), [(torch.float32, 4200, 0), (torch.bfloat16, 333, 1)]
)
def test_chains(target, dtype, vocabulary, lead):
    draft, tokens, wanted = chains(16, 3, vocabulary, dtype=dtype)
    result = check(target, padded(draft, lead, 4), tokens.int(), padded(wanted, 4, lead))
    assert set(result.emitted.tolist()) == {0, 1, 2, 3}
    assert (result.accepted > result.emitted).any()


@pytest.mark.parametrize("drafts", [0, 1, 32, 70])
def test_chains_of_any_length(target, drafts):
    check(target, *chains(4, drafts, 50, noise=0.03))


def test_a_token_outside_the_vocabulary_ends_the_chain(target):
    draft, tokens, wanted = chains(3, 3, 200, noise=0)
    for i, token in enumerate([-1, 200, 1 << 32]):
        tokens[i, i] = token
        draft[i, i] = math.nan
    assert check(target, draft, tokens, wanted).emitted.tolist() == [0, 1, 2]


def test_a_refusal_that_leaves_nothing_draws_from_the_target(target):
    wanted = torch.tensor([0, 0, 0.5, 0.5]).expand(8, 2, 4)
    result = verify_drafts(target, wanted[:, :1], torch.zeros(8, 1).int(), wanted)
    assert result.valid.all()
    assert set(result.tokens[:, 0].tolist()) == {2, 3}


def test_nan_is_flagged(target):
    draft, tokens, wanted = chains(3, 2, 200)
    clean = verify_drafts(target, draft, tokens, wanted)
    draft[0] = wanted[2] = math.nan
    result = verify_drafts(target, draft, tokens, wanted)
    assert result.valid.tolist() == [False, True, False]
    assert result.tokens.tolist() == [[0, -1, -1], clean.tokens[1].tolist(), [0, -1, -1]]


def test_advance_steps_through_the_offsets(target):
    inputs = chains(4, 2, 100)
    placed, offset = list(map(target.put, inputs)), target.put(torch.tensor([6]))
    state = {"seed": 1, "offset": offset, "advance": True}
    out, workspace = target.put(torch.zeros(4, 3).long()), sampling.workspace_for(target, inputs[2])
    for step in (6, 7):
        _sampling.verify_drafts(*placed, **state, out=out, workspace=workspace)
        assert torch.equal(target.get(out), verify_drafts(target, *inputs, offset=step).tokens)
