// The online softmax of the two rows that a thread holds.
//
// Weights are exp2((score - reference) * log2_scale). A row's reference is its maximum as of the
// last time that some row of the warp outgrew its own by more than kHeadroom. Between those times a
// block needs no shuffle and the output no rescaling.
#pragma once

#include "common/fragment.cuh"
#include "common/reduce.cuh"

namespace ext {

struct RowTotals {
  float inverse_sum[2];  // zero for a row with no visible key
  float lse[2];
};

class OnlineSoftmax {
 public:
  EXT_DEVICE explicit OnlineSoftmax(float log2_scale)
      : log2_scale_(log2_scale), headroom_(kHeadroom * fast_reciprocal(log2_scale)) {
    reset();
  }

  EXT_DEVICE void reset() {
    far_from_zero_ = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      reference_[row] = -infinity();
      bias_[row] = 0.f;
      sum_[row] = 0.f;
    }
  }

  // Turns scores into weights. Returns, alike in the whole warp, whether what has been accumulated
  // from earlier weights must be multiplied by `factors`.
  template <int Columns>
  EXT_DEVICE bool update(Fragment<Columns>& scores, float (&factors)[2]) {
    constexpr int kCount = Fragment<Columns>::kPerRow;
    float largest[2];
    bool outgrown = far_from_zero_;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      largest[row] = tree_max<kCount>([&](int i) { return scores.at(row, i); });
      outgrown |= largest[row] > reference_[row] + headroom_;
    }
    const bool moved = __any_sync(kAllLanes, outgrown);
    if (moved) move_references(scores, largest, factors);
    scores.for_each([&](float& score, int row, int) {
      score = fast_exp2(fmaf(score, log2_scale_, bias_[row]));
    });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      sum_[row] += tree_sum<kCount>([&](int i) { return scores.at(row, i); });
    }
    return moved;
  }

  EXT_DEVICE RowTotals totals() const {
    RowTotals totals;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = quad_sum(sum_[row]);
      totals.inverse_sum[row] = sum == 0.f ? 0.f : fast_reciprocal(sum);
      const float log_sum = reference_[row] == infinity() ? 0.f : fast_log2(sum) * kLn2;
      totals.lse[row] = fmaf(reference_[row], natural_scale(), log_sum);
    }
    return totals;
  }

 private:
  // In powers of two. A key that dominates its row must get a weight of exactly one, which rounds
  // to 16 bits without error; so this is far below what fp16 could hold.
  static constexpr float kHeadroom = EXT_HEADROOM;
  // Beyond this, rounding reference * log2_scale would shift the weights, or overflow (finfo.min).
  static constexpr float kFarFromZero = 1024.f;

  EXT_DEVICE float natural_scale() const { return log2_scale_ == kLog2E ? 1.f : log2_scale_ * kLn2; }

  template <int Columns>
  EXT_DEVICE void move_references(Fragment<Columns>& scores, const float (&largest)[2],
                                  float (&factors)[2]) {
    float finite[2];
    bool far = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float reference = fmaxf(reference_[row], quad_max(largest[row]));
      finite[row] = reference == -infinity() ? 0.f : reference;
      factors[row] = fast_exp2((reference_[row] - finite[row]) * log2_scale_);
      sum_[row] *= factors[row];
      reference_[row] = reference;
      bias_[row] = -finite[row] * log2_scale_;
      far |= fabsf(bias_[row]) > kFarFromZero;
    }
    far_from_zero_ = __any_sync(kAllLanes, far);
    if (far_from_zero_) {
      scores.for_each([&](float& score, int row, int) { score -= finite[row]; });
      bias_[0] = bias_[1] = 0.f;
    }
  }

  const float log2_scale_;  // positive
  const float headroom_;    // in the units of a score
  float reference_[2];
  float bias_[2];
  float sum_[2];  // of this thread's columns only
  bool far_from_zero_;
};

}  // namespace ext
