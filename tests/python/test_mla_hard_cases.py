"""MLA on the inputs that strain a kernel's shortcuts: odd strides, short tasks, rising scores."""

import pytest
import torch
from harness.mla import FP8, GROUP, LATENT, Dense, Model, Sparse, poisoned
from harness.oracle import bits

from pagewarp import Status


@pytest.fixture
def one_team(monkeypatch):
    monkeypatch.setenv("PAGEWARP_TUNE", "mla.teams=1")


def restrided(tensor, page_stride, slot_stride, offset=0):
    """A copy in poisoned memory. The strides and the offset count bytes."""
    pages, slots, width = tensor.shape
    size = tensor.itemsize
    end = offset + (pages - 1) * page_stride + (slots - 1) * slot_stride + width * size
    memory = poisoned((end // size,), tensor.dtype)
    strides = page_stride // size, slot_stride // size, 1
    moved = memory.as_strided(tensor.shape, strides, offset // size)
    bits(moved).copy_(bits(tensor))
    return moved


@pytest.mark.parametrize(
    ("cache_format", "part"),
    [("16-bit", "rows"), ("16-bit", "rope"), ("fp8-groups", "latent_scale")],
)
@pytest.mark.parametrize("order", ["padded-pages", "slots-first"])
def test_one_part_has_other_strides(target, cache_format, part, order):
    """The parts are otherwise spaced alike, so that one product would locate them all."""
    model = Model(heads=2, format=cache_format, rope="separate")
    for case in Dense(target, [(2, 140)], model), Sparse(target, 1, 70, model):
        parts = case.cache._asdict()
        pages, row = len(case.cache.rows), 1024
        odd = (64 * row + 48, row) if order == "padded-pages" else (row, pages * row)
        for name, tensor in parts.items():
            if isinstance(tensor, torch.Tensor) and tensor.ndim == 3:
                strides = odd if name == part else (64 * row, row)
                parts[name] = restrided(tensor, *strides)
        case.cache = type(case.cache)(**parts)
        case.check()


@pytest.mark.parametrize("shape", [(1, 64), (4, 1), (1, 1)], ids=["pages", "slots", "both"])
@pytest.mark.parametrize("cache_format", ["16-bit", "record"])
def test_broadcast_cache(target, shape, cache_format):
    model = Model(heads=2, format=cache_format)
    generator = torch.Generator().manual_seed(1)
    for case in Dense(target, [(1, 128)], model), Sparse(target, 1, 70, model):
        cache, exact = model.cache(4, torch.arange(4 * 64), generator)
        kept = slice(shape[0]), slice(shape[1])
        case.cache = cache.rows[kept].expand(4, 64, -1)
        case.exact_keys = exact.unflatten(0, (4, 64))[kept].expand(4, 64, -1).flatten(0, 1)
        case.check()


def test_a_cache_of_one_page(target):
    model = Model(heads=2, page_size=192)
    case = Dense(target, [(1, 150)], model)
    page = case.page_ids[0][0]
    case.cache, case.page_ids = case.cache.rows[page : page + 1], [[0]]
    case.check()


@pytest.mark.parametrize("page", [-1, 1 << 30])
def test_a_whole_step_on_a_bad_page_is_zeros(target, page):
    case = Dense(target, [(1, 130)], Model(heads=2))
    case.page_ids[0][1] = page
    case.exact_keys[case.slots[0][64:128]] = 0
    case.check(status=Status.BAD_PAGE_ID)


@pytest.mark.parametrize("offset", [0, 112])
def test_fp8_rows_at_every_offset_in_a_line(target, offset):
    """The first and the last row of the memory are both read."""
    model = Model(heads=2, format="fp8", rope="none", page_size=1)
    case = Sparse(target, 1, 41, model, holes=0)
    cache, case.exact_keys = model.cache(41, torch.arange(41), torch.Generator().manual_seed(1))
    case.cache = cache._replace(rows=restrided(cache.rows, LATENT + 16, 0, offset))
    case.slots[0] = torch.arange(41)
    case.check()


def test_every_kind_of_scale_in_one_step(target):
    """Only some scales can take the short way to bfloat16. These are exact either way."""
    case = Dense(target, [(1, 100)], Model(heads=2, format="fp8-groups", rope="none"))
    generator = torch.Generator().manual_seed(1)
    kinds = torch.tensor([2.0**-5, 3 * 2.0**-7, -(2.0**-5), 0, 2.0**-120, 128, 256, 512])
    picks = torch.randint(len(kinds), (100, LATENT // GROUP), generator=generator)
    picks[:50] %= 2
    scales = kinds[picks].repeat_interleave(GROUP, -1)
    stored = torch.randn(100, LATENT, generator=generator) / scales.abs().clamp(min=2.0**-6)
    slots = case.slots[0]
    bits(case.cache.rows).flatten(0, 1)[slots] = bits(stored.to(FP8))
    case.cache.latent_scale.flatten(0, 1)[slots] = kinds[picks]
    case.exact_keys[slots] = stored.to(FP8).double() * scales
    case.check()


@pytest.mark.parametrize("cache_format", ["16-bit", "record"])
def test_many_short_tasks_in_a_block(target, cache_format, one_team):
    model = Model(heads=3, format=cache_format)
    lengths = [1, 64, 0, 5, 0, 0, 65, 2, 64, 129, 1, 3]
    Dense(target, [(1, keys) for keys in lengths], model).check()
    case = Sparse(target, len(lengths), 129, model)
    case.counts = torch.tensor(lengths, dtype=torch.int32)
    case.check()


@pytest.mark.parametrize("cache_format", ["16-bit", "fp8"])
@pytest.mark.parametrize("split", [0, 1])
def test_scores_that_rise_at_every_step(target, cache_format, split, monkeypatch):
    """Each head rises at its own rate or falls, so that warps rescale at different steps."""
    monkeypatch.setenv("PAGEWARP_TUNE", f"mla.teams=2,mla.split={split}")
    model = Model(heads=64, format=cache_format, rope="separate")
    case = Dense(target, [(1, 448), (1, 130)], model)
    slots = torch.cat(case.slots)
    steps = torch.cat([torch.arange(len(own)) // 64 for own in case.slots])
    unit = case.cache.rope_scale or 1
    stored = (steps / unit).to(case.cache.rope.dtype)
    bits(case.cache.rope).flatten(0, 1)[slots, 0] = bits(stored)
    case.exact_keys[slots, LATENT] = stored.double() * unit
    case.q[..., LATENT] = torch.linspace(-40, 200, 64)
    case.exact_q = case.q.double()
    case.check()
