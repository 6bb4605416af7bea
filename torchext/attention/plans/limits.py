"""What the kernels take."""

from collections.abc import Sequence

import torch

from torchext.attention.mods.lowering import NARROW_LIMIT
from torchext.attention.problem import FP8
from torchext.runtime.device import BLACKWELLS, Gpu

MAX_DIM = 256
MAX_LENGTH = 2**30
MAX_ARGUMENT_BYTES = 3072


def limitation(gpu: Gpu, dtype: torch.dtype, qk_dim: int, v_dim: int) -> str | None:
    """Why no kernel covers such a call, or None."""
    if gpu.limitation:
        return gpu.limitation
    if dtype == FP8 and gpu.architecture != "sm90" and gpu.capability not in BLACKWELLS:
        return f"{FP8} needs the sm90 kernels or a Blackwell, and {gpu.name} runs those for sm80"
    if dtype not in (torch.bfloat16, torch.float16, FP8):
        return f"the kernels take torch.bfloat16, torch.float16 and {FP8}, not {dtype}"
    if qk_dim > MAX_DIM or v_dim > MAX_DIM:
        return f"the kernels take head dims up to {MAX_DIM}, not {qk_dim} (q, k) and {v_dim} (v)"
    return None


def has_wide_ints(ints: Sequence[int]) -> bool:
    return bool(ints) and max(map(abs, ints)) >= NARROW_LIMIT
