"""Quantised linear layers of the same few rows, which run side by side."""

import pytest
import torch

from tests.inductor.test_integer_swaps import compiled, ops_of, rewritten
from tests.sim import simulate
from torchext import QuantizedLinear
from torchext.gemm.grouped_args import RaggedMatmulArgs, SiblingMatmulsArgs

pytestmark = pytest.mark.usefixtures("guard_bands")
ops, BF16 = torch.ops.ext, torch.bfloat16


def layers(format, widths, device="cpu", k=1152, has_bias=False):
    return [
        QuantizedLinear.from_float(
            torch.randn(n, k).bfloat16(), torch.randn(n).bfloat16() if has_bias else None, format
        ).to(device)
        for n in widths
    ]


def call_of(layer, x):
    data, format, scale, row_scale = layer.gemm_operands()
    bias = None if layer.bias is None else layer.bias[None]
    args = RaggedMatmulArgs(x, data.mT, layer.every_row, w_scale=scale, bias=bias)
    return args.replace(format=format, row_scale=row_scale)


@pytest.mark.only_on("reference", "sm80", "sm90")
@pytest.mark.parametrize(("rows", "dtype"), [(1, BF16), (8, BF16), (9, BF16), (2, torch.half)])
@pytest.mark.parametrize("format", ["int4", "fp8_block", "fp8_row", "mxfp4"])
def test_the_op_gives_the_bits_of_separate_calls(device, planned_launches, format, rows, dtype):
    x = torch.randn(rows, 1152).to(device, dtype)
    calls = [call_of(each, x) for each in layers(format, (2000, 72, 130), device, has_bias=True)]
    found = ops.sibling_matmuls(*SiblingMatmulsArgs.of(calls))
    beside = ["run_beside_previous" in each.source.code for each in planned_launches]
    is_hopper = any("sm90" in each.source.name for each in planned_launches)
    assert sum(beside) == (2 if is_hopper and rows <= 8 and dtype == BF16 else 0)
    assert all(torch.equal(a, ops.ragged_matmul(*b)) for a, b in zip(found, calls, strict=True))


def test_lists_of_other_lengths_are_refused():
    x = torch.randn(1, 1152).bfloat16()
    args = SiblingMatmulsArgs.of([call_of(each, x) for each in layers("int4", (8, 8))])
    with pytest.raises(ValueError, match="w has 2 tensors, but w_scale has 1"):
        ops.sibling_matmuls(*args.replace(w_scale=args.w_scale[:1]))


class Block(torch.nn.Module):
    def __init__(self, format, device="cpu"):
        super().__init__()
        self.q, self.k, self.v, self.out = layers(format, (256, 256, 256, 40), device, k=256)

    def forward(self, x):
        q = self.q(x).tanh()
        return self.out(q + self.k(x) * self.v(x)), self.q(q)


@pytest.mark.parametrize(
    ("generation", "rows", "expected"),
    [
        ("sm90", 4, ["sibling_matmuls", "ragged_matmul", "ragged_matmul"]),
        ("sm90", 9, ["ragged_matmul"] * 5),
        ("sm80", 4, ["ragged_matmul"] * 5),
    ],
)
def test_only_layers_of_the_same_few_rows_are_joined(generation, rows, expected):
    block = Block("int4")
    with simulate(generation):
        assert ops_of(rewritten(block, torch.randn(1, rows, 256).bfloat16())) == expected


@pytest.mark.only_on("sm90")
@pytest.mark.parametrize("format", ["int4", "fp8_block"])
@pytest.mark.one_in(2)
def test_a_compiled_block_takes_any_number_of_rows(kernel_device, planned_launches, format):
    block = Block(format, kernel_device)
    run = compiled(block, dynamic=True)
    for rows in (3, 20):
        x = torch.randn(1, rows, 256).to(kernel_device, BF16)
        with torch.no_grad():
            for found, expected in zip(run(x), block(x), strict=True):
                assert (found - expected).float().norm() < 0.01 * expected.float().norm()
    assert any("run_beside_previous" in each.source.code for each in planned_launches)
