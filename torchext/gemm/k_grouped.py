"""Plans `ragged_outer`, the K-grouped GEMM."""

import torch
from torch import Tensor

from torchext.gemm.grouped_args import RaggedOuterArgs, ragged_outer_results
from torchext.gemm.kernels.grouped import Epilogue, GroupedProblem
from torchext.gemm.m_grouped import GROUPED_KERNELS
from torchext.quant import swizzle
from torchext.quant.args import DequantizeArgs
from torchext.quant.formats import format_of
from torchext.quant.op import MX_DEQUANTIZE
from torchext.runtime.copies import Copies, unless_aligned_columns, unless_aligned_rows
from torchext.runtime.kernel import choose_kernel
from torchext.runtime.op import OPS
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


def plan_gemm(plan: Plan, args: RaggedOuterArgs[TensorMeta]) -> Outcome:
    (result,) = ragged_outer_results(args)
    if 0 in result.shape or args.b.shape[0] == 0:
        return [plan.buffer(result, zeroed=True)]
    if args.a_scale or args.b_scale:
        return lambda args: OPS[_OP].run(dequantized(args))
    if copies := Copies(a=unless_aligned_columns(args.a), b=unless_aligned_rows(args.b)):
        return copies
    problem = GroupedProblem(_OP, args.a, args.b, args.offs, Epilogue(plan.buffer(result)))
    plan.launch(choose_kernel(_OP, GROUPED_KERNELS, plan.gpu, problem)(plan.gpu, problem))
    return [problem.epilogue.out]
