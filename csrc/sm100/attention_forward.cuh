// Attention's forward pass on Blackwell.
//
// A CTA is persistent and runs one stream of steps (block_iterator.cuh). A tile has two halves
// of 128 queries, which share each block of keys, and ping-pong on the tensor cores:
//   tensor cores  | O0 += P0 V(n) | S0 = Q0 K(n + 1) | O1 += P1 V(n) | S1 = Q1 K(n + 1) |
//   softmax 0                                        | S0 to P0, for step n + 1         |
//   softmax 1     | S1 to P1, for step n             |
// An O of more than 128 columns leaves room for one half only. Its steps then alternate between
// S0 and S1, and warpgroup 2 has no work:
//   tensor cores  | O += P(n) V(n) | S(n + 2) | O += P(n + 1) V(n + 1) | S(n + 3) |
//   softmax       | S(n + 1) to P             | S(n + 2) to P                     |
//
// Roles
//   epilogue   warpgroup 0         scales a finished O, and writes it
//   softmax    warpgroups 1 and 2  a half each (attention_softmax.cuh)
//   scheduler  warp 12             claims tiles, reads the block mask, computes the mods' columns
//   producer   warp 13             one thread, which issues every TMA load
//   MMA warp   warp 14             one thread, which issues every MMA
//
// Pipeline  full: arrivals; who waits             empty: arrivals; who waits
//   step    the scheduler; all others             each of their warps; the scheduler
//   q k v   the producer and TMA; the MMA warp    the last MMA with it; the producer
//   scores  the MMA of S; that half's softmax     its 4 warps, when P is there; the MMA warp
//   acc     a tile's last O, and the 4 softmax    the 4 epilogue warps; the MMA warp, and the
//           warps with its factors; the epilogue  softmax before it writes the next factors
// The last two, and q, have an item for each half. The softmax arrives at early_probs when most of
// P is there, and the MMA warp starts on that. MMAs finish in order, so S needs no wait before it
// overwrites P, and with two halves a softmax that has S may rescale O.
//
// TMEM has S0, S1, O0 and O1, in 128 columns each. P replaces the start of its S.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/forward_params.cuh"
#include "sm100/attention_softmax.cuh"
#include "sm90/paged_tile.cuh"

namespace ext::sm100 {

// The blocks that either half sees, from a source that covers tiles of 128 x 128.
template <class Source, int Halves>
struct PairedBlocks {
  Source source;
  int q_len;

  EXT_DEVICE BlockState of_half(QueryTile tile, int half, int kv_start) const {
    return source.at(tile.batch, tile.head, min(tile.q_start + 128 * half, q_len - 1), kv_start);
  }

  struct Row {
    static constexpr bool kEveryBlock = true;
    const PairedBlocks& blocks;
    QueryTile tile;
    int count;

    EXT_DEVICE KeyBlock at(int i) const {
      const int kv_start = (count - 1 - i) * 128;
      const BlockState upper = blocks.of_half(tile, 0, kv_start);
      if (Halves == 1) return {kv_start, upper};
      return {kv_start, upper == blocks.of_half(tile, 1, kv_start) ? upper : kPartial};
    }
  };

  template <int Rows, int Keys>
  EXT_DEVICE Row open(QueryTile tile, int kv_end) const {
    return {*this, tile, (kv_end + 127) / 128};
  }
};

template <class Config>
struct AttentionForward {
  using Element = typename Config::Element;
  using ScoreMod = typename Config::ScoreMod;
  using MaskMod = typename Config::MaskMod;

  static constexpr int kHalf = 128, kHalves = Config::kHalves, kRows = kHalves * kHalf;
  static constexpr int kKeys = 128, kSteps = 8;
  static constexpr int kQStages = Config::kQStages;
  static constexpr int kKStages = Config::kKStages, kVStages = Config::kVStages;
  static constexpr Kind kKind = sizeof(Element) == 2 ? kF16 : kF8;
  // Tiles count in 16-bit units. An MMA takes whole swizzled rows of V, which zeros fill up.
  static constexpr int kQkUnits = ceil_div(Config::kQkDim * sizeof(Element), 32) * 16;
  static constexpr int kVUnits = ceil_div(Config::kVDim * sizeof(Element), 128) * 64;
  static constexpr int kKeysPerMma = 32 / sizeof(Element);
  static constexpr u32 kAccColumn = 2 * kKeys, kAccColumns = 2 * kVUnits / sizeof(Element);
  static_assert(kAccColumn + kHalves * kAccColumns <= 512, "the accumulators do not fit TMEM");

  using Softmax = RowSoftmax<Config, kKeys>;
  using QkTile = Tile<128, kQkUnits>;
  using VTile = Tile<kKeys, kVUnits>;

  using Params = ForwardParams<Config, TensorMap, PairedBlocks<typename Config::Blocks, kHalves>>;

  struct Shared {
    QkTile q[kQStages], k[kKStages];
    VTile v[kVStages];
    float factors[kHalves][kHalf];
    ForwardStep<Config> steps[kSteps][kHalves];
    ColumnVectors<ScoreMod, kKeys> score_columns[kSteps];
    ColumnVectors<MaskMod, kKeys> mask_columns[kSteps];
    Pipeline<kSteps> step_pipeline;
    Pipeline<kQStages> q_pipeline;
    Pipeline<kKStages> k_pipeline;
    Pipeline<kVStages> v_pipeline;
    Pipeline<2> scores_pipeline;
    Pipeline<kHalves> acc_pipeline;
    Barrier early_probs[2];
    ZeroFill zero_fill;
    // The producer reads a step's pages after it has released the step.
    Buffers<PagedBlock<kKeys, Config::kBoxRows>, Config::kPaged * 2 * kSteps> pages;
    Tmem<512, 4> tmem;

    EXT_DEVICE const ForwardStep<Config>& await_step(u32 n, int half = 0) {
      step_pipeline.wait_full(n);
      return steps[n % kSteps][half];
    }
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    if (!params.scheduler.has_tile_for_cta()) return;
    const int warp = warp_index();
    if (warp == 13 && elect_one()) {
      shared.step_pipeline.init(4 + 4 * kHalves + 2);
      shared.q_pipeline.init(1), shared.k_pipeline.init(1), shared.v_pipeline.init(1);
      shared.scores_pipeline.init(4), shared.acc_pipeline.init(4, 1 + 4);
      shared.early_probs[0].init(4), shared.early_probs[1].init(4);
      if (Config::kLengths || Config::kPaged) shared.zero_fill.init();
      fence_barrier_init();
    }
    shared.tmem.allocate();
    __syncthreads();
    if (warp < 4) {
      setmaxnreg_dec<40>();
      store(params, shared, warp);
    } else if (warp < 12) {
      setmaxnreg_inc<216>();
      if (warp / 8 < kHalves) exponentiate(params, shared, warp / 8);
    } else {
      setmaxnreg_dec<40>();
      if (warp == 12) schedule(params, shared);
      if (warp == 13 && elect_one()) load(params, shared);
      if (warp == 14 && elect_one()) MmaWarp{shared, shared.tmem.first()}.run();
    }
  }

  static EXT_DEVICE void schedule(const Params& params, Shared& shared) {
    u32 n = 0;
    const auto publish = [&](const ForwardStep<Config>& step) {
      const auto [batch, head, q_start] = step.tile;
      const u32 slot = shared.step_pipeline.stage(n), lane = threadIdx.x % 32;
      const ForwardStep<Config> own = of_half(params, step, lane % kHalves);
      const MappedRows queries = step.sequence.mapped_queries(params.sizes, batch);
      const bool is_outside = Config::kPacked && own.tile.q_start >= step.sequence.length;
      if ((step.flags & Step::kFirst) && lane < kHalves && !is_outside)
        QkTile::prefetch(params.q, own.tile.q_start + queries.row_shift, head, queries.batch);
      shared.step_pipeline.wait_empty(n);
      if (lane < kHalves) shared.steps[slot][lane] = own;
      if (!(step.flags & Step::kEnd)) shared.score_columns[slot].fill(params.mod_args, step);
      if (step.flags & Step::kNeedsMask) shared.mask_columns[slot].fill(params.mod_args, step);
      if constexpr (Config::kPaged) shared.pages[n % (2 * kSteps)].fill(params.pages, step);
      shared.step_pipeline.full(n++).arrive_as_warp();
    };
    schedule_own_tiles<kRows, kKeys, Config>(params, publish);
  }

  // A half that does not see the block treats all of it as beyond the boundary.
  static EXT_DEVICE ForwardStep<Config> of_half(const Params& params, ForwardStep<Config> step,
                                                int half) {
    const BlockState state = step.flags & Step::kNeedsMask
                                 ? params.blocks.of_half(step.tile, half, step.kv_start)
                                 : kFull;
    step.tile.q_start += kHalf * half;
    if (state == kMaskedOut) step.sequence.diagonal = -step.tile.q_start - kHalf;
    step.flags &= ~(Step::kNeedsMask | Step::kBoundary);
    if (state == kPartial) step.flags |= Step::kNeedsMask;
    if (step.sequence.cuts(step.tile.q_start, kHalf, step.kv_start, kKeys))
      step.flags |= Step::kBoundary;
    return step;
  }

  // In the order of use, in which a single half's V follows the next K.
  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    ForwardStep<Config> previous;
    for (u32 n = 0, halves = 0;; ++n) {
      const ForwardStep<Config> step = shared.await_step(n);
      const bool has_work = !(step.flags & Step::kEnd);
      if (has_work) {
        shared.step_pipeline.empty(n).arrive();
        load_keys(params, shared, step, n);
        const MappedRows queries = step.sequence.mapped_queries(params.sizes, step.tile.batch);
        const int row = step.tile.q_start + queries.row_shift;
        for (int half = 0; half < kHalves && (step.flags & Step::kFirst); ++half, ++halves) {
          shared.q_pipeline.wait_empty(halves);
          auto& tile = shared.q[halves % kQStages];
          Barrier& full = shared.q_pipeline.full(halves);
          if (Config::kPacked && row + kHalf * half >= params.sizes.q_len) {
            tile.load_zeros(full);
          } else {
            tile.load(params.q, full, row + kHalf * half, step.tile.head, queries.batch);
          }
        }
      }
      if (kHalves == 1 && n > 0) load_values(params, shared, previous, n - 1);
      if (!has_work) return;
      if (kHalves == 2) load_values(params, shared, step, n);
      previous = step;
    }
  }

  static EXT_DEVICE void load_keys(const Params& params, Shared& shared,
                                   const ForwardStep<Config>& step, u32 n) {
    const int kv_head = u32(step.tile.head) / params.sizes.heads_per_kv_head;
    const MappedRows keys = step.sequence.mapped_keys(params.sizes, step.tile.batch);
    shared.k_pipeline.wait_empty(n);
    QkTile& tile = shared.k[n % kKStages];
    Barrier& full = shared.k_pipeline.full(n);
    if constexpr (Config::kPaged) {
      shared.pages[n % (2 * kSteps)].load(tile, params.k, full, kv_head);
    } else if (Config::kPacked && step.kv_start >= step.sequence.length) {
      tile.load_zeros(full);
    } else {
      tile.load(params.k, full, step.kv_start + keys.row_shift, kv_head, keys.batch);
    }
  }

  static EXT_DEVICE void load_values(const Params& params, Shared& shared,
                                     const ForwardStep<Config>& step, u32 n) {
    const int kv_head = u32(step.tile.head) / params.sizes.heads_per_kv_head;
    const MappedRows keys = step.sequence.mapped_keys(params.sizes, step.tile.batch);
    shared.v_pipeline.wait_empty(n);
    VTile& tile = shared.v[n % kVStages];
    Barrier& full = shared.v_pipeline.full(n);
    if constexpr (Config::kPaged) {
      shared.pages[n % (2 * kSteps)].load_finite(tile, params.v, full, kv_head, shared.zero_fill);
    } else if (Config::kPacked && step.kv_start >= step.sequence.length) {
      tile.load_zeros(full);
    } else {
      shared.zero_fill.template load<Config::kLengths>(tile, params.v, full,
                                                       step.kv_start + keys.row_shift, kv_head,
                                                       keys.batch, step.sequence.length);
    }
  }

  struct MmaWarp {
    Shared& shared;
    const u32 tmem;
    u32 scored = 0, summed = 0;  // tiles that are done with Q, and with O

    EXT_DEVICE void run() {
      kHalves == 2 ? alternate_halves() : alternate_steps();
      await_last_commit(shared.acc_pipeline, kHalves * summed);
    }

    EXT_DEVICE void alternate_halves() {
      u32 flags = take_flags(0);
      multiply_keys(0, 0, flags), multiply_keys(0, 1, flags);
#pragma unroll 1
      for (u32 n = 0; !(flags & Step::kEnd); ++n) {
        const u32 next = take_flags(n + 1);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          multiply_values(n, half, flags);
          if (!(next & Step::kEnd)) multiply_keys(n + 1, half, next);
        }
        flags = next;
      }
    }

    EXT_DEVICE void alternate_steps() {
      u32 flags = take_flags(0);
      multiply_keys(0, 0, flags);
#pragma unroll 1
      for (u32 n = 0; !(flags & Step::kEnd); ++n) {
        const u32 next = take_flags(n + 1);
        if (!(next & Step::kEnd)) multiply_keys(n + 1, 0, next);
        multiply_values(n, 0, flags);
        flags = next;
      }
    }

    EXT_DEVICE u32 take_flags(u32 n) {
      const u32 flags = shared.await_step(n).flags;
      shared.step_pipeline.empty(n).arrive();
      return flags;
    }

    EXT_DEVICE void multiply_keys(u32 n, int half, u32 flags) {
      const u32 item = kHalves * scored + half, scores = kHalves * n + half;
      const bool is_last_half = half == kHalves - 1;
      const u64 q = k_major(shared.q[item % kQStages]);
      const u64 k = k_major(shared.k[n % kKStages]);
      if (flags & Step::kFirst) shared.q_pipeline.wait_full(item);
      if (half == 0) shared.k_pipeline.wait_full(n);
      fence_after_barrier();
#pragma unroll
      for (int unit = 0; unit < kQkUnits; unit += 16) {
        const u32 offset = QkTile::offset(0, unit);
        mma_ss<kKind>(tmem + kKeys * (scores % 2), q + offset, k + offset,
                      float_mma_descriptor<Element>(kKeys, false), unit > 0);
      }
      tcgen05_commit(shared.scores_pipeline.full(scores));
      if (flags & Step::kLast)
        tcgen05_commit(shared.q_pipeline.empty(item)), scored += is_last_half;
      if (is_last_half) tcgen05_commit(shared.k_pipeline.empty(n));
    }

    EXT_DEVICE void multiply_values(u32 n, int half, u32 flags) {
      constexpr int kEarlyMmas = Softmax::kEarlyKeys / kKeysPerMma;
      const u32 item = kHalves * summed + half, scores = kHalves * n + half;
      const bool is_last_half = half == kHalves - 1;
      const u64 v = mn_major(shared.v[n % kVStages]);
      if (half == 0) shared.v_pipeline.wait_full(n);
      if (flags & Step::kFirst) shared.acc_pipeline.wait_empty(item);
      if (kEarlyMmas) shared.early_probs[scores % 2].wait(scores / 2 % 2), fence_after_barrier();
#pragma unroll
      for (int i = 0; i < kKeys / kKeysPerMma; ++i) {
        if (i == kEarlyMmas) shared.scores_pipeline.wait_empty(scores + 2), fence_after_barrier();
        mma_ts<kKind>(tmem + kAccColumn + 128 * half, tmem + kKeys * (scores % 2) + 8 * i,
                      v + VTile::offset(kKeysPerMma * i, 0),
                      float_mma_descriptor<Element>(kAccColumns, true),
                      i > 0 || !(flags & Step::kFirst));
      }
      if (is_last_half) tcgen05_commit(shared.v_pipeline.empty(n));
      if (flags & Step::kLast)
        tcgen05_commit(shared.acc_pipeline.full(item)), summed += is_last_half;
    }
  };

  static EXT_DEVICE void exponentiate(const Params& params, Shared& shared, int half) {
    Softmax softmax(params.mod_args, params.extras, params.log2_scale);
    const u32 tmem = shared.tmem.own_lanes();
    for (u32 n = 0, item = half;; ++n) {
      const ForwardStep<Config>& step = shared.await_step(n, half);
      const u32 flags = __shfl_sync(kAllLanes, step.flags, 0), slot = n % kSteps;
      if (flags & Step::kEnd) return;
      if (flags & Step::kFirst) softmax.start_tile(params.sizes, step.tile);
      softmax.fetch(step);
      const u32 scores = kHalves * n + half, buffer = kHalves == 2 ? half : n % 2;
      const auto await_acc = [&] {
        // V(n - 1) is free when its MMA has finished.
        if (kHalves == 1) shared.v_pipeline.wait_empty(n - 1 + kVStages), fence_after_barrier();
      };
      shared.scores_pipeline.wait_full(scores);
      fence_after_barrier();
      softmax.exponentiate(step, flags, shared.score_columns[slot], shared.mask_columns[slot],
                           tmem + kKeys * buffer, tmem + kAccColumn + 128 * half, await_acc,
                           shared.early_probs[buffer]);
      hand_over(shared.scores_pipeline.empty(scores));
      if (flags & Step::kLast) {
        const RowPair factors =
            store_totals<WholeRow<kKeys>>(params.output, params.sizes, params.extras, step.tile,
                                          step.sequence.queries(params.sizes, step.tile.batch),
                                          softmax.query(), softmax.totals());
        shared.acc_pipeline.wait_empty(item);
        shared.factors[half][thread_index() % kHalf] = factors.of[0];
        shared.acc_pipeline.full(item).arrive_as_warp();
        item += kHalves;
      }
      shared.step_pipeline.empty(n).arrive_as_warp();
    }
  }

  // The epilogue's warps have few registers. So they keep no more of a step than this, and take
  // few columns at a time: fewer still of a split, which goes out in fp32.
  static constexpr int kPart = Config::kSplit ? 16 : 32;

  struct Destination {
    u16* head;
    int q_start, q_end, split;

    EXT_DEVICE Destination(const Params& params, const ForwardStep<Config>& step) {
      const RowOutput& out = params.output.out;
      const StoredRows queries = step.sequence.queries(params.sizes, step.tile.batch);
      const i64 offset = queries.batch * out.batch_stride + step.tile.head * out.head_stride;
      head = out.data + offset * (Config::kSplit ? sizeof(float) / sizeof(u16) : 1);
      q_start = step.tile.q_start, q_end = queries.end, split = queries.split;
    }
  };

  static EXT_DEVICE void store(const Params& params, Shared& shared, int warp) {
    for (u32 n = 0, item = 0;; ++n) {
      const ForwardStep<Config>& step = shared.await_step(n);
      const u32 flags = __shfl_sync(kAllLanes, step.flags, 0);
      if (flags & Step::kEnd) break;
      const Destination to(params, step);
      shared.step_pipeline.empty(n).arrive_as_warp();
#pragma unroll 1
      for (int half = 0; half < kHalves && (flags & Step::kLast); ++half, ++item) {
        shared.acc_pipeline.wait_full(item);
        fence_after_barrier();
        store_half(params, shared, to, half, 32 * warp);
        hand_over(shared.acc_pipeline.empty(item));
      }
    }
    shared.tmem.free();
  }

  static EXT_DEVICE void store_half(const Params& params, Shared& shared, const Destination& to,
                                    int half, int first_row) {
    constexpr int kWholeParts = Config::kVDim / kPart, kRest = Config::kVDim % kPart;
#pragma unroll 1
    for (int part = 0; part < 2 * kWholeParts; ++part)
      store_part<kPart>(params, shared, to, half, first_row + part % 2 * 16, part / 2 * kPart);
    if constexpr (kRest > 0) {
#pragma unroll 1
      for (int row = 0; row < 32; row += 16)
        store_part<kRest>(params, shared, to, half, first_row + row, kPart * kWholeParts);
    }
  }

  // Sixteen rows.
  template <int Columns>
  static EXT_DEVICE void store_part(const Params& params, Shared& shared, const Destination& to,
                                    int half, int first_row, int column) {
    Fragment<kPart> acc;
    start_loading(acc, shared.tmem.first() + (first_row << 16) + kAccColumn + 128 * half + column,
                  0);
    const int row = first_row + acc.first_row();
    const RowPair factors = {shared.factors[half][row], shared.factors[half][row + 8]};
    await_loads();
    fence_operand(acc.values);
    RowOutput out = params.output.out;
    out.data = to.head;
    store_results<Config, typename Config::Output, Columns, Config::kVDim>(
        out, {/*batch=*/0, to.q_end, to.split}, /*head=*/0, to.q_start + kHalf * half + row, acc,
        factors, column);
  }
};

}  // namespace ext::sm100
