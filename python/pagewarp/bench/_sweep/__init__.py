"""`pagewarp bench --sweep`: times several hundred shapes once each, and reports the cliffs."""

import os
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from pagewarp._compile import Kernel
from pagewarp.bench._cases import CALIBRATION, CASES, AttentionCase, Case, CostCase
from pagewarp.bench._deepseek_cases import IndexerCase
from pagewarp.bench._sweep import records
from pagewarp.bench._sweep.drawn import drawn_shapes
from pagewarp.bench._sweep.needs import kernels_of
from pagewarp.bench._sweep.records import Record
from pagewarp.bench._sweep.series import growth_shapes, ladder_shapes
from pagewarp.bench._sweep.shape import Shape, family_of
from pagewarp.bench._sweep.supervisor import Supervisor

# Every peer of these does the same job, so their shapes are held against no built-in case.
_SAME_JOB_FAMILIES = {"sparse-mla", "topk", "sample", "filter", "layer", "rope", "moe-bf16"}


def every_shape() -> list[Shape]:
    return [*growth_shapes(), *ladder_shapes(), *drawn_shapes()]


def select(globs: Iterable[str]) -> list[Shape]:
    """The shapes that match, after the calibration and the built-in cases to hold them against."""
    shapes = every_shape()
    patterns = [pattern.strip() for glob in globs for pattern in glob.split(",")]
    for pattern in patterns:
        if not any(fnmatchcase(shape.name, pattern) for shape in shapes):
            families = ", ".join(sorted({family_of(shape.case) for shape in shapes}))
            raise ValueError(
                f"no shape matches {pattern!r}; each name starts with one of {families}"
            )
    chosen = [shape for shape in shapes if any(fnmatchcase(shape.name, p) for p in patterns)]
    held = {family_of(shape.case) for shape in chosen if shape.has_peers} - _SAME_JOB_FAMILIES
    built_in = [case for case in CASES if family_of(case) in held and _is_ordinary(case)]
    return [
        *(Shape(case.name, case, "calibration") for case in CALIBRATION),
        *(Shape(case.name, case, "built-in") for case in built_in),
        *chosen,
    ]


def _is_ordinary(case: Case) -> bool:
    """Whether it has no option that the drawn shapes lack."""
    if isinstance(case, AttentionCase):
        options = (case.value_dim, case.window_left, case.soft_cap, case.tree, case.shared_prefix)
        return not (any(options) or case.batch_invariant or case.kernel_set)
    if isinstance(case, IndexerCase):
        return not (case.schedule or case.shape.ragged)
    return not isinstance(case, CostCase)


def run(shapes: Sequence[Shape], arch: int | None, path: Path | None) -> list[Record]:
    """On the GPU, which has that architecture, or on the CPU if it is None."""
    from tqdm import tqdm  # noqa: PLC0415 (the other commands start faster without it)

    measured = []
    with (
        records.appending(path) as append,
        closing(Supervisor("cuda" if arch else "cpu")) as supervisor,
    ):
        if arch:
            _compile(distinct_kernels(shapes, arch))
        for shape in tqdm(shapes, unit="shape", leave=False, disable=not sys.stderr.isatty()):
            measured.append(supervisor.measure(shape))
            append(measured[-1])
    return measured


def distinct_kernels(shapes: Sequence[Shape], arch: int) -> list[Kernel]:
    """A shape that has none fails later, in a row of its own."""
    kernels: dict[Kernel, None] = {}
    for shape in shapes:
        with suppress(ValueError):
            kernels |= dict.fromkeys(kernels_of(shape.case, arch))
    return list(kernels)


def _compile(kernels: Sequence[Kernel]) -> None:
    """A kernel that does not compile likewise fails in the rows that need it."""

    def fetch(kernel: Kernel) -> None:
        with suppress(RuntimeError):
            kernel.compile()

    print(f"Compiling {len(kernels)} kernels, or finding them in the cache.", file=sys.stderr)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(fetch, kernels))
