"""append_indexer against bytes built with PyTorch."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from harness import cache_writes as writes
from harness import oracle
from harness.targets import every_kernel_set, storage_of

from pagewarp import Status
from pagewarp._append_indexer import append_indexer

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
FP8, FP4 = 132, 68
SLOTS = 384
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def fp4_bytes(values):
    """`argmin` takes the first of equals, so ties go toward zero."""
    values = values.double().nan_to_num(0).clamp(-6, 6)
    codes = (values.abs()[..., None] - E2M1).abs().argmin(-1)
    codes += 8 * ((values < 0) & (codes > 0))
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)


@dataclass
class Append:
    """New keys, and a poisoned cache with a gap after each page."""

    width: int = FP4
    dtype: torch.dtype = BF16
    page_size: int = 64
    power_of_two_scales: bool = False
    interleaved_scales: bool = False
    tokens: int = 45
    seed: int = 0

    def __post_init__(self):
        self.k = writes.new_rows(self.tokens, 128, self.dtype, self.seed)
        self.slots = writes.some_slots(self.tokens, SLOTS, self.seed)

    def blank_pages(self):
        page_bytes = self.page_size * self.width
        return writes.poisoned(SLOTS // self.page_size, page_bytes + 16)[:, :page_bytes]

    def quantised(self):
        """The bytes of each token's data and of its scales."""
        group, largest = (32, 6) if self.width == FP4 else (128, 448)
        scales = writes.divided(writes.largest_magnitudes(self.k, group).clamp(min=1e-4), largest)
        if self.width == FP4 or self.power_of_two_scales:
            scales = writes.power_of_two_above(scales)
        if self.width == FP8:
            return writes.fp8_bytes(self.k, scales), writes.as_bytes(scales)
        data = fp4_bytes(self.k.double() / scales.repeat_interleave(32, 1))
        return data, (scales.double().log2().round() + 127).to(torch.uint8)

    def expected_pages(self):
        pages, size = self.blank_pages(), self.page_size
        data, scales = (
            part.unflatten(1, (size, -1))
            for part in pages.split([size * (self.width - 4), size * 4], 1)
        )
        word = torch.arange(size)
        owner = 32 * (word % 4) + word // 4 if self.interleaved_scales else word
        kept = (self.slots >= 0) & (self.slots < SLOTS)
        page, offset = self.slots[kept].long() // size, self.slots[kept].long() % size
        data[page, offset], scales[page, owner.argsort()[offset]] = (
            part[kept] for part in self.quantised()
        )
        return pages

    def arguments(self, put=lambda tensor: tensor, head_axis=()):
        return {
            "k": put(self.k),
            "cache": put(self.blank_pages().unflatten(1, (self.page_size, *head_axis, self.width))),
            "slots": put(self.slots),
            "power_of_two_scales": self.power_of_two_scales,
            "interleaved_scales": self.interleaved_scales,
        }

    def assert_written(self, target, cache):
        oracle.assert_same_bits(storage_of(target.get(cache)), storage_of(self.expected_pages()))

    def verify(self, target, status=Status.OK, head_axis=()):
        arguments = self.arguments(target.put, head_axis)
        word = target.put(torch.tensor([1 << 20], dtype=torch.int32))
        append_indexer(**arguments, status=word)
        self.assert_written(target, arguments["cache"])
        assert target.get(word).item() == status | 1 << 20


@pytest.mark.parametrize(
    "options",
    [
        (FP8, BF16, 64),
        (FP8, F16, 32, True),
        (FP8, F32, 128),
        (FP4, BF16, 128, False, True),
        (FP4, F16, 32),
        (FP4, F32, 64),
    ],
    ids=str,
)
@every_kernel_set
def test_formats(target, options):
    case = Append(*options)
    writes.add_extremes(case.k)
    case.verify(target)


@pytest.mark.parametrize("seed", range(8))
def test_random_cases(target, seed):
    choose = random.Random(seed).choice
    width, page_size = choose([FP8, FP4]), choose([32, 64, 128])
    case = Append(
        width,
        page_size=page_size,
        power_of_two_scales=choose([False, True]),
        interleaved_scales=(width, page_size) == (FP4, 128) and choose([False, True]),
        tokens=choose([1, 3, 32, 33, SLOTS]),
        seed=seed,
    )
    case.verify(target, head_axis=choose([(), (1,)]))


def test_fp4_ties_round_toward_zero(target):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    above = torch.cat([ties[:-1].nextafter(ties[1:]), ties[-1:]])
    case = Append(FP4, F32, tokens=1)
    case.k[0] = torch.cat([ties, -ties, above, -above]).repeat(4) / 8
    data, scales = case.quantised()
    assert bytes(data[0, :16].tolist()).hex(" ", 4) == "10325476 90badcfe 21436577 a9cbedff"
    assert scales.tolist() == [[124] * 4]
    case.verify(target)


@pytest.mark.parametrize(
    ("dtype", "wild", "status"),
    [
        (torch.int32, [-1, -(1 << 31)], Status.OK),
        (torch.int32, [SLOTS, (1 << 31) - 1], Status.BAD_PAGE_ID),
        (torch.int64, [-1, 7 - (1 << 32)], Status.OK),
        (torch.int64, [-1, 7 + (1 << 32)], Status.BAD_PAGE_ID),
    ],
)
def test_slots_outside_the_cache_are_skipped(target, dtype, wild, status):
    case = Append()
    case.slots = case.slots.to(dtype).repeat_interleave(2)[::2]
    case.slots[[3, -1]] = torch.tensor(wild, dtype=dtype)
    case.verify(target, status)


def test_no_tokens_and_no_pages():
    k, cache, slots, *_ = Append().arguments().values()
    status = torch.zeros((), dtype=torch.int32)
    append_indexer(k[:0], cache, slots[:0], status=status)
    assert status == Status.OK
    append_indexer(k, cache[:0], slots, status=status)
    assert status == Status.BAD_PAGE_ID
    assert (storage_of(cache) == writes.POISON).all()


@pytest.mark.only("cpu", "gpu")
def test_offsets_beyond_32_bits(target):
    """Only the last page is far in a dense cache; the new keys get there by their stride."""
    case = Append(FP8, tokens=3)
    case.slots = torch.tensor([63, 0, 7])
    pages = (1 << 32) // (64 * FP8) + 3
    cache = torch.empty(pages, 64, FP8, dtype=torch.uint8, device=target.device)
    k = cache.view(BF16).as_strided((3, 128), ((1 << 30) + 1024, 1), 512).copy_(case.k)
    cache[-1] = writes.POISON
    append_indexer(k, cache, (64 * (pages - 1) + case.slots).to(target.device))
    oracle.assert_same_bits(cache[-1].flatten().cpu(), case.expected_pages()[0])


@pytest.mark.only("gpu")
def test_graph_replays_read_new_slots(target):
    case = Append()
    arguments = case.arguments(target.put)
    arguments["slots"].fill_(-1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        append_indexer(**arguments)
    arguments["slots"].copy_(case.slots)
    graph.replay()
    case.assert_written(target, arguments["cache"])


def test_numpy_arrays():
    case = Append(FP8, F32)
    k, cache, slots = (tensor.numpy() for tensor in [*case.arguments().values()][:3])
    k.flags.writeable = False
    append_indexer(k, cache, slots)
    assert np.array_equal(cache.reshape(len(cache), -1), case.expected_pages().numpy())
    cache.flags.writeable = False
    with pytest.raises(ValueError, match="append_indexer: cache is read-only"):
        append_indexer(k, cache, slots)


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": zeros(45, 64, dtype=BF16)}, ValueError, r"k has shape \[45, 64\].*128"),
        ({"k": zeros(45, 128)}, TypeError, "k .*uint8"),
        ({"k": zeros(45, 132, dtype=BF16)[:, :128]}, ValueError, "k .*16"),
        ({"k": zeros(128, dtype=BF16).expand(1 << 31, 128)}, ValueError, "token count"),
        ({"cache": zeros(2, 64, 128)}, ValueError, "132 bytes for FP8 or 68"),
        ({"cache": zeros(2, 16, FP8)}, ValueError, "32, 64 or 128"),
        ({"cache": zeros(64, FP8).expand(2, 64, FP8)}, ValueError, "cache has .*strides"),
        ({"interleaved_scales": True}, ValueError, "page_size of 128"),
        ({"slots": zeros(44, dtype=torch.int32)}, ValueError, r"slots has shape \[44\]"),
        ({"status": zeros(1)}, TypeError, "status .*uint8"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=f"^append_indexer: .*{message}"):
        append_indexer(**Append().arguments() | change)
