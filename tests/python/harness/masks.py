"""The kinds of mask that a case can ask for.

`draw` makes one request's data, `visible` expands that to [queries, keys] for the oracle, `pack`
lays out a whole batch as the library takes it, and `argument` wraps those tensors. Entries that
no request owns say "visible", so reading one shows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

import pagewarp


def pack_bits(flags):
    """Eight entries of the last axis to a byte, lowest bit first."""
    padded = torch.nn.functional.pad(flags, (0, -flags.shape[-1] % 8), value=True)
    return torch.from_numpy(np.packbits(padded.numpy(), axis=-1, bitorder="little")).clone()


@dataclass(frozen=True)
class Custom:
    packed: bool = False
    indptr: torch.dtype = torch.int32
    density: float = 0.6

    def draw(self, queries, keys, generator):
        flags = torch.rand(queries, keys, generator=generator) < self.density
        flags[5::11] = False  # Rows that see nothing.
        return flags

    def visible(self, flags, queries, keys):
        return flags

    def pack(self, drawn, batch):
        margin = torch.ones(batch.case.margin * 8, dtype=torch.bool)
        parts = [flags.flatten() for flags in (margin, *drawn, margin)]
        parts = [pack_bits(part) for part in parts] if self.packed else parts
        tensors = {"custom_mask": torch.cat(parts)}
        if batch.case.index != "single":
            starts = list(accumulate(map(len, parts[:-1])))
            tensors["custom_indptr"] = torch.tensor(starts, dtype=self.indptr)
        return tensors

    def argument(self, on):
        return pagewarp.CustomMask(on["custom_mask"], on.get("custom_indptr"))


@dataclass(frozen=True)
class Tree:
    """Any matrix, not only a tree's, so that nothing may be assumed above the diagonal."""

    packed: bool = False

    def draw(self, queries, keys, generator):
        return torch.rand(queries, queries, generator=generator) < 0.5

    def visible(self, rows, queries, keys):
        earlier = torch.ones(queries, max(keys - queries, 0), dtype=torch.bool)
        return torch.cat([earlier, rows[:, max(queries - keys, 0) :]], 1)

    def pack(self, drawn, batch):
        rows = torch.ones(len(batch.tensors["q"]), batch.spec()["max_query_len"], dtype=torch.bool)
        for request, own in zip(batch.requests, drawn, strict=True):
            rows[request.rows, : len(own)] = own
        return {"tree_mask": pack_bits(rows) if self.packed else rows}

    def argument(self, on):
        return pagewarp.TreeMask(on["tree_mask"])


@dataclass(frozen=True)
class Items:
    unsigned: bool = False  # uint32 and uint16, in place of int32.
    prefix: int | None = None  # Drawn if not given.
    longest: int = 40

    def draw(self, queries, keys, generator):
        prefix = self.prefix
        if prefix is None:
            prefix = int(torch.randint(keys + 1, (), generator=generator))
        entries = []
        while len(entries) < keys - prefix:
            entries += range(int(torch.randint(self.longest, (), generator=generator)) + 2)
        return prefix, torch.tensor(entries[: keys - prefix], dtype=torch.int32)

    def visible(self, items, queries, keys):
        prefix, entries = items
        flags = torch.zeros(queries, keys, dtype=torch.bool)
        for row, p in zip(flags, range(keys - queries, keys), strict=True):
            row[: max(min(p + 1, prefix), 0)] = True
            if p >= prefix:
                row[p + 1 - int(entries[p - prefix]) : p + 1] = True
        return flags

    def pack(self, drawn, batch):
        width = max(len(entries) for _, entries in drawn) + batch.case.margin
        positions = torch.full((len(drawn), width), 0xFFFF, dtype=torch.int32)
        for row, (_, entries) in zip(positions, drawn, strict=True):
            row[: len(entries)] = entries
        prefixes = torch.tensor([prefix for prefix, _ in drawn], dtype=torch.int32)
        if self.unsigned:
            prefixes, positions = prefixes.to(torch.uint32), positions.to(torch.uint16)
        return {"prefix_lens": prefixes, "item_positions": positions}

    def argument(self, on):
        return pagewarp.ItemMask(on["prefix_lens"], on["item_positions"])


@dataclass(frozen=True)
class Blocks:
    queries: int = 16
    keys: int = 48
    # Of block numbers (i, j), for one matrix that all requests share. Else each draws its own.
    pattern: Callable | None = None

    def draw(self, queries, keys, generator):
        shape = (-(-queries // self.queries), -(-keys // self.keys))
        if self.pattern is None:
            return torch.rand(shape, generator=generator) < 0.6
        return self._shared(shape)

    def visible(self, blocks, queries, keys):
        return blocks[torch.arange(queries) // self.queries][:, torch.arange(keys) // self.keys]

    def pack(self, drawn, batch):
        shape = [max(blocks.shape[axis] for blocks in drawn) + batch.case.margin for axis in (0, 1)]
        if self.pattern is not None:
            return {"block_mask": self._shared(shape)[None]}
        packed = torch.ones(len(drawn), *shape, dtype=torch.bool)
        for matrix, blocks in zip(packed, drawn, strict=True):
            matrix[: blocks.shape[0], : blocks.shape[1]] = blocks
        return {"block_mask": packed}

    def argument(self, on):
        return pagewarp.BlockMask(on["block_mask"], self.queries, self.keys)

    def _shared(self, shape):
        return self.pattern(*torch.meshgrid(*map(torch.arange, shape), indexing="ij"))


def checkered(i, j):
    return (i + 2 * j) % 3 != 1
