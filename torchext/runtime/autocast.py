"""Autocast, which custom ops do not follow by themselves."""

import torch
from torch import Tensor


def working_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Returns autocast's type if it is on for that device, and otherwise `dtype`."""
    is_cast = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_cast else dtype


def in_working_dtype(tensor: Tensor) -> Tensor:
    """Skips a `to` that would do nothing, which costs the host a microsecond."""
    dtype = working_dtype(tensor.device, tensor.dtype)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)
