"""The MX ops in plain PyTorch: their definitions, and their implementations on a CPU."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchext.mx import layout
from torchext.mx.formats import BLOCK, FORMATS, OF_DTYPE, SCALE, Format, swizzled_shape
from torchext.mx.problem import Ragged, elements, scale_tiles
from torchext.runtime.specs import ceil_div, spec, specs_of

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _scale_values(scale: Tensor) -> Tensor:
    """For each element."""
    return scale.view(SCALE).double().repeat_interleave(BLOCK, -1)


def _encode(values: Tensor, format: Format) -> Tensor:
    """To the nearest even, saturating."""
    if format.per_byte == 1:
        codes = values.clamp(-format.largest, format.largest).to(format.dtype).view(torch.uint8)
        return codes.where(~values.isnan(), 0x7F)
    sizes, codes = values.abs().nan_to_num(nan=6), 8 * (values.signbit() & ~values.isnan())
    for code in range(1, 8):
        middle = (_E2M1[code - 1] + _E2M1[code]) / 2
        codes += sizes > middle if code % 2 else sizes >= middle
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def quantize(x: Tensor, format: Format, rounding: str) -> tuple[Tensor, Tensor]:
    x = x.detach().float()
    largest = x.unflatten(-1, (x.shape[-1] // BLOCK, BLOCK)).abs().amax(-1)
    fraction, exponent = largest.frexp()
    top_fraction, top_exponent = math.frexp(format.largest)
    exponent += (fraction > top_fraction).int() * (rounding == "rceil") - top_exponent
    scale = (exponent + 127).clamp(min=0) * (largest > 0)
    scale = scale.where(largest.isfinite(), layout.NAN_SCALE).to(torch.uint8).contiguous()
    data = _encode((x / _scale_values(scale)).float(), format)
    return data.contiguous().view(format.dtype), scale.view(SCALE)


def exact_values(data: Tensor, scale: Tensor) -> Tensor:
    """In float64, from plain scales."""
    if OF_DTYPE[data.dtype].per_byte == 1:
        return data.double() * _scale_values(scale)
    codes = data.view(torch.uint8).long()
    sizes = torch.tensor(_E2M1, dtype=torch.float64, device=data.device)
    values = torch.cat([sizes, -sizes])[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]
    return values * _scale_values(scale)


def unswizzled(scale: Tensor, data: Tensor) -> Tensor:
    plain = (*data.shape[:-1], elements(data.shape[-1], data.dtype) // BLOCK)
    tiles = scale_tiles("mx_dequantize", "scale", spec(scale), plain, is_ragged=False)
    return layout.gathered(scale, layout.stacked_places(plain, tiles, scale.device))


def swizzle(scale: Tensor, offs: Tensor | None) -> Tensor:
    shape, tiles = tuple(scale.shape), ceil_div(scale.shape[-1], 4)
    plain = scale.view(torch.uint8)
    swizzled = plain.new_zeros(swizzled_shape(shape, None if offs is None else len(offs)))
    if offs is None:
        places = layout.stacked_places(shape, tiles, scale.device)
    else:
        places = layout.ragged_places(offs, shape[0], shape[1], tiles)
    swizzled.view(-1)[places] = plain[: len(places)]
    return swizzled.view(scale.dtype)


def _groups(offs: Tensor, rows: int) -> list[slice]:
    return list(map(slice, *(bounds.tolist() for bounds in layout.group_bounds(offs, rows))))


def without_tail(x: Tensor, offs: Tensor) -> Tensor:
    """With zeros in the rows past the last offset."""
    return torch.nn.functional.pad(
        x[: (end := _groups(offs, len(x))[-1].stop)], (0, 0, 0, len(x) - end)
    )


def round_columns(x: Tensor, offs: Tensor) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.bfloat16)
    groups = _groups(offs, len(x))
    for rows in (*groups, slice(groups[-1].stop, None)):
        count = len(x[rows])
        columns = torch.nn.functional.pad(x[rows].T, (0, -count % BLOCK))
        out[rows] = exact_values(*quantize(columns, FORMATS["mxfp8"], "rceil"))[:, :count].T
    return out


def swiglu(y: Tensor, alpha: float, limit: float, up_offset: float) -> Tensor:
    """Of neighbouring columns: gate, up, gate, up."""
    gate, up = y[:, ::2].clamp(max=limit), y[:, 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + up_offset)


def ragged_matmul(
    tensors: Sequence[Tensor | None], dtype: torch.dtype, gating: Sequence[float] | None
) -> Tensor:
    call, (x, w, offs, x_scale, w_scale, bias) = Ragged(*specs_of(tensors)), tensors
    assert x is not None and w is not None and offs is not None
    out = torch.zeros(len(x), w.shape[2], dtype=torch.float64, device=x.device)
    if x_scale is not None:
        places = layout.ragged_places(offs, len(x), call.depth // BLOCK, call.tiles_of_x())
        x = exact_values(x[: len(places)], layout.gathered(x_scale, places))
    w_scale = None if w_scale is None else unswizzled(w_scale, w.mT)
    for expert, rows in enumerate(_groups(offs, len(out))):
        weights = w[expert] if w_scale is None else exact_values(w[expert].T, w_scale[expert]).T
        out[rows] = x[rows].double() @ weights.double() + (0 if bias is None else bias[expert])
    return (swiglu(out, *gating) if gating else out).to(dtype)


def ragged_outer(a: Tensor, b: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
    products = [a[:, k].double() @ b[k].double() for k in _groups(offs, len(b))]
    return torch.stack(products).to(dtype)
