// One sequence of a dense, padded or packed call: its extent, where its rows are stored, and which
// keys each of its queries sees.
//
// Kernels work in positions, which are what mods see. Keys start at 0, and so do a dense call's
// queries. A packed sequence's last query is at its last key, so its first may be at any position,
// even a negative one.
#pragma once

#include "common/fragment.cuh"

namespace ext {

// A key is visible if kv < length and kv <= q + diagonal.
struct KeyLimits {
  int length, diagonal;

  EXT_DEVICE int end_for(int q) const { return min(length, q + diagonal + 1); }
};

// A packed call's lengths are those of its tensors, which have one batch entry.
struct AttentionSizes {
  int heads, heads_per_kv_head, q_len;
  KeyLimits keys;  // without kv_lengths
};

// With a window, a key is visible only if kv >= q + lower_diagonal too.
template <bool Present>
struct Window {
  int lower_diagonal;
};
template <>
struct Window<false> {};

template <bool Present>
struct Packing {
  int first_position;       // of its queries
  int q_origin, kv_origin;  // the tokens that are, or would be, at position 0
  int padded_origin;        // likewise, among the backward's padded queries
};
template <>
struct Packing<false> {};

// The share of a tile's work that split_scheduler.cuh hands out.
template <bool Present>
struct Split {
  u8 head_split, head_splits, block_split, block_splits;

  EXT_DEVICE int split() const { return block_split * head_splits + head_split; }

  // Of the columns from `begin` to `end`, in whole blocks.
  template <int Block>
  EXT_DEVICE void keep_own_blocks(int& begin, int& end) const {
    const int first = u32(begin) / Block, count = max((end + Block - 1) / Block - first, 0);
    begin = (first + u32(count) * block_split / block_splits) * Block;
    end = min(end, int(first + u32(count) * (block_split + 1) / block_splits) * Block);
  }
};
template <>
struct Split<false> {
  static constexpr int head_split = 0, head_splits = 1;

  EXT_DEVICE int split() const { return 0; }
  template <int Block>
  EXT_DEVICE void keep_own_blocks(int&, int&) const {}
};

// A sequence's rows in a tensor map, whose row is `row_shift` beyond the position. A packed tensor's
// map starts a whole tensor early, and `batch` moves its end to that of the sequence. So TMA gives
// zeros in place of the next sequence's rows.
struct MappedRows {
  int batch, row_shift;
};

template <class Config>
struct Sequence : KeyLimits,
                  Window<Config::kWindow>,
                  Packing<Config::kPacked>,
                  Split<Config::kSplit> {
  static constexpr bool kPacked = Config::kPacked;

  EXT_DEVICE int query_begin() const {
    if constexpr (kPacked) return this->first_position;
    return 0;
  }

  EXT_DEVICE int query_end(const AttentionSizes& sizes) const {
    return kPacked ? length : sizes.q_len;
  }

  // The first key that a query sees.
  EXT_DEVICE int begin_for(int q) const {
    if constexpr (Config::kWindow) return max(q + this->lower_diagonal, 0);
    return 0;
  }

  // The first query that sees a key, and the end of those that do.
  EXT_DEVICE int first_seeing(int kv) const { return max(kv - diagonal, query_begin()); }
  EXT_DEVICE int end_seeing(const AttentionSizes& sizes, int kv) const {
    if constexpr (Config::kWindow) return min(query_end(sizes), kv - this->lower_diagonal + 1);
    return query_end(sizes);
  }

  // Whether a length, the diagonal or the window hides any key of a block from any query.
  EXT_DEVICE bool cuts(int q_start, int queries, int kv_start, int keys) const {
    return kv_start + keys > end_for(q_start) ||
           (Config::kWindow && kv_start < begin_for(q_start + queries - 1));
  }

  // A packed tensor's batch stride is that of its rows, so `batch` moves it to the sequence.
  EXT_DEVICE StoredRows queries(const AttentionSizes& sizes, int batch) const {
    if constexpr (kPacked) batch = this->q_origin;
    return {batch, query_end(sizes), this->split()};
  }

  EXT_DEVICE StoredRows keys(int batch) const {
    if constexpr (kPacked) batch = this->kv_origin;
    return {batch, length, this->split()};
  }

  EXT_DEVICE StoredRows keys_and_padding(const AttentionSizes& sizes, int batch) const {
    return kPacked ? keys(batch) : StoredRows{batch, sizes.keys.length, this->split()};
  }

  EXT_DEVICE MappedRows mapped_queries(const AttentionSizes& sizes, int batch) const {
    if constexpr (kPacked) return {this->q_origin + length, sizes.q_len - length};
    return {batch, 0};
  }

  EXT_DEVICE MappedRows mapped_keys(const AttentionSizes& sizes, int batch) const {
    if constexpr (kPacked) return {this->kv_origin + length, sizes.keys.length - length};
    return {batch, 0};
  }
};

}  // namespace ext
