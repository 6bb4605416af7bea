// Which blocks of keys a tile of queries sees.
// One whole warp runs this; its results are alike in all lanes.
#pragma once

#include "attention/split_scheduler.cuh"

namespace ext {

enum BlockState : u8 { kMaskedOut = 0, kPartial = 1, kFull = 2 };

struct KeyBlock {
  int kv_start;
  BlockState state;
};

// A source of blocks offers open<Keys>(tile, kv_end): a row with `count` candidates, at(i) each.
// Keys are taken last to first, so that scores that decay with distance find their maximum at once.
// A row that has kEveryBlock counts down to key 0, so a window needs only its first candidates.

template <BlockState Everywhere>
struct AllBlocks {
  template <int Keys>
  struct Row {
    static constexpr bool kEveryBlock = true;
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
    static constexpr bool kEveryBlock = true;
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
    static constexpr bool kEveryBlock = false;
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

// The keys that some query of a tile sees, from a whole block on.
struct KeyRange {
  int first_block, begin, end;
};

template <int Rows, int Keys, class Config>
EXT_DEVICE KeyRange keys_seen_by(const AttentionSizes& sizes, const Sequence<Config>& sequence,
                                 int q_start) {
  const int last = min(q_start + Rows, sequence.query_end(sizes)) - 1;
  int begin = sequence.begin_for(q_start), end = max(sequence.end_for(last), 0);
  sequence.template keep_own_blocks<Keys>(begin, end);
  const int first_block = u32(begin) / Keys;
  return {first_block, first_block * Keys, end};
}

// Yields the visible blocks of a row, examining 32 candidates at a time.
template <class Row>
class BlockIterator {
 public:
  EXT_DEVICE BlockIterator(const Row& row, KeyRange keys) : row_(row), keys_(keys) {}

  // The state is kMaskedOut when none is left.
  EXT_DEVICE KeyBlock next() {
    const int count = Row::kEveryBlock ? row_.count - keys_.first_block : row_.count;
    while (waiting_ == 0) {
      if (examined_ >= count) return {0, kMaskedOut};
      const int i = examined_ + threadIdx.x % 32;
      const KeyBlock block = i < count ? row_.at(i) : KeyBlock{0, kMaskedOut};
      const bool is_in_window = Row::kEveryBlock || u32(block.kv_start) >= u32(keys_.begin);
      waiting_ = __ballot_sync(
          kAllLanes, block.state != kMaskedOut && block.kv_start < keys_.end && is_in_window);
      candidate_ = block.kv_start | block.state;  // kv_start is a multiple of 16
      examined_ += 32;
    }
    const int packed = __shfl_sync(kAllLanes, candidate_, __ffs(waiting_) - 1);
    waiting_ &= waiting_ - 1;
    return {packed & ~3, BlockState(packed & 3)};
  }

 private:
  const Row row_;
  const KeyRange keys_;
  int examined_ = 0, candidate_ = 0;
  u32 waiting_ = 0;
};

// The flags of a step, the unit of work of an attention kernel.
struct Step {
  static constexpr u32 kFirst = 1;      // of its tile
  static constexpr u32 kLast = 2;       // of its tile
  static constexpr u32 kNeedsMask = 4;  // the mask_mod applies
  static constexpr u32 kBoundary = 8;   // it crosses a diagonal or the end of its sequence
  static constexpr u32 kEnd = 16;       // no work: this CTA has finished
  // In the backward only:
  static constexpr u32 kNewHead = 32;
  static constexpr u32 kEmpty = 64;                     // the only step of a tile that sees nothing
  static constexpr u32 kFar = 128;                      // some rows of the call have row_maxima
  static constexpr u32 kAscends = 256, kByHeads = 512;  // its tile's order
};

// One block of keys for one tile of queries.
template <class Config>
struct alignas(16) ForwardStep {
  u32 flags;
  int kv_start;
  QueryTile tile;
  Sequence<Config> sequence;
};

// Calls publish(step) for every step of one tile. A tile that sees nothing gets one step beyond the
// last key, so that its zeros are written like any other result. `blocks` may be made for
// taller tiles.
template <int Rows, int Keys, int BlockRows = Rows, class Config, class Blocks, class Publish>
EXT_DEVICE void schedule_tile(const AttentionSizes& sizes, const Sequence<Config>& sequence,
                              const Blocks& blocks, QueryTile tile, Publish publish) {
  const KeyRange keys = keys_seen_by<Rows, Keys>(sizes, sequence, tile.q_start);
  BlockIterator iterator(blocks.template open<BlockRows, Keys>(tile, keys.end), keys);
  KeyBlock block = iterator.next();
  if (block.state == kMaskedOut)
    block = {(sequence.keys_and_padding(sizes, 0).end + Keys - 1) / Keys * Keys, kFull};
  for (u32 flags = Step::kFirst; block.state != kMaskedOut; flags = 0) {
    const KeyBlock following = iterator.next();
    if (following.state == kMaskedOut) flags |= Step::kLast;
    if (block.state == kPartial) flags |= Step::kNeedsMask;
    if (sequence.cuts(tile.q_start, Rows, block.kv_start, Keys)) flags |= Step::kBoundary;
    publish(ForwardStep<Config>{flags, block.kv_start, tile, sequence});
    block = following;
  }
}

// The same for each tile that a persistent CTA claims, and then for the end.
template <int Rows, int Keys, class Config, int BlockRows = Rows, class Params, class Publish>
EXT_DEVICE void schedule_own_tiles(const Params& params, Publish publish) {
  const auto& scheduler = params.scheduler;
  for (u32 index = blockIdx.x; index < scheduler.count();
       index = claim_tile(scheduler.counter, scheduler.count())) {
    const auto located =
        scheduler.template locate<Rows, /*ByKeys=*/false>(index, params.sizes, params.extras);
    schedule_tile<Rows, Keys, BlockRows>(params.sizes, located.sequence, params.blocks,
                                         located.tile, publish);
  }
  publish(ForwardStep<Config>{Step::kEnd});
}

}  // namespace ext
