"""Registers `torch.ops.ext.flex_attn`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchext.attention import cuda, reference
from torchext.attention.call import SCHEMA, Call
from torchext.attention.problem import check, output_strides
from torchext.runtime import device as devices

_library = torch.library.Library("ext", "FRAGMENT")
_library.define(SCHEMA, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
flex_attn = torch.ops.ext.flex_attn.default

NO_BACKWARD = "gradients are needed, and ext::flex_attn has no backward kernel"


def allocate(*args: Any) -> tuple[Tensor, Tensor]:
    call = Call(*args)
    problem = call.problem()
    check(problem)
    rows, v_dim = call.q.shape[:3], call.v.shape[3]
    out = call.q.new_empty_strided((*rows, v_dim), output_strides(problem.q, v_dim))
    return out, call.q.new_empty(rows, dtype=torch.promote_types(call.q.dtype, torch.float32))


def _cpu(*args: Any) -> tuple[Tensor, Tensor]:
    if devices.gpu_of(args[0].device):
        return _cuda(*args)
    out, lse = allocate(*args)
    reference.attend_into(Call(*args), out, lse)
    return out, lse


def _cuda(*args: Any) -> tuple[Tensor, Tensor]:
    return cuda.run(Call(*args))


def _below_autograd(keyset: torch.DispatchKeySet, args: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return flex_attn.redispatch(keyset & torch._C._after_autograd_keyset, *args)


class _ForwardOnly(torch.autograd.Function):
    """Makes differentiation fail, where it would otherwise leave derivatives out in silence."""

    @staticmethod
    def forward(ctx: Any, keyset: Any, args: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return _below_autograd(keyset, args)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(NO_BACKWARD)


def _autograd(keyset: torch.DispatchKeySet, *args: Any) -> tuple[Tensor, Tensor]:
    backward = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
    if backward or forward_ad._current_level >= 0:
        return _ForwardOnly.apply(keyset, args, *Call(*args).differentiable_inputs())
    if keyset.raw_repr() in _PLAIN_CUDA_KEYSETS:  # a second trip through the dispatcher is slow
        return _cuda(*args)
    return _below_autograd(keyset, args)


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


def call_without_gradients(call: Call, with_lse: bool) -> tuple[Tensor, Any]:
    """The op, around the dispatcher where that would add nothing but a third of the host time."""
    for tensor in call.differentiable_inputs():
        if type(tensor) not in _PLAIN_TYPES or tensor.is_neg():
            return flex_attn(*call)
    return cuda.run(call, with_lse) if call.q.is_cuda and not _is_watched() else flex_attn(*call)


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_Key = torch._C.DispatchKey
_PLAIN_CUDA = torch.DispatchKeySet(_Key.CUDA).add(_Key.AutogradCUDA)
_PLAIN_CUDA_KEYSETS = {_PLAIN_CUDA.raw_repr(), _PLAIN_CUDA.add(_Key.ADInplaceOrView).raw_repr()}

_library.impl("flex_attn", _cpu, "CPU")
_library.impl("flex_attn", _cuda, "CUDA")
_library.impl("flex_attn", _autograd, "Autograd", with_keyset=True)
torch.library.register_fake("ext::flex_attn", allocate, lib=_library)
