#!/usr/bin/env python3
"""Runs and checks a small case of every kernel: `compute-sanitizer python tools/sanitize_cases.py`.

Each tensor is an allocation of its own, straight from the driver, so the sanitizer sees its true
bounds. PyTorch stays on the CPU. Arguments choose kernel sets; the default is all of them.
"""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "python"))

import test_cascade
import test_kv_cache
import test_merge
from harness import variants
from harness.batch import Batch, Case
from harness.case import E4M3
from harness.forms import EVERYTHING, FP8_CACHE, FULL_FP8
from harness.step import check
from harness.targets import KERNEL_SETS, DriverTarget

from pagewarp import Status

MIXED = [(1, 200), (70, 70), (3, 0), (0, 9), (40, 275)]
CASES = {
    "pages of 16": Case(MIXED),
    "pages of 3": Case(MIXED, index="table", page_size=3, causal=False),
    "ragged": Case(MIXED, index="ragged"),
    "decode": Case([(1, 17), (1, 2500)]),
    "split": Case([(1, 2500), (20, 4500)], heads=(2, 1)),
    "window": Case(MIXED, window_left=40, sinks=True, positions="queries"),
    "FP8 cache": Case(MIXED, k_scale="head", v_scale="tensor", **FP8_CACHE),
    "full FP8": Case(MIXED, index="ragged", q_scale="token", **FULL_FP8),
    "FP8 rows of 72 bytes": Case(MIXED, head_dim=72, out_dtype=E4M3, **FULL_FP8),
    "heads of 192 and 128": Case(MIXED, head_dim=192, value_dim=128),
    "every option": Case([*MIXED, (2, 2500)], variant=variants.EVERY_HOOK, **EVERYTHING),
}


def faulty_batch() -> Batch:
    batch = Batch(Case([(1, 16), (20, 16), (1, 40), (20, 40)], index="table"))
    for request in (0, 1):
        batch.tensors["pages"][request, 0] = len(batch.tensors["k"])
        batch.requests[request].k[:] = batch.requests[request].v[:] = 0
    batch.tensors["lens"][2] = 1 << 20
    batch.requests[2].forget_keys()
    return batch


def check_merge(target: DriverTarget) -> None:
    states = test_merge.draw_states(3, (7, 3, 72), test_merge.BF16)
    test_merge.assert_merged(*test_merge.merged(target, *states), *states)


def check_cascade(target: DriverTarget) -> None:
    """Runs the placement kernel, and the merge of partial states."""
    test_cascade.check(target, test_cascade.Cascade(test_cascade.TREE), causal=True)


def check_append(target: DriverTarget) -> None:
    bf16 = test_kv_cache.BF16
    test_kv_cache.test_copies_keep_every_bit(target, bf16, (128, 72), "NHD", 5)
    test_kv_cache.test_computed_scales(target, bf16, E4M3, (128, 72), "HND", 16)


OPERATIONS = {"merge": check_merge, "cascade": check_cascade, "append": check_append}


def main() -> None:
    target = DriverTarget(os.environ.get("PAGEWARP_DRIVER_LIBRARY", "libcuda.so.1"))
    available = [name for name in KERNEL_SETS if name != "hopper" or target.is_hopper()]
    if unknown := set(sys.argv[1:]) - set(available):
        sys.exit(f"{', '.join(unknown)}: this GPU's kernel sets are {', '.join(available)}")
    for kernel_set in sys.argv[1:] or available:
        os.environ["PAGEWARP_KERNELS"] = KERNEL_SETS[kernel_set]
        for name, case in CASES.items():
            check(target, case)
            print(f"{kernel_set}, {name}: right", flush=True)
        check(target, faulty_batch(), Status.BAD_PAGE_ID | Status.BAD_KV_LENGTH)
        print(f"{kernel_set}, bad index data: bounded", flush=True)
        for name, check_operation in OPERATIONS.items():
            check_operation(target)
            print(f"{kernel_set}, {name}: right", flush=True)


if __name__ == "__main__":
    main()
