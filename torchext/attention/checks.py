"""The checks of attention's arguments, which every device shares. Sizes may be symbolic."""

from collections.abc import Sequence

import torch

from torchext.attention.args import (
    FP8,
    LIST_NAMES,
    UNBOUNDED,
    AttentionArgs,
    BackwardArgs,
    forward_results,
)
from torchext.attention.mods import program
from torchext.attention.mods.program import Program
from torchext.runtime.checks import check_devices
from torchext.runtime.sizes import ceil_div
from torchext.runtime.tensor_meta import TensorMeta

_Args = AttentionArgs[TensorMeta]


def _fail(reason: str, kind: type[Exception] = ValueError) -> Exception:
    return kind(f"ext::flex_attn: {reason}")


def _shape(tensor: TensorMeta) -> list[int]:
    return list(tensor.shape)


def _check_operands(q: TensorMeta, k: TensorMeta, v: TensorMeta) -> None:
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


def _check_slots(name: str, parsed: Program, args: _Args) -> None:
    captures = args.captures or ()
    available = {
        "int": ("ints", len(args.ints or ())),
        "float": ("floats", len(args.floats or ())),
        "load": ("captures", len(captures)),
    }
    for op in parsed.ops:
        if op.code not in available:
            continue
        argument, count = available[op.code]
        if op.slot >= count:
            raise _fail(f"{name} reads {argument}[{op.slot}], but {count} were given")
        if op.code != "load":
            continue
        table = captures[op.slot]
        if len(table.shape) != len(op.operands) or program.TYPE_OF_DTYPE[table.dtype] != op.type:
            raise _fail(
                f"{name} reads captures[{op.slot}] as {op.type} with {len(op.operands)} indices, "
                f"but it is {table.dtype} of shape {_shape(table)}"
            )


def _check_mods(args: _Args) -> None:
    for slot, table in enumerate(args.captures or ()):
        if table.dtype not in program.TYPE_OF_DTYPE:
            accepted = ", ".join(map(str, program.TYPE_OF_DTYPE))
            raise _fail(f"captures[{slot}] is {table.dtype}; accepted are {accepted}", TypeError)
        if args.has_scores and any(size == 0 for size in table.shape):
            raise _fail(f"captures[{slot}] has shape {_shape(table)}, so it cannot be indexed")
    for name, parsed in (("score_program", args.score), ("mask_program", args.mask)):
        if parsed:
            _check_slots(name, parsed, args)


def _check_list(names: Sequence[str], counts: TensorMeta, indices: TensorMeta, args: _Args) -> None:
    batch, heads, q_len, _ = args.q.shape
    rows = ceil_div(q_len, args.q_block)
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
                f"{args.q_block} need [1 or {batch}, 1 or {heads}, {rows}"
                f"{', any' * (rank - 3)}]"
            )


def _check_lists(args: _Args) -> None:
    given = [name for name in LIST_NAMES if getattr(args, name)]
    if given not in ([], list(LIST_NAMES[:2]), list(LIST_NAMES)):
        raise _fail(f"give the first two of {LIST_NAMES}, or all, or none; got {given}")
    if args.q_block < 1 or args.kv_block < 1:
        raise _fail(f"block sizes must be positive, but are {args.q_block} and {args.kv_block}")
    for names, lists in zip((LIST_NAMES[:2], LIST_NAMES[2:]), args.block_lists(), strict=False):
        _check_list(names, *lists, args)


def _check_option(
    name: str, tensor: TensorMeta, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[torch.dtype]
) -> None:
    if not any(len(shape) == len(tensor.shape) and shape == tensor.shape for shape in shapes):
        accepted = " or ".join(str(list(shape)) for shape in shapes)
        raise _fail(f"{name} must have shape {accepted}, but has {_shape(tensor)}")
    if tensor.dtype not in dtypes:
        accepted = " or ".join(map(str, dtypes))
        raise _fail(f"{name} must be {accepted}, but is {tensor.dtype}", TypeError)


def _check_options(args: _Args) -> None:
    batch, heads = args.sequences, args.q.shape[1]
    for name, side in (("window_left", args.window_left), ("window_right", args.window_right)):
        if side < UNBOUNDED:
            raise _fail(f"{name} must be 0 or more, or {UNBOUNDED} for no bound, but is {side}")
    if args.bottom_right and args.window_left == UNBOUNDED and args.keys_ahead == UNBOUNDED:
        raise _fail("bottom_right aligns the causal mask, so it needs causal=True or a window")
    if not 0 <= args.dropout_p <= 1:
        raise _fail(f"dropout_p must be between 0 and 1, but is {args.dropout_p}")
    if args.dropout_p > 0 and args.seed is None:
        raise _fail("dropout_p needs a seed, such as torch.randint(2**62, (1,), device=q.device)")
    if args.dropout_p > 0 and args.q.dtype == FP8:
        raise _fail(f"dropout_p must be 0 for {FP8}, which has no gradients either")
    if args.seed:
        _check_option("seed", args.seed, [(1,)], [torch.int64])
    if args.kv_lengths:
        _check_option("kv_lengths", args.kv_lengths, [(batch,)], [torch.int32, torch.int64])
    if args.sinks:
        reals = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
        _check_option("sinks", args.sinks, [(heads,)], reals)
    for name in "qkv":
        if scale := getattr(args, f"{name}_scale"):
            if args.q.dtype != FP8:
                raise _fail(f"{name}_scale is for {FP8} inputs, but q is {args.q.dtype}")
            count = getattr(args, name).shape[1]
            _check_option(f"{name}_scale", scale, [(), (count,), (batch, count)], [torch.float32])


def _check_packing(args: _Args) -> None:
    if args.cu_seqlens_q is None:
        if args.cu_seqlens_k:
            raise _fail("cu_seqlens_k needs cu_seqlens_q")
        return
    shape = args.cu_seqlens_q.shape
    if len(shape) != 1 or shape[0] == 0:
        raise _fail(f"cu_seqlens_q must have shape [sequences + 1], but has {list(shape)}")
    for name, offsets in zip(("cu_seqlens_q", "cu_seqlens_k"), args.offsets(), strict=True):
        _check_option(name, offsets, [shape], [torch.int32, torch.int64])
    if args.q.shape[0] != 1:
        raise _fail(f"with cu_seqlens_q, q must have a batch of 1, but is {_shape(args.q)}")
    if not args.cu_seqlens_k and args.q.shape[2] != args.k.shape[2]:
        raise _fail(
            f"q has {args.q.shape[2]} tokens and k has {args.k.shape[2]}, so cu_seqlens_k is needed"
        )
    for name in ("kv_lengths", *LIST_NAMES):
        if getattr(args, name):
            raise _fail(f"{name} is for dense batches, and cannot be given with cu_seqlens_q")


def check_mods_and_options(args: _Args) -> None:
    _check_mods(args)
    _check_options(args)


def check_forward(args: _Args) -> None:
    """Raises unless the call has a meaning."""
    _check_operands(args.q, args.k, args.v)
    check_devices("flex_attn", args.tensors())
    _check_packing(args)
    _check_lists(args)
    check_mods_and_options(args)


def check_backward(args: BackwardArgs[TensorMeta]) -> None:
    """Raises unless the forward has a meaning, and the results given could be its own."""
    check_forward(args)
    if args.q.dtype == FP8:
        raise NotImplementedError("ext::flex_attn has no gradients for FP8 inputs")
    out, lse = forward_results(args, "lse")
    for name, wanted in (("d_out", out), ("d_lse", lse), ("out", out), ("lse", lse)):
        given = getattr(args, name)
        if given and (given.dtype != wanted.dtype or given.shape != wanted.shape):
            raise ValueError(
                f"ext::flex_attn_backward: {name} must be {wanted.dtype} of shape "
                f"{_shape(wanted)}, but is {given.dtype} of shape {_shape(given)}"
            )
    if args.deterministic and args.learned:
        raise NotImplementedError(
            "ext::flex_attn: the gradients of captured tensors are not deterministic"
        )
    tables = enumerate(args.captures or ())
    real = [slot for slot, table in tables if table.dtype.is_floating_point]
    if list(args.learned) != [slot for slot in real if slot in args.learned]:
        raise ValueError(
            f"ext::flex_attn_backward: learned must be some of the floating-point captures, "
            f"{real}, in order, but is {list(args.learned)}"
        )
