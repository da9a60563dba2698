#!/usr/bin/env python3
"""Runs compute-sanitizer over each family of kernels in parallel, and sums up the logs.

The cases first run plainly, which compiles their kernels. The exit status is 0 if all is clean.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

CASES = [sys.executable, str(Path(__file__).with_name("sanitize_cases.py"))]
TOOLS = ("memcheck", "synccheck", "racecheck")  # The slowest starts last.
PLAIN, CLEAN = "plain", "clean"
# Corrupt calls of each case. They matter most to memcheck, and racecheck cannot afford them.
CORRUPT_CALLS = {PLAIN: 0, "memcheck": 20, "synccheck": 4, "racecheck": 0}
# The kernels as racecheck can follow them: every lane arrives at an mbarrier, not one for its warp.
VARIABLES = {"racecheck": {"PAGEWARP_KERNEL_DIR": str(Path(__file__).with_name("racecheck"))}}
SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) (error|hazard)", re.MULTILINE)


class Job(NamedTuple):
    tool: str
    kernel_set: str
    family: str


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", metavar="FAMILY", help="those of sanitize_cases.py; all by default")
    add("--tool", action="append", choices=TOOLS, help="all three by default")
    add("--kernels", action="append", default=[], metavar="SET", help="as in sanitize_cases.py")
    add("--large", action="store_true", help="add the large cases, except under racecheck")
    add("--logs", type=Path, default=Path("build/sanitizer-logs"), metavar="FOLDER")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="of each run")
    add("--deadline", type=float, default=540, metavar="SECONDS", help="of all runs together")
    add("--sanitizer", default="compute-sanitizer", metavar="PROGRAM")
    arguments = parser.parse_args()
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    found = shutil.which(arguments.sanitizer) or shutil.which(arguments.sanitizer, path=toolkit)
    if found is None:
        parser.error(f"{arguments.sanitizer} is neither on PATH nor in {toolkit}")
    arguments.sanitizer = found
    return arguments


def list_cases(arguments: argparse.Namespace) -> list[tuple[str, ...]]:
    """Each kernel set that this GPU runs, with each family."""
    sets = [f"--kernels={name}" for name in arguments.kernels]
    command = [*CASES, "--list", *sets, *arguments.families]
    listing = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if listing.returncode != 0:
        sys.exit(listing.returncode)
    return [tuple(line.split()) for line in listing.stdout.splitlines()]


def command_of(job: Job, arguments: argparse.Namespace) -> list[str]:
    command = [*CASES, job.family, "--kernels", job.kernel_set]
    command += ["--corrupt", str(CORRUPT_CALLS[job.tool])]
    if arguments.large and job.tool != "racecheck":
        command.append("--large")
    return command if job.tool == PLAIN else [arguments.sanitizer, "--tool", job.tool, *command]


def verdict_of(tool: str, exit_status: int, log: str) -> str:
    """A run is clean only if the sanitizer says so: it may never have attached."""
    counts = SUMMARY.findall(log)
    if reports := [f"{count} {kind}s" for count, kind in counts if int(count) > 0]:
        return reports[-1]
    if exit_status != 0:
        return f"exit status {exit_status}"
    return CLEAN if counts or tool == PLAIN else "no summary"


def run(job: Job, arguments: argparse.Namespace, deadline: float) -> str:
    start = time.monotonic()
    path = arguments.logs / f"{job.family}-{job.kernel_set}-{job.tool}.log".replace(":", "-")
    path.unlink(missing_ok=True)
    if start >= deadline:
        return "not run"
    with path.open("w") as log:
        process = subprocess.Popen(
            command_of(job, arguments),
            stdout=log,
            stderr=subprocess.STDOUT,
            env=os.environ | VARIABLES.get(job.tool, {}),
            start_new_session=True,
        )
    try:
        status = process.wait(min(arguments.timeout, deadline - start))
        verdict = verdict_of(job.tool, status, path.read_text(errors="replace"))
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)  # The sanitizer, and the program under it.
        process.wait()
        verdict = "timed out"
    print(f"{path.name}: {verdict} ({time.monotonic() - start:.0f} s)\n", end="", flush=True)
    return verdict


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.deadline
    cases, tools = list_cases(arguments), arguments.tool or TOOLS
    arguments.logs.mkdir(parents=True, exist_ok=True)
    verdicts: dict[Job, str] = {}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for phase in ([PLAIN], tools):
            jobs = [Job(tool, *case) for tool in phase for case in cases]
            results = pool.map(lambda job: run(job, arguments, deadline), jobs)
            verdicts.update(zip(jobs, results, strict=True))

    columns = (PLAIN, *tools)
    rows = [("kernels", "family", *columns)]
    rows += [(*case, *(verdicts[Job(tool, *case)] for tool in columns)) for case in cases]
    summary = "".join("".join(f"{cell:16}" for cell in row).rstrip() + "\n" for row in rows)
    (arguments.logs / "summary.txt").write_text(summary)
    print(f"\n{summary}", end="")
    sys.exit(any(verdict != CLEAN for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
