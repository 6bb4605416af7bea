"""The pass that swaps integer products, through real Inductor."""

import re
import subprocess
import sys

import pytest
import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils._pytree import tree_leaves

from tests.gemm.integer.accuracy import (
    assert_equal,
    assert_scaled_is_accurate,
    random_integers,
    random_layer,
)
from tests.sim import simulate
from torchext.inductor import post_grad
from torchext.inductor.settings import Settings

# The backend does the same whatever runs the op.
pytestmark = [pytest.mark.only_on("sm90", "sm100"), pytest.mark.one_in(simulated=10)]
OPTIONS = {"ext.force": True, "ext.strict": True}


class _Rewritten(Exception):
    pass


def rewritten(function, *inputs, options=OPTIONS, **arguments):
    """The graph after our pass. It is returned as a module, and Inductor goes no further."""
    graphs = []

    def stop(graph):
        graphs.append(torch.fx.GraphModule(graph.owning_module, graph))
        raise _Rewritten

    options = options | {"post_grad_custom_post_pass": stop}
    with pytest.raises(Exception, match="_Rewritten"), torch.no_grad():
        torch.compile(function, backend="ext", options=options, fullgraph=True, **arguments)(
            *inputs
        )
    return graphs[0]


def ops_of(module):
    names = (str(node.target) for node in module.graph.nodes if node.op == "call_function")
    return [name.split(".")[1] for name in names if re.search(r"ext\.|mm\.|sum\.", name)]


def run(module, inputs):
    """A graph takes only the inputs that it uses, and in its own order."""
    by_kind = {(each.shape, each.dtype): each for each in inputs}
    wanted = (node.meta["val"] for node in module.graph.find_nodes(op="placeholder"))
    return list(module(*(by_kind[each.shape, each.dtype] for each in wanted)))


def compiled(function, **arguments):
    return torch.compile(function, backend="ext", options=OPTIONS, fullgraph=True, **arguments)


mm = torch._int_mm
LAYERS = {
    "rows first": lambda a, b, r, c, bias: (mm(a, b) * r * c + bias).bfloat16(),
    "columns first": lambda a, b, r, c, bias: bias + r * (c * mm(a, b).float()),
    "views": lambda a, b, r, c, bias: (
        (mm(a, b).view(2, -1, 40) * r.view(2, -1, 1) * c).view(-1, 40) + bias
    ).half(),
    "more factors": lambda a, b, r, c, bias: mm(a, b) * (r * 3).expand(-1, 40) / 3 / (1 / c) + bias,
    "widened": lambda a, b, r, c, bias: (a.int() @ b.int()) * r * c + bias,
}


@pytest.mark.parametrize("name", LAYERS)
def test_scales_and_bias_are_fused(device, name, op_runs):
    layer = random_layer(device, 24, 40, 32)
    assert ops_of(rewritten(LAYERS[name], *layer)) == ["i8_scaled_dot"]
    out = compiled(LAYERS[name])(*layer)
    assert out.dtype == LAYERS[name](*(each.cpu() for each in layer)).dtype and len(op_runs) == 1
    assert_scaled_is_accurate(out, *layer)


def sums_too(a, b, r, c, bias):
    return (sums := mm(a, b)) * r, sums


def scaled_too(a, b, r, c, bias):
    return (scaled := mm(a, b) * r) * c, scaled


# With the op that takes the product. What it cannot take stays in the graph.
PARTLY_FUSED = {
    "the sums have another user": (sums_too, "i8_dot"),
    "the scaled sums have another user": (scaled_too, "i8_scaled_dot"),
    "an integer factor, which wraps": (lambda a, b, r, c, bias: mm(a, b) * 2**20 * r, "i8_dot"),
    "a factor for each element": (lambda a, b, r, c, bias: mm(a, b) * (r * c), "i8_dot"),
    "a divisor": (lambda a, b, r, c, bias: r / mm(a, b), "i8_dot"),
    "float64": (lambda a, b, r, c, bias: mm(a, b) * r.double(), "i8_dot"),
    "a wider broadcast": (lambda a, b, r, c, bias: mm(a, b) * c[:3, None, None], "i8_dot"),
    "a square": (lambda a, b, r, c, bias: (x := mm(a, b) * r) * x, "i8_scaled_dot"),
    "a scale after the bias": (
        lambda a, b, r, c, bias: (mm(a, b) + bias.float()) * c,
        "i8_scaled_dot",
    ),
    "a bias for each row": (lambda a, b, r, c, bias: mm(a, b) * c + r, "i8_scaled_dot"),
    "a scaled bias": (
        lambda a, b, r, c, bias: torch.add(mm(a, b) * r, c, alpha=99),
        "i8_scaled_dot",
    ),
    "a rounded quotient": (
        lambda a, b, r, c, bias: (mm(a, b) * r).div(c, rounding_mode="trunc"),
        "i8_scaled_dot",
    ),
    "other rows": (lambda a, b, r, c, bias: mm(a, b).view(20, 80) * r[:20], "i8_dot"),
    "a transpose": (lambda a, b, r, c, bias: mm(a, b).T * c, "i8_dot"),
    "a factor for each batch": (
        lambda a, b, r, c, bias: mm(a, b).view(2, 20, 40) * r[:2, None],
        "i8_dot",
    ),
}


@pytest.mark.parametrize("name", PARTLY_FUSED)
def test_what_cannot_be_fused_is_kept(name):
    (function, op), layer = PARTLY_FUSED[name], random_layer("cpu", 40, 40, 32)
    module = rewritten(function, *layer)
    assert ops_of(module) == [op]
    torch.testing.assert_close(
        run(module, layer), tree_leaves(function(*layer)), rtol=1e-5, atol=1e-5
    )


def test_emulated_casts_are_kept():
    def function(a, b, r, c, bias):
        return (mm(a, b) * r).bfloat16() * c

    layer = random_layer("cpu", 40, 40, 32)
    module = rewritten(function, *layer, options=OPTIONS | {"emulate_precision_casts": True})
    assert_equal(run(module, layer)[0], function(*layer))


# Each takes [2, 24, 32], [2, 32, 40] and [40].
PRODUCTS = {
    "mm": lambda a, b, c: a[0] @ b[0],
    "bmm": lambda a, b, c: a @ b,
    "broadcast": lambda a, b, c: a[:, None] @ b,
    "linear": lambda a, b, c: torch.nn.functional.linear(a[0], b[0].T, c),
    "addmm": lambda a, b, c: torch.addmm(c, a[0], b[0], beta=3, alpha=-2),
    "baddbmm": lambda a, b, c: torch.baddbmm(c, a, b),
    "einsum": lambda a, b, c: torch.einsum("bmk,bkn->nmb", a, b),
    "mv": lambda a, b, c: b[0] @ c,
    "vm": lambda a, b, c: c @ b[0].T,
    "dot": lambda a, b, c: c @ b[0, 0],
}


def product_inputs(device, dtype):
    return [random_integers(device, dtype, *s) for s in ((2, 24, 32), (2, 32, 40), (40,))]


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integer_products(device, dtype, op_runs):
    def all_products(*inputs):
        return [function(*inputs) for function in PRODUCTS.values()]

    inputs = product_inputs(device, dtype)
    expected = all_products(*(each.cpu() for each in inputs))
    for found, right in zip(compiled(all_products)(*inputs), expected, strict=True):
        assert found.dtype == dtype and torch.equal(found.cpu(), right)
    assert len(op_runs) == len(PRODUCTS)


@pytest.mark.parametrize(("dtype", "op"), [(torch.int32, "i8_dot"), (torch.int64, "int_dot")])
def test_widened_operands_are_taken_narrow(dtype, op):
    def function(a, b):
        return a.to(dtype)[:, None] @ b.to(dtype)

    inputs = product_inputs("cpu", torch.int8)[:2]
    module = rewritten(function, *inputs)
    assert ops_of(module) == [op] and "convert" not in module.code
    assert_equal(run(module, inputs)[0], function(*inputs))


def test_narrowed_operands_and_floats_are_left():
    inputs = product_inputs("cpu", torch.int32)[:2]
    module = rewritten(lambda a, b: a.char().int() @ b, *inputs)
    assert_equal(run(module, inputs)[0], inputs[0].char().int() @ inputs[1])
    assert ops_of(rewritten(lambda a, b: a.float() @ b.float(), *inputs)) == ["bmm"]


def test_one_graph_serves_every_row_count(device, op_runs):
    function = compiled(LAYERS["views"], dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in (24, 6, 150):
            layer = random_layer(device, m, 40, 32)
            assert_scaled_is_accurate(function(*layer), *layer)
    assert len(op_runs) == 3


def test_a_cpu_is_declined():
    inputs = product_inputs("cpu", torch.int32)[:2]
    assert ops_of(rewritten(torch.bmm, *inputs, options={})) == ["bmm"]
    with pytest.raises(Exception, match=r"declined bmm.* need a GPU"):
        torch.compile(lambda a, b: a @ b, backend="ext", options={"ext.strict": True})(*inputs)


@pytest.mark.parametrize(
    ("name", "dtype", "op"),
    [("mv", torch.int8, "int_dot"), ("mv", torch.int32, "sum"), ("dot", torch.int8, "sum")],
)
def test_products_with_a_vector_are_swapped_only_in_place(name, dtype, op):
    with simulate("sm90"):
        module = rewritten(
            PRODUCTS[name], *product_inputs("cpu", dtype), options={"ext.strict": True}
        )
    assert ops_of(module) == [op]


class Recorder(CustomGraphPass):
    def __init__(self, name):
        self.name, self.seen = name, []

    def __call__(self, graph):
        self.seen += [node.target for node in graph.nodes]

    def uuid(self):
        return self.name


def test_the_users_pass_runs_first():
    inputs, (given, configured) = product_inputs("cpu", torch.int32)[:2], map(Recorder, "ab")
    module = rewritten(torch.bmm, *inputs, options=OPTIONS | {"post_grad_custom_pre_pass": given})
    with torch._inductor.config.patch(post_grad_custom_pre_pass=configured):
        rewritten(torch.bmm, *inputs)
    assert torch.ops.aten.bmm.default in set(given.seen) & set(configured.seen)
    assert ops_of(module) == ["int_dot"]


def test_the_cache_key_covers_the_settings_and_the_users_pass():
    variants = [(False, None), (True, None), (False, Recorder("a")), (False, [Recorder("b")])]
    assert len({post_grad.PostGradPass(Settings(f), users).uuid() for f, users in variants}) == 4
    assert post_grad.PostGradPass(Settings(), lambda graph: None).uuid() is None


def test_a_warm_cache_keeps_the_backends_apart(tmp_path, monkeypatch):
    script = """
import torch
from torch._dynamo.utils import counters
a = torch.ones(8, 8, dtype=torch.int32)
for backend, options in (("ext", {"ext.force": True}), ("ext", {}), ("inductor", {})) * 2:
    torch.compiler.reset()
    counters.clear()
    product = torch.compile(lambda a: a @ a, backend=backend, options=options)
    product(a)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        product(a)
    is_swapped = "ext::int_dot" in [event.name for event in profile.events()]
    print(int(is_swapped), counters["inductor"]["fxgraph_cache_hit"], sep="")
"""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    lines = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert lines.split() == ["10", "00", "00", "11", "01", "01"]
