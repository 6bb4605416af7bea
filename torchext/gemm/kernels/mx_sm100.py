"""The grouped GEMM of MX, NVFP4 or FP8 operands on Blackwell's block-scaled tensor cores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torchext.gemm import examples
from torchext.gemm.kernels import pairs
from torchext.gemm.kernels.grouped import Epilogue, Schedule
from torchext.quant.formats import QuantFormat
from torchext.quant.swizzle import TILE_BYTES, TILE_ROWS
from torchext.runtime.checks import check_sizes
from torchext.runtime.device import BLACKWELL, Gpu
from torchext.runtime.kernel import ROUNDED, Config, Example, Grid, Kernel
from torchext.runtime.params import PADDED_NIBBLES, Pointer, Struct, TensorMap
from torchext.runtime.sizes import ceil_div, maximum, minimum, round_up
from torchext.runtime.tensor_meta import TensorMeta


class MxOperand(NamedTuple):
    data: TensorMeta  # [lines, K], or a stack of those
    format: QuantFormat
    scales: TensorMeta | None  # FP8 weights may have only the epilogue's factors
    k_tiles: int = 0  # of the scales, unless the groups divide K


class BlockScaledProblem(NamedTuple):
    """a x b transposed. The groups divide K if b is one matrix."""

    op: str
    a: MxOperand
    b: MxOperand
    offs: TensorMeta
    epilogue: Epilogue
    unpadded_k: int | None = None  # if the operands start each group of K on a multiple of 128

    @property
    def is_k_grouped(self) -> bool:
        return self.b.data.ndim == 2

    @property
    def k_size(self) -> int:
        return self.a.data.shape[1] * self.a.format.per_byte

    @property
    def is_packed(self) -> bool:
        return self.a.format.per_byte == self.b.format.per_byte == 2

    def is_padded(self, operand: MxOperand) -> bool:
        """Whether TMA gives each of its nibbles a byte."""
        return operand.format.per_byte == 2 and not self.is_packed

    def alignment(self, operand: MxOperand) -> int:
        """Returns the bytes that its rows have to start on."""
        return 32 if self.is_padded(operand) else 16


@dataclass
class MxGemmSm100(Kernel):
    name = "ext_mx_gemm_sm100"
    summary = "M-grouped and K-grouped block-scaled GEMM of MX, NVFP4 or FP8 operands"
    header, struct = "sm100/mx_gemm.cuh", "sm100::MxGemm"
    gpus = BLACKWELL
    self_check = "mx"

    gpu: Gpu
    problem: BlockScaledProblem

    def __post_init__(self) -> None:
        problem, a, b = self.problem, self.problem.a, self.problem.b
        self.left, self.right = (a, b) if problem.is_k_grouped else (b, a)
        self.columns, rows = b.data.shape[-2], a.data.shape[0]
        k_size = problem.k_size if problem.unpadded_k is None else problem.unpadded_k
        scale_steps = (2 if problem.is_packed else 1) * self.right.format.scale_words
        self.stage_bytes = round_up(2 * pairs.OPERAND_BYTES + scale_steps * 3 * TILE_BYTES, 1024)
        self.schedule = Schedule(
            op=problem.op,
            offs=problem.offs,
            rows=k_size if problem.is_k_grouped else rows,
            tile_rows=pairs.TILE,
            column_tiles=ceil_div(self.columns, pairs.TILE),
            is_dynamic=False,
            wgrad_rows=rows if problem.is_k_grouped else None,
        )

    @classmethod
    def limitation(cls, problem: BlockScaledProblem) -> str | None:
        if problem.a.format.per_byte == problem.b.format.per_byte == 1:
            return None
        if problem.is_k_grouped:
            return "needs 8-bit operands if the groups divide K"
        # An MMA takes 64 packed nibbles. The last 128 padded ones of a row have to be aligned too.
        if problem.k_size % 64 or (problem.k_size < 128 and not problem.is_packed):
            return "needs a K of whole 64s for 4-bit operands, and of 128 or more for only one"
        return None

    def config(self) -> Config:
        problem = self.problem
        return {
            **problem.epilogue.config(),
            **pairs.pair_config(self.gpu, problem.epilogue, self.stage_bytes),
            "Left": self.left.format.element,
            "Right": self.right.format.element,
            "kRowwise": False,
            "kKGrouped": problem.is_k_grouped,
            "kPadsGroups": problem.unpadded_k is not None,
            "kBIsTransposed": False,
            "kAligned": problem.is_k_grouped and self.columns % 8 == 0,
        }

    def _operand_params(self, operand: MxOperand, box_rows: int) -> Struct:
        data, k_size = operand.data.batched(), self.problem.k_size
        (matrices, lines, row_bytes), strides = data.shape, data.broadcast_strides

        def data_map(element_bytes: int, row_size: int, byte_offset: int = 0) -> TensorMap:
            return TensorMap(
                base=Pointer.to(data)._replace(offset=byte_offset),
                element_bytes=element_bytes,
                sizes=(row_size, lines, matrices, 1),
                byte_strides=(strides[1], strides[0], 0),
                box=(128, box_rows, 1, 1),
            )

        if self.problem.is_padded(operand):
            whole = data_map(PADDED_NIBBLES, row_size=k_size // 128 * 128)
            last = data_map(PADDED_NIBBLES, row_size=128, byte_offset=(k_size - 128) // 2)
        else:
            whole = last = data_map(element_bytes=1, row_size=row_bytes)
        scales = operand.scales or data  # a map needs an address, even if nothing reads it
        # Too few, even under a tile, give NaN.
        scale_bytes = math.prod(scales.shape) if operand.scales else TILE_BYTES
        scale_tiles = scale_bytes // TILE_BYTES
        check_sizes(self.problem.op, {"the number of scale tiles": scale_tiles})
        return {
            "data": whole,
            "last_data": last,
            "scales": TensorMap(
                base=Pointer.to(scales),
                element_bytes=2,
                sizes=(minimum(scale_bytes, TILE_BYTES) // 2, maximum(scale_tiles, 1), 1, 1),
                byte_strides=(TILE_BYTES, 0, 0),
                box=(TILE_BYTES // 2, 1, 1, 1),
            ),
            "scale_tiles": scale_tiles,
            "line_tiles": ceil_div(lines, TILE_ROWS),
            "k_tiles": operand.k_tiles,
        }

    def params(self) -> Struct:
        return {
            "left": self._operand_params(self.left, box_rows=128),
            "right": self._operand_params(self.right, box_rows=pairs.TOKEN_BOX),
            "problem": {
                "schedule": self.schedule.params(),
                "columns": self.columns,
                "k_size": self.problem.k_size,
                **self.problem.epilogue.params(),
            },
            "epilogue": pairs.scaling_epilogue(self.problem.epilogue),
            "step_scales": self.left.scales,
        }

    def grid(self) -> Grid:
        return pairs.pair_grid(self.gpu, self.schedule, self.stage_bytes)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        sizes = examples.sizes_for_pairs(sms)
        for x, w in (
            ("mxfp8", "mxfp8"),
            ("mxfp8", "mxfp4"),
            ("mxfp4", "mxfp8"),
            ("mxfp4", "mxfp4"),
        ):
            yield examples.ragged_example(f"{x} x {w}", sizes, x=x, w=w, columns=392)
        for format in ("fp8_block", "fp8_row", "nvfp4"):
            yield examples.scaled_weights_example(format, sms, quantize_x=True)
        yield examples.mx_wgrad_example()
        yield examples.training_example(is_k_grouped=True)._replace(tolerance=ROUNDED)
