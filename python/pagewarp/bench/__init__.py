"""`pagewarp bench`: checks each case against float64, then times it. It needs PyTorch."""

import argparse
import importlib.util
import sys
from pathlib import Path

from pagewarp.bench._cases import select_cases

__all__ = ["add_arguments", "main"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument(
        "--cases",
        action="append",
        metavar="GLOB",
        help="cases to run, such as 'decode-*'; repeat it or separate with commas (default: all)",
    )
    parser.add_argument("--peers", action="store_true", help="also time the installed peers")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there too")


def main(args: argparse.Namespace) -> int:
    """Returns 0, or 1 if one of pagewarp's cases failed, or 2 if nothing could be run."""
    try:
        cases = select_cases(args.cases or ["*"])
    except ValueError as error:
        return _refuse(str(error))
    if args.json and not args.json.parent.is_dir():
        return _refuse(f"--json is {args.json}; its folder must exist")
    if missing := [name for name in ("torch", "tqdm") if not importlib.util.find_spec(name)]:
        return _refuse(f"run `pip install {' '.join(missing)}` first")

    from pagewarp.bench import _report, _runner  # noqa: PLC0415 (these import PyTorch)

    cases = _runner.runnable(cases)
    if not cases:
        return _refuse("every selected case needs a GPU")
    results = []
    for result in _runner.run(cases, with_peers=args.peers):
        results.append(result)
        if args.json:  # After each row, so that an interrupted run keeps what it measured.
            _report.write_json(results, args.json)
    print(_report.table(results))
    return int(any(result.failure and result.impl == _report.OURS for result in results))


def _refuse(reason: str) -> int:
    print(f"pagewarp bench: {reason}", file=sys.stderr)
    return 2
