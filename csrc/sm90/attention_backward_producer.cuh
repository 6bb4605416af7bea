// The scheduler and the producer of a backward pass, on Hopper and on Blackwell.
//
// 128 rows stay resident while blocks of columns stream past (backward_block_iterator.cuh). Each
// side has a "qk" tile and a "v" tile: K and V for keys, Q and dO for queries. The Config picks the
// gradients:
//
// Always       S  = resident qk x streamed qk^T
// kQkGradient  dP = resident v x streamed v^T;  dK, or else dQ, += dS x streamed qk
// kVGradient   dV += P x streamed v
// kFusedDq     dQ += dS^T x resident qk, added to an fp32 accumulator in global memory
//
// A kernel's Shared has those tiles, the steps with their mods' columns and QueryStats, and the
// pipelines step, row, qk and v.
#pragma once

#include "attention/dq_accumulator.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tile.cuh"

namespace ext::sm90 {

template <class Config>
struct BackwardProducer {
  static constexpr int kRows = 128, kColumns = Config::kColumns, kSteps = 4;
  static constexpr int kQkDim = round_up(Config::kQkDim, 16);
  static constexpr int kVDim = round_up(Config::kVDim, 16);
  static constexpr bool kKvStationary = Config::kKvStationary, kQkGradient = Config::kQkGradient;
  static constexpr bool kFusedDq = Config::kFusedDq;
  static_assert(kKvStationary || !(Config::kVGradient || kFusedDq),
                "those accumulators need resident keys");

  using QkRows = Tile<kRows, kQkDim>;
  using VRows = Tile<kRows, kVDim>;
  using QkColumns = Tile<kColumns, kQkDim>;
  using VColumns = Tile<kColumns, kVDim>;

  using Params = BackwardParams<Config, TensorMap>;

  template <bool OfKeys>
  static EXT_DEVICE MappedRows mapped(const Params& params, const BackwardStep<Config>& step) {
    return OfKeys ? step.sequence.mapped_keys(params.in.sizes, step.batch)
                  : step.sequence.mapped_queries(params.in.sizes, step.batch);
  }

  template <class Shared>
  static EXT_DEVICE void schedule(const Params& params, Shared& shared) {
    u32 n = 0;
    const auto publish = [&](const BackwardStep<Config>& step) {
      if ((step.flags & Step::kFirst) && elect_one()) {
        const int head = kKvStationary ? step.kv_head : step.head;
        const auto [batch, row_shift] = mapped<kKvStationary>(params, step);
        QkRows::prefetch(params.qk_rows, step.row_start + row_shift, head, batch);
        if (kQkGradient) VRows::prefetch(params.v_rows, step.row_start + row_shift, head, batch);
      }
      shared.step_pipeline.wait_empty(n);
      if (elect_one()) shared.steps[n % kSteps] = step;
      shared.staged[n % kSteps].fill(params.in.mod_args, step);
      shared.step_pipeline.full(n++).arrive_as_warp();
    };
    schedule_backward_tiles<Config, kRows, kColumns>(params, publish);
    shared.step_pipeline.wait_empty(n);
    if (elect_one()) shared.steps[n % kSteps].flags = Step::kEnd;
    shared.step_pipeline.full(n).arrive_as_warp();
  }

  template <class Shared>
  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    for (u32 n = 0, tiles = 0;; ++n) {
      shared.step_pipeline.wait_full(n);
      const BackwardStep<Config> step = shared.steps[n % kSteps];
      const MappedRows columns = mapped<!kKvStationary>(params, step);
      const int column = step.column_start + columns.row_shift;
      const int column_head = kKvStationary ? step.head : step.kv_head;
      const int qk = shared.qk_pipeline.stage(n);
      shared.qk_pipeline.wait_empty(n);
      // Hopper's consumers look ahead to the end as to any step.
      if (step.flags & Step::kEnd) return shared.qk_pipeline.full(n).arrive();
      if (kKvStationary) {
        fence_async_proxy();  // after the consumers' ordinary loads of the stats
        const int q = step.flags & Step::kEmpty ? step.sequence.query_begin() : step.column_start;
        shared.qk_pipeline.full(n).expect(sizeof(shared.stats[0]));
        bulk_load(shared.stats[qk], params.in.stats + params.in.query_index(step, q),
                  sizeof(shared.stats[0]), shared.qk_pipeline.full(n));
      }
      const bool is_outside = Config::kPacked && (step.flags & Step::kEmpty);
      if (is_outside) {
        shared.qk_columns[qk].load_zeros(shared.qk_pipeline.full(n));
      } else {
        // Keys beyond the valid ones are multiplied by zero for dQ, so they must be finite.
        shared.zero_fill.template load<Config::kLengths && !kKvStationary>(
            shared.qk_columns[qk], params.qk_columns, shared.qk_pipeline.full(n), column,
            column_head, columns.batch, step.sequence.length);
      }
      shared.v_pipeline.wait_empty(n);
      VColumns& v = shared.v_columns[shared.v_pipeline.stage(n)];
      if (is_outside) {
        v.load_zeros(shared.v_pipeline.full(n));
      } else {
        v.load(params.v_columns, shared.v_pipeline.full(n), column, column_head, columns.batch);
      }
      if (!(step.flags & Step::kFirst)) continue;
      const int stage = shared.row_pipeline.stage(tiles),
                head = kKvStationary ? step.kv_head : step.head;
      const MappedRows rows = mapped<kKvStationary>(params, step);
      const int row = step.row_start + rows.row_shift;
      Barrier& full = shared.row_pipeline.full(tiles);
      shared.row_pipeline.wait_empty(tiles++);
      if constexpr (kQkGradient) {
        shared.v_rows[stage].template load</*Arrives=*/false>(params.v_rows, full, row, head,
                                                              rows.batch);
      }
      shared.zero_fill.template load<Config::kLengths && kFusedDq>(
          shared.qk_rows[stage], params.qk_rows, full, row, head, rows.batch, step.sequence.length);
    }
  }
};

}  // namespace ext::sm90
