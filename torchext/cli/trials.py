"""The problems that `tune` times: two shapes of each workload, in bf16 unless it says otherwise."""

import functools
import itertools
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

import torchext
from torchext.inductor import workloads
from torchext.inductor.workloads import AttentionNode, GemmNode
from torchext.runtime import torch_private
from torchext.runtime.device import Gpu

_ops = torch.ops.ext
_GROUPS, _KV_HEADS = 8, 2


class Sides(NamedTuple):
    """Two functions of the same inputs, which give one tensor."""

    pytorch: Callable[..., Tensor]
    ours: Callable[..., Tensor]
    inputs: Sequence[Tensor]  # gradients are taken of those that need them
    compiles_pytorch: bool = False


class Trial(NamedTuple):
    workload: str
    shape: str
    make: Callable[[torch.device], Sides]


class AttentionShape(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int
    causal: bool

    def __str__(self) -> str:
        sizes = f"{self.batch} x {self.heads} heads, {self.q_len} x {self.kv_len}"
        return f"{sizes}, causal" if self.causal else sizes


class GemmShape(NamedTuple):
    rows: int  # of a group
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.rows} x {self.n} x {self.k}"


PREFILL_SHAPES = AttentionShape(16, 8, 512, 512, False), AttentionShape(2, 16, 4096, 4096, True)
DECODING_SHAPES = AttentionShape(32, 16, 1, 1024, False), AttentionShape(2, 16, 1, 16384, False)
FEW_ROW_SHAPES = GemmShape(32, 4096, 4096), GemmShape(128, 1536, 2048)
MANY_ROW_SHAPES = GemmShape(256, 4096, 4096), GemmShape(2048, 2048, 1024)


def _random(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def _attention(
    node: AttentionNode, shape: AttentionShape, dim: int, trains: bool, device: torch.device
) -> Sides:
    q = _random(device, shape.batch, shape.heads, shape.q_len, dim)
    kv_heads = shape.heads if node == "SDPA with a bias" else _KV_HEADS  # or PyTorch writes it out
    k, v = (_random(device, shape.batch, kv_heads, shape.kv_len, dim) for _ in range(2))
    inputs = [each.requires_grad_(trains) for each in (q, k, v)]
    if node == "SDPA":
        return Sides(
            functools.partial(
                F.scaled_dot_product_attention, is_causal=shape.causal, enable_gqa=True
            ),
            functools.partial(torchext.flex_attention, causal=shape.causal, enable_gqa=True),
            inputs,
        )
    if node == "SDPA with a bias":
        bias = _random(device, shape.q_len, shape.kv_len)
        return Sides(
            functools.partial(F.scaled_dot_product_attention, attn_mask=bias),
            functools.partial(
                torchext.flex_attention, score_mod=lambda s, b, h, i, j: s + bias[i, j]
            ),
            inputs,
        )
    block_mask = None
    if shape.causal:
        block_mask = torchext.create_block_mask(
            lambda b, h, i, j: i >= j, None, None, shape.q_len, shape.kv_len, device=device
        )
    slopes = torch.exp2(-torch.linspace(1, 8, shape.heads, device=device))
    pytorch, ours = (
        functools.partial(
            each,
            score_mod=lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
            block_mask=block_mask,
            enable_gqa=True,
        )
        for each in (torch_flex.flex_attention, torchext.flex_attention)
    )
    return Sides(pytorch, ours, inputs, compiles_pytorch=True)


def _offsets(shape: GemmShape, device: torch.device) -> Tensor:
    return torch.arange(1, _GROUPS + 1, device=device, dtype=torch.int32) * shape.rows


def _int_mm(shape: GemmShape, device: torch.device) -> Sides:
    a, b = (
        torch.randint(-128, 128, (rows, shape.k), device=device, dtype=torch.int8)
        for rows in (shape.rows, shape.n)
    )
    return Sides(torch_private.int_mm, _ops.i8_dot, (a, b.T))


def _grouped_mm(shape: GemmShape, device: torch.device) -> Sides:
    x = _random(device, _GROUPS * shape.rows, shape.k)
    w = _random(device, _GROUPS, shape.n, shape.k)
    return Sides(torch_private.grouped_mm, _ops.ragged_matmul, (x, w.mT, _offsets(shape, device)))


def _grouped_wgrad(shape: GemmShape, device: torch.device) -> Sides:
    d_out, x = (_random(device, _GROUPS * shape.rows, width) for width in (shape.n, shape.k))
    return Sides(torch_private.grouped_mm, _ops.ragged_outer, (d_out.T, x, _offsets(shape, device)))


def _scaled_mm(shape: GemmShape, device: torch.device) -> Sides:
    (x, x_scale), (w, w_scale) = (
        _ops.mx_quantize(_random(device, rows, shape.k), "mxfp8", swizzle=True)
        for rows in (shape.rows, shape.n)
    )
    offs = _offsets(shape, device)[:1]
    return Sides(
        functools.partial(torch_private.scaled_mm, out_dtype=torch.bfloat16),
        lambda x, w, *scales: _ops.ragged_matmul(x, w[None], offs, *scales),
        (x, w.T, x_scale, w_scale),
    )


def _mx_grouped_sides(op: Callable[..., Tensor], offs: Tensor, inputs: Sequence[Tensor]) -> Sides:
    return Sides(
        functools.partial(torch_private.scaled_grouped_mm, offs=offs, out_dtype=torch.bfloat16),
        lambda a, b, *scales: op(a, b, offs, *scales),
        inputs,
    )


def _scaled_grouped_mm(shape: GemmShape, device: torch.device) -> Sides:
    x, w_transposed, offs = _grouped_mm(shape, device).inputs
    x, x_scale = _ops.mx_quantize(x, "mxfp8", swizzle=True, offs=offs)
    w, w_scale = _ops.mx_quantize(w_transposed.mT, "mxfp8", swizzle=True)
    return _mx_grouped_sides(_ops.ragged_matmul, offs, (x, w.mT, x_scale, w_scale))


def _scaled_grouped_wgrad(shape: GemmShape, device: torch.device) -> Sides:
    def operand(width: int) -> tuple[Tensor, Tensor]:
        """The groups are whole tiles, so their scales follow one another as a stack's do."""
        stack = _random(device, _GROUPS, width, shape.rows)
        data, scales = _ops.mx_quantize(stack, "mxfp8", swizzle=True)
        return data.transpose(0, 1).flatten(1), scales.view(width, -1)

    (a, a_scale), (b, b_scale) = operand(shape.n), operand(shape.k)
    return _mx_grouped_sides(_ops.ragged_outer, _offsets(shape, device), (a, b.T, a_scale, b_scale))


_Maker = Callable[[GemmShape, torch.device], Sides]
_GEMMS: dict[GemmNode, _Maker] = {
    "_int_mm": _int_mm,
    "_grouped_mm": _grouped_mm,
    "_scaled_mm": _scaled_mm,
    "_scaled_grouped_mm": _scaled_grouped_mm,
}
_WGRADS: dict[GemmNode, _Maker] = {
    "_grouped_mm": _grouped_wgrad,
    "_scaled_grouped_mm": _scaled_grouped_wgrad,
}


def trials(gpu: Gpu) -> Iterator[Trial]:
    """Yields them for each node that PyTorch has a kernel for, a workload's side by side."""
    uses = (PREFILL_SHAPES, False), (PREFILL_SHAPES, True), (DECODING_SHAPES, False)
    for node, (shapes, trains), dim in itertools.product(
        typing.get_args(AttentionNode), uses, workloads.HEAD_DIMS
    ):
        for shape in shapes:
            shape = shape._replace(causal=shape.causal and node != "SDPA with a bias")
            workload = workloads.attention(node, shape.q_len, (dim, dim), trains)
            yield Trial(
                workload, str(shape), functools.partial(_attention, node, shape, dim, trains)
            )
    for gemm, make in _GEMMS.items():
        if not workloads.has_baseline(gemm, gpu.capability):
            continue
        for sizes in (*FEW_ROW_SHAPES, *MANY_ROW_SHAPES):
            yield Trial(
                workloads.gemm(gemm, sizes.rows), str(sizes), functools.partial(make, sizes)
            )
        for sizes in MANY_ROW_SHAPES if gemm in _WGRADS else ():
            yield Trial(
                workloads.weight_gradient(gemm), str(sizes), functools.partial(_WGRADS[gemm], sizes)
            )
