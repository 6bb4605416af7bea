"""SmolLM2-135M's perplexity in each format, and that of its dequantised twin. Needs no GPU."""

import copy
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchext
from torchext.quant.standard import FORMS

NAME, WINDOWS, LENGTH = "HuggingFaceTB/SmolLM2-135M", 4, 1024


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    original = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).to(device)
    text = " ".join(topics["specialnames"].split())  # from Python's language reference
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    windows = tokens[:, : WINDOWS * LENGTH].view(WINDOWS, 1, LENGTH).to(device)

    def perplexity(model: torch.nn.Module) -> float:
        return torch.stack([model(each, labels=each).loss for each in windows]).mean().exp().item()

    print(f"bf16: {perplexity(original):.2f}")
    for format in FORMS:
        model, twin = copy.deepcopy(original), copy.deepcopy(original)
        for name, layer in torchext.quantize(model, format, progress=False).named_modules():
            if isinstance(layer, torchext.QuantizedLinear):
                twin.get_parameter(f"{name}.weight").copy_(layer.dequantize())
        print(f"{format}: {perplexity(model):.2f}, and its twin {perplexity(twin):.2f}", flush=True)


if __name__ == "__main__":
    main()
