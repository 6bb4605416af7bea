"""Registers ops, and serves their kernels under the Autograd key."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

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


def register(
    library: torch.library.Library, name: str, run: Any, fake: Any, autograd: Any = None
) -> None:
    """Without `autograd`, the op's results are constants."""
    library.impl(name, run, "CPU")
    library.impl(name, run, "CUDA")
    if autograd:
        library.impl(name, autograd, "Autograd", with_keyset=True)
    else:
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ext::{name}", fake, lib=library)
