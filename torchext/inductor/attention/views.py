"""Where an element of a view lies in its source."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torchext.inductor.attention.terms import (
    KV,
    ZERO,
    Q,
    Term,
    integer,
    interned,
    is_never_negative,
    make,
)
from torchext.inductor.dynamo_graph import argument, example, hint, is_same, name_of, source_of

Index = tuple[Term, ...]
RESHAPES = {"view", "reshape", "unsqueeze", "squeeze", "flatten", "unflatten", "unsafe_view"}
RESHAPES |= {"view_as", "reshape_as"}
EXPANSIONS = {"expand", "expand_as", "broadcast_to"}
COPIES = {"contiguous", "clone"}
CASTS = {"to", "type", "type_as", "to_copy", "float", "half", "bfloat16", "double"}
CASTS |= {"bool", "byte", "char", "short", "int", "long"}


def _arithmetic(name: str, a: Term, b: Term) -> Term:
    return make(name, torch.int64, a, b)


def broadcast(index: Index, shape: Sequence[Any]) -> Index:
    last = index[len(index) - len(shape) :]
    return tuple(ZERO if is_same(n, 1) else i for i, n in zip(last, shape, strict=True))


def permutation(node: Any) -> list[int] | None:
    """Returns the source of each dimension of a transposed tensor, or None for other nodes."""
    name = name_of(node)
    if name not in ("t", "T", "mT", "transpose", "swapaxes", "swapdims", "permute"):
        return None
    order = list(range(example(node).ndim))
    if name == "permute":
        dims = argument(node, 1, "dims")
        return [dim % len(order) for dim in (dims if isinstance(dims, Sequence) else node.args[1:])]
    if name in ("t", "T") or not order:
        return order[::-1]
    a, b = argument(node, 1, "dim0", "axis0"), argument(node, 2, "dim1", "axis1")
    a, b = (-2, -1) if name == "mT" else (a, b)
    order[a], order[b] = order[b], order[a]
    return order


def _split(flat: Term, size: Term) -> tuple[Term, Term]:
    """Returns the quotient and the remainder."""
    if flat.name == "merged" and flat.args[2] == size:
        return flat.args[:2]  # type: ignore[return-value]
    return _arithmetic("floordiv", flat, size), _arithmetic("mod", flat, size)


def _merged(outer: Term, inner: Term, size: Term) -> Term:
    if outer.name == "floordiv" and (outer, inner) == _split(outer.args[0], size):
        return outer.args[0]
    return interned("merged", torch.int64, outer, inner, size)


def reshaped(index: Index, shape: Sequence[Any], source_shape: Sequence[Any]) -> Index | None:
    """Maps an index through a reshape; None if queries or keys share a dimension with others."""
    given = [(i, n) for i, n in zip(index, shape, strict=True) if not is_same(n, 1)]
    wanted = [dim for dim, n in enumerate(source_shape) if not is_same(n, 1)]
    found = [ZERO] * len(source_shape)
    while given and wanted:
        (flat, count), dims = given.pop(0), [wanted.pop(0)]
        source_count, is_regrouped = source_shape[dims[0]], False
        while not is_same(count, source_count):
            is_regrouped = True
            if hint(count) < hint(source_count) and given:
                inner, size = given.pop(0)
                flat, count = _merged(flat, inner, integer(size)), count * size
            elif hint(count) > hint(source_count) and wanted:
                dims.append(wanted.pop(0))
                source_count = source_count * source_shape[dims[-1]]
            else:
                return None
        if is_regrouped and flat.reads(Q, KV):
            return None
        for dim in dims[:0:-1]:
            flat, found[dim] = _split(flat, integer(source_shape[dim]))
        found[dims[0]] = flat
    return None if given or wanted else tuple(found)


def spelled_out(key: Any, rank: int) -> list[Any] | None:
    """Returns a subscript's entries, without an ellipsis and with one for every dimension."""
    keys = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(k, bool | Sequence) for k in keys):
        return None
    rest = [slice(None)] * (rank - sum(k is not None and k is not ... for k in keys))
    at = next((at for at, k in enumerate(keys) if k is ...), len(keys))
    return [*keys[:at], *rest, *keys[at + 1 :]]


def _sliced(index: Index, key: Any, source_shape: Sequence[Any]) -> Index | None:
    keys, given, found = spelled_out(key, len(source_shape)), iter(index), list[Term]()
    for k in keys or ():
        if k is None:
            next(given)
            continue
        start, step = map(example, (k.start or 0, k.step or 1) if type(k) is slice else (k, 0))
        if not all(isinstance(n, int | torch.SymInt) for n in (start, step)):
            return None
        first = integer(start)
        if isinstance(start, int) and start < 0 and isinstance(source_shape[len(found)], int):
            first = integer(max(start + source_shape[len(found)], 0))
        if not is_never_negative(first):
            return None
        steps = _arithmetic("mul", next(given), integer(step)) if type(k) is slice else ZERO
        found.append(_arithmetic("add", steps, first))
    return None if keys is None else tuple(found)


def in_source(node: fx.Node, index: Index) -> Index | None:
    """Maps an index to the first argument; None unless the node only moves or repeats elements."""
    name, value, source = name_of(node), example(node), example(source_of(node))
    if not isinstance(source, torch.Tensor) or source.dtype != value.dtype:
        return None
    if (order := permutation(node)) is not None:
        return tuple(index[order.index(dim)] for dim in range(len(order)))
    if name in EXPANSIONS or name in COPIES:
        return broadcast(index, source.shape)
    if name == "repeat" and value.ndim >= source.ndim:
        sizes = zip(source.shape[::-1], value.shape[::-1], strict=False)
        only_broadcasts = all(is_same(a, 1) or is_same(a, b) for a, b in sizes)
        return broadcast(index, source.shape) if only_broadcasts else None
    if name in RESHAPES:
        return reshaped(index, value.shape, source.shape)
    return _sliced(index, node.args[1], source.shape) if name == "getitem" else None
