"""Lays a case out as tensors on the CPU, with poison wherever nothing may be read."""

import math
from dataclasses import replace
from itertools import accumulate

import torch

from harness.case import Case
from harness.oracle import bits
from harness.request import draw_request, head_scales

__all__ = ["UNWRITTEN", "Batch", "Case", "batches_of_one_shape", "unwritten"]

WILD_PAGE_IDS = (2**31 - 1, -1, -(2**31), 1 << 24)
UNWRITTEN = -1  # All bits set: a NaN in each float type, and not the one that inputs hold.


class Batch:
    """`tensors` is what the library gets. A test of bad input edits it, and `requests` to match.

    Given `requests`, from other batches, it lays those out in place of the case's own.
    """

    def __init__(self, case, requests=None):
        self._generator = torch.Generator().manual_seed(case.seed)
        if requests is None:
            generators = self._generator, torch.Generator().manual_seed(~case.seed)
            requests = [draw_request(case, *lengths, *generators) for lengths in case.requests]
        self.case = case = replace(case, requests=[(len(r.q), len(r.k)) for r in requests])
        starts = list(accumulate((len(request.q) for request in requests), initial=case.margin))
        self.requests = [replace(r, first_row=s) for r, s in zip(requests, starts, strict=False)]
        self.unused_keys = [request.unused_keys(case) for request in requests]
        self.tensors = {"query_indptr": _int32(starts)}
        self._add_queries(starts[-1] + case.margin)
        if case.paged:
            self._add_paged_kv()
        else:
            self._add_ragged_kv()
        if case.layout == "HND":
            self._put_heads_first()
        self._add_head_options()
        self._add_positions()
        for index, kind in enumerate(case.masks):
            self.tensors |= kind.pack([request.masks[index] for request in requests], self)
        if case.variant:
            arguments = case.variant.arguments.items()
            self.tensors |= {f"variant.{n}": a for n, a in arguments if torch.is_tensor(a)}

    def spec(self):
        """The keywords of a plan for this batch, but for the device."""
        case = self.case
        longest = max((queries for queries, _ in case.requests), default=0)
        return {
            "query_heads": case.heads[0],
            "kv_heads": case.heads[1],
            "head_dim": case.head_dim,
            "value_dim": case.value_dim,
            "dtype": case.dtype,
            "kv_dtype": case.kv_dtype,
            "out_dtype": case.out_dtype,
            "page_size": case.page_size if case.paged else None,
            "max_requests": max(len(case.requests), 1) * case.headroom,
            "max_query_tokens": max(len(self.tensors["q"]), 1) * case.headroom,
            "max_query_len": max(longest, 1) * case.headroom,
            "batch_invariant": case.batch_invariant,
        }

    def _add_queries(self, rows):
        case = self.case
        (heads, dim), (_, out_dim) = case.row_shape("q"), case.row_shape("out")
        dtype, out_dtype = case.dtype, case.dtype_of("out")
        if case.views == "fused":
            q = _nans((rows, heads + 2 * case.heads[1], dim), dtype)[:, :heads]
            out = unwritten((rows, heads + 1, out_dim), out_dtype)[:, 1:]
            lse = unwritten((rows, heads + 1), torch.float32)[:, 1:]
        elif case.views == "odd":
            pad, out_pad = 16 // dtype.itemsize, 16 // out_dtype.itemsize
            q = _nans((heads, rows, dim + pad), dtype)[..., pad:].transpose(0, 1)
            out = unwritten((heads, rows, out_dim + 3 * out_pad), out_dtype)
            out = out[..., out_pad : out_pad + out_dim].transpose(0, 1)
            lse = unwritten((heads, rows), torch.float32).T
        else:
            q = _nans((rows, heads, dim), dtype)
            out = unwritten((rows, heads, out_dim), out_dtype)
            lse = unwritten((rows, heads), torch.float32)
        self.tensors |= {"q": q, "out": out, "lse": lse}
        for name in ("q", "out"):
            self._add_scale(name)
        for request in self.requests:
            q[request.rows] = request.q
            for name in ("q", "out"):
                self._store_scales(name, request.rows, request.scales[name])

    def _add_cache(self, *rows):
        """K and V as [*rows, head, dim], and their scales, all NaN."""
        case = self.case
        (heads, dim), (_, v_dim), dtype = *map(case.row_shape, "kv"), case.dtype_of("k")
        if case.views == "fused":
            width = dim if dim == v_dim else math.ceil(max(dim, v_dim) / 16) * 16
            k, v = _nans((rows[0], 2, *rows[1:], heads, width), dtype).unbind(1)
            k, v = k[..., :dim], v[..., :v_dim]
        elif case.views == "odd":
            pad = 16 // dtype.itemsize
            k = _nans((*rows, heads + 1, dim + pad), dtype)[..., 1:, pad:]
            v = _nans((heads, *rows, v_dim), dtype).movedim(0, -2)
        else:
            k, v = (_nans((*rows, heads, size), dtype) for size in (dim, v_dim))
        self.tensors |= {"k": k, "v": v}
        for name in "kv":
            self._add_scale(name)

    def _add_scale(self, name):
        case, kind = self.case, self.case.scale_kind(name)
        if case.scales_by_token(name):
            *rows, heads, _ = self.tensors[name].shape
            heads = heads if kind == "token" else 1
            if case.views == "plain":
                scale = _nans((*rows, heads), torch.float32)
            else:
                scale = _nans((heads, *rows, 2), torch.float32)[..., 1].movedim(0, -1)
            self.tensors[f"{name}_scale"] = scale
        elif kind in ("tensor", "head"):
            scale = head_scales(case, name)
            self.tensors[f"{name}_scale"] = scale if kind == "head" else scale[0].clone()

    def _store_scales(self, name, places, scales):
        if self.case.scales_by_token(name):
            tensor = self.tensors[f"{name}_scale"]
            tensor[places] = scales[:, : tensor.shape[-1]]

    def _store_kv(self, request, tokens, places):
        for name in "kv":
            bits(self.tensors[name])[places] = bits(getattr(request, name))[tokens]
            self._store_scales(name, places, request.scales[name][tokens])

    def _add_ragged_kv(self):
        margin = self.case.margin
        starts = list(accumulate((len(request.k) for request in self.requests), initial=margin))
        self._add_cache(starts[-1] + margin)
        for request, unused, start in zip(self.requests, self.unused_keys, starts, strict=False):
            tokens = (~unused).nonzero().flatten()
            self._store_kv(request, tokens, start + tokens)
        self.tensors["kv_indptr"] = _int32(starts)

    def _add_paged_kv(self):
        size = self.case.page_size
        counts = [math.ceil(len(request.k) / size) for request in self.requests]
        self._add_cache(sum(counts) + 3, size)
        # Page 0 stays NaN: it is where a careless kernel would send the reads that it masks.
        shuffled = 1 + torch.randperm(sum(counts) + 2, generator=self._generator)
        page_ids = shuffled[: sum(counts)].split(counts) if counts else []
        for request, unused, ids in zip(self.requests, self.unused_keys, page_ids, strict=True):
            tokens = (~unused).nonzero().flatten()
            self._store_kv(request, tokens, (ids[tokens // size], tokens % size))
            unused_pages = unused[: len(unused) // size * size].view(-1, size).all(1).nonzero()
            ids[unused_pages] = _wild(len(unused_pages), 1).long()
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

    def _put_heads_first(self):
        axes = {"k": -2, "v": -2} | {f"{n}_scale": -1 for n in "kv" if self.case.scales_by_token(n)}
        for name, axis in axes.items():
            swapped = self.tensors[name].transpose(axis - 1, axis)
            self.tensors[name] = swapped.contiguous() if self.case.views == "plain" else swapped

    def _add_head_options(self):
        """These depend on the head alone, so batches of one case agree on them."""
        heads = torch.arange(self.case.heads[0])
        if self.case.alibi == "given":
            steepest = 0 if self.case.scores == "zero" else 0.3
            self.tensors["alibi"] = steepest / (1 + heads * 5 % 7) ** 2
        if self.case.sinks:
            self.tensors["sinks"] = torch.where(heads == 1, -math.inf, 5.5 - heads * 3 % 8)

    def _add_positions(self):
        kind, requests = self.case.positions, self.requests
        if kind in ("first_key", "both", "queries"):
            self.tensors["first_key"] = _int32([request.first_key for request in requests])
        if kind in ("first_query", "both"):
            self.tensors["first_query"] = _int32([int(r.positions[:1].sum()) for r in requests])
        if kind == "queries":
            self.tensors["queries"] = _wild(len(self.tensors["q"]))
            for request in requests:
                self.tensors["queries"][request.rows] = request.positions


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
            elif old.is_floating_point():
                padded = _nans(shape, old.dtype)
            else:
                padded = _wild(*shape).to(old.dtype)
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
