// Small kernels that make a SparsityMap, for masks that do not come as lists of the kernel's tiles.
#pragma once

#include "attention/block_iterator.cuh"
#include "attention/mod_math.cuh"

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

EXT_DEVICE BlockState classify(bool any_visible, bool any_masked_out) {
  return !any_visible ? kMaskedOut : any_masked_out ? kPartial : kFull;
}

// Evaluates a mask_mod. One CTA a tile, one thread a key.
template <class Config>
struct ClassifyBlocks {
  using Mod = typename Config::MaskMod;
  static constexpr int kRows = Config::kRows, kKeys = Config::kKeys;
  static constexpr int kRowsAtOnce = kRows < 128 ? kRows : 128;

  struct Params {
    BlockState* map;
    MapShape shape;
    int q_len, kv_len;
    int padding_masks;  // as in PyTorch's BlockMask, where no tile at the edge is full
    typename Config::ModArgs mod_args;
  };

  static EXT_DEVICE void run(const Params& params) {
    __shared__ typename Mod::Row rows[kRowsAtOnce];
    const auto& args = params.mod_args;
    const auto at = params.shape.locate(blockIdx.x);
    const int q_start = at.row * kRows, q_end = min(q_start + kRows, params.q_len);
    const int kv_start = at.column * kKeys, kv_end = min(kv_start + kKeys, params.kv_len);
    const auto head = Mod::head(args, at.batch, at.head);
    bool any_visible = false;
    bool any_masked_out =
        params.padding_masks && (q_end - q_start < kRows || kv_end - kv_start < kKeys);
    for (int first = q_start; first < q_end; first += kRowsAtOnce) {
      const int count = min(q_end - first, kRowsAtOnce);
      for (int i = threadIdx.x; i < count; i += blockDim.x)
        rows[i] = Mod::row(args, head, first + i);
      __syncthreads();
      for (int kv = kv_start + threadIdx.x; kv < kv_end; kv += blockDim.x) {
        const auto column = Mod::column(args, head, kv);
        int visible = 0;
#pragma unroll(Mod::kRolled ? 1 : 16)
        for (int i = 0; i < count; ++i) {
          const Position position = {first + i, kv, kv - first - i, float(kv - first - i)};
          visible += Mod::apply(args, head, rows[i], column, 0.f, position) == 0.f;
        }
        any_visible |= visible > 0, any_masked_out |= visible < count;
      }
      any_visible = __syncthreads_or(any_visible);
    }
    any_masked_out = __syncthreads_or(any_masked_out);
    if (threadIdx.x == 0) params.map[blockIdx.x] = classify(any_visible, any_masked_out);
  }
};

// Writes a BlockMask's four lists from a map: by rows and by columns, partial and full. A list has
// its own blocks in order, and then the others. One warp a list.
struct ListBlocks {
  struct Params {
    SparsityMap blocks;
    MapShape shape;
    struct {
      int *counts, *indices;
    } lists[2][2];
  };

  static EXT_DEVICE void run(const Params& params) {
    const int heads = params.shape.heads, rows = params.shape.rows, columns = params.shape.columns;
    const int flat_head = blockIdx.x / (rows + columns), lane = threadIdx.x % 32;
    const bool by_column = blockIdx.x % (rows + columns) >= rows, is_full = threadIdx.x / 32;
    const int line = blockIdx.x % (rows + columns) - by_column * rows,
              size = by_column ? rows : columns;
    const auto listed = [&](int i) {
      const BlockState* row =
          params.blocks.row(flat_head / heads, flat_head % heads, by_column ? i : line);
      return __ballot_sync(kAllLanes,
                           i < size && row[by_column ? line : i] == (is_full ? kFull : kPartial));
    };
    int count = 0;
    for (int first = 0; first < size; first += 32) count += __popc(listed(first + lane));
    const auto [counts, indices] = params.lists[by_column][is_full];
    const i64 at = i64(flat_head) * (by_column ? columns : rows) + line;
    if (lane == 0) counts[at] = count;
    for (int first = 0, earlier = 0; first < size; first += 32) {
      const int i = first + lane;
      const u32 members = listed(i);
      const int rank = earlier + __popc(members & ((1u << lane) - 1));
      if (i < size) indices[at * size + (members >> lane & 1 ? rank : count + i - rank)] = i;
      earlier += __popc(members);
    }
  }
};

// Writes a BlockMask's lists as a map with one entry for each of its own blocks.
// One CTA a row.
struct ExpandLists {
  struct Params {
    BlockState* map;
    MapShape shape;
    BlockList partial, full;
  };

  static EXT_DEVICE void run(const Params& params) {
    const int columns = params.shape.columns;
    const auto at = params.shape.locate(u64(blockIdx.x) * columns);
    BlockState* row = params.map + u64(blockIdx.x) * columns;
    const auto mark = [&](const BlockList& list, BlockState state) {
      __syncthreads();
      const int count = list.count(at.batch, at.head, at.row);
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const int block = list.index(at.batch, at.head, at.row, i);
        if (block >= 0 && block < columns) row[block] = state;
      }
    };
    for (int i = threadIdx.x; i < columns; i += blockDim.x) row[i] = kMaskedOut;
    mark(params.partial, kPartial);
    mark(params.full, kFull);
  }
};

// Turns a map of blocks into a map of tiles. One thread a tile.
struct RetileMap {
  struct Params {
    BlockState* map;
    MapShape shape;
    i64 tiles;
    SparsityMap blocks;
    int q_len, kv_len, q_block, kv_block, tile_rows, tile_keys;
  };

  static EXT_DEVICE void run(const Params& params) {
    const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= params.tiles) return;
    const auto at = params.shape.locate(index);
    const int q = at.row * params.tile_rows, kv = at.column * params.tile_keys;
    const int last_row = (min(q + params.tile_rows, params.q_len) - 1) / params.q_block;
    const int last_column = (min(kv + params.tile_keys, params.kv_len) - 1) / params.kv_block;
    bool any_visible = false, any_masked_out = false;
    for (int row = q / params.q_block; row <= last_row; ++row) {
      const BlockState* blocks = params.blocks.row(at.batch, at.head, row);
      for (int column = kv / params.kv_block; column <= last_column; ++column) {
        any_visible |= blocks[column] != kMaskedOut;
        any_masked_out |= blocks[column] != kFull;
      }
    }
    params.map[index] = classify(any_visible, any_masked_out);
  }
};

}  // namespace ext
