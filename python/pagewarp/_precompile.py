"""`pagewarp precompile`: fills the cache with the kernels that a model will need."""

from __future__ import annotations

import argparse
import itertools
import os
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from pagewarp import _native
from pagewarp._compile import Kernel, attention_kernels
from pagewarp._model_config import Model, read_model, shard

_DTYPES = ("bfloat16", "float16")
_ARCH_WITHOUT_GPU = 90
# Plans of these kinds have, between them, every kernel that any plan of the model has.
_PAGE_SIZES = (None, 1, 16)
_MAX_QUERY_TOKENS = 8192
_MAX_QUERY_LENS = (1, _MAX_QUERY_TOKENS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    add = parser.add_argument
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
    add(
        "--tensor-parallel-size",
        type=_positive,
        default=1,
        metavar="N",
        help="GPUs that share the heads (default: 1)",
    )
    add(
        "--dtype",
        action="append",
        choices=_DTYPES,
        help="repeatable (default: from --config, else both)",
    )
    add(
        "--arch",
        action="append",
        type=_arch,
        metavar="N",
        help=f"such as 90 or sm_90; repeatable (default: the GPUs here, else {_ARCH_WITHOUT_GPU})",
    )


def main(args: argparse.Namespace) -> int:
    """Compiles what the cache lacks, and prints a summary."""
    model = shard(_model_of(args), args.tensor_parallel_size)
    dtypes = args.dtype or ([model.dtype] if model.dtype in _DTYPES else _DTYPES)
    archs = sorted(set(args.arch or _archs_present() or [_ARCH_WITHOUT_GPU]))
    kernels = _kernels_of(model, archs, dtypes)
    directory = _native.function("describe_cache")()[0]
    if not directory:
        raise RuntimeError("there is no cache to fill; set PAGEWARP_CACHE_DIR")
    _require_writable(Path(directory))
    cached = _compile_all(kernels)
    print(
        f"heads {model.query_heads}/{model.kv_heads}, head size {model.head_dim}, "
        f"{' and '.join(dtypes)}, {' and '.join(f'sm_{arch}' for arch in archs)}: "
        f"{len(kernels) - cached} compiled, {cached} already in {directory}"
    )
    return 0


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
        for name in ("query_heads", "kv_heads", "head_dim")
        if getattr(args, name)
    }
    if args.config:
        return read_model(args.config)._replace(**given)
    if not (args.query_heads and args.head_dim):
        raise ValueError("give --config, or --query-heads and --head-dim")
    return Model(args.query_heads, args.kv_heads or args.query_heads, args.head_dim, None)


def _archs_present() -> list[int]:
    archs: list[int] = []
    while True:
        try:
            archs.append(_native.function("arch_of_gpu")(len(archs)))
        except (RuntimeError, ValueError):  # There is no driver, or no further GPU.
            return archs


def _kernels_of(model: Model, archs: Sequence[int], dtypes: Sequence[str]) -> list[Kernel]:
    plans = itertools.product(archs, dtypes, _PAGE_SIZES, _MAX_QUERY_LENS)
    kernels = (
        kernel
        for arch, dtype, page_size, max_query_len in plans
        for kernel in attention_kernels(
            arch,
            query_heads=model.query_heads,
            kv_heads=model.kv_heads,
            head_dim=model.head_dim,
            dtype=dtype,
            page_size=page_size,
            max_query_tokens=_MAX_QUERY_TOKENS,
            max_query_len=max_query_len,
        )
    )
    return list(dict.fromkeys(kernels))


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
