"""What the attention kernels take."""

import dataclasses

import torch

from torchext.attention.args import FP8
from torchext.runtime.device import Gpu

MAX_NARROW_DIM = 256  # one warp has registers for a row's sums; larger heads are "wide"
MAX_DIM = 512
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
    most, of_type = (MAX_NARROW_DIM, f" in {FP8}") if dtype == FP8 else (MAX_DIM, "")
    if qk_dim > most or v_dim > most:
        return (
            f"the kernels take head dims up to {most}{of_type}, not {qk_dim} (q, k) and {v_dim} (v)"
        )
    return None


def is_wide(qk_dim: int, v_dim: int) -> bool:
    return max(qk_dim, v_dim) > MAX_NARROW_DIM


def has_wide_kernels(gpu: Gpu, qk_dim: int, v_dim: int) -> bool:
    """Whether Hopper's take such heads. Each of two warpgroups needs a swizzle atom's columns."""
    return gpu.generation == "sm90" and is_wide(qk_dim, v_dim) and min(qk_dim, v_dim) > 64


def gpu_for_heads(gpu: Gpu, qk_dim: int, v_dim: int) -> Gpu:
    """Leaves to the sm80 kernels the wide heads that a GPU's own do not take."""
    if is_wide(qk_dim, v_dim) and not has_wide_kernels(gpu, qk_dim, v_dim):
        return dataclasses.replace(gpu, forces_sm80=True)
    return gpu


def require_kernels(gpu: Gpu, dtype: torch.dtype, qk_dim: int, v_dim: int) -> None:
    if reason := limitation(gpu, dtype, qk_dim, v_dim):
        raise NotImplementedError(f"ext::flex_attn: {reason}")
