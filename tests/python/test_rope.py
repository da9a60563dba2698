"""apply_rope against float64, and its append against append_kv."""

import math
import random

import pytest
import torch
from harness.cache_writes import as_bytes, poisoned, some_slots
from harness.layers import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    assert_gaps_poisoned,
    assert_rounded,
    gapped,
    normal,
)
from harness.rope import SLACK, exact_angles, rotated, table_of

from pagewarp._kv_cache import append_kv
from pagewarp._options import Rope
from pagewarp._rope import RopeCache, RopeRamp, apply_rope

BAD_PAGE_ID, BAD_POSITION = 1, 32
POSITIONS = torch.tensor([0, 1, 77, 8191, 131071, 2**20 + 3, -5])


def put_all(target, keywords):
    return {
        name: target.put(value) if torch.is_tensor(value) else value
        for name, value in keywords.items()
    }


def check(target, q, k, cos_sin_exact, in_place=False, out_dtype=None, gap=8, **keywords):
    """Returns the status."""
    inputs = [target.put(q), target.put(k)]
    outs = (
        inputs
        if in_place
        else [target.put(gapped(*x.shape, dtype=out_dtype or q.dtype, gap=gap)) for x in (q, k)]
    )
    status = target.put(torch.zeros(1, dtype=torch.int32))
    apply_rope(*inputs, q_out=outs[0], k_out=outs[1], status=status, **put_all(target, keywords))
    for x, out, name in zip((q, k), outs, ("q_out_scale", "k_out_scale"), strict=True):
        scale = float(keywords.get(name, 1))
        exact = rotated(x, cos_sin_exact, keywords.get("interleaved", False))
        assert_rounded(target.get(out), exact / scale, SLACK / scale)
        assert_gaps_poisoned(target.get(out))
    return int(target.get(status))


def queries_and_keys(tokens, dim, dtype=BF16, gap=8):
    return normal(tokens, 5, dim, dtype=dtype, gap=gap), normal(tokens, 2, dim, dtype=dtype, seed=1)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "rotary_dim"), [(128, 128), (88, 32), (45, 22), (1024, 512)])
def test_computed_frequencies_in_place(target, dim, rotary_dim, interleaved):
    q, k = queries_and_keys(len(POSITIONS), dim)
    options = {"rotary_dim": rotary_dim, "interleaved": interleaved, "in_place": True}
    for rope, ramp in ((None, None), (Rope(5e5, 8), None), (Rope(5e5, 8), RopeRamp())):
        exact = exact_angles(POSITIONS, rotary_dim, rope, ramp)
        assert check(target, q, k, exact, positions=POSITIONS, rope=rope, ramp=ramp, **options) == 0


@pytest.mark.parametrize(("dim", "gap"), [(72, 8), (80, 8), (100, 2), (90, 8)])
def test_heads_that_share_warps_unevenly(target, dim, gap):
    """There are more rows than a block takes."""
    positions = torch.arange(13)
    q, k = queries_and_keys(13, dim, gap=gap)
    check(target, q, k, exact_angles(positions, dim), positions=positions, in_place=True)
    table = table_of(13, dim).float()
    check(target, q, k, table, positions=positions, cos_sin=table, out_dtype=E4M3)


def test_the_largest_int32_position_is_exact_in_float32(target):
    positions = torch.tensor([2**31 - 1, 2**24 + 1], dtype=torch.int32)
    check(target, *queries_and_keys(2, 64, F32), exact_angles(positions, 64), positions=positions)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_positions_from_requests_with_empty_ones_and_padding(target, dtype):
    indptr = torch.tensor([1, 1, 4, 4, 4, 5, 8, 8], dtype=dtype)
    offsets = torch.tensor([9, 100, 9, 9, 70000, 5, 9], dtype=dtype)
    exact = exact_angles(torch.tensor([0, 100, 101, 102, 70000, 5, 6, 7, 0]), 128)
    q, k = queries_and_keys(9, 128)
    check(target, q, k, exact, indptr=indptr, offsets=offsets)
    check(target, q, k, exact_angles(torch.zeros(9), 128), indptr=indptr[:1], offsets=offsets[:0])


def test_a_wild_indptr_stays_in_bounds(target):
    indptr = torch.tensor([2**63 - 1, -(2**63), 2**40, -1, 3])
    offsets = torch.tensor([-(2**63), 2**63 - 1, 2**62, -7])
    table = table_of(4, 64)[3:].expand(4, 64)
    q, k = queries_and_keys(6, 64)
    assert (
        check(target, q, k, table[:1], cos_sin=table, indptr=indptr, offsets=offsets)
        == BAD_POSITION
    )


@pytest.mark.parametrize(("table_dtype", "interleaved"), [(F32, False), (BF16, True)])
def test_a_table_bounds_and_flags_positions(target, table_dtype, interleaved):
    table = table_of(50, 64).to(table_dtype)
    q, k = queries_and_keys(3, 192)
    for middle, status in (
        (49, 0),
        (50, BAD_POSITION),
        (-1, BAD_POSITION),
        (2**32 + 1, BAD_POSITION),
    ):
        positions = torch.tensor([3, middle, 0])
        exact = table[positions.clamp(0, 49)]
        keywords = {"positions": positions, "cos_sin": table, "interleaved": interleaved}
        assert check(target, q, k, exact, **keywords) == status


@pytest.mark.parametrize("seed", range(6))
def test_random_calls(target, seed):
    draw = random.Random(seed)
    dim = draw.choice([draw.randint(2, 200), 16 * draw.randint(1, 32)])
    rotary_dim = draw.choice([dim // 2 * 2, 2 * draw.randint(1, dim // 2)])
    tokens, dtype = draw.randint(1, 20), draw.choice([F16, BF16, F32])
    positions = torch.tensor([draw.randrange(40) for _ in range(2 * tokens)]).int()[::2]
    keywords = {
        "positions": positions,
        "rotary_dim": rotary_dim,
        "interleaved": draw.random() < 0.5,
    }
    if draw.random() < 0.5:
        keywords["cos_sin"] = table_of(40, rotary_dim)
    if seed % 2:
        keywords |= {
            "out_dtype": draw.choice([E4M3, E5M2]),
            "q_out_scale": 0.005,
            "k_out_scale": torch.tensor(3.0),
        }
    q, k = queries_and_keys(tokens, dim, dtype, draw.choice([8, 8, 1]))
    check(target, q, k, exact_angles(positions, rotary_dim), gap=draw.choice([8, 8, 5]), **keywords)


def test_queries_alone_and_no_tokens(target):
    q = normal(len(POSITIONS), 3, 128)
    placed = target.put(q)
    apply_rope(placed, None, target.put(POSITIONS), q_out=placed)
    assert_rounded(target.get(placed), rotated(q, exact_angles(POSITIONS, 128)), SLACK)
    check(
        target,
        *(x[:0] for x in queries_and_keys(1, 128)),
        table_of(0, 128),
        positions=POSITIONS[:0],
    )


@pytest.mark.parametrize(
    ("cache_dtype", "scaling", "layout", "dims"),
    [
        (BF16, None, "NHD", (128, 128, 128)),
        (E4M3, "given", "HND", (192, 64, 128)),
        (E4M3, "computed", "NHD", (128, 64, 256)),
        (E5M2, "computed", "HND", (72, 20, 8)),
    ],
)
def test_appending_gives_the_bytes_of_append_kv(target, cache_dtype, scaling, layout, dims):
    tokens, (dim, rotary_dim, value_dim) = 21, dims
    q, k = queries_and_keys(tokens, dim)
    v, slots = target.put(normal(tokens, 2, value_dim, seed=2)), some_slots(tokens, 32)
    slots[3], slots[20] = -1, 32
    rows = (8, 4, 2) if layout == "NHD" else (8, 2, 4)
    common = {"positions": target.put(torch.arange(tokens) * 999), "rotary_dim": rotary_dim}

    def new_cache():
        caches = [target.put(poisoned(*rows, size, dtype=cache_dtype)) for size in (dim, value_dim)]
        scales = {
            None: [],
            "given": [torch.tensor([0.01, 0.3]), torch.tensor(0.02)],
            "computed": [poisoned(*rows, dtype=F32)] * 2,
        }[scaling]
        scales = [target.put(scale) for scale in scales]
        cache = RopeCache(
            v, *caches, target.put(slots), layout, *scales, compute_scales=scaling == "computed"
        )
        return cache, [*caches, *scales]

    def contents(tensors):
        return torch.cat([as_bytes(target.get(tensor).flatten()) for tensor in tensors])

    for keeps_keys in (True, False):
        (fused, got), (apart, wanted) = new_cache(), new_cache()
        q_out, k_out, status = target.put(q), target.put(k), target.put(torch.zeros(1).int())
        apply_rope(
            q_out,
            k_out,
            q_out=q_out,
            k_out=k_out if keeps_keys else None,
            cache=fused,
            status=status,
            **common,
        )
        assert int(target.get(status)) == BAD_PAGE_ID
        exact = exact_angles(torch.arange(tokens) * 999, rotary_dim)
        assert_rounded(target.get(q_out), rotated(q, exact), SLACK)
        if not keeps_keys:
            assert torch.equal(target.get(k_out), k)
            apply_rope(k_out, q_out=k_out, **common)
        assert_rounded(target.get(k_out), rotated(k, exact), SLACK)
        append_kv(k_out, **apart._asdict())
        assert torch.equal(contents(got), contents(wanted))


@pytest.mark.only("gpu")
def test_offsets_past_32_bits(target):
    tokens, last = 2**17 + 2, normal(2, 128, 128)
    q = torch.zeros(tokens, 128, 128, dtype=BF16, device=target.device)
    q[-2:] = last.to(target.device)
    apply_rope(q, None, torch.arange(tokens, device=target.device), q_out=q)
    assert_rounded(q[-2:].cpu(), rotated(last, exact_angles(torch.arange(tokens)[-2:], 128)), SLACK)


(Q, K), AT, TABLE = queries_and_keys(4, 64), torch.arange(4), table_of(9, 64)
CACHE = RopeCache(
    K.clone(), torch.zeros(8, 2, 64, dtype=BF16), torch.zeros(8, 2, 64, dtype=BF16), AT
)
REFUSALS = {
    r"q has shape \[5, 64\]": {"q": Q[0]},
    "q has dtype float64": {"q": Q.double()},
    "head_dim is 1026": {"q": normal(4, 1, 1026)},
    r"k has shape \[3, 2, 64\]": {"k": K[1:]},
    "k has dtype float16": {"k": K.half()},
    "q_out has dtype float32": {"q_out": Q.float()},
    "q_out starts at the same address as q": {"q_out": Q.as_strided(Q.shape, (320, 64, 1))},
    "q_out starts at the same address as k": {"k": Q, "q_out": Q},
    "q_out_scale is given, but q_out has dtype bfloat16": {"q_out_scale": 2},
    "positions is not given": {"positions": None},
    r"positions has shape \[3\]": {"positions": AT[1:]},
    "positions has dtype float32": {"positions": AT.float()},
    "positions is given with indptr": {"indptr": AT, "offsets": AT[1:]},
    r"indptr has shape \[4\]": {"positions": None, "indptr": AT, "offsets": AT},
    "offsets is not given": {"positions": None, "indptr": AT},
    "rotary_dim is 33": {"rotary_dim": 33},
    "rotary_dim is 66": {"rotary_dim": 66},
    "rotary_dim is 576; it must be even, and from 2 to 512": {"q": normal(4, 1, 576), "k": None},
    r"cos_sin has shape \[9, 64\]": {"cos_sin": TABLE, "rotary_dim": 32},
    "cos_sin has dtype float16": {"cos_sin": TABLE.half()},
    "the row count of cos_sin is 0": {"cos_sin": TABLE[:0]},
    "cos_sin is given with rope": {"cos_sin": TABLE, "rope": Rope(5e5)},
    "rope.theta is nan": {"rope": Rope(math.nan)},
    "rope.scale is 0": {"rope": Rope(scale=0)},
    "rope is of type float": {"rope": 1e4},
    "ramp.high is 0.5": {"ramp": RopeRamp(high=0.5)},
    "cache is of type tuple": {"cache": tuple(CACHE)},
    "k is not given": {"k": None, "cache": CACHE},
    r"slots has shape \[3\]": {"cache": CACHE._replace(slots=AT[1:])},
    "status has dtype int64": {"status": AT[:1]},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=f"apply_rope: {message}"):
        apply_rope(**{"q": Q, "k": K, "positions": AT} | REFUSALS[message])
