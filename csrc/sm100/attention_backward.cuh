// One pass of attention's backward on Blackwell. attention/backward_passes.py combines the passes.
// sm90/attention_backward_producer.cuh says what a pass computes.
//
// A CTA is persistent. With all three gradients, a step's five MMAs hide its arithmetic:
//   tensor cores  | dV(n) | S(n + 1) | dK(n) | dQ(n) | dP(n + 1) |
//   gradients     | dS(n)            | P(n + 1)                  |
//   epilogue                                         | dQ(n), to global memory
//
// Roles
//   epilogue   warpgroup 0         sends each step's dQ, and writes a finished tile's gradients
//   gradients  warpgroups 1 and 2  16 rows a warp (attention_gradients.cuh)
//   scheduler  warp 12             claims tiles, reads the sparsity map, computes the mods' columns
//   producer   warp 13             one thread, which issues every TMA load
//   MMA warp   warp 14             one thread, which issues every MMA
//
// Pipeline   full: arrivals; who waits           empty: arrivals; who waits
//   step     the scheduler; all others           12 warps; the scheduler
//   row, v   the producer and TMA; the MMA warp  the last MMA with it; the producer
//   qk       as v, and the gradient warps wait   as v
//   scores   the MMA of S; the gradient warps    those 8, when P is there; the MMA warp
//   d_probs  the MMA of dP; the gradient warps   those 8, when dS is there; the MMA warp
//   dq       the MMA of dQ; the epilogue         its 4 warps, when they have it; the MMA warp
//   acc      a tile's last MMA; the epilogue     its 4 warps, when they have it; the MMA warp
// MMAs finish in order. So none waits before it overwrites P or dS, and the warps that have
// dP(n + 1) may overwrite dS(n) in shared memory.
//
// TMEM has S, dP, dV and dK. P replaces the start of S, and dS that of dP. dQ follows dK if there
// is room, and otherwise replaces dP.
#pragma once

#include "sm100/attention_gradients.cuh"
#include "sm90/attention_backward_producer.cuh"

namespace ext::sm100 {

template <class Config>
struct AttentionBackward {
  using Element = typename Config::Element;
  using Producer = BackwardProducer<Config>;
  using Params = typename Producer::Params;
  using QkRows = typename Producer::QkRows;
  using VRows = typename Producer::VRows;

  static constexpr int kRows = Producer::kRows, kColumns = Config::kColumns;
  static constexpr int kSteps = Producer::kSteps;
  static constexpr bool kQkGradient = Config::kQkGradient, kVGradient = Config::kVGradient;
  static constexpr bool kFusedDq = Config::kFusedDq;
  // An MMA takes whole swizzled rows of an MN-major operand, which zeros fill up.
  static constexpr int kQkWidth = 64 * QkRows::kAtoms, kVWidth = 64 * VRows::kAtoms;

  static constexpr u32 kDProbsColumn = kColumns;
  static constexpr u32 kVAccColumn = kDProbsColumn + kQkGradient * kColumns;
  static constexpr u32 kQkAccColumn = kVAccColumn + kVGradient * kVWidth;
  static constexpr u32 kSpareColumn = kQkAccColumn + kQkGradient * kQkWidth;
  static constexpr bool kDqReplacesDProbs = kFusedDq && kSpareColumn + kQkWidth > 512;
  static constexpr u32 kDqColumn = kDqReplacesDProbs ? kDProbsColumn : kSpareColumn;
  static_assert(kSpareColumn <= 512, "the accumulators do not fit TMEM");
  static_assert(!kFusedDq || (kQkGradient && kColumns == 128 && kQkWidth <= 128),
                "dQ has a lane for each query, and fits dP's columns");

  // The epilogue has the rest of 192, and needs most where it holds a step's dQ.
  static constexpr int kSchedulerRegisters = Config::kKvStationary ? 40 : 48;

  using Gradients = StepGradients<Config, kDProbsColumn>;
  // A part of 16 queries' dQ, in the order of dq_accumulator.cuh.
  using OutgoingDq = float4[Config::kOutgoingDims * 4];

  struct Shared {
    QkRows qk_rows[Config::kRowStages];
    typename Producer::QkColumns qk_columns[Config::kStages];
    typename Producer::VColumns v_columns[Config::kVStages];
    Buffers<VRows, kQkGradient * Config::kRowStages> v_rows;
    Buffers<Tile<kRows, 64>, kFusedDq * kColumns / 64> d_scores;
    Buffers<OutgoingDq[2], 4 * kFusedDq> outgoing;
    alignas(16) QueryStats stats[Config::kStages][kColumns];
    BackwardStep<Config> steps[kSteps];
    typename Gradients::Staged staged[kSteps];
    Pipeline<kSteps> step_pipeline;
    Pipeline<Config::kRowStages> row_pipeline;
    Pipeline<Config::kStages> qk_pipeline;
    Pipeline<Config::kVStages> v_pipeline;
    Pipeline<1> scores_pipeline, d_probs_pipeline, dq_pipeline, acc_pipeline;
    ZeroFill zero_fill;
    Tmem<512, 4> tmem;

    EXT_DEVICE const BackwardStep<Config>& await_step(u32 n) {
      step_pipeline.wait_full(n);
      return steps[n % kSteps];
    }
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    if (!params.scheduler.has_tile_for_cta()) return;
    const int warp = warp_index();
    if (warp == 13 && elect_one()) {
      shared.step_pipeline.init(4 + 8);
      shared.row_pipeline.init(1), shared.qk_pipeline.init(1), shared.v_pipeline.init(1);
      shared.scores_pipeline.init(8), shared.d_probs_pipeline.init(8);
      shared.dq_pipeline.init(4), shared.acc_pipeline.init(4);
      shared.zero_fill.init();
      fence_barrier_init();
    }
    shared.tmem.allocate();
    __syncthreads();
    if (warp < 4) {
      setmaxnreg_inc<192 - kSchedulerRegisters>();
      Epilogue{params, shared}.run();
    } else if (warp < 12) {
      setmaxnreg_inc<160>();
      find_gradients(params, shared);
    } else {
      setmaxnreg_dec<kSchedulerRegisters>();
      if (warp == 12) Producer::schedule(params, shared);
      if (warp == 13 && elect_one()) Producer::load(params, shared);
      if (warp == 14 && elect_one()) MmaWarp{shared, shared.tmem.first()}.run();
    }
  }

  static EXT_DEVICE void find_gradients(const Params& params, Shared& shared) {
    Gradients gradients(params.in, shared.tmem.own_lanes());
    for (u32 n = 0;; ++n) {
      const BackwardStep<Config>& step = shared.await_step(n);
      const u32 flags = __shfl_sync(kAllLanes, step.flags, 0);
      if (flags & Step::kEnd) return;
      if (Config::kKvStationary) shared.qk_pipeline.wait_full(n);  // for the QueryStats
      gradients.take_step(shared, n, flags);
      shared.step_pipeline.empty(n).arrive_as_warp();
    }
  }

  struct MmaWarp {
    Shared& shared;
    const u32 tmem;
    u32 tile = 0;

    EXT_DEVICE void run() {
      u32 flags = shared.await_step(0).flags;
      issue_scores(0, flags, tile);
#pragma unroll 1
      for (u32 n = 0; !(flags & Step::kEnd); ++n) {
        if constexpr (kQkGradient) issue_d_probs(n, flags);
        shared.scores_pipeline.wait_empty(n + 1);
        if constexpr (kVGradient) issue_v_gradient(n, flags);
        const u32 next = shared.await_step(n + 1).flags;
        const bool is_last = flags & Step::kLast, has_next = !(next & Step::kEnd);
        // A single buffer is refilled only after the MMAs below.
        const bool scores_first = Config::kStages > 1 && (Config::kRowStages > 1 || !is_last);
        if (has_next && scores_first) issue_scores(n + 1, next, tile + is_last);
        if constexpr (kQkGradient) issue_qk_gradient(n, flags);
        tcgen05_commit(shared.qk_pipeline.empty(n));
        if constexpr (kFusedDq) issue_dq(n, flags);
        if (is_last) {
          tcgen05_commit(shared.row_pipeline.empty(tile));
          tcgen05_commit(shared.acc_pipeline.full(tile++));
        }
        if (has_next && !scores_first) issue_scores(n + 1, next, tile);
        flags = next;
      }
      await_last_commit(shared.acc_pipeline, tile);
    }

    // Adds a zero that ptxas cannot see. It would otherwise compute all descriptors of single
    // buffers ahead of the loop, and spill them.
    static EXT_DEVICE u64 anew(u64 descriptor, u32 flags) {
      return descriptor >> 32 << 32 | u32(descriptor) + (flags >> 31);
    }

    template <int Dim, class Rows, class Columns>
    static EXT_DEVICE void multiply(u32 result, const Rows& rows, const Columns& columns,
                                    u32 flags) {
      const u64 a = anew(k_major(rows), flags), b = anew(k_major(columns), flags);
      fence_after_barrier();
#pragma unroll
      for (int i = 0; i < Dim; i += 16) {
        mma_ss<kF16>(result, a + Rows::offset(0, i), b + Columns::offset(0, i),
                     float_mma_descriptor<Element>(kColumns, false), i > 0);
      }
    }

    template <class Columns>
    static EXT_DEVICE void accumulate(u32 acc, u32 operand, const Columns& columns, u32 flags) {
      const u64 b = anew(mn_major(columns), flags);
      fence_after_barrier();
#pragma unroll
      for (int i = 0; i < kColumns; i += 16) {
        mma_ts<kF16>(acc, operand + i / 2, b + Columns::offset(i, 0),
                     float_mma_descriptor<Element>(64 * Columns::kAtoms, true),
                     i > 0 || !(flags & Step::kFirst));
      }
    }

    EXT_DEVICE void issue_scores(u32 n, u32 flags, u32 its_tile) {
      if (flags & Step::kFirst) shared.row_pipeline.wait_full(its_tile);
      shared.qk_pipeline.wait_full(n);
      multiply<Producer::kQkDim>(tmem, shared.qk_rows[shared.row_pipeline.stage(its_tile)],
                                 shared.qk_columns[shared.qk_pipeline.stage(n)], flags);
      tcgen05_commit(shared.scores_pipeline.full(n));
    }

    EXT_DEVICE void issue_d_probs(u32 n, u32 flags) {
      shared.v_pipeline.wait_full(n);
      if (kDqReplacesDProbs) shared.dq_pipeline.wait_empty(n);
      multiply<Producer::kVDim>(tmem + kDProbsColumn,
                                shared.v_rows[shared.row_pipeline.stage(tile)],
                                shared.v_columns[shared.v_pipeline.stage(n)], flags);
      tcgen05_commit(shared.d_probs_pipeline.full(n));
      if (!kVGradient) tcgen05_commit(shared.v_pipeline.empty(n));
    }

    EXT_DEVICE void issue_v_gradient(u32 n, u32 flags) {
      if (!kQkGradient) shared.v_pipeline.wait_full(n);
      if (flags & Step::kFirst) shared.acc_pipeline.wait_empty(tile);
      accumulate(tmem + kVAccColumn, tmem, shared.v_columns[shared.v_pipeline.stage(n)], flags);
      tcgen05_commit(shared.v_pipeline.empty(n));
    }

    EXT_DEVICE void issue_qk_gradient(u32 n, u32 flags) {
      if (!kVGradient && (flags & Step::kFirst)) shared.acc_pipeline.wait_empty(tile);
      shared.d_probs_pipeline.wait_empty(n + 1);
      accumulate(tmem + kQkAccColumn, tmem + kDProbsColumn,
                 shared.qk_columns[shared.qk_pipeline.stage(n)], flags);
    }

    EXT_DEVICE void issue_dq(u32 n, u32 flags) {
      const u64 a = anew(
          with_contiguous_n(shared.d_scores[0].address(0, 0), sizeof(shared.d_scores[0])), flags);
      const u64 b = anew(mn_major(shared.qk_rows[shared.row_pipeline.stage(tile)]), flags);
      if (!kDqReplacesDProbs) shared.dq_pipeline.wait_empty(n), fence_after_barrier();
#pragma unroll
      for (int key = 0; key < kRows; key += 16) {
        const u32 offset = QkRows::offset(key, 0);
        mma_ss<kF16>(tmem + kDqColumn, a + offset, b + offset,
                     float_mma_descriptor<Element>(kQkWidth, true, /*has_contiguous_m=*/true),
                     key > 0);
      }
      tcgen05_commit(shared.dq_pipeline.full(n));
    }
  };

  struct Epilogue {
    const Params& params;
    Shared& shared;

    EXT_DEVICE void run() {
      for (u32 n = 0, tile = 0;; ++n) {
        const BackwardStep<Config>& step = shared.await_step(n);
        const u32 flags = __shfl_sync(kAllLanes, step.flags, 0);
        if (flags & Step::kEnd) break;
        if constexpr (kFusedDq) add_dq(n, step, flags);
        if (flags & Step::kLast) store_tile(tile++, step);
        shared.step_pipeline.empty(n).arrive_as_warp();
      }
      if (kFusedDq) bulk_wait_for_reads();
      shared.tmem.free();
    }

    // All of it goes to registers first, since the next dP may be waiting for its columns.
    EXT_DEVICE void add_dq(u32 n, const BackwardStep<Config>& step, u32 flags) {
      constexpr int kDims = Config::kOutgoingDims, kParts = kQkWidth / kDims;
      Fragment<kQkWidth> halves[2];
      shared.dq_pipeline.wait_full(n);
      fence_after_barrier();
      load(halves, shared.tmem.own_lanes() + kDqColumn);
      hand_over(shared.dq_pipeline.empty(n));
      if (flags & Step::kEmpty) return;
      const int warp = warp_index();
      const i64 query = params.in.query_index(step, step.column_start + 32 * warp);
#pragma unroll
      for (int part = 0; part < 2 * kParts; ++part) {
        const int half = part / kParts, dim = part % kParts * kDims;
        const float4* values = reinterpret_cast<float4*>(halves[half].values + dim / 2);
        OutgoingDq& outgoing = shared.outgoing[warp][part % 2];
        bulk_wait_for_reads<1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kDims / 8; ++i) outgoing[32 * i + thread_index() % 32] = values[i];
        fence_async_proxy();
        __syncwarp();
        if (has_dq_acc(step, step.column_start + 32 * warp + 16 * half) && elect_one()) {
          bulk_add(dq_acc_at<kQkWidth>(params.dq_acc, query + 16 * half, dim), outgoing,
                   sizeof(outgoing));
        }
        bulk_commit();
      }
    }

    EXT_DEVICE void store_tile(u32 tile, const BackwardStep<Config>& step) {
      const u32 tmem = shared.tmem.own_lanes();
      shared.acc_pipeline.wait_full(tile);
      fence_after_barrier();
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        const int row = thread_index() / 32 * 32 + 16 * half + Fragment<16>::first_row();
        if constexpr (kVGradient) {
          Fragment<Producer::kVDim> acc;
          load(acc, tmem + kVAccColumn, half);
          store_value_gradient(params.in, step, row, params.d_v, acc);
        }
        if constexpr (kQkGradient) {
          Fragment<Producer::kQkDim> acc;
          load(acc, tmem + kQkAccColumn, half);
          store_qk_gradient(params.in, step, row, params.d_qk, acc);
        }
      }
      hand_over(shared.acc_pipeline.empty(tile));
    }
  };
};

}  // namespace ext::sm100
