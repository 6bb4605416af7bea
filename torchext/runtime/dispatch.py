"""Registers ops, and serves their kernels under the Autograd key."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from torchext.runtime import device as devices

_library = torch.library.Library("ext", "FRAGMENT")

_Key = torch._C.DispatchKey
_PLAIN_CUDA = torch.DispatchKeySet(_Key.CUDA).add(_Key.AutogradCUDA)
# Nothing lies between autograd and the GPU. A second trip through the dispatcher would be slow.
PLAIN_CUDA_KEYSETS = {_PLAIN_CUDA.raw_repr(), _PLAIN_CUDA.add(_Key.ADInplaceOrView).raw_repr()}


def below_autograd(op: Any, keyset: torch.DispatchKeySet, args: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)


def is_differentiated(args: Sequence[Any]) -> bool:
    backward = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
    return backward or forward_ad._current_level >= 0


def has_kernels(tensor: torch.Tensor) -> bool:
    """Whether an op runs its kernels for it, and not its definition."""
    return tensor.is_cuda or devices.gpu_of(tensor.device) is not None


def defaults_of(op: Any) -> tuple[Any, ...]:
    """For each argument. The dispatcher leaves out those at the end of a call."""
    return tuple(argument.default_value for argument in op._schema.arguments)


def define(*schemas: str) -> None:
    # Without the second tag, Inductor could hand over an operand in a layout that has to be copied.
    for schema in schemas:
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))


def register_factory(name: str, run: Any, fake: Any) -> None:
    """For an op that names its device, and may have no tensor to be dispatched by."""
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ext::{name}", fake, lib=_library)


def register_composite(name: str, run: Any) -> None:
    """For an op that a compiler is to see through."""
    _library.impl(name, run, "CompositeImplicitAutograd")


def register(name: str, run: Any, fake: Any, autograd: Any = None) -> None:
    """Without `autograd`, the op's results are constants."""
    _library.impl(name, run, "CPU")
    _library.impl(name, run, "CUDA")
    if autograd:
        _library.impl(name, autograd, "Autograd", with_keyset=True)
    else:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ext::{name}", fake, lib=_library)
