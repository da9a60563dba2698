"""Runs cases of any origin: the built-in table, FlashInfer's flags or a trace."""

import sys
from collections.abc import Iterator, Sequence

import torch
from tqdm import tqdm

from pagewarp._trace import Call
from pagewarp.bench import _replay, _routines, _runner
from pagewarp.bench._cases import AttentionCase, Case, needs_gpu
from pagewarp.bench._deepseek_cases import IndexerCase
from pagewarp.bench._flags import Routine
from pagewarp.bench._gemm_cases import GemmCase
from pagewarp.bench._moe_cases import MoeCase
from pagewarp.bench._report import Result
from pagewarp.bench._sparse_cases import SparseCase

Item = Case | Routine | Call

_FIRST_FP8_CAPABILITY = (8, 9)
_EIGHT_BITS = {"float8_e4m3fn", "float8_e5m2", "int8"}


def runnable(items: Sequence[Item]) -> Sequence[Item]:
    """A user's own cases run on either device."""
    built_in = [item for item in items if not isinstance(item, Routine | Call)]
    return _runner.runnable(built_in) if built_in else items


def run(items: Sequence[Item], *, with_peers: bool, calibrate: bool) -> Iterator[Result]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if calibrate:
        # Built-in GPU cases already come with their calibration.
        places = {device for item in items if isinstance(item, Routine | Call)}
        places |= {"cpu" for i in items if not isinstance(i, Routine | Call) and not needs_gpu(i)}
        for place in sorted(places):
            yield from _runner.calibrate(place)
    progress = tqdm(items, unit="case", leave=False)
    for item in progress:
        progress.set_description(_name_of(item), refresh=sys.stderr.isatty())
        if isinstance(item, Routine):
            yield from _routines.run(item, device, with_peers=with_peers)
        elif isinstance(item, Call):
            yield from _replay.run(item, device, with_peers=with_peers)
        else:
            yield from _runner.run_case(item, with_peers=with_peers)


def fp8_cases(items: Sequence[Item]) -> set[str]:
    """The names of those whose products the GPU could do in 8 bits."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < _FIRST_FP8_CAPABILITY:
        return set()
    return {_name_of(item) for item in items if set(_dtypes_of(item)) <= _EIGHT_BITS}


def _dtypes_of(item: Item) -> tuple[str, str]:
    if (
        isinstance(item, IndexerCase)
        or (isinstance(item, MoeCase) and item.kind == "fp8block")
        or (isinstance(item, Call) and "request_tokens" in item.fields)
    ):
        return "float8_e4m3fn", "float8_e4m3fn"
    if isinstance(item, Call):
        spec = item.fields.get("spec", {})
        return spec.get("dtype", ""), spec.get("kv_dtype", "")
    if isinstance(item, GemmCase | SparseCase):
        return item.dtype, item.dtype
    case = item.case if isinstance(item, Routine) else item
    return (
        (case.dtype, case.kv_dtype or case.dtype) if isinstance(case, AttentionCase) else ("", "")
    )


def _name_of(item: Item) -> str:
    if isinstance(item, Call):
        return _replay.name_of(item)
    return item.case.name if isinstance(item, Routine) else item.name
