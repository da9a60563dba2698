"""The `pagewarp` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from pagewarp import __version__, _native, _precompile
from pagewarp.bench import _command as bench

_SEVERITIES = ("ok", "warning", "error")  # Severity in src/runtime/diagnose.h.
_FAILED = 1
_BAD_USAGE = 2
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_USAGE, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    args = _make_parser().parse_args(argv)
    try:
        return int(args.handler(args))
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        print(f"pagewarp {args.command}: {error}", file=sys.stderr)
        return _BAD_USAGE if isinstance(error, ValueError | TypeError) else _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED


def _make_parser() -> argparse.ArgumentParser:
    # A flag added later must not make someone's abbreviation ambiguous.
    parser = _Parser(
        prog="pagewarp",
        description="GPU kernels for serving large language models.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pagewarp {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, handler: object, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(handler=handler)
        return command

    add("doctor", _doctor, "check the driver, the GPUs, the compiler and the cache")
    cache = add("cache", _cache, "show or clear the cache of compiled kernels")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    _precompile.add_arguments(add("precompile", _precompile.main, "fill the cache; needs no GPU"))
    bench.add_arguments(add("bench", bench.main, "check and time the kernels"))
    return parser


def _doctor(_: argparse.Namespace) -> int:
    print(f"pagewarp {__version__}")
    failed = False
    for topic, detail, remedy, level in _native.function("diagnose")():
        severity = _SEVERITIES[level]
        failed |= severity == "error"
        print(f"{severity:<8}{topic:<9}{detail}")
        if remedy:
            print(f"{'':<17}{remedy}")
    return _FAILED if failed else 0


def _cache(args: argparse.Namespace) -> int:
    directory, entries, size_bytes = _native.function("describe_cache")()
    content = f"{entries} kernel{'' if entries == 1 else 's'}, {size_bytes / 2**20:.1f} MiB"
    if not directory:
        print("There is no cache; set PAGEWARP_CACHE_DIR to have one.")
    elif args.action == "clear":
        _native.function("clear_cache")()
        print(f"{directory}: removed {content}")
    else:
        print(f"{directory}: {content}")
    return 0
