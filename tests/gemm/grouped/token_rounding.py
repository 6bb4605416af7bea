"""What `quantize_x` makes of x, from the formats' definitions."""

import torch

from torchext.quant import reference
from torchext.quant.args import QuantizeArgs
from torchext.quant.formats import FORMATS, MXFP4


def _in_nvfp4(x):
    """In the kernel's order of fp32 operations, so that ties fall alike."""
    factor = (x.float().abs().amax(-1, keepdim=True) / (6 * 448)).clamp(min=2**-126)
    blocks = (x.float() * (1 / factor)).unflatten(-1, (-1, 16))
    scale = (blocks.abs().amax(-1, keepdim=True) * (1 / 6)).to(torch.float8_e4m3fn).float()
    codes = reference.encode((blocks * (1 / scale).where(scale > 0, 0)).flatten(-2), MXFP4)
    values = reference.e2m1_values(codes).unflatten(-1, (-1, 16))
    return (values * scale).flatten(-2) * factor


def rounded_tokens(x, weight_format):
    """Returns float64."""
    if weight_format == "nvfp4":
        return _in_nvfp4(x)
    name = "mxfp4" if weight_format == "mxfp4" else "mxfp8"
    return reference.exact_values(*reference.quantize(QuantizeArgs(x, name)), FORMATS[name])
