import types

import pytest
import torch

import torchext
from tests.inductor.test_integer_swaps import ops_of, rewritten
from torchext.runtime import compiler, device, driver


def described(monkeypatch, capability, chosen="", nvrtc=(13, 0), driver=(13, 0)):
    monkeypatch.setattr(compiler, "compiler_version", lambda: nvrtc)
    monkeypatch.setattr(device, "driver_version", lambda: driver)
    facts = {"name": "This GPU", "multi_processor_count": 9, "shared_memory_per_block_optin": 1024}
    properties = types.SimpleNamespace(major=capability[0], minor=capability[1], **facts)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setenv("TORCHEXT_ARCH", chosen)
    return device.describe.__wrapped__(0)


@pytest.mark.parametrize(
    ("capability", "chosen", "kernels", "target"),
    [
        ((9, 0), "", "sm90", "sm_90a"),
        ((9, 0), "sm90", "sm90", "sm_90a"),
        ((9, 0), "sm80", "sm80", "sm_90"),
        ((8, 9), "", "sm80", "sm_89"),
        ((10, 0), "sm100", "sm100", "sm_100a"),
        ((10, 3), "", "sm103", "sm_103a"),
        ((10, 0), "sm80", "sm80", "sm_100"),
        ((12, 0), "", "sm80", "sm_120"),
        ((7, 5), "", None, "sm_75"),
    ],
)
def test_which_kernels_a_gpu_runs(monkeypatch, capability, chosen, kernels, target):
    gpu = described(monkeypatch, capability, chosen)
    assert (gpu.generation, gpu.target) == (kernels, target)


@pytest.mark.parametrize("chosen", ["sm90", "ampere"])
def test_kernels_that_it_cannot_run_are_refused(monkeypatch, chosen):
    with pytest.raises(ValueError, match=f"TORCHEXT_ARCH is '{chosen}'.* This GPU"):
        described(monkeypatch, (8, 0), chosen)


@pytest.mark.parametrize(
    ("capability", "nvrtc", "driver", "reason"),
    [
        ((9, 0), (12, 6), (12, 4), None),
        ((10, 0), (12, 8), (12, 8), None),
        ((9, 0), (12, 4), (12, 4), "needs NVRTC 12.6 or later, and this is 12.4"),
        ((12, 0), (12, 6), (13, 0), "needs NVRTC 12.8"),
        ((10, 3), (12, 8), (13, 0), "needs NVRTC 12.9"),
        ((12, 1), (12, 8), (13, 0), "needs NVRTC 12.9"),
        ((11, 0), (12, 9), (13, 0), "needs NVRTC 13.0"),
        ((15, 0), (13, 0), (13, 0), "needs another NVRTC"),
        ((9, 0), (12, 6), (12, 2), "driver for CUDA 12.4 or later, and this one is for 12.2"),
        ((9, 0), (13, 0), (12, 8), "driver for CUDA 13.0"),
    ],
)
def test_what_is_too_old_is_named(monkeypatch, capability, nvrtc, driver, reason):
    gpu = described(monkeypatch, capability, nvrtc=nvrtc, driver=driver)
    assert reason in gpu.limitation if reason else gpu.limitation is None


def test_rocm_takes_pytorchs_routes(monkeypatch):
    """An MI200's capability is Hopper's, and it has no shared_memory_per_block_optin."""
    properties = types.SimpleNamespace(name="MI200", major=9, minor=0, multi_processor_count=9)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
        patch.setattr(torch.version, "hip", "7.0")
        gpu = device.describe.__wrapped__(0)
    monkeypatch.setattr(device, "gpu_of", lambda where: gpu)
    monkeypatch.setattr(driver, "selections", driver.new_selection_cache())
    sdpa = torch.nn.functional.scaled_dot_product_attention
    q, a = torch.randn(1, 1, 256, 64).bfloat16(), torch.ones(64, 64, dtype=torch.int8)
    with pytest.warns(match="MI200 runs on ROCm"):
        torch.testing.assert_close(
            torchext.flex_attention(q, q, q), sdpa(q, q, q), atol=0.02, rtol=0
        )

    def model(q, a):
        return sdpa(q, q, q), torch._int_mm(a, a.T)

    assert not {"flex_attn", "i8_dot"} & set(ops_of(rewritten(model, q, a, options={})))
    with pytest.raises(NotImplementedError, match=r"ext::i8_dot: .* ROCm"):
        torch.ops.ext.i8_dot(a, a)
