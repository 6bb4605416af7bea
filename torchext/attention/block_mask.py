"""`torchext.create_block_mask`."""

import warnings
from typing import Any

import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import BlockMask

from torchext.attention.args import LIST_NAMES
from torchext.attention.mask_ops import BlockMaskArgs, list_blocks
from torchext.attention.mods.recorder import Arguments, UnsupportedModError
from torchext.attention.mods.tracing import trace
from torchext.attention.traced import Mod, check_mod
from torchext.runtime import device as devices

_NAMES = (*LIST_NAMES, *(name.replace("kv_", "q_") for name in LIST_NAMES))


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    **newer_options: Any,
) -> BlockMask:
    """Makes the BlockMask that PyTorch's `create_block_mask` does, without a queries x keys tensor.

    On a CPU, inside `torch.compile`, and with options that PyTorch 2.11 lacks, it calls PyTorch's.
    So it does, with a warning, for a mask that no program can express.

    Args:
        mask_mod: Takes the indices (batch, head, q, kv), and says whether that score is visible.
        B, H: The batch and the heads, or None if the mask is the same for all.
        Q_LEN, KV_LEN: The numbers of queries and of keys.
        device: Where the lists are made. By default a GPU, if there is one.
        BLOCK_SIZE: The queries and the keys of a block, or one number for both.
    """
    check_mod("mask_mod", mask_mod)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    blocks = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else (*BLOCK_SIZE,)
    sizes = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
    if len(blocks) != 2 or not 1 <= min(blocks) <= max(blocks) <= 2**30 or min(sizes) < 0:
        raise ValueError(
            f"BLOCK_SIZE must be one or two numbers from 1 to 2**30, and no size negative, but "
            f"they are {BLOCK_SIZE} and {sizes}"
        )
    if not torch.compiler.is_compiling() and not newer_options and min(sizes) > 0:
        where = devices.with_index(torch.device(device))
        if (gpu := devices.gpu_of(where)) and gpu.generation:
            arguments = Arguments(where)
            try:
                program = trace(mask_mod, "mask", arguments)
            except UnsupportedModError as error:
                warnings.warn(
                    f"torchext.create_block_mask: {error.summary}. Using PyTorch's "
                    "create_block_mask, which holds the whole mask in memory.",
                    stacklevel=2,
                )
            else:
                found = list_blocks(
                    BlockMaskArgs(
                        sizes=sizes,
                        device=where,
                        program=program,
                        captures=arguments.captures,
                        ints=arguments.ints,
                        floats=arguments.floats,
                        q_block=blocks[0],
                        kv_block=blocks[1],
                    )
                )
                lists: dict[str, Any] = dict(zip(_NAMES, found, strict=True))
                return BlockMask(
                    seq_lengths=(Q_LEN, KV_LEN), **lists, BLOCK_SIZE=blocks, mask_mod=mask_mod
                )
    return torch_flex.create_block_mask(
        mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, **newer_options
    )
