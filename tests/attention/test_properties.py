"""Random problems, random mods and randomly damaged programs."""

import json
import math
import operator

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from tests.attention import catalogue
from tests.attention.accuracy import assert_accurate, everywhere, random_qkv, trainable
from tests.attention.functor_kernel import run_functor
from tests.attention.planning import empty_call, planned
from tests.attention.test_op import LAYOUTS
from tests.conftest import NATIVE, SEED
from torchext.runtime.device import BLACKWELL

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, pytest.importorskip("hypothesis.strategies")


def settings(max_examples):
    """The same examples in every run of one seed. Shrinking would compile hundreds of kernels."""
    chosen = hypothesis.settings(
        max_examples=max_examples,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return lambda test: hypothesis.seed(SEED)(chosen(test))


lengths = st.one_of(
    st.integers(1, 500),
    st.builds(lambda n, off: 64 * n + off, st.integers(1, 6), st.integers(-1, 1)),
)


@settings(max_examples=20 if NATIVE else 8)
@given(
    sizes=st.tuples(lengths, lengths, st.sampled_from([64, 128])),
    batch=st.integers(1, 2),
    heads=st.tuples(st.integers(1, 2), st.integers(1, 3)),
    layouts=st.lists(st.sampled_from(list(LAYOUTS)), min_size=3, max_size=3),
    band=st.tuples(st.integers(-200, 700), st.integers(-200, 700), st.integers(0, 90)),
    block=st.sampled_from(["no mask", "no blocks", 128, (256, 128), 64, (37, 100)]),
)
def test_random_shapes_strides_and_masks(kernel_device, sizes, batch, heads, layouts, band, block):
    kv_heads, group = heads
    tensors = random_qkv(kernel_device, *sizes, None, batch, kv_heads * group, kv_heads)
    tensors = trainable(
        [LAYOUTS[name](t).detach() for name, t in zip(layouts, tensors, strict=True)]
    )
    behind, ahead, shift = band

    def in_band(b, h, q, kv):
        return (q - kv < behind + h * shift) & (kv - q < ahead - b * shift)

    mod = None if block == "no mask" else in_band
    mask = {"mask_mod": mod}
    if not isinstance(block, str):
        shape = batch, kv_heads * group, *sizes[:2]
        mask = {"block_mask": create_block_mask(mod, *shape, kernel_device, block)}
    results = torchext.flex_attention(*tensors, enable_gqa=True, return_lse=True, **mask)
    assert_accurate(results, *tensors, mask_mod=mod, gradients=True)


# An expression is a function of a namespace, with a name that hypothesis can print.


class Expression:
    def __init__(self, name, function, *operands):
        self.name, self.function, self.operands = name, function, operands

    def __call__(self, values):
        return self.function(values, *(operand(values) for operand in self.operands))

    def __repr__(self):
        return self.name + (repr(self.operands) if self.operands else "")


def _leaves(*names):
    return st.sampled_from([Expression(name, operator.itemgetter(name)) for name in names])


def _calls(functions, *operands):
    def call(name, *chosen):
        return Expression(name, lambda values, *args: functions[name](*args), *chosen)

    return st.builds(call, st.sampled_from(list(functions)), *operands)


def _nested(leaves, extend, depth):
    return leaves | extend(_nested(leaves, extend, depth - 1)) if depth else leaves


def _named(*names):
    return {name: getattr(torch, name) for name in names}


def _look_up(table, index):
    return Expression(table, lambda values, i: values[table][i % (2 * 50) - 50], index)


numbers = st.one_of(st.integers(-9, 9), st.sampled_from([2**24, -(2**31), 2**40 + 1])).map(
    lambda n: Expression(str(n), lambda values: n)
)
_INTEGER_PAIRS = _named("add", "sub", "mul", "bitwise_and", "bitwise_xor") | {
    "floor_divide": lambda a, b: a // (b | 1),
    "remainder": lambda a, b: a % (b | 1),
    "shift": lambda a, b: a >> (b & 7),
}
integers = _nested(
    _leaves("q", "kv", "b", "h"),
    lambda inner: st.one_of(
        _calls(_INTEGER_PAIRS, inner, inner | numbers),
        _calls(_named("minimum", "maximum"), inner, inner),
        _calls(
            _named("abs", "neg", "bitwise_not") | {"wrap": lambda a: a.to(torch.int16).long()},
            inner,
        ),
        st.builds(_look_up, st.just("whole"), inner),
    ),
    depth=3,
)
conditions = _nested(
    _calls(_named("lt", "le", "eq", "ne", "gt", "ge"), integers, integers | numbers),
    lambda inner: _calls(_named("logical_and", "logical_or", "logical_xor"), inner, inner),
    depth=1,
)
# Well conditioned, so that a last-bit difference stays one.
_SMOOTH = _named("abs", "neg", "sigmoid", "sin", "erf", "relu") | {
    "log1p": lambda x: x.abs().log1p(),
    "exp": lambda x: (-x.abs()).exp(),
    "rsqrt": lambda x: (1 + x * x).rsqrt(),
    "power": lambda x: ((1 + x.double().abs()) ** 0.3).float(),
}
reals = _nested(
    _leaves("s")
    | _calls({"small": lambda i: i % 17 / 8}, integers)
    | st.builds(_look_up, st.just("real"), integers),
    lambda inner: st.one_of(
        _calls(_SMOOTH, inner),
        _calls(_named("add", "sub", "mul", "minimum", "maximum"), inner, inner),
        _calls({"divide": lambda a, b: a / (2 + b.abs())}, inner, inner),
        _calls(_named("where"), conditions, inner, inner),
    ),
    depth=3,
)


@pytest.mark.only_on("sm90", *BLACKWELL)
@settings(max_examples=60 if NATIVE else 30)
@given(score=reals, mask=conditions, wide=st.booleans())
def test_random_mods(kernel_device, score, mask, wide):
    tables = {"real": torch.randn(50), "whole": torch.randint(-(2**33), 2**33, (50,))}
    shape = (2, 2, 9, 13)

    def mods(device):
        captured = {name: table.to(device) for name, table in tables.items()}

        def at(expression, *arguments):
            return expression(
                captured | dict(zip(("b", "h", "q", "kv", "s"), arguments, strict=False))
            )

        return lambda s, *position: at(score, *position, s), lambda *position: at(mask, *position)

    products = torch.randn(shape)
    score_mod, mask_mod = mods("cpu")
    expected = everywhere(score_mod, shape, "cpu", products)
    expected = expected.masked_fill(~everywhere(mask_mod, shape, "cpu"), -math.inf)
    call = empty_call(shape, dim=1, block=128, score_mod=score_mod, mask_mod=mask_mod)
    result = run_functor(call, products.to(kernel_device), wide)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


def _damaged_text(text, data):
    start = data.draw(st.integers(0, len(text) - 1))
    patch = data.draw(st.text(max_size=3) | st.sampled_from(['"', "]", "-", "9999", "1e9", "null"]))
    return text[:start] + patch + text[start + data.draw(st.integers(0, 5)) :]


def _damaged_op(text, data):
    document = json.loads(text)
    row = data.draw(st.sampled_from(document["ops"]))
    others = [item for other in document["ops"] for item in other]
    junk = st.sampled_from(others) | st.integers() | st.floats() | st.text() | st.lists(st.none())
    start = data.draw(st.integers(0, len(row)))
    row[start : start + data.draw(st.integers(0, 1))] = data.draw(st.lists(junk, max_size=1))
    return json.dumps(document)


@settings(max_examples=600)
@given(
    entry=st.sampled_from([entry for entry in catalogue.NAMES if "gym" not in entry[1]]),
    damage=st.sampled_from([_damaged_text, _damaged_op]),
    data=st.data(),
)
def test_a_damaged_program_is_refused_or_has_a_meaning(entry, damage, data):
    q, k, v = random_qkv("cpu", 3, dim=16)
    call = empty_call(**catalogue.make(*entry, "cpu")).replace(q=q, k=k, v=v)
    field = f"{entry[0]}_program"
    call = call.replace(**{field: damage(getattr(call, field), data)})
    try:
        out, _ = torch.ops.ext.flex_attn(*call)
    except ValueError as error:
        assert field in str(error)
    else:
        assert out.shape == q.shape and planned(call).launches
