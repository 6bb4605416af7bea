"""Plans `ragged_matmul`, the M-grouped GEMM."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from torchext.gemm import block_scaled, fast
from torchext.gemm.grouped_args import RaggedMatmulArgs, ragged_matmul_results
from torchext.gemm.kernels import split_k
from torchext.gemm.kernels.fp8_sm90 import Fp8GemmSm90, QuantizeFp8Blocks
from torchext.gemm.kernels.grouped import Epilogue, GroupedGemm, GroupedProblem
from torchext.gemm.kernels.grouped_sm80 import GroupedGemmSm80
from torchext.gemm.kernels.grouped_sm90 import GroupedGemmSm90
from torchext.gemm.kernels.grouped_sm100 import GroupedGemmSm100
from torchext.gemm.kernels.mx import MxGemm, MxProblem
from torchext.gemm.kernels.mx_sm80 import MxGemmSm80
from torchext.gemm.kernels.mx_sm90 import MxGemmSm90
from torchext.gemm.kernels.reorder_tokens import ReorderTokens
from torchext.gemm.kernels.split_hi_lo import SplitHiLo
from torchext.quant.groups import EVERY_GROUP, GroupFilter
from torchext.quant.kernels.dequantize_weights import DequantizeWeights
from torchext.quant.kernels.mx_dequantize import Dequantize
from torchext.quant.kernels.rows import ScaleRows, row_stride
from torchext.quant.swizzle import padded_rows
from torchext.runtime.checks import check_sizes
from torchext.runtime.copies import (
    Copies,
    unless_aligned_columns,
    unless_aligned_either_way,
    unless_aligned_rows,
    unless_dense,
)
from torchext.runtime.device import Gpu
from torchext.runtime.kernel import choose_kernel
from torchext.runtime.op import run_by_name
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome
from torchext.runtime.sizes import round_up
from torchext.runtime.tensor_meta import TensorMeta

_OP = "ragged_matmul"
GROUPED_KERNELS: list[type[GroupedGemm]] = [GroupedGemmSm100, GroupedGemmSm90, GroupedGemmSm80]
# These upcast MX weights in registers.
_MX_KERNELS: list[type[MxGemm]] = [MxGemmSm90, MxGemmSm80]
_WITHIN_FP16 = ("fp8_row", "int8", "nvfp4")  # before their rows' scales


def _multiply_zeros(args: RaggedMatmulArgs[Tensor]) -> Sequence[Tensor]:
    """Stands in for K = 0, since TMA has no empty tensors."""
    zeros, (experts, _, columns) = args.x.new_zeros(8, dtype=torch.bfloat16), args.w.shape
    plain = RaggedMatmulArgs(
        x=zeros.expand(len(args.x), 8),
        w=zeros.expand(experts, columns, 8).mT,
        offs=args.offs,
        bias=args.bias,
        out_dtype=args.out_dtype or args.compute_dtype,
        swiglu=args.swiglu,
    )
    return run_by_name(_OP, plain)


def needed_copies(problem: MxProblem) -> Copies:
    args, scaled = problem.args, block_scaled.describe(problem)
    x = unless_aligned_rows(args.x, scaled.alignment(scaled.a) if scaled else 16)
    if args.w_format:
        w = unless_aligned_columns(args.w, scaled.alignment(scaled.b) if scaled else 16)
    else:
        w = unless_aligned_either_way(args.w)
    return Copies(
        x=x,
        w=w,
        x_scale=unless_dense(args.x_scale),
        w_scale=unless_dense(args.w_scale),
        row_scale=unless_dense(args.row_scale),
    )


def _add_dequantize(
    plan: Plan, problem: MxProblem, groups: GroupFilter, reorders: bool
) -> TensorMeta:
    """Upcasts MX tokens to bf16."""
    args = problem.args
    assert args.x_format
    width = round_up(args.k_size, 128) if reorders else args.k_size
    tokens = plan.workspace([problem.rows, width], torch.bfloat16)
    plan.launch(
        Dequantize(
            plan.gpu,
            problem.token_rows(),
            data=args.x,
            format=args.x_format,
            out=tokens,
            filter=groups,
            reordered_for=args.w_format if reorders else None,
        )
    )
    return tokens


def add_upcasting_gemm(plan: Plan, problem: MxProblem, groups: GroupFilter) -> None:
    kernel, tokens = choose_kernel(_OP, _MX_KERNELS, plan.gpu, problem), problem.args.x
    tile = kernel.choose_tile(problem)
    if problem.args.x_scale:
        tokens = _add_dequantize(plan, problem, groups, reorders=tile.needs_reordered_tokens)
    elif tokens.dtype == torch.float16:
        tokens = SplitHiLo.add_to(plan, tokens)
    elif tile.needs_reordered_tokens:
        tokens = ReorderTokens.add_to(plan, tokens, problem.weight_format)
        problem = dataclasses.replace(problem, has_settled_offsets=True)
    if tile.summing_ctas > 1:
        plan.launch(kernel(problem, tile, tokens, problem.epilogue, groups, tile.summing_ctas))
        return
    splits = 1
    if groups is EVERY_GROUP and tile.splits_in_workspace:
        splits = split_k.choose_splits(
            problem, tile_tokens=tile.tokens, tile_columns=tile.rows, ctas_per_sm=tile.ctas_per_sm
        )
    with split_k.summing(plan, problem, splits) as epilogue:
        plan.launch(kernel(problem, tile, tokens, epilogue, filter=groups, splits=splits))


def _dequantizes_weights_first(problem: MxProblem) -> bool:
    """Whether that is worth it, to reach tcgen05."""
    return (
        problem.gpu.generation in GroupedGemmSm100.gpus
        and problem.has_many_tokens
        and row_stride(problem.weights) is not None
    )


def _add_dequantize_weights(
    plan: Plan, problem: MxProblem, dtype: torch.dtype, parts: int
) -> TensorMeta:
    """Returns the first part. Leaves the rows' scales to the epilogue."""
    args, format = problem.args, problem.weight_format
    shape = problem.experts, problem.columns, args.k_size
    weights = plan.workspace([parts * problem.experts, *shape[1:]], dtype)
    if args.format:
        scaled = args.scaled_weights().replace(row_scale=None)
        plan.launch(DequantizeWeights(scaled, weights, parts=parts))
    else:
        rows = ScaleRows(
            _OP,
            plain_shape=(*shape[:2], args.k_size // format.block_size),
            scales=args.w_scale,
            is_swizzled=True,
            given_tiles=args.w_scale_tiles(),
        )
        plan.launch(Dequantize(plan.gpu, rows, data=problem.weights, format=format, out=weights))
    return weights.view(shape, weights.strides).transposed()


def _add_16_bit_gemm(plan: Plan, problem: MxProblem) -> None:
    """An operand that would lose range or precision in the GEMM's type becomes two bf16 parts."""
    args, x_parts, w_parts = problem.args, 1, 1
    x, w = args.x, args.w
    if args.x_scale:
        x = _add_dequantize(plan, problem, EVERY_GROUP, reorders=False)
    if args.w_format:
        if x.dtype == torch.float16 and args.w_format.name not in _WITHIN_FP16:
            parts = SplitHiLo.add_to(plan, x)
            x, x_parts = parts.view(x.shape, parts.strides[1:]), 2
        w_parts = 2 if args.w_format.name == "fp8_block" else 1
        w = _add_dequantize_weights(plan, problem, dtype=x.dtype, parts=w_parts)
    gemm = GroupedProblem(
        _OP,
        a=x,
        b=w,
        offs=args.offs,
        epilogue=problem.epilogue._replace(weight_factors=args.row_scale),
        has_settled_offsets=problem.has_settled_offsets,
        parts_of_a=x_parts,
        parts_of_b=w_parts,
    )
    add_plain_gemm(plan, gemm)


def describe(gpu: Gpu, args: RaggedMatmulArgs[TensorMeta], out: TensorMeta) -> MxProblem:
    problem = MxProblem(gpu, args, Epilogue(out, bias=args.bias, swiglu=args.swiglu))
    check_sizes(_OP, {"E times N": problem.experts * padded_rows(problem.columns)})
    return problem


def add_plain_gemm(plan: Plan, problem: GroupedProblem) -> None:
    plan.launch(choose_kernel(problem.op, GROUPED_KERNELS, plan.gpu, problem)(plan.gpu, problem))


def upcasts_weights(problem: MxProblem) -> bool:
    """Whether an MxGemm takes it."""
    has_other_route = block_scaled.describe(problem) or Fp8GemmSm90.takes(problem)
    return bool(problem.args.w_format) and not (
        has_other_route or _dequantizes_weights_first(problem)
    )


def add_gemm(plan: Plan, problem: MxProblem) -> None:
    """Takes a problem that is not empty, and needs no copies."""
    args = problem.args
    if scaled := block_scaled.describe(problem):
        block_scaled.add_gemm(plan, problem, scaled)
    elif Fp8GemmSm90.takes(problem):
        Fp8GemmSm90.add_to(plan, problem, QuantizeFp8Blocks.add_to(plan, args.x))
    elif upcasts_weights(problem):
        groups = fast.add_for_mx_tokens(plan, problem) if fast.takes(problem) else EVERY_GROUP
        add_upcasting_gemm(plan, problem, groups)
    else:
        _add_16_bit_gemm(plan, problem)


def plan_gemm(plan: Plan, args: RaggedMatmulArgs[TensorMeta]) -> Outcome:
    (out,) = map(plan.buffer, ragged_matmul_results(args))
    if 0 in out.shape:
        return [out]
    if args.k_size == 0:
        return _multiply_zeros
    problem = describe(plan.gpu, args, out)
    if copies := needed_copies(problem):
        return copies
    add_gemm(plan, problem)
    return [out]
