"""Draws the README's chart from the results of `pagewarp bench --peers --json`, with no GPU."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from pagewarp.bench._cases import CASES
from pagewarp.bench._jobs import Job, job_of
from pagewarp.bench._report import OURS

ROWS = {
    "Attention": {
        "prefill-paged-4x4k": "Prefill, 4 x 4k tokens",
        "prefill-varlen": "Prefill, 8 uneven prompts",
        "mixed-long": "64 decodes and a chunk",
        "decode-64x4k": "Decode, 64 x 4k keys",
        "decode-1x1k": "Decode, 1 x 1k keys",
        "fp8kv-decode-64x4k": "Decode, 64 x 4k keys in FP8",
        "mla-h128": "MLA decode, 128 heads",
    },
    "Sampling and layers": {
        "topk2048-64x65536": "Top 2048 of 64 x 64k",
        "sample-k50-p0.9-b64": "Top-k and top-p, 64 rows",
        "rmsnorm-8192": "RMS norm, 8k tokens",
        "silu-mul-8192": "SiLU gate, 8k tokens",
    },
    "Products": {
        "fp8-16x4096x14336": "FP8, 16 tokens",
        "fp8-4096x28672x4096": "FP8, 4k tokens",
        "int8-4096x28672x4096": "INT8, 4k tokens",
        "w4a16-16x28672x4096": "4-bit, 16 tokens",
        "w4a16-4096x28672x4096": "4-bit, 4k tokens",
        "moe-bf16-16": "128 experts, 16 tokens",
        "moe-bf16-4096": "128 experts, 4k tokens",
    },
}
JOBS: dict[Job, tuple[str, str]] = {
    "same": ("#0b62a4", "Peer does the same job"),
    "easier": ("#6fb1e0", "An easier job"),
    "wider": ("#b3bcc6", "The job on wider data"),
}
TIMES = "\N{MULTIPLICATION SIGN}"
INK, FAINT, GRID = "#1f2328", "#656d76", "#e4e7eb"
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "text.color": INK,
    "svg.fonttype": "none",
    "svg.hashsalt": "pagewarp",  # With no date either, the same results give the same file.
}


class Bar(NamedTuple):
    label: str
    us: float
    peer: str
    peer_us: float
    job: Job

    @property
    def speed_up(self) -> float:
        return self.peer_us / self.us


def bars_of(results: list[dict[str, Any]]) -> dict[str, list[Bar]]:
    """By group. Each is against the fastest peer that does the same job, or failing that any."""
    cases = {case.name: case for case in CASES}
    groups: dict[str, list[Bar]] = {}
    for group, labels in ROWS.items():
        for name, label in labels.items():
            times = {row["impl"]: row["us"] for row in results if row["case"] == name and row["us"]}
            ours = times.pop(OURS, None)
            if not (ours and times):
                print(f"{name} is left out: it needs pagewarp's time and a peer's", file=sys.stderr)
                continue
            bars = [Bar(label, ours, p, us, job_of(cases[name], p)) for p, us in times.items()]
            best = min(bars, key=lambda bar: (bar.job != "same", bar.peer_us))
            groups.setdefault(group, []).append(best)
    return groups


def draw(groups: dict[str, list[Bar]], device: str) -> Figure:
    bars = [bar for group in groups.values() for bar in group]
    lines = len(bars) + len(groups)
    height = 1.1 + 0.225 * lines
    figure = Figure(figsize=(8.4, height), facecolor="white")
    axes = figure.add_axes((0.27, 0.55 / height, 0.39, 1 - 1.1 / height))
    low = min(0.9, *(bar.speed_up for bar in bars)) / 1.05
    high = max(2, *(bar.speed_up for bar in bars))
    axes.set(xscale="log", xlim=(low, high * (high / low) ** 0.2), ylim=(lines - 0.4, -0.5))
    ticks = [tick for tick in (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}{TIMES}" for tick in ticks], color=FAINT)
    axes.set(yticks=[], axisbelow=True)
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color=GRID)
    axes.axvline(1, color=INK, linewidth=0.8)
    _draw_lines(axes, groups)
    peers = "PyTorch" if all(bar.peer.startswith("torch-") for bar in bars) else "the peers"
    title = f"Speed-up over {peers}, on {device}"
    figure.text(0.02, 1 - 0.3 / height, title, size=12, weight="bold", va="center")
    used = {bar.job for bar in bars}
    keys = [Patch(color=colour, label=text) for job, (colour, text) in JOBS.items() if job in used]
    figure.legend(handles=keys, loc="lower center", ncols=3, frameon=False, handlelength=1)
    return figure


def _draw_lines(axes: Any, groups: dict[str, list[Bar]]) -> None:
    def write(x: float, y: int, text: str, **style: object) -> None:
        axes.text(x, y, text, transform=axes.get_yaxis_transform(), va="center", **style)

    write(1.17, 0, "pagewarp µs", ha="right", color=FAINT)
    write(1.38, 0, "peer µs", ha="right", color=FAINT)
    y = 0
    for group, bars in groups.items():
        write(-0.64, y, group, weight="bold")
        for bar in bars:
            y += 1
            write(-0.61, y, bar.label.replace(" x ", f" {TIMES} "))
            axes.barh(y, bar.speed_up - 1, 0.62, 1, color=JOBS[bar.job][0])
            text, end = (
                f"{bar.speed_up:.{1 if bar.speed_up >= 3 else 2}f}{TIMES}",
                max(bar.speed_up, 1),
            )
            axes.annotate(text, (end, y), (4, 0), textcoords="offset points", va="center")
            write(1.17, y, _microseconds(bar.us), ha="right")
            write(1.38, y, _microseconds(bar.peer_us), ha="right", color=FAINT)
            write(1.43, y, bar.peer, color=FAINT)
        y += 1


def _microseconds(us: float) -> str:
    return f"{us:.{1 if us < 100 else 0}f}"


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    args = parser.parse_args(words)
    try:
        results = json.loads(args.results.read_text())
        groups = bars_of(results)
        devices = {row["device"] for row in results if any(row["case"] in r for r in ROWS.values())}
    except (OSError, ValueError, TypeError, KeyError) as error:
        parser.error(f"{args.results} is not the --json of the built-in cases ({error!r})")
    if not groups or len(devices) != 1:
        parser.error(f"{args.results} must have the cases' times with --peers, from one GPU")
    with matplotlib.rc_context(STYLE):
        draw(groups, devices.pop()).savefig(args.chart, dpi=130, metadata={"Date": None})


if __name__ == "__main__":
    main()
