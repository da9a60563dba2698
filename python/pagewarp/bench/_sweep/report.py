"""The sweep's records as text: every shape, then the growth, the cliffs and the failures."""

from collections.abc import Iterator, Mapping, Sequence

from pagewarp.bench._plot import limit_us
from pagewarp.bench._report import OURS, Measurement
from pagewarp.bench._sweep import cliffs
from pagewarp.bench._sweep.records import Record

_NAME = 66
_FAILURE_CHARACTERS = 200


def report(records: Sequence[Record]) -> str:
    margin, step = f"{cliffs.MARGIN - 1:.0%}", f"{cliffs.STEP - 1:.0%}"
    limits = _limits(records)
    found = {
        f"Over {margin} behind a peer that does the same job": cliffs.behind_same_job(records),
        f"Against an easier or wider job, over {margin} worse than the nearest built-in case": (
            _marked_if_out_of_reach(cliffs.behind_other_job(records), records, limits)
        ),
        f"Steps of over {step} in a ladder": cliffs.steps(records),
    }
    lines = [*_table(records, limits), *_growth(records)]
    for title, listed in found.items():
        lines += ["", f"{title}: {len(listed)}"]
        lines += [f"{c.factor:5.2f}x {c.name}: {c.detail}" for c in listed]
    return "\n".join([*lines, *_failures(records), "", _summary(records)])


def failed(records: Sequence[Record]) -> bool:
    """Whether one of pagewarp's own rows did."""
    return any(t.failure and t.impl == OURS for record in records for t in record.timings)


def _limits(records: Sequence[Record]) -> dict[str, float]:
    """Each shape's hardware limit, if the calibration was timed."""
    read, gemm = (_calibration(records, f"calibration-{kind}") for kind in ("read", "gemm"))
    return {
        r.name: limit_us(Measurement(0, None, r.flops, r.bytes_moved), read, gemm, fp8=r.eight_bit)
        for r in records
        if read and gemm and r.role != "calibration"
    }


def _marked_if_out_of_reach(
    listed: Sequence[cliffs.Cliff], records: Sequence[Record], limits: Mapping[str, float]
) -> list[cliffs.Cliff]:
    """A peer that is very slow on the built-in case can set a ratio that no kernel could keep."""
    times = {record.name: record.us or 0 for record in records}

    def marked(cliff: cliffs.Cliff) -> cliffs.Cliff:
        needed, limit = times[cliff.name] * cliffs.MARGIN / cliff.factor, limits.get(cliff.name, 0)
        mark = f"; it would need {needed:.1f} us, under its limit of {limit:.1f}"
        return cliff._replace(detail=cliff.detail + mark) if needed < limit else cliff

    return [marked(cliff) for cliff in listed]


def _table(records: Sequence[Record], limits: Mapping[str, float]) -> Iterator[str]:
    yield f"{'shape':{_NAME}} {'us':>10} {'limit':>10}  peers (us)"
    for record in sorted(records, key=lambda r: (r.family, r.series or "", r.role)):
        limit = f"{limits[record.name]:.1f}" if record.name in limits else "-"
        peers = ", ".join(
            f"{t.impl} {t.us:.1f}" + (f" ({t.job})" if t.job != "same" else "")
            for t in record.timings
            if t.us and t.impl != OURS
        )
        ours = f"{record.us:.1f}" if record.us else "-"
        yield f"{record.name:{_NAME}} {ours:>10} {limit:>10}  {peers}".rstrip()


def _calibration(records: Sequence[Record], name: str) -> Measurement | None:
    for record in records:
        amount = record.flops if name.endswith("gemm") else record.bytes_moved
        if record.name == name and amount and (us := record.us_of("torch")):
            return Measurement(us, None, record.flops, record.bytes_moved)
    return None


def _growth(records: Sequence[Record]) -> Iterator[str]:
    pairs = cliffs.growth(records)
    yield from ("", f"Growth faster than the work: {sum(not pair.holds for pair in pairs)}")
    for pair in pairs:
        ratios = f"work x{pair.work:.1f}, time x{pair.time:.1f}, workspace x{pair.workspace:.1f}"
        yield f"{'holds ' if pair.holds else 'FASTER'} {pair.series}: {ratios}"


def _failures(records: Sequence[Record]) -> Iterator[str]:
    """A peer has one line for all of its failures."""
    failures = [(r.name, t) for r in records for t in r.timings if t.failure]
    yield from ("", f"Failures: {len(failures)}")
    for impl in dict.fromkeys(timing.impl for _, timing in failures):
        own = [
            f"{name}: {t.failure:.{_FAILURE_CHARACTERS}}" for name, t in failures if t.impl == impl
        ]
        if impl == OURS:
            yield from (f"{OURS} on {line}" for line in own)
        else:
            yield f"{impl}, {len(own)} in all, first on {own[0]}"


def _summary(records: Sequence[Record]) -> str:
    shapes = [record for record in records if record.role != "calibration"]
    timed = [record for record in shapes if record.us]
    beside = sum(any(t.us and t.impl != OURS for t in record.timings) for record in timed)
    devices = "; ".join(dict.fromkeys(record.device for record in records if record.device))
    return (
        f"{len(timed)} of {len(shapes)} shapes were timed, {beside} of them beside a peer, in "
        f"{sum(record.seconds for record in records):.0f} s on {devices or 'no device'}."
    )
