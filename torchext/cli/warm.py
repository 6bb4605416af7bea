"""Fills the kernel cache, by making a small call of each kind of attention that has no mods."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

import torchext
from torchext.attention.kernels.forward import PACKED_HEADS
from torchext.attention.limits import MAX_DIM
from torchext.runtime import device as devices

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SHORT, _LONG = 32, 4096  # beyond decoding, and enough for one tile to be split


def _dense_and_packed(tokens: Tensor, trains: bool) -> None:
    tokens = tokens.detach().requires_grad_(trains)
    short, long = (tokens[:count].transpose(0, 1)[None] for count in (_SHORT, _LONG))
    offsets = torch.tensor([0, _SHORT], dtype=torch.int32, device=tokens.device)
    results = [
        torchext.flex_attention(q, kv[:, :1], kv[:, :1], enable_gqa=True, kv_lengths=lengths)
        for q, kv in ((short[:, :, :1], short), (short, short), (short, long), (long, short))
        for lengths in (None, offsets[1:])
    ]
    packed = tokens[:_SHORT]
    results.append(torchext.varlen_attention(packed, packed[:, :1], packed[:, :1], offsets))
    if trains:
        torch.autograd.backward([each.sum() for each in results])


def _paged(tokens: Tensor, page_size: int) -> None:
    tokens, numbers = tokens[:_SHORT], torch.arange(_SHORT + 1, device=tokens.device)
    k_cache, v_cache = (tokens.new_zeros(_SHORT, page_size, 1, tokens.shape[2]) for _ in "kv")
    torchext.append_kv(k_cache, v_cache, tokens[:, :1], tokens[:, :1], slots=numbers[:-1])
    table, offsets = numbers[None, :-1].int(), numbers[::_SHORT].int()
    torchext.paged_attention(tokens[:1], k_cache, v_cache, table, offsets[1:])
    torchext.paged_attention(tokens, k_cache, v_cache, table, offsets[1:], offsets)


def run(
    device: torch.device,
    dims: Sequence[int],
    dtypes: Sequence[str],
    page_size: int | None,
    trains: bool,
) -> None:
    gpu = devices.gpu_of(device)
    if not gpu or gpu.limitation:
        raise ValueError(
            f"--warm needs a GPU that has kernels: {gpu.limitation if gpu else 'none'}"
        )
    if min(dims) < 1 or max(dims) > MAX_DIM or (page_size is not None and page_size < 1):
        raise ValueError(
            f"--warm takes head dims from 1 to {MAX_DIM}, and --page-size must be positive"
        )
    for dim, dtype in itertools.product(dims, dtypes):
        print(f"Compiling for dim {dim} in {dtype}", flush=True)
        for group in (1, *PACKED_HEADS):
            tokens = torch.zeros(_LONG, group, dim, dtype=DTYPES[dtype], device=device)
            _dense_and_packed(tokens, trains)
            if page_size:
                _paged(tokens, page_size)
