"""What each kernel's record promises."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import torchext  # noqa: F401
from torchext.runtime import compiler, driver
from torchext.runtime import device as devices
from torchext.runtime.examples import error_of
from torchext.runtime.kernel import KERNELS


def examples(indices):
    cases = [
        pytest.param(kernel, i, id=f"{kernel.name}-{i}", marks=pytest.mark.only_on(*kernel.gpus))
        for kernel in KERNELS
        for i in range(len(list(kernel.examples(sms=1))))[indices]
    ]
    return pytest.mark.parametrize(("kernel", "index"), cases)


def assert_reaches(kernel, index, device):
    device = torch.empty(0, device=device).device
    example = list(kernel.examples(devices.gpu_of(device).sms))[index]
    driver.selections.cache_clear()
    with mock.patch.object(driver, "make_ready", wraps=driver.make_ready) as make_ready:
        error = error_of(example, device)
    assert error <= example.tolerance, example.name
    plans = [call.args[0] for call in make_ready.call_args_list]
    pairs = (pair for plan in plans for pair in zip(plan.kernels, plan.launches, strict=True))
    assert any(kind is kernel and launch.grid.ctas > 0 for kind, launch in pairs), example.name


@examples(slice(1))
@pytest.mark.one_in(1)
def test_the_first_example_runs_on_every_generation(kernel, index, kernel_device):
    assert_reaches(kernel, index, kernel_device)


@examples(slice(1, None))
def test_the_other_examples(kernel, index, kernel_device):
    assert_reaches(kernel, index, kernel_device)


def test_every_kernel_in_csrc_has_a_record():
    recorded = {(each.header, each.struct.rpartition(":")[2]) for each in KERNELS}
    found = {
        (path, re.match(r"struct (\w+)", struct)[1])
        for path, header in compiler.headers().items()
        for struct in re.split(r"\n(?=struct )", header.decode())
        if "void run(const Params&" in struct
    }
    assert found == recorded


def support_table():
    def generations(kernel):
        return "All" if kernel.gpus == devices.GENERATIONS else ", ".join(kernel.gpus)

    rows = (
        f"| `{each.name}` | {each.summary} | {generations(each)} |"
        for each in sorted(KERNELS, key=lambda each: (each.__module__, each.name))
    )
    return "\n".join(["| Kernel | What it does | Generations |", "|---|---|---|", *rows])


def test_the_manual_has_the_support_table():
    manual = (Path(__file__).parent.parent / "docs" / "support.md").read_text()
    assert support_table() in manual, f"docs/support.md should have:\n{support_table()}"
