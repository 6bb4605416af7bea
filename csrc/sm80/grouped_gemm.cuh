// Grouped GEMMs of 16-bit operands on mma.sync (grouped_epilogue.cuh), in tiles of 128 x 128.
//
// Each of four warps holds a 64 x 64 accumulator. Stages of 64 of K come by cp.async, which fills
// in zeros beyond an operand or a group. CTAs are persistent.
#pragma once

#include "gemm/grouped_epilogue.cuh"
#include "sm80/tile.cuh"

namespace ext::sm80 {

template <class Config>
struct GroupedGemm {
  using Problem = GroupedProblem<Config>;
  static constexpr int kSize = 128, kThreads = 128, kStages = 3;
  static constexpr bool kKGrouped = Config::kKGrouped;

  struct Source {
    const u16* data;
    i64 group_stride, row_stride;
  };

  template <bool Transposed>
  struct Operand : Tile<Transposed ? 64 : kSize, Transposed ? kSize : 64> {
    static constexpr int kHeight = Transposed ? 64 : kSize,
                         kVectors = (Transposed ? kSize : 64) / 8;

    // It takes `size` from `first` on in its own dimension, and `k_size` from k on.
    EXT_DEVICE void load(const Source& from, int group, int first, int size, int k, int k_size) {
      const int vector = threadIdx.x % kVectors, row = threadIdx.x / kVectors;
      const u16* source = from.data + group * from.group_stride +
                          ((Transposed ? k : first) + row) * from.row_stride +
                          (Transposed ? first : k) + 8 * vector;
      const int bytes = 2 * min(max((Transposed ? size : k_size) - 8 * vector, 0), 8);
      const u32 target = shared_address(this) + vector / 8 * this->kAtomBytes + row * 128 +
                         (vector % 8 ^ row % 8) * 16;
#pragma unroll
      for (int down = 0; down < kHeight; down += kThreads / kVectors) {
        copy_16_bytes(target + down * 128, source + down * from.row_stride,
                      row + down < (Transposed ? k_size : size) ? bytes : 0);
      }
    }

    // 16 x 16, as an A operand or as two B operands.
    template <bool IsA>
    EXT_DEVICE void read(u32 (&words)[4], int half, int first, int k) const {
      const u32 corner = this->template corner<IsA != Transposed>(Transposed ? 0 : 64 * half,
                                                                  Transposed ? 64 * half : 0);
      load_matrices<Transposed>(words,
                                this->at(corner, Transposed ? k : first, Transposed ? first : k));
    }
  };

  struct Params {
    Source a, b;
    Problem problem;
  };

  struct Shared {
    Operand<kKGrouped> a[kStages];
    Operand<Config::kBIsTransposed> b[kStages];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    GroupedTileScheduler<kSize, 64, kSize> schedule(params.problem.schedule);
    for (GroupedTile tile; (tile = schedule.next()).rows; schedule.claim()) {
      multiply(params, dynamic_shared<Shared>(), tile);
    }
  }

  static EXT_DEVICE void multiply(const Params& params, Shared& shared, const GroupedTile& tile) {
    const Problem& problem = params.problem;
    const int k_size = problem.k_size_of(tile), down = threadIdx.x / 64,
              across = threadIdx.x / 32 % 2;
    const auto load = [&](u32 step) {
      const int k = (kKGrouped ? tile.group.start : 0) + 64 * step, a = k_size - 64 * step;
      if (a > 0) {
        shared.a[step % kStages].load(params.a, 0, tile.row, tile.rows, k, a);
        shared.b[step % kStages].load(params.b, tile.group.index, tile.column,
                                      problem.columns - tile.column, k, a);
      }
      commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) load(step);
    Fragment<64> acc[4] = {};
#pragma unroll 1
    for (u32 step = 0; 64 * step < k_size; ++step) {
      await_copies<kStages - 2>();
      __syncthreads();
      load(step + kStages - 1);
      if (64 * down >= tile.rows) continue;
#pragma unroll
      for (int k = 0; k < 64; k += 16) {
        u32 a[4][4], b[4];
#pragma unroll
        for (int f = 0; f < 4; ++f) {
          shared.a[step % kStages].template read<true>(a[f], down, 16 * f, k);
        }
#pragma unroll
        for (int column = 0; column < 64; column += 8) {
          if (column % 16 == 0) {
            shared.b[step % kStages].template read<false>(b, across, column, k);
          }
#pragma unroll
          for (int f = 0; f < 4; ++f) {
            sm80::multiply<typename Config::Element>(acc[f].values + column / 2, a[f],
                                                     b[column % 16 / 4], b[column % 16 / 4 + 1]);
          }
        }
      }
    }
    __syncthreads();  // before the next tile's loads
#pragma unroll
    for (int f = 0; f < 4; ++f) problem.store(tile, 64 * down + 16 * f, 64 * across, acc[f]);
  }
};

}  // namespace ext::sm80
