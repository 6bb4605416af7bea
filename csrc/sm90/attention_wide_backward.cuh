// One pass of attention's backward on Hopper for head dims above 256: dK, dQ or dV.
// wide_heads.cuh has the roles, and attention_backward_producer.cuh says what a pass computes.
//
// The streamed buffers hold a block's "qk" and "v". The one that the sums do not read is multiplied
// first, so that it is loaded again while the other is in use.
//
//   dK, dQ  | dP | S | P, dS | += dS x qk, by both warpgroups |
//   dV           | S | P     | += P x v, by both warpgroups   |
//
// Pipeline  full: arrivals; who waits   empty: arrivals; who waits
//   rows    its loaders; the scorer     the scorer, after a tile's last S; its loaders
//   qk, v   its loaders; its readers    the scorer, and its partner if the sums read it; its loaders
#pragma once

#include "attention/dq_accumulator.cuh"
#include "sm90/wide_heads.cuh"

namespace ext::sm90 {

template <class Config>
struct AttentionWideBackward {
  using Element = typename Config::Element;
  using Params = BackwardParams<Config, RowInput>;

  static constexpr int kRows = wide::kRows, kColumns = Config::kColumns;
  static constexpr bool kKvStationary = Config::kKvStationary, kQkGradient = Config::kQkGradient;
  static_assert(kQkGradient != Config::kVGradient && !Config::kFusedDq, "one gradient fits");

  using Slices = ColumnSlices<kQkGradient ? Config::kQkDim : Config::kVDim, 2>;
  using Gradients = ScoreGradients<Config, kColumns>;

  struct Content {
    BackwardStep<Config> block;
    StagedMods<Config, kColumns> mods;
  };

  struct Shared {
    wide::CopiedTile<kRows, Config::kQkDim> qk_rows;
    wide::CopiedTile<kColumns, Config::kQkDim> qk_columns;
    wide::CopiedTile<kColumns, Config::kVDim> v_columns;
    Buffers<wide::CopiedTile<kRows, Config::kVDim>, kQkGradient> v_rows;
    wide::Handoff<kColumns> handoff;
    alignas(16) QueryStats stats[kColumns];  // they come with qk_columns
    wide::StepQueue<Content> steps;
    Pipeline<1> row_pipeline, qk_pipeline, v_pipeline;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& p) {
    using namespace wide;
    Shared& shared = dynamic_shared<Shared>();
    if (!p.scheduler.has_tile_for_cta()) return;
    if (threadIdx.x == 0) {
      shared.steps.init(), shared.handoff.init();
      shared.row_pipeline.init(kScorerWarps, kLoaderWarps);
      shared.qk_pipeline.init(kQkGradient ? kConsumerWarps : kScorerWarps, kLoaderWarps);
      shared.v_pipeline.init(kQkGradient ? kScorerWarps : kConsumerWarps, kLoaderWarps);
    }
    __syncthreads();
    run_roles([&] { schedule(p, shared); }, [&] { load_rows(p, shared); },
              [&](u32 buffer) { load_columns(p, shared, buffer); }, [&] { score(p, shared); },
              [&] { follow_scorer(p, shared); });
  }

  static EXT_DEVICE void schedule(const Params& p, Shared& shared) {
    u32 n = 0;
    schedule_backward_tiles<Config, kRows, kColumns>(p, [&](const BackwardStep<Config>& block) {
      shared.steps.publish(n++, block.flags, [&](Content& step) {
        if (elect_one()) step.block = block;
        step.mods.fill(p.in.mod_args, block);
      });
    });
    shared.steps.publish(n, Step::kEnd, [](Content&) {});
  }

  template <bool OfKeys, class Tile>
  static EXT_DEVICE void load(const Params& p, Tile& tile, const RowInput& input,
                              const BackwardStep<Config>& block, int first) {
    const StoredRows rows =
        OfKeys ? block.sequence.keys(block.batch) : block.sequence.queries(p.in.sizes, block.batch);
    tile.template load<wide::kLoaderThreads>(input, rows, OfKeys ? block.kv_head : block.head,
                                             first);
  }

  static EXT_DEVICE void load_rows(const Params& p, Shared& shared) {
    shared.steps.follow([&](const Content& step, wide::Cursor at) {
      if (!at.is_first()) return;
      const BackwardStep<Config> block = step.block;
      wide::fill(shared.row_pipeline, at.tile, [&] {
        load<kKvStationary>(p, shared.qk_rows, p.qk_rows, block, block.row_start);
        if constexpr (kQkGradient)
          load<kKvStationary>(p, shared.v_rows[0], p.v_rows, block, block.row_start);
      });
    });
  }

  static EXT_DEVICE void load_columns(const Params& p, Shared& shared, u32 buffer) {
    shared.steps.follow([&](const Content& step, wide::Cursor at) {
      const BackwardStep<Config> block = step.block;
      if (buffer == 1) {
        return wide::fill(shared.v_pipeline, at.step, [&] {
          load<!kKvStationary>(p, shared.v_columns, p.v_columns, block, block.column_start);
        });
      }
      wide::fill(shared.qk_pipeline, at.step, [&] {
        load<!kKvStationary>(p, shared.qk_columns, p.qk_columns, block, block.column_start);
        const int q = 2 * (thread_index() % wide::kLoaderThreads);
        if (!kKvStationary || q >= kColumns) return;
        const int first =
            at.flags & Step::kEmpty ? block.sequence.query_begin() : block.column_start;
        sm80::copy_16_bytes(shared_address(shared.stats + q),
                            p.in.stats + p.in.query_index(block, first + q), 16);
      });
    });
  }

  static EXT_DEVICE void score(const Params& p, Shared& shared) {
    Fragment<Slices::First::kColumns> acc = {};
    Gradients gradients;
    shared.steps.follow([&](const Content& step, wide::Cursor at) {
      const bool irregular = Gradients::is_irregular(at.flags);
      if (at.flags & Step::kNewHead) gradients.start_head(p.in, step.block, wide::first_row());
      const u64 masked_out =
          irregular ? gradients.find_masked_out(p.in, step.block, step.mods, wide::first_row()) : 0;
      if (at.is_first()) shared.row_pipeline.wait_full(at.tile);
      Fragment<kColumns> scores, d_probs;
      if constexpr (kQkGradient) {
        shared.v_pipeline.wait_full(at.step);
        wide::multiply_rows<Element>(d_probs, shared.v_rows[0], shared.v_columns);
        shared.v_pipeline.empty(at.step).arrive_as_warp();
      }
      shared.qk_pipeline.wait_full(at.step);
      wide::multiply_rows<Element>(scores, shared.qk_rows, shared.qk_columns);
      shared.row_pipeline.empty(at.tile).arrive_as_warp(at.is_last());

      const typename Gradients::Context context = {p.in,         step.block,        step.mods,
                                                   shared.stats, wide::first_row(), masked_out};
      Operand<kColumns> probs, d_scores;
      gradients.subtract_row_maxima(context, at.flags, scores);
      gradients.template finish</*HasProbs=*/false>(context, irregular, scores, d_probs, probs,
                                                    d_scores);
      if (!kQkGradient) shared.qk_pipeline.empty(at.step).arrive_as_warp();
      Operand<kColumns>& weights = kQkGradient ? d_scores : probs;
      shared.handoff.send(at.step, weights);
      add_columns<typename Slices::First>(p, shared, step.block, at, weights, acc);
    });
  }

  static EXT_DEVICE void follow_scorer(const Params& p, Shared& shared) {
    Fragment<Slices::Second::kColumns> acc = {};
    shared.steps.follow([&](const Content& step, wide::Cursor at) {
      Operand<kColumns> weights;
      shared.handoff.receive(at.step, weights);
      add_columns<typename Slices::Second>(p, shared, step.block, at, weights, acc);
    });
  }

  template <class Range>
  static EXT_DEVICE void add_columns(const Params& p, Shared& shared,
                                     const BackwardStep<Config>& block, wide::Cursor at,
                                     Operand<kColumns>& weights, Fragment<Range::kColumns>& acc) {
    if constexpr (kQkGradient) {  // the handoff shows that they have arrived
      wide::accumulate<Element, Range>(acc, weights, shared.qk_columns, !at.is_first());
      shared.qk_pipeline.empty(at.step).arrive_as_warp();
      if (at.is_last()) store_qk_gradient(p.in, block, wide::first_row(), p.d_qk, acc, Range());
    } else {
      shared.v_pipeline.wait_full(at.step);
      wide::accumulate<Element, Range>(acc, weights, shared.v_columns, !at.is_first());
      shared.v_pipeline.empty(at.step).arrive_as_warp();
      if (at.is_last()) store_value_gradient(p.in, block, wide::first_row(), p.d_v, acc, Range());
    }
  }
};

}  // namespace ext::sm90
