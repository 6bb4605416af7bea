"""The grouped GEMM that converts MX weights in registers, on Hopper: to bf16, or to e4m3."""

import functools
from collections.abc import Iterator

from torchext.gemm.examples import ragged_example, upcast_examples
from torchext.gemm.kernels.mx import MxGemm, MxProblem, Tile, pipeline_stages
from torchext.quant.formats import MXFP4, MXFP8
from torchext.quant.swizzle import TILE_ROWS
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import Config, Example
from torchext.runtime.params import Pointer, Struct, TensorMap
from torchext.runtime.sizes import ceil_div

# Mean rows of a group. With fewer, memory is the limit, and requantising only adds launches.
_MIN_FAST_TOKENS = 24
# For setmaxnreg: those of the producer and of a consumer, by the number of consumer warpgroups.
_REGISTERS = {1: (0, 0), 2: (40, 232), 4: (32, 112)}


def make_tile(
    problem: MxProblem,
    *,
    warpgroups: int,
    fragments: int,  # of 64 weight rows, for each warpgroup
    tokens: int,
    align_n: int,  # an MMA covers a multiple of so many tokens
    chunks: int = 1,  # of 128 elements of K, in a stage
    lag: int = 0,
    is_fast: bool = False,
) -> Tile:
    is_few = warpgroups == 1
    ctas_per_sm = 4 - problem.token_parts if is_few else 1
    rows, token_bytes = 64 * warpgroups * fragments, 1 if is_fast else 2 * problem.token_parts
    data_bytes = 128 * (rows // problem.weight_format.per_byte + tokens * token_bytes)
    stage = chunks * (data_bytes + problem.scale_bytes * ceil_div(rows, TILE_ROWS))
    stages, shared_bytes = pipeline_stages(problem.gpu, stage, ctas_per_sm)
    producer_registers, consumer_registers = _REGISTERS[warpgroups]
    config: Config = {
        "kGroups": warpgroups,
        "kFragments": fragments,
        "kAlignN": align_n,
        "kChunks": chunks,
        "kStages": stages,
        "kFew": is_few,
        "kReorders": not (is_few or problem.args.x_scale),  # dequantising MX tokens reorders them
        "kLag": lag,
        "kProducerRegisters": producer_registers,
        "kConsumerRegisters": consumer_registers,
    }
    return Tile(
        rows=rows,
        tokens=tokens,
        threads=128 * warpgroups + (32 if is_few else 128),
        ctas_per_sm=ctas_per_sm,
        shared_bytes=shared_bytes,
        config=config,
        needs_reordered_tokens=not is_few,
    )


class MxGemmSm90(MxGemm):
    name = "ext_mx_gemm_sm90"
    summary = "M-grouped GEMM that upcasts quantised weights to bf16"
    header, struct = "sm90/mx_gemm.cuh", "sm90::MxGemm"
    gpus = HOPPER
    is_dynamic = True

    @classmethod
    def choose_tile(cls, problem: MxProblem) -> Tile:
        """More tokens in a tile mean fewer conversions for each. More warps hide them better."""
        tile, tokens = functools.partial(make_tile, problem), 128 // problem.token_parts
        if problem.has_few_tokens:  # longer runs of a row suit DRAM
            chunks = 2 * problem.weight_format.per_byte // problem.token_parts
            return tile(warpgroups=1, fragments=1, tokens=16, align_n=8, chunks=chunks)
        if not problem.has_many_tokens:
            return tile(warpgroups=4, fragments=1, tokens=tokens, align_n=16)
        if problem.args.x_scale:
            return tile(warpgroups=2, fragments=1, tokens=192, align_n=32, lag=1)
        return tile(warpgroups=2, fragments=2, tokens=tokens, align_n=16, lag=1)

    def _token_map(self, box_rows: int) -> TensorMap:
        parts, rows, k_size = self.tokens.shape
        return TensorMap(
            base=Pointer.to(self.tokens),
            element_bytes=1,
            sizes=(k_size * self.tokens.dtype.itemsize, rows, parts, 1),
            byte_strides=(self.token_bytes, self.part_bytes, 0),
            box=(128, box_rows, 1, 1),
        )

    def params(self) -> Struct:
        weights, config = self.problem.weights, self.tile.config
        (experts, columns, row_bytes), (expert_stride, row_stride, _) = (
            weights.shape,
            weights.strides,
        )
        stage_bytes = 128 * int(config["kChunks"]) // self.problem.weight_format.per_byte
        return {
            "weights": TensorMap(
                base=Pointer.to(weights),
                element_bytes=1,
                sizes=(row_bytes, columns, experts, 1),
                byte_strides=(row_stride, expert_stride, 0),
                box=(min(stage_bytes, 128), min(self.tile.rows, 128), 1, 1),
            ),
            "few_tokens": self._token_map(box_rows=int(config["kAlignN"])),
            "more_tokens": self._token_map(box_rows=4 * int(config["kAlignN"])),
            "problem": self.problem_params(),
        }

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        return upcast_examples()


class MxFastGemmSm90(MxGemmSm90):
    name = "ext_mx_fast_gemm_sm90"
    summary = "M-grouped GEMM that requantises MX weights to row-wise e4m3, for `fast=True`"

    @classmethod
    def limitation(cls, problem: MxProblem) -> str | None:
        args = problem.args
        if not args.fast or args.x_format != MXFP8 or args.w_format not in (MXFP8, MXFP4):
            return "needs fast=True, mxfp8 tokens, and mxfp8 or mxfp4 weights"
        return "does not pay" if problem.rows < _MIN_FAST_TOKENS * problem.experts else None

    @classmethod
    def choose_tile(cls, problem: MxProblem) -> Tile:
        tile = functools.partial(make_tile, problem, warpgroups=2, is_fast=True)
        # Only e2m1 has so few bits that an FP8 accumulator stays within its bound over two chunks.
        chunks = 2 if problem.weight_format == MXFP4 else 1
        if problem.has_many_tokens:
            return tile(fragments=1, tokens=192, align_n=32, chunks=chunks)
        if chunks == 2:
            return tile(fragments=2, tokens=112, align_n=16, chunks=chunks, lag=1)
        return tile(fragments=2, tokens=128, align_n=16)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield ragged_example("mxfp4", x="mxfp8", w="mxfp4", fast=True)
        yield ragged_example("many tokens", sizes=(250, 150), x="mxfp8", w="mxfp8", fast=True)
