"""Builds the GEMM kernels' examples."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.gemm.fp8_args import Fp8GemmArgs
from torchext.gemm.grouped_args import (
    QuantizedGemmArgs,
    RaggedMatmulArgs,
    RaggedOuterArgs,
    SiblingMatmulsArgs,
)
from torchext.gemm.integer_args import I8DotArgs, IntDotArgs, ScaledDotArgs
from torchext.gemm.kernels.mx import MANY_TOKENS
from torchext.quant.args import QuantizeArgs
from torchext.quant.reference import e2m1_values, quantize
from torchext.quant.standard import quantize_weight
from torchext.runtime.kernel import ROUNDED, TILES_PER_CTA, Example
from torchext.runtime.sizes import ceil_div

FAST = 2**-7  # the error of a bf16 result from an FP8 accumulator


def integer_operands(dtype: torch.dtype, m: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    limits = torch.iinfo(dtype)
    a, b = (torch.randint(limits.min, limits.max, (rows, k)).to(dtype) for rows in (m, n))
    return a, b.T


def integer_examples(sms: int) -> Iterator[Example]:
    """Yields calls for the widest tiles, plain and scaled, for narrow ones, and for limbs."""
    tiles = TILES_PER_CTA * sms
    m = 128 * ceil_div(tiles, 2) - 20
    a, b = integer_operands(torch.int8, m=m, n=400, k=640)
    yield Example("int8", "i8_dot", I8DotArgs(a, b))
    scaled = ScaledDotArgs(
        a,
        b,
        a_scale=torch.rand(m, 1) + 1,
        b_scale=torch.rand(1, 400) / 2**17,
        bias=torch.randn(400),
    )
    yield Example("scaled int8", "i8_scaled_dot", scaled, ROUNDED)
    few_rows = I8DotArgs(*integer_operands(torch.int8, m=3, n=128 * tiles, k=640))
    yield Example("int8, 3 rows", "i8_dot", few_rows)
    yield Example("int32", "int_dot", IntDotArgs(*integer_operands(torch.int32, m=m, n=200, k=256)))


def _offsets(sizes: Sequence[int]) -> Tensor:
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32)


def ragged_example(
    name: str,
    sizes: Sequence[int] = (140, 0, 30),
    x: str | torch.dtype = torch.bfloat16,
    w: str | torch.dtype = torch.bfloat16,
    columns: int = 264,
    k_size: int = 192,
    **options: Any,
) -> Example:
    """Makes a `ragged_matmul` of operands of those formats or types. K ends in half a chunk."""
    offs = _offsets(sizes)

    def operand(kind: str | torch.dtype, rows: Sequence[int], offs: Tensor | None) -> Sequence[Any]:
        values = torch.randn(*rows, k_size)
        if isinstance(kind, str):
            return quantize(QuantizeArgs(values, kind, swizzle=True, offs=offs))
        return values.to(kind), None

    tokens, x_scale = operand(x, [sum(sizes)], offs)
    weights, w_scale = operand(w, [len(sizes), columns], offs=None)
    args = RaggedMatmulArgs(tokens, weights.mT, offs, x_scale, w_scale, **options)
    return Example(name, "ragged_matmul", args, FAST if args.fast else ROUNDED)


def siblings_example() -> Example:
    calls: list[Any] = [ragged_example("", [3], w="mxfp4", columns=n).args for n in (264, 60)]
    return Example("siblings", "sibling_matmuls", SiblingMatmulsArgs.of(calls), ROUNDED)


def sizes_for_pairs(sms: int) -> list[int]:
    """Returns groups that give each pair of CTAs several tiles, if a group has two across."""
    return [300, 0, *[7] * ceil_div(TILES_PER_CTA * sms, 4)]


def scaled_weights_example(format: str, sms: int = 1, quantize_x: bool = False) -> Example:
    """Has many tokens, in several tiles for each pair of CTAs. Any format holds them exactly."""
    sizes, k_size = [3 * MANY_TOKENS - 7, 0, 7], 448
    columns = 256 * ceil_div(TILES_PER_CTA * sms, 8) - 120
    codes = torch.randint(256, (sum(sizes), k_size // 32, 16), dtype=torch.uint8)
    codes[..., ::8] |= 7  # each 16 have e2m1's largest value
    x = e2m1_values(codes, torch.float32) * 2.0 ** torch.randint(3, (*codes.shape[:2], 1))
    spread = 1 + torch.rand(len(sizes), 1, 1, k_size // 64).repeat_interleave(64, -1) * 4
    weights = quantize_weight(torch.randn(len(sizes), 1, columns, k_size) * spread, format)
    data, name, w_scale, row_scale = weights.for_gemms()
    args = RaggedMatmulArgs(
        x=x.flatten(1).bfloat16(),
        w=data.mT,
        offs=_offsets(sizes),
        w_scale=w_scale,
        format=name,
        row_scale=row_scale,
        quantize_x=quantize_x,
    )
    return Example(f"{format} weights", "ragged_matmul", args, ROUNDED)


def fp8_tokens_example(format: str, sms: int = 1) -> Example:
    """Each 128 of a token have 7 times a power of two as their largest value, and so stay exact."""
    example = scaled_weights_example(format, sms, quantize_x=True)
    assert isinstance(example.args, RaggedMatmulArgs)
    largest = example.args.x[:, ::128]
    largest.copy_(7 * 2.0 ** torch.randint(2, 5, largest.shape))
    return example._replace(tolerance=FAST)


def fp8_operands_example() -> Example:
    a, b = (torch.randn(*rows, 160).to(torch.float8_e4m3fn) for rows in ([400], [2, 136]))
    args = Fp8GemmArgs(a, b.mT, _offsets([270, 130]), torch.rand(400, 1), torch.rand(2, 1, 136))
    return Example("row-wise scales", "fp8_grouped_mm", args, FAST)


def mx_wgrad_example() -> Example:
    """The groups' swizzled scales follow one another."""
    sizes = 160, 0, 32

    def operand(rows: int) -> tuple[Tensor, Tensor]:
        parts = (torch.randn(rows, size) for size in sizes if size)
        data, scales = zip(
            *(quantize(QuantizeArgs(x, "mxfp8", swizzle=True)) for x in parts), strict=True
        )
        return torch.cat(data, dim=1), torch.cat([each.flatten() for each in scales])

    (a, a_scale), (b, b_scale) = operand(136), operand(264)
    args = RaggedOuterArgs(a, b.T, _offsets(sizes), a_scale, b_scale)
    return Example("K-grouped MXFP8", "ragged_outer", args, ROUNDED)


def grouped_examples(sizes: Sequence[int] = (140, 0, 30)) -> Iterator[Example]:
    yield ragged_example("M-grouped", sizes)
    yield ragged_example(
        "SwiGLU", x=torch.float16, w=torch.float16, bias=torch.randn(3, 264), swiglu=[1.7, 7.0, 1.0]
    )
    a, b = (torch.randn(sum(sizes), width).bfloat16() for width in (136, 264))
    yield Example("K-grouped", "ragged_outer", RaggedOuterArgs(a.T, b, _offsets(sizes)), ROUNDED)
    gradient = ragged_example("N-major weights")
    assert isinstance(gradient.args, RaggedMatmulArgs)
    yield gradient._replace(args=gradient.args.replace(w=gradient.args.w.contiguous()))


def upcast_examples() -> Iterator[Example]:
    """Yields calls with MX weights that no block-scaled tensor core takes."""
    yield ragged_example("bf16 x mxfp4", w="mxfp4")
    yield ragged_example("few tokens", sizes=(3, 0, 9), w="mxfp8", bias=torch.randn(3, 264))
    yield ragged_example("mxfp4 x mxfp8", sizes=(250, 100), x="mxfp4", w="mxfp8", k_size=160)
    yield ragged_example("fp16 x mxfp8", sizes=(250, 100), x=torch.float16, w="mxfp8")


def training_example(is_k_grouped: bool) -> Example:
    x, offs = torch.randn(300, 160).bfloat16(), _offsets([170, 130])
    other = torch.randn(300, 96) if is_k_grouped else torch.randn(2, 96, 160).mT
    args = QuantizedGemmArgs(x.T if is_k_grouped else x, other.bfloat16(), offs, fast=True)
    return Example("K-grouped" if is_k_grouped else "M-grouped", "mx_quantized_product", args, FAST)
