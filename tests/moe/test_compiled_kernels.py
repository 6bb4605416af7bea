"""Compiles the GEMMs that only an expert layer has on Hopper, and reads the machine code."""

import re

import pytest

from tests import kernels, sass
from tests.planning import H100
from tests.test_old_nvrtc import sources_of
from torchext.moe.kernels.expert_gemms import (
    ActivatedFp8GemmSm90,
    ActivatedGemmBackwardSm90,
    ActivatedGemmSm90,
)


@pytest.mark.parametrize(
    ("kernel", "most_spilled"),
    [(ActivatedGemmSm90, 8), (ActivatedFp8GemmSm90, 8), (ActivatedGemmBackwardSm90, 12)],
    ids=lambda each: getattr(each, "name", each),
)
def test_the_sums_stay_in_registers_and_the_mmas_overlap(kernel, most_spilled):
    for source in sources_of(kernel, H100):
        assert not re.search(r"C75\d\d|warning", kernels.compiled(source).log)
        assert kernels.spilled_bytes(source) <= most_spilled


def test_no_copy_of_the_gather_waits_for_its_address():
    """Beside running MMAs, arithmetic between the copies would starve the tensor cores."""
    (source,) = sources_of(ActivatedFp8GemmSm90, H100)
    opcodes = [each.opcode for each in sass.disassemble(kernels.compiled(source).cubin)]
    copies = [i for i, each in enumerate(opcodes) if each.startswith("LDGSTS") and "128" in each]
    assert len(copies) == 16 and copies[-1] - copies[0] <= 32
