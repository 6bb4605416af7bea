// The online softmax of the rows that a thread holds: two of a Fragment, or one WholeRow.
//
// Weights are exp2((score - reference) * log2_scale). Any reference gives the same result, so long
// as the weights stay in range. `rebase` makes it the row's maximum so far. Most blocks can do
// without: `weigh` tells from the sums, which are needed anyway, whether the old one was adequate.
#pragma once

#include "common/fragment.cuh"
#include "common/reduce.cuh"

namespace ext {

struct RowTotals {
  RowPair sum;
  RowPair inverse_sum;  // zero for a row with no visible key
  RowPair lse;
  RowPair reference;  // the largest score, if every block was rebased

  // For a numerator whose weights were rounded too coarsely to share lse's sum.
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

  // The next block must be rebased.
  EXT_DEVICE void reset() {
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      reference_[row] = -infinity();
      sum_[row] = 0.f;
    }
    sum_limit_ = -1.f;
  }

  // Returns the factors for whatever has been accumulated from earlier weights.
  template <int Columns>
  EXT_DEVICE RowPair rebase(Fragment<Columns>& scores) {
    return rebase(scores, [&](int row) {
      return quad_max(tree_max<Columns / 4>([&](int i) { return scores.at(row, i); }));
    });
  }

  // With largest(row) for the largest score of a whole row.
  template <class Scores, class Largest>
  EXT_DEVICE RowPair rebase(Scores& scores, Largest largest) {
    RowPair factors;
    float finite[Rows];
    bool far = false, unseen = false;
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const float reference = fmaxf(reference_[row], largest(row));
      unseen |= reference == -infinity();
      finite[row] = reference == -infinity() ? 0.f : reference;
      factors.of[row] = fast_exp2((reference_[row] - finite[row]) * log2_scale_);
      sum_[row] *= factors.of[row];
      reference_[row] = reference;
      bias_[row] = kLift ? fmaf(-finite[row], log2_scale_, kLift) : -finite[row] * log2_scale_;
      far |= fabsf(bias_[row]) > kFarFromZero;
    }
    if (__any_sync(kAllLanes, far)) {
      // Fused with a mod's last product, the largest score would not come out as zero.
      scores.for_each([&](float& score, int row, int) { score = __fsub_rn(score, finite[row]); });
      bias_[0] = bias_[Rows - 1] = kLift;
      far = true;
    }
    sum_limit_ = far || unseen ? -1.f : kLargestSum;
    return factors;
  }

  // Turns scores into the exponents of their weights.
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

  // Both forms return the sums of this thread's weights. This one replaces the exponents.
  template <class Scores>
  static EXT_DEVICE RowPair weigh_in_place(Scores& exponents) {
    return weigh(exponents, [&](int row, int pair, float2 weights) {
      exponents.at(row, 2 * pair) = weights.x;
      exponents.at(row, 2 * pair + 1) = weights.y;
    });
  }

  template <int Columns>
  static EXT_DEVICE RowPair weigh_into(Rounded<Element, Columns>& rounded,
                                       Fragment<Columns>& exponents) {
    RowPacker<Element> packer;
    return weigh(exponents, [&](int row, int pair, float2 weights) {
      packer.put(rounded, row, pair, weights);
    });
  }

  // Whether a block that was not rebased has to be. Alike in the whole warp.
  EXT_DEVICE bool needs_rebase(RowPair sums) const {
    return __any_sync(kAllLanes, !(sums.of[0] <= sum_limit_ && sums.of[1] <= sum_limit_));
  }

  // The same ahead of the weights, and for this thread only.
  template <int Columns>
  EXT_DEVICE bool is_outgrown_by(Fragment<Columns>& scores) const {
    const auto exponent = [&](int row) {
      return fmaf(tree_max<Columns / 4>([&](int i) { return scores.at(row, i); }), log2_scale_,
                  bias_[row]);
    };
    return sum_limit_ < 0.f || fmaxf(exponent(0), exponent(1)) > kLargestExponent;
  }

  EXT_DEVICE bool is_outgrown_by(float largest) const {
    static_assert(Rows == 1);
    return sum_limit_ < 0.f || fmaf(largest, log2_scale_, bias_[0]) > kLargestExponent;
  }

  EXT_DEVICE void accept(RowPair sums) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) sum_[row] += sums.of[row];
  }

  EXT_DEVICE float reference(int row) const { return reference_[row]; }

  EXT_DEVICE RowTotals totals() const {
    const float scale = log2_scale_ == kLog2E ? 1.f : log2_scale_ * kLn2;
    RowTotals totals = {};
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const float sum = totals.sum.of[row] = Rows == 1 ? sum_[row] : quad_sum(sum_[row]);
      totals.inverse_sum.of[row] = sum == 0.f ? 0.f : fast_reciprocal(sum);
      const float log_sum = reference_[row] == infinity() ? 0.f : (fast_log2(sum) - kLift) * kLn2;
      totals.lse.of[row] = fmaf(reference_[row], scale, log_sum);
      totals.reference.of[row] = reference_[row] * scale;
    }
    return totals;
  }

 private:
  // For one thread's weights in one block. A lower limit rebases more often. A higher one would
  // let a key take all of its row's weight without that weight being 1, which rounds exactly.
  static constexpr float kLargestSum = 2048.f;
  // The exponent of the reference's own weight, and of the largest that may follow it. e4m3 has
  // little room below 1, and ends at 448.
  static constexpr float kLift = sizeof(Element) == 1 ? 8.f : 0.f;
  static constexpr float kLargestExponent = sizeof(Element) == 1 ? 8.8f : 8.f;
  // Beyond this, rounding reference * log2_scale would shift the weights, or overflow (finfo.min).
  // The reference is then subtracted from each score first, in every block.
  static constexpr float kFarFromZero = 1024.f;

  template <class Scores, class Keep>
  static EXT_DEVICE RowPair weigh(Scores& exponents, Keep keep) {
    RowPair sums;
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const auto weight = [&](int i) { return fast_exp2(exponents.at(row, i)); };
      sums.of[row] = tree_sum<Scores::kPerRow / 2>([&](int pair) {
        const float2 weights = {weight(2 * pair), weight(2 * pair + 1)};
        keep(row, pair, weights);
        return weights;
      });
    }
    return sums;
  }

  float log2_scale_;  // positive
  float reference_[Rows];
  float bias_[Rows] = {};
  float sum_[Rows];  // of this thread's columns only
  float sum_limit_;  // negative while every block must be rebased
};

}  // namespace ext
