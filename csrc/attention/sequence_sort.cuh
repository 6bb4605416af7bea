// Fills a TileTable from offsets or lengths on the device, with the costliest sequences first.
//
// Neither is trusted: an offset is clamped to the tokens, and raised to the largest before it. The
// tokens before the first offset and after the last form two spare sequences. So each token is in
// exactly one sequence, and every result gets written.
//
// One CTA makes a counting sort, in four classes an octave.
#pragma once

#include "attention/tile_table.cuh"

namespace ext {

template <class Integer>
struct TokenCounts {
  const Integer* data;
  i64 stride;
  int most;

  EXT_DEVICE int clamped(int index) const {
    return min(max(i64(data[index * stride]), 0ll), i64(most));
  }

  // Without data, each sequence has one token.
  EXT_DEVICE int offset(int index, int sequences) const {
    return index > sequences ? most : data ? clamped(index) : index;
  }
};

// What a sequence adds to the table.
struct SequenceShare {
  int entries, cost;  // of each entry
};

template <class Config>
struct SequenceSort {
  static constexpr int kThreads = 1024, kClasses = 128;

  TokenCounts<typename Config::QueryCount> queries;  // offsets
  TokenCounts<typename Config::KeyCount> keys;       // offsets or, with kPaged, lengths
  int sequences;
  TileTable table;

  // Every thread calls visit(entry, is_spare) equally often, with no tokens once it has run out.
  template <class Visit>
  EXT_DEVICE void for_each_sequence(Visit visit) const {
    int largest_query = 0, largest_key = 0;
#pragma unroll 1
    for (int first = 0; first < sequences + 2; first += kThreads) {
      const int slot = first + threadIdx.x;
      const bool is_spare = slot == 0 || slot > sequences;
      TileEntry entry = {span_up_to(queries.offset(slot, sequences), largest_query)};
      if constexpr (Config::kPaged) {
        entry.keys.length = is_spare ? 0 : keys.clamped(slot - 1);
      } else {
        entry.keys = span_up_to(keys.offset(slot, sequences), largest_key);
      }
      entry.sequence = is_spare ? 0 : slot - 1;
      entry.first_in_workspace = (entry.queries.first / kQueryPadding + slot) * kQueryPadding;
      visit(entry, is_spare);
    }
  }

  // share_of(entry, is_spare) may edit the entry, and runs twice. finish(entry) runs once for each
  // sequence that has a share.
  template <class ShareOf, class Finish>
  EXT_DEVICE void fill_table(ShareOf share_of, Finish finish) const {
    __shared__ int entries_of_class[kClasses], next_of_class[kClasses];
    if (threadIdx.x < kClasses) entries_of_class[threadIdx.x] = 0;
    for_each_sequence([&](TileEntry entry, bool is_spare) {
      const auto [entries, cost] = share_of(entry, is_spare);
      if (entries > 0) atomicAdd(entries_of_class + class_of(cost), entries);
    });
    __syncthreads();
    if (threadIdx.x < kClasses) {
      int costlier = 0;
#pragma unroll 16
      for (int other = 0; other < kClasses; ++other)
        costlier += other > threadIdx.x ? entries_of_class[other] : 0;
      next_of_class[threadIdx.x] = costlier;
      if (threadIdx.x == 0) *table.count = costlier + entries_of_class[0];
    }
    for_each_sequence([&](TileEntry entry, bool is_spare) {
      const auto [entries, cost] = share_of(entry, is_spare);
      int first = 0;
      if (entries > 0) first = atomicAdd(next_of_class + class_of(cost), entries), finish(entry);
      write_entries(entry, first, entries);
    });
  }

 private:
  static EXT_DEVICE int class_of(int cost) {
    return (__float_as_int(cost + 1) - __float_as_int(1.f)) >> 21;
  }

  // Turns each thread's offset into the span that ends there. `largest` is that of earlier rounds.
  static EXT_DEVICE TokenSpan span_up_to(int offset, int& largest) {
    __shared__ int by_warp[kThreads / 32];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      offset = max(offset, __shfl_up_sync(kAllLanes, offset, distance));
    if (lane == 31) by_warp[warp] = offset;
    __syncthreads();
    const int of_warp = max(by_warp[lane], largest);
    __syncthreads();
    const int before_warp = __reduce_max_sync(kAllLanes, lane < warp ? of_warp : largest);
    largest = __reduce_max_sync(kAllLanes, of_warp);
    const int end = max(offset, before_warp), previous = __shfl_up_sync(kAllLanes, end, 1);
    const int first = lane == 0 ? before_warp : previous;
    return {first, end - first};
  }

  // The warp writes the entries of each lane's sequence.
  EXT_DEVICE void write_entries(const TileEntry& own, int own_first, int own_count) const {
    for (u32 waiting = __ballot_sync(kAllLanes, own_count > 0); waiting; waiting &= waiting - 1) {
      const auto of_lane = [&](int x) { return __shfl_sync(kAllLanes, x, __ffs(waiting) - 1); };
      TileEntry entry = {{of_lane(own.queries.first), of_lane(own.queries.length)},
                         {of_lane(own.keys.first), of_lane(own.keys.length)},
                         of_lane(own.sequence),
                         of_lane(own.first_in_workspace),
                         of_lane(own.splits)};
      const int first = of_lane(own_first), count = of_lane(own_count);
      for (entry.ordinal = threadIdx.x % 32; entry.ordinal < count; entry.ordinal += 32)
        table.entries[first + entry.ordinal] = entry;
      __syncwarp();
    }
  }
};

}  // namespace ext
