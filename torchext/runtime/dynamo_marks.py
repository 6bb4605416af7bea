"""Two of `torch.compiler`'s decorators, without the seconds that it takes to import Dynamo."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torchext.runtime import torch_private

_Function = TypeVar("_Function", bound=Callable[..., Any])


def assume_constant_result(function: _Function) -> _Function:
    """Has Dynamo call the function while it traces, and keep the result."""
    torch_private.mark_constant_result(function)
    return function


def never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo out of the function and of all that it calls."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and torch_private.frame_hook() is None:
            return function(*args)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args)

    return call
