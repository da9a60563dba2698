"""Attention against float64, on every target.

Each data type and head size is a compile of its own, so most cases keep the default ones. A
request of up to 16 packed rows (queries times head ratio) goes to the narrow kernel, and a larger
one to the wide kernel.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from harness import oracle
from harness.batch import Batch, batches_of_one_shape
from harness.case import SCORES, Case, cases
from harness.step import Step, assert_unwritten, check, verify
from harness.targets import every_kernel_set

import pagewarp

MIXED = [(1, 200), (70, 70), (3, 129), (1, 1), (40, 275)]
DECODE = [(1, keys) for keys in (1, 15, 16, 17, 64, 129, 500)]
SPLIT_NARROW = Case([(1, 4500), (2, 40)], heads=(4, 1))
SPLIT_WIDE = Case([(20, 4500)], heads=(2, 1))
SPLIT_BOTH = Case([(1, 2500), (1, 30), (20, 2100)], heads=(2, 1))
INDEXES = ("lists", "table", "ragged")


@every_kernel_set
@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
def test_mixed_batch(target, index, causal):
    check(target, Case(MIXED, index=index, causal=causal))


@cases(
    prefill=Case([(300, 300)], heads=(2, 1)),
    whole_tiles=Case([(128, 128), (64, 256)], heads=(2, 1)),
    one_past_tiles=Case([(129, 129), (65, 257)], heads=(1, 1)),
    chunked_prefill=Case([(50, 530), (33, 97)]),
    decode=Case(DECODE, heads=(8, 2)),
    decode_table=Case(DECODE, heads=(8, 2), index="table"),
    decode_ragged=Case(DECODE, heads=(8, 2), index="ragged"),
    verification=Case([(4, 300), (4, 4), (4, 66), (2, 17)], heads=(8, 2)),
    between_the_kernels=Case([(15, 140), (16, 140), (17, 140)], heads=(2, 2)),
    without_lse=Case(MIXED, with_lse=False),
    split_without_lse=replace(SPLIT_BOTH, with_lse=False),
    far_below_the_maxima=Case(MIXED, headroom=50),
)
def test_kinds_of_batch(target, case):
    check(target, case)


@pytest.mark.parametrize("page_size", [1, 3, 16, 24, 32, 256])
@pytest.mark.parametrize("index", ["lists", "table"])
def test_page_sizes(target, page_size, index):
    requests = [(1, 290), (30, 265), (2, page_size), (9, 2 * page_size + 1)]
    check(target, Case(requests, page_size=page_size, index=index))


@every_kernel_set
@pytest.mark.parametrize("page_size", [1, 16, 32, 256])
def test_page_sizes_with_the_largest_head(target, page_size):
    check(target, Case([(1, 600), (20, 600)], heads=(2, 1), head_dim=256, page_size=page_size))


@pytest.mark.parametrize(
    "heads", [(3, 3), (6, 2), (8, 2), (6, 1), (14, 2), (16, 1), (71, 1), (160, 1)], ids=str
)
def test_head_ratios(target, heads):
    more_than_a_tile = 140 * heads[1] // heads[0] + 2
    check(target, Case([(1, 150), (2, 33), (more_than_a_tile, 160)], heads=heads))


@pytest.mark.parametrize("heads", [(24, 4), (64, 4), (71, 1), (160, 1)], ids=str)
def test_head_ratios_in_a_decode_plan(target, heads):
    check(target, Case([(1, 140), (1, 7), (1, 65)], heads=heads))


@every_kernel_set
@cases(
    fp16_128=Case(MIXED, dtype=torch.float16),
    bf16_64=Case(MIXED, head_dim=64),
    bf16_256=Case(MIXED, head_dim=256),
    fp16_128_split=replace(SPLIT_BOTH, dtype=torch.float16),
    bf16_64_split=replace(SPLIT_BOTH, head_dim=64),
    bf16_256_split=replace(SPLIT_BOTH, head_dim=256),
)
def test_types_and_head_sizes(target, case):
    check(target, case)


@every_kernel_set
@pytest.mark.only("cpu", "gpu")
@pytest.mark.parametrize("head_dim", [32, 64, 200, 256])
def test_more_head_sizes(target, head_dim):
    check(target, Case([*MIXED, (1, 3000)], head_dim=head_dim, dtype=torch.float16))


@pytest.mark.parametrize("head_dim", [72, 80, 96])
def test_head_sizes_that_fill_no_tile(target, head_dim):
    case = Case([(128, 256), (1, 256)], heads=(8, 8), head_dim=head_dim, dtype=torch.float16)
    check(target, replace(case, views="odd"))  # NaN lies right beside each row.


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
def test_more_queries_than_keys(target, causal):
    check(target, Case([(200, 30), (5, 2), (40, 1), (3, 0)], causal=causal))


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("empty", [(0, 0), (0, 40), (2, 0), (30, 0)], ids=str)
def test_empty_requests_first_middle_and_last(target, index, empty):
    check(target, Case([empty, (1, 50), empty, empty, (20, 45), empty], index=index))


@cases(
    no_page_list=Case([(1, 0)] * 16),
    table_of_width_0=Case([(1, 0)] * 16, index="table"),
    table_of_wild_ids=Case([(1, 0)] * 16, index="table", margin=4),
    no_ragged_rows=Case([(1, 0), (20, 0)], index="ragged"),
)
def test_no_request_has_keys(target, case):
    out, lse = check(target, case)
    rows = slice(case.margin, case.margin + 16)
    assert (out[rows] == 0).all()
    assert (lse[rows] == -math.inf).all()


@cases(no_requests=Case([], margin=2), no_queries=Case([(0, 20), (0, 0)], margin=2))
def test_batch_without_queries_writes_nothing(target, case):
    step = Step(target, Batch(case))
    step.enqueue()
    assert step.plan.take_status() == pagewarp.Status.OK
    for result in step.results():
        assert_unwritten(result)


@pytest.mark.parametrize("index", INDEXES)
def test_indptr_need_not_start_at_zero(target, index):
    check(target, Case(MIXED, index=index, margin=5))


@pytest.mark.parametrize("index", ["table", "ragged"])
@pytest.mark.parametrize(
    ("layout", "views"), [("HND", "plain"), ("NHD", "fused"), ("NHD", "odd"), ("HND", "odd")]
)
def test_layouts_and_strided_views(target, index, layout, views):
    check(target, Case(MIXED, index=index, layout=layout, views=views, margin=1))


def test_split_results_go_to_strided_views(target):
    check(target, replace(SPLIT_BOTH, views="odd", margin=1))


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
@cases(mixed=Case(MIXED), split=SPLIT_BOTH, square=Case([(600, 600)], heads=(1, 1), headroom=4))
def test_hint_differs_from_the_run(target, case, causal):
    """Under the wrong hint some parts of a split see no key, and others more than was planned."""
    check(target, replace(case, causal=causal, hint=not causal))


@pytest.mark.parametrize("workspace", [0, 0.02, 0.4, 1])
@cases(narrow=SPLIT_NARROW, wide=SPLIT_WIDE, both=SPLIT_BOTH)
def test_long_keys_with_any_workspace(target, case, workspace):
    check(target, replace(case, workspace=workspace))


@every_kernel_set
@cases(
    ragged=replace(SPLIT_BOTH, index="ragged"),
    pages_of_1=replace(SPLIT_BOTH, page_size=1),
    pages_of_24=replace(SPLIT_BOTH, page_size=24, index="table"),
    decode_plan=Case([(1, 3000), *[(1, 20)] * 9], heads=(8, 2)),
)
def test_long_keys_in_every_form(target, case):
    check(target, case)


@pytest.mark.parametrize("scores", [name for name in SCORES if name not in ("normal", "zero")])
def test_extreme_scores(target, scores):
    check(target, Case([(1, 1500), (24, 1100), (70, 70)], heads=(2, 1), scores=scores))


@pytest.mark.parametrize("scores", ["large", "rising", "rising-steeply", "falling"])
def test_extreme_scores_within_the_range_of_fp16(target, scores):
    check(target, Case([(1, 1500), (24, 1100)], heads=(2, 1), scores=scores, dtype=torch.float16))


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
@cases(
    mixed=Case([*MIXED, (8, 8), (90, 50)]),
    long_diagonal=Case([(270, 333)], heads=(3, 1), page_size=3),
    ragged=Case([(130, 257), (5, 131)], index="ragged"),
    split=SPLIT_BOTH,
)
def test_exact_mask(target, case, causal):
    """With Q and K zero, a row is the mean of the values it sees, and its sum counts them."""
    check(target, replace(case, scores="zero", causal=causal))


@every_kernel_set
@pytest.mark.parametrize("scores", ["zero", "rising"])
def test_diagonal_ends_in_every_group_of_columns(target, scores):
    """Short requests, which leave a warpgroup without rows, alternate with longer ones."""
    ends = (31, 32, 33, 64, 65, 96, 97, 128, 129, 161)
    requests = [(20 + 9 * (i % 2), keys) for i, keys in enumerate(ends)]
    check(target, Case(requests, heads=(3, 1), scores=scores))


@cases(
    small=Case([(1, 1), (1, 3)], page_size=3),
    both_kernels=Case([(1, 17), (30, 131)]),
    ragged=Case([(1, 17), (30, 131)], index="ragged", margin=3),
)
def test_unused_slots_do_not_change_a_bit(target, case):
    zeroed = Batch(case)
    for name in "qkv":
        zeroed.tensors[name].nan_to_num_(0)
    for with_nans, with_zeros in zip(check(target, case), check(target, zeroed), strict=True):
        oracle.assert_same_bits(with_nans, with_zeros)


def test_a_request_full_of_nan_harms_no_other(target):
    """Ragged neighbours share tiles of memory, so a mask that multiplies would let NaN through."""
    batch = Batch(Case([(20, 37), (20, 50), (1, 9), (1, 50), (20, 70)], index="ragged"))
    starts = batch.tensors["kv_indptr"]
    for index in (1, 3):
        for name in "kv":
            batch.tensors[name][starts[index] : starts[index + 1]] = math.nan
    step = Step(target, batch)
    step.enqueue()
    out, lse = step.results()
    for index in (3, 1):
        spoiled = batch.requests.pop(index)
        rows = slice(spoiled.first_row, spoiled.first_row + len(spoiled.q))
        out[rows], lse[rows] = batch.tensors["out"][rows], batch.tensors["lse"][rows]
    verify(batch, out, lse)


@pytest.mark.parametrize("index", ["lists", "table"])
def test_more_requests_than_a_block_has_threads(target, index):
    requests = [(20 if b % 400 == 7 else int(b % 5 == 0), b % 23) for b in range(1100)]
    check(target, Case([*requests, (1, 700), (18, 30)], heads=(1, 1), index=index))


def test_each_run_has_its_own_scale_and_mask(target):
    step = Step(target, Batch(Case([(1, 90), (30, 70)])))
    step.schedule()
    for options in ({}, {"scale": 3 / math.sqrt(128)}, {"causal": False, "scale": 0.01}, {}):
        step.load(step.batch)
        step.run(**options)
        step.verify(**options)


def test_page_ids_are_read_by_each_run(target):
    first, second = (Batch(Case([(1, 90), (30, 70)], seed=seed)) for seed in (1, 2))
    step = Step(target, first)
    step.schedule()
    step.load(second)
    step.run()
    step.verify()


def test_a_plan_inherits_nothing_from_earlier_steps(target):
    steps = [[(1, 2500), (20, 2100)], [(8, 8), (0, 0)], [(20, 1300), (1, 1900)], [(1, 3), (1, 0)]]
    batches = batches_of_one_shape([Case(requests, heads=(2, 1)) for requests in steps])
    step = Step(target, batches[0])
    for batch in batches:
        step.load(batch)
        step.enqueue()
        step.verify()


@cases(mixed=Case(MIXED), split=SPLIT_BOTH)
def test_results_repeat_bit_for_bit(target, case, pytestconfig):
    first = check(target, case)
    step = Step(target, Batch(case))
    for repeat in range(2 if pytestconfig.getoption("target") == "sim" else 20):
        step.load(step.batch)
        if repeat % 2 == 0:
            step.schedule()
        step.run()
        for expected, actual in zip(first, step.results(), strict=True):
            oracle.assert_same_bits(expected, actual)


def test_prefix_and_suffix_merge_by_their_natural_lse(target):
    batch = Batch(Case([(3, 4096), (3, 21)], heads=(2, 1), index="ragged", causal=False))
    prefix, suffix = batch.requests
    suffix.q = batch.tensors["q"][3:] = prefix.q
    out, lse = (result.double().unflatten(0, (2, 3)) for result in check(target, batch))
    merged = (lse.softmax(0)[..., None] * out).sum(0)
    whole = torch.cat([prefix.k, suffix.k]), torch.cat([prefix.v, suffix.v])
    exact, _ = oracle.attend(prefix.q, *whole, causal=False)
    oracle.assert_rows_close(merged, exact, oracle.BOUNDS[torch.bfloat16])


def test_plans_in_many_threads(target):
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(check, target, Case([(1, 99), (20, 60)], seed=n)) for n in range(8)]
    for job in jobs:
        job.result()


@cases(
    prefill=Case([(150, 210)], index="single"),
    decode=Case([(1, 2500)], index="single", causal=False, scale=0.2),
    strided=Case([(40, 33)], index="single", layout="HND", views="odd"),
    no_keys=Case([(5, 0)], index="single"),
    least_workspace=replace(SPLIT_WIDE, index="single", workspace=0),
)
def test_single_request(target, case):
    check(target, case)


@pytest.mark.only("cpu", "gpu")
def test_outputs_and_workspace_are_allocated_if_not_given(target):
    batch = Batch(Case([(40, 90)], index="ragged", causal=False))
    q, k, v, query_indptr, kv_indptr = (
        target.put(batch.tensors[name]) for name in ("q", "k", "v", "query_indptr", "kv_indptr")
    )
    plan = pagewarp.AttentionPlan(**batch.spec(), device=target.device)
    plan.schedule(query_indptr, pagewarp.RaggedKV(kv_indptr))
    for attend in (plan.run, pagewarp.attention):
        out, lse = attend(q, k, v, return_lse=True)
        assert out.device == lse.device == q.device
        verify(batch, out.cpu(), lse.cpu())
        oracle.assert_same_bits(attend(q, k, v), out)


@every_kernel_set
@pytest.mark.only("gpu")
@cases(
    prefill=Case([(1500, 1500), (700, 2100), (333, 333)], heads=(16, 4)),
    ragged=Case([(2100, 2100)], heads=(16, 4), index="ragged", causal=False),
    decode=Case([(1, 37 * b % 701) for b in range(150)], heads=(8, 2)),
    skewed=Case([*[(1, 100)] * 40, (1, 40000)], heads=(8, 1), page_size=1),
    mixed=Case([*[(2, 600)] * 20, (300, 9000)], heads=(8, 2), index="table", page_size=64),
)
def test_more_work_than_the_gpu_has_blocks(target, case):
    check(target, case)
