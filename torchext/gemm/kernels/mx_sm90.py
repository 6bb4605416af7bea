"""The grouped GEMM that converts MX weights in registers, on Hopper: to bf16, or to e4m3."""

import functools
from collections.abc import Iterator

import torch

from torchext.gemm.examples import ragged_example, siblings_example, upcast_examples
from torchext.gemm.kernels import split_k
from torchext.gemm.kernels.grouped import weights_leave_l2_first
from torchext.gemm.kernels.mx import FEW_TOKENS, MxGemm, MxProblem, Tile, pipeline_stages
from torchext.quant.formats import MXFP4, MXFP8
from torchext.quant.swizzle import TILE_ROWS
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import Config, Example
from torchext.runtime.params import Pointer, Struct, TensorMap
from torchext.runtime.sizes import ceil_div, minimum

# Mean rows of a group. With fewer, memory is the limit, and requantising only adds launches.
_MIN_FAST_TOKENS = 24
# For setmaxnreg: those of the producer and of a consumer, by the number of consumer warpgroups.
_REGISTERS = {1: (0, 0), 2: (40, 232), 4: (32, 112)}
_PREFETCHED_WEIGHTS = 2**16  # by each CTA. More would hold up its first loads
LARGE_WEIGHTS_OF_AN_SM = 3 * 2**16  # so many repay a launch that reorders the tokens
_CONVERSION_IN_TOKENS = 110  # a tile takes as long to convert its weights as to multiply so many


def make_tile(
    problem: MxProblem,
    *,
    warpgroups: int,
    fragments: int = 1,  # of 64 weight rows, for each warpgroup
    tokens: int,
    align_n: int,  # an MMA covers a multiple of so many tokens
    chunks: int = 1,  # of 128 elements of K, in a stage
    lag: int = 0,
    keeps_order: bool = False,  # of K, so that the tokens need no reordering
    slices: int = 1,  # of the warpgroups, each with its own chunk of a stage
    reorders_ahead: bool = False,  # in a launch before this one, as dequantising tokens always does
    summing_ctas: int = 1,
    is_fast: bool = False,
) -> Tile:
    format, is_few = problem.weight_format, warpgroups == 1
    rows, chunks = 64 * warpgroups // slices * fragments, chunks * slices
    token_bytes = 1 if is_fast else 2 * problem.token_parts
    data_bytes = 128 * (rows // format.per_byte + tokens * token_bytes)
    stage = chunks * (data_bytes + problem.scale_bytes * ceil_div(rows, TILE_ROWS))
    sum_bytes = (summing_ctas - 1 + slices - 1) * rows * tokens * 4
    fit = functools.partial(pipeline_stages, problem.gpu, stage, other_bytes=sum_bytes)
    ctas_per_sm = next(n for n in ((3, 2) if is_few else (1,)) if fit(n)[0] >= 2)
    stages, shared_bytes = fit(ctas_per_sm)
    producer_registers, consumer_registers = _REGISTERS[warpgroups]
    reorders = not (is_few or keeps_order)
    reorders_ahead = reorders and (reorders_ahead or problem.args.x_scale is not None)
    config: Config = {
        "kGroups": warpgroups,
        "kFragments": fragments,
        "kAlignN": align_n,
        "kChunks": chunks,
        "kStages": stages,
        "kFew": is_few,
        "kReorders": reorders and not reorders_ahead,
        "kKeepsOrder": keeps_order,
        "kSlices": slices,
        "kSummingCtas": summing_ctas,
        "kLag": lag,
        "kProducerRegisters": producer_registers,
        "kConsumerRegisters": consumer_registers,
    }
    if keeps_order and format.name == "int4_g128":  # so many accumulators are slow to rescale
        config["Format"] = "mx::Int4<1, false>"
    return Tile(
        rows=rows,
        tokens=tokens,
        threads=128 * warpgroups + (32 if is_few else 128),
        ctas_per_sm=ctas_per_sm,
        shared_bytes=shared_bytes,
        config=config,
        summing_ctas=summing_ctas,
        splits_in_workspace=not is_few,
        needs_reordered_tokens=reorders_ahead,
    )


def _tile_for_few_tokens(problem: MxProblem) -> Tile:
    """Gives each SM one or two CTAs. Two fragments share the loading of the tokens."""
    sms, per_byte = problem.gpu.sms, problem.weight_format.per_byte
    is_wide = problem.experts == 1 and 3 * ceil_div(problem.columns, 128) > sms
    fragments = 2 if is_wide else 1
    tiles = minimum(problem.rows, problem.experts) * ceil_div(problem.columns, 64 * fragments)
    splits = split_k.choose_summing_ctas(tiles, room=fragments * sms, k_size=problem.args.k_size)
    chunks = per_byte if is_wide or splits > 1 else 2 * per_byte  # longer runs of a row suit DRAM
    return make_tile(
        problem,
        warpgroups=1,
        fragments=fragments,
        tokens=FEW_TOKENS if problem.experts == 1 else 2 * FEW_TOKENS,
        align_n=8,
        chunks=max(chunks // problem.token_parts, 1),
        summing_ctas=splits,
    )


def _gains_from_reordering_ahead(problem: MxProblem) -> bool:
    """Each tile would otherwise reorder the same tokens."""
    args = problem.args
    is_large = problem.columns * args.k_size >= LARGE_WEIGHTS_OF_AN_SM * problem.gpu.sms
    # With 8-bit weights and few rows, memory is the limit instead.
    converts_slowly = problem.weight_format.per_byte == 2 or problem.rows > 32
    return problem.experts == 1 and args.x.dtype == torch.bfloat16 and is_large and converts_slowly


def _tile_for_reordered_tokens(problem: MxProblem) -> Tile:
    tokens = next(n for n in (32, 64, 128) if problem.rows <= n)
    slices = 2 if tokens <= 64 and problem.weight_format.per_byte == 2 else 1  # if the stages fit
    return make_tile(
        problem,
        warpgroups=2 * slices,
        slices=slices,
        tokens=tokens,
        align_n=16 if tokens <= 64 else 32,
        lag=1,
        reorders_ahead=True,
    )


def _choose_many_tokens(problem: MxProblem) -> int:
    """Takes the most that leave three stages, unless smaller tiles fill the last wave better."""
    most = (256 if problem.weight_format.per_byte == 2 else 192) // problem.token_parts
    if problem.rows <= 128 or problem.fills_half_at_most(tile_tokens=most, tile_columns=128):
        return min(most, 128)
    if problem.experts > 1 or most <= 128:
        return most

    def time(tokens: int) -> int:
        tiles = problem.dense_tiles(tile_tokens=tokens, tile_columns=128)
        mean_tokens = problem.rows // ceil_div(problem.rows, tokens)
        return ceil_div(tiles, problem.gpu.sms) * (mean_tokens + _CONVERSION_IN_TOKENS)

    return most - 64 if 16 * time(most - 64) < 15 * time(most) else most


class MxGemmSm90(MxGemm):
    name = "ext_mx_gemm_sm90"
    summary = "M-grouped GEMM that upcasts quantised weights to bf16"
    header, struct = "sm90/mx_gemm.cuh", "sm90::MxGemm"
    gpus = HOPPER
    is_dynamic = runs_ahead = True

    @classmethod
    def choose_tile(cls, problem: MxProblem) -> Tile:
        """More tokens in a tile mean fewer conversions for each. More warps hide them better."""
        tile, parts = functools.partial(make_tile, problem), problem.token_parts
        if problem.has_few_tokens:
            return _tile_for_few_tokens(problem)
        if problem.rows <= 128 and _gains_from_reordering_ahead(problem):
            return _tile_for_reordered_tokens(problem)
        # Tiles of 256 rows would leave SMs idle.
        is_narrow = problem.experts == 1 and ceil_div(problem.columns, 256) < problem.gpu.sms
        if not (problem.has_many_tokens or is_narrow):
            return tile(warpgroups=4, tokens=128 // parts, align_n=16)
        if problem.rows <= 64:
            return tile(warpgroups=2, tokens=32 if problem.rows <= 32 else 64, align_n=16, lag=1)
        if problem.args.x_scale:
            return tile(warpgroups=2, tokens=192, align_n=32, lag=1)
        tokens = _choose_many_tokens(problem)
        return tile(warpgroups=2, tokens=tokens, align_n=32, lag=1, keeps_order=True)

    def is_independent(self) -> bool:
        return self.problem.runs_beside_previous

    def config(self) -> Config:
        return super().config() | {"kFollowsPrevious": not self.is_independent()}

    def _token_map(self, box_rows: int) -> TensorMap:
        parts, rows, k_size = self.tokens.shape
        return TensorMap(
            base=Pointer.to(self.tokens),
            element_bytes=1,
            sizes=(k_size * self.tokens.dtype.itemsize, rows, parts, 1),
            byte_strides=(self.token_bytes, self.part_bytes, 0),
            box=(128, box_rows, 1, 1),
        )

    def _prefetched_bytes(self) -> int:
        problem, tile = self.problem, self.tile
        knows_its_tile = problem.experts == 1 and problem.rows <= tile.tokens
        return knows_its_tile * _PREFETCHED_WEIGHTS // tile.rows // problem.weight_format.per_byte

    def params(self) -> Struct:
        weights, config = self.problem.weights, self.tile.config
        experts, columns, row_bytes = weights.shape
        expert_stride, row_stride, _ = weights.strides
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
            "weights_leave_l2_first": weights_leave_l2_first(
                self.problem.args.w, rows=self.problem.rows, tile_rows=self.tile.tokens
            ),
            "prefetched_bytes": self._prefetched_bytes(),
        }

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield from upcast_examples()
        yield ragged_example("many tokens", sizes=(250, 150), x=torch.float16, w="mxfp8")
        yield siblings_example()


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
