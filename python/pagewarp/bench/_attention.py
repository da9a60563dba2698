"""The inputs of an attention case, and pagewarp's way to compute it."""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch

import pagewarp
from pagewarp.bench import _checks
from pagewarp.bench._cases import AttentionCase
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate, environment

_QUICK_REQUESTS = 16


class AttentionWorkload:
    """Standard normal data in shuffled pages. Copies hold equal values, so one reference serves."""

    def __init__(self, case: AttentionCase, device: str = "cuda", *, quick: bool = False) -> None:
        """With `quick`, only a sample of the requests is compared with the reference."""
        self.case = case
        count = len(case.requests)
        self._checked = _checks.sample_rows(count, _QUICK_REQUESTS if quick else count)
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)
        slots = case.page_size or 1  # Ragged KV is indexed like unshuffled pages of one token.
        self._shared_pages = case.shared_prefix // slots
        own_pages = (-(-keys // slots) for _, keys in case.requests)
        self._query_starts = [0, *accumulate(queries for queries, _ in case.requests)]
        self._page_starts = list(accumulate(own_pages, initial=self._shared_pages))
        self.query_indptr = self._int32(self._query_starts)
        self.kv_indptr = self._int32(self._page_starts)
        self.last_page_len = self._int32([(keys - 1) % slots + 1 for _, keys in case.requests])
        pages = self._page_starts[-1]
        self.pages = torch.randperm(pages, generator=self._generator, device=device).int()

        tokens, value_dim = self._query_starts[-1], case.value_dim or case.head_dim
        kv_rows = (pages, case.page_size) if case.page_size else (pages,)
        kv_dtype = case.kv_dtype or case.dtype
        q = self._normal(case.dtype, tokens, case.query_heads, case.head_dim)
        k = self._normal(kv_dtype, *kv_rows, case.kv_heads, case.head_dim)
        v = self._normal(kv_dtype, *kv_rows, case.kv_heads, value_dim)
        self.copies = 1 if device == "cpu" else copies_for(q.nbytes + k.nbytes + v.nbytes)
        self.inputs = [(q, k, v)]
        self.inputs += [(q.clone(), k.clone(), v.clone()) for _ in range(self.copies - 1)]
        out_dtype = torch.bfloat16 if q.itemsize == 1 else q.dtype
        self.out = q.new_empty((tokens, case.query_heads, value_dim), dtype=out_dtype)

        keys = case.shared_prefix + sum(keys for _, keys in case.requests)
        kv_bytes = keys * case.kv_heads * (case.head_dim + value_dim) * k.itemsize
        self.flops = case.flops()
        self.bytes_moved = q.nbytes + self.out.nbytes + kv_bytes

    def kv_index(self) -> pagewarp.PageLists | pagewarp.RaggedKV:
        if self.case.page_size is None:
            return pagewarp.RaggedKV(self.kv_indptr)
        return pagewarp.PageLists(self.kv_indptr, self.pages, self.last_page_len)

    def scheduled_plan(self) -> pagewarp.AttentionPlan:
        with environment({"PAGEWARP_KERNELS": self.case.kernel_set}):
            plan = pagewarp.AttentionPlan(**self.case.spec(), device=self.device)
        plan.schedule(self.query_indptr, self.kv_index(), **self._hints())
        return plan

    def candidate(self, plan: pagewarp.AttentionPlan | None = None) -> Candidate:
        case = self.case
        scheduled = plan or (self._cascade() if case.shared_prefix else self.scheduled_plan())
        options: dict[str, Any] = self._hints() | {"soft_cap": case.soft_cap, "out": self.out}
        if case.tree:
            rows = torch.cat([_binary_tree(queries) for queries, _ in case.requests])
            options["mask"] = pagewarp.TreeMask(rows.to(self.device))

        def call(copy: int) -> object:
            return scheduled.run(*self.inputs[copy], **options)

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
        pages = torch.cat([self.pages[: self._shared_pages], self.pages[first:last]])
        tokens = cache.view(torch.uint8)[pages].view(cache.dtype).flatten(0, 1)
        return tokens[: self.case.shared_prefix + self.case.requests[request][1]]

    def error_of(self, out: torch.Tensor) -> float:
        """Raises WrongResultError unless `out`, [token, head, dim], is this batch's result.

        Returns the worst error of a sampled row, or with FP8 that of the last token.
        """
        rows, exact = self._reference
        worst = _checks.check_rows(out, rows, exact, _checks.ATTENTION_BOUNDS[self.case.dtype])
        if self.case.has_fp8:
            return _checks.check_token(out[-1], exact[-1], _checks.FP8_BOUNDS[self.case.dtype])
        return worst

    def _hints(self) -> dict[str, Any]:
        return {"causal": self.case.causal, "window_left": self.case.window_left}

    def _cascade(self) -> pagewarp.CascadePlan:
        """The shared prefix is the first whole pages of `pages`."""
        spec = self.case.spec()
        with environment({"PAGEWARP_KERNELS": self.case.kernel_set}):
            plan = pagewarp.CascadePlan(**spec, levels=2, device=self.device)
        shared = pagewarp.PageLists(
            self._int32([0, self._shared_pages]), self.pages, self._int32([spec["page_size"]])
        )
        everyone = self._int32([0, len(self.out)])
        plan.schedule([(everyone, shared), (self.query_indptr, self.kv_index())], **self._hints())
        return plan

    @cached_property
    def _reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, v = self.inputs[0]
        q = q.float()
        all_rows, exact = [], []
        for request in self._checked:
            queries, _ = self.case.requests[request]
            sampled = torch.tensor(_checks.sample_rows(queries), device=self.device)
            rows = sampled + self._query_starts[request]
            own_k, own_v = self.tokens_of(k, request), self.tokens_of(v, request)
            visible = self._visible(sampled, queries, len(own_k))
            all_rows.append(rows)
            exact.append(
                _checks.exact_attention(q[rows], own_k, own_v, visible, self.case.soft_cap)
            )
        return torch.cat(all_rows), torch.cat(exact)

    def _visible(self, sampled: torch.Tensor, queries: int, keys: int) -> torch.Tensor:
        """Which keys each of a request's sampled queries sees."""
        distances = (sampled + (keys - queries))[:, None] - torch.arange(keys, device=self.device)
        visible = distances >= (0 if self.case.causal else -queries)
        if self.case.window_left is not None:
            visible &= distances <= self.case.window_left
        if self.case.tree:
            visible[:, -queries:] &= _binary_tree(queries).to(self.device)[sampled]
        return visible

    def _int32(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _normal(self, dtype: str, *shape: int) -> torch.Tensor:
        stored = getattr(torch, dtype)
        drawn = torch.bfloat16 if stored.itemsize == 1 else stored  # PyTorch draws no FP8.
        values = torch.randn(shape, generator=self._generator, dtype=drawn, device=self.device)
        return values.to(stored)


def _binary_tree(nodes: int) -> torch.Tensor:
    """Row t flags node t and its ancestors."""
    rows = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        rows[node] |= rows[(node - 1) // 2]
    return rows
