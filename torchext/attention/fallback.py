"""The slower routes of `flex_attention`, for calls that the kernels do not cover."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

from torchext.attention import op, plain
from torchext.attention.request import Request
from torchext.runtime.dynamo_marks import assume_constant_result


@assume_constant_result
def _warn(message: str) -> None:
    # PyTorch's own warning about an uncompiled call would only repeat the end of ours.
    shown: set[str] = getattr(torch_flex, "_WARNINGS_SHOWN", set())
    shown.add("flex_attention_performance")
    warnings.warn(f"torchext.flex_attention: {message}", stacklevel=4)


def to_definition(request: Request, reason: str) -> Sequence[Tensor]:
    op.allocate(2, *request.without_mods())  # for its checks
    _warn(f"{reason}. Using the plain definition, which holds every score in memory.")
    return plain.attend(request)


def to_pytorch(call: Callable[[], Any], reason: str) -> Sequence[Tensor | None]:
    _warn(
        f"{reason}. Using PyTorch's flex_attention, which holds every score in memory unless it "
        "is compiled."
    )
    out, aux = call()
    return out, *aux
