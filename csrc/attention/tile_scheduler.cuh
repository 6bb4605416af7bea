// Which tile a CTA takes next: one of queries or, with ByKeys, one of keys.
// One whole warp runs this; its results are alike in all lanes.
#pragma once

#include "attention/inputs.cuh"
#include "attention/tile_table.cuh"

namespace ext {

struct QueryTile {
  int batch, head, q_start;
};

template <class Config>
struct LocatedTile {
  QueryTile tile;  // with ByKeys, its head and its start are those of keys
  Sequence<Config> sequence;
  u32 section_tiles;
};

// CTA i starts with tile i and calls this once after each tile. So the counter is incremented
// exactly `tiles` times, and wraps back to zero.
EXT_DEVICE u32 claim_tile(u32* counter, u32 tiles) {
  u32 claimed = 0;
  if (threadIdx.x % 32 == 0) claimed = atomicInc(counter, tiles - 1);
  return gridDim.x + __shfl_sync(kAllLanes, claimed, 0);
}

// Tiles are numbered section by section, a section being a few heads. Within it the last queries,
// or the first keys, come first, since causal masks make their tiles the longest. Narrow sections
// let the CTAs that run together share keys in L2; a wide last one lets the launch end on small
// tiles.
struct TileScheduler {
  u32* counter;  // zero before and after the launch
  u32 heads, section_heads, tiles, tiles_per_head, last_section_heads;

  EXT_DEVICE u32 count() const { return tiles; }
  EXT_DEVICE bool has_tile_for_cta() const { return true; }

  EXT_DEVICE u32 last_section() const { return tiles - last_section_heads * tiles_per_head; }
  EXT_DEVICE u32 heads_of_section(u32 index) const {
    return index < last_section() ? section_heads : last_section_heads;
  }

  template <int Rows, bool ByKeys>
  EXT_DEVICE QueryTile tile_at(u32 index) const {
    const u32 width = heads_of_section(index);
    const u32 within =
        index < last_section() ? index % (width * tiles_per_head) : index - last_section();
    const u32 head = (index - within) / tiles_per_head + within % width;
    const u32 ordinal = ByKeys ? within / width : tiles_per_head - 1 - within / width;
    return {int(head / heads), int(head % heads), int(ordinal) * Rows};
  }

  template <int Rows, bool ByKeys, class Config>
  EXT_DEVICE LocatedTile<Config> locate(u32 index, const AttentionSizes& sizes,
                                        const Extras<Config>& extras) const {
    const QueryTile tile = tile_at<Rows, ByKeys>(index);
    return {tile, extras.sequence(sizes, tile.batch), heads_of_section(index) * tiles_per_head};
  }
};

// Takes the sequences of a packed batch in the table's order, and the tiles of each as above.
struct PackedScheduler {
  u32* counter;
  u32 heads, section_heads;
  TileTable table;
  u32 last_tiles;  // a sequence's last section has at least so many

  EXT_DEVICE u32 count() const { return table.size() * heads; }
  // The host knows only a bound.
  EXT_DEVICE bool has_tile_for_cta() const { return blockIdx.x < count(); }

  template <int Rows, bool ByKeys, class Config>
  EXT_DEVICE LocatedTile<Config> locate(u32 index, const AttentionSizes& sizes,
                                        const Extras<Config>& extras) const {
    const TileEntry entry = table.at(index / heads);
    const u32 tiles_per_head = u32((ByKeys ? entry.keys : entry.queries).length + Rows - 1) / Rows;
    // The backward needs L2 most. It leaves levelling out to the shorter sequences that follow.
    const u32 following = (table.size() - (index / heads - entry.ordinal + tiles_per_head)) * heads;
    const u32 wanted = ByKeys && following >= 2 * last_tiles ? 1 : last_tiles;
    const u32 last_sections = (wanted - 1) / (section_heads * tiles_per_head) + 1;
    const TileScheduler of_sequence = {nullptr,        heads,
                                       section_heads,  tiles_per_head * heads,
                                       tiles_per_head, min(heads, section_heads * last_sections)};
    const u32 within = entry.ordinal * heads + index % heads;
    const QueryTile tile = of_sequence.tile_at<Rows, ByKeys>(within);
    Sequence<Config> sequence = extras.sequence(sizes, entry.sequence);
    sequence.length = entry.keys.length;
    sequence.first_position = entry.keys.length - entry.queries.length;
    sequence.q_origin = entry.queries.first - sequence.first_position;
    sequence.kv_origin = entry.keys.first;
    sequence.padded_origin = entry.first_in_workspace - sequence.first_position;
    const int start = ByKeys ? tile.q_start : tile.q_start + sequence.first_position;
    return {{entry.sequence, tile.head, start},
            sequence,
            of_sequence.heads_of_section(within) * tiles_per_head};
  }
};

}  // namespace ext
