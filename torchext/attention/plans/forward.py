"""Plans the forward pass."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from torchext.attention import outputs
from torchext.attention.mods import monotony
from torchext.attention.mods.functor import Functor
from torchext.attention.plans import coverage, decode, tiles
from torchext.attention.plans.planner import Planner, without_mods
from torchext.attention.problem import FP8, Problem
from torchext.runtime.device import Gpu
from torchext.runtime.launch import NULL, Field, Plan, Pointer, f32, i32
from torchext.runtime.planning import Config, Placed
from torchext.runtime.specs import ceil_div

_Tiles = TypeVar("_Tiles", bound=tiles.Tiles)


def _tiles_and_blocks(planner: Planner, choose: Callable[[], _Tiles]) -> tuple[_Tiles, str, Field]:
    chosen, expanded = choose(), None
    if planner.lists and not coverage.has_whole_tiles(planner, (chosen.rows, chosen.keys)):
        expanded = coverage.move_lists_into_mask(planner)
        chosen = choose()
    return chosen, *coverage.key_blocks(planner, (chosen.rows, chosen.keys), expanded)


def _prepare_values(planner: Planner, kernel: str, struct: str, prepared: Placed) -> None:
    """Has a kernel of csrc/sm90/ fill `prepared` from FP8 values."""
    blocks_per_head = ceil_div(planner.kv_len, 128)
    planner.launch(
        f"ext_{kernel}",
        f"sm90/{kernel}.cuh",
        f"sm90::{struct}",
        "",
        without_mods(planner.config()),
        (
            planner.inputs["v"].rows(),
            Pointer(prepared.slot),
            planner.sizes(),
            planner.extras(),
            *i32(blocks_per_head),
        ),
        planner.batch * planner.kv_heads * blocks_per_head,
        256,
    )


def _sm90_values(planner: Planner, keys: int) -> tuple[str, Field]:
    """The element that P and V are multiplied in, and V's tensor map for blocks of `keys`."""
    heads = planner.batch, planner.kv_heads
    if planner.problem.q.dtype != FP8:
        return str(planner.config()["Element"]), planner.tensor_map(planner.inputs["v"], keys)
    if not tiles.keeps_fp8_values(element_bytes=1, v_dim=planner.v_dim):
        widened = planner.workspace((*heads, planner.kv_len, planner.v_dim), torch.bfloat16)
        _prepare_values(planner, "widen_values", "WidenValues", widened)
        return "bf16", planner.tensor_map(widened, keys)
    # The FP8 tensor cores need the keys of V contiguous.
    padded = ceil_div(planner.kv_len, 128) * 128
    transposed = planner.workspace((*heads, planner.v_dim, padded), torch.uint8)
    _prepare_values(planner, "transpose_values", "TransposeValues", transposed)
    return "e4m3", planner.tensor_map(transposed, ceil_div(planner.v_dim, 16) * 16)


def _launch(
    planner: Planner,
    architecture: str,
    mods: Sequence[Functor],
    config: Config,
    tensors: Sequence[Field],
    blocks: Field,
    rows: int,
    threads: int,
) -> None:
    """`tensors` are q, k, v and the output. Blocks are persistent from sm90 on."""
    is_persistent = architecture != "sm80"
    declaration, arguments = planner.mod_arguments()
    tile_count = ceil_div(planner.q_len, rows)
    count, order = planner.tile_order(tile_count, planner.heads, planner.group, 2 - is_persistent)
    planner.plan.counts = is_persistent
    extras = planner.sizes(), planner.extras()
    planner.launch(
        f"ext_flex_attn_{architecture}",
        f"{architecture}/attention_forward.cuh",
        f"{architecture}::AttentionForward",
        declaration + "".join(mod.code for mod in mods),
        config,
        (*tensors, *extras, order, blocks, f32(planner.log2_scale), arguments),
        min(count, planner.gpu.multiprocessors) if is_persistent else count,
        threads,
        int(config["kSharedBytes"]),
    )


def _on_sm90(planner: Planner, output: Field, config: Config) -> None:
    problem = planner.problem
    fp8_values = tiles.keeps_fp8_values(problem.q.dtype.itemsize, planner.v_dim)
    has_longer_end = not fp8_values and bool(config["kSinks"] or config["kMaxScores"])
    extra_registers = 4 * (problem.dropout_p > 0) + 2 * (bool(problem.kv_lengths) + has_longer_end)

    def choose() -> tiles.HopperTiles:
        dims = planner.qk_dim, planner.v_dim, problem.q.dtype.itemsize
        return tiles.for_sm90(
            *dims, *planner.forward_mods(streams=True), extra_registers, planner.gpu.shared_bytes
        )

    chosen, blocks_type, blocks = _tiles_and_blocks(planner, choose)
    value_type, values = _sm90_values(planner, chosen.keys)
    q = planner.tensor_map(planner.inputs["q"], chosen.rows)
    k = planner.tensor_map(planner.inputs["k"], chosen.keys)
    mods = planner.forward_mods(streams=True)
    config = config | {"Blocks": blocks_type, "Value": value_type} | chosen.config()
    _launch(planner, "sm90", mods, config, (q, k, values, output), blocks, chosen.rows, 384)


def has_sm100_kernel(gpu: Gpu, problem: Problem) -> bool:
    return gpu.has_tensor_memory and {problem.q.shape[3], problem.v.shape[3]} <= {64, 128}


def _on_sm100(planner: Planner, output: Field, config: Config) -> None:
    blocks_type, blocks = coverage.any_tiles(planner)
    score, mask = planner.forward_mods(streams=True)
    rises = planner.score and monotony.rises(planner.score, planner.scale)
    dims = planner.qk_dim, planner.v_dim, planner.problem.q.dtype.itemsize
    shape = tiles.for_sm100(*dims, score, mask, planner.gpu.shared_bytes)
    config |= {"Blocks": blocks_type, "Rises": "::Rises"}
    config["kMonotone"] = planner.score is None or rises is not None
    mods = score, mask, planner.functor("Rises", rises)
    tensors = *(planner.tensor_map(planner.inputs[name], 128) for name in "qkv"), output
    _launch(
        planner, "sm100", mods, config | shape, tensors, (blocks, *i32(planner.q_len)), 256, 512
    )


def _on_sm80(planner: Planner, output: Field, config: Config) -> None:
    def choose() -> tiles.Tiles:
        mods = planner.forward_mods()
        return tiles.for_sm80(planner.qk_dim, planner.v_dim, *mods, planner.gpu.shared_bytes)

    chosen, blocks_type, blocks = _tiles_and_blocks(planner, choose)
    config |= {"Blocks": blocks_type, "kFragments": chosen.rows // 64, "kKeys": chosen.keys}
    config["kSharedBytes"] = chosen.shared_bytes
    tensors = *(planner.inputs[name].rows() for name in "qkv"), output
    _launch(planner, "sm80", planner.forward_mods(), config, tensors, blocks, chosen.rows, 128)


def plan(gpu: Gpu, problem: Problem, wide_ints: bool = False, count: int = 2) -> Plan:
    """The first `count` buffers are that many of out, lse and max_scores."""
    planner = Planner(gpu, problem, wide_ints)
    out, *others = map(planner.buffer, outputs.of_forward(problem)[:count])
    output = (out.rows(), *(Pointer(each.slot) for each in others), *[NULL] * (3 - count))
    config = planner.config() | {"kMaxScores": count == 3}
    config["Output"] = "bf16" if problem.q.dtype == FP8 else config["Element"]
    if decode.applies(planner) and not config["kScales"]:
        decode.plan(planner, output, config)
    elif has_sm100_kernel(gpu, problem):
        _on_sm100(planner, output, config)
    else:
        (_on_sm90 if gpu.architecture == "sm90" else _on_sm80)(planner, output, config)
    return planner.plan
