"""The backend as a whole: how it is found, and what it hands to Inductor."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from tests.attention.accuracy import assert_accurate, causal, random_qkv
from torchext.attention import op
from torchext.runtime import torch_private

# The backend does the same whatever runs the op.
pytestmark = [pytest.mark.only_on("sm90", "sm100"), pytest.mark.one_in(simulated=10)]


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def test_it_is_found_without_an_import_and_survives_a_warm_cache(tmp_path):
    script = """
import sys, torch
from torch._dynamo.utils import counters
assert "torchext" not in sys.modules
q = torch.randn(1, 2, 32, 16)
sdpa = torch.nn.functional.scaled_dot_product_attention
attend = torch.compile(lambda q: sdpa(q, q, q), backend="ext", options={"ext.force": True})
attend(q)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    torch.testing.assert_close(attend(q), sdpa(q, q, q))
assert "ext::flex_attn" in [event.name for event in profile.events()]
print(counters["inductor"]["fxgraph_cache_hit"])
"""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        command = [sys.executable, "-c", script]
        hits = [subprocess.check_output(command, cwd=tmp_path, text=True) for _ in range(2)]
    assert [int(count) for count in hits] == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, {}),
        ({"mode": "default"}, {}),
        ({"mode": "reduce-overhead"}, {"triton.cudagraphs": True}),
        ({"options": {"ext.force": True, "epilogue-fusion": False}}, {"epilogue_fusion": False}),
    ],
)
def test_inductor_gets_its_settings(arguments, expected, monkeypatch):
    received = []

    def compile_fx(module, inputs, config_patches):
        assert config_patches.pop("post_grad_custom_pre_pass").uuid()
        received.append(config_patches)
        return module

    monkeypatch.setattr(torch_private.compile_fx_module, "compile_fx", compile_fx)
    torch.compile(attend, backend="ext", **arguments)(*random_qkv("cpu", 8))
    assert received == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ext.forse": True}, "unknown option 'ext.forse'"),
        ({"ext.force": "no"}, "must be True or False"),
        ({"no_such_option": 1}, "no_such_option"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(attend, backend="ext", options=options)(*random_qkv("cpu", 8))


def test_no_global_setting_changes(op_runs):
    tensors = random_qkv("cpu", 8)
    before = torch._inductor.config.get_config_copy()
    options = {"ext.force": True, "epilogue_fusion": False}
    torch.compile(attend, backend="ext", options=options)(*tensors)
    assert torch._inductor.config.get_config_copy() == before
    torch.compile(attend, backend="inductor")(*tensors)
    assert len(op_runs) == 1


@pytest.mark.only_on("gpu")
def test_reduce_overhead_replays_the_kernel(op_runs):
    compiled = torch.compile(attend, backend="ext", mode="reduce-overhead")
    for _ in range(6):
        tensors = random_qkv("cuda", 300)
        assert_accurate(compiled(*tensors), *tensors, mask_mod=causal)
    assert 0 < len(op_runs) <= 3  # later calls are replays


def test_compiled_code_calls_attention_directly(device):
    tensors = random_qkv(device, 1, 40)
    compiled = torch.compile(attend, backend="ext", options={"ext.force": True})
    out, (code,) = run_and_get_code(compiled, *tensors)
    assert f"= {op.DIRECT_CALL}(" in code
    assert_accurate(out, *tensors, mask_mod=causal)


def config_for_inductor(tensors, options):
    received = {}

    def compile_fx(module, inputs, config_patches):
        received.update(config_patches)
        return module

    with mock.patch.object(torch_private.compile_fx_module, "compile_fx", compile_fx):
        torch.compile(attend, backend="ext", options={"ext.force": True} | options)(*tensors)
    return received


@pytest.mark.parametrize(
    ("length", "options", "expected"),
    [(270, {}, False), (272, {}, None), (270, {"comprehensive_padding": True}, True)],
)
def test_heads_of_an_odd_size_are_not_padded(length, options, expected):
    config = config_for_inductor(random_qkv("cpu", length, dim=16), options)
    assert config.get("comprehensive_padding") is expected


@pytest.mark.parametrize(
    ("batch", "trains", "expected"), [(1024, False, False), (1023, False, None), (1024, True, None)]
)
def test_buffers_are_reused_in_training_and_with_small_queries(batch, trains, expected):
    q = torch.randn(batch, 2, 16, 64, requires_grad=trains)
    assert config_for_inductor((q, q, q), {}).get("allow_buffer_reuse") is expected


@pytest.mark.parametrize("options", [{}, {"allow_buffer_reuse": True}])
def test_a_dead_buffer_is_freed_ahead_of_large_attention(options):
    def two_layers(x, up, down):
        x = (x @ up).relu() @ down  # Inductor's estimate counts an in-place result twice
        return (attend(x, x, x) @ up).relu() @ down

    tensors = torch.randn(1024, 2, 16, 64), torch.randn(64, 320) / 8, torch.randn(320, 64) / 18
    compiled = torch.compile(two_layers, backend="ext", options={"ext.force": True} | options)
    out, (code,) = run_and_get_code(compiled, *tensors)
    torch.testing.assert_close(out, two_layers(*tensors), atol=1e-4, rtol=1e-4)
    assert code.count("empty_strided_cpu((32768, 320)") == (1 if options else 2)


def test_another_backend_is_not_affected():
    tensors = random_qkv("cpu", 1, 40)
    torch.compile(attend, backend="ext", options={"ext.force": True})(*tensors)
    stock = torch.compile(lambda *qkv: torch.ops.ext.flex_attn(*qkv)[0], backend="inductor")
    with torch._inductor.config.patch(force_disable_caches=True):
        _, (code,) = run_and_get_code(stock, *tensors)
    assert "flex_attn.default(" in code and op.DIRECT_CALL not in code
