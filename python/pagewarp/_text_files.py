"""Reads the text files that users give the command line, however an editor saved them."""

from __future__ import annotations

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any

MAX_LINES = 1 << 20
_MAX_MESSAGE = 600
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(flag: str, path: Path, max_mib: int) -> str:
    """The text, with no byte order mark and with "\\n" for each kind of line end."""
    data = _read_bytes(flag, path, max_mib)
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{flag} {path}, line {line}: it is not valid {encoding.upper()}; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{flag} {path} has NUL bytes; save it as UTF-8 text")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") + (not text.endswith("\n")) > MAX_LINES:
        raise ValueError(f"{flag} {path} has more than the limit of {MAX_LINES} lines")
    # Files that were joined have a mark at the start of each part.
    return re.sub(r"\n\ufeff+", "\n", text).lstrip("\ufeff").removesuffix("\x1a")


def read_lines(flag: str, path: Path, max_mib: int, max_length: int) -> list[tuple[int, str]]:
    """Each line that is neither blank nor a comment, stripped, with its number."""
    every = enumerate(map(str.strip, read_text(flag, path, max_mib).split("\n")), start=1)
    lines = [(number, line) for number, line in every if line and not line.startswith("#")]
    for number, line in lines:
        if len(line) > max_length:
            raise refusal(flag, path, f"it is over the limit of {max_length} characters", number)
    return lines


def refusal(flag: str, path: Path, reason: object, line: int | None = None) -> ValueError:
    place = "" if line is None else f", line {line}"
    return ValueError(f"{flag} {path}{place}: {one_line(str(reason))}")


def one_line(text: str) -> str:
    """A message that quotes a file, made short and safe for a terminal."""
    if len(text) > _MAX_MESSAGE:
        text = f"{text[: _MAX_MESSAGE // 2]} ... {text[-_MAX_MESSAGE // 2 :]}"
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise ValueError(f"it is not JSON ({error.msg}, {line}column {error.colno})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError:
        raise ValueError("it has a number with too many digits") from None


def shown(value: object) -> str:
    """The start of a JSON value, however large or deep it is."""
    text = ""
    for piece in json.JSONEncoder().iterencode(value):
        text += piece
        if len(text) > 60:
            return text[:60] + "..."
    return text


def _read_bytes(flag: str, path: Path, max_mib: int) -> bytes:
    try:
        # A plain open of a named pipe would wait for ever for a writer.
        with open(path, "rb", opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            data = file.read((max_mib << 20) + 1)
    except OSError as error:
        raise ValueError(f"{flag} {path} cannot be read: {error.strerror}") from None
    if len(data) > max_mib << 20:
        raise ValueError(f"{flag} {path} is larger than the limit of {max_mib} MiB")
    if not data and path.is_fifo():
        raise ValueError(f"{flag} {path} is a pipe that nothing writes to")
    return data
