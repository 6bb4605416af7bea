"""Plans and runs attention's forward on a GPU."""

import dataclasses
import functools
import typing
from collections.abc import Sequence

import torch
from torch import Tensor

from torchext.attention import limits, operands, reference
from torchext.attention.args import FP8, AttentionArgs, Wanted, forward_results
from torchext.attention.checks import check_forward
from torchext.attention.kernels.decode import Decode
from torchext.attention.kernels.forward import ForwardKernel, ForwardProblem
from torchext.attention.kernels.forward_sm80 import ForwardSm80
from torchext.attention.kernels.forward_sm90 import ForwardSm90
from torchext.attention.kernels.forward_sm100 import ForwardSm100
from torchext.attention.kernels.wide_forward import WideForward
from torchext.attention.paged import padded
from torchext.runtime.kernel import choose_kernel, first_kernel
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome, Runner
from torchext.runtime.tensor_meta import TensorMeta

_KERNELS: list[type[ForwardKernel]] = [Decode, ForwardSm100, WideForward, ForwardSm90, ForwardSm80]
_UPCAST_KERNELS: list[type[ForwardKernel]] = [Decode, ForwardSm80]


def plan_forward(plan: Plan, args: AttentionArgs[TensorMeta], wanted: Wanted) -> Outcome:
    check_forward(args)
    limits.require_kernels(plan.gpu, args.q.dtype, args.q.shape[3], args.v.shape[3])
    is_fp8 = args.q.dtype == FP8
    if not args.has_scores:
        return functools.partial(reference.attend_to_nothing, wanted=wanted)
    if args.v.shape[3] == 0:
        return functools.partial(_attend_without_values, wanted=wanted)
    if is_fp8 and not all(map(operands.has_whole_vectors, (args.q, args.v))):
        return functools.partial(_attend_padded, wanted=wanted)
    if copies := operands.qkv_copies(args):
        return lambda args: _conformed(RUNNERS[wanted](copies.apply(args)), args, wanted)
    plan.gpu = limits.gpu_for_heads(plan.gpu, args.q.shape[3], args.v.shape[3])
    problem = ForwardProblem(plan, args, wanted)
    if padded.gains_from_a_schedule(problem):
        return functools.partial(_attend_by_schedule, wanted=wanted)
    if is_fp8 and not first_kernel(_KERNELS, plan.gpu, problem):
        return functools.partial(_attend_upcast, wanted=wanted)
    choose_kernel("flex_attn", _KERNELS, plan.gpu, problem).add_to(problem)
    return problem.results


def _plan_upcast(plan: Plan, args: AttentionArgs[TensorMeta], wanted: Wanted) -> Outcome:
    """Plans an FP8 call that was checked, and now has bf16 operands beside its scales."""
    # A Blackwell comes here only after a failed self-check, which this plan would not repeat.
    plan.gpu = dataclasses.replace(plan.gpu, forces_sm80=True)
    problem = ForwardProblem(plan, args, wanted)
    choose_kernel("flex_attn", _UPCAST_KERNELS, plan.gpu, problem).add_to(problem)
    return problem.results


RUNNERS, _UPCAST_RUNNERS = (
    {
        wanted: Runner("flex_attn", AttentionArgs, functools.partial(planner, wanted=wanted))
        for wanted in typing.get_args(Wanted)
    }
    for planner in (plan_forward, _plan_upcast)
)


def _conformed(
    found: Sequence[Tensor], args: AttentionArgs[Tensor], wanted: Wanted
) -> list[Tensor]:
    return operands.conformed(found, forward_results(args.described(), wanted))


def _attend_without_values(args: AttentionArgs[Tensor], wanted: Wanted) -> list[Tensor]:
    return _conformed(RUNNERS[wanted](args.replace(v=operands.zero_values(args.v))), args, wanted)


def _attend_by_schedule(args: AttentionArgs[Tensor], wanted: Wanted) -> list[Tensor]:
    return _conformed(padded.attend(args)[: 1 if wanted == "out" else 2], args, wanted)


def _attend_padded(args: AttentionArgs[Tensor], wanted: Wanted) -> list[Tensor]:
    q, k, v = map(operands.zero_padded, (args.q, args.k, args.v))
    out, *others = RUNNERS[wanted](args.replace(q=q, k=k, v=v, scale=args.softmax_scale))
    return _conformed([out[..., : args.v.shape[3]], *others], args, wanted)


def _attend_upcast(args: AttentionArgs[Tensor], wanted: Wanted) -> list[Tensor]:
    q, k, v = (
        each.to(torch.bfloat16, memory_format=torch.contiguous_format)
        for each in (args.q, args.k, args.v)
    )
    return _conformed(_UPCAST_RUNNERS[wanted](args.replace(q=q, k=k, v=v)), args, wanted)
