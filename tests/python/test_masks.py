"""Custom, tree, item and block masks: alone, combined, skipped, and too small."""

from dataclasses import replace

import pytest
import torch
from harness import oracle
from harness.batch import Batch
from harness.case import Case, cases
from harness.forms import ALL_MASKS, SPLIT, UNSPLIT, in_every_form, with_options
from harness.masks import Blocks, Custom, Items, Tree, checkered, pack_bits
from harness.request import HIDDEN_RUN
from harness.step import Step, check

import pagewarp
from pagewarp import Status


def with_masks(**named):
    return with_options(**{name: {"masks": (mask,)} for name, mask in named.items()})


@in_every_form
@with_options(
    custom={"masks": (Custom(),)},
    tree={"masks": (Tree(),)},
    items={"masks": (Items(),)},
    blocks={"masks": (Blocks(),)},
    all_four=ALL_MASKS,
)
def test_mask(target, options, case):
    check(target, replace(case, **options))


@cases(
    unsplit=Case([(3, 131), (0, 9), (2, 0), (140, 203), (37, 20)], heads=(3, 1), margin=1),
    split=SPLIT,
)
@with_masks(
    custom=Custom(indptr=torch.int64),
    custom_bits=Custom(packed=True),
    sparse_custom_bits=Custom(packed=True, indptr=torch.int64, density=0.004),
    tree=Tree(),
    tree_bits=Tree(packed=True),
    items=Items(prefix=0, longest=300),
    unsigned_items=Items(unsigned=True, longest=3),
    blocks_of_one=Blocks(1, 1),
    odd_blocks=Blocks(5, 7),
    shared_blocks=Blocks(64, 128, checkered),
)
def test_exact_mask(target, options, case):
    """With Q and K zero, a row is the mean of the values it sees, and its sum counts them."""
    check(target, replace(case, scores="zero", causal=False, **options))


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
@cases(unsplit=replace(UNSPLIT, window_left=100), split=replace(SPLIT, window_left=1900))
def test_masks_combine_with_the_window_and_ignore_positions(target, case, causal):
    check(target, replace(case, **ALL_MASKS, scores="zero", causal=causal, positions="queries"))


def test_single_request_takes_a_matrix(target):
    batch = Batch(Case([(21, 45)], index="single", masks=(Custom(),)))
    batch.tensors["custom_mask"] = batch.tensors["custom_mask"].view(21, 45)
    check(target, batch)


@cases(
    unsplit=Case([(2, 3200), (20, 3200)], heads=(2, 1), workspace=0),
    split=Case([(2, 3200), (20, 3200)], heads=(2, 1), index="table", page_size=1),
    ragged=Case([(2, 3200), (20, 3200)], heads=(2, 1), index="ragged", causal=False),
)
@with_options(
    window={"window_left": 700},
    items={"masks": (Items(prefix=700),)},
    blocks={"masks": (Blocks(8, HIDDEN_RUN // 4, lambda i, j: (j // 4 % 2 == 1) & (i != j % 4)),)},
)
def test_hidden_tiles_are_skipped(target, options, case):
    """A tile that was computed would multiply NaN by zero, or report its wild page ids."""
    batch = Batch(replace(case, poison_hidden=True, **options))
    assert all(unused.sum() >= 2 * HIDDEN_RUN for unused in batch.unused_keys)
    check(target, batch)


# The second request is the longest in both ways, and the others must still be right.
both_kernels = cases(
    narrow=Case([(1, 40), (4, 150), (3, 90)]),
    wide=Case([(1, 40), (30, 150), (20, 90)]),
    split=Case([(1, 1500), (20, 2500), (3, 90)], heads=(2, 1)),
)


def check_bad_mask(target, batch, *requests):
    for index in requests:
        batch.requests[index].forget_keys()
    check(target, batch, Status.BAD_MASK)


@both_kernels
@with_masks(bytes=Custom(), bits=Custom(packed=True, indptr=torch.int64))
def test_custom_mask_one_element_short(target, options, case):
    batch = Batch(replace(case, **options))
    data, starts = batch.tensors["custom_mask"], batch.tensors["custom_indptr"]
    batch.tensors["custom_mask"] = torch.cat([data[: starts[2] - 1], data[starts[2] :]])
    starts[2:] -= 1
    check_bad_mask(target, batch, 1)


@pytest.mark.parametrize(
    ("entry", "value", "requests"),
    [(0, -1, [0]), (3, 1 << 40, [2]), (3, 0, [2]), (2, -(1 << 63), [1, 2])],
    ids=["negative", "past-the-end", "backwards", "most-negative"],
)
def test_custom_mask_with_bad_offsets(target, entry, value, requests):
    batch = Batch(Case([(1, 40), (30, 150), (3, 90)], masks=(Custom(indptr=torch.int64),)))
    batch.tensors["custom_indptr"][entry] = value
    check_bad_mask(target, batch, *requests)


@both_kernels
def test_item_positions_one_entry_short(target, case):
    batch = Batch(replace(case, masks=(Items(prefix=10),)))
    batch.tensors["item_positions"] = batch.tensors["item_positions"][:, :-1].clone()
    check_bad_mask(target, batch, 1)


@both_kernels
@pytest.mark.parametrize("axis", [1, 2], ids=["queries", "keys"])
def test_block_mask_one_block_short(target, case, axis):
    batch = Batch(replace(case, masks=(Blocks(1, 16),)))
    blocks = batch.tensors["block_mask"]
    batch.tensors["block_mask"] = blocks.narrow(axis, 0, blocks.shape[axis] - 1).clone()
    check_bad_mask(target, batch, 1)


@pytest.mark.only("gpu")
@pytest.mark.parametrize("packed", [False, True], ids=["bytes", "bits"])
def test_mask_of_more_than_2_to_the_31_entries(target, packed):
    """Only the last rows see any key, and the very last starts just below entry 2^31."""
    length, rows = 46341, 5
    batch = Batch(Case([(length, length)], heads=(1, 1), index="ragged", causal=False))
    tail = torch.rand(rows, length, generator=torch.Generator().manual_seed(0)) < 0.5
    hidden, flags = (length - rows) * length, tail.flatten()
    if packed:
        hidden, flags = hidden // 8, pack_bits(torch.nn.functional.pad(flags, (hidden % 8, 0)))
    data = torch.zeros(hidden + len(flags), dtype=flags.dtype, device=target.device)
    data[hidden:] = flags
    step = Step(target, batch)
    step.schedule()
    step.run(mask=pagewarp.CustomMask(data, target.put(torch.tensor([0, len(data)]))))
    assert step.plan.take_status() == Status.OK
    out, lse = step.results()
    request = batch.requests[0]
    exact = oracle.attend(request.q[-rows:], request.k, request.v, causal=False, mask=tail)
    oracle.assert_rows_close(out[-rows:], exact[0], oracle.BOUNDS[torch.bfloat16])
    oracle.assert_lse_close(lse[-rows:], exact[1], oracle.BOUNDS[torch.bfloat16])
    assert (out[:-rows] == 0).all()
