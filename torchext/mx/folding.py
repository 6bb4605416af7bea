"""`mx_fold`: a step at load time that makes MXFP8 weights quicker on the fast route."""

import torch
from torch import Tensor

from torchext.mx import op
from torchext.mx.formats import BLOCK, FORMATS, SCALE
from torchext.mx.problem import dequantize_result
from torchext.runtime.checks import check_choice
from torchext.runtime.specs import spec

# As in csrc/common/mx_formats.cuh.
_WIDEST_SPREAD, _HIGHEST_TOP = 8, 190


def mx_fold(data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Gives all blocks of a row the row's largest scale, as `fast=True` would on every call.

    It takes and returns MXFP8 data with plain scales. A row that this would damage stays as it is.
    """
    check_choice("mx_fold", "data", data.dtype, [FORMATS["mxfp8"].dtype])
    dequantize_result(spec(data), spec(scale), torch.float32, swizzled=False)
    if not data.numel():
        return data, scale
    if data.dim() > 2:  # one matrix at a time, to bound the memory
        codes, scales = zip(*map(mx_fold, data, scale), strict=True)
        stacked = torch.stack([each.view(torch.uint8) for each in scales])
        return torch.stack(codes), stacked.view(scale.dtype)
    old = scale.view(torch.uint8).int()
    is_zero = (data.view(torch.uint8).unflatten(-1, (-1, BLOCK)) & 127).amax(-1) == 0
    top = old.amax(-1, keepdim=True)
    spread = top - old.where(~is_zero, top).amin(-1, keepdim=True)
    new = top.where((spread <= _WIDEST_SPREAD) & (top <= _HIGHEST_TOP), old)
    shifts = (127 + old - new).clamp(min=0).to(torch.uint8).view(SCALE)
    folded = op.mx_dequantize(data, shifts, torch.float32).to(data.dtype)
    return folded, new.to(torch.uint8).view(scale.dtype)
