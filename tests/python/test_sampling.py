"""`sample` and `filter_scores` against float64, token by token and element by element."""

import math
import random

import pytest
import torch
from harness import sampling
from harness.sampling import bits, filter_scores, logits, padded, sample, settings_of_row
from harness.targets import every_kernel_set, storage_of

from pagewarp import _sampling

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# Temperature, top-k, top-p, min-p.
MIXES = [
    (1.0, 0, 1.0, 0.0),
    (0.0, 5, 0.5, 0.1),
    (0.7, 20, 1.0, 0.0),
    (1.0, 20, 0.9, 0.0),
    (1.3, 0, 0.9, 0.0),
    (1.0, 0, 0.1, 0.0),
    (4.0, 0, 0.2, 0.0),
    (1.0, 0, 1.0, 0.05),
    (2.0, 30, 0.8, 0.3),
    (2.0, 0, 0.6, 0.01),
    (3.0, 600, 1.0, 0.0),
    (3.0, 600, 0.95, 0.001),
    (1.0, 1, 0.0, 1.0),
]


def per_row(mixes, kind="logits"):
    columns = map(torch.tensor, zip(*mixes, strict=True))
    settings = dict(zip(("temperature", "top_k", "top_p", "min_p"), columns, strict=True))
    if kind == "probs":
        del settings["temperature"]
    return settings | {"kind": kind}


def check_draws(target, scores, seed=11, offset=5, **settings):
    draws = sample(target, scores, seed, offset=offset, **settings)
    assert draws.valid.all()
    for i, token in enumerate(draws.tokens.tolist()):
        own = settings_of_row(settings, i)
        assert token in sampling.possible_tokens(scores[i], seed, offset, i, **own), (i, own)
        probs, _ = sampling.row_filtered(scores[i], **own)
        assert draws.log_probs[i].item() == pytest.approx(probs[token].log().item(), abs=2e-5)


def check_filtered(target, scores, **settings):
    """Rounding may move a cut of top-p or min-p by a hair, and nothing else."""
    out, valid = filter_scores(target, scores, **settings)
    assert valid.all()
    for i, row in enumerate(scores):
        own = settings_of_row(settings, i)
        probs, surely = sampling.row_filtered(row, **own, slack=-3e-6)
        _, maybe = sampling.row_filtered(row, **own, slack=3e-6)
        stays = surely | (maybe & (out[i] > 0))
        exact = probs * stays / probs[stays].sum()
        torch.testing.assert_close(out[i].double(), exact, rtol=3e-5, atol=1e-30, msg=str((i, own)))
        if not torch.equal(surely, maybe):
            assert row[stays].min() > row.masked_fill(stays, -math.inf).max()


def scores_of(kind, values, dtype=F32):
    return (values if kind == "logits" else values.float().softmax(1)).to(dtype)


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize(
    ("kind", "dtype", "vocabulary"),
    [("logits", F32, 6000), ("logits", BF16, 4099), ("probs", F32, 1500), ("probs", F16, 900)],
)
def test_every_mix_of_filters(target, kind, dtype, vocabulary, joint):
    scores = scores_of(kind, logits(len(MIXES), vocabulary, seed=int(joint)), dtype)
    check_draws(target, scores, joint=joint, **per_row(MIXES, kind))
    check_filtered(target, scores, joint=joint, **per_row(MIXES, kind))


@pytest.mark.only("gpu")
@pytest.mark.parametrize(
    ("dtype", "vocabulary"), [(F32, 128256), (F16, 151936), (BF16, 50257), (F32, 262144)]
)
def test_real_vocabularies(target, dtype, vocabulary):
    scores = logits(len(MIXES), vocabulary, dtype=dtype)
    check_draws(target, scores, **per_row(MIXES))
    check_filtered(target, scores, **per_row(MIXES))


@every_kernel_set
def test_largest_vocabulary(target):
    scores = logits(1, 1 << 20)
    scores[0, -1] = 16
    check_draws(target, scores, top_k=50, top_p=0.9)


def random_row(rng, vocabulary):
    row = logits(1, vocabulary, rng.randrange(1 << 30), spread=rng.choice([0.01, 1, 3, 20]))[0]
    shape = rng.choice(["plain", "ties", "flat", "masked", "sorted", "far"])
    if shape == "ties":
        return row.round()
    if shape == "flat":
        return torch.zeros_like(row)
    if shape == "masked":
        row[row < row.quantile(rng.choice([0.5, 0.99]))] = -math.inf
    return row.sort().values if shape == "sorted" else row + (1e4 if shape == "far" else 0)


@pytest.mark.parametrize("seed", range(6))
def test_random_rows(target, seed):
    rng = random.Random(seed)
    vocabulary = [1, 3, 129, 512, 2050, 4100][seed]
    scores = torch.stack([random_row(rng, vocabulary) for _ in range(10)])
    mixes = [
        (
            rng.choice([0.0, 0.3, 1.0, 1.0, 5.0]),
            rng.choice([0, 0, 1, 7, 513, vocabulary - 1, 1 << 40]),
            rng.choice([1.0, 0.0, 0.999, rng.random(), rng.random()]),
            rng.choice([0.0, 0.0, rng.random()]),
        )
        for _ in scores
    ]
    scores = padded(scores, rng.randrange(5), rng.randrange(5))
    check_draws(target, scores, rng.getrandbits(64), rng.getrandbits(64), **per_row(mixes))
    check_filtered(target, scores, joint=seed % 2 == 0, **per_row(mixes))


@pytest.mark.parametrize("crowd", [800, 3000])
def test_a_cut_inside_a_crowd_of_nearly_equal_scores(target, crowd):
    """The search takes all three rounds."""
    scores = logits(2, 5000)
    scores[:, :crowd] = 8 + 2**-20 * torch.randint(200, (2, crowd), generator=sampling.generator(1))
    settings = {"top_k": torch.tensor([600, 0]), "top_p": torch.tensor([1, 0.8])}
    check_filtered(target, scores, **settings)


def test_tries_near_the_top_p_cut(target):
    """Flat rows leave most tries to the pass that totals the mass above them."""
    check_draws(target, logits(24, 1000, spread=0.3), top_p=0.5)


def test_few_rows_share_that_pass_between_blocks(target):
    scores, seeds = logits(8, 33000, spread=0.3), torch.arange(8)
    together = sample(target, scores, seeds, top_p=0.5).tokens
    for first, end in ((0, 1), (1, 3), (3, 7)):
        few = sample(target, scores[first:end], seeds[first:end], top_p=0.5).tokens
        assert torch.equal(few, together[first:end])
    check_draws(target, scores[:2], top_p=torch.tensor([0.5, 0.01]))
    check_draws(target, scores[:2], top_p=0.5, top_k=torch.tensor([0, 9]))


def check_any_batch(target, vocabulary, dtype, batches):
    """The smaller the batch, the more blocks share a row's search. That changes no bit."""
    mixes = [(1.0, 200, 0.9, 0.0), (2.0, 15000, 0.99, 0.0), (9.0, 0, 0.03, 0.0), (4.0, 0, 1.0, 0.1)]
    scores = logits(len(mixes), vocabulary, dtype=dtype)
    check_draws(target, scores, **per_row(mixes))
    check_filtered(target, scores, **per_row(mixes))

    def results(rows):
        settings = per_row([mixes[row] for row in rows])
        tokens = sample(target, scores[rows], torch.tensor(rows), **settings).tokens
        return tokens, filter_scores(target, scores[rows], **settings)[0]

    expected = results([0, 1, 2, 3])
    for rows in batches:
        for actual, of_all in zip(results(rows), expected, strict=True):
            assert torch.equal(actual, of_all[rows])


@pytest.mark.parametrize(("dtype", "vocabulary"), [(F32, 33000), (BF16, 17001)])
def test_few_rows_share_a_search_between_blocks(target, dtype, vocabulary):
    check_any_batch(target, vocabulary, dtype, [[0], [1], [2, 3], [0, 1, 2, 3, 1]])


@pytest.mark.only("gpu")
@pytest.mark.parametrize(("dtype", "vocabulary"), [(F32, 128256), (F16, 262144), (BF16, 50257)])
def test_searches_of_real_vocabularies_ignore_the_batch(target, dtype, vocabulary):
    check_any_batch(target, vocabulary, dtype, [[0, 1, 2, 3] * n for n in (12, 25, 40)])


def test_a_sample_that_misleads(target):
    """The scores that the kernel samples make it guess too high a cut, for top-k and for top-p."""
    fours = [(i << 23 | i * 0x9E3779B9 % 2**32 >> 9) * 4096 >> 32 for i in range(512)]
    scores = logits(2, 16384, spread=0.5)
    scores.view(2, -1, 4)[:, fours] += torch.tensor([2, -30]).view(2, 1, 1)
    check_filtered(target, scores, top_k=torch.tensor([3000, 0]), top_p=0.9)


def test_tops_that_mislead(target):
    """Each chunk has one high score, so the tops guess too high a cut for a larger top-k."""
    scores = logits(2, 20000, spread=0.5)
    scores[:, ::128] += 5
    settings = {"top_k": torch.tensor([200, 100]), "top_p": 0.99}
    check_filtered(target, scores, **settings)
    check_draws(target, scores, **settings)


@pytest.mark.parametrize("chunks", [129, 258])
def test_a_second_look_forgets_the_list_of_the_first(target, chunks):
    """After too high a guess all chunks are dealt again, and some warps then get none."""
    scores = logits(1, 128 * chunks - 23, spread=0.5)
    scores[:, ::128] += 6
    for top_k in chunks * 3 // 4, chunks - 8:
        check_filtered(target, scores, top_k=top_k)
    check_draws(target, scores.expand(16, -1), top_k=chunks - 8)


@pytest.mark.parametrize("top_k", [20, 130, 600])
def test_candidates_scattered_or_side_by_side(target, top_k):
    """They are ranked, or one block searches them, unless a warp finds more than its tray holds."""
    scores = logits(2, 66000)
    scores[1, 1000:1300] += 12
    for rows in (scores, scores[:1].expand(5, -1)):
        check_draws(target, rows, top_k=top_k, top_p=0.95)
    check_filtered(target, scores, top_k=top_k, top_p=0.95)


def test_a_cut_that_is_met_exactly_keeps_no_more(target):
    probs = torch.tensor([[0.125, 0.5, 0.0625, 0.25, 0.0625]]).expand(4, -1)
    top_p = torch.tensor([0.5, 0.75, 0.875, 0.9])
    out, _ = filter_scores(target, probs, kind="probs", top_p=top_p)
    assert (out > 0).sum(1).tolist() == [1, 2, 3, 5]
    out, _ = filter_scores(target, probs, kind="probs", min_p=0.25)
    assert (out > 0).sum(1).tolist() == [3] * 4


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(("lead", "vocabulary"), [(0, 1000), (1, 1000), (4, 4101)])
def test_masks_logits_in_place(target, dtype, lead, vocabulary):
    scores = padded(logits(3, vocabulary, dtype=dtype), lead, 4)
    top_k = torch.tensor([1, 40, 700], dtype=torch.int32)
    kth = scores.sort(descending=True).values.gather(1, top_k[:, None].long() - 1)
    exact = padded(scores.masked_fill(scores < kth, -math.inf), lead, 4)
    out, _ = filter_scores(target, scores, scores, out_kind="logits", top_k=top_k, temperature=0.5)
    assert bits(storage_of(out)) == bits(storage_of(exact))


def test_probabilities_of_16_bits(target):
    scores = logits(2, 1000, dtype=BF16)
    out, _ = filter_scores(target, scores, torch.full_like(scores, math.nan))
    torch.testing.assert_close(out.double(), scores.double().softmax(1), rtol=2**-8, atol=0)


def test_a_row_with_its_own_seed_ignores_its_batch(target):
    scores, settings = logits(len(MIXES), 1500), per_row(MIXES)
    seeds, offsets = torch.arange(len(MIXES)) * 977, torch.arange(len(MIXES)) + (1 << 40)
    together = sample(target, scores, seeds, offset=offsets, **settings)
    for i in range(len(MIXES)):
        own = settings_of_row(settings | {"seed": seeds, "offset": offsets}, i)
        alone = sample(target, padded(scores[i : i + 1], i % 4, 0), **own)
        assert alone.tokens[0] == together.tokens[i]
        assert alone.log_probs[0] == together.log_probs[i]


def test_uniform_rows_follow_their_seeds(target):
    scores = torch.zeros(4, 1000)
    first = sample(target, scores, torch.tensor([1, 2, 3, 1])).tokens
    assert first[0] == first[3]
    assert len(set(first.tolist())) == 3
    assert len(set(sample(target, scores, torch.tensor([1])).tokens.tolist())) == 4


@pytest.mark.parametrize("start", [torch.tensor(9), torch.tensor([9]), torch.tensor([9, -1, 3])])
def test_advance_steps_through_the_offsets(target, start):
    scores = logits(3, 500, spread=0.1)
    placed, offset = target.put(scores), target.put(start)
    out, workspace = target.put(torch.zeros(3).int()), sampling.workspace_for(target, scores)
    for step in range(2):
        _sampling.sample(placed, seed=1, offset=offset, advance=True, out=out, workspace=workspace)
        assert torch.equal(target.get(out), sample(target, scores, offset=start + step).tokens)
    assert torch.equal(target.get(offset), start + 2)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_settings_belong_to_rows_and_missing_rows_are_flagged(target, dtype):
    scores = logits(3, 300, spread=0.1)
    rows = torch.tensor([2, 0, 3, 1, 1, -1, 2, torch.iinfo(dtype).min, 1], dtype=dtype)
    draws = sample(target, scores, rows=rows, top_k=torch.tensor([1, -1, 1]), out_dtype=dtype)
    assert torch.equal(draws.valid, (rows >= 0) & (rows < 3))
    assert torch.equal(draws.log_probs.isnan(), ~draws.valid)
    assert draws.tokens[[1, 0, 6]].tolist() == scores.argmax(1)[[0, 2, 2]].tolist()
    assert len(set(draws.tokens[rows == 1].tolist())) == 3


@pytest.mark.parametrize("kind", ["logits", "probs"])
@pytest.mark.parametrize("settings", [{}, {"top_k": 5, "top_p": 0.9}, {"top_p": 0.3}])
def test_invalid_rows_are_flagged_and_leave_others_alone(target, kind, settings):
    good = scores_of(kind, logits(6, 1001))
    scores = good.clone()
    scores[0] = math.nan
    scores[2] = -math.inf if kind == "logits" else 0
    scores[3, 0], scores[3, 777] = math.nan, 100
    scores[4, 300] = scores[4, 900] = math.inf
    draws, clean = (sample(target, rows, kind=kind, **settings) for rows in (scores, good))
    assert draws.valid.tolist() == [False, True, False, False, False, True]
    assert draws.tokens[~draws.valid].tolist() == [0, 0, 777, 300]
    assert draws.log_probs[~draws.valid].isnan().all()
    assert torch.equal(draws.tokens[draws.valid], clean.tokens[draws.valid])
    out, valid = filter_scores(target, scores, kind=kind, **settings)
    assert torch.equal(valid, draws.valid)
    assert out[~valid].isnan().all()
    assert torch.equal(out[valid], filter_scores(target, good, kind=kind, **settings)[0][valid])
    if kind == "logits":
        out, _ = filter_scores(target, scores, out_kind="logits", **settings)
        assert bits(out[~valid]) == bits(scores[~valid])


def test_settings_out_of_range_in_a_tensor(target):
    nan, inf = math.nan, math.inf
    bad = [(nan, 0, 1.0, 0.0), (-1, 0, 1, 0), (inf, 0, 1, 0), (1, 0, nan, 0), (1, 3, 1, nan)]
    clamped = [(1, 0, -1, 0), (1, 0, 1, inf), (1, -5, 7, -1)]
    scores = logits(8, 300)
    draws = sample(target, scores, **per_row(bad + clamped))
    assert draws.valid.tolist() == [False] * 5 + [True] * 3
    assert draws.tokens[:7].tolist() == scores.argmax(1)[:7].tolist()
    assert draws.tokens[7] == sample(target, scores).tokens[7]


def test_extreme_temperatures_and_scores(target):
    scores = logits(4, 300)
    scores[2, :3] = torch.tensor([3e38, -3e38, 3e38])
    scores[3] = -3e38
    settings = {"temperature": torch.tensor([1e-44, 3e38, 1, 1e-3]), "top_p": 0.99}
    check_draws(target, scores, **settings)
    tiny = torch.tensor([[1e-37, 3e-37, -1.0, 1e-44], [1e30, 0, 3e30, 1]])
    check_draws(target, tiny, kind="probs")
    check_filtered(target, tiny, kind="probs", top_k=3)


def test_a_single_finite_logit(target):
    scores = torch.full((1, 100352), -math.inf)
    scores[0, 77777] = -5
    assert torch.equal(filter_scores(target, scores, out_kind="logits", top_k=1)[0], scores)
    one_hot = scores[:, 77000:78000].softmax(1)
    for top_k in (2, 1 << 30):
        assert sample(target, one_hot, kind="probs", top_k=top_k).tokens.item() == 777


def test_empty_batches(target):
    assert sample(target, torch.zeros(0, 10)).tokens.shape == (0,)
    assert sample(target, torch.zeros(2, 10), rows=torch.zeros(0).int()).tokens.shape == (0,)
    assert filter_scores(target, torch.zeros(0, 10))[0].shape == (0, 10)


@pytest.mark.only("gpu")
@pytest.mark.parametrize("settings", [{"top_k": 50}, {"top_p": 0.9}])
def test_results_repeat_bit_for_bit(target, settings):
    scores = torch.randn(192, 131072, device=target.device).softmax(1)
    for call, more in ((_sampling.filter_scores, {}), (_sampling.sample, {"seed": 3})):
        first = call(scores, kind="probs", **settings, **more)
        for _ in range(20):
            assert torch.equal(call(scores, kind="probs", **settings, **more), first)


@pytest.mark.only("gpu")
def test_rows_past_4_gib(target):
    scores = torch.zeros(2100, 1 << 20, dtype=BF16, device=target.device)
    columns = torch.arange(2100, device=target.device) * 499
    scores.scatter_(1, columns[:, None], 60)
    assert torch.equal(_sampling.sample(scores, top_p=0.9).long(), columns)
    _sampling.filter_scores(scores, out=scores)
    assert (scores.gather(1, columns[:, None]) == 1).all()


@pytest.mark.only("gpu")
@pytest.mark.parametrize("source", ["offset", "default generator", "own generator"])
def test_replays_of_a_graph_draw_afresh(target, source):
    scores = torch.zeros(4, 32000, device=target.device)
    graph, state = torch.cuda.CUDAGraph(), {}
    if source == "offset":
        state = {"seed": 1, "offset": scores.new_zeros(1, dtype=torch.int64), "advance": True}
    elif source == "own generator":
        state = {"seed": torch.Generator(target.device)}
        graph.register_generator_state(state["seed"])
    _sampling.sample(scores, **state)
    with torch.cuda.graph(graph):
        out = _sampling.sample(scores, top_p=0.9, **state)
    seen = set()
    for _ in range(100):
        graph.replay()
        seen.add(tuple(out.tolist()))
    assert len(seen) == 100
