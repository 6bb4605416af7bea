"""Q, K and V of pretrained GPT-2 on English text, whose scores are far from normal.

For a GPU machine without a network, capture them elsewhere with
`python -m tests.attention.test_real_activations FILE`, and set TORCHEXT_TEST_GPT2 to the file.
"""

import os
import sys
from pydoc_data.topics import topics

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from tests import pretrained
from tests.attention.accuracy import assert_accurate, causal

LAYERS = (0, 4, 7, 11)


def capture():
    from transformers import AutoModel, AutoTokenizer

    name = "openai-community/gpt2"
    model, captured = pretrained.load(AutoModel, name).eval(), []
    for layer in LAYERS:
        projection = model.h[layer].attn.c_attn
        projection.register_forward_hook(lambda module, inputs, qkv: captured.append(qkv.half()))
    text = " ".join(topics["execmodel"].split())
    with torch.no_grad():
        model(pretrained.load(AutoTokenizer, name)(text, return_tensors="pt").input_ids[:, :1024])
    return captured


@pytest.fixture(scope="module")
def activations():
    saved = os.environ.get("TORCHEXT_TEST_GPT2")
    return torch.load(saved) if saved else capture()


def test_gpt2(activations, kernel_device, dtype, op_runs):
    mask = create_block_mask(causal, None, None, 1024, 1024, kernel_device)
    for qkv in activations:
        tensors = qkv.to(kernel_device, dtype).view(1, 1024, 3, 12, 64).permute(2, 0, 3, 1, 4)
        if kernel_device == "cpu":
            tensors = tensors[:, :, ::5]  # of the heads
        assert_accurate(torch.ops.ext.flex_attn(*tensors, causal=True), *tensors, mask_mod=causal)
        out = torchext.flex_attention(*tensors, block_mask=mask)
        assert_accurate(out, *tensors, mask_mod=causal)
    assert len(op_runs) == 2 * len(LAYERS)


if __name__ == "__main__":
    torch.save(capture(), sys.argv[1])
