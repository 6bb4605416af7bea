"""The arguments of `fp8_grouped_mm`, an M-grouped GEMM of e4m3 operands with scales in fp32."""

from dataclasses import dataclass
from typing import Annotated

import torch

from torchext.quant.formats import MXFP8
from torchext.quant.groups import group_count
from torchext.quant.scaled import CHUNK
from torchext.runtime.args import OpArgs, T, TensorArg
from torchext.runtime.checks import FLOATS, check_choice, check_devices, check_rank
from torchext.runtime.sizes import ceil_div
from torchext.runtime.tensor_meta import TensorMeta, contiguous

OP = "fp8_grouped_mm"


@dataclass(eq=False)
class Fp8GemmArgs(OpArgs[T]):
    """Along each dimension a scale covers one element, 128 or all of them."""

    a: Annotated[T, TensorArg(".k")]
    b: Annotated[T, TensorArg("ekn")]
    offs: Annotated[T, TensorArg(".")]
    a_scale: Annotated[T, TensorArg("..")]
    b_scale: Annotated[T, TensorArg("e..")]
    out_dtype: torch.dtype | None = None


def fp8_gemm_results(args: Fp8GemmArgs[TensorMeta]) -> list[TensorMeta]:
    for name, form in (("a", "M, K"), ("b", "E, K, N")):
        operand, scale = getattr(args, name), getattr(args, f"{name}_scale")
        check_choice(OP, name, operand.dtype, [torch.float8_e4m3fn])
        check_choice(OP, f"{name}_scale", scale.dtype, [torch.float32])
        check_rank(OP, name, operand, form)
        check_rank(OP, f"{name}_scale", scale, form)
    check_devices(OP, args.tensors())
    (rows, k_size), (experts, _, columns) = args.a.shape, args.b.shape
    if args.b.shape[:2] != (groups := group_count(OP, args.offs), k_size):
        wanted = f"{groups} groups, and a has K = {k_size}"
        raise ValueError(f"ext::{OP}: b has shape {list(args.b.shape)}, but offs has {wanted}")
    MXFP8.blocks(OP, "a", k_size)
    chunks = ceil_div(k_size, CHUNK)
    accepted = {
        "a_scale": ([rows, 1], [1, chunks]),
        "b_scale": ([experts, 1], [1, chunks], [columns, 1, ceil_div(columns, CHUNK)]),
    }
    for name, choices in accepted.items():
        shape = getattr(args, name).shape
        if any(size not in sizes for size, sizes in zip(shape, choices, strict=True)):
            wanted = ", ".join(" or ".join(map(str, sizes)) for sizes in choices)
            raise ValueError(f"ext::{OP}: {name} has shape {list(shape)}, but must be [{wanted}]")
    dtype = args.out_dtype or torch.bfloat16
    check_choice(OP, "out_dtype", dtype, FLOATS)
    return [contiguous([rows, columns], dtype, args.a.device)]
