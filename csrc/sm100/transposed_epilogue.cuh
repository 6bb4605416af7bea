// Stores an M-grouped GEMM whose accumulator is the transpose of its result. A warp's lanes are 32
// neighbouring columns, so each store fills whole sectors with no pass through shared memory.
#pragma once

#include "gemm/grouped_epilogue.cuh"

namespace ext::sm100 {

// `acc` runs down a column, from that place in the tile.
template <class Config, int Rows>
EXT_DEVICE void store_transposed(const GroupedProblem<Config>& problem, const GroupedTile& tile,
                                 int down, int across, WholeRow<Rows>& acc) {
  using Out = typename Config::Out;
  constexpr int kPerOutput = GroupedProblem<Config>::kPerOutput;
  const int column = tile.column + across + thread_index() % 32;
  const bool exists = column < problem.columns;
  if constexpr (Config::kBias) {
    const i64 place = tile.group.index * problem.bias_strides[0] + column * problem.bias_strides[1];
    const float bias = exists && !problem.is_tail(tile) ? float(problem.bias[place]) : 0;
    acc.for_each([&](float& sum, int, int) { sum += bias; });
  }
  // Of a gate's lane and its up's, the first takes the even rows and the second the odd ones.
  const bool is_up = Config::kGated && column % 2;
  const int width = problem.columns / kPerOutput, room = exists ? tile.rows - down - is_up : 0;
  auto* target = reinterpret_cast<Unsigned<sizeof(Out)>*>(
      problem.out + i64(tile.row + down + is_up) * width + column / kPerOutput);
#pragma unroll
  for (int row = 0; row < Rows; row += kPerOutput) {
    float value = acc.values[row];
    if constexpr (Config::kGated) {
      const float below = acc.values[row + 1];
      const float received = __shfl_xor_sync(kAllLanes, is_up ? value : below, 1);
      value = problem.swiglu(is_up ? received : value, is_up ? below : received);
    }
    store_if(row < room, target + i64(row) * width, rounded_bits<Out>(value));
  }
}

}  // namespace ext::sm100
