"""The self-check before a family's first use."""

import contextlib
import dataclasses
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

from tests import kernels
from tests.attention.accuracy import assert_accurate, random_qkv
from tests.attention.test_fp8 import FP8, assert_close
from tests.gemm.grouped import accuracy as mx
from tests.gemm.integer.accuracy import random_layer
from tests.sim import simulate
from torchext import self_check as child_program
from torchext.runtime import self_check

ops = torch.ops.ext
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def own_results(isolate_cache_entries):
    isolate_cache_entries("self-check")


@contextlib.contextmanager
def new_process(*command):
    """Gives the simulation, and a spy on the children that it starts."""
    with (
        simulate("sm100") as simulation,
        mock.patch.multiple(self_check, failures={}, COMMAND=[sys.executable, *command]),
        mock.patch.object(self_check, "_run_check", wraps=self_check._run_check) as children,
    ):
        yield simulation, children


def attend(simulation, length=40):
    tensors = random_qkv("cpu", length, 130, 64, batch=1, heads=1)
    assert_accurate(ops.flex_attn(*tensors), *tensors)
    return simulation.launches[-1].name


def test_a_pass_is_silent_and_kept():
    for expected_children in (1, 0):
        with (
            new_process("-m", "tests.blackwell.child", "none") as (simulation, children),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("error", UserWarning)
            assert attend(simulation) == attend(simulation, 41) == "ext_flex_attn_sm100"
        assert children.call_count == expected_children


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", r"a result was wrong \(.*dim 128: error"),
        ("crash", "it crashed"),
        ("hang", "it did not end within"),
    ],
)
@pytest.mark.one_in(3)
def test_a_failure_takes_the_sm80_kernels_warns_once_and_is_kept(fault, reason, monkeypatch):
    command = ["-m", "tests.blackwell.child", fault]
    if fault == "hang":  # without the imports, whose time varies
        command = ["-uc", f"import time; print({self_check.STARTED!r}); time.sleep(3600)"]
        monkeypatch.setattr(self_check, "TIME_LIMIT", 3)
    for expected_children in (1, 0):
        with (
            new_process(*command) as (simulation, children),
            pytest.warns(match=f"{reason}.*Please report") as warned,
        ):
            assert attend(simulation) == attend(simulation, 41) == "ext_flex_attn_sm80"
            in_fp8 = random_qkv("cpu", 40, 130, 64, batch=1, heads=1, dtype=FP8)
            assert_close(ops.flex_attn(*in_fp8), *in_fp8)
        assert len(warned) == 1 and children.call_count == expected_children


CIRCUMSTANCES = {
    "no gpu": (["-c", "raise MemoryError"], "MemoryError"),
    "memory": (["-m", "tests.blackwell.child", "memory"], "ran out of memory"),
    "killed": (["-m", "tests.blackwell.child", "killed"], "status -9"),
    "slow compile": (
        ["-uc", f"import time; print({self_check.STARTED!r}); print('error 0'); time.sleep(3600)"],
        "did not end within",
    ),
}


@pytest.mark.parametrize("name", CIRCUMSTANCES)
@pytest.mark.one_in(2)
def test_what_is_not_the_kernels_fault_is_tried_again_in_the_next_process(name, monkeypatch):
    command, reason = CIRCUMSTANCES[name]
    if name == "slow compile":
        monkeypatch.setattr(self_check, "TIME_LIMIT", 2)
    for _ in range(2):
        with (
            new_process(*command) as (simulation, children),
            pytest.warns(match=f"{reason}.*will try again"),
        ):
            assert attend(simulation) == "ext_flex_attn_sm80"
        assert children.call_count == 1


def test_a_new_driver_repeats_the_check():
    with new_process("-c", "pass") as (simulation, children):
        for version in ((12, 8), (13, 0), (13, 0)):
            self_check.failures.clear()
            gpu = dataclasses.replace(simulation.gpu, driver=version)
            assert self_check.has_passed("mx", gpu, torch.device("cpu"))
    assert children.call_count == 2


def test_a_kernel_is_announced_only_once_it_is_compiled(monkeypatch, capsys):
    def too_slow(source):
        raise TimeoutError

    monkeypatch.setattr(kernels, "ptx", too_slow)
    with simulate("sm100"), pytest.raises(TimeoutError):
        child_program.check("mx", CPU)
    assert self_check.STARTED not in capsys.readouterr().out


def test_each_family_has_its_own_result():
    layer, ragged = (
        random_layer("cpu", 70, 72, 128),
        mx.random_layer("cpu", [9], 40, 128, "mxfp8", "mxfp4"),
    )
    with (
        new_process("-c", "import sys; sys.exit(sys.argv[1] != 'attention')") as (simulation, _),
        pytest.warns() as warned,
    ):
        ops.i8_dot(*layer[:2]), mx.assert_accurate(ragged.run(), ragged), attend(simulation)
    gemms = [launch.name for launch in simulation.launches if "_sm" in launch.name]
    assert gemms == ["ext_integer_gemm_sm80", "ext_mx_gemm_sm80", "ext_flex_attn_sm100"]
    assert len(warned) == 2


@pytest.mark.parametrize("family", child_program.FAMILIES)
def test_the_check_runs_a_familys_kernels_and_notices_a_wrong_mma(family):
    with simulate("sm100") as simulation:
        assert child_program.check(family, CPU) == 0
    suffixes = {launch.name.rpartition("_")[2] for launch in simulation.launches}
    assert suffixes & {"sm80", "sm90", "sm100", "wide"} == {"sm100"}
    sources = "".join(launch.source.code for launch in simulation.launches)
    wanted = {
        "attention": ["kDropout = true", "kLengths = true", "ext_classify_blocks", "kHalves = 1"],
        "attention_backward": ["kFusedDq = true", "kKvStationary = false", "kDropout = true"],
        "grouped": ["kKGrouped = true", "kBIsTransposed = false", "kGated = true"],
        "mx": ["kKGrouped = true", "kPadsGroups = true", "Right = mx::E2M1"],
        "integer": ["kColumns = 256", "kColumns = 128", "kColumns = 16"],
    }
    assert [each for each in wanted.get(family, []) if each not in sources] == []

    def never_accumulating(name, ptx):
        return ptx.replace("tcgen05.mma", "setp.ne.b32 p, 0, 0; tcgen05.mma")

    with simulate("sm100", edit=never_accumulating):
        assert child_program.check(family, CPU) == self_check.WRONG


def test_the_command_exists():
    assert "attention,attention_backward,grouped,integer,mx" in subprocess.check_output(
        [*self_check.COMMAND, "--help"], text=True
    )
