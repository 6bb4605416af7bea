// Lists the SplitTiles of paged decoding, and cuts the sequences' keys so that all CTAs end together.
//
// The sequences' work is laid end to end, and cut wherever a share ends (McNaughton's rule). All
// tiles of a sequence are cut alike, so a share goes to as many CTAs as a sequence has tiles. The
// CTAs then claim the splits, longest first, which fits the two sides of each cut together again.
// Each CTA gets several shorter splits instead where the tiles would divide the CTAs badly, or where
// memory bounds a long share: some SMs then get two fifths more bandwidth than others.
//
// The splits beyond each tile's first are at most four for each CTA, which bounds the table and the
// workspace.
#pragma once

#include "attention/sequence_sort.cuh"
#include "attention/split_tile.cuh"

namespace ext {

template <class Config>
struct MakeSplitTable {
  using Sort = SequenceSort<Config, SplitEntry>;

  static constexpr bool kIsMemoryBound = Config::kTileRows <= 16;
  static constexpr int kMostWaves = kIsMemoryBound ? 4 : 3;    // a tall split costs more
  static constexpr int kStartBlocks = kIsMemoryBound ? 1 : 2;  // what a split's start costs
  static constexpr int kLeastBlocks = 4;  // fewer would not repay that, and the combining

  struct Params {
    typename Sort::Params sort;
    int group, kv_heads, ctas;
    int most_queries;        // longer sequences are left to another kernel
    int window, top_k;       // a tile sees no more keys than one of these, beyond its own
    int evict_first_blocks;  // up to which a batch's keys are the first to leave L2
    // If not zero, a sequence's splits depend on it alone, and only one of so few queries has any.
    int invariant_splits, invariant_queries, invariant_least_keys;
  };

  // The blocks in a sequence's first split, and in each later one but the last.
  struct Cuts {
    int first, later;
  };

  struct Share {
    TileEntry sequence;
    Cuts cuts;
    int tiles, splits, evict_first;
    EntryRun runs[3];  // of the first split, the middle ones and the last

    EXT_DEVICE SplitEntry entry(int i) const {
      const int split = u32(i) / tiles, end = cuts.first + split * cuts.later;
      SplitEntry entry = {sequence, u16(split), u16(splits), split ? end - cuts.later : 0,
                          end,      evict_first};
      entry.ordinal = i - split * tiles;
      return entry;
    }
  };

  static EXT_DEVICE int tiles_of(const Params& p, const TileEntry& entry) {
    const int tokens = entry.queries.length;
    return tokens > p.most_queries ? 0 : count_row_tiles<Config>(tokens, p.group);
  }

  static EXT_DEVICE int blocks_of(const Params& p, const TileEntry& entry) {
    const u32 keys =
        Config::kTopK ? p.top_k : min(entry.keys.length, p.window + entry.queries.length);
    return (keys + Config::kBlockKeys - 1) / Config::kBlockKeys;
  }

  // Divides the work of the whole batch, which is counted in blocks of one tile.
  class Division {
   public:
    bool is_small;

    EXT_DEVICE Division(const Params& p, Sort& sort) {
      float work = 0;
      int most_tiles = 1;
      sort.for_each_sequence([&](const TileEntry& entry, bool) {
        const int tiles = tiles_of(p, entry) * p.kv_heads;
        const float own = float(tiles) * (blocks_of(p, entry) + kStartBlocks);
        earlier_work_ =
            sort.warps.exclusive_scan(own, work, [](float a, float b) { return a + b; });
        sort.warps.exclusive_scan(tiles, most_tiles, [](int a, int b) { return max(a, b); });
      });
      // Each wave costs a start and shortens the uneven end, so the best count grows as a root.
      const float for_an_even_end = kIsMemoryBound ? sqrtf(work / p.ctas / 8) : 1;
      const int least_waves = fminf(fmaxf(for_an_even_end, 1), kMostWaves);
      const auto [waves, splits] = choose_waves(p.ctas, most_tiles, least_waves);
      is_small = work <= p.evict_first_blocks;
      const float share = fminf(work / splits, 1 << 26);
      split_blocks_ = max(int(ceilf(share)), kLeastBlocks);
      if (waves == 1 && share > kLeastBlocks && sort.has_one_round()) period_ = share * most_tiles;
    }

    // `tiles` counts those of all heads.
    EXT_DEVICE Cuts cuts(int tiles, int blocks) const {
      const float to_end = period_ * (1 + floorf(earlier_work_ / period_)) - earlier_work_;
      const int cut = ceilf(fminf(to_end / tiles, 1 << 30)) - kStartBlocks;
      // A sliver costs more than the imbalance that it removes, as does cutting a short sequence.
      const int sliver = split_blocks_ / 32, first = u32(cut) % split_blocks_;
      const bool is_worthwhile = period_ > 0 && blocks >= max(split_blocks_ / 8, kLeastBlocks) &&
                                 cut > 0 && cut < blocks - sliver && first > sliver;
      return {is_worthwhile ? first : split_blocks_, split_blocks_};
    }

    EXT_DEVICE int cost_class(int blocks) const {
      return fminf(blocks * (float(EntryRun::kClasses) / split_blocks_), EntryRun::kClasses - 1);
    }

   private:
    struct Waves {
      int count, splits;
    };

    // Takes the fewest that whole sequences' tiles fill well. Many tiles even each other out.
    static EXT_DEVICE Waves choose_waves(u32 ctas, u32 tiles, int least) {
      Waves best = {2, 0};
#pragma unroll 1
      for (int waves = least; waves <= kMostWaves && 10 * best.splits < 9 * best.count * ctas;
           ++waves) {
        const int splits = waves * ctas / tiles * tiles;
        if (splits * best.count > best.splits * waves) best = {waves, splits};
      }
      return best.splits ? best : Waves{2, int(2 * ctas)};
    }

    int split_blocks_;
    float period_ = 0;    // the work from one share's end to the next; zero for no such cuts
    float earlier_work_;  // than this thread's sequence
  };

  static EXT_DEVICE Cuts invariant_cuts(const Params& p, const TileEntry& entry, u32 blocks) {
    const u32 splits = entry.queries.length <= p.invariant_queries ? p.invariant_splits : 1;
    const int each =
        max((blocks + splits - 1) / splits, p.invariant_least_keys / Config::kBlockKeys);
    return {each, each};
  }

  static EXT_DEVICE void run(const Params& p) {
    __shared__ int workspace_rows;
    Sort sort(p.sort);
    if (!sort.warps.has_this_one()) return;
    if (threadIdx.x == 0) workspace_rows = 0;
    const Division division(p, sort);
    const auto share_of = [&](const TileEntry& entry, bool) {
      const int tiles = tiles_of(p, entry), blocks = blocks_of(p, entry);
      const Cuts cuts = p.invariant_splits ? invariant_cuts(p, entry, blocks)
                                           : division.cuts(tiles * p.kv_heads, blocks);
      const int first = min(cuts.first, blocks), rest = blocks - first;
      const int middle = u32(max(rest - 1, 0)) / cuts.later, has_last = rest > 0;
      const auto run = [&](int splits, int blocks) {
        return EntryRun{tiles * splits, p.invariant_splits ? EntryRun::logarithmic_class(blocks)
                                                           : division.cost_class(blocks)};
      };
      return Share{
          entry,
          cuts,
          tiles,
          1 + middle + has_last,
          division.is_small && tiles == 1,
          {run(1, first), run(middle, cuts.later), run(has_last, rest - middle * cuts.later)}};
    };
    sort.fill_table(share_of, [&](Share& share) {
      if (share.splits == 1 || share.tiles == 0) return;
      const int rows = share.sequence.queries.length * p.group * p.kv_heads * share.splits;
      share.sequence.first_in_workspace = atomicAdd(&workspace_rows, rows);
    });
  }
};

}  // namespace ext
