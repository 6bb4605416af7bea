"""The grouped GEMM on Hopper: of 16-bit operands, and of e4m3 with row-wise scales."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from torchext.gemm.examples import fp8_operands_example, grouped_examples, training_example
from torchext.gemm.kernels import split_k
from torchext.gemm.kernels.grouped import (
    GroupedGemm,
    GroupedProblem,
    row_tokens_params,
    weights_leave_l2_first,
)
from torchext.runtime.checks import check_sizes
from torchext.runtime.device import HOPPER, Gpu
from torchext.runtime.kernel import Config, Example, Grid
from torchext.runtime.params import U32, Pointer, Struct, TensorMap, Value
from torchext.runtime.sizes import ceil_div, minimum
from torchext.runtime.tensor_meta import TensorMeta

_SMALL_ROWS, _SMALL_COLUMNS = 64, 128
_PAIRED_ROWS = 256  # the mean of a group, from which most pairs of tiles are stacked
_STAGES, _STAGING_BYTES = 4, 32768
_SPARE_BYTES = 3072  # for barriers and scales


def _active_groups(problem: GroupedProblem) -> int:
    return minimum(problem.a.shape[0], problem.offs.shape[0])


def takes_small_tiles(gpu: Gpu, problem: GroupedProblem) -> bool:
    """Whether the groups are short, and large tiles too few to keep every SM loading."""
    if problem.b.ndim == 2 or problem.a.dtype.itemsize == 1:
        return False
    groups = _active_groups(problem)
    tiles = groups * ceil_div(problem.b.shape[-1], 256)
    return problem.a.shape[0] <= 32 * groups and tiles < 2 * gpu.sms


class GroupedGemmSm90(GroupedGemm):
    name = "ext_grouped_gemm_sm90"
    summary = "M-grouped and K-grouped GEMM in bf16 or fp16"
    header, struct = "sm90/grouped_gemm.cuh", "sm90::GroupedGemm"
    gpus = HOPPER
    tile_columns = 256
    is_dynamic = runs_ahead = True

    def __post_init__(self) -> None:
        problem = self.problem
        self.is_small, self.summing_ctas = takes_small_tiles(self.gpu, problem), 1
        if self.is_small:
            self.tile_rows, self.tile_columns = _SMALL_ROWS, _SMALL_COLUMNS
            tiles = _active_groups(problem) * ceil_div(problem.b.shape[-1], _SMALL_COLUMNS)
            self.summing_ctas = split_k.choose_summing_ctas(
                tiles, room=self.gpu.sms, k_size=problem.a.shape[1]
            )
            self.problem = problem._replace(splits=self.summing_ctas)
        super().__post_init__()
        self.mean_rows = self.schedule.wgrad_rows or problem.a.shape[0] // problem.offs.shape[0]
        self.multicasts = (
            self.mean_rows >= _PAIRED_ROWS and self.schedule.claims_tiles and self.gpu.sms > 1
        )

    def _box(self, name: Literal["a", "b"]) -> int:
        """Returns its rows or columns. Rows beyond a short group would be loaded for nothing."""
        if self.is_small:
            return 16 if name == "a" else 64
        a, b = self.problem.a, self.problem.b
        is_transposed = self.a_is_transposed if name == "a" else self.b_is_transposed
        if is_transposed:  # a dimension of whole swizzle atoms could not end within one
            return 64 if (a.shape[0] if name == "a" else b.shape[-1]) % 64 else 128
        return 128 if name == "b" or self.mean_rows >= 128 else 64

    def source(self, name: Literal["a", "b"], operand: TensorMeta) -> Value:
        box = self._box(name)
        if box == 64 or not (self.a_is_transposed if name == "a" else self.b_is_transposed):
            return self.tensor_map(name, operand, box_rows=box)
        plain = self.tensor_map(name, operand, box_rows=64)
        columns, rows, matrices, _ = plain.sizes
        row_stride, matrix_stride, _ = plain.byte_strides
        return replace(
            plain,
            sizes=(64, rows, columns // 64, matrices),
            byte_strides=(row_stride, 128, matrix_stride),
            box=(64, 64, box // 64, 1),
        )

    def epilogue_type(self) -> str:
        out = self.problem.epilogue.out
        has_vectors = out.dtype.itemsize == 2 and out.shape[-1] % 8 == 0
        if self.problem.epilogue.swiglu or self.is_small or not has_vectors:
            return "DirectEpilogue"
        return "StagedEpilogue" if self.is_fp8 else "DeferredStore"

    def epilogue_params(self) -> Struct:
        if self.epilogue_type() != "StagedEpilogue":
            return {}
        out = self.problem.epilogue.out
        lines, row_bytes = math.prod(out.shape[:-1]), 2 * out.shape[-1]
        check_sizes(self.problem.op, {"the result's rows": lines + 1})
        base = Pointer.to(out)
        return {
            "out": TensorMap(
                base=base._replace(offset=base.offset - 16 * row_bytes),
                element_bytes=2,
                sizes=(out.shape[-1], 16, lines + 1),
                byte_strides=(row_bytes, row_bytes),
                box=(64, 16, 1),
            )
        }

    def scales_params(self) -> Struct:
        return {}

    def instantiation(self) -> str:
        return f"{self.struct}<Config, sm90::{self.epilogue_type()}>"

    def config(self) -> Config:
        return super().config() | {
            "BlockScales": "sm90::NoBlockScales",
            "kRows": self.tile_rows,
            "kColumns": self.tile_columns,
            "kBoxOfA": self._box("a"),
            "kBoxOfB": self._box("b"),
            "kStages": _STAGES,
            "kSplitK": self.problem.splits > 1,
            "kSummingCtas": self.summing_ctas,
            "kMulticast": self.multicasts,
            "kGathers": self.problem.gathered is not None,
        }

    def params(self) -> Struct:
        problem, tokens = self.problem, self.problem.gathered and self.problem.gathered.tokens
        leaves_first = not self.is_k_grouped and weights_leave_l2_first(
            problem.b, rows=problem.a.shape[0], tile_rows=self.tile_rows
        )
        return super().params() | {
            "scales": self.scales_params(),
            "gathered": {
                "data": tokens,
                "of_rows": row_tokens_params(problem.gathered),
                "row_bytes": U32(tokens.shape[1] * tokens.dtype.itemsize if tokens else 0),
                "row_stride": U32(
                    tokens.broadcast_strides[0] * tokens.dtype.itemsize if tokens else 0
                ),
            },
            "b_leaves_l2_first": leaves_first,
            "epilogue": self.epilogue_params(),
        }

    def shared_bytes(self) -> int:
        stages = _STAGES * 128 * (self.tile_rows + self.tile_columns)
        sums = (self.summing_ctas - 1) * 4 * self.tile_rows * self.tile_columns
        staged = _STAGING_BYTES * (self.epilogue_type() == "StagedEpilogue")
        return stages + sums + staged + (_SPARE_BYTES if self.is_fp8 else 1024)

    def _ctas_per_sm(self) -> int:
        fitting = (n for n in (3, 2) if self.shared_bytes() <= self.gpu.shared_bytes_for_each(n))
        return next(fitting, 1)

    def resident_ctas(self) -> int:
        return self._ctas_per_sm() * self.gpu.sms

    def grid(self) -> Grid:
        if self.multicasts:
            pairs = minimum(self.schedule.max_tiles, self.gpu.sms // 2)
            return Grid(ctas=2 * pairs, threads=384, shared_bytes=self.shared_bytes(), cluster=2)
        return Grid(
            ctas=self.schedule.ctas(in_clusters=self.summing_ctas > 1),
            threads=160 if self.is_small else 384,
            shared_bytes=self.shared_bytes(),
            cluster=self.summing_ctas,
            ctas_per_sm=self._ctas_per_sm(),
        )

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        return grouped_examples()


class RowwiseGemmSm90(GroupedGemmSm90):
    name = "ext_rowwise_gemm_sm90"
    summary = "M-grouped and K-grouped FP8 GEMM with row-wise scales"

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield training_example(is_k_grouped=False)
        yield training_example(is_k_grouped=True)
        yield fp8_operands_example()
