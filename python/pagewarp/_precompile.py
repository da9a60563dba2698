"""`pagewarp precompile`: fills the cache with the kernels that a model will need."""

from __future__ import annotations

import argparse
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from pagewarp import _deepseek_kernels, _model_layers, _native, _trace
from pagewarp._compile import FEATURES, Kernel
from pagewarp._model_config import Model, read_model, shard
from pagewarp._operation_kernels import OPERATIONS
from pagewarp._spec import Spec

_HALF_DTYPES = ("bfloat16", "float16")
_INPUT_DTYPES = (*_HALF_DTYPES, "float8_e4m3fn", "float8_e5m2")
_ARCH_WITHOUT_GPU = 90
# Plans of these kinds have, between them, every kernel that any plan of the model has.
_PAGE_SIZES = (None, 1, 16)
_MAX_QUERY_TOKENS = 8192
_MAX_QUERY_LENS = (1, _MAX_QUERY_TOKENS)


class _Choices(NamedTuple):
    """Every combination of these is compiled. A type of None is the plan's default."""

    operations: Sequence[str]
    archs: Sequence[int]
    dtypes: Sequence[str]
    kv_dtypes: Sequence[str | None]
    out_dtypes: Sequence[str | None]
    feature_sets: Sequence[tuple[str, ...]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    add = parser.add_argument
    add("--trace", type=Path, metavar="FILE", help="what PAGEWARP_TRACE wrote, instead of a model")
    add("--config", type=Path, metavar="FILE", help="a Hugging Face config.json, or its folder")
    add(
        "--query-heads",
        type=_positive,
        metavar="N",
        help="of the whole model (default: from --config)",
    )
    add(
        "--kv-heads",
        type=_positive,
        metavar="N",
        help="default: from --config, else the query heads",
    )
    add("--head-dim", type=_positive, metavar="N", help="default: from --config")
    add("--value-dim", type=_positive, metavar="N", help="default: from --config, else --head-dim")
    add(
        "--tensor-parallel-size",
        type=_positive,
        metavar="N",
        help="GPUs that share the heads (default: 1)",
    )
    add(
        "--dtype",
        action="append",
        choices=_INPUT_DTYPES,
        help="of the queries; repeatable (default: from --config, else both 16-bit types)",
    )
    add("--kv-dtype", action="append", choices=_INPUT_DTYPES, help="repeatable (default: --dtype)")
    add(
        "--out-dtype",
        action="append",
        choices=(*_INPUT_DTYPES, "float32"),
        help="repeatable (default: --dtype, or bfloat16 if that is FP8)",
    )
    add(
        "--features",
        action="append",
        type=_feature_set,
        metavar="NAMES",
        help=f"those that one run uses together, with commas: {', '.join(FEATURES)}; or none; "
        "repeatable (default: from --config, else none)",
    )
    add(
        "--operation",
        action="append",
        choices=(*OPERATIONS, *_deepseek_kernels.OPERATIONS, *_model_layers.OPERATIONS),
        help="repeatable (default: attention, and those that --config needs)",
    )
    add("--batch-invariant", action="store_true", help="compile for batch-invariant plans")
    add(
        "--arch",
        action="append",
        type=_arch,
        metavar="N",
        help=f"such as 90 or sm_90; repeatable (default: the GPUs here, else {_ARCH_WITHOUT_GPU})",
    )


def main(args: argparse.Namespace) -> int:
    """Compiles what the cache lacks, and prints a summary."""
    archs = sorted(set(args.arch or _archs_present() or [_ARCH_WITHOUT_GPU]))
    summary, kernels = (_for_trace if args.trace else _for_model)(args, archs)
    directory = _native.function("describe_cache")()[0]
    if not directory:
        raise RuntimeError("there is no cache to fill; set PAGEWARP_CACHE_DIR")
    _require_writable(Path(directory))
    cached = _compile_all(kernels)
    print(f"{summary}: {len(kernels) - cached} compiled, {cached} already in {directory}")
    return 0


def _for_model(args: argparse.Namespace, archs: Sequence[int]) -> tuple[str, list[Kernel]]:
    for name in args.operation or ():
        if name in _model_layers.OPERATIONS and not args.config:
            raise ValueError(f"--operation {name} needs --config")
    needs_heads = not args.operation or any(name in OPERATIONS for name in args.operation)
    model = (
        shard(_model_of(args), args.tensor_parallel_size or 1)
        if needs_heads or args.config
        else None
    )
    choices = _Choices(
        operations=args.operation or (model.operations if model else ()),
        archs=archs,
        dtypes=args.dtype
        or ([model.dtype] if model and model.dtype in _HALF_DTYPES else _HALF_DTYPES),
        kv_dtypes=args.kv_dtype or [None],
        out_dtypes=args.out_dtype or [None],
        feature_sets=args.features or [model.features if model else ()],
    )
    kernels = _kernels_of(model, choices, args.batch_invariant) if model else []
    kernels += _deepseek_kernels_of(model.indexer_heads if model else None, choices)
    if model:
        layers = _layer_kernels_of(model, choices, args)
        choices = choices._replace(operations=list(dict.fromkeys([*choices.operations, *layers])))
        kernels += dict.fromkeys(itertools.chain(*layers.values()))
    if not kernels:
        raise ValueError(
            "MLA has no kernel for these types; --kv-dtype must be --dtype or float8_e4m3fn"
        )
    return _describe(model, choices, args.batch_invariant), kernels


def _for_trace(args: argparse.Namespace, archs: Sequence[int]) -> tuple[str, list[Kernel]]:
    for name, value in vars(args).items():
        if value and name not in ("command", "handler", "trace", "arch"):
            raise ValueError(f"--trace and --{name.replace('_', '-')} do not go together")
    calls = _trace.read_trace(args.trace)
    kernels = (
        kernel
        for call, arch in itertools.product(calls, archs)
        for kernel in _trace.kernels_of(args.trace, call, arch)
    )
    targets = " and ".join(f"sm_{arch}" for arch in archs)
    summary = f"{len(calls)} traced call{'' if len(calls) == 1 else 's'}, {targets}"
    return summary, list(dict.fromkeys(kernels))


def _describe(model: Model | None, choices: _Choices, batch_invariant: bool) -> str:
    def listed(label: str, values: Sequence[str | None]) -> str:
        return label + " and ".join(value or "none" for value in values) if any(values) else ""

    parts = (
        "" if list(choices.operations) == ["attention"] else listed("", choices.operations),
        _describe_heads(model) if model else "",
        listed("", choices.dtypes),
        listed("cache ", choices.kv_dtypes),
        listed("output ", choices.out_dtypes),
        listed("features ", ["+".join(names) for names in choices.feature_sets]),
        "batch-invariant" if batch_invariant else "",
        listed("", [f"sm_{arch}" for arch in choices.archs]),
    )
    return ", ".join(filter(None, parts))


def _describe_heads(model: Model) -> str:
    value_dim = f"/{model.value_dim}" if model.value_dim else ""
    return f"heads {model.query_heads}/{model.kv_heads}, head size {model.head_dim}{value_dim}"


def _feature_set(text: str) -> tuple[str, ...]:
    names = () if text == "none" else tuple(text.split(","))
    for name in names:
        if name not in FEATURES:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(FEATURES)}")
    return names


def _positive(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text) or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _arch(text: str) -> int:
    match = re.fullmatch(r"(?:sm_)?([0-9]{2,3})a?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture such as 90 or sm_90")
    return int(match[1])


def _model_of(args: argparse.Namespace) -> Model:
    given = {
        name: getattr(args, name)
        for name in ("query_heads", "kv_heads", "head_dim", "value_dim")
        if getattr(args, name)
    }
    if args.config:
        return read_model(args.config)._replace(**given)
    if not (args.query_heads and args.head_dim):
        raise ValueError("give --config, or --query-heads and --head-dim, or --trace")
    return Model(args.query_heads, args.kv_heads or args.query_heads, args.head_dim, args.value_dim)


def _archs_present() -> list[int]:
    archs: list[int] = []
    while True:
        try:
            archs.append(_native.function("arch_of_gpu")(len(archs)))
        except (RuntimeError, ValueError):  # There is no driver, or no further GPU.
            return archs


def _kernels_of(model: Model, choices: _Choices, batch_invariant: bool) -> list[Kernel]:
    names = [name for name in choices.operations if name in OPERATIONS]
    plans = itertools.product(names, *choices[1:], _PAGE_SIZES, _MAX_QUERY_LENS)
    kernels = (
        kernel
        for name, arch, dtype, kv_dtype, out_dtype, features, page_size, max_query_len in plans
        for kernel in OPERATIONS[name](
            arch,
            features,
            Spec(
                query_heads=model.query_heads,
                kv_heads=model.kv_heads,
                head_dim=model.head_dim,
                value_dim=model.value_dim,
                dtype=dtype,
                kv_dtype=kv_dtype,
                out_dtype=out_dtype,
                batch_invariant=batch_invariant,
                page_size=page_size,
                max_query_tokens=_MAX_QUERY_TOKENS,
                max_query_len=max_query_len,
            ),
        )
    )
    return list(dict.fromkeys(kernels))


def _deepseek_kernels_of(indexer_heads: int | None, choices: _Choices) -> list[Kernel]:
    heads = [indexer_heads] if indexer_heads else _deepseek_kernels.INDEXER_HEADS
    operations = _deepseek_kernels.OPERATIONS
    names = [name for name in choices.operations if name in operations]
    servings = itertools.product(names, choices.archs, choices.dtypes, choices.kv_dtypes)
    kernels = (
        kernel
        for name, arch, dtype, kv_dtype in servings
        for kernel in operations[name](arch, _deepseek_kernels.Serving(dtype, kv_dtype, heads))
    )
    return list(dict.fromkeys(kernels))


def _layer_kernels_of(
    model: Model, choices: _Choices, args: argparse.Namespace
) -> dict[str, list[Kernel]]:
    """By operation. One that the library cannot serve is an error only if a flag named it."""
    dtypes = [dtype for dtype in choices.dtypes if dtype in _HALF_DTYPES] or _HALF_DTYPES
    ranks = [_model_layers.Rank(model, args.tensor_parallel_size or 1, dtype) for dtype in dtypes]
    kernels = {}
    for name in args.operation or _model_layers.default_operations(model):
        if (listed := _model_layers.OPERATIONS.get(name)) is None:
            continue
        try:
            kernels[name] = [
                k for arch in choices.archs for rank in ranks for k in listed(arch, rank)
            ]
        except ValueError as error:
            if args.operation:
                raise ValueError(f"--operation {name}: {error}") from None
            print(f"pagewarp precompile: {name} left out: {error}", file=sys.stderr)
    return kernels


def _require_writable(directory: Path) -> None:
    """The library passes over a cache that it cannot write; here writing is the whole point."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise RuntimeError(
            f"the cache {directory} cannot be written ({error.strerror}); set PAGEWARP_CACHE_DIR"
        ) from None


def _compile_all(kernels: Sequence[Kernel]) -> int:
    """Returns how many of the kernels the cache already held."""
    from tqdm import tqdm  # noqa: PLC0415 (the other commands start faster without it)

    pool = ThreadPoolExecutor(min(len(kernels), len(os.sched_getaffinity(0))))
    try:
        jobs = as_completed([pool.submit(kernel.compile) for kernel in kernels])
        with tqdm(jobs, total=len(kernels), desc="compiling", unit="kernel") as progress:
            return sum(job.result()[1] for job in progress)
    finally:
        pool.shutdown(cancel_futures=True)
