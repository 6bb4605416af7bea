// The consumers of Hopper's attention forward for values of 16 bits. Queries and keys may be FP8.
// attention_forward.cuh has the other roles.
//
// A consumer's timetable for step n
//   tensor cores  | S = Q K(n) | O += P(n-1) V(n-1) |     the other consumer's two products     |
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
  using Weights = Operand<kKeys>;

  static_assert(!(Config::kSpareWeights && Config::ScoreMod::kActive),
                "a mod's scores, finfo.min for one, may not survive the way through exponents");

 public:
  using Base::Base;

  EXT_DEVICE void run() {
    this->start();
    general_step</*FollowsAnother=*/false>();
    while (true) {
      // With a spare set of weights, a step writes one while the running product reads the other.
      while (next_is_plain()) {
        Weights& written = Config::kSpareWeights ? spare_weights_ : weights_;
        plain_step(weights_, written);
        if constexpr (Config::kSpareWeights) {
          if (!next_is_plain()) {
            take_spare_weights();
            break;
          }
          plain_step(spare_weights_, weights_);
        }
      }
      if (next_flags_ & Step::kEnd) break;
      general_step</*FollowsAnother=*/true>();
    }
    this->end();
    issue_sums(weights_);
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
    issue_products<FollowsAnother>(scores, weights_);
    RowPair inverse_sums = {};
    if (first) {
      if (FollowsAnother) inverse_sums = close_softmax();
      this->start_tile(step(n_).tile);
    }
    score_mod_.fetch(params_.mod_args, step(n_).kv_start);
    const auto [q, kv_start] = this->template await_scores<FollowsAnother>(scores, flags);
    this->hide_scores(scores, flags, q, kv_start);
    const RowPair factors = softmax_.rebase(scores);
    softmax_.to_exponents(scores);
    softmax_.accept(softmax_.weigh_in_place(scores));
    pin(scores.values);
    // Read again, since the masks need every predicate register.
    sums_started_ = FollowsAnother && !(step(n_).flags & Step::kFirst);
    // The wait is in each branch, or ptxas would move it ahead of the exponentials.
    if (FollowsAnother && !sums_started_) {
      store_tile(inverse_sums);
    } else if (FollowsAnother) {
      await_sums();
      sums_.scale_rows(factors);
    }
    scores.template pack<Value>(weights_);
    drop(weights_);
    ++n_;
  }

  // A step in the middle of a tile with every score visible, which is most steps. It tries the
  // reference that the softmax has, and goes back to the scores if that will not do.
  EXT_DEVICE void plain_step(Weights& previous, Weights& weights) {
    const u32 flags = next_flags_;
    score_mod_.fetch(params_.mod_args, step(n_).kv_start);
    Scores scores;
    issue_products<true>(scores, previous);
    this->template await_scores<true>(scores, flags);
    if (!Config::kSpareWeights) {
      await_sums();
      pin(scores.values);
    }
    // A loop, since ptxas merges two copies of the weights with a move for each register.
    RowPair sums;
#pragma unroll 1
    for (int rebased = 0;; rebased = opaque(1)) {
      Scores exponents = scores;
      softmax_.to_exponents(exponents);
      sums = softmax_.weigh_into(weights, exponents);
      pin(weights.words);
      if (__builtin_expect(!softmax_.needs_rebase(sums) | rebased, true)) break;
      // Beside the spare weights there are no registers to keep the scores in.
      if constexpr (Config::kSpareWeights) softmax_.to_scores(scores = exponents);
      const RowPair factors = softmax_.rebase(scores);
      wgmma_wait<0>();
      pin(sums_.values);
      sums_.scale_rows(factors);
    }
    if (Config::kSpareWeights) await_sums();
    softmax_.accept(sums);
    drop(weights);
    sums_started_ = true;
    ++n_;
  }

  // ptxas merges the two sides of a plain copy into one set of registers, which a running product
  // is then still reading. It cannot tell that the high flags are zero.
  EXT_DEVICE void take_spare_weights() {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      weights_.words[i / 4][i % 4] = spare_weights_.words[i / 4][i % 4] | next_flags_ >> 16;
    }
  }

  EXT_DEVICE bool next_is_plain() const {
    return !Config::kMaxScores && (next_flags_ & ~Step::kLast) == 0;
  }

  EXT_DEVICE void drop(Weights& weights) {
    if constexpr (Config::kDropout) {
      params_.extras.drop(weights, this->dropout_, first_row(step(n_).tile), step(n_).kv_start);
    }
  }

  template <bool WithSums>
  EXT_DEVICE void issue_products(Scores& scores, Weights& weights) {
    const auto tiles = this->await_keys();
    this->await_turn();
    this->issue_scores(scores, tiles);
    this->look_ahead(n_ + 1);
    if (WithSums) issue_sums(weights);
    this->pass_turn();
  }

  // Adds the previous step's weighted values.
  EXT_DEVICE void issue_sums(Weights& weights) {
    const u32 v = VTile::descriptor(shared_.v, (n_ - 1) % Kernel::kStages);
    shared_.v_ring.wait_full(n_ - 1);
    pin(weights.words);
    pin(sums_.values);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      Wgmma<kVDim>::template issue<Value, true>(
          sums_.values, weights.words[i], v + VTile::offset(16 * i, 0), sums_started_ || i > 0);
    }
    wgmma_commit();
  }

  EXT_DEVICE void await_sums() {
    wgmma_wait<0>();
    pin(sums_.values);
    shared_.v_ring.empty(n_ - 1).arrive_as_warp();
  }

  // For the tile that ended with the previous step: stores lse, and returns 1 / the row sums.
  EXT_DEVICE RowPair close_softmax() {
    const QueryTile tile = step(n_ - 1).tile;
    return store_totals(params_.output, params_.sizes, params_.extras, tile, first_row(tile),
                        softmax_.totals());
  }

  EXT_DEVICE void store_tile(RowPair inverse_sums) {
    const QueryTile tile = step(n_ - 1).tile;  // releasing V frees this step's slot too
    await_sums();
    store_rows<typename Config::Output, Config::kVDim>(params_.output.out, tile.batch, tile.head,
                                                       first_row(tile), params_.sizes.q_len, sums_,
                                                       inverse_sums);
  }

  Weights weights_, spare_weights_;
  Fragment<kVDim> sums_ = {};  // without a value, ptxas before 12.9 serialises every product
  bool sums_started_;          // false until a tile's first product, which overwrites them
};

}  // namespace ext::sm90
