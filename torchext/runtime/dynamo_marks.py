"""Two of `torch.compiler`'s decorators, without the seconds that it takes to import Dynamo."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torchext.runtime.torch_private import is_dynamo_loaded, mark_constant_result

_Function = TypeVar("_Function", bound=Callable[..., Any])


def assume_constant_result(function: _Function) -> _Function:
    """Has Dynamo call the function while it traces, and keep the result."""
    mark_constant_result(function)
    return function


def never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo out of the function and of all that it calls."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if not disabled:
            if not is_dynamo_loaded():
                return function(*args)
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args)

    return call
