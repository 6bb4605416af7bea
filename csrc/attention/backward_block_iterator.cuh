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

// The steps of one tile. It is plain data, alike in all lanes.
//
// The tiles that share queries should pass each at about the same time, or else Q, dO and dQ's
// accumulator leave L2 in between. So the order depends on the tile:
//
// - One that sees the last queries goes block by block, and within a block head by head. Tiles that
//   start together then keep in step, if they take the last block first.
// - In a section that outnumbers the CTAs, tiles start one after the other: under a causal mask,
//   each about when those before it reach its first block. So they take that first.
// - Any other, as under a window, lags its neighbour by a block or two. It goes head by head, so
//   that this takes the least time.
template <class Config, int Rows, int Columns, bool KvStationary>
class BackwardBlockIterator {
 public:
  BackwardStep<Config> step;  // until the first `advance`, one that sees nothing

  EXT_DEVICE BackwardBlockIterator(const AttentionSizes& sizes, const Extras<Config>& extras,
                                   const typename Config::Scheduler& scheduler, u32 index) {
    const u32 group = sizes.heads_per_kv_head;
    const auto [tile, sequence, section_tiles] =
        scheduler.template locate<Rows, KvStationary>(index, sizes, extras);
    step.flags = Step::kBoundary | Step::kNewHead | Step::kEmpty;
    if (KvStationary && index >= gridDim.x && section_tiles > gridDim.x)
      step.flags |= Step::kAscends;
    step.row_start = tile.q_start;
    step.column_start =
        KvStationary ? sequence.query_end(sizes) : sequence.keys_and_padding(sizes, 0).end;
    step.batch = tile.batch;
    step.head = KvStationary ? tile.head * group + sequence.head_split : tile.head;
    step.kv_head = KvStationary ? tile.head : tile.head / group;
    step.sequence = sequence;
  }

  // Moves `step` on, examining 32 candidates at a time. False, with `step` as it was, if none is
  // left.
  template <class Source>
  EXT_DEVICE bool advance(const AttentionSizes& sizes, const Source& source) {
    const int start = step.row_start;
    // For queries that is cheap, and spares the scheduler's few registers.
    if (examined_ == 0 || !KvStationary) find_candidates(sizes, source);
    while (waiting_ == 0) {
      const u32 count = blocks_ * heads(sizes);
      if (examined_ >= count) return false;
      const u32 i = examined_ + threadIdx.x % 32;
      const auto [column, head] = candidate(sizes, i);
      const BlockState state = i >= count     ? kMaskedOut
                               : KvStationary ? source.at(step.batch, head, column, start)
                                              : source.at(step.batch, head, start, column);
      waiting_ = __ballot_sync(kAllLanes, state != kMaskedOut);
      partial_ = __ballot_sync(kAllLanes, state == kPartial);
      examined_ += 32;
    }
    const int lane = __ffs(waiting_) - 1;
    waiting_ &= waiting_ - 1;
    const auto [column, head] = candidate(sizes, examined_ - 32 + lane);
    const int q = KvStationary ? column : start, kv = KvStationary ? start : column;
    constexpr int kQueries = KvStationary ? Columns : Rows, kKeys = KvStationary ? Rows : Columns;
    const bool is_first = step.flags & Step::kEmpty;
    const bool is_boundary =
        q + kQueries > step.sequence.query_end(sizes) || step.sequence.cuts(q, kQueries, kv, kKeys);
    step.flags = (step.flags & (Step::kAscends | Step::kByHeads)) |
                 (is_boundary ? Step::kBoundary : 0) |
                 (partial_ >> lane & 1 ? Step::kNeedsMask : 0) |
                 (is_first || head != step.head ? Step::kNewHead : 0);
    step.column_start = column, step.head = head;
    return true;
  }

 private:
  // The candidates are the blocks between the diagonals, each for every head of the tile.
  template <class Source>
  EXT_DEVICE void find_candidates(const AttentionSizes& sizes, const Source& source) {
    const Sequence<Config>& sequence = step.sequence;
    const int start = step.row_start;
    const int origin = KvStationary ? sequence.query_begin() : 0;  // of the blocks
    const KeyRange keys = keys_seen_by<Rows, Columns>(sizes, sequence, start);
    int first = keys.begin, end = keys.end;
    if (KvStationary) {
      first = sequence.first_seeing(start) - origin;
      end = sequence.end_seeing(sizes, start + Rows - 1) - origin;
      if (first < end) sequence.template keep_own_blocks<Columns>(first, end);
      if (start >= sequence.length || first >= end) end = 0;
    }
    const int lowest = first / Columns, highest = (end + Columns - 1) / Columns - 1;
    blocks_ = max(highest + 1 - lowest, 0);
    if (KvStationary && blocks_ > 0) {
      const bool sees_last =
          sequence.end_seeing(sizes, start + Rows - 1) == sequence.query_end(sizes) &&
          source.at(step.batch, step.head, origin + highest * Columns, start) != kMaskedOut;
      if (!sees_last) step.flags = (step.flags & ~Step::kAscends) | Step::kByHeads;
    }
    first_column_ = origin + (step.flags & Step::kAscends ? lowest : highest) * Columns;
  }

  EXT_DEVICE u32 heads(const AttentionSizes& sizes) const {
    const u32 others = sizes.heads_per_kv_head - 1 - step.sequence.head_split;
    return KvStationary ? others / step.sequence.head_splits + 1 : 1;
  }

  // Returns its first column and its head.
  EXT_DEVICE int2 candidate(const AttentionSizes& sizes, u32 i) const {
    if (!KvStationary) return {first_column_ - int(i) * Columns, step.head};
    const bool by_heads = step.flags & Step::kByHeads;
    const u32 inner = by_heads ? blocks_ : heads(sizes);
    const int block = by_heads ? i % inner : i / inner, within = by_heads ? i / inner : i % inner;
    const int first_head = step.kv_head * sizes.heads_per_kv_head + step.sequence.head_split;
    return {first_column_ + block * (step.flags & Step::kAscends ? Columns : -Columns),
            first_head + within * step.sequence.head_splits};
  }

  int first_column_;
  u32 blocks_;
  u32 examined_ = 0, waiting_ = 0, partial_ = 0;
};

// Calls publish(step) for every step of each tile that a persistent CTA claims.
template <class Config, int Rows, int Columns, class Params, class Publish>
EXT_DEVICE void schedule_backward_tiles(const Params& params, Publish publish) {
  const AttentionSizes& sizes = params.in.sizes;
  const u32 far = params.in.control->far_flag;
  for (u32 index = blockIdx.x; index < params.scheduler.count();
       index = claim_tile(params.scheduler.counter, params.scheduler.count())) {
    BackwardBlockIterator<Config, Rows, Columns, Config::kKvStationary> iterator(
        sizes, params.in.extras, params.scheduler, index);
    bool more = iterator.advance(sizes, params.blocks);
    u32 first = Step::kFirst;
    do {
      BackwardStep<Config> step = iterator.step;
      more = more && iterator.advance(sizes, params.blocks);
      step.flags |= far | first | (more ? 0 : Step::kLast);
      publish(step);
      first = 0;
    } while (more);
  }
}

}  // namespace ext
