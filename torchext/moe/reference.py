"""The ops around an expert layer's GEMMs in plain PyTorch. None reads a tensor on the host."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext.gemm.grouped_args import RaggedMatmulArgs
from torchext.gemm.reference import ragged_matmul
from torchext.moe.args import (
    ActivateArgs,
    ActivateBackwardArgs,
    ActivatedMatmulBackwardArgs,
    CombineArgs,
    DispatchArgs,
    ForwardArgs,
    GatherArgs,
    GatheredProductArgs,
)
from torchext.quant.args import QuantizeArgs
from torchext.runtime.op import OPS


def gather(args: GatherArgs[Tensor]) -> list[Tensor]:
    return [args.x.index_select(0, args.choice_of // max(args.top_k, 1))]


def dispatch(args: DispatchArgs[Tensor]) -> list[Tensor]:
    ids, experts = args.expert_ids.long(), args.experts
    has_expert = (ids >= 0) & (ids < experts)
    keys, choice_of = ids.where(has_expert, experts).flatten().sort(stable=True)
    each_expert = torch.arange(experts, device=ids.device)
    offs = torch.searchsorted(keys, each_expert, right=True, out_int32=True)
    row_of = choice_of.argsort().view(ids.shape).where(has_expert, -1).int().contiguous()
    rows = gather(GatherArgs(args.x, choice_of if args.gathers else choice_of[:0], ids.shape[1]))
    return [*rows, offs, row_of, choice_of.int()]


def combine(args: CombineArgs[Tensor]) -> list[Tensor]:
    exists = (args.row_of >= 0) & (args.row_of < len(args.rows))
    terms = args.rows[args.row_of.where(exists, 0)].float()
    if args.weights is not None:
        terms = terms * args.weights.float()[..., None]
    return [terms.where(exists[..., None], 0).sum(1).to(args.rows.dtype)]


def _with_slope(function: str, x: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    ones = torch.ones_like(x)
    if function == "silu":
        return x * torch.sigmoid(alpha * x), torch.ops.aten.silu_backward(ones, alpha * x)
    if function == "relu2":
        return x.relu().square(), 2 * x.relu()
    form = "tanh" if function == "gelu_tanh" else "none"
    return F.gelu(x, approximate=form), torch.ops.aten.gelu_backward(ones, x, approximate=form)


def activation_and_slopes(args: ActivateArgs[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the results in fp32, and each one's slope by its inputs, laid out as those are."""
    (alpha, limit, up_offset), inputs = args.constants, args.inputs.float()
    pair_dim, pairs = (2, (args.width, 2)) if args.layout == "interleaved" else (1, (2, args.width))
    gate, up = (
        (inputs, None) if args.layout == "ungated" else inputs.unflatten(1, pairs).unbind(pair_dim)
    )
    value, slope = _with_slope(args.function, gate.clamp(max=limit), alpha)
    slope = slope.masked_fill(gate > limit, 0)
    if up is None:
        return value, slope
    factor = up.clamp(-limit, limit) + up_offset
    slopes = slope * factor, value.masked_fill(up.abs() > limit, 0)
    return value * factor, torch.stack(slopes, pair_dim).flatten(1)


def activate(args: ActivateArgs[Tensor]) -> list[Tensor]:
    return [activation_and_slopes(args)[0].to(args.inputs.dtype).contiguous()]


def activate_backward(args: ActivateBackwardArgs[Tensor]) -> list[Tensor]:
    (results, slopes), d_results = activation_and_slopes(args), args.d_results.float()
    weights = args.weights.float().flatten()[args.choice_of, None]
    d_weights = results.new_zeros(math.prod(args.weights.shape))
    d_weights[args.choice_of] = (d_results * results).sum(1)
    if args.layout == "interleaved":
        d_results = d_results.repeat_interleave(2, 1)
    elif args.layout == "split":
        d_results = d_results.repeat(1, 2)
    rounded = (
        t.to(args.inputs.dtype).contiguous()
        for t in (weights * d_results * slopes, weights * results)
    )
    return [*rounded, d_weights.view(args.weights.shape)]


# These two make an op of others, which they run by name.
Run = Callable[[str, Any], Sequence[Tensor]]


def by_reference(op: str, args: Any) -> Sequence[Tensor]:
    return OPS[op].reference(args)


def forward(args: ForwardArgs[Tensor], run: Run = by_reference) -> list[Tensor]:
    def multiply(gemm: RaggedMatmulArgs[Tensor]) -> Tensor:
        if args.fast:
            x, scales = run("mx_quantize", QuantizeArgs(gemm.x, "mxfp8", swizzle=True, offs=offs))
            gemm = gemm.replace(x=x, x_scale=scales, out_dtype=args.x.dtype, fast=True)
        return run("ragged_matmul", gemm)[0]

    rows, offs, row_of, choice_of = run("moe_dispatch", args.dispatch())
    inputs = multiply(args.first_gemm(rows, offs, args.has_swiglu_epilogue))
    inner = inputs if args.has_swiglu_epilogue else run("moe_activate", args.activation(inputs))[0]
    results = multiply(args.second_gemm(inner, offs))
    (out,) = run("moe_combine", CombineArgs(results, row_of, args.expert_weights))
    kept = inputs if args.keeps_inputs else inputs.new_empty(0, args.gate_up.shape[1])
    return [out, kept, offs, row_of, choice_of]


def gathered_product(
    args: GatheredProductArgs[Tensor], run: Run = by_reference
) -> Sequence[Tensor]:
    return run("mx_quantized_product", args.product(*run("moe_gather", args.gather())))


def activated_matmul_backward(args: ActivatedMatmulBackwardArgs[Tensor]) -> list[Tensor]:
    return activate_backward(args.activation(*ragged_matmul(args.gemm())))
