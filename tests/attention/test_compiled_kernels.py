"""Compiles every configuration of the kernels, and reads the compiler's reports."""

import itertools
import re

import pytest
import torch

from tests import kernels, sass
from tests.attention import catalogue
from tests.attention.accuracy import causal
from tests.attention.planning import empty_call, planned
from torchext.attention.plans import tiles
from torchext.runtime import compiler

# Every pair of panel counts, and every width of the product with V.
DIMS = [
    *itertools.product((64, 128, 192, 256), repeat=2),
    *((dim, dim) for dim in (8, 32, 48, 80, 96, 112, 144, 160, 176, 208, 224, 240)),
    (72, 20),
]
BLOCK_SOURCES = {
    "all": {},
    "all_masked": {"mask_mod": causal, "shape": (2, 4, 100, 100)},
    "mask_map": {"mask_mod": causal},
    "lists": {"mask_mod": causal, "block": 128},
    "retiled_lists": {"mask_mod": causal, "block": 48},
}


def assert_compiles_cleanly(call):
    for launch in planned(call).launches:
        compiled = kernels.compiled(launch.kernel)
        assert not re.search(r"C75\d\d|warning", compiled.log), compiled.log
        assert re.findall(r"(\d+) bytes spill", compiled.log) == ["0", "0"], compiled.log
        assert launch.shared_bytes <= tiles.SHARED_LIMIT
    assert launch.kernel.name == "ext_flex_attn_sm90"
    code = sass.disassemble(compiled.cubin)
    opcodes = {instruction.opcode.split(".")[0] for instruction in code}
    assert {"HGMMA", "UTMALDG", "USETMAXREG"} <= opcodes
    assert not sass.overwritten_wgmma_operands(code)


@pytest.mark.parametrize(("dim", "v_dim"), DIMS)
def test_head_dims(dim, v_dim):
    assert_compiles_cleanly(empty_call(dim=dim, v_dim=v_dim))


@pytest.mark.parametrize("source", BLOCK_SOURCES)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_block_sources(dim, source, dtype):
    assert_compiles_cleanly(empty_call(dim=dim, dtype=dtype, **BLOCK_SOURCES[source]))


@catalogue.every_mod
def test_mods(kind, name):
    assert_compiles_cleanly(empty_call(**catalogue.make(kind, name, "cpu")))


@pytest.mark.parametrize("name", ["softcap", "alibi", "dense_bias"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_score_and_mask_together(dim, name):
    mods = catalogue.make("score", name, "cpu") | catalogue.make("mask", "documents", "cpu")
    assert_compiles_cleanly(empty_call(dim=dim, block=128, **mods))


def test_wide_indices():
    table = torch.empty(2**25, device="meta")
    assert_compiles_cleanly(empty_call(score_mod=lambda s, b, h, q, kv: s + table[q + kv]))


def test_the_operand_check_sees_an_overwrite():
    lines = [
        ("HGMMA.64x64x16.F32.BF16", ["R24", "R8", "gdesc[UR4]", "R24"]),
        ("FADD", ["R10", "R0", "R1"]),
        ("WARPGROUP.DEPBAR.LE", ["gsb0", "0x0"]),
        ("FADD", ["R9", "R0", "R1"]),
        ("EXIT", [""]),
    ]
    code = [sass.Instruction(16 * i, False, *line) for i, line in enumerate(lines)]
    assert sass.overwritten_wgmma_operands(code) == [code[1]]


@pytest.mark.parametrize(("target", "packed"), [("sm_80", False), ("sm_100a", True)])
def test_reductions_use_packed_arithmetic_where_the_chip_has_it(target, packed):
    code = """
        #include "common/reduce.cuh"
        extern "C" __global__ void reduce(float* x, float2* pairs) {
          x[0] = ext::tree_max<27>([&](int i) { return x[i]; });
          x[1] = ext::tree_sum<16>([&](int i) { return pairs[i]; });
        }"""
    compiled = compiler.compile_kernel(compiler.KernelSource("reduce", code, target))
    assert compiled.ptx.count("add.rn.f32x2") == (15 if packed else 0)
    assert compiled.ptx.count("max.f32") == (13 if packed else 26)
