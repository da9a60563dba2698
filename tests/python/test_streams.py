"""What only a real GPU shows: graphs, streams, and launches that overlap."""

import math
from dataclasses import replace

import pytest
import torch
from harness import oracle, variants
from harness.batch import Batch, Case, batches_of_one_shape
from harness.forms import EVERYTHING, FULL_FP8, with_options
from harness.masks import Blocks
from harness.step import Step, verify
from harness.targets import every_kernel_set

import pagewarp
from pagewarp import Status

pytestmark = pytest.mark.only("gpu")

MIXED = Case([(1, 3000), (70, 70), (3, 129), (20, 2500)])


def capture(enqueue):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        enqueue()
    return graph


def keep_busy(milliseconds):
    """Queues about this much work on the current stream."""
    torch.cuda._sleep(milliseconds * 2_000_000)


def warmed_up(target, batch, **maxima):
    """A step whose kernels are loaded, with its outputs poisoned again."""
    step = Step(target, batch, **maxima)
    step.enqueue()
    step.load(batch)
    torch.cuda.synchronize()
    return step


@every_kernel_set
@pytest.mark.parametrize("index", ["lists", "table", "ragged"])
def test_graph_follows_new_lengths(target, index):
    steps = [
        [(8, 256), (8, 256)],
        [(15, 257), (1, 257)],
        [(1, 9000), (150, 4000)],
        [(0, 0), (1, 1)],
        [(140, 140), (2, 5000)],
    ]
    batches = batches_of_one_shape([Case(requests, index=index) for requests in steps])
    step = Step(target, batches[0], max_query_len=150)
    graph = capture(step.enqueue)  # The plan's first calls, with no warm-up.
    for batch in batches:
        step.load(batch)
        graph.replay()
        replayed = step.verify()
        step.load(batch)
        step.enqueue()
        for first, second in zip(replayed, step.results(), strict=True):
            oracle.assert_same_bits(first, second)


@with_options(
    window={"window_left": 100, "sinks": True, "positions": "queries"},
    full_fp8=FULL_FP8 | {"q_scale": "token", "k_scale": "tensor", "v_scale": "head"},
    everything=EVERYTHING,
    variant={"variant": variants.SCORE},
    batch_invariant={"batch_invariant": True},
)
def test_graph_follows_new_masks_positions_and_scales(target, options):
    steps = [[(8, 256), (8, 256)], [(1, 5000), (150, 3000)], [(15, 257), (1, 257)]]
    case = Case([], index="table", **options)
    batches = batches_of_one_shape(
        [replace(case, requests=requests, seed=seed) for seed, requests in enumerate(steps)]
    )
    step = Step(target, batches[0], max_query_len=150)
    graph = capture(step.enqueue)  # With no warm-up, so the run compiles during the capture.
    for batch in batches:
        step.load(batch)
        graph.replay()
        step.verify()


def test_graph_whose_mask_covers_fewer_requests_than_a_later_schedule(target):
    step = Step(target, Batch(Case([(1, 90), (30, 70), (2, 50), (20, 60)], masks=(Blocks(),))))
    on = step.tensors
    first_two = pagewarp.PageLists(on["kv_indptr"][:3], on["pages"], on["lens"][:2])
    step.plan.schedule(on["query_indptr"][:3], first_two)
    graph = capture(lambda: step.run(mask=pagewarp.BlockMask(on["block_mask"][:2], 16, 48)))
    step.schedule()
    graph.replay()
    for request in step.batch.requests[2:]:
        request.forget_keys()
    step.verify(Status.BAD_MASK)


def test_graph_of_runs_follows_a_schedule_made_outside_it(target):
    steps = [[(1, 20), (1, 30)], [(1, 7000), (1, 1)]]
    batches = batches_of_one_shape([Case(requests) for requests in steps])
    step = warmed_up(target, batches[0])
    graph = capture(step.run)
    for batch in reversed(batches):
        step.load(batch)
        step.schedule()
        graph.replay()
        step.verify()


def test_graph_with_any_bytes_in_a_fixed_workspace(target):
    workspace = torch.randint(256, (128 << 20,), dtype=torch.uint8, device=target.device)
    case = Case([(3, 100 + 150 * b) for b in range(8)], heads=(64, 8))
    step = Step(target, Batch(case), workspace=workspace)
    capture(step.enqueue).replay()
    step.verify()


def test_length_past_the_table_inside_a_graph(target):
    case = Case([(1, 512), (20, 512), (1, 300)], index="table", page_size=256)
    step = Step(target, Batch(case))
    graph = capture(step.enqueue)
    bad = Batch(case)
    for request in (0, 1):
        bad.tensors["lens"][request] = 513
        bad.requests[request].forget_keys()
    for batch, status in ((bad, Status.BAD_KV_LENGTH), (Batch(case), Status.OK)):
        step.load(batch)
        graph.replay()
        step.verify(status)


@pytest.mark.parametrize("plans", [1, 2])
def test_each_run_sees_its_own_schedule_behind_queued_work(target, plans):
    maxima = {"max_query_tokens": 503, "max_query_len": 500}
    steps = [
        warmed_up(target, Batch(Case([(length, length) for length in lengths])), **maxima)
        for lengths in ([16, 16], [500, 3])
    ]
    if plans == 1:
        steps[1].plan = steps[0].plan
    keep_busy(50)
    for step in steps:
        step.enqueue()
    for step in steps:
        step.verify()


def test_work_goes_to_the_current_stream(target):
    """The inputs arrive late on that stream, so a launch on any other would read poison."""
    step = warmed_up(target, Batch(MIXED))
    late = {name: step.tensors[name].clone() for name in ("q", "query_indptr")}
    step.tensors["q"].fill_(math.nan)
    step.tensors["query_indptr"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy(50)
        for name, tensor in late.items():
            step.tensors[name].copy_(tensor)
        step.enqueue()
        step.verify()


def test_two_streams_at_once(target):
    steps = [warmed_up(target, Batch(Case(MIXED.requests, seed=seed))) for seed in (1, 2)]
    streams = [torch.cuda.Stream() for _ in steps]
    for stream in streams:
        with torch.cuda.stream(stream):
            keep_busy(20)  # Lets both queues fill before either starts.
    for _ in range(100):
        for step, stream in zip(steps, streams, strict=True):
            with torch.cuda.stream(stream):
                step.enqueue()
    torch.cuda.synchronize()
    for step in steps:
        step.verify()


def test_thousands_of_runs_without_a_wait(target):
    step = Step(target, Batch(MIXED))
    step.enqueue()
    first = step.verify()
    for _ in range(2000):
        step.run()
    step.load(step.batch)
    step.run()
    for expected, actual in zip(first, step.verify(), strict=True):
        oracle.assert_same_bits(expected, actual)


def test_calls_neither_wait_nor_allocate(target):
    step = warmed_up(target, Batch(MIXED))
    single = warmed_up(target, Batch(Case([(40, 90)], index="ragged")))
    q, k, v, out, lse = (single.tensors[name] for name in ("q", "k", "v", "out", "lse"))

    def attend():
        pagewarp.attention(q, k, v, causal=True, out=out, lse=lse, workspace=single.workspace)

    attend()
    single.load(single.batch)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    keep_busy(250)
    busy_work_done = torch.cuda.Event()
    busy_work_done.record()
    step.enqueue()
    attend()
    assert not busy_work_done.query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    step.verify()
    verify(single.batch, *single.results())


@pytest.mark.parametrize(
    "reader",
    [Case([(1, 700)] * 4), Case([(90, 1200)]), Case([(1, 900), (40, 500)], index="ragged")],
    ids=["narrow", "wide", "both"],
)
@pytest.mark.parametrize(
    "writer",
    [Case([(1024, 2000)], heads=(16, 2)), Case([(1, 3000), *[(1, 9)] * 255], heads=(64, 4))],
    ids=["after-wide", "after-narrow"],
)
def test_inputs_written_by_the_previous_launch(target, writer, reader):
    """One run's output is the next one's Q, K and V, and the run after that overwrites it."""
    writer, reader = warmed_up(target, Batch(writer)), warmed_up(target, Batch(reader))
    written = writer.tensors["out"].view(-1)
    q, k, v = (reader.tensors[name] for name in "qkv")
    reader.tensors["q"] = written[: q.numel()].view(q.shape)
    reader.tensors["k"] = written[: k.numel()].view(k.shape)
    reader.tensors["v"] = written[-v.numel() :].view(v.shape)
    outs = torch.empty((6, *q.shape), dtype=q.dtype, device=q.device)

    def chain(between):
        written.fill_(math.nan)
        outs.fill_(math.nan)
        for link, out in enumerate(outs):
            writer.run(scale=0.05 * (link + 1))
            between()
            if link % 3 == 2:
                reader.schedule()
            reader.run(out=out)
            between()

    chain(torch.cuda.synchronize)
    expected = outs.clone()
    assert expected.isfinite().all()
    graph = capture(lambda: chain(lambda: None))
    for _ in range(5):
        graph.replay()
        oracle.assert_same_bits(outs, expected)
