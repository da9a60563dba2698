"""What `pagewarp.flashinfer` costs: host time, and GPU time beside the native call."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._cases import CostCase
from pagewarp.bench._report import OURS, Measurement
from pagewarp.bench._timing import ROUNDS, GraphTimer, host_time
from pagewarp.bench._workload import Candidate
from pagewarp.flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper
from pagewarp.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

ADAPTER = "pagewarp.flashinfer"
_WORKSPACE_BYTES = 128 << 20


class PlannedWrapper:
    """The decode wrapper if every request has one query, and else the paged prefill wrapper."""

    def __init__(self, work: AttentionWorkload) -> None:
        self._work, case = work, work.case
        buffer = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=work.device)
        self._indices = [index.cpu() for index in (work.kv_indptr, work.pages, work.last_page_len)]
        self._sizes = (case.query_heads, case.kv_heads, case.head_dim, case.page_size)
        self._options: dict[str, Any] = {"q_data_type": getattr(torch, case.dtype)}
        self.wrapper: Any
        if all(queries == 1 for queries, _ in case.requests):
            self.wrapper = BatchDecodeWithPagedKVCacheWrapper(buffer)
        else:
            self.wrapper = BatchPrefillWithPagedKVCacheWrapper(buffer)
            self._indices.insert(0, work.query_indptr.cpu())
            self._options["causal"] = case.causal
        self.plan()

    def plan(self) -> None:
        self.wrapper.plan(*self._indices, *self._sizes, **self._options)

    def plan_other_pages(self) -> None:
        *starts, pages, last_page_len = self._indices
        self.wrapper.plan(*starts, pages.flip(0), last_page_len, *self._sizes, **self._options)

    def run(self, copy: int = 0) -> object:
        q, k, v = self._work.inputs[copy]
        return self.wrapper.run(q, (k, v), out=self._work.out)

    def check(self, compute: Callable[[], object]) -> float:
        self._work.out.fill_(torch.nan)
        compute()
        return self._work.error_of(self._work.out)


def jobs(case: CostCase) -> dict[str, Callable[[], Measurement]]:
    work = AttentionWorkload(case.batch)
    if case.kind == "adapter-run-host":
        return {ADAPTER: partial(run_host, work)}
    if case.kind == "adapter-plan-host":
        return {ADAPTER: partial(plan_host, work)}
    both = cache(partial(_in_turn, work))
    return {OURS: lambda: both()[0], ADAPTER: lambda: both()[1]}


def run_host(work: AttentionWorkload) -> Measurement:
    planned = PlannedWrapper(work)
    error = planned.check(planned.run)
    return Measurement(host_time(planned.run), error)


def plan_host(work: AttentionWorkload) -> Measurement:
    """The timed calls replace a wrong plan, and a run after them checks that they did."""
    planned = PlannedWrapper(work)
    planned.plan_other_pages()
    microseconds = host_time(planned.plan)
    return Measurement(microseconds, planned.check(planned.run))


def _in_turn(work: AttentionWorkload) -> list[Measurement]:
    """The native call and the adapter's. Their rounds alternate, so both meet the same clocks."""
    planned = PlannedWrapper(work)
    candidates = work.candidate(), Candidate(planned.run, planned.check)
    timers = [GraphTimer(candidate, work.copies) for candidate in candidates]
    rounds = [[timer.round() for timer in timers] for _ in range(ROUNDS)]
    return [
        Measurement(min(times), timer.error, work.flops, work.bytes_moved)
        for timer, times in zip(timers, zip(*rounds, strict=True), strict=True)
    ]
