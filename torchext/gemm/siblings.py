"""`sibling_matmuls`: several `ragged_matmul` of one x, such as a layer's q, k and v.

With few rows each is bound by its latency, so their launches run side by side.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from torchext.gemm import m_grouped, reference
from torchext.gemm.grouped_args import SiblingMatmulsArgs, ragged_matmul_results
from torchext.gemm.kernels.mx import MxProblem
from torchext.gemm.kernels.mx_sm90 import MxGemmSm90
from torchext.runtime.op import run_by_name
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome
from torchext.runtime.tensor_meta import TensorMeta


def results(args: SiblingMatmulsArgs[TensorMeta]) -> list[TensorMeta]:
    return [ragged_matmul_results(each)[0] for each in args.each()]


def multiply_in_pytorch(args: SiblingMatmulsArgs[Tensor]) -> Sequence[Tensor]:
    return [reference.ragged_matmul(each)[0] for each in args.each()]


def _multiply_in_turn(args: SiblingMatmulsArgs[Tensor]) -> Sequence[Tensor]:
    return [run_by_name("ragged_matmul", each)[0] for each in args.each()]


def plan_gemms(plan: Plan, args: SiblingMatmulsArgs[TensorMeta]) -> Outcome:
    outs = [plan.buffer(each) for each in results(args)]
    if plan.gpu.generation not in MxGemmSm90.gpus or any(
        0 in each.shape for each in (*args.w, args.x)
    ):
        return _multiply_in_turn
    problems = [m_grouped.describe(plan.gpu, *pair) for pair in zip(args.each(), outs, strict=True)]
    if not all(map(_is_one_short_launch, problems)):
        return _multiply_in_turn
    for index, problem in enumerate(problems):
        problem = dataclasses.replace(problem, runs_beside_previous=index > 0)
        m_grouped.add_gemm(plan, problem)
    return outs


def _is_one_short_launch(problem: MxProblem) -> bool:
    return (
        problem.args.x.dtype == torch.bfloat16
        and m_grouped.upcasts_weights(problem)
        and problem.experts == 1
        and problem.has_few_tokens
        and not m_grouped.needed_copies(problem)
    )
