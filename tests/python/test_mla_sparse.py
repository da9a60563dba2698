"""Sparse MLA against float64."""

import math
import random

import pytest
import torch
from harness.mla import FORMATS, SCALE, WILD_ID, Dense, Model, Sparse, int32, poisoned, put
from harness.oracle import assert_same_bits

from pagewarp import Status
from pagewarp._mla import sparse_mla


@pytest.fixture
def forced_splits(monkeypatch):
    monkeypatch.setenv("PAGEWARP_TUNE", "mla.split=1")


@pytest.mark.parametrize("heads", [3, 16, 64, 128, 256])
def test_heads(target, heads):
    Sparse(target, 2, 70, Model(heads=heads)).check()


@pytest.mark.parametrize("cache_format", FORMATS)
def test_cache_formats(target, cache_format):
    Sparse(target, 3, 100, Model(format=cache_format, page_size=48, padded=True)).check()


@pytest.mark.parametrize("rope", ["separate", "none"])
def test_rotary_channels(target, rope):
    Sparse(target, 2, 65, Model(rope=rope, separate_q_rope=True, page_size=1)).check()


def test_float16(target):
    Sparse(target, 2, 65, Model(dtype=torch.float16)).check()


def test_scales_that_are_not_powers_of_two(target):
    Sparse(target, 2, 90, Model(format="record", power_of_two_scales=False)).check()


@pytest.mark.parametrize(
    ("tokens", "width", "heads"),
    [(1, 520, 16), (2, 300, 16), (3, 300, 5), (5, 256, 16), (1, 260, 72), (2, 100, 5)],
)
def test_splits(target, tokens, width, heads, forced_splits):
    case = Sparse(target, tokens, width, Model(heads=heads))
    for first, second in zip(case.check(), case.check(), strict=True):
        assert_same_bits(first, second)


def test_no_workspace(target, forced_splits):
    Sparse(target, 1, 260).check(size="minimum")


def test_options(target, forced_splits):
    case = Sparse(target, 3, 260, Model(heads=3))
    case.slots[1] = -1
    sinks = torch.tensor([6.0, -math.inf, -1.0])
    case.check(sinks=sinks, lse_base2=True, q_scale=0.6, out_scale=torch.tensor(3.0))


def test_entries_past_the_counts_are_not_read(target, forced_splits):
    case = Sparse(target, 6, 260)
    case.counts = int32([0, 1, -7, 64, 1 << 30, 129])
    case.slots[torch.arange(260) >= case.counts[:, None]] = WILD_ID
    case.check()


def test_whole_steps_of_empty_entries(target, forced_splits):
    case = Sparse(target, 3, 260)
    case.slots[0, :200] = case.slots[1, 10:] = case.slots[2] = -1
    case.check()


def test_no_slots(target):
    Sparse(target, 2, 0).check()


def test_no_tokens(target):
    q, out = (put(target, torch.zeros(0, 16, width).bfloat16()) for width in (576, 512))
    cache, slots = torch.zeros(1, 1, 576).bfloat16(), torch.zeros(0, 8, dtype=torch.int32)
    assert sparse_mla(q, put(target, cache), put(target, slots), scale=SCALE, out=out) is out


def test_empty_cache(target):
    case = Sparse(target, 2, 5, holes=0)
    case.cache, case.capacity = torch.zeros(0, 64, 576).bfloat16(), 0
    case.check(status=Status.BAD_PAGE_ID)


@pytest.mark.parametrize("slot", [-2, -(1 << 31), "first-past", (1 << 31) - 1])
def test_slot_outside_the_cache_is_empty(target, slot):
    case = Sparse(target, 2, 40)
    case.slots[1, 7] = case.capacity if slot == "first-past" else slot
    case.check(status=Status.BAD_PAGE_ID)


def test_a_repeated_slot_counts_each_time(target):
    case = Sparse(target, 1, 8, holes=0)
    case.slots[0, 1:5] = case.slots[0, 0]
    case.check()


@pytest.mark.parametrize("cache_format", ["16-bit", "record"])
def test_choosing_every_key_is_dense_mla(target, cache_format, monkeypatch):
    monkeypatch.setenv("PAGEWARP_TUNE", "mla.split=0")
    case = Dense(target, [(1, 100), (1, 7), (1, 128)], Model(format=cache_format))
    slots = poisoned((case.tokens, 128), torch.int32)
    for row, chosen in zip(slots, case.slots, strict=False):
        row[: len(chosen)] = chosen
    for dense, sparse in zip(case.check(), case.call(sparse_mla, slots), strict=True):
        assert_same_bits(dense[:-1], sparse[:-1])


@pytest.mark.parametrize("seed", range(4))
def test_random_calls(target, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setenv("PAGEWARP_TUNE", f"mla.split=1,mla.teams={rng.randint(2, 9)}")
    model = Model(heads=rng.randint(1, 40), page_size=rng.choice([1, 7, 64]), seed=seed)
    case = Sparse(target, rng.randint(1, 5), rng.randint(190, 400), model, holes=rng.random())
    case.counts = int32([rng.randint(0, 400) for _ in range(case.tokens)])
    case.check()


@pytest.mark.only("gpu")
@pytest.mark.parametrize(
    ("tokens", "width", "heads", "cache_format"),
    [
        (1, 2048, 128, "record"),
        (7, 2048, 64, "record"),
        (70, 1024, 128, "16-bit"),
        (300, 200, 16, "16-bit"),
    ],
)
def test_large_calls(target, tokens, width, heads, cache_format):
    Sparse(target, tokens, width, Model(heads=heads, format=cache_format)).check()
