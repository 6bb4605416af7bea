// Which query tile a CTA takes next, and which blocks of keys that tile sees.
// One whole warp runs this; its results are alike in all lanes.
#pragma once

#include "attention/inputs.cuh"

namespace ext {

struct QueryTile {
  int batch, head, q_start;
};

// Tiles are numbered section by section, a section being a few heads. Within it the last query
// tiles come first, since causal masks make them the longest. Narrow sections let the CTAs
// that run together share keys in L2; a wide last one lets the launch end on small tiles.
struct TileScheduler {
  u32* counter;  // zero before and after the launch
  u32 tiles, q_tiles, section_heads, last_section_heads;

  template <int Rows>
  EXT_DEVICE QueryTile locate(u32 index, u32 heads) const {
    const u32 last_section = tiles - last_section_heads * q_tiles;
    const u32 width = index < last_section ? section_heads : last_section_heads;
    const u32 within = index < last_section ? index % (width * q_tiles) : index - last_section;
    const u32 head = (index - within) / q_tiles + within % width;
    return {int(head / heads), int(head % heads), int(q_tiles - 1 - within / width) * Rows};
  }

  // CTA i starts with tile i and calls this once after each tile. So the counter is
  // incremented exactly `tiles` times, and wraps back to zero.
  EXT_DEVICE u32 claim_next() const {
    u32 claimed = 0;
    if (threadIdx.x % 32 == 0) claimed = atomicInc(counter, tiles - 1);
    return gridDim.x + __shfl_sync(kAllLanes, claimed, 0);
  }
};

enum BlockState : u8 { kMaskedOut = 0, kPartial = 1, kFull = 2 };

struct KeyBlock {
  int kv_start;
  BlockState state;
};

// A source of blocks offers open<Keys>(tile, kv_end): a row with `count` candidates, at(i) each.
// Keys are taken last to first, so that scores that decay with distance find their maximum at once.

template <BlockState Everywhere>
struct AllBlocks {
  template <int Keys>
  struct Row {
    int count;
    EXT_DEVICE KeyBlock at(int i) const { return {(count - 1 - i) * Keys, Everywhere}; }
  };

  template <int Rows, int Keys>
  EXT_DEVICE Row<Keys> open(QueryTile, int kv_end) const {
    return {(kv_end + Keys - 1) / Keys};
  }
};

// One BlockState for each tile of the kernel: [batch, heads, query tiles, key blocks].
struct SparsityMap {
  BlockState* data;
  i64 batch_stride, head_stride, row_stride;

  template <int Keys>
  struct Row {
    const BlockState* data;
    int count;
    EXT_DEVICE KeyBlock at(int i) const { return {(count - 1 - i) * Keys, data[count - 1 - i]}; }
  };

  EXT_DEVICE BlockState* row(int batch, int head, int index) const {
    return data + batch * batch_stride + head * head_stride + index * row_stride;
  }

  template <int Rows, int Keys>
  EXT_DEVICE Row<Keys> open(QueryTile tile, int kv_end) const {
    return {row(tile.batch, tile.head, tile.q_start / Rows), (kv_end + Keys - 1) / Keys};
  }
};

// These give the state of tiles that lie within one of their blocks.
template <BlockState Everywhere>
struct UniformSparsity {
  EXT_DEVICE BlockState at(int, int, int, int) const { return Everywhere; }
};

struct BlockSparsity {
  SparsityMap map;
  u32 q_block, kv_block;

  EXT_DEVICE BlockState at(int batch, int head, int q, int kv) const {
    return map.row(batch, head, q / q_block)[kv / kv_block];
  }
};

// One of a BlockMask's lists. Its contents are not trusted.
struct BlockList {
  const int* counts;
  const int* indices;
  i64 count_strides[3], index_strides[4];
  int capacity;  // zero when the list is absent

  EXT_DEVICE int count(int batch, int head, int row) const {
    if (capacity == 0) return 0;
    const i64 at = batch * count_strides[0] + head * count_strides[1] + row * count_strides[2];
    return min(max(counts[at], 0), capacity);
  }

  EXT_DEVICE int index(int batch, int head, int row, int i) const {
    return indices[batch * index_strides[0] + head * index_strides[1] + row * index_strides[2] +
                   i * index_strides[3]];
  }
};

// A BlockMask whose blocks are whole numbers of the kernel's tiles.
struct BlockLists {
  BlockList partial, full;
  int q_block, kv_block, kv_blocks;

  template <int Keys>
  struct Row {
    const BlockLists& lists;
    int batch, head, row, partial_count, full_count, count;

    EXT_DEVICE KeyBlock at(int i) const {
      const u32 tiles_per_block = lists.kv_block / Keys;
      const int entry = i / tiles_per_block;
      const bool is_partial = entry < partial_count;
      const int block =
          is_partial ? lists.partial.index(batch, head, row, partial_count - 1 - entry)
                     : lists.full.index(batch, head, row, partial_count + full_count - 1 - entry);
      if (block < 0 || block >= lists.kv_blocks) return {0, kMaskedOut};
      return {block * lists.kv_block + int(i % tiles_per_block) * Keys,
              is_partial ? kPartial : kFull};
    }
  };

  template <int Rows, int Keys>
  EXT_DEVICE Row<Keys> open(QueryTile tile, int) const {
    const int row = tile.q_start / u32(q_block);
    const int partial_count = partial.count(tile.batch, tile.head, row);
    const int full_count = full.count(tile.batch, tile.head, row);
    const int count = (partial_count + full_count) * (kv_block / Keys);
    return {*this, tile.batch, tile.head, row, partial_count, full_count, count};
  }
};

// Yields the visible blocks of a row, examining 32 candidates at a time.
template <class Row>
class BlockIterator {
 public:
  EXT_DEVICE BlockIterator(const Row& row, int kv_end) : row_(row), kv_end_(kv_end) {}

  // The state is kMaskedOut when none is left.
  EXT_DEVICE KeyBlock next() {
    while (waiting_ == 0) {
      if (examined_ >= row_.count) return {0, kMaskedOut};
      const int i = examined_ + threadIdx.x % 32;
      const KeyBlock block = i < row_.count ? row_.at(i) : KeyBlock{0, kMaskedOut};
      waiting_ = __ballot_sync(kAllLanes, block.state != kMaskedOut && block.kv_start < kv_end_);
      candidate_ = block.kv_start | block.state;  // kv_start is a multiple of 16
      examined_ += 32;
    }
    const int packed = __shfl_sync(kAllLanes, candidate_, __ffs(waiting_) - 1);
    waiting_ &= waiting_ - 1;
    return {packed & ~3, BlockState(packed & 3)};
  }

 private:
  const Row row_;
  const int kv_end_;
  int examined_ = 0, candidate_ = 0;
  u32 waiting_ = 0;
};

// One block of keys for one tile of queries: the unit of work of an attention kernel.
struct alignas(16) Step {
  static constexpr u32 kFirst = 1;      // of its tile
  static constexpr u32 kLast = 2;       // of its tile
  static constexpr u32 kNeedsMask = 4;  // the mask_mod applies
  static constexpr u32 kBoundary = 8;   // it crosses the causal diagonal or the last key
  static constexpr u32 kEnd = 16;       // no work: this CTA has finished

  u32 flags;
  int kv_start;
  QueryTile tile;
  KeyLimits limits;
};

// Calls publish(step) for every step of one tile. A tile that sees nothing gets one step beyond the
// last key, so that its zeros are written like any other result.
template <int Rows, int Keys, class Blocks, class Publish>
EXT_DEVICE void schedule_tile(const AttentionSizes& sizes, KeyLimits limits, const Blocks& blocks,
                              QueryTile tile, Publish publish) {
  const int kv_end = max(limits.end_for(min(tile.q_start + Rows, sizes.q_len) - 1), 0);
  const int seen_by_all = limits.end_for(tile.q_start);
  BlockIterator iterator(blocks.template open<Rows, Keys>(tile, kv_end), kv_end);
  KeyBlock block = iterator.next();
  if (block.state == kMaskedOut) block = {(sizes.keys.length + Keys - 1) / Keys * Keys, kFull};
  for (u32 flags = Step::kFirst; block.state != kMaskedOut; flags = 0) {
    const KeyBlock following = iterator.next();
    if (following.state == kMaskedOut) flags |= Step::kLast;
    if (block.state == kPartial) flags |= Step::kNeedsMask;
    if (block.kv_start + Keys > seen_by_all) flags |= Step::kBoundary;
    publish(Step{flags, block.kv_start, tile, limits});
    block = following;
  }
}

// The same for each tile that a persistent CTA claims, and then for the end.
template <int Rows, int Keys, class Params, class Publish>
EXT_DEVICE void schedule_own_tiles(const Params& params, Publish publish) {
  for (u32 index = blockIdx.x; index < params.scheduler.tiles;
       index = params.scheduler.claim_next()) {
    const QueryTile tile = params.scheduler.template locate<Rows>(index, params.sizes.heads);
    schedule_tile<Rows, Keys>(params.sizes, params.extras.limits(params.sizes, tile.batch),
                              params.blocks, tile, publish);
  }
  publish(Step{Step::kEnd});
}

}  // namespace ext
