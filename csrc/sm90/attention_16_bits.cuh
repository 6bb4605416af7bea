// The consumers of Hopper's attention forward for values of 16 bits. Queries and keys may be FP8.
// attention_forward.cuh has the other roles.
//
// A consumer's timetable for step n
//   tensor cores  | S = Q K(n) | O += P(n-1) V(n-1) |     the other consumer's two MMAs     |
//   its warps     | look ahead | mods, softmax, round to P(n)      | store O if a tile has ended |
#pragma once

#include "sm90/attention_consumer.cuh"

namespace ext::sm90 {

template <class Kernel, class Config>
class HalfConsumer : ForwardConsumer<Kernel, Config> {
  using Base = ForwardConsumer<Kernel, Config>;
  using Base::first_row, Base::score_mod_, Base::step;
  using Base::n_, Base::next_flags_, Base::params_, Base::shared_, Base::softmax_;
  using Value = typename Config::Value;
  using Scores = typename Base::Scores;
  using VTile = typename Kernel::VTile;

  static constexpr int kKeys = Kernel::kKeys, kVDim = Kernel::kVDim;
  static constexpr int kWarySteps = 8;  // that each rescale adds
  using Probs = Operand<kKeys>;

  static_assert(!(Config::kDoubleBufferedP && Config::ScoreMod::kActive),
                "a mod's scores, finfo.min for one, may not survive the way through exponents");

 public:
  using Base::Base;

  EXT_DEVICE void run() {
    this->start();
    general_step</*FollowsAnother=*/false>();
    while (true) {
      // With P double-buffered, a step writes one copy while the running MMA reads the other.
      while (next_is_plain()) {
        Probs& written = Config::kDoubleBufferedP ? second_probs_ : probs_;
        plain_step(probs_, written);
        if constexpr (Config::kDoubleBufferedP) {
          if (!next_is_plain()) {
            take_second_probs();
            break;
          }
          plain_step(second_probs_, probs_);
        }
      }
      if (next_flags_ & Step::kEnd) break;
      general_step</*FollowsAnother=*/true>();
    }
    this->end();
    issue_pv(probs_);
    store_tile(close_softmax());
  }

 private:
  // Any step: it may start a tile, and it may hide some scores.
  template <bool FollowsAnother>
  EXT_DEVICE void general_step() {
    const u32 flags = next_flags_;
    const bool first = !FollowsAnother || (flags & Step::kFirst);
    if (first) this->await_queries();
    Scores scores;
    issue_mmas<FollowsAnother>(scores, probs_);
    RowPair inverse_row_sums = {};
    if (first) {
      if (FollowsAnother) inverse_row_sums = close_softmax();
      this->start_tile(this->own_tile(n_));
    }
    score_mod_.fetch(params_.mod_args, step(n_).kv_start);
    const auto [q, kv_start] = this->template await_scores<FollowsAnother>(scores, flags);
    this->mask_scores(scores, flags, q, kv_start);
    const RowPair factors = softmax_.rescale(scores);
    softmax_.to_exponents(scores);
    const RowPair sums = softmax_.exponentiate_in_place(scores);
    softmax_.accept(sums);
    if (step(n_).flags & Step::kFirst) wary_steps_ = softmax_.is_widely_spread(sums);
    fence_operand(scores.values);
    // Read again, since the masks need every predicate register.
    acc_started_ = FollowsAnother && !(step(n_).flags & Step::kFirst);
    // The wait is in each branch, or ptxas would move it ahead of the exponentials.
    if (FollowsAnother && !acc_started_) {
      store_tile(inverse_row_sums);
    } else if (FollowsAnother) {
      await_pv();
      acc_.scale_rows(factors);
    }
    scores.template pack<Value>(probs_);
    drop(probs_);
    ++n_;
  }

  // A step in the middle of a tile with every score visible, which is most steps. It tries the
  // running maximum as it is, and goes back to the scores if that will not do. That costs
  // far more than looking at the scores first. So after a sign of it, the next steps are wary.
  EXT_DEVICE void plain_step(Probs& previous, Probs& probs) {
    const u32 flags = next_flags_;
    score_mod_.fetch(params_.mod_args, step(n_).kv_start);
    Scores scores;
    issue_mmas<true>(scores, previous);
    this->template await_scores<true>(scores, flags);
    if (__builtin_expect(wary_steps_ > 0, false)) rescale_if_needed(scores);
    if (!Config::kDoubleBufferedP) {
      await_pv();
      fence_operand(scores.values);
    }
    // A loop, since ptxas merges two copies of the probabilities with a move for each register.
    RowPair acc;
#pragma unroll 1
    for (int rescaled = 0;; rescaled = opaque(1)) {
      Scores exponents = scores;
      softmax_.to_exponents(exponents);
      acc = softmax_.exponentiate_into(probs, exponents);
      fence_operand(probs.words);
      if (__builtin_expect(!softmax_.needs_rescale(acc) | rescaled, true)) break;
      // Beside two copies of P there are no registers to keep the scores in.
      if constexpr (Config::kDoubleBufferedP) softmax_.to_scores(scores = exponents);
      rescale_accumulators(softmax_.rescale(scores));
      wary_steps_ = kWarySteps;
    }
    if (Config::kDoubleBufferedP) await_pv();
    softmax_.accept(acc);
    drop(probs);
    acc_started_ = true;
    ++n_;
  }

  EXT_DEVICE void rescale_if_needed(Scores& scores) {
    --wary_steps_;
    if (!softmax_.will_need_rescale(scores)) return;
    wary_steps_ += kWarySteps;
    rescale_accumulators(softmax_.raise_maxima(scores));
  }

  EXT_DEVICE void rescale_accumulators(RowPair factors) {
    wgmma_wait<0>();
    fence_operand(acc_.values);
    acc_.scale_rows(factors);
  }

  // ptxas merges the two sides of a plain copy into one set of registers, which a running MMA
  // is then still reading. It cannot tell that the high flags are zero.
  EXT_DEVICE void take_second_probs() {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      probs_.words[i / 4][i % 4] = second_probs_.words[i / 4][i % 4] | next_flags_ >> 16;
    }
  }

  EXT_DEVICE bool next_is_plain() const {
    return !Config::kMaxScores && (next_flags_ & ~Step::kLast) == 0;
  }

  EXT_DEVICE void drop(Probs& probs) {
    if constexpr (Config::kDropout) {
      params_.extras.drop(probs, this->dropout_, first_row(step(n_).tile), step(n_).kv_start);
    }
  }

  template <bool WithPv>
  EXT_DEVICE void issue_mmas(Scores& scores, Probs& probs) {
    const auto tiles = this->await_keys();
    this->ping_pong_wait();
    this->issue_scores(scores, tiles);
    this->look_ahead(n_ + 1);
    if (WithPv) issue_pv(probs);
    this->ping_pong_arrive();
  }

  // Adds the previous step's weighted values.
  EXT_DEVICE void issue_pv(Probs& probs) {
    const u32 v = VTile::descriptor(shared_.v, (n_ - 1) % Kernel::kStages);
    // Adds zero. ptxas would keep this parity from the step before, in a register that it lacks.
    shared_.v_pipeline.wait_full(n_ - 1 + (Config::kDoubleBufferedP ? next_flags_ >> 16 << 8 : 0));
    fence_operand(probs.words);
    fence_operand(acc_.values);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      Wgmma<kVDim>::template issue<Value, true>(
          acc_.values, probs.words[i], v + VTile::offset(16 * i, 0), acc_started_ || i > 0);
    }
    wgmma_commit();
  }

  EXT_DEVICE void await_pv() {
    wgmma_wait<0>();
    fence_operand(acc_.values);
    shared_.v_pipeline.empty(n_ - 1).arrive_as_warp();
  }

  // For the tile that ended with the previous step: stores lse, and returns 1 / the row sums.
  EXT_DEVICE RowPair close_softmax() {
    const QueryTile tile = this->own_tile(n_ - 1);
    return store_totals(params_.output, params_.sizes, params_.extras, tile, this->queries(n_ - 1),
                        first_row(tile), softmax_.totals());
  }

  EXT_DEVICE void store_tile(RowPair inverse_row_sums) {
    const QueryTile tile = this->own_tile(n_ - 1);  // releasing V frees this step's slot too
    const StoredRows queries = this->queries(n_ - 1);
    await_pv();
    if (Kernel::first_column(params_.sizes, tile) < 0) {
#pragma unroll
      for (int i = 0; i < Config::kVDim / 2; ++i)
        acc_.values[i] = acc_.values[(i + 4) % (kVDim / 2)];
    }
    store_results<Config, typename Config::Output, Config::kVDim>(
        params_.output.out, queries, tile.head, first_row(tile), acc_, inverse_row_sums);
  }

  // How many more plain steps are wary. Each warp counts for itself, and each tile anew, so that
  // results do not depend on which CTA takes a tile.
  int wary_steps_;
  Probs probs_, second_probs_;
  Fragment<kVDim> acc_ = {};  // without a value, ptxas before 12.9 serialises every MMA
  bool acc_started_;          // false until a tile's first MMA, which overwrites them
};

}  // namespace ext::sm90
