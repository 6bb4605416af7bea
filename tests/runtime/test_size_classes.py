"""One plan serves all the sizes for which the planner would decide alike, and no others."""

import itertools
import math
import random
from unittest import mock

import pytest
import torch

import torchext  # noqa: F401
from tests.attention.accuracy import assert_accurate, random_qkv
from tests.sim import simulate
from torchext.runtime import driver
from torchext.runtime.op import OPS
from torchext.runtime.sizes import Tape, ceil_div, gcd, maximum, minimum

FORMULAS = {
    "arithmetic": lambda a, b: (a - 3) * b + 7 - a,
    "division": lambda a, b: (a // 7) + 100 // (b * b + 1) + (-a) % 5 + ceil_div(b, 3),
    "extremes": lambda a, b: minimum(a, b, 4) + maximum(a, -b) + gcd(a * a, 12),
    "branches": lambda a, b: a if a < b else b + 1 if a == b else 2 * a if b else -1,
    "an index": lambda a, b: [5, 6, 7][a % 3] + b,
    "a float": lambda a, b: math.floor(int(a) / 4) + b,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_tape_gives_what_python_would_or_else_refuses(name):
    formula, points = FORMULAS[name], list(itertools.product(range(-6, 7), repeat=2))
    for first in points[::10]:
        tape = Tape(first)
        formulas = tape.compile([[formula(*tape.inputs)]])
        found = {point: formulas.evaluate(b"", list(point)) for point in points}
        served = {point: bound[1][0][0] for point, bound in found.items() if bound}
        assert first in served and len(served) > 1
        assert served == {point: formula(*point) for point in served}


def test_an_overflow_is_refused():
    tape = Tape([1])
    assert tape.compile([[tape.inputs[0] * 2**40]]).evaluate(b"", [2**40]) is None


def test_new_lengths_are_not_planned_again(kernel_device):
    with mock.patch.object(driver, "make_ready", wraps=driver.make_ready) as plans:
        for q_len, kv_len in ((130, 200), (150, 170), (133, 201), (140, 250)):
            tensors = random_qkv(kernel_device, q_len, kv_len, batch=1, heads=1)
            assert_accurate(torch.ops.ext.flex_attn(*tensors), *tensors)
    assert plans.call_count == 1


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype)


def attention(size):
    q, k = (empty(torch.bfloat16, 2, 4, size(2000), 64) for _ in "qk")
    return "flex_attn", (q, k, k, None, True)


def decoding(size):
    k = empty(torch.bfloat16, 2, 2, size(20000), 64)
    return "flex_attn", (empty(torch.bfloat16, 2, 8, 1, 64), k, k)


def int8(size):
    k = 16 * size(64)
    return "i8_dot", (empty(torch.int8, size(3000), k), empty(torch.int8, size(3000), k).T)


def grouped(size):
    w, scales = empty(torch.uint8, 4, 256, 64).mT, empty(torch.uint8, 4, 1024)
    x = empty(torch.bfloat16, size(3000), 128)
    return "ragged_matmul", (x, w, empty(torch.int32, 4), None, scales)


@pytest.mark.parametrize("generation", ["sm80", "sm90", "sm100"])
@pytest.mark.parametrize("call", [attention, decoding, int8, grouped])
def test_a_reused_plan_launches_what_a_fresh_one_would(call, generation):
    def describing(launch, tape, device):
        maps = [(m.sizes, m.byte_strides, m.box) for m in launch.params.tensor_maps.values()]
        sizes = [launch.grid.ctas, *itertools.chain(*itertools.chain(*maps))]
        indices, params = list(map(tape.index, sizes)), launch.params.compile(tape)

        def run(stream, values, addresses, floats):
            filled = params.filled(values, [*range(len(addresses))], floats)
            value_at = memoryview(values).cast("q")
            launched.append((launch.source, filled, [value_at[i] for i in indices]))

        return mock.Mock(run=run)

    choices, launched, reused = random.Random(0), [], 0
    with simulate(generation, sms=132), mock.patch.object(driver, "prepare", describing):
        for _ in range(100):
            name, values = call(lambda most: int(most ** choices.random()))
            with mock.patch.object(driver, "make_ready", wraps=driver.make_ready) as plans:
                OPS[name].overload(*values)
            reused += not plans.called
            with_cache, launched = launched, []
            with mock.patch.object(driver, "selections", driver.new_selection_cache()):
                OPS[name].overload(*values)
            assert with_cache == launched != []
            launched = []
    assert reused >= 10
