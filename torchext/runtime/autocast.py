"""Autocast, which custom ops do not follow by themselves."""

import torch


def working_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Returns autocast's type if it is on for that device, and otherwise `dtype`."""
    is_cast = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_cast else dtype
