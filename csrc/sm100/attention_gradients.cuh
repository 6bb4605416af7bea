// From a backward step's S and dP in TMEM to its P and dS there.
//
// Two warps share each 32 lanes of TMEM, and take 16 each, so neither overwrites what the other
// reads. They load them as a Fragment, and store them as an Operand. No value passes between
// threads, and the arithmetic is that of every generation (attention/score_gradients.cuh).
#pragma once

#include "attention/score_gradients.cuh"
#include "sm100/tmem.cuh"

namespace ext::sm100 {

// S starts at column 0. `Shared` is that of attention_backward.cuh.
template <class Config, u32 DProbsColumn>
class StepGradients {
  // The columns that a warp takes at a time. ptxas interleaves all their mods, even into a spill.
  static constexpr int kChunkColumns = Config::kCostlyScores ? 32 : 64;
  using Arithmetic = ScoreGradients<Config, kChunkColumns>;
  using Context = typename Arithmetic::Context;
  using Chunk = Fragment<kChunkColumns>;
  using Packed = Operand<kChunkColumns>;

 public:
  static constexpr int kChunks = Config::kColumns / kChunkColumns;

  struct Staged {
    StagedMods<Config, kChunkColumns> chunks[kChunks];

    EXT_DEVICE void fill(const typename Config::ModArgs& args, const BackwardStep<Config>& step) {
#pragma unroll 1
      for (int i = 0; i < kChunks; ++i) chunks[i].fill(args, at_chunk(step, i));
    }
  };

  EXT_DEVICE StepGradients(const BackwardInputs<Config>& in, u32 own_lanes)
      : in_(in), tmem_(own_lanes + (lower_half() << 20)) {}

  template <class Shared>
  EXT_DEVICE void take_step(Shared& shared, u32 n, u32 flags) {
    const Visit<Shared> visit = {*this, shared, n, flags, Arithmetic::is_irregular(flags)};
    if (flags & Step::kNewHead) arithmetic_.start_head(in_, visit.step(), first_row());
    if constexpr (Arithmetic::kHasTwoPhases && !Config::kCostlyScores) {
      visit.in_two_phases();
    } else {
      visit.in_one_phase();
    }
  }

 private:
  static EXT_DEVICE int lower_half() { return warp_index() / 8; }

  static EXT_DEVICE int first_row() {
    const int warp = thread_index() / 32;
    return warp % 4 * 32 + warp / 8 * 16 + Chunk::first_row();
  }

  static EXT_DEVICE BackwardStep<Config> at_chunk(BackwardStep<Config> step, int chunk) {
    step.column_start += kChunkColumns * chunk;
    return step;
  }

  template <class Shared>
  struct Visit {
    const StepGradients& warp;
    Shared& shared;
    const u32 n, flags;
    const bool irregular;

    // P is handed on at once, so that its exponentials run beside the previous step's last MMAs.
    EXT_DEVICE void in_two_phases() const {
      Chunk factors[kChunks];
      u64 masked_out[kChunks], dropped[kChunks];
#pragma unroll
      for (int i = 0; i < kChunks; ++i) masked_out[i] = find_masked_out(i);
      await(shared.scores_pipeline);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        Packed probs;
        load(factors[i], warp.tmem_ + kChunkColumns * i);
        in_context(i, masked_out[i], [&](const Context& at) {
          warp.arithmetic_.subtract_row_maxima(at, flags, factors[i]);
          dropped[i] = warp.arithmetic_.find_probs(at, irregular, factors[i], probs);
        });
        store_probs(i, probs);
      }
      if (Config::kVGradient) await_stores();
      hand_over(shared.scores_pipeline.empty(n));
      if constexpr (Config::kQkGradient) {
        await(shared.d_probs_pipeline);
#pragma unroll
        for (int i = 0; i < kChunks; ++i) {
          Chunk d_probs;
          Packed d_scores;
          load(d_probs, warp.tmem_ + DProbsColumn + kChunkColumns * i);
          in_context(i, masked_out[i], [&](const Context& at) {
            warp.arithmetic_.find_d_scores(at, irregular, dropped[i], factors[i], d_probs,
                                           d_scores);
          });
          store_d_scores(i, d_scores);
        }
        await_stores();
        hand_over_d_scores();
      }
    }

    EXT_DEVICE void in_one_phase() const {
      // dP's MMA follows that of S.
      await(Config::kQkGradient ? shared.d_probs_pipeline : shared.scores_pipeline);
#pragma unroll 1
      for (int i = 0; i < kChunks; ++i) {
        const u64 masked_out = find_masked_out(i);
        Chunk scores, d_probs = {};
        Packed probs, d_scores;
        load(scores, warp.tmem_ + kChunkColumns * i);
        if (Config::kQkGradient) load(d_probs, warp.tmem_ + DProbsColumn + kChunkColumns * i);
        in_context(i, masked_out, [&](const Context& at) {
          warp.arithmetic_.subtract_row_maxima(at, flags, scores);
          warp.arithmetic_.template finish</*HasProbs=*/false>(at, irregular, scores, d_probs,
                                                               probs, d_scores);
        });
        store_probs(i, probs);
        if (Config::kQkGradient) store_d_scores(i, d_scores);
      }
      await_stores();
      hand_over(shared.scores_pipeline.empty(n));
      if (Config::kQkGradient) hand_over_d_scores();
    }

    EXT_DEVICE const BackwardStep<Config>& step() const {
      return shared.steps[shared.step_pipeline.stage(n)];
    }

    EXT_DEVICE const auto& staged(int chunk) const {
      return shared.staged[shared.step_pipeline.stage(n)].chunks[chunk];
    }

    EXT_DEVICE u64 find_masked_out(int chunk) const {
      if (!irregular) return 0;
      return warp.arithmetic_.find_masked_out(warp.in_, at_chunk(step(), chunk), staged(chunk),
                                              first_row());
    }

    template <class Use>
    EXT_DEVICE void in_context(int chunk, u64 masked_out, Use use) const {
      const QueryStats* stats = shared.stats[shared.qk_pipeline.stage(n)] + kChunkColumns * chunk;
      use({warp.in_, at_chunk(step(), chunk), staged(chunk), stats, first_row(), masked_out});
    }

    EXT_DEVICE void await(Pipeline<1>& pipeline) const {
      pipeline.wait_full(n);
      fence_after_barrier();
    }

    EXT_DEVICE void store_probs(int chunk, const Packed& probs) const {
      if (Config::kVGradient) start_storing(probs, warp.tmem_ + kChunkColumns / 2 * chunk);
    }

    EXT_DEVICE void store_d_scores(int chunk, const Packed& d_scores) const {
      start_storing(d_scores, warp.tmem_ + DProbsColumn + kChunkColumns / 2 * chunk);
      if constexpr (Config::kFusedDq) {
        const u32 lane = thread_index() % 32, column = kChunkColumns * chunk;
        const u32 row = shared.d_scores[column / 64].address(0, first_row() / 16 * 16 + lane % 16);
        const u32 first = row + (column % 64 / 8 ^ lane / 16 ^ lane % 8) * 16;  // as Tile swizzles
#pragma unroll
        for (int i = 0; i < kChunkColumns / 16; ++i)
          store_matrices(first ^ 32 * i, d_scores.words[i]);
      }
    }

    EXT_DEVICE void hand_over_d_scores() const {
      if (Config::kFusedDq) fence_async_proxy();
      hand_over(shared.d_probs_pipeline.empty(n));
    }
  };

  const BackwardInputs<Config>& in_;
  const u32 tmem_;  // of the warp's first lane
  Arithmetic arithmetic_;
};

}  // namespace ext::sm100
