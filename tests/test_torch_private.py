"""PyTorch's private names are in one module, and each of them exists."""

import ast
import re
from pathlib import Path

import pytest
import torch

import torchext
from torchext.runtime import torch_private

PACKAGE = Path(torchext.__file__).parent
# Ours, a NamedTuple's, transformers', and the names of ATen's operators.
NOT_PYTORCHS = re.compile(
    r"\._(replace|asdict|supports_\w+|attn_implementation|keys_to_ignore_\w+|weight_conversions|(default_)?apply_gate)$|^super\(\)\._((save_to|load_from)_state_dict|derive_buffers)$|^(self|cls|op|scaling|aten)\._\w+$"
)


@pytest.mark.parametrize("name", torch_private.NAMES)
def test_each_name_resolves(name):
    if "cuda" in name and not torch.version.cuda:
        pytest.skip("this PyTorch is built without CUDA")
    assert getattr(torch_private, name) is not None


def test_a_missing_name_is_reported_with_pytorchs_version(monkeypatch):
    monkeypatch.setitem(torch_private.NAMES, "gone", "torch._C:_gone")
    with pytest.raises(ImportError, match=re.escape(f"{torch.__version__} lacks torch._C:_gone")):
        _ = torch_private.gone


def test_the_shortcut_to_the_gpu_knows_its_dispatch_keys():
    keys = torch._C.DispatchKey
    plain = torch.DispatchKeySet(keys.CUDA).add(keys.AutogradCUDA)
    assert torch_private.is_plain_cuda(plain)
    assert not torch_private.is_plain_cuda(plain.add(keys.Python))


def private_names(tree):
    def is_private(dotted):
        return re.search(r"(^|\.)_[^_]", dotted)

    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + each.name for each in node.names)
            yield from (n for n in names if n.startswith("torch.") and is_private(n))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            name = ast.unparse(node)
            if not NOT_PYTORCHS.search(name):
                yield name


def test_no_other_module_has_one():
    assert set(private_names(ast.parse("import torch._C\ntorch.utils._x.y"))) == {
        "torch._C",
        "torch.utils._x",
    }
    found = {
        f"{path.relative_to(PACKAGE)}: {name}"
        for path in PACKAGE.rglob("*.py")
        if path.name != "torch_private.py"
        for name in private_names(ast.parse(path.read_text()))
    }
    assert found == set()
