"""Plans the GEMMs that only an expert layer's training has."""

import functools

import torch

from torchext.gemm import m_grouped, quantized
from torchext.gemm.kernels.grouped import Epilogue, Gathered, GroupedProblem
from torchext.moe import reference
from torchext.moe.args import (
    ActivatedMatmulBackwardArgs,
    GatheredProductArgs,
    activated_matmul_backward_results,
    gather_results,
    gathered_product_results,
)
from torchext.moe.kernels.activation import ActivateBackward
from torchext.moe.kernels.expert_gemms import (
    TERM_COLUMNS,
    ActivatedGemmBackwardSm90,
    ActivatedGemmBackwardSm100,
    SumWeightGradient,
)
from torchext.moe.kernels.routing import GatherTokens
from torchext.runtime.copies import (
    Copies,
    unless_aligned_either_way,
    unless_aligned_rows,
    unless_dense,
)
from torchext.runtime.kernel import first_kernel
from torchext.runtime.op import run_by_name
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome
from torchext.runtime.sizes import ceil_div
from torchext.runtime.tensor_meta import TensorMeta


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
    kernel = first_kernel([ActivatedGemmBackwardSm100, ActivatedGemmBackwardSm90], plan.gpu, fused)
    if kernel:
        rows, columns = weighted.shape
        terms = plan.workspace((ceil_div(columns, TERM_COLUMNS), rows), torch.float32)
        activation = args.activation(d_results=weighted)  # which are never stored
        plan.launch(kernel(plan.gpu, fused, activation, d_inputs, terms))
        plan.launch(SumWeightGradient(terms, args.choice_of, d_weights))
    else:
        d_results = plan.workspace(weighted.shape, weighted.dtype)
        m_grouped.add_plain_gemm(plan, fused._replace(epilogue=Epilogue(d_results)))
        plan.launch(ActivateBackward(args.activation(d_results), results))
    return results


def plan_gathered_product(plan: Plan, args: GatheredProductArgs[TensorMeta]) -> Outcome:
    """Gathers as it quantises. 16-bit rows are made only if a group is left to the exact GEMM."""
    (out,) = map(plan.buffer, gathered_product_results(args))
    gather = args.gather()
    product = args.product(rows := plan.buffer(gather_results(gather)[0]))
    is_regular = gather.x.has_aligned_rows() and not (
        quantized.needed_copies(product) or unless_dense(args.choice_of)
    )
    if not (is_regular and quantized.takes_rowwise_scales(plan.gpu, product)):
        return functools.partial(reference.gathered_product, run=run_by_name)
    gathered = Gathered(gather.x, args.choice_of)
    others = quantized.add_rowwise_gemm(plan, product, out, gathered={args.gathers: gathered})
    plan.launch(GatherTokens(plan.gpu, gathered, rows, offs=args.offs, filter=others))
    quantized.add_exact_gemm(plan, product, out, groups=others)
    return [out]
