"""Small programs whose meaning a swap could change. Each must give eager's result."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import config as partitioner

import torchext
from tests.inductor.swapping import Swapped, with_gradients
from torchext.inductor.attention import fused, terms

sdpa = F.scaled_dot_product_attention
N = 32
pytestmark = [pytest.mark.filterwarnings("error:torchext"), pytest.mark.one_in(simulated=15)]


def masked_by(mask):
    return lambda q, k, v, i, j: sdpa(q, k, v, mask(i, j))


def scored_by(chain):
    return lambda q, k, v, i, j: chain(q @ k.mT / 8, i, j).to(v.dtype).softmax(-1) @ v


def causal_fill(i, j, fill=-1e9):
    return torch.where(j <= i, 0, fill)


SWAPPED = {
    "a folded constant": masked_by(lambda i, j: causal_fill(i, j, -1e12) > -1e12),
    "a constant beyond fp16": masked_by(lambda i, j: causal_fill(i, j).half() > -math.inf),
    "a double that is narrowed": masked_by(lambda i, j: ((i - j).double() / 10).float() <= 0.3),
    "a number that wraps": masked_by(lambda i, j: (i.byte() - j.byte()) != -1),
    "a sum that wraps": masked_by(lambda i, j: i.int() + (2**31 - 9) >= j),
    "a double of no dimensions": masked_by(
        lambda i, j: (i - j) * 0.1 <= i.new_tensor(0.1, dtype=torch.float64)
    ),
    "an integer of no dimensions": masked_by(lambda i, j: (i - j).char() * i.new_tensor(20) > 0),
    "integers beside bf16": masked_by(lambda i, j: (i * 99).bfloat16() >= j * 99),
    "one query head": lambda q, k, v, i, j: sdpa(
        q[:, :1], *(x[:, :1].expand(-1, 4, -1, -1) for x in (k, v))
    ),
    "a cancelled fill": scored_by(
        lambda s, i, j: s + (causal_fill(i, j) + torch.where((j < 4) & (j > i), 1e9, 0))
    ),
    "a fill that a tensor cancels": scored_by(
        lambda s, i, j: s + (causal_fill(i, j) + ((j < 4) & (j > i)).flip(0).flip(0) * 1e9)
    ),
    "a fill that a slope outgrows": scored_by(
        lambda s, i, j: s.float() + causal_fill(i, j) + (j - i) * i[:4, None].float().flip(0) * 1e9
    ),
    "a fill that is clamped": scored_by(lambda s, i, j: (s + causal_fill(i, j)).clamp(min=-3)),
    "a fill that reads the score": scored_by(lambda s, i, j: s.masked_fill(s < 100, -math.inf)),
    "a finite fill that reads the score": scored_by(
        lambda s, i, j: s.masked_fill(s < 100, -1e30) + causal_fill(i, j)
    ),
    "a head that is hidden": scored_by(
        lambda s, i, j: s + causal_fill(i, j, -math.inf) + i[:4, None].float().flip(0).log()
    ),
}


def with_positions(function):
    def program(q, k, v):
        positions = torch.arange(N, device=q.device)
        return function(q, k, v, positions[:, None], positions)

    return program


@pytest.mark.parametrize("name", SWAPPED)
def test_in_fp32(name):
    program = with_positions(SWAPPED[name])
    tensors = [torch.randn(1, 4, N, 64, requires_grad=True) for _ in range(3)]
    swapped = Swapped(program)
    found, expected = (with_gradients(each, *tensors) for each in (swapped, program))
    count = 1 if expected[0].isnan().any() else None
    torch.testing.assert_close(found[:count], expected[:count], atol=1e-4, rtol=0, equal_nan=True)
    assert len(swapped.calls()) == 1


@pytest.mark.only_on("sm90")
@pytest.mark.parametrize("name", SWAPPED)
def test_on_the_kernels(kernel_device, name, op_runs):
    program = with_positions(SWAPPED[name])
    tensors = torch.randn(3, 1, 4, N, 64).to(kernel_device, torch.bfloat16).unbind()
    found = torch.compile(program, backend="ext", options={"ext.force": True})(*tensors)
    expected = program(*(each.float() for each in tensors))
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0, equal_nan=True)
    assert op_runs


def softmax_into(q, k, v, w):
    return torch.softmax(q @ k.mT / 8, -1, out=w) @ v, w


def product_into_the_weights(q, k, v, w):
    weights = (q @ k.mT / 8).softmax(-1)
    torch.mul(weights, 2, out=weights)
    return weights @ v


def bias_written_by_name(q, k, v, w):
    bias = w[0, 0, 0] * 1
    torch.ops.aten.max.dim_max(q[0, 0], 1, max=bias, max_values=bias.long())
    return sdpa(q, k, v, bias.expand(N, N))


def bias_written_as_statistics(q, k, v, w):
    mean = torch.zeros(N)
    F.batch_norm(w[0, 0], mean, torch.ones(N), training=True, momentum=1.0)
    return sdpa(q, k, v, mean.expand(N, N))


def bias_renormalised(q, k, v, w):
    bias = w[0, 0] * 9
    F.embedding(torch.arange(N), bias, max_norm=1.0)
    return sdpa(q, k, v, bias)


@pytest.mark.parametrize(
    "program",
    [
        softmax_into,
        product_into_the_weights,
        bias_written_by_name,
        bias_written_as_statistics,
        bias_renormalised,
    ],
)
def test_every_kind_of_write_counts(program):
    q, k, v, w = *torch.randn(3, 1, 4, N, 64), torch.randn(1, 4, N, N)
    found = Swapped(program, strict=False)(q, k, v, w.clone())
    torch.testing.assert_close(found, program(q, k, v, w.clone()), atol=1e-4, rtol=0)


SCALINGS = {
    "a reciprocal": lambda sums, tiny, large: sums * tiny / tiny,
    "a reciprocal for the other side": lambda sums, tiny, large: sums * tiny[:, None] / tiny,
    "a product": lambda sums, tiny, large: sums * tiny[:, None] * large * large,
    "constants": lambda sums, tiny, large: sums * tiny * 1e25 * 1e25,
}


@pytest.mark.parametrize("name", SCALINGS)
def test_factors_are_not_gathered_beyond_fp32(name, op_runs):
    def program(a, tiny, large):
        return SCALINGS[name](torch._int_mm(a, a.T), tiny, large)

    inputs = (
        torch.randint(-99, 99, (N, N), dtype=torch.int8),
        *(torch.full((N,), x) for x in (1e-39, 1e25)),
    )
    found = torch.compile(program, backend="ext", options={"ext.force": True})(*inputs)
    torch.testing.assert_close(found, program(*inputs))
    assert op_runs


@pytest.mark.only_on("reference", "sm90")
@pytest.mark.parametrize("budget", [0.0, 0.5, 0.99, 1.0])
@pytest.mark.parametrize("backend", ["ext", "inductor"])
def test_dropout_has_one_mask_whatever_is_recomputed(device, backend, budget):
    def attend(q, k, v):
        noise = F.dropout(q, 0.5).sum().detach() * 0  # another draw, for Inductor to merge
        function = sdpa if backend == "ext" else torchext.flex_attention
        return [function(q + noise, k, v, dropout_p=0.5) for _ in range(2)]

    q, k, d_out = torch.randn(3, 1, 2, 64, 64).to(device, torch.bfloat16)
    v = torch.eye(64).repeat(1, 2, 1, 1).to(q).requires_grad_()
    options = {"ext.force": True} if backend == "ext" else {}
    compiled, masks = torch.compile(attend, backend=backend, options=options), []
    with partitioner.patch(activation_memory_budget=budget):
        for _ in range(2):
            outs = compiled(q.requires_grad_(), k, v)
            (d_v,) = torch.autograd.grad(outs, v, [d_out, d_out])
            expected = sum(out.float().mT @ d_out.float() for out in outs)
            assert (d_v - expected).norm() < 0.01 * expected.norm()
            masks += [tuple((out == 0).flatten().tolist()) for out in outs]
    assert len(set(masks)) == 4


STEPS = {
    "a choice": lambda b, c: torch.where(c, b, b * 0.5),
    "a sum": lambda b, c: (b + b.T) / 2,
    "look-ups": lambda b, c: (b[torch.arange(N) // 2] + b[torch.arange(N) % 5]) / 2,
    "a mask": lambda b, c: b.masked_fill((m := b > 3) & m, -1e9),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_work_of_a_swap_is_linear_in_the_graph(name, monkeypatch):
    def work_for(steps):
        def program(q, k, v, i, j):
            bias = (i - j) / N
            for _ in range(steps):
                bias = STEPS[name](bias, j <= i)
            return (q @ k.mT + bias).softmax(-1) @ v

        made.clear()
        tensors, program = torch.randn(3, 1, 1, N, 8).unbind(), with_positions(program)
        torch.compiler.reset()
        torch.testing.assert_close(Swapped(program)(*tensors), program(*tensors), atol=1e-4, rtol=0)
        return len(made)

    def counting(term):
        made.append(None)
        assert len(made) < 10**5  # or the test would never end
        return operands(term)

    made, operands = [], terms.Term.operands
    monkeypatch.setattr(terms.Term, "operands", counting)
    assert all(work_for(steps) < 20_000 + 200 * steps for steps in (18, 200))


def test_a_result_of_another_shape_is_a_fault_of_ours(monkeypatch):
    def one_head(rewrite, nodes):
        return [rewrite.method("narrow", each, 1, 0, 1) for each in operands(rewrite, nodes)]

    operands, tensors = fused._sdpa_operands, torch.randn(3, 1, 4, N, 8).unbind()
    monkeypatch.setattr(fused, "_sdpa_operands", one_head)
    with pytest.warns(UserWarning, match=r"torchext failed on .*would replace a result of"):
        found = Swapped(lambda *t: sdpa(*t), strict=False)(*tensors)
    assert torch.equal(found, sdpa(*tensors))
    torch.compiler.reset()
    with pytest.raises(Exception, match="would replace a result of"):
        Swapped(lambda *t: sdpa(*t))(*tensors)
