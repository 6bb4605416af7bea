// Attention's forward pass on Hopper.
//
// A CTA is persistent and runs one stream of steps (block_iterator.cuh), which does not pause
// between tiles: the first scores of a tile are computed beside the last MMA of the one before.
//
// Roles
//   scheduler  warp 0              claims tiles, reads the block mask, computes the mods' columns
//   producer   warp 1              one thread, which issues every TMA load
//              warp 2              with kPaged, takes over V: one thread cannot issue so many boxes
//   consumers  warpgroups 1 and 2  64 query rows each: attention_16_bits.cuh or attention_fp8.cuh
// The consumers ping-pong to issue their MMAs, on named barriers 1 and 2.
//
// Pipeline  full: arrivals; who waits           empty: arrivals; who waits
//   step    the scheduler; producer, consumers  the producer, once its V is free; the scheduler
//   q       the producer and TMA; consumers     8 consumer warps, after the last S; the producer
//   k       the producer and TMA; consumers     8 consumer warps, when S is complete; the producer
//   v       the producer and TMA; consumers     8 consumer warps, when O is complete; the producer
// Only wgmma reads what TMA writes, so a stage is refilled without a proxy fence.
//
// Shared memory is the struct Shared; attention/kernels/forward_sm90.py chooses sizes that fit.
#pragma once

#include "attention/forward_params.cuh"
#include "attention/head_packing.cuh"
#include "sm90/attention_16_bits.cuh"
#include "sm90/attention_fp8.cuh"
#include "sm90/paged_tile.cuh"

namespace ext::sm90 {

template <class Config>
struct AttentionForward {
  using Element = typename Config::Element;
  using ScoreMod = typename Config::ScoreMod;
  using MaskMod = typename Config::MaskMod;

  static constexpr int kConsumers = 2;
  static constexpr int kRows = 64 * kConsumers;
  static constexpr int kHeadRows = kRows / Config::kTileHeads;  // see head_packing.cuh
  static constexpr int kKeys = Config::kKeys;
  // Beside FP8 queries and keys, values come from UpcastValues or else from TransposeValues.
  static constexpr bool kFp8Values = sizeof(typename Config::Value) == 1;
  // Tiles count in 16-bit units.
  static constexpr int kQkDim = ceil_div(Config::kQkDim * sizeof(Element), 32) * 16;
  static constexpr int kValueRows = round_up(Config::kVDim, 16);
  static constexpr int kVDim = kFp8Values ? round_up(Config::kVDim, 64) : kValueRows;
  static constexpr int kConstantRows = 8;  // ahead of FP8 values
  static constexpr int kStages = Config::kStages;
  static constexpr int kSteps = 8;
  static_assert(kSteps > kStages + 2, "the scheduler would wait for a step that waits for it");

  using QTile = Tile<kRows, kQkDim>;
  using KTile = Tile<kKeys, kQkDim>;
  using VTile = Tile<kFp8Values ? kConstantRows + kVDim : kKeys, kFp8Values ? kKeys / 2 : kVDim>;

  using Params = ForwardParams<Config, TensorMap>;

  struct Shared {
    QTile q[Config::kQStages];
    KTile k[kStages];
    VTile v[kStages];
    ForwardStep<Config> steps[kSteps];
    StagedColumns<ScoreMod, kKeys> score_columns[kSteps];
    StagedColumns<MaskMod, kKeys> mask_columns[kSteps];
    Pipeline<kSteps> step_pipeline;
    Pipeline<Config::kQStages> q_pipeline;
    Pipeline<kStages> k_pipeline, v_pipeline;
    ZeroFill zero_fill;
    Buffers<PagedBlock<kKeys, Config::kBoxRows>, Config::kPaged * kSteps> pages;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  // TMA is slow on rows that start 16 bytes past a sector, as every other head of a dim such as 72
  // does. Those are loaded from column -8, so that their padding lies ahead of them.
  static EXT_DEVICE int first_column(int kv_head) {
    return Config::kShiftsOddHeads ? -8 * (kv_head & 1) : 0;
  }
  static EXT_DEVICE int first_column(const AttentionSizes& sizes, QueryTile tile) {
    return first_column(u32(tile.head) / sizes.heads_per_kv_head);
  }

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    if (!params.scheduler.has_tile_for_cta()) return;
    const int warp = warp_index();
    if (warp == 1 && elect_one()) {
      shared.step_pipeline.init(1);
      shared.q_pipeline.init(4 * kConsumers);
      shared.k_pipeline.init(4 * kConsumers);
      shared.v_pipeline.init(4 * kConsumers);
      if (Config::kLengths || Config::kPaged) shared.zero_fill.init();
      fence_barrier_init();
    }
    __syncthreads();
    if (warp < 4) {
      setmaxnreg_dec<Config::kProducerRegisters>();
      if (warp == 0) schedule(params, shared);
      if (warp == 1 && elect_one()) load(params, shared);
      if constexpr (Config::kPaged)
        if (warp == 2 && elect_one()) load_paged_values(params, shared);
    } else {
      setmaxnreg_inc<Config::kConsumerRegisters>();
      if constexpr (kFp8Values) {
        Fp8Consumer<AttentionForward, Config>(params, shared, warp >= 8).run();
      } else {
        HalfConsumer<AttentionForward, Config>(params, shared, warp >= 8).run();
      }
    }
  }

  static EXT_DEVICE void schedule(const Params& params, Shared& shared) {
    u32 n = 0;
    const auto publish = [&](const ForwardStep<Config>& step) {
      const auto [batch, head, q_start] = step.tile;
      const u32 slot = shared.step_pipeline.stage(n);
      const MappedRows queries = step.sequence.mapped_queries(params.sizes, batch);
      if ((step.flags & Step::kFirst) && elect_one())
        QTile::prefetch(params.q, q_start + queries.row_shift, head, queries.batch);
      shared.step_pipeline.wait_empty(n);
      if (elect_one()) shared.steps[slot] = step;
      if (!(step.flags & Step::kEnd))
        shared.score_columns[slot].fill(params.mod_args, batch, head, step.kv_start);
      if (step.flags & Step::kNeedsMask)
        shared.mask_columns[slot].fill(params.mod_args, batch, head, step.kv_start);
      if constexpr (Config::kPaged) shared.pages[slot].fill(params.pages, step);
      shared.step_pipeline.full(n++).arrive_as_warp();
    };
    schedule_own_tiles<kHeadRows, kKeys, Config, kRows>(params, publish);
  }

  // Loads in the order of use: K(n), then V(n - 1).
  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    struct {
      int start, head, batch, end;
    } keys = {};
    const auto is_outside = [&](int row) {
      return Config::kPacked && row >= params.sizes.keys.length;
    };
    for (u32 n = 0, tiles = 0;; ++n) {
      shared.step_pipeline.wait_full(n);
      const ForwardStep<Config> step = shared.steps[shared.step_pipeline.stage(n)];
      const bool first = step.flags & Step::kFirst, end = step.flags & Step::kEnd;
      const auto values = keys;
      const MappedRows mapped = step.sequence.mapped_keys(params.sizes, step.tile.batch);
      keys.start = step.kv_start + mapped.row_shift;
      if (first) {
        keys.head = u32(step.tile.head) / params.sizes.heads_per_kv_head;
        keys.batch = mapped.batch;
        keys.end = step.sequence.length;
      }
      if (first && Config::kQStages > 1) load_q(params, shared, step, tiles++);
      if (!end) {
        shared.k_pipeline.wait_empty(n);
        KTile& tile = shared.k[n % kStages];
        if constexpr (Config::kPaged) {
          shared.pages[n % kSteps].load(tile, params.k, shared.k_pipeline.full(n), keys.head);
        } else if (is_outside(keys.start)) {
          tile.load_zeros(shared.k_pipeline.full(n));
        } else {
          tile.load(params.k, shared.k_pipeline.full(n), keys.start, keys.head, keys.batch,
                    first_column(keys.head));
        }
      }
      if (n > 0 && !Config::kPaged) {
        shared.v_pipeline.wait_empty(n - 1);
        VTile& tile = shared.v[(n - 1) % kStages];
        Barrier& full = shared.v_pipeline.full(n - 1);
        if constexpr (kFp8Values) {
          full.arrive_expecting(kValueRows * 128);
          tma_load(tile.address(0, kConstantRows), params.v, full, values.start / 2, 0, values.head,
                   values.batch);
        } else if (is_outside(values.start)) {
          tile.load_zeros(full);
        } else if constexpr (Config::kShiftsOddHeads) {
          tile.load(params.v, full, values.start, values.head, values.batch,
                    first_column(values.head));
        } else {
          shared.zero_fill.template load<Config::kLengths>(tile, params.v, full, values.start,
                                                           values.head, values.batch, values.end);
        }
        if (n > kStages) shared.step_pipeline.empty(n - 1 - kStages).arrive();
      }
      // A single Q buffer comes free later than those of K and V, which should not wait for it.
      if (first && Config::kQStages == 1) load_q(params, shared, step, tiles++);
      if (end) return;
    }
  }

  static EXT_DEVICE void load_paged_values(const Params& params, Shared& shared) {
    for (u32 n = 0, head = 0;; ++n) {
      shared.step_pipeline.wait_full(n);
      const ForwardStep<Config>& step = shared.steps[shared.step_pipeline.stage(n)];
      if (step.flags & Step::kEnd) return;
      if (step.flags & Step::kFirst) head = u32(step.tile.head) / params.sizes.heads_per_kv_head;
      shared.v_pipeline.wait_empty(n);
      shared.pages[n % kSteps].load_finite(shared.v[n % kStages], params.v,
                                           shared.v_pipeline.full(n), head, shared.zero_fill);
      if (n >= kStages) shared.step_pipeline.empty(n - kStages).arrive();
    }
  }

  static EXT_DEVICE void load_q(const Params& params, Shared& shared,
                                const ForwardStep<Config>& step, u32 n) {
    const MappedRows queries = step.sequence.mapped_queries(params.sizes, step.tile.batch);
    shared.q_pipeline.wait_empty(n);
    shared.q[shared.q_pipeline.stage(n)].load(params.q, shared.q_pipeline.full(n),
                                              step.tile.q_start + queries.row_shift, step.tile.head,
                                              queries.batch, first_column(params.sizes, step.tile));
  }
};

}  // namespace ext::sm90
