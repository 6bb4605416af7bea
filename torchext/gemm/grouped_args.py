"""The records of the grouped GEMMs. Each `*_results` checks a call and describes what it gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from torchext.quant import swizzle
from torchext.quant.formats import DATA_DTYPES, MXFP8, SCALED_FORMATS, QuantFormat, format_of
from torchext.quant.groups import group_count
from torchext.quant.scaled import ScaledWeightArgs, check_scaled_weights
from torchext.runtime.args import OpArgs, T, TensorArg
from torchext.runtime.checks import FLOATS, HALVES, check_choice, check_devices, check_rank
from torchext.runtime.tensor_meta import TensorMeta, contiguous, meta_of

ALL_ROWS = 2**31 - 1  # as an offset, since one counts as at most the number of rows
_OF_EACH_SIBLING = ("w", "offs", "w_scale", "bias", "row_scale")


def _operand_format(
    op: str, name: str, operand: Tensor | TensorMeta, scale: Tensor | TensorMeta | None
) -> QuantFormat | None:
    """Checks an operand's types, and returns its format, or None for 16-bit values."""
    check_choice(op, name, operand.dtype, [*HALVES, *DATA_DTYPES])
    if (operand.dtype in HALVES) != (scale is None):
        need = "is MX data and needs" if scale is None else "takes no"
        raise ValueError(f"ext::{op}: {name} is {operand.dtype}, so it {need} {name}_scale")
    return None if scale is None else format_of(op, operand, scale, (name, f"{name}_scale"))


def transposed(matrices: T) -> T:
    return matrices.transposed() if isinstance(matrices, TensorMeta) else matrices.mT


def _unpacked(size: int, format: QuantFormat | None) -> int:
    return size * format.per_byte if format else size


def check_swiglu(op: str, constants: Sequence[float]) -> None:
    if len(constants) != 3 or not constants[1] > 0:
        wanted = "[alpha, limit, up_offset], with a positive limit"
        raise ValueError(f"ext::{op}: swiglu is {list(constants)}, but must be {wanted}")


def _check_k(op: str, operands: dict[str, TensorMeta], k_sizes: tuple[int, int]) -> None:
    if k_sizes[0] != k_sizes[1]:
        (a_name, a), (b_name, b) = operands.items()
        raise ValueError(
            f"ext::{op}: {a_name} has shape {list(a.shape)} and {b_name} {list(b.shape)}, but "
            f"their K, {k_sizes[0]} and {k_sizes[1]}, must match"
        )


@dataclass(eq=False)
class RaggedMatmulArgs(OpArgs[T]):
    """An M-grouped GEMM: each group of x's rows times its expert's matrix."""

    x: Annotated[T, TensorArg(".k", gradient=True)]
    w: Annotated[T, TensorArg("ekn", gradient=True)]
    offs: Annotated[T, TensorArg(".")]
    x_scale: Annotated[T | None, TensorArg("", saved=False)] = None
    w_scale: Annotated[T | None, TensorArg("e+")] = None
    bias: Annotated[T | None, TensorArg("en", gradient=True, saved=False)] = None
    out_dtype: torch.dtype | None = None
    fast: bool = False
    swiglu: Sequence[float] | None = None
    format: str = ""  # of weights that are quantised, but not as MX
    row_scale: Annotated[T | None, TensorArg("en")] = None
    quantize_x: bool = False  # allows that, where tensor cores then take the weights as they are

    @property
    def x_format(self) -> QuantFormat | None:
        return _operand_format("ragged_matmul", "x", self.x, self.x_scale)

    @property
    def w_format(self) -> QuantFormat | None:
        if self.format:
            check_choice("ragged_matmul", "format", self.format, SCALED_FORMATS)
            return SCALED_FORMATS[self.format]
        return _operand_format("ragged_matmul", "w", self.w, self.w_scale)

    def scaled_weights(self) -> ScaledWeightArgs[T]:
        """Returns the call that dequantises weights which have a `format`."""
        data = transposed(self.w)
        return ScaledWeightArgs(data, self.format, self.w_scale, self.row_scale, self.compute_dtype)

    @property
    def k_size(self) -> int:
        return _unpacked(self.x.shape[1], self.x_format)

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.x.dtype if self.x_scale is None else torch.bfloat16

    def x_scale_tiles(self) -> int:
        """Checks the shape of x's scales, and returns their tiles along K."""
        op, format = "ragged_matmul", self.x_format
        assert format and self.x_scale is not None
        plain = self.x.shape[0], format.blocks(op, "x", self.k_size)
        return swizzle.tiles_per_row(op, "x_scale", meta_of(self.x_scale), plain, is_ragged=True)

    def w_scale_tiles(self) -> int:
        """Checks the shape of w's scales, and returns their tiles along K."""
        if self.format:
            return self.scaled_weights().scale_tiles
        op, format = "ragged_matmul", self.w_format
        assert format and self.w_scale is not None
        plain = self.w.shape[0], self.w.shape[2], format.blocks(op, "w", self.k_size)
        return swizzle.tiles_per_row(op, "w_scale", meta_of(self.w_scale), plain, is_ragged=False)


@dataclass(eq=False)
class SiblingMatmulsArgs(OpArgs[T]):
    """Each list has the argument of each `ragged_matmul`. The last three may be empty."""

    x: Annotated[T, TensorArg("..")]
    w: Annotated[Sequence[T], TensorArg("")]
    offs: Annotated[Sequence[T], TensorArg("")]
    w_scale: Annotated[Sequence[T], TensorArg("")]
    bias: Annotated[Sequence[T], TensorArg("")]
    row_scale: Annotated[Sequence[T], TensorArg("")]
    format: str
    quantize_x: bool

    @classmethod
    def of(cls, calls: Sequence[RaggedMatmulArgs[T]]) -> "SiblingMatmulsArgs[T]":
        lists = {
            name: [getattr(each, name) for each in calls if getattr(each, name) is not None]
            for name in _OF_EACH_SIBLING
        }
        return cls(x=calls[0].x, format=calls[0].format, quantize_x=calls[0].quantize_x, **lists)

    def each(self) -> list[RaggedMatmulArgs[T]]:
        lists = {name: getattr(self, name) for name in _OF_EACH_SIBLING}
        lists = {name: given for name, given in lists.items() if given or name == "offs"}
        for name, given in lists.items():
            if len(given) != len(self.w):
                counts = f"w has {len(self.w)} tensors, but {name} has {len(given)}"
                raise ValueError(f"ext::sibling_matmuls: {counts}")
        shared: dict[str, Any] = {"x": self.x, "format": self.format, "quantize_x": self.quantize_x}
        return [
            RaggedMatmulArgs(**shared, **{name: given[index] for name, given in lists.items()})
            for index in range(len(self.w))
        ]


def ragged_matmul_results(args: RaggedMatmulArgs[TensorMeta]) -> list[TensorMeta]:
    op, x, w = "ragged_matmul", args.x, args.w
    x_format, w_format = args.x_format, args.w_format
    check_rank(op, "x", x, "M, K")
    check_rank(op, "w", w, "E, K, N")
    check_devices(op, args.tensors())
    _check_k(op, {"x": x, "w": w}, (args.k_size, _unpacked(w.shape[1], w_format)))
    experts, _, columns = w.shape
    if (groups := group_count(op, args.offs)) != experts:
        raise ValueError(f"ext::{op}: offs has {groups} groups, but w has {experts} experts")
    if x_format:
        args.x_scale_tiles()
    if (args.row_scale and not args.format) or (args.format and x_format):
        raise ValueError(f"ext::{op}: row_scale needs a format, and a format needs a 16-bit x")
    if args.quantize_x and (x_format or not w_format):
        raise ValueError(f"ext::{op}: quantize_x needs a 16-bit x and quantised weights")
    if args.format:
        check_scaled_weights(op, args.scaled_weights())
    elif w_format:
        args.w_scale_tiles()
    else:
        name = f"w, if it is not MX data and x is {x.dtype},"
        check_choice(op, name, w.dtype, [args.compute_dtype])
    if args.bias:
        check_choice(op, "bias", args.bias.dtype, FLOATS)
        if args.bias.shape != (experts, columns):
            shapes = f"{list(args.bias.shape)}, but must be {[experts, columns]}"
            raise ValueError(f"ext::{op}: bias has shape {shapes}: a row for each expert")
    if args.swiglu is not None:
        check_swiglu(op, args.swiglu)
        if columns % 2:
            raise ValueError(f"ext::{op}: w has N = {columns}, which swiglu needs to be even")
        columns //= 2
    dtype = args.out_dtype or args.compute_dtype
    check_choice(op, "out_dtype", dtype, FLOATS)
    return [contiguous([x.shape[0], columns], dtype, x.device)]


@dataclass(eq=False)
class RaggedOuterArgs(OpArgs[T]):
    """A K-grouped GEMM, as in a weight gradient: one matrix for each group of K."""

    a: Annotated[T, TensorArg("m.", gradient=True)]
    b: Annotated[T, TensorArg(".n", gradient=True)]
    offs: Annotated[T, TensorArg("e")]
    a_scale: Annotated[T | None, TensorArg("")] = None
    b_scale: Annotated[T | None, TensorArg("")] = None
    out_dtype: torch.dtype | None = None


def ragged_outer_results(args: RaggedOuterArgs[TensorMeta]) -> list[TensorMeta]:
    op, a, b = "ragged_outer", args.a, args.b
    a_format = _operand_format(op, "a", a, args.a_scale)
    b_format = _operand_format(op, "b", b, args.b_scale)
    check_rank(op, "a", a, "R, K")
    check_rank(op, "b", b, "K, N")
    check_devices(op, args.tensors())
    k_size = _unpacked(a.shape[1], a_format)
    _check_k(op, {"a": a, "b": b}, (k_size, _unpacked(b.shape[0], b_format)))
    groups, compute_dtype = group_count(op, args.offs), torch.bfloat16 if a_format else a.dtype
    check_choice(op, "b, to go with a,", torch.bfloat16 if b_format else b.dtype, [compute_dtype])
    for name, format, scale, rows in (
        ("a", a_format, args.a_scale, a.shape[0]),
        ("b", b_format, args.b_scale, b.shape[1]),
    ):
        if format and scale:
            padded, blocks = swizzle.padded_rows(rows), format.blocks(op, name, k_size)
            if math.prod(scale.shape) < padded * blocks:
                shapes = f"{list(scale.shape)}, but must be [{padded}, {blocks} + 4 * E]"
                raise ValueError(f"ext::{op}: {name}_scale has shape {shapes}")
    dtype = args.out_dtype or compute_dtype
    check_choice(op, "out_dtype", dtype, FLOATS)
    return [contiguous([groups, a.shape[0], b.shape[1]], dtype, a.device)]


@dataclass(eq=False)
class QuantizedGemmArgs(OpArgs[T]):
    """Either grouped GEMM, with its 16-bit operands quantised to MXFP8 along K first."""

    a: Annotated[T, TensorArg(".k")]
    b: Annotated[T, TensorArg("ekn")]
    offs: Annotated[T, TensorArg(".")]
    fast: bool = False

    @property
    def is_k_grouped(self) -> bool:
        return self.b.ndim == 2


def quantized_gemm_results(args: QuantizedGemmArgs[TensorMeta]) -> list[TensorMeta]:
    op, a, b = "mx_quantized_product", args.a, args.b
    check_choice(op, "a", a.dtype, HALVES)
    check_choice(op, "b, to go with a,", b.dtype, [a.dtype])
    check_rank(op, "a", a, "M, K")
    check_rank(op, "b", b, "K, N" if b.ndim < 3 else "E, K, N")
    check_devices(op, args.tensors())
    _check_k(op, {"a": a, "b": b}, (a.shape[1], b.shape[-2]))
    groups = group_count(op, args.offs)
    if not args.is_k_grouped and groups != b.shape[0]:
        raise ValueError(f"ext::{op}: offs has {groups} groups, but b has {b.shape[0]} experts")
    undivided = a.shape[0] if args.is_k_grouped else a.shape[1]
    if undivided % MXFP8.block_size or b.shape[-1] % MXFP8.block_size:
        raise ValueError(
            f"ext::{op}: a has shape {list(a.shape)} and b {list(b.shape)}, but the matrices' "
            f"sizes must be multiples of {MXFP8.block_size}, except for the one that offs divides"
        )
    matrix = a.shape[0], b.shape[-1]
    return [contiguous((groups, *matrix) if args.is_k_grouped else matrix, a.dtype, a.device)]
