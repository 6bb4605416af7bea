"""The references of the MX ops, for tensors that must not reach a kernel."""

import torch

from torchext.quant import reference
from torchext.quant.args import DequantizeArgs, RoundColumnsArgs, SwizzleArgs
from torchext.quant.formats import format_of

quantize = reference.quantize_blocks


def swizzle(scale, offs=None):
    return reference.swizzle_scales(SwizzleArgs(scale, offs))[0]


def unswizzled(scale, data):
    return reference.plain_scales(DequantizeArgs(data, scale, torch.float32, swizzled=True))


def exact_values(data, scale):
    return reference.exact_values(data, scale, format_of("mx_dequantize", data, scale))


def round_columns(x, offs):
    return reference.round_columns(RoundColumnsArgs(x, offs))[0]
