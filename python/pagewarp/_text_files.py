"""Reads the text files that users give the command line, however an editor saved them."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(flag: str, path: Path, max_mib: int) -> str:
    """The text, with no byte order mark and with "\\n" for each kind of line end."""
    try:
        with path.open("rb") as file:
            data = file.read((max_mib << 20) + 1)
    except OSError as error:
        raise ValueError(f"{flag} {path} cannot be read: {error.strerror}") from None
    if len(data) > max_mib << 20:
        raise ValueError(f"{flag} {path} is larger than the limit of {max_mib} MiB")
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
    # Files that were joined have a mark at the start of each part.
    return re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r\r?\n|\r", "\n", text)).removesuffix("\x1a")


def read_lines(flag: str, path: Path, max_mib: int) -> list[tuple[int, str]]:
    """Each line that is neither blank nor a comment, stripped, with its number."""
    lines = enumerate(map(str.strip, read_text(flag, path, max_mib).split("\n")), start=1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]
