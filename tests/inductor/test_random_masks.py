"""Random programs that build a mask or a bias mean the same after the swap."""

import math
import random

import pytest
import torch

from tests.inductor.swapping import Swapped, with_gradients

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
    ],
    "bool": ["flags", "flags[1, :, :1]", "torch.ones(N, N, dtype=torch.bool)"],
    "float": ["table", "table[0, 0, 3]", "table[:, :, :1, :1]", "torch.zeros(N, N)"],
}
# {i}, {b} and {f} stand for an expression of each kind, and {x} for one of the result's.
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
    ],
    "float": [
        "({f} + {f})",
        "({f} * 0.5)",
        "({i} / 8)",
        "{b}.float()",
        "(1 - {f})",
        "{f}.tanh()",
        "({i} / 7).bfloat16().float()",
        "torch.add({f}, {f}, alpha=2)",
        "{f}.detach()",
    ],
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
]


def expression(rng, kind, depth):
    if depth <= 0:
        return "(q @ k.mT)" if kind == "score" else rng.choice(LEAVES[kind])
    form = rng.choice(SCORES if kind == "score" else FORMS[kind] + rng.sample(MOVES, 4))
    kinds = {"i": "int", "b": "bool", "f": "float", "x": kind, "s": "score"}
    start, *holes = form.split("{")
    for hole in holes:
        deeper = depth - 1 if kind != "score" or hole[0] == "s" else 3
        start += (
            expression(rng, kinds[hole[0]], deeper - rng.randrange(2) * (hole[0] != "s")) + hole[2:]
        )
    return start


@pytest.mark.one_in(8)
@pytest.mark.parametrize("seed", range(400))
def test_a_random_program(seed):
    rng = random.Random(seed)
    scores = expression(rng, "score", 1 + seed % 3)
    source = f"lambda q, k, v, table, ids, flags: {scores}.softmax(-1) @ v"
    function = eval(source, {"torch": torch, "math": math, "N": N, "LEAST": torch.finfo().min})
    inputs = [torch.randn(2, 3, N, dim, requires_grad=True) for dim in (4, 4, 4, N)]
    inputs += [torch.randint(N, (2, N)), torch.rand(2, 1, N, N) < 0.6]
    swapped = Swapped(function)
    found, expected = (with_gradients(each, *inputs) for each in (swapped, function))
    count = 1 if expected[0].isnan().any() else None
    torch.testing.assert_close(
        found[:count],
        expected[:count],
        atol=1e-4,
        rtol=1e-4,
        equal_nan=True,
        msg=lambda m: f"{m}\n{source}",
    )
    assert len(swapped.calls()) == 1
