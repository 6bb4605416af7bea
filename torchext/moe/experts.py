"""`MXExperts`: the experts of a mixture-of-experts layer, with MX weights."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from torchext.gemm.op import RAGGED_MATMUL
from torchext.moe.api import check_expert_shapes
from torchext.moe.args import GPT_OSS, SILU
from torchext.moe.op import MOE_FORWARD
from torchext.moe.routing import Activation, Routes, check_routing, needs_gradient, through_experts
from torchext.quant.api import mx_fold
from torchext.quant.formats import FORMATS
from torchext.quant.op import MX_QUANTIZE, SWIZZLE_SCALES
from torchext.runtime.checks import check_choice

_quantize, _swizzle, _gemm = MX_QUANTIZE.overload, SWIZZLE_SCALES.overload, RAGGED_MATMUL.overload
_forward = MOE_FORWARD.overload


class _Projection(nn.Module):
    """A grouped GEMM with frozen weights.

    It holds bytes, which `.to(dtype)` leaves alone and every checkpoint format can store.
    """

    data: Tensor
    scales: Tensor
    bias: Tensor | None

    def __init__(
        self, format: str, data: Tensor, plain_scales: Tensor, bias: Tensor | None
    ) -> None:
        super().__init__()
        self.format = format
        self.register_buffer("data", data.view(torch.uint8))
        self.register_buffer("scales", _swizzle(plain_scales).view(torch.uint8))
        self.register_buffer("bias", None if bias is None else bias.detach())

    def codes(self) -> Tensor:
        return self.data.view(FORMATS[self.format].dtype)

    def forward(
        self, x: Tensor, offs: Tensor, fast: bool, swiglu: Sequence[float] | None = None
    ) -> Tensor:
        w, dtype, x_scale = self.codes().mT, x.dtype, None
        if fast and not x.requires_grad:
            x, x_scale = _quantize(x, "mxfp8", swizzle=True, offs=offs)
        return _gemm(x, w, offs, x_scale, self.scales, self.bias, dtype, fast, swiglu)


class MXExperts(nn.Module):
    """The experts of an MoE layer, with frozen MX weights. Build it with a `from_` method.

    With `fast`, activations are quantised to MXFP8 too, unless they need a gradient.
    """

    def __init__(
        self, gate_up: _Projection, down: _Projection, swiglu: Sequence[float], fast: bool
    ) -> None:
        super().__init__()
        per_byte = FORMATS[down.format].per_byte
        shapes = [(*each.data.shape[:2], each.data.shape[2] * per_byte) for each in (gate_up, down)]
        check_expert_shapes("MXExperts", shapes[0], shapes[1], gated=True)
        self.gate_up, self.down, self.swiglu, self.fast = gate_up, down, list(swiglu), fast

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        format: str = "mxfp4",
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        interleaved: bool = False,
        swiglu: Sequence[float] = SILU,
        fast: bool = False,
    ) -> "MXExperts":
        """Quantises floating-point weights.

        Args:
            gate_up: [E, 2 * I, H], with the gate's rows first unless they are `interleaved`.
            down: [E, H, I].
            format: "mxfp4", "mxfp8" or "mxfp8_e5m2".
            gate_up_bias: [E, 2 * I], in the order of gate_up's rows.
            down_bias: [E, H].
            interleaved: Whether the rows run gate, up, gate, up.
            swiglu: alpha, limit and up_offset.
            fast: Whether activations are quantised too.
        """
        check_choice("MXExperts", "format", format, FORMATS)
        check_expert_shapes("MXExperts", gate_up.shape, down.shape, gated=True)

        def quantized(weights: Tensor) -> tuple[Tensor, Tensor]:
            data, scales = _quantize(weights, format)
            if fast and format == "mxfp8":
                data, scales = mx_fold(data, scales)
            return data.view(torch.uint8), scales.view(torch.uint8)

        data, scales = quantized(gate_up)
        if not interleaved:
            data, scales = _interleaved(data), _interleaved(scales)
            gate_up_bias = None if gate_up_bias is None else _interleaved(gate_up_bias)
        down_data, down_scales = quantized(down)
        first = _Projection(format, data, scales, gate_up_bias)
        return cls(first, _Projection(format, down_data, down_scales, down_bias), swiglu, fast)

    @classmethod
    def from_gpt_oss(
        cls, tensors: Mapping[str, Tensor], *, swiglu: Sequence[float] = GPT_OSS, fast: bool = False
    ) -> "MXExperts":
        """Takes MXFP4 weights as a gpt-oss checkpoint stores them.

        Args:
            tensors: For "gate_up_proj" and "down_proj": "_blocks" ([E, N, K / 32, 16], uint8),
                "_scales" ([E, N, K / 32], uint8) and "_bias" ([E, N]).
            swiglu: alpha, limit and up_offset.
            fast: Whether activations are quantised too.
        """

        def projection(prefix: str) -> _Projection:
            names = [f"{prefix}_{part}" for part in ("blocks", "scales", "bias")]
            if missing := [name for name in names if name not in tensors]:
                raise ValueError(f"MXExperts: {missing} are missing; it was given {list(tensors)}")
            blocks, scales, bias = (tensors[name] for name in names)
            if (
                blocks.dtype != torch.uint8
                or blocks.shape != (*scales.shape, 16)
                or scales.dim() != 3
            ):
                raise ValueError(
                    f"MXExperts: {names[0]} is {blocks.dtype} of shape {list(blocks.shape)} and "
                    f"{names[1]} is {list(scales.shape)}, but they must be torch.uint8 of shape "
                    "[E, N, K / 32, 16] and [E, N, K / 32]"
                )
            return _Projection("mxfp4", blocks.flatten(2), scales, bias)

        return cls(projection("gate_up_proj"), projection("down_proj"), swiglu, fast)

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """Returns [T, H]: for each token, the weighted sum of its experts' results.

        Args:
            x: [T, H], bfloat16 or float16.
            expert_ids: [T, top_k], int32 or int64. An id that names no expert adds nothing.
            expert_weights: [T, top_k], of a floating-point type.
        """
        check_routing("MXExperts", x, expert_ids, expert_weights)
        gate_up, down = self.gate_up, self.down
        if not needs_gradient(x, expert_weights, gate_up.bias, down.bias):
            return _forward(
                x,
                expert_ids,
                expert_weights,
                gate_up.codes(),
                down.codes(),
                *Activation("silu", "interleaved", self.swiglu),
                gate_up_bias=gate_up.bias,
                down_bias=down.bias,
                fast=self.fast,
                gate_up_scale=gate_up.scales,
                down_scale=down.scales,
            )[0]

        def compute(rows: Tensor, routes: Routes) -> Tensor:
            inner = gate_up(rows, routes.offs, self.fast, self.swiglu)
            return down(inner, routes.offs, self.fast)

        return through_experts(x, expert_ids, expert_weights, len(down.data), compute)

    def extra_repr(self) -> str:
        return f"format={self.down.format!r}, swiglu={self.swiglu}, fast={self.fast}"


def _interleaved(halves: Tensor) -> Tensor:
    return torch.stack(halves.chunk(2, 1), 2).flatten(1, 2)
