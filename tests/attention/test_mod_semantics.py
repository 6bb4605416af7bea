"""A mod means what it does in eager PyTorch: its gradients, types and in-place arithmetic."""

import json

import pytest
import torch
import torch.nn.functional as F

import torchext
from tests.attention.accuracy import assert_accurate, random_qkv, trainable
from tests.attention.test_flex_attention import BACKENDS, compiled
from torchext.attention.mods import program
from torchext.attention.mods.derivative import differentiate
from torchext.attention.mods.evaluate import evaluate_ops
from torchext.attention.mods.operations import OPERATIONS
from torchext.attention.mods.recorder import Arguments
from torchext.attention.mods.tracing import trace

pytestmark = pytest.mark.filterwarnings("error:torchext")

_UNARY = sorted({*program.FUNCTIONS, *program.ROUNDINGS, "neg", "abs", "sign", "square", "log10"})
_BINARY = ("add", "sub", "mul", "div", "pow", "remainder", "fmod", "minimum", "maximum")
STEPS = torch.tensor([1.0, 1.0, 1.0, 2.0, -1.0])
# Each takes the score, and a learned number.
CATALOGUE = {
    **{name: lambda s, t, name=name: getattr(torch, name)(s) + t for name in _UNARY},
    **{name: getattr(torch, name) for name in (*_BINARY, "clamp_min", "clamp_max")},
    **{
        name: lambda s, t, name=name: getattr(F, name)(s) + t
        for name in ("relu", "leaky_relu", "gelu", "silu", "softplus")
    },
    "reciprocal": lambda s, t: s.reciprocal() + t,
    "steep softplus": lambda s, t: F.softplus(s + t, beta=10),
    "gelu by tanh": lambda s, t: F.gelu(s + t, approximate="tanh"),
    "clamp": lambda s, t: s.clamp(0, 200) + t.clamp(-200, 0),
    "clamp by one number": lambda s, t: s.clamp(min=0) + t.clamp(max=0),
    "clamp_min by a number": lambda s, t: s.clamp_min(0) + t.clamp_max(200),
    "clamp from below by a tensor": lambda s, t: s.clamp(min=t),
    "clamp from above by a tensor": lambda s, t: s.clamp(max=t),
    "powers": lambda s, t: s**2 + t**3 + s**4 + 1.01**t,
    "root": lambda s, t: s.relu() ** 0.5 + t,
    "where": lambda s, t: torch.where(s > t, s, 2 * t),
    "masked_fill": lambda s, t: s.masked_fill(s == t, 1.0) * t,
    "detach": lambda s, t: s.detach() * t + s,
    "amax": lambda s, t: (STEPS * s + t).amax(),
    "amin": lambda s, t: (STEPS * s + t).amin(),
    "max": lambda s, t: (STEPS * s + t).max(),
    "dot": lambda s, t: torch.dot(STEPS * s, STEPS * t),
}
POINTS = [0.0, 200.0, -200.0, 1.0]


@pytest.mark.parametrize("name", CATALOGUE)
def test_gradients_at_ties_and_when_saturated(name):
    function, table = CATALOGUE[name], torch.tensor(POINTS)
    text = trace(
        lambda s, b, h, q, kv: function(s, table[kv]), "score", given := Arguments(table.device)
    )
    learned = [slot for slot, each in enumerate(given.captures) if each is table]
    derivative = differentiate(program.parse(text, "score"), tuple(learned))
    at = {"score": table[:, None], "q": torch.arange(4)[:, None], "kv": torch.arange(4)}
    values = evaluate_ops(
        derivative.ops, derivative.results, at, given.captures, given.ints, given.floats
    )
    slopes = [values[derivative.partial], sum(values[each.partial] for each in derivative.gathers)]
    found = torch.stack([(each + torch.zeros(4, 4)) for each in slopes], -1)
    for row in range(4):
        for column in range(4):
            inputs = trainable([table[row].clone(), table[column].clone()])
            result = function(*inputs)
            if result.isfinite():
                expected = torch.stack(torch.autograd.grad(result, inputs, materialize_grads=True))
                torch.testing.assert_close(found[row, column], expected, equal_nan=True)


def test_the_catalogue_has_every_operation_with_a_gradient():
    recorded = set()
    for function in CATALOGUE.values():
        text = trace(lambda s, *_, f=function: f(s, s * 2), "score", Arguments(STEPS.device))
        recorded |= {code for code, *_ in json.loads(text)["ops"]}
    on_floats = {code for code, (_, types) in program.ARITHMETIC.items() if "f32" in types}
    assert on_floats - recorded <= {"floordiv", "clamp_max", *program.NARROWINGS.values()}
    assert {"tan", "atan"} <= set(OPERATIONS)


def test_a_branch_that_is_not_taken_may_be_infinite(device):
    def mod(s, b, h, q, kv):
        return F.softplus(s, beta=10)

    q, k, v = random_qkv(device, 64, batch=1, heads=1)
    tensors = trainable([2 * q, 2 * k, v])
    assert_accurate(torchext.flex_attention(*tensors, mod), *tensors, mod, gradients=True)


@pytest.mark.parametrize(
    "bounded", [torch.relu, lambda x: x.clamp(min=0), lambda x: x.clamp(-1, 0)]
)
def test_a_learned_table_that_starts_at_a_tie(device, bounded):
    def mod(table):
        return lambda s, b, h, q, kv: s + bounded(table[kv]) + table[kv] / 2

    *tensors, table = trainable([*random_qkv(device, 64), torch.zeros(64, device=device)])
    out = torchext.flex_attention(*tensors, mod(table))
    assert_accurate(out, *tensors, mod, tables=[table], gradients=True)


def test_tangents(device):
    def mod(s, b, h, q, kv):
        return torch.atan(s) + torch.tan(s / 8)

    tensors = trainable(random_qkv(device, 70, batch=1))
    assert_accurate(torchext.flex_attention(*tensors, mod), *tensors, mod, gradients=True)


BYTES = torch.arange(40, dtype=torch.uint8)
NINE, TENTH = torch.tensor(9), torch.tensor(0.1, dtype=torch.float64)
MASKS = {
    "a number that wraps": lambda b, h, q, kv: BYTES[q] - BYTES[kv] != -1,
    "a wider scalar": lambda b, h, q, kv: BYTES[q] * NINE > BYTES[kv],
    "a double": lambda b, h, q, kv: (q + 2**30) * TENTH > (kv + 2**30) * TENTH,
}


@pytest.mark.parametrize("name", MASKS)
def test_types_promote_as_in_eager(name):
    tensors = random_qkv("cpu", 40)
    out = torchext.flex_attention(*tensors, mask_mod=MASKS[name])
    assert_accurate(out, *tensors, mask_mod=MASKS[name])


def doubled_through_another_name(s, b, h, q, kv):
    d = q - kv
    e = d
    d *= 2
    return s + e * 0.1


def by_methods(s, b, h, q, kv):
    x = s * 1
    x.mul_(2).clamp_(min=-1)
    F.relu(x, inplace=True)
    y = x.clone()
    torch.tanh_(x)
    x.masked_fill_(q == kv, 3.0)
    return x + y


def keeps_its_type(s, b, h, q, kv):
    x = BYTES[q] * 1
    x += q * 9
    return s + x * (kv / 999)


def on_a_look_up(s, b, h, q, kv):
    x = BYTES[kv].float()
    x /= 40
    return s + x + BYTES[kv] / 80


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize(
    "mod", [doubled_through_another_name, by_methods, keeps_its_type, on_a_look_up]
)
def test_in_place_arithmetic(mod, backend, op_runs):
    tensors = trainable(random_qkv("cpu", 40))
    attend = compiled(lambda *t: torchext.flex_attention(*t, mod), backend)
    for _ in range(2):  # the second trace takes the shortcuts that the first left
        assert_accurate(attend(*tensors), *tensors, mod, gradients=mod is not by_methods)
    assert op_runs


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_a_write_through_an_alias_takes_the_slower_route(backend):
    def mod(s, b, h, q, kv):
        d = (q - kv) / 9
        d.detach().mul_(2)
        return s + d

    tensors = random_qkv("cpu", 40)
    with pytest.warns(UserWarning, match="after an in-place operation on a view"):
        out = compiled(lambda *t: torchext.flex_attention(*t, mod), backend)(*tensors)
    assert_accurate(out, *tensors, mod)


def test_a_mod_that_would_take_minutes_to_compile_is_refused(kernel_device, op_runs):
    def mod(s, b, h, q, kv):
        for _ in range(4000):
            s = torch.sin(s)
        return s

    tensors = random_qkv(kernel_device, 4, batch=1, heads=1)
    with pytest.warns(UserWarning, match="4000 of .* are too many; the limit is"):
        torchext.flex_attention(*tensors, mod, mask_mod=lambda b, h, q, kv: q >= 0)
    text = program.serialize([("score", "f32"), *(("sin", "f32", i) for i in range(4000))], 4000)
    with pytest.raises(ValueError, match="are too many"):
        torch.ops.ext.flex_attn(*tensors, score_program=text)
    assert not op_runs


def test_a_huge_program_is_refused_unread():
    with pytest.raises(ValueError, match="100000000 characters") as raised:
        torch.ops.ext.flex_attn(*random_qkv("cpu", 4), score_program="[" * 10**8)
    assert len(str(raised.value)) < 200
