"""The inputs of an attention case, and pagewarp's way to compute it."""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

import torch

import pagewarp
from pagewarp.bench import _checks
from pagewarp.bench._cases import AttentionCase
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate, environment


class AttentionWorkload:
    """Standard normal data in shuffled pages. Copies hold equal values, so one reference serves."""

    def __init__(self, case: AttentionCase, device: str = "cuda") -> None:
        self.case = case
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)
        slots = case.page_size or 1  # Ragged KV is indexed like unshuffled pages of one token.
        self._query_starts = [0, *accumulate(queries for queries, _ in case.requests)]
        self._page_starts = [0, *accumulate(-(-keys // slots) for _, keys in case.requests)]
        self.query_indptr = self._int32(self._query_starts)
        self.kv_indptr = self._int32(self._page_starts)
        self.last_page_len = self._int32([(keys - 1) % slots + 1 for _, keys in case.requests])
        pages = self._page_starts[-1]
        self.pages = torch.randperm(pages, generator=self._generator, device=device).int()

        kv_rows = (pages, case.page_size) if case.page_size else (pages,)
        q = self._normal(self._query_starts[-1], case.query_heads, case.head_dim)
        k = self._normal(*kv_rows, case.kv_heads, case.head_dim)
        v = self._normal(*kv_rows, case.kv_heads, case.head_dim)
        self.copies = 1 if device == "cpu" else copies_for(q.nbytes + k.nbytes + v.nbytes)
        self.inputs = [(q, k, v)]
        self.inputs += [(q.clone(), k.clone(), v.clone()) for _ in range(self.copies - 1)]
        self.out = torch.empty_like(q)

        keys = sum(keys for _, keys in case.requests)
        self.flops = case.flops()
        self.bytes_moved = 2 * q.nbytes + 2 * keys * case.kv_heads * case.head_dim * k.itemsize

    def kv_index(self) -> pagewarp.PageLists | pagewarp.RaggedKV:
        if self.case.page_size is None:
            return pagewarp.RaggedKV(self.kv_indptr)
        return pagewarp.PageLists(self.kv_indptr, self.pages, self.last_page_len)

    def scheduled_plan(self) -> pagewarp.AttentionPlan:
        with environment({"PAGEWARP_KERNELS": self.case.kernel_set}):
            plan = pagewarp.AttentionPlan(**self.case.spec(), device=self.device)
        plan.schedule(self.query_indptr, self.kv_index(), causal=self.case.causal)
        return plan

    def candidate(self, plan: pagewarp.AttentionPlan | None = None) -> Candidate:
        scheduled = plan or self.scheduled_plan()

        def call(copy: int) -> object:
            q, k, v = self.inputs[copy]
            return scheduled.run(q, k, v, causal=self.case.causal, out=self.out)

        def check(compute: Callable[[], object]) -> float:
            self.out.fill_(torch.nan)
            compute()
            if status := scheduled.take_status():
                raise _checks.WrongResultError(f"the plan's status is {status!r}")
            return self.error_of(self.out)

        return Candidate(call, check)

    def tokens_of(self, cache: torch.Tensor, request: int) -> torch.Tensor:
        """A request's keys or values, as [token, head, dim]."""
        first, last = self._page_starts[request : request + 2]
        if self.case.page_size is None:
            return cache[first:last]
        return cache[self.pages[first:last]].flatten(0, 1)[: self.case.requests[request][1]]

    def error_of(self, out: torch.Tensor) -> float:
        """Raises WrongResultError unless `out`, [token, head, dim], is this batch's result."""
        rows, exact = self._reference
        return _checks.check_rows(out, rows, exact, _checks.ATTENTION_BOUNDS[self.case.dtype])

    @cached_property
    def _reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, v = self.inputs[0]
        all_rows, exact = [], []
        for request, (queries, keys) in enumerate(self.case.requests):
            sampled = torch.tensor(_checks.sample_rows(queries), device=self.device)
            rows = sampled + self._query_starts[request]
            last_keys = sampled + (keys - queries) if self.case.causal else None
            own_k, own_v = self.tokens_of(k, request), self.tokens_of(v, request)
            all_rows.append(rows)
            exact.append(_checks.exact_attention(q[rows], own_k, own_v, last_keys))
        return torch.cat(all_rows), torch.cat(exact)

    def _int32(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _normal(self, *shape: int) -> torch.Tensor:
        dtype = getattr(torch, self.case.dtype)
        return torch.randn(shape, generator=self._generator, dtype=dtype, device=self.device)
