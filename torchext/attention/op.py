"""Registers `torch.ops.ext.flex_attn`, its form with max_scores, and its backward."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchext.attention import cuda, outputs, reference, reference_backward
from torchext.attention.call import (
    ARGUMENTS,
    BACKWARD_ARGUMENTS,
    FIRST_CAPTURE,
    SINKS,
    Call,
    Results,
)
from torchext.attention.mods.derivative import learnable_slots
from torchext.attention.problem import check
from torchext.runtime.dispatch import (
    PLAIN_CUDA_KEYSETS,
    below_autograd,
    define,
    has_kernels,
    is_differentiated,
    register,
)
from torchext.runtime.specs import empty_like

define(
    f"flex_attn({ARGUMENTS}) -> (Tensor out, Tensor lse)",
    f"flex_attn_with_max({ARGUMENTS}) -> (Tensor out, Tensor lse, Tensor max_scores)",
    f"flex_attn_backward({BACKWARD_ARGUMENTS}, {ARGUMENTS}) -> Tensor[]",
)
flex_attn = torch.ops.ext.flex_attn.default
flex_attn_with_max = torch.ops.ext.flex_attn_with_max.default
flex_attn_backward = torch.ops.ext.flex_attn_backward.default


def with_results(count: int) -> Any:
    """The op that gives at least `count` of out, lse and max_scores."""
    return flex_attn_with_max if count == 3 else flex_attn


def allocate(count: int, *args: Any) -> tuple[Tensor, ...]:
    problem = Call(*args).problem()
    check(problem)
    return tuple(map(empty_like, outputs.of_forward(problem)[:count]))


def _forward(count: int, *args: Any) -> tuple[Tensor, ...]:
    if has_kernels(args[0]):
        return tuple(cuda.attend(Call(*args), count))
    results = allocate(count, *args)
    reference.attend_into(Call(*args), results)
    return results


def _allocate_gradients(*args: Any) -> list[Tensor]:
    problem = Call(*args[5:]).problem()
    check(problem)
    return list(map(empty_like, outputs.of_backward(problem, Results(*args[:5]))))


def _backward(*args: Any) -> list[Tensor]:
    call, results = Call(*args[5:]), Results(*args[:5])
    if has_kernels(call.q):
        return cuda.differentiate(call, results)
    gradients = _allocate_gradients(*args)
    reference_backward.differentiate_into(call, results, gradients)
    return gradients


def _forward_below_autograd(count: int, keyset: torch.DispatchKeySet, args: Sequence[Any]) -> Any:
    if keyset.raw_repr() in PLAIN_CUDA_KEYSETS:
        return tuple(cuda.attend(Call(*args), count))
    return below_autograd(with_results(count), keyset, args)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: tuple[int, Any, Call], *tensors: Tensor | None) -> Any:
        results = _forward_below_autograd(*context)
        ctx.settings = context[2].with_tensors([None] * FIRST_CAPTURE)
        ctx.save_for_backward(*results[:2], *tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[2:])
        return results

    @staticmethod
    def backward(ctx: Any, *result_gradients: Tensor | None) -> Any:
        out, lse, *tensors = ctx.saved_tensors
        call, (d_out, d_lse) = ctx.settings.with_tensors(tensors), result_gradients[:2]
        wanted = ctx.needs_input_grad[1 + FIRST_CAPTURE :]
        learned = [slot for slot, is_wanted in enumerate(wanted) if is_wanted]
        d_out = torch.zeros_like(out) if d_out is None else d_out
        found = flex_attn_backward(d_out, d_lse, out, lse, learned, *call)
        places = [0, 1, 2, *(FIRST_CAPTURE + slot for slot in learned), SINKS]
        gradients = dict(zip(places, found, strict=False))
        return None, *map(gradients.get, range(len(tensors)))


class _OnlyOnce(torch.autograd.Function):
    """Makes a second differentiation fail, where it would leave derivatives out in silence."""

    @staticmethod
    def forward(ctx: Any, keyset: Any, args: Any, *tensors: Tensor | None) -> Any:
        return tuple(below_autograd(flex_attn_backward, keyset, args))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError("ext::flex_attn has no second-order gradients")


def _forward_autograd(count: int, keyset: torch.DispatchKeySet, *args: Any) -> Any:
    if is_differentiated(args):
        call = Call(*args)
        tensors = call.tensors()
        for slot, table in enumerate(call.captures or ()):
            if table.requires_grad and slot not in learnable_slots(call.score_program):
                tensors[FIRST_CAPTURE + slot] = table.detach()
        return _Attention.apply((count, keyset, call), *tensors)
    return _forward_below_autograd(count, keyset, args)


def _backward_autograd(keyset: torch.DispatchKeySet, *args: Any) -> Any:
    if is_differentiated(args):
        return list(_OnlyOnce.apply(keyset, args, *args[:4], *Call(*args[5:]).tensors()))
    if keyset.raw_repr() in PLAIN_CUDA_KEYSETS:
        return _backward(*args)
    return below_autograd(flex_attn_backward, keyset, args)


def _is_watched() -> bool:
    """Whether anything on this thread intercepts, transforms or records operators."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    )


def attend(call: Call, count: int, has_extras: bool) -> Sequence[Tensor]:
    """The op, around the dispatcher where that would add nothing but a third of the host time."""
    tensors = [call.q, call.k, call.v, *(call.captures or ())]
    if has_extras:
        tensors = [tensor for tensor in call.tensors() if tensor is not None]
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.is_neg():
            return with_results(count)(*call)
    trains = torch.is_grad_enabled() and torch._C._any_requires_grad(tensors)
    if call.q.is_cuda and not trains and not _is_watched():
        return cuda.attend(call, count)
    return with_results(count)(*call)


def _from_compiled_code(*args: Any, **kwargs: Any) -> Sequence[Tensor]:
    """There the tensors are plain, and autograd has been dealt with."""
    if args[0].is_cuda and not _is_watched():
        return cuda.attend(Call(*args, **kwargs), 2)
    return flex_attn(*args, **kwargs)


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
DIRECT_CALL = "torch.ops.ext.flex_attn._from_compiled_code"  # where that code needs no import
torch.ops.ext.flex_attn._from_compiled_code = _from_compiled_code  # type: ignore[attr-defined]


for _name, _count in (("flex_attn", 2), ("flex_attn_with_max", 3)):
    register(
        _name,
        *(functools.partial(f, _count) for f in (_forward, allocate, _forward_autograd)),
    )
register("flex_attn_backward", _backward, _allocate_gradients, _backward_autograd)
