// Small kernels that make a CoverageMap, for masks that do not come as lists of the kernel's tiles.
#pragma once

#include "common/block_walk.cuh"
#include "common/mod_math.cuh"

namespace ext {

// Splits a flat index over a contiguous [batch, heads, rows, columns] map.
struct MapShape {
  int heads, rows, columns;

  struct Entry {
    int batch, head, row, column;
  };

  EXT_DEVICE Entry locate(u64 index) const {
    const u32 line = index / columns;
    return {int(line / rows / heads), int(line / rows % heads), int(line % rows),
            int(index % columns)};
  }
};

EXT_DEVICE Coverage classify(bool any_visible, bool any_hidden) {
  return !any_visible ? kHidden : any_hidden ? kPartial : kFull;
}

// Evaluates a mask_mod. One thread block a tile, one thread a key.
template <class Config>
struct CoverMask {
  using Mod = typename Config::MaskMod;
  static constexpr int kRows = Config::kRows, kKeys = Config::kKeys;

  struct Params {
    Coverage* map;
    MapShape shape;
    int q_len, kv_len;
    typename Config::ModArgs mod_args;
  };

  static EXT_DEVICE void run(const Params& params) {
    __shared__ typename Mod::Row rows[kRows];
    const auto& args = params.mod_args;
    const auto at = params.shape.locate(blockIdx.x);
    // Positions past the end repeat the last one, which changes no tile's class.
    const auto q = [&](int i) { return min(at.row * kRows + i, params.q_len - 1); };
    const int kv = min(at.column * kKeys + int(threadIdx.x), params.kv_len - 1);
    const auto head = Mod::head(args, at.batch, at.head);
    for (int i = threadIdx.x; i < kRows; i += kKeys) rows[i] = Mod::row(args, head, q(i));
    const auto column = Mod::column(args, head, kv);
    __syncthreads();
    int visible = 0;
#pragma unroll(Mod::kRolled ? 1 : 16)
    for (int i = 0; i < kRows; ++i) {
      const Position position = {q(i), kv, kv - q(i), float(kv - q(i))};
      visible += Mod::apply(args, head, rows[i], column, 0.f, position) == 0.f;
    }
    const bool any_visible = __syncthreads_or(visible > 0);
    const bool any_hidden = __syncthreads_or(visible < kRows);
    if (threadIdx.x == 0) params.map[blockIdx.x] = classify(any_visible, any_hidden);
  }
};

// Writes a BlockMask's lists as a map with one entry for each of its own blocks.
// One thread block a row.
struct ExpandLists {
  struct Params {
    Coverage* map;
    MapShape shape;
    BlockList partial, full;
  };

  static EXT_DEVICE void run(const Params& params) {
    const int columns = params.shape.columns;
    const auto at = params.shape.locate(u64(blockIdx.x) * columns);
    Coverage* row = params.map + u64(blockIdx.x) * columns;
    const auto mark = [&](const BlockList& list, Coverage coverage) {
      __syncthreads();
      const int count = list.count(at.batch, at.head, at.row);
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const int block = list.index(at.batch, at.head, at.row, i);
        if (block >= 0 && block < columns) row[block] = coverage;
      }
    };
    for (int i = threadIdx.x; i < columns; i += blockDim.x) row[i] = kHidden;
    mark(params.partial, kPartial);
    mark(params.full, kFull);
  }
};

// Turns a map of blocks into a map of tiles. One thread a tile.
struct RetileMap {
  struct Params {
    Coverage* map;
    MapShape shape;
    i64 tiles;
    CoverageMap blocks;
    int q_len, kv_len, q_block, kv_block, tile_rows, tile_keys;
  };

  static EXT_DEVICE void run(const Params& params) {
    const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= params.tiles) return;
    const auto at = params.shape.locate(index);
    const int q = at.row * params.tile_rows, kv = at.column * params.tile_keys;
    const int last_row = (min(q + params.tile_rows, params.q_len) - 1) / params.q_block;
    const int last_column = (min(kv + params.tile_keys, params.kv_len) - 1) / params.kv_block;
    bool any_visible = false, any_hidden = false;
    for (int row = q / params.q_block; row <= last_row; ++row) {
      const Coverage* blocks = params.blocks.row(at.batch, at.head, row);
      for (int column = kv / params.kv_block; column <= last_column; ++column) {
        any_visible |= blocks[column] != kHidden;
        any_hidden |= blocks[column] != kFull;
      }
    }
    params.map[index] = classify(any_visible, any_hidden);
  }
};

}  // namespace ext
