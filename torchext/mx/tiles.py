"""Chooses the tile of a product with MX weights. Only the mean size of a group is known here."""

import functools
from typing import NamedTuple

from torchext.runtime.device import Gpu
from torchext.runtime.planning import Config
from torchext.runtime.specs import ceil_div

# Mean rows of a group. Memory is the limit up to the first, and arithmetic from the second on.
FEW_TOKENS, MANY_TOKENS = 8, 192
_BARRIER_BYTES = 384


class Work(NamedTuple):
    mean_tokens: float
    per_byte: int  # of the weights' format
    terms: int  # the matrices whose sum the tokens are
    is_ordered: bool  # an earlier kernel can put the tokens in the order of mx_token_order.cuh
    fast: bool


class Tile(NamedTuple):
    rows: int  # of the weights
    tokens: int
    granule: int
    threads: int
    resident: int  # blocks on a multiprocessor
    shared_bytes: int
    config: Config
    needs_order: bool = False  # wgmma reads the tokens, in the order of mx_token_order.cuh


def _stages(gpu: Gpu, stage: int, resident: int) -> tuple[int, int]:
    """With the bytes of shared memory. Each block also costs 1 KB for the system."""
    room = (gpu.shared_bytes + 1024) // resident // 1024 * 1024 - 1024
    stages = min((room - _BARRIER_BYTES) // stage, 8)
    return stages, ceil_div(stages * stage + _BARRIER_BYTES, 1024) * 1024


def hopper_tile(
    gpu: Gpu,
    work: Work,
    groups: int,
    fragments: int,
    tokens: int,
    granule: int,
    chunks: int = 1,
    lag: int = 0,
) -> Tile:
    few = groups == 1
    resident = 4 - work.terms if few else 1
    rows, token_bytes = 64 * groups * fragments, 1 if work.fast else 2 * work.terms
    stage = chunks * (
        128 * (rows // work.per_byte + tokens * token_bytes) + 512 * ceil_div(rows, 128)
    )
    stages, size = _stages(gpu, stage, resident)
    registers = {1: (0, 0), 2: (40, 232), 4: (32, 112)}[groups]
    config: Config = {
        "kGroups": groups,
        "kFragments": fragments,
        "kGranule": granule,
        "kChunks": chunks,
        "kStages": stages,
        "kFew": few,
        "kReorders": not (few or work.is_ordered),
        "kLag": lag,
        "kLoaderRegisters": registers[0],
        "kConsumerRegisters": registers[1],
    }
    threads = 128 * groups + (32 if few else 128)
    return Tile(rows, tokens, granule, threads, resident, size, config, needs_order=not few)


def portable_tile(gpu: Gpu, work: Work, tokens: int, resident: int) -> Tile:
    stage = 128 * (128 // work.per_byte + 2 * work.terms * tokens) + 512
    resident = max(1, min(resident, gpu.shared_bytes // (3 * stage + 1024)))
    stages, size = _stages(gpu, stage, resident)
    return Tile(128, tokens, 16, 128, resident, size, {"kFragments": 2, "kStages": stages})


def choose(gpu: Gpu, work: Work) -> Tile:
    is_few, is_many = work.mean_tokens <= FEW_TOKENS, work.mean_tokens >= MANY_TOKENS
    if gpu.architecture != "sm90":
        return portable_tile(gpu, work, *((16, 4) if is_few else (64 // work.terms, 2)))
    tile = functools.partial(hopper_tile, gpu, work)
    if is_few:  # longer runs of a row suit DRAM
        return tile(1, 1, 16, 8, chunks=2 * work.per_byte // work.terms)
    # More tokens in a tile mean fewer conversions for each. More warps hide them better.
    # Only e2m1 has so few bits that FP8 sums stay within their bound over two chunks.
    if work.fast and work.per_byte == 2:
        return tile(2, 1, 192, 32, 2) if is_many else tile(2, 2, 112, 16, 2, lag=1)
    if work.fast:
        return tile(2, 1, 192, 32) if is_many else tile(2, 2, 128, 16)
    if is_many and work.is_ordered:
        return tile(2, 1, 192, 32, lag=1)
    tokens = 128 // work.terms
    return tile(2, 2, tokens, 16, lag=1) if is_many else tile(4, 1, tokens, 16)
