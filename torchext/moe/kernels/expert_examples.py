"""Builds the examples of the GEMMs that have the activation, or its backward, as their epilogue."""

from collections.abc import Iterator, Sequence

import torch

from torchext.gemm.examples import ragged_example, sizes_for_pairs
from torchext.gemm.grouped_args import RaggedMatmulArgs
from torchext.moe.args import GPT_OSS, SILU, ActivatedMatmulBackwardArgs, ForwardArgs
from torchext.quant.standard import quantize_weight
from torchext.runtime.kernel import ROUNDED, Example

_TWO_ROUNDINGS = 3 * ROUNDED  # the references round the sums, before the activation doubles that
_TWICE_IN_FP8 = 0.1  # the reference keeps its activations in 16 bits


def _layer(sizes: Sequence[int], inner: int) -> ForwardArgs[torch.Tensor]:
    """Has one choice for each token, in no order."""
    experts, tokens, hidden = len(sizes), sum(sizes), 192
    ids = torch.arange(experts).repeat_interleave(torch.tensor(sizes))[torch.randperm(tokens)]
    return ForwardArgs(
        x=torch.randn(tokens, hidden).bfloat16() / 8,
        expert_ids=ids[:, None],
        expert_weights=torch.rand(tokens, 1) + 0.5,
        gate_up=torch.randn(experts, 2 * inner, hidden).bfloat16(),
        down=torch.randn(experts, hidden, inner).bfloat16(),
        function="silu",
        layout="split",
        constants=SILU,
    )


def forward_examples(sizes: Sequence[int]) -> Iterator[Example]:
    split = _layer(sizes, inner=136)
    training = split.replace(keeps_inputs=True)
    gpt_oss = training.replace(
        gate_up=split.gate_up.mT.contiguous().mT,
        gate_up_bias=torch.randn(split.gate_up.shape[:2]),
        layout="interleaved",
        constants=GPT_OSS,
    )
    yield Example("SwiGLU", "moe_forward", split, _TWO_ROUNDINGS)
    yield Example("SwiGLU in training", "moe_forward", training, _TWO_ROUNDINGS)
    yield Example("gpt-oss", "moe_forward", gpt_oss, _TWO_ROUNDINGS)


def fp8_forward_example() -> Example:
    layer = _layer(sizes=(500, 0, 300), inner=160).replace(layout="interleaved")
    gate_up = quantize_weight(layer.gate_up.unflatten(1, (2, -1)), "fp8_block").for_gemms()
    down = quantize_weight(layer.down[:, None], "fp8_block").for_gemms()
    args = layer.replace(
        gate_up=gate_up.data,
        gate_up_format=gate_up.format,
        gate_up_scale=gate_up.scale,
        gate_up_row_scale=gate_up.row_scale,
        gate_up_quantizes_x=True,
        down=down.data,
        down_format=down.format,
        down_scale=down.scale,
        down_row_scale=down.row_scale,
        down_quantizes_x=True,
    )
    return Example("block FP8", "moe_forward", args, _TWICE_IN_FP8)


def backward_example(sms: int) -> Example:
    gemm = ragged_example("", sizes_for_pairs(sms)).args
    assert isinstance(gemm, RaggedMatmulArgs)
    rows, columns = len(gemm.x), gemm.w.shape[2]
    args = ActivatedMatmulBackwardArgs(
        x=gemm.x / 8,
        w=gemm.w.contiguous(),
        offs=gemm.offs,
        inputs=torch.randn(rows, 2 * columns).bfloat16(),
        function="silu",
        layout="split",
        constants=SILU,
        weights=torch.rand(1, rows),
        choice_of=torch.randperm(rows).int(),
    )
    return Example("SwiGLU's backward", "moe_activated_matmul_backward", args, _TWO_ROUNDINGS)
