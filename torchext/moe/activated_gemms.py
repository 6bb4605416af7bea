"""Plans the GEMMs that meet the activation: with it as their epilogue, if the GPU's kernel can."""

import torch

from torchext.gemm.kernels.grouped import Epilogue, GroupedProblem
from torchext.gemm.m_grouped import GROUPED_KERNELS
from torchext.moe import reference
from torchext.moe.args import (
    ActivatedMatmulArgs,
    ActivatedMatmulBackwardArgs,
    activated_matmul_backward_results,
    activated_matmul_results,
)
from torchext.moe.kernels.activation import Activate, ActivateBackward
from torchext.moe.kernels.expert_gemms_sm100 import (
    TERM_COLUMNS,
    ActivatedGemmBackwardSm100,
    ActivatedGemmSm100,
    SumWeightGradient,
)
from torchext.runtime.copies import (
    Copies,
    unless_aligned_either_way,
    unless_aligned_rows,
    unless_dense,
)
from torchext.runtime.kernel import choose_kernel, first_kernel
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome
from torchext.runtime.sizes import ceil_div
from torchext.runtime.tensor_meta import TensorMeta


def _add_gemm(plan: Plan, problem: GroupedProblem) -> None:
    plan.launch(choose_kernel(problem.op, GROUPED_KERNELS, plan.gpu, problem)(plan.gpu, problem))


def plan_forward(plan: Plan, args: ActivatedMatmulArgs[TensorMeta]) -> Outcome:
    described = activated_matmul_results(args)
    if 0 in (*args.x.shape, *args.w.shape):
        return reference.activated_matmul
    if copies := Copies(x=unless_aligned_rows(args.x), w=unless_aligned_either_way(args.w)):
        return copies
    results, kept = map(plan.buffer, described)
    epilogue = Epilogue(results, args.bias, args.constants, split_gate=args.layout == "split")
    fused = GroupedProblem("moe_activated_matmul", args.x, args.w, args.offs, epilogue)
    is_swiglu = args.function == "silu" and args.layout != "ungated" and not args.keeps_inputs
    if first_kernel([ActivatedGemmSm100], plan.gpu, fused):
        plan.launch(ActivatedGemmSm100(plan.gpu, fused, args.activation(kept), args.keeps_inputs))
    elif is_swiglu and first_kernel(GROUPED_KERNELS, plan.gpu, fused):
        _add_gemm(plan, fused)
    else:
        shape = args.x.shape[0], args.w.shape[2]
        inputs = kept if args.keeps_inputs else plan.workspace(shape, results.dtype)
        _add_gemm(plan, fused._replace(epilogue=Epilogue(inputs, args.bias)))
        plan.launch(Activate(args.activation(inputs), results))
    return results, kept


def plan_backward(plan: Plan, args: ActivatedMatmulBackwardArgs[TensorMeta]) -> Outcome:
    described = activated_matmul_backward_results(args)
    if 0 in (*args.x.shape, *args.w.shape):
        return reference.activated_matmul_backward
    if copies := Copies(
        x=unless_aligned_rows(args.x),
        w=unless_aligned_either_way(args.w),
        inputs=unless_dense(args.inputs),
        choice_of=unless_dense(args.choice_of),
    ):
        return copies
    results = d_inputs, weighted, d_weights = [plan.buffer(each) for each in described]
    epilogue = Epilogue(weighted, swiglu=args.constants)
    fused = GroupedProblem("moe_activated_matmul_backward", args.x, args.w, args.offs, epilogue)
    if first_kernel([ActivatedGemmBackwardSm100], plan.gpu, fused):
        rows, columns = weighted.shape
        terms = plan.workspace((ceil_div(columns, TERM_COLUMNS), rows), torch.float32)
        activation = args.activation(d_results=weighted)  # which are never stored
        plan.launch(ActivatedGemmBackwardSm100(plan.gpu, fused, activation, d_inputs, terms))
        plan.launch(SumWeightGradient(terms, args.choice_of, d_weights))
    else:
        d_results = plan.workspace(weighted.shape, weighted.dtype)
        _add_gemm(plan, fused._replace(epilogue=Epilogue(d_results)))
        plan.launch(ActivateBackward(args.activation(d_results), results))
    return results
