// The work of attention_wide_forward.cuh over a paged cache: SplitTiles from a table.
#pragma once

#include "attention/paged_keys.cuh"
#include "sm80/paged_tile.cuh"
#include "sm90/wide_heads.cuh"

namespace ext::sm90::wide {

template <class Config>
struct PagedWork {
  using Params = PagedSplitParams<Config>;

  static constexpr int kKeys = Config::kBlockKeys;
  static_assert(Config::kTileRows == kRows && kKeys == 64);

  struct Content {
    SplitTile<Config> tile;
    KeyList<Config> list;
    int first_place;
    int keys[Config::kTopK ? kKeys : 1];

    EXT_DEVICE int key_at(int place) const {
      return Config::kTopK ? keys[place - first_place] : place;
    }
  };

  static EXT_DEVICE bool has_tile_for_cta(const Params& p) {
    return blockIdx.x < count_split_tiles(p.table, p.results.sizes);
  }

  // A split that has no keys gets one step beyond them, so that its zeros are written.
  static EXT_DEVICE void schedule(const Params& p, StepQueue<Content>& steps) {
    const u32 count = count_split_tiles(p.table, p.results.sizes);
    u32 n = 0;
    for (u32 index = blockIdx.x; index < count; index = claim_tile(p.counter, count)) {
      const SplitTile<Config> tile(p.table, p.results.sizes, index);
      const KeyList<Config> list(p, tile);
      const int position = tile.position(0);
      int place = list.first_place;
      for (u32 flags = Step::kFirst; !(flags & Step::kLast); place += kKeys) {
        const int own = 2 * (threadIdx.x % 32);
        const int keys[2] = {list.key_at(p, place + own), list.key_at(p, place + own + 1)};
        const bool is_cut =
            Config::kTopK
                ? __any_sync(kAllLanes, min(keys[0], keys[1]) < max(list.begin, 0))
                : list.sequence.cuts(position, list.last_position + 1 - position, place, kKeys);
        if (list.end_place - place <= kKeys) flags |= Step::kLast;
        steps.publish(n++, flags | (is_cut ? Step::kBoundary : 0), [&](Content& step) {
          if (elect_one()) step.tile = tile, step.list = list, step.first_place = place;
          if constexpr (Config::kTopK) step.keys[own] = keys[0], step.keys[own + 1] = keys[1];
        });
        flags &= ~Step::kFirst;
      }
    }
    steps.publish(n, Step::kEnd, [](Content&) {});
  }

  static EXT_DEVICE QueryRow query(const Params& p, const Content& step, int row) {
    return {p.q.row(0, step.tile.head(row), step.tile.token(row)), row < step.tile.rows};
  }

  class Keys {
    using Gather = sm80::RowGather<kKeys, kLoaderThreads>;

   public:
    EXT_DEVICE Keys(const Params& p, const Content& step)
        : head_(step.tile.kv_head),
          slot_(p.pages.find(step.list.batch,
                             step.key_at(step.first_place + Gather::row_to_look_up()),
                             step.list.begin, step.list.end)) {}

    template <class Tile>
    EXT_DEVICE void load(Tile& tile, const RowInput& cache) const {
      Gather::load(tile, cache, head_, slot_);
    }

   private:
    const int head_;
    const CacheSlot slot_;
  };

  // What a thread of the scorer keeps for its two rows.
  class Rows {
   public:
    EXT_DEVICE void start(const Params& p, const Content& step) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int row = first_row() + 8 * r;
        rows_[r].start(p.mod_args, step.list.batch, step.tile.head(row), step.tile.position(row));
      }
    }

    EXT_DEVICE void fetch(const Params&, const Content&) {}
    EXT_DEVICE void drop(const Params&, const Content&, Operand<kKeys>&) const {}

    EXT_DEVICE void modify(const Params& p, const Content& step, u32 flags,
                           Fragment<kKeys>& scores) {
      if (!Config::ScoreMod::kActive && !Config::MaskMod::kActive && !(flags & Step::kBoundary))
        return;
      const KeyList<Config> list = step.list;  // in registers, it takes no branch for each score
      const auto key_of = [&](int place) { return step.key_at(place); };
      list.modify(p, rows_, step.first_place, key_of, scores);
    }

   private:
    sm80::DecodeRow<Config> rows_[2];
  };

  // Returns the factors for the results.
  static EXT_DEVICE RowPair store_totals(const Params& p, const Content& step, RowTotals totals) {
    const SplitTile<Config>& tile = step.tile;
    const SplitResults<Config>& results = p.results;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row() + 8 * r;
      const bool stores = row < tile.rows && thread_index() % 4 == 0;
      if (tile.entry.splits == 1) {
        results.extras.finish_row(results.sizes, 0, tile.head(row), totals.inverse_sum.of[r],
                                  totals.lse.of[r], totals.row_max.of[r]);
        const i64 at = i64(tile.head(row)) * results.sizes.q_len + tile.token(row);
        if (stores && results.output.lse) results.output.lse[at] = totals.lse.of[r];
      } else if (stores) {
        results.stats[tile.own_split(row)] = {totals.row_max.of[r], totals.sum.of[r]};
      }
    }
    return totals.inverse_sum;
  }

  template <class Range>
  static EXT_DEVICE void store(const Params& p, const Content& step, Fragment<Range::kColumns>& acc,
                               RowPair factors) {
    constexpr int kVDim = Config::kVDim;
    const SplitTile<Config>& tile = step.tile;
    const int row = first_row();
    if (tile.entry.splits > 1) {
      float* values = p.results.values + tile.first_split(0) * kVDim;
      const RowOutput splits = {reinterpret_cast<u16*>(values), 0, 0, tile.entry.splits * kVDim};
      store_split_rows</*Adds=*/false, Range::kDim, kVDim>(splits, {0, tile.rows, tile.entry.split},
                                                           0, row, acc, factors, Range::kFirst);
      return;
    }
    // A tile's rows have no one stride, but the thread's two do.
    static_assert(kVDim % 8 == 0);
    const auto target = [&](int row) {
      return p.results.output.out.row(0, tile.head(row), tile.token(row));
    };
    const RowOutput own = {target(row) + Range::kFirst, 0, 0, (target(row + 8) - target(row)) / 8};
    store_rows<typename Config::Element, Range::kDim, kVDim>(own, {0, tile.rows - row}, 0, 0, acc,
                                                             factors);
  }
};

}  // namespace ext::sm90::wide
