"""What the sweep measured, and its JSON."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from pagewarp import _text_files
from pagewarp.bench._jobs import Job
from pagewarp.bench._report import OURS
from pagewarp.bench._sweep.shape import Role

_FORMAT, _VERSION = "pagewarp-sweep", 1
_END = b"\n]}\n"
_MAX_MIB = 4
_MOST_SHAPES = 4000
_LARGEST = 1e18


@dataclass(frozen=True)
class Timing:
    """Of one implementation. It has a time, or the reason that it has none."""

    impl: str
    job: Job = "same"
    us: float | None = None
    error: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Record:
    name: str
    family: str
    role: Role
    series: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    device: str = ""
    flops: int = 0
    bytes_moved: int = 0
    eight_bit: bool = False  # Whether the GPU could multiply at twice the calibration's rate.
    workspace_bytes: int = 0
    seconds: float = 0  # That the sweep spent on it.
    timings: tuple[Timing, ...] = ()

    def us_of(self, impl: str) -> float | None:
        return next((timing.us for timing in self.timings if timing.impl == impl), None)

    @property
    def us(self) -> float | None:
        return self.us_of(OURS)


@contextmanager
def appending(path: Path | None) -> Iterator[Callable[[Record], None]]:
    """The file is whole JSON after each record, and no record is ever written twice."""
    if path is None:
        yield lambda _: None
        return
    with path.open("wb", buffering=0) as file:
        file.write(f'{{"format": "{_FORMAT}", "version": {_VERSION}, "shapes": ['.encode() + _END)
        separator = b"\n"

        def append(record: Record) -> None:
            nonlocal separator
            file.seek(-len(_END), 2)
            file.write(separator + json.dumps(asdict(record)).encode() + _END)
            separator = b",\n"

        yield append


def read(flag: str, path: Path) -> list[Record]:
    text = _text_files.read_text(flag, path, _MAX_MIB)
    try:
        return _parse(_text_files.parse_json(text))
    except ValueError as error:
        raise ValueError(f"{flag} {path} is not the --json of a sweep: {error}") from None


def _parse(stored: Any) -> list[Record]:
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise ValueError(f'its "format" must be "{_FORMAT}"')
    if stored.get("version") != _VERSION:
        raise ValueError(
            f'its "version" is {_text_files.shown(stored.get("version"))}; it must be {_VERSION}'
        )
    shapes = stored.get("shapes")
    if not isinstance(shapes, list) or len(shapes) > _MOST_SHAPES:
        raise ValueError(f'its "shapes" must be a list of up to {_MOST_SHAPES}')
    return [_record(f"shape {index}", shape) for index, shape in enumerate(shapes)]


def _record(place: str, stored: Any) -> Record:
    values = _checked(place, stored, Record)
    timings = (Timing(**_checked(place, timing, Timing)) for timing in values.pop("timings"))
    return Record(**values, timings=tuple(timings))


def _number(value: object, least: float = 0) -> bool:
    return isinstance(value, int | float) and least <= value < _LARGEST


def _text(value: object) -> bool:
    return isinstance(value, str)


_VALID: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("impl", "name", "family", "device"), _text),
    **dict.fromkeys(("failure", "series"), lambda value: value is None or _text(value)),
    **dict.fromkeys(
        ("flops", "bytes_moved", "workspace_bytes"),
        lambda value: isinstance(value, int) and _number(value),
    ),
    "seconds": _number,
    "job": lambda value: value in get_args(Job),
    "role": lambda value: value in get_args(Role),
    "us": lambda value: value is None or _number(value, 1 / _LARGEST),
    "error": lambda value: value is None or _number(value),
    "sizes": lambda value: isinstance(value, dict) and all(_number(n, 1) for n in value.values()),
    "eight_bit": lambda value: isinstance(value, bool),
    "timings": lambda value: isinstance(value, list),
}


def _checked(place: str, stored: Any, kind: type) -> dict[str, Any]:
    names = [each.name for each in fields(kind)]
    for name in names:
        if not (isinstance(stored, dict) and name in stored and _VALID[name](stored[name])):
            raise ValueError(f'{place} has no valid "{name}"')
    return {name: _printable(stored[name]) for name in names}


def _printable(value: object) -> object:
    return _text_files.one_line(value) if isinstance(value, str) else value
