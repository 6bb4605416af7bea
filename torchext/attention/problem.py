"""One call of `ext::flex_attn`, without its data, and the checks that every device shares."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchext.attention.mods import program
from torchext.attention.mods.program import Program
from torchext.runtime.specs import Spec, ceil_div

LIST_NAMES = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
EXTRA_NAMES = ("seed", "kv_lengths", "sinks", "q_scale", "k_scale", "v_scale")
FP8 = torch.float8_e4m3fn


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
    bottom_right: bool
    dropout_p: float
    seed: Spec | None
    kv_lengths: Spec | None
    sinks: Spec | None
    q_scale: Spec | None
    k_scale: Spec | None
    v_scale: Spec | None

    def inputs(self) -> dict[str, Spec | None]:
        """Every tensor argument, by name."""
        return {
            **{name: getattr(self, name) for name in "qkv"},
            **dict(zip(LIST_NAMES, self.lists, strict=True)),
            **{name: getattr(self, name) for name in EXTRA_NAMES},
            **{f"captures[{slot}]": table for slot, table in enumerate(self.captures)},
        }

    @property
    def score(self) -> Program | None:
        return program.parse(self.score_program, "score")

    @property
    def mask(self) -> Program | None:
        return program.parse(self.mask_program, "mask")


def default_scale(scale: float | None, dim: int) -> float:
    return dim**-0.5 if scale is None else scale


def has_heads_inside(tensor: Spec) -> bool:
    """Whether it is stored as [batch, length, heads, dim]."""
    return 0 < tensor.strides[1] < tensor.strides[2]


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


def _check_extra(
    name: str, tensor: Spec, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[torch.dtype]
) -> None:
    if not any(len(shape) == len(tensor.shape) and shape == tensor.shape for shape in shapes):
        accepted = " or ".join(str(list(shape)) for shape in shapes)
        raise _fail(f"{name} must have shape {accepted}, but has {_shape(tensor)}")
    if tensor.dtype not in dtypes:
        accepted = " or ".join(map(str, dtypes))
        raise _fail(f"{name} must be {accepted}, but is {tensor.dtype}", TypeError)


def _check_extras(problem: Problem) -> None:
    batch, heads = problem.q.shape[:2]
    if problem.bottom_right and not problem.causal:
        raise _fail("bottom_right aligns the causal mask, so it needs causal=True")
    if not 0 <= problem.dropout_p <= 1:
        raise _fail(f"dropout_p must be between 0 and 1, but is {problem.dropout_p}")
    if problem.dropout_p > 0 and problem.seed is None:
        raise _fail("dropout_p needs a seed, such as torch.randint(2**62, (1,), device=q.device)")
    if problem.dropout_p > 0 and problem.q.dtype == FP8:
        raise _fail(f"dropout_p must be 0 for {FP8}, which has no gradients either")
    if problem.seed:
        _check_extra("seed", problem.seed, [(1,)], [torch.int64])
    if problem.kv_lengths:
        _check_extra("kv_lengths", problem.kv_lengths, [(batch,)], [torch.int32, torch.int64])
    if problem.sinks:
        reals = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
        _check_extra("sinks", problem.sinks, [(heads,)], reals)
    for name in "qkv":
        if scale := getattr(problem, f"{name}_scale"):
            if problem.q.dtype != FP8:
                raise _fail(f"{name}_scale is for {FP8} inputs, but q is {problem.q.dtype}")
            count = getattr(problem, name).shape[1]
            _check_extra(f"{name}_scale", scale, [(), (count,), (batch, count)], [torch.float32])


def check(problem: Problem) -> None:
    """Raises unless the call has a meaning. Sizes may be symbolic."""
    _check_operands(problem.q, problem.k, problem.v)
    for name, tensor in problem.inputs().items():
        if tensor is not None and tensor.device != problem.q.device:
            raise _fail(f"{name} is on {tensor.device}, but q is on {problem.q.device}")
    _check_mods(problem)
    _check_lists(problem)
    _check_extras(problem)
