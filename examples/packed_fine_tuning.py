"""Fine-tunes LoRA adapters over an int4 model, on documents that are packed into one row."""

import peft
import torch
import transformers

import torchext

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
config = transformers.Qwen3Config(
    vocab_size=100,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
)
model = transformers.AutoModelForCausalLM.from_config(
    config, dtype=torch.bfloat16, attn_implementation="ext"
).to(device)
# For a checkpoint that is quantised already, call `torchext.from_pretrained` instead.
torchext.quantize(model, "int4")
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj", "down_proj"]))

# The collator gives the documents' offsets, so that none sees another and nothing is padded.
collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
batch = collate([{"input_ids": list(range(first, first + n))} for first, n in ((0, 30), (50, 9))])
batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}

optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
losses = []
for _ in range(10):
    loss = model(**batch).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
assert losses[-1] < losses[0] - 0.3
