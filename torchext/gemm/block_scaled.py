"""Plans `ragged_matmul` on Blackwell's block-scaled tensor cores, which need quantised tokens."""

import torch

from torchext.gemm.kernels.mx import MxProblem
from torchext.gemm.kernels.mx_sm100 import BlockScaledProblem, MxGemmSm100, MxOperand
from torchext.gemm.kernels.quantize_nvfp4 import BLOCK_SIZE, QuantizeNvfp4
from torchext.quant.args import QuantizeArgs
from torchext.quant.formats import MXFP4, MXFP8, SCALED_FORMATS, QuantFormat
from torchext.quant.kernels.mx_quantize import Quantize
from torchext.quant.kernels.rows import ScaleRows
from torchext.quant.swizzle import TILE_BLOCKS, swizzled_shape
from torchext.runtime.kernel import first_kernel
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div
from torchext.runtime.tensor_meta import TensorMeta, contiguous

_OP = "ragged_matmul"
_NVFP4 = SCALED_FORMATS["nvfp4"]
# What quantize_x rounds to, beside each format of weights that the tensor cores read.
_TOKEN_FORMATS = {
    "mxfp8": MXFP8,
    "mxfp8_e5m2": MXFP8,
    "fp8_block": MXFP8,
    "fp8_row": MXFP8,
    "mxfp4": MXFP4,
    "nvfp4": _NVFP4,
}


def _tokens(problem: MxProblem) -> MxOperand | None:
    """Describes them. Those that are yet to be quantised have no buffers."""
    args = problem.args
    if args.x_format:
        return MxOperand(args.x, args.x_format, args.x_scale, k_tiles=args.x_scale_tiles())
    format = _TOKEN_FORMATS.get(problem.weight_format.name)
    if not (format and args.quantize_x and problem.has_many_tokens):
        return None
    data = contiguous((problem.rows, args.k_size // format.per_byte), format.dtype, args.x.device)
    return MxOperand(data, format, scales=None)


def describe(problem: MxProblem) -> BlockScaledProblem | None:
    """Returns the problem for block-scaled tensor cores, if the GPU has some that take it."""
    args = problem.args
    if problem.gpu.generation not in MxGemmSm100.gpus or not args.w_format:
        return None
    if not (tokens := _tokens(problem)):
        return None
    weights = MxOperand(problem.weights, args.w_format, args.w_scale, args.w_scale_tiles())
    epilogue = problem.epilogue._replace(weight_factors=args.row_scale)
    scaled = BlockScaledProblem(_OP, a=tokens, b=weights, offs=args.offs, epilogue=epilogue)
    return scaled if first_kernel([MxGemmSm100], problem.gpu, scaled) else None


def _add_quantize(
    plan: Plan, problem: MxProblem, format: QuantFormat
) -> tuple[MxOperand, TensorMeta | None]:
    """Returns the tokens, and with NVFP4 their factors."""
    args, factors = problem.args, None
    plain = problem.rows, args.k_size // (BLOCK_SIZE if format == _NVFP4 else format.block_size)
    data = plan.workspace((problem.rows, args.k_size // format.per_byte), format.dtype)
    scales = plan.workspace(swizzled_shape(plain, groups=problem.experts), torch.uint8)
    rows = ScaleRows(_OP, plain, scales, is_swizzled=True, offs=args.offs)
    if format == _NVFP4:
        factors = plan.workspace([problem.rows], torch.float32)
        plan.launch(QuantizeNvfp4(plan.gpu, rows, x=args.x, data=data, factors=factors))
    else:
        call = QuantizeArgs(args.x, format.name, swizzle=True, offs=args.offs)
        plan.launch(Quantize(plan.gpu, rows, args=call, data=data, scales=scales))
    return MxOperand(data, format, scales, k_tiles=ceil_div(plain[1], TILE_BLOCKS)), factors


def add_gemm(plan: Plan, problem: MxProblem, scaled: BlockScaledProblem) -> None:
    """Takes what `describe` gave."""
    if not problem.args.x_format:
        tokens, factors = _add_quantize(plan, problem, scaled.a.format)
        scaled = scaled._replace(a=tokens, epilogue=scaled.epilogue._replace(token_factors=factors))
    plan.launch(MxGemmSm100(plan.gpu, scaled))
