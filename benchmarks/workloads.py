"""Work in which PyTorch's own attention is at its best: `python benchmarks/workloads.py`.

Weights are random. `vision` needs timm, and `lora` peft.
"""

import functools
from collections.abc import Callable
from typing import Any

import by_hand  # noqa: F401
import torch
import torch.nn.functional as F
import transformers
from harness import Calls, check, main
from models import compare
from packed import random_lengths
from torch import Tensor, nn

ON_GPU: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16}
QWEN3_SIZES = {  # Qwen3-0.6B's
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


class Attention(nn.Module):
    def __init__(self, width: int, kv_width: int, is_causal: bool = False) -> None:
        super().__init__()
        self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, kv_width, bias=False) for _ in range(2))
        self.options = {"is_causal": is_causal, "enable_gqa": kv_width != width}

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        projected = self.q(x), self.k(context), self.v(context)
        heads = (each.unflatten(2, (-1, 128)).transpose(1, 2) for each in projected)
        out = F.scaled_dot_product_attention(*heads, **self.options)
        return self.out(out.transpose(1, 2).flatten(2))


class LlamaBlock(nn.Module):
    """Of Llama 3 8B's size, without its rotary embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(4096) for _ in range(2))
        self.attention = Attention(4096, 1024, is_causal=True)
        self.gate, self.up = (nn.Linear(4096, 14336, bias=False) for _ in range(2))
        self.down = nn.Linear(14336, 4096, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(normed := self.norms[0](x), normed)
        return x + self.down(F.silu(self.gate(normed := self.norms[1](x))) * self.up(normed))


class VideoBlock(nn.Module):
    """A diffusion transformer's, of Wan 1.3B's size, which attends to itself and to a prompt."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(1536) for _ in range(3))
        self.own, self.cross = Attention(1536, 1536), Attention(1536, 1536)
        self.mlp = nn.Sequential(nn.Linear(1536, 8960), nn.GELU("tanh"), nn.Linear(8960, 1536))

    def forward(self, x: Tensor, prompt: Tensor) -> Tensor:
        x = x + self.own(normed := self.norms[0](x), normed)
        x = x + self.cross(self.norms[1](x), prompt)
        return x + self.mlp(self.norms[2](x))


def _compare_checked(label: str, calls: Calls) -> None:
    check(label, calls["ext"](), next(iter(calls.values()))(), tolerance=0.03)
    compare(label, calls)


def compare_backends(label: str, model: nn.Module, *shapes: tuple[int, ...], trains: bool) -> None:
    torch.compiler.reset()
    model = model.to(**ON_GPU).train(trains)
    inputs = [torch.randn(shape, **ON_GPU) for shape in shapes]

    @torch.set_grad_enabled(trains)
    def step(run: Callable[..., Tensor]) -> Tensor:
        out = run(*inputs)
        if trains:
            out.backward(out.detach())
            model.zero_grad()
        return out.detach()

    runs = {"eager": model} | {b: torch.compile(model, backend=b) for b in ("inductor", "ext")}
    _compare_checked(label, {name: functools.partial(step, run) for name, run in runs.items()})


def llama_block() -> None:
    for shape in ((2, 8192, 4096), (8, 2048, 4096)):
        compare_backends(f"{shape[0]} x {shape[1]}", LlamaBlock(), shape, trains=True)


def video() -> None:
    compare_backends("DiT block", VideoBlock(), (1, 32760, 1536), (1, 512, 1536), trains=False)


def vision() -> None:
    from timm.models import VisionTransformer, VisionTransformerSAM

    compare_backends("ViT-B", VisionTransformer(depth=2), (256, 3, 224, 224), trains=True)
    sam = VisionTransformerSAM(depth=2, global_attn_indexes=(1,), use_rel_pos=True, num_classes=0)
    compare_backends("SAM ViT-B", sam, (4, 3, 1024, 1024), trains=False)


def _qwen3(attention: str, **sizes: int) -> Any:
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**QWEN3_SIZES, **sizes)
    with torch.device(ON_GPU["device"]):
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, dtype=ON_GPU["dtype"]
        )


def lora() -> None:
    """Packed documents, without compiling."""
    import peft

    documents = [torch.randint(1000, (length,)).tolist() for length in random_lengths(32, 512)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": each} for each in documents])
    batch = {n: x.to(ON_GPU["device"]) if torch.is_tensor(x) else x for n, x in batch.items()}

    def training_step(attention: str) -> Callable[[], Tensor]:
        adapters = peft.LoraConfig(r=16, target_modules="all-linear")
        model = peft.get_peft_model(
            _qwen3(attention, num_hidden_layers=4, vocab_size=1000), adapters
        )

        def step() -> Tensor:
            result = model(**batch, use_cache=False)
            result.loss.backward()
            model.zero_grad()
            return result.logits.detach()

        return step

    _compare_checked("LoRA", {n: training_step(n) for n in ("sdpa", "packed_varlen", "ext")})


def generate() -> None:
    """28 layers, without compiling."""
    models = {name: _qwen3(name, num_hidden_layers=28).eval() for name in ("sdpa", "ext")}
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    for shape in ((1, 512), (16, 1024)):
        prompts = torch.randint(1, 1000, shape, device=ON_GPU["device"])
        calls = {n: functools.partial(m.generate, prompts, **options) for n, m in models.items()}
        compare(f"{shape[0]} x {shape[1]}", calls, rounds=21)


if __name__ == "__main__":
    main([llama_block, video, vision, lora, generate])
