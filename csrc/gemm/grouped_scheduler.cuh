// The order in which persistent CTAs take the tiles of a grouped GEMM.
#pragma once

#include "common/groups.cuh"

namespace ext {

// Rows [row, row + rows) of a result, and a fixed number of its columns.
struct GroupedTile {
  Group group;
  int row, rows, column;
  bool is_stacked;  // on or under the other tile of its pair, with the same columns
};

// The result's rows are the groups' rows, unless `wgrad_rows` is set: then each group has a
// result of its own, and its rows are what is summed over.
struct GroupedSchedule {
  Groups groups;
  int column_tiles, wgrad_rows;
  int most_in_small;  // groups up to this size come last, so that the CTAs end close together
  u32 splits;         // of K; see split_k.cuh
  u32 max_tiles;
  int is_settled;  // the previous kernel writes nothing that finding a tile reads
  u32* counter;    // null for tiles to be dealt out in turn
  GroupFilter filter;

  EXT_DEVICE bool is_empty() const { return filter.takes_none(groups); }
};

constexpr int kOneForEachSplit = 0;  // as the Ctas below

// For a whole warp. A group's rows are shared evenly among its tiles, in multiples of AlignN.
// So many neighbouring CTAs get the same tiles, which then have to be dealt out in turn.
//
// With InPairs, tiles 2i and 2i + 1 are of one group, and stacked if they can be. An odd row of
// tiles pairs side by side, and its last may lie beyond the columns.
template <int Rows, int AlignN, int Columns, int Ctas = 1, bool InPairs = false>
class GroupedTileScheduler {
  // Rasterisation: so many tiles run along M before the order moves along N.
  static constexpr u32 kSwizzleGroup = 2048 / Rows;

  struct Count {
    const GroupedSchedule* schedule;
    bool takes_small;

    EXT_DEVICE u32 operator()(int group, int size) const {
      if (!schedule->filter.takes(group)) return 0;
      if (takes_small != (size <= schedule->most_in_small)) return 0;
      if (schedule->wgrad_rows) size = group < schedule->groups.count ? schedule->wgrad_rows : 0;
      const u32 tiles = ceil_div(size, Rows) * schedule->column_tiles;
      return tiles + InPairs * (tiles % 2);
    }
  };

 public:
  EXT_DEVICE explicit GroupedTileScheduler(const GroupedSchedule& schedule)
      : schedule_(schedule), cursor_(schedule.groups, {&schedule, false}) {}

  // Once for each tile. Doing it a little before next() hides its latency.
  EXT_DEVICE void claim() {
    if (!schedule_.counter) {
      index_ += gridDim.x / (Ctas == kOneForEachSplit ? schedule_.splits : Ctas);
    } else if (threadIdx.x % 32 == 0) {
      index_ = gridDim.x + atomicAdd(schedule_.counter, 1 + InPairs);
    }
  }

  // It has no rows when none is left.
  EXT_DEVICE GroupedTile next() {
    const u32 index = __shfl_sync(kAllLanes, index_, 0);
    if (!schedule_.counter && index >= schedule_.max_tiles) return {};
    Group group = cursor_.with_unit(index);
    const bool has_small = schedule_.most_in_small || schedule_.wgrad_rows;
    if (group.index > schedule_.groups.count && !cursor_.units().takes_small && has_small) {
      cursor_.start_again({&schedule_, true});
      group = cursor_.with_unit(index);
    }
    if (group.index > schedule_.groups.count) {
      const bool claimed_last = index >= gridDim.x && index - gridDim.x + 1 == group.first_unit;
      if (schedule_.counter && claimed_last) atomicExch(schedule_.counter, 0);
      return {};
    }
    const u32 size = schedule_.wgrad_rows ? schedule_.wgrad_rows : group.size();
    const u32 row_tiles = ceil_div(size, Rows), in_group = index - group.first_unit;
    const u32 top = in_group / (kSwizzleGroup * schedule_.column_tiles) * kSwizzleGroup;
    const Place place(in_group - top * schedule_.column_tiles, min(kSwizzleGroup, row_tiles - top));
    const u32 down = top + place.down, units = ceil_div(size, AlignN);
    const u32 each = units / row_tiles, longer = units % row_tiles;
    const u32 first = (down * each + min(down, longer)) * AlignN;
    return {group, int(first) + (schedule_.wgrad_rows ? 0 : group.start),
            int(min((each + (down < longer)) * AlignN, size - first)), int(place.across) * Columns,
            place.is_stacked};
  }

 protected:
  // Of a tile, among those of a swizzle group that is so many high.
  struct Place {
    u32 down, across;
    bool is_stacked = InPairs;

    EXT_DEVICE Place(u32 index, u32 height) {
      if (!InPairs || height % 2 == 0) {
        down = index % height, across = index / height;
        return;
      }
      // Each two columns start with their lowest tiles.
      const u32 within = index % (2 * height);
      const bool is_second = within == 1 || within > height;
      is_stacked = within >= 2;
      down = is_stacked ? within - 2 - is_second * (height - 1) : height - 1;
      across = index / (2 * height) * 2 + is_second;
    }
  };

  const GroupedSchedule& schedule_;
  GroupCursor<Count> cursor_;
  u32 index_ = blockIdx.x / (Ctas == kOneForEachSplit ? schedule_.splits : Ctas);
};

}  // namespace ext
