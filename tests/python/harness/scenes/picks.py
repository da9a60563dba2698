"""Top-k and the indexer. Their data is such that every result is exact."""

import torch

import pagewarp
from harness.scenes.base import E4M3, F32, I32, Faults, Scene, assert_same, ints, unwritten
from harness.scenes.batches import ZEROS, slots_of
from pagewarp import Status

INT_MAX = 2**31 - 1


def _best(scores, k):
    """The places of the k largest, in order. Of equal scores, the lower places win."""
    return scores.argsort(descending=True, stable=True)[:k].sort().values.tolist()


def _slot(table, row, entry, page_size, offset):
    """-1 if the table has no such page, or the slot does not fit."""
    listed = 0 <= row < len(table) and 0 <= entry < len(table[row])
    page = table[row][entry] if listed else -1
    return page * page_size + offset if 0 <= page * page_size <= INT_MAX - offset else -1


def _padded(rows, width):
    return torch.tensor([row + [-1] * (width - len(row)) for row in rows]).to(I32)


class TopK(Scene):
    """Picks go through a page table, or else have offsets added."""

    k, page_size = 20, 3

    def __init__(self, rows, columns, table):
        super().__init__()
        self.inputs["scores"] = self.integers(0, columns // 2, rows, columns, dtype=F32)
        self.add_index("starts", self.integers(0, 20, rows), columns)
        self.add_index("lengths", ints([columns - 20, 7, columns // 2, 0, 90][:rows]), columns + 1)
        if table:
            width = columns // self.page_size + 4
            self.add_index("page_table", self.integers(0, 999, 3, width), INT_MAX // self.page_size)
            self.add_index("table_rows", self.integers(0, 3, rows), 3)
            self.add_index("table_starts", self.integers(0, 4, rows), width)
        else:
            self.add_index("offsets", self.integers(0, 999, rows), 999)
        self.outputs = {name: unwritten(rows, self.k, dtype=I32) for name in ("out", "raw_indices")}
        self.add_status()

    def run(self, on):
        paging = {"page_size": self.page_size} if "page_table" in on else {}
        pagewarp.top_k(k=self.k, **paging, **{name: on[name] for name in self.tensors})

    def check(self, data, got, clean):
        faults, raw, out = Faults(), [], []
        lists = {name: data[name].tolist() for name in self.limits}
        for row, scores in enumerate(data["scores"]):
            start, length = lists["starts"][row], lists["lengths"][row]
            if length > 0 and (start < 0 or start + length > len(scores)):
                faults.add(Status.BAD_KV_LENGTH)
            begin = max(start, 0)
            inside = scores[begin : max(start + length, begin)]
            raw.append([begin - start + place for place in _best(inside, self.k)])
            out.append([self._transformed(lists, row, pick, faults) for pick in raw[-1]])
        assert_same(got["raw_indices"], _padded(raw, self.k), "raw_indices")
        assert_same(got["out"], _padded(out, self.k), "out")
        return faults

    def _transformed(self, lists, row, pick, faults):
        if "offsets" in lists:
            return pick + lists["offsets"][row]
        page, offset = divmod(pick, self.page_size)
        entry = lists["table_starts"][row] + page
        slot = _slot(lists["page_table"], lists["table_rows"][row], entry, self.page_size, offset)
        if slot < 0:
            faults.add(Status.BAD_PAGE_ID)
        return slot


class Indexer(Scene):
    """Small integers for queries, keys and weights make the logits exact on any device."""

    rows, heads, slots, columns = 6, 32, 256, 150

    def __init__(self, fp4):
        super().__init__()
        shapes = (self.rows, self.heads, 128), (self.slots, 128)
        q, k = (self.integers(-2, 3, *shape) for shape in shapes)
        weights = self.inputs["weights"] = self.integers(-3, 4, self.rows, self.heads, dtype=F32)
        logits = (weights[..., None] * (q.float() @ k.float().T).relu()).sum(1)
        self._logits = torch.cat([logits, torch.zeros(self.rows, 1)], 1)
        if fp4:
            codes = (ints([12, 10, 0, 2, 4], torch.uint8)[t + 2] for t in (q, k))
            self.inputs["q"], self._k = (t[..., ::2] | t[..., 1::2] << 4 for t in codes)
            self.inputs["q_scales"] = torch.full(weights.shape, 0x7F7F7F7F, dtype=I32)
            self._k_scales = torch.full((self.slots,), 0x7F7F7F7F, dtype=I32)
        else:
            self.inputs["q"], self._k = q.float().to(E4M3), k.float().to(E4M3)
            self._k_scales = torch.ones(self.slots)
        self.outputs["out"] = unwritten(self.rows, self.columns, dtype=F32)
        self.add_status()

    def run(self, on):
        pagewarp.indexer_logits(**self.arguments(on))

    def arguments(self, on):
        shared = {name: on.get(name) for name in ("q", "q_scales", "weights", "out", "status")}
        return shared | {"keys": self.keys(on)}

    def check(self, data, got, clean):
        faults, wanted = Faults(), self.outputs["out"].clone()
        for row in range(self.rows):
            first, slots = self.slots_of_row(data, row, faults)
            wanted[row, first : first + len(slots)] = self._logits[row, slots]
        right = (got["out"] == wanted) | (got["out"].view(I32) == wanted.view(I32))
        assert right.all(), f"logit {(~right).nonzero()[0].tolist()} is wrong"
        return faults


class RaggedIndexer(Indexer):
    def __init__(self):
        super().__init__(fp4=False)
        self.inputs |= {"k": self._k, "k_scales": self._k_scales}
        self.add_index("starts", ints([0, 0, 3, 3, 100, 140]), self.columns)
        self.add_index("ends", ints([40, 41, 150, 3, 133, 149]), self.columns + 1)

    def keys(self, on):
        return pagewarp.RaggedIndexerKeys(on["k"], on["k_scales"], on["starts"], on["ends"])

    def slots_of_row(self, data, row, faults):
        start, end = int(data["starts"][row]), int(data["ends"][row])
        if start < end and (start < 0 or end > self.columns):
            faults.add(Status.BAD_KV_LENGTH)
        first = min(max(start, 0), self.columns)
        return first, torch.arange(first, max(min(end, self.columns), first))


class PagedIndexer(Indexer):
    """Two rows for each request, and a schedule of any content."""

    page_size = 32

    def __init__(self, fp4):
        super().__init__(fp4)
        pages = self.slots // self.page_size
        parts = [t.view(torch.uint8).view(pages, -1) for t in (self._k, self._k_scales)]
        self.inputs["cache"] = torch.cat(parts, 1).view(pages, self.page_size, -1)
        self.add_index("pages", self.integers(0, pages, 3, 5), pages)
        self.add_index("lengths", ints([150, 33, 70]), self.columns + 1)
        self.add_index("schedule", ints([[0, 0], [0, 1], [1, 0], [2, 0], [3, 0]]), 4)

    def keys(self, on):
        return pagewarp.PagedIndexerKeys(on["cache"], on["pages"], on["lengths"], on["schedule"])

    def slots_of_row(self, data, row, faults):
        length = max(int(data["lengths"][row // 2]) - 1 + row % 2, 0)
        if length > self.columns:
            faults.add(Status.BAD_KV_LENGTH)
        ids, pages = data["pages"][row // 2], len(data["cache"])
        slots = slots_of(ids, min(length, self.columns), self.page_size, pages)
        if (slots == ZEROS).any():
            faults.add(Status.BAD_PAGE_ID)
        return 0, slots


class IndexerSelect(PagedIndexer):
    """The schedule is made from the lengths, whatever they are."""

    k = 40

    def __init__(self):
        super().__init__(fp4=False)
        del self.limits["schedule"]
        self.outputs["schedule"] = self.inputs.pop("schedule")
        self.outputs["out"] = unwritten(self.rows, self.k, dtype=I32)

    def workspace_bytes(self, device):
        sizes = pagewarp.indexer_select_workspace_size(self.rows, self.columns, device=device)
        return sizes.preferred

    def run(self, on):
        pagewarp.indexer_schedule(on["lengths"], out=on["schedule"])
        sizes = {"k": self.k, "max_keys": self.columns}
        pagewarp.indexer_select(**self.arguments(on), **sizes, workspace=on["workspace"])

    def check(self, data, got, clean):
        faults, table, out = Faults(), data["pages"].tolist(), []
        for row in range(self.rows):
            _, slots = self.slots_of_row(data, row, faults)
            places = (
                divmod(key, self.page_size) for key in _best(self._logits[row, slots], self.k)
            )
            out.append([_slot(table, row // 2, page, self.page_size, at) for page, at in places])
        assert_same(got["out"], _padded(out, self.k), "out")
        return faults
