"""`flex_attention` inside a function that Dynamo is tracing, for any backend.

Only Dynamo can turn a mod's globals and closures into graph inputs and guard them. So it is given
a subgraph that calls the mods on scalar tensors, between two markers. When a backend runs or
traces that subgraph, `_with_proxies` replays it with the tracer's proxies instead, and the
closing marker becomes `ext::flex_attn`.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from torchext.attention import fallback, op
from torchext.attention.args import Wanted
from torchext.attention.mods import tracing
from torchext.attention.mods.recorder import Arguments, UnsupportedModError
from torchext.attention.traced import Given, Mod, with_mods, with_programs, without_mods
from torchext.runtime.torch_private import allow_side_effects, dynamo_bypassing_wrapper


def _dispatch(args: Any, wanted: Wanted) -> Sequence[Tensor]:
    return op.op_for(args, wanted)(args)


@torch.compiler.allow_in_graph
def _open_mod(kind: str, q: Tensor) -> tuple[Tensor, ...]:
    indices = [torch.int64] * 4
    dtypes = [torch.float32, *indices] if kind == "score" else indices
    return tuple(torch.empty((), dtype=dtype, device=q.device) for dtype in dtypes)


@torch.compiler.allow_in_graph
def _attend(score: Any, mask: Any, wanted: Wanted, given: Given) -> Sequence[Tensor]:
    results = _dispatch(without_mods(given), wanted)
    if not (isinstance(score, Tensor) and score.requires_grad):
        return results
    # Dynamo can then tell that the results need gradients.
    return *(t + score.sum().to(t.dtype) for t in results[:2]), *results[2:]


@torch.compiler.allow_in_graph
def _getitem(tensor: Tensor, key: Any) -> Tensor:
    """Indexes for the shape and type alone. The real thing would read each scalar index's value."""
    keys = key if isinstance(key, tuple | list) else (key,)
    found = tensor[tuple(0 if isinstance(k, Tensor) and k.ndim == 0 else k for k in keys)]
    return found.clone() if any(isinstance(k, Tensor) for k in keys) else found


class _KeepIndexing(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_getitem if function is Tensor.__getitem__ else function)(*args, **(kwargs or {}))


def _run_the_op(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    tracers = {kind: tracing.Tracer(kind) for kind in ("score", "mask")}
    shared: list[Arguments] = []

    def execute(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node.target is _open_mod:
            kind, q = args
            shared[:] = shared or [Arguments(q.device)]
            return tracers[kind].begin(shared[0])
        if node.target is _getitem:
            return args[0][args[1]]
        if node.target is not _attend:
            return tracing.execute(node, args, kwargs)
        *mod_results, wanted, given = args
        score, mask = (
            "" if result is None else tracer.finish(result)
            for tracer, result in zip(tracers.values(), mod_results, strict=True)
        )
        read = shared[0] if shared else Arguments(given["q"].device)
        return _dispatch(with_programs(given, score, mask, read), wanted)

    return tracing.run_graph(module, inputs, execute)


def _nodes_of_mod(module: fx.GraphModule, kind: str) -> Iterator[fx.Node]:
    openings = module.graph.find_nodes(op="call_function", target=_open_mod)
    node = next(each for each in openings if each.args[0] == kind).next
    while node.target not in (_open_mod, _attend):
        yield node
        node = node.next


def _by_reference(
    given: Given, score_mod: Mod | None, mask_mod: Mod | None, wanted: Wanted, reason: str
) -> Sequence[Tensor]:
    """Gives the results that the op would."""
    if "page_table" in given:
        raise NotImplementedError(f"torchext.paged_attention: {reason}")
    out, lse, max_scores = fallback.to_reference(given, score_mod, mask_mod, reason)
    return (out, lse, max_scores) if wanted == "max_scores" else (out, lse)


def _run_the_reference(module: fx.GraphModule, inputs: Sequence[Any], reason: str) -> Any:
    (closing,) = module.graph.find_nodes(op="call_function", target=_attend)

    def as_function(kind: str, result: Any) -> Mod | None:
        def mod(*mod_inputs: Tensor) -> Any:
            values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))

            def value_of(node: fx.Node) -> Any:
                if node.target is _open_mod:
                    return mod_inputs
                if node not in values:
                    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
                    if node.target is _getitem:
                        values[node] = operator.getitem(*args)  # type: ignore[arg-type]
                    else:
                        values[node] = tracing.execute(node, args, kwargs)
                return values[node]

            for node in _nodes_of_mod(module, kind):  # in order, since some may work in place
                value_of(node)
            return value_of(result)

        return None if result is None else mod

    def execute(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node is not closing:
            return tracing.execute(node, args, kwargs)
        score_mod, mask_mod = map(as_function, ("score", "mask"), closing.args[:2])
        *_, wanted, given = args
        return _by_reference(given, score_mod, mask_mod, wanted, reason)

    return tracing.run_graph(module, inputs, execute)


def _with_proxies(module: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(module, fx.GraphModule):  # a mod broke the graph
        return module

    def run(*inputs: Any) -> Any:
        try:
            return _run_the_op(module, inputs)
        except UnsupportedModError as error:
            return _run_the_reference(module, inputs, error.summary)

    return run


def attend(
    given: Given, score_mod: Mod | None, mask_mod: Mod | None, wanted: Wanted
) -> Sequence[Tensor]:
    """Adds the call to Dynamo's graph. Returns out and lse, and max_scores if it is wanted."""
    q = given["q"]

    def call_mods() -> tuple[Any, Any]:
        with _KeepIndexing():
            score = None if score_mod is None else score_mod(*_open_mod("score", q))
            mask = None if mask_mod is None else mask_mod(*_open_mod("mask", q))
        return score, mask

    def subgraph() -> Sequence[Tensor]:
        if not torch.compiler.is_dynamo_compiling():
            try:
                return _dispatch(with_mods(given, score_mod, mask_mod), wanted)
            except UnsupportedModError as error:
                return _by_reference(given, score_mod, mask_mod, wanted, error.summary)
        # Dynamo takes entering a mode for a side effect, which a subgraph may not have.
        score, mask = allow_side_effects(call_mods)
        return _attend(score, mask, wanted, given)

    return dynamo_bypassing_wrapper(_with_proxies, subgraph)
