"""One call of `ext::flex_attn`, without its data, and the checks that every device shares."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchext.attention.mods import program
from torchext.attention.mods.program import Program

LIST_NAMES = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


class Spec(NamedTuple):
    """A tensor without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool = True  # its address, to 16 bytes


def spec(tensor: Tensor) -> Spec:
    return Spec(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


class Problem(NamedTuple):
    q: Spec
    k: Spec
    v: Spec
    scale: float | None
    causal: bool
    score_program: str
    mask_program: str
    captures: tuple[Spec, ...]
    int_count: int
    float_count: int
    lists: tuple[Spec | None, ...]  # in the order of LIST_NAMES
    q_block: int
    kv_block: int

    @property
    def score(self) -> Program | None:
        return program.parse(self.score_program, "score")

    @property
    def mask(self) -> Program | None:
        return program.parse(self.mask_program, "mask")

    @property
    def has_lists(self) -> bool:
        return self.lists[0] is not None


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def default_scale(scale: float | None, dim: int) -> float:
    return dim**-0.5 if scale is None else scale


def has_heads_inside(tensor: Spec) -> bool:
    """Whether it is stored as [batch, length, heads, dim]."""
    return 0 < tensor.strides[1] < tensor.strides[2]


def output_strides(q: Spec, v_dim: int) -> tuple[int, ...]:
    """Dense, with heads inside positions if q has them so: callers then transpose for free."""
    _, heads, length, _ = q.shape
    if has_heads_inside(q):
        return length * heads * v_dim, v_dim, heads * v_dim, 1
    return heads * length * v_dim, length * v_dim, v_dim, 1


def _fail(problem: str, kind: type[Exception] = ValueError) -> Exception:
    return kind(f"ext::flex_attn: {problem}")


def _shape(tensor: Spec) -> list[int]:
    return list(tensor.shape)


def _check_operands(q: Spec, k: Spec, v: Spec) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if len(tensor.shape) != 4:
            raise _fail(f"{name} must be [batch, heads, length, dim], but is {_shape(tensor)}")
        if tensor.dtype != q.dtype or not tensor.dtype.is_floating_point:
            raise _fail(
                f"q, k and v must have one floating-point type, but have {q.dtype}, {k.dtype} "
                f"and {v.dtype}",
                TypeError,
            )
        if tensor.shape[0] != q.shape[0] and tensor.shape[0] != 1:
            raise _fail(f"{name} has batch {tensor.shape[0]}; it must be q's, {q.shape[0]}, or 1")
    if k.shape[1] != v.shape[1] or k.shape[2] != v.shape[2]:
        raise _fail(
            f"k and v must have the same heads and length, but are {_shape(k)} and {_shape(v)}"
        )
    if q.shape[3] != k.shape[3] or q.shape[3] == 0:
        raise _fail(
            f"q and k must have the same dim, above 0, but have {q.shape[3]} and {k.shape[3]}"
        )
    if q.shape[1] != k.shape[1] and (k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0):
        raise _fail(f"q's {q.shape[1]} heads must be a multiple of k's {k.shape[1]}")


def _check_slots(name: str, parsed: Program, problem: Problem) -> None:
    available = {
        "int": ("ints", problem.int_count),
        "float": ("floats", problem.float_count),
        "load": ("captures", len(problem.captures)),
    }
    for op in parsed.ops:
        if op.code not in available:
            continue
        argument, count = available[op.code]
        if op.slot >= count:
            raise _fail(f"{name} reads {argument}[{op.slot}], but {count} were given")
        if op.code != "load":
            continue
        table = problem.captures[op.slot]
        if len(table.shape) != len(op.operands) or program.TYPE_OF_DTYPE[table.dtype] != op.type:
            raise _fail(
                f"{name} reads captures[{op.slot}] as {op.type} with {len(op.operands)} indices, "
                f"but it is {table.dtype} of shape {_shape(table)}"
            )


def _check_mods(problem: Problem) -> None:
    has_scores = all(size != 0 for size in (*problem.q.shape[:3], problem.k.shape[2]))
    for slot, table in enumerate(problem.captures):
        if table.dtype not in program.TYPE_OF_DTYPE:
            accepted = ", ".join(map(str, program.TYPE_OF_DTYPE))
            raise _fail(f"captures[{slot}] is {table.dtype}; accepted are {accepted}", TypeError)
        if has_scores and any(size == 0 for size in table.shape):
            raise _fail(f"captures[{slot}] has shape {_shape(table)}, so it cannot be indexed")
    for name, parsed in (("score_program", problem.score), ("mask_program", problem.mask)):
        if parsed:
            _check_slots(name, parsed, problem)


def _check_list(names: Sequence[str], counts: Spec, indices: Spec, problem: Problem) -> None:
    batch, heads, q_len, _ = problem.q.shape
    rows = ceil_div(q_len, problem.q_block)
    for name, tensor, rank in zip(names, (counts, indices), (3, 4), strict=True):
        if tensor.dtype != torch.int32:
            raise _fail(f"{name} must be torch.int32, but is {tensor.dtype}", TypeError)
        shape = tensor.shape
        if (
            len(shape) != rank
            or (shape[0] != 1 and shape[0] != batch)
            or (shape[1] != 1 and shape[1] != heads)
            or shape[2] < rows
        ):
            raise _fail(
                f"{name} has shape {_shape(tensor)}, but {q_len} queries in blocks of "
                f"{problem.q_block} need [1 or {batch}, 1 or {heads}, {rows}"
                f"{', any' * (rank - 3)}]"
            )


def _check_lists(problem: Problem) -> None:
    given = [name for name, t in zip(LIST_NAMES, problem.lists, strict=True) if t is not None]
    if given not in ([], list(LIST_NAMES[:2]), list(LIST_NAMES)):
        raise _fail(f"give the first two of {LIST_NAMES}, or all, or none; got {given}")
    if problem.q_block < 1 or problem.kv_block < 1:
        raise _fail(
            f"block sizes must be positive, but are {problem.q_block} and {problem.kv_block}"
        )
    for first in (0, 2):
        counts, indices = problem.lists[first : first + 2]
        if counts is not None and indices is not None:
            _check_list(LIST_NAMES[first : first + 2], counts, indices, problem)


def check(problem: Problem) -> None:
    """Raises unless the call has a meaning. Sizes may be symbolic."""
    _check_operands(problem.q, problem.k, problem.v)
    others = [("k", problem.k), ("v", problem.v), *zip(LIST_NAMES, problem.lists, strict=True)]
    others += [(f"captures[{slot}]", table) for slot, table in enumerate(problem.captures)]
    for name, tensor in others:
        if tensor is not None and tensor.device != problem.q.device:
            raise _fail(f"{name} is on {tensor.device}, but q is on {problem.q.device}")
    _check_mods(problem)
    _check_lists(problem)
