"""Compiles the integer kernels as large problems get them, and reads the compiler's reports."""

import re

import pytest
import torch

from tests import kernels, sass
from tests.attention.planning import A100, H100, L4
from tests.kernels import meta
from torchext.integer import product_plan, quantize_plan, tiles
from torchext.integer.problem import Product

I8, F32 = torch.int8, torch.float32


def product(name, m):
    dtype = getattr(torch, name.removesuffix("_acc"), I8)
    a, b = meta(dtype, m, 4096), meta(dtype, 4096, 4096)._replace(strides=(1, 4096))
    if name.startswith("int"):
        return Product("int_dot", None, a, b, meta(dtype, m, 4096) if "acc" in name else None)
    if name.startswith("i8"):
        return Product("i8_dot", None, a, b, meta(torch.int32, m, 4096) if "acc" in name else None)
    zero_point = (meta(I8, m, 1), meta(torch.int32, 4096)) if name == "zero_point" else ()
    vectors = meta(F32, m, 1), meta(F32, 4096), meta(torch.bfloat16, 4096), *zero_point
    return Product("i8_scaled_dot", None, a, b, None, *vectors)


def assert_compiles_cleanly(plan, gpu):
    for launch in plan.launches:
        compiled = kernels.compiled(launch.kernel)
        assert not re.search(r"C75\d\d|warning|[1-9]\d* bytes spill", compiled.log), compiled.log
        assert launch.shared_bytes <= gpu.shared_bytes
    return {instruction.opcode.split(".")[0] for instruction in sass.disassemble(compiled.cubin)}


@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize(
    "name", ["scaled", "zero_point", "i8", "i8_acc", "int16", "int32_acc", "int64"]
)
@pytest.mark.one_in(5)
def test_many_rows(gpu, name):
    opcodes = assert_compiles_cleanly(product_plan.plan(gpu, product(name, 4096)), gpu)
    assert opcodes >= ({"IGMMA", "UTMALDG"} if gpu is H100 else {"IMMA", "LDSM", "LDGSTS"})


@pytest.mark.parametrize("gpu", [H100, L4], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("m", [1, 64, 256])
@pytest.mark.one_in(3)
def test_fewer_rows(gpu, m):
    assert_compiles_cleanly(product_plan.plan(gpu, product("zero_point", m)), gpu)


@pytest.mark.parametrize("length", [1024, 14336])
def test_quantizing(length):
    assert_compiles_cleanly(quantize_plan.plan(H100, meta(torch.bfloat16, 9, length), None), H100)


def test_a_warp_takes_the_largest_near_square_tile_within_its_budget():
    found = [tiles.warp_tile(registers) for registers in (32, 63, 64, 128)]
    assert found == [(32, 32), (32, 32), (32, 64), (64, 64)]
