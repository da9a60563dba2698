"""Rows that lie more than 2^31 elements, and so more than 2^32 bytes, from their tensor's start."""

import math

import pytest
import torch
from harness.batch import Batch, Case
from harness.step import Step, verify

from pagewarp import Status

pytestmark = pytest.mark.only("cpu", "gpu")

REQUESTS = [(1, 150), (40, 170), (2, 2100), (40, 60)]
FAR = 1 << 31
ARENA_ELEMENTS = FAR + FAR // 4


@pytest.fixture
def arena(target):
    """5 GiB. On the CPU only the pages that a test touches are ever backed by memory."""
    try:
        memory = torch.empty(ARENA_ELEMENTS, dtype=torch.bfloat16, device=target.device)
    except RuntimeError as error:
        pytest.skip(f"no room for 5 GiB: {error}")
    yield memory.fill_(math.nan) if memory.is_cuda else memory
    memory.untyped_storage().resize_(0)  # Other workers need the room.
    torch.cuda.empty_cache()


def spread(tensor, axis, arena, start):
    """A copy of `tensor` whose slices along `axis` reach from `start` to the arena's far end."""
    rows = tensor.movedim(axis, 0).contiguous()
    stride = (len(arena) - (1 << 24)) // (len(rows) - 1) // 64 * 64
    view = arena.as_strided(rows.shape, (stride, *rows.stride()[1:]), start)
    view.copy_(rows)
    return view.movedim(0, axis), rows[0].numel()


@pytest.mark.parametrize(
    ("index", "names", "axis"),
    [
        ("lists", ("k", "v"), 0),
        ("lists", ("k", "v"), 2),
        ("ragged", ("k", "v"), 0),
        ("lists", ("q", "out"), 0),
        ("lists", ("q", "out"), 1),
    ],
    ids=["pages", "kv-heads", "ragged-tokens", "query-tokens", "query-heads"],
)
def test_large_strides(target, arena, index, names, axis):
    step = Step(target, Batch(Case(REQUESTS, index=index)))
    start = 0
    for name in names:
        step.tensors[name], slice_elements = spread(step.tensors[name], axis, arena, start)
        start += slice_elements
    step.enqueue()
    assert step.plan.take_status() == Status.OK
    verify(step.batch, step.tensors["out"].contiguous().cpu(), step.tensors["lse"].cpu())


@pytest.mark.parametrize(("index", "page_size"), [("table", 32), ("lists", 1), ("ragged", 16)])
def test_large_page_ids(target, arena, index, page_size):
    step = Step(target, Batch(Case(REQUESTS, index=index, page_size=page_size)))
    both = torch.stack([step.tensors["k"], step.tensors["v"]], 1)
    first = FAR // both[0].numel()
    cache = arena[: FAR + both.numel()].view(-1, *both.shape[1:])
    cache[first:] = both
    step.tensors["k"], step.tensors["v"] = cache.unbind(1)
    step.tensors["kv_indptr" if index == "ragged" else "pages"] += first
    step.enqueue()
    step.verify()
