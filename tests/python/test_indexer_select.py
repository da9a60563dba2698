"""From the indexer's queries to slots, and the arguments that the indexer refuses."""

import pytest
import torch
from harness.indexer import Format, ints, paged, ragged
from harness.targets import TorchTarget

from pagewarp import Status
from pagewarp._indexer import (
    indexer_logits,
    indexer_schedule,
    indexer_select,
    indexer_select_workspace_size,
)

FP8, FP4 = Format(), Format(fp4=True)
CPU = TorchTarget("cpu")


def slots_of(inputs, row, columns):
    keys = torch.arange(columns)
    if hasattr(inputs.keys, "k"):
        return keys
    cache, table = inputs.keys.cache, inputs.keys.pages.long()
    request, page_size = row * len(table) // len(inputs.spans), cache.shape[1]
    return table[request, keys // page_size] * page_size + keys % page_size


def capacity(inputs):
    keys = inputs.keys
    return len(keys.k) if hasattr(keys, "k") else keys.pages.shape[1] * keys.cache.shape[1]


def select(target, inputs, k, room="preferred", status=0, **options):
    rows, columns = len(inputs.spans), options.get("max_keys") or capacity(inputs)
    size = getattr(indexer_select_workspace_size(rows, columns, device=target.device), room)
    out, flags = target.put(torch.full((rows, k), -7).int()), target.put(ints([0]))
    options |= {"out": out, "workspace": target.poisoned_bytes(size), "status": flags}
    indexer_select(**inputs.arguments(target), k=k, **options)
    assert target.get(flags).item() == status
    return target.get(out)


def check(inputs, picks, columns=None):
    columns = columns or capacity(inputs)
    logits, slack, valid = inputs.exact(columns)
    for row, own in enumerate(picks):
        slots = slots_of(inputs, row, columns)
        picked = torch.isin(slots, own) & valid[row]
        count = min(len(own), int(valid[row].sum()))
        assert own.tolist() == slots[picked].tolist() + [-1] * (len(own) - count)
        if (passed := valid[row] & ~picked).any():
            assert (logits + slack)[row, picked].min() >= (logits - slack)[row, passed].max()


@pytest.mark.parametrize("form", [FP8, FP4], ids=["fp8", "fp4"])
def test_paged_and_ragged_in_any_workspace(target, form):
    tokens = 1 if form.fp4 else 2
    for inputs in (
        paged([500, 0, 20, 1, -3, 130, 64, 33, 200, 7], form, tokens=tokens, page_size=32),
        ragged([(row * 17, row * 30) for row in range(11)], 300, form),
    ):
        picks = select(target, inputs, 32)
        check(inputs, picks)
        assert torch.equal(select(target, inputs, 32, "minimum"), picks)


@pytest.mark.parametrize(("ties", "first"), [("lower", 0), ("higher", 92)])
def test_ties(target, ties, first):
    inputs = ragged([(0, 100)], 100, FP8)
    inputs.weights.zero_()
    assert select(target, inputs, 8, ties=ties).tolist() == [list(range(first, first + 8))]


def test_a_row_of_nan_picks_distinct_keys(target):
    inputs = ragged([(10, 100)], 100, FP8)
    inputs.weights.fill_(torch.nan)
    assert select(target, inputs, 8).tolist() == [list(range(10, 18))]


def test_max_keys_cuts_rows(target):
    inputs = paged([300, 90], FP8)
    check(inputs, select(target, inputs, 16, max_keys=100, status=Status.BAD_KV_LENGTH), 100)


def test_no_keys(target):
    assert (select(target, paged([0] * 9, FP8), 4, "minimum") == -1).all()
    assert (select(target, ragged([(0, 0)], 0, FP8), 4) == -1).all()
    assert select(target, paged([], FP8), 4).shape == (0, 4)


@pytest.mark.only("gpu")
def test_long_rows(target):
    inputs = paged([40000, 4000, 2048, 100], FP8, tokens=2)
    check(inputs, select(target, inputs, 2048))


def test_the_workspace_is_bounded():
    assert indexer_select_workspace_size(65536, 2**20, device="cpu").preferred == 256 << 20
    size = indexer_select_workspace_size(65536, 2**27, device="cpu")
    assert size.preferred == size.minimum


def test_outputs_are_allocated():
    inputs = paged([100, 70], FP4, tokens=2)
    arguments = inputs.arguments(CPU)
    check(inputs, indexer_select(**arguments, k=8))
    inputs.check(indexer_logits(**arguments, fill=True), fill=True)
    out = indexer_logits(**arguments, max_keys=256, out_dtype=torch.bfloat16)
    assert (out.shape, out.dtype) == ((4, 256), torch.bfloat16)
    assert indexer_schedule(inputs.keys.lengths).tolist() == [[0, 0], [2, 0]]


def test_numpy_arrays():
    inputs = paged([100], FP4)
    arguments = inputs.arguments(CPU)
    keys = arguments.pop("keys")
    keys = type(keys)(*(tensor.numpy() for tensor in keys[:3]))
    arrays = {name: tensor.numpy() for name, tensor in arguments.items()}
    check(inputs, torch.from_numpy(indexer_select(**arrays, keys=keys, k=8)))


def bytes_of(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def fp8(*shape):
    return bytes_of(*shape).view(torch.float8_e4m3fn)


def called_with(function, inputs, change, **fixed):
    arguments = inputs.arguments(CPU) | fixed
    keys = {name: value for name, value in change.items() if name in inputs.keys._fields}
    arguments["keys"] = arguments["keys"]._replace(**keys)
    function(**arguments | {name: value for name, value in change.items() if name not in keys})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": fp8(2, 48, 128)}, "32 or 64 heads"),
        ({"q": fp8(2, 64, 64)}, "width=128"),
        ({"q": fp8(2, 64, 136)[..., :128]}, "aligned to 16 bytes"),
        ({"q": torch.zeros(2, 64, 128)}, "q has dtype float32"),
        ({"q": bytes_of(2, 64, 64)}, "q_scales is not given"),
        ({"q_scales": torch.zeros(2, 64).int()}, "fold its scales into weights"),
        ({"weights": torch.zeros(2, 64).bfloat16()}, "weights has dtype bfloat16"),
        ({"keys": ()}, "PagedIndexerKeys or RaggedIndexerKeys"),
        ({"cache": bytes_of(4, 64, 128)}, "132 bytes for FP8 or 68"),
        ({"cache": bytes_of(4, 64, 68)}, "must then be 132"),
        ({"cache": bytes_of(4, 16, 132)}, "32, 64 or 128"),
        ({"cache": bytes_of(4, 64, 136)[..., :132]}, "each page must be contiguous"),
        ({"cache": bytes_of(4, 8452)[:, :8448].view(4, 64, 132)}, "aligned to 16 bytes"),
        ({"cache": bytes_of(4, 1, 64, 132)}, "pages, page_size, width"),
        ({"interleaved_scales": True}, "needs MXFP4"),
        ({"lengths": ints([1, 1, 1])}, "the same 1 to 8 rows"),
        ({"lengths": ints([[1, 1], [1, 1]])}, "one for each length"),
        ({"lengths": torch.ones(2, 9).int()}, "from 1 to 8"),
        ({"lengths": torch.ones(2).long()}, "lengths has dtype int64"),
        ({"pages": ints([[0]])}, "requests=2"),
        ({"schedule": ints([[0, 0]])}, "row count of schedule is 1"),
        ({"out": torch.zeros(1, 100)}, "rows=2"),
        ({"out": torch.zeros(2, 100).double()}, "out has dtype float64"),
        ({"out": torch.zeros(100).expand(2, 100)}, "must not overlap"),
        ({"out": torch.zeros(2, 100), "max_keys": 100}, "must then be None"),
        ({"max_keys": 2**40}, "from 0 to 134217728"),
        ({"out_dtype": "int8"}, "out_dtype is int8"),
        ({"status": ints([0, 0])}, "status has"),
    ],
)
def test_logits_refuse(change, message):
    with pytest.raises((ValueError, TypeError), match=f"^indexer_logits: .*{message}"):
        called_with(indexer_logits, paged([100, 70], FP8), change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": bytes_of(9, 64)}, "width=128"),
        ({"k_scales": torch.zeros(9).int()}, "k_scales has dtype int32"),
        ({"k_scales": torch.zeros(18)[::2]}, "must be contiguous"),
        ({"ends": ints([1, 1])}, "ends has shape"),
    ],
)
def test_ragged_keys_refuse(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        called_with(indexer_logits, ragged([(0, 9)], 9, FP8), change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 0}, "k is 0"),
        ({"k": 1.5}, "must be an int"),
        ({"out": torch.zeros(2, 7).int()}, "k=8"),
        ({"out": torch.zeros(2, 8).long()}, "out has dtype int64"),
        ({"workspace": bytes_of(64)}, "at least 1040 bytes"),
        ({"ties": "any"}, "'lower' or 'higher'"),
        ({"max_keys": -1}, "max_keys is -1"),
    ],
)
def test_select_refuses(change, message):
    with pytest.raises((ValueError, TypeError), match=f"^indexer_select: .*{message}"):
        called_with(indexer_select, paged([100, 70], FP8), change, k=8)


@pytest.mark.parametrize("name", ["q", "weights", "cache", "pages", "k", "k_scales", "ends"])
def test_nothing_is_written_over_an_input(name):
    is_paged = name in ("q", "weights", "cache", "pages")
    inputs = paged([100, 70], FP8) if is_paged else ragged([(0, 9), (2, 5)], 9, FP8)
    given = getattr(inputs.keys, name, None)
    given = inputs.arguments(CPU)[name] if given is None else given
    memory = bytes_of(1 << 16)
    moved = memory[: given.nbytes].view(given.dtype).view(given.shape).copy_(given)
    for function, output, change in (
        (indexer_logits, "out", {"out": memory[:72].view(torch.float32).view(2, 9)}),
        (indexer_select, "out", {"out": memory[:64].view(torch.int32).view(2, 8)}),
        (indexer_select, "workspace", {"workspace": memory}),
    ):
        fixed = {"k": 8} if function is indexer_select else {}
        with pytest.raises(ValueError, match=f": {output} starts at the same address as {name};"):
            called_with(function, inputs, change | {name: moved}, **fixed)


def test_a_status_is_one_element_in_any_shape():
    status = ints([[0]])
    change = {"status": status, "max_keys": 64}
    called_with(indexer_select, paged([100, 70], FP8), change, k=8)
    assert status.item() == Status.BAD_KV_LENGTH


def test_the_schedule_refuses():
    with pytest.raises(ValueError, match="from 0 to 16384"):
        indexer_schedule(torch.zeros(16385).int())
    with pytest.raises(ValueError, match="columns=2"):
        indexer_schedule(ints([1]), out=torch.zeros(5, 3).int())
