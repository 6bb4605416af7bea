"""Plans the forward pass for a few queries."""

import torch

from torchext.attention.plans import coverage
from torchext.attention.plans.planner import Planner, without_mods
from torchext.attention.plans.tiles import row_bytes
from torchext.attention.problem import FP8
from torchext.runtime.launch import Field, f32, i32
from torchext.runtime.planning import MOST_EVICTED_FIRST, Config, pointer
from torchext.runtime.specs import ceil_div

MOST_QUERIES = 16
_CHUNKS_FOR_A_WARP = 4  # fewer would not repay a part's start and its merging


def applies(planner: Planner) -> bool:
    """Not by the number of keys, so that a growing cache keeps its kernel."""
    one_list = not planner.lists or planner.q_len <= planner.problem.q_block
    return planner.q_len <= MOST_QUERIES and one_list and planner.problem.q.dtype != FP8


def _parts(tiles: int, multiprocessors: int, most: int) -> int:
    """The fewest that keep nine in ten multiprocessors busy, or else the best."""

    def occupancy(parts: int) -> float:
        return min(
            0.9, tiles * parts / (ceil_div(tiles * parts, multiprocessors) * multiprocessors)
        )

    one_wave = max(1, min(most, multiprocessors // tiles))
    return max(range(one_wave, min(most, one_wave + 8) + 1), key=occupancy)


def plan(planner: Planner, output: Field, config: Config) -> None:
    qk_row, v_row = row_bytes(planner.qk_dim), row_bytes(planner.v_dim)
    keys = 32 if qk_row + v_row <= 256 else 16

    def shared_bytes(warps: int, stages: int) -> int:
        return 16 * qk_row + warps * (128 + stages * keys * (qk_row + v_row))

    shapes = [(8, 3), (8, 2), (4, 3), (4, 2), (2, 2)]
    warps, stages = next(s for s in shapes if shared_bytes(*s) <= planner.gpu.shared_bytes)
    size = shared_bytes(warps, stages)
    # The heads of a tile have to share one block list.
    packed = 1 if any(each.spec.shape[1] > 1 for each in planner.lists) else planner.group
    tiles_per_pack = ceil_div(packed * planner.q_len, 16)
    tiles = planner.batch * planner.heads // packed * tiles_per_pack
    most = ceil_div(planner.kv_len, keys * warps * _CHUNKS_FOR_A_WARP)
    parts = _parts(tiles, planner.gpu.multiprocessors, most)
    cache_bytes = planner.batch * planner.kv_heads * planner.kv_len * (qk_row + v_row)

    rows = planner.batch * planner.heads * planner.q_len * (parts > 1)
    workspaces = (  # even an empty one would cost the host some microseconds
        planner.workspace((rows, parts, n), torch.float32) if rows else None
        for n in (2, planner.v_dim)
    )
    results = (
        output,
        planner.sizes(),
        planner.extras(),
        *map(pointer, workspaces),
        *i32(parts),
    )
    declaration, arguments = planner.mod_arguments()
    planner.launch(
        "ext_flex_attn_decode",
        "sm80/attention_decode.cuh",
        "sm80::AttentionDecode",
        declaration + "".join(mod.code for mod in planner.forward_mods()),
        config
        | {
            "kWarps": warps,
            "kKeys": keys,
            "kStages": stages,
            "kSharedBytes": size,
        },
        (
            *(planner.inputs[name].rows() for name in "qkv"),
            results,
            coverage.block_lists(planner, 1),
            *i32(packed, tiles_per_pack, tiles, cache_bytes <= MOST_EVICTED_FIRST),
            f32(planner.log2_scale),
            arguments,
        ),
        tiles * parts,
        32 * warps,
        size,
    )
    # With one part it has no blocks, but is compiled for the step that will need it.
    blocks = rows * ceil_div(planner.v_dim, 32)
    config = without_mods(config)
    planner.launch(
        "ext_merge_parts", "common/merge_parts.cuh", "MergeParts", "", config, results, blocks, 256
    )
