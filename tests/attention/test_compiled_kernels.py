"""Compiles configurations of the kernels, and reads the compiler's reports."""

import itertools

import pytest
import torch

from tests import kernels, sass
from tests.attention import catalogue
from tests.attention.accuracy import causal
from tests.attention.planning import (
    FEW_KEYS,
    FEW_QUERIES,
    empty_call,
    is_split,
    planned,
    planned_backward,
)
from tests.attention.test_op import HEAD_DIMS
from tests.planning import A100, B200, H100, L4, RTX_5090, meta
from torchext.runtime import compiler

# Those of the accuracy tests, whose kernels these share, and the other pairs of panel counts.
DIMS = sorted({*HEAD_DIMS, *itertools.product((64, 128, 192, 256), repeat=2)})
# Bytes that may spill where the only remedy is a smaller tile, or another pass.
FEW_VALUES = 96
LOADS_BESIDE_WGMMA = {"sm90": "UTMALDG", "wide": "LDGSTS"}  # by the end of a kernel's name
BLOCK_SOURCES = {
    "all": {},
    "all_masked": {"mask_mod": causal, "shape": (2, 4, 100, 100)},
    "mask_map": {"mask_mod": causal},
    "lists": {"mask_mod": causal, "block": 128},
    "retiled_lists": {"mask_mod": causal, "block": 48},
}


def assert_plan_compiles_cleanly(plan, gpu=H100, most_spilled_bytes=0):
    for launch in plan.launches:
        compiled = kernels.compiled(launch.source)
        assert kernels.spilled_bytes(launch.source) <= most_spilled_bytes, compiled.log
        assert launch.grid.shared_bytes <= gpu.shared_bytes
        if load := LOADS_BESIDE_WGMMA.get(launch.source.name.rpartition("_")[2]):
            code = sass.disassemble(compiled.cubin)
            opcodes = {instruction.opcode.split(".")[0] for instruction in code}
            assert {load, "USETMAXREG"} <= opcodes and {"HGMMA", "QGMMA"} & opcodes
            assert not sass.overwritten_wgmma_operands(code)
    assert any("flex_attn" in launch.source.name for launch in plan.launches)


def assert_compiles_cleanly(call):
    assert_plan_compiles_cleanly(planned(call))


@pytest.mark.parametrize(("dim", "v_dim"), DIMS)
def test_head_dims(dim, v_dim):
    assert_compiles_cleanly(empty_call(dim=dim, v_dim=v_dim))


@pytest.mark.parametrize("gpu", [H100, A100, B200], ids=lambda g: g.name)
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.one_in(1)
def test_the_usual_call_keeps_its_tiles_whole(gpu, dim):
    """Or else the other tests would miss the kernels that run most."""
    call = empty_call(dim=dim)
    assert not is_split(planned(call, gpu)) and not is_split(planned_backward(call, gpu))


def split_plans(gpu, dims):
    forward = planned(empty_call(FEW_QUERIES, *dims), gpu)
    backwards = [
        planned_backward(empty_call(FEW_KEYS, *dims), gpu, deterministic=deterministic)
        for deterministic in (False, True)
    ]
    assert all(map(is_split, [forward, *backwards]))
    return forward, *backwards


@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda g: g.name)
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
def test_split_tiles(gpu, dims):
    forward, *backwards = split_plans(gpu, dims)
    assert_plan_compiles_cleanly(forward, gpu, 0 if gpu is H100 else FEW_VALUES)
    for plan in backwards:
        assert_plan_compiles_cleanly(plan, gpu, FEW_VALUES)


@pytest.mark.parametrize("source", BLOCK_SOURCES)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_block_sources(dim, source):
    assert_compiles_cleanly(empty_call(dim=dim, **BLOCK_SOURCES[source]))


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


OPTIONS = {
    "dropout": {"dropout_p": 0.1, "seed": torch.empty(1, dtype=torch.int64, device="meta")},
    "lengths": {"kv_lengths": torch.empty(2, dtype=torch.int64, device="meta")},
    "sinks": {"sinks": torch.empty(4, device="meta")},
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("dim", [64, 128])
def test_options(dim, option):
    call = empty_call(dim=dim).replace(**OPTIONS[option])
    assert_compiles_cleanly(call)
    assert_plan_compiles_cleanly(planned_backward(call), most_spilled_bytes=FEW_VALUES)


def packed_call(dim, v_dim, **options):
    call = empty_call((1, 4, 1024, 1024), dim, v_dim, **options)
    return call.replace(cu_seqlens_q=meta(torch.int32, 3), window_left=100)


@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda g: g.name)
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
def test_packed_batches_with_a_window(gpu, dims):
    in_forward = 0 if gpu is H100 else FEW_VALUES
    assert_plan_compiles_cleanly(planned(packed_call(*dims), gpu), gpu, in_forward)
    assert_plan_compiles_cleanly(planned_backward(packed_call(*dims), gpu), gpu, FEW_VALUES)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_fp8_decoding_and_the_backward(dim):
    assert_compiles_cleanly(empty_call(dim=dim, dtype=torch.float8_e4m3fn))
    assert_compiles_cleanly(empty_call((2, 4, 1, 1024), dim))
    for deterministic in (False, True):
        assert_plan_compiles_cleanly(
            planned_backward(empty_call(dim=dim), deterministic=deterministic)
        )


@pytest.mark.parametrize(("kind", "name"), catalogue.BACKWARD_NAMES)
def test_mods_in_the_backward(kind, name):
    plan = planned_backward(empty_call(**catalogue.make(kind, name, "cpu")))
    assert_plan_compiles_cleanly(plan, most_spilled_bytes=FEW_VALUES)


@pytest.mark.parametrize("gpu", [A100, L4, RTX_5090], ids=lambda g: g.name)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_sm80_kernels(gpu, dim):
    call = empty_call(dim=dim)
    for plan in (
        planned(call, gpu),
        planned_backward(call, gpu),
        planned(empty_call((2, 4, 1, 99), dim), gpu),
    ):
        assert_plan_compiles_cleanly(plan, gpu, most_spilled_bytes=FEW_VALUES)


WIDE_CALLS = {
    "plain": lambda: empty_call(dim=512),
    "odd dims": lambda: empty_call(dim=328, v_dim=136),
    "few queries": lambda: empty_call(FEW_QUERIES, dim=512),
    "few keys": lambda: empty_call(FEW_KEYS, dim=512),
    "packed": lambda: packed_call(512, 512),
    "dropout": lambda: empty_call(dim=512).replace(**OPTIONS["dropout"]),
    "mods": lambda: empty_call(
        dim=512,
        block=128,
        **catalogue.make("score", "softcap", "cpu") | catalogue.make("mask", "documents", "cpu"),
    ),
}


@pytest.mark.parametrize("gpu", [H100, B200, A100, L4], ids=lambda g: g.name)
@pytest.mark.parametrize("name", WIDE_CALLS)
def test_wide_heads(gpu, name):
    call = WIDE_CALLS[name]()
    assert_plan_compiles_cleanly(planned(call, gpu), gpu, 0 if gpu is H100 else FEW_VALUES)
    assert_plan_compiles_cleanly(planned_backward(call, gpu), gpu, FEW_VALUES)


def test_the_simulator_gets_the_ptx_that_ships():
    for launch in (*planned(empty_call()).launches, *planned_backward(empty_call(), L4).launches):
        quick = kernels.compiled(kernels.without_machine_code(launch.source))
        assert quick.ptx == kernels.compiled(launch.source).ptx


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
    maxima = [each for each in sass.disassemble(compiled.cubin) if "FMNMX" in each.opcode]
    assert len(maxima) == (13 if packed else 26)
