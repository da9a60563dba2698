"""A paged cache whose requests come and go, to drive the FlashInfer adapter as an engine does."""

import math
import random
from contextlib import contextmanager
from itertools import accumulate

import torch

from harness import oracle

HEADS, KV_HEADS, DIM, DTYPE = 8, 2, 128, torch.bfloat16
SIZES = HEADS, KV_HEADS, DIM


def ints(values, device="cpu"):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def offsets(counts, device="cpu"):
    return ints(accumulate(counts, initial=0), device)


def rows(count, heads, device, dim=DIM):
    return torch.randn(count, heads, dim).to(device, DTYPE)


def scratch(device):
    return torch.empty(1024, dtype=torch.uint8, device=device)


class Pool:
    """Hands out shuffled pages of `k` and `v`, which are [pages, page_size, heads, dim] views.

    Free slots hold NaN. `dense` has each request's keys and values, in order, on the CPU.
    """

    def __init__(self, k, v):
        self.k, self.v, self.page_size = k.fill_(math.nan), v.fill_(math.nan), k.shape[1]
        self.free = random.Random(0).sample(range(len(k)), len(k))
        self.pages, self.dense = {}, {}

    def length(self, request):
        return len(self.dense[request][0]) if request in self.dense else 0

    def append(self, request, count):
        """Returns the new keys and values."""
        start, size = self.length(request), self.page_size
        pages = self.pages.setdefault(request, [])
        while len(pages) * size < start + count:
            pages.append(self.free.pop())
        positions = torch.arange(start, start + count)
        slots = torch.tensor(pages, dtype=torch.int64)[positions // size], positions % size
        new = rows(count, KV_HEADS, "cpu"), rows(count, KV_HEADS, "cpu")
        self.k[slots], self.v[slots] = (tensor.to(self.k.device) for tensor in new)
        old = self.dense.get(request, (new[0][:0], new[1][:0]))
        self.dense[request] = [torch.cat(pair) for pair in zip(old, new, strict=True)]
        return new

    def release(self, request):
        pages = self.pages.pop(request)
        self.k[pages] = self.v[pages] = math.nan
        self.free += pages
        del self.dense[request]

    def lists(self, requests, device="cpu"):
        """indptr, indices and last_page_len. An unknown request pads: it has no pages."""
        pages = [self.pages.get(request, []) for request in requests]
        last = ((self.length(request) - 1) % self.page_size + 1 for request in requests)
        indices = ints((page for owned in pages for page in owned), device)
        return offsets(map(len, pages), device), indices, ints(last, device)


def assert_attends(result, q, query_lens, dense, masks=None, bound=None, **options):
    """Holds `out` or `(out, base-2 lse)` against float64. `dense` has each request's k and v."""
    out, lse = result if isinstance(result, tuple) else (result, None)
    options = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}
    parts = zip(q.cpu().split(query_lens), dense, masks or [None] * len(dense), strict=True)
    exact = [oracle.attend(part, *kv, mask=mask, **options) for part, kv, mask in parts]
    exact_out, exact_lse = (torch.cat(column) for column in zip(*exact, strict=True))
    bound = bound or oracle.BOUNDS[DTYPE]
    oracle.assert_rows_close(out.cpu(), exact_out, bound)
    if lse is not None:
        oracle.assert_lse_close(lse.cpu(), exact_lse / math.log(2), bound)


def captured(function, device):
    """On a GPU, a call of the result replays a CUDA graph of `function`. Elsewhere it calls it."""
    function()
    if torch.device(device).type == "cpu":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay():
        graph.replay()
        return result

    return replay


@contextmanager
def never_waiting(device):
    """PyTorch raises if one of its calls in the block waits for the GPU."""
    if torch.device(device).type == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
