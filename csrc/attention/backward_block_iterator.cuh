// The order of a backward pass's work.
//
// A pass keeps a tile of rows resident and streams blocks of columns past it. With KvStationary the
// rows are keys and the columns are the queries of every head that shares them; otherwise the rows
// are queries. One whole warp runs this; its results are alike in all lanes.
#pragma once

#include "attention/block_iterator.cuh"

namespace ext {

template <class Config>
struct alignas(16) BackwardStep {
  u32 flags;
  int row_start, column_start;
  int batch, head, kv_head;
  Sequence<Config> sequence;
};

// The steps of one tile, head by head and last to first. It is plain data, alike in all lanes.
template <class Config, int Rows, int Columns, bool KvStationary>
class BackwardBlockIterator {
 public:
  BackwardStep<Config> step;  // until the first `advance`, one that sees nothing

  EXT_DEVICE BackwardBlockIterator(const AttentionSizes& sizes, const Extras<Config>& extras,
                                   const typename Config::Scheduler& scheduler, u32 index) {
    const u32 group = sizes.heads_per_kv_head;
    const auto [tile, sequence] =
        scheduler.template locate<Rows, KvStationary>(index, sizes, extras);
    step.flags = Step::kBoundary | Step::kNewHead | Step::kEmpty;
    step.row_start = tile.q_start;
    step.column_start =
        KvStationary ? sequence.query_end(sizes) : sequence.keys_and_padding(sizes, 0).end;
    step.batch = tile.batch;
    step.head = head_ = KvStationary ? tile.head * group + sequence.head_split : tile.head;
    step.kv_head = KvStationary ? tile.head : tile.head / group;
    step.sequence = sequence;
  }

  // Moves `step` on, examining 32 blocks at a time. False, with `step` as it was, if none is left.
  template <class Source>
  EXT_DEVICE bool advance(const AttentionSizes& sizes, const Source& source) {
    const int start = step.row_start;
    const Sequence<Config> sequence = step.sequence;
    const int origin = KvStationary ? sequence.query_begin() : 0;  // of the blocks
    while (waiting_ == 0) {
      const KeyRange keys = keys_seen_by<Rows, Columns>(sizes, sequence, start);
      int first = keys.begin, end = keys.end;
      if (KvStationary) {
        first = sequence.first_seeing(start) - origin;
        end = sequence.end_seeing(sizes, start + Rows - 1) - origin;
        if (first < end) sequence.template keep_own_blocks<Columns>(first, end);
        if (start >= sequence.length || first >= end) end = 0;
      }
      if (top_ < 0) {
        top_ = (end + Columns - 1) / Columns;
      } else if ((top_ -= 32) <= first / Columns) {
        if (!KvStationary || !next_head(sizes)) return false;
        top_ = (end + Columns - 1) / Columns;
      }
      const int block = top_ - 1 - threadIdx.x % 32, column = origin + block * Columns;
      const BlockState state = block < first / Columns ? kMaskedOut
                               : KvStationary          ? source.at(step.batch, head_, column, start)
                                              : source.at(step.batch, head_, start, column);
      waiting_ = __ballot_sync(kAllLanes, state != kMaskedOut);
      partial_ = __ballot_sync(kAllLanes, state == kPartial);
    }
    const int lane = __ffs(waiting_) - 1, column = origin + (top_ - 1 - lane) * Columns;
    waiting_ &= waiting_ - 1;
    const int q = KvStationary ? column : start, kv = KvStationary ? start : column;
    constexpr int kQueries = KvStationary ? Columns : Rows, kKeys = KvStationary ? Rows : Columns;
    const bool is_first = step.flags & Step::kEmpty;
    const bool is_boundary =
        q + kQueries > sequence.query_end(sizes) || sequence.cuts(q, kQueries, kv, kKeys);
    step.flags = (is_boundary ? Step::kBoundary : 0) |
                 (partial_ >> lane & 1 ? Step::kNeedsMask : 0) |
                 (is_first || head_ != step.head ? Step::kNewHead : 0);
    step.column_start = column, step.head = head_;
    return true;
  }

 private:
  EXT_DEVICE bool next_head(const AttentionSizes& sizes) {
    head_ += step.sequence.head_splits;
    const int end = (step.kv_head + 1) * sizes.heads_per_kv_head;
    return Config::kSplit ? head_ < end : head_ != end;
  }

  int head_, top_ = -1;  // lane i examined block top_ - 1 - i
  u32 waiting_ = 0, partial_ = 0;
};

}  // namespace ext
