"""Dense MLA against float64."""

import math
import random

import pytest
import torch
from harness.mla import FORMATS, ROPES, WILD_ID, Dense, Model, attend, int32, put
from harness.oracle import assert_same_bits
from harness.targets import every_kernel_set

from pagewarp import BlockTable, PageLists, Status
from pagewarp._mla import MlaPlan


@pytest.fixture
def forced_splits(monkeypatch):
    monkeypatch.setenv("PAGEWARP_TUNE", "mla.split=1")


@pytest.mark.parametrize("heads", [1, 16, 20, 64, 128, 200])
def test_decode(target, heads):
    Dense(target, [(1, 130), (1, 1), (1, 64)], Model(heads=heads)).check()


@pytest.mark.parametrize(("heads", "queries"), [(16, 2), (16, 8), (24, 3), (128, 3)])
def test_verification(target, heads, queries):
    Dense(target, [(queries, 65), (queries - 1, 20)], Model(heads=heads), PageLists).check()


@pytest.mark.parametrize("causal", [True, False])
def test_prefill_mixed_with_decode(target, causal):
    lengths = [(1, 200), (70, 70), (0, 9), (13, 140), (1, 3)]
    Dense(target, lengths, Model(heads=3)).check(causal=causal)


def test_prefill_with_teams(target):
    Dense(target, [(9, 68), (1, 30)], Model(heads=72)).check()


@pytest.mark.parametrize("page_size", [1, 3, 16, 48, 256])
@pytest.mark.parametrize("form", [BlockTable, PageLists])
def test_page_sizes(target, page_size, form):
    Dense(target, [(2, 150), (1, 49)], Model(page_size=page_size, padded=True), form).check()


@every_kernel_set
@pytest.mark.parametrize("cache_format", FORMATS)
def test_cache_formats(target, cache_format):
    for rope in ROPES if cache_format != "record" else ROPES[:1]:
        model = Model(format=cache_format, rope=rope, separate_q_rope=rope == "joined")
        Dense(target, [(2, 70), (1, 3)], model).check()


@pytest.mark.parametrize("cache_format", ["fp8", "record"])
def test_scales_that_are_not_powers_of_two(target, cache_format):
    model = Model(format=cache_format, power_of_two_scales=False, page_size=16, padded=True)
    Dense(target, [(1, 100)], model).check()


@pytest.mark.parametrize("cache_format", ["16-bit", "fp8-groups"])
def test_float16(target, cache_format, forced_splits):
    Dense(target, [(2, 270)], Model(dtype=torch.float16, format=cache_format)).check()


@pytest.mark.parametrize("lengths", [[(2, 40), (1, 0)], [(2, 300)]], ids=["whole", "split"])
def test_options(target, lengths, forced_splits):
    case = Dense(target, lengths, Model(heads=5))
    sinks = torch.tensor([0.5, -math.inf, 9.0, -200.0, 30.0])
    case.check(sinks=sinks, q_scale=0.7, out_scale=torch.tensor([0.3]))
    case.check(lse_base2=True, q_scale=torch.tensor(1.5), out_scale=2.0)


@pytest.mark.parametrize(
    ("heads", "lengths"),
    [
        (16, [(1, 520)]),
        (16, [(1, 300), (1, 10), (1, 500), (0, 0), (1, 260)]),
        (40, [(1, 330), (1, 330)]),
        (7, [(11, 400)]),
        (72, [(1, 300)]),
    ],
)
def test_splits(target, heads, lengths, forced_splits):
    case = Dense(target, lengths, Model(heads=heads))
    for first, second in zip(case.check(), case.check(), strict=True):
        assert_same_bits(first, second)


def test_a_split_after_whole_waves(target, monkeypatch):
    monkeypatch.setenv("PAGEWARP_TUNE", "mla.split=1,mla.teams=2")
    Dense(target, [(1, 20), (1, 64), (1, 1), (1, 9), (1, 250)], Model(heads=5)).check()


def test_a_step_for_each_team(target, forced_splits):
    Dense(target, [(1, 70), (1, 128)], Model(heads=5)).check()


def test_least_workspace(target, forced_splits):
    case = Dense(target, [(1, 300)])
    case.check(case.schedule(case.make_plan("minimum")))


@pytest.mark.parametrize("hint", [True, False])
def test_causal_hint_only_balances(target, hint, forced_splits, monkeypatch):
    """With the wrong hint, pieces lie past the keys that they see, or stop short of them."""
    case = Dense(target, [(130, 260)], Model(heads=1))
    case.check(case.schedule(causal=hint), causal=not hint)


@pytest.mark.parametrize("form", [BlockTable, PageLists])
def test_rows_without_keys(target, form):
    Dense(target, [(1, 0), (5, 2), (0, 0), (1, 1)], form=form).check()


@pytest.mark.parametrize("table", [[], [-1, -1]], ids=["no-width", "minus-one"])
def test_all_lengths_zero(target, table):
    case = Dense(target, [(1, 0)] * 16)
    case.page_ids = [table] * 16
    case.check()


def test_no_requests(target):
    case = Dense(target, [(1, 5)])
    plan = case.make_plan()
    table = BlockTable(torch.zeros(0, 1, dtype=torch.int32), int32([]))
    plan.schedule(put(target, int32([0])), put(target, table))
    case.check(plan, dropped=[0])


def test_a_plan_serves_changing_batches(target):
    batches = [[(1, 700)], [(3, 20), (1, 9), (2, 70)], [(1, 2)]]
    plan = Dense(target, batches[0]).make_plan(max_requests=4, max_query_tokens=9, max_query_len=3)
    for lengths in batches:
        case = Dense(target, lengths)
        case.check(case.schedule(plan))


def test_huge_scores(target, forced_splits):
    """Scores in the thousands overflow any exponential that is not taken from their maximum."""
    case = Dense(target, [(1, 300), (2, 70)], Model(heads=4))
    case.exact_q[:-1] = case.exact_keys[torch.stack([case.slots[0][200], *case.slots[1][[3, 66]]])][
        :, None
    ]
    case.q.copy_(case.exact_q)
    case.check(q_scale=64.0)


@pytest.mark.parametrize("page", [-1, -(1 << 31), "first-past", WILD_ID])
def test_bad_page_is_read_as_zeros(target, page):
    case = Dense(target, [(1, 40), (2, 50)], Model(page_size=16))
    case.page_ids[1][1] = case.pages if page == "first-past" else page
    case.exact_keys[case.slots[1][16:32]] = 0
    case.check(status=Status.BAD_PAGE_ID)


def test_length_past_the_table_is_empty(target):
    case = Dense(target, [(1, 40), (2, 50)])
    case.kv_lens[0], case.slots[0] = 65, case.slots[0][:0]
    case.check(status=Status.BAD_KV_LENGTH)


def test_overlapping_queries_are_dropped(target):
    case = Dense(target, [(2, 40), (0, 0), (2, 50)])
    case.query_indptr = [0, 2, 1, 3]
    case.check(status=Status.BAD_QUERY_RANGE, dropped=[2])


def test_queries_past_q_are_dropped(target, forced_splits):
    case = Dense(target, [(1, 5), (1, 520)])
    case.query_indptr[-1] = case.tokens + 1
    plan = case.schedule(case.make_plan(max_query_tokens=8, max_query_len=3))
    case.check(plan, status=Status.BAD_QUERY_RANGE, dropped=[1])


@pytest.mark.parametrize("requests", [6, 8, 300])
def test_queries_past_q_are_reported_from_a_later_task_of_a_block(target, requests):
    case = Dense(target, [(1, 5)] * requests)
    case.query_indptr[-1] = case.tokens + 1
    plan = case.schedule(case.make_plan(max_query_tokens=2 * requests, max_query_len=3))
    case.check(plan, status=Status.BAD_QUERY_RANGE, dropped=[requests - 1])


@pytest.mark.only("sim", "gpu")
def test_schedule_of_another_plan_is_refused(target, forced_splits):
    case = Dense(target, [(1, 300)])
    plan = case.schedule()
    case.schedule(MlaPlan(**case.spec(), workspace=case.workspace))
    case.check(plan, status=Status.NOT_SCHEDULED, dropped=[0])


@pytest.mark.parametrize("seed", range(6))
def test_random_batches(target, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setenv("PAGEWARP_TUNE", f"mla.split=1,mla.teams={rng.randint(2, 9)}")
    lengths = [(rng.randint(0, 4), rng.randint(0, 330)) for _ in range(rng.randint(1, 4))]
    model = Model(heads=rng.randint(1, 24), page_size=rng.choice([1, 7, 64]), seed=seed)
    form = rng.choice([BlockTable, PageLists])
    Dense(target, lengths, model, form).check(causal=rng.random() < 0.7)


def test_zeros_fail_the_comparison():
    case = Dense(None, [(1, 9)])
    out, lse = attend(case.exact_q, case.exact_keys[case.slots[0]])
    with pytest.raises(AssertionError, match="relative error"):
        case.compare((torch.zeros_like(out).bfloat16(), lse.float()), case.expected())


@pytest.mark.only("gpu")
@pytest.mark.parametrize(
    ("heads", "lengths"),
    [
        (16, [(1, 17000)]),
        (128, [(1, 9000)]),
        (16, [(1, 700)] * 50),
        (128, [(1, 600)] * 67),
        (128, [(2, 50 + 37 * i) for i in range(24)]),
        (16, [(1, i % 5) for i in range(2500)]),
        (32, [(300, 500), (1, 3000)]),
    ],
    ids=["long", "long-128", "even", "overflow", "verify", "many", "prefill"],
)
def test_large_batches(target, heads, lengths):
    Dense(target, lengths, Model(heads=heads, page_size=16)).check()
