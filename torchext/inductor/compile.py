"""The backend's entry point."""

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from torchext.inductor import decisions
from torchext.inductor.attention import swap_attention
from torchext.inductor.dynamo_graph import hint
from torchext.inductor.experts import swap_expert_layers
from torchext.inductor.settings import Settings, split_options
from torchext.runtime import device as devices
from torchext.runtime import torch_private

_OUTLASTS_AN_ALLOCATION = 8 * 2**20  # bytes, which a GPU takes some microseconds to pass over
# Inductor's entry point calls itself, and so would come back to a patch of ours.
is_swapping = contextvars.ContextVar("is_swapping", default=False)


def _invites_padding(swap: decisions.Swap) -> bool:
    """Whether a head of q, k or v is no multiple of 128 bytes.

    Inductor pads such a stride. PyTorch 2.11 can then make a view of the tensor before it settles
    the layout, and read the wrong elements, as it does with gpt-oss's keys.
    """
    sizes = [tensor.shape[2] * tensor.shape[3] * tensor.element_size() for tensor in swap.args[:3]]
    return any(isinstance(size, int) and size % 128 for size in sizes)


def _is_large_inference(swap: decisions.Swap) -> bool:
    """Whether memory counts for more than the host's time.

    Inductor saves an allocation by holding a dead buffer for the next layer. It does so up to an
    estimate of the peak that is too high, which can use up all that a swap saves.
    """
    q = swap.args[0]
    size = math.prod(map(hint, q.shape)) * q.element_size()
    return not swap.trains and size >= _OUTLASTS_AN_ALLOCATION


def _inductor_defaults(swaps: Sequence[decisions.Swap]) -> dict[str, bool]:
    defaults = {}
    if any(map(_invites_padding, swaps)):
        defaults["comprehensive_padding"] = False
    if swaps and all(map(_is_large_inference, swaps)):
        defaults["allow_buffer_reuse"] = False
    return defaults


def _gpus_of(inputs: Sequence[Any]) -> list[devices.Gpu]:
    places = dict.fromkeys(each.device for each in inputs if isinstance(each, Tensor))
    return [gpu for place in places if (gpu := devices.gpu_of(place))]


def compile_with_swaps(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    settings: Settings,
    inductor_config: dict[str, Any],
    inductor: Callable[..., Any],
) -> Callable[..., Any]:
    # These import Inductor, which is slow.
    from torchext.inductor.direct_call import calling_attention_directly
    from torchext.inductor.post_grad import PostGradPass

    config, autograd_config = torch_private.inductor_config, torch_private.aot_autograd_config
    users = inductor_config.get("post_grad_custom_pre_pass", config.post_grad_custom_pre_pass)
    ours = PostGradPass(settings, users, _gpus_of(example_inputs))
    inductor_config = inductor_config | {"post_grad_custom_pre_pass": ours}
    # A cached graph skips the pass, and a backward is otherwise compiled when it first runs.
    uncached = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
    is_heard = bool(decisions.listeners)
    if is_heard:
        inductor_config |= {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    outer = is_swapping.set(True)
    try:
        with (
            decisions.unless_abandoned(),
            autograd_config.patch(uncached if is_heard else {}),
            calling_attention_directly(),
        ):
            swap_expert_layers(module, settings)
            inductor_config = _inductor_defaults(swap_attention(module, settings)) | inductor_config
            return inductor(module, example_inputs, config_patches=inductor_config)
    finally:
        is_swapping.reset(outer)


class _Backend:
    __name__ = "ext"

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        settings, inductor_config = split_options(mode, options or {})
        inductor = torch_private.compile_fx_module.compile_fx
        return compile_with_swaps(module, example_inputs, settings, inductor_config, inductor)

    def reset(self) -> None:
        """Frees Inductor's CUDA graphs, as `torch.compiler.reset` does for Inductor itself."""
        torch_private.reset_cuda_graph_trees()


backend = _Backend()
