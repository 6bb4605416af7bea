import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import torchext
from tests.attention.accuracy import random_qkv, trainable


def compiled(function, **arguments):
    return torch.compile(function, backend="ext", options={"ext.force": True}, **arguments)


def model(q, k, v):
    for _ in range(2):
        q = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


@pytest.mark.only_on("sm90")
def test_the_table(kernel_device, capsys):
    report = torchext.explain(model, *trainable(random_qkv(kernel_device, 40)))
    (first, second), (declined,) = report.swapped, report.declined
    assert first == second and first.op == "ext::flex_attn" and "is_causal=True" in first.source
    assert {"ext_flex_attn_sm90", "ext_flex_attn_dqdkdv_sm90"} <= set(first.kernels)
    assert "also returned" in declined.reason and "output_attentions" in declined.remedy
    printed = capsys.readouterr().out
    line = model.__code__.co_firstlineno + 2
    assert printed == f"{report}\n" and printed.endswith("2 swapped, 1 declined\n")
    assert any(
        row.split()[:3] == [f"test_explain.py:{line}", first.node, "2"]
        for row in printed.splitlines()
    )


def test_products_appear_on_a_warm_cache_and_in_the_backward():
    def experts(x, w, offs):
        return torch._grouped_mm(x, w, offs)

    x, w = trainable([torch.randn(32, 16).bfloat16(), torch.randn(2, 16, 16).bfloat16()])
    inputs = x, w, torch.tensor([16, 32], dtype=torch.int32)
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        compiled(experts)(*inputs).backward(x.detach())
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    ops = [each.op for each in torchext.explain(compiled(experts), *inputs).candidates]
    assert sorted(ops) == ["ext::ragged_matmul", "ext::ragged_matmul", "ext::ragged_outer"]


def test_a_graph_that_dynamo_starts_again_counts_once():
    def attend(q, scale):
        return F.scaled_dot_product_attention(q, q, q, scale=scale)

    report = torchext.explain(compiled(attend, dynamic=True), torch.randn(2, 3, 8, 16), scale=0.3)
    assert [each.op for each in report.candidates] == ["ext::flex_attn"]
    assert "on its reference" in str(report)


def test_a_cpu_is_declined_with_the_way_to_change_that():
    q = torch.randn(1, 1, 8, 16)
    (declined,) = torchext.explain(lambda q: F.scaled_dot_product_attention(q, q, q), q).declined
    assert "need a GPU" in declined.reason and "ext.force" in declined.remedy


def test_nothing_to_say():
    assert "No attention" in str(torchext.explain(torch.nn.Identity(), torch.ones(1)))
