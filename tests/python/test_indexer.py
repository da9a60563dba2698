"""The indexer's logits and schedule against float64."""

import random
from dataclasses import replace

import pytest
import torch
from harness.indexer import Format, ints, paged, ragged
from harness.targets import every_kernel_set

from pagewarp import Status
from pagewarp._indexer import indexer_logits, indexer_schedule, indexer_schedule_rows

FP8, FP4 = Format(), Format(fp4=True)
FP8_32, FP4_32 = Format(heads=32), Format(fp4=True, heads=32)
both_formats = pytest.mark.parametrize("form", [FP8, FP4], ids=["fp8", "fp4"])


def logits_of(target, inputs, columns=None, dtype=torch.float32, fill=False, status=0):
    """Rows of the output are apart, and what lies between them must stay as it was."""
    if columns is None:
        columns = max(0, *(end for _, end in inputs.spans)) + 3
    padded = torch.full((len(inputs.spans), columns + 1), torch.nan, dtype=dtype)
    out, flags = target.put(padded[:, :columns]), target.put(ints([0]))
    indexer_logits(**inputs.arguments(target), out=out, fill=fill, status=flags)
    result = target.get(out)
    assert result.as_strided(padded.shape, padded.stride())[:, -1].isnan().all()
    assert target.get(flags).item() == status
    return result


def check(target, inputs, fill=False, **options):
    inputs.check(logits_of(target, inputs, fill=fill, **options), fill)


def schedule_of(target, lengths, rows=None):
    out = target.put(torch.full((rows or indexer_schedule_rows(device=target.device), 2), -7).int())
    return target.get(indexer_schedule(target.put(lengths), out=out))


@both_formats
@pytest.mark.parametrize("page_size", [32, 64, 128])
def test_paged(target, form, page_size):
    check(target, paged([1, 700, 0, 128, -5, 33], form, page_size=page_size))


@pytest.mark.parametrize(("form", "tokens"), [(FP8, 2), (FP8_32, 3), (FP4_32, 2), (FP8, 7)])
def test_several_tokens(target, form, tokens):
    check(target, paged([130, 1, 290, 0], form, tokens=tokens))


@every_kernel_set
def test_more_tokens_than_shared_memory_may_hold(target):
    check(target, paged([530, 3], FP4, tokens=8))


@pytest.mark.parametrize("tokens", [1, 2])
def test_room_for_more_logits_than_l2_keeps(target, tokens):
    """That makes them stream, however few there are."""
    inputs = paged([1, 14000, 0, 1290], FP8, tokens=tokens)
    pages = torch.nn.functional.pad(inputs.keys.pages, (0, 2**14 // tokens), value=-1)
    out = logits_of(target, inputs.with_keys(pages=pages), 2**20 // tokens)
    inputs.check(out[:, :14003])
    assert out[:, 14003:].isnan().all()


def test_a_length_for_each_row(target):
    check(target, paged([[300, 5], [0, 129], [-1, 0], [64, 64]], FP8), fill=True)


def test_interleaved_scales(target):
    check(target, paged([300, 77], FP4, page_size=128, interleaved=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_outputs(target, dtype):
    check(target, paged([200, 31], FP8), dtype=dtype, fill=True, columns=4200)


@pytest.mark.parametrize(
    ("keys", "queries"),
    [((0, 8), (240, 250)), ((240, 252), (0, 8)), ((90, 160), (100, 140)), ((127, 130), (0, 200))],
)
def test_fp4_takes_any_scales(target, keys, queries):
    check(target, paged([200], replace(FP4, key_exponents=keys, query_exponents=queries)))


def test_fp4_is_exact(target):
    """Every term is a multiple of 1/4, and no sum needs more than 24 bits."""
    inputs = paged([200], replace(FP4, key_exponents=(127, 130), query_exponents=(127, 130)))
    inputs.weights = inputs.weights.sign()
    assert torch.equal(logits_of(target, inputs, 200).double(), inputs.exact(200)[0])


@pytest.mark.parametrize(
    ("heads", "tokens", "keys", "queries"),
    [(64, 1, 124, 124), (32, 2, 97, 97), (64, 1, 154, 154), (64, 8, 97, 154)],
)
def test_fp4_has_the_same_bits_as_integers_and_as_floats(target, heads, tokens, keys, queries):
    """Scales within a factor of 8 fit integers. One wide key takes its neighbours to floats."""
    form = Format(True, heads, (keys, keys + 4), (queries, queries + 4))
    inputs = paged([300], form, tokens=tokens)
    as_integers = logits_of(target, inputs, 300)
    inputs.check(as_integers)
    for page in inputs.keys.pages[0, :3:2]:
        inputs.keys.cache[page].view(-1)[64 * 64] -= 8
    changed = (logits_of(target, inputs, 300) != as_integers) & ~as_integers.isnan()
    assert changed.any(0).nonzero().flatten().tolist() == [0, 128]


@pytest.mark.parametrize(
    ("weight", "keys", "queries"), [(2.0**-120, 154, 100), (2.0**110, 97, 150)]
)
def test_fp4_takes_weights_too_extreme_for_integers(target, weight, keys, queries):
    inputs = paged([40], Format(True, 64, (keys, keys + 2), (queries, queries + 2)))
    inputs.weights *= weight
    check(target, inputs)


def test_fp4_integers_with_ragged_keys(target):
    form = Format(True, 64, (124, 128), (124, 128))
    check(target, ragged([(0, 300), (130, 131), (7, 7), (250, 317), (3, 9)], 317, form))


def test_a_nan_scale_spoils_only_its_key(target):
    inputs = paged([40], FP4)
    inputs.keys.cache[inputs.keys.pages[0, 0]].view(-1)[64 * 64 + 4 * 9 + 2] = 255
    assert logits_of(target, inputs, 40).isnan().nonzero().tolist() == [[0, 9]]


@both_formats
def test_ragged(target, form):
    spans = [(0, 1), (0, 300), (130, 131), (7, 7), (500, 2), (250, 517), (516, 517), (0, 0), (3, 9)]
    check(target, ragged(spans, 517, form), fill=True)
    check(target, ragged([(200, 201 + row) for row in range(6)], 206, form))


def test_strided_inputs(target):
    def spread(tensor, axis):
        return tensor.repeat_interleave(2, axis)[(slice(None),) * axis + (slice(None, None, 2),)]

    for inputs in (paged([150, 70], FP4), ragged([(0, 90), (5, 140)], 140, FP4)):
        inputs.q, inputs.q_scales = spread(inputs.q, 1), spread(inputs.q_scales, 0)
        inputs.weights = inputs.weights.T.contiguous().T
        keys = inputs.keys
        if hasattr(keys, "k"):
            check(target, inputs.with_keys(k=spread(keys.k, 0)))
        else:
            strided = {"pages": spread(keys.pages, 1), "lengths": spread(keys.lengths, 0)}
            check(target, inputs.with_keys(cache=keys.cache[:, :, None], **strided))


def test_a_warp_takes_more_page_ids_than_it_fetches_at_once(target):
    """A schedule can leave all the work to the few blocks of one share."""
    inputs = paged([14000] + [0] * 128, FP8, page_size=32)
    check(target, inputs.with_keys(schedule=torch.zeros(9, 2).int()))


def many_requests(seed=0):
    """Enough for the schedule to be used."""
    draw = random.Random(seed)
    return paged([draw.choice([0] * 25 + [1, 128, 300]) for _ in range(300)] + [900], FP8)


@pytest.mark.parametrize("rows", [None, 2, 40])
def test_a_schedule_changes_no_bit(target, rows):
    inputs = many_requests()
    plain = logits_of(target, inputs, fill=True)
    inputs.check(plain, fill=True)
    scheduled = inputs.with_keys(schedule=schedule_of(target, inputs.keys.lengths, rows))
    assert torch.equal(logits_of(target, scheduled, fill=True), plain)


def test_any_schedule_is_right(target):
    inputs = many_requests()
    stale = schedule_of(target, many_requests(1).keys.lengths[:200] // 2)
    wild = ints([[9, 9], [2**31 - 1, 5], [300, 3], [300, -(2**31)], [-4, 2**31 - 1], [0, 0]])
    for schedule in (stale, wild):
        check(target, inputs.with_keys(schedule=schedule))


@pytest.mark.parametrize("gap", [0, 1, 2])
def test_an_empty_request_anywhere(target, gap):
    lengths = [128, 1024]
    lengths.insert(gap, 0)
    check(target, paged(lengths, FP8))


def test_no_keys_and_no_rows(target):
    check(target, paged([0] * 32, FP8), fill=True)
    check(target, paged([0] * 32, FP8), columns=0)
    check(target, ragged([(0, 0)], 0, FP8), fill=True)
    check(target, paged([], FP8), columns=5)


@pytest.mark.parametrize(
    ("requests", "longest"),
    [(0, 0), (32, 0), (1, 131072), (3, 200), (2048, 9000), (16384, 2**31 - 1)],
)
def test_the_schedule_is_even(target, requests, longest):
    generator = torch.Generator().manual_seed(requests)
    lengths = torch.randint(-longest // 4, longest + 1, (requests, 2), generator=generator).int()
    groups, steps = schedule_of(target, lengths, 133).long().T
    own = (lengths.long().amax(1).clamp(0, 2**27) + 127) // 128
    before = torch.cat([own.new_zeros(1), (own + 2 * (own > 0)).cumsum(0)])
    assert (steps < torch.cat([own, own.new_ones(1)])[groups]).all()
    places = before[groups] + steps + 2 * (steps > 0)
    assert (places[0], groups[-1]) == (0, requests)
    assert (places.diff() >= 0).all()
    assert places.diff().max() <= before[-1] / 132 + 3


@both_formats
@pytest.mark.parametrize("bad", [-1, 7, 2**31 - 1])
def test_a_page_outside_the_cache_reads_as_zeros(target, form, bad):
    inputs = paged([200, 100], form)
    inputs.keys.pages[0, 1] = bad
    inputs.key_values[0][64:128] = 0
    check(target, inputs, status=Status.BAD_PAGE_ID)


def test_keys_that_do_not_exist_are_left_out(target):
    inputs, cut = paged([128, 60], FP8), Status.BAD_KV_LENGTH
    check(target, inputs, columns=100, status=cut)
    for length in (129, 2**31 - 1):
        check(target, inputs.with_keys(lengths=ints([length, 60])), fill=True, status=cut)
    for span in ((-3, 50), (20, 101), (-(2**31), 2**31 - 1), (200, 300)):
        check(target, ragged([span, (0, 100)], 100, FP8), columns=120, fill=True, status=cut)


@pytest.mark.parametrize("seed", range(6))
def test_random_batches(target, seed):
    draw = random.Random(seed)
    form, tokens = draw.choice([(FP8, 1), (FP8, 2), (FP8_32, 4), (FP4, 1), (FP4_32, 2)])
    lengths = [draw.randint(-2, draw.choice([3, 130, 600])) for _ in range(draw.randint(1, 7))]
    inputs = paged(lengths, form, tokens=tokens, page_size=draw.choice([32, 64, 128]), seed=seed)
    check(target, inputs, fill=draw.random() < 0.5)
    spans = [(draw.randint(0, 300), draw.randint(0, 400)) for _ in range(draw.randint(1, 10))]
    check(target, ragged(spans, 400, replace(form, heads=64), seed=seed), fill=draw.random() < 0.5)


@pytest.mark.only("gpu")
@both_formats
def test_large_batches(target, form):
    draw = random.Random(0)
    check(target, paged([draw.randint(0, 200) for _ in range(1100)] + [30000], form))
    check(target, ragged([(row // 1000 * 300, row // 4) for row in range(5000)], 1250, form))


@pytest.mark.only("gpu")
def test_offsets_beyond_32_bits(target):
    inputs = paged([64], FP8)
    arguments, far = inputs.arguments(target), 2**32 // (64 * 132) + 9
    keys = arguments["keys"]
    cache = torch.empty(far + 1, 64, 132, dtype=torch.uint8, device=target.device)
    cache[far] = keys.cache[keys.pages[0, 0]]
    arguments["keys"] = keys._replace(cache=cache, pages=torch.full_like(keys.pages, far))
    inputs.check(indexer_logits(**arguments).cpu())


@pytest.mark.only("gpu")
def test_a_graph_follows_its_lengths(target):
    inputs = paged([257] * 200, FP8)
    arguments = inputs.arguments(target)
    lengths = arguments["keys"].lengths.fill_(256)
    arguments["keys"] = arguments["keys"]._replace(schedule=indexer_schedule(lengths))
    out = indexer_logits(**arguments, fill=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        indexer_logits(**arguments, out=out, fill=True)
    lengths.fill_(257)
    out.fill_(torch.nan)
    graph.replay()
    inputs.check(out.cpu(), fill=True)
