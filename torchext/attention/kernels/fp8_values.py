"""The two kernels that prepare FP8 values for Hopper's forward."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.attention.args import FP8
from torchext.attention.examples import forward_example
from torchext.attention.problem import Problem, row_tensor
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import Config, Example, Grid, Kernel
from torchext.runtime.params import Struct
from torchext.runtime.sizes import ceil_div, round_up
from torchext.runtime.tensor_meta import TensorMeta

_KEYS_PER_CTA = 128


@dataclass
class _PrepareValues(Kernel):
    gpus = HOPPER

    problem: Problem
    out: TensorMeta

    def config(self) -> Config:
        return self.problem.config()

    def params(self) -> Struct:
        return {
            "v": row_tensor(self.problem.args.v),
            "out": self.out,
            **self.problem.sizes_and_extras(),
            "blocks_per_head": ceil_div(self.problem.kv_len, _KEYS_PER_CTA),
        }

    def grid(self) -> Grid:
        heads = self.problem.batch * self.problem.kv_heads
        return Grid(ctas=heads * ceil_div(self.problem.kv_len, _KEYS_PER_CTA), threads=256)


class UpcastValues(_PrepareValues):
    name = "ext_upcast_values"
    summary = "Upcasts FP8 values to bf16, if they are packed or have up to 192 columns"
    header, struct = "sm90/upcast_values.cuh", "sm90::UpcastValues"

    @classmethod
    def add_to(cls, problem: Problem) -> TensorMeta:
        shape = problem.batch, problem.kv_heads, problem.kv_len, problem.v_dim
        problem.plan.launch(cls(problem, out := problem.plan.workspace(shape, torch.bfloat16)))
        return out

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield forward_example("narrow values", sms, dtype=FP8)


class TransposeValues(_PrepareValues):
    name = "ext_transpose_values"
    summary = "Makes the keys of wider FP8 values contiguous, as FP8 wgmma needs"
    header, struct = "sm90/transpose_values.cuh", "sm90::TransposeValues"

    @classmethod
    def add_to(cls, problem: Problem) -> TensorMeta:
        keys = round_up(problem.kv_len, _KEYS_PER_CTA)
        shape = problem.batch, problem.kv_heads, problem.v_dim, keys
        problem.plan.launch(cls(problem, out := problem.plan.workspace(shape, FP8)))
        return out

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield forward_example("wide values", sms, dtype=FP8, dim=256)
