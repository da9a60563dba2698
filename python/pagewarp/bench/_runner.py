"""Turns cases into results. One that fails is reported, and the rest still run."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn.attention import SDPBackend

from pagewarp.bench import _adapter, _costs
from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._calibration import GemmWorkload, ReadWorkload
from pagewarp.bench._cases import (
    CALIBRATION,
    AttentionCase,
    CalibrationCase,
    Case,
    CostCase,
    needs_gpu,
)
from pagewarp.bench._deepseek_cases import IndexerCase
from pagewarp.bench._operations import workload_of
from pagewarp.bench._peers import dense_sdpa
from pagewarp.bench._report import OURS, Measurement, Result, attempt, describe
from pagewarp.bench._timing import GraphTimer
from pagewarp.bench._torch_peers import peers_of
from pagewarp.bench._workload import Candidate, Workload

Jobs = dict[str, Callable[[], Measurement]]  # By implementation.

_GPU_COSTS = {
    "cold-start": _costs.cold_start,
    "warm-start": _costs.warm_start,
    "run-host": _costs.run_host,
    "schedule-host": _costs.schedule_host,
    "schedule-gpu": _costs.schedule_gpu,
}


def runnable(cases: list[Case]) -> list[Case]:
    """Adds the calibration to a GPU run; with no GPU, drops the cases that need one."""
    gpu_cases = sum(map(needs_gpu, cases))
    if gpu_cases == 0:
        return cases
    if torch.cuda.is_available():
        return [*CALIBRATION, *(case for case in cases if case not in CALIBRATION)]
    print(f"PyTorch finds no GPU: {gpu_cases} of {len(cases)} cases are skipped.", file=sys.stderr)
    return [case for case in cases if not needs_gpu(case)]


def device_name(device: str) -> str:
    if device == "cpu":
        return f"CPU, {_costs.cpu_threads()} threads"
    return torch.cuda.get_device_name()


def measure(work: Workload, set_up: Callable[[], Candidate], device: str) -> Measurement:
    return _costs.on_cpu(work, set_up) if device == "cpu" else _on_gpu(work, set_up)


def calibrate(device: str) -> Iterator[Result]:
    for case in CALIBRATION:
        if device != "cpu":
            yield from run_case(case, with_peers=False)
            continue
        work = ReadWorkload(device) if case.kind == "read" else GemmWorkload(device)
        yield Result(case.name, "torch", device_name(device), measure(work, work.candidate, device))


def run_case(case: Case, *, with_peers: bool) -> Iterator[Result]:
    device = device_name("cuda" if needs_gpu(case) else "cpu")
    try:
        jobs = _jobs(case, with_peers=with_peers)
    except Exception as error:  # Such as no memory for the inputs, or a broken device.
        yield Result(case.name, OURS, device, failure=describe(error))
        return
    for impl, job in jobs.items():
        yield attempt(case.name, impl, device, job)


def _jobs(case: Case, *, with_peers: bool) -> Jobs:
    match case:
        case AttentionCase():
            return _gpu_jobs(AttentionWorkload(case), with_peers=with_peers)
        case IndexerCase(schedule=True):
            return {OURS: partial(_costs.indexer_schedule_gpu, case.shape)}
        case CalibrationCase():
            card = ReadWorkload() if case.kind == "read" else GemmWorkload()
            return {"torch": partial(_on_gpu, card, card.candidate)}
        case CostCase(kind="cpu"):
            work = AttentionWorkload(case.batch, "cpu")
            peer = partial(dense_sdpa, work, SDPBackend.FLASH_ATTENTION, torch.float32)
            return {
                OURS: partial(_costs.on_cpu, work, work.candidate),
                "torch-float32": partial(_costs.on_cpu, work, peer),
            }
        case CostCase(kind="adapter-run-host" | "adapter-plan-host" | "adapter-gpu"):
            return _adapter.jobs(case)
        case CostCase():
            return {OURS: partial(_GPU_COSTS[case.kind], case)}
        case _:
            return _gpu_jobs(workload_of(case, "cuda"), with_peers=with_peers)


def _gpu_jobs(work: Workload, *, with_peers: bool) -> Jobs:
    set_ups = {OURS: work.candidate, **(peers_of(work) if with_peers else {})}
    return {impl: partial(_on_gpu, work, set_up) for impl, set_up in set_ups.items()}


def _on_gpu(work: Workload, set_up: Callable[[], Candidate]) -> Measurement:
    timer = GraphTimer(set_up(), work.copies)
    return Measurement(timer.best(), timer.error, work.flops, work.bytes_moved)
