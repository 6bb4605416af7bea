import contextlib
import dataclasses
import gc
import os
import tempfile
import zlib

import pytest
import torch

from tests import sampling
from tests.sim import simulate
from tests.sim.driver import COMPLETIONS
from torchext.attention import reference, reference_backward
from torchext.integer import reference as integer_reference
from torchext.mx import reference as mx_reference
from torchext.runtime import device as devices
from torchext.runtime import driver

_CAPABILITY = torch.cuda.is_available() and torch.cuda.get_device_capability()
NATIVE = {(9, 0): "sm90", (10, 0): "sm100", (10, 3): "sm103"}.get(_CAPABILITY)
HAS_HOPPER = NATIVE == "sm90"
ARCHITECTURES = [pytest.param(name, marks=pytest.mark.kernel) for name in sampling.SHARES]
SEED = int(os.environ.get("TORCHEXT_TEST_SEED", "0"))


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="take all cases, not a share")
    parser.addoption("--completion", choices=COMPLETIONS, help="for every simulated launch")


def pytest_configure(config):
    # Set before xdist starts its workers, so that they share kernels and spare the user's cache.
    if "TORCHEXT_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="torchext-tests-")
        os.environ["TORCHEXT_CACHE_DIR"] = folder.name
        os.environ["TORCHEXT_CACHE_MIB"] = "100000"
        config.add_cleanup(folder.cleanup)
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


@pytest.hookimpl(trylast=True)  # after -k and -m, so that a share is of what was asked for
def pytest_collection_modifyitems(config, items):
    chosen = [item for item in items if sampling.applies(item, NATIVE)]
    if not config.getoption("every_case"):
        chosen = sampling.share_of(chosen, NATIVE, SEED)
    # Those tests compile in full, and the simulator then finds their PTX.
    items[:] = sorted(chosen, key=lambda item: "compiled_kernels" not in item.nodeid)


def pytest_collection_finish():
    """Tracing and parsing make many objects, and each full collection would walk all of PyTorch."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_HOPPER:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@contextlib.contextmanager
def _running_kernels(request):
    seed = zlib.crc32(request.node.nodeid.encode()) + SEED
    if NATIVE:
        gpu = dataclasses.replace(devices.describe(0), portable=request.param == "sm80")
        if gpu.portable and seed % 2:  # the tiles of smaller GPUs, which the simulator has too
            gpu = dataclasses.replace(gpu, shared_bytes=99 * 1024)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "describe", lambda index: gpu)
            patch.setattr(driver, "prepared", {})
            yield "cuda"
    else:
        with simulate(request.param, seed, request.config.getoption("completion")):
            yield "cpu"


@pytest.fixture(params=ARCHITECTURES)
def kernel_device(request):
    """Where tensors reach each architecture's kernels: the GPU, or else the simulator."""
    with _running_kernels(request) as device:
        yield device


@pytest.fixture(params=["definition", *ARCHITECTURES])
def device(request):
    """As `kernel_device`, and also the CPU with the ops' definitions."""
    by_definition = request.param == "definition"
    with contextlib.nullcontext("cpu") if by_definition else _running_kernels(request) as device:
        yield device


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def op_runs():
    """Gains an entry whenever the op really runs: its kernels, or its definition."""
    runs = []

    def counting(function):
        return lambda *args: (runs.append(function.__name__), function(*args))[1]

    with pytest.MonkeyPatch.context() as patch:
        for module, name in (
            (reference, "attend_into"),
            (reference_backward, "differentiate_into"),
            (integer_reference, "dot"),
            (integer_reference, "quantize"),
            (mx_reference, "quantize"),
            (mx_reference, "ragged_matmul"),
            (driver, "run"),
        ):
            patch.setattr(module, name, counting(getattr(module, name)))
        yield runs


@pytest.fixture
def guard_bands(monkeypatch):
    """On a GPU, poisons every buffer and checks the bytes around it, as the simulator does."""
    band, blocks = 4096, []

    def empty(shape, strides, dtype, device):
        size = torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage()
        blocks.append(
            torch.full((size.nbytes() + 2 * band,), 255, dtype=torch.uint8, device=device)
        )
        return blocks[-1][band:-band].view(dtype).as_strided(shape, strides)

    if NATIVE:
        monkeypatch.setattr(driver, "empty", empty)
    yield
    assert all(block[:band].min() == block[-band:].min() == 255 for block in blocks)
