"""Measures a case that FlashInfer's flags describe, for pagewarp and for each peer."""

import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from tqdm import tqdm

from pagewarp.bench import _flags, _peers, _runner, _timing
from pagewarp.bench._checks import WrongResultError
from pagewarp.bench._deepseek_cases import LATENT, MlaCase
from pagewarp.bench._mla import MlaWorkload
from pagewarp.bench._report import OURS, Measurement, Result, attempt, describe
from pagewarp.bench._shaped import ShapedWorkload
from pagewarp.bench._workload import Candidate

_Work = ShapedWorkload | MlaWorkload

_DRIVEN_BACKENDS = ("fa2", "fa2_tc", "fa3", "auto")


def run(routine: _flags.Routine, device: str, *, with_peers: bool) -> Iterator[Result]:
    _announce(routine, device)
    case, place = routine.case, _runner.device_name(device)
    try:
        work: _Work = (
            MlaWorkload(case, device) if isinstance(case, MlaCase) else ShapedWorkload(case, device)
        )
    except RuntimeError as error:
        yield Result(case.name, OURS, place, failure=describe(error))
        return
    set_ups: dict[str, Callable[[], Candidate] | str] = {OURS: work.candidate}
    for backend in routine.flags.backends:
        if backend != OURS:
            set_up = (
                partial(_flashinfer_mla, work, backend)
                if isinstance(work, MlaWorkload)
                else partial(_flashinfer, routine, work, backend)
            )
            set_ups[f"flashinfer-{backend}"] = _why_not(routine, backend, device) or set_up
    if with_peers and isinstance(work, ShapedWorkload):
        set_ups |= _peers.torch_peers(work)
    for impl, entry in set_ups.items():
        if isinstance(entry, str):
            yield Result(case.name, impl, place, skipped=entry)
        else:
            yield attempt(case.name, impl, place, partial(_measure, routine, work, entry))


def _announce(routine: _flags.Routine, device: str) -> None:
    flags, name = routine.flags, routine.case.name
    notices = list(routine.notices)
    if device == "cpu":
        unused = [flag for flag in ("no_cuda_graph", "use_cuda_events") if getattr(flags, flag)]
        notices += [f"--{flag} has no effect on the CPU" for flag in unused]
    for notice in notices:
        tqdm.write(f"{name}: {notice}", file=sys.stderr)
    if flags.generate_repro_command:
        tqdm.write(f"{name}: {routine.command}")
    if flags.verbose:
        tqdm.write(f"{name}: {flags.routine} on {device}, with the plan {routine.case.spec()}")
    if flags.verbose > 1:
        tqdm.write(f"{name}: queries and keys of each request: {list(routine.requests)}")


def _measure(routine: _flags.Routine, work: _Work, set_up: Callable[[], Candidate]) -> Measurement:
    flags, candidate = routine.flags, set_up()
    errors, mismatches = [], []

    def check(compute: Callable[[], object]) -> float:
        if not flags.refcheck:
            compute()
            return 0
        try:
            errors.append(candidate.check(compute))
        except WrongResultError as wrong:
            if not flags.allow_output_mismatch:
                raise
            mismatches.append(str(wrong))
        return 0

    counts = flags.num_iters, flags.dry_run_iters
    if work.device != "cpu" and not flags.no_cuda_graph:
        times = _timing.GraphTimer(Candidate(candidate.call, check), work.copies).samples(*counts)
    else:
        check(lambda: candidate.call(0))
        sample = _timing.cpu_samples if work.device == "cpu" else _timing.gpu_samples
        times = sample(lambda index: candidate.call(index % work.copies), *counts)
    return Measurement(
        statistics.median(times),
        max(errors) if errors and not mismatches else None,
        routine.flops(),
        work.bytes_moved,
        std_us=statistics.pstdev(times),
        mismatch=mismatches[0] if mismatches else None,
    )


def _why_not(routine: _flags.Routine, backend: str, device: str) -> str | None:
    if absence := _peers.flashinfer_absence():
        return absence
    if device == "cpu":
        return "FlashInfer needs a GPU"
    if backend not in _DRIVEN_BACKENDS:
        return f"of FlashInfer's back ends, only {', '.join(_DRIVEN_BACKENDS)} can be timed here"
    case = routine.case
    if isinstance(case, MlaCase) and (case.fp8 or case.fp8_queries):
        return "its MLA is timed here only in 16 bits"
    if isinstance(case, MlaCase) or routine.flags.routine != _flags.DECODE:
        return "it is a back end for decode" if backend == "fa2_tc" else None
    if routine.flags.s_qo > 1 or case.value_dim:
        return "it is timed here only for decode with --s_qo 1 and one head size"
    return None


def _flashinfer(routine: _flags.Routine, work: ShapedWorkload, backend: str) -> Candidate:
    case, name = work.case, routine.flags.routine
    q, k, _ = work.inputs[0]
    made: dict[str, Any] = {"backend": backend.removesuffix("_tc")}
    planned: dict[str, Any] = {"q_data_type": q.dtype, "kv_data_type": k.dtype}
    if work.out.dtype != q.dtype:
        planned["o_data_type"] = work.out.dtype
    heads = (case.query_heads, case.kv_heads, case.head_dim)
    arguments: tuple[Any, ...] = (work.kv_indptr, *heads)
    if name != _flags.RAGGED:
        made["kv_layout"] = "HND"
        arguments = (work.kv_indptr, work.pages, work.last_page_len, *heads, case.page_size)
    if name == _flags.DECODE:
        made["use_tensor_cores"] = backend != "fa2"
    else:
        arguments = (work.query_indptr, *arguments)
        planned |= {"causal": case.causal, "head_dim_vo": case.value_dim}
    wrapper = getattr(_peers.flashinfer_module(), name)(_peers.workspace(), **made)
    wrapper.plan(*arguments, **planned)
    inputs = [
        (q, k, v) if name == _flags.RAGGED else (q, (k.transpose(1, 2), v.transpose(1, 2)))
        for q, k, v in work.inputs
    ]

    def call(copy: int) -> object:
        return wrapper.run(*inputs[copy], out=work.out, enable_pdl=routine.flags.enable_pdl)

    return _checked(work, call)


def _flashinfer_mla(work: MlaWorkload, backend: str) -> Candidate:
    case, dtype = work.case, work.out.dtype
    kv_indptr = work.pages.new_tensor([0, *accumulate(work.page_counts)])
    sizes = case.heads, LATENT, case.channels - LATENT, case.page_size
    wrapper = getattr(_peers.flashinfer_module(), _flags.MLA)(_peers.workspace(), backend=backend)
    wrapper.plan(
        work.query_indptr,
        kv_indptr,
        work.pages,
        work.kv.kv_lens,
        *sizes,
        True,
        case.scale,
        dtype,
        dtype,
    )
    inputs = [
        (*q.tensor_split([LATENT], -1), *torch.as_tensor(cache.rows).tensor_split([LATENT], -1))
        for q, cache in work.inputs
    ]
    return _checked(work, lambda copy: wrapper.run(*inputs[copy], out=work.out))


def _checked(work: _Work, call: Callable[[int], object]) -> Candidate:
    def check(compute: Callable[[], object]) -> float:
        work.out.fill_(torch.nan)
        compute()
        return work.error_of(work.out)

    return Candidate(call, check)
