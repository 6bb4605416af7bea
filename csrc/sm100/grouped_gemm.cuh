// Grouped GEMMs of 16-bit operands on Blackwell (paired_gemm.cuh). In a K-grouped one, TMA cuts the
// operands off at a group's end, as sm90/grouped_gemm.cuh explains.
//
// An M-grouped operand that bf16 cannot hold is a stack of two parts, whose sum it is. The loop then
// passes over K once for each pair of a part of A and a part of B, and `k_size` counts all passes.
#pragma once

#include "sm100/paired_gemm.cuh"

namespace ext::sm100 {

template <class Config, class Epilogue = ScalingEpilogue<Config>>
struct GroupedGemm {
  using Tile = PairTile<Config>;
  using Scheduler = PairScheduler<Config, /*TokenStep=*/16>;
  static constexpr bool kKGrouped = Config::kKGrouped, kLeftIsMnMajor = Config::kBIsTransposed;
  static constexpr int kStageK = 64, kOddAcc = 256;

  struct Params {
    TensorMap a, b;
    GroupedProblem<Config> problem;
    Epilogue epilogue;  // if it is M-grouped
    int steps_of_a_pass;
  };

  struct Stage {
    PairOperand<kLeftIsMnMajor, kLeftIsMnMajor ? 64 : 128> left;
    PairOperand<kKGrouped, kKGrouped ? 64 : 32> right;
  };

  static EXT_DEVICE void run(const Params& params) {
    PairedGemm<Config, GroupedGemm>::take_roles(params);
  }

  static EXT_DEVICE void prepare(u32) {}
  static EXT_DEVICE bool is_loadable(const Tile&) { return true; }
  static EXT_DEVICE bool is_known(const Params&, const Tile&, int, int) { return true; }

  static EXT_DEVICE u32 load(const Params& params, Stage& stage, const Tile& tile, int step,
                             u32 full) {
    const auto& groups = params.problem.schedule.groups;
    const int pass = Config::kPartsOfA * Config::kPartsOfB > 1 ? step / params.steps_of_a_pass : 0;
    const int k = kStageK * (step - pass * params.steps_of_a_pass) +
                  (kKGrouped ? groups.rows - tile.k_size : 0);
    const int left_matrix =
        kKGrouped ? tile.group.end : pass / Config::kPartsOfA * groups.count + tile.group.index;
    const int right_matrix = kKGrouped ? tile.group.end : pass % Config::kPartsOfA;
    return 128 * (stage.left.template load<Config::kSplitGate>(
                      kKGrouped ? params.a : params.b, full, tile.own_left(), k, left_matrix) +
                  stage.right.load(kKGrouped ? params.b : params.a, full, tile.own_right(), k,
                                   right_matrix));
  }

  static EXT_DEVICE void multiply(const Stage& stage, const Tile& tile, int step, u32, u32 acc) {
    const u32 descriptor = for_pair(float_mma_descriptor<typename Config::Element>(
        tile.mma_n(), /*has_contiguous_n=*/kKGrouped, /*has_contiguous_m=*/kLeftIsMnMajor));
#pragma unroll
    for (int mma = 0; mma < 4; ++mma) {
      if (kStageK * step + 16 * mma >= tile.k_size) break;
      mma_ss<kF16, kPair>(acc, stage.left.descriptor(mma), stage.right.descriptor(mma), descriptor,
                          step || mma);
    }
  }
};

}  // namespace ext::sm100
