"""The pass that Inductor runs after autograd, when tensor subclasses have become plain nodes."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import fx

import torchext
from torchext.inductor import tuning
from torchext.inductor.fp8 import swap_fp8_gemms
from torchext.inductor.grouped import swap_grouped_gemms
from torchext.inductor.integer import swap_integer_gemms
from torchext.inductor.settings import Settings
from torchext.inductor.siblings import join_sibling_linears
from torchext.inductor.weight_only import swap_weight_only_linears
from torchext.runtime.device import Gpu
from torchext.runtime.torch_private import custom_graph_pass

# PyTorch 2.11 has no such kind of pass.
_ToldOfInference: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)


@functools.cache
def _source_digest() -> str:
    """Hashes our code for Inductor's caches, which hold our swaps and gradient formulas."""
    paths = sorted(Path(torchext.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


class PostGradPass(_ToldOfInference or custom_graph_pass.CustomGraphPass):  # type: ignore[misc]
    """Runs the user's passes, which see the graph that they would without us, and then ours."""

    def __init__(self, settings: Settings, users: Any, gpus: Iterable[Gpu] = ()) -> None:
        self.settings = settings
        self.speedups = [tuning.read(gpu) for gpu in gpus]  # on which the swaps depend
        self.users = list(users) if isinstance(users, list | tuple) else [users] if users else []

    def __call__(self, graph: fx.Graph, **context: bool) -> None:
        for each in self.users:
            each(graph, **(context if context and isinstance(each, _ToldOfInference) else {}))
        swap_integer_gemms(graph, self.settings)
        swap_weight_only_linears(graph, self.settings)
        swap_fp8_gemms(graph, self.settings)
        swap_grouped_gemms(graph, self.settings)
        join_sibling_linears(graph)

    def uuid(self) -> Any:
        """Keys Inductor's caches. None turns them off, as a user's pass without a uuid would."""
        theirs = [each.uuid() if hasattr(each, "uuid") else None for each in self.users]
        return (
            (_source_digest(), repr((self.settings, self.speedups)), *theirs)
            if all(theirs)
            else None
        )
