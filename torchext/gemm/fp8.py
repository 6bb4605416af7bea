"""Runs `fp8_grouped_mm`: on Hopper's FP8 tensor cores where that pays, or else with a in bf16."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchext.gemm import reference
from torchext.gemm.fp8_args import OP, Fp8GemmArgs, fp8_gemm_results
from torchext.gemm.grouped_args import RaggedMatmulArgs
from torchext.gemm.kernels.grouped import Epilogue, GroupedProblem, RowwiseScales
from torchext.gemm.kernels.grouped_sm90 import RowwiseGemmSm90
from torchext.gemm.kernels.mx import MANY_TOKENS
from torchext.quant.standard import block_scale_words, reinterpreted
from torchext.quant.swizzle import padded_rows
from torchext.runtime.checks import check_sizes
from torchext.runtime.copies import Copies, unless_aligned_columns, unless_aligned_rows
from torchext.runtime.device import Gpu
from torchext.runtime.op import run_by_name
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome, Runner
from torchext.runtime.tensor_meta import TensorMeta, allocate, contiguous


def has_fp8_kernel(gpu: Gpu, args: Fp8GemmArgs[TensorMeta]) -> bool:
    is_rowwise = args.a_scale.shape[1] == args.b_scale.shape[1] == 1
    has_many_rows = args.a.shape[0] >= MANY_TOKENS * args.b.shape[0]
    return gpu.generation in RowwiseGemmSm90.gpus and is_rowwise and has_many_rows


def _plan_rowwise(plan: Plan, args: Fp8GemmArgs[TensorMeta]) -> Outcome:
    """Takes a checked call, whose scales are laid out as RowwiseScales."""
    if copies := Copies(a=unless_aligned_rows(args.a), b=unless_aligned_columns(args.b)):
        return copies
    check_sizes(OP, {"E times N": args.b_scale.shape[0]})
    shape = args.a.shape[0], args.b.shape[2]
    out = plan.buffer(contiguous(shape, args.out_dtype or torch.bfloat16, plan.device))
    epilogue = Epilogue(out, rowwise=RowwiseScales(args.a_scale, args.b_scale))
    plan.launch(RowwiseGemmSm90(plan.gpu, GroupedProblem(OP, args.a, args.b, args.offs, epilogue)))
    return [out]


_ROWWISE = Runner(OP, Fp8GemmArgs, _plan_rowwise)


def _multiply_rowwise(args: Fp8GemmArgs[Tensor]) -> Sequence[Tensor]:
    experts, _, columns = args.b.shape
    stride = padded_rows(columns)
    of_columns = args.b_scale.new_empty(experts * stride + 128)  # a tile may read so many more
    of_columns.as_strided((experts, columns), (stride, 1)).copy_(
        reference.column_scales(args)[:, 0]
    )
    of_rows = args.a_scale[:, 0].expand(len(args.a)).contiguous()
    return _ROWWISE(args.replace(a_scale=of_rows, b_scale=of_columns))


def _multiply_widened(args: Fp8GemmArgs[Tensor]) -> Sequence[Tensor]:
    """bf16 holds a's codes exactly. Scales of its blocks add one rounding."""
    dtype, of_columns = args.out_dtype or torch.bfloat16, reference.column_scales(args)
    gemm = RaggedMatmulArgs(
        args.a.bfloat16(), args.b, args.offs, out_dtype=torch.float32, format="fp8_row"
    )
    if of_columns.shape[1] == 1:
        gemm = gemm.replace(row_scale=of_columns[:, 0])
    else:
        words, largest = block_scale_words(of_columns.mT)
        swizzled = torch.ops.ext.swizzle_scales(reinterpreted(words, torch.uint8))
        gemm = gemm.replace(format="fp8_block", w_scale=swizzled, row_scale=largest)
    if args.a_scale.shape[1] > 1:
        scales = reference.for_each_element(args.a_scale, dim=1, size=args.a.shape[1])
        return run_by_name("ragged_matmul", gemm.replace(x=gemm.x.mul_(scales), out_dtype=dtype))
    (sums,) = run_by_name("ragged_matmul", gemm)
    is_in_a_group = torch.arange(len(sums), device=sums.device)[:, None] < args.offs.max()
    return [sums.mul_(args.a_scale.where(is_in_a_group, 0)).to(dtype)]


def plan_gemm(plan: Plan, args: Fp8GemmArgs[TensorMeta]) -> Outcome:
    fp8_gemm_results(args)
    if 0 in (*args.a.shape, args.b.shape[2]):
        return lambda args: [allocate(*fp8_gemm_results(args.described())).zero_()]
    return _multiply_rowwise if has_fp8_kernel(plan.gpu, args) else _multiply_widened
