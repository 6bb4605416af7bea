"""The grouped GEMM of MX operands on Blackwell's block-scaled tensor cores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torchext.gemm.examples import TILES_PER_CTA, ragged_example
from torchext.gemm.kernels.grouped import Schedule
from torchext.gemm.kernels.mx import MxProblem
from torchext.quant.swizzle import TILE_BYTES
from torchext.runtime.device import BLACKWELL
from torchext.runtime.kernel import Config, Example, Grid, Kernel
from torchext.runtime.params import PADDED_NIBBLES, Pointer, Struct, TensorMap
from torchext.runtime.sizes import ceil_div, minimum
from torchext.runtime.tensor_meta import TensorMeta

_NIBBLE_ALIGNMENT = 32  # bytes, of the rows of MXFP4 weights


def _scale_params(scales: TensorMeta | None, k_tiles: int) -> Struct:
    assert scales
    m_tiles = math.prod(scales.shape) // (k_tiles * TILE_BYTES)
    return {"data": scales, "n_tiles": k_tiles, "m_tiles": m_tiles}


@dataclass
class MxGemmSm100(Kernel):
    name = "ext_mx_gemm_sm100"
    summary = "M-grouped block-scaled GEMM of 8-bit MX tokens and MX weights"
    header, struct = "sm100/mx_gemm.cuh", "sm100::MxGemm"
    gpus = BLACKWELL
    self_check = "mx"

    problem: MxProblem

    def __post_init__(self) -> None:
        self.schedule = Schedule(
            op="ragged_matmul",
            offs=self.problem.args.offs,
            rows=self.problem.rows,
            tile_rows=128,
            column_tiles=ceil_div(self.problem.columns, 256),
            is_dynamic=True,
            keeps_order=True,
        )

    @classmethod
    def limitation(cls, problem: MxProblem) -> str | None:
        x_format, w_format, k_size = (
            problem.args.x_format,
            problem.args.w_format,
            problem.args.k_size,
        )
        if not (x_format and w_format and x_format.per_byte == 1):
            return "needs 8-bit MX tokens and MX weights"
        # The last 128 nibbles of a row have to be aligned too.
        if w_format.per_byte == 2 and (k_size < 128 or k_size % (2 * _NIBBLE_ALIGNMENT)):
            return "needs 4-bit weights to have a K of at least 128, and a multiple of 64"
        return None

    @staticmethod
    def weight_alignment(problem: MxProblem) -> int:
        return _NIBBLE_ALIGNMENT if problem.weight_format.per_byte == 2 else 16

    def config(self) -> Config:
        problem, x_format = self.problem, self.problem.args.x_format
        assert x_format
        return problem.epilogue.config() | {
            "Tokens": x_format.element,
            "Weights": problem.weight_format.element,
            "kRowwise": False,
            "kKGrouped": False,
            "kAligned": problem.epilogue.out.shape[1] % 8 == 0,
        }

    def _weight_map(self, element_bytes: int, k_size: int, byte_offset: int = 0) -> TensorMap:
        problem, weights = self.problem, self.problem.weights
        return TensorMap(
            base=Pointer.to(weights)._replace(offset=byte_offset),
            element_bytes=element_bytes,
            sizes=(k_size, problem.columns, problem.experts, 1),
            byte_strides=(weights.strides[1], weights.strides[0], 0),
            box=(128, 128, 1, 1),
        )

    def params(self) -> Struct:
        problem, args, k_size = self.problem, self.problem.args, self.problem.args.k_size
        if problem.weight_format.per_byte == 1:
            weights = last_weights = self._weight_map(element_bytes=1, k_size=k_size)
        else:
            weights = self._weight_map(PADDED_NIBBLES, k_size=k_size // 128 * 128)
            last_weights = self._weight_map(PADDED_NIBBLES, 128, byte_offset=(k_size - 128) // 2)
        return {
            "tokens": TensorMap(
                base=Pointer.to(args.x),
                element_bytes=1,
                sizes=(k_size, problem.rows, 1, 1),
                byte_strides=(args.x.broadcast_strides[0], 0, 0),
                box=(128, 32, 1, 1),
            ),
            "weights": weights,
            "last_weights": last_weights,
            "token_scales": _scale_params(args.x_scale, args.x_scale_tiles()),
            "weight_scales": _scale_params(args.w_scale, args.w_scale_tiles()),
            "problem": {
                "schedule": self.schedule.params(),
                "columns": problem.columns,
                "k_size": k_size,
                **problem.epilogue.params(),
            },
        }

    def grid(self) -> Grid:
        ctas = minimum(self.schedule.max_tiles, self.problem.gpu.sms)
        return Grid(ctas=ctas, threads=192, shared_bytes=199 * 1024)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        """An expert has up to three tiles."""
        sizes = [200, 0, *[1] * ceil_div(TILES_PER_CTA * sms, 3)]
        for format in ("mxfp8", "mxfp4"):
            yield ragged_example(format, sizes, x="mxfp8", w=format, columns=384)
