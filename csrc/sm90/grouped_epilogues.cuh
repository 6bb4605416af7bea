// How a warp of grouped_gemm.cuh gets rid of a tile's sums.
//
// An epilogue is made from the problem, its own Params and its own Shared. It gets
//   take(tile, down, acc)  at the end of a tile, for the warp's rows from `down` on
//   advance()              in each step, while the MMAs run
//   drain()                after the last tile
#pragma once

#include "common/predicated.cuh"
#include "gemm/grouped_epilogue.cuh"
#include "sm90/tile.cuh"

namespace ext::sm90 {

struct StoresAtOnce {
  struct Shared {};

  static EXT_DEVICE void advance() {}
  static EXT_DEVICE void drain() {}
};

template <class Config>
struct DirectEpilogue : StoresAtOnce {
  struct Params {};

  const GroupedProblem<Config>& problem;

  EXT_DEVICE DirectEpilogue(const GroupedProblem<Config>& problem, const Params&, Shared&)
      : problem(problem) {}

  template <int Columns>
  EXT_DEVICE void take(const GroupedTile& tile, int down, Fragment<Columns>& acc) const {
    problem.store(tile, down, 0, acc);
  }
};

// Leaves 16-bit results to TMA, 16 x 64 at a time, for FP8 GEMMs: they have no registers to defer
// them in. The map cuts a box off at any row, as that of a K-grouped operand does, and starts 16 rows
// early.
template <class Config>
class StagedEpilogue {
  static constexpr int kBuffers = 2;  // of a warp

 public:
  struct Params {
    TensorMap out;
  };

  struct Shared {
    Tile<16, 64> buffers[Config::kRows / 16][kBuffers];
  };

  EXT_DEVICE StagedEpilogue(const GroupedProblem<Config>& problem, const Params& params,
                            Shared& shared)
      : problem_(problem), params_(params), shared_(shared) {}

  EXT_DEVICE void take(const GroupedTile& tile, int down, Fragment<Config::kColumns>& acc) const {
    problem_.complete(tile, down, 0, acc);
    const int rows = __shfl_sync(kAllLanes, min(tile.rows - down, 16), 0);
    const int end = __shfl_sync(kAllLanes, int(problem_.first_line(tile)) + down + rows, 0);
    const int first = __shfl_sync(kAllLanes, tile.column, 0);
    if (rows <= 0) return;
#pragma unroll
    for (int i = 0; i < Config::kColumns / 64; ++i) {
      Operand<64> rounded;
      reinterpret_cast<Fragment<64>*>(&acc)[i].template pack<typename Config::Out>(rounded);
      Tile<16, 64>& buffer = shared_.buffers[down / 16][i % kBuffers];
      if (!stage_for_tma<kBuffers>(buffer, rounded)) continue;
      if (first + 64 * i < problem_.columns)
        tma_store(params_.out, buffer.address(0, 0), first + 64 * i, 16 - rows, end);
      bulk_commit();
    }
  }

  static EXT_DEVICE void advance() {}

  static EXT_DEVICE void drain() {
    if (threadIdx.x % 32 == 0) bulk_wait_for_reads();
  }

 private:
  const GroupedProblem<Config>& problem_;
  const Params& params_;
  Shared& shared_;
};

// Of a lane's eight neighbouring sums. Its quad has 32.
struct VectorPlace {
  i64 line;
  int column, own_row;  // the last is 0 or 1, as in a Fragment
  bool has_row;
};

// A Sink is made as an epilogue is. It gets a warp's rows of a tile, and then each vector twice: a
// step ahead, to load what goes with it, and with its sums.
struct LoadsNothing {
  struct Shared {};

  static EXT_DEVICE void start(i64 line, int rows, int column) {}
  static EXT_DEVICE void fetch(const VectorPlace&, bool is_wanted) {}
};

// Both warpgroups end a tile at about the same time, and the tensor cores would idle while they
// store. So this keeps the sums in 16 bits, and gives them to a Sink during the next tile:
// Sink::kPerStep vectors in each step. Rows have to be whole vectors.
template <class Config, class Sink>
class DeferredEpilogue {
  static constexpr int kVectors = Config::kColumns / 16, kPerStep = Sink::kPerStep;

 public:
  using Params = typename Sink::Params;
  using Shared = typename Sink::Shared;

  EXT_DEVICE DeferredEpilogue(const GroupedProblem<Config>& problem, const Params& params,
                              Shared& shared)
      : problem_(problem), sink_(problem, params, shared) {}

  EXT_DEVICE void take(const GroupedTile& tile, int down, Fragment<Config::kColumns>& acc) {
    drain();
    problem_.complete(tile, down, 0, acc);
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) {
      const int row = i / 4 % 2, pair = i / 8 * 4 + i % 4;
      held_[i / 4][i % 4] = Config::Out::pack(acc.at(row, 2 * pair), acc.at(row, 2 * pair + 1));
    }
    line_ = __shfl_sync(kAllLanes, problem_.first_line(tile) + down, 0);
    rows_ = __shfl_sync(kAllLanes, tile.rows - down, 0);
    next_ = __shfl_sync(kAllLanes, tile.column / 16, 0);
    end_ = rows_ > 0 ? min(next_ + kVectors, 2 * ceil_div(problem_.columns, 32)) : 0;
    sink_.start(line_, rows_, 16 * next_);
    sink_.fetch(place_of(next_), next_ < end_);
  }

  EXT_DEVICE void advance() {
    if (next_ < end_) hand_over();
  }

  EXT_DEVICE void drain() {
#pragma unroll 1
    while (next_ < end_) hand_over();
  }

 private:
  EXT_DEVICE VectorPlace place_of(u32 vector) const {
    const int own_row = vector % 2, row = Fragment<16>::first_row() + 8 * own_row;
    return {line_ + row, int(vector / 2 * 32 + thread_index() % 4 * 8), own_row, row < rows_};
  }

  // Registers cannot be indexed. Branches find them in far fewer instructions than selections would.
  template <int First, int Count>
  EXT_DEVICE void select(u32 (&vectors)[kPerStep][4]) const {
    if constexpr (Count > kPerStep) {
      next_& Count / 2 ? select<First + Count / 2, Count / 2>(vectors)
                       : select<First, Count / 2>(vectors);
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kPerStep; ++i)
        asm volatile("mov.b32 %0, %1;"
                     : "=r"(vectors[i / 4][i % 4])
                     : "r"(held_[First + i / 4][i % 4]));
    }
  }

  EXT_DEVICE void hand_over() {
    u32 vectors[kPerStep][4];
    select<0, kVectors>(vectors);
#pragma unroll
    for (int i = 0; i < kPerStep; ++i) {
      u32(&words)[4] = vectors[i];
      transpose_quad(words, thread_index() % 4);
      sink_.fetch(place_of(next_ + 1), next_ + 1 < end_);
      sink_.store(place_of((next_ & -kPerStep) + i), words);
    }
    next_ += kPerStep;
  }

  const GroupedProblem<Config>& problem_;
  Sink sink_;
  u32 held_[kVectors][4];  // the two rows in turn, for each 32 columns
  i64 line_;
  int rows_, next_ = 0, end_ = 0;  // those two count such vectors from the result's first column
};

template <class Config>
struct StoringSink : LoadsNothing {
  static constexpr int kPerStep = 4;

  struct Params {};

  const GroupedProblem<Config>& problem;

  EXT_DEVICE StoringSink(const GroupedProblem<Config>& problem, const Params&, Shared&)
      : problem(problem) {}

  EXT_DEVICE void store(const VectorPlace& place, const u32 (&sums)[4]) const {
    store_16_bytes_if(place.has_row && place.column < problem.columns,
                      problem.out + place.line * problem.columns + place.column, sums);
  }
};

template <class Config>
using DeferredStore = DeferredEpilogue<Config, StoringSink<Config>>;

}  // namespace ext::sm90
