"""Divides the backward into passes whose sums fit in registers, and shapes each one.

One pass gives all three gradients in five products, but adds dQ in an order that varies. Giving dV
a pass of its own takes six products, giving dQ one takes seven, and giving both one takes eight.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchext.attention.mods.functor import Functor
from torchext.attention.plans.tiles import consumer_registers, row_bytes
from torchext.runtime.device import Gpu
from torchext.runtime.planning import Config
from torchext.runtime.specs import ceil_div

_STEP_SLOTS = 4  # kSteps in the kernel
_ACCUMULATORS = 192  # registers of a thread, beside a light mod


class Demands(NamedTuple):
    qk_dim: int
    v_dim: int
    mods: Callable[[bool, bool], tuple[Functor, Functor]]  # given keys_stay and learns
    dropout: bool


@dataclass(frozen=True)
class Pass:
    name: str  # its gradients
    rows: int = 128
    columns: int = 64
    threads: int = 384
    shared_bytes: int = 0
    options: tuple[tuple[str, int], ...] = ()

    @property
    def keys_stay(self) -> bool:
        return self.name != "dq"

    @property
    def qk_sums(self) -> bool:
        return self.name != "dv"

    @property
    def value_sums(self) -> bool:
        return "dv" in self.name

    @property
    def adds_queries(self) -> bool:
        return self.name.startswith("dqdk")

    @property
    def learns(self) -> bool:
        return "dk" in self.name

    def config(self) -> Config:
        return {
            "kKeysStay": self.keys_stay,
            "kQkSums": self.qk_sums,
            "kValueSums": self.value_sums,
            "kAddsQueries": self.adds_queries,
            "kRows": self.rows,
            "kColumns": self.columns,
            "kSharedBytes": self.shared_bytes,
            **dict(self.options),
        }

    def accumulators(self, demands: Demands) -> int:
        """Registers of a thread."""
        widths = [demands.qk_dim * self.qk_sums, demands.v_dim * self.value_sums]
        return sum(ceil_div(n, 16) * 8 for n in widths) + self.columns * (1 + self.qk_sums) // 2


def _is_light(score: Functor) -> bool:
    return score.cost <= 18 and score.kept_registers <= 6


def _budget(score: Functor) -> int:
    return _ACCUMULATORS - 32 * (not _is_light(score))


def _shaped_for_sm90(name: str, gpu: Gpu, demands: Demands, narrowest: int) -> Pass | None:
    one = Pass(name)
    score, mask = demands.mods(one.keys_stay, one.learns)
    qk_row, v_row = row_bytes(demands.qk_dim), row_bytes(demands.v_dim)
    staged = _STEP_SLOTS * (score.column_bytes + mask.column_bytes)
    widths = (64, 32) if score.active or demands.dropout else (128, 64, 32)
    # Of the rows, of the columns' qk tiles, and of their v tiles, which dV holds to a step's end.
    depths = [(2, 3, 3), (2, 2, 2), (1, 3, 3), (1, 2, 2), *[(1, 2, 1)] * (not one.value_sums)]
    for columns, (row_stages, stages, v_stages) in itertools.product(widths, depths):
        one = replace(one, columns=columns)
        size = row_stages * one.rows * (qk_row + v_row * one.qk_sums)
        size += columns * (stages * (qk_row + 8) + v_stages * v_row + staged) + 512
        size += one.adds_queries * columns * (512 + 2 * qk_row)
        size = ceil_div(size, 1024) * 1024
        fits = one.accumulators(demands) <= _budget(score) or columns == 32
        if columns >= narrowest and fits and size <= gpu.shared_bytes:
            producer = 40 if staged else 24
            spare_registers = columns <= 64 and _is_light(score) and not demands.dropout
            options = {
                "kRowStages": row_stages,
                "kStages": stages,
                "kVStages": v_stages,
                "kReadsAhead": one.keys_stay and spare_registers and mask.cost <= 12,
                "kProducerRegisters": producer,
                "kConsumerRegisters": consumer_registers(producer),
            }
            return replace(one, shared_bytes=size, options=tuple(options.items()))
    return None


def _shaped_for_sm80(name: str, gpu: Gpu, demands: Demands, narrowest: int) -> Pass | None:
    one = Pass(name)
    score, mask = demands.mods(one.keys_stay, one.learns)
    qk_row, v_row = row_bytes(demands.qk_dim), row_bytes(demands.v_dim)
    per_column = qk_row + v_row + 8 + score.column_bytes + mask.column_bytes
    # (rows, fragments of a warp, warps that share them, columns, stages). With one fragment, two
    # blocks on a multiprocessor hide each other's waits, but wide rows leave room for only one.
    shapes = []
    if not score.active and not demands.dropout:
        can_pair = name == "dqdkdv" and demands.qk_dim == demands.v_dim
        shapes += [(128, 2, 1, 32, 1), *[(128, 2, 2, 64, 1), (64, 2, 2, 64, 1)] * can_pair]
    shapes += [(128, 1, 1, 64, 2), (128, 1, 1, 64, 1)] * (qk_row + v_row > 512)
    shapes += [(64, 1, 1, 64, 1), (64, 1, 1, 32, 2), (64, 1, 1, 32, 1), (32, 1, 1, 32, 1)]
    for rows, fragments, sharers, columns, stages in shapes:
        one = replace(one, rows=rows, columns=columns, threads=2 * rows * sharers // fragments)
        size = rows * (qk_row + v_row * one.qk_sums + 128 * sharers * one.adds_queries)
        size += stages * (columns * per_column + 128) + 384
        width, registers = fragments * columns, fragments * one.accumulators(demands) // sharers
        fits = registers <= _budget(score) or width == 32
        own_dims = qk_row // 2 * columns // one.threads  # of dQ, in each warp
        fits &= not one.adds_queries or own_dims in (16, 32, 64)
        if width >= narrowest and fits and size <= gpu.shared_bytes:
            options = {
                "kFragments": fragments,
                "kPaired": sharers > 1,
                "kStages": stages,
                "kReadsAhead": False,
            }
            return replace(one, shared_bytes=size, options=tuple(options.items()))
    return None


def choose(gpu: Gpu, demands: Demands, deterministic: bool) -> list[Pass]:
    on_hopper = gpu.architecture == "sm90"
    shape = _shaped_for_sm90 if on_hopper else _shaped_for_sm80
    ways = [(["dqdkdv"], 64)] * (not deterministic and demands.qk_dim <= 128)
    ways += [(["dqdk", "dv"], 64)] * (not deterministic and not on_hopper)
    for names, narrowest in [*ways, (["dkdv", "dq"], 64), (["dv", "dk", "dq"], 32)]:
        shaped = [one for name in names if (one := shape(name, gpu, demands, narrowest))]
        if len(shaped) == len(names):
            return shaped
    raise NotImplementedError(f"ext::flex_attn_backward: {gpu.name} has too little shared memory")
