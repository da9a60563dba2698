"""top_k against a stable sort in float64."""

import math
import random

import numpy as np
import pytest
import torch
from harness.targets import every_kernel_set

from pagewarp._top_k import top_k

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
BAD_PAGE_ID, BAD_KV_LENGTH = 1, 2
FILL = -7
INT_MAX = 2**31 - 1


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def bits(tensor):
    return tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16)


def exact_columns(row, k, ties):
    numbers = row.double().numpy()
    columns = np.arange(len(numbers))
    is_nan = np.isnan(numbers)
    keys = (columns if ties == "lower" else -columns, -np.where(is_nan, 0, numbers), is_nan)
    return torch.from_numpy(np.sort(np.lexsort(keys)[:k]))


def exact(scores, k, ties, lengths, starts):
    """The picks and their values."""
    picks = torch.full((len(scores), k), -1)
    values = torch.full((len(scores), k), -math.inf, dtype=scores.dtype)
    for i, row in enumerate(scores):
        start = 0 if starts is None else int(starts[i])
        end = len(row) if lengths is None else start + int(lengths[i])
        columns = exact_columns(row[max(start, 0) : max(end, 0)], k, ties) + max(start, 0)
        picks[i, : len(columns)] = columns - start
        bits(values)[i, : len(columns)] = bits(row)[columns]
    return picks, values


def check(target, scores, k, ties="lower", index_dtype=torch.int32, status=0, to=None, **options):
    """`to(row, pick)` gives the index that a pick becomes. Outputs have a gap after each row."""
    picks, values = exact(scores, k, ties, options.get("lengths"), options.get("starts"))
    dtypes = {"out": index_dtype, "values": scores.dtype, "raw_indices": torch.int32}
    for name, dtype in dtypes.items():
        options[name] = torch.full((len(scores), k + 1), FILL, dtype=dtype)[:, :k]
    options["status"] = ints([0])
    placed = {
        name: target.put(value) if torch.is_tensor(value) else value
        for name, value in options.items()
    }
    assert top_k(target.put(scores), k, ties=ties, **placed) is placed["out"]
    got = {name: target.get(placed[name]) for name in dtypes}
    indices = picks.tolist()
    if to is not None:
        indices = [[to(i, x) if x >= 0 else -1 for x in row] for i, row in enumerate(indices)]
    assert torch.equal(got["raw_indices"].long(), picks)
    assert torch.equal(got["out"].long(), torch.tensor(indices))
    assert torch.equal(bits(got["values"]), bits(values))
    for output in got.values():
        assert (output.as_strided((len(scores),), (k + 1,), k) == FILL).all()
    assert target.get(placed["status"]).item() == status


def hard_rows(columns, k, dtype, seed=0):
    """One row of each kind that has misled a selection."""
    generator = torch.Generator().manual_seed(seed)
    x = normal(columns, seed=seed)
    chance = torch.rand(columns, generator=generator)
    at = torch.arange(columns)
    tiny = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    specials = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, tiny, -tiny])
    rows = {
        "normal": x,
        "negative": -x.abs() - 1,
        "close together": 100 + x / 1000,
        "few values": x.round(),
        "all equal": torch.ones(columns),
        "all NaN": torch.full((columns,), math.nan),
        "rising": x.sort().values,
        "falling": x.sort(descending=True).values,
        "clustered": x + 8 * ((at - columns // 3).abs() < k // 2),
        "periodic": x + 8 * (at % 64 == 5),
        "equal neighbours": x[at // 8],
        "smooth": x.cumsum(0),
        "one finite": torch.where(at == columns // 2, x, -math.inf),
        "barely k finite": torch.where(chance < 1.1 * k / columns, x, -math.inf),
        "under k numbers": torch.where(chance < 0.7 * k / columns, x, math.nan),
        "under k positive": torch.where(chance < 0.5 * k / columns, x.abs(), x.sign() * 0),
        "mostly inf": torch.where(chance < 0.9, math.inf, x),
        "special": specials[torch.randint(8, (columns,), generator=generator)],
        "subnormal": (x * 30).round() * tiny,
    }
    width = torch.int32 if dtype == F32 else torch.int16
    limits = torch.iinfo(width)
    any_bits = torch.randint(limits.min, limits.max, (1, columns), generator=generator, dtype=width)
    return torch.cat([torch.stack(list(rows.values())).to(dtype), any_bits.view(dtype)])


@pytest.mark.parametrize(
    ("columns", "k", "dtype", "ties"),
    [
        (128, 8, F32, "lower"),
        (1001, 300, BF16, "higher"),
        (3001, 1, F16, "lower"),
        (8192, 2048, F32, "higher"),
        (20011, 700, F32, "lower"),
        (12345, 50, BF16, "lower"),
        (10007, 2048, F16, "higher"),
    ],
    ids=str,
)
def test_hard_rows(target, columns, k, dtype, ties):
    rows = hard_rows(columns, k, dtype)
    for few in rows.split(4):
        check(target, few, k, ties)
    # More rows than SMs take smaller blocks.
    check(target, rows.repeat(10 if target.oracle_device != "cpu" else 1, 1), k, ties)


@pytest.mark.parametrize(("dtype", "ties"), [(F32, "higher"), (BF16, "lower")], ids=str)
def test_hard_rows_that_blocks_share(target, dtype, ties):
    """So large a k takes a cluster for each of two rows, even on four SMs."""
    for pair in hard_rows(20011, 7000, dtype).split(2):
        check(target, pair, 7000, ties)


@pytest.mark.parametrize(("k", "dtype", "ties"), [(15000, F32, "lower"), (17900, F16, "higher")])
def test_hard_rows_with_more_picks_than_lists_hold(target, k, dtype, ties):
    """A band around the k-th score is listed: by a block, and for two rows by clusters."""
    rows = hard_rows(18011, k, dtype)
    check(target, rows.repeat(4 if target.oracle_device != "cpu" else 1, 1), k, ties)
    check(target, rows[[0, 6]], k, ties)


def test_segments_of_a_cluster_may_be_empty_or_hold_every_pick(target):
    """So few rows take eight blocks each on a GPU, and so large a k takes two on four SMs."""
    scores = normal(4, 70001).mul(50).round()
    scores[0] = scores[0].sort().values
    lengths, starts = ints([70001, 24001, 8192, 65537]), ints([0, 5, 2, 3])
    for pair in (slice(2), slice(2, 4)):
        check(target, scores[pair], 11000, "higher", lengths=lengths[pair], starts=starts[pair])
    check(target, scores[:2], 7000, lengths=ints([8193, 8190]), starts=ints([0, 2]))
    check(target, scores[2:3], 7000, lengths=ints([10]), starts=ints([1]))


@pytest.mark.only("gpu")
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(("columns", "k"), [(131072, 2048), (100352, 1), (70001, 30000)])
def test_long_hard_rows(target, columns, k, dtype):
    rows = hard_rows(columns, k, dtype)
    for batch in (*rows.split(10), rows.repeat(4, 1)):  # Clusters of eight blocks, and none.
        check(target, batch, k, "higher" if dtype == BF16 else "lower")


@pytest.mark.only("gpu")
@pytest.mark.parametrize("columns", [2**21, 2**21 + 1, 2**24 + 3])
def test_very_long_rows(target, columns):
    scores = normal(1, columns)
    out = target.put(torch.full((1, 100), FILL))
    top_k(target.put(scores), 100, out=out)
    assert torch.equal(target.get(out), scores.topk(100).indices.sort().values)


@every_kernel_set
def test_a_short_row_beside_a_long_one(target):
    check(target, normal(3, 131072), 2048, lengths=ints([4000, 131072, 2048]))


@pytest.mark.parametrize("elsewhere", [-20, -0.5, 0.5, 20])
@pytest.mark.parametrize("sampled", ["distinct", "equal"])
def test_a_sample_that_misleads(target, sampled, elsewhere):
    """The scores that the kernel samples are higher or lower than the others."""
    columns = 65536
    stretch = np.arange(512, dtype=np.uint64)
    fraction = stretch << 23 | (stretch * 0x9E3779B9 & 0xFFFFFFFF) >> 9
    sectors = torch.from_numpy((fraction * (columns // 8) >> 32).astype(np.int64))
    scores = normal(1, columns) + elsewhere
    scores.view(-1, 8)[sectors] = normal(512, 8, seed=1) if sampled == "distinct" else 0.0
    check(target, scores, 4200)
    check(target, scores, 30000)


def test_runs_of_equal_scores(target):
    """They make the sample worth less, so some of these rows take a second attempt."""
    check(target, normal(64, 8192).repeat_interleave(8, 1), 2048)


@every_kernel_set
def test_k_above_what_a_block_holds(target):
    check(target, normal(2, 30001).mul(50).round(), 20000, "higher", torch.int64)


def test_empty_and_short_rows(target):
    scores = normal(7, 8)
    scores[:, 5] = 100
    check(target, scores, 4, lengths=ints([-4, -1, 0, 1, 4, 5, -INT_MAX - 1]))
    check(target, scores, 1000)
    check(target, torch.empty(2, 0), 3)


@pytest.mark.parametrize("columns", [509, 512, 8185, 8192, 9216])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_every_alignment_reads_only_its_row(target, columns, dtype):
    starts, lengths = ints(range(8)), ints([columns - 2 * i for i in range(8)])
    at = torch.arange(columns)
    scores = normal(8, columns)
    scores[(at == starts[:, None]) | (at == (starts + lengths - 1)[:, None])] = 50
    scores[(at < starts[:, None]) | (at >= (starts + lengths)[:, None])] = math.inf
    check(target, scores.to(dtype), 20, starts=starts, lengths=lengths)


def test_rows_that_reach_outside_are_cut(target):
    scores = normal(1, 50)
    for start, length in [(0, 51), (45, 10), (-3, 20), (50, 1), (INT_MAX, INT_MAX), (-60, 5)]:
        check(target, scores, 8, status=BAD_KV_LENGTH, starts=ints([start]), lengths=ints([length]))
    check(target, scores, 8, status=BAD_KV_LENGTH, starts=ints([-2]))
    check(target, scores, 8, starts=ints([47]))
    check(target, scores, 8, starts=ints([99]), lengths=ints([0]))


def slot_in(table, page_size, rows, starts, limit=INT_MAX):
    pages = table.tolist()

    def slot(i, pick):
        row, entry = rows[i], starts[i] + pick // page_size
        if not (0 <= row < len(pages) and 0 <= entry < len(pages[row])) or pages[row][entry] < 0:
            return -1
        found = pages[row][entry] * page_size + pick % page_size
        return found if found <= limit else -1

    return slot


@pytest.mark.parametrize("page_size", [1, 3, 64])
def test_page_table(target, page_size):
    scores, lengths = normal(3, 9000), ints([9000, 70, 3000])
    table = torch.randperm(3 * 9010, dtype=torch.int32).view(3, -1)[:, :9005]
    options = {"lengths": lengths, "page_table": table, "page_size": page_size}
    check(target, scores, 100, to=slot_in(table, page_size, range(3), [0] * 3), **options)
    rows, starts = [2, 2, 0], [5, 0, 1]
    options |= {"table_rows": ints(rows), "table_starts": ints(starts)}
    check(target, scores, 100, to=slot_in(table, page_size, rows, starts), **options)


@pytest.mark.parametrize(
    ("row", "start", "page"),
    [(2, 0, 1), (-1, 0, 1), (0, 1, 1), (0, -1, 1), (0, INT_MAX, 1), (0, 0, -1), (0, 0, INT_MAX)],
)
def test_a_pick_with_no_slot(target, row, start, page):
    table = ints([[3, page, 2, 0], [7, 6, 5, 4]])
    options = {"page_table": table, "table_rows": ints([row]), "table_starts": ints([start])}
    to = slot_in(table, 4, [row], [start])
    check(target, normal(1, 16), 13, status=BAD_PAGE_ID, to=to, page_size=4, **options)


def test_slots_and_offsets_past_int32(target):
    table, scores = ints([[INT_MAX] * 4]), normal(1, 16)
    to = slot_in(table, 4, [0], [0], math.inf)
    check(target, scores, 5, index_dtype=torch.int64, to=to, page_table=table, page_size=4)
    offsets = ints([INT_MAX])
    check(target, scores, 5, index_dtype=torch.int64, to=lambda _, x: x + INT_MAX, offsets=offsets)


@pytest.mark.parametrize("seed", range(12))
def test_random_calls(target, seed):
    draw = random.Random(seed)
    columns = int(2 ** draw.uniform(3, 15.5))
    k = int(2 ** draw.uniform(0, math.log2(columns) + 0.3))
    rows = hard_rows(columns + 3, k, draw.choice([F32, F16, BF16]), seed)
    scores = rows[draw.sample(range(len(rows)), 4)][:, draw.randrange(4) :][:, :columns]
    starts = [draw.randrange(columns // 4) for _ in scores]
    lengths = [draw.randint(columns // 4, columns - start) for start in starts]
    offsets = [draw.randrange(10**6) for _ in scores]
    options = {"starts": ints(starts), "lengths": ints(lengths), "offsets": ints(offsets)}
    ties, index_dtype = draw.choice(["lower", "higher"]), draw.choice([torch.int32, torch.int64])
    check(target, scores, k, ties, index_dtype, to=lambda i, x: x + offsets[i], **options)


@pytest.mark.only("gpu")
def test_two_streams_agree_with_one(target):
    inputs = [target.put(normal(64, 131072, seed=seed)) for seed in range(2)]
    alone = [top_k(scores, 2048) for scores in inputs]
    for scores, picks in zip(inputs, alone, strict=True):
        assert torch.equal(
            scores.gather(1, picks.long()).sort().values.flip(1), scores.topk(2048)[0]
        )
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    for _ in range(50):
        for stream, scores in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                results.append(top_k(scores, 2048))
    torch.cuda.synchronize()
    assert all(torch.equal(result, alone[i % 2]) for i, result in enumerate(results))


def test_out_is_allocated_like_scores():
    scores = [[1.0, 5.0, 3.0, 4.0]]
    assert torch.equal(top_k(torch.tensor(scores), 2), ints([[1, 3]]))
    array = np.array(scores, np.float16)
    array.flags.writeable = False
    picks = top_k(array, np.int64(2))
    assert (picks.dtype, picks.tolist()) == (np.int32, [[1, 3]])
    assert top_k(torch.empty(0, 9), 2).shape == (0, 2)


SCORES, OUT, PER_ROW = torch.zeros(2, 8), torch.zeros(2, 3, dtype=torch.int32), ints([0, 0])
TABLE = torch.zeros(2, 8, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": 0}, ValueError, "k is 0"),
        ({"k": 0, "out": OUT}, ValueError, "k is 0"),
        ({"k": 2**40}, ValueError, "k is 1099511627776"),
        ({"k": 2.0}, TypeError, "k is of type float"),
        ({"scores": [[1.0]]}, TypeError, "scores is of type list"),
        ({"scores": SCORES[0]}, ValueError, r"scores has shape \[8\]"),
        ({"scores": SCORES.double()}, TypeError, "scores has dtype float64"),
        ({"scores": SCORES[:, ::2]}, ValueError, "scores has .* stride 1"),
        ({"scores": torch.zeros(1, 1).expand(1, 2**28 + 1)}, ValueError, "column count of scores"),
        ({"out": OUT[:, :2]}, ValueError, r"out has shape \[2, 2\].*3"),
        ({"out": OUT.float()}, TypeError, "out has dtype float32"),
        ({"out": OUT[:1].expand(2, 3)}, ValueError, "out has .* must not overlap"),
        ({"out": OUT, "raw_indices": OUT}, ValueError, "out.*raw_indices"),
        ({"values": SCORES[:, :3]}, ValueError, "values.*scores"),
        ({"values": OUT.half()}, TypeError, "values has dtype float16"),
        ({"values": np.broadcast_to(np.zeros((2, 3), "f"), (2, 3))}, ValueError, "read-only"),
        ({"lengths": PER_ROW[:1]}, ValueError, "lengths has shape"),
        ({"starts": PER_ROW.long()}, TypeError, "starts has dtype int64"),
        ({"ties": "any"}, ValueError, "ties is 'any'"),
        ({"page_table": TABLE, "offsets": PER_ROW}, ValueError, "both given"),
        ({"page_table": TABLE, "page_size": 0}, ValueError, "page_size is 0"),
        ({"page_table": TABLE[:1]}, ValueError, "row count of page_table"),
        ({"table_rows": PER_ROW}, ValueError, "need a page_table"),
        ({"status": PER_ROW}, ValueError, "status has shape"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=f"top_k: .*{message}"):
        top_k(**{"scores": SCORES, "k": 3} | changes)
