// The main loop of Blackwell's grouped GEMMs (grouped_epilogue.cuh), for a pair of CTAs.
//
// One MMA spans both. Each CTA holds 128 lines of its left operand, half of the up to 256 lines of
// its right one, and the accumulator of its own left lines. So each loads only half of a tile.
//   M-grouped  The weights are on the left. N is then a tile's tokens, rounded up to 16, so a short
//              group wastes little. The accumulator is the transpose of the result.
//   K-grouped  A is on the left, and B on the right.
// Both CTAs work out the same tiles, so those are dealt out in turn and not claimed.
//
// Roles
//   epilogue  warps 0 to 7  32 left lines each, and every other 32 right lines
//   producer  warp 8        finds the tiles, and issues its CTA's loads
//   MMA warp  warp 9        one thread of the leader, which issues every MMA
//
// Pipeline  full: arrivals; who waits               empty: arrivals; who waits
//   tile    the producer; its CTA's others          each of their warps; the producer
//   stage*  both producers and TMA; the MMA warp    its MMAs, when finished; each producer
//   acc     an accumulator's MMAs; each epilogue  * both epilogues' warps; the MMA warp
// The barriers with a star are the leader's alone.
#pragma once

#include "gemm/grouped_epilogue.cuh"
#include "sm100/tmem.cuh"
#include "sm100/transposed_epilogue.cuh"
#include "sm90/cluster.cuh"
#include "sm90/grouped_producer.cuh"

namespace ext::sm100 {

// Some of the result's rows, or of its columns.
struct Lines {
  int first, count;

  // This CTA's, if each takes so many. The peer may get none: TMA is slow outside a tensor.
  EXT_DEVICE Lines share(int each) const {
    return {first + each * rank_in_pair(), min(count - each * rank_in_pair(), each)};
  }
};

// A CTA's 128 bytes of K for so many lines. An MN-major one has 16-bit values.
template <bool MnMajor, int BoxLines, int MostLines = 128>
struct PairOperand {
  static_assert(!MnMajor || BoxLines == 64, "a box fills one swizzle atom");
  Tile<MnMajor ? 64 : MostLines, MnMajor ? MostLines : 64> tile;

  // Returns how many lines it loads.
  template <bool SplitGate = false>
  EXT_DEVICE u32 load(const TensorMap& map, u32 leaders_barrier, Lines lines, int k, int outer) {
    int loaded = 0;
#pragma unroll
    for (; loaded < MostLines && loaded < lines.count; loaded += BoxLines) {
      const int line = lines.first + loaded;
      const u32 target = tile.address(0, 0) + 128 * loaded;
      if constexpr (SplitGate) {
        tma_load_for_pair(target, map, leaders_barrier, k, 0, line / 2, outer);
      } else {
        tma_load_for_pair(target, map, leaders_barrier, MnMajor ? line : k, MnMajor ? k : line,
                          outer);
      }
    }
    return loaded;
  }

  // Of one MMA's 32 bytes of K.
  EXT_DEVICE u64 descriptor(int mma) const {
    return MnMajor ? mn_major(tile) + tile.offset(16 * mma, 0)
                   : k_major(tile) + tile.offset(0, 16 * mma);
  }
};

// What a pair's tile is to its MMAs.
template <class Config>
struct PairTile : GroupedTile {
  static constexpr int kRightStep = Config::kKGrouped && Config::kBIsTransposed ? 128 : 16;

  EXT_DEVICE PairTile(const GroupedTile& tile, const GroupedProblem<Config>& problem)
      : GroupedTile(tile), k_size(problem.k_size_of(tile)) {
    const Lines of_rows = {row, rows}, of_columns = {column, min(problem.columns - column, 256)};
    left = Config::kKGrouped ? of_rows : of_columns;
    right = Config::kKGrouped ? of_columns : of_rows;
  }

  EXT_DEVICE int mma_n() const { return round_up(right.count, kRightStep); }
  EXT_DEVICE Lines own_left() const { return left.share(128); }
  EXT_DEVICE Lines own_right() const { return right.share(mma_n() / 2); }

  // With only so many of the right lines.
  EXT_DEVICE PairTile part(int first, int most) const {
    PairTile part = *this;
    part.right = {right.first + first, min(right.count - first, most)};
    return part;
  }

  Lines left, right;
  int k_size;
};

// A warp's 32 left lines by 32 right ones, in the layout that stores best.
template <class Config, bool KGrouped = Config::kKGrouped>
struct EpilogueVector {
  WholeRow<32> acc;

  EXT_DEVICE void fill(float value) {
    acc.for_each([&](float& sum, int, int) { sum = value; });
  }

  template <class Params>
  EXT_DEVICE void store(const Params& params, const GroupedTile& tile, int left, int right) {
    params.epilogue.store(params.problem, tile, /*down=*/right, /*across=*/left, acc);
  }
};

template <class Config>
struct EpilogueVector<Config, true> {
  Fragment<32> acc[2];

  EXT_DEVICE void fill(float value) {
#pragma unroll
    for (auto& half : acc) half.for_each([&](float& sum, int, int) { sum = value; });
  }

  template <class Params>
  EXT_DEVICE void store(const Params& params, const GroupedTile& tile, int left, int right) {
    params.problem.store(tile, /*down=*/left, /*across=*/right, acc[0]);
    params.problem.store(tile, /*down=*/left + 16, /*across=*/right, acc[1]);
  }
};

// An epilogue warp's place in the tile and in TMEM.
struct EpilogueWarp {
  u32 tmem;  // of its first lane
  int left;  // its first line
  int turn;  // of the two warps that have those lines
};

// For an epilogue warp, whose loads have been awaited.
EXT_DEVICE void release_to_leader(Barrier& barrier, bool condition = true) {
  fence_before_barrier();
  arrive_remotely_as_warp(in_cta(0, barrier.address()), condition);
}

// Sums all of a tile's steps in TMEM, where the even tiles and the odd ones have an accumulator.
template <class Config, class Operands>
class TileSums {
  using Params = typename Operands::Params;
  static constexpr int kVector = 32;
  // Where the two accumulators overlap, by one vector at most, the epilogue reads that first.
  static constexpr bool kOverlaps = Operands::kOddAcc < 256;
  static_assert(Operands::kOddAcc + kVector >= 256);

  u32 accs_ = 0;

 public:
  using AccPipeline = Pipeline<kOverlaps ? 1 : 2>;

  // A tile's last commit is the accumulator's, so that none is pending when the CTAs end.
  template <class Stage>
  EXT_DEVICE void issue_step(AccPipeline& pipeline, const Stage& stage, Barrier& stage_empty,
                             const PairTile<Config>& tile, int step, u32 tmem) {
    if (step == 0) pipeline.wait_empty(accs_);
    fence_after_barrier();
    Operands::multiply(stage, tile, step, tmem, tmem + accs_ % 2 * Operands::kOddAcc);
    commit_to_pair(stage_empty);
    if (Operands::kStageK * (step + 1) >= tile.k_size) commit_to_pair(pipeline.full(accs_++));
  }

  EXT_DEVICE void store_tile(const Params& params, AccPipeline& pipeline,
                             const PairTile<Config>& tile, int steps, const EpilogueWarp& warp) {
    const bool has_acc = steps, is_odd = accs_ % 2;
    if (has_acc) pipeline.wait_full(accs_);
    fence_after_barrier();
    const int vectors = warp.left < tile.left.count ? ceil_div(tile.right.count, kVector) : 0;
    const int first = warp.turn, last = first + 2 * ((vectors - first - 1) / 2);
    if (first >= vectors)
      arrive_remotely_as_warp(in_cta(0, pipeline.empty(accs_).address()), has_acc);
#pragma unroll 1
    for (int i = first; i < vectors; i += 2) {
      const int right = kVector * (kOverlaps && !is_odd ? vectors - 1 - i : i);
      EpilogueVector<Config> vector;
      const bool is_known = Operands::is_known(params, tile, warp.left, right);
      if (has_acc && is_known) {
        load(vector.acc, warp.tmem + is_odd * Operands::kOddAcc + right);
      } else {
        vector.fill(is_known ? 0 : not_a_number());
      }
      release_to_leader(pipeline.empty(accs_), has_acc && i == (kOverlaps ? first : last));
      vector.store(params, tile, warp.left, right);
    }
    accs_ += has_acc;
  }
};

// `Sums` is TileSums or PromotedSums. `Operands` says how a stage is loaded and multiplied:
//   Stage, kStageK, Scheduler
//   kOddAcc                                      the first column of odd tiles' accumulator
//   prepare(tmem)                                for every thread, before the first MMA
//   is_loadable(tile)                            or else the tile takes no steps
//   is_known(params, tile, left, right)          or else the result is NaN from those lines on
//   load(params, stage, tile, step, barrier)     returns the bytes that the barrier will count
//   multiply(stage, tile, step, tmem, acc)
template <class Config, class Operands, class Sums = TileSums<Config, Operands>>
class PairedGemm {
  using Params = typename Operands::Params;
  using Tile = PairTile<Config>;
  static constexpr int kStages = Config::kStages, kEpilogueWarps = 8;

  struct Shared {
    typename Operands::Stage stages[kStages];
    TilePipeline tile_pipeline;
    Pipeline<kStages> stage_pipeline;
    typename Sums::AccPipeline acc_pipeline;
    u32 tmem;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

 public:
  static EXT_DEVICE void take_roles(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    const bool leads = rank_in_pair() == 0;
    if (warp == kEpilogueWarps && elect_one()) {
      shared.tile_pipeline.init(kEpilogueWarps + leads);
      shared.stage_pipeline.init(1, /*writers=*/2);
      shared.acc_pipeline.init(2 * kEpilogueWarps);
      fence_barrier_init();
    }
    __syncwarp();
    sync_cluster();  // the peer has started, and has its barriers
    if (warp == 0) allocate_columns<512, kPair>(shared.tmem);
    __syncthreads();
    Operands::prepare(shared.tmem);
    if (warp < kEpilogueWarps) store(params, shared, warp);
    if (warp == kEpilogueWarps) load(params, shared);
    if (warp > kEpilogueWarps && leads && elect_one()) issue(params, shared);
    __syncwarp();
    sync_cluster</*PublishesStores=*/true>();  // the peer is done with TMEM, and with our barriers
    if (warp == 0) fence_after_barrier(), free_columns<512, kPair>(shared.tmem);
  }

 private:
  static EXT_DEVICE int steps_of(const Tile& tile) {
    return Operands::is_loadable(tile) ? ceil_div(tile.k_size, Operands::kStageK) : 0;
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    produce_tiles</*LoadsDirectly=*/false>(
        typename Operands::Scheduler(params.problem.schedule), shared.tile_pipeline,
        shared.stage_pipeline,
        [&](const GroupedTile& tile) { return steps_of({tile, params.problem}); },
        [&](const GroupedTile& tile, int step, u32 n) {
          const u32 full = in_cta(0, shared.stage_pipeline.full(n).address());
          const u32 bytes = Operands::load(params, shared.stages[n % kStages],
                                           {tile, params.problem}, step, full);
          arrive_remotely_expecting(full, bytes);
        });
  }

  static EXT_DEVICE void issue(const Params& params, Shared& shared) {
    const u32 tmem = shared.tmem;
    Sums sums;
    for (u32 tiles = 0, n = 0;; ++tiles) {
      const Tile tile(shared.tile_pipeline.await(tiles), params.problem);
      if (!tile.rows) return;
      shared.tile_pipeline.empty(tiles).arrive();
      const int steps = steps_of(tile);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++n) {
        shared.stage_pipeline.wait_full(n);
        sums.issue_step(shared.acc_pipeline, shared.stages[n % kStages],
                        shared.stage_pipeline.empty(n), tile, step, tmem);
      }
    }
  }

  static EXT_DEVICE void store(const Params& params, Shared& shared, int warp) {
    const EpilogueWarp own = {shared.tmem + (warp % 4 << 21),
                              128 * rank_in_pair() + 32 * (warp % 4), warp / 4};
    Sums sums;
    for (u32 tiles = 0;; ++tiles) {
      const Tile tile(shared.tile_pipeline.await(tiles), params.problem);
      if (!tile.rows) return;
      shared.tile_pipeline.empty(tiles).arrive_as_warp();
      sums.store_tile(params, shared.acc_pipeline, tile, steps_of(tile), own);
    }
  }
};

// A K-grouped result's rows are left lines, of which an MMA always takes 256.
template <class Config, int TokenStep>
using PairScheduler = GroupedTileScheduler<256, Config::kKGrouped ? 256 : TokenStep, 256, kPair>;

}  // namespace ext::sm100
