// Tiles in shared memory, which TMA loads and wgmma reads.
#pragma once

#include "common/fragment.cuh"
#include "sm90/ptx.cuh"

namespace ext::sm90 {

__device__ const uint4 kZeroRows[128 * 8] = {};

// Rows x Columns 16-bit values, as swizzle atoms of 64 columns with the 128-byte swizzle: the
// 16-byte vector p of row r lies at vector p ^ (r % 8). One TMA box fills one swizzle atom.
template <int Rows, int Columns>
struct alignas(1024) Tile {
  static_assert(Rows % 8 == 0, "the swizzle repeats every eight rows");
  static constexpr int kAtoms = ceil_div(Columns, 64);
  static constexpr u32 kAtomBytes = Rows * 128;

  u8 bytes[kAtoms * kAtomBytes];

  EXT_DEVICE u32 address(int atom, int row) const {
    return shared_address(bytes) + atom * kAtomBytes + row * 128;
  }

  template <bool Arrives = true>
  EXT_DEVICE void load(const TensorMap& map, Barrier& done, int row, int head, int batch,
                       int column = 0) {
    static_assert(Rows <= 256, "a TMA box has at most 256 rows");
    Arrives ? done.arrive_expecting(sizeof(bytes)) : done.expect(sizeof(bytes));
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      tma_load(address(atom, 0), map, done, column + 64 * atom, row, head, batch);
    }
  }

  // In place of a packed tensor's box that has no row of its sequence. For a box that lies wholly
  // outside a map, TMA touches the map's start, and that of a packed tensor is not its own memory.
  EXT_DEVICE void load_zeros(Barrier& done) {
    static_assert(kAtomBytes <= sizeof(kZeroRows));
    done.arrive_expecting(sizeof(bytes));
#pragma unroll 1
    for (int atom = 0; atom < kAtoms; ++atom)
      bulk_load(bytes + atom * kAtomBytes, kZeroRows, kAtomBytes, done);
  }

  static EXT_DEVICE void prefetch(const TensorMap& map, int row, int head, int batch) {
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) tma_prefetch(map, 64 * atom, row, head, batch);
  }

  // One warp's 16 rows.
  EXT_DEVICE void store(const Operand<Columns>& operand, int first_row) {
    const u32 lane = thread_index() % 32;
    const u32 row =
        shared_address(bytes) + (first_row + lane % 16) * 128 + (lane / 16 ^ lane % 8) * 16;
#pragma unroll
    for (int i = 0; i < Columns / 16; ++i) {
      store_matrices((row ^ i % 4 * 32) + i / 4 * kAtomBytes, operand.words[i]);
    }
  }

  // The low word of a wgmma descriptor for tiles[stage]. Add offset() to move within the tile.
  static EXT_DEVICE u32 descriptor(const Tile* tiles, u32 stage) {
    const u32 first = (shared_address(tiles) >> 4 & 0x3fff) | (kAtomBytes >> 4 << 16);
    return first + stage * u32(sizeof(Tile) >> 4);
  }

  static EXT_DEVICE constexpr u32 offset(int row, int column) {
    return (column / 64 * kAtomBytes + row * 128 + column % 64 * 2) >> 4;
  }
};

// For a whole warp: puts 16 x 64 results in the next of so many buffers, once TMA has read it. True
// in the lane that then sends and commits it.
template <int Buffers>
EXT_DEVICE bool stage_for_tma(Tile<16, 64>& buffer, const Operand<64>& results) {
  const bool sends = threadIdx.x % 32 == 0;
  if (sends) bulk_wait_for_reads<Buffers - 1>();
  __syncwarp();
  buffer.store(results, 0);
  fence_async_proxy();
  __syncwarp();
  return sends;
}

// Loads a tile whose outer rows may hold anything, NaN included, and replaces those with zeros.
class ZeroFill {
 public:
  EXT_DEVICE void init() { landed_.init(1), parity_ = 0; }

  template <bool Enabled, int Rows, int Columns>
  EXT_DEVICE void load(Tile<Rows, Columns>& tile, const TensorMap& map, Barrier& done, int row,
                       int head, int batch, int end_row) {
    const int valid = max(end_row - row, 0);
    if (!Enabled || valid >= Rows) return tile.load(map, done, row, head, batch);
    tile.load(map, landed_, row, head, batch);
    keep_rows(tile, done, 0, valid);
  }

  // For a caller that loads the tile itself, and then calls keep_rows.
  EXT_DEVICE Barrier& landed() { return landed_; }

  template <int Rows, int Columns>
  EXT_DEVICE void keep_rows(Tile<Rows, Columns>& tile, Barrier& done, int first, int end) {
    static_assert(Rows * 128 <= sizeof(kZeroRows));
    landed_.wait(parity_);
    parity_ ^= 1;
    done.arrive_expecting(tile.kAtoms * (first + Rows - end) * 128);
#pragma unroll
    for (int atom = 0; atom < tile.kAtoms; ++atom) {
      u8* rows = tile.bytes + atom * tile.kAtomBytes;
      if (first > 0) bulk_load(rows, kZeroRows, first * 128, done);
      if (end < Rows) bulk_load(rows + end * 128, kZeroRows, (Rows - end) * 128, done);
    }
  }

 private:
  Barrier landed_;
  u32 parity_;
};

}  // namespace ext::sm90
