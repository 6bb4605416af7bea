// Lists the tiles of a packed batch, or of a paged call's prefills.
#pragma once

#include "attention/sequence_sort.cuh"

namespace ext {

template <class Config>
struct MakeTileTable {
  using Sort = SequenceSort<Config, TileEntry>;

  struct Params {
    typename Sort::Params sort;
    int tile_rows, by_keys;
    int least_rows;  // shorter sequences are left to another kernel
  };

  struct Share {
    TileEntry sequence;
    EntryRun runs[1];

    EXT_DEVICE TileEntry entry(int i) const {
      TileEntry tile = sequence;
      tile.ordinal = i;
      return tile;
    }
  };

  static EXT_DEVICE void run(const Params& p) {
    const auto share_of = [&](TileEntry entry, bool is_spare) {
      if (is_spare && p.by_keys) entry.queries.length = 0;
      if (is_spare && !p.by_keys) entry.keys.length = 0;
      const int resident = p.by_keys ? entry.keys.length : entry.queries.length;
      const int streamed = p.by_keys ? entry.queries.length : entry.keys.length;
      const int tiles = resident < p.least_rows ? 0 : (resident + p.tile_rows - 1) / p.tile_rows;
      return Share{entry, {{tiles, EntryRun::logarithmic_class(streamed)}}};
    };
    Sort sort(p.sort);
    if (sort.warps.has_this_one()) sort.fill_table(share_of, [](Share&) {});
  }
};

}  // namespace ext
