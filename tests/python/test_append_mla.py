"""append_mla against bytes built with PyTorch."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from harness import cache_writes as writes
from harness import oracle
from harness.cache_writes import E4M3, as_bytes, poisoned
from harness.targets import every_kernel_set, storage_of

from pagewarp import Status
from pagewarp._append_mla import append_mla
from pagewarp._mla_cache import MlaCache

F16, BF16 = torch.float16, torch.bfloat16
SLOTS = 120


@dataclass
class Append:
    """New rows, and a poisoned cache with gaps after its rows and pages."""

    form: str = "record"  # Or "copy", "number", "tensor" or "groups", for an FP8 cache's scale.
    dtype: torch.dtype = BF16
    cache_rope: str | None = "joined"  # Or "apart".
    rope_apart: bool = False
    page_size: int = 5
    tokens: int = 21
    power_of_two_scales: bool = True
    seed: int = 0

    def __post_init__(self):
        self.rows = writes.new_rows(self.tokens, 576, self.dtype, self.seed)
        self.slots = writes.some_slots(self.tokens, SLOTS, self.seed)
        self.cache = self.blank_cache()

    def blank(self, width, dtype):
        pages = SLOTS // self.page_size
        return poisoned(pages, self.page_size + 1, width + 16, dtype=dtype)[:, :-1, :width]

    def blank_cache(self):
        if self.form == "record":
            return MlaCache(self.blank(656, torch.uint8))
        dtype = self.dtype if self.form == "copy" else E4M3
        latent_scale, rope_scale = {
            "copy": (None, None),
            "number": (0.3, 0.07),
            "tensor": (torch.tensor([0.3]), torch.tensor(0.07)),
            "groups": (self.blank(4, torch.float32), 0.07),
        }[self.form]
        return MlaCache(
            self.blank(576 if self.cache_rope == "joined" else 512, dtype),
            self.blank(64, dtype) if self.cache_rope == "apart" else None,
            latent_scale,
            rope_scale if self.cache_rope else None,
        )

    def expected_rows(self):
        """The bytes of each token in each field of the cache that is written."""
        latent, rope = self.rows[:, :512], self.rows[:, 512:]
        scales = torch.tensor([[0.3]])
        if self.form in ("record", "groups"):
            scales = writes.divided(writes.largest_magnitudes(latent, 128), 448).clamp(min=1e-4)
            scales = writes.power_of_two_above(scales) if self.power_of_two_scales else scales
        if self.form == "copy":
            latent, rope = as_bytes(latent), as_bytes(rope)
        elif self.form == "record":
            parts = writes.fp8_bytes(latent, scales), as_bytes(scales), as_bytes(rope)
            return {"rows": torch.cat(parts, 1)}
        else:
            latent = writes.fp8_bytes(latent, scales)
            rope = writes.fp8_bytes(rope, torch.tensor([[0.07]]))
        fields = {"rows": torch.cat([latent, rope], 1) if self.cache_rope == "joined" else latent}
        fields |= {"rope": rope} if self.cache_rope == "apart" else {}
        return fields | ({"latent_scale": as_bytes(scales)} if self.form == "groups" else {})

    def arguments(self, put=lambda tensor: tensor):
        joined = self.cache_rope and not self.rope_apart
        return {
            "rows": put(self.rows if joined else self.rows[:, :512]),
            "rope": put(self.rows[:, 512:].clone()) if self.cache_rope and not joined else None,
            "cache": MlaCache(*(put(p) if torch.is_tensor(p) else p for p in self.cache)),
            "slots": put(self.slots),
            "power_of_two_scales": self.power_of_two_scales,
        }

    def assert_written(self, target, cache):
        kept = (self.slots >= 0) & (self.slots < SLOTS)
        slots = self.slots[kept].long()
        for name, rows in self.expected_rows().items():
            expected = getattr(self.blank_cache(), name).view(torch.uint8)
            expected[slots // self.page_size, slots % self.page_size] = rows[kept]
            actual = storage_of(target.get(getattr(cache, name))).view(torch.uint8)
            oracle.assert_same_bits(actual, storage_of(expected))

    def verify(self, target, status=Status.OK):
        arguments = self.arguments(target.put)
        word = target.put(torch.tensor([1 << 20], dtype=torch.int32))
        append_mla(**arguments, status=word)
        self.assert_written(target, arguments["cache"])
        assert target.get(word).item() == status | 1 << 20


@pytest.mark.parametrize(
    "options",
    [
        {"form": "record"},
        {"form": "record", "rope_apart": True, "power_of_two_scales": False},
        {"form": "copy", "dtype": F16},
        {"form": "copy", "cache_rope": "apart"},
        {"form": "copy", "cache_rope": None},
        {"form": "number", "dtype": F16, "rope_apart": True},
        {"form": "tensor", "dtype": F16, "cache_rope": "apart"},
        {"form": "groups", "cache_rope": None},
        {"form": "groups", "cache_rope": "apart", "power_of_two_scales": False},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
@every_kernel_set
def test_formats(target, options):
    case = Append(**options)
    writes.add_extremes(case.rows)
    case.verify(target)


@pytest.mark.parametrize("seed", range(8))
def test_random_cases(target, seed):
    choose = random.Random(seed).choice
    form = choose(["record", "copy", "groups"])
    Append(
        form,
        cache_rope="joined" if form == "record" else choose(["joined", "apart", None]),
        rope_apart=choose([False, True]),
        page_size=choose([1, 3, 8, 60, 120]),
        tokens=choose([1, 7, 8, 9, 120]),
        power_of_two_scales=choose([False, True]),
        seed=seed,
    ).verify(target)


def test_a_scale_that_is_a_power_of_two_stays(target):
    case = Append(tokens=1)
    case.rows[:] = 1
    case.rows[0, :512:128] = torch.tensor([448, 450, -896, 446])
    scales = case.expected_rows()["rows"][0, 512:528].view(torch.float32)
    assert scales.tolist() == [1, 2, 2, 1]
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
    case = Append()
    status = torch.zeros((), dtype=torch.int32)
    append_mla(case.rows[:0], case.cache, case.slots[:0], status=status)
    assert status == Status.OK
    append_mla(case.rows, case.cache.rows[:0], case.slots, status=status)
    assert status == Status.BAD_PAGE_ID
    assert (storage_of(case.cache.rows) == writes.POISON).all()


@pytest.mark.only("cpu", "gpu")
def test_offsets_beyond_32_bits(target):
    """Only the last page is far in a dense cache; the new rows get there by their stride."""
    case = Append(tokens=3)
    pages = (1 << 32) // (64 * 656) + 2
    cache = torch.empty(pages, 64, 656, dtype=torch.uint8, device=target.device)
    rows = cache.view(BF16).as_strided((3, 576), ((1 << 30) + 1024, 1), 512).copy_(case.rows)
    cache[-1] = 0
    append_mla(rows, cache, 64 * (pages - 1) + torch.tensor([63, 0, 7], device=target.device))
    expected = torch.zeros(64, 656, dtype=torch.uint8)
    expected[[63, 0, 7]] = case.expected_rows()["rows"]
    oracle.assert_same_bits(cache[-1].cpu(), expected)


@pytest.mark.only("gpu")
def test_graph_replays_read_new_slots(target):
    case = Append()
    arguments = case.arguments(target.put)
    arguments["slots"].fill_(-1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        append_mla(**arguments)
    arguments["slots"].copy_(case.slots)
    graph.replay()
    case.assert_written(target, arguments["cache"])


def test_numpy_arrays():
    rows = np.random.default_rng(0).standard_normal((2, 576)).astype(np.float16)
    rows.flags.writeable = False
    cache, slots = np.zeros((2, 4, 576), np.float16), np.array([5, 2])
    append_mla(rows, cache, slots)
    assert np.array_equal(cache.reshape(8, 576)[slots], rows)
    cache.flags.writeable = False
    with pytest.raises(ValueError, match=r"append_mla: cache\.rows is read-only"):
        append_mla(rows, cache, slots)


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rows": zeros(21, 1, 576)}, ValueError, r"rows has shape \[21, 1, 576\]"),
        ({"rows": zeros(21, 640)}, ValueError, "576 channels, or 512"),
        ({"rows": zeros(21, 576, dtype=torch.float32)}, TypeError, "rows .*float32"),
        ({"rows": zeros(21, 576, dtype=F16)}, TypeError, "go with bfloat16"),
        ({"rows": zeros(21, 580)[:, :576]}, ValueError, "rows .*16"),
        ({"rows": zeros(21, 512)}, ValueError, "rope is not given"),
        ({"rope": zeros(21, 64)}, ValueError, "only with rows of 512"),
        ({"rows": zeros(21, 512), "rope": zeros(20, 64)}, ValueError, r"rope has shape \[20, 64\]"),
        ({"cache": zeros(2, 4, 512)}, ValueError, "the cache has no rotary channels"),
        ({"cache": zeros(2, 4, 584, dtype=torch.uint8)}, ValueError, "656"),
        ({"cache": zeros(1, 4, 576).expand(2, 4, 576)}, ValueError, "cache.rows has .*strides"),
        ({"cache": zeros(576).expand(1 << 16, 1 << 15, 576)}, ValueError, "page count .* 65535"),
        (
            {"cache": MlaCache(zeros(2, 4, 576, dtype=E4M3), None, torch.ones(4).expand(2, 4, 4))},
            ValueError,
            "cache.latent_scale has .*strides",
        ),
        ({"slots": zeros(20, dtype=torch.int32)}, ValueError, r"slots has shape \[20\]"),
        ({"slots": zeros(21)}, TypeError, "slots .*bfloat16"),
        ({"status": zeros(2, dtype=torch.int32)}, ValueError, r"status has shape \[2\]"),
        ({"power_of_two_scales": "yes"}, TypeError, "power_of_two_scales"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=f"^append_mla: .*{message}"):
        append_mla(**Append().arguments() | change)
