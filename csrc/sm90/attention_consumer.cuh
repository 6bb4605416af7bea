// What the consumers of Hopper's attention forward share, whatever the element: following the
// stream of steps, the ping-pong, and the way from Q and K to the scores that the softmax sees.
#pragma once

#include "attention/apply_mods.cuh"
#include "attention/epilogue.cuh"
#include "attention/head_packing.cuh"
#include "attention/softmax.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tile.cuh"

namespace ext::sm90 {

template <class Kernel, class Config>
class ForwardConsumer {
  using Element = typename Config::Element;
  using ScoreMod = typename Config::ScoreMod;
  using MaskMod = typename Config::MaskMod;
  using Params = typename Kernel::Params;
  using Shared = typename Kernel::Shared;
  using QTile = typename Kernel::QTile;
  using KTile = typename Kernel::KTile;
  static constexpr int kKeys = Kernel::kKeys, kSteps = Kernel::kSteps;
  static constexpr bool kPacksHeads = Config::kTileHeads > 1;

 public:
  EXT_DEVICE ForwardConsumer(const Params& params, Shared& shared, bool is_second)
      : params_(params), shared_(shared), is_second_(is_second), softmax_(params.log2_scale) {}

 protected:
  using Scores = Fragment<kKeys>;

  EXT_DEVICE void start() {
    if (is_second_) ping_pong_arrive();
    look_ahead(0);
  }

  // Leaves no barrier half arrived at.
  EXT_DEVICE void end() {
    if (!is_second_) ping_pong_wait();
  }

  EXT_DEVICE const ForwardStep<Config>& step(u32 n) const { return shared_.steps[n % kSteps]; }

  // A step's tile with this warp's head, or for a spare warp with the tile's first.
  EXT_DEVICE QueryTile own_tile(u32 n) const {
    QueryTile tile = step(n).tile;
    if (kPacksHeads && has_head(tile)) tile.head += own_row() / Kernel::kHeadRows;
    return tile;
  }

  EXT_DEVICE StoredRows queries(u32 n) const {
    StoredRows rows = step(n).sequence.queries(params_.sizes, step(n).tile.batch);
    if (!has_head(step(n).tile)) rows.end = step(n).tile.q_start;
    return rows;
  }

  static EXT_DEVICE u32 own_row() { return 16 * (thread_index() / 32 - 4); }

  EXT_DEVICE bool has_head(QueryTile tile) const {
    return !Config::kSpareWarps ||
           has_packed_head(params_.sizes, tile, own_row() / Kernel::kHeadRows);
  }

  EXT_DEVICE void look_ahead(u32 n) {
    shared_.step_pipeline.wait_full(n);
    next_flags_ = __shfl_sync(kAllLanes, step(n).flags, 0);
  }

  EXT_DEVICE int first_row(QueryTile tile) const {
    return tile.q_start + (kPacksHeads ? own_row() % Kernel::kHeadRows : own_row()) +
           Scores::first_row();
  }

  EXT_DEVICE void await_queries() { shared_.q_pipeline.wait_full(++tile_); }

  EXT_DEVICE void start_tile(QueryTile tile) {
    softmax_.reset();
    dropout_ = params_.extras.dropout(params_.sizes, tile.batch, tile.head);
    logit_scale_ = params_.extras.logit_scale(params_.sizes, tile.batch, tile.head);
    if (Config::kScales && !ScoreMod::kActive)
      softmax_.set_scale(params_.log2_scale * logit_scale_);
    score_mod_.start(params_.mod_args, tile, first_row(tile));
    mask_mod_.start(params_.mod_args, tile, first_row(tile));
  }

  EXT_DEVICE void ping_pong_wait() { named_barrier_sync<1, 2, 256>(is_second_); }
  EXT_DEVICE void ping_pong_arrive() { named_barrier_arrive<2, 1, 256>(is_second_); }

  struct Descriptors {
    u32 q, k;
  };

  EXT_DEVICE Descriptors await_keys() {
    const u32 q = QTile::descriptor(shared_.q, shared_.q_pipeline.stage(tile_)) +
                  QTile::offset(64 * is_second_, 0);
    const u32 k = KTile::descriptor(shared_.k, n_ % Kernel::kStages);
    shared_.k_pipeline.wait_full(n_);
    return {q, k};
  }

  static EXT_DEVICE void issue_scores(Scores& scores, Descriptors tiles) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < Kernel::kQkDim / 16; ++i) {
      Wgmma<kKeys>::template issue<Element, false>(scores.values,
                                                   tiles.q + QTile::offset(0, 16 * i),
                                                   tiles.k + KTile::offset(0, 16 * i), i > 0);
    }
    wgmma_commit();
  }

  // Also applies the score_mod. Returns the thread's first row and the step's first key.
  template <bool MmaRunning>
  EXT_DEVICE int2 await_scores(Scores& scores, u32 flags) {
    const int q = first_row(step(n_).tile), kv_start = step(n_).kv_start;
    // ptxas would serialise every MMA if one were running during a mod's loop.
    wgmma_wait<MmaRunning && !ScoreMod::kRolled && !MaskMod::kRolled>();
    fence_operand(scores.values);
    shared_.k_pipeline.empty(n_).arrive_as_warp();
    shared_.q_pipeline.empty(tile_).arrive_as_warp(flags & Step::kLast);
    if constexpr (ScoreMod::kActive) {
      if (Config::kScales) scores.scale_rows({logit_scale_, logit_scale_});
      score_mod_.apply(params_.mod_args, shared_.score_columns[n_ % kSteps], scores, q, kv_start);
    }
    return {q, kv_start};
  }

  EXT_DEVICE void mask_scores(Scores& scores, u32 flags, int q, int kv_start) {
    if (MaskMod::kActive && (flags & Step::kNeedsMask)) {
      mask_mod_.apply(params_.mod_args, shared_.mask_columns[n_ % kSteps], scores, q, kv_start);
    }
    if (flags & Step::kBoundary) {
      constexpr bool kVaries = Config::kLengths || Config::kPacked;
      mask_boundary(scores, kVaries ? step(n_).sequence : params_.extras.sequence(params_.sizes, 0),
                    q, kv_start);
    }
  }

  const Params& params_;
  Shared& shared_;
  const bool is_second_;
  u32 n_ = 0;       // the current step
  u32 tile_ = ~0u;  // how many tiles came before the current one
  u32 next_flags_;
  OnlineSoftmax<typename Config::Value> softmax_;
  Dropout dropout_;
  float logit_scale_;
  TileMod<ScoreMod, kKeys> score_mod_;
  TileMod<MaskMod, kKeys> mask_mod_;
};

}  // namespace ext::sm90
