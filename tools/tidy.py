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

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "python"))

from harness.kernel_samples import one_of_each_file
from tqdm import tqdm

from pagewarp import Variant, _compile
from pagewarp import _deepseek_kernels as deepseek

ROOT = Path(__file__).resolve().parents[1]
TIDY = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
E4M3 = "float8_e4m3fn"
EVERY_HOOK = Variant(
    """
    float score(float score, Place at) { return score + float(at.key); }
    bool keep(Place at) { return at.key != at.query; }
    void total(float& max, float& sum, Place at) { sum += expf(float(at.query_head) - max); }
    float output(float value, int column, float lse, Place at) {
      return column == at.query ? lse : value;
    }
    """
)

Commands = dict[Path, list[str]]


def host_commands(build: Path) -> Commands:
    """Configures a build of everything, and builds none of it."""
    options = [f"-DPAGEWARP_BUILD_{part}=ON" for part in ("TESTS", "EXAMPLES", "BINDINGS")]
    options += [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_CXX_SCAN_FOR_MODULES=OFF"]
    options += ["-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON"]  # Which would hide a missing include.
    configure = ["cmake", "-S", str(ROOT), "-B", str(build), *options]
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


def sample_kernels() -> dict[str, _compile.Kernel]:
    """Every family of kernels, by name. Attention's configs together take its branches."""
    spec = {"query_heads": 8, "kv_heads": 2, "head_dim": 128, "max_query_tokens": 512}
    plain = spec | {"dtype": "bfloat16"}
    everything = plain | {"features": _compile.FEATURES, "variant": EVERY_HOOK}
    groups = {
        "cascade": _compile.cascade_kernels(90, **plain),
        "copy": _compile.append_kernels(90, "float16", "float16", (128, 128), False),
        "quantise": _compile.append_kernels(90, "bfloat16", E4M3, (128, 72), True),
        "to_fp8": _compile.merge_kernels(90, "bfloat16", E4M3, 3, 128),
        "rows": deepseek.append_mla_kernels(90, "float16", "16-bit"),
        "records": deepseek.append_mla_kernels(90, "bfloat16", "records"),
        "fp8": deepseek.append_indexer_kernels(90, "bfloat16", fp4=False),
        "fp4": deepseek.append_indexer_kernels(90, "float32", fp4=True),
        "sm90": deepseek.indexer_schedule_kernels(90),
        "float32": deepseek.top_k_kernels(90, "float32", "auto"),
        "bfloat16": deepseek.top_k_kernels(86, "bfloat16", "auto"),
    }
    attention = {
        "plain": plain,
        "fp8": spec | {"dtype": E4M3, "out_dtype": E4M3, "page_size": None},
        "everything": everything | {"kv_dtype": E4M3},
    }
    for arch in (86, 90):
        for name, keywords in attention.items():
            groups[f"{name}_sm{arch}"] = _compile.attention_kernels(arch, "auto", **keywords)
        for cache, sparse in (("16-bit", False), ("fp8", False), ("records", True)):
            groups[f"{cache}_cache_sm{arch}"] = deepseek.mla_kernels(
                arch, "bfloat16", cache, sparse=sparse, kernel_set="auto"
            )
        groups[f"paged_fp4_sm{arch}"] = deepseek.indexer_kernels(arch, True, 64, 2, "auto")
        groups[f"ragged_fp8_sm{arch}"] = deepseek.indexer_kernels(arch, False, 32, None, "auto")
    distinct = {
        (kernel.text, kernel.feature_arch): (f"{kernel.entry}_{group}_{index}", kernel)
        for group, kernels in groups.items()
        for index, kernel in enumerate(kernels)
    }
    # A file that both kernel sets share is linted once.
    files = one_of_each_file(80) | one_of_each_file(90)
    return dict(distinct.values()) | files


def kernel_commands(build: Path) -> Commands:
    model = ROOT / "tests/sim/model"
    # A kernel's entry point is defined in a header, which one source includes, and a variant's
    # hooks replace the defaults by hiding them.
    skipped = "-misc-definitions-in-headers,-bugprone-derived-method-shadowing-base-method"
    tidy = [*TIDY, f"--checks={skipped}"]
    flags = ["-std=c++20", f"-I{model}", f"-I{ROOT / 'src'}", "-include", "sim/builtins.h"]
    (build / "kernels").mkdir(exist_ok=True)
    commands = {}
    for name, kernel in sample_kernels().items():
        source = build / "kernels" / f"{name}.cc"
        source.write_text(kernel.text)
        arch = f"-DPW_FEATURE_ARCH={kernel.feature_arch}"
        commands[source] = [*tidy, str(source), "--", *flags, arch]
    return commands


def is_named(source: Path, names: list[str]) -> bool:
    """A name is a file, a folder, or a pattern for the whole path."""
    return any(
        source.is_relative_to(Path(name).resolve()) or fnmatch(str(source), name) for name in names
    )


def lint(command: list[str]) -> str:
    """The findings, or nothing if there are none."""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return "" if result.returncode == 0 else result.stdout or result.stderr or f"{command} failed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=["*"],
        help="only these sources, folders or patterns ('*/kernels/*'), with the headers they use",
    )
    parser.add_argument("--build", type=Path, default=ROOT / "build" / "lint")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    build = args.build.resolve()
    every = host_commands(build) | kernel_commands(build)
    commands = [command for source, command in every.items() if is_named(source, args.names)]
    if not commands:
        parser.error(f"no source matches {' '.join(args.names)}")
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
