// The order of a backward pass's work.
//
// A pass keeps a tile of rows resident and streams blocks of columns past it. With KvStationary the
// rows are keys and the columns are the queries of every head that shares them; otherwise the rows
// are queries. One whole warp runs this; its results are alike in all lanes.
#pragma once

#include "attention/block_iterator.cuh"

namespace ext {

struct alignas(16) BackwardStep {
  static constexpr u32 kNewHead = 32;  // the other flags are Step's
  static constexpr u32 kEmpty = 64;    // the only step of a tile that sees nothing
  static constexpr u32 kFar = 128;     // some rows of the call have row_maxima

  u32 flags;
  int row_start, column_start;
  int batch, head, kv_head;
  KeyLimits limits;
};

// The steps of one tile, head by head and last to first. It is plain data, alike in all lanes.
template <int Rows, int Columns, bool KvStationary>
class BackwardBlockIterator {
 public:
  BackwardStep step;  // until the first `advance`, one that sees nothing

  template <class Config>
  EXT_DEVICE BackwardBlockIterator(const AttentionSizes& sizes, const Extras<Config>& extras,
                                   const TileScheduler& scheduler, u32 index) {
    const u32 group = sizes.heads_per_kv_head;
    const auto [batch, head, start] =
        scheduler.locate<Rows>(index, KvStationary ? sizes.heads / group : sizes.heads);
    step.flags = Step::kBoundary | BackwardStep::kNewHead | BackwardStep::kEmpty;
    // Under a causal mask the first keys have the most work, as the last queries do.
    step.row_start = KvStationary ? (scheduler.q_tiles - 1) * Rows - start : start;
    step.column_start = KvStationary ? sizes.q_len : sizes.keys.length;
    step.batch = batch;
    step.head = head_ = KvStationary ? head * group : head;
    step.kv_head = KvStationary ? head : head / group;
    step.limits = extras.limits(sizes, batch);
  }

  // Moves `step` on, examining 32 blocks at a time. False, with `step` as it was, if none is left.
  template <class Source>
  EXT_DEVICE bool advance(const AttentionSizes& sizes, const Source& source) {
    const int start = step.row_start;
    const KeyLimits limits = step.limits;
    while (waiting_ == 0) {
      int first = 0, end = max(limits.end_for(min(start + Rows, sizes.q_len) - 1), 0);
      if (KvStationary) {
        first = max(start - limits.diagonal, 0);
        end = start < limits.length && first < sizes.q_len ? sizes.q_len : 0;
      }
      if (top_ < 0) {
        top_ = (end + Columns - 1) / Columns;
      } else if ((top_ -= 32) <= first / Columns) {
        if (!KvStationary || ++head_ == (step.kv_head + 1) * sizes.heads_per_kv_head) return false;
        top_ = (end + Columns - 1) / Columns;
      }
      const int block = top_ - 1 - threadIdx.x % 32, column = block * Columns;
      const BlockState state = block < first / Columns ? kMaskedOut
                               : KvStationary          ? source.at(step.batch, head_, column, start)
                                              : source.at(step.batch, head_, start, column);
      waiting_ = __ballot_sync(kAllLanes, state != kMaskedOut);
      partial_ = __ballot_sync(kAllLanes, state == kPartial);
    }
    const int lane = __ffs(waiting_) - 1, column = (top_ - 1 - lane) * Columns;
    waiting_ &= waiting_ - 1;
    const int q = KvStationary ? column : start, kv = KvStationary ? start : column;
    const bool is_first = step.flags & BackwardStep::kEmpty;
    const bool is_boundary = q + (KvStationary ? Columns : Rows) > sizes.q_len ||
                             kv + (KvStationary ? Rows : Columns) > limits.end_for(q);
    step.flags = (is_boundary ? Step::kBoundary : 0) |
                 (partial_ >> lane & 1 ? Step::kNeedsMask : 0) |
                 (is_first || head_ != step.head ? BackwardStep::kNewHead : 0);
    step.column_start = column, step.head = head_;
    return true;
  }

 private:
  int head_, top_ = -1;  // lane i examined block top_ - 1 - i
  u32 waiting_ = 0, partial_ = 0;
};

}  // namespace ext
