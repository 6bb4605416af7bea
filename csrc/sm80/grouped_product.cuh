// Grouped products of 16-bit operands on mma.sync (grouped_results.cuh), in tiles of 128 x 128.
//
// Each of four warps holds 64 x 64 sums. Stages of 64 of K come by cp.async, which fills in zeros
// beyond an operand or a group. Blocks are persistent.
#pragma once

#include "common/grouped_results.cuh"
#include "sm80/tile.cuh"

namespace ext::sm80 {

template <class Config>
struct GroupedProduct {
  using Problem = GroupedProblem<Config>;
  static constexpr int kSize = 128, kThreads = 128, kStages = 3;
  static constexpr bool kRaggedDepth = Config::kRaggedDepth;

  struct Source {
    const u16* data;
    i64 group_stride, row_stride;
  };

  template <bool Transposed>
  struct Operand : Tile<Transposed ? 64 : kSize, Transposed ? kSize : 64> {
    static constexpr int kHeight = Transposed ? 64 : kSize, kPieces = (Transposed ? kSize : 64) / 8;

    // It takes `size` from `first` on in its own dimension, and `depth` from k on.
    EXT_DEVICE void load(const Source& from, int group, int first, int size, int k, int depth) {
      const int piece = threadIdx.x % kPieces, row = threadIdx.x / kPieces;
      const u16* source = from.data + group * from.group_stride +
                          ((Transposed ? k : first) + row) * from.row_stride +
                          (Transposed ? first : k) + 8 * piece;
      const int bytes = 2 * min(max((Transposed ? size : depth) - 8 * piece, 0), 8);
      const u32 target = shared_address(this) + piece / 8 * this->kPanelBytes + row * 128 +
                         (piece % 8 ^ row % 8) * 16;
#pragma unroll
      for (int down = 0; down < kHeight; down += kThreads / kPieces) {
        copy_16_bytes(target + down * 128, source + down * from.row_stride,
                      row + down < (Transposed ? depth : size) ? bytes : 0);
      }
    }

    // 16 x 16, as a left operand or as two right ones.
    template <bool IsLeft>
    EXT_DEVICE void read(u32 (&words)[4], int half, int first, int k) const {
      const u32 corner = this->template corner<IsLeft != Transposed>(Transposed ? 0 : 64 * half,
                                                                     Transposed ? 64 * half : 0);
      load_matrices<Transposed>(words,
                                this->at(corner, Transposed ? k : first, Transposed ? first : k));
    }
  };

  struct Params {
    Source left, right;
    Problem problem;
  };

  struct Shared {
    Operand<kRaggedDepth> left[kStages];
    Operand<Config::kRightIsTransposed> right[kStages];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    RaggedTiles<kSize, 64, kSize> order(params.problem.order);
    for (RaggedTile tile; (tile = order.next()).rows; order.claim()) {
      multiply(params, dynamic_shared<Shared>(), tile);
    }
  }

  static EXT_DEVICE void multiply(const Params& params, Shared& shared, const RaggedTile& tile) {
    const Problem& problem = params.problem;
    const int depth = problem.depth_of(tile), down = threadIdx.x / 64,
              across = threadIdx.x / 32 % 2;
    const auto load = [&](u32 step) {
      const int k = (kRaggedDepth ? tile.group.start : 0) + 64 * step, left = depth - 64 * step;
      if (left > 0) {
        shared.left[step % kStages].load(params.left, 0, tile.row, tile.rows, k, left);
        shared.right[step % kStages].load(params.right, tile.group.index, tile.column,
                                          problem.columns - tile.column, k, left);
      }
      commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) load(step);
    Fragment<64> sums[4] = {};
#pragma unroll 1
    for (u32 step = 0; 64 * step < depth; ++step) {
      await_copies<kStages - 2>();
      __syncthreads();
      load(step + kStages - 1);
      if (64 * down >= tile.rows) continue;
#pragma unroll
      for (int k = 0; k < 64; k += 16) {
        u32 left[4][4], right[4];
#pragma unroll
        for (int f = 0; f < 4; ++f) {
          shared.left[step % kStages].template read<true>(left[f], down, 16 * f, k);
        }
#pragma unroll
        for (int column = 0; column < 64; column += 8) {
          if (column % 16 == 0) {
            shared.right[step % kStages].template read<false>(right, across, column, k);
          }
#pragma unroll
          for (int f = 0; f < 4; ++f) {
            sm80::multiply<typename Config::Element>(sums[f].values + column / 2, left[f],
                                                     right[column % 16 / 4],
                                                     right[column % 16 / 4 + 1]);
          }
        }
      }
    }
    __syncthreads();  // before the next tile's loads
#pragma unroll
    for (int f = 0; f < 4; ++f) problem.store(tile, 64 * down + 16 * f, 64 * across, sums[f]);
  }
};

}  // namespace ext::sm80
