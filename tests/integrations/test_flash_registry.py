"""`activate_flash_attention_impl("ext")`. Without a GPU, its functions take the CPU's key."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nested._internal import sdpa as jagged_sdpa
from torch.nn import attention
from torch.nn.attention.varlen import varlen_attn

from tests.attention.accuracy import assert_accurate, causal, random_qkv, trainable
from tests.attention.packing import Packed, offsets_of
from tests.integrations import flash_definition
from torchext.integrations import flash_registry

aten = torch.ops.aten
pytestmark = pytest.mark.only_on("reference", "sm90")


@pytest.fixture
def activated(device):
    activation = flash_registry.Activation(device.upper())
    yield device
    activation.remove()


def test_activating_and_restoring():
    def is_overridden():
        return "flash_registry" in torch._C._dispatch_dump("aten::_flash_attention_forward")

    attention.activate_flash_attention_impl("ext")
    try:
        assert is_overridden() and not torch.backends.cuda.cudnn_sdp_enabled()
    finally:
        attention.restore_flash_attention_impl()
    assert not is_overridden() and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("is_bshd", [False, True])
def test_sdpa(activated, is_bshd, op_runs):
    tensors = trainable([t if is_bshd else t.contiguous() for t in random_qkv(activated, 150)])
    if activated == "cuda":
        out = F.scaled_dot_product_attention(*tensors, is_causal=True, scale=0.2)
    else:
        out, *_ = aten._scaled_dot_product_flash_attention(*tensors, is_causal=True, scale=0.2)
    assert out.stride() == tensors[0].stride()
    assert_accurate(out, *tensors, mask_mod=causal, scale=0.2, gradients=True)
    assert len(op_runs) == 2


@pytest.mark.parametrize("window", [(-1, 0), (20, 7)], ids=str)
def test_varlen_attn(activated, window):
    packed = Packed(activated, [40, 130], [40, 200])
    out = varlen_attn(*packed, 130, 200, window_size=window)
    sides = tuple(None if side < 0 else side for side in window)
    packed.assert_accurate(out, window=sides, gradients=True)


def test_jagged_tensors(activated):
    packed = Packed(activated, [40, 130])
    offsets = packed.offsets[0].long()
    nested = [torch.nested.nested_tensor_from_jagged(t, offsets) for t in packed.tensors]
    flash = attention.SDPBackend.FLASH_ATTENTION
    with mock.patch.object(jagged_sdpa, "_select_sdp_backend", return_value=flash):
        out = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in nested), is_causal=True)
    packed.assert_accurate(out.transpose(1, 2).values(), causal=True, gradients=True)


def test_dropout_has_one_mask_forward_and_backward(activated):
    q, k, _ = random_qkv(activated, 128, dim=128, batch=1, heads=1)
    v = torch.eye(128).to(k)[None, None].requires_grad_()
    out, *_ = aten._scaled_dot_product_flash_attention(q * 0, k, v, dropout_p=0.5)
    assert 0.4 < out.eq(0).float().mean() < 0.6
    assert torch.equal(torch.autograd.grad(out, v, v.detach())[0], out.mT)


@torch.no_grad()
def test_only_the_used_keys_count(activated):
    packed = Packed(activated, [1, 20], [50, 70], dtype=torch.float16)
    (q, k, v), used = packed.tensors, offsets_of([30], first=10, device=activated)
    out, *_ = aten._flash_attention_forward(*packed, 20, 70, 0.0, True, False, seqused_k=used)
    for queries, keys in ((slice(0, 1), slice(0, 10)), (slice(1, 21), slice(50, 90))):
        exact, _ = flash_definition.attend(q[queries], k[keys], v[keys], causal=True)
        flash_definition.assert_close(out[queries], exact)
