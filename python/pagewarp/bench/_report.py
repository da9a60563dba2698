"""Results, as a table and as JSON."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pagewarp._text_files import one_line

OURS = "pagewarp"
HEADER = f"{'case':30} {'impl':19} {'us':>12} {'TFLOP/s':>8} {'GB/s':>7} {'error':>8}"


@dataclass(frozen=True)
class Measurement:
    us: float
    error: float | None  # None if it was not checked, or was wrong.
    flops: int = 0
    bytes_moved: int = 0
    std_us: float = 0
    mismatch: str | None = None  # How it was wrong, if the user let it be timed all the same.

    @property
    def tflops(self) -> float | None:
        return self.flops / self.us / 1e6 if self.flops else None

    @property
    def gbps(self) -> float | None:
        return self.bytes_moved / self.us / 1e3 if self.bytes_moved else None

    def __str__(self) -> str:
        tflops = f"{self.tflops:.3g}" if self.tflops else "-"
        gbps = f"{self.gbps:.4g}" if self.gbps else "-"
        error = "-" if self.error is None else f"{self.error:.5f}"
        mismatch = f" MISMATCH: {self.mismatch}" if self.mismatch else ""
        return f"{self.us:12.2f} {tflops:>8} {gbps:>7} {error:>8}{mismatch}"


@dataclass(frozen=True)
class Result:
    """Holds a measurement, or the reason that there is none."""

    case: str
    impl: str
    device: str
    measurement: Measurement | None = None
    failure: str | None = None
    skipped: str | None = None

    def __str__(self) -> str:
        reason = f"skipped: {self.skipped}" if self.skipped else f"FAILED: {self.failure}"
        return f"{self.case:30} {self.impl:19} {self.measurement or reason}"


def describe(error: Exception) -> str:
    """One line, of bounded length."""
    return one_line(f"{type(error).__name__}: {' '.join(str(error).split())}")


def attempt(case: str, impl: str, device: str, measure: Callable[[], Measurement]) -> Result:
    """Any error becomes the row's failure, so that the other rows still run."""
    try:
        return Result(case, impl, device, measure())
    except Exception as error:
        return Result(case, impl, device, failure=describe(error))


def table(results: Sequence[Result]) -> str:
    lines = []
    for device in dict.fromkeys(result.device for result in results):
        lines += ["", device, HEADER, *(str(row) for row in results if row.device == device)]
    return "\n".join(lines)


def write_json(results: Sequence[Result], path: Path) -> None:
    """A failed or skipped row has null for each figure."""
    rows = [
        {"case": row.case, "impl": row.impl, "device": row.device}
        | {name: getattr(row.measurement, name, None) for name in ("us", "tflops", "gbps", "error")}
        | {"failure": row.failure, "skipped": row.skipped}
        | {"mismatch": getattr(row.measurement, "mismatch", None)}
        for row in results
    ]
    path.write_text(json.dumps(rows, indent=1) + "\n")
