"""examples/continuous_batching.py with a pretrained model."""

import pytest
import torch
import transformers

from examples.continuous_batching import errors_of_logits
from tests import pretrained

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Water boils at", "A list of colours: " + "red, green, blue, " * 9 + "and", "Paris is"]


@pytest.mark.only_on("reference", "sm90")
@pytest.mark.one_in(2)
def test_the_logits_are_those_of_transformers(device):
    tokenizer = pretrained.load(transformers.AutoTokenizer, NAME)
    model = pretrained.load(transformers.AutoModelForCausalLM, NAME, dtype=torch.float32)
    del model.model.layers[6:]
    with torch.no_grad():
        errors = errors_of_logits(model.to(device, torch.float16), tokenizer(PROMPTS).input_ids)
    assert max(errors) < 5e-3
