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


def gpu_samples(
    enqueue: Callable[[int], object], count: int, warm: int, rest_seconds: float = REST_SECONDS
) -> list[float]:
    """The time between the ends of back-to-back calls. Each call is given its number."""
    marks = [_event() for _ in range(count + 1)]
    torch.cuda.synchronize()
    time.sleep(rest_seconds)
    for index in range(warm):
        enqueue(index)
    marks[0].record()
    for index, mark in enumerate(marks[1:], start=warm):
        enqueue(index)
        mark.record()
    torch.cuda.synchronize()
    return [marks[i].elapsed_time(marks[i + 1]) * 1e3 for i in range(count)]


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

    @property
    def calls(self) -> int:
        """In one replay."""
        return self._calls

    def samples(self, count: int, warm: int, rest_seconds: float = REST_SECONDS) -> list[float]:
        """One for each of `count` replays."""
        replays = gpu_samples(lambda _: self._graph.replay(), count, warm, rest_seconds)
        return [us / self._calls for us in replays]

    def round(self, rest_seconds: float = REST_SECONDS) -> float:
        return statistics.median(self.samples(_TIMED_REPLAYS, _WARM_REPLAYS, rest_seconds))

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


def cpu_samples(compute: Callable[[int], object], count: int, warm: int) -> list[float]:
    """Of calls that return once their work is done. Each call is given its number."""

    def once(index: int) -> float:
        start = time.perf_counter()
        compute(index)
        return (time.perf_counter() - start) * 1e6

    return [once(index) for index in range(warm + count)][warm:]


def cpu_time(compute: Callable[[], object]) -> float:
    return min(cpu_samples(lambda _: compute(), ROUNDS, 0))
