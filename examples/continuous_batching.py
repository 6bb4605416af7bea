"""Continuous batching for a transformers model: a page pool, chunked prefill, and a CUDA graph.

Every step has the same shapes, so on a GPU one graph serves every mix of prefills and decoding.
"""

import collections
from dataclasses import dataclass, field

import torch
import transformers
from torch import Tensor

import torchext

PAGE_SIZE, PAGES, MAX_PAGES = 16, 64, 16
MAX_TOKENS, MAX_SEQUENCES = 48, 4  # in one step


@dataclass
class Request:
    tokens: list[int]
    end: int  # its length once it has finished
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)  # from which each new token was chosen


class Engine:
    def __init__(self, model: transformers.PreTrainedModel) -> None:
        config, self.model = model.config, model
        shape = 2, PAGES, PAGE_SIZE, config.num_key_value_heads, config.head_dim
        self.caches = [next(model.parameters()).new_empty(shape) for _ in model.model.layers]
        self.free_pages = list(range(PAGES))
        shapes = dict.fromkeys(("tokens", "positions", "slots"), (MAX_TOKENS,))
        shapes |= {"lengths": (MAX_SEQUENCES,), "offsets": (MAX_SEQUENCES + 1,)}
        shapes |= {"table": (MAX_SEQUENCES, MAX_PAGES)}
        self.inputs = {
            name: torch.zeros(shape, dtype=torch.long, device=model.device)
            for name, shape in shapes.items()
        }
        self.graph: torch.cuda.CUDAGraph | None = None
        transformers.AttentionInterface.register("paged_example", self.attend)
        model.set_attn_implementation("paged_example")

    def attend(self, layer, q, k, v, mask, scaling, **unused) -> tuple[Tensor, None]:
        q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
        (k_cache, v_cache), step = self.caches[layer.layer_idx], self.inputs
        torchext.append_kv(k_cache, v_cache, k, v, step["slots"])
        out = torchext.paged_attention(
            q, k_cache, v_cache, step["table"], step["lengths"], step["offsets"], scale=scaling
        )
        return out[None], None

    def forward(self) -> Tensor:
        """Returns the logits of each sequence's last token."""
        step = self.inputs
        with torchext.shared_schedule():
            return self.model(
                step["tokens"][None],
                position_ids=step["positions"][None],
                logits_to_keep=(step["offsets"][1:] - 1).clamp(min=0),
                use_cache=False,
            ).logits[0]

    def run_step(self) -> Tensor:
        if self.model.device.type != "cuda":
            return self.forward()
        if self.graph is None:
            self.forward()  # compiles the kernels
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = self.forward()
        self.graph.replay()
        return self.logits

    def fill_inputs(self, running: list[Request]) -> None:
        """Gives each request as many of its tokens as the step has room for."""
        host = {
            name: torch.zeros(each.shape, dtype=torch.long) for name, each in self.inputs.items()
        }
        host["slots"] -= 1  # spare tokens are not written
        first = 0
        for row, request in enumerate(running):
            count = min(len(request.tokens) - request.cached, MAX_TOKENS - first)
            new, own = torch.arange(count) + request.cached, slice(first, first + count)
            pages = torch.tensor(request.pages)
            host["tokens"][own], host["positions"][own] = torch.tensor(request.tokens)[new], new
            host["slots"][own] = pages[new // PAGE_SIZE] * PAGE_SIZE + new % PAGE_SIZE
            host["table"][row, : len(pages)] = pages
            request.cached, first = request.cached + count, first + count
            host["lengths"][row], host["offsets"][row + 1 :] = request.cached, first
        for name, each in host.items():
            self.inputs[name].copy_(each)

    @torch.no_grad()
    def generate(self, requests: list[Request]) -> None:
        waiting, running = collections.deque(requests), []
        while waiting or running:
            while waiting and len(running) < MAX_SEQUENCES:
                needed = -(-waiting[0].end // PAGE_SIZE)
                if needed > MAX_PAGES:
                    raise ValueError(f"a request has more than {MAX_PAGES * PAGE_SIZE} tokens")
                if needed > len(self.free_pages):
                    break
                running.append(waiting.popleft())
                running[-1].pages = [self.free_pages.pop() for _ in range(needed)]
            running.sort(key=lambda each: len(each.tokens) - each.cached)  # decoding comes first
            self.fill_inputs(running)
            for request, logits in zip(running, self.run_step().float().cpu(), strict=False):
                if request.cached == len(request.tokens):
                    request.tokens.append(int(logits.argmax()))
                    request.logits.append(logits)
                if len(request.tokens) == request.end:
                    self.free_pages += request.pages
            running = [each for each in running if len(each.tokens) < each.end]


def errors_of_logits(model: transformers.PreTrainedModel, prompts: list[list[int]]) -> list[float]:
    """Generates, and compares each request's logits with those of the model's own attention."""
    requests = [Request(list(each), len(each) + 3 + i) for i, each in enumerate(prompts)]
    Engine(model).generate(requests)
    model.set_attn_implementation("sdpa")
    errors = []
    for request in requests:
        tokens = torch.tensor([request.tokens[:-1]], device=model.device)
        expected = model(tokens, logits_to_keep=len(request.logits)).logits[0].float().cpu()
        errors.append(((torch.stack(request.logits) - expected).norm() / expected.norm()).item())
    return errors


if __name__ == "__main__":
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    prompts = [torch.randint(1000, (length,)).tolist() for length in (100, 5, 30, 70, 1, 20)]
    worst = max(errors_of_logits(model, prompts))
    print(f"Relative difference from transformers' logits: {worst:.2g}")
    assert worst < 0.02
