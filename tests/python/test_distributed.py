"""Context-parallel attention in several processes. A function whose name has no "test" runs on
every rank of a world."""

import functools
import itertools
import math
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import oracle
from harness.case import E4M3, E5M2
from harness.context_parallel import WILD_PAGE, Engine, Story, name_of, running_on, serve
from harness.worlds import World
from torch.utils._python_dispatch import TorchDispatchMode

import pagewarp
from pagewarp import distributed
from pagewarp.distributed._ranks import Ranks
from pagewarp.distributed._states import LastMerge, State

ROOT = Path(__file__).parents[2]
# Prompts that are empty, shorter than the world and odd, then chunks of which some are empty.
PLAIN = Story([[0, 1, 3, 70, 0, 37], [0, 0, 1, 33, 2, 5]], decodes=4)
WINDOWED = replace(PLAIN, sinks=True, options={"causal": True, "window_left": 21})
EVERYTHING = replace(
    WINDOWED,
    kv_dtype=E4M3,
    scales="token",
    alibi=True,
    layout="HND",
    dtype=torch.float16,
    out_dtype=torch.float16,
    options=WINDOWED.options | {"soft_cap": 2.0},
)
SMALL = Story([[9, 4]], head_dim=16, value_dim=16, page_size=2)

either_way = pytest.mark.parametrize("send", ["keys", "queries"])
in_2_and_4 = pytest.mark.parametrize("size", [2, 4])


@pytest.fixture(scope="module")
def world():
    """Gives the world of a size and a back end."""
    worlds = {}
    yield lambda *key: worlds.setdefault(key, World(*key))
    for started in worlds.values():
        started.stop()


def check(world, story, target="cpu"):
    digests = world.run(serve, story, target)
    assert len(set(digests)) == 1, "the ranks' bits differ in decode"


def test_public_names():
    assert distributed.__all__ == ["DecodePlan", "PrefillPlan", "Share", "share_len"]
    assert distributed.Share._fields == ("rows", "positions", "slots")


def test_share_len_counts_every_token_once():
    for size in (1, 2, 3, 8):
        for rank in range(size):
            counted = [len(range(rank, length, size)) for length in range(20)]
            assert [distributed.share_len(length, rank, size) for length in range(20)] == counted
            assert distributed.share_len(torch.arange(20), rank, size).tolist() == counted
    with pytest.raises(ValueError, match="rank is 2; it must be at least 0 and below world_size=2"):
        distributed.share_len(5, 2, 2)


@in_2_and_4
@either_way
@pytest.mark.parametrize("story", [PLAIN, WINDOWED, EVERYTHING], ids=["plain", "window", "all"])
def test_prompts_then_chunks_then_decode(world, size, send, story):
    check(world(size), replace(story, send=send))


@pytest.mark.only("gpu")
@pytest.mark.kernel_sets("hopper")
def test_ranks_that_share_a_gpu(target, world):
    """It is one case, since each worker of pytest would start ranks of its own."""
    for story, send in itertools.product((WINDOWED, EVERYTHING), ("keys", "queries")):
        check(world(4), replace(story, send=send), target.device)


@either_way
@pytest.mark.only("sim")
@pytest.mark.parametrize("story", [WINDOWED, EVERYTHING], ids=["window", "all"])
def test_on_the_simulator(target, world, send, story, request):
    if story is EVERYTHING and not request.config.getoption("full"):
        pytest.skip("needs --full")
    check(world(2), replace(story, send=send, chunks=[[0, 1, 45], [0, 0, 19]], decodes=2), "sim")


def draw_story(seed):
    draw = random.Random(seed)
    requests = draw.randint(1, 4)
    lengths = (0, 0, 1, 2, 3, 4, 5, 7, 16, 31, 50, 131)
    dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float16, E4M3])
    options = {
        "causal": draw.random() < 0.75,
        "window_left": draw.choice([None, None, 0, 1, 2, 3, 4, 6, 7, 13, 40, 2**31 - 1]),
        "soft_cap": draw.choice([None, 1.5]),
        "scale": draw.choice([None, 0.1]),
    }
    return Story(
        [draw.choices(lengths, k=requests) for _ in range(draw.randint(1, 3))],
        decodes=draw.randint(1, 4),
        heads=draw.choice([(1, 1), (3, 1), (6, 2), (5, 5)]),
        head_dim=draw.choice([8, 24, 64]),
        value_dim=draw.choice([24, 40]),
        dtype=dtype,
        kv_dtype=draw.choice([dtype, dtype, E4M3, E5M2]),
        out_dtype=draw.choice([torch.bfloat16, torch.float16, torch.float32, E4M3]),
        page_size=draw.choice([1, 3, 16]),
        layout=draw.choice(["NHD", "HND"]),
        send=draw.choice(["keys", "queries", None]),
        scales=draw.choice([None, "number", "head", "token", "token-all-heads"]),
        alibi=draw.choice([False, False, True, "given"]),
        sinks=draw.random() < 0.4,
        options=options,
        zero_scores=draw.random() < 0.3,
        seed=seed,
    )


@in_2_and_4
def test_random_stories(world, size, request):
    for seed in range(100 if request.config.getoption("full") else 6):
        print(story := draw_story(100 * size + seed))
        check(world(size), story)


@either_way
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", range(6))
def test_windows_around_the_size_of_the_world(world, send, causal, window):
    options = {"causal": causal, "window_left": window}
    story = replace(SMALL, chunks=[[9, 4], [6, 3]], alibi="given", send=send, options=options)
    check(world(4), story)


@either_way
def test_a_batch_of_no_requests(world, send):
    check(world(2), replace(SMALL, chunks=[[]], send=send))


def serve_in_groups(stories):
    groups = [dist.new_group(ranks) for ranks in ([0, 2, 3], [1])]
    mine, other = groups[::-1] if dist.get_rank() == 1 else groups
    with pytest.raises(TypeError, match="it must be a process group that this process is in"):
        distributed.DecodePlan(group=other, device="cpu")
    return [serve(story, group=mine) for story in stories]


def test_groups_of_three_and_of_one_side_by_side(world):
    stories = [replace(EVERYTHING, send=send) for send in ("keys", "queries")]
    digests = world(4).run(serve_in_groups, [*stories, SMALL])
    assert digests[0] == digests[2] == digests[3]


@pytest.mark.parametrize("count", [1, 7, 8, 9, 16])
def test_states_of_more_ranks_than_one_merge_takes(count):
    generator = torch.Generator().manual_seed(count)
    outs, lses = (torch.randn(count, 3, 2, *dim, generator=generator) for dim in ([8], []))
    sinks, out = torch.tensor([0.5, -math.inf]), torch.full((3, 2, 8), math.nan)
    exact_lse = torch.logaddexp(lses.double().logsumexp(0), sinks)
    exact = ((lses - exact_lse).exp()[..., None] * outs).sum(0)
    lse = LastMerge(8, torch.device("cpu"))(list(map(State, outs, lses)), sinks, out)
    oracle.assert_rows_close(out, exact, 1e-5)
    oracle.assert_lse_close(lse, exact_lse, 1e-5)


def count_products(tokens, send, target):
    """How many (query, key) pairs the kernels multiply in each round of this rank's queries.

    Each run of 16 keys of each rank has NaN in a column of the values that is its own. A weight of
    zero does not hide NaN, so a row has it in that column just if it was multiplied by those keys.
    """
    with running_on(target) as device:
        engine = Engine(Story([[tokens]], decodes=0, heads=(2, 1), send=send), device)
        keys = torch.arange(tokens)
        runs = tokens // engine.size // 16
        columns = keys % engine.size * runs + keys // engine.size // 16
        engine.requests[0]["v"][keys, :, columns] = math.nan
        out = engine.prefill_plan.run(*engine.begin_prefill([tokens]), causal=True)
    by_rank = out[:, 0, : engine.size * runs].isnan().view(-1, engine.size, runs).sum((0, 2))
    return (16 * by_rank).tolist()


@either_way
@pytest.mark.only("cpu", "sim")
def test_causal_work_is_balanced_and_hidden_tiles_are_skipped(target, world, send):
    size, tokens = (2, 1024) if name_of(target) == "sim" else (4, 2048)
    products = torch.tensor(world(size).run(count_products, tokens, send, name_of(target)))
    print(f"{name_of(target)}: products of each rank's queries and each rank's keys: {products}")
    # Every pair of ranks has the same work, so it is level within each round, whatever travels.
    assert products.max() <= 1.01 * products.min()
    # Half of all pairs are visible. Tiles of up to 128 keys along the diagonal add an eighth.
    assert 0.5 < products.sum() / tokens**2 < 0.65


def count_bytes(story):
    """The bytes that this rank sends to others in the last prefill step, and in a decode step."""
    engine, sent = Engine(story), []
    all_to_all, gather = dist.all_to_all_single, getattr(dist, distributed._ranks._ALL_GATHER)

    def counted_all_to_all(arrival, message, *arguments, **keywords):
        sent.append(message.nbytes)
        return all_to_all(arrival, message, *arguments, **keywords)

    def counted_gather(messages, message, **keywords):
        sent.append(messages.nbytes - message.nbytes)
        return gather(messages, message, **keywords)

    def count(plan, arguments):
        sent.clear()
        with (
            mock.patch.object(dist, "all_to_all_single", counted_all_to_all),
            mock.patch.object(dist, distributed._ranks._ALL_GATHER, counted_gather),
        ):
            plan.run(*arguments, **engine.options)
        return sum(sent)

    prefill = [count(engine.prefill_plan, engine.begin_prefill(new)) for new in story.chunks]
    return prefill[-1], count(engine.decode_plan, engine.begin_decode())


def documented_bytes(row):
    page = (ROOT / "docs" / "distributed.md").read_text()
    return int(re.search(rf"^\| {re.escape(row)} \|.*\| (\d+) \|$", page, re.MULTILINE)[1])


@in_2_and_4
@pytest.mark.parametrize(
    ("changes", "row", "tokens"),
    [
        ({"chunks": [[32, 8]]}, "Prefill, sending keys", 40),
        ({"chunks": [[16, 400], [16, 0]]}, "Prefill, sending keys", 32),
        ({"chunks": [[32]], "kv_dtype": E4M3, "scales": "token"}, "The same, in FP8", 32),
        ({"chunks": [[40], [8]]}, "Prefill, sending keys", 48),
        ({"chunks": [[44], [8]]}, "Prefill, sending queries", 8),
        ({"chunks": [[32]], "send": "queries"}, "Prefill, sending queries", 32),
        ({"chunks": [[99], [8]], "options": {"window_left": 12}}, "Prefill, sending keys", 20),
    ],
)
def test_bytes_sent_are_those_in_the_manual(world, size, changes, row, tokens):
    story = Story(decodes=1, heads=(32, 8), **changes)
    prefill, decode = zip(*world(size).run(count_bytes, story), strict=True)
    comparing = size * documented_bytes("Comparing arguments")
    assert sum(prefill) == (size - 1) * (tokens * documented_bytes(row) + comparing)
    assert set(decode) == {(size - 1) * len(story.chunks[0]) * documented_bytes("Decode")}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or it imports the compiler, which takes seconds.

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


def trace_decode(story):
    engine, traces = Engine(story), []
    for new in story.chunks:
        engine.begin_prefill(new)
    for _ in range(story.decodes):
        arguments = engine.begin_decode()
        reads_memory = {"side_effect": AssertionError}
        with (
            mock.patch.object(torch.Tensor, "tolist", **reads_memory),
            mock.patch.object(torch.Tensor, "cpu", **reads_memory),
            Operations() as operations,
        ):
            engine.schedule_decode()
            engine.decode_plan.run(*arguments, **engine.options)
        traces.append(operations.seen)
    assert all(trace == traces[0] for trace in traces)
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not [function for function in traces[0] if waits & set(function.tags)]
    assert torch.ops.aten.lift_fresh.default not in traces[0]  # It would be copied from the host.
    return sum(function.namespace == "c10d" for function in traces[0])


def test_decode_reads_nothing_back_and_takes_one_collective(world):
    assert world(2).run(trace_decode, EVERYTHING) == [1, 1]


def replay_decode(story, device):
    """On the CPU the step itself stands in for its graph."""
    engine = Engine(story, device)
    for new in story.chunks:
        engine.run_and_check(engine.prefill_plan, engine.begin_prefill(new))
    q, k, v = engine.begin_decode()
    results = []

    def step():
        engine.schedule_decode()
        results[:] = engine.decode_plan.run(q, k, v, return_lse=True, **engine.options)

    step()  # Loads the kernels, and connects the ranks.
    replay = step
    if device != "cpu":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            step()
        replay = graph.replay
    for _ in range(story.decodes - 1):
        q.copy_(engine.begin_decode()[0])
        engine.decode_plan.schedule(engine.table, torch.zeros_like(engine.kv_lens))
        for tensor in results:
            tensor.fill_(math.nan)
        replay()
        engine.check(*results)
    return engine.decode_plan.take_status()


def shift_to_self(device):
    message = torch.arange(48, dtype=torch.uint8, device=device)
    return Ranks("test", None).shift(message, 0, torch.zeros_like(message))().tolist()


@pytest.mark.only("cpu", "gpu")
@pytest.mark.kernel_sets("hopper")
def test_a_world_of_one_with_nccl_and_a_graph_on_a_gpu(target, world):
    alone = world(1, "gloo" if target.device == "cpu" else "nccl")
    assert alone.run(shift_to_self, target.device) == [list(range(48))]
    for story in (PLAIN, EVERYTHING):
        assert alone.run(replay_decode, story, target.device) == [pagewarp.Status.OK]


def meet_a_bad_page(send):
    engine = Engine(replace(SMALL, chunks=[[9, 4], [5, 3]], send=send))
    engine.begin_prefill([9, 4])
    statuses = []
    for plan, begin in (
        (engine.prefill_plan, functools.partial(engine.begin_prefill, [5, 3])),
        (engine.decode_plan, engine.begin_decode),
    ):
        arguments = begin()
        if engine.rank == 1:
            engine.table[0, 0] = WILD_PAGE
        for name in "kv":
            engine.requests[0][name][[1, 3]] = 0  # The tokens of that page.
        engine.check(*plan.run(*arguments, return_lse=True, **engine.options))
        statuses += [plan.take_status(), plan.take_status()]
    return statuses


@either_way
def test_a_bad_page_reads_as_zeros_and_every_rank_hears_of_it(world, send):
    expected = [pagewarp.Status.BAD_PAGE_ID, pagewarp.Status.OK] * 2
    assert world(2).run(meet_a_bad_page, send) == [expected, expected]


def outcome(call, arguments, changes):
    try:
        call(**arguments | changes)
    except (TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def err_in_prefill(call, changes, culprits):
    """Some ranks change the arguments of one call. The step must go on afterwards."""
    engine = Engine(SMALL)
    q, k, v = engine.begin_prefill([9, 4])
    plan = engine.prefill_plan
    spec = {"query_heads": 4, "kv_heads": 2, "head_dim": 16, "dtype": "bfloat16", "page_size": 2}
    function, arguments = {
        "plan": (distributed.PrefillPlan, spec | {"max_query_tokens": 8, "device": "cpu"}),
        "schedule": (
            plan.schedule,
            {"pages": engine.table, "kv_lens": [9, 4], "query_lens": [1, 1]},
        ),
        "run": (plan.run, {"q": q, "k": k, "v": v}),
    }[call]
    changes = {
        name: torch.zeros(value[1:], dtype=value[0]) if type(value) is tuple else value
        for name, value in changes.items()
    }
    result = outcome(function, arguments, changes if engine.rank in culprits else {})
    engine.run_and_check(plan, (q, k, v))
    return result


# A tuple stands for a tensor of that type and shape.
REFUSALS = [
    ("plan", {"batch_invariant": True}, "TypeError.*batch_invariant is not an argument"),
    ("plan", {"page_size": None}, "TypeError.*page_size is missing"),
    ("plan", {"head_dim": 12}, "ValueError.*head_dim is 12"),
    ("plan", {"out_dtype": torch.int8}, "TypeError.*out_dtype"),
    ("plan", {"device": "cuda:x"}, "ValueError.*device is 'cuda:x'"),
    ("schedule", {"kv_lens": [9]}, "ValueError.*kv_lens has length 1 and query_lens 2"),
    ("schedule", {"kv_lens": (torch.int32, 2)}, "TypeError.*kv_lens .* must be a list of ints"),
    ("schedule", {"kv_lens": [9, -1]}, r"ValueError.*kv_lens\[1\] is -1"),
    ("schedule", {"kv_lens": [9, 4.0]}, r"TypeError.*kv_lens\[1\] is 4.0; it must be an int"),
    ("schedule", {"query_lens": [1, 5]}, r"ValueError.*must be at most kv_lens\[1\]=4"),
    ("schedule", {"kv_lens": [9, 9], "query_lens": [7, 7]}, "ValueError.*max_query_tokens=13"),
    ("schedule", {"kv_lens": [1] * 3, "query_lens": [1] * 3}, "ValueError.*max_requests=2"),
    ("schedule", {"pages": (torch.int32, 2, 1)}, "ValueError.*pages has width 1"),
    ("schedule", {"pages": (torch.int64, 2, 9)}, "TypeError.*pages has dtype torch.int64"),
    ("schedule", {"send": "é" * 999}, "ValueError.*send is"),
    ("run", {"q": (torch.bfloat16, 13, 4, 16)}, r"ValueError.*q has shape \[13, 4, 16\]"),
    ("run", {"k": None}, "TypeError.*k is of type NoneType"),
    ("run", {"out": (torch.float32, 1)}, "TypeError.*out has dtype torch.float32"),
    ("run", {"rope": pagewarp.Rope()}, "ValueError.*rope is not supported across ranks"),
    ("run", {"mask": pagewarp.TreeMask(0)}, "ValueError.*mask is not supported across ranks"),
    ("run", {"windowleft": 3}, "TypeError.*windowleft is not an argument"),
    ("run", {"window_left": -1}, "ValueError.*window_left is -1; it must be at least 0"),
    ("run", {"sinks": (torch.float32, 3)}, r"ValueError.*sinks has shape \[3\]"),
    ("run", {"soft_cap": -1.0}, "ValueError.*soft_cap"),
    ("run", {"k_scale": (torch.float32, 7)}, r"ValueError.*k_scale has shape \[7\]"),
]


@pytest.mark.parametrize("culprits", [(1,), (0, 1)], ids=["one", "all"])
@pytest.mark.parametrize(("call", "changes", "message"), REFUSALS)
def test_a_refusal_is_the_same_on_every_rank(world, call, changes, message, culprits):
    first, second = world(2).run(err_in_prefill, call, changes, culprits)
    assert first == second
    assert re.match(message, first)
    assert culprits != (1,) or first.endswith("(on rank 1)")


@pytest.mark.parametrize(
    ("call", "changes", "message"),
    [
        ("plan", {"kv_heads": 1}, "kv_heads is 2 on rank 0 and 1 on rank 2"),
        ("schedule", {"kv_lens": [9, 3]}, "kv_lens is [9, 4] on rank 0 and [9, 3] on rank 2"),
        ("schedule", {"send": "keys"}, "send is None on rank 0 and keys on rank 2"),
        ("run", {"window_left": 1}, "window_left is None on rank 0 and 1 on rank 2"),
        ("run", {"causal": True}, "causal is False on rank 0 and True on rank 2"),
        ("run", {"alibi": True}, "alibi is None on rank 0 and a tensor on rank 2"),
        ("run", {"v_scale": 2}, "v_scale is None on rank 0 and 2.0 on rank 2"),
    ],
)
def test_ranks_that_disagree_are_all_refused(world, call, changes, message):
    expected = (
        f"ValueError: distributed.prefill.{call}: {message}; it must be the same on every rank"
    )
    assert world(4).run(err_in_prefill, call, changes, (2,)) == [expected] * 4


def disagree_late_in_a_long_batch():
    engine = Engine(replace(SMALL, chunks=[[1] * 400]))
    lens = {"kv_lens": [1] * 400, "query_lens": [1] * 399 + [engine.rank]}
    return outcome(engine.prefill_plan.schedule, {"pages": engine.table}, lens)


def test_long_lists_are_compared_whole(world):
    first, second = world(2).run(disagree_late_in_a_long_batch)
    assert first == second
    assert "query_lens is [1, 1," in first


def err_in_decode():
    engine = Engine(SMALL)
    q, k, v = engine.begin_prefill([9, 4])
    plan = engine.decode_plan
    with pytest.raises(ValueError, match="nothing is scheduled"):
        plan.run(q, k, v)
    with pytest.raises(ValueError, match="3 requests; it may have at most max_requests=2"):
        plan.schedule(engine.table, torch.ones(3, dtype=torch.int32))
    q, k, v = engine.begin_decode()
    with pytest.raises(ValueError, match="rope is not supported across ranks"):
        plan.run(q, k, v, rope=pagewarp.Rope())
    if engine.rank == 1:
        with pytest.raises(ValueError, match=r"q has shape \[1, 4, 16\]; it must be \[tokens=2"):
            plan.run(q[:1], k, v)
    else:
        assert plan.run(q, k, v).isnan().all()
    engine.run_and_check(plan, (q, k, v))

    assert plan.schedule(engine.table[:, :0], engine.kv_lens).slots.tolist() == [-1, -1]
    assert plan.schedule(engine.table[:, :1], engine.kv_lens).slots.tolist() == [-1, -1]
    plan.run(q, k, v)
    return plan.take_status()


def refuse_a_schedule_and_go_on():
    engine = Engine(SMALL)
    engine.begin_prefill([9, 4])
    plan, arguments = engine.decode_plan, engine.begin_decode()
    if engine.rank == 1:
        with pytest.raises(TypeError, match="pages has dtype"):
            plan.schedule(engine.table.long(), engine.kv_lens + 1)
        with pytest.raises(ValueError, match="the last schedule was refused"):
            plan.run(*arguments)
    else:
        plan.schedule(engine.table, engine.kv_lens)
        assert plan.run(*arguments).isnan().all()
    engine.run_and_check(plan, engine.begin_decode())


def test_no_rank_decodes_with_the_lengths_of_an_earlier_step(world):
    world(2).run(refuse_a_schedule_and_go_on)


def test_a_refusal_in_decode_leaves_no_rank_waiting(world):
    assert world(2).run(err_in_decode) == [pagewarp.Status.BAD_KV_LENGTH] * 2


def test_a_plan_needs_a_process_group():
    with pytest.raises(RuntimeError, match=r"call torch\.distributed\.init_process_group first"):
        distributed.DecodePlan(device="cpu")


@pytest.mark.parametrize("ranks", [None, 2], ids=["plain", "torchrun"])
def test_example(ranks, request, monkeypatch):
    launcher = []
    if ranks:
        if not request.config.getoption("full") or 0 < torch.cuda.device_count() < ranks:
            pytest.skip("needs --full, and no GPU or one for each rank")
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    command = [sys.executable, *launcher, ROOT / "examples" / "context_parallel.py"]
    output = subprocess.check_output(command, text=True, timeout=300)
    assert output.count(f"{ranks or 1} ranks") == output.count("worst relative error") == 6
