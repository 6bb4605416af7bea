"""Plans and registers the quantising ops."""

import math

from torch import Tensor

from torchext.quant import reference, scaled
from torchext.quant.args import (
    DequantizeArgs,
    Int8QuantizeArgs,
    QuantizeArgs,
    RoundColumnsArgs,
    SwizzleArgs,
    dequantize_results,
    int8_quantize_results,
    quantize_results,
    round_columns_results,
    swizzle_results,
)
from torchext.quant.formats import FORMATS
from torchext.quant.kernels.dequantize_weights import DequantizeWeights
from torchext.quant.kernels.int8_quantize import Int8Quantize
from torchext.quant.kernels.mx_dequantize import Dequantize
from torchext.quant.kernels.mx_quantize import Quantize
from torchext.quant.kernels.mx_quantize_columns import QuantizeColumns
from torchext.quant.kernels.mx_round_columns import RoundColumns
from torchext.quant.kernels.mx_swizzle import Swizzle
from torchext.quant.kernels.rows import ScaleRows, unless_evenly_spaced
from torchext.quant.scaled import ScaledWeightArgs
from torchext.quant.swizzle import padded_rows
from torchext.runtime.checks import check_sizes
from torchext.runtime.copies import Copies, unless_aligned_rows, unless_dense
from torchext.runtime.kernel import first_kernel
from torchext.runtime.op import Op
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome, Runner
from torchext.runtime.tensor_meta import TensorMeta


def _plan_int8_quantize(plan: Plan, args: Int8QuantizeArgs[TensorMeta]) -> Outcome:
    q, scales = map(plan.buffer, int8_quantize_results(args))
    rows, columns = math.prod(args.x.shape[:-1]), args.x.shape[-1]
    check_sizes("i8_quantize", {"the number of rows": rows, "a row's length": columns})
    if rows:
        plan.launch(Int8Quantize(args, q=q, scales=scales))
    return q, scales


def _plan_quantize(plan: Plan, args: QuantizeArgs[TensorMeta]) -> Outcome:
    data, scales = map(plan.buffer, quantize_results(args))
    kernel = first_kernel([Quantize, QuantizeColumns], plan.gpu, args)
    if kernel is None:
        return Copies(x=unless_evenly_spaced(args.x))
    plain = *args.x.shape[:-1], args.x.shape[-1] // FORMATS[args.format].block_size
    rows = ScaleRows("mx_quantize", plain)
    if args.swizzle:
        rows = ScaleRows("mx_quantize", plain, scales, is_swizzled=True, offs=args.offs)
    plan.launch(kernel(plan.gpu, rows, args=args, data=data, scales=scales))
    return data, scales


def _plan_dequantize(plan: Plan, args: DequantizeArgs[TensorMeta]) -> Outcome:
    (out,) = map(plan.buffer, dequantize_results(args))
    if copies := Copies(data=unless_evenly_spaced(args.data), scale=unless_dense(args.scale)):
        return copies
    rows = ScaleRows(
        "mx_dequantize",
        args.plain_scale_shape,
        args.scale,
        is_swizzled=args.swizzled,
        given_tiles=args.scale_tiles() if args.swizzled else None,
    )
    plan.launch(Dequantize(plan.gpu, rows, data=args.data, format=args.format, out=out))
    return [out]


def _plan_swizzle(plan: Plan, args: SwizzleArgs[TensorMeta]) -> Outcome:
    (swizzled,) = map(plan.buffer, swizzle_results(args))
    if copies := Copies(scale=unless_dense(args.scale)):
        return copies
    rows = ScaleRows("swizzle_scales", args.scale.shape, swizzled, is_swizzled=True, offs=args.offs)
    plan.launch(Swizzle(plan.gpu, rows, plain=args.scale))
    return [swizzled]


def _plan_round_columns(plan: Plan, args: RoundColumnsArgs[TensorMeta]) -> Outcome:
    (out,) = map(plan.buffer, round_columns_results(args))
    if copies := Copies(x=unless_aligned_rows(args.x)):
        return copies
    plan.launch(RoundColumns(plan.gpu, args, out=out))
    return [out]


I8_QUANTIZE: Op[Int8QuantizeArgs[Tensor]] = Op(
    name="i8_quantize",
    args=Int8QuantizeArgs,
    returns="(Tensor q, Tensor scale)",
    results=int8_quantize_results,
    reference=reference.int8_quantize,
    on_gpu=Runner("i8_quantize", Int8QuantizeArgs, _plan_int8_quantize),
)
MX_QUANTIZE: Op[QuantizeArgs[Tensor]] = Op(
    name="mx_quantize",
    args=QuantizeArgs,
    returns="(Tensor data, Tensor scale)",
    results=quantize_results,
    reference=reference.quantize,
    on_gpu=Runner("mx_quantize", QuantizeArgs, _plan_quantize),
)
MX_DEQUANTIZE: Op[DequantizeArgs[Tensor]] = Op(
    name="mx_dequantize",
    args=DequantizeArgs,
    results=dequantize_results,
    reference=reference.dequantize,
    on_gpu=Runner("mx_dequantize", DequantizeArgs, _plan_dequantize),
)
SWIZZLE_SCALES: Op[SwizzleArgs[Tensor]] = Op(
    name="swizzle_scales",
    args=SwizzleArgs,
    results=swizzle_results,
    reference=reference.swizzle_scales,
    on_gpu=Runner("swizzle_scales", SwizzleArgs, _plan_swizzle),
)
MX_ROUND_COLUMNS: Op[RoundColumnsArgs[Tensor]] = Op(
    name="mx_round_columns",
    args=RoundColumnsArgs,
    results=round_columns_results,
    reference=reference.round_columns,
    on_gpu=Runner("mx_round_columns", RoundColumnsArgs, _plan_round_columns),
)


def _plan_dequantize_weights(plan: Plan, args: ScaledWeightArgs[TensorMeta]) -> Outcome:
    (out,) = map(plan.buffer, scaled.dequantize_weights_results(args))
    scales = {"scale": unless_dense(args.scale), "row_scale": unless_dense(args.row_scale)}
    if copies := Copies(data=unless_aligned_rows(args.data), **scales):
        return copies
    check_sizes("dequantize_weights", {"E times N": out.shape[0] * padded_rows(out.shape[1])})
    plan.launch(DequantizeWeights(args, out))
    return [out]


DEQUANTIZE_WEIGHTS: Op[ScaledWeightArgs[Tensor]] = Op(
    name="dequantize_weights",
    args=ScaledWeightArgs,
    results=scaled.dequantize_weights_results,
    reference=scaled.dequantize_weights,
    on_gpu=Runner("dequantize_weights", ScaledWeightArgs, _plan_dequantize_weights),
)
