"""What `quantize_x` makes of x, from the formats' definitions, and data to try it on."""

import torch
import torch.nn.functional as F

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


def in_fp8_blocks(x):
    """As on Hopper, in the kernel's order of fp32 operations. Returns float64."""
    blocks = F.pad(x.float(), (0, -x.shape[1] % 128)).unflatten(-1, (-1, 128))
    scale = (blocks.abs().amax(-1, keepdim=True) * (1 / 448)).clamp(min=2**-126)
    codes = (blocks * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (codes.double() * scale).flatten(-2)[:, : x.shape[1]]


def rounded_tokens(x, weight_format):
    """As on Blackwell. Returns float64."""
    if weight_format == "nvfp4":
        return _in_nvfp4(x)
    name = "mxfp4" if weight_format == "mxfp4" else "mxfp8"
    return reference.exact_values(*reference.quantize(QuantizeArgs(x, name)), FORMATS[name])


def spread_tokens(rows, k, dtype=torch.bfloat16):
    """With a mean, and with scales that differ by row and by block."""
    exponents = torch.rand(rows, 1) * 6 + (torch.rand(rows, k // 16) * 5).repeat_interleave(16, 1)
    return ((torch.randn(rows, k) + 1) * (exponents - 8).exp2()).to(dtype)


def products(x, weights, sizes):
    """The rows past the groups get zeros."""
    groups = x[: sum(sizes)].double().split(sizes)
    parts = [rows @ w.double().T for rows, w in zip(groups, weights, strict=True)]
    return F.pad(torch.cat(parts), (0, 0, 0, len(x) - sum(sizes)))
