"""Gradients of the ragged product, and mx_grouped_mm."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F

import torchext
from tests.gemm.grouped.accuracy import Operand, assert_within, offsets, ops, random_layer
from torchext.gemm import reference
from torchext.gemm.grouped_args import RaggedOuterArgs
from torchext.runtime.device import BLACKWELL

pytestmark = pytest.mark.usefixtures("guard_bands")
BF16 = torch.bfloat16


def ones(device, *shape):
    return torch.ones(shape, dtype=BF16, device=device, requires_grad=True)


PRODUCTS = pytest.mark.parametrize(
    "product", [ops.ragged_matmul, torchext.mx_grouped_mm], ids=["op", "mx"]
)


@PRODUCTS
@pytest.mark.parametrize("sizes", [[32, 0, 32], [44, 20]])
def test_a_weight_gradient_counts_its_own_rows(device, product, sizes):
    w = ones(device, len(sizes), 32, 32)
    product(ones(device, 64, 32), w, offsets(sizes, device)).sum().backward()
    assert w.grad.flatten(1).tolist() == [[size] * 1024 for size in sizes]


@PRODUCTS
def test_rows_past_the_last_offset(device, product):
    x, w = ones(device, 48, 32), ones(device, 2, 32, 32)
    x.data[32:] = torch.nan
    out = product(x, w, offsets([16, 16], device))
    out.backward(x.detach())
    assert out.tolist() == x.grad.tolist() == [[32] * 32] * 32 + [[0] * 32] * 16
    assert (w.grad == 16).all()


@pytest.mark.parametrize("w_kind", ["transposed", "contiguous", "mxfp4"])
def test_gradients(device, w_kind):
    kind = w_kind if w_kind == "mxfp4" else BF16
    layer = random_layer(device, [330, 0, 65, 1], 264, 160, BF16, kind, bias=True)
    x, w, offs, _, scale, bias = layer.arguments()
    w = w.contiguous() if w_kind == "contiguous" else w
    learned = [each.requires_grad_() for each in (x, bias, w) if each.dtype == BF16]
    d_out = torch.randn(len(x), 264, device=device).bfloat16()
    found = torch.autograd.grad(ops.ragged_matmul(x, w, offs, None, scale, bias), learned, d_out)

    def in_float64(change):
        inputs = [change(t.detach().double()).requires_grad_() for t in (x, bias, layer.w.exact.mT)]
        exact = layer._replace(
            x=layer.x._replace(exact=inputs[0]),
            bias=inputs[1],
            w=layer.w._replace(exact=inputs[2].mT),
        )
        return torch.autograd.grad(exact.exact(), inputs, change(d_out.double()))

    for ours, given, *exact in zip(
        found, learned, in_float64(torch.clone), in_float64(torch.abs), strict=False
    ):
        assert ours.dtype == BF16 and ours.stride() == given.stride()
        assert_within(ours, *exact, 2**-13)


@pytest.mark.only_on("reference", "sm90", *BLACKWELL)
def test_second_order_gradients(device):
    x, w, offs = ones(device, 5, 8), ones(device, 2, 8, 16), offsets([2, 3], device)
    d_out = ones(device, 5, 16)
    (d_w,) = torch.autograd.grad(ops.ragged_matmul(x, w, offs), w, d_out, create_graph=True)
    of_x, of_d_out = torch.autograd.grad(d_w.sum(), (x, d_out))
    assert (of_x == 16).all() and (of_d_out == 8).all()


def test_mx_data_has_no_gradient():
    layer = random_layer("cpu", [3], 8, 32, BF16, "mxfp8")
    layer.w.data.requires_grad_()
    with pytest.raises(NotImplementedError, match="no gradient for MX data"):
        layer.run()


def test_an_outer_product_with_scales_for_each_group(device):
    ends = [0, 160, 160, 192]
    operands, scales = [], []
    for rows in (130, 24):
        groups = [
            Operand.of(torch.randn(rows, b - a, device=device), "mxfp8")
            for a, b in itertools.pairwise(ends)
        ]
        operands.append(
            [
                torch.cat(parts, 1)
                for parts in zip(*((g.data, g.exact) for g in groups), strict=True)
            ]
        )
        scales.append(torch.cat([g.scale.view(torch.uint8).flatten() for g in groups]))
    (a, left), (b, right) = operands
    offs = offsets([160, 0, 32], device)
    found = ops.ragged_outer(a, b.T, offs, *scales)
    exact = (
        reference.ragged_outer(RaggedOuterArgs(f(left), f(right).T, offs, out_dtype=torch.float64))[
            0
        ]
        for f in (torch.clone, torch.abs)
    )
    assert_within(found, *exact, 2**-13)
    assert ops.ragged_outer(a, b.T, offsets([150, 0, 42], device), *scales)[::2].isnan().all()


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.only_on("reference", "sm90", *BLACKWELL)
def test_all_three_products_have_mxfp8s_error(device, fast):
    layer = random_layer(device, [130, 0, 65, 1], 96, 160, BF16, BF16)
    x, w, offs = layer.arguments()[:3]
    inputs, d_out = (
        (x.requires_grad_(), w.requires_grad_()),
        torch.randn(196, 96, device=device).bfloat16(),
    )
    results = torchext.mx_grouped_mm(x, w, offs, fast), ops.ragged_matmul(x, w, offs)
    ours, plain = ((out, *torch.autograd.grad(out, inputs, d_out)) for out in results)
    for found, right in zip(ours, plain, strict=True):
        # Quantising only one operand would give 0.027.
        assert 0.033 < (found - right).float().norm() / right.float().norm() < 0.042


@pytest.mark.only_on("sm90", *BLACKWELL)
def test_it_compiles_as_one_graph(device):
    layer = random_layer(device, [9, 0, 3], 32, 64, BF16, BF16)
    x, w, offs = layer.arguments()[:3]
    inputs = x.requires_grad_(), w.requires_grad_()
    functions = (
        torchext.mx_grouped_mm,
        torch.compile(torchext.mx_grouped_mm, backend="ext", fullgraph=True),
    )
    eager, compiled = (
        (out := f(x, w, offs), *torch.autograd.grad(out.sum(), inputs)) for f in functions
    )
    assert all(map(torch.equal, eager, compiled))


class Mixture(torch.nn.Module):
    """Predicts the next token from two, through one layer of eight experts."""

    def __init__(self, width=256):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(64, width // 2), torch.nn.Linear(width, 64)
        self.router = torch.nn.Linear(width, 8)
        self.up, self.down = (
            torch.nn.Parameter(torch.randn(8, width, width) / 16) for _ in range(2)
        )

    def forward(self, pairs, product):
        x = self.embed(pairs).flatten(1)
        weights, ids = self.router(x).softmax(1).topk(2)
        ids, order = ids.flatten().sort()
        offs = torch.searchsorted(ids, torch.arange(8, device=x.device), right=True, out_int32=True)
        inner = F.gelu(product(x[order // 2].bfloat16(), self.up.bfloat16().mT, offs))
        results = product(inner, self.down.bfloat16().mT, offs)[order.argsort()].view(len(x), 2, -1)
        return self.head(x + (weights[..., None] * results).sum(1))


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("fast", [False, True])
def test_200_steps_follow_bf16s_loss_curve(fast, monkeypatch):
    monkeypatch.undo()  # the guard bands would keep every buffer
    start, table = Mixture().cuda(), torch.randn(64, 64, 64, device="cuda").mul(3).softmax(2)
    pairs = torch.randint(64, (200, 2048, 2), device="cuda")
    targets = table[pairs[..., 0], pairs[..., 1]].flatten(0, 1).multinomial(1).view(200, -1)

    def curve(product):
        model, losses = copy.deepcopy(start), []
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for batch, target in zip(pairs, targets, strict=True):
            optimiser.zero_grad()
            (loss := F.cross_entropy(model(batch, product), target)).backward()
            optimiser.step()
            losses.append(loss.detach())
        return torch.stack(losses).view(10, 20).mean(1)

    plain, ours = curve(ops.ragged_matmul), curve(lambda *args: torchext.mx_grouped_mm(*args, fast))
    print("losses", plain.tolist(), ours.tolist())
    assert plain[-1] < 0.7 * plain[0] and ((ours - plain).abs() < 0.02 * plain).all()
