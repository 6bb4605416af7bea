// Adds a fragment's terms to the gradients of a score_mod's captured tensors.
//
// Terms that go to one element are first summed within the warp. Mod::reach(g) says which those
// are, by what the index of gather g depends on.
#pragma once

#include "attention/mod_math.cuh"
#include "common/fragment.cuh"
#include "common/predicated.cuh"
#include "common/reduce.cuh"

namespace ext {

template <class Mod, int Columns>
class TableGradients {
  using Scores = Fragment<Columns>;
  static constexpr int kSlots = Scores::kPerRow + 2;

 public:
  EXT_DEVICE void add(int g, int row, int i, float term, float* target) {
    const Reach reach = reach_of(g);
    if (reach == kByScore) return send(target, term);
    const int on_diagonal = i + 2 - 2 * row;
    const int slot = reach == kByHead     ? 0
                     : reach == kByRow    ? row
                     : reach == kByColumn ? i
                                          : on_diagonal;
    sums_[g][slot] += term;
  }

  // target(g, row, i, across) is the element for this thread's (row, i), or for any score whose
  // column lies `across` beyond its row, counted from the warp's corner.
  template <class Target>
  EXT_DEVICE void flush(Target target) {
    const int lane = thread_index() % 32;
#pragma unroll
    for (int g = 0; g < Mod::kGradientTables; ++g) {
      float (&sums)[kSlots] = sums_[g];
      if (reach_of(g) == kByHead) {
        send(target(g, 0, 0, 0), column_sum(quad_sum(sums[0])), lane == 0);
      } else if (reach_of(g) == kByRow) {
        send(target(g, 0, 0, 0), quad_sum(sums[0]), lane % 4 == 0);
        send(target(g, 1, 0, 0), quad_sum(sums[1]), lane % 4 == 0);
      } else if (reach_of(g) == kByColumn) {
#pragma unroll
        for (int i = 0; i < Scores::kPerRow; ++i) {
          send(target(g, 0, i, 0), column_sum(sums[i]), lane < 4);
        }
      } else if (reach_of(g) == kByDistance) {
        flush_diagonals(sums, lane, [&](int across) { return target(g, 0, 0, across); });
      }
    }
  }

 private:
  // A loop over the columns cannot index the sums by them.
  static EXT_DEVICE constexpr Reach reach_of(int g) {
    const Reach reach = Mod::reach(g);
    return Mod::kRolled && reach != kByHead && reach != kByRow ? kByScore : reach;
  }

  static EXT_DEVICE void send(float* target, float sum, bool is_sender = true) {
    add_to_global_if(is_sender && sum != 0.f, target, sum);
  }

  static EXT_DEVICE float column_sum(float x) {
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
      x += __shfl_xor_sync(kAllLanes, x, distance);
    return x;
  }

  // sums[2j + e] lies on diagonal 8 (j - 1) + 2t + e - r, in the lane of row r and quad place t.
  // Of each eight diagonals, that lane collects number (2t - r) mod 8, as do three other lanes.
  template <class Target>
  static EXT_DEVICE void flush_diagonals(const float (&sums)[kSlots], int lane, Target target) {
    constexpr int kOctets = kSlots / 2 + 1;
    const int r = lane / 4, t = lane % 4;
    const auto lane_at = [&](int row, int shift) { return 4 * row + (t + shift & 3); };
    const auto in_octet = [&](int octet, int e) {
      const float earlier = octet > 0 ? sums[2 * (octet - 1) + e] : 0.f;
      const float later = octet < kOctets - 1 ? sums[2 * octet + e] : 0.f;
      return 2 * t + e >= r ? earlier : later;
    };
#pragma unroll
    for (int first = 0; first < kOctets; first += 4) {
      float mine = 0.f;
#pragma unroll
      for (int octet = first; octet < first + 4 && octet < kOctets; ++octet) {
        float sum = in_octet(octet, 0);
        sum += __shfl_sync(kAllLanes, in_octet(octet, 1), lane_at(r ^ 1, -(r & 1)));
        sum += __shfl_sync(kAllLanes, sum, lane_at(r ^ 2, r & 2 ? -1 : 1));
        sum += __shfl_sync(kAllLanes, sum, lane_at(r ^ 4, 2));
        if (octet - first == r / 2) mine = sum;
      }
      send(target(8 * (first + r / 2 - 2) + (2 * t - r & 7)), mine);
    }
  }

  float sums_[Mod::kGradientTables + 1][kSlots] = {};
};

}  // namespace ext
