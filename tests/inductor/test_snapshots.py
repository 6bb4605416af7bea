"""Graphs after the swap."""

import re

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

from tests.attention.accuracy import random_qkv
from tests.inductor.test_attention_swaps import sdpa, swapped_without_inductor

expecttest = pytest.importorskip("expecttest")


def rewritten(function, *inputs):
    graphs = []
    swapped_without_inductor(function, graphs)(*inputs)
    code = re.sub(r";  .* = None", "", graphs[0].code)
    # Only the lines that do not depend on PyTorch's version.
    kept = [
        line.strip()
        for line in code.splitlines()
        if re.search(r"flex_attn|truediv =|bias_ \*", line)
    ]
    return "\n".join(re.sub(r"\b(getitem|mul)_\d+", r"\1", line) for line in kept)


def test_sdpa_graph():
    mask = torch.ones(2, 1, 1, 8, dtype=torch.bool)
    code = rewritten(lambda q, k, v, m: sdpa(q, k, v, m, scale=0.5), *random_qkv("cpu", 8), mask)
    expecttest.assert_expected_inline(
        code,
        """\
flex_attn_default = torch.ops.ext.flex_attn.default(l_q_, l_k_, l_v_, 0.5, False, '', '{"version":1,"ops":[["batch","i64"],["head","i64"],["q","i64"],["kv","i64"],["const","i64",0],["const","i64",0],["load","bool",0,0,4,5,3]],"result":6}', [l_m_], None, None, None, None, None, None, 128, 128, False, 0.0, None, None, None, None, None, None)
getitem = flex_attn_default[0]""",
    )


def test_flex_graph():
    def attend(q, k, v, bias):
        return flex_attention(
            q, k, v, lambda s, b, h, q, kv: s + (bias * 2)[kv], return_aux=AuxRequest(lse=True)
        )

    expecttest.assert_expected_inline(
        rewritten(attend, *random_qkv("cpu", 8), torch.ones(8)),
        """\
mul = l_bias_ * 2
flex_attn_default = torch.ops.ext.flex_attn.default(l_q_, l_k_, l_v_, 0.125, False, '{"version":1,"ops":[["score","f32"],["batch","i64"],["head","i64"],["q","i64"],["kv","i64"],["load","f32",0,4],["add","f32",0,5]],"result":6}', '', [mul], None, None, None, None, None, None, 128, 128, False, 0.0, None, None, None, None, None, None)
getitem = flex_attn_default[0]
getitem = flex_attn_default[1]
truediv = getitem / 0.6931471805599453""",
    )
