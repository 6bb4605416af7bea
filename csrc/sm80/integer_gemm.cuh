// Integer GEMMs with mma.sync: 8-bit operands, or the limbs of wider ones (limbs.cuh).
//
// A CTA computes one tile, and each warp holds kWarpRows x kWarpColumns of it in
// registers. Operands pass through kStages stages of shared memory by cp.async, and through two
// sets of registers by ldmatrix, a slice of 32 bytes of K at a time.
//
// A step has one barrier, before its last slice. By then every warp has the whole stage in
// registers, so the barrier both frees that stage and publishes the next.
#pragma once

#include "gemm/integer_accumulator.cuh"
#include "gemm/integer_epilogue.cuh"
#include "sm80/tile.cuh"

namespace ext::sm80 {

template <class Config>
struct IntegerGemm {
  using Problem = IntegerProblem<Config>;

  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kWarpRows = Config::kWarpRows, kWarpColumns = Config::kWarpColumns;
  static constexpr int kWarpsM = kRows / kWarpRows;
  static constexpr int kThreads = 32 * kWarpsM * (kColumns / kWarpColumns);
  static constexpr int kStages = Config::kStages;
  static constexpr int kSlices = 4;
  static constexpr bool kHasOnePass =
      sizeof(typename Config::ElementA) + sizeof(typename Config::ElementB) == 2 &&
      sizeof(typename Config::Out) < 8;
  static_assert(Config::kTileK == 32 * kSlices, "a tile's row is one swizzled line");

  using Accumulator = IntegerAccumulator<Config, kWarpRows / 16, kWarpColumns>;
  using Source =
      Strided<const u8, Problem::kDims>;  // its columns are limbs, its rows whole vectors

  struct Params {
    Source a, b;
    Problem problem;
  };

  // Tiles count in 16-bit units.
  struct Stage {
    Tile<kRows, 64> a;
    Tile<kColumns, 64> b;
  };

  struct Shared {
    Stage stages[kStages];
    Buffers<StagedScales<Config>, Config::kScaled> scales;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  // This thread's vector of every kThreads / 8 rows of an operand.
  template <int Rows>
  struct Copier {
    static constexpr int kApart = kThreads / 8, kCopies = Rows / kApart;
    static_assert(Rows % kApart == 0 && kApart % 8 == 0, "every thread takes as many rows");

    const u8* source;
    i64 stride;
    u32 target;
    int rows_left;

    EXT_DEVICE Copier(const Tile<Rows, 64>& tile, const u8* first, i64 row_stride, int rows) {
      const u32 vector = threadIdx.x % 8, row = threadIdx.x / 8;
      source = first + row * row_stride + 16 * vector, stride = kApart * row_stride;
      target = shared_address(tile.bytes) + row * 128 + (vector ^ row % 8) * 16;
      rows_left = rows - row;
    }

    // The copies are spread over the slices before the barrier.
    EXT_DEVICE void start(int slice, u32 stage_offset, int k, bool exists) const {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (i * (kSlices - 1) / kCopies != slice) continue;
        copy_16_bytes(target + stage_offset + i * kApart * 128, source + i * stride + k,
                      exists && i * kApart < rows_left ? 16 : 0);
      }
    }
  };

  struct Slice {
    u32 a[kWarpRows / 16][4], b[kWarpColumns / 16][4];

    EXT_DEVICE void load(u32 a_corner, u32 b_corner, int slice) {
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i) {
        load_matrices<false>(a[i], Tile<kRows, 64>::at(a_corner, 16 * i, 16 * slice));
      }
#pragma unroll
      for (int j = 0; j < kWarpColumns / 16; ++j) {
        load_matrices<false>(b[j], Tile<kColumns, 64>::at(b_corner, 16 * j, 16 * slice));
      }
    }

    template <class ElementA, class ElementB>
    EXT_DEVICE void multiply_into(Accumulator& acc) const {
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i) {
#pragma unroll
        for (int j = 0; j < kWarpColumns / 8; ++j) {
          multiply_integers<ElementA, ElementB>(acc.fragments[i].values + 4 * j, a[i],
                                                b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
        }
      }
    }
  };

  static EXT_DEVICE int warp_row() { return threadIdx.x / 32 % kWarpsM * kWarpRows; }
  static EXT_DEVICE int warp_column() { return threadIdx.x / 32 / kWarpsM * kWarpColumns; }

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const Problem& problem = params.problem;
    const auto tile = problem.template locate<kRows>(blockIdx.x);
    Accumulator acc(problem, tile.moved(warp_row(), warp_column()));
    acc.compute(problem.limbs(), {0, problem.steps()}, [&](auto a, auto b, const Pass& pass) {
      multiply<decltype(a), decltype(b)>(params, shared, tile, pass, acc);
    });
    if constexpr (Config::kScaled) {
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i) {
        shared.scales[0].apply(acc.fragments[i], warp_row() + 16 * i, warp_column());
      }
    }
    if constexpr (!Accumulator::kIsWide) acc.store();
  }

  template <class ElementA, class ElementB>
  static EXT_DEVICE void multiply(const Params& params, Shared& shared,
                                  const typename Problem::Corner& tile, const Pass& pass,
                                  Accumulator& acc) {
    const Problem& problem = params.problem;
    Stage& first = shared.stages[0];
    const Copier<kRows> a(first.a, params.a.at(tile.batch, tile.row, pass.a_limb),
                          params.a.row_stride, problem.rows - tile.row);
    const Copier<kColumns> b(first.b, params.b.at(tile.batch, tile.column, pass.b_limb),
                             params.b.row_stride, problem.columns - tile.column);
    // Steps beyond the pass are filled with zeros, which reads nothing.
    const int end = min(pass.steps.end * Config::kTileK, problem.k_size) - threadIdx.x % 8 * 16;
    const auto start_copies = [&](int step, u32 stage_offset, int slice) {
      const int k = step * Config::kTileK;
      a.start(slice, stage_offset, k, k < end);
      b.start(slice, stage_offset, k, k < end);
      if (slice == kSlices - 2) commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
#pragma unroll
      for (int slice = 0; slice < kSlices - 1; ++slice) {
        start_copies(pass.steps.first + stage, stage * sizeof(Stage), slice);
      }
    }
    if constexpr (Config::kScaled) shared.scales[0].template fill<kThreads>(problem, tile);
    await_copies<kStages - 2>();
    __syncthreads();

    const u32 a_corner = first.a.template corner<true>(warp_row());
    const u32 b_corner = first.b.template corner<false>(warp_column());
    u32 reading = 0, writing = (kStages - 1) * sizeof(Stage);
    Slice slices[2];
    slices[0].load(a_corner, b_corner, 0);
#pragma unroll 1
    for (int step = pass.steps.first; step < pass.steps.end; ++step) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice == kSlices - 1) {
          await_copies<kStages - 2>();
          __syncthreads();
          writing = reading;
          reading = reading == (kStages - 1) * sizeof(Stage) ? 0 : reading + sizeof(Stage);
        }
        const int next = (slice + 1) % kSlices;
        slices[next % 2].load(a_corner + reading, b_corner + reading, next);
        if (slice < kSlices - 1) start_copies(step + kStages - 1, writing, slice);
        slices[slice % 2].template multiply_into<ElementA, ElementB>(acc);
      }
    }
    await_copies<0>();
    if (!kHasOnePass) __syncthreads();
  }
};

}  // namespace ext::sm80
