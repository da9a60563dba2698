"""The cases for compute-sanitizer reach every kernel, and their runner reports what it finds."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness.scenes import FAMILIES, INDEXED, by_name
from harness.trial import Trial

ROOT = Path(__file__).resolve().parents[2]
UNINDEXED = {n: make for n, make in by_name(FAMILIES).items() if n not in by_name(INDEXED)}

# It runs the program for memcheck, and for the other tools acts out a report and a hang.
STAND_IN = """#!/bin/sh
test "$1" = --tool || exit 2
tool=$2
shift 2
echo "========= COMPUTE-SANITIZER"
case $tool in
  memcheck) "$@" && echo "========= ERROR SUMMARY: 0 errors" ;;
  synccheck) echo "========= ERROR SUMMARY: 32 errors" ;;
  racecheck) sleep 600 & echo $! >"$0.pid"; wait ;;
esac
"""


def run_tool(name, *arguments, **variables):
    command = [sys.executable, ROOT / "tools" / name, *arguments]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )


def every_kernel():
    """Each entry point with its file, as several files define one of the same name."""
    return {
        (name, str(path.relative_to(ROOT / "src")))
        for path in ROOT.glob("src/**/*.cuh")
        for name in re.findall(r"^PW_KERNEL\((\w+)", path.read_text(), re.MULTILINE)
    }


@pytest.mark.parametrize("scene", UNINDEXED)
def test_cases_with_nothing_to_corrupt(target, scene):
    Trial(target, UNINDEXED[scene]()).assert_recovers()


@pytest.mark.only("sim")
@pytest.mark.kernel_sets("hopper")
@pytest.mark.parametrize("scene", ["attention-lists", "mla-fp8-lists", "gemm-block-clusters"])
def test_barriers_count_right_when_every_lane_arrives(target, scene, monkeypatch, pytestconfig):
    if not (scene == "attention-lists" or pytestconfig.getoption("full")):
        pytest.skip("needs --full")
    monkeypatch.setenv("PAGEWARP_KERNEL_DIR", str(ROOT / "tools" / "racecheck"))
    Trial(target, by_name(FAMILIES)[scene]()).assert_recovers()


@pytest.mark.only("sim")
@pytest.mark.kernel_sets("hopper")
def test_the_cases_launch_every_kernel(target, tmp_path):
    """With the SMs of an H100, which decide whether a product is split."""
    logger, simulator = tmp_path / "launch_log.so", target.library
    source = Path(__file__).parent / "harness" / "launch_log.cc"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-o", logger]
    linking = ["-Wl,--no-as-needed", simulator, f"-Wl,-rpath,{Path(simulator).parent}"]
    subprocess.run([*compiler, source, *linking], check=True)
    result = run_tool(
        "sanitize_cases.py",
        "--unchecked",
        PAGEWARP_DRIVER_LIBRARY=str(logger),
        PAGEWARP_NVRTC_LIBRARY=str(logger),
        PAGEWARP_CACHE_DIR=str(tmp_path / "cache"),
        PAGEWARP_SIM_SMS="132",
    )
    assert result.returncode == 0, result.stderr[-2000:]
    launches = re.findall(r'^launch (\w+) .*#include "([^"]+)"', result.stderr, re.MULTILINE)
    assert set(launches) == every_kernel()


@pytest.mark.parametrize(
    ("status", "log", "verdict"),
    [
        (0, "========= ERROR SUMMARY: 0 errors", "clean"),
        (0, "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", "clean"),
        (0, "========= RACECHECK SUMMARY: 3 hazards displayed (0 errors, 3 warnings)", "3 hazards"),
        (1, "========= ERROR SUMMARY: 1 error", "1 errors"),
        (1, "AssertionError\n========= ERROR SUMMARY: 0 errors", "exit status 1"),
        (0, "========= COMPUTE-SANITIZER", "no summary"),
    ],
)
def test_verdicts(status, log, verdict):
    spec = importlib.util.spec_from_file_location("sanitize", ROOT / "tools" / "sanitize.py")
    sanitize = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sanitize)
    assert sanitize.verdict_of("memcheck", status, log) == verdict


@pytest.mark.only("sim")
@pytest.mark.kernel_sets("hopper")
def test_the_runner_with_a_stand_in(target, tmp_path, request):
    if not request.config.getoption("full"):
        pytest.skip("it waits for a timeout, so it needs --full")
    stand_in = tmp_path / "stand-in"
    stand_in.write_text(STAND_IN)
    stand_in.chmod(0o755)
    options = ["--sanitizer", stand_in, "--logs", tmp_path, "--timeout=40", "--jobs=3"]
    result = run_tool("sanitize.py", "rope", "--kernels=hopper", *options)
    assert result.returncode == 1
    row = (tmp_path / "summary.txt").read_text().splitlines()[1]
    assert re.split("  +", row) == ["hopper", "rope", "clean", "clean", "32 errors", "timed out"]
    assert "corrupt with seed 19" in (tmp_path / "rope-hopper-memcheck.log").read_text()
    state = Path("/proc", (tmp_path / "stand-in.pid").read_text().strip(), "status")
    assert not state.exists() or "zombie" in state.read_text()
