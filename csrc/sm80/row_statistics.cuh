// Computes the softmax statistics again for the rows whose lse is too large to hold them.
//
// In fp32, a large maximum absorbs the logarithm of the row's sum, and is rounded once more on its
// way to base 2. Such a "far" row gets its exact maximum in row_maxima, which the backward passes
// subtract first, and keeps only that logarithm in its QueryStats. The scores are those of the
// passes bit for bit, since the tensor cores sum alike for mma.sync and wgmma.
//
// Most calls have no such row. So the grid is small, and leaves at once without a hint of one.
#pragma once

#include "attention/score_gradients.cuh"
#include "sm80/tile.cuh"

namespace ext::sm80 {

// Gives each warp the scores of 16 rows, once every thread has awaited its copies.
class WarpScores {
 public:
  struct Shared {};

  EXT_DEVICE explicit WarpScores(Shared&) {}

  static EXT_DEVICE int warp_row() { return threadIdx.x / 32 * 16; }

  template <class Element, class Scores, class Queries, class Keys>
  EXT_DEVICE void multiply(Scores (&scores)[1], const Queries& q, const Keys& k) {
    __syncthreads();
    multiply_rows<Element>(scores, q, warp_row(), k);
  }
};

template <class Config, class Multiplier = WarpScores>
struct RowStatistics {
  using Element = typename Config::Element;

  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns, kThreads = 2 * kRows;

  using Scores = Fragment<kColumns>;
  using Iterator = BackwardBlockIterator<Config, kRows, kColumns, /*KvStationary=*/false>;

  struct Params {
    RowInput q, k;
    typename Config::Scheduler
        scheduler;  // if dense, of padded queries and in sections of one head
    typename Config::Blocks blocks;
    BackwardInputs<Config> in;
  };

  struct Shared {
    Tile<kRows, Config::kQkDim> q;
    Tile<kColumns, Config::kQkDim> k;
    StagedMods<Config, kColumns> mods;
    typename Multiplier::Shared multiplier;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  // A dense call's tiles are taken in the order of their stats, which is the quickest to look at.
  static EXT_DEVICE bool has_far_row(const Params& p, u32 tile) {
    if constexpr (!Config::kPacked)
      return is_far<Element>(p.in.stats[i64(tile) * kRows + threadIdx.x % kRows]);
    const BackwardStep<Config> step = Iterator(p.in.sizes, p.in.extras, p.scheduler, tile).step;
    return is_far_query(p.in, step, step.row_start + threadIdx.x % kRows);
  }

  static EXT_DEVICE u32 scheduler_index(const Params& p, u32 tile) {
    if constexpr (!Config::kPacked) {
      const u32 tiles_per_head = p.scheduler.tiles_per_head;  // it takes their last one first
      tile += tiles_per_head - 1 - 2 * (tile % tiles_per_head);
    }
    return tile;
  }

  static EXT_DEVICE bool is_far_query(const BackwardInputs<Config>& in,
                                      const BackwardStep<Config>& step, int q) {
    return (!Config::kPacked || q < step.sequence.length) &&
           is_far<Element>(in.stats[in.query_index(step, q)]);
  }

  static EXT_DEVICE void run(const Params& p) {
    if (p.in.control->far_hint != BackwardControl::kMayBeFar) return;
    const u32 tiles = p.scheduler.count();
    bool has_any = false;
#pragma unroll 8
    for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) has_any |= has_far_row(p, tile);
    if (!__syncthreads_or(has_any)) return;
    if (threadIdx.x == 0) p.in.control->far_flag = Step::kFar;
    Multiplier multiplier(dynamic_shared<Shared>().multiplier);
#pragma unroll 1
    for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      if (__syncthreads_or(has_far_row(p, tile))) compute(p, multiplier, scheduler_index(p, tile));
    }
  }

  static EXT_DEVICE void compute(const Params& p, Multiplier& multiplier, u32 index) {
    Shared& shared = dynamic_shared<Shared>();
    const BackwardInputs<Config>& in = p.in;
    Iterator iterator(in.sizes, in.extras, p.scheduler, index);
    const BackwardStep<Config>& step = iterator.step;
    const int row = Multiplier::warp_row() + Scores::first_row();
    ScoreGradients<Config, kColumns> mods;
    mods.start_head(in, step, row);
    OnlineSoftmax<Element> softmax(in.log2_scale);
    shared.q.template load<kThreads>(p.q, step.sequence.queries(in.sizes, step.batch), step.head,
                                     step.row_start);
    while (iterator.advance(in.sizes, p.blocks)) {
      shared.k.template load<kThreads>(p.k, step.sequence.keys(step.batch), step.kv_head,
                                       step.column_start);
      commit_copies();
      if (threadIdx.x < 32) shared.mods.fill(in.mod_args, step);
      await_copies<0>();
      Scores scores[1] = {};
      multiplier.template multiply<Element>(scores, shared.q, shared.k);
      const u64 masked_out = mods.find_masked_out(in, step, shared.mods, row);
      mods.modify({in, step, shared.mods, nullptr, row, masked_out}, scores[0]);
      softmax.rescale(scores[0]);
      softmax.to_exponents(scores[0]);
      softmax.accept(softmax.exponentiate_in_place(scores[0]));
      __syncthreads();
    }
    if (step.flags & Step::kEmpty) {  // only a sink can make such a row far
      commit_copies();
      await_copies<0>();
    }
    const RowTotals totals = softmax.totals();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int q = step.row_start + row + Scores::row_offset(r);
      if (threadIdx.x % 4 == 0 && is_far_query(in, step, q))
        store(in, step, in.query_index(step, q), softmax.row_max(r), totals.sum.of[r]);
    }
  }

  static EXT_DEVICE void store(const BackwardInputs<Config>& in, const BackwardStep<Config>& step,
                               i64 query, float row_max, float sum) {
    constexpr bool kHasMod = Config::ScoreMod::kActive;
    const bool sees_nothing = sum == 0.f;
    if constexpr (Config::kSinks) {
      const float sink = in.extras.sinks.at(step.batch, step.head);
      sum += fast_exp2(fmaf(row_max, kHasMod ? -1.f : -in.scale, sink) * kLog2E);
    }
    in.stats[query].offset = sees_nothing ? -infinity() : -fast_log2(sum) * (kHasMod ? kLn2 : 1.f);
    in.row_maxima[query] = sees_nothing ? 0.f : row_max;
  }
};

}  // namespace ext::sm80
