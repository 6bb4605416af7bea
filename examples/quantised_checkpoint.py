"""Loads a quantised checkpoint and generates: `python quantised_checkpoint.py [name or folder]`.

Without one, it writes a small int4 checkpoint of random weights first.
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import torchext

device = "cuda" if torch.cuda.is_available() else "cpu"


def write_small_checkpoint(folder: str) -> str:
    config = LlamaConfig(
        vocab_size=100,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torchext.quantize(model, "int4")
    model.save_pretrained(folder)
    return folder


with tempfile.TemporaryDirectory() as folder:
    checkpoint = sys.argv[1] if len(sys.argv) > 1 else write_small_checkpoint(folder)
    # The checkpoint's config names its format. The other arguments are transformers' own.
    model = torchext.from_pretrained(
        AutoModelForCausalLM, checkpoint, attn_implementation="ext"
    ).to(device)

layers = [each for each in model.modules() if isinstance(each, torchext.QuantizedLinear)]
print(f"{len(layers)} linear layers stay quantised, in {model.get_memory_footprint():,} bytes")
prompt = torch.tensor([[1, 5, 9]], device=device)
print(model.generate(prompt, max_new_tokens=8, pad_token_id=0).tolist())
