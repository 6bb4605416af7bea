// Lists the tiles of a packed batch, with the sequences whose tiles take longest first.
//
// The offsets are not trusted: each is clamped to the tokens, and raised to the largest before it.
// The tokens before the first offset and after the last form two more sequences, which see nothing
// and which nothing sees. So each token is in exactly one tile, and every result gets written.
//
// One CTA makes a counting sort by the length that a tile streams, in four classes an octave.
#pragma once

#include "attention/tile_table.cuh"

namespace ext {

template <class Offset>
struct PackedOffsets {
  const Offset* data;  // [sequences + 1]
  i64 stride;
  int tokens;

  EXT_DEVICE int clamped(int index, int sequences) const {
    return index > sequences ? tokens : min(max(i64(data[index * stride]), 0ll), i64(tokens));
  }
};

template <class Config>
struct MakeTileTable {
  static constexpr int kThreads = 1024, kClasses = 128;

  struct Params {
    PackedOffsets<typename Config::QueryOffset> queries;
    PackedOffsets<typename Config::KeyOffset> keys;
    TileTable table;
    int sequences, tile_rows, by_keys;
  };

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

  // Every thread calls visit(entry, tiles, class) equally often, with no tiles once it has run out.
  template <class Visit>
  static EXT_DEVICE void for_each_sequence(const Params& p, Visit visit) {
    int largest_query = 0, largest_key = 0;
    for (int first = 0; first < p.sequences + 2; first += kThreads) {
      const int slot = first + threadIdx.x;
      const int q_offset = p.queries.clamped(slot, p.sequences);
      const int kv_offset = p.keys.clamped(slot, p.sequences);
      TileEntry entry = {span_up_to(q_offset, largest_query), span_up_to(kv_offset, largest_key)};
      const bool is_spare = slot == 0 || slot > p.sequences;
      if (is_spare && p.by_keys) entry.queries.length = 0;
      if (is_spare && !p.by_keys) entry.keys.length = 0;
      entry.sequence = is_spare ? 0 : slot - 1;
      entry.first_padded = (entry.queries.first / kQueryPadding + slot) * kQueryPadding;
      const int resident = p.by_keys ? entry.keys.length : entry.queries.length;
      const int streamed = p.by_keys ? entry.queries.length : entry.keys.length;
      const int length_class = (__float_as_int(streamed + 1) - __float_as_int(1.f)) >> 21;
      visit(entry, (resident + p.tile_rows - 1) / p.tile_rows, length_class);
    }
  }

  // The warp writes the entries of each lane's sequence.
  static EXT_DEVICE void write_entries(TileEntry* entries, const TileEntry& own, int own_first,
                                       int own_tiles) {
    for (u32 waiting = __ballot_sync(kAllLanes, own_tiles > 0); waiting; waiting &= waiting - 1) {
      const auto of_lane = [&](int x) { return __shfl_sync(kAllLanes, x, __ffs(waiting) - 1); };
      TileEntry entry = {{of_lane(own.queries.first), of_lane(own.queries.length)},
                         {of_lane(own.keys.first), of_lane(own.keys.length)},
                         of_lane(own.sequence),
                         of_lane(own.first_padded)};
      const int first = of_lane(own_first), tiles = of_lane(own_tiles);
      for (entry.ordinal = threadIdx.x % 32; entry.ordinal < tiles; entry.ordinal += 32)
        entries[first + entry.ordinal] = entry;
      __syncwarp();
    }
  }

  static EXT_DEVICE void run(const Params& p) {
    __shared__ int tiles_of_class[kClasses], next_of_class[kClasses];
    if (threadIdx.x < kClasses) tiles_of_class[threadIdx.x] = 0;
    for_each_sequence(p, [&](const TileEntry&, int tiles, int length_class) {
      if (tiles > 0) atomicAdd(tiles_of_class + length_class, tiles);
    });
    __syncthreads();
    if (threadIdx.x < kClasses) {
      int longer = 0;
#pragma unroll 16
      for (int other = 0; other < kClasses; ++other)
        longer += other > threadIdx.x ? tiles_of_class[other] : 0;
      next_of_class[threadIdx.x] = longer;
      if (threadIdx.x == 0) *p.table.count = longer + tiles_of_class[0];
    }
    for_each_sequence(p, [&](const TileEntry& entry, int tiles, int length_class) {
      const int first = tiles > 0 ? atomicAdd(next_of_class + length_class, tiles) : 0;
      write_entries(p.table.entries, entry, first, tiles);
    });
  }
};

}  // namespace ext
