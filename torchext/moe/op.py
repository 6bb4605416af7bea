"""Registers and plans an expert layer's ops. To autograd they give constants."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchext.gemm.kernels.grouped import Gathered
from torchext.moe import forward_plan, reference, training_plans
from torchext.moe.args import (
    ActivateArgs,
    ActivateBackwardArgs,
    ActivatedMatmulBackwardArgs,
    CombineArgs,
    DispatchArgs,
    ForwardArgs,
    GatherArgs,
    GatheredProductArgs,
    activate_backward_results,
    activate_results,
    activated_matmul_backward_results,
    combine_results,
    dispatch_results,
    forward_results,
    gather_results,
    gathered_product_results,
)
from torchext.moe.kernels.activation import Activate, ActivateBackward
from torchext.moe.kernels.routing import (
    FEW_CHOICES,
    MAX_SORTED_EXPERTS,
    CombineRows,
    GatherTokens,
    SortChoices,
    add_dispatch,
)
from torchext.runtime.copies import Copies, dense_copy, unless_dense
from torchext.runtime.op import Op
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome, Runner
from torchext.runtime.tensor_meta import TensorMeta

_Results = Sequence[TensorMeta]


def _add_dispatch(plan: Plan, args: DispatchArgs[TensorMeta], results: _Results) -> Outcome:
    rows, *routes = results
    if args.experts > MAX_SORTED_EXPERTS and not 0 < rows.shape[0] <= FEW_CHOICES:
        return reference.dispatch
    if args.gathers:
        add_dispatch(plan, args, results)
    else:
        SortChoices.add_to(plan, args, routes)
    return results


def _add_gather(plan: Plan, args: GatherArgs[TensorMeta], results: _Results) -> Outcome:
    plan.launch(GatherTokens(plan.gpu, Gathered(args.x, args.choice_of), rows=results[0]))
    return results


def _launching(make_kernel: Callable[..., Any]) -> Callable[[Plan, Any, _Results], Outcome]:
    def add(plan: Plan, args: Any, results: _Results) -> Outcome:
        plan.launch(make_kernel(args, results if len(results) > 1 else results[0]))
        return results

    return add


def _copy_for(name: str, tensor: TensorMeta) -> Callable[[Tensor], Tensor] | None:
    if name in ("row_of", "choice_of"):
        return unless_dense(tensor)
    is_by_choice = name in ("expert_ids", "weights")  # those may have any strides
    return None if is_by_choice or tensor.shape[1] == 1 or tensor.strides[1] == 1 else dense_copy


def _op(
    name: str,
    record: Any,
    returns: str,
    describe: Callable[[Any], _Results],
    in_pytorch: Callable[[Any], Sequence[Tensor]],
    add_launches: Callable[[Plan, Any, _Results], Outcome],
) -> Op[Any]:
    def planner(plan: Plan, args: Any) -> Outcome:
        results, tensors = describe(args), args.tensors()
        if any(0 in each.shape for each in tensors.values()):
            return in_pytorch
        copies = Copies(**{name: _copy_for(name, each) for name, each in tensors.items()})
        return copies or add_launches(plan, args, [plan.buffer(each) for each in results])

    on_gpu = Runner(name, record, planner)
    return Op(
        name=name,
        args=record,
        returns=returns,
        results=describe,
        reference=in_pytorch,
        on_gpu=on_gpu,
    )


MOE_DISPATCH = _op(
    "moe_dispatch",
    DispatchArgs,
    "(Tensor rows, Tensor offs, Tensor row_of, Tensor choice_of)",
    dispatch_results,
    reference.dispatch,
    _add_dispatch,
)
MOE_GATHER = _op("moe_gather", GatherArgs, "Tensor", gather_results, reference.gather, _add_gather)
MOE_COMBINE = _op(
    "moe_combine",
    CombineArgs,
    "Tensor",
    combine_results,
    reference.combine,
    _launching(CombineRows),
)
MOE_ACTIVATE = _op(
    "moe_activate",
    ActivateArgs,
    "Tensor",
    activate_results,
    reference.activate,
    _launching(Activate),
)
MOE_ACTIVATE_BACKWARD = _op(
    "moe_activate_backward",
    ActivateBackwardArgs,
    "(Tensor d_inputs, Tensor weighted_results, Tensor d_weights)",
    activate_backward_results,
    reference.activate_backward,
    _launching(ActivateBackward),
)
MOE_FORWARD: Op[ForwardArgs[Tensor]] = Op(
    name="moe_forward",
    args=ForwardArgs,
    returns="(Tensor out, Tensor inputs, Tensor offs, Tensor row_of, Tensor choice_of)",
    results=forward_results,
    reference=reference.forward,
    on_gpu=Runner("moe_forward", ForwardArgs, forward_plan.plan_forward),
)
MOE_GATHERED_PRODUCT: Op[GatheredProductArgs[Tensor]] = Op(
    name="moe_gathered_product",
    args=GatheredProductArgs,
    results=gathered_product_results,
    reference=reference.gathered_product,
    on_gpu=Runner(
        "moe_gathered_product", GatheredProductArgs, training_plans.plan_gathered_product
    ),
)
MOE_ACTIVATED_MATMUL_BACKWARD: Op[ActivatedMatmulBackwardArgs[Tensor]] = Op(
    name="moe_activated_matmul_backward",
    args=ActivatedMatmulBackwardArgs,
    returns=MOE_ACTIVATE_BACKWARD.returns,
    results=activated_matmul_backward_results,
    reference=reference.activated_matmul_backward,
    on_gpu=Runner(
        "moe_activated_matmul_backward", ActivatedMatmulBackwardArgs, training_plans.plan_backward
    ),
)
