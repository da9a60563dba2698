"""Finds the cliffs in a sweep's records. Each list has the worst first."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pagewarp.bench._report import OURS
from pagewarp.bench._sweep.records import Record, Timing
from pagewarp.bench._sweep.shape import Role

MARGIN = 1.10
STEP = 1.25
LEAST_STEP_US = 1.0


class Cliff(NamedTuple):
    factor: float  # By which the figure is worse than what it is held against.
    name: str
    detail: str


def behind_same_job(records: Sequence[Record]) -> list[Cliff]:
    cliffs = (
        Cliff(r.us / peer.us, r.name, f"{r.us:.1f} us; {peer.impl} {peer.us:.1f}")
        for r in records
        if r.us and (peer := best_peer(r, same_job=True)) and peer.us
    )
    return _over(MARGIN, cliffs)


def behind_other_job(records: Sequence[Record]) -> list[Cliff]:
    """A ratio to the fastest such peer, against the nearest built-in case's to the same peer."""
    built_in = [record for record in records if record.role == "built-in"]
    cliffs = []
    for record in records:
        peer = best_peer(record, same_job=False) if record.role == "drawn" else None
        if not (peer and (ratio := _ratio(record, peer.impl))):
            continue
        kin = [r for r in built_in if r.family == record.family and _ratio(r, peer.impl)]
        if kin:
            near = min(kin, key=lambda other: _distance(record, other))
            usual = _ratio(near, peer.impl)
            detail = f"{record.us:.1f} us, {ratio:.2f} of {peer.impl}; {near.name} has {usual:.2f}"
            cliffs.append(Cliff(ratio / usual, record.name, detail))
    return _over(MARGIN, cliffs)


def steps(records: Sequence[Record]) -> list[Cliff]:
    """Neighbouring rungs where the time rises far more than the work, or falls though the work does
    not."""
    cliffs = []
    for low, high, low_us, high_us in _neighbours(records, "ladder"):
        if abs(high_us - low_us) < LEAST_STEP_US:
            continue
        work, time = work_ratio(low, high), high_us / low_us
        slow, fast = (high, low) if time > 1 else (low, high)
        factor = time / max(work, 1) if time > 1 else min(work, 1) / time
        detail = f"{slow.us:.1f} us; {fast.name} {fast.us:.1f}; work x{work:.2f}"
        cliffs.append(Cliff(factor, slow.name, detail))
    return _over(STEP, cliffs)


class Growth(NamedTuple):
    """Each is the larger shape's over the smaller one's."""

    series: str
    work: float
    time: float
    workspace: float

    @property
    def holds(self) -> bool:
        return self.time <= MARGIN * self.work and self.workspace <= self.work


def growth(records: Sequence[Record]) -> list[Growth]:
    return [
        Growth(
            str(small.series),
            work_ratio(small, large),
            large_us / small_us,
            max(large.workspace_bytes, 1) / max(small.workspace_bytes, 1),
        )
        for small, large, small_us, large_us in _neighbours(records, "growth")
    ]


def work_ratio(low: Record, high: Record) -> float:
    """That of the FLOPs or of the bytes, whichever has grown more."""
    amounts = (low.flops, high.flops), (low.bytes_moved, high.bytes_moved)
    return max((after / before for before, after in amounts if before and after), default=1.0)


def best_peer(record: Record, *, same_job: bool) -> Timing | None:
    peers = [t for t in record.timings if t.impl != OURS and (t.job == "same") == same_job]
    return min((peer for peer in peers if peer.us), key=lambda peer: peer.us or 0, default=None)


def _ratio(record: Record, impl: str) -> float:
    """Of pagewarp's time to that peer's, or 0 if either has none."""
    theirs = record.us_of(impl)
    return record.us / theirs if record.us and theirs else 0


def _distance(first: Record, second: Record) -> float:
    shared = first.sizes.keys() & second.sizes.keys()
    return sum(math.log(first.sizes[name] / second.sizes[name]) ** 2 for name in shared)


def _neighbours(
    records: Sequence[Record], role: Role
) -> Iterator[tuple[Record, Record, float, float]]:
    """In a series, each timed shape with the next one, and their times."""
    timed = ((record, record.us) for record in records if record.role == role and record.us)
    for (low, low_us), (high, high_us) in itertools.pairwise(timed):
        if low.series == high.series:
            yield low, high, low_us, high_us


def _over(margin: float, cliffs: Iterable[Cliff]) -> list[Cliff]:
    return sorted((cliff for cliff in cliffs if cliff.factor > margin), reverse=True)
