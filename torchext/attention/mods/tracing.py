"""Turns a mod, as a Python function or as a graph that Dynamo made of one, into a program."""

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from torchext.attention.mods import mutation
from torchext.attention.mods.program import INPUTS, excess_cost, serialize
from torchext.attention.mods.proxies import Scalar, single_value
from torchext.attention.mods.recorder import Arguments, Prefix, Recorder, UnsupportedModError

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/")
_CHANGE_NOTHING = (("score", "f32"), ("const", "bool", True))


class Tracer:
    """Traces mods of one kind, "score" or "mask", one at a time."""

    __slots__ = ("inputs", "kind", "recorder", "result_type", "start", "starts")

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.result_type = "bool" if kind == "mask" else "f32"
        self.recorder = Recorder(keeps_doubles=kind == "mask")
        rows = [row for row in INPUTS.items() if kind == "score" or row[0] != "score"]
        self.inputs = tuple(Scalar(self.recorder, self.recorder.emit(*row)) for row in rows)
        self.start = self.recorder.prefix
        self.starts: dict[tuple[int, int], Prefix] = {}

    def begin(self, arguments: Arguments) -> tuple[Scalar, ...]:
        """Returns the proxies to call the mod with."""
        # A shortcut has its numbers' slots built in, and those follow the other mod's numbers.
        taken = len(arguments.ints), len(arguments.floats)
        start = self.starts.get(taken)
        if start is None:
            start = self.starts[taken] = Prefix(self.start.parent, self.start.row)
        self.recorder.prefix, self.recorder.arguments = start, arguments
        return self.inputs

    def finish(self, returned: Any) -> str:
        recorder = self.recorder
        if type(returned) is Scalar and returned.ref.type == self.result_type:
            result = returned.position
        else:
            value = single_value(recorder, returned)
            if self.kind == "mask" and recorder.common_type(value, value) != "bool":
                raise UnsupportedModError("a boolean must be returned")
            result = recorder.cast(value, self.result_type).position
        del recorder.arguments  # which would keep the captured tensors alive
        if recorder.aliases or recorder.undoing:
            mutation.restore(recorder)
        text = recorder.prefix.texts.get(result)
        if text is None:
            rows = recorder.prefix.rows()
            if excess := excess_cost(rows):
                raise UnsupportedModError(excess)
            text = "" if rows[result] in _CHANGE_NOTHING else serialize(rows, result)
            recorder.prefix.texts[result] = text
        return text


# A thread takes one for as long as it traces.
_idle_tracers: dict[str, list[Tracer]] = {"score": [], "mask": []}


def _users_line(error: Exception, mod: Callable[..., Any]) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_LIBRARIES):
            return f'File "{frame.filename}", line {frame.lineno}: {frame.line}'
    code = getattr(mod, "__code__", None)
    return f'File "{code.co_filename}", line {code.co_firstlineno}' if code else ""


def trace(mod: Callable[..., Any] | None, kind: str, arguments: Arguments) -> str:
    """Returns the mod's program, and adds the tensors and numbers that it uses to `arguments`."""
    if mod is None:
        return ""
    idle = _idle_tracers[kind]
    try:
        tracer = idle.pop()
    except IndexError:
        tracer = Tracer(kind)
    try:
        text = tracer.finish(mod(*tracer.begin(arguments)))
    except UnsupportedModError as error:
        line = error.line or _users_line(error, mod)
        raise UnsupportedModError(f"in a {kind}_mod, {error.problem}", line) from None
    idle.append(tracer)
    return text


def source_line(node: fx.Node) -> str:
    """Returns the innermost line of the user's code that made a node."""
    lines = [line.strip() for line in (node.stack_trace or "").splitlines()]
    for place, text in reversed(list(zip(lines, [*lines[1:], ""], strict=False))):
        if place.startswith('File "') and not place[6:].startswith(_LIBRARIES):
            return f"{place.rpartition(', in ')[0]}: {text}"
    return ""


def execute(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    if not callable(node.target):
        raise UnsupportedModError(f"`{node.target}`, a nested graph or a module, is not supported")
    return node.target(*args, **kwargs)


def run_graph(module: fx.GraphModule, inputs: Sequence[Any], execute: Callable[..., Any]) -> Any:
    """Runs a graph node by node, so that an error can name the user's line."""
    *nodes, output = module.graph.nodes
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in nodes:
        if node not in values:
            args = fx.map_arg(node.args, values.__getitem__)
            try:
                values[node] = execute(node, args, fx.map_arg(node.kwargs, values.__getitem__))
            except UnsupportedModError as error:
                raise UnsupportedModError(error.problem, error.line or source_line(node)) from None
    return fx.map_arg(output.args[0], values.__getitem__)
