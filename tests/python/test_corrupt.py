"""Seeded calls with corrupt device data. docs/robustness.md says what each must show."""

import ctypes
import os

import pytest
from harness.scenes import INDEXED, by_name
from harness.scenes.products import TwoOfFour
from harness.scenes.writers import AppendMla
from harness.targets import TorchTarget
from harness.trial import Trial
from harness.watchdog import watchdog

SCENES = by_name(INDEXED)
ALL_CALLS = 10_000
SAMPLES = {"cpu": 40, "sim": 4}  # Calls of each scene.
HANG_SECONDS = 120  # The first call compiles.


@pytest.fixture
def seeds(request):
    """CORRUPT_SEEDS may name one, as 17, or a range, as 0-99."""
    if chosen := os.environ.get("CORRUPT_SEEDS"):
        first, _, last = chosen.partition("-")
        return range(int(first), int(last or first) + 1)
    name = request.config.getoption("target")
    if name == "gpu" or request.config.getoption("full"):
        return range(-(-ALL_CALLS // len(SCENES)))
    return range(SAMPLES[name])


@pytest.fixture
def run_seeds(target, seeds, request, capfd):
    def run(scene):
        with watchdog(capfd, HANG_SECONDS) as report:
            report(request.node.nodeid)
            trial = Trial(target, scene)
            for seed in seeds:
                repeat = f"CORRUPT_SEEDS={seed} pytest '{request.node.nodeid}'"
                report(repeat)
                try:
                    trial.run(seed)
                except Exception as error:
                    raise AssertionError(f"{repeat} repeats this: {error}") from error
            trial.assert_recovers()

    return run


@pytest.mark.parametrize("scene", SCENES)
def test_corrupt_calls(run_seeds, scene):
    run_seeds(SCENES[scene]())


@pytest.mark.only("cpu", "gpu")
@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_positions_that_do_not_ascend(run_seeds, kind):
    run_seeds(TwoOfFour(kind, ascending=False))


@pytest.mark.parametrize(
    ("name", "offset", "report"),
    [
        ("cache", -1, "guard after status"),
        ("cache", 2 * 32 * 656, "guard after cache"),
        ("rows", 5, "the input rows changed"),
    ],
)
def test_a_stray_byte_is_found(name, offset, report):
    class Straying(AppendMla):
        def run(self, on):
            super().run(on)
            ctypes.c_uint8.from_address(on[name].data_ptr() + offset).value ^= 1

    with pytest.raises(AssertionError, match=report):
        Trial(TorchTarget("cpu"), Straying())
