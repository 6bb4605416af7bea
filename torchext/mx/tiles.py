"""Chooses the tile of a product with MX weights. Only the mean size of a group is known here."""

from typing import NamedTuple

from torchext.runtime.device import Gpu
from torchext.runtime.planning import Config
from torchext.runtime.specs import ceil_div

FEW_TOKENS = 8  # up to this mean, memory is the limit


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
    is_claimed: bool = False  # tiles go to whichever block is free


def _stages(gpu: Gpu, stage: int, resident: int) -> tuple[int, int]:
    """With the bytes of shared memory. Each block also costs 1 KB for the system."""
    room = (gpu.shared_bytes + 1024) // resident // 1024 * 1024 - 1024
    stages = min((room - 384) // stage, 8)
    return stages, ceil_div(stages * stage + 384, 1024) * 1024


def hopper_tile(
    gpu: Gpu,
    work: Work,
    groups: int,
    fragments: int,
    tokens: int,
    granule: int,
    chunks: int = 1,
    lag: int = 0,
    resident: int = 1,
    is_claimed: bool = True,
    few: bool = False,
) -> Tile:
    rows, token_bytes = 64 * groups * fragments, 1 if work.fast else 2 * work.terms
    stage = chunks * (
        128 * (rows // work.per_byte + tokens * token_bytes) + 512 * ceil_div(rows, 128)
    )
    stages, size = _stages(gpu, stage, resident)
    moves = groups > 1 and resident == 1 and tokens > 32
    registers = {2: (40, 232), 4: (32, 112)}[groups] if moves else (0, 0)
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
    threads = 128 * groups + (128 if moves else 32)
    return Tile(rows, tokens, granule, threads, resident, size, config, is_claimed)


def portable_tile(gpu: Gpu, work: Work, tokens: int, resident: int) -> Tile:
    stage = 128 * (128 // work.per_byte + 2 * work.terms * tokens) + 512
    resident = max(1, min(resident, gpu.shared_bytes // (3 * stage + 1024)))
    stages, size = _stages(gpu, stage, resident)
    return Tile(128, tokens, 16, 128, resident, size, {"kFragments": 2, "kStages": stages})


def choose(gpu: Gpu, work: Work) -> Tile:
    is_few = work.mean_tokens <= FEW_TOKENS
    if gpu.architecture != "sm90":
        return portable_tile(gpu, work, *((16, 4) if is_few else (64 // work.terms, 2)))
    if is_few:
        return hopper_tile(
            gpu,
            work,
            1,
            1,
            16,
            8,
            work.per_byte,
            resident=4 // work.terms,
            is_claimed=False,
            few=True,
        )
    if work.fast:
        return hopper_tile(gpu, work, 2, 2, 128, 16)
    return hopper_tile(gpu, work, 4, 1, 128 // work.terms, 16)
