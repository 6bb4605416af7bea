// Gathers a tile's rows from a paged cache with cp.async, and widens those of an FP8 cache.
#pragma once

#include "attention/page_table.cuh"
#include "common/fp8.cuh"
#include "sm80/tile.cuh"

namespace ext::sm80 {

// Eight threads copy a row, so a warp copies four in each pass. Each lane looks one of them up.
template <int Rows, int Threads>
struct RowGather {
  static constexpr int kRowsInPass = Threads / 8, kPasses = Rows / kRowsInPass;
  static_assert(kPasses >= 1 && kPasses <= 8 && Rows % kRowsInPass == 0);

  static EXT_DEVICE int row_of(int pass) { return pass * kRowsInPass + threadIdx.x % Threads / 8; }

  // The row whose slot this lane gives to `load`.
  static EXT_DEVICE int row_to_look_up() {
    const int lane = threadIdx.x % 32;
    return lane / 4 % kPasses * kRowsInPass + threadIdx.x % Threads / 32 * 4 + lane % 4;
  }

  template <int Units, class... Policy>
  static EXT_DEVICE void load(Tile<Rows, Units>& tile, const RowInput& cache, int head,
                              CacheSlot looked_up, Policy... policy) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int lane = 4 * pass + threadIdx.x % 32 / 8;
      const int page = __shfl_sync(kAllLanes, looked_up.page, lane);
      const int row = __shfl_sync(kAllLanes, looked_up.row, lane);
      tile.load_row(row_of(pass), threadIdx.x % 8, cache.row(max(page, 0), head, row), page >= 0,
                    policy...);
    }
  }

  // Each thread takes the bytes that it copied, so it need await only its own copies.
  template <class Element, int Dim>
  static EXT_DEVICE void widen(Tile<Rows, Dim>& wide, const Tile<Rows, Dim / 2>& codes) {
    const int vector = threadIdx.x % 8;
    const bool swaps = vector >= 4;  // which keeps the eight threads' stores in different banks
#pragma unroll
    for (int i = 0; i < kPasses * codes.kAtoms; ++i) {
      const int row = row_of(i % kPasses), atom = i / kPasses;
      if (128 * atom + 16 * vector >= Dim) continue;
      u32 bytes[4], words[4];
      load_shared(bytes, codes.vector_address(row, 8 * atom + vector));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const u32 four = swaps ? bytes[2 - 2 * half + j / 2] : bytes[2 * half + j / 2];
          words[j] = widen_e4m3<Element>(four >> j % 2 * 16);
        }
        store_shared(wide.vector_address(row, 16 * atom + 2 * vector + (half ^ swaps)), words);
      }
    }
  }
};

// Where a cache's rows arrive: FP8 counts in 16-bit units.
template <class Config, int Rows, int Dim>
using CacheTile = Tile<Rows, Config::kFp8Cache ? Dim / 2 : Dim>;

}  // namespace ext::sm80
