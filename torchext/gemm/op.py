"""Registers the integer and the grouped GEMMs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchext.gemm import (
    fp8,
    gradients,
    integer,
    k_grouped,
    m_grouped,
    quantized,
    reference,
    siblings,
)
from torchext.gemm.fp8_args import Fp8GemmArgs, fp8_gemm_results
from torchext.gemm.grouped_args import (
    QuantizedGemmArgs,
    RaggedMatmulArgs,
    RaggedOuterArgs,
    SiblingMatmulsArgs,
    quantized_gemm_results,
    ragged_matmul_results,
    ragged_outer_results,
)
from torchext.gemm.integer_args import (
    I8DotArgs,
    IntDotArgs,
    IntegerArgs,
    ScaledDotArgs,
    integer_results,
)
from torchext.runtime.op import Autograd, Op
from torchext.runtime.runner import Runner


def _integer_op(
    record: type[IntegerArgs[Tensor]],
    reference: Callable[[Any], Sequence[Tensor]],
    autograd: Autograd | None = None,
) -> Op[IntegerArgs[Tensor]]:
    return Op(
        name=record.op,
        args=record,
        results=integer_results,
        reference=reference,
        on_gpu=Runner(record.op, record, integer.plan_gemm),
        autograd=autograd,
    )


I8_DOT = _integer_op(I8DotArgs, reference.dot)
INT_DOT = _integer_op(IntDotArgs, reference.dot)
I8_SCALED_DOT = _integer_op(ScaledDotArgs, reference.scaled_dot, gradients.SCALED_DOT)
RAGGED_MATMUL: Op[RaggedMatmulArgs[Tensor]] = Op(
    name="ragged_matmul",
    args=RaggedMatmulArgs,
    results=ragged_matmul_results,
    reference=reference.ragged_matmul,
    on_gpu=Runner("ragged_matmul", RaggedMatmulArgs, m_grouped.plan_gemm),
    autograd=gradients.RAGGED_MATMUL,
)
SIBLING_MATMULS: Op[SiblingMatmulsArgs[Tensor]] = Op(
    name="sibling_matmuls",
    args=SiblingMatmulsArgs,
    returns="Tensor[]",
    results=siblings.results,
    reference=siblings.multiply_in_pytorch,
    on_gpu=Runner("sibling_matmuls", SiblingMatmulsArgs, siblings.plan_gemms),
)
RAGGED_OUTER: Op[RaggedOuterArgs[Tensor]] = Op(
    name="ragged_outer",
    args=RaggedOuterArgs,
    results=ragged_outer_results,
    reference=lambda args: reference.ragged_outer(k_grouped.dequantized(args)),
    on_gpu=Runner("ragged_outer", RaggedOuterArgs, k_grouped.plan_gemm),
    autograd=gradients.RAGGED_OUTER,
)
MX_QUANTIZED_PRODUCT: Op[QuantizedGemmArgs[Tensor]] = Op(
    name="mx_quantized_product",
    args=QuantizedGemmArgs,
    results=quantized_gemm_results,
    reference=quantized.with_block_scales,
    on_gpu=Runner("mx_quantized_product", QuantizedGemmArgs, quantized.plan_gemm),
)
FP8_GROUPED_MM: Op[Fp8GemmArgs[Tensor]] = Op(
    name="fp8_grouped_mm",
    args=Fp8GemmArgs,
    results=fp8_gemm_results,
    reference=reference.fp8_grouped_mm,
    on_gpu=Runner("fp8_grouped_mm", Fp8GemmArgs, fp8.plan_gemm),
)
