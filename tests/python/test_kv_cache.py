"""append_kv against PyTorch's indexing and rounding, and attention over what it wrote."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from harness import oracle
from harness.targets import every_kernel_set, storage_of

import pagewarp
from pagewarp import Status

F16, BF16 = torch.float16, torch.bfloat16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
POISON = -1  # NaN in every type.
SLOTS = 240


@dataclass
class Append:
    """New tokens, and a poisoned cache with a gap after each row."""

    dtype: torch.dtype = BF16
    cache_dtype: torch.dtype = E4M3
    dims: tuple = (128, 128)
    heads: int = 3
    page_size: int | None = 5
    layout: str = "NHD"
    tokens: int = 37

    def __post_init__(self):
        self.generator = torch.Generator().manual_seed(0)
        self.slots = torch.randperm(SLOTS, generator=self.generator)[: self.tokens].int()
        sizes = 4 ** torch.randn(self.tokens, self.heads, 1, generator=self.generator)
        both = torch.randn(self.tokens, self.heads, sum(self.dims), generator=self.generator)
        self.new = [t.to(self.dtype) for t in (both * sizes).split(self.dims, -1)]
        self.caches = [self.poisoned(self.cache_dtype, dim + 16)[..., :dim] for dim in self.dims]

    def poisoned(self, dtype, *row, heads=None):
        tokens = (SLOTS // self.page_size, self.page_size) if self.page_size else (SLOTS,)
        shape = [*tokens, heads or self.heads]
        if self.layout == "HND":
            shape[-2:] = shape[-1], shape[-2]
        tensor = torch.empty(*shape, *row, dtype=dtype)
        oracle.bits(tensor).fill_(POISON)
        return tensor

    def rows(self, tensor):
        """A view of a cache or of its scales, and the index of the new tokens that have a slot."""
        slots = self.slots[self.kept()].long()
        index = (slots // self.page_size, slots % self.page_size) if self.page_size else (slots,)
        axis = len(index) - 1
        return (tensor.transpose(axis, axis + 1) if self.layout == "HND" else tensor), index

    def kept(self):
        return (self.slots >= 0) & (self.slots < SLOTS)

    def scale(self, kind):
        """The argument, and its value for each new token as [token, head]."""
        shape = {"number": (), "tensor": (1,), "head": (self.heads,)}.get(kind)
        if shape is not None:
            scale = 0.02 + torch.rand(shape, generator=self.generator)
            return (float(scale) if kind == "number" else scale), scale.expand(1, self.heads)
        scale = self.poisoned(torch.float32, heads=1 if kind == "token, all heads" else None)
        values = 0.02 + torch.rand(self.tokens, self.heads, generator=self.generator)
        view, index = self.rows(scale)
        view[index] = values[:, : view.shape[-1]]
        return scale, view[index]

    def run(self, target, **options):
        """Returns the caches, and the tensors among the options, as they are afterwards."""
        placed = {n: target.put(o) for n, o in options.items() if torch.is_tensor(o)}
        caches = [target.put(cache) for cache in self.caches]
        new, slots = [target.put(t) for t in self.new], target.put(self.slots)
        pagewarp.append_kv(*new, *caches, slots, layout=self.layout, **options | placed)
        return [target.get(c) for c in caches], {n: target.get(t) for n, t in placed.items()}

    def assert_holds(self, tensor, rows):
        """It has these bits at the new tokens' slots, and its storage has poison elsewhere."""
        view, index = self.rows(oracle.bits(tensor))
        oracle.assert_same_bits(view[index], oracle.bits(rows[self.kept()]))
        view[index] = POISON
        assert (oracle.bits(storage_of(tensor)) == POISON).all()

    def assert_quantised(self, cache, new, scales):
        self.assert_holds(cache, oracle.rounded(new.float() / scales[..., None], self.cache_dtype))


@pytest.mark.parametrize(
    ("dtype", "dims"),
    [(BF16, (128, 128)), (F16, (512, 64)), (E4M3, (128, 128)), (E5M2, (8, 72))],
    ids=str,
)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("page_size", [None, 1, 5])
def test_copies_keep_every_bit(target, dtype, dims, layout, page_size):
    case = Append(dtype, dtype, dims, page_size=page_size, layout=layout)
    for new in case.new:
        oracle.bits(new).random_(-128, 128, generator=case.generator)  # Some are NaN.
    caches, _ = case.run(target)
    for cache, new in zip(caches, case.new, strict=True):
        case.assert_holds(cache, new)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "dims", "layout", "page_size"),
    [
        (BF16, E4M3, (128, 128), "NHD", 5),
        (F16, E5M2, (72, 1024), "HND", 16),
        (F16, E4M3, (192, 128), "HND", None),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "kinds", [("number", "head"), ("token", "tensor"), ("head", "token, all heads")], ids=str
)
@every_kernel_set
def test_given_scales(target, dtype, cache_dtype, dims, layout, page_size, kinds):
    case = Append(dtype, cache_dtype, dims, page_size=page_size, layout=layout)
    (k_scale, k_values), (v_scale, v_values) = map(case.scale, kinds)
    caches, _ = case.run(target, k_scale=k_scale, v_scale=v_scale)
    for cache, new, values in zip(caches, case.new, (k_values, v_values), strict=True):
        case.assert_quantised(cache, new, values)


@every_kernel_set
def test_large_values_saturate(target):
    case = Append()
    case.new[0][3, 1, :4] = torch.tensor([449, -1e30, torch.inf, -torch.inf])
    caches, _ = case.run(target)
    case.assert_quantised(caches[0], case.new[0], torch.ones(1, 1))


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "dims", "layout", "page_size"),
    [(BF16, E4M3, (128, 128), "NHD", 16), (F16, E5M2, (520, 40), "HND", None)],
    ids=str,
)
@every_kernel_set
def test_computed_scales(target, dtype, cache_dtype, dims, layout, page_size):
    case = Append(dtype, cache_dtype, dims, page_size=page_size, layout=layout)
    case.new[0][2] = 0
    case.slots[5] = -1
    blank = case.poisoned(torch.float32)
    caches, scales = case.run(target, k_scale=blank, v_scale=blank, compute_scales=True)
    for cache, new, scale in zip(caches, case.new, scales.values(), strict=True):
        exact = new.double().abs().amax(-1) / torch.finfo(cache_dtype).max
        expected = exact.clamp(min=2.0**-100).float()
        case.assert_holds(scale, expected)
        case.assert_quantised(cache, new, expected)


@pytest.mark.parametrize(
    ("dtype", "wild", "status"),
    [
        (torch.int32, [-1, -(1 << 31)], Status.OK),
        (torch.int32, [SLOTS, (1 << 31) - 1], Status.BAD_PAGE_ID),
        (torch.int64, [-1, 7 - (1 << 32)], Status.OK),
        (torch.int64, [-1, 7 + (1 << 32)], Status.BAD_PAGE_ID),
    ],
    ids=str,
)
def test_slots_outside_the_cache_are_skipped(target, dtype, wild, status):
    case = Append(BF16, BF16)
    case.slots = case.slots.to(dtype).repeat_interleave(2)[::2]
    case.slots[[0, -1]] = torch.tensor(wild, dtype=dtype)
    earlier = torch.tensor([Status.BAD_KV_LENGTH], dtype=torch.int32)
    for options in ({}, {"status": earlier}):
        caches, results = case.run(target, **options)
        for cache, new in zip(caches, case.new, strict=True):
            case.assert_holds(cache, new)
    assert int(results["status"]) == Status.BAD_KV_LENGTH | status


def test_no_tokens(target):
    caches, _ = Append(tokens=0).run(target)
    assert (oracle.bits(storage_of(caches[0])) == POISON).all()


@pytest.mark.parametrize("cache_dtype", [BF16, E4M3], ids=str)
def test_attention_over_an_appended_cache(target, cache_dtype):
    case = Append(BF16, cache_dtype, heads=2, page_size=16, tokens=40)
    pages = torch.tensor([[9, 2, 14]], dtype=torch.int32)
    case.slots = (16 * pages.T + torch.arange(16)).flatten()[:40]
    k, v = case.new = [torch.randn(40, 2, 128, generator=case.generator).to(BF16) for _ in "kv"]
    blank = case.poisoned(torch.float32)
    computed = {"k_scale": blank, "v_scale": blank, "compute_scales": True}
    caches, scales = case.run(target, **(computed if cache_dtype == E4M3 else {}))

    spec = {"query_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16}
    spec |= {"dtype": BF16, "kv_dtype": cache_dtype, "max_query_tokens": 2}
    size = pagewarp.attention_workspace_size(**spec, device=target.device).preferred
    workspace = target.poisoned_bytes(size)
    plan = pagewarp.AttentionPlan(**spec, device=target.device, workspace=workspace)
    query_indptr, lens = (target.put(torch.tensor(n, dtype=torch.int32)) for n in ([0, 2], [40]))
    plan.schedule(query_indptr, pagewarp.BlockTable(target.put(pages), lens))
    q = torch.randn(2, 8, 128, generator=case.generator).to(BF16)
    out = target.put(torch.full_like(q, torch.nan))
    placed = {name: target.put(scale) for name, scale in scales.items()}
    plan.run(target.put(q), *map(target.put, caches), causal=True, out=out, **placed)
    assert plan.take_status() == Status.OK
    exact, _ = oracle.attend(q, k, v, causal=True)
    oracle.assert_rows_close(target.get(out), exact, oracle.BOUNDS[cache_dtype])


@pytest.mark.only("cpu", "gpu")
@pytest.mark.parametrize("cache_dtype", [BF16, E4M3], ids=str)
def test_offsets_beyond_32_bits(target, cache_dtype):
    """Only the last page is far in a dense cache; the sources get there by their stride."""
    page_bytes = 2 * 32 * 512 * cache_dtype.itemsize
    pages = (1 << 32) // page_bytes + 2
    arena = torch.empty(pages * page_bytes, dtype=torch.uint8, device=target.device)
    cache = arena.view(cache_dtype).view(pages, 2, 32, 1, 512)
    new = arena.view(BF16).as_strided((2, 3, 1, 512), (512, (1 << 30) + 1024, 512, 1), 512)
    values = torch.randn(2, 3, 1, 512, generator=torch.Generator().manual_seed(0)).to(BF16)
    new.copy_(values)
    arena[-page_bytes:] = 0
    slots = 32 * (pages - 1) + torch.tensor([31, 0, 7], device=target.device)
    pagewarp.append_kv(*new, *cache.unbind(1), slots)
    expected = torch.zeros(2, 32, 1, 512)
    expected[:, [31, 0, 7]] = values.float()
    oracle.assert_same_bits(cache[-1].cpu(), expected.to(cache_dtype))


@pytest.mark.only("gpu")
def test_graph_replays_read_new_slots(target):
    case = Append(BF16, BF16)
    tensors = [target.put(t) for t in (*case.new, *case.caches, case.slots.flip(0))]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pagewarp.append_kv(*tensors)
    tensors[4].copy_(case.slots)
    graph.replay()
    for cache, new in zip(tensors[2:4], case.new, strict=True):
        case.assert_holds(target.get(cache), new)


def test_numpy_arrays():
    k, v = np.random.default_rng(0).standard_normal((2, 3, 2, 64)).astype(np.float16)
    k.flags.writeable = False
    k_cache, v_cache = np.zeros((2, 8, 2, 64), np.float16)
    slots = np.array([6, 1, 3])
    pagewarp.append_kv(k, v, k_cache, v_cache, slots)
    assert (k_cache[slots] == k).all()
    assert (v_cache[slots] == v).all()
    v_cache.flags.writeable = False
    with pytest.raises(ValueError, match="append_kv: v_cache is read-only"):
        pagewarp.append_kv(k, v, k_cache, v_cache, slots)


NEW, CACHE = torch.zeros(3, 2, 64, dtype=BF16), torch.zeros(4, 16, 2, 64, dtype=E4M3)
SCALES = torch.ones(4, 16, 2)
COMPUTED = {"compute_scales": True, "k_scale": SCALES, "v_scale": SCALES.clone()}
STORED = {"k": NEW.to(E4M3), "v": NEW.to(E4M3)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": NEW[0]}, ValueError, "k has shape [2, 64]; it must be [tokens, kv_heads, head_dim]"),
        ({"k": NEW.float()}, TypeError, "k has dtype float32"),
        ({"k": NEW.to(E5M2)}, TypeError, "k has dtype float8_e5m2"),
        ({"k_cache": CACHE.half()}, TypeError, "k has dtype bfloat16; it must be float16"),
        ({"v": NEW.half()}, TypeError, "v has dtype float16; it must be bfloat16"),
        ({"v": NEW[:2]}, ValueError, "v has shape [2, 2, 64]"),
        ({"v": NEW[..., :60]}, ValueError, "its value_dim must be a multiple of 8"),
        ({"k_cache": CACHE[0, 0]}, ValueError, "it must have 4 axes, or 3"),
        ({"k_cache": CACHE.float()}, TypeError, "k_cache has dtype float32"),
        ({"v_cache": CACHE.clone()[:3]}, ValueError, "v_cache has shape [3, 16, 2, 64]"),
        ({"v_cache": CACHE}, ValueError, "v_cache starts at the same address as k_cache"),
        ({"k_cache": CACHE[:1].expand(4, -1, -1, -1)}, ValueError, "must not overlap"),
        ({"k_cache": CACHE.repeat(1, 1, 1, 2)[..., 8:72]}, ValueError, "aligned to 16 bytes"),
        ({"layout": "HND"}, ValueError, "k_cache has shape [4, 16, 2, 64]"),
        ({"slots": torch.arange(4)}, ValueError, "slots has shape [4]; it must be [tokens=3]"),
        ({"slots": torch.zeros(3)}, TypeError, "slots has dtype float32"),
        ({"status": torch.zeros(2, dtype=torch.int32)}, ValueError, "status has shape [2]"),
        ({"status": torch.zeros(1)}, TypeError, "status has dtype float32"),
        ({"k_scale": 0.0}, ValueError, "k_scale is 0"),
        ({"v_scale": torch.ones(3, 2)}, ValueError, "v_scale has shape [3, 2]"),
        ({"v_scale": SCALES.half()}, TypeError, "v_scale has dtype float16"),
        (STORED | {"v_scale": 0.5}, ValueError, "v_scale is given, but v already has"),
        (STORED | COMPUTED, ValueError, "compute_scales is given, but k already has"),
        (COMPUTED | {"k_scale": None}, ValueError, "k_scale is not a tensor; with compute_scales"),
        (COMPUTED | {"v_scale": SCALES[..., :1]}, ValueError, "a tensor of shape [4, 16, 2]"),
        (COMPUTED | {"v_scale": SCALES}, ValueError, "v_scale starts at the same address"),
        (COMPUTED | {"v_scale": torch.ones(2).expand(4, 16, 2)}, ValueError, "must not overlap"),
    ],
)
def test_refusals(changes, error, message):
    arguments = {"k": NEW, "v": NEW, "k_cache": CACHE, "v_cache": CACHE.clone()}
    with pytest.raises(error, match=r"^append_kv: ") as refusal:
        pagewarp.append_kv(**arguments | {"slots": torch.arange(3)} | changes)
    assert message in str(refusal.value)
