// Ragged groups of rows, given by their end rows on the device.
#pragma once

#include "common/scan.cuh"

namespace ext {

// An offset counts as at least the one before it, and at most `rows`. So no offsets, however bad,
// lead outside the tensors. The rows past the last offset form one more group, the tail.
struct Groups {
  const i32* offsets;
  i64 stride;
  int count, rows;
};

// What earlier kernels have found in a group's operands. They start as zeros.
struct alignas(2) GroupFlags {
  u8 exceeds_range;  // of row-wise scales
  u8 has_block_scales;
};

// The groups that one of several launches takes: those whose flags, under `mask`, are `wanted`.
struct GroupFilter {
  const u16* flags;  // null for all groups
  u32 mask, wanted;

  EXT_DEVICE bool takes(int group) const { return !flags || (flags[group] & mask) == wanted; }

  // For a whole warp: a quick way out. The tail is never flagged.
  EXT_DEVICE bool takes_none(const Groups& groups) const {
    if (!wanted) return false;
    bool any = false;
    for (int i = threadIdx.x % 32; i < groups.count; i += 32) any |= takes(i);
    return !__any_sync(kAllLanes, any);
  }
};

struct Group {
  int index, start, end;
  u32 first_unit;

  EXT_DEVICE int size() const { return end - start; }

  // A multiple of 128, with room for the group before the next one's.
  EXT_DEVICE int padded_start() const { return (start / 128 + index) * 128; }
};

struct OneUnit {
  EXT_DEVICE u32 operator()(int, int) const { return 1; }
};

// Finds groups for a whole warp, 32 at a time, and only forwards. Each group has units(index, size)
// units, such as tiles, and the units of all groups are numbered in one sequence.
template <class Units>
class GroupCursor {
 public:
  EXT_DEVICE GroupCursor(const Groups& groups, Units units) : groups_(groups), units_(units) {}

  // Beyond the last unit, the index is above the tail's, and first_unit counts all units.
  EXT_DEVICE Group with_unit(u32 unit) {
    return first_where([&] { return unit < end_unit_; });
  }

  EXT_DEVICE Group with_row(int row) {
    return first_where([&] { return row < end_; });
  }

  EXT_DEVICE Group with_index(int index) {
    return first_where([&] { return index <= base_ + int(threadIdx.x % 32); });
  }

  EXT_DEVICE const Units& units() const { return units_; }

  // From the first group, once all are passed. The numbering of the units goes on.
  EXT_DEVICE void start_again(Units units) { units_ = units, base_ = -32, end_ = 0; }

 private:
  template <class Holds>
  EXT_DEVICE Group first_where(Holds holds) {
    u32 lanes;
    while (!(lanes = __ballot_sync(kAllLanes, holds()))) {
      if (base_ + 32 > groups_.count) return {groups_.count + 1, 0, 0, of_lane(end_unit_, 31)};
      advance();
    }
    const int lane = __popc(~lanes);  // it holds for every lane from some lane on
    return {base_ + lane, of_lane(start_, lane), of_lane(end_, lane), of_lane(first_unit_, lane)};
  }

  EXT_DEVICE int offset(int index) const {
    return index < groups_.count ? groups_.offsets[index * groups_.stride] : groups_.rows;
  }

  EXT_DEVICE void advance() {
    const int lane = threadIdx.x % 32, index = (base_ += 32) + lane;
    const int last_end = of_lane(end_, 31);
    const u32 last_unit = of_lane(end_unit_, 31);
    end_ = base_ ? next_offset_ : offset(index), next_offset_ = offset(index + 32);
    end_ = min(max(end_, last_end), groups_.rows);
#pragma unroll
    for (int step = 1; step < 32; step *= 2)
      end_ = max(end_, __shfl_up_sync(kAllLanes, end_, step));
    const int end_before = __shfl_up_sync(kAllLanes, end_, 1);
    start_ = lane ? end_before : last_end;
    const u32 own = index <= groups_.count ? units_(index, end_ - start_) : 0;
    const u32 sum = warp_inclusive_scan(own, [](u32 a, u32 b) { return a + b; });
    end_unit_ = last_unit + sum, first_unit_ = end_unit_ - own;
  }

  template <class T>
  static EXT_DEVICE T of_lane(T value, int lane) {
    return __shfl_sync(kAllLanes, value, lane);
  }

  const Groups& groups_;
  Units units_;
  int base_ = -32, start_ = 0, end_ = 0;
  int next_offset_;  // of this lane's next group, whose load overlaps the scans
  u32 first_unit_ = 0, end_unit_ = 0;
};

}  // namespace ext
