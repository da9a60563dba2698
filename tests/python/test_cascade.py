"""CascadePlan against one float64 pass over each request's keys, laid end to end."""

import itertools
from dataclasses import dataclass, field

import pytest
import torch
from harness import oracle

import pagewarp
from pagewarp import Status

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
PAGE_SIZE, TABLE_WIDTH, WILD_PAGE = 16, 20, 1 << 30
FILL = 7.0

# Each level is its query_indptr, and the keys of each group.
DECODE = [([0, 9], [300]), (list(range(10)), [1, 16, 17, 40, 5, 90, 2, 33, 64])]
TREE = [
    ([0, 36, 46], [150, 37]),
    ([1, 4, 4, 36, 43], [45, 9, 0, 70]),
    ([0, 1, 4, 34, 36, 43, 46], [20, 3, 75, 2, 30, 3]),
]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@dataclass
class Cascade:
    """A batch whose groups have shuffled pages of one cache. All unused slots hold NaN."""

    levels: list
    spec: dict = field(default_factory=dict)
    rows: int = 0  # Of q; 0 means as many as the last level owns.
    pages: int = 0

    def __post_init__(self):
        self.generator = torch.Generator().manual_seed(0)
        last_indptr = self.levels[-1][0]
        self.requests = [r for r in itertools.starmap(range, itertools.pairwise(last_indptr)) if r]
        self.rows = self.rows or last_indptr[-1]
        self.spec = {
            "query_heads": 8,
            "kv_heads": 2,
            "head_dim": 64,
            "value_dim": 64,
            "dtype": BF16,
            "kv_dtype": BF16,
            "out_dtype": BF16,
            "page_size": PAGE_SIZE,
            "max_requests": max(len(lens) for _, lens in self.levels),
            "max_query_tokens": max(max(indptr) for indptr, _ in self.levels),
            "max_query_len": max(map(len, self.requests)),
            "levels": len(self.levels),
        } | self.spec
        self.q = self.draw(self.rows, 8, self.spec["head_dim"]).to(self.spec["dtype"])
        self.lay_out_cache()

    def draw(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def lay_out_cache(self):
        counts = [[-(-keys // PAGE_SIZE) for keys in lens] for _, lens in self.levels]
        self.pages = self.pages or sum(map(sum, counts)) + 2
        free = iter(torch.randperm(self.pages, generator=self.generator).tolist())
        self.page_ids = [[list(itertools.islice(free, n)) for n in level] for level in counts]
        unused = torch.ones(self.pages * PAGE_SIZE, dtype=torch.bool)
        for level, (_, lens) in enumerate(self.levels):
            for group in range(len(lens)):
                unused[self.slots(level, group)] = False
        shape = self.pages, PAGE_SIZE, self.spec["kv_heads"]
        self.k, self.v = (
            self.draw(*shape, self.spec[dim])
            .masked_fill(unused.view(*shape[:2], 1, 1), torch.nan)
            .to(self.spec["kv_dtype"])
            for dim in ("head_dim", "value_dim")
        )

    def slots(self, level, group):
        pages = torch.tensor(self.page_ids[level][group], dtype=torch.int64)
        keys = self.levels[level][1][group]
        return (PAGE_SIZE * pages[:, None] + torch.arange(PAGE_SIZE)).flatten()[:keys]

    def index(self, level):
        """Page lists and block tables take turns."""
        (indptr, lens), ids = self.levels[level], self.page_ids[level]
        if level % 2 == 0:
            table = [pages + [WILD_PAGE] * (TABLE_WIDTH - len(pages)) for pages in ids]
            return ints(indptr), pagewarp.BlockTable(ints(table), ints(lens))
        starts = ints([0, *itertools.accumulate(map(len, ids))])
        last = ints([(keys - 1) % PAGE_SIZE + 1 for keys in lens])
        return ints(indptr), pagewarp.PageLists(starts, ints([*itertools.chain(*ids)]), last)

    def exact(self, options):
        """`out` and `lse` in float64, with FILL in the rows that no request owns."""
        out = torch.full((self.rows, 8, self.spec["value_dim"]), FILL, dtype=torch.float64)
        lse = torch.full((self.rows, 8), FILL, dtype=torch.float64)
        q, k, v = (
            getattr(self, name).double() * _column(options.get(f"{name}_scale", 1))
            for name in "qkv"
        )
        out_scale = _column(options.get("out_scale", 1)).expand(out.shape)
        for rows in self.requests:
            slots = torch.cat(
                [
                    self.slots(level, group)
                    for level, (indptr, _) in enumerate(self.levels)
                    for group, (start, end) in enumerate(itertools.pairwise(indptr))
                    if start <= rows.start and rows.stop <= end
                ]
            )
            own = slice(rows.start, rows.stop)
            keys, values = k.flatten(0, 1)[slots], v.flatten(0, 1)[slots]
            real, lse[own] = oracle.attend(q[own], keys, values, **_oracle(options, own, len(keys)))
            out[own] = real / out_scale[own]
        return out, lse


def _column(scale):
    return torch.as_tensor(scale, dtype=torch.float64)[..., None]


def _oracle(options, rows, keys):
    same = ("scale", "window_left", "soft_cap", "sinks", "rope")
    translated = {name: options.get(name) for name in same}
    if (alibi := options.get("alibi")) is not None:
        translated["slopes"] = oracle.standard_slopes(8) if alibi is True else alibi
    if tree := options.get("mask"):
        queries = rows.stop - rows.start
        translated["mask"] = torch.ones(queries, keys, dtype=torch.bool)
        translated["mask"][:, -queries:] = tree.rows[rows, :queries]
    return translated | {"causal": options.get("causal", False)}


class Run:
    def __init__(self, target, batch, size="preferred"):
        self.target, self.batch = target, batch
        sizes = pagewarp.cascade_workspace_size(**batch.spec, device=target.device)
        self.workspace = target.poisoned_bytes(getattr(sizes, size))
        self.plan = pagewarp.CascadePlan(
            **batch.spec, device=target.device, workspace=self.workspace
        )

    def put(self, value):
        """Moves the tensors within an option or an index to the target."""
        if isinstance(value, tuple):
            return getattr(type(value), "_make", tuple)(map(self.put, value))
        return self.target.put(value) if torch.is_tensor(value) else value

    def indices(self):
        return [self.batch.index(level) for level in range(len(self.batch.levels))]

    def schedule(self, indices=None, **hints):
        self.plan.schedule([self.put(index) for index in indices or self.indices()], **hints)

    def tensors(self):
        batch = self.batch
        out = torch.full((batch.rows, 8, batch.spec["value_dim"]), FILL).to(batch.spec["out_dtype"])
        tensors = {"q": batch.q[: batch.rows], "k": batch.k, "v": batch.v, "out": out}
        tensors["lse"] = torch.full((batch.rows, 8), FILL)
        return {name: self.put(tensor) for name, tensor in tensors.items()}

    def check(self, status=Status.OK, **options):
        tensors = self.tensors()
        self.plan.run(**tensors, **{name: self.put(value) for name, value in options.items()})
        self.verify(tensors, options, status)

    def verify(self, tensors, options, status=Status.OK):
        assert self.plan.take_status() == status
        out, lse = self.target.get(tensors["out"]), self.target.get(tensors["lse"])
        exact_out, exact_lse = self.batch.exact(options)
        bound = oracle.BOUNDS[self.batch.spec["dtype"]]
        if self.target.device != "cpu" and self.batch.q.itemsize == 2:
            # A GPU rounds rotated operands, and keys with a scale each, to 16 bits once more.
            bound *= 3 if "rope" in options else 2 if "k_scale" in options else 1
        oracle.assert_rows_close(out, exact_out, bound)
        oracle.assert_lse_close(lse, exact_lse, bound)
        assert (out.double()[exact_lse == FILL] == FILL).all()


def check(target, batch, **options):
    run = Run(target, batch)
    run.schedule(window_left=options.get("window_left"))
    run.check(**options)


@pytest.mark.parametrize("levels", [DECODE, TREE], ids=["decode", "tree"])
@pytest.mark.parametrize("causal", [False, True])
def test_plain(target, levels, causal):
    check(target, Cascade(levels), causal=causal)


SINKS = torch.linspace(-2, 6, 8)
EVERY_SCORE_OPTION = {"soft_cap": 3.0, "alibi": True, "rope": pagewarp.Rope(500.0, 2.0)}


@pytest.mark.parametrize(
    "options",
    [
        {"window_left": 0},
        {"window_left": 50},
        {"window_left": 50, "causal": False},
        {"sinks": SINKS, "scale": 0.05},
        {"alibi": torch.linspace(0.001, 0.03, 8)},
        {"rope": pagewarp.Rope()},
        EVERY_SCORE_OPTION | {"sinks": SINKS, "window_left": 120},
    ],
    ids="+".join,
)
def test_options(target, options):
    check(target, Cascade(TREE), **{"causal": True} | options)


def test_tree_mask(target):
    batch = Cascade(TREE)
    check(target, batch, mask=pagewarp.TreeMask(batch.draw(batch.rows, 30) > 0), window_left=100)


@pytest.mark.parametrize(
    "spec",
    [
        {"kv_dtype": E4M3, "head_dim": 72, "value_dim": 40, "out_dtype": torch.float32},
        {"dtype": E4M3, "kv_dtype": E4M3, "out_dtype": E4M3},
    ],
    ids=["fp8-cache", "full-fp8"],
)
def test_types_and_scales(target, spec):
    batch = Cascade(TREE, spec)
    scales = {
        "q_scale": 1.3 ** batch.draw(batch.rows, 8),
        "k_scale": 1.3 ** batch.draw(*batch.k.shape[:3]),
        "v_scale": 1.7,
        "out_scale": 0.05 * 2 ** batch.draw(batch.rows, 8),
    }
    check(target, batch, causal=True, **scales)


def test_eight_levels_in_the_least_workspace(target):
    shared = [([0, 2 + level, 9], [17 * level, 30]) for level in range(7)]
    run = Run(target, Cascade([*shared, DECODE[1]]), "minimum")
    run.schedule()
    run.check(causal=True, window_left=150)


def test_more_groups_and_tokens_than_a_block_has_threads(target):
    lens = [1 + b % 7 for b in range(300)]
    levels = [([*range(271), 300], lens[:271]), (list(range(301)), lens[::-1])]
    check(target, Cascade(levels), causal=True, window_left=6)


@pytest.mark.parametrize("rows", [9, 30])
def test_rows_that_no_request_owns(target, rows):
    """The shared level covers them. Its first pages are before every request's window."""
    batch = Cascade([([0, 9], [300]), ([2, 3, 6], [5, 20])], rows=rows)
    run = Run(target, batch)
    indices = run.indices()
    indices[0][1].pages[0, :16] = WILD_PAGE
    run.schedule(indices)
    run.check(causal=True, window_left=30)


def test_no_state_outlives_its_schedule(target):
    run = Run(target, Cascade(DECODE))
    run.schedule()
    run.check(causal=True)
    run.batch = Cascade([([3, 5], [100]), (list(range(8)), DECODE[1][1][:7])], rows=9)
    run.schedule()
    run.check(causal=True)


def test_no_state_outlives_its_run(target):
    """With a shorter q, the last request and the last shared group no longer fit."""
    batch = Cascade([([0, 2, 6], [40, 50]), ([0, 2, 3, 6], [5, 9, 20])])
    run = Run(target, batch)
    run.schedule()
    run.check(causal=True)
    batch.rows, batch.levels[0] = 5, ([0, 2], [40, 50])
    batch.requests.pop()
    run.check(Status.BAD_QUERY_RANGE, causal=True)


def test_faults_of_every_level_are_reported(target):
    batch = Cascade([([0, 2, 3, 6], [40, 50, 60]), ([0, 2, 3, 6], [5, 9, 20])])
    run = Run(target, batch)
    indices = run.indices()
    indices[0][0][:] = ints([0, 3, 2, 6])  # The third group overlaps the first, and is dropped.
    indices[1][1].last_page_len[1] = PAGE_SIZE + 1
    run.schedule(indices)
    batch.levels[:] = ([0, 3], [40]), ([0, 2, 3, 6], [5, 0, 20])
    run.check(Status.BAD_QUERY_RANGE | Status.BAD_KV_LENGTH, causal=True)
    assert run.plan.take_status() == Status.OK


def test_an_overwritten_workspace_is_reported(target):
    run = Run(target, Cascade(DECODE))
    run.schedule()
    target.write(run.workspace, torch.zeros(run.workspace.shape, dtype=torch.uint8))
    run.batch.requests.clear()
    run.check(Status.NOT_SCHEDULED, causal=True)
    assert run.plan.take_status() == Status.OK


@pytest.mark.only("gpu")
def test_graph_follows_new_lengths(target):
    def batch(shared, own):
        return Cascade([([0, 4, 9], shared), (DECODE[1][0], own)], pages=60)

    options = {"causal": True, "window_left": 70}
    run = Run(target, batch([300, 20], [16] * 9))
    indices, tensors = [run.put(index) for index in run.indices()], run.tensors()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run.plan.schedule(indices)
        run.plan.run(**tensors, **options)
    for shared, own in (([5, 250], list(range(1, 10))), ([0, 64], [3] * 9)):
        run.batch = batch(shared, own)
        for (_, placed), (_, kv) in zip(indices, run.indices(), strict=True):
            for old, new in zip(placed, kv, strict=True):
                old.copy_(new)
        for name, tensor in run.tensors().items():
            tensors[name].copy_(tensor)
        graph.replay()
        run.verify(tensors, options)


def scheduled_on_cpu(batch):
    plan = pagewarp.CascadePlan(**batch.spec, device="cpu")
    plan.schedule([batch.index(0), batch.index(1)])
    return plan


def test_the_workspace_and_the_outputs_are_allocated():
    batch = Cascade(DECODE)
    out, lse = scheduled_on_cpu(batch).run(batch.q, batch.k, batch.v, return_lse=True)
    exact_out, exact_lse = batch.exact({})
    oracle.assert_rows_close(out, exact_out, oracle.BOUNDS[BF16])
    oracle.assert_lse_close(lse, exact_lse, 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"levels": 1}, "levels is 1; it must be from 2 to 8"),
        ({"levels": 9}, "levels is 9; it must be from 2 to 8"),
        ({"batch_invariant": True}, "batch_invariant is true"),
        ({"kv_heads": 3}, "query_heads is 8"),
        ({"workspace": torch.zeros(64)}, "workspace has 256 bytes"),
    ],
)
def test_refused_plans(changes, message):
    with pytest.raises(ValueError, match=f"^cascade.plan: {message}"):
        pagewarp.CascadePlan(**Cascade(DECODE).spec | changes, device="cpu")


def test_refused_schedules_leave_the_last_one():
    batch = Cascade(DECODE)
    plan, shared, own = scheduled_on_cpu(batch), batch.index(0), batch.index(1)
    before = plan.run(batch.q, batch.k, batch.v)
    other = (ints([0, 3]), shared[1])
    for levels, error, message in [
        ([own], ValueError, "levels has length 1; it must have the plan's 2"),
        (own[0], TypeError, "levels is of type Tensor"),
        ([other, own[1]], TypeError, r"levels\[1\] is not \(query_indptr, kv\)"),
        ([other, (own[0].long(), own[1])], TypeError, r"levels\[1\]: query_indptr has dtype int64"),
    ]:
        with pytest.raises(error, match=f"^cascade.schedule: {message}"):
            plan.schedule(levels)
    oracle.assert_same_bits(plan.run(batch.q, batch.k, batch.v), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": pagewarp.CustomMask(torch.ones(9, dtype=torch.bool))}, "custom_mask is given"),
        ({"mask": pagewarp.ItemMask(ints([1]), ints([[1]]))}, "item_mask is given"),
        ({"mask": pagewarp.BlockMask(torch.ones(1, 1, 1) > 0, 8, 8)}, "block_mask is given"),
        ({"positions": pagewarp.Positions(first_key=ints([0] * 9))}, "positions is given"),
        ({"variant": pagewarp.Variant("bool keep(Place at) { return true; }")}, "variant is given"),
        ({"out": torch.zeros(8, 8, 64, dtype=BF16)}, "out has shape"),
    ],
)
def test_refused_runs(options, message):
    batch = Cascade(DECODE)
    with pytest.raises(ValueError, match=f"^cascade.run: {message}"):
        scheduled_on_cpu(batch).run(batch.q, batch.k, batch.v, **options)


def test_run_before_schedule():
    batch = Cascade(DECODE)
    with pytest.raises(ValueError, match=r"^cascade\.run: the plan has no schedule"):
        pagewarp.CascadePlan(**batch.spec, device="cpu").run(batch.q, batch.k, batch.v)
