"""Index tensors of a batch, and what the docs say that any content of them means."""

from itertools import accumulate, pairwise

import torch

import pagewarp
from harness.scenes.base import ints
from pagewarp import Status

ZEROS = -1  # The slot of a key whose page is outside the cache.


def offsets(counts):
    return ints([0, *accumulate(counts)])


def slots_of(page_ids, length, page_size, cache_pages):
    keys = torch.arange(length)
    pages = page_ids.long()[keys // page_size]
    inside = (pages >= 0) & (pages < cache_pages)
    return (pages * page_size + keys % page_size).where(inside, ZEROS)


class Index:
    """Adds a batch to a scene. `form` is "lists", "table" or "ragged", whose page size is 1."""

    def __init__(self, scene, requests, form, page_size, cache_pages, prefix=""):
        self.form, self.page_size, self.cache_pages = form, page_size, cache_pages
        self._prefix = prefix
        queries, keys = zip(*requests, strict=True)
        self.tokens = sum(queries)
        self.max_tokens, self.max_len = self.tokens + 4, max(queries) + 2
        counts = [-(-length // page_size) for length in keys]
        pages = scene.shuffled(cache_pages)[: sum(counts)]
        tensors = {"query_indptr": (offsets(queries), self.tokens + 1)}
        if form == "table":
            table = torch.nn.utils.rnn.pad_sequence(pages.split(counts), True, -1)
            tensors["pages"] = table, cache_pages
            tensors["lens"] = ints(keys), max(counts) * page_size + 1
        else:
            most = cache_pages if form == "ragged" else len(pages)
            tensors["kv_indptr"] = offsets(counts), most + 1
        if form == "lists":
            tensors["pages"] = pages, cache_pages
            tensors["lens"] = ints([(n - 1) % page_size + 1 for n in keys]), page_size + 1
        for name, (tensor, limit) in tensors.items():
            scene.add_index(prefix + name, tensor, limit)
        scene.scheduled += tuple(prefix + name for name in tensors if name != "pages")

    def arguments(self, on):
        """Those of `schedule`."""
        queries, indptr, pages, lens = self._tensors(on)
        if self.form == "lists":
            return queries, pagewarp.PageLists(indptr, pages, lens)
        if self.form == "table":
            return queries, pagewarp.BlockTable(pages, lens)
        return queries, pagewarp.RaggedKV(indptr)

    def requests(self, data, faults):
        """The number, the rows and the keys' slots of each request whose rows are written."""
        bounds, claimed = self._tensors(data)[0].tolist(), 0
        for number, (start, end) in enumerate(pairwise(bounds)):
            if end <= start:
                continue
            written = start >= 0 and end <= self.max_tokens and end - start <= self.max_len
            if written:
                written = claimed <= start and end <= self.tokens
                claimed = max(claimed, end)
            if (slots := self._slots(data, number)) is None:
                faults.add(Status.BAD_KV_LENGTH, needed=written)
                slots = torch.arange(0)
            if written:
                yield number, slice(start, end), slots
            else:
                faults.add(Status.BAD_QUERY_RANGE)

    def _tensors(self, tensors):
        names = ("query_indptr", "kv_indptr", "pages", "lens")
        return [tensors.get(self._prefix + name) for name in names]

    def _slots(self, data, number):
        """None if the keys reach outside."""
        _, indptr, pages, lens = self._tensors(data)
        if self.form == "table":
            ids, length = pages[number], max(int(lens[number]), 0)
            if length > len(ids) * self.page_size:
                return None
            return slots_of(ids, length, self.page_size, self.cache_pages)
        first, last = indptr[number : number + 2].tolist()
        if last <= first:
            return torch.arange(0)
        if first < 0 or last > (self.cache_pages if self.form == "ragged" else len(pages)):
            return None
        if self.form == "ragged":
            return torch.arange(first, last)
        if not 0 <= lens[number] <= self.page_size:
            return None
        length = (last - first - 1) * self.page_size + int(lens[number])
        return slots_of(pages[first:last], length, self.page_size, self.cache_pages)
