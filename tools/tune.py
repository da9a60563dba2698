#!/usr/bin/env python3
"""Compiles, checks and times variants of the kernels on the benchmark's cases.

Each line of FILE is `CASE_GLOB TUNE [KERNEL_DIR]`, the values for PAGEWARP_TUNE and
PAGEWARP_KERNEL_DIR, with "-" for the default. "#" starts a comment. The glob is matched against
the built-in cases, or if none of them fits, against the sweep's shapes. The variants of a case are
timed in turn, on the same inputs. A variant that fails, faults or hangs is reported and left out.
"""

import argparse
import multiprocessing
import os
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pagewarp.bench._cases import CASES, AttentionCase, OperationCase
from pagewarp.bench._report import Measurement, describe
from pagewarp.bench._sweep import every_shape
from pagewarp.bench._sweep.needs import kernels_of
from pagewarp.bench._sweep.shape import Shape
from pagewarp.bench._workload import environment

PTXAS_WARNING = re.compile(r"[1-9]\d* bytes spill|Performance Loss|injected|setmaxnreg.*ignored")


@dataclass(frozen=True)
class Variant:
    tune: str = "-"
    kernel_dir: str = "-"

    def __str__(self) -> str:
        return self.tune if self.kernel_dir == "-" else f"{self.tune} {self.kernel_dir}"

    def variables(self) -> dict[str, str | None]:
        values = {"PAGEWARP_TUNE": self.tune, "PAGEWARP_KERNEL_DIR": self.kernel_dir}
        return {name: None if value == "-" else value for name, value in values.items()}


Sweep = dict[Shape, list[Variant]]


def report(shape: Shape, variant: Variant, text: object) -> None:
    print(f"{shape.name:28} {text}  {variant}", flush=True)


def read_sweep(path: Path) -> Sweep:
    sweep: Sweep = {}
    built_in = [
        Shape(case.name, case, "built-in")
        for case in CASES
        if isinstance(case, AttentionCase | OperationCase)
    ]
    tables = built_in, every_shape()
    for number, line in enumerate(path.read_text().splitlines(), 1):
        fields = shlex.split(line, comments=True)
        if not fields:
            continue
        if len(fields) not in (2, 3):
            raise ValueError(f"{path}:{number}: expected CASE_GLOB TUNE [KERNEL_DIR]")
        matches = ([s for s in table if fnmatchcase(s.name, fields[0])] for table in tables)
        if not (shapes := next(filter(None, matches), None)):
            raise ValueError(f"{path}:{number}: {fields[0]!r} matches no case of a kernel")
        for shape in shapes:
            sweep.setdefault(shape, []).append(Variant(*fields[1:]))
    return sweep


def compile_kernel(kernel: Any, variant: Variant) -> str | None:
    """Prints what ptxas warns of. Returns the failure, if there is one."""
    try:
        log, _ = kernel.compile()
    except Exception as error:
        return describe(error)
    for line in filter(PTXAS_WARNING.search, log.splitlines()):
        print(f"ptxas, {kernel.entry} of {variant}: {line.strip()[:300]}\n", end="", flush=True)
    return None


def compile_folder(sweep: Sweep, kernel_dir: str, arch: int) -> None:
    """Compiles the variants of one kernel folder, and drops those that fail from the sweep."""
    pairs = [(shape, v) for shape in sweep for v in sweep[shape] if v.kernel_dir == kernel_dir]
    failures, kernels, first_users = {}, {}, {}
    for shape, variant in pairs:
        try:
            with environment(variant.variables()):
                found = kernels_of(shape.case, arch)
        except Exception as error:
            failures[shape, variant] = describe(error)
            continue
        kernels[shape, variant] = found
        first_users = dict.fromkeys(found, variant) | first_users
    # The environment belongs to the process, so it stays still while the threads run.
    with (
        environment(Variant(kernel_dir=kernel_dir).variables()),
        ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 32)) as pool,
    ):
        jobs = {kernel: pool.submit(compile_kernel, kernel, v) for kernel, v in first_users.items()}
    for pair, found in kernels.items():
        if failure := next(filter(None, (jobs[kernel].result() for kernel in found)), None):
            failures[pair] = failure
    for (shape, variant), failure in failures.items():
        report(shape, variant, f"DOES NOT BUILD: {failure}")
        sweep[shape] = [other for other in sweep[shape] if other != variant]


def serve_timings(pipe: Connection, args: argparse.Namespace) -> None:
    """The timing process. Before each step it names the variant, so a fault can be traced to it."""
    import torch  # noqa: PLC0415

    from pagewarp.bench._sweep.measure import workload  # noqa: PLC0415
    from pagewarp.bench._timing import GraphTimer  # noqa: PLC0415

    def time_shape(shape: Shape, variants: list[Variant]) -> None:
        work = workload(shape.case, "cuda")
        timers, best = {}, dict.fromkeys(variants, float("inf"))
        for variant in variants:
            pipe.send(("begin", variant))
            try:
                with environment(variant.variables()):
                    candidate = work.candidate()
                    timers[variant] = GraphTimer(candidate, work.copies)
                    if args.profile:
                        with torch.cuda.profiler.profile():
                            candidate.call(0)
            except Exception as error:
                pipe.send(("failed", f"FAILED: {describe(error)}"))
                try:
                    torch.cuda.synchronize()
                except RuntimeError:
                    os._exit(1)  # A fault has ruined the context; a new process takes over.
        for index in range(args.rounds):
            for variant, timer in timers.items():
                pipe.send(("begin", variant))
                best[variant] = min(best[variant], timer.round(args.rest))
                if index == args.rounds - 1:
                    figures = Measurement(best[variant], timer.error, work.flops, work.bytes_moved)
                    pipe.send(("timed", str(figures)))

    has_gpu = torch.cuda.is_available()
    pipe.send(("ready", torch.cuda.get_device_name() if has_gpu else None))
    while has_gpu:
        time_shape(*pipe.recv())
        pipe.send(("done", None))


class Timer:
    """Keeps a timing process alive, and replaces it when a variant faults or hangs."""

    START_SECONDS = 120

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._start()

    def wait_for_gpu(self) -> str | None:
        """The GPU's name, or None if there is none."""
        kind, name = self._receive(self.START_SECONDS)
        if kind != "ready":
            sys.exit("the timing process did not start")
        return name

    def time_shape(self, shape: Shape, variants: list[Variant]) -> int:
        """Returns how many of the variants were timed."""
        waiting, timed, current = list(dict.fromkeys(variants)), 0, None
        self._pipe.send((shape, waiting))
        while True:
            kind, value = self._receive(self._args.timeout)
            if kind == "done":
                return timed
            if kind == "begin":
                current = value
                continue
            if current is None:
                sys.exit(f"the timing process {value} while making the inputs of {shape.name}")
            if current in waiting:
                report(shape, current, value)
                waiting.remove(current)
                timed += kind == "timed"
            if kind == "lost":
                self.stop()
                self._start()
                self.wait_for_gpu()
                return timed + self.time_shape(shape, waiting)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        settings = (far_end, self._args)
        self._process = context.Process(target=serve_timings, args=settings, daemon=True)
        self._process.start()
        far_end.close()

    def _receive(self, seconds: float) -> tuple[str, Any]:
        try:
            return self._pipe.recv() if self._pipe.poll(seconds) else ("lost", "HUNG")
        except (EOFError, ConnectionError):
            return "lost", "CRASHED"


def parse_arguments() -> tuple[argparse.Namespace, Sweep]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--rounds", type=int, default=3, help="report the best of this many (3)")
    parser.add_argument("--rest", type=float, default=0.2, help="seconds before a round (0.2)")
    parser.add_argument("--timeout", type=float, default=15, help="seconds that mean a hang (15)")
    parser.add_argument("--arch", type=int, default=90, help="the GPU's architecture (90)")
    parser.add_argument("--profile", action="store_true", help="mark one call of each for ncu")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        return args, read_sweep(args.file)
    except (OSError, ValueError) as error:
        parser.error(str(error))


def main() -> int:
    args, sweep = parse_arguments()
    wanted = sum(len(set(variants)) for variants in sweep.values())
    timer = Timer(args)  # It loads PyTorch while this process compiles.
    try:
        for kernel_dir in sorted({v.kernel_dir for variants in sweep.values() for v in variants}):
            compile_folder(sweep, kernel_dir, args.arch)
        if gpu := timer.wait_for_gpu():
            print(f"{gpu[:28]:28} {'us':>12} {'TFLOP/s':>8} {'GB/s':>7} {'error':>8}", flush=True)
            good = sum(timer.time_shape(shape, sweep[shape]) for shape in sweep if sweep[shape])
        else:
            good = sum(len(set(variants)) for variants in sweep.values())
            print(f"No GPU, so nothing was timed; {good} of {wanted} compiled.")
    finally:
        timer.stop()
    return int(good < wanted)


if __name__ == "__main__":
    sys.exit(main())
