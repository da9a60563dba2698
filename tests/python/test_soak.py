"""Mixed calls and graph replays on several threads: no hang, the same bits, and flat memory."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest
from harness.scenes import FAMILIES, by_name
from harness.scenes.unindexed import Norm
from harness.soak import host_memory, soak
from harness.targets import TorchTarget
from harness.watchdog import watchdog

ALL_CALLS, SAMPLE = 100_000, 2000
HANG_SECONDS = 300  # The first calls compile every kernel.


@pytest.mark.only("cpu", "gpu")
def test_soak(target, request, capfd):
    whole = target.device != "cpu" or request.config.getoption("full")
    scenes = {name: make() for name, make in by_name(FAMILIES).items()}
    with watchdog(capfd, HANG_SECONDS) as report:
        history = soak(target, scenes, ALL_CALLS if whole else SAMPLE, report)
    for name, values in history.items():
        print(f"{name}: {values[0]:,}, then {[value - values[0] for value in values[1:]]}")


class Leaking(Norm):
    malloc = ctypes.CDLL(None).malloc

    def run(self, on):
        super().run(on)
        self.malloc(200)


class Unsteady(Norm):
    calls = 0

    def run(self, on):
        super().run(on)
        self.calls += 1
        if self.calls == 100:
            on["out"][1, 7] += 1


def test_a_leak_fails_the_soak():
    if "heap bytes" not in host_memory():
        pytest.skip("this C library has no mallinfo2")
    with pytest.raises(AssertionError, match="heap bytes grow"):
        soak(TorchTarget("cpu"), {"norm": Leaking()}, SAMPLE, lambda what: None)


def test_one_changed_element_fails_the_soak():
    with pytest.raises(AssertionError, match="norm gave other bits"):
        soak(TorchTarget("cpu"), {"norm": Unsteady()}, SAMPLE, lambda what: None)


HANGING_TEST = """
import ctypes
from harness.watchdog import watchdog

def test_hang(capfd):
    with watchdog(capfd, 0.1) as report:
        report("seed 17")
        ctypes.CDLL(None).sleep(60)
"""


def test_the_watchdog_ends_a_hang_and_says_where(tmp_path):
    (tmp_path / "test_hang.py").write_text(HANGING_TEST)
    command = [sys.executable, "-m", "pytest", "-o", f"pythonpath={Path(__file__).parent}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "No end after 0.1 s: seed 17" in result.stderr
