// Loads blocks of keys from a paged cache with TMA, in boxes that each lie within a page.
// The scheduler warp looks the pages up, and the producer reads them here.
#pragma once

#include "attention/block_iterator.cuh"
#include "attention/page_table.cuh"
#include "sm90/tile.cuh"

namespace ext::sm90 {

// `BoxRows` divides the pages, and is a multiple of the swizzle's eight rows.
template <int Keys, int BoxRows>
struct PagedBlock {
  static constexpr int kBoxes = Keys / BoxRows;
  static_assert(BoxRows % 8 == 0 && Keys % BoxRows == 0 && kBoxes <= 32);

  CacheSlot slots[kBoxes];     // TMA gives zeros for kNoPage
  int first_valid, end_valid;  // the rows that the sequence's queries can see

  // Run by one whole warp.
  template <class Pages, class Config>
  EXT_DEVICE void fill(const Pages& pages, const ForwardStep<Config>& step) {
    const Sequence<Config>& sequence = step.sequence;
    const int begin = sequence.begin_for(sequence.query_begin()), box = threadIdx.x % 32;
    if (box < kBoxes) {
      slots[box] = pages.find(step.tile.batch, step.kv_start + box * BoxRows,
                              begin / BoxRows * BoxRows, sequence.length);
    }
    if (box == 0) first_valid = begin - step.kv_start, end_valid = sequence.length - step.kv_start;
  }

  template <int Columns>
  EXT_DEVICE void load(Tile<Keys, Columns>& tile, const TensorMap& map, Barrier& done,
                       int head) const {
    done.arrive_expecting(sizeof(tile));
    CacheSlot next = slots[0];
#pragma unroll 1
    for (int box = 0; box < kBoxes; ++box) {
      const auto [page, row] = next;
      if (box + 1 < kBoxes) next = slots[box + 1];  // its latency would otherwise add to each box's
#pragma unroll
      for (int atom = 0; atom < tile.kAtoms; ++atom)
        tma_load(tile.address(atom, box * BoxRows), map, done, 64 * atom, row, head, page);
    }
  }

  // For values, which are multiplied by zero where they are hidden, and so must be finite.
  template <int Columns>
  EXT_DEVICE void load_finite(Tile<Keys, Columns>& tile, const TensorMap& map, Barrier& done,
                              int head, ZeroFill& zero_fill) const {
    const auto cuts_a_box = [](int row) { return row > 0 && row < Keys && row % BoxRows != 0; };
    if (!cuts_a_box(first_valid) && !cuts_a_box(end_valid)) return load(tile, map, done, head);
    load(tile, map, zero_fill.landed(), head);
    zero_fill.keep_rows(tile, done, min(max(first_valid, 0), Keys), min(max(end_valid, 0), Keys));
  }
};

}  // namespace ext::sm90
