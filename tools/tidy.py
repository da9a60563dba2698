#!/usr/bin/env python3
"""Runs clang-tidy on every C++ source, and on the kernels.

Kernels are linted as host C++, as the simulator compiles them: real specialisations, with the
simulator's model in place of src/device/ptx/.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from tqdm import tqdm

from pagewarp._compile import attention_kernels

ROOT = Path(__file__).resolve().parents[1]
TIDY = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]

Commands = dict[Path, list[str]]


def host_commands(build: Path) -> Commands:
    """Configures a build of everything, and builds none of it."""
    options = [f"-DPAGEWARP_BUILD_{part}=ON" for part in ("TESTS", "EXAMPLES", "BINDINGS")]
    options += [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_CXX_SCAN_FOR_MODULES=OFF"]
    configure = ["cmake", "-S", str(ROOT), "-B", str(build), "--log-level=WARNING", *options]
    subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)
    database = json.loads((build / "compile_commands.json").read_text())
    sources = sorted({Path(entry["file"]) for entry in database})
    tidy = [*TIDY, "-p", str(build), "--extra-arg=-Wno-unknown-warning-option"]
    commands = {}
    for source in sources:
        if source.parent.name == "Unity":  # CMake's file that includes a target's sources.
            commands[source] = [*tidy, "--checks=-bugprone-suspicious-include", str(source)]
        elif not source.is_relative_to(build):
            commands[source] = [*tidy, str(source)]
    return commands


def kernel_commands(build: Path) -> Commands:
    spec = {"query_heads": 8, "kv_heads": 2, "head_dim": 128, "max_query_tokens": 512}
    kernels = {
        kernel.entry: kernel
        for arch in (86, 90)
        for kernel in attention_kernels(arch, "auto", dtype="bfloat16", **spec)
    }
    commands = {}
    for entry, kernel in kernels.items():
        source = build / f"{entry}.cc"
        source.write_text(kernel.text)
        flags = ["-std=c++20", f"-DPW_FEATURE_ARCH={kernel.feature_arch}"]
        flags += [f"-I{ROOT / 'tests/sim/model'}", f"-I{ROOT / 'src'}"]
        # A kernel's entry point is defined in a header, which one source includes.
        commands[source] = [
            *TIDY,
            "--checks=-misc-definitions-in-headers",
            str(source),
            "--",
            *flags,
        ]
    return commands


def lint(command: list[str]) -> str:
    """The findings, or nothing if there are none."""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return "" if result.returncode == 0 else result.stdout or result.stderr or f"{command} failed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("glob", nargs="?", default="*", help="lint only the paths that match")
    parser.add_argument("--build", type=Path, default=ROOT / "build" / "lint")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    build = args.build.resolve()
    every = host_commands(build) | kernel_commands(build)
    commands = [command for source, command in every.items() if fnmatch(str(source), args.glob)]
    if not commands:
        parser.error(f"no source matches {args.glob!r}")
    failures = 0
    with ThreadPoolExecutor(args.jobs) as pool:
        for findings in tqdm(pool.map(lint, commands), total=len(commands), disable=None):
            if findings:
                tqdm.write(findings)
                failures += 1
    print(f"clang-tidy: {failures} of {len(commands)} sources have findings")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
