"""Keeps a measuring process alive, and replaces it when a shape faults or hangs."""

import multiprocessing
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from pagewarp.bench._report import OURS
from pagewarp.bench._sweep.records import Record, Timing
from pagewarp.bench._sweep.shape import Shape, family_of, sizes_of

_START_SECONDS = 180
_SILENT_SECONDS = 40
_MOST_ENDINGS = 2  # That a peer may cause, as each new process costs seconds.


def _serve(pipe: Connection, device: str) -> None:
    from pagewarp.bench._sweep.measure import serve  # noqa: PLC0415 (it imports PyTorch)

    try:
        serve(pipe, device)
    except (EOFError, BrokenPipeError, KeyboardInterrupt):  # The sweep has ended.
        return


class Supervisor:
    """Its process starts at once, so that PyTorch loads while the kernels compile."""

    def __init__(
        self,
        device: str,
        serve: Callable[[Connection, str], None] = _serve,
        silent_seconds: float = _SILENT_SECONDS,
    ) -> None:
        self._device, self._serve, self._silent_seconds = device, serve, silent_seconds
        self._endings: Counter[str] = Counter()
        self._start()

    def close(self) -> None:
        self._process.kill()
        self._process.join(self._silent_seconds)
        self._pipe.close()

    def measure(self, shape: Shape) -> Record:
        start, case = time.monotonic(), shape.case
        name = self._wait_until_ready()
        record = Record(shape.name, family_of(case), shape.role, shape.series, sizes_of(case), name)
        barred = {impl for impl, count in self._endings.items() if count >= _MOST_ENDINGS}
        self._pipe.send((shape, barred - {OURS}))
        timings, current = {}, Timing(OURS)
        while (message := self._receive(self._silent_seconds))[0] != "done":
            kind, content = message
            if kind == "facts":
                record = replace(record, **content)
            elif kind == "begin":
                current = content
            elif kind == "timing":
                timings[content.impl] = content
            else:
                timings.setdefault(current.impl, replace(current, failure=content))
                self._endings[current.impl] += 1
                self.close()
                self._start()
                break
        seconds = round(time.monotonic() - start, 3)
        return replace(record, seconds=seconds, timings=tuple(timings.values()))

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=self._serve, args=(theirs, self._device), daemon=True
        )
        self._process.start()
        theirs.close()
        self._device_name: str | None = None

    def _wait_until_ready(self) -> str:
        if self._device_name is None:
            kind, content = self._receive(_START_SECONDS)
            if kind != "ready":
                raise RuntimeError(f"the measuring process did not start: {content}")
            self._device_name = str(content)
        return self._device_name

    def _receive(self, seconds: float) -> tuple[str, Any]:
        """The next message, or "lost" and the reason."""
        try:
            if not self._pipe.poll(seconds):
                return "lost", f"there was no result after {seconds:g} s"
            kind, content = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            return "lost", f"the process ended with status {self._process.exitcode}"
        return kind, content
