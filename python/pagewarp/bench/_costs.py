"""Costs around the kernel: start-up, host time, the schedule, and the CPU back end."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable

import torch

from pagewarp import _native
from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._cases import CostCase
from pagewarp.bench._deepseek_cases import IndexerShape
from pagewarp.bench._indexer import IndexerWorkload
from pagewarp.bench._report import Measurement
from pagewarp.bench._timing import GraphTimer, cpu_time, host_time
from pagewarp.bench._workload import Candidate, Workload

_SCHEDULES_IN_GRAPH = 32


def cold_start(case: CostCase) -> Measurement:
    with tempfile.TemporaryDirectory() as cache:
        return _first_call(case, {"PAGEWARP_CACHE_DIR": cache})


def warm_start(case: CostCase) -> Measurement:
    AttentionWorkload(case.batch).candidate().call(0)  # Fills the cache.
    torch.cuda.synchronize()
    return _first_call(case, {})


def run_host(case: CostCase) -> Measurement:
    work = AttentionWorkload(case.batch)
    plan = work.scheduled_plan()
    (q, k, v), out, causal = work.inputs[0], work.out, case.batch.causal

    def run() -> object:
        return plan.run(q, k, v, causal=causal, out=out)

    error = work.candidate(plan).check(run)
    return Measurement(host_time(run), error)


def schedule_host(case: CostCase) -> Measurement:
    candidate = scheduler(AttentionWorkload(case.batch))
    error = candidate.check(lambda: candidate.call(0))
    return Measurement(host_time(lambda: candidate.call(0)), error)


def schedule_gpu(case: CostCase) -> Measurement:
    timer = GraphTimer(scheduler(AttentionWorkload(case.batch)), _SCHEDULES_IN_GRAPH)
    return Measurement(timer.best(), timer.error)


def indexer_schedule_gpu(shape: IndexerShape) -> Measurement:
    timer = GraphTimer(IndexerWorkload(shape).scheduler(), _SCHEDULES_IN_GRAPH)
    return Measurement(timer.best(), timer.error)


def cpu_threads() -> int:
    """As many as pagewarp's CPU back end uses."""
    return int(_native.function("cpu_threads")())


def on_cpu(work: Workload, set_up: Callable[[], Candidate]) -> Measurement:
    threads = torch.get_num_threads()
    torch.set_num_threads(cpu_threads())
    try:
        candidate = set_up()
        error = candidate.check(lambda: candidate.call(0))
        return Measurement(cpu_time(lambda: candidate.call(0)), error, work.flops, work.bytes_moved)
    finally:
        torch.set_num_threads(threads)


def _first_call(case: CostCase, variables: dict[str, str]) -> Measurement:
    command = [sys.executable, "-m", "pagewarp.bench._first_call", case.name]
    child = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    if child.returncode != 0:
        raise RuntimeError(f"the process ended with {child.returncode}: {child.stderr[-1000:]}")
    microseconds, error = map(float, child.stdout.split()[-2:])
    return Measurement(microseconds, error)


def scheduler(work: AttentionWorkload) -> Candidate:
    """Calls only `schedule`, which is checked by a run that follows it."""
    plan = work.scheduled_plan()
    attention = work.candidate(plan)
    query_indptr, kv_index, causal = work.query_indptr, work.kv_index(), work.case.causal

    def check(schedule: Callable[[], object]) -> float:
        plan.schedule(torch.zeros_like(query_indptr), kv_index)  # Forgets the batch.
        schedule()
        return attention.check(lambda: attention.call(0))

    return Candidate(lambda _: plan.schedule(query_indptr, kv_index, causal=causal), check)
