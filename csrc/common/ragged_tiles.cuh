// The order in which persistent blocks take the tiles of a grouped product.
#pragma once

#include "common/groups.cuh"

namespace ext {

// Rows [row, row + rows) of a result, and a fixed number of its columns.
struct RaggedTile {
  Group group;
  int row, rows, column;
};

// The result's rows are the groups' rows, unless `rows_of_each` is set: then each group has a
// result of its own, and its rows are what is summed over.
struct RaggedOrder {
  Groups groups;
  int column_tiles, rows_of_each;
  int most_in_small;  // groups up to this size come last, so that the blocks end close together
  u32* counter;       // null for tiles to be dealt out in turn
  Route route;

  EXT_DEVICE bool is_empty() const { return route.takes_none(groups); }
};

// For a whole warp. A group's rows are shared evenly among its tiles, in multiples of Granule.
template <int Rows, int Granule, int Columns>
class RaggedTiles {
  static constexpr u32 kBand = 2048 / Rows;  // tiles that run down before the order moves across

  struct Count {
    const RaggedOrder* order;
    bool takes_small;

    EXT_DEVICE u32 operator()(int group, int size) const {
      if (!order->route.takes(group)) return 0;
      if (takes_small != (size <= order->most_in_small)) return 0;
      if (order->rows_of_each) size = group < order->groups.count ? order->rows_of_each : 0;
      return ceil_div(size, Rows) * order->column_tiles;
    }
  };

 public:
  EXT_DEVICE explicit RaggedTiles(const RaggedOrder& order)
      : order_(order), cursor_(order.groups, {&order, false}) {}

  // Once for each tile. Doing it a little before next() hides its latency.
  EXT_DEVICE void claim() {
    if (!order_.counter) {
      index_ += gridDim.x;
    } else if (threadIdx.x % 32 == 0) {
      index_ = gridDim.x + atomicAdd(order_.counter, 1);
    }
  }

  // It has no rows when none is left.
  EXT_DEVICE RaggedTile next() {
    const u32 index = __shfl_sync(kAllLanes, index_, 0);
    Group group = cursor_.with_unit(index);
    if (group.index > order_.groups.count && !cursor_.units().takes_small) {
      cursor_.start_again({&order_, true});
      group = cursor_.with_unit(index);
    }
    if (group.index > order_.groups.count) {
      const bool claimed_last = index >= gridDim.x && index - gridDim.x + 1 == group.first_unit;
      if (order_.counter && claimed_last) atomicExch(order_.counter, 0);
      return {};
    }
    const u32 size = order_.rows_of_each ? order_.rows_of_each : group.size();
    const u32 row_tiles = ceil_div(size, Rows), in_group = index - group.first_unit;
    const u32 top = in_group / (kBand * order_.column_tiles) * kBand;
    const u32 height = min(kBand, row_tiles - top), in_band = in_group - top * order_.column_tiles;
    const u32 down = top + in_band % height, granules = ceil_div(size, Granule);
    const u32 each = granules / row_tiles, longer = granules % row_tiles;
    const u32 first = (down * each + min(down, longer)) * Granule;
    return {group, int(first) + (order_.rows_of_each ? 0 : group.start),
            int(min((each + (down < longer)) * Granule, size - first)),
            int(in_band / height) * Columns};
  }

 private:
  const RaggedOrder& order_;
  GroupCursor<Count> cursor_;
  u32 index_ = blockIdx.x;
};

}  // namespace ext
