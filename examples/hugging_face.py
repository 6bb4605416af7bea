"""A padded batch through transformers, with the backend, and then with no compile at all."""

import torch
import transformers

import torchext

on_gpu = torch.cuda.is_available()
device = "cuda" if on_gpu else "cpu"
config = transformers.GptOssConfig(
    vocab_size=1000,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=4,
)
model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).to(device)
real = torch.arange(300, device=device) >= torch.tensor([[0], [100]], device=device)
inputs = {"input_ids": torch.randint_like(real, 1000, dtype=torch.long), "attention_mask": real}

with torch.no_grad():
    expected = model(**inputs).last_hidden_state
    # On a GPU, `torchext.explain(model, **inputs)` is enough.
    compiled = torch.compile(model, backend="ext", options={"ext.force": not on_gpu})
    report = torchext.explain(compiled, **inputs, use_cache=False)

    model.set_attn_implementation("ext")
    model.set_experts_implementation("ext")
    found = model(**inputs).last_hidden_state

difference = (found - expected).norm() / expected.norm()
print(f"Relative difference from eager, without compiling: {difference:.2g}")
assert difference < 0.03 and not report.declined
