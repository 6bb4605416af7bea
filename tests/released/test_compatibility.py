"""Programs and files from each release still work. record.py made the folders beside this."""

import json
from pathlib import Path

import pytest
import torch

from tests.released import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def saved(release):
    return torch.load(release / "tensors.pt")


def assert_close(found, expected):
    """Another CPU may round a sum differently, and a quantiser then makes more of that."""
    assert (found.float() - expected.float()).norm() <= 0.01 * expected.float().norm()


def test_names_and_schemas(release):
    then, now = json.loads((release / "interface.json").read_text()), record.interface()
    assert set(then["names"]) <= set(now["names"])
    for name, schema in then["schemas"].items():
        old, new = map(torch._C.parse_schema, (schema, now["schemas"][name]))
        assert new.is_backward_compatible_with(old), name


def test_signatures(release):
    then = json.loads((release / "interface.json").read_text())["signatures"]
    now = json.loads(json.dumps(record.interface()))["signatures"]
    for function, old in then.items():
        new, positional = now[function], [n for n in old if "POSITIONAL" in old[n]["kind"]]
        assert list(new)[: len(positional)] == positional, function
        assert {name: new.get(name) for name in old} == old, function
        assert all("default" in new[name] for name in new.keys() - old), function


def test_an_exported_program(release, saved):
    program = torch.export.load(release / "program.pt2").module()
    assert_close(program(*saved["inputs"]), saved["program"])


def test_state_dicts(saved):
    x, *routing = saved["inputs"]
    for format, state in saved["state_dicts"].items():
        layer = record.experts(format)
        layer.load_state_dict(state)
        assert_close(layer(x[0, 0], *routing), saved["experts"][format])


def test_a_pickled_module(release, saved):
    x, *routing = saved["inputs"]
    layer = torch.load(release / "module.pt", weights_only=False)
    assert_close(layer(x[0, 0], *routing), saved["experts"]["mxfp4"])


def test_swizzled_scales(saved):
    for args, swizzled in saved["swizzles"]:
        assert torch.equal(torch.ops.ext.swizzle_scales(*args), swizzled)
