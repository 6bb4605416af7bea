"""The pass that Inductor runs after autograd, when tensor subclasses have become plain nodes."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from torch import fx
from torch._inductor import custom_graph_pass

import torchext
from torchext.inductor.grouped import swap_grouped_products
from torchext.inductor.integer import swap_integer_products
from torchext.inductor.settings import Settings

# PyTorch 2.11 has no such kind of pass.
_ToldOfInference: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)


@functools.cache
def _source_digest() -> str:
    """Inductor's caches hold our swaps and our gradient formulas, and know nothing of our code."""
    paths = sorted(Path(torchext.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


class PostGradPass(_ToldOfInference or custom_graph_pass.CustomGraphPass):  # type: ignore[misc]
    """Runs the user's passes, which see the graph that they would without us, and then ours."""

    def __init__(self, settings: Settings, users: Any) -> None:
        self.settings = settings
        self.users = list(users) if isinstance(users, list | tuple) else [users] if users else []

    def __call__(self, graph: fx.Graph, **context: bool) -> None:
        for each in self.users:
            each(graph, **(context if context and isinstance(each, _ToldOfInference) else {}))
        swap_integer_products(graph, self.settings)
        swap_grouped_products(graph, self.settings)

    def uuid(self) -> Any:
        """None turns the caches off, as a user's pass that has no uuid would."""
        theirs = [each.uuid() if hasattr(each, "uuid") else None for each in self.users]
        return (_source_digest(), repr(self.settings), *theirs) if all(theirs) else None
