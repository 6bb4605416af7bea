import os
import tempfile

import pytest
import torch

from torchext.attention import reference
from torchext.runtime import driver

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def pytest_configure(config):
    # Set before xdist starts its workers, so that they share kernels and spare the user's cache.
    if "TORCHEXT_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="torchext-tests-")
        os.environ["TORCHEXT_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_HOPPER:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def op_runs(monkeypatch):
    """Gains an entry whenever the op really runs: its kernel on a GPU, its definition on a CPU."""
    runs = []

    def counting(function):
        return lambda *args: (runs.append(function.__name__), function(*args))[1]

    monkeypatch.setattr(reference, "attend_into", counting(reference.attend_into))
    monkeypatch.setattr(driver, "work_counter", counting(driver.work_counter))
    return runs
