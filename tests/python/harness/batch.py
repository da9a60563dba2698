"""Describes a batch, and builds its tensors on the CPU with poison wherever nothing may be read."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch

from harness.oracle import bits

WILD_PAGE_IDS = (2**31 - 1, -1, -(2**31), 1 << 24)
UNWRITTEN = -1  # All bits set: a NaN in each float type, and not the one that inputs hold.


@dataclass(frozen=True)
class Case:
    requests: list  # (queries, keys) of each request
    heads: tuple = (4, 2)  # query, KV
    head_dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    index: str = "lists"  # "lists", "table" or "ragged"
    page_size: int = 16
    layout: str = "NHD"
    views: str = "plain"  # "plain"; "fused": slices of QKV and KV tensors; "odd": unlike strides
    margin: int = 0  # Entries that no request owns, before and after those that one does.
    scores: str = "normal"  # A key of SCORES.
    causal: bool = True
    hint: bool | None = None  # What the schedule is told, if not `causal`.
    scale: float | None = None
    with_lse: bool = True
    workspace: float = 1  # 0 is the minimum, and 1 the preferred size.
    headroom: int = 1  # The plan's maxima, as a multiple of the batch.
    seed: int = 0


@dataclass
class Request:
    """What the oracle is given: dense [token, head, dim] tensors."""

    first_row: int
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    def forget_keys(self):
        self.k, self.v = self.k[:0], self.v[:0]


def _zero(q, k):
    q.zero_()
    k.zero_()


def _large(q, k):
    q *= 8
    k *= 4


def _far_below_zero(q, k):
    """Lower than the constants that get added to scores in place of a real mask."""
    _zero(q, k)
    q[..., 0], k[..., 0] = 64, -2048


def _ramp(nats):
    """Scores change by this much from the first key to the last, so the running maximum moves."""

    def shape(q, k):
        q[..., 0] = 8
        k[..., 0] = torch.linspace(0, nats * math.sqrt(k.shape[-1]) / 8, len(k))[:, None]

    return shape


SCORES = {
    "normal": lambda q, k: None,
    "zero": _zero,
    "large": _large,
    "far-below-zero": _far_below_zero,
    "rising": _ramp(25),
    "falling": _ramp(-25),
    "rising-steeply": _ramp(300),
    "falling-steeply": _ramp(-300),
}


class Batch:
    """`tensors` is what the library gets. A test of bad input edits it, and `requests` to match."""

    def __init__(self, case):
        self.case = case
        self._generator = torch.Generator().manual_seed(case.seed)
        starts = list(accumulate((queries for queries, _ in case.requests), initial=case.margin))
        self.requests = [
            self._draw_request(start, *lengths)
            for start, lengths in zip(starts, case.requests, strict=False)
        ]
        self.tensors = {"query_indptr": _int32(starts)}
        self._add_queries(starts[-1] + case.margin)
        if case.index == "ragged":
            self._add_ragged_kv()
        else:
            self._add_paged_kv()
        if case.layout == "HND":
            for name in "kv":
                swapped = self.tensors[name].transpose(-3, -2)
                self.tensors[name] = swapped.contiguous() if case.views == "plain" else swapped

    def spec(self):
        """The keywords of a plan for this batch, but for the device."""
        case = self.case
        longest = max((queries for queries, _ in case.requests), default=0)
        return {
            "query_heads": case.heads[0],
            "kv_heads": case.heads[1],
            "head_dim": case.head_dim,
            "dtype": case.dtype,
            "page_size": None if case.index == "ragged" else case.page_size,
            "max_requests": max(len(case.requests), 1) * case.headroom,
            "max_query_tokens": max(len(self.tensors["q"]), 1) * case.headroom,
            "max_query_len": max(longest, 1) * case.headroom,
        }

    def _draw_request(self, first_row, queries, keys):
        case = self.case
        q, k, v = (
            torch.randn(tokens, heads, case.head_dim, generator=self._generator)
            for tokens, heads in zip(
                (queries, keys, keys), (*case.heads, case.heads[1]), strict=True
            )
        )
        SCORES[case.scores](q, k)
        return Request(first_row, q.to(case.dtype), k.to(case.dtype), v.to(case.dtype))

    def _add_queries(self, rows):
        case = self.case
        (heads, kv_heads), dim = case.heads, case.head_dim
        if case.views == "fused":
            q = _nans((rows, heads + 2 * kv_heads, dim), case.dtype)[:, :heads]
            out = unwritten((rows, heads + 1, dim), case.dtype)[:, 1:]
            lse = unwritten((rows, heads + 1), torch.float32)[:, 1:]
        elif case.views == "odd":
            q = _nans((heads, rows, dim + 8), case.dtype)[..., 8:].transpose(0, 1)
            out = unwritten((heads, rows, dim + 24), case.dtype)[..., 8:-16].transpose(0, 1)
            lse = unwritten((heads, rows), torch.float32).T
        else:
            q = _nans((rows, heads, dim), case.dtype)
            out = unwritten((rows, heads, dim), case.dtype)
            lse = unwritten((rows, heads), torch.float32)
        for request in self.requests:
            q[request.first_row : request.first_row + len(request.q)] = request.q
        self.tensors |= {"q": q, "out": out, "lse": lse}

    def _add_cache(self, *rows):
        """K and V as [*rows, head, dim], all NaN."""
        case = self.case
        heads, dim = case.heads[1], case.head_dim
        if case.views == "fused":
            k, v = _nans((rows[0], 2, *rows[1:], heads, dim), case.dtype).unbind(1)
        elif case.views == "odd":
            k = _nans((*rows, heads + 1, dim + 8), case.dtype)[..., 1:, 8:]
            v = _nans((heads, *rows, dim), case.dtype).movedim(0, -2)
        else:
            k, v = (_nans((*rows, heads, dim), case.dtype) for _ in "kv")
        self.tensors |= {"k": k, "v": v}
        return k, v

    def _add_ragged_kv(self):
        margin = self.case.margin
        starts = list(accumulate((len(request.k) for request in self.requests), initial=margin))
        k, v = self._add_cache(starts[-1] + margin)
        for request, start, end in zip(self.requests, starts, starts[1:], strict=False):
            k[start:end], v[start:end] = request.k, request.v
        self.tensors["kv_indptr"] = _int32(starts)

    def _add_paged_kv(self):
        size = self.case.page_size
        counts = [math.ceil(len(request.k) / size) for request in self.requests]
        k, v = self._add_cache(sum(counts) + 3, size)
        # Page 0 stays NaN: it is where a careless kernel would send the reads that it masks.
        shuffled = 1 + torch.randperm(len(k) - 1, generator=self._generator)
        page_ids = shuffled[: sum(counts)].split(counts) if counts else []
        for request, ids in zip(self.requests, page_ids, strict=True):
            tokens = torch.arange(len(request.k))
            places = (ids[tokens // size], tokens % size)
            k[places], v[places] = request.k, request.v
        if self.case.index == "lists":
            self._add_page_lists(page_ids)
        else:
            self._add_block_table(page_ids)

    def _add_page_lists(self, page_ids):
        case = self.case
        starts = list(accumulate(map(len, page_ids), initial=case.margin))
        pages = _wild(starts[-1] + case.margin)
        for ids, start in zip(page_ids, starts, strict=False):
            pages[start : start + len(ids)] = ids
        last = [(keys - 1) % case.page_size + 1 if keys else 0 for _, keys in case.requests]
        self.tensors |= {"kv_indptr": _int32(starts), "pages": pages, "lens": _int32(last)}

    def _add_block_table(self, page_ids):
        case = self.case
        width = max(map(len, page_ids), default=0) + case.margin
        table = _wild(len(page_ids), width + (0 if case.views == "plain" else 3))[:, :width]
        for row, ids in zip(table, page_ids, strict=True):
            row[: len(ids)] = ids
        self.tensors |= {"pages": table, "lens": _int32([keys for _, keys in case.requests])}


def batches_of_one_shape(cases):
    """Pads each tensor to its largest shape, so that the batches can take turns in one buffer."""
    batches = [Batch(case) for case in cases]
    for name in batches[0].tensors:
        shape = [
            max(sizes) for sizes in zip(*(b.tensors[name].shape for b in batches), strict=True)
        ]
        for batch in batches:
            old = batch.tensors[name]
            if name in ("out", "lse"):
                padded = unwritten(shape, old.dtype)
            else:
                padded = _nans(shape, old.dtype) if old.is_floating_point() else _wild(*shape)
            padded[tuple(map(slice, old.shape))] = old
            batch.tensors[name] = padded
    return batches


def unwritten(shape, dtype):
    tensor = torch.empty(shape, dtype=dtype)
    bits(tensor).fill_(UNWRITTEN)
    return tensor


def _nans(shape, dtype):
    return torch.full(shape, math.nan, dtype=dtype)


def _wild(*shape):
    return _int32(WILD_PAGE_IDS)[torch.arange(math.prod(shape)) % len(WILD_PAGE_IDS)].view(shape)


def _int32(values):
    return torch.tensor(values, dtype=torch.int32)
