"""Plans the backward: each query's statistics, the passes, and the rounding of dQ's sums."""

import math
from collections.abc import Sequence

import torch

from torchext.attention import outputs
from torchext.attention.mods import functor
from torchext.attention.plans import coverage, passes, tiles
from torchext.attention.plans.planner import Planner
from torchext.attention.problem import Problem
from torchext.runtime.device import Gpu
from torchext.runtime.launch import NULL, Field, Plan, Pointer, f32, i32
from torchext.runtime.planning import Config, Placed, pointer
from torchext.runtime.specs import Spec, ceil_div

_ENDS = "common/backward_ends.cuh"
_RESIDENT_STATISTICS = 2  # thread blocks on each multiprocessor


class _BackwardPlanner(Planner):
    def add_buffers(self, learned: tuple[int, ...]) -> None:
        self.padded_q_len = ceil_div(self.q_len, 128) * 128
        self.sums_dim = ceil_div(self.qk_dim, 64) * 64
        self.d_q, self.d_k, self.d_v = (
            self.buffer(outputs.rows_like(t, t.shape[3], self.batch)) for t in self.problem[:3]
        )
        self.gradient_tables = tuple((slot, len(self.tables) + i) for i, slot in enumerate(learned))
        shapes = [self.problem.captures[slot].shape for slot in learned]
        self.tables += [self.workspace(shape, torch.float32, zeroed=True) for shape in shapes]
        self.stats = self.for_each_query(2)
        queries = self.batch * self.heads * self.padded_q_len
        self.references = self.workspace((queries + 1,), torch.float32)
        self.far_flag = self.references._replace(offset=4 * queries)

    def for_each_query(self, floats: int) -> Placed:
        return self.workspace((self.batch, self.heads, self.padded_q_len, floats), torch.float32)

    def mods(self, keys_stay: bool, learns: bool) -> tuple[functor.Functor, functor.Functor]:
        tables = self.gradient_tables if learns else ()
        score = functor.generate_derivative(
            self.score, self.needs_wide_indices(), keys_stay, tables
        )
        return score, self.functor("MaskMod", self.mask, keys_stay=keys_stay)

    def prepare(self, sums: Placed | None) -> None:
        sizes = self.heads, self.q_len, self.padded_q_len, self.v_dim, self.sums_dim if sums else 0
        parameter = (
            *(self.inputs[name].rows() for name in ("out", "d_out")),
            *map(pointer, (self.inputs["lse"], self.inputs.get("d_lse"))),
            *map(pointer, (self.stats, self.references, self.far_flag, sums)),
            *i32(*sizes),
            f32(1.0 if self.score else math.log2(math.e)),
        )
        config = {"Element": self.config()["Element"]}
        blocks = self.batch * self.heads * self.padded_q_len // 32
        self.launch(
            "ext_prepare_backward", _ENDS, "PrepareBackward", "", config, parameter, blocks, 256
        )

    def backward_inputs(self) -> tuple[str, Field]:
        """The declaration of ModArgs, and the BackwardInputs."""
        declaration, arguments = self.mod_arguments()
        return declaration, (
            self.sizes(),
            self.extras(),
            *map(pointer, (self.stats, self.references, self.far_flag)),
            *i32(self.padded_q_len),
            f32(self.scale),
            f32(self.log2_scale),
            arguments,
        )

    def recompute_far_rows(self, blocks: tuple[str, Field]) -> None:
        rows, columns, mods = 64, 32, self.mods(keys_stay=False, learns=False)
        staged = columns * sum(mod.column_bytes for mod in mods)
        shared_bytes = (rows + columns) * tiles.row_bytes(self.qk_dim) + staged + 256
        count = self.batch * self.heads * self.padded_q_len // rows
        order = (NULL, *i32(count, self.padded_q_len // rows, 1, 1))
        declaration, inputs = self.backward_inputs()
        shape = passes.Pass("dq", rows, columns, shared_bytes=shared_bytes).config()
        unused: Config = {"kVDim": 0, "kDropout": False, "kReadsAhead": False}
        self.launch(
            "ext_row_statistics",
            "sm80/row_statistics.cuh",
            "sm80::RowStatistics",
            declaration + "".join(mod.code for mod in mods),
            self.config() | {"Blocks": blocks[0]} | shape | unused,
            (self.inputs["q"].rows(), self.inputs["k"].rows(), order, blocks[1], inputs),
            min(count, _RESIDENT_STATISTICS * self.gpu.multiprocessors),
            2 * rows,
            shared_bytes,
            resident=_RESIDENT_STATISTICS,
        )

    def finish(self, sums: Placed) -> None:
        sizes = i32(self.heads, self.q_len, self.padded_q_len)
        parameter = (Pointer(sums.slot), self.d_q.rows(), *sizes, f32(self.scale))
        config = {
            "Element": self.config()["Element"],
            "kQkDim": self.qk_dim,
            "kSumsDim": self.sums_dim,
        }
        blocks = self.batch * self.heads * self.padded_q_len // 64
        self.launch(
            "ext_finish_query_gradient",
            _ENDS,
            "FinishQueryGradient",
            "",
            config,
            parameter,
            blocks,
            128,
        )

    def run_pass(self, one: passes.Pass, sums: Placed | None, blocks: tuple[str, Field]) -> None:
        sides = [[self.inputs[name] for name in names] for names in (("k", "v"), ("q", "d_out"))]
        rows, columns = sides if one.keys_stay else sides[::-1]
        if one.keys_stay:
            count, order = self.tile_order(ceil_div(self.kv_len, one.rows), self.kv_heads, 1)
        else:
            count, order = self.tile_order(ceil_div(self.q_len, one.rows), self.heads, self.group)
        operands: list[Field] = [tensor.rows() for tensor in (*rows, *columns)]
        architecture = self.gpu.architecture
        if architecture == "sm90":  # whose blocks are persistent
            operands = [self.tensor_map(tensor, one.rows) for tensor in rows]
            operands += [self.tensor_map(tensor, one.columns) for tensor in columns]
            count = min(count, self.gpu.multiprocessors)
        declaration, inputs = self.backward_inputs()
        gradients = (self.d_k if one.keys_stay else self.d_q).rows(), self.d_v.rows()
        unused_sinks: Config = {"kSinks": False, "Sink": "f32"}  # lse has them already
        self.launch(
            f"ext_flex_attn_{one.name}_{architecture}",
            f"{architecture}/attention_backward.cuh",
            f"{architecture}::AttentionBackward",
            declaration + "".join(mod.code for mod in self.mods(one.keys_stay, one.learns)),
            self.config() | unused_sinks | {"Blocks": blocks[0]} | one.config(),
            (*operands, *gradients, pointer(sums), order, blocks[1], inputs),
            count,
            one.threads,
            one.shared_bytes,
        )


def plan(
    gpu: Gpu,
    problem: Problem,
    wide_ints: bool,
    results: Sequence[Spec | None],
    learned: tuple[int, ...] = (),
    deterministic: bool = False,
) -> Plan:
    """`results` are d_out, d_lse, out and lse.

    The first buffers are the gradients of q, k and v for each batch entry, those of the learned
    captures in fp32, and each padded query's QueryStats.
    """
    names = dict(zip(("d_out", "d_lse", "out", "lse"), results, strict=True))
    planner = _BackwardPlanner(gpu, problem, wide_ints, **names)
    planner.add_buffers(learned)
    blocks = coverage.any_tiles(planner)
    demands = passes.Demands(planner.qk_dim, planner.v_dim, planner.mods, problem.dropout_p > 0)
    chosen = passes.choose(gpu, demands, deterministic)
    sums = planner.for_each_query(planner.sums_dim) if chosen[0].adds_queries else None
    planner.prepare(sums)
    planner.recompute_far_rows(blocks)
    for one in chosen:
        planner.run_pass(one, sums, blocks)
    if sums:
        planner.finish(sums)
    return planner.plan
