"""Divides the backward into passes whose sums fit in registers, and shapes each one.

One pass gives all three gradients in five products, but adds dQ in an order that varies. Giving dQ
a pass of its own takes seven products, and giving dV one too takes eight.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchext.attention.mods.functor import Functor
from torchext.attention.plans.planner import Config
from torchext.attention.plans.tiles import SHARED_LIMIT, consumer_registers, row_bytes
from torchext.attention.problem import ceil_div

_STEP_SLOTS = 4  # kSteps in the kernel
_ACCUMULATORS = 192  # registers of a Hopper consumer, beside a light mod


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
        return self.name == "dqdkdv"

    @property
    def learns(self) -> bool:
        return "dk" in self.name

    def config(self) -> Config:
        return {
            "kKeysStay": self.keys_stay,
            "kQkSums": self.qk_sums,
            "kValueSums": self.value_sums,
            "kAddsQueries": self.adds_queries,
            "kColumns": self.columns,
            "kSharedBytes": self.shared_bytes,
            **dict(self.options),
        }

    def accumulators(self, demands: Demands) -> int:
        """Registers of a thread."""
        widths = [demands.qk_dim * self.qk_sums, demands.v_dim * self.value_sums]
        return sum(ceil_div(n, 16) * 8 for n in widths) + self.columns * (1 + self.qk_sums) // 2


def _is_light(score: Functor) -> bool:
    return score.cost <= 20 and score.kept_registers <= 6


TUNE: dict[str, int] = {}


def _shaped_for_sm90(name: str, demands: Demands, narrowest: int) -> Pass | None:
    one = Pass(name)
    score, mask = demands.mods(one.keys_stay, one.learns)
    budget = _ACCUMULATORS - 32 * (not _is_light(score))
    qk_row, v_row = row_bytes(demands.qk_dim), row_bytes(demands.v_dim)
    staged = _STEP_SLOTS * (score.column_bytes + mask.column_bytes)
    plain = not score.active and not demands.dropout
    for columns in (128, 64, 32)[not plain :]:
        one = replace(one, columns=columns)
        fits = one.accumulators(demands) <= budget or columns == 32
        if columns < narrowest or columns > TUNE.get("columns", 128) or not fits:
            continue
        for row_stages, stages, v_stages in ((2, 3, 3), (2, 2, 2), (1, 3, 3), (1, 2, 2), (1, 2, 1)):
            if stages > TUNE.get("stages", 3):
                continue
            stages_sums = TUNE.get("kStagesSums", 1)
            size = row_stages * one.rows * (qk_row + v_row * one.qk_sums)
            size += columns * (stages * (qk_row + 8) + v_stages * v_row + staged) + 512
            size += one.adds_queries * columns * (512 + 2 * qk_row * stages_sums)
            size = ceil_div(size, 1024) * 1024
            if size > SHARED_LIMIT or (v_stages == 1 and one.value_sums):
                continue
            producer = 40 if staged else 24
            options = {
                "kRowStages": row_stages,
                "kStages": stages,
                "kVStages": v_stages,
                "kStagesSums": stages_sums,
                "kTurns": TUNE.get("kTurns", 2),
                "kPreparesBeside": TUNE.get("beside", 1) and mask.cost <= 12 and not score.active and one.accumulators(demands) <= budget,
                "kProducerRegisters": producer,
                "kConsumerRegisters": consumer_registers(producer),
            }
            return replace(one, shared_bytes=size, options=tuple(options.items()))
    return None


def for_sm90(demands: Demands, deterministic: bool) -> list[Pass]:
    ways = [["dqdkdv"]] * (not deterministic and demands.qk_dim <= 128) + [["dkdv", "dq"]]
    for names in ways:
        shaped = [_shaped_for_sm90(name, demands, 64) for name in names]
        if all(shaped):
            return [one for one in shaped if one]
    shaped = [_shaped_for_sm90(name, demands, 32) for name in ("dv", "dk", "dq")]
    assert all(shaped), "32 columns always fit"
    return [one for one in shaped if one]
