"""`mx_fold`: a step at load time that makes MXFP8 weights quicker with `fast=True`."""

import torch
from torch import Tensor

from torchext.quant.args import DequantizeArgs, dequantize_results
from torchext.quant.formats import E8M0, MXFP8
from torchext.quant.op import MX_DEQUANTIZE
from torchext.runtime.checks import check_choice

# The range check of csrc/quant/mx_formats.cuh.
_WIDEST_SPREAD, _HIGHEST_EXPONENT = 8, 190


def mx_fold(data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Requantises each row to one scale, its largest, as `fast=True` would on every call.

    Args:
        data: [..., K], float8_e4m3fn.
        scale: [..., K / 32], plain scales as float8_e8m0fnu or uint8.

    Returns:
        Data and scales of the same shapes and types. A row whose scales lie too far apart stays as
        it is.
    """
    check_choice("mx_fold", "data", data.dtype, [MXFP8.dtype])
    dequantize_results(DequantizeArgs(data, scale, torch.float32).described())
    if not data.numel():
        return data, scale
    if data.dim() > 2:  # one matrix at a time, to bound the memory
        codes, scales = zip(*map(mx_fold, data, scale), strict=True)
        stacked = torch.stack([each.view(torch.uint8) for each in scales])
        return torch.stack(codes), stacked.view(scale.dtype)
    old = scale.view(torch.uint8).int()
    is_zero = (data.view(torch.uint8).unflatten(-1, (-1, MXFP8.block_size)) & 127).amax(-1) == 0
    largest = old.amax(-1, keepdim=True)
    spread = largest - old.where(~is_zero, largest).amin(-1, keepdim=True)
    new = largest.where((spread <= _WIDEST_SPREAD) & (largest <= _HIGHEST_EXPONENT), old)
    shifts = (127 + old - new).clamp(min=0).to(torch.uint8).view(E8M0)
    shifted = MX_DEQUANTIZE.overload(data, shifts, torch.float32).to(data.dtype)
    return shifted, new.to(torch.uint8).view(scale.dtype)
