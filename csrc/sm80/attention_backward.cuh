// One pass of attention's backward with mma.sync. sm90/attention_backward.cuh describes the passes.
//
// A CTA takes one tile. Warp 0 also iterates over the blocks, a step ahead, and keeps its place in
// shared memory, since no registers are to spare.
//
// Shared memory's bandwidth bounds the kernel, so the more rows that share each read the better. A
// warp has kFragments x 16 rows. Where their dK and dV would not both fit, kPaired gives the rows
// to two warps: each finds P and dS for half of the columns, and then one sums dV and one dK.
// Where not even one gradient fits, kSlices warps find the same scores, and each sums some of it.
//
//   barrier: step n's columns are here   | with two stages, load step n + 1's
//                                        | S, dP; P, dS; store dS, and P if paired
//   barrier, if paired: both are whole   | dV, dK
//   barrier: dS is whole, the stage free | with one stage, load step n + 1's
//                                        | dQ, of which each warp has 32 queries and some dims
#pragma once

#include "attention/dq_accumulator.cuh"
#include "sm80/tile.cuh"

namespace ext::sm80 {

template <class Config>
struct AttentionBackward {
  using Element = typename Config::Element;

  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kFragments = Config::kFragments;
  static constexpr bool kPaired = Config::kPaired;
  static constexpr int kHalves = 1 + kPaired, kOwnColumns = kColumns / kHalves;
  static constexpr int kSlices = Config::kSlices, kStages = Config::kStages;
  static constexpr int kThreads = 2 * kRows / kFragments * kHalves * kSlices;
  static constexpr bool kKvStationary = Config::kKvStationary, kQkGradient = Config::kQkGradient;
  static constexpr bool kVGradient = Config::kVGradient, kFusedDq = Config::kFusedDq;
  static constexpr int kDqAccDim = kDqAccDimOf<Config>;
  static constexpr int kOwnDims = kDqAccDim * kColumns / kThreads;
  static_assert(!kFusedDq || (kOwnDims & (kOwnDims - 1)) == 0, "see Tile::at");
  static_assert(!kPaired || (kFusedDq && kVGradient && Config::kQkDim == Config::kVDim),
                "both warps of a pair run one code");
  static_assert(kSlices == 1 || !kFusedDq);
  static constexpr int kSteps = 4;  // in use are the last, this, the next and the scheduler's

  using Scores = Fragment<kOwnColumns>;
  using QkRows = Tile<kRows, Config::kQkDim>;
  using VRows = Tile<kRows, Config::kVDim>;
  using QkSlices = ColumnSlices<Config::kQkDim, kSlices>;
  using VSlices = ColumnSlices<Config::kVDim, kSlices>;

  using Params = BackwardParams<Config, RowInput>;

  struct Stage {
    Tile<kColumns, Config::kQkDim> qk;
    Tile<kColumns, Config::kVDim> v;
    QueryStats stats[kColumns];
    StagedMods<Config, kOwnColumns> mods[kHalves];
  };

  struct Shared {
    QkRows qk_rows;
    Stage stages[kStages];
    Buffers<VRows, kQkGradient> v_rows;
    Buffers<Tile<kRows, kColumns>, kFusedDq + kPaired> transposed;  // dS, then P
    BackwardStep<Config> steps[kSteps];
    BackwardBlockIterator<Config, kRows, kColumns, kKvStationary> iterator;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& p) {
    Shared& shared = dynamic_shared<Shared>();
    if (!p.scheduler.has_tile_for_cta()) return;
    if (threadIdx.x < 32) {
      advance_iterator(p, shared, {p.in.sizes, p.in.extras, p.scheduler, blockIdx.x}, 0);
    }
    __syncthreads();
    if (!(shared.steps[0].flags & Step::kEnd)) load_rows(p, shared);
    load_columns(p, shared, 0);

    ScoreGradients<Config, kOwnColumns> gradients[kFragments];
    typename QkSlices::Accumulator qk_acc[kFragments] = {};  // or dV, in the second of a pair
    typename VSlices::Accumulator v_acc[kFragments] = {};
    u32 n = 0;
    for (; !(shared.steps[n % kSteps].flags & Step::kEnd); ++n) {
      if (threadIdx.x < 32) advance_iterator(p, shared, shared.iterator, n + 1);
      await_copies<0>();
      __syncthreads();
      if (kStages == 2) load_columns(p, shared, n + 1);
      const Stage& stage = shared.stages[n % kStages];
      Operand<kOwnColumns> probs[kFragments], d_scores[kFragments];
      find_gradients(p, shared, n, gradients, probs, d_scores);
      if constexpr (kPaired) {
        __syncthreads();
        const auto& left = shared.transposed[half()];
        const u32 corner = left.template corner<true>(own_row());
        const auto from_shared = [&](u32(&words)[4], int f, int column) {
          load_matrices<false>(words, left.at(corner, 16 * f, column));
        };
        accumulate<Element, kColumns>(qk_acc, from_shared, half() ? stage.v : stage.qk);
      } else {
        VSlices::with_own(is_second_slice(), v_acc, [&](auto range, auto& own) {
          if (kVGradient) accumulate<Element>(own, probs, stage.v, range.kFirst);
        });
        QkSlices::with_own(is_second_slice(), qk_acc, [&](auto range, auto& own) {
          if (kQkGradient) accumulate<Element>(own, d_scores, stage.qk, range.kFirst);
        });
      }
      if (kStages == 1 || (kFusedDq && !kPaired)) __syncthreads();
      if (kStages == 1) load_columns(p, shared, n + 1);
      if constexpr (kFusedDq) add_to_queries(p, shared, shared.steps[n % kSteps]);
    }
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const BackwardStep<Config>& step = shared.steps[n % kSteps];
      if constexpr (kPaired) {
        if (half()) store_value_gradient(p.in, step, first_row(f), p.d_v, qk_acc[f]);
      } else if (kVGradient) {
        VSlices::with_own(is_second_slice(), v_acc, [&](auto range, auto& own) {
          store_value_gradient(p.in, step, first_row(f), p.d_v, own[f], range);
        });
      }
      if (kQkGradient && !half()) {
        QkSlices::with_own(is_second_slice(), qk_acc, [&](auto range, auto& own) {
          store_qk_gradient(p.in, step, first_row(f), p.d_qk, own[f], range);
        });
      }
    }
  }

  static EXT_DEVICE int half() { return thread_index() / 32 % kHalves; }
  static EXT_DEVICE bool is_second_slice() { return kSlices > 1 && thread_index() / 32 % kSlices; }
  static EXT_DEVICE int own_row() {
    return thread_index() / 32 / (kHalves * kSlices) * 16 * kFragments;
  }
  static EXT_DEVICE int first_row(int f) { return own_row() + 16 * f + Scores::first_row(); }

  static EXT_DEVICE BackwardStep<Config> half_of(BackwardStep<Config> step, int which) {
    step.column_start += which * kOwnColumns;
    return step;
  }

  template <class Gradients>
  static EXT_DEVICE void find_gradients(const Params& p, Shared& shared, u32 n,
                                        Gradients (&gradients)[kFragments],
                                        Operand<kOwnColumns> (&probs)[kFragments],
                                        Operand<kOwnColumns> (&d_scores)[kFragments]) {
    const BackwardStep<Config> step = half_of(shared.steps[n % kSteps], half());
    const Stage& stage = shared.stages[n % kStages];
    const auto& mods = stage.mods[half()];
    const int column = half() * kOwnColumns;
    const bool irregular = Gradients::is_irregular(step.flags);
    u64 masked_out[kFragments] = {};
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      if (step.flags & Step::kNewHead) gradients[f].start_head(p.in, step, first_row(f));
      if (irregular) masked_out[f] = gradients[f].find_masked_out(p.in, step, mods, first_row(f));
    }
    Scores scores[kFragments] = {}, d_probs[kFragments] = {};
    multiply_rows<Element>(scores, shared.qk_rows, own_row(), stage.qk, column);
    if constexpr (kQkGradient)
      multiply_rows<Element>(d_probs, shared.v_rows[0], own_row(), stage.v, column);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const typename Gradients::Context context = {
          p.in, step, mods, stage.stats + column, first_row(f), masked_out[f], is_second_slice()};
      gradients[f].subtract_row_maxima(context, step.flags, scores[f]);
      gradients[f].template finish</*HasProbs=*/false>(context, irregular, scores[f], d_probs[f],
                                                       probs[f], d_scores[f]);
      if constexpr (kFusedDq) shared.transposed[0].store(d_scores[f], own_row() + 16 * f, column);
      if constexpr (kPaired) shared.transposed[1].store(probs[f], own_row() + 16 * f, column);
    }
  }

  // Run by one whole warp.
  static EXT_DEVICE void advance_iterator(const Params& p, Shared& shared,
                                          decltype(Shared::iterator) iterator, u32 n) {
    const u32 far = n == 0 ? p.in.control->far_flag : iterator.step.flags & Step::kFar;
    iterator.step.flags =
        iterator.advance(p.in.sizes, p.blocks) ? iterator.step.flags | far : Step::kEnd;
    __syncwarp();
    if (threadIdx.x == 0) shared.iterator = iterator, shared.steps[n % kSteps] = iterator.step;
    __syncwarp();
  }

  static EXT_DEVICE void load_rows(const Params& p, Shared& shared) {
    const BackwardStep<Config>& step = shared.steps[0];
    const int head = kKvStationary ? step.kv_head : step.head;
    const StoredRows rows = kKvStationary ? step.sequence.keys(step.batch)
                                          : step.sequence.queries(p.in.sizes, step.batch);
    shared.qk_rows.template load<kThreads>(p.qk_rows, rows, head, step.row_start);
    if constexpr (kQkGradient)
      shared.v_rows[0].template load<kThreads>(p.v_rows, rows, head, step.row_start);
  }

  static EXT_DEVICE void load_columns(const Params& p, Shared& shared, u32 n) {
    const BackwardStep<Config> step = shared.steps[n % kSteps];
    if (step.flags & Step::kEnd) return;
    Stage& stage = shared.stages[n % kStages];
    const int head = kKvStationary ? step.head : step.kv_head;
    const StoredRows rows = kKvStationary ? step.sequence.queries(p.in.sizes, step.batch)
                                          : step.sequence.keys(step.batch);
    stage.qk.template load<kThreads>(p.qk_columns, rows, head, step.column_start);
    stage.v.template load<kThreads>(p.v_columns, rows, head, step.column_start);
    if (const int q = 2 * thread_index(); kKvStationary && q < kColumns) {
      copy_16_bytes(shared_address(stage.stats + q),
                    p.in.stats + p.in.query_index(step, step.column_start + q), 16);
    }
    commit_copies();
    if (threadIdx.x >= kThreads - 32 * kHalves)
      stage.mods[half()].fill(p.in.mod_args, half_of(step, half()));
  }

  static EXT_DEVICE void add_to_queries(const Params& p, Shared& shared,
                                        const BackwardStep<Config>& step) {
    const int warp = thread_index() / 32;
    const int own_query = warp % (kColumns / 32) * 32, own_dim = warp / (kColumns / 32) * kOwnDims;
    const auto& d_scores = shared.transposed[0];
    const u32 corner = d_scores.template corner<false>(0, own_query);
    const auto transposed = [&](u32(&words)[4], int f, int key) {
      load_matrices<true>(words, d_scores.at(corner, key, 16 * f));
    };
    Fragment<kOwnDims> acc[2] = {};
    accumulate<Element, kRows>(acc, transposed, shared.qk_rows, own_dim);
#pragma unroll
    for (int f = 0; f < 2; ++f) {
      const int q = step.column_start + own_query + 16 * f;
      if (has_dq_acc(step, q))
        add_to_dq_acc(dq_acc_at<kDqAccDim>(p.dq_acc, p.in.query_index(step, q), own_dim), acc[f]);
    }
  }
};

}  // namespace ext::sm80
