import contextlib
import dataclasses
import gc
import os
import zlib

import pytest
import torch

from tests import sampling
from tests.sim import simulate
from tests.sim.driver import COMPLETIONS
from torchext.attention import reference
from torchext.runtime import cache, driver
from torchext.runtime import device as devices
from torchext.runtime.device import GENERATIONS
from torchext.runtime.op import OPS

_CAPABILITY = torch.cuda.is_available() and torch.cuda.get_device_capability()
NATIVE = {(9, 0): "sm90", (10, 0): "sm100", (10, 3): "sm103"}.get(_CAPABILITY)
HAS_HOPPER = NATIVE == "sm90"
SEED = int(os.environ.get("TORCHEXT_TEST_SEED", "0"))


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="take all cases, not a share")
    parser.addoption("--completion", choices=COMPLETIONS, help="for every simulated launch")


def pytest_configure(config):
    # Set before xdist starts its workers, so that they share kernels and spare the user's cache.
    os.environ.setdefault("TORCHEXT_CACHE_DIR", str(config.rootpath / "build" / "test-kernels"))
    os.environ.setdefault("TORCHEXT_CACHE_MIB", "4096")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("every_case"):
        terminalreporter.write_line(
            f"TORCHEXT_TEST_ROTATION={sampling.ROTATION} repeats this choice"
        )


@pytest.hookimpl(trylast=True)  # after -k and -m, so that a share is of what was asked for
def pytest_collection_modifyitems(config, items):
    chosen = [item for item in items if sampling.applies(item, NATIVE)]
    if not config.getoption("every_case"):
        chosen = sampling.choose(chosen, NATIVE)
    # Those tests compile in full, and the simulator then finds their PTX.
    items[:] = sorted(chosen, key=lambda item: "compiled_kernels" not in item.nodeid)


def pytest_collection_finish():
    """Tracing and parsing make many objects, and each full collection would walk all of PyTorch."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    sampling.running = item.stash.get(sampling.ADMISSION, None)
    if not HAS_HOPPER and any("gpu" in mark.args for mark in item.iter_markers("only_on")):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@contextlib.contextmanager
def _running_kernels(request):
    seed = zlib.crc32(request.node.nodeid.encode()) + SEED
    if NATIVE:
        gpu = dataclasses.replace(devices.describe(0), forces_sm80=request.param == "sm80")
        if gpu.forces_sm80 and seed % 2:  # the tiles of smaller GPUs, which the simulator has too
            gpu = dataclasses.replace(gpu, shared_bytes=99 * 1024)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "describe", lambda index: gpu)
            patch.setattr(driver, "selections", driver.new_selection_cache())
            yield "cuda"
    else:
        with simulate(request.param, seed, request.config.getoption("completion")):
            yield "cpu"


@pytest.fixture(params=GENERATIONS)
def kernel_device(request):
    """Where tensors reach each generation's kernels: the GPU, or else the simulator."""
    with _running_kernels(request) as device:
        yield device


@pytest.fixture(params=["reference", *GENERATIONS])
def device(request):
    """As `kernel_device`, and also the CPU with the ops' references."""
    is_reference = request.param == "reference"
    with contextlib.nullcontext("cpu") if is_reference else _running_kernels(request) as device:
        yield device


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


_COUNTED_REFERENCES = (
    *("flex_attn_backward", "i8_dot", "i8_scaled_dot", "int_dot"),
    *("i8_quantize", "mx_quantize", "ragged_matmul"),
)


@pytest.fixture
def op_runs():
    """Gains an entry whenever the op really runs: its kernels, or its reference."""
    runs = []

    def counting(function):
        return lambda *args: (runs.append(function), function(*args))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in _COUNTED_REFERENCES:
            patch.setattr(OPS[name], "reference", counting(OPS[name].reference))
        patch.setattr(reference, "attend", counting(reference.attend))
        patch.setattr(driver, "run", counting(driver.run))
        yield runs


@pytest.fixture
def set_sms(monkeypatch):
    """Has calls planned for a GPU of so many SMs, which decides their tiles and clusters."""
    capable_gpu = devices.capable_gpu

    def set_to(sms):
        monkeypatch.setattr(
            devices, "capable_gpu", lambda *a: dataclasses.replace(capable_gpu(*a), sms=sms)
        )

    return set_to


@pytest.fixture
def isolate_cache_entries(monkeypatch):
    """Keeps entries whose key has some word to this test. The kernels stay in the shared cache."""
    stored, read, write = {}, cache.read, cache.write

    def isolate(word):
        monkeypatch.setattr(cache, "read", lambda key: (stored.get if word in key else read)(key))
        monkeypatch.setattr(
            cache,
            "write",
            lambda key, data: (stored.__setitem__ if word in key else write)(key, data),
        )

    return isolate


@pytest.fixture
def planned_launches(monkeypatch):
    """Gains the launches of each new plan."""
    launches, make_ready = [], driver.make_ready
    monkeypatch.setattr(
        driver,
        "make_ready",
        lambda plan, tape: launches.extend(plan.launches) or make_ready(plan, tape),
    )
    return launches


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
