import types

import pytest
import torch

from torchext.runtime import device


def described(monkeypatch, capability, chosen):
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
        ((10, 0), "sm100", "sm80", "sm_100a"),
        ((10, 3), "", "sm80", "sm_103a"),
        ((10, 0), "sm80", "sm80", "sm_100"),
        ((12, 0), "", "sm80", "sm_120"),
        ((7, 5), "", None, "sm_75"),
    ],
)
def test_which_kernels_a_gpu_runs(monkeypatch, capability, chosen, kernels, target):
    gpu = described(monkeypatch, capability, chosen)
    assert (gpu.architecture, gpu.target) == (kernels, target)


@pytest.mark.parametrize("chosen", ["sm90", "ampere"])
def test_kernels_that_it_cannot_run_are_refused(monkeypatch, chosen):
    with pytest.raises(ValueError, match=f"TORCHEXT_ARCH is '{chosen}'.* This GPU"):
        described(monkeypatch, (8, 0), chosen)
