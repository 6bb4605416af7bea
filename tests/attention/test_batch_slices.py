"""The backward of a batch that shares its keys, where each entry has a dK and a dV of its own."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from tests.attention.accuracy import deterministic, random_qkv, trainable
from torchext.attention import batch_slices, dropout
from torchext.runtime import driver

BATCH, KEYS = 5, 150


def gradients_and_largest_buffer(tensors, learned, **options):
    torch.manual_seed(1)
    out, lse = torchext.flex_attention(*tensors, return_lse=True, **options)
    with mock.patch.object(driver, "empty", wraps=driver.empty) as empty:
        found = torch.autograd.grad(out.square().sum() + lse.sum(), [*tensors, *learned])
    shapes = [call.args[0] for call in empty.call_args_list]
    return found, max(shape[0] for shape in shapes if shape[2:3] == (KEYS,))


@pytest.mark.parametrize("shared", ["kv", "v"])
def test_slices_give_the_gradients_of_the_whole_batch(kernel_device, shared, monkeypatch):
    q, k, v = random_qkv(kernel_device, 40, KEYS, 64, batch=BATCH, heads=2)
    tensors = trainable([q, k[:1] if "k" in shared else k, v[:1]])
    sinks, slopes = (torch.randn(n).to(kernel_device).requires_grad_() for n in (2, BATCH))
    learned = [sinks] if shared == "kv" else [sinks, slopes]  # a table's is never deterministic
    slopes = slopes.detach() if shared == "kv" else slopes

    def mask_mod(b, h, q, kv):
        return kv >= 30 * b

    options = {
        "score_mod": lambda s, b, h, q, kv: s + slopes[b] * (kv - q) / 99,
        "block_mask": create_block_mask(mask_mod, BATCH, None, 40, KEYS, kernel_device),
        "kv_lengths": torch.tensor([150, 40, 99, 140, 130], device=kernel_device),
        "sinks": sinks,
        "dropout_p": 0.3,
    }
    with deterministic() if shared == "kv" else contextlib.nullcontext():
        whole, entries = gradients_and_largest_buffer(tensors, learned, **options)
        assert entries == BATCH
        monkeypatch.setattr(batch_slices, "SLICE_BYTES", 4 * k[0].nbytes)
        sliced, entries = gradients_and_largest_buffer(tensors, learned, **options)
        assert entries == 2
    for found, expected in zip(sliced, whole, strict=True):
        assert (found - expected).norm() < 2**-8 * expected.norm()


def test_a_later_seed_continues_the_masks():
    at = dict(
        zip(
            ("batch", "head", "q", "kv"),
            torch.meshgrid(*map(torch.arange, (5, 3, 9, 9)), indexing="ij"),
            strict=True,
        )
    )
    for seed in torch.randint(2**62, (20, 1)):
        later = dropout.seed_of_later_heads(seed, 2 * 3)
        assert torch.equal(
            dropout.factors(later, 0.5, 3, at)[:3], dropout.factors(seed, 0.5, 3, at)[2:]
        )
