import gc

import pytest
import torch

from tests import kit
from xnnquant.runtime.targets import arm_targets

torch.set_num_threads(1)


def as_range(text):
    return range(*map(int, text.split(":")))


def pytest_addoption(parser):
    parser.addoption("--run-families", action="store_true", help="run every family of language models on the runtime")
    parser.addoption("--arm", action="append", default=[], metavar="CPU", help="also run programs on this processor")
    parser.addoption("--oldest", metavar="FOLDER", help="also run programs on the ExecuTorch 1.4.1 in this folder")
    parser.addoption("--all-names", action="store_true", help="try each name of every architecture as a selector")
    parser.addoption("--graphs", type=as_range, metavar="FIRST:END", help="the random graphs to try")


def pytest_configure(config):
    kit.TARGETS += arm_targets(config.getoption("arm"))
    if config.getoption("oldest"):
        kit.TARGETS.append(kit.OldestRuntime(config.getoption("oldest")))


@pytest.fixture
def oldest():
    """ExecuTorch 1.4.1, as a `Host`."""
    found = [target.host for target in kit.TARGETS if isinstance(target, kit.OldestRuntime)]
    if not found:
        pytest.skip("needs the wheel of ExecuTorch 1.4.1: run make test-oldest")
    return found[0]


def pytest_runtest_setup(item):
    if item.get_closest_marker("arm") and not item.config.getoption("arm"):
        pytest.skip("needs qemu: run make test-arm")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def skip_collecting_the_imports():
    """The libraries' millions of objects would otherwise be traversed by every full garbage collection."""
    gc.freeze()
    gc.set_threshold(20_000)
