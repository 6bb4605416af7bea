// Attention's forward pass on Hopper.
//
// A thread block is persistent and runs one stream of steps (block_walk.cuh), which does not pause
// between tiles: the first scores of a tile are computed beside the last product of the one before.
//
// Roles
//   walker     warp 0              claims tiles, reads the block mask, computes the mods' columns
//   loader     warp 1              one thread, which issues every TMA load
//   consumers  warpgroups 1 and 2  64 query rows each
//
// A consumer's timetable for step n
//   tensor cores  | S = Q K(n) | O += P(n-1) V(n-1) |     the other consumer's two products     |
//   its warps     | look ahead | mods, softmax, round to P(n)      | store O if a tile has ended |
// The consumers take turns to issue their products, on named barriers 1 and 2.
//
// Ring    full: arrivals; who waits            empty: arrivals; who waits
//   step  the walker; loader and consumers     the loader, once that step's V is free; the walker
//   q     the loader and TMA; consumers        8 consumer warps, after a tile's last S; the loader
//   k     the loader and TMA; consumers        8 consumer warps, when S is complete; the loader
//   v     the loader and TMA; consumers        8 consumer warps, when O is complete; the loader
// Only TMA writes the tiles and only wgmma reads them, so there is no proxy fence.
//
// Shared memory is the struct Shared; plans/tiles.py chooses sizes that fit.
#pragma once

#include "common/apply_mods.cuh"
#include "common/softmax.cuh"
#include "common/store_rows.cuh"
#include "sm90/tile.cuh"

namespace ext::sm90 {

template <class Config>
struct AttentionForward {
  using Element = typename Config::Element;
  using ScoreMod = typename Config::ScoreMod;
  using MaskMod = typename Config::MaskMod;

  static constexpr int kConsumers = 2;
  static constexpr int kRows = 64 * kConsumers;
  static constexpr int kKeys = Config::kKeys;
  // Tiles count in 16-bit units. FP8 values arrive transposed, from TransposeValues.
  static constexpr bool kIsFp8 = sizeof(Element) == 1;
  static constexpr int kQkDim = (Config::kQkDim * sizeof(Element) + 31) / 32 * 16;
  static constexpr int kVDim = (Config::kVDim + 15) / 16 * 16;
  static constexpr int kKeyUnits = kKeys * sizeof(Element) / 2;
  static constexpr int kStages = Config::kStages;
  static constexpr int kSteps = 8;
  static_assert(kSteps > kStages + 2, "the walker would wait for a step that waits for it");

  static_assert(!(Config::kSpareWeights && ScoreMod::kActive),
                "a mod's scores, finfo.min for one, may not survive the way through exponents");

  using QTile = Tile<kRows, kQkDim>;
  using KTile = Tile<kKeys, kQkDim>;
  using VTile = Tile<kIsFp8 ? kVDim : kKeys, kIsFp8 ? kKeyUnits : kVDim>;

  struct Params {
    TensorMap q, k, v;
    AttentionOutput output;
    AttentionSizes sizes;
    Extras<Config> extras;
    TileOrder order;
    typename Config::Blocks blocks;
    float log2_scale;  // applied after the score_mod
    typename Config::ModArgs mod_args;
  };

  struct Shared {
    QTile q[Config::kQStages];
    KTile k[kStages];
    VTile v[kStages];
    Step steps[kSteps];
    StagedColumns<ScoreMod, kKeys> score_columns[kSteps];
    StagedColumns<MaskMod, kKeys> mask_columns[kSteps];
    Ring<kSteps> step_ring;
    Ring<Config::kQStages> q_ring;
    Ring<kStages> k_ring, v_ring;
    Scrubber scrubber;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (warp == 1 && elect_one()) {
      prefetch_tensor_map(params.q);
      prefetch_tensor_map(params.k);
      prefetch_tensor_map(params.v);
      shared.step_ring.init(1);
      shared.q_ring.init(4 * kConsumers);
      shared.k_ring.init(4 * kConsumers);
      shared.v_ring.init(4 * kConsumers);
      if (Config::kLengths) shared.scrubber.init();
      fence_barrier_init();
    }
    __syncthreads();
    if (warp < 4) {
      shrink_registers<Config::kProducerRegisters>();
      if (warp == 0) walk(params, shared);
      if (warp == 1 && elect_one()) load(params, shared);
    } else {
      grow_registers<Config::kConsumerRegisters>();
      Consumer(params, shared, warp >= 8).run();
    }
  }

  static EXT_DEVICE void walk(const Params& params, Shared& shared) {
    u32 n = 0;
    const auto publish = [&](const Step& step) {
      const auto [batch, head, q_start] = step.tile;
      const u32 slot = shared.step_ring.stage(n);
      if ((step.flags & Step::kFirst) && elect_one())
        QTile::prefetch(params.q, q_start, head, batch);
      shared.step_ring.wait_empty(n);
      if (elect_one()) shared.steps[slot] = step;
      if (!(step.flags & Step::kEnd))
        shared.score_columns[slot].fill(params.mod_args, batch, head, step.kv_start);
      if (step.flags & Step::kMasked)
        shared.mask_columns[slot].fill(params.mod_args, batch, head, step.kv_start);
      shared.step_ring.full(n++).arrive_as_warp();
    };
    walk_own_tiles<kRows, kKeys>(params, publish);
  }

  // Loads in the order of use: K(n), then V(n - 1).
  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    struct {
      int start, head, batch, end;
    } keys = {};
    for (u32 n = 0, tiles = 0;; ++n) {
      shared.step_ring.wait_full(n);
      const Step step = shared.steps[shared.step_ring.stage(n)];
      const bool first = step.flags & Step::kFirst, end = step.flags & Step::kEnd;
      const auto values = keys;
      keys.start = step.kv_start;
      if (first) {
        keys.head = u32(step.tile.head) / params.sizes.heads_per_kv_head;
        keys.batch = step.tile.batch;
        keys.end = step.limits.length;
      }
      if (first && Config::kQStages > 1) load_q(params, shared, step, tiles++);
      if (!end) {
        shared.k_ring.wait_empty(n);
        shared.k[n % kStages].load(params.k, shared.k_ring.full(n), keys.start, keys.head,
                                   keys.batch);
      }
      if (n > 0) {
        shared.v_ring.wait_empty(n - 1);
        VTile& tile = shared.v[(n - 1) % kStages];
        Barrier& full = shared.v_ring.full(n - 1);
        if constexpr (kIsFp8) {
          tile.load(params.v, full, 0, values.head, values.batch, values.start / 2);
        } else {
          shared.scrubber.template load<Config::kLengths>(tile, params.v, full, values.start,
                                                          values.head, values.batch, values.end);
        }
        if (n > kStages) shared.step_ring.empty(n - 1 - kStages).arrive();
      }
      // A single Q buffer comes free later than those of K and V, which should not wait for it.
      if (first && Config::kQStages == 1) load_q(params, shared, step, tiles++);
      if (end) return;
    }
  }

  static EXT_DEVICE void load_q(const Params& params, Shared& shared, const Step& step, u32 n) {
    shared.q_ring.wait_empty(n);
    shared.q[shared.q_ring.stage(n)].load(params.q, shared.q_ring.full(n), step.tile.q_start,
                                          step.tile.head, step.tile.batch);
  }

  class Consumer {
   public:
    EXT_DEVICE Consumer(const Params& params, Shared& shared, bool is_second)
        : params_(params), shared_(shared), is_second_(is_second), softmax_(params.log2_scale) {}

    EXT_DEVICE void run() {
      if (is_second_) pass_turn();
      look_ahead(0);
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
      if (!is_second_) await_turn();  // leaves no barrier half arrived at
      issue_sums(weights_);
      store_tile(close_softmax());
    }

   private:
    using Scores = Fragment<kKeys>;
    using Weights = Operand<kKeyUnits>;

    // Any step: it may start a tile, and it may hide some scores.
    template <bool FollowsAnother>
    EXT_DEVICE void general_step() {
      const u32 flags = next_flags_;
      const bool first = !FollowsAnother || (flags & Step::kFirst);
      if (first) shared_.q_ring.wait_full(++tile_);
      Scores scores;
      issue_products<FollowsAnother>(scores, weights_);
      RowPair inverse_sums = {};
      if (first) {
        if (FollowsAnother) inverse_sums = close_softmax();
        start_tile(step(n_).tile);
      }
      score_mod_.fetch(params_.mod_args, step(n_).kv_start);
      const auto [q, kv_start] = await_scores<FollowsAnother>(scores, flags);
      if (MaskMod::kActive && (flags & Step::kMasked)) {
        mask_mod_.apply(params_.mod_args, shared_.mask_columns[n_ % kSteps], scores, q, kv_start);
      }
      if (flags & Step::kClipped) {
        clip_scores(scores, Config::kLengths ? step(n_).limits : params_.sizes.keys, q, kv_start);
      }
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
      scores.template pack<Element>(weights_);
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
      await_scores<true>(scores, flags);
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
      for (int i = 0; i < kKeyUnits / 4; ++i) {
        weights_.words[i / 4][i % 4] = spare_weights_.words[i / 4][i % 4] | next_flags_ >> 16;
      }
    }

    EXT_DEVICE const Step& step(u32 n) const { return shared_.steps[n % kSteps]; }

    EXT_DEVICE void look_ahead(u32 n) {
      shared_.step_ring.wait_full(n);
      next_flags_ = __shfl_sync(kAllLanes, step(n).flags, 0);
    }

    EXT_DEVICE bool next_is_plain() const {
      return !Config::kMaxScores && (next_flags_ & ~Step::kLast) == 0;
    }

    EXT_DEVICE void drop(Weights& weights) {
      if constexpr (Config::kDropout) {
        params_.extras.drop(weights, dropout_, first_row(step(n_).tile), step(n_).kv_start);
      }
    }

    EXT_DEVICE int first_row(QueryTile tile) const {
      return tile.q_start + 16 * (thread_index() / 32 - 4) + Scores::first_row();
    }

    EXT_DEVICE void start_tile(QueryTile tile) {
      softmax_.reset();
      dropout_ = params_.extras.dropout(params_.sizes, tile.batch, tile.head);
      product_scale_ = params_.extras.product_scale(params_.sizes, tile.batch, tile.head);
      if (Config::kScales && !ScoreMod::kActive)
        softmax_.set_scale(params_.log2_scale * product_scale_);
      score_mod_.start(params_.mod_args, tile, first_row(tile));
      mask_mod_.start(params_.mod_args, tile, first_row(tile));
    }

    EXT_DEVICE void await_turn() { named_barrier_sync<1, 2, 256>(is_second_); }
    EXT_DEVICE void pass_turn() { named_barrier_arrive<2, 1, 256>(is_second_); }

    template <bool WithSums>
    EXT_DEVICE void issue_products(Scores& scores, Weights& weights) {
      const u32 q = QTile::descriptor(shared_.q, shared_.q_ring.stage(tile_)) +
                    QTile::offset(64 * is_second_, 0);
      const u32 k = KTile::descriptor(shared_.k, n_ % kStages);
      shared_.k_ring.wait_full(n_);
      await_turn();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kQkDim / 16; ++i) {
        Wgmma<kKeys>::template issue<Element, false>(scores.values, q + QTile::offset(0, 16 * i),
                                                     k + KTile::offset(0, 16 * i), i > 0);
      }
      wgmma_commit();
      look_ahead(n_ + 1);
      if (WithSums) issue_sums(weights);
      pass_turn();
    }

    // Adds the previous step's weighted values.
    EXT_DEVICE void issue_sums(Weights& weights) {
      const u32 v = VTile::descriptor(shared_.v, (n_ - 1) % kStages);
      shared_.v_ring.wait_full(n_ - 1);
      pin(weights.words);
      pin(sums_.values);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kKeyUnits / 16; ++i) {
        const u32 offset = kIsFp8 ? VTile::offset(0, 16 * i) : VTile::offset(16 * i, 0);
        Wgmma<kVDim>::template issue<Element, !kIsFp8>(sums_.values, weights.words[i], v + offset,
                                                       sums_started_ || i > 0);
      }
      wgmma_commit();
    }

    // Also applies the score_mod. Returns the thread's first row and the step's first key.
    template <bool SumsRunning>
    EXT_DEVICE int2 await_scores(Scores& scores, u32 flags) {
      const int q = first_row(step(n_).tile), kv_start = step(n_).kv_start;
      // ptxas would serialise every product if one were running during a mod's loop.
      wgmma_wait<SumsRunning && !ScoreMod::kRolled && !MaskMod::kRolled>();
      pin(scores.values);
      shared_.k_ring.empty(n_).arrive_as_warp();
      shared_.q_ring.empty(tile_).arrive_as_warp(flags & Step::kLast);
      if constexpr (ScoreMod::kActive) {
        if (Config::kScales) scores.scale_rows({product_scale_, product_scale_});
        score_mod_.apply(params_.mod_args, shared_.score_columns[n_ % kSteps], scores, q, kv_start);
      }
      return {q, kv_start};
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
                                                         first_row(tile), params_.sizes.q_len,
                                                         sums_, inverse_sums);
    }

    const Params& params_;
    Shared& shared_;
    const bool is_second_;
    u32 n_ = 0;       // the current step
    u32 tile_ = ~0u;  // how many tiles came before the current one
    u32 next_flags_;
    OnlineSoftmax<Element> softmax_;
    Dropout dropout_;
    float product_scale_;
    TileMod<ScoreMod, kKeys> score_mod_;
    TileMod<MaskMod, kKeys> mask_mod_;
    Weights weights_, spare_weights_;
    Fragment<kVDim> sums_;
    bool sums_started_;  // false until a tile's first product, which overwrites them
  };
};

}  // namespace ext::sm90
