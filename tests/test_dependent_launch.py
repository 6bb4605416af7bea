"""A kernel that starts early must touch no memory until the one before it has finished."""

import pytest
import torch

from tests import kernels, sass
from tests.attention.planning import empty_call, planned_backward
from tests.planning import A100, H100, meta
from tests.test_old_nvrtc import sources_of
from torchext.runtime.kernel import KERNELS

ACCESSES = ("LDG", "LD.", "STG", "ST.", "ATOM", "RED", "UTMALDG", "UTMAPF", "UBLK")


@pytest.mark.parametrize(
    "kernel", [each for each in KERNELS if "sm90" in each.gpus], ids=lambda kernel: kernel.name
)
@pytest.mark.one_in(6)
def test_the_compiler_moves_no_access_ahead_of_the_wait(kernel):
    for source in sources_of(kernel, H100):
        opcodes = [each.opcode for each in sass.disassemble(kernels.compiled(source).cubin)]
        ahead = opcodes[: opcodes.index("ACQBULK")]
        early = {kind for kind in ACCESSES for each in ahead if each.startswith(kind)}
        if kernel.runs_ahead:
            early.discard("UTMAPF")  # a prefetch into L2, which stays coherent
        assert bool(early) == ("run_beside_previous" in source.code)


def test_only_a_pass_that_follows_another_runs_beside_it():
    """A packed call's passes each need a table, whose launches must not come between them."""
    packed = empty_call((1, 64, 4096, 4096), dim=256)
    packed.cu_seqlens_q = meta(torch.int32, 9)
    launches = planned_backward(packed).launches
    beside = ["run_beside_previous" in each.source.code for each in launches]
    assert beside == [False] * (len(launches) - 2) + [True, True]
    assert all("flex_attn" in each.source.name for each in launches[-3:])


def test_nothing_starts_early_before_hopper():
    for gpu, starts_early in ((A100, False), (H100, True)):
        launches = planned_backward(empty_call(), gpu).launches
        assert {each.starts_early for each in launches} == {starts_early}
