// The online softmax of the rows that a thread holds: two of a Fragment, or one WholeRow.
//
// Probabilities are exp2((score - row_max) * log2_scale). A stale row_max gives the same result, so
// long as the probabilities stay in range. `rescale` makes it the running maximum. Most blocks can
// do without: `exponentiate` tells from the sums, which are needed anyway, whether the old one was
// adequate.
#pragma once

#include "common/fragment.cuh"
#include "common/reduce.cuh"

namespace ext {

struct RowTotals {
  RowPair sum;
  RowPair inverse_sum;  // zero for a row with no visible key
  RowPair lse;
  RowPair row_max;  // the largest score, if every block was rescaled

  // For a numerator whose probabilities were rounded too coarsely to share lse's sum.
  EXT_DEVICE RowTotals divided_by(RowPair denominators) const {
    RowTotals totals = *this;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      totals.inverse_sum.of[row] = sum.of[row] == 0.f ? 0.f : fast_reciprocal(denominators.of[row]);
    }
    return totals;
  }
};

template <class Element, int Rows = 2>
class OnlineSoftmax {
 public:
  EXT_DEVICE explicit OnlineSoftmax(float log2_scale) : log2_scale_(log2_scale) { reset(); }

  EXT_DEVICE void set_scale(float log2_scale) { log2_scale_ = log2_scale; }

  // The next block must be rescaled.
  EXT_DEVICE void reset() {
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      row_max_[row] = -infinity();
      sum_[row] = 0.f;
    }
    sum_limit_ = -1.f;
  }

  // Returns the factors for whatever has been accumulated from earlier probabilities.
  template <int Columns>
  EXT_DEVICE RowPair rescale(Fragment<Columns>& scores) {
    return rescale(scores, [&](int row) { return largest_of(scores, row); });
  }

  // Likewise, but it leaves the scores as they are. The block may still need `rescale`.
  template <int Columns>
  EXT_DEVICE RowPair raise_maxima(Fragment<Columns>& scores) {
    return rescale</*MayShift=*/false>(scores, [&](int row) { return largest_of(scores, row); });
  }

  // With largest(row) for the largest score of a whole row.
  template <bool MayShift = true, class Scores, class Largest>
  EXT_DEVICE RowPair rescale(Scores& scores, Largest largest) {
    RowPair factors;
    float finite[Rows];
    bool far = false, unseen = false;
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const float row_max = fmaxf(row_max_[row], largest(row));
      unseen |= row_max == -infinity();
      finite[row] = row_max == -infinity() ? 0.f : row_max;
      factors.of[row] = fast_exp2((row_max_[row] - finite[row]) * log2_scale_);
      sum_[row] *= factors.of[row];
      row_max_[row] = row_max;
      bias_[row] = kLift ? fmaf(-finite[row], log2_scale_, kLift) : -finite[row] * log2_scale_;
      far |= fabsf(bias_[row]) > kFarFromZero;
    }
    if (__any_sync(kAllLanes, far)) {
      // Fused with a mod's last product, the largest score would not come out as zero.
      if (MayShift)
        scores.for_each([&](float& score, int row, int) { score = __fsub_rn(score, finite[row]); });
      bias_[0] = bias_[Rows - 1] = kLift;
      far = true;
    }
    sum_limit_ = far || unseen ? -1.f : kLargestSum;
    return factors;
  }

  // Turns scores into the exponents of their probabilities.
  template <int Columns>
  EXT_DEVICE void to_exponents(Fragment<Columns>& scores) const {
    scores.for_each([&](float& x, int row, int) { x = fmaf(x, log2_scale_, bias_[row]); });
  }

  template <int Columns>
  EXT_DEVICE void to_exponents(WholeRow<Columns>& scores) const {
#pragma unroll
    for (int i = 0; i < Columns; i += 2) {
      const float2 pair =
          multiply_add({scores.values[i], scores.values[i + 1]}, log2_scale_, bias_[0]);
      scores.values[i] = pair.x, scores.values[i + 1] = pair.y;
    }
  }

  // Undoes to_exponents, but for rounding and overflow.
  template <int Columns>
  EXT_DEVICE void to_scores(Fragment<Columns>& exponents) const {
    const float inverse = fast_reciprocal(log2_scale_);
    exponents.for_each([&](float& x, int row, int) { x = (x - bias_[row]) * inverse; });
  }

  // Both forms return the sums of this thread's probabilities. This one replaces the exponents.
  template <class Scores>
  static EXT_DEVICE RowPair exponentiate_in_place(Scores& exponents) {
    return exponentiate(exponents, [&](int row, int pair, float2 probs) {
      exponents.at(row, 2 * pair) = probs.x;
      exponents.at(row, 2 * pair + 1) = probs.y;
    });
  }

  template <int Columns>
  static EXT_DEVICE RowPair exponentiate_into(Rounded<Element, Columns>& rounded,
                                              Fragment<Columns>& exponents) {
    RowPacker<Element> packer;
    return exponentiate(
        exponents, [&](int row, int pair, float2 probs) { packer.put(rounded, row, pair, probs); });
  }

  // Whether a block that was not rescaled has to be. Alike in the whole warp.
  EXT_DEVICE bool needs_rescale(RowPair sums) const {
    return __any_sync(kAllLanes, !(sums.of[0] <= sum_limit_ && sums.of[1] <= sum_limit_));
  }

  // Whether that is likely, ahead of the probabilities.
  template <int Columns>
  EXT_DEVICE bool will_need_rescale(Fragment<Columns>& scores) const {
    return __any_sync(kAllLanes, largest_exponent(scores) > kLikelyTooLarge);
  }

  // Whether a rescaled block's sums show scores so far apart that the next block may need it.
  static EXT_DEVICE bool is_widely_spread(RowPair sums) {
    const auto is_slight = [](float sum) { return sum > 0.f && sum < 0x1p-16f; };
    return __any_sync(kAllLanes, is_slight(sums.of[0]) || is_slight(sums.of[1]));
  }

  // For a kernel that always looks at the scores first. Of this thread only.
  template <int Columns>
  EXT_DEVICE bool exceeds_threshold(Fragment<Columns>& scores) const {
    return sum_limit_ < 0.f || largest_exponent(scores) > kLargestExponent;
  }

  EXT_DEVICE bool exceeds_threshold(float largest) const {
    static_assert(Rows == 1);
    return sum_limit_ < 0.f || fmaf(largest, log2_scale_, bias_[0]) > kLargestExponent;
  }

  EXT_DEVICE void accept(RowPair sums) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) sum_[row] += sums.of[row];
  }

  EXT_DEVICE float row_max(int row) const { return row_max_[row]; }

  EXT_DEVICE RowTotals totals() const {
    const float scale = log2_scale_ == kLog2E ? 1.f : log2_scale_ * kLn2;
    RowTotals totals = {};
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const float sum = totals.sum.of[row] = Rows == 1 ? sum_[row] : quad_sum(sum_[row]);
      totals.inverse_sum.of[row] = sum == 0.f ? 0.f : fast_reciprocal(sum);
      const float log_sum = row_max_[row] == infinity() ? 0.f : (fast_log2(sum) - kLift) * kLn2;
      totals.lse.of[row] = fmaf(row_max_[row], scale, log_sum);
      totals.row_max.of[row] = row_max_[row] * scale;
    }
    return totals;
  }

 private:
  // For one thread's probabilities in one block. A lower limit rescales more often. A higher one
  // would let a key take all of its row's probability without that probability being 1, which
  // rounds exactly.
  static constexpr float kLargestSum = 2048.f;
  static constexpr float kLikelyTooLarge = 10.f;  // an exponent, for that limit
  // The exponent of row_max's own probability, and of the largest that may follow it. e4m3 has
  // little room below 1, and ends at 448.
  static constexpr float kLift = sizeof(Element) == 1 ? 8.f : 0.f;
  static constexpr float kLargestExponent = sizeof(Element) == 1 ? 8.8f : 8.f;
  // Beyond this, rounding row_max * log2_scale would shift the probabilities, or overflow
  // (finfo.min). row_max is then subtracted from each score first, in every block.
  static constexpr float kFarFromZero = 1024.f;

  template <int Columns>
  static EXT_DEVICE float largest_of(Fragment<Columns>& scores, int row) {
    return quad_max(tree_max<Columns / 4>([&](int i) { return scores.at(row, i); }));
  }

  template <int Columns>
  EXT_DEVICE float largest_exponent(Fragment<Columns>& scores) const {
    const auto exponent = [&](int row) {
      return fmaf(tree_max<Columns / 4>([&](int i) { return scores.at(row, i); }), log2_scale_,
                  bias_[row]);
    };
    return fmaxf(exponent(0), exponent(1));
  }

  template <class Scores, class Keep>
  static EXT_DEVICE RowPair exponentiate(Scores& exponents, Keep keep) {
    RowPair sums;
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const auto prob = [&](int i) { return fast_exp2(exponents.at(row, i)); };
      sums.of[row] = tree_sum<Scores::kPerRow / 2>([&](int pair) {
        const float2 probs = {prob(2 * pair), prob(2 * pair + 1)};
        keep(row, pair, probs);
        return probs;
      });
    }
    return sums;
  }

  float log2_scale_;  // positive
  float row_max_[Rows];
  float bias_[Rows] = {};
  float sum_[Rows];  // of this thread's columns only
  float sum_limit_;  // negative while every block must be rescaled
};

}  // namespace ext
