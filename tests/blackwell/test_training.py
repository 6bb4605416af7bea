"""A training step of whole models, with tcgen05 alone."""

import copy

import pytest
import torch

import torchext
from tests.blackwell.test_kernels import both
from tests.gemm.grouped.accuracy import offsets
from tests.inductor import families
from tests.sim import simulate


def tensor_core_kernels(simulation):
    assert not [each.name for each in simulation.launches if "mma.sync" in each.ptx]
    return [each.name for each in simulation.launches if "tcgen05.mma" in each.ptx]


@both
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
@pytest.mark.one_in(4)
def test_a_model(name, architecture):
    exact = families.build(name, "eager", experts_implementation="eager")
    inputs = families.inputs_for(name, "right")
    plain = copy.deepcopy(exact).bfloat16()
    experts = {"experts_implementation": "ext"} if name == "qwen3_moe" else {}
    ours = families.build(name, "ext", **experts).bfloat16()
    with simulate(architecture) as simulation:
        found = families.step(ours, ours, inputs)
    expected = families.step(exact, exact, inputs)
    allowed = families.errors(families.step(plain, plain, inputs), expected)
    assert all(a < 2 * b for a, b in zip(families.errors(found, expected), allowed, strict=True))
    layer = ["ext_flex_attn_sm100", "ext_row_statistics_sm100", "ext_flex_attn_dqdkdv_sm100"]
    if experts:
        layer += ["ext_moe_activated_gemm_sm100", "ext_moe_activated_gemm_backward_sm100"]
        layer += ["ext_grouped_gemm_sm100"] * 4
    assert sorted(tensor_core_kernels(simulation)) == sorted(layer * families.layers_of(name))


def test_all_three_mxfp8_gemms_are_block_scaled():
    x, w = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((70, 64), (2, 64, 96)))
    with simulate("sm100") as simulation:
        torchext.mx_grouped_mm(x, w, offsets([33, 37])).sum().backward()
    assert tensor_core_kernels(simulation) == ["ext_mx_gemm_sm100"] * 3
