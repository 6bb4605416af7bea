"""Compares a quantised model with its dequantised twin."""

import torch

import torchext
from tests.checkpoints.writers import BF16, CausalLM
from torchext import QuantizedExperts, QuantizedLinear

TOKENS = torch.arange(1, 13)[None] * 7 % 96


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.float()


def load(folder, **options):
    model, report = torchext.from_pretrained(
        CausalLM, folder, dtype=BF16, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def dequantized_weights(model):
    """By the names that an unquantised model has, each as [..., N, K]."""
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear):
            yield f"{name}.weight", module.dequantize()
        elif isinstance(module, QuantizedExperts):
            for weight_name, weight in zip(module.weight_names, module.dequantize(), strict=True):
                yield (
                    f"{name}.{weight_name}",
                    weight.mT if "gpt_oss" in str(type(model)) else weight,
                )


def assert_matches(model, twin):
    """The twin's weights are rounded to bf16, and some writers round the scales as well."""
    weights = dict(dequantized_weights(model))
    assert weights
    for name, weight in weights.items():
        torch.testing.assert_close(weight, twin.get_parameter(name).float(), rtol=2**-7, atol=0)
    expected = logits(twin)
    assert (logits(model) - expected).norm() < 0.02 * expected.norm()


def assert_survives_saving(model, folder):
    model.save_pretrained(folder)
    again = load(folder, device_map=model.device)
    state, state_again = model.state_dict(), again.state_dict()
    assert list(state) == list(state_again)
    for key, tensor in state.items():
        assert torch.equal(
            tensor.flatten().view(torch.uint8), state_again[key].flatten().view(torch.uint8)
        ), key
    assert torch.equal(logits(model), logits(again))
