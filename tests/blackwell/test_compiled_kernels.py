"""Assembles Blackwell's configurations, and reads attention's machine code."""

import collections
import re

import pytest
import torch

from benchmarks import blackwell_model
from tests import kernels, sass
from tests.attention import catalogue
from tests.attention.planning import empty_call, planned, planned_backward
from tests.attention.test_backward import LEARNED
from tests.attention.test_compiled_kernels import BLOCK_SOURCES, OPTIONS, packed_call, split_plans
from tests.gemm.grouped import test_compiled_kernels as mx
from tests.gemm.integer import test_compiled_kernels as integer
from tests.planning import B200, B300, meta, plan_of
from torchext.gemm.examples import scaled_weights_example
from torchext.gemm.grouped_args import QuantizedGemmArgs, RaggedOuterArgs
from torchext.moe.args import (
    FUNCTIONS,
    GPT_OSS,
    LAYOUTS,
    ActivatedMatmulBackwardArgs,
    ForwardArgs,
)
from torchext.runtime import compiler

both = pytest.mark.parametrize("gpu", [B200, B300], ids=["sm100", "sm103"])
FP8 = torch.float8_e4m3fn


def assembled(plan, gpu):
    """ptxas has checked the registers, and a static_assert the columns of tensor memory."""
    launches = [each for each in plan.launches if re.search(r"_sm\d+$", each.source.name)]
    assert launches
    for launch in launches:
        assert (
            launch.source.name.endswith("_sm100") and launch.grid.shared_bytes <= gpu.shared_bytes
        )
        assert launch.source.target == f"sm_10{gpu.capability[1]}a"
        compiled = kernels.compiled(launch.source)
        assert not re.search(r"C75\d\d|warning|[1-9]\d* bytes spill", compiled.log), compiled.log
        # setmaxnreg would wait for ever for registers that the launch does not have.
        if "setmaxnreg" in compiled.ptx:
            assert f"Used {65536 // launch.grid.threads // 8 * 8} registers" in compiled.log


DIMS = [(64, 64), (128, 128), (64, 128), (128, 64), (192, 128), (256, 256), (64, 256), (80, 48)]


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8], ids=str)
@pytest.mark.parametrize("dims", DIMS, ids=str)
def test_attentions_types_and_dims(gpu, dtype, dims):
    assembled(planned(empty_call(dim=dims[0], v_dim=dims[1], dtype=dtype), gpu), gpu)


@both
@pytest.mark.parametrize("source", BLOCK_SOURCES)
def test_attentions_blocks_and_options(gpu, source):
    options = {name: value for each in OPTIONS.values() for name, value in each.items()}
    call = empty_call(**BLOCK_SOURCES[source]).replace(**options)
    assembled(planned(call, gpu), gpu)
    assembled(planned_backward(call, gpu), gpu)


@both
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dims", [*DIMS, (7, 40)], ids=str)
def test_the_backwards_dims(gpu, dims, deterministic):
    call = empty_call(dim=dims[0], v_dim=dims[1])
    assembled(planned_backward(call, gpu, deterministic=deterministic), gpu)


@both
@pytest.mark.parametrize("dims", DIMS[:6], ids=str)
def test_split_tiles(gpu, dims):
    for plan in split_plans(gpu, dims):
        assembled(plan, gpu)


@both
@pytest.mark.parametrize("dims", DIMS[:6], ids=str)
def test_packed_batches(gpu, dims):
    assembled(planned(packed_call(*dims), gpu), gpu)
    assembled(planned_backward(packed_call(*dims), gpu), gpu)


@both
@pytest.mark.parametrize("dims", [(192, 128), (256, 256)], ids=str)
def test_wide_heads_leave_room_for_the_mods_columns(gpu, dims):
    mods = catalogue.make("score", "row_and_column_scales", "cpu")
    mods |= catalogue.make("mask", "documents", "cpu")
    call = empty_call(dim=dims[0], v_dim=dims[1], **mods)
    assembled(planned(call, gpu), gpu)
    assembled(planned_backward(call, gpu), gpu)


@both
@pytest.mark.parametrize(("kind", "name"), catalogue.BACKWARD_NAMES)
def test_the_backwards_mods(gpu, kind, name):
    assembled(planned_backward(empty_call(**catalogue.make(kind, name, "cpu")), gpu), gpu)


@both
@pytest.mark.parametrize("name", LEARNED)
def test_the_backwards_learned_tensors(gpu, name):
    shapes, mod = LEARNED[name]
    call = empty_call(score_mod=mod(*map(torch.randn, shapes)))
    assembled(planned_backward(call, gpu, learned=range(len(shapes))), gpu)


@both
@catalogue.every_mod
def test_attentions_mods(gpu, kind, name):
    assembled(planned(empty_call(**catalogue.make(kind, name, "cpu")), gpu), gpu)


@pytest.mark.parametrize("rows", [1, 64, 4096])
@pytest.mark.parametrize(
    "name", ["scaled", "zero_point", "i8", "i8_acc", "int16", "int32_acc", "int64"]
)
def test_integers(name, rows):
    assembled(integer.planned(B200, name, rows), B200)


@both
@pytest.mark.parametrize("mean", [4, 512])
@pytest.mark.parametrize("kinds", [*blackwell_model.GEMM_KINDS, ("mxfp4", "mxfp8")], ids=str)
def test_m_grouped_gemms(gpu, kinds, mean):
    assembled(mx.planned(gpu, mean, *kinds), gpu)


@both
@pytest.mark.parametrize("swiglu", [None, [1.0, 7.0, 0.0]], ids=["plain", "swiglu"])
@pytest.mark.parametrize("format", ["fp8_block", "fp8_row", "nvfp4", "int8"])
def test_gemms_of_scaled_weights(gpu, format, swiglu):
    call = scaled_weights_example(format, quantize_x=True).args.replace(swiglu=swiglu)
    call = call.replace(bias=torch.empty(call.w.shape[0], call.w.shape[2]))
    assembled(plan_of("ragged_matmul", call, gpu), gpu)


@both
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_gemms_with_an_activation(gpu, function, layout):
    x, w = meta(torch.bfloat16, 999, 1024), meta(torch.bfloat16, 8, 1024, 1024)
    offs, activation = meta(torch.int32, 8), (function, layout, GPT_OSS)
    bias, inputs = (
        meta(torch.float32, 8, 1024),
        meta(x.dtype, 999, 1024 if layout == "ungated" else 2048),
    )
    routing = meta(torch.float32, 333, 3), meta(torch.int32, 999)
    down = w if layout == "ungated" else meta(x.dtype, 8, 1024, 512)
    layer = x[:333], meta(torch.int32, 333, 3), routing[0], w, down
    forward = ForwardArgs(*layer, *activation, gate_up_bias=bias, keeps_inputs=True)
    backward = ActivatedMatmulBackwardArgs(x, w, offs, inputs, *activation, *routing)
    assembled(plan_of("moe_forward", forward, gpu), gpu)
    assembled(plan_of("moe_activated_matmul_backward", backward, gpu), gpu)


@both
@pytest.mark.parametrize("in_mxfp8", [False, True])
def test_k_grouped_gemms(gpu, in_mxfp8):
    x, offs = meta(torch.bfloat16, 999, 1024), meta(torch.int32, 8)
    if in_mxfp8:
        assembled(plan_of("mx_quantized_product", QuantizedGemmArgs(x.T, x, offs), gpu), gpu)
    else:
        assembled(plan_of("ragged_outer", RaggedOuterArgs(x.T, x, offs), gpu), gpu)


def machine_code(plan):
    source = blackwell_model.tensor_core_launch(plan).source
    return sass.disassemble(kernels.compiled(source).cubin)


def softmax_path(gpu, **mods):
    return blackwell_model.softmax_path(machine_code(planned(empty_call(**mods), gpu)))


@pytest.mark.one_in(1)
def test_the_softmax_hands_p_on_early():
    cost = blackwell_model.forward_cost(machine_code(planned(empty_call(), B200)))
    assert 8 * 72 <= cost.early_hand_over <= 860 and cost.last_hand_over <= 1150
    assert cost.hardware_exponentials == 104


@both
def test_the_backwards_use_of_shared_memory(gpu):
    cost = blackwell_model.backward_cost(machine_code(planned_backward(empty_call(), gpu)))
    assert cost.tiles == 3328 and cost.statistics <= 512 and cost.instructions_per_score < 8


def counted(path):
    return collections.Counter(each.opcode.split(".")[0] for each in path)


def count_maxima(path):
    """Leaves out the polynomial's clamps, which keep NaN."""
    return sum(each.opcode.startswith("FMNMX") and "NAN" not in each.opcode for each in path)


def longest_chain(path, prefix):
    """Of such instructions, each of which takes the result of the one before."""
    depths, longest = collections.Counter(), 0
    for each in path:
        result, *sources = [*(re.sub(r"\..*", "", operand) for operand in each.operands), ""]
        depths[result] = (1 + max(depths[name] for name in sources)) * each.opcode.startswith(
            prefix
        )
        longest = max(longest, depths[result])
    return longest


@pytest.mark.parametrize(
    "mods", [{}, catalogue.make("score", "softcap", "cpu")], ids=["plain", "softcap"]
)
def test_the_maximum_comes_with_the_load_on_sm103(mods):
    with_it, without = (softmax_path(gpu, **mods) for gpu in (B300, B200))
    assert [sum("STAT" in each.opcode for each in path) for path in (with_it, without)] == [4, 0]
    assert count_maxima(with_it) <= 3 and count_maxima(without) == 64


@both
def test_no_value_passes_between_threads(gpu):
    counts = counted(softmax_path(gpu))
    assert counts["MUFU"] == (104 if gpu is B200 else 128) and counts["STTM"] == 4
    assert not counts.keys() & {"SHFL", "STS", "LDS", "STSM", "LDSM", "MOVM", "STL", "LDL", "BAR"}


def test_reductions_are_trees_of_wide_instructions():
    """ptxas puts a few of the 60 additions after the path's end. sm_103 has no polynomial."""
    with_maxima, with_sums = softmax_path(B200), softmax_path(B300)
    assert count_maxima(with_maxima) == 64 and 4 <= longest_chain(with_maxima, "FMNMX") <= 6
    counts = counted(with_sums)
    assert counts["FFMA2"] == 64 and counts["FADD2"] >= 50 and counts["FADD"] <= 8
    assert 3 <= longest_chain(with_sums, "FADD2") <= 4


# For counting only: the first makes the shuffles that P would need, coming from a Fragment.
WITHOUT = {
    "matching layouts": (
        "sm100/attention_softmax.cuh",
        "store_row<16>(",
        "for (int i = 0; i < 16; i += 4) transpose_quad((u32(&)[4])words[i], threadIdx.x % 4);"
        "store_row<16>(",
    ),
    "trees and pairs": (
        "common/ptx.cuh",
        "#if __CUDA_ARCH__ >= 1000",
        "#define EXT_SERIAL_REDUCTIONS\n"
        "EXT_DEVICE float2 add(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }\n#if 0",
    ),
}


@pytest.mark.parametrize("idea", WITHOUT)
@pytest.mark.one_in(2)
def test_each_idea_saves_instructions(idea, monkeypatch):
    """docs/blackwell.md has the counts that this prints."""
    ours = [len(softmax_path(gpu)) for gpu in (B200, B300)]
    path, old, new = WITHOUT[idea]
    header = compiler.headers()[path].decode()
    assert header.count(old) == 1
    changed = compiler.headers() | {path: header.replace(old, new).encode()}
    monkeypatch.setattr(compiler, "headers", lambda: changed)
    without = [len(softmax_path(gpu)) for gpu in (B200, B300)]
    print(f"sm_100 and sm_103: {ours} instructions, and {without} without {idea}")
    assert ours[1] < ours[0] - 40 and all(a < b - 100 for a, b in zip(ours, without, strict=True))


def test_load_reduce_refuses_a_row_that_is_spread_over_threads():
    def compile_for(layout):
        code = f"""
            #include "sm100/tmem.cuh"
            using namespace ext;
            extern "C" __global__ void reduce(float* out) {{
              {layout} row;
              *out = sm100::load_and_reduce<sm100::kLeast, true, true>(row, 0);
            }}"""
        return compiler.compile_kernel(compiler.KernelSource("reduce", code, "sm_103a"))

    assert ".min.abs.NaN.f32" in compile_for("WholeRow<64>").ptx
    with pytest.raises(RuntimeError, match="a row that is spread over threads"):
        compile_for("Fragment<128>")
