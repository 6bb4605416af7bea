// Sums an M-grouped tile in registers, for weights that have a scale in fp32 for each step of K,
// which the tensor cores cannot apply. A lane of TMEM is a row of weights, so that is one FMA.
//
// The epilogue has to read every step's result, so the MMAs take a tile's tokens in parts of 128,
// and go round three accumulators. Each epilogue warp takes 64 tokens of a part.
#pragma once

#include "sm100/paired_gemm.cuh"

namespace ext::sm100 {

template <class Config, class Operands>
class PromotedSums {
  using Params = typename Operands::Params;
  static constexpr int kParts = 2, kPartLines = 128, kAccs = 3, kVector = 32, kVectors = 2;

  u32 accs_ = 0;

 public:
  using AccPipeline = Pipeline<kAccs>;

  template <class Stage>
  EXT_DEVICE void issue_step(AccPipeline& pipeline, const Stage& stage, Barrier& stage_empty,
                             const PairTile<Config>& tile, int step, u32 tmem) {
#pragma unroll 1
    for (int part = 0; kPartLines * part < tile.right.count; ++part) {
      pipeline.wait_empty(accs_);
      fence_after_barrier();
      Operands::multiply(stage, tile, step, tmem, tmem + accs_ % kAccs * kPartLines, part);
      if (kPartLines * (part + 1) >= tile.right.count) commit_to_pair(stage_empty);
      commit_to_pair(pipeline.full(accs_++));
    }
  }

  EXT_DEVICE void store_tile(const Params& params, AccPipeline& pipeline,
                             const PairTile<Config>& tile, int steps, const EpilogueWarp& warp) {
    const int tokens = warp.left < tile.left.count ? tile.right.count : 0;
    const int first = kVector * kVectors * warp.turn;
    const float* scales = Operands::step_scales(params, tile, warp.left + thread_index() % 32);
    EpilogueVector<Config> sums[kParts][kVectors] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const float scale = tokens ? __ldg(scales + Operands::kStepScaleStride * step) : 0;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (kPartLines * part >= tile.right.count) break;
        pipeline.wait_full(accs_);
        fence_after_barrier();
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          const int column = first + kVector * i;
          if (kPartLines * part + column < tokens)
            add_scaled(sums[part][i].acc, warp.tmem + accs_ % kAccs * kPartLines + column, scale);
        }
        release_to_leader(pipeline.empty(accs_++));
      }
    }
#pragma unroll
    for (int i = 0; i < kParts * kVectors; ++i) {
      const int right = kPartLines * (i / kVectors) + first + kVector * (i % kVectors);
      if (right < tokens) sums[i / kVectors][i % kVectors].store(params, tile, warp.left, right);
    }
  }

 private:
  static EXT_DEVICE void add_scaled(WholeRow<kVector>& sums, u32 address, float scale) {
    WholeRow<kVector> terms;
    load(terms, address);
#pragma unroll
    for (int i = 0; i < kVector; i += 2) {
      const float2 sum = fma({terms.values[i], terms.values[i + 1]}, {scale, scale},
                             {sums.values[i], sums.values[i + 1]});
      sums.values[i] = sum.x, sums.values[i + 1] = sum.y;
    }
  }
};

}  // namespace ext::sm100
