"""Checks of arguments that several ops share."""

from collections.abc import Collection, Mapping

import torch

from torchext.runtime.specs import Spec

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def check_choice(op: str, name: str, value: object, accepted: Collection[object]) -> None:
    if value not in accepted:
        listed = " or ".join(", ".join(map(repr, accepted)).rsplit(", ", 1))
        kind = TypeError if isinstance(value, torch.dtype) else ValueError
        raise kind(f"ext::{op}: {name} must be {listed}, but is {value!r}")


def check_devices(op: str, inputs: Mapping[str, Spec | None]) -> None:
    (first_name, first), *others = ((n, t) for n, t in inputs.items() if t is not None)
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(
                f"ext::{op}: {name} is on {tensor.device}, but must be with {first_name} on "
                f"{first.device}"
            )
