"""Draws programs that build a mask or a bias, and attend with it."""

import math
import random

import torch
import torch.nn.functional as F

N = 12  # queries and keys
LEAVES = {
    "int": [
        "torch.arange(N)",
        "torch.arange(N)[:, None]",
        "torch.arange(3, 3 + 2 * N, 2, dtype=torch.int32).view(-1, 1)",
        "torch.arange(2 * N)[5:][:N]",
        "torch.arange(2).reshape(2, 1, 1, 1)",
        "torch.arange(6).view(2, 3, 1, 1)",
        "ids[:, None, None, :]",
        "ids.unsqueeze(1).unsqueeze(3)",
        "ids[-1]",
        "torch.full((N, N), 4)",
        "torch.arange(N).byte()",
        "torch.arange(N, dtype=torch.int8)[:, None]",
        "(torch.arange(N)[:, None] * 37)",
        "torch.tensor(3, dtype=torch.uint8)",
        "torch.tensor(300)",
        "ids[0, 1]",
    ],
    "bool": [
        "flags",
        "flags[1, :, :1]",
        "torch.ones(N, N, dtype=torch.bool)",
        "(torch.arange(N) <= torch.arange(N)[:, None])",
    ],
    "float": [
        "table",
        "table[0, 0, 3]",
        "table[:, :, :1, :1]",
        "torch.zeros(N, N)",
        "table.detach().half()",
        "table.detach()[0, 0, 0, 0].double()",
        "torch.tensor(0.1, dtype=torch.float64)",
        "torch.tensor(0.3)",
    ],
    "fill": [
        "torch.where({b}, 0.0, {h})",
        "torch.where({b}, -({h}), 0.0)",
        "({b} * {h})",
        "((1.0 - {b}.to({r})) * {h})",
        "torch.zeros(N, N, dtype={r}).masked_fill({b}, {h})",
        "extremes",
    ],
    "whole": ["0", "1", "-1", "3", "127", "200", "256", "-129", "2**31 - 3", "2**40", "True"],
    "real": ["0.1", "0.3", "-0.25", "1.0", "0.7", "2.5", "1.00371", "10.07", "1 / 3"],
    "huge": ["LEAST", "-1e9", "-1e12", "-1e30", "-math.inf", "-65504.0"],
    "integer type": ["torch.uint8", "torch.int8", "torch.int16", "torch.int32", "torch.int64"],
    "real type": ["torch.bfloat16", "torch.float16", "torch.float32", "torch.float64"],
    "comparison": ["<", "<=", "==", "!=", ">", ">="],
    "score": ["(q @ k.mT)"],
}
# A letter in braces stands for an expression of its kind, and {x} for one of the result's.
KINDS = {"i": "int", "b": "bool", "f": "float", "s": "score", "m": "fill", "c": "comparison"}
KINDS |= {"n": "whole", "d": "real", "h": "huge", "t": "integer type", "r": "real type"}
MOVES = [
    "{x}.expand(2, 3, N, N).transpose(-1, -2)",
    "{x}.expand(2, 3, N, N).reshape(6, N, N).view(2, 3, N, N)",
    "{x}.expand(2, 3, N, N).permute(1, 0, 2, 3).reshape(2, 3, N, N)",
    "{x}.expand(2, 3, N, N)[:1, -1:]",
    "{x}.expand(2, 3, N, N)[:, :, torch.arange(N) - 2]",
    "{x}.expand(2, 3, N, N)[..., ids[0]]",
    "{x}.expand(2, 3, N, N).tril(1)",
    "{x}.expand(2, 3, N, N).clone().triu_(-2)",
    "{x}.expand(2, 3, N, N).flip(-1)",
    "torch.where({b}, {x}, {x})",
]
FORMS = {
    "int": [
        "({i} + {i})",
        "({i} - {i})",
        "(2 - {i})",
        "({i} * 1 + 0)",
        "({i} // 3)",
        "({i} % -5)",
        "(-{i})",
        "{i}.abs()",
        "{b}.long()",
        "{i}.clamp(max=6)",
        "torch.min({i}, {i})",
        "{i}.to({t})",
        "({i}.to({t}) - {i}.to({t}))",
        "({i} + {n})",
        "({i} * {n})",
        "({i} * {i})",
        "({i} & {n})",
        "({i} >> 1)",
        "({b} + {i})",
        "torch.where({b}, {i}, {n})",
        "({i} + {i}).sub_({i}.to({t}))",
        "({f}.clamp(-99, 99) * 1.25).to(torch.int16)",
    ],
    "bool": [
        "({i} <= {i})",
        "({i} > {i} - 3)",
        "({i} == {i})",
        "({b} & {b})",
        "({b} | {b})",
        "(~{b})",
        "({b} == 0)",
        "({b} != {b})",
        "({f} > 0.25)",
        "{i}.bool()",
        "({b} * {b})",
        "torch.logical_xor({b}, {i})",
        "({i} >= 0)",
        "({b}.float() - 1 < 0)",
        "({i} {c} {n})",
        "({i}.to({t}) {c} {n})",
        "({i} {c} {d})",
        "({i} {c} {f})",
        "({f} {c} {d})",
        "({f} {c} {f})",
        "({i} * {d} {c} {f})",
        "({m} {c} {h})",
        "({m} {c} {n})",
        "({b} + {b})",
        "({b} {c} {b})",
        "{m}.isinf()",
    ],
    "float": [
        "({f} + {f})",
        "({f} * 0.5)",
        "({i} % 64 / 8)",
        "{b}.float()",
        "(1 - {f})",
        "{f}.tanh()",
        "({i} % 64 / 7).bfloat16().float()",
        "torch.add({f}, {f}, alpha=2)",
        "{f}.detach()",
        "{f}.detach().to({r})",
        "({i} % 300).to({r}).div(64)",
        "({i} % 300 * {d} / 512)",
        "({f} * {d})",
        "({d} + {f})",
        "({f} / {d})",
        "({d} / ({f}.abs() + 1))",
        "({f} * ({i} % 5))",
        "{f}.clamp(min={d})",
        "{f}.relu()",
        "torch.maximum({f}, {f})",
        "torch.where({b}, {f}, {d})",
    ],
    "fill": ["({m} + {m})", "({m} - {m})", "{m}.to({r})", "({m} * 0.5)", "{m}.clamp(min={h})"],
}
SCORES = [
    "({s} + {f})",
    "({s} * 0.7)",
    "({s} + torch.where({b}, 0.0, LEAST))",
    "({s} - {b} * 1e30)",
    "{s}.masked_fill({b}, LEAST)",
    "{s}.masked_fill({b}, -math.inf)",
    "torch.where({b}, {s}, {f})",
    "torch.maximum({s}, torch.tensor(LEAST))",
    "{s}.clamp(min=-2)",
    "({s} + {m})",
    "({s} + {m} + {m})",
    "({s} - {m})",
    "({s} + ({m} + {f}))",
    "{s}.masked_fill({b}, {h})",
    "{s}.clone().add_({m})",
    "({s} * table[:1, :, :1, :1].detach().exp())",
    "(w := {s}).masked_fill(w < 0.5, {h})",
    "torch.where((w := {s}) > {d}, w, {h})",
    "{s}.tanh()",
    "{s}.relu()",
    "(-{s})",
]
# Each may narrow q, k or v, or hold them as views that only repeat.
OPERANDS = [
    "pass",
    "pass",
    "q = q[:, :1]",
    "q = q[:1]",
    "k, v = k[:, :1], v[:, :1]",
    "k, v = k[:1], v[:1]",
    "k, v = (x[:, :1].expand(2, 3, N, 4) for x in (k, v))",
    "q, k, v = q[:, :1], k[:, :1].expand(2, 3, N, 4), v[:, :1].expand(2, 3, N, 4)",
    "q, k = q[:1].expand(2, 3, N, 4), k[:, :1].repeat(1, 3, 1, 1)",
    "v = v[:, :1].repeat_interleave(3, 1)",
]
# Each gives the body's lines. Those that write through `out=` take no gradients.
WRITTEN = ["return {s}.float().softmax(-1) @ v"]
FUSED = [
    "return F.scaled_dot_product_attention(q, k, v, {b}.expand(1, 1, N, N))",
    "return F.scaled_dot_product_attention(q, k, v, {b}.expand(2, 3, N, N))",
    "return F.scaled_dot_product_attention(q, k, v, {m}.float().expand(2, 3, N, N))",
    "return F.scaled_dot_product_attention(q, k, v, ({m} + {f}).float().expand(2, 3, N, N))",
]
WRITING = [
    "w = torch.zeros(2, 3, N, N); return torch.softmax({s}.float(), -1, out=w) @ v, w",
    "w = torch.zeros(2, 3, N, N); return torch.add({s}, {f}, out=w).softmax(-1) @ v, w",
    "w = {s}.float().softmax(-1); torch.mul(w, 2, out=w); return w @ v",
    "w = {s}.float(); torch.mul(w, 2, out=w); return w.softmax(-1) @ v",
    "w = {s}.float(); torch.mul(v, 2, out=k); return w.softmax(-1) @ v",
    "m = {b} & flags; torch.eq(flags, 0, out=flags); return {s}.where(m, {h}).softmax(-1) @ v",
    "m = {f} + table; torch.neg(m.flip(-1), out=m); return ({s} + m).float().softmax(-1) @ v",
    "w = torch.zeros(2, 3, N, 4); torch.matmul({s}.float().softmax(-1), v, out=w); return w",
]
_NAMES = {"torch": torch, "F": F, "math": math, "N": N, "LEAST": torch.finfo().min}


def _expression(rng, kind, depth):
    if depth <= 0 or kind not in (*FORMS, "score"):
        return _filled(rng, rng.choice(LEAVES[kind]), kind, 2)
    moves = rng.sample(MOVES, 1 if kind == "fill" else 4)
    return _filled(rng, rng.choice(SCORES if kind == "score" else FORMS[kind] + moves), kind, depth)


def _filled(rng, form, kind, depth):
    text, *holes = form.split("{")
    for hole in holes:
        wanted = KINDS.get(hole[0], kind)
        deeper = depth - 1 if kind != "score" or wanted == "score" else 3
        deeper -= rng.randrange(2 + (wanted == "fill")) * (wanted != "score")
        text += _expression(rng, wanted, deeper) + hole[2:]
    return text


def random_inputs(trains):
    tensors = [torch.randn(2, 3, N, dim, requires_grad=trains) for dim in (4, 4, 4, N)]
    extremes = torch.tensor([0, 0, 0, 0, 0, 0, 1e9, -1e9, -1e30])[torch.randint(9, (N, N))]
    return [*tensors, torch.randint(N, (2, N)), torch.rand(2, 1, N, N) < 0.6, extremes]


def random_program(seed):
    """A function that eager PyTorch accepts, its source, and whether it can be differentiated."""
    rng = random.Random(seed)
    while True:
        forms = rng.choices([WRITTEN, FUSED, WRITING], [6, 3, 1])[0]
        body = _filled(rng, rng.choice(forms), "score", 2 + seed % 3)
        source = "def program(q, k, v, table, ids, flags, extremes):\n"
        source += f"    {rng.choice(OPERANDS)}\n    {body}\n"
        exec(source, names := dict(_NAMES))
        try:
            names["program"](*random_inputs(forms is not WRITING))
        except (RuntimeError, IndexError, TypeError):
            continue
        return names["program"], source, forms is not WRITING
