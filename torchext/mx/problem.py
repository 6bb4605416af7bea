"""The MX ops' calls without their data, and the checks that every device shares."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchext.mx.formats import (
    BLOCK,
    FORMATS,
    OF_DTYPE,
    SCALE,
    SCALE_TYPES,
    padded_rows,
    swizzled_shape,
)
from torchext.runtime.checks import FLOATS, check_choice, check_devices
from torchext.runtime.specs import Spec, ceil_div, contiguous

HALVES = (torch.bfloat16, torch.float16)


def elements(size: int, dtype: torch.dtype) -> int:
    """Along the dimension in which MXFP4 packs two to a byte."""
    return size * OF_DTYPE[dtype].per_byte if dtype in OF_DTYPE else size


def _check_rank(op: str, name: str, tensor: Spec, form: str) -> None:
    """`form` names the dimensions, as in "E, K, N" or "..., K"."""
    names = form.split(", ")
    if len(tensor.shape) < len(names) - 1 if "..." in names else len(tensor.shape) != len(names):
        raise ValueError(f"ext::{op}: {name} has shape {list(tensor.shape)}, but must be [{form}]")


def _blocks(op: str, name: str, depth: int) -> int:
    if depth % BLOCK:
        raise ValueError(f"ext::{op}: {name} has K = {depth}, which must be a multiple of {BLOCK}")
    return depth // BLOCK


def _group_count(op: str, offs: Spec) -> int:
    check_choice(op, "offs", offs.dtype, [torch.int32])
    _check_rank(op, "offs", offs, "E")
    if offs.shape[0] == 0:
        raise ValueError(f"ext::{op}: offs is empty, but there must be at least one group")
    return offs.shape[0]


def _swizzled(op: str, name: str, plain: Spec, offs: Spec | None) -> Spec:
    _check_rank(op, name, plain, "M, C" if offs else "..., R, C")
    shape = swizzled_shape(plain.shape, offs and _group_count(op, offs))
    return contiguous(shape, plain.dtype, plain.device)


def scale_tiles(op: str, name: str, scale: Spec, plain: Sequence[int], is_ragged: bool) -> int:
    """Checks swizzled scales, given their plain shape. Returns the tiles in a row of tiles.

    triton_kernels rounds those up to an even number.
    """
    check_choice(op, name, scale.dtype, SCALE_TYPES)
    *stack, rows, blocks = plain
    least, count = ceil_div(blocks, 4), math.prod(scale.shape)
    width = 4 * scale.shape[2] if len(scale.shape) == 5 else math.prod(scale.shape[-1:])
    for tiles in (least, least + least % 2):
        # Ragged scales may have any number of rows. Those of one group are also dense ones.
        is_as_wide = is_ragged and (len(scale.shape) == 1 or width == 4 * tiles)
        fits = is_as_wide and count >= rows * 4 * tiles
        fits = fits or count == math.prod(stack) * padded_rows(rows) * 4 * tiles
        if fits:
            return tiles
    wanted = f"[{rows} + 128 * E, {4 * least}]" if is_ragged else list(swizzled_shape((*plain,)))
    raise ValueError(
        f"ext::{op}: {name} has shape {list(scale.shape)}, but must be what swizzle_scales makes "
        f"of scales of shape {list(plain)}, which is {wanted}"
    )


def quantize_results(
    x: Spec, offs: Spec | None, format: str, rounding: str, swizzle: bool
) -> tuple[Spec, Spec]:
    op = "mx_quantize"
    check_choice(op, "x", x.dtype, FLOATS)
    check_choice(op, "format", format, FORMATS)
    check_choice(op, "rounding", rounding, ("rceil", "floor"))
    _check_rank(op, "x", x, "..., K")
    check_devices(op, {"x": x, "offs": offs})
    if offs and not swizzle:
        raise ValueError(f"ext::{op}: offs is given, but only swizzle=True has a use for it")
    *outer, depth = x.shape
    scale = contiguous([*outer, _blocks(op, "x", depth)], SCALE, x.device)
    data = contiguous([*outer, depth // FORMATS[format].per_byte], FORMATS[format].dtype, x.device)
    return data, _swizzled(op, "x", scale, offs) if swizzle else scale


def dequantize_result(data: Spec, scale: Spec, dtype: torch.dtype, swizzled: bool) -> Spec:
    op = "mx_dequantize"
    check_choice(op, "data", data.dtype, OF_DTYPE)
    check_choice(op, "scale", scale.dtype, SCALE_TYPES)
    check_choice(op, "dtype", dtype, FLOATS)
    _check_rank(op, "data", data, "..., R, K" if swizzled else "..., K")
    check_devices(op, {"data": data, "scale": scale})
    *outer, depth = *data.shape[:-1], elements(data.shape[-1], data.dtype)
    plain = (*outer, _blocks(op, "data", depth))
    if swizzled:
        scale_tiles(op, "scale", scale, plain, is_ragged=False)
    elif scale.shape != plain:
        raise ValueError(
            f"ext::{op}: scale has shape {list(scale.shape)}, but must be {list(plain)}: one for "
            f"each {BLOCK} elements"
        )
    return contiguous([*outer, depth], dtype, data.device)


def swizzle_result(scale: Spec, offs: Spec | None) -> Spec:
    op = "swizzle_scales"
    check_choice(op, "scale", scale.dtype, SCALE_TYPES)
    check_devices(op, {"scale": scale, "offs": offs})
    return _swizzled(op, "scale", scale, offs)


def round_result(x: Spec, offs: Spec) -> Spec:
    op = "mx_round_columns"
    check_choice(op, "x", x.dtype, HALVES)
    _check_rank(op, "x", x, "M, K")
    _group_count(op, offs)
    _blocks(op, "x", x.shape[1])
    check_devices(op, {"x": x, "offs": offs})
    return contiguous(x.shape, torch.bfloat16, x.device)


def _check_scaled(op: str, name: str, operand: Spec, scale: Spec | None) -> None:
    check_choice(op, name, operand.dtype, [*HALVES, *OF_DTYPE])
    if (operand.dtype in OF_DTYPE) != (scale is not None):
        need = "takes no" if scale else "is MX data and needs"
        raise ValueError(f"ext::{op}: {name} is {operand.dtype}, so it {need} {name}_scale")


def _check_depths(op: str, operands: dict[str, Spec]) -> int:
    (left_name, left), (right_name, right) = operands.items()
    depth, other = elements(left.shape[-1], left.dtype), elements(right.shape[-2], right.dtype)
    if depth != other:
        raise ValueError(
            f"ext::{op}: {left_name} has shape {list(left.shape)} and {right_name} "
            f"{list(right.shape)}, but their K, {depth} and {other}, must match"
        )
    return depth


class Ragged(NamedTuple):
    """A call of ragged_matmul."""

    x: Spec
    w: Spec
    offs: Spec
    x_scale: Spec | None = None
    w_scale: Spec | None = None
    bias: Spec | None = None
    out_dtype: torch.dtype | None = None
    fast: bool = False
    swiglu: tuple[float, ...] | None = None

    def inputs(self) -> dict[str, Spec | None]:
        return {name: getattr(self, name) for name in self._fields[:6]}

    @property
    def depth(self) -> int:
        return elements(self.x.shape[1], self.x.dtype)

    def tiles_of_x(self) -> int:
        assert self.x_scale
        plain = self.x.shape[0], _blocks("ragged_matmul", "x", self.depth)
        return scale_tiles("ragged_matmul", "x_scale", self.x_scale, plain, is_ragged=True)

    def tiles_of_w(self) -> int:
        assert self.w_scale
        plain = *self.w.shape[::2], _blocks("ragged_matmul", "w", self.depth)
        return scale_tiles("ragged_matmul", "w_scale", self.w_scale, plain, is_ragged=False)


def ragged_result(call: Ragged) -> Spec:
    op, (x, w, offs, x_scale, w_scale, bias, *_) = "ragged_matmul", call
    _check_scaled(op, "x", x, x_scale)
    _check_scaled(op, "w", w, w_scale)
    _check_rank(op, "x", x, "M, K")
    _check_rank(op, "w", w, "E, K, N")
    check_devices(op, call.inputs())
    _check_depths(op, {"x": x, "w": w})
    experts, _, columns = w.shape
    if _group_count(op, offs) != experts:
        raise ValueError(f"ext::{op}: offs has {offs.shape[0]} groups, but w has {experts} experts")
    working = torch.bfloat16 if x_scale else x.dtype
    if x_scale:
        call.tiles_of_x()
    if w_scale:
        call.tiles_of_w()
    else:
        check_choice(op, f"w, if it is not MX data and x is {x.dtype},", w.dtype, [working])
    if bias:
        check_choice(op, "bias", bias.dtype, FLOATS)
        if bias.shape != (experts, columns):
            shapes = f"{list(bias.shape)}, but must be {[experts, columns]}"
            raise ValueError(f"ext::{op}: bias has shape {shapes}: a row for each expert")
    if call.swiglu is not None:
        if len(call.swiglu) != 3 or not call.swiglu[1] > 0:
            wanted = "[alpha, limit, up_offset], with a positive limit"
            raise ValueError(f"ext::{op}: swiglu is {list(call.swiglu)}, but must be {wanted}")
        if columns % 2:
            raise ValueError(f"ext::{op}: w has N = {columns}, which swiglu needs to be even")
        columns //= 2
    check_choice(op, "out_dtype", call.out_dtype or working, FLOATS)
    return contiguous([x.shape[0], columns], call.out_dtype or working, x.device)


def outer_result(
    a: Spec,
    b: Spec,
    offs: Spec,
    a_scale: Spec | None,
    b_scale: Spec | None,
    out_dtype: torch.dtype | None,
) -> Spec:
    op = "ragged_outer"
    _check_scaled(op, "a", a, a_scale)
    _check_scaled(op, "b", b, b_scale)
    _check_rank(op, "a", a, "R, K")
    _check_rank(op, "b", b, "K, N")
    check_devices(op, {"a": a, "b": b, "offs": offs, "a_scale": a_scale, "b_scale": b_scale})
    depth, groups = _check_depths(op, {"a": a, "b": b}), _group_count(op, offs)
    working = torch.bfloat16 if a_scale else a.dtype
    check_choice(op, "b, to go with a,", torch.bfloat16 if b_scale else b.dtype, [working])
    for name, scale, rows in (("a", a_scale, a.shape[0]), ("b", b_scale, b.shape[1])):
        if scale:
            check_choice(op, f"{name}_scale", scale.dtype, SCALE_TYPES)
            least = padded_rows(rows), _blocks(op, name, depth)
            if math.prod(scale.shape) < math.prod(least):
                shapes = f"{list(scale.shape)}, but must be [{least[0]}, {least[1]} + 4 * E]"
                raise ValueError(f"ext::{op}: {name}_scale has shape {shapes}")
    check_choice(op, "out_dtype", out_dtype or working, FLOATS)
    return contiguous([groups, a.shape[0], b.shape[1]], out_dtype or working, a.device)


def quantized_result(a: Spec, b: Spec, offs: Spec) -> Spec:
    op = "mx_quantized_product"
    check_choice(op, "a", a.dtype, HALVES)
    check_choice(op, "b, to go with a,", b.dtype, [a.dtype])
    _check_rank(op, "a", a, "M, K")
    _check_rank(op, "b", b, "K, N" if len(b.shape) < 3 else "E, K, N")
    check_devices(op, {"a": a, "b": b, "offs": offs})
    _check_depths(op, {"a": a, "b": b})
    groups, is_outer = _group_count(op, offs), len(b.shape) == 2
    if not is_outer and groups != b.shape[0]:
        raise ValueError(f"ext::{op}: offs has {groups} groups, but b has {b.shape[0]} experts")
    if a.shape[not is_outer] % BLOCK or b.shape[-1] % BLOCK:
        raise ValueError(
            f"ext::{op}: a has shape {list(a.shape)} and b {list(b.shape)}, but the matrices' "
            f"sizes must be multiples of {BLOCK}, except for the one that offs divides"
        )
    return contiguous([groups] * is_outer + [a.shape[0], b.shape[-1]], a.dtype, a.device)
