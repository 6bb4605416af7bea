// Attention's forward pass on Hopper.
//
// A thread block is persistent and runs one stream of steps (block_walk.cuh), which does not pause
// between tiles: the first scores of a tile are computed beside the last product of the one before.
//
// Roles
//   walker     warp 0       claims tiles, reads the block mask, computes the mods' column values
//   loader     warp 1       one thread, which issues every TMA load
//   consumers  warpgroups 1 and up, 64 query rows each
//
// A consumer's timetable for step n
//   tensor cores   | S = Q K(n) | O += P(n-1) V(n-1) |   the other consumers' products
//   the warps      |            | mods and softmax of S        | rescale or store O, round P(n)
// Consumers take turns to issue their products, so that one's softmax covers the other's products.
//
// Rings      filled by                 emptied by
//   steps    walker                    loader, once the consumers have released that step's V
//   q        loader, TMA bytes         each consumer warp, after the tile's last read
//   k        loader, TMA bytes         each consumer warp, when S is complete
//   v        loader, TMA bytes         each consumer warp, when O is complete
// Consumers do not wait on `steps`: the loader has done so before it arrives on `k`.
//
// Shared memory is the struct Shared; attention/tiles.py chooses sizes that fit.
#pragma once

#include "common/apply_mods.cuh"
#include "common/store_rows.cuh"
#include "sm90/tile.cuh"

namespace ext::sm90 {

template <class Config>
struct AttentionForward {
  using Element = typename Config::Element;
  using ScoreMod = typename Config::ScoreMod;
  using MaskMod = typename Config::MaskMod;

  static constexpr int kConsumers = Config::kConsumers;
  static constexpr int kRows = 64 * kConsumers;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kQkDim = (Config::kQkDim + 15) / 16 * 16;
  static constexpr int kVDim = (Config::kVDim + 15) / 16 * 16;
  static constexpr int kStages = Config::kStages;
  static constexpr int kSteps = 8;
  static_assert(kSteps > kStages + 1, "the walker would wait for a step that waits for it");

  using QTile = Tile<kRows, kQkDim>;
  using KTile = Tile<kKeys, kQkDim>;
  using VTile = Tile<kKeys, kVDim>;

  struct Params {
    TensorMap q, k, v;
    AttentionOutput output;
    AttentionSizes sizes;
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
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    extern __shared__ __align__(1024) u8 shared_bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
    // The shuffle tells the compiler that this is alike in all lanes.
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (warp == 1 && elect_one()) {
      prefetch_tensor_map(params.q);
      prefetch_tensor_map(params.k);
      prefetch_tensor_map(params.v);
      shared.step_ring.init(1);
      shared.q_ring.init(4 * kConsumers);
      shared.k_ring.init(4 * kConsumers);
      shared.v_ring.init(4 * kConsumers);
      fence_barrier_init();
    }
    __syncthreads();
    if (warp < 4) {
      shrink_registers<Config::kProducerRegisters>();
      if (warp == 0) walk(params, shared);
      if (warp == 1 && elect_one()) load(params, shared);
    } else {
      grow_registers<Config::kConsumerRegisters>();
      Consumer(params, shared, warp - 4).run();
    }
  }

  static EXT_DEVICE void walk(const Params& params, Shared& shared) {
    u32 n = 0;
    walk_steps<kRows, kKeys>(params.sizes, params.order, params.blocks, [&](const Step& step) {
      const u32 slot = shared.step_ring.stage(n);
      if (Config::kPrefetchQ && (step.flags & Step::kFirst) && elect_one()) {
        QTile::prefetch(params.q, step.tile.q_start, step.tile.head, step.tile.batch);
      }
      shared.step_ring.wait_empty(n);
      if (elect_one()) shared.steps[slot] = step;
      if (!(step.flags & Step::kEnd)) shared.score_columns[slot].fill(params.mod_args, step);
      if (step.flags & Step::kMasked) shared.mask_columns[slot].fill(params.mod_args, step);
      shared.step_ring.full(n++).arrive_as_warp();
    });
  }

  // Loads in the order of use: K(n), then V(n - 1).
  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    int kv_start = 0, kv_head = 0, batch = 0;
    for (u32 n = 0, tiles = 0;; ++n) {
      shared.step_ring.wait_full(n);
      const Step step = shared.steps[shared.step_ring.stage(n)];
      const int v_start = kv_start, v_head = kv_head, v_batch = batch;
      kv_start = step.kv_start;
      if (step.flags & Step::kFirst) {
        batch = step.tile.batch;
        kv_head = u32(step.tile.head) / params.sizes.heads_per_kv_head;
      }
      shared.k_ring.wait_empty(n);
      if (step.flags & Step::kEnd) {
        shared.k_ring.full(n).arrive();
      } else {
        shared.k[n % kStages].load(params.k, shared.k_ring.full(n), kv_start, kv_head, batch);
      }
      if (Config::kQStages > 1 && (step.flags & Step::kFirst)) load_q(params, shared, step, tiles++);
      if (n > 0) {
        shared.v_ring.wait_empty(n - 1);
        shared.v[(n - 1) % kStages].load(params.v, shared.v_ring.full(n - 1), v_start, v_head,
                                         v_batch);
        if (n > kStages) shared.step_ring.empty(n - 1 - kStages).arrive();
      }
      // A single Q buffer comes free later than V's, which should not wait behind it.
      if (Config::kQStages == 1 && (step.flags & Step::kFirst)) load_q(params, shared, step, tiles++);
      if (step.flags & Step::kEnd) return;
    }
  }

  static EXT_DEVICE void load_q(const Params& params, Shared& shared, const Step& step, u32 n) {
    shared.q_ring.wait_empty(n);
    shared.q[shared.q_ring.stage(n)].load(params.q, shared.q_ring.full(n), step.tile.q_start,
                                          step.tile.head, step.tile.batch);
  }

  class Consumer {
   public:
    EXT_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp), softmax_(params.log2_scale) {}

    EXT_DEVICE void run() {
      if (warp_ / 4 == kConsumers - 1) pass_turn();
      u32 flags = await_step();
      await_turn();
      issue_scores();
      wgmma_commit();  // stands in for the product of a step before the first
      pass_turn();
      bool sums_started;
      while (true) {
        finish_step(flags);
        sums_started = !(flags & Step::kFirst);
        ++n_;
        flags = await_step();
        if (flags & Step::kEnd) break;
        if (Config::kEarlyV) shared_.v_ring.wait_full(n_ - 1);
        await_turn();
        issue_scores();
        if (!Config::kEarlyV) shared_.v_ring.wait_full(n_ - 1);
        if (Config::kTurns == 2) pass_turn();
        issue_sums(sums_started);
        if (Config::kTurns != 2) pass_turn();
      }
      if (warp_ / 4 == 0) await_turn();  // leaves no barrier half arrived at
      shared_.v_ring.wait_full(n_ - 1);
      issue_sums(sums_started);
      const RowTotals totals = softmax_.totals();
      const QueryTile tile = step(n_ - 1).tile;
      wgmma_wait<0>();
      pin(sums_.values);
      store(tile, totals);
    }

   private:
    EXT_DEVICE const Step& step(u32 n) const { return shared_.steps[n % kSteps]; }

    EXT_DEVICE int first_row(QueryTile tile) const {
      return tile.q_start + 16 * warp_ + Fragment<kKeys>::first_row();
    }

    EXT_DEVICE void await_turn() {
      if (Config::kTurns) named_barrier_sync(1 + warp_ / 4, 256);
    }
    EXT_DEVICE void pass_turn() {
      if (Config::kTurns) named_barrier_arrive(1 + (warp_ / 4 + 1) % kConsumers, 256);
    }

    // Waits for step n's K, and for Q when it starts a tile. Returns its flags.
    EXT_DEVICE u32 await_step() {
      shared_.k_ring.wait_full(n_);
      const u32 flags = __shfl_sync(kAllLanes, step(n_).flags, 0);
      if (flags & Step::kFirst) {
        shared_.q_ring.wait_full(++tile_);
        if constexpr (Config::kQInRegisters) {
          const int lane = threadIdx.x % 32;
          const QTile& q = shared_.q[shared_.q_ring.stage(tile_)];
#pragma unroll
          for (int i = 0; i < kQkDim / 16; ++i) {
            load_matrices(q_[i], q.piece(16 * warp_ + lane % 16, 16 * i + lane / 16 * 8));
          }
          shared_.q_ring.empty(tile_).arrive_as_warp();
        }
      }
      return flags;
    }

    EXT_DEVICE void issue_scores() {
      const u32 q =
          shared_.q[shared_.q_ring.stage(tile_)].descriptor() + QTile::offset(warp_ / 4 * 64, 0);
      const u32 k = shared_.k[n_ % kStages].descriptor();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kQkDim / 16; ++i) {
        const u32 b = k + KTile::offset(0, 16 * i);
        if constexpr (Config::kQInRegisters) {
          Wgmma<kKeys>::template issue<Element, false>(scores_.values, q_[i], b, i > 0);
        } else {
          Wgmma<kKeys>::template issue<Element, false>(scores_.values, q + QTile::offset(0, 16 * i),
                                                       b, i > 0);
        }
      }
      wgmma_commit();
    }

    EXT_DEVICE void issue_sums(bool started) {
      const u32 v = shared_.v[(n_ - 1) % kStages].descriptor();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) {
        Wgmma<kVDim>::template issue<Element, true>(sums_.values, weights_[i],
                                                    v + VTile::offset(16 * i, 0), started || i > 0);
      }
      wgmma_commit();
    }

    // With both products running: turns step n's scores into weights, and readies the sums for them.
    EXT_DEVICE void finish_step(u32 flags) {
      RowTotals finished;
      if (flags & Step::kFirst) {
        finished = softmax_.totals();
        softmax_.reset();
        const QueryTile tile = step(n_).tile;
        q_row_ = first_row(tile);
        score_mod_.start(params_.mod_args, tile, q_row_);
        mask_mod_.start(params_.mod_args, tile, q_row_);
      }
      const int kv_start = step(n_).kv_start;

      wgmma_wait<1>();
      pin(scores_.values);
      shared_.k_ring.empty(n_).arrive_as_warp();
      if (!Config::kQInRegisters && (flags & Step::kLast)) {
        shared_.q_ring.empty(tile_).arrive_as_warp();
      }
      modify_scores(flags, kv_start);
      float factors[2];
      const bool rescale = softmax_.update(scores_, factors);
      pin(scores_.values);

      if (flags & Step::kFirst) {
        const QueryTile tile = step(n_ > 0 ? n_ - 1 : 0).tile;
        await_sums();
        if (n_ > 0) store(tile, finished);
      } else {
        await_sums();
        if (rescale) sums_.scale_rows(factors);
      }
      scores_.template pack<Element>(weights_);
      pin(weights_);
      pin(sums_.values);
    }

    EXT_DEVICE void modify_scores(u32 flags, int kv_start) {
      const u32 slot = n_ % kSteps;
      if constexpr (ScoreMod::kActive) {
        score_mod_.apply(params_.mod_args, shared_.score_columns[slot], scores_, q_row_, kv_start);
      }
      if (MaskMod::kActive && (flags & Step::kMasked)) {
        mask_mod_.apply(params_.mod_args, shared_.mask_columns[slot], scores_, q_row_, kv_start);
      }
      if (flags & Step::kClipped) clip_scores(scores_, params_.sizes, q_row_, kv_start);
    }

    EXT_DEVICE void await_sums() {
      wgmma_wait<0>();
      pin(sums_.values);
      if (n_ > 0) shared_.v_ring.empty(n_ - 1).arrive_as_warp();
    }

    EXT_DEVICE void store(QueryTile tile, const RowTotals& totals) {
      store_rows<Element, Config::kVDim>(params_.output, params_.sizes, tile, first_row(tile),
                                         sums_, totals);
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;  // among the consumers' warps
    u32 n_ = 0;       // the current step
    u32 tile_ = ~0u;  // how many tiles came before the current one
    int q_row_;
    OnlineSoftmax softmax_;
    TileMod<ScoreMod> score_mod_;
    TileMod<MaskMod> mask_mod_;
    u32 q_[kQkDim / 16][4];
    Fragment<kKeys> scores_;
    u32 weights_[kKeys / 16][4];
    Fragment<kVDim> sums_;
  };
};

}  // namespace ext::sm90
