"""Turns terms into the programs of an op, and the nodes that they read into its arguments."""

import functools
from typing import Any

import torch
from torch import Tensor

from torchext.attention.mods.operations import OPERATIONS
from torchext.attention.mods.program import FLOATS, NARROWINGS, TYPE_OF_DTYPE
from torchext.attention.mods.proxies import Scalar
from torchext.attention.mods.recorder import Arguments, Recorder, Ref
from torchext.attention.traced import Mod
from torchext.inductor.attention.terms import BATCH, HEAD, KV, SCORE, Q, Term, number
from torchext.inductor.dynamo_graph import is_same
from torchext.inductor.rewrite import Rewrite

# These give one of their operands, or its negative, so 16 bits hold their results.
_EXACT = {"load", "constant", "where", "neg", "abs", "minimum", "maximum", "clamp", "relu"}


class GraphArguments(Arguments):
    def __init__(self, rewrite: Rewrite) -> None:
        super().__init__(rewrite.result.device)
        self.compute = rewrite.call  # type: ignore[method-assign]


def _table(rewrite: Rewrite, load: Term) -> tuple[Tensor, list[Term]]:
    """Captures a table. One with a value for each score gets contiguous keys, for speed."""
    node, version, *index = load.args
    table = rewrite.value(node)
    if not (Q in index and KV in index):
        return table, index
    order = sorted(range(table.ndim), key=lambda dim: index[dim] == KV)
    moved = [index[dim] for dim in order]
    if moved == index and is_same(table.stride(-1), 1):
        return table, index

    def copy() -> list[Tensor]:
        return [rewrite.method("contiguous", rewrite.method("permute", table, order))]

    return rewrite.shared((node, version, *order), copy)[0], moved


def as_mod(rewrite: Rewrite, term: Term) -> Mod:
    """Floats become part of the program, since the graph is compiled for their values anyway."""

    def mod(*inputs: Scalar) -> Scalar:
        recorder = inputs[0].recorder
        given = dict(zip((KV, Q, HEAD, BATCH, SCORE), inputs[::-1], strict=False))

        @functools.cache
        def record(x: Term) -> Ref:
            result = given[x].ref if x in given else _recorded(rewrite, recorder, x, record)
            result = recorder.cast(result, TYPE_OF_DTYPE[x.dtype])._replace(was_number=False)
            is_rounded = x.dtype in NARROWINGS and x.name not in _EXACT and not x.reads(SCORE)
            return recorder.arithmetic(NARROWINGS[x.dtype], result) if is_rounded else result

        return Scalar(recorder, record(term))

    return mod


def _recorded(rewrite: Rewrite, recorder: Recorder, term: Term, record: Any) -> Any:
    type_name = TYPE_OF_DTYPE[term.dtype]

    def operand(x: Any) -> Any:
        if type(x) is float and term.name != "pow":
            is_wide = any(each.dtype == torch.float64 for each in term.operands())
            return recorder.constant(x, "f64" if is_wide else "f32")._replace(was_number=True)
        return record(x) if isinstance(x, Term) else x

    if term.name == "constant":
        is_fixed = type_name in FLOATS or number(term) == 0
        return recorder.constant(number(term), type_name) if is_fixed else number(term)
    if term.name == "size":
        return rewrite.size(term.args[0])
    if term.name == "cast":
        return record(term.args[0])
    if term.name == "load":
        table, index = _table(rewrite, term)
        if table.device != rewrite.result.device:
            table = recorder.arguments.on_device(table, table.dtype)
        return recorder.load(table, [record(i) for i in index])
    args = [operand(x) for x in term.args]
    if term.name == "merged":
        outer, inner, size = args
        return recorder.arithmetic("add", recorder.arithmetic("mul", outer, size), inner)
    return OPERATIONS[term.name](recorder, *args, **{key: operand(x) for key, x in term.kwargs})
