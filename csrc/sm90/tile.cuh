// Tiles in shared memory, and the rings of barriers that hand them from TMA to wgmma.
#pragma once

#include "sm90/ptx.cuh"

namespace ext::sm90 {

// Rows x Columns 16-bit values, as panels of 64 columns with the 128-byte swizzle: the 16-byte
// piece p of row r lies at piece p ^ (r % 8). One TMA box fills one panel.
template <int Rows, int Columns>
struct alignas(1024) Tile {
  static_assert(Rows % 8 == 0, "the swizzle repeats every eight rows");
  static_assert(Rows <= 256, "a TMA box has at most 256 rows");
  static constexpr int kPanels = (Columns + 63) / 64;
  static constexpr u32 kPanelBytes = Rows * 128;

  u8 bytes[kPanels * kPanelBytes];

  EXT_DEVICE void load(const TensorMap& map, Barrier& done, int row, int head, int batch) {
    done.arrive_expecting(sizeof(bytes));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      tma_load(shared_address(bytes) + panel * kPanelBytes, map, done, 64 * panel, row, head,
               batch);
    }
  }

  static EXT_DEVICE void prefetch(const TensorMap& map, int row, int head, int batch) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) tma_prefetch(map, 64 * panel, row, head, batch);
  }

  // The low word of a wgmma descriptor for tiles[stage]. Add offset() to move within the tile.
  static EXT_DEVICE u32 descriptor(const Tile* tiles, u32 stage) {
    const u32 first = (shared_address(tiles) >> 4 & 0x3fff) | (kPanelBytes >> 4 << 16);
    return first + stage * u32(sizeof(Tile) >> 4);
  }

  static EXT_DEVICE constexpr u32 offset(int row, int column) {
    return (column / 64 * kPanelBytes + row * 128 + column % 64 * 2) >> 4;
  }
};

// Item n of a stream uses stage n % Stages. Counts may wrap around.
template <int Stages>
class Ring {
  static_assert((Stages & (Stages - 1)) == 0, "a count must keep its stage when it wraps");

 public:
  static EXT_DEVICE u32 stage(u32 n) { return n % Stages; }

  EXT_DEVICE void init(u32 readers) {
    for (int i = 0; i < Stages; ++i) {
      full_[i].init(1);
      empty_[i].init(readers);
    }
  }

  EXT_DEVICE Barrier& full(u32 n) { return full_[stage(n)]; }
  EXT_DEVICE Barrier& empty(u32 n) { return empty_[stage(n)]; }
  EXT_DEVICE void wait_full(u32 n) { full(n).wait(n / Stages & 1); }
  EXT_DEVICE void wait_empty(u32 n) { empty(n).wait(~(n / Stages) & 1); }

 private:
  Barrier full_[Stages], empty_[Stages];
};

}  // namespace ext::sm90
