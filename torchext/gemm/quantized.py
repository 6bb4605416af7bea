"""Plans `mx_quantized_product`: quantises both operands along K, and multiplies them."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from torchext.gemm.grouped_args import (
    QuantizedGemmArgs,
    RaggedMatmulArgs,
    RaggedOuterArgs,
    quantized_gemm_results,
)
from torchext.gemm.kernels.grouped import Epilogue, Gathered, GroupedProblem, RowwiseScales
from torchext.gemm.kernels.grouped_sm90 import GroupedGemmSm90, RowwiseGemmSm90
from torchext.gemm.kernels.mx_sm100 import BlockScaledProblem, MxGemmSm100, MxOperand
from torchext.gemm.kernels.quantize_group_columns import QuantizeGroupColumns
from torchext.gemm.kernels.quantize_rowwise import add_rowwise_quantize
from torchext.quant.args import QuantizeArgs, RoundColumnsArgs
from torchext.quant.formats import MXFP8
from torchext.quant.groups import GroupFilter
from torchext.quant.op import MX_QUANTIZE, MX_ROUND_COLUMNS
from torchext.quant.swizzle import padded_rows
from torchext.runtime.checks import check_sizes
from torchext.runtime.copies import (
    Copies,
    unless_aligned_columns,
    unless_aligned_either_way,
    unless_aligned_rows,
)
from torchext.runtime.device import Gpu
from torchext.runtime.op import run_by_name
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome
from torchext.runtime.tensor_meta import TensorMeta

_OP = "mx_quantized_product"
# Mean rows of a group. With fewer, most of a row-wise GEMM's tile would be padding.
_MIN_ROWWISE_ROWS = 96


def with_block_scales(args: QuantizedGemmArgs[Tensor]) -> Sequence[Tensor]:
    """Makes the op of other ops, on any device."""
    a, b, offs = args.a.detach(), args.b.detach(), args.offs
    if args.is_k_grouped:
        (a_rounded,), (b_rounded,) = (
            MX_ROUND_COLUMNS.run(RoundColumnsArgs(each, offs)) for each in (a.T, b)
        )
        outer = RaggedOuterArgs(a_rounded.T, b_rounded, offs, out_dtype=a.dtype)
        return run_by_name("ragged_outer", outer)
    x, x_scale = MX_QUANTIZE.run(QuantizeArgs(a, "mxfp8", swizzle=True, offs=offs))
    w, w_scale = MX_QUANTIZE.run(QuantizeArgs(b.mT, "mxfp8", swizzle=True))
    gemm = RaggedMatmulArgs(x, w.mT, offs, x_scale, w_scale, out_dtype=a.dtype, fast=args.fast)
    return run_by_name("ragged_matmul", gemm)


def needed_copies(args: QuantizedGemmArgs[TensorMeta]) -> Copies:
    if args.is_k_grouped:
        return Copies(a=unless_aligned_columns(args.a), b=unless_aligned_rows(args.b))
    return Copies(a=unless_aligned_rows(args.a), b=unless_aligned_either_way(args.b))


def _add_block_scaled_wgrad(
    plan: Plan, args: QuantizedGemmArgs[TensorMeta], out: TensorMeta
) -> None:
    def quantized(x: TensorMeta) -> MxOperand:
        data, scales = QuantizeGroupColumns.add_to(plan, _OP, x, args.offs)
        return MxOperand(data, MXFP8, scales)

    a, b = quantized(args.a.transposed()), quantized(args.b)
    problem = BlockScaledProblem(_OP, a, b, args.offs, Epilogue(out), unpadded_k=args.a.shape[1])
    plan.launch(MxGemmSm100(plan.gpu, problem))


def takes_rowwise_scales(gpu: Gpu, args: QuantizedGemmArgs[TensorMeta]) -> bool:
    """Whether the call has Hopper's fast route, and that pays."""
    (m, k), n = args.a.shape, args.b.shape[-1]
    if not args.fast or gpu.generation not in RowwiseGemmSm90.gpus or 0 in (m, k, n):
        return False
    return (k if args.is_k_grouped else m) >= _MIN_ROWWISE_ROWS * args.offs.shape[0]


def add_rowwise_gemm(
    plan: Plan,
    args: QuantizedGemmArgs[TensorMeta],
    out: TensorMeta,
    gathered: Mapping[str, Gathered],
) -> GroupFilter:
    """Takes operands' sources by name. Returns the groups that are left for `add_exact_gemm`."""
    a, b, offs, is_k_grouped = args.a, args.b, args.offs, args.is_k_grouped
    groups, (m, k), n = offs.shape[0], a.shape, b.shape[-1]
    rows, columns = groups * m if is_k_grouped else m, padded_rows(n)
    check_sizes(
        _OP, {"E times N": groups * columns, "the result's rows": rows, "K": k + 128 * groups}
    )
    scales = RowwiseScales.add_to(plan, groups, rows, n)
    assert scales.flags
    a_data, b_data = (
        add_rowwise_quantize(
            plan, x, offs, is_k_grouped, factors, stride, scales.flags, gathered.get(name)
        )
        for name, x, factors, stride in (
            ("a", a, scales.row_factors, m),
            ("b", b.transposed(), scales.column_factors, columns),
        )
    )
    in_range = GroupedProblem(
        _OP,
        a=a_data,
        b=b_data.transposed(),
        offs=offs,
        epilogue=Epilogue(out, rowwise=scales),
        filter=scales.in_range(),
        unpadded_k=k,
    )
    plan.launch(RowwiseGemmSm90(plan.gpu, in_range))
    return scales.out_of_range()


def add_exact_gemm(
    plan: Plan, args: QuantizedGemmArgs[TensorMeta], out: TensorMeta, groups: GroupFilter
) -> None:
    problem = GroupedProblem(_OP, args.a, args.b, args.offs, Epilogue(out), filter=groups)
    plan.launch(GroupedGemmSm90(plan.gpu, problem))


def plan_gemm(plan: Plan, args: QuantizedGemmArgs[TensorMeta]) -> Outcome:
    """Plans Blackwell's weight gradient, and Hopper's fast route wherever that pays."""
    (out,) = map(plan.buffer, quantized_gemm_results(args))
    is_empty = 0 in (*args.a.shape, args.b.shape[-1])
    is_block_scaled = args.is_k_grouped and plan.gpu.generation in MxGemmSm100.gpus and not is_empty
    if not (is_block_scaled or takes_rowwise_scales(plan.gpu, args)):
        return with_block_scales
    if copies := needed_copies(args):
        return copies
    if is_block_scaled:
        _add_block_scaled_wgrad(plan, args, out)
    else:
        add_exact_gemm(plan, args, out, groups=add_rowwise_gemm(plan, args, out, gathered={}))
    return [out]
