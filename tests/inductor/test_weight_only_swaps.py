"""The pass that swaps linear layers which widen their weights, through real Inductor."""

import pytest
import torch
import torch.nn.functional as F

from tests.gemm.grouped.accuracy import assert_within
from tests.inductor.test_integer_swaps import compiled, ops_of, rewritten
from tests.sim import simulate

torchao = pytest.importorskip("torchao.quantization")

# The backend does the same whatever runs the op.
pytestmark = [pytest.mark.only_on("sm90"), pytest.mark.one_in(6)]
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
both_configs = pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])


def quantised(module, config):
    torchao.quantize_(module, getattr(torchao, config)(set_inductor_config=False))
    return module


@both_configs
@pytest.mark.parametrize("shape", [(1,), (2, 5)], ids=str)
def test_torchaos_linear_runs_on_its_weights_as_they_are(device, config, dtype, shape, op_runs):
    linear = quantised(torch.nn.Linear(96, 40, device=device, dtype=dtype), config)
    x = (torch.randn(*shape, 96) + 1).to(device, dtype)
    with torch.no_grad():
        found = compiled(linear)(x)
        weight, bias = (linear.weight.qdata.double() * linear.weight.scale), linear.bias.double()
    assert len(op_runs) == 1
    # As in eager, the scale and the product before the bias may each be rounded.
    magnitudes = F.linear(x.double().abs(), weight.abs())
    assert_within(found, F.linear(x.double(), weight, bias), magnitudes, torch.finfo(dtype).eps)


@both_configs
def test_dynamic_rows_and_layers_share_one_graph_and_its_offsets(config):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, dtype=BF16) for _ in range(3)))
    x = torch.randn(2, 7, 64).bfloat16()
    module = rewritten(quantised(model, config), x, dynamic=True)
    assert ops_of(module) == ["ragged_matmul"] * 3
    assert len(module.graph.find_nodes(op="call_function", target=torch.ops.aten.full.default)) == 1
    run = compiled(model, dynamic=True)
    with torch.no_grad():
        for each in (x, torch.randn(3, 9, 64).bfloat16()):
            torch.testing.assert_close(run(each), model(each), atol=0.02, rtol=0.02)


SWAPPED = {
    "no scale": lambda x, w, s: F.linear(x, w.to(BF16)),
    "one scale": lambda x, w, s: x @ (s[0] * w.T.float()).to(BF16),
    "by row, with a bias": lambda x, w, s: F.linear(x, (w * s[:, None]).to(BF16), s.to(BF16)),
    "pytorchs op": lambda x, w, s: torch._weight_int8pack_mm(x, w, s.to(BF16)),
}
LEFT = {
    "scales along K": lambda x, w, s: F.linear(x, (w * s).to(BF16)),
    "two scales": lambda x, w, s: F.linear(x, (w * s[:, None] * s[0]).to(BF16)),
    "a zero point": lambda x, w, s: F.linear(x, ((w.float() - 3) * s[:, None]).to(BF16)),
    "a narrow cast": lambda x, w, s: F.linear(x, (w.half() * s[:, None]).to(BF16)),
    "a broadcast weight": lambda x, w, s: F.linear(x, (w[:1] * s[:, None]).to(BF16)),
    "a matrix to add": lambda x, w, s: torch.addmm(x, x, w.T.to(BF16)),
    "a factor": lambda x, w, s: torch.addmm(s.to(BF16), x, w.T.to(BF16), alpha=2),
    "another user": lambda x, w, s: F.linear(x, wide := w.to(BF16)) + wide[0],
    "fp32": lambda x, w, s: F.linear(x.float(), w.float()),
}


def operands(rows=64, k=64):
    codes = torch.randint(-128, 128, (64, k), dtype=torch.int8)
    return torch.randn(rows, k).bfloat16(), codes, torch.rand(64) / 64


@pytest.mark.parametrize("name", SWAPPED | LEFT)
def test_a_spelling_keeps_its_meaning(name, op_runs):
    function, inputs = (SWAPPED | LEFT)[name], operands()
    found, expected = compiled(function)(*inputs), function(*inputs)
    assert (found - expected).float().norm() < 2**-7 * expected.float().norm()
    assert len(op_runs) == (name in SWAPPED)


def test_x_gets_its_gradient():
    x, *weights = operands()
    function = SWAPPED["by row, with a bias"]
    found, expected = (
        torch.autograd.grad(run(x.requires_grad_(), *weights), x, x.detach())
        for run in (compiled(function), function)
    )
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.02)


@pytest.mark.parametrize(
    ("architecture", "rows", "k", "is_swapped"),
    [
        ("sm90", 512, 64, True),
        ("sm90", 513, 64, False),
        ("sm90", 8, 48, False),
        ("sm80", 128, 64, True),
        ("sm80", 129, 64, False),
    ],
)
def test_many_rows_and_an_odd_k_are_left_even_if_strict(architecture, rows, k, is_swapped):
    with simulate(architecture):
        module = rewritten(SWAPPED["no scale"], *operands(rows, k), options={"ext.strict": True})
    assert ops_of(module) == ["ragged_matmul" if is_swapped else "mm"]
