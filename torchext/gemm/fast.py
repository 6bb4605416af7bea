"""Plans the fast route: MX weights on Hopper's FP8 tensor cores, with row-wise scales.

Each function returns the groups whose scales lie too far apart, which are left for the exact GEMM.
"""

import torch

from torchext.gemm.kernels.grouped import Gathered, GroupedProblem, RowwiseScales
from torchext.gemm.kernels.grouped_sm90 import RowwiseGemmSm90
from torchext.gemm.kernels.mx import MxProblem
from torchext.gemm.kernels.mx_requantize import Requantize
from torchext.gemm.kernels.mx_sm90 import MxFastGemmSm90
from torchext.gemm.kernels.quantize_rowwise import add_rowwise_quantize
from torchext.quant.formats import MXFP4, MXFP8
from torchext.quant.groups import GroupFilter
from torchext.quant.swizzle import swizzled_shape
from torchext.runtime.kernel import first_kernel
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import round_up
from torchext.runtime.tensor_meta import TensorMeta, contiguous


def takes(problem: MxProblem) -> bool:
    return first_kernel([MxFastGemmSm90], problem.gpu, problem) is not None


def with_mx_tokens(problem: MxProblem) -> MxProblem:
    """Describes the call that 16-bit tokens would make once quantised. They have no buffers."""
    x, plain = problem.args.x, (problem.rows, problem.args.k_size // MXFP8.block_size)
    args = problem.args.replace(
        x=contiguous(x.shape, MXFP8.dtype, x.device),
        x_scale=contiguous(swizzled_shape(plain, groups=problem.experts), torch.uint8, x.device),
        fast=True,
    )
    return MxProblem(problem.gpu, args, problem.epilogue)


def _has_direct_gemm(problem: MxProblem) -> bool:
    """Weights that mx_fold has prepared go from shared memory straight to the tensor cores."""
    return problem.weight_format == MXFP8 and problem.has_many_tokens


def _add_gemms(
    plan: Plan, problem: MxProblem, tokens: TensorMeta, scales: RowwiseScales
) -> GroupFilter:
    args, epilogue = problem.args, problem.epilogue._replace(rowwise=scales)
    if has_direct_gemm := _has_direct_gemm(problem):
        direct = GroupedProblem(
            "ragged_matmul", tokens, args.w, args.offs, epilogue, filter=scales.in_range()
        )
        plan.launch(RowwiseGemmSm90(plan.gpu, direct))
    groups = scales.in_range(has_block_scales=has_direct_gemm)
    tile = MxFastGemmSm90.choose_tile(problem)
    plan.launch(MxFastGemmSm90(problem, tile, tokens=tokens, epilogue=epilogue, filter=groups))
    return scales.out_of_range()


def _add_requantize(
    plan: Plan, problem: MxProblem, tokens: TensorMeta | None, scales: RowwiseScales
) -> None:
    plan.launch(
        Requantize(
            plan.gpu,
            problem.token_rows(),
            problem=problem,
            tokens=tokens,
            scales=scales,
            flags_block_scales=_has_direct_gemm(problem),
        )
    )


def add_for_mx_tokens(plan: Plan, problem: MxProblem) -> GroupFilter:
    tokens = plan.workspace([problem.rows, round_up(problem.args.k_size, 128)], torch.uint8)
    scales = RowwiseScales.add_to(plan, problem.experts, problem.rows, problem.columns)
    _add_requantize(plan, problem, tokens, scales)
    return _add_gemms(plan, problem, tokens, scales)


def add_for_16_bit_tokens(plan: Plan, problem: MxProblem, gathered: Gathered | None) -> GroupFilter:
    """Quantises them in one pass, with no MX form in between."""
    args = problem.args
    scales = RowwiseScales.add_to(plan, problem.experts, problem.rows, problem.columns)
    assert scales.flags
    tokens = add_rowwise_quantize(
        plan,
        args.x,
        args.offs,
        is_k_grouped=False,
        factors=scales.row_factors,
        factors_stride=problem.rows,
        flags=scales.flags,
        gathered=gathered,
        reorders=problem.weight_format == MXFP4,
    )
    quantized = with_mx_tokens(problem)
    _add_requantize(plan, quantized, tokens=None, scales=scales)
    return _add_gemms(plan, quantized, tokens, scales)
