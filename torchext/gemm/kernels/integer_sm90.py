"""The integer GEMM on Hopper, and the cost model that chooses its tile."""

from collections.abc import Iterator

from torchext.gemm.kernels.integer import (
    ATOM_BYTES,
    BARRIER_BYTES,
    FEW,
    IntegerProblem,
    Tile,
    TmaIntegerGemm,
)
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import Config
from torchext.runtime.params import Pointer, Struct, TensorMap
from torchext.runtime.sizes import ceil_div, gcd, maximum, minimum, round_up


def _atoms_per_stage(problem: IntegerProblem, rows: int, columns: int, split_k: int) -> int:
    """Longer runs of a row suit DRAM, which bounds a narrow tile."""
    if problem.columns > FEW or split_k > 1:
        return 1
    return int(gcd(ceil_div(problem.k_size, ATOM_BYTES), 4 if rows + columns <= 96 else 2))


def make_tile(
    problem: IntegerProblem, rows: int, columns: int, multicast: int = 1, split_k: int = 1
) -> Tile:
    room = problem.gpu.shared_bytes
    tile_k = ATOM_BYTES * _atoms_per_stage(problem, rows, columns, split_k)
    stage, staging_buffer = (rows + columns) * tile_k, rows * ATOM_BYTES
    suits_tma_store = problem.is_aligned and problem.is_scaled and problem.out.dtype.itemsize == 2
    defers_store = suits_tma_store and split_k == 1 and columns >= 64
    staging_buffers = 1 if defers_store else 0
    size = problem.vector_bytes(rows, columns) + BARRIER_BYTES + staging_buffers * staging_buffer
    if split_k > 1:
        size += 4 * rows * columns
    stages = min((room - size) // stage, 16)
    size += stages * stage
    if defers_store and columns >= 128 and size + staging_buffer <= room:
        staging_buffers, size = 2, size + staging_buffer
    config: Config = {
        "kTileK": tile_k,
        "kStages": stages,
        "kMulticast": multicast == 2,
        "kSplitK": split_k,
        "kDefersStore": defers_store,
        "kStagingBuffers": staging_buffers,
    }
    return Tile(rows, columns, 128 + 2 * rows, round_up(size, 1024), config, multicast, split_k)


def candidate_tiles(problem: IntegerProblem) -> Iterator[Tile]:
    if problem.columns > FEW:
        for columns in (256, 128):
            if problem.rows > 128 and problem.columns >= columns:
                yield make_tile(problem, rows=128, columns=columns, multicast=2)
            yield make_tile(problem, rows=128, columns=columns)
    yield make_tile(problem, rows=128, columns=problem.narrow_width)
    yield make_tile(problem, rows=64, columns=problem.narrow_width)
    if problem.has_64_bits:
        return
    for split_k in (2, 4, 8):
        tile = make_tile(problem, rows=64, columns=problem.narrow_width, split_k=split_k)
        # Larger clusters cannot be placed on every SM.
        room = problem.gpu.sms if split_k == 2 else problem.gpu.sms * 3 // 4
        if tile.ctas(problem) <= room and problem.k_size >= split_k * ATOM_BYTES:
            yield tile


def _estimated_time(problem: IntegerProblem, tile: Tile) -> int:
    """A model fitted to an H200. A step along K is bound by the tensor cores or by its loads."""
    sms, ctas, area = problem.gpu.sms, tile.ctas(problem), tile.rows * tile.columns
    nanosecond = 560 * sms  # in a unit that makes every term whole
    # A row takes from 1.2 ns to 1.8 ns to load, as more SMs compete.
    load_row = maximum(nanosecond * 6 // 5, nanosecond * 9 // 5 * minimum(ctas, sms) // sms)
    loads = (tile.rows + tile.columns // tile.multicast) * load_row
    step = maximum(nanosecond * area // 56, loads)
    of_tile = ceil_div(problem.k_size, ATOM_BYTES * tile.split_k) * step + nanosecond * area // 32
    cluster_launch = 1000 if tile.split_k > 1 else 400 if tile.multicast > 1 else 0
    return ceil_div(ctas, sms) * of_tile + nanosecond * cluster_launch


class IntegerGemmSm90(TmaIntegerGemm):
    name = "ext_integer_gemm_sm90"
    summary = "Integer GEMM, exact or with scales; multicast, or split-K for few rows"
    header, struct = "sm90/integer_gemm.cuh", "sm90::IntegerGemm"
    gpus = HOPPER

    @classmethod
    def choose_tile(cls, problem: IntegerProblem) -> Tile:
        tiles = list(candidate_tiles(problem))
        times = [_estimated_time(problem, tile) for tile in tiles]
        return tiles[times.index(minimum(*times))]  # which guards only the winner

    def _out_map(self) -> Struct:
        problem, row_bytes = self.problem, 2 * self.problem.columns
        tensor_map = TensorMap(
            base=Pointer.to(problem.out),
            element_bytes=2,
            sizes=(problem.columns, problem.rows, problem.batches),
            byte_strides=(row_bytes, row_bytes * problem.rows),
            box=(64, 16, 1),
        )
        return {"items": [tensor_map]}

    def params(self) -> Struct:
        out = self._out_map() if self.tile.config["kDefersStore"] else {}
        return self.operand_params() | {"out": out, "problem": self.problem_params()}
