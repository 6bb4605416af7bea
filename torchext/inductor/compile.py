"""The backend's entry point."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from torchext.inductor import decisions
from torchext.inductor.attention import swap_attention
from torchext.inductor.settings import split_options


def _invites_padding(swap: decisions.Swap) -> bool:
    """Whether a head of q, k or v is no multiple of 128 bytes.

    Inductor pads such a stride. PyTorch 2.11 can then make a view of the tensor before it settles
    the layout, and read the wrong elements, as it does with gpt-oss's keys.
    """
    sizes = [tensor.shape[2] * tensor.shape[3] * tensor.element_size() for tensor in swap.args[:3]]
    return any(isinstance(size, int) and size % 128 for size in sizes)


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
        # These are slow to import.
        from torch._functorch import config as autograd_config
        from torch._inductor import config
        from torch._inductor.compile_fx import compile_fx

        from torchext.inductor import direct_call
        from torchext.inductor.post_grad import PostGradPass

        direct_call.register()
        settings, inductor_config = split_options(mode, options or {})
        users = inductor_config.get("post_grad_custom_pre_pass", config.post_grad_custom_pre_pass)
        inductor_config["post_grad_custom_pre_pass"] = PostGradPass(settings, users)
        # A cached graph skips the pass, and a backward is otherwise compiled when it first runs.
        uncached = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
        is_heard = bool(decisions.listeners)
        inductor_config |= (
            {"fx_graph_cache": False, "fx_graph_remote_cache": False} if is_heard else {}
        )
        with decisions.unless_abandoned(), autograd_config.patch(uncached if is_heard else {}):
            if any(map(_invites_padding, swap_attention(module, settings))):
                inductor_config.setdefault("comprehensive_padding", False)
            return compile_fx(module, example_inputs, config_patches=inductor_config)  # type: ignore[return-value]

    def reset(self) -> None:
        """Called by `torch.compiler.reset`, which frees Inductor's CUDA graphs in the same way."""
        if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
            trees.reset_cudagraph_trees()


backend = _Backend()
