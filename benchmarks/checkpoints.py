"""Quantised models with random weights: `python benchmarks/checkpoints.py`."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import main, replayed, report
from torch import Tensor

import torchext

DEVICE = "cuda"
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
PROMPT_LENGTH, CACHE_LENGTH = 512, 1024


def _build(config: Any) -> Any:
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _decoding_step(model: Any, backend: str) -> Callable[[], Tensor]:
    """Returns a compiled step in a CUDA graph, which always makes the first new token."""
    cache = transformers.StaticCache(model.config, max_cache_len=CACHE_LENGTH)
    tokens = torch.randint(1000, (1, PROMPT_LENGTH + 1), device=DEVICE)
    model(tokens[:, :-1], past_key_values=cache, logits_to_keep=1)
    forward, last = torch.compile(model, backend=backend, dynamic=False), tokens[:, -1:]
    lengths = [layer.cumulative_length for layer in cache.layers]

    def step() -> Tensor:
        logits = forward(last, past_key_values=cache).logits
        torch._foreach_sub_(lengths, 1)
        return logits.argmax(-1)

    return replayed(step)


@torch.no_grad()
def decoding() -> None:
    """Tokens a second, at batch 1."""
    model = _build(transformers.LlamaConfig(**LLAMA_3_8B))
    quantised = torchext.quantize(copy.deepcopy(model), "int4", progress=False)
    steps = {
        "bf16": _decoding_step(model, "ext"),
        "bf16 under Inductor": _decoding_step(model, "inductor"),
        "int4": _decoding_step(quantised, "ext"),
    }
    report("Llama 3 8B", 1000, steps)


def _print_loading_peak(config: Any, format: str) -> None:
    model = _build(config)
    largest_layer = sum(each.nbytes for each in model.model.layers[0].parameters())
    with tempfile.TemporaryDirectory() as folder:
        torchext.quantize(model, format, progress=False).save_pretrained(folder)
        stored = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
        del model
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torchext.from_pretrained(transformers.AutoModelForCausalLM, folder, device_map=DEVICE)
        peak = torch.cuda.max_memory_allocated() - before
    sizes = {"checkpoint": stored, "a layer in 16 bits": largest_layer, "peak": peak}
    figures = "  ".join(f"{name} {size / 2**30:.2f} GiB" for name, size in sizes.items())
    print(f"{config.model_type}, {format}: {figures}  {peak / stored:.2f}x", flush=True)


def loading() -> None:
    sizes = {"num_hidden_layers": 4, "vocab_size": 8192}
    for format in ("fp8_block", "int4", "nvfp4"):
        _print_loading_peak(transformers.LlamaConfig(**LLAMA_3_8B | sizes), format)
        _print_loading_peak(transformers.Qwen3MoeConfig(**sizes), format)


if __name__ == "__main__":
    main([decoding, loading])
