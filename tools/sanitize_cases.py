#!/usr/bin/env python3
"""Runs and checks a tiny case of every kernel, for compute-sanitizer. See also sanitize.py.

Each tensor is an allocation of its own, straight from the driver, so the sanitizer sees its true
bounds. PyTorch stays on the CPU.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "python"))

import torch
from harness.scenes import FAMILIES
from harness.stage import stage_for
from harness.targets import KERNEL_SETS, USUAL_KERNEL_SETS, DriverTarget
from harness.trial import Trial


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--kernels", action="append", choices=KERNEL_SETS, help="a kernel set")
    parser.add_argument("--corrupt", type=int, default=0, metavar="N", help="calls of each case")
    parser.add_argument("--large", action="store_true", help="add more types, options and tiles")
    parser.add_argument("--unchecked", action="store_true", help="only launch the tiny cases")
    parser.add_argument("--list", action="store_true", help="print each kernel set and family")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"{', '.join(sorted(unknown))}: the families are {', '.join(FAMILIES)}")
    return arguments


def run_family(target: DriverTarget, family: str, arguments: argparse.Namespace) -> None:
    for name, make in FAMILIES[family].items():
        print(f"  {name}", flush=True)
        scene = make()
        if arguments.unchecked:
            stage = stage_for(target, scene)
            scene.bind(stage.on, target.device).enqueue()
            stage.read()
            continue
        trial = Trial(target, scene)
        for seed in range(arguments.corrupt if scene.limits else 0):
            print(f"  {name}, corrupt with seed {seed}", flush=True)
            trial.run(seed)
    if arguments.large:
        from sanitize_large_cases import CHECKS  # noqa: PLC0415

        for check in CHECKS[family]:
            print(f"  {check.__name__}", flush=True)
            check(target)


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    target = DriverTarget(os.environ.get("PAGEWARP_DRIVER_LIBRARY", "libcuda.so.1"))
    usual = [name for name in USUAL_KERNEL_SETS if name != "hopper" or target.is_hopper()]
    if "hopper" in (arguments.kernels or ()) and "hopper" not in usual:
        sys.exit("the Hopper kernels need sm_90")
    for kernel_set in arguments.kernels or usual:
        os.environ["PAGEWARP_KERNELS"] = KERNEL_SETS[kernel_set]
        for family in arguments.families or FAMILIES:
            print(kernel_set, family, flush=True)
            if not arguments.list:
                run_family(target, family, arguments)


if __name__ == "__main__":
    main()
