"""Graphs after the swap."""

import re

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

from tests.attention.accuracy import random_qkv
from tests.gemm.integer.accuracy import random_layer
from tests.inductor import test_integer_swaps as integer
from tests.inductor.swapping import Swapped
from tests.inductor.test_attention_swaps import sdpa

expecttest = pytest.importorskip("expecttest")


def rewritten(function, *inputs):
    (swapped := Swapped(function))(*inputs)
    code = re.sub(r";  .* = None", "", swapped.graphs[0].code)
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
flex_attn_default = torch.ops.ext.flex_attn.default(l_q_, l_k_, l_v_, 0.5, False, '', '{"version":1,"ops":[["batch","i64"],["head","i64"],["q","i64"],["kv","i64"],["const","i64",0],["load","bool",0,0,4,4,3]],"result":5}', [l_m_], None, None, None, None, None, None, 128, 128, False, 0.0, None, None, None, None, None, None, -1, -1, None, None, False)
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
flex_attn_default = torch.ops.ext.flex_attn.default(l_q_, l_k_, l_v_, 0.125, False, '{"version":1,"ops":[["score","f32"],["batch","i64"],["head","i64"],["q","i64"],["kv","i64"],["load","f32",0,4],["add","f32",0,5]],"result":6}', '', [mul], None, None, None, None, None, None, 128, 128, False, 0.0, None, None, None, None, None, None, -1, -1, None, None, False)
getitem = flex_attn_default[0]
getitem = flex_attn_default[1]
truediv = getitem / 0.6931471805599453""",
    )


def after_autograd(function, *inputs):
    code = re.sub(
        r";  .* = None|torch\.ops\.|\.default", "", integer.rewritten(function, *inputs).code
    )
    return "\n".join(line.strip() for line in code.strip().splitlines()[1:])


def test_scaled_graph():
    code = after_autograd(integer.LAYERS["views"], *random_layer("cpu", 24, 40, 32))
    expecttest.assert_expected_inline(
        code,
        """\
view_1 = aten.reshape(arg2_1, [2, -1, 1])
reshape_default = aten.reshape(view_1, [-1, 1])
i8_scaled_dot_default = ext.i8_scaled_dot(arg0_1, arg1_1, reshape_default, arg3_1, arg4_1, None, torch.float16)
reshape_default_1 = aten.reshape(i8_scaled_dot_default, [-1, 40])
return (reshape_default_1,)""",
    )


def test_graph_whose_sums_have_another_user():
    code = after_autograd(integer.sums_too, *random_layer("cpu", 24, 40, 32))
    expecttest.assert_expected_inline(
        code,
        """\
i8_dot_default = ext.i8_dot(arg0_1, arg1_1, None)
mul = aten.mul.Tensor(i8_dot_default, arg2_1)
return (mul, i8_dot_default)""",
    )


def test_widened_graph():
    a, b, *_ = random_layer("cpu", 24, 40, 32)
    code = after_autograd(lambda a, w, c: torch.addmm(c, a.int(), w.int().T), a, b.T, b[0].int())
    expecttest.assert_expected_inline(
        code,
        """\
permute_default = aten.permute(arg1_1, [1, 0])
i8_dot_default = ext.i8_dot(arg0_1, permute_default, arg2_1)
return (i8_dot_default,)""",
    )
