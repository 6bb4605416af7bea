"""TORCHEXT_DUMP_DIR, and which headers a kernel's cache entry depends on."""

import json

import torch

import torchext  # noqa: F401
from tests.planning import meta, plan_of
from torchext.quant.args import Int8QuantizeArgs
from torchext.runtime import compiler


def quantizing_kernel():
    return plan_of("i8_quantize", Int8QuantizeArgs(meta(torch.float32, 4, 8))).launches[0].source


def test_a_dump_has_the_source_the_ptx_and_the_config(tmp_path, monkeypatch):
    assert not quantizing_kernel().line_info
    monkeypatch.setenv("TORCHEXT_DUMP_DIR", str(tmp_path))
    cubin = compiler.cubin(source := quantizing_kernel())
    (folder,) = tmp_path.iterdir()
    files = {path.suffix: path for path in folder.iterdir()}
    assert files[".cu"].read_text() == source.code and files[".cubin"].read_bytes() == cubin
    assert ".loc" in files[".ptx"].read_text() and "registers" in files[".log"].read_text()
    assert json.loads(files[".json"].read_text())["Element"] == "f32"


def test_only_a_kernels_own_headers_are_in_its_key(monkeypatch):
    source, headers = quantizing_kernel(), compiler.headers()

    def key_after_editing(path):
        monkeypatch.setattr(compiler, "headers", lambda: headers | {path: headers[path] + b"\n"})
        return compiler.cache_key(source)

    key = compiler.cache_key(source)
    assert key_after_editing("sm90/attention_forward.cuh") == key
    assert (
        key_after_editing("quant/int8_quantize.cuh") != key != key_after_editing("common/ptx.cuh")
    )
