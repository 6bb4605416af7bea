"""Random ragged problems, and the rules that their results must meet."""

import itertools
from typing import NamedTuple

import torch

from tests.quant import plain as mx_plain
from torchext.quant.formats import FORMATS

ops = torch.ops.ext


def offsets(sizes, device="cpu"):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


class Operand(NamedTuple):
    """Its blocks run along the last dimension. The definitions make it, not the kernels."""

    data: torch.Tensor
    scale: torch.Tensor | None  # swizzled
    exact: torch.Tensor

    @classmethod
    def of(cls, values, kind, offs=None):
        """`kind` is a 16-bit type or a format's name."""
        if isinstance(kind, torch.dtype):
            return cls(values.to(kind), None, values.to(kind).double())
        return cls.of_bytes(*mx_plain.quantize(values, FORMATS[kind], "rceil"), offs)

    @classmethod
    def of_bytes(cls, data, scale, offs=None):
        """The padding of the swizzled scales is NaN."""
        scale = scale.view(torch.uint8)
        is_padding = mx_plain.swizzle(torch.ones_like(scale), offs) == 0
        swizzled = mx_plain.swizzle(scale, offs).masked_fill(is_padding, 255)
        return cls(data, swizzled.view(torch.float8_e8m0fnu), mx_plain.exact_values(data, scale))


class Layer(NamedTuple):
    x: Operand
    w: Operand  # [E, N, K]
    offs: torch.Tensor
    bias: torch.Tensor | None = None

    def arguments(self):
        return self.x.data, self.w.data.mT, self.offs, self.x.scale, self.w.scale, self.bias

    def run(self, **options):
        return ops.ragged_matmul(*self.arguments(), **options)

    def product(self, x, w):
        out = x.new_zeros(len(x), w.shape[1])
        for expert, (start, end) in enumerate(itertools.pairwise([0, *self.offs.tolist()])):
            out[start:end] = x[start:end] @ w[expert].T
        return out

    def exact(self):
        out = self.product(self.x.exact, self.w.exact)
        if self.bias is not None:
            out += self.product(out.new_ones(len(out), 1), self.bias.double()[..., None])
        return out


def random_layer(device, sizes, n, k, x_kind, w_kind, tail=0, bias=False, draw=torch.randn):
    """The rows past the last offset are NaN."""
    offs, x = offsets(sizes, device), draw(sum(sizes) + tail, k, device=device)
    x[sum(sizes) :] = torch.nan
    w = Operand.of(draw(len(sizes), n, k, device=device) / 8, w_kind)
    biases = torch.randn(len(sizes), n, device=device).bfloat16() if bias else None
    return Layer(Operand.of(x, x_kind, offs), w, offs, biases)


def assert_within(found, exact, magnitudes, c):
    assert found.shape == exact.shape
    bound = torch.finfo(found.dtype).eps / 2 * exact.abs() + c * magnitudes
    assert ((found.double() - exact).abs() <= bound).all()


def assert_accurate(found, layer, fast=False):
    def sizes(operand):
        if not fast:
            return operand.exact.abs()
        return operand.exact.unflatten(-1, (-1, 32)).abs().amax(-1).repeat_interleave(32, -1)

    c = 2**-8 if fast else 2**-13 * max(1, layer.x.exact.shape[1] / 8192)
    assert found.is_contiguous()
    assert_within(found, layer.exact(), layer.product(sizes(layer.x), sizes(layer.w)), c)
