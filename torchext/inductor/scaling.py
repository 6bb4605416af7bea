"""Recognises the scales, the bias and the casts that follow an int8 GEMM."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torchext.gemm.op import I8_SCALED_DOT
from torchext.inductor.aten_graph import (
    CONVERT,
    RESHAPES,
    Replacement,
    aten,
    only_user,
    value,
)
from torchext.inductor.dynamo_graph import is_same
from torchext.runtime import torch_private
from torchext.runtime.checks import FLOATS

_MULTIPLY = (aten.mul.Tensor, aten.mul.Scalar)
_DIVIDE = (aten.div.Tensor, aten.div.Scalar)
_LARGEST_CONSTANT = 2.0**24


def _unexpanded(node: Any) -> Any:
    while isinstance(node, fx.Node) and node.target is aten.expand.default:
        node = node.args[0]
    return node


@dataclass
class Scaling:
    """The nodes after an [M, N] GEMM, as far as each is the only user of the one before.

    The op applies one factor for the rows and one for the columns. A product of two tensors or a
    reciprocal could leave fp32's range where eager's results do not, so it ends the fusion.
    """

    last: fx.Node
    of_rows: fx.Node | None = None
    of_columns: fx.Node | None = None
    constant: float = 1.0
    bias: fx.Node | None = None
    shape: Any = None  # the argument of the last reshape

    @classmethod
    def after(cls, gemm: fx.Node) -> "Scaling | None":
        scaling = cls(gemm)
        while (user := only_user(scaling.last)) and scaling._absorb(user):
            scaling.last = user
            # Otherwise Inductor too leaves out the roundings in a chain of pointwise nodes.
            if (
                torch_private.inductor_config.emulate_precision_casts
                and value(user).dtype.itemsize == 2
            ):
                break
        return scaling if value(scaling.last).dtype in FLOATS else None

    def _absorb(self, node: fx.Node) -> bool:
        before, after = value(self.last), node.meta.get("val")
        if not isinstance(after, Tensor) or not after.shape or not after.is_contiguous():
            return False
        if node.target in RESHAPES and is_same(after.shape[-1], before.shape[-1]):
            self.shape = node.args[1]
            return True
        if after.dtype not in FLOATS or not is_same(after.shape, before.shape) or node.kwargs:
            return False
        if node.target is CONVERT:
            return True
        if self.bias or len(node.args) != 2 or node.args[0] is node.args[1]:
            return False
        is_first = node.args[0] is self.last
        other, divides = _unexpanded(node.args[is_first]), node.target in _DIVIDE
        if node.target is aten.add.Tensor and self._is_for_columns(other):
            self.bias = other
            return True
        return (node.target in _MULTIPLY or (divides and is_first)) and self._scale(other, divides)

    def _scale(self, factor: Any, divides: bool) -> bool:
        if isinstance(factor, int | float) and factor:
            constant = self.constant / factor if divides else self.constant * factor
            if not 1 / _LARGEST_CONSTANT <= abs(constant) <= _LARGEST_CONSTANT:
                return False
            self.constant = constant
        elif divides:
            return False
        elif not self.of_rows and self._is_vector(factor, (*value(self.last).shape[:-1], 1)):
            self.of_rows = factor
        elif not self.of_columns and self._is_for_columns(factor):
            self.of_columns = factor
        else:
            return False
        return True

    def _is_for_columns(self, node: Any) -> bool:
        return self._is_vector(node, value(self.last).shape[-1:])

    def _is_vector(self, node: Any, shape: Any) -> bool:
        """Whether it has that shape but for leading ones, or is a single value."""
        found, like = value(node), value(self.last)
        if not isinstance(found, Tensor) or found.device != like.device:
            return False
        padded = [(*[1] * (like.dim() - len(each)), *each) for each in (found.shape, shape)]
        return is_same(found.numel(), 1) or is_same(*padded)

    def fuse(self, replacement: Replacement, a: fx.Node, b: fx.Node) -> fx.Node:
        call, like = replacement.call, value(self.last)

        def vector(node: fx.Node, shape: list[int], widens: bool) -> fx.Node:
            if widens or value(node).dtype not in FLOATS:
                node = call(CONVERT, node, torch.float32)
            is_shaped = value(node).dim() == len(shape)
            return node if is_shaped else call(aten.reshape.default, node, shape)

        def scale(factor: fx.Node | None, shape: list[int], constant: float) -> fx.Node:
            if not factor:
                return call(
                    aten.full.default, [], constant, dtype=torch.float32, device=like.device
                )
            factor = vector(factor, shape, constant != 1)
            return factor if constant == 1 else call(aten.mul.Tensor, factor, constant)

        a_scale = scale(self.of_rows, [-1, 1], self.constant)
        b_scale = scale(self.of_columns, [-1], 1.0)
        bias = self.bias and vector(self.bias, [-1], False)
        fused = call(I8_SCALED_DOT.overload, a, b, a_scale, b_scale, bias, None, like.dtype)
        return fused if self.shape is None else call(aten.reshape.default, fused, self.shape)
