"""The flags of `pagewarp bench`, their checks, and what each way to run it calls."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pagewarp import _precompile, _trace
from pagewarp.bench import _csv, _flags, _plot, _report, _sweep
from pagewarp.bench._cases import Case, select_cases
from pagewarp.bench._sweep import records
from pagewarp.bench._sweep.report import failed, report

_Item = Case | _flags.Routine | _trace.Call
_ANY_ARCH = 90


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""

    def add_file(flag: str, text: str) -> None:
        parser.add_argument(flag, type=Path, metavar="FILE", help=text)

    parser.add_argument(
        "--cases",
        action="append",
        metavar="GLOB",
        help="cases to run, such as 'decode-*'; repeat it or separate with commas (default: all)",
    )
    add_file("--trace", "run the calls that PAGEWARP_TRACE recorded there instead")
    add_file("--testlist", "run one case for each line of FlashInfer's flags instead")
    parser.add_argument(
        "--sweep",
        action="store_true",
        help="time several hundred other shapes once each, and report the cliffs; "
        "--cases chooses among them",
    )
    add_file("--report", "print the report of a sweep again from its --json; needs no GPU")
    parser.add_argument("--peers", action="store_true", help="also time the installed peers")
    add_file("--json", "write the results there too")
    add_file("--output_path", "write FlashInfer's CSV there; for --routine and --testlist")
    add_file("--plot", f"draw the results beside the hardware limit: {', '.join(_plot.SUFFIXES)}")
    _flags.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    """Returns 0, or 1 if one of pagewarp's cases failed, or 2 if nothing could be run."""
    if args.sweep or args.report:
        return _sweep_or_report(args)
    try:
        _check_outputs(args)
        items = _select(args)
        _check_requirements(args, len(items))
    except ValueError as error:
        return _refuse(str(error))

    from pagewarp.bench import _suite  # noqa: PLC0415 (it imports PyTorch)

    items = _suite.runnable(items)
    if not items:
        return _refuse("every selected case needs a GPU")
    routines = [item for item in items if isinstance(item, _flags.Routine)]
    results = []
    for result in _suite.run(items, with_peers=args.peers, calibrate=bool(args.plot)):
        results.append(result)
        if args.json:  # After each row, so that an interrupted run keeps what it measured.
            _report.write_json(results, args.json)
        if args.output_path:
            _csv.write_csv(results, routines, args.output_path)
    print(_report.table(results))
    if args.plot:
        _plot.draw(results, _suite.fp8_cases(items), args.plot)
    return int(any(result.failure and result.impl == _report.OURS for result in results))


def _sweep_or_report(args: argparse.Namespace) -> int:
    try:
        _check_sweep_flags(args)
        if args.report:
            measured = records.read("--report", args.report)
        else:
            _check_outputs(args)
            shapes = _sweep.select(args.cases or ["*"])
            _check_requirements(args, len(shapes))
            if not (archs := _precompile._archs_present()):
                raise ValueError("--sweep needs a GPU")
            measured = _sweep.run(shapes, archs[0], args.json)
    except ValueError as error:
        return _refuse(str(error))
    print(report(measured))
    return int(failed(measured))


def _check_sweep_flags(args: argparse.Namespace) -> None:
    others = ["trace", "testlist", "output_path", "plot"]
    others += ["sweep", "cases", "json", "peers"] if args.report else []
    if given := [*(name for name in others if getattr(args, name)), *_flags.given(args)]:
        flag = "--report" if args.report else "--sweep"
        raise ValueError(f"{flag} and --{given[0]} do not go together")


def _select(args: argparse.Namespace) -> Sequence[_Item]:
    """Reads and checks every case, so that a bad one is found before any has run."""
    flags = _flags.given(args)
    sources = [f"--{name}" for name in ("cases", "trace", "testlist") if getattr(args, name)]
    sources += [f"--{next(iter(flags))}"] if flags and not args.testlist else []
    if len(sources) > 1:
        raise ValueError(f"{sources[0]} and {sources[1]} do not go together")
    if args.testlist:
        return _flags.read_testlist(args.testlist, flags)
    if flags:
        return [_flags.routine_of(flags)]
    if args.output_path:
        raise ValueError("--output_path needs --routine or --testlist; use --json")
    if not args.trace:
        return select_cases(args.cases or ["*"])
    calls = _trace.read_trace(args.trace)
    for call in calls:
        _trace.kernels_of(args.trace, call, _ANY_ARCH)
    return calls


def _check_outputs(args: argparse.Namespace) -> None:
    used: dict[Path, str] = {}
    for name in ("trace", "testlist", "json", "output_path", "plot"):
        if (path := getattr(args, name)) is None:
            continue
        if (other := used.setdefault(path.resolve(), name)) != name:
            raise ValueError(f"--{name} is {path}, and so is --{other}; they must differ")
        if name in ("trace", "testlist"):
            continue
        if not path.parent.is_dir():
            raise ValueError(f"--{name} is {path}; its folder must exist")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"--{name} is {path}; it must be a file that can be written")
    if args.plot and args.plot.suffix.lower() not in _plot.SUFFIXES:
        raise ValueError(f"--plot is {args.plot}; it must end in {', '.join(_plot.SUFFIXES)}")


def _check_requirements(args: argparse.Namespace, cases: int) -> None:
    if args.plot and cases > _plot.MAX_CASES:
        raise ValueError(f"--plot draws up to {_plot.MAX_CASES} cases, and there are {cases}")
    if missing := [name for name in ("torch", "tqdm") if not importlib.util.find_spec(name)]:
        raise ValueError(f"run `pip install {' '.join(missing)}` first")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib; run `pip install matplotlib` first")


def _refuse(reason: str) -> int:
    print(f"pagewarp bench: {reason}", file=sys.stderr)
    return 2
