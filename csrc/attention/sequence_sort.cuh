// Fills an EntryTable from offsets or lengths on the device, with the costliest sequences first.
//
// Neither is trusted: an offset is clamped to the tokens, and raised to the largest before it. The
// tokens before the first offset and after the last form two spare sequences. So each token is in
// exactly one sequence, and every result gets written.
//
// One CTA makes a counting sort, with a thread for each sequence.
#pragma once

#include "attention/tile_table.cuh"
#include "common/scan.cuh"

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

template <class Config, class Entry>
struct SequenceSortParams {
  TokenCounts<typename Config::QueryCount> queries;  // offsets
  TokenCounts<typename Config::KeyCount> keys;       // offsets or, with kPaged, lengths
  int sequences;
  EntryTable<Entry> table;
};

// Entries of one sequence that cost alike. A higher class comes earlier in the table.
struct EntryRun {
  static constexpr int kClasses = 128;

  int entries, cost_class;

  // Four classes an octave.
  static EXT_DEVICE int logarithmic_class(int cost) {
    return (__float_as_int(cost + 1) - __float_as_int(1.f)) >> 21;
  }
};

template <class Config, class Entry>
class SequenceSort {
 public:
  using Params = SequenceSortParams<Config, Entry>;

  const FirstWarps warps;  // the others are not needed

  EXT_DEVICE SequenceSort(const Params& p)
      : warps{min(u32(p.sequences + 2 + 31), kThreads) / 32}, p_(p) {}

  EXT_DEVICE bool has_one_round() const { return p_.sequences + 2 <= kThreads; }

  // Every thread calls visit(entry, is_spare) equally often, with no tokens once it has run out.
  template <class Visit>
  EXT_DEVICE void for_each_sequence(Visit visit) {
    int largest_query = 0, largest_key = 0;
#pragma unroll 1
    for (int first = 0; first < p_.sequences + 2; first += kThreads) {
      const int slot = first + threadIdx.x;
      const bool is_spare = slot == 0 || slot > p_.sequences;
      if (!is_own_kept_) {
        const int query_end = p_.queries.offset(slot, p_.sequences);
        const int keys = !Config::kPaged ? p_.keys.offset(slot, p_.sequences)
                         : is_spare      ? 0
                                         : p_.keys.clamped(slot - 1);
        own_.queries = span_up_to(query_end, largest_query);
        own_.keys = Config::kPaged ? TokenSpan{0, keys} : span_up_to(keys, largest_key);
        own_.sequence = is_spare ? 0 : slot - 1;
        own_.first_in_workspace = (own_.queries.first / kQueryPadding + slot) * kQueryPadding;
      }
      visit(own_, is_spare);
    }
    is_own_kept_ = has_one_round();
  }

  // share_of(entry, is_spare) runs twice for each sequence. Its result has `runs`, an array of
  // EntryRuns, and `entry(i)`, which counts through them. finish(share) then runs once.
  template <class ShareOf, class Finish>
  EXT_DEVICE void fill_table(ShareOf share_of, Finish finish) {
    __shared__ int4 of_class[EntryRun::kClasses / 4];  // the count, and then the next place
    if (threadIdx.x < 32) of_class[threadIdx.x] = {};
#pragma unroll 1  // the time goes to fetching the code
    for (int is_writing = 0; is_writing < 2; ++is_writing) {
      warps.sync();
      for_each_sequence([&](const TileEntry& entry, bool is_spare) {
        Placed<decltype(share_of(entry, is_spare))> placed = {share_of(entry, is_spare)};
#pragma unroll
        for (int r = 0; r < placed.kRuns; ++r) {
          const auto [entries, cost_class] = placed.share.runs[r];
          if (entries > 0) placed.first[r] = atomicAdd(&of_class[0].x + cost_class, entries);
        }
        if (is_writing) finish(placed.share), write_entries(placed);
      });
      if (is_writing) break;
      warps.sync();
      if (threadIdx.x < 32) place_classes(of_class[31 - threadIdx.x]);
    }
  }

 private:
  static constexpr u32 kThreads = 1024;
  static constexpr int kFewEntries = 8;

  template <class Share>
  struct Placed {
    static constexpr int kRuns = sizeof(Share::runs) / sizeof(EntryRun);

    Share share;
    int first[kRuns];

    EXT_DEVICE int entries() const {
      int sum = 0;
#pragma unroll
      for (int r = 0; r < kRuns; ++r) sum += share.runs[r].entries;
      return sum;
    }

    EXT_DEVICE int place_of(int i) const {
      int place = 0;
#pragma unroll
      for (int r = 0; r < kRuns; i -= share.runs[r++].entries)
        if (i >= 0) place = first[r] + i;
      return place;
    }
  };

  // Turns each thread's offset into the span that ends there. `largest` is that of earlier rounds.
  EXT_DEVICE TokenSpan span_up_to(int offset, int& largest) const {
    const int first = warps.exclusive_scan(offset, largest, [](int a, int b) { return max(a, b); });
    return {first, max(offset - first, 0)};
  }

  // For one warp, whose first lane has the highest four classes.
  EXT_DEVICE void place_classes(int4& of_classes) const {
    const auto [lowest, low, high, highest] = of_classes;
    const int end =
        warp_inclusive_scan(lowest + low + high + highest, [](int a, int b) { return a + b; });
    of_classes = {end - lowest, end - lowest - low, end - lowest - low - high,
                  end - lowest - low - high - highest};
    if (threadIdx.x == 31) *p_.table.count = end;
  }

  // A thread writes its sequence's entries if they are few, and else its warp does.
  template <class Placed>
  EXT_DEVICE void write_entries(const Placed& own) const {
    const auto write = [&](const Placed& placed, int first, int step) {
#pragma unroll 1
      for (int i = first; i < placed.entries(); i += step)
        p_.table.entries[placed.place_of(i)] = placed.share.entry(i);
    };
    const bool has_few = own.entries() <= kFewEntries;
    if (has_few) write(own, 0, 1);
    for (u32 waiting = __ballot_sync(kAllLanes, !has_few); waiting; waiting &= waiting - 1)
      write(of_lane(own, __ffs(waiting) - 1), threadIdx.x % 32, 32);
  }

  template <class T>
  static EXT_DEVICE T of_lane(T value, int lane) {
    int words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (int& word : words) word = __shfl_sync(kAllLanes, word, lane);
    memcpy(&value, words, sizeof(T));
    return value;
  }

  const Params& p_;
  TileEntry own_ = {};
  bool is_own_kept_ = false;
};

}  // namespace ext
