// Attention's forward pass on Blackwell.
//
// A CTA is persistent and runs one stream of steps (block_iterator.cuh). A tile has two halves
// of 128 queries, which share each block of keys, and ping-pong on the tensor cores:
//   tensor cores  | O0 += P0 V(n) | S0 = Q0 K(n + 1) | O1 += P1 V(n) | S1 = Q1 K(n + 1) |
//   softmax 0                                        | S0 to P0, for step n + 1         |
//   softmax 1     | S1 to P1, for step n             |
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
// The last two, and q, have an item for each half. MMAs finish in order, so S needs no wait
// before it overwrites P, and a softmax that has S may rescale O.
//
// TMEM has S0, S1, O0 and O1, in 128 columns each. P replaces the start of its S.
#pragma once

#include "attention/epilogue.cuh"
#include "sm100/attention_softmax.cuh"

namespace ext::sm100 {

// The blocks that either half sees, from a source that covers tiles of 128 x 128.
template <class Source>
struct PairedBlocks {
  Source source;
  int q_len;

  EXT_DEVICE BlockState of_half(QueryTile tile, int half, int kv_start) const {
    return source.at(tile.batch, tile.head, min(tile.q_start + 128 * half, q_len - 1), kv_start);
  }

  struct Row {
    const PairedBlocks& blocks;
    QueryTile tile;
    int count;

    EXT_DEVICE KeyBlock at(int i) const {
      const int kv_start = (count - 1 - i) * 128;
      const BlockState upper = blocks.of_half(tile, 0, kv_start);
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

  static constexpr int kHalf = 128, kRows = 2 * kHalf, kKeys = 128, kSteps = 8;
  static constexpr int kStages = Config::kStages, kQStages = Config::kQStages;
  static constexpr Kind kKind = sizeof(Element) == 2 ? kHalves : kBytes;
  // Tiles count in 16-bit units. An MMA takes whole swizzled rows of V, which zeros fill up.
  static constexpr int kQkUnits = Config::kQkDim * sizeof(Element) / 2;
  static constexpr int kVUnits = (Config::kVDim * sizeof(Element) + 127) / 128 * 64;
  static constexpr int kKeysPerMma = 32 / sizeof(Element);
  static constexpr u32 kAccColumn = 2 * kKeys;

  using QkTile = Tile<128, kQkUnits>;
  using VTile = Tile<kKeys, kVUnits>;

  struct Params {
    TensorMap q, k, v;
    AttentionOutput output;
    AttentionSizes sizes;
    Extras<Config> extras;
    TileScheduler scheduler;
    PairedBlocks<typename Config::Blocks> blocks;
    float log2_scale;  // applied after the score_mod
    typename Config::ModArgs mod_args;
  };

  struct Shared {
    QkTile q[kQStages], k[kStages];
    VTile v[kStages];
    float factors[2][kHalf];
    Step steps[kSteps][2];
    ColumnVectors<ScoreMod, kKeys> score_columns[kSteps];
    ColumnVectors<MaskMod, kKeys> mask_columns[kSteps];
    Pipeline<kSteps> step_pipeline;
    Pipeline<kQStages> q_pipeline;
    Pipeline<kStages> k_pipeline, v_pipeline;
    Pipeline<2> scores_pipeline, acc_pipeline;
    ZeroFill zero_fill;
    Tmem<512, 4> tmem;

    EXT_DEVICE const Step& await_step(u32 n, int half = 0) {
      step_pipeline.wait_full(n);
      return steps[n % kSteps][half];
    }
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (warp == 13 && elect_one()) {
      prefetch_tensor_map(params.q);
      prefetch_tensor_map(params.k);
      prefetch_tensor_map(params.v);
      shared.step_pipeline.init(12 + 2);
      shared.q_pipeline.init(1), shared.k_pipeline.init(1), shared.v_pipeline.init(1);
      shared.scores_pipeline.init(4), shared.acc_pipeline.init(4, 1 + 4);
      if (Config::kLengths) shared.zero_fill.init();
      fence_barrier_init();
    }
    shared.tmem.allocate();
    __syncthreads();
    if (warp < 4) {
      setmaxnreg_dec<40>();
      store(params, shared, warp);
    } else if (warp < 12) {
      setmaxnreg_inc<216>();
      exponentiate(params, shared, warp / 8);
    } else {
      setmaxnreg_dec<40>();
      if (warp == 12) schedule(params, shared);
      if (warp == 13 && elect_one()) load(params, shared);
      if (warp == 14 && elect_one()) MmaWarp{shared, shared.tmem.first()}.run();
    }
  }

  static EXT_DEVICE void schedule(const Params& params, Shared& shared) {
    u32 n = 0;
    const auto publish = [&](const Step& step) {
      const auto [batch, head, q_start] = step.tile;
      const u32 slot = shared.step_pipeline.stage(n), lane = threadIdx.x % 32;
      const Step own = of_half(params, step, lane % 2);
      if ((step.flags & Step::kFirst) && lane < 2)
        QkTile::prefetch(params.q, own.tile.q_start, head, batch);
      shared.step_pipeline.wait_empty(n);
      if (lane < 2) shared.steps[slot][lane] = own;
      if (!(step.flags & Step::kEnd)) shared.score_columns[slot].fill(params.mod_args, step);
      if (step.flags & Step::kNeedsMask) shared.mask_columns[slot].fill(params.mod_args, step);
      shared.step_pipeline.full(n++).arrive_as_warp();
    };
    schedule_own_tiles<kRows, kKeys>(params, publish);
  }

  // A half that does not see the block treats all of it as beyond the boundary.
  static EXT_DEVICE Step of_half(const Params& params, Step step, int half) {
    const BlockState state = step.flags & Step::kNeedsMask
                                 ? params.blocks.of_half(step.tile, half, step.kv_start)
                                 : kFull;
    step.tile.q_start += kHalf * half;
    if (state == kMaskedOut) step.limits.diagonal = -step.tile.q_start - kHalf;
    step.flags &= ~(Step::kNeedsMask | Step::kBoundary);
    if (state == kPartial) step.flags |= Step::kNeedsMask;
    if (step.kv_start + kKeys > step.limits.end_for(step.tile.q_start))
      step.flags |= Step::kBoundary;
    return step;
  }

  // In the order of use.
  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    for (u32 n = 0, halves = 0;; ++n) {
      const Step step = shared.await_step(n);
      if (step.flags & Step::kEnd) return;
      shared.step_pipeline.empty(n).arrive();
      const int batch = step.tile.batch, head = step.tile.head, q_start = step.tile.q_start;
      const int kv_head = u32(head) / params.sizes.heads_per_kv_head;
      const auto load_q = [&](int half) {
        if (!(step.flags & Step::kFirst)) return;
        shared.q_pipeline.wait_empty(halves);
        shared.q[halves % kQStages].load(params.q, shared.q_pipeline.full(halves),
                                         q_start + kHalf * half, head, batch);
        ++halves;
      };
      shared.k_pipeline.wait_empty(n);
      shared.k[n % kStages].load(params.k, shared.k_pipeline.full(n), step.kv_start, kv_head,
                                 batch);
      load_q(0), load_q(1);
      shared.v_pipeline.wait_empty(n);
      shared.zero_fill.template load<Config::kLengths>(shared.v[n % kStages], params.v,
                                                       shared.v_pipeline.full(n), step.kv_start,
                                                       kv_head, batch, step.limits.length);
    }
  }

  struct MmaWarp {
    Shared& shared;
    const u32 tmem;
    u32 scored = 0, summed = 0;  // tiles that are done with Q, and with O

    EXT_DEVICE void run() {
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
      await_last_commit(shared.acc_pipeline, 2 * summed);
    }

    EXT_DEVICE u32 take_flags(u32 n) {
      const u32 flags = shared.await_step(n).flags;
      shared.step_pipeline.empty(n).arrive();
      return flags;
    }

    EXT_DEVICE void multiply_keys(u32 n, int half, u32 flags) {
      const u32 item = 2 * scored + half;
      const u64 q = with_contiguous_k(shared.q[item % kQStages].address(0, 0));
      const u64 k = with_contiguous_k(shared.k[n % kStages].address(0, 0));
      if (flags & Step::kFirst) shared.q_pipeline.wait_full(item);
      if (half == 0) shared.k_pipeline.wait_full(n);
      fence_after_barrier();
#pragma unroll
      for (int unit = 0; unit < kQkUnits; unit += 16) {
        const u32 offset = QkTile::offset(0, unit);
        mma_ss<kKind>(tmem + kKeys * half, q + offset, k + offset,
                      float_mma_descriptor<Element>(kKeys, false), unit > 0);
      }
      tcgen05_commit(shared.scores_pipeline.full(2 * n + half));
      if (flags & Step::kLast) tcgen05_commit(shared.q_pipeline.empty(item)), scored += half;
      if (half == 1) tcgen05_commit(shared.k_pipeline.empty(n));
    }

    EXT_DEVICE void multiply_values(u32 n, int half, u32 flags) {
      const u32 item = 2 * summed + half;
      const u64 v = with_contiguous_n(shared.v[n % kStages].address(0, 0),
                                      VTile::kAtoms > 1 ? VTile::kAtomBytes : 0);
      if (half == 0) shared.v_pipeline.wait_full(n);
      if (flags & Step::kFirst) shared.acc_pipeline.wait_empty(item);
      shared.scores_pipeline.wait_empty(2 * (n + 1) + half);
      fence_after_barrier();
#pragma unroll
      for (int i = 0; i < kKeys / kKeysPerMma; ++i) {
        mma_ts<kKind>(tmem + kAccColumn + 128 * half, tmem + kKeys * half + 8 * i,
                      v + VTile::offset(kKeysPerMma * i, 0),
                      float_mma_descriptor<Element>(2 * kVUnits / sizeof(Element), true),
                      i > 0 || !(flags & Step::kFirst));
      }
      if (half == 1) tcgen05_commit(shared.v_pipeline.empty(n));
      if (flags & Step::kLast) tcgen05_commit(shared.acc_pipeline.full(item)), summed += half;
    }
  };

  static EXT_DEVICE void exponentiate(const Params& params, Shared& shared, int half) {
    RowSoftmax<Config, kKeys> softmax(params.mod_args, params.extras, params.log2_scale);
    const u32 tmem = shared.tmem.own_lanes() + 128 * half;
    for (u32 n = 0, item = half;; ++n) {
      const Step& step = shared.await_step(n, half);
      const u32 flags = __shfl_sync(kAllLanes, step.flags, 0), slot = n % kSteps;
      if (flags & Step::kEnd) return;
      if (flags & Step::kFirst) softmax.start_tile(params.sizes, step.tile);
      softmax.fetch(step);
      shared.scores_pipeline.wait_full(2 * n + half);
      fence_after_barrier();
      softmax.template exponentiate<Config::kVDim>(step, flags, shared.score_columns[slot],
                                                   shared.mask_columns[slot], tmem,
                                                   tmem + kAccColumn);
      hand_over(shared.scores_pipeline.empty(2 * n + half));
      if (flags & Step::kLast) {
        const RowPair factors =
            store_totals<WholeRow<kKeys>>(params.output, params.sizes, params.extras, step.tile,
                                          softmax.query(), softmax.totals());
        shared.acc_pipeline.wait_empty(item);
        shared.factors[half][thread_index() % kHalf] = factors.of[0];
        shared.acc_pipeline.full(item).arrive_as_warp();
        item += 2;
      }
      shared.step_pipeline.empty(n).arrive_as_warp();
    }
  }

  static EXT_DEVICE void store(const Params& params, Shared& shared, int warp) {
    for (u32 n = 0, item = 0;; ++n) {
      const Step& step = shared.await_step(n);
      const u32 flags = __shfl_sync(kAllLanes, step.flags, 0);
      if (flags & Step::kEnd) break;
#pragma unroll 1
      for (int half = 0; half < 2 && (flags & Step::kLast); ++half, ++item) {
        shared.acc_pipeline.wait_full(item);
        fence_after_barrier();
        store_half(params, shared, step.tile, half, 32 * warp);
        hand_over(shared.acc_pipeline.empty(item));
      }
      shared.step_pipeline.empty(n).arrive_as_warp();
    }
    shared.tmem.free();
  }

  static EXT_DEVICE void store_half(const Params& params, Shared& shared, QueryTile tile, int half,
                                    int first_row) {
    const u32 tmem = shared.tmem.own_lanes() + kAccColumn + 128 * half;
#pragma unroll 1
    for (int vector = 0; vector < Config::kVDim / 16; ++vector) {
      const int lower = vector % 2, column = vector / 2 * 32;
      Fragment<32> acc;
      start_loading(acc, tmem + column, lower);
      const int row = first_row + 16 * lower + acc.first_row();
      const RowPair factors = {shared.factors[half][row], shared.factors[half][row + 8]};
      RowOutput output = params.output.out;
      output.data += column;
      await_loads();
      fence_operand(acc.values);
      store_rows<typename Config::Output, 32>(output, tile.batch, tile.head,
                                              tile.q_start + kHalf * half + row, params.sizes.q_len,
                                              acc, factors);
    }
  }
};

}  // namespace ext::sm100
