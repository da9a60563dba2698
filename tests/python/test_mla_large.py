"""MLA in CUDA graphs, and on rows more than 2^32 bytes from their tensor's start."""

import math

import pytest
import torch
from harness.mla import SCALE, Dense, Model, Sparse, int32, put
from harness.oracle import assert_same_bits

from pagewarp import Status
from pagewarp._mla import MlaPlan, sparse_mla

FAR_PAGE = 1 << 17  # Of 32 rows of 1152 bytes.
MODEL = Model(page_size=32)


@pytest.fixture
def far_pages(target):
    """4.6 GiB. On the CPU only the pages that a test touches are ever backed by memory."""
    try:
        memory = torch.empty(FAR_PAGE + 256, 32, 576, dtype=torch.bfloat16, device=target.device)
    except RuntimeError as error:
        pytest.skip(f"no room for 5 GiB: {error}")
    yield memory.fill_(math.nan) if memory.is_cuda else memory
    memory.untyped_storage().resize_(0)  # Other workers need the room.
    torch.cuda.empty_cache()


@pytest.mark.only("cpu", "gpu")
def test_far_pages(target, far_pages):
    case = Dense(target, [(1, 1500), (3, 70)], MODEL)
    near = case.check()
    far_pages[FAR_PAGE:][: case.pages] = case.cache.rows
    case.page_ids = [[page + FAR_PAGE for page in ids] for ids in case.page_ids]
    plan = case.schedule()
    far = case.call(lambda q, _, **options: plan.run(q, far_pages, **options))
    assert_same_bits(near[0], far[0])


@pytest.mark.only("cpu", "gpu")
def test_far_slots_queries_and_outputs(target, far_pages):
    case = Sparse(target, 2, 1000, MODEL, holes=0)
    far_pages[FAR_PAGE:][: len(case.cache.rows)] = case.cache.rows
    ends = far_pages[:: len(far_pages) - 1]
    q, out = ends[:, :16].copy_(case.q), ends[:, 16:, :512].fill_(math.nan)
    slots = put(target, case.slots + 32 * FAR_PAGE)
    _, lse = sparse_mla(q, far_pages[1:], slots - 32, scale=SCALE, out=out, return_lse=True)
    case.compare((out.contiguous().cpu(), lse.cpu()), case.expected())


def capture(enqueue):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = enqueue()
    return graph, results


@pytest.mark.only("gpu")
@pytest.mark.parametrize("heads", [16, 128])
def test_graph_follows_new_lengths(target, heads):
    case = Dense(target, [(1, 6000), (2, 900), (1, 70)], Model(heads=heads))
    plan, all_slots = MlaPlan(**case.spec()), case.slots
    q, cache, kv = (put(target, value) for value in (case.q[:-1], case.cache, case.kv_index()))
    query_indptr = put(target, int32(case.query_indptr))

    def step():
        plan.schedule(query_indptr, kv)
        return [plan.run(q, cache, scale=SCALE, return_lse=True) for _ in range(3)]

    graph, layers = capture(step)  # The plan's first calls, with no warm-up.
    case.tokens -= 1
    for lengths in ([64, 2, 1], [6000, 900, 70], [0, 0, 0], [65, 899, 64]):
        kv.kv_lens.copy_(int32(lengths))
        case.slots = [slots[:length] for slots, length in zip(all_slots, lengths, strict=True)]
        graph.replay()
        assert plan.take_status() == Status.OK
        for out, lse in layers:
            case.compare((out.cpu(), lse.cpu()), case.expected())


@pytest.mark.only("gpu")
def test_graph_follows_new_counts(target):
    case = Sparse(target, 3, 2048, Model(heads=128, format="record"))
    q, cache, slots = (put(target, value) for value in (case.q, case.cache, case.slots))
    counts = put(target, int32([0] * 3))
    graph, (out, lse) = capture(
        lambda: sparse_mla(q, cache, slots, scale=SCALE, counts=counts, return_lse=True)
    )
    for values in ([2048, 1, 700], [0, 2047, 64]):
        case.counts = int32(values)
        counts.copy_(case.counts)
        graph.replay()
        case.compare((out.cpu(), lse.cpu()), case.expected())
