"""Registers `torch.ops.ext.flex_attn`, its form with max_scores, and its backward."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.attention import backward, forward, reference, reference_backward
from torchext.attention.args import (
    AttentionArgs,
    BackwardArgs,
    Wanted,
    backward_results,
    forward_results,
)
from torchext.attention.checks import check_backward, check_forward
from torchext.attention.mods.derivative import learnable_slots
from torchext.attention.paged.args import PagedArgs
from torchext.attention.paged.op import PAGED_ATTN, attend_eagerly
from torchext.runtime import device as devices
from torchext.runtime import driver
from torchext.runtime.op import Autograd, Backward, Op
from torchext.runtime.plan import Plan
from torchext.runtime.tensor_meta import TensorMeta
from torchext.runtime.torch_private import is_intercepted


def _checked_forward(args: AttentionArgs[TensorMeta], wanted: Wanted) -> list[TensorMeta]:
    check_forward(args)
    return forward_results(args, wanted)


def _checked_backward(args: BackwardArgs[TensorMeta]) -> list[TensorMeta]:
    check_backward(args)
    return backward_results(args)


def _detach_unlearned(args: AttentionArgs[Tensor], record: Callable[[Any], Any]) -> Any:
    """A capture that is only compared, or only masks, has no gradient."""
    if args.captures:
        slots = learnable_slots(args.score_program)
        captures = [
            table.detach() if table.requires_grad and slot not in slots else table
            for slot, table in enumerate(args.captures)
        ]
        args = args.replace(captures=captures)
    return record(args)


def _gradients(args: AttentionArgs[Tensor], given: Backward) -> dict[str, Tensor]:
    (out, lse), (d_out, d_lse, *_) = given.results, given.d_results
    slots = range(len(args.captures or ()))
    backward_args = BackwardArgs(
        d_out=torch.zeros_like(out) if d_out is None else d_out,
        d_lse=d_lse,
        out=out,
        lse=lse,
        learned=[slot for slot in slots if f"captures[{slot}]" in given.wanted],
        **vars(args),
    )
    return dict(zip(backward_args.differentiated(), FLEX_ATTN_BACKWARD(backward_args), strict=True))


def _refuse_second_order(args: BackwardArgs[Tensor], given: Backward) -> dict[str, Tensor]:
    raise NotImplementedError("ext::flex_attn has no second-order gradients")


def _forward_op(name: str, returns: str, wanted: Wanted) -> Op[AttentionArgs[Tensor]]:
    return Op(
        name=name,
        args=AttentionArgs,
        returns=returns,
        results=functools.partial(_checked_forward, wanted=wanted),
        reference=lambda args: reference.attend(args, wanted),
        on_gpu=forward.RUNNERS[wanted],
        autograd=Autograd(forward=_detach_unlearned, backward=_gradients, saved_results=2),
    )


FLEX_ATTN = _forward_op("flex_attn", "(Tensor out, Tensor lse)", wanted="lse")
FLEX_ATTN_WITH_MAX = _forward_op(
    "flex_attn_with_max", "(Tensor out, Tensor lse, Tensor max_scores)", wanted="max_scores"
)
FLEX_ATTN_BACKWARD: Op[BackwardArgs[Tensor]] = Op(
    name="flex_attn_backward",
    args=BackwardArgs,
    returns="Tensor[]",
    results=_checked_backward,
    reference=lambda args: reference_backward.differentiate(args),
    on_gpu=backward.differentiate,
    autograd=Autograd(backward=_refuse_second_order),
)


def op_for(args: Any, wanted: Wanted) -> Op[Any]:
    """Returns the op that takes such a record, and whose results include the wanted one."""
    if type(args) is PagedArgs:
        return PAGED_ATTN
    return FLEX_ATTN_WITH_MAX if wanted == "max_scores" else FLEX_ATTN


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_INDICES = torch.int32  # which have no gradient, and no lazy negation


def needs_dispatcher(tensors: Iterable[Tensor | None]) -> bool:
    """Whether it would do more than add host time to an op on these tensors."""
    records = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES
            or (
                tensor.dtype is not _INDICES
                and (tensor.is_neg() or (records and tensor.requires_grad))
            )
        ):
            return True
    return is_intercepted()


def attend(args: Any, wanted: Wanted) -> Sequence[Tensor]:
    """Runs the op, around the dispatcher if it can."""
    op = op_for(args, wanted)
    if needs_dispatcher(op.signature.tensors(args)) or not args.q.is_cuda:
        return op(args)
    return attend_eagerly(args, wanted) if op is PAGED_ATTN else forward.RUNNERS[wanted](args)


def _from_compiled_code(*values: Any, **keywords: Any) -> Sequence[Tensor]:
    """Runs the op for Inductor's code, where tensors are plain and autograd has been dealt with."""
    if values[0].is_cuda and not is_intercepted():
        return FLEX_ATTN.on_gpu(AttentionArgs(*values, **keywords))
    return FLEX_ATTN.overload(*values, **keywords)


DIRECT_CALL = "torch.ops.ext.flex_attn.from_compiled_code"  # where that code needs no import
torch.ops.ext.flex_attn.from_compiled_code = _from_compiled_code  # type: ignore[attr-defined]


def compile_ahead(args: AttentionArgs[TensorMeta], learned: Sequence[int] | None) -> None:
    """Starts to compile the kernels of such a call. `learned` is None without a backward."""
    if not (gpu := devices.gpu_of(args.q.device)):
        return
    plans = [forward.RUNNERS["lse"].plan(gpu, args)]
    if learned is not None and isinstance(plans[0], Plan):
        out, lse = forward_results(args, "lse")
        given = BackwardArgs(d_out=out, d_lse=None, out=out, lse=lse, learned=learned, **vars(args))
        runner = backward.LAUNCH_RUNNERS[args.must_be_deterministic]
        plans.append(runner.plan(gpu, given))
    for plan in plans:
        if isinstance(plan, Plan):
            driver.compile_ahead(plan.launches)
