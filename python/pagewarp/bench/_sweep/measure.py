"""Checks and times one shape after another, in a process that a fault may end."""

import statistics
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection

import torch

from pagewarp.bench import _calibration, _costs, _runner, _suite
from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._cases import AttentionCase, CalibrationCase, Case, CostCase
from pagewarp.bench._jobs import job_of
from pagewarp.bench._operations import workload_of
from pagewarp.bench._report import OURS, describe
from pagewarp.bench._sweep.needs import workspace_of
from pagewarp.bench._sweep.records import Timing
from pagewarp.bench._sweep.shape import Shape
from pagewarp.bench._timing import GraphTimer, cpu_time, gpu_samples
from pagewarp.bench._torch_peers import peers_of
from pagewarp.bench._workload import Candidate, Workload

_SLOW_US = 3000  # From here on a call dwarfs its launch, and a graph of 8 would take too long.
_ROUND_US = 30_000
_LEAST_SAMPLES, _MOST_SAMPLES = 3, 9

Send = Callable[[tuple[str, object]], None]


class _ScheduleWorkload:
    """Its work is to read the lengths."""

    copies = 32  # Calls in a graph.
    flops = 0

    def __init__(self, case: AttentionCase, device: str) -> None:
        self._batch = batch = AttentionWorkload(case, device, quick=True)
        index = batch.query_indptr, batch.kv_indptr, batch.last_page_len
        self.bytes_moved = sum(tensor.nbytes for tensor in index)

    def candidate(self) -> Candidate:
        return _costs.scheduler(self._batch)


def workload(case: Case, device: str) -> Workload:
    match case:
        case AttentionCase():
            return AttentionWorkload(case, device, quick=True)
        case CostCase():
            return _ScheduleWorkload(case.batch, device)
        case CalibrationCase(kind="read"):
            return _calibration.ReadWorkload(device)
        case CalibrationCase():
            return _calibration.GemmWorkload(device)
        case _:
            return workload_of(case, device)


def serve(pipe: Connection, device: str) -> None:
    """Measures each shape that arrives, and ends once the device can no longer be used."""
    pipe.send(("ready", _runner.device_name(device)))
    while True:
        shape, barred = pipe.recv()
        if not measure(shape, barred, device, pipe.send):
            return
        pipe.send(("done", None))


def measure(shape: Shape, barred: Collection[str], device: str, send: Send) -> bool:
    """Sends the shape's "facts", and for each implementation a "begin" and a "timing".

    Returns whether the device can still be used.
    """
    case, own = shape.case, "torch" if shape.role == "calibration" else OURS
    send(("begin", Timing(own)))
    try:
        work = workload(case, device)
        peers = peers_of(work) if shape.has_peers else {}
        set_ups = {Timing(own): work.candidate}
        set_ups |= {Timing(name, job_of(case, name)): peers[name] for name in peers}
        facts = {
            "flops": work.flops,
            "bytes_moved": work.bytes_moved,
            "eight_bit": bool(_suite.fp8_cases([case])),
            "workspace_bytes": workspace_of(case, device),
        }
    except Exception as error:  # Such as no memory for the inputs.
        send(("timing", Timing(own, failure=describe(error))))
        return _is_usable(device)
    send(("facts", facts))
    for row, set_up in set_ups.items():
        send(("begin", row))
        try:
            if row.impl in barred:
                raise RuntimeError("it is left out, as it keeps ending the process")
            us, error_seen = one_round(set_up(), work.copies, device)
            send(("timing", Timing(row.impl, row.job, us, error_seen)))
        except Exception as error:
            send(("timing", Timing(row.impl, row.job, failure=describe(error))))
            if not _is_usable(device):
                return False
    return True


def one_round(candidate: Candidate, copies: int, device: str) -> tuple[float, float]:
    """The time of a call, with no rest before it, and the error of its result."""
    if device == "cpu":
        error = candidate.check(lambda: candidate.call(0))
        return cpu_time(lambda: candidate.call(0)), error

    def call(index: int) -> object:
        return candidate.call(index % copies)

    eager_us = min(gpu_samples(call, 2, 1, 0))
    if eager_us > _SLOW_US:
        error = candidate.check(lambda: candidate.call(0))
        return statistics.median(gpu_samples(call, _LEAST_SAMPLES, 1, 0)), error
    timer = GraphTimer(candidate, copies)
    count = min(
        max(int(_ROUND_US / (max(eager_us, 1) * timer.calls)), _LEAST_SAMPLES), _MOST_SAMPLES
    )
    return statistics.median(timer.samples(count, 1, 0)), timer.error


def _is_usable(device: str) -> bool:
    """A fault ruins the context. A failed capture can leave its stream current, or PyTorch's
    generator believing that the capture goes on."""
    if device == "cpu":
        return True
    try:
        torch.rand(1, device=device)
        torch.cuda.synchronize()
        return bool(torch.cuda.current_stream() == torch.cuda.default_stream())
    except RuntimeError:
        return False
