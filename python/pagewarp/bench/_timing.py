"""The clocks. Every time is in microseconds for one call."""

import math
import statistics
import time
from collections.abc import Callable

import torch

from pagewarp.bench._workload import Candidate

ROUNDS = 3
REST_SECONDS = 0.2  # Lets the card recover from its power limit.
_COLD_BYTES = 256 << 20  # Several times any L2 cache.
_MIN_CALLS = 8
_WARM_REPLAYS = 2
_TIMED_REPLAYS = 9
_HOST_BURST = 64  # Far fewer launches than the driver's queue holds, so none of them blocks.
_HOST_BURSTS = 31


def copies_for(input_bytes: int) -> int:
    """How many copies of the inputs to walk through, so that each call finds L2 cold."""
    return min(max(math.ceil(_COLD_BYTES / input_bytes), 2), 48)


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


class GraphTimer:
    """Back-to-back calls in a CUDA graph, each on the next copy of the inputs."""

    def __init__(self, candidate: Candidate, copies: int) -> None:
        """Checks one eager call, which also compiles, and then the graph that will be timed."""
        candidate.check(lambda: candidate.call(0))
        self._candidate = candidate  # The graph points into memory that this owns.
        self._calls = max(_MIN_CALLS, copies)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for call in range(self._calls):
                candidate.call(call % copies)
        self.error = candidate.check(self._graph.replay)

    def round(self, rest_seconds: float = REST_SECONDS) -> float:
        marks = [_event() for _ in range(_TIMED_REPLAYS + 1)]
        torch.cuda.synchronize()
        time.sleep(rest_seconds)
        for _ in range(_WARM_REPLAYS):
            self._graph.replay()
        marks[0].record()
        for mark in marks[1:]:
            self._graph.replay()
            mark.record()
        torch.cuda.synchronize()
        milliseconds = [marks[i].elapsed_time(marks[i + 1]) for i in range(_TIMED_REPLAYS)]
        return float(statistics.median(milliseconds)) * 1e3 / self._calls

    def best(self) -> float:
        return min(self.round() for _ in range(ROUNDS))


def host_time(enqueue: Callable[[], object]) -> float:
    """The median time that the host spends on a call that only enqueues GPU work."""

    def burst() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_BURST):
            enqueue()
        return (time.perf_counter() - start) * 1e6 / _HOST_BURST

    return statistics.median(burst() for _ in range(_HOST_BURSTS))


def cpu_time(compute: Callable[[], object]) -> float:
    """The best time of a call that returns once its work is done."""

    def once() -> float:
        start = time.perf_counter()
        compute()
        return (time.perf_counter() - start) * 1e6

    return min(once() for _ in range(ROUNDS))
