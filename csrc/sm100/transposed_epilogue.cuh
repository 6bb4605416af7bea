// Stores an M-grouped GEMM whose accumulator is the transpose of its result. A warp's lanes are 32
// neighbouring columns, so each store fills whole sectors with no pass through shared memory.
#pragma once

#include "common/predicated.cuh"
#include "gemm/grouped_epilogue.cuh"

namespace ext::sm100 {

// A lane's column of the result, for 32 rows from that place in the tile on.
template <class Config>
struct ResultColumn {
  using Out = typename Config::Out;
  using Bits = Unsigned<sizeof(Out)>;
  static constexpr int kRows = 32;

  const GroupedProblem<Config>& problem;
  const GroupedTile& tile;
  int down, column;

  EXT_DEVICE ResultColumn(const GroupedProblem<Config>& problem, const GroupedTile& tile, int down,
                          int across)
      : problem(problem),
        tile(tile),
        down(down),
        column(tile.column + across + thread_index() % 32) {}

  EXT_DEVICE bool exists() const { return column < problem.columns; }
  EXT_DEVICE int rows() const { return exists() ? tile.rows - down : 0; }
  EXT_DEVICE i64 first_row() const { return tile.row + down; }

  // For what each lane loads for one of the rows.
  EXT_DEVICE int lanes_row() const {
    return tile.row + min(down + int(thread_index() % 32), tile.rows - 1);
  }

  EXT_DEVICE void add_bias(WholeRow<kRows>& acc) const {
    if constexpr (Config::kBias) {
      const i64 place = tile.group.index * problem.bias_strides[0] +
                        problem.stored_column(column) * problem.bias_strides[1];
      const float bias = exists() && !problem.is_tail(tile) ? float(problem.bias[place]) : 0;
      acc.for_each([&](float& sum, int, int) { sum += bias; });
    }
  }

  // Stores activate(gate, up). Of a gate's lane and its up's, the first takes the even rows and the
  // second the odd ones. Without a gate, each sum is the first argument.
  template <class Activate>
  EXT_DEVICE void store(const WholeRow<kRows>& acc, Activate activate) const {
    constexpr int kPerOutput = GroupedProblem<Config>::kPerOutput;
    const bool is_up = Config::kGated && column % 2;
    const int width = problem.columns / kPerOutput, room = rows() - is_up;
    Bits* target =
        reinterpret_cast<Bits*>(problem.out) + (first_row() + is_up) * width + column / kPerOutput;
#pragma unroll
    for (int row = 0; row < kRows; row += kPerOutput) {
      // Without a branch, ptxas interleaves all the rows' GELUs, and spills.
      if (row == kRows / 2 && down + row >= tile.rows) return;
      float gate = acc.values[row], up = 1;
      if constexpr (Config::kGated) {
        const float below = acc.values[row + 1];
        const float received = __shfl_xor_sync(kAllLanes, is_up ? gate : below, 1);
        gate = is_up ? received : gate, up = is_up ? below : received;
      }
      store_if(row < room, target + i64(row) * width, rounded_bits<Out>(activate(gate, up)));
    }
  }
};

// That of ragged_matmul. It applies the scales in fp32 that a result still lacks.
template <class Config>
struct ScalingEpilogue {
  const float* weight_factors;  // [groups, columns]
  const float* token_factors;   // [rows]

  EXT_DEVICE void store(const GroupedProblem<Config>& problem, const GroupedTile& tile, int down,
                        int across, WholeRow<32>& acc) const {
    const ResultColumn<Config> own(problem, tile, down, across);
    if (Config::kWeightFactors && own.exists() && !problem.is_tail(tile))
      acc.scale_rows(
          {__ldg(weight_factors + i64(tile.group.index) * problem.columns + own.column)});
    if (Config::kTokenFactors && !problem.is_tail(tile)) {
      const float factor = __ldg(token_factors + own.lanes_row());
      acc.for_each([&](float& sum, int, int row) { sum *= __shfl_sync(kAllLanes, factor, row); });
    }
    own.add_bias(acc);
    own.store(acc, [&](float gate, float up) {
      return Config::kGated ? problem.swiglu(gate, up) : gate;
    });
  }
};

}  // namespace ext::sm100
