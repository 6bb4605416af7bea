// Where the backward's gradients go: dQ's fp32 accumulator in global memory, and finished tiles.
#pragma once

#include "attention/column_slices.cuh"
#include "attention/epilogue.cuh"
#include "attention/score_gradients.cuh"
#include "common/predicated.cuh"

namespace ext {

template <class Config>
constexpr int kDqAccDimOf = round_up(Config::kQkDim, 64);

// Each 16 queries are stored as a warp holds them, so that its additions are contiguous:
// [Dim / 8][lane][4 floats], or [Dim / 2][lane] without vector atomics. `query` counts through
// batch entries and heads, and is a multiple of 16.
template <int Dim>
EXT_DEVICE float4* dq_acc_at(float4* acc, i64 query, int column) {
  return acc + query * (Dim / 4) + column * 4;
}

// Whether the 16 queries from q on have a place there. Beyond a packed sequence lies the next one.
template <class Config>
EXT_DEVICE bool has_dq_acc(const BackwardStep<Config>& step, int q) {
  static_assert(kQueryPadding == 16);
  return !Config::kPacked || q < step.sequence.length;
}

template <int Columns>
EXT_DEVICE void add_to_dq_acc(float4* target, const Fragment<Columns>& acc) {
  const int lane = thread_index() % 32;
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) {
    if constexpr (!kHasVectorAtomics) {
      add_to_global_if(true, &target->x + 32 * i + lane, acc.values[i]);
    } else if (i % 4 == 0) {
      add_to_global(target + 8 * i + lane, *reinterpret_cast<const float4*>(acc.values + i));
    }
  }
}

// These store the accumulators of a finished tile, or a range of their columns. `row` is the
// thread's first, within the tile.
template <class Config, class Accumulator, class Range = ColumnRange<0, Config::kVDim>>
EXT_DEVICE void store_value_gradient(const BackwardInputs<Config>& in,
                                     const BackwardStep<Config>& step, int row,
                                     const RowOutput& d_v, Accumulator& acc, Range = {}) {
  const float factor = Config::kDropout ? in.extras.keep_scale : 1.f;
  store_results<Config, typename Config::Element, Range::kDim, Config::kVDim>(
      d_v, step.sequence.keys_and_padding(in.sizes, step.batch), step.kv_head, step.row_start + row,
      acc, {factor, factor}, Range::kFirst);
}

template <class Config, class Accumulator, class Range = ColumnRange<0, Config::kQkDim>>
EXT_DEVICE void store_qk_gradient(const BackwardInputs<Config>& in,
                                  const BackwardStep<Config>& step, int row, const RowOutput& d_qk,
                                  Accumulator& acc, Range = {}) {
  const int head = Config::kKvStationary ? step.kv_head : step.head;
  const StoredRows rows = Config::kKvStationary
                              ? step.sequence.keys_and_padding(in.sizes, step.batch)
                              : step.sequence.queries(in.sizes, step.batch);
  store_results<Config, typename Config::Element, Range::kDim, Config::kQkDim>(
      d_qk, rows, head, step.row_start + row, acc, {in.scale, in.scale}, Range::kFirst);
}

}  // namespace ext
