"""How each op divides its work when it is given DTensors."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Shard

from torchext.attention.args import AttentionArgs, BackwardArgs
from torchext.attention.mods import compose
from torchext.gemm.grouped_args import QuantizedGemmArgs, RaggedMatmulArgs, RaggedOuterArgs
from torchext.gemm.integer_args import IntegerArgs
from torchext.integrations.ring_attention import can_run
from torchext.integrations.ring_op import run_in_ring
from torchext.integrations.sharding import Labels, Ranges, Rule, declared_labels, run_on_shards
from torchext.quant.args import SwizzleArgs
from torchext.quant.groups import group_bounds
from torchext.quant.swizzle import TILE_BYTES, TILE_ROWS
from torchext.runtime import torch_private
from torchext.runtime.op import OPS, Op


def _ranks_along(tensor: Tensor, dim: int) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in sizes if placement.is_shard(dim))


def _shares_experts_evenly(tensor: Tensor) -> bool:
    return len(tensor) % _ranks_along(tensor, 0) == 0


def _first_index(ranges: Ranges, label: Hashable) -> int:
    return ranges[label].start if label in ranges else 0


def _ring(args: AttentionArgs[Tensor]) -> ProcessGroup | None:
    """Returns the ranks that split the sequence, if one dimension of the mesh does."""
    tensors: list[Any] = [each for each in (args.q, args.k, args.v) if isinstance(each, DTensor)]
    dims = {at for each in tensors for at, p in enumerate(each.placements) if p == Shard(2)}
    if len(dims) != 1 or 1 in (args.q.shape[2], args.k.shape[2]) or not can_run(args):
        return None
    mesh, dim = tensors[0].device_mesh, dims.pop()
    if not isinstance(args.q, DTensor) or args.q.placements[dim] != Shard(2):
        return None
    return mesh.get_group(dim)


def _attention(args: AttentionArgs[Tensor]) -> Rule:
    heads, kv_heads, ring = args.q.shape[1], args.k.shape[1], _ring(args)

    def run(op: Op[Any], local: AttentionArgs[Tensor], ranges: Ranges) -> Sequence[Tensor]:
        batch, head = _first_index(ranges, "b"), _first_index(ranges, "h")
        local = compose.shifted(local, {"batch": batch, "head": head})
        if local.seed is not None:  # or else all shards would drop the same probabilities
            local = local.replace(seed=local.seed + (batch * heads + head))
        if ring is None:
            return op(local)
        return run_in_ring(op, local, ring, q_len=args.q.shape[2], kv_len=args.k.shape[2])

    inputs = declared_labels(args, first="qkv")
    inputs |= dict.fromkeys(["q", "k", "v", "out", "d_out"], "bhs.")
    inputs |= dict.fromkeys(["lse", "d_lse"], "bhs")
    outputs: list[Labels] = ["bhs.", "bhs", "bhs"]
    if isinstance(args, BackwardArgs):
        outputs = [inputs[name.partition("[")[0]] for name in args.differentiated()]
    ranks = max(_ranks_along(each, 1) for each in (args.q, args.k, args.v))
    # A rank needs the keys of all its heads.
    can_split_heads = heads % ranks == 0 and (kv_heads == 1 or kv_heads % ranks == 0)
    splittable = ("" if args.is_packed else "b") + ("h" if can_split_heads else "")
    return Rule(inputs, outputs, splittable=splittable + ("s" if ring else ""), run=run)


def _adding_once(op: Op[Any], local: Any, ranges: Ranges) -> Sequence[Tensor]:
    """Runs a GEMM. Where K is split, only one of the summed results may have the added terms."""
    if _first_index(ranges, "k"):
        added = local.tensors().keys() & {"acc", "bias", "b_sums"}
        local = local.replace(**{name: torch.zeros_like(getattr(local, name)) for name in added})
    return op(local)


def _integer_gemm(args: IntegerArgs[Tensor]) -> Rule:
    batch_dims = max(args.a.ndim, args.b.ndim) - 2
    absent = [label for label, operand in (("m", args.a), ("n", args.b)) if operand.ndim == 1]
    result = [label for label in (*range(batch_dims), "m", "n") if label not in absent]
    inputs: dict[str, Labels] = {
        name: [label for label in labels if label not in absent]
        for name, labels in declared_labels(args, leading_dims=batch_dims).items()
    }
    return Rule(inputs, [result], splittable=[*result, "k"], run=_adding_once)


def _by_leading_dimensions(args: Any) -> Rule:
    """Splits quantising and the like. A swizzle leaves only the experts to be split."""
    tensors = args.tensors()
    first = next(iter(tensors.values()))
    has_swizzle = vars(args).get("swizzle") or vars(args).get("swizzled")
    if not (has_swizzle or isinstance(args, SwizzleArgs) or "offs" in tensors):
        leading = range(first.ndim - 1)
        inputs = declared_labels(args, leading_dims=len(leading))
        return Rule(inputs, [[*leading, "."]] * 2, splittable=leading)
    stack = 0 if "offs" in tensors else first.ndim - 2
    is_stacked = all(each.shape[:stack] == first.shape[:stack] for each in tensors.values())
    labels = [*range(stack), ...]
    return Rule(dict.fromkeys(tensors, labels), [labels] * 2, range(stack if is_stacked else 0))


def _rolled(x: Tensor, dim: int, first: Tensor) -> Tensor:
    """Rolls x so that it starts at an index that is on the device."""
    order = (torch.arange(x.shape[dim], device=x.device) + first) % max(x.shape[dim], 1)
    is_byte = x.dtype.itemsize == 1  # few operations take the MX types
    return (x.view(torch.uint8) if is_byte else x).index_select(dim, order).view(x.dtype)


def _own_groups(offs: Tensor, rows: int, experts: range) -> tuple[Tensor, Tensor, Tensor]:
    """Returns their first row, their offsets from there, and the rows of scale tiles before."""
    starts, ends = group_bounds(offs, rows)
    before = (ends - starts)[: experts.start]
    offs = ends[experts.start : experts.stop] - before.sum()
    return before.sum(), offs.int(), ((before + TILE_ROWS - 1) // TILE_ROWS).sum()


def _on_own_experts(x_name: str) -> Callable[[Op[Any], Any, Ranges], Sequence[Tensor]]:
    """Makes the way to run an M-grouped GEMM: a rank gives its experts' rows, and else zeros."""

    def run(op: Op[Any], local: Any, ranges: Ranges) -> Sequence[Tensor]:
        if "e" not in ranges:
            return _adding_once(op, local, ranges)
        x = getattr(local, x_name)
        first, offs, tile_rows = _own_groups(local.offs, len(x), ranges["e"])
        changes = {"offs": offs, x_name: _rolled(x, 0, first)}
        if (scale := getattr(local, "x_scale", None)) is not None:
            first_byte = tile_rows * local.x_scale_tiles() * TILE_BYTES
            changes["x_scale"] = _rolled(scale.flatten(), 0, first_byte).view_as(scale)
        (out,) = _adding_once(op, local.replace(**changes), ranges)
        return [_rolled(out, 0, -first)]

    return run


def _ragged_matmul(args: RaggedMatmulArgs[Tensor]) -> Rule:
    has_stacked_scales = args.w_scale is None or len(args.w_scale) == len(args.w)
    splittable = ["e"] if _shares_experts_evenly(args.w) and has_stacked_scales else []
    if not args.w_format and args.x_scale is None and args.swiglu is None:
        splittable += ["k", "n"]
    return Rule(declared_labels(args, first=["w"]), [".n"], splittable, _on_own_experts("x"))


def _k_grouped(args: Any) -> Rule:
    """Splits by expert if `offs` is split."""
    offs = args.offs
    every_offset = offs.full_tensor() if isinstance(offs, DTensor) else offs

    def run(op: Op[Any], local: Any, ranges: Ranges) -> Sequence[Tensor]:
        if "e" not in ranges:
            return op(local)
        first, own_offs, _ = _own_groups(every_offset, len(local.b), ranges["e"])
        a, b = _rolled(local.a.T, 0, first).T, _rolled(local.b, 0, first)
        return op(local.replace(a=a, b=b, offs=own_offs))

    splittable = "mne" if _shares_experts_evenly(offs) else "mn"
    is_scaled = args.tensors().keys() & {"a_scale", "b_scale"}
    inputs = declared_labels(RaggedOuterArgs(args.a, args.b, offs), first=["offs"])
    return Rule(inputs, ["emn"], "" if is_scaled else splittable, run)


def _quantized_gemm(args: QuantizedGemmArgs[Tensor]) -> Rule:
    if args.is_k_grouped:
        return _k_grouped(args)
    splittable = "e" if _shares_experts_evenly(args.b) else ""
    return Rule(declared_labels(args, first=["b"]), [".n"], splittable, _on_own_experts("a"))


def _handler(op: Op[Any], rule: Callable[[Any], Rule], _: Any, values: Any, keywords: Any) -> Any:
    args = op.args(*values, **keywords)
    for name, tensor in args.tensors().items():
        if tensor.requires_grad and not isinstance(tensor, DTensor) and rule is not _attention:
            raise TypeError(f"ext::{op.name}: {name} needs a gradient, so it must be a DTensor too")
    results = run_on_shards(op, args, rule(args))
    if isinstance(args, BackwardArgs):  # the gradient of a plain tensor is plain too
        pairs = zip(results, args.differentiated().values(), strict=True)
        return [each if isinstance(of, DTensor) else each.full_tensor() for each, of in pairs]
    return op.pack(results)


_RULES: dict[Callable[[Any], Rule], list[str]] = {
    _attention: ["flex_attn", "flex_attn_with_max", "flex_attn_backward"],
    _integer_gemm: ["i8_dot", "i8_scaled_dot", "int_dot"],
    _by_leading_dimensions: [
        "i8_quantize",
        "mx_quantize",
        "mx_dequantize",
        "swizzle_scales",
        "mx_round_columns",
    ],
    _ragged_matmul: ["ragged_matmul"],
    _k_grouped: ["ragged_outer"],
    _quantized_gemm: ["mx_quantized_product"],
}
# `register_sharding` cannot change an argument, such as a program or the offsets.
torch_private.dtensor_handlers.update(
    (OPS[name].overload, functools.partial(_handler, OPS[name], rule))
    for rule, names in _RULES.items()
    for name in names
)
