"""Chooses where the attention cases run: `--target cpu`, `sim` or `gpu`."""

import os
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("harness")

from harness.targets import KERNEL_SETS, USUAL_KERNEL_SETS, DriverTarget, TorchTarget  # noqa: E402


def pytest_addoption(parser):
    group = parser.getgroup("pagewarp")
    group.addoption("--target", choices=("cpu", "sim", "gpu"), default="cpu")
    group.addoption("--simulator", type=Path, metavar="PATH", help="libpagewarp_sim.so")
    group.addoption("--full", action="store_true", help="compile everything, not only a sample")


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*targets): skipped on the other targets")
    config.addinivalue_line("markers", "kernel_sets(*names): in place of the usual ones")
    target, simulator = config.getoption("target"), config.getoption("simulator")
    if target == "gpu" and not torch.cuda.is_available():
        raise pytest.UsageError("--target gpu needs a GPU, and PyTorch finds none")
    if (target == "sim") != (simulator is not None):
        raise pytest.UsageError("--target sim and --simulator PATH go together")
    if simulator:
        if not simulator.is_file():
            raise pytest.UsageError(f"--simulator is {simulator}, which is no file")
        for variable in ("PAGEWARP_DRIVER_LIBRARY", "PAGEWARP_NVRTC_LIBRARY"):
            os.environ[variable] = str(simulator.resolve())
    torch.set_num_threads(1)  # Its idle threads would spin on the cores of the other workers.


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames and metafunc.config.getoption("target") != "cpu":
        metafunc.parametrize("target", list(KERNEL_SETS), indirect=True)


def runs_on_a_device(item):
    if "target" not in item.fixturenames:
        return False
    marker = item.get_closest_marker("kernel_sets")
    return item.callspec.params["target"] in (marker.args if marker else USUAL_KERNEL_SETS)


def pytest_collection_modifyitems(config, items):
    """Tests that use no target belong to the CPU run alone."""
    name = config.getoption("target")
    if name != "cpu":
        config.hook.pytest_deselected(items=[i for i in items if not runs_on_a_device(i)])
        items[:] = filter(runs_on_a_device, items)
    for item in items:
        if (only := item.get_closest_marker("only")) and name not in only.args:
            item.add_marker(pytest.mark.skip(f"needs --target {' or '.join(only.args)}"))


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("target") == "sim":
        passed, failed = (len(terminalreporter.stats.get(key, ())) for key in ("passed", "failed"))
        terminalreporter.write_line(
            f"{passed + failed} cases ran on the simulator; {failed} failed"
        )


@pytest.fixture
def target(request, monkeypatch):
    """On a GPU or the simulator, a test that takes this runs once with each of its kernel sets."""
    name = request.config.getoption("target")
    if name == "cpu":
        return TorchTarget("cpu")
    if name == "gpu":
        place = TorchTarget("cuda:0")
    else:
        place = DriverTarget(os.environ["PAGEWARP_DRIVER_LIBRARY"])
    if request.param == "hopper" and not place.is_hopper():
        pytest.skip("the Hopper kernels need sm_90")
    monkeypatch.setenv("PAGEWARP_KERNELS", KERNEL_SETS[request.param])
    return place
