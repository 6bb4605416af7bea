"""What the attention kernels take."""

import torch

from torchext.attention.args import FP8
from torchext.runtime.device import Gpu

MAX_DIM = 256
MAX_PAGED_DIM = 576
MAX_LENGTH = 2**30
MAX_ARGUMENT_BYTES = 3072
_DTYPES = (torch.bfloat16, torch.float16, FP8)
_FP8_BY_UPCASTING = ((10, 0), (10, 3))  # with the sm80 kernel, as after a failed self-check


def limitation(gpu: Gpu, dtype: torch.dtype, qk_dim: int, v_dim: int) -> str | None:
    """Returns why no kernel covers such a call, or None."""
    if gpu.limitation:
        return gpu.limitation
    if dtype not in _DTYPES:
        return f"the kernels take torch.bfloat16, torch.float16 and {FP8}, not {dtype}"
    if dtype == FP8 and gpu.generation == "sm80" and gpu.capability not in _FP8_BY_UPCASTING:
        return f"{FP8} needs the sm90 kernels or a Blackwell, and {gpu.name} runs those for sm80"
    if qk_dim > MAX_DIM or v_dim > MAX_DIM:
        return f"the kernels take head dims up to {MAX_DIM}, not {qk_dim} (q, k) and {v_dim} (v)"
    return None


def require_kernels(gpu: Gpu, dtype: torch.dtype, qk_dim: int, v_dim: int) -> None:
    if reason := limitation(gpu, dtype, qk_dim, v_dim):
        raise NotImplementedError(f"ext::flex_attn: {reason}")
