"""Quantised weights as checkpoints store them, which is compressed-tensors' layout.

Every tensor may have leading dimensions, before those of one matrix of [N, K].
"""

import abc
import math
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext.quant import reference
from torchext.quant.formats import E8M0, MXFP4, MXFP8, QuantFormat
from torchext.quant.scaled import CHUNK, nibbles_of
from torchext.runtime.checks import FLOATS, check_choice
from torchext.runtime.sizes import ceil_div, round_up

FP8 = torch.float8_e4m3fn
_FP8_LARGEST, _E2M1_LARGEST, _BLOCK = 448, 6, 128
_TINY = torch.finfo(torch.float32).tiny
_ops = torch.ops.ext


class GemmOperands(NamedTuple):
    """A stack of weights as `ext::ragged_matmul` takes it, but for data's transposition."""

    data: Tensor  # [E, N, K], packed along K
    format: str  # empty for MX
    scale: Tensor | None
    row_scale: Tensor | None


class QuantizedWeight(NamedTuple):
    format: str
    data: Tensor
    scale: Tensor
    zero_point: Tensor | None = None  # of int4, unless it is symmetric
    global_scale: Tensor | None = None  # of NVFP4, which is divided by it

    @property
    def form(self) -> "StandardForm":
        return FORMS[self.format]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.data.shape[-1] * self.form.per_element

    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._asdict().items() if isinstance(each, Tensor)}

    def select(self, *index: int | None) -> "QuantizedWeight":
        """Indexes the leading dimensions."""
        return self._replace(**{name: each[index] for name, each in self.tensors().items()})  # type: ignore[arg-type]

    def dequantize(self) -> Tensor:
        """Returns fp32."""
        return self.form.dequantize(self)

    def for_gemms(self) -> GemmOperands:
        """Takes [E, parts, N, K], and gives a row of each part in turn.

        So a GEMM's epilogue has a gate beside its up. The data is copied unless it lies that way.
        """
        if (parts := self.data.shape[1]) > 2:
            raise ValueError(f"a stack of weights has one part or two, but there are {parts}")
        data, format, words, row_scale = self.form.operands(self)
        data = rows_in_turn(data)
        if words is not None:
            words = _ops.swizzle_scales(reinterpreted(rows_in_turn(words), torch.uint8))
        if row_scale is not None:
            row_scale = rows_in_turn(row_scale.float().expand(self.data.shape[:3])).contiguous()
        return GemmOperands(data, format, words, row_scale)


class StandardForm(abc.ABC):
    dtype: ClassVar[torch.dtype]  # of the data
    per_element: ClassVar[int] = 1  # weights in one element of the data
    k_multiple: ClassVar[int] = 1
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = FLOATS
    scale_name: ClassVar[str] = "weight_scale"

    @property
    def names(self) -> dict[str, str]:
        """Each tensor's name in a checkpoint."""
        return {
            "data": "weight" if self.per_element == 1 else "weight_packed",
            "scale": self.scale_name,
            "zero_point": "weight_zero_point",
            "global_scale": "weight_global_scale",
        }

    @abc.abstractmethod
    def scale_shape(self, rows: int, columns: int, found: torch.Size) -> tuple[int, int]: ...

    @abc.abstractmethod
    def quantize(self, weight: Tensor, group_size: int | None) -> tuple[Tensor | None, ...]:
        """Returns the tensors of a QuantizedWeight."""

    @abc.abstractmethod
    def dequantize(self, w: QuantizedWeight) -> Tensor: ...

    @abc.abstractmethod
    def operands(self, w: QuantizedWeight) -> GemmOperands:
        """Leaves the leading dimensions as they are, and the scale words plain."""


def reinterpreted(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Views the last dimension as another type. `view` trips on the stride of a dimension of 1."""
    flat = values.contiguous().as_strided((values.numel(),), (1,)).view(dtype)
    return flat.view(*values.shape[:-1], values.shape[-1] * values.itemsize // dtype.itemsize)


def rows_in_turn(parts: Tensor) -> Tensor:
    """Turns [E, parts, N, ...] into [E, N * parts, ...]."""
    return parts.transpose(1, 2).flatten(1, 2)


def _repeated(values: Tensor, times: int, dim: int, size: int) -> Tensor:
    return values.repeat_interleave(times, dim).narrow(dim, 0, size)


def _to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-_FP8_LARGEST, _FP8_LARGEST).to(FP8)


class _Fp8Row(StandardForm):
    dtype, largest, kernel_format = FP8, _FP8_LARGEST, "fp8_row"

    def scale_shape(self, rows: int, columns: int, found: torch.Size) -> tuple[int, int]:
        return rows, 1

    def quantize(self, weight: Tensor, group_size: int | None) -> tuple[Tensor | None, ...]:
        scale = (weight.float().abs().amax(-1, keepdim=True) / self.largest).clamp(min=_TINY)
        codes = weight / scale
        return _to_fp8(codes) if self.dtype == FP8 else codes.round().to(self.dtype), scale

    def dequantize(self, w: QuantizedWeight) -> Tensor:
        return w.data.float() * w.scale.float()

    def operands(self, w: QuantizedWeight) -> GemmOperands:
        return GemmOperands(w.data, self.kernel_format, None, w.scale[..., 0])


class _Int8(_Fp8Row):
    dtype, largest, kernel_format = torch.int8, 127, "int8"


class _Fp8Block(StandardForm):
    dtype, scale_name = FP8, "weight_scale_inv"  # which multiplies, despite its name
    scale_dtypes = (*FLOATS, E8M0)

    def scale_shape(self, rows: int, columns: int, found: torch.Size) -> tuple[int, int]:
        return ceil_div(rows, _BLOCK), ceil_div(columns, _BLOCK)

    def _for_each_weight(self, scale: Tensor, shape: torch.Size) -> Tensor:
        return _repeated(_repeated(scale.float(), _BLOCK, -2, shape[-2]), _BLOCK, -1, shape[-1])

    def quantize(self, weight: Tensor, group_size: int | None) -> tuple[Tensor | None, ...]:
        sizes = F.pad(weight.abs(), (0, -weight.shape[-1] % _BLOCK, 0, -weight.shape[-2] % _BLOCK))
        largest = sizes.unflatten(-1, (-1, _BLOCK)).unflatten(-3, (-1, _BLOCK)).amax((-1, -3))
        scale = (largest.float() / _FP8_LARGEST).clamp(min=_TINY)
        return _to_fp8(weight / self._for_each_weight(scale, weight.shape)), scale

    def dequantize(self, w: QuantizedWeight) -> Tensor:
        return w.data.float() * self._for_each_weight(w.scale, w.data.shape)

    def operands(self, w: QuantizedWeight) -> GemmOperands:
        scale = _repeated(w.scale.float(), _BLOCK, -2, w.data.shape[-2])
        return GemmOperands(w.data, "fp8_block", *block_scale_words(scale))


def block_scale_words(scale: Tensor) -> tuple[Tensor, Tensor]:
    """Divides each row's scales by their largest, as the GEMMs need. Returns both."""
    largest = scale.abs().amax(-1, keepdim=True)
    return (scale / largest).where(largest > 0, 0), largest[..., 0]


def pack_nibbles(codes: Tensor) -> Tensor:
    """Packs the last dimension into int32, with zeros up to a multiple of eight."""
    codes = F.pad(codes.to(torch.uint8), (0, -codes.shape[-1] % 8))
    return reinterpreted(codes[..., ::2] + 16 * codes[..., 1::2], torch.int32)


def unpack_nibbles(words: Tensor) -> Tensor:
    return nibbles_of(reinterpreted(words, torch.uint8))


class _Int4(StandardForm):
    dtype, per_element, k_multiple = torch.int32, 8, 32

    def scale_shape(self, rows: int, columns: int, found: torch.Size) -> tuple[int, int]:
        """Any group of a multiple of 32 will do."""
        groups = found[-1] if found and found[-1] and columns % (32 * found[-1]) == 0 else None
        return rows, groups or columns // math.gcd(columns, CHUNK)

    def quantize(self, weight: Tensor, group_size: int | None) -> tuple[Tensor | None, ...]:
        groups = weight.float().unflatten(-1, (-1, group_size or math.gcd(weight.shape[-1], CHUNK)))
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        scale = ((high - low) / 15).to(weight.dtype if weight.dtype in FLOATS else torch.float32)
        step = scale.float().where(scale > 0, 1)
        zero = (-low / step).round().clamp(0, 15)
        codes = ((groups / step[..., None]).round() + zero[..., None]).clamp(0, 15)
        return pack_nibbles(codes.flatten(-2)), scale, pack_nibbles(zero.mT).mT.contiguous()

    def _zeros(self, w: QuantizedWeight) -> Tensor:
        if w.zero_point is None:
            return torch.full_like(w.scale, 8, dtype=torch.uint8)
        return unpack_nibbles(w.zero_point.mT).mT[..., : w.data.shape[-2], :]

    def dequantize(self, w: QuantizedWeight) -> Tensor:
        codes = unpack_nibbles(w.data).float().unflatten(-1, (w.scale.shape[-1], -1))
        return ((codes - self._zeros(w)[..., None]) * w.scale.float()[..., None]).flatten(-2)

    def operands(self, w: QuantizedWeight) -> GemmOperands:
        columns, groups = w.shape[-1], w.scale.shape[-1]
        covered = CHUNK if groups == 1 else math.gcd(columns // groups, CHUNK)  # by a word
        bits = w.scale.float().view(torch.int32)
        words = (bits + 128 * w.scale.isfinite()).int() & -256 | self._zeros(w)
        words = _repeated(
            words, ceil_div(columns // groups, covered), -1, ceil_div(columns, covered)
        )
        words = F.pad(words, (0, -words.shape[-1] % (CHUNK // covered)))
        suffix = "_bf16" if w.scale.dtype == torch.bfloat16 and covered < CHUNK else ""
        return GemmOperands(w.data.view(torch.uint8), f"int4_g{covered}{suffix}", words, None)


class _Nvfp4(StandardForm):
    dtype, per_element, k_multiple, scale_dtypes = torch.uint8, 2, 16, (FP8,)

    def scale_shape(self, rows: int, columns: int, found: torch.Size) -> tuple[int, int]:
        return rows, columns // self.k_multiple

    def quantize(self, weight: Tensor, group_size: int | None) -> tuple[Tensor | None, ...]:
        blocks = weight.float().unflatten(-1, (-1, self.k_multiple))
        largest = blocks.abs().amax(-1)
        overall = largest.amax((-1, -2))[..., None]
        global_scale = (_FP8_LARGEST * _E2M1_LARGEST / overall).where(overall != 0, 1)
        scale = _to_fp8(largest * global_scale[..., None] / _E2M1_LARGEST)
        steps = (scale.float() / global_scale[..., None]).clamp(min=_TINY)
        codes = reference.encode((blocks / steps[..., None]).flatten(-2), MXFP4)
        return codes, scale, None, global_scale

    def dequantize(self, w: QuantizedWeight) -> Tensor:
        assert w.global_scale is not None
        scales = w.scale.float().repeat_interleave(self.k_multiple, -1)
        return reference.e2m1_values(w.data, torch.float32) * scales / w.global_scale[..., None]

    def operands(self, w: QuantizedWeight) -> GemmOperands:
        assert w.global_scale is not None
        codes, per_chunk = w.scale.view(torch.uint8), CHUNK // self.k_multiple
        words = F.pad(codes, (0, round_up(codes.shape[-1], per_chunk) - codes.shape[-1]))
        return GemmOperands(w.data, "nvfp4", words, 1 / w.global_scale.float())


class _Mxfp8(StandardForm):
    dtype, k_multiple, scale_dtypes = FP8, 32, (torch.uint8, E8M0)
    mx: ClassVar[QuantFormat] = MXFP8

    def scale_shape(self, rows: int, columns: int, found: torch.Size) -> tuple[int, int]:
        return rows, columns // self.k_multiple

    def quantize(self, weight: Tensor, group_size: int | None) -> tuple[Tensor | None, ...]:
        data, scale = _ops.mx_quantize(
            weight if weight.dtype in FLOATS else weight.float(), self.mx.name
        )
        return data, scale.view(torch.uint8)

    def dequantize(self, w: QuantizedWeight) -> Tensor:
        return _ops.mx_dequantize(w.data, w.scale, torch.float32)

    def operands(self, w: QuantizedWeight) -> GemmOperands:
        return GemmOperands(w.data, "", w.scale.view(torch.uint8), None)


class _Mxfp4(_Mxfp8):
    dtype, per_element, mx = torch.uint8, 2, MXFP4


FORMS: dict[str, StandardForm] = {
    "fp8_block": _Fp8Block(),
    "fp8_row": _Fp8Row(),
    "int8": _Int8(),
    "int4": _Int4(),
    "nvfp4": _Nvfp4(),
    "mxfp8": _Mxfp8(),
    "mxfp4": _Mxfp4(),
}


def k_multiple(format: str, group_size: int | None = None) -> int:
    """Checks both, and returns what K must be a multiple of."""
    check_choice("quantize", "format", format, FORMS)
    if group_size is not None and (format != "int4" or group_size < 32 or group_size % 32):
        raise ValueError(
            f"group_size is for int4, in multiples of 32, but is {group_size} for {format}"
        )
    return group_size or FORMS[format].k_multiple


def quantize_weight(weight: Tensor, format: str, group_size: int | None = None) -> QuantizedWeight:
    """Rounds to the nearest. int4 has zero points, and by default the largest group up to 128."""
    multiple = k_multiple(format, group_size)
    if not weight.is_floating_point() or weight.dtype.itemsize < 2:
        raise TypeError(f"the weight to quantise must have 16 bits or more, but is {weight.dtype}")
    if weight.ndim < 2 or 0 in weight.shape or weight.shape[-1] % multiple:
        raise ValueError(
            f"{format} needs a weight of [N, K] that is not empty, with K a multiple of "
            f"{multiple}, but it is {list(weight.shape)}"
        )
    tensors = FORMS[format].quantize(weight.detach().contiguous(), group_size)
    return QuantizedWeight(format, *tensors)  # type: ignore[arg-type]


def check_weight(name: str, w: QuantizedWeight) -> None:
    """Raises unless every tensor fits the data. They may be on the meta device."""
    multiple, form = k_multiple(w.format), w.form
    if w.data.ndim < 2 or w.data.dtype != form.dtype or w.shape[-1] % multiple:
        raise ValueError(
            f"{name}: {w.format} needs {form.names['data']} as a matrix of {form.dtype}, with K a "
            f"multiple of {multiple}, but it is {w.data.dtype} of shape {list(w.data.shape)}"
        )
    *stack, rows, columns = w.shape
    scale_shape = form.scale_shape(rows, columns, w.scale.shape)
    wanted = {"scale": (scale_shape, form.scale_dtypes)}
    if w.format == "nvfp4":
        wanted["global_scale"] = (1,), (torch.float32,)  # type: ignore[assignment]
    if w.format == "int4" and w.zero_point is not None:
        wanted["zero_point"] = (ceil_div(rows, 8), scale_shape[1]), (torch.int32,)
    tensors = w.tensors()
    for field in dict.fromkeys([*wanted, *tensors]):
        if field == "data":
            continue
        if field not in wanted:
            raise ValueError(f"{name}: {w.format} takes no {form.names[field]}")
        if field not in tensors:
            raise ValueError(f"{name}: {w.format} needs {form.names[field]}, which is missing")
        (shape, dtypes), found = wanted[field], tensors[field]
        if found.shape != (*stack, *shape) or found.dtype not in dtypes:
            raise ValueError(
                f"{name}: {form.names[field]} is {found.dtype} of shape {list(found.shape)}, but "
                f"{w.format} of {[rows, columns]} needs {' or '.join(map(str, dtypes))} of shape "
                f"{[*stack, *shape]}"
            )


def stack_weights(name: str, weights: list[QuantizedWeight]) -> QuantizedWeight:
    """Adds a leading dimension."""

    def kind(w: QuantizedWeight) -> object:
        return w.format, {field: (t.dtype, list(t.shape)) for field, t in w.tensors().items()}

    first = weights[0]
    if other := next((each for each in weights if kind(each) != kind(first)), None):
        raise ValueError(f"{name}: its matrices differ: {kind(first)}, but also {kind(other)}")
    stacked = {
        field: torch.stack([getattr(w, field) for w in weights]) for field in first.tensors()
    }
    return first._replace(**stacked)  # type: ignore[arg-type]
