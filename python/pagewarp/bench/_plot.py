"""Draws each case's time, for pagewarp and its peers, beside the hardware limit."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from pagewarp.bench._report import OURS, Measurement, Result

SUFFIXES = (".png", ".svg", ".pdf")
MAX_CASES = 150
_READ, _GEMM = "calibration-read", "calibration-gemm"
_OUR_COLOUR = "#0072b2"
_PEER_COLOURS = ("#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#999999", "#f0e442")

Timed = dict[tuple[str, str], dict[str, Measurement]]  # By device and case, then implementation.


def limit_us(work: Measurement, read: Measurement, gemm: Measurement, *, fp8: bool) -> float:
    """The longer of moving its bytes and doing its FLOPs, at the calibration's rates."""
    moving = work.bytes_moved * read.us / read.bytes_moved
    multiplying = work.flops * gemm.us / gemm.flops
    return max(moving, multiplying / 2 if fp8 else multiplying)


def draw(results: Sequence[Result], fp8_cases: Collection[str], path: Path) -> None:
    """`fp8_cases` are those that a GPU can multiply at twice the calibration's rate."""
    from matplotlib.figure import Figure  # noqa: PLC0415 (it is optional)

    timed: Timed = {}
    for row in results:
        if row.measurement:
            timed.setdefault((row.device, row.case), {})[row.impl] = row.measurement
    cases = [key for key in timed if key[1] not in (_READ, _GEMM)] or list(timed)
    if not cases:
        raise RuntimeError(f"--plot {path} is not written, as nothing was timed")
    impls = dict.fromkeys(impl for key in cases for impl in timed[key] if impl != OURS)
    colours = {impl: _PEER_COLOURS[i % len(_PEER_COLOURS)] for i, impl in enumerate(impls)}
    rows = sum(len(timed[key]) + 1 for key in cases)
    figure = Figure(figsize=(10, 2 + 0.22 * rows), layout="constrained")
    axes = figure.subplots()
    top, centres = 0, []
    for key in cases:
        limit = _limit_of(timed, key, fp8=key[1] in fp8_cases)
        _draw_case(axes, top, timed[key], limit, colours)
        centres.append(top + (len(timed[key]) - 1) / 2)
        top += len(timed[key]) + 1
    axes.set_yticks(centres, [case.replace("$", r"\$") for _, case in cases])
    axes.set(xscale="log", ylim=(top - 1, -1), xlabel="µs for one call (less is better)")
    axes.set_title("; ".join(dict.fromkeys(device for device, _ in cases)))
    low, high = axes.get_xlim()
    axes.set_xlim(low / 2, high * (high / low * 4) ** 0.35)  # Room for the labels.
    axes.grid(axis="x", alpha=0.3)
    legend = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=120)


def _limit_of(timed: Timed, key: tuple[str, str], *, fp8: bool) -> float:
    """0 for a case that has neither bytes nor FLOPs, or no calibration."""
    read, gemm = (timed.get((key[0], name), {}).get("torch") for name in (_READ, _GEMM))
    return limit_us(next(iter(timed[key].values())), read, gemm, fp8=fp8) if read and gemm else 0


def _draw_case(
    axes: Any, top: int, rows: dict[str, Measurement], limit: float, colours: dict[str, str]
) -> None:
    for y, (impl, measured) in enumerate(rows.items(), start=top):
        colour = colours.get(impl, _OUR_COLOUR)
        axes.plot(measured.us, y, "o", color=colour, label=impl)
        text = f"{measured.us:,.1f}"
        if limit:
            axes.hlines(y, limit, measured.us, color=colour, linewidth=2)
            text += f" ({measured.us / limit:.2f}x limit)"
        text += ", wrong result" if measured.mismatch else ""
        place = (max(measured.us, limit), y)
        axes.annotate(text, place, (7, 0), textcoords="offset points", va="center", fontsize=8)
    if limit:
        axes.vlines(limit, top - 0.5, top + len(rows) - 0.5, color="black", label="hardware limit")
