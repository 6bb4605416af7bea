"""`torchext.patch_inductor`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torchext.inductor.compile import compile_with_swaps, is_swapping
from torchext.inductor.settings import Settings, split_options
from torchext.runtime import torch_private


def _is_dynamos(module: Any) -> bool:
    """AOTInductor's graphs are exported, and hold what the user chose to export."""
    nodes = module.graph.nodes if isinstance(module, fx.GraphModule) else ()
    return any("example_value" in node.meta for node in nodes)


class InductorPatch:
    """It is in force from its creation until `remove`, or until the end of a `with` block."""

    def __init__(self, settings: Settings) -> None:
        module = torch_private.compile_fx_module
        self._original = original = module.compile_fx
        self._is_active = True

        @functools.wraps(original)
        def compile_fx(graph: Any, inputs: Sequence[Any], *args: Any, **keywords: Any) -> Any:
            if not self._is_active or is_swapping.get() or args or not _is_dynamos(graph):
                return original(graph, inputs, *args, **keywords)
            inductor_config = keywords.pop("config_patches", None) or {}
            inductor = functools.partial(original, **keywords)
            return compile_with_swaps(graph, inputs, settings, inductor_config, inductor)

        module.compile_fx = self._patched = compile_fx
        torch.compiler.reset()  # Dynamo would go on running what it compiled before

    def remove(self) -> None:
        if not self._is_active:
            return
        self._is_active = False
        if torch_private.compile_fx_module.compile_fx is self._patched:  # or a later one calls it
            torch_private.compile_fx_module.compile_fx = self._original
        torch.compiler.reset()

    def __enter__(self) -> "InductorPatch":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def patch_inductor(options: dict[str, Any] | None = None) -> InductorPatch:
    """Has `backend="inductor"` make the swaps of `backend="ext"`, for tools that take no other.

    Patching and removing both call `torch.compiler.reset()`.

    Args:
        options: Those of the backend that start with "ext.".

    Returns:
        A handle with `remove()`, which is also a context manager.
    """
    settings, others = split_options(None, options or {})
    if others:
        raise ValueError(f"patch_inductor takes only torchext's options, but got {list(others)}")
    return InductorPatch(settings)
