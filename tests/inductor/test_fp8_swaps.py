"""The pass that swaps FP8 GEMMs whose scales are in fp32, through real Inductor."""

import pytest
import torch
import torch.nn.functional as F

from tests.gemm.grouped.test_fp8_operands import FP8, Operands
from tests.inductor.test_grouped_swaps import BF16, second_version, version_one
from tests.inductor.test_integer_swaps import compiled, ops_of, rewritten
from tests.sim import simulate
from torchext.inductor import decisions

# The backend does the same whatever runs the op.
pytestmark = [pytest.mark.only_on("reference"), pytest.mark.one_in(4)]
STRICT = {"ext.strict": True}


def dense_arguments(operands):
    a, b, _, a_scale, b_scale = operands.arguments()
    return a, b[0], a_scale, b_scale[0]


def grouped_arguments(operands):
    a, b, offs, a_scale, b_scale = operands.arguments()
    return a, b, a_scale[:, 0], b_scale[:, 0], offs


@pytest.mark.parametrize("scaling", ["tensor", "row", "block", "columns of blocks"])
def test_a_dense_gemm_with_a_bias(scaling):
    operands, bias = Operands([48], n=256, k=384, scaling=scaling), torch.randn(256).bfloat16()
    a, b, *scales = dense_arguments(operands)
    scales = [each.squeeze() if scaling == "tensor" else each for each in scales]
    with decisions.listening() as made:
        found = compiled(version_one(torch._scaled_mm))(a, b, *scales, bias=bias)
    assert [each.outcome.op.name() for each in made] == ["ext::fp8_grouped_mm"]
    operands.assert_accurate(found, bias)


@second_version
@pytest.mark.parametrize(
    ("scaling", "recipes"),
    [("row", ["RowWise"] * 2), ("block", ["BlockWise1x128", "BlockWise128x128"])],
    ids=["row", "block"],
)
def test_the_second_version(scaling, recipes):
    operands = Operands([48], n=256, k=384, scaling=scaling)
    a, b, a_scale, b_scale = dense_arguments(operands)
    if scaling == "block":  # as cuBLAS has them
        a_scale = a_scale.T.contiguous().T
        b_scale = F.pad(b_scale.T, (0, 1), value=torch.nan).T
    a_recipe, b_recipe = (getattr(F.ScalingType, name) for name in recipes)

    def product(a, b, a_scale, b_scale):
        return F.scaled_mm(a, b, a_scale, a_recipe, b_scale, b_recipe, output_dtype=BF16)

    operands.assert_accurate(compiled(product)(a, b, a_scale, b_scale))


def test_a_grouped_gemm_with_dynamic_rows():
    product = compiled(version_one(torch._scaled_grouped_mm))
    for sizes in ([16, 0, 32], [48, 16, 16], [0, 0, 96]):
        operands = Operands(sizes, n=32, k=64, scaling="row")
        operands.assert_accurate(product(*grouped_arguments(operands)))


@pytest.mark.parametrize(
    ("architecture", "rows", "is_grouped", "is_swapped"),
    [
        ("sm90", 192, True, True),
        ("sm90", 176, True, False),
        ("sm90", 192, False, False),
        ("sm100", 192, True, False),
        ("sm80", 16, False, True),
    ],
)
def test_it_is_swapped_where_ours_is_faster_or_alone(architecture, rows, is_grouped, is_swapped):
    operands = Operands([rows] * (1 + is_grouped), n=32, k=64, scaling="row")
    name = "_scaled_grouped_mm" if is_grouped else "_scaled_mm"
    inputs = (grouped_arguments if is_grouped else dense_arguments)(operands)
    with simulate(architecture):
        module = rewritten(version_one(getattr(torch, name)), *inputs, options=STRICT)
    assert ops_of(module) == ["fp8_grouped_mm" if is_swapped else name]
    assert is_swapped or len(module.graph.nodes) == len(inputs) + 2, "something was left behind"


@pytest.mark.parametrize(
    ("k", "a_type", "reason"),
    [(48, FP8, "multiple of 32"), (64, torch.float8_e5m2, "a must be torch.float8_e4m3fn")],
)
def test_what_the_op_refuses_is_left_even_if_strict(k, a_type, reason, caplog):
    a, b, *scales = dense_arguments(Operands([16], n=32, k=k, scaling="row"))
    with caplog.at_level("INFO", "torchext"):
        module = rewritten(version_one(torch._scaled_mm), a.to(a_type), b, *scales)
    assert ops_of(module) == ["_scaled_mm"] and reason in caplog.text
