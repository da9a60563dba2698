"""Bad index data is bounded and flagged, and every other request still gets its exact result."""

import pytest
import torch
from harness.batch import Batch, Case
from harness.step import Step, assert_unwritten, check
from harness.targets import DriverTarget

from pagewarp import Status

INT_MAX, INT_MIN = 2**31 - 1, -(2**31)

# Requests 0, 2 and 4 get the faults: the first, a middle and the last one.
both_kernels = pytest.mark.parametrize(
    "requests",
    [[(queries, 75), (1, 40), (queries, 150), (20, 33), (queries, 48)] for queries in (1, 20)],
    ids=["narrow", "wide"],
)


@both_kernels
@pytest.mark.parametrize(("index", "page_size"), [("lists", 16), ("table", 64), ("lists", 1)])
def test_bad_page_ids_read_as_zeros(target, requests, index, page_size):
    batch = Batch(Case(requests, index=index, page_size=page_size))
    cache_pages = len(batch.tensors["k"])
    faults = [(0, 0, -1), (2, 70, cache_pages), (2, 149, INT_MAX), (4, 47, INT_MIN)]
    for request, token, page_id in faults:
        page = token // page_size
        if index == "table":
            batch.tensors["pages"][request, page] = page_id
        else:
            batch.tensors["pages"][batch.tensors["kv_indptr"][request] + page] = page_id
        tokens = slice(page * page_size, (page + 1) * page_size)
        batch.requests[request].k[tokens] = batch.requests[request].v[tokens] = 0
    check(target, batch, Status.BAD_PAGE_ID)


@both_kernels
@pytest.mark.parametrize(
    ("index", "tensor", "entry", "value", "request_index"),
    [
        ("table", "lens", 2, 161, 2),  # The table has 10 pages of 16.
        ("table", "lens", 2, INT_MAX, 2),
        ("lists", "lens", 2, 17, 2),
        ("lists", "lens", 2, -1, 2),
        ("lists", "kv_indptr", 0, -1, 0),
        ("lists", "kv_indptr", 5, 25, 4),  # There are 24 page ids.
        ("lists", "kv_indptr", 5, INT_MAX, 4),
        ("ragged", "kv_indptr", 0, INT_MIN, 0),
        ("ragged", "kv_indptr", 5, 347, 4),  # There are 346 keys.
        ("ragged", "kv_indptr", 5, 1 << 29, 4),
    ],
)
def test_bad_kv_length_reads_as_empty(target, requests, index, tensor, entry, value, request_index):
    batch = Batch(Case(requests, index=index))
    batch.tensors[tensor][entry] = value
    batch.requests[request_index].forget_keys()
    check(target, batch, Status.BAD_KV_LENGTH)


@pytest.mark.parametrize(
    ("index", "tensor"), [("table", "lens"), ("lists", "kv_indptr"), ("ragged", "kv_indptr")]
)
def test_negative_length_is_empty_and_no_fault(target, index, tensor):
    batch = Batch(Case([(1, 40), (20, 33), (2, 50)], index=index))
    batch.tensors[tensor][-1] = -4
    batch.requests[-1].forget_keys()
    check(target, batch)


@both_kernels
@pytest.mark.parametrize(
    ("entry", "value", "unwritten"),
    [(0, -1, [0]), (0, INT_MIN, [0]), (5, INT_MAX, [4]), (3, 1 << 20, [3, 2]), (3, 0, [3, 2])],
    ids=["negative", "most-negative", "huge-end", "huge-middle", "overlap"],
)
def test_bad_query_range_is_not_written(target, requests, entry, value, unwritten):
    batch = Batch(Case(requests, headroom=4))
    batch.tensors["query_indptr"][entry] = value
    for request in unwritten:
        del batch.requests[request]
    check(target, batch, Status.BAD_QUERY_RANGE)


@pytest.mark.parametrize("entry", [300, 302], ids=["across-threads", "within-a-thread"])
def test_overlap_when_a_thread_of_the_schedule_has_three_requests(target, entry):
    """Request `entry` starts inside the queries of an earlier one."""
    requests = [(0, 0)] * 1030
    requests[entry - 2] = requests[entry] = requests[-1] = (2, 9)
    batch = Batch(Case(requests, heads=(1, 1), headroom=2))
    batch.tensors["query_indptr"][entry] = 1
    del batch.requests[entry]
    check(target, batch, Status.BAD_QUERY_RANGE)


@both_kernels
def test_queries_within_the_maxima_but_past_the_end_of_q(target, requests):
    batch = Batch(Case(requests, headroom=4))
    batch.tensors["query_indptr"][-1] += 1
    del batch.requests[-1]
    check(target, batch, Status.BAD_QUERY_RANGE)


def test_prefill_in_a_plan_for_decode(target):
    batch = Batch(Case([(1, 40), (30, 50), (1, 20)]))
    del batch.requests[1]
    step = Step(target, batch, max_query_len=1)
    step.enqueue()
    step.verify(Status.BAD_QUERY_RANGE)


def test_status_gathers_faults_until_it_is_taken(target):
    case = Case([(1, 16), (1, 16), (20, 513)], index="table", page_size=256)
    good, bad = Batch(case), Batch(case)
    bad.tensors["pages"][0, 0] = -7
    bad.tensors["lens"][1] = 769
    step = Step(target, bad)
    step.enqueue()
    step.load(good)
    step.enqueue()
    step.verify(Status.BAD_PAGE_ID | Status.BAD_KV_LENGTH)
    assert step.plan.take_status() == Status.OK


@pytest.mark.parametrize("index", ["lists", "table", "ragged"])
def test_random_index_data_ends_without_a_stray_write(target, index):
    batch = Batch(Case([(1, 40), (20, 33), (3, 90)] * 3, index=index, views="fused"))
    step = Step(target, batch)
    generator = torch.Generator().manual_seed(0)
    faults = Status.OK
    for _ in range(6):
        for tensor in batch.tensors.values():
            if tensor.dtype == torch.int32:
                noise = torch.randint(-20, 100, tensor.shape, generator=generator).int()
                chosen = torch.rand(tensor.shape, generator=generator) < 0.2
                tensor.copy_(torch.where(chosen, noise, tensor))
        step.load(batch)
        step.enqueue()
        faults |= step.plan.take_status()
        for result in step.results():
            assert_unwritten(result, but=slice(None))
    assert faults != Status.OK
    step.load(Batch(batch.case))
    step.enqueue()
    step.verify()


@pytest.mark.only("sim", "gpu")
@pytest.mark.parametrize("byte", [0, 1, 255])
def test_workspace_overwritten_after_the_schedule(target, byte):
    step = Step(target, Batch(Case([(1, 900), (20, 60)])))
    step.schedule()
    target.write(step.workspace, torch.full(step.workspace.shape, byte, dtype=torch.uint8))
    step.run()
    assert Status.NOT_SCHEDULED in step.plan.take_status()
    for result in step.results():
        assert_unwritten(result)
    step.enqueue()
    step.verify()


@pytest.mark.only("sim", "gpu")
def test_workspace_holds_the_schedule_of_another_plan(target):
    large = Step(target, Batch(Case([(1, 90), (40, 60), (30, 30)])))
    small = Step(target, Batch(Case([(1, 20), (20, 20)])), workspace=large.workspace)
    small.schedule()
    large.schedule()
    small.run()
    assert Status.NOT_SCHEDULED in small.plan.take_status()
    for result in small.results():
        assert_unwritten(result)


@pytest.mark.only("sim", "gpu")
@pytest.mark.parametrize("name", ["q", "k", "v", "out", "lse"])
def test_cpu_tensor_in_a_gpu_plan_is_refused(target, name):
    step = Step(target, Batch(Case([(1, 20)])))
    step.schedule()
    with pytest.raises(ValueError, match=rf"\b{name}\b.*cpu"):
        step.run(**{name: step.batch.tensors[name]})


@pytest.mark.only("sim")
def test_tensors_choose_the_device_and_the_current_one_stays(target):
    second = DriverTarget(target.library, index=1)
    with target.current():
        context = target.current_context()
        step = Step(second, Batch(Case([(1, 90), (20, 60)])))
        step.enqueue()
        step.verify()
        assert target.current_context() == context
    with pytest.raises(ValueError, match=r"\bk\b.*cuda:0"):
        step.run(k=target.put(step.batch.tensors["k"]))
