"""Runs the attention swaps without Inductor, whose compiling would take most of a test's time."""

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._pytree import tree_leaves

from torchext.attention.args import AttentionArgs
from torchext.inductor.attention import swap_attention
from torchext.inductor.dynamo_graph import example, walk
from torchext.inductor.experts import swap_expert_layers
from torchext.inductor.settings import Settings


class Swapped:
    """A compiled function that keeps its graphs."""

    def __init__(self, function, strict=True, functional=False, **arguments):
        self.graphs = []

        def backend(module, example_inputs):
            settings = Settings(force=True, strict=strict)
            swap_expert_layers(module, settings)
            swap_attention(module, settings)
            for graph in {site.node.graph for site in walk(module, {})}:
                graph.lint()
            self.graphs.append(module)
            return aot_eager(module, example_inputs) if functional else module

        self.run = torch.compile(function, backend=backend, **{"fullgraph": True} | arguments)

    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)

    def nodes(self, op):
        sites = (site for graph in self.graphs for site in walk(graph, {}))
        return [site.node for site in sites if site.node.target is op.default]

    def calls(self):
        nodes = self.nodes(torch.ops.ext.flex_attn)
        return [AttentionArgs(*torch.fx.node.map_arg(node.args, example)) for node in nodes]

    def dense_captures(self):
        """Those with a value for each score."""
        return [
            table
            for call in self.calls()
            for table in call.captures or ()
            if call.q.shape[2] in table.shape[:-1] and call.k.shape[2] == table.shape[-1]
        ]


def with_gradients(function, *args, leaves=None, **kwargs):
    """The results, and then the gradients for a fixed random loss."""
    leaves = leaves or [x for x in args if getattr(x, "requires_grad", False)]
    results = [x for x in tree_leaves(function(*args, **kwargs)) if isinstance(x, torch.Tensor)]
    generator = torch.Generator().manual_seed(1)
    loss = sum((x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in results)
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True) if leaves else ()
    return [*(x.detach() for x in results), *gradients]


def assert_same_meaning(swapped, function, *args):
    """In fp32, where only the order of the sums differs."""
    found, expected = (with_gradients(each, *args) for each in (swapped, function))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5, equal_nan=True)
