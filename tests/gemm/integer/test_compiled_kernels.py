"""Compiles the integer kernels as large problems get them, and reads the compiler's reports."""

import re

import pytest
import torch

from tests import kernels, sass
from tests.planning import A100, H100, L4, meta, plan_of
from torchext.gemm.integer_args import I8DotArgs, IntDotArgs, ScaledDotArgs
from torchext.gemm.kernels.integer_sm80 import warp_tile
from torchext.quant.args import Int8QuantizeArgs

I8, F32 = torch.int8, torch.float32


def planned(gpu, name, m):
    dtype = getattr(torch, name.removesuffix("_acc"), I8)
    a, b = meta(dtype, m, 4096), meta(dtype, 4096, 4096).T
    if name.startswith("int"):
        args = IntDotArgs(a, b, acc=meta(dtype, m, 4096) if "acc" in name else None)
    elif name.startswith("i8"):
        args = I8DotArgs(a, b, acc=meta(torch.int32, m, 4096) if "acc" in name else None)
    else:
        args = ScaledDotArgs(a, b, meta(F32, m, 1), meta(F32, 4096), meta(torch.bfloat16, 4096))
    if name == "zero_point":
        args = args.replace(a_zero_point=meta(I8, m, 1), b_sums=meta(torch.int32, 4096))
    return plan_of(args.op, args, gpu)


def assert_compiles_cleanly(plan, gpu):
    for launch in plan.launches:
        compiled = kernels.compiled(launch.source)
        assert not re.search(r"C75\d\d|warning|[1-9]\d* bytes spill", compiled.log), compiled.log
        assert launch.grid.shared_bytes <= gpu.shared_bytes
    return {instruction.opcode.split(".")[0] for instruction in sass.disassemble(compiled.cubin)}


@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize(
    "name", ["scaled", "zero_point", "i8", "i8_acc", "int16", "int32_acc", "int64"]
)
def test_many_rows(gpu, name):
    opcodes = assert_compiles_cleanly(planned(gpu, name, 4096), gpu)
    assert opcodes >= ({"IGMMA", "UTMALDG"} if gpu is H100 else {"IMMA", "LDSM", "LDGSTS"})


@pytest.mark.parametrize("gpu", [H100, L4], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("m", [1, 64, 256])
def test_fewer_rows(gpu, m):
    assert_compiles_cleanly(planned(gpu, "zero_point", m), gpu)


@pytest.mark.parametrize("length", [1024, 14336])
def test_quantizing(length):
    assert_compiles_cleanly(
        plan_of("i8_quantize", Int8QuantizeArgs(meta(torch.bfloat16, 9, length))), H100
    )


def test_a_warp_takes_the_largest_near_square_tile_within_its_budget():
    found = [warp_tile(registers) for registers in (32, 63, 64, 128)]
    assert found == [(32, 32), (32, 32), (32, 64), (64, 64)]
