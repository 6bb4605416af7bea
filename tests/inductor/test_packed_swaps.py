"""The backend swaps `varlen_attn`, and SDPA of jagged nested tensors."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nested._internal import sdpa as jagged_sdpa
from torch.nn.attention import SDPBackend
from torch.nn.attention.varlen import AuxRequest, varlen_attn

import torchext
from tests.attention.packing import Packed

OPTIONS = {"ext.force": True, "ext.strict": True}


def compiled(function, **keywords):
    return torch.compile(function, backend="ext", fullgraph=True, options=OPTIONS, **keywords)


@pytest.mark.only_on("reference", "sm90")
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (20, 7)], ids=str)
def test_varlen_attn(device, window, op_runs):
    attend = compiled(lambda *args: varlen_attn(*args, 200, 200, scale=0.1, window_size=window))
    for q_lengths, kv_lengths in (([40, 130], [40, 200]), ([5, 0, 90], [9, 3, 90])):
        packed = Packed(device, q_lengths, kv_lengths)
        sides = tuple(None if side < 0 else side for side in window)
        packed.assert_accurate(attend(*packed), window=sides, scale=0.1, gradients=True)
    assert len(op_runs) == 4


def test_varlen_attn_keeps_its_conventions_for_lse():
    packed = Packed("cpu", [4, 6], [0, 9], dim=16)
    _, lse = compiled(lambda *args: varlen_attn(*args, 9, 9, return_aux=AuxRequest(lse=True)))(
        *packed
    )
    _, ours = torchext.varlen_attention(*packed, return_lse=True)
    assert lse[:, :4].eq(math.inf).all() and torch.equal(lse[:, 4:], ours[4:].T)


@pytest.fixture
def jagged_flash():
    """PyTorch's route for a CPU reads the lengths, so Dynamo could not trace it."""
    choice = SDPBackend.FLASH_ATTENTION
    with mock.patch.object(jagged_sdpa, "_select_sdp_backend", return_value=choice):
        yield


def as_jagged(values, offsets):
    nested = torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=1, max_seqlen=200)
    return nested.transpose(1, 2)


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_sdpa(is_causal, jagged_flash, op_runs):
    @compiled
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal).transpose(1, 2) * 1

    for lengths in ([40, 130], [5, 1, 90]):
        packed = Packed("cpu", lengths, None if is_causal else lengths[::-1], dim=16)
        offsets = [packed.offsets[at].long() for at in (0, -1)]
        offsets = [offsets[0], *[offsets[0 if is_causal else 1]] * 2]
        out = attend(*map(as_jagged, packed.tensors, offsets))
        assert torch.equal(out.offsets(), offsets[0])
        packed.assert_accurate(out.values(), causal=is_causal, gradients=True)
    assert len(op_runs) == 4


def test_a_causal_mask_over_other_lengths_is_declined(jagged_flash):
    packed = Packed("cpu", [4, 6], [7, 6], dim=16)
    of_queries, of_keys = packed.offsets
    q, k, v = map(as_jagged, packed.tensors, (of_queries, of_keys, of_keys))
    attend = compiled(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True))
    attend(
        as_jagged(torch.randn_like(k.transpose(1, 2).values()).requires_grad_(), of_keys), k, v
    )  # whose graph must not serve the next call
    with pytest.raises(Exception, match="align a causal mask differently"):
        attend(q, k, v)
