"""Plans `ragged_outer`, the K-grouped GEMM."""

import torch
from torch import Tensor

from torchext.gemm.grouped_args import RaggedOuterArgs, ragged_outer_results
from torchext.gemm.kernels.grouped import Epilogue, GroupedProblem
from torchext.gemm.kernels.mx_sm100 import BlockScaledProblem, MxGemmSm100, MxOperand
from torchext.gemm.m_grouped import add_plain_gemm
from torchext.quant import swizzle
from torchext.quant.args import DequantizeArgs
from torchext.quant.formats import format_of
from torchext.quant.op import MX_DEQUANTIZE
from torchext.runtime.copies import (
    Copies,
    unless_aligned_columns,
    unless_aligned_rows,
    unless_dense,
)
from torchext.runtime.kernel import first_kernel
from torchext.runtime.op import run_by_name
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome
from torchext.runtime.tensor_meta import TensorMeta

_OP = "ragged_outer"


def _dequantize_by_groups(data: Tensor, scale: Tensor, offs: Tensor) -> Tensor:
    format = format_of(_OP, data, scale)
    blocks = data.shape[1] * format.per_byte // format.block_size
    positions = swizzle.k_grouped_positions(offs, len(data), blocks, format.block_size)
    plain = swizzle.gather(scale, positions)
    return MX_DEQUANTIZE.run(DequantizeArgs(data, plain, torch.bfloat16))[0]


def dequantized(args: RaggedOuterArgs[Tensor]) -> RaggedOuterArgs[Tensor]:
    """Returns the same GEMM with bf16 in place of MX operands."""
    a, b = args.a, args.b
    if args.a_scale is not None:
        a = _dequantize_by_groups(a, args.a_scale, args.offs)
    if args.b_scale is not None:
        b = _dequantize_by_groups(b.T, args.b_scale, args.offs).T
    return args.replace(a=a, b=b, a_scale=None, b_scale=None)


def _plan_mx_gemm(plan: Plan, args: RaggedOuterArgs[TensorMeta], out: TensorMeta) -> Outcome:
    a, b, a_scale, b_scale = args.a, args.b, args.a_scale, args.b_scale
    problem = (
        a_scale
        and b_scale
        and BlockScaledProblem(
            _OP,
            a=MxOperand(a, format_of(_OP, a, a_scale), a_scale),
            b=MxOperand(b.transposed(), format_of(_OP, b, b_scale), b_scale),
            offs=args.offs,
            epilogue=Epilogue(out),
        )
    )
    if not (problem and first_kernel([MxGemmSm100], plan.gpu, problem)):
        return lambda args: run_by_name(_OP, dequantized(args))
    data = {"a": unless_aligned_rows(a), "b": unless_aligned_columns(b)}
    if copies := Copies(**data, a_scale=unless_dense(a_scale), b_scale=unless_dense(b_scale)):
        return copies
    plan.launch(MxGemmSm100(plan.gpu, problem))
    return [out]


def plan_gemm(plan: Plan, args: RaggedOuterArgs[TensorMeta]) -> Outcome:
    (result,) = ragged_outer_results(args)
    if 0 in result.shape or args.b.shape[0] == 0:
        return [plan.buffer(result, zeroed=True)]
    if args.a_scale or args.b_scale:
        return _plan_mx_gemm(plan, args, out=plan.buffer(result))
    if copies := Copies(a=unless_aligned_columns(args.a), b=unless_aligned_rows(args.b)):
        return copies
    problem = GroupedProblem(_OP, args.a, args.b, args.offs, Epilogue(plan.buffer(result)))
    add_plain_gemm(plan, problem)
    return [problem.epilogue.out]
