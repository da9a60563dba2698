"""`pagewarp.flashinfer.sampling`, called as FlashInfer's users call it."""

import math

import pytest
import torch
from harness.sampling import chi_square_p_value, distribution, logits, settings_of_row

from pagewarp.flashinfer import sampling

pytestmark = pytest.mark.only("cpu", "gpu")

LOGITS = logits(3, 200, spread=1.0)
TOP_K = torch.tensor([5, 20, 60], dtype=torch.int16)
TOP_P = torch.tensor([0.5, 0.7, 0.9], dtype=torch.float64)
BOTH = {"top_k": TOP_K, "top_p": TOP_P}


def exact(**settings):
    rows = enumerate(LOGITS)
    return torch.stack([distribution(row, **settings_of_row(settings, i)) for i, row in rows])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sampling_from_logits", {}),
        ("sampling_from_probs", {}),
        ("top_p_sampling_from_probs", {"top_p": TOP_P}),
        ("top_k_sampling_from_probs", {"top_k": TOP_K}),
        ("min_p_sampling_from_probs", {"min_p": 0.2}),
        ("top_k_top_p_sampling_from_logits", BOTH),
        ("top_k_top_p_sampling_from_probs", BOTH),
        ("top_k_top_p_sampling_from_logits", BOTH | {"joint": True}),
        ("top_k_top_p_sampling_from_probs", BOTH | {"joint": True}),
    ],
)
def test_3000_draws_from_3_rows(target, name, settings):
    scores = (LOGITS if name.endswith("logits") else LOGITS.softmax(1)).to(target.device)
    indices = torch.arange(3000, device=target.device) % 3
    filters = [v.to(target.device) if torch.is_tensor(v) else v for v in settings.values()]
    order = ["joint"] if filters[2:] else []
    function = getattr(sampling, name)
    generator = torch.Generator(target.device).manual_seed(0)
    tokens = function(scores, *filters[:2], indices, *order, generator=generator).cpu()
    assert tokens.dtype == torch.int64
    for i, probs in enumerate(exact(**settings)):
        assert chi_square_p_value(tokens[i::3], probs) > 1e-4
    if filters:
        with pytest.raises(ValueError, match=rf"{next(iter(settings))} has shape \[3000\]"):
            function(scores, indices, *filters[1:2], indices)


def test_filters_and_softmax(target):
    scores, top_k, top_p = (tensor.to(target.device) for tensor in (LOGITS, TOP_K, TOP_P))
    probs = scores.softmax(1)
    for result, settings in [
        (sampling.softmax(scores.T.contiguous().T), {}),
        (sampling.softmax(scores, top_p), {"temperature": TOP_P}),
        (sampling.top_p_renorm_prob(probs, top_p), {"top_p": TOP_P}),
        (sampling.top_k_renorm_prob(probs, top_k), {"top_k": TOP_K}),
        (sampling.top_k_mask_logits(scores, 7).softmax(1), {"top_k": 7}),
    ]:
        torch.testing.assert_close(result.cpu().double(), exact(**settings), rtol=1e-5, atol=0)
    assert sampling.softmax(scores.half()).dtype == torch.float32
    assert sampling.top_k_mask_logits(scores.half(), 7).dtype == torch.float16


def test_a_row_of_nan(target):
    probs = torch.zeros(2, 32000, device=target.device)
    probs[0], probs[1, 123] = math.nan, 1
    tokens, valid = sampling.top_k_sampling_from_probs(probs, 1 << 30, return_valid=True)
    assert (tokens.dtype, tokens.tolist(), valid.tolist()) == (torch.int32, [0, 123], [False, True])
    with pytest.raises(ValueError, match="probs holds NaN"):
        sampling.sampling_from_probs(probs, check_nan=True)
    with pytest.raises(ValueError, match="filter_apply_order is 'top_p_first'"):
        sampling.top_k_top_p_sampling_from_probs(probs, 5, 0.5, filter_apply_order="top_p_first")


def test_seeds_and_offsets(target):
    probs = torch.ones(4, 32000, device=target.device)
    seed, offset = (torch.tensor([value], device=target.device) for value in (7, 8))
    first = sampling.sampling_from_probs(probs, seed=7, offset=8)
    assert torch.equal(sampling.sampling_from_probs(probs, seed=seed, offset=offset), first)
    assert offset.item() == 8
    assert not torch.equal(sampling.sampling_from_probs(probs, seed=7), first)


def test_speculative_counters_are_added_to(target):
    one_hot = torch.eye(8, device=target.device)
    drafts = torch.tensor([[1, 2, 3], [1, 2, 3]], device=target.device)
    wanted = one_hot[torch.tensor([[1, 2, 3, 4], [1, 7, 3, 4]])]
    counters = ()
    for calls in (1, 2):
        tokens, *counters = sampling.chain_speculative_sampling(
            one_hot[drafts].half(), drafts, wanted, *counters
        )
        assert tokens.tolist() == [[1, 2, 3, 4], [1, 7, -1, -1]]
        assert [counter.tolist() for counter in counters] == [
            [3 * calls, 2 * calls],
            [3 * calls, calls],
        ]


@pytest.mark.only("gpu")
def test_replays_of_a_graph_draw_afresh(target):
    probs, graph = torch.ones(4, 32000, device=target.device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = sampling.top_k_top_p_sampling_from_probs(probs, 50, 0.9)
    seen = set()
    for _ in range(100):
        graph.replay()
        seen.add(tuple(tokens.tolist()))
    assert len(seen) == 100
