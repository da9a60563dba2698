"""Many calls of many scenes, on several threads. On a GPU each thread has a stream."""

import ctypes
import gc
import os
import random
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

import torch

from harness.stage import Arena, bytes_of
from pagewarp import Status

THREADS, ROUNDS = 4, 10
LONGEST_BURST = 6
KIB, MIB = 1 << 10, 1 << 20
# What each measure may grow by in the median round, and in all rounds after the first. A leak
# shows in every round, and a cache that fills shows in a few.
CPU_SLACK = {
    "heap bytes": (16 * KIB, 16 * MIB),
    "Python objects": (150, 5000),
    "resident bytes": (1 * MIB, 64 * MIB),
}
GPU_SLACK = CPU_SLACK | {
    "heap bytes": (256 * KIB, 64 * MIB),
    "tensor bytes on the GPU": (0, 0),
    "driver bytes on the GPU": (0, 64 * MIB),
}


class _MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


if (_mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)) is not None:  # glibc 2.33
    _mallinfo.restype = _MallocInfo


def host_memory():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    memory = {
        "Python objects": sys.getallocatedblocks(),
        "resident bytes": pages * os.sysconf("SC_PAGE_SIZE"),
    }
    if _mallinfo is not None:
        fields = _mallinfo().fields
        memory["heap bytes"] = fields[4] + fields[7]  # hblkhd and uordblks
    return memory


class Cpu:
    """It has no streams, and a replay is a call of what was captured."""

    slack = CPU_SLACK

    def new_stream(self):
        return nullcontext

    def capture(self, enqueue):
        return enqueue

    def wait(self):
        pass

    def memory(self):
        return host_memory()


class Gpu:
    slack = GPU_SLACK

    def new_stream(self):
        stream = torch.cuda.Stream()
        return lambda: torch.cuda.stream(stream)

    def capture(self, enqueue):
        """No other thread may be running: a capture forbids them to allocate or to wait."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            enqueue()
        return graph.replay

    def wait(self):
        torch.cuda.synchronize()

    def memory(self):
        memory = host_memory() | {"tensor bytes on the GPU": torch.cuda.memory_allocated()}
        if "PYTEST_XDIST_WORKER" not in os.environ:  # The driver counts other processes too.
            free, total = torch.cuda.mem_get_info()
            memory["driver bytes on the GPU"] = total - free - torch.cuda.memory_reserved()
        return memory


def _other_inputs(scene):
    """With one input, a stale partial result would be as good as a fresh one."""
    name, tensor = next((n, t) for n, t in scene.inputs.items() if t.is_floating_point())
    rolled = bytes_of(tensor).view(len(tensor), -1).roll(1, 0)
    return scene.inputs | {name: rolled.view(tensor.dtype).view(tensor.shape)}


class Station:
    """A scene on one thread. Comparisons stay on the device, so the host does not wait."""

    def __init__(self, target, name, scene):
        self.name, self._scene, self._device = name, scene, target.device
        self._arena = Arena(target, scene.tensors, scene.workspace_bytes(target.device))
        self._memory = self._arena.memory.view(torch.int64)
        self._changed = torch.zeros((), dtype=torch.bool, device=target.device)
        self.renew()
        self._starts, self.ends = [], []
        for inputs in (_other_inputs(scene), scene.inputs):
            self._arena.load(inputs | scene.outputs)
            self._starts.append(self._memory.clone())
            self.call.enqueue()
            self.ends.append(self._memory.clone())
        got = self._arena.read()
        scene.check(scene.inputs, got, got)

    def renew(self, allocating=False):
        """Drops any plan for a new one, which may allocate a workspace of its own."""
        on = self._arena.on
        if allocating and self.call.plan is not None:
            on = on | {"workspace": None}
        self.call = self._scene.bind(on, self._device)

    def capture(self, machine):
        self._captured = self.call  # A graph needs its plan.
        self.replay = machine.capture(self.call.enqueue)

    def load(self, which):
        self._memory.copy_(self._starts[which])

    def compare(self, which):
        self._changed.logical_or_((self._memory != self.ends[which]).any())

    def assert_sound(self):
        assert not self._changed, f"{self.name} gave other bits for the same input"
        assert self.call.plan is None or self.call.plan.take_status() == Status.OK, self.name

    def assert_guards_whole(self):
        self._arena.read()


class Worker:
    def __init__(self, target, scenes, machine, seed, report):
        self.stations = [Station(target, name, scene) for name, scene in scenes.items()]
        self._machine, self._stream = machine, machine.new_stream()
        self._rng, self._report = random.Random(seed), report
        for station in self.stations:
            station.capture(machine)

    def run(self, calls):
        with self._stream():
            while calls > 0:
                count = min(calls, len(self.stations), self._rng.randint(1, LONGEST_BURST))
                self._burst(self._rng.sample(self.stations, count))
                calls -= count

    def settle(self):
        """Leaves the same things alive after each round, with two graphs captured anew."""
        for station in self.stations:
            station.assert_sound()
            station.renew()
        for station in self._rng.choices(self.stations, k=2):
            station.capture(self._machine)

    def _burst(self, stations):
        """The calls follow each other directly, so their launches overlap."""
        self._report(f"the soak, last seen at {[station.name for station in stations]}")
        which = self._rng.randrange(2)
        for station in stations:
            station.load(which)
        for station in stations:
            way = self._rng.random()
            if way < 0.1:
                station.renew(allocating=way < 0.05)
            (station.replay if way > 0.5 else station.call.enqueue)()
        for station in stations:
            station.compare(which)


def soak(target, scenes, calls, report):
    """Returns each measure of memory after each round."""
    machine = Cpu() if target.device == "cpu" else Gpu()
    workers = []
    for seed in range(THREADS):
        report("the first calls of the soak")
        workers.append(Worker(target, scenes, machine, seed, report))
    for first, *others in zip(*(worker.stations for worker in workers), strict=True):
        for other in others:
            assert all(map(torch.equal, first.ends, other.ends)), f"{first.name} is not repeatable"

    measures = []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(ROUNDS):
            machine.wait()
            list(pool.map(lambda worker: worker.run(calls // (THREADS * ROUNDS)), workers))
            machine.wait()
            for worker in workers:
                worker.settle()
            measures.append(machine.memory())
    for worker in workers:
        for station in worker.stations:
            station.assert_guards_whole()
    history = {name: [measure[name] for measure in measures] for name in measures[0]}
    _assert_flat(history, machine.slack)
    return history


def _assert_flat(history, slack):
    for name, values in history.items():
        usual = statistics.median(b - a for a, b in pairwise(values))
        each, whole = slack[name]
        assert usual <= each, f"{name} grow by {usual} a round: {values}"
        assert values[-1] - values[0] <= whole, f"{name} grow: {values}"
