// Integer matrix products on sm_100: 8-bit operands, or the limbs of wider ones (limbs.cuh).
//
// A thread block is persistent. Each diagonal of a tile is summed in tensor memory, in one of two
// places in turn, and the storers join the diagonals in registers.
//
// Roles
//   storers  one or two warpgroups  32 rows a warp. Two share the columns
//   loader   the warp after them    one thread, which issues every TMA load
//   issuer   the next               one thread, which issues every product
//   stager   the next               copies a tile's scales and bias to shared memory
//
// Ring       full: arrivals; who waits            empty: arrivals; who waits
//   operand  the loader and TMA; the issuer       its products, when finished; the loader
//   sums     a diagonal's products; the storers   each storer; the issuer
//   scale    the stager; the storers              each storer; the stager
#pragma once

#include "common/integer_scales.cuh"
#include "common/integer_sums.cuh"
#include "sm100/tensor_memory.cuh"
#include "sm90/integer_source.cuh"

namespace ext::sm100 {

template <class Config>
struct IntegerProduct {
  using Problem = IntegerProblem<Config>;
  using Corner = typename Problem::Corner;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kStages = Config::kStages, kStorers = Config::kStorers;
  static constexpr int kOwnColumns = kColumns * 4 / kStorers;
  static_assert(kRows == 128 && Config::kDepth == 128,
                "a tile has every lane, and a step one panel");
  using Sums = IntegerSums<Config, 2, kOwnColumns>;

  struct Params {
    IntegerSource<Problem::kDims> left, right;
    Problem problem;
  };

  struct Shared {
    Tile<kRows, 64> left[kStages];
    Tile<kColumns, 64> right[kStages];
    Buffers<StagedScales<Config>, Config::kScaled> scales;
    Ring<kStages> operand_ring;
    Ring<2> sums_ring;
    Ring<1> scale_ring;
    TensorMemory<2 * kColumns, kStorers> memory;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (warp == kStorers && elect_one()) {
      prefetch_tensor_map(params.left.map);
      prefetch_tensor_map(params.right.map);
      shared.operand_ring.init(1), shared.sums_ring.init(kStorers),
          shared.scale_ring.init(kStorers);
      fence_barrier_init();
    }
    shared.memory.allocate();
    __syncthreads();
    if (warp < kStorers) {
      if constexpr (kStorers == 8) grow_registers<224>();
      store(params.problem, shared, warp);
    } else {
      if constexpr (kStorers == 8) shrink_registers<56>();
      if (warp == kStorers) load(params, shared);
      if (warp == kStorers + 1) issue(params.problem, shared);
      if (warp == kStorers + 2) stage_scales<IntegerProduct, Config>(params.problem, shared);
    }
  }

  template <class Visit>
  static EXT_DEVICE void for_each_tile(const Problem& problem, Visit visit) {
    for (u32 tile = blockIdx.x; tile < problem.tiles; tile += gridDim.x) {
      visit(problem.template locate<kRows>(tile));
    }
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    const LimbCounts limbs = params.problem.limbs();
    if (!elect_one()) return;
    const CachePolicy left_policy(params.left.leaves_l2_first),
        right_policy(params.right.leaves_l2_first);
    u32 n = 0;
    for_each_tile(params.problem, [&](const Corner& tile) {
      const int left_batch = params.left.batch_steps.offset(tile.batch);
      const int right_batch = params.right.batch_steps.offset(tile.batch);
      for_each_pass<Config>(limbs, {0, params.problem.steps()}, [&](const Pass& pass) {
#pragma unroll 1
        for (int step = pass.steps.first; step < pass.steps.end; ++step, ++n) {
          const u32 stage = shared.operand_ring.stage(n);
          Barrier& full = shared.operand_ring.full(n);
          shared.operand_ring.wait_empty(n);
          full.arrive_expecting((params.left.box_rows + params.right.box_rows) * 128);
          tma_load(shared.left[stage].address(0, 0), params.left.map, full, 128 * step, tile.row,
                   pass.left_limb, left_batch, left_policy);
          tma_load(shared.right[stage].address(0, 0), params.right.map, full, 128 * step,
                   tile.column, pass.right_limb, right_batch, right_policy);
        }
      });
    });
  }

  static EXT_DEVICE void issue(const Problem& problem, Shared& shared) {
    const LimbCounts limbs = problem.limbs();
    if (!elect_one()) return;
    const u32 memory = shared.memory.first();
    u32 n = 0, diagonals = 0;
    for_each_tile(problem, [&](const Corner&) {
      for_each_pass<Config>(limbs, {0, problem.steps()}, [&](const Pass& pass) {
        u32 product;
        with_limb_types<Config>(limbs, pass, [&](auto left, auto right) {
          product = integer_product<decltype(left), decltype(right)>(kColumns);
        });
        if (pass.starts_diagonal) shared.sums_ring.wait_empty(diagonals);
#pragma unroll 1
        for (int step = pass.steps.first; step < pass.steps.end; ++step, ++n) {
          const u32 stage = shared.operand_ring.stage(n);
          const u64 left = with_contiguous_k(shared.left[stage].address(0, 0));
          const u64 right = with_contiguous_k(shared.right[stage].address(0, 0));
          const bool follows = !pass.starts_diagonal || step > pass.steps.first;
          shared.operand_ring.wait_full(n);
          fence_after_barrier();
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            multiply<kIntegers>(memory + diagonals % 2 * kColumns, left + 2 * i, right + 2 * i,
                                product, follows || i);
          }
          arrive_when_finished(shared.operand_ring.empty(n));
        }
        if (pass.ends_diagonal) arrive_when_finished(shared.sums_ring.full(diagonals++));
      });
    });
    await_last_commit(shared.sums_ring, diagonals);
  }

  static EXT_DEVICE void store(const Problem& problem, Shared& shared, int warp) {
    const LimbCounts limbs = problem.limbs();
    const int down = warp % 4 * 32, across = warp / 4 * kOwnColumns;
    const u32 memory = shared.memory.own_lanes() + across;
    u32 tiles = 0, diagonals = 0;
    for_each_tile(problem, [&](const Corner& tile) {
      Sums sums(problem, tile.moved(down, across));
      sums.join_passes(limbs, {0, problem.steps()}, [&](const Pass& pass) {
        if (!pass.ends_diagonal) return;
        shared.sums_ring.wait_full(diagonals);
        fence_after_barrier();
        add_diagonal(sums, memory + diagonals % 2 * kColumns);
        hand_over(shared.sums_ring.empty(diagonals++));
      });
      if constexpr (Config::kScaled) {
        shared.scale_ring.wait_full(tiles);
        shared.scales[0].apply(sums.fragments[0], down, across);
        shared.scales[0].apply(sums.fragments[1], down + 16, across);
        shared.scale_ring.empty(tiles++).arrive_as_warp();
      }
      if constexpr (!Sums::kIsWide) sums.store();
    });
    shared.memory.free();
  }

  static EXT_DEVICE void add_diagonal(Sums& sums, u32 address) {
    constexpr bool kHasLimbs = sizeof(typename Config::Left) + sizeof(typename Config::Right) > 2;
    if (!kHasLimbs && !Config::kInitial)
      return sm100::load(sums.fragments, address);  // they are zero
    constexpr int kPiece = kOwnColumns < 32 ? kOwnColumns : 32;
#pragma unroll
    for (int first = 0; first < kOwnColumns; first += kPiece) {
      Fragment<kPiece, u32> piece[2];
      sm100::load(piece, address + first);
#pragma unroll
      for (int i = 0; i < kPiece; ++i)
        sums.fragments[i % 2].values[(first + i) / 2] += piece[i % 2].values[i / 2];
    }
  }
};

}  // namespace ext::sm100
