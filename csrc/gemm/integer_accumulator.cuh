// A warp's integer accumulators: how they start, pass from limb to limb, and reach memory.
#pragma once

#include "common/fragment.cuh"
#include "common/predicated.cuh"
#include "gemm/integer_problem.cuh"

namespace ext {

// Count fragments, one below the other. With Config::kAligned, the result's rows are contiguous
// and are whole multiples of 16 bytes.
template <class Config, int Count, int Columns>
class IntegerAccumulator {
  using Problem = IntegerProblem<Config>;
  using Out = typename Config::Out;
  using Bits = Unsigned<sizeof(Out)>;
  using Accumulator = Fragment<Columns, u32>;

 public:
  static constexpr bool kIsWide = sizeof(Out) == 8;

  Accumulator fragments[Count];

  EXT_DEVICE IntegerAccumulator(const Problem& problem, const typename Problem::Corner& corner)
      : problem_(problem), corner_(corner) {}

  // multiply(a, b, pass) adds a pass's MMAs, given values of its limbs' types.
  // Wide accumulators are in memory afterwards. Others are in `fragments`, for store().
  template <class Multiply>
  EXT_DEVICE void compute(LimbCounts limbs, Steps steps, Multiply multiply) {
    join_passes(limbs, steps, [&](const Pass& pass) {
      with_limb_types<Config>(limbs, pass, [&](auto a, auto b) { multiply(a, b, pass); });
    });
  }

  // The same with add_pass(pass), which may put its adding off until the diagonal ends.
  template <class AddPass>
  EXT_DEVICE void join_passes(LimbCounts limbs, Steps steps, AddPass add_pass) {
    for_each([](u32& sum, int, int) { sum = 0; });
    bool is_stored = false;
    for_each_pass<Config>(limbs, steps, [&](const Pass& pass) {
      const int diagonal = pass.diagonal();
      if constexpr (Config::kInitial && !kIsWide) {
        if (diagonal == 0 && steps.first == 0) add_initial();
      }
      add_pass(pass);
      if (!pass.ends_diagonal) return;
      if constexpr (kIsWide) {
        if (diagonal <= kHighestExactDiagonal + 1) {
          add_to_memory(8 * diagonal, is_stored);
          is_stored = true;
          return for_each([](u32& sum, int, int) { sum = 0; });
        }
      }
      if (diagonal) for_each([](u32& sum, int, int) { sum <<= 8; });
    });
  }

  // Two neighbours as 16-bit results. Scaled accumulators hold floats by now.
  EXT_DEVICE u32 halves(int row, int pair) {
    const u32 low = at(row, 2 * pair), high = at(row, 2 * pair + 1);
    if constexpr (Config::kScaled) {
      return Out::pack(__uint_as_float(low), __uint_as_float(high));
    } else {
      return __byte_perm(low, high, 0x5410);
    }
  }

  EXT_DEVICE void store() {
    if constexpr (Config::kAligned && sizeof(Out) == 2 && Columns % 32 == 0) {
      store_vectors();
    } else {
      store_pairs();
    }
  }

 private:
  // This thread's elements in one of its rows, of the result or of a tensor like it.
  template <bool Contiguous, bool Aligned>
  class Row {
   public:
    template <class Value>
    EXT_DEVICE Row(const Problem& problem, const Strided<Value, Problem::kDims>& tensor,
                   const typename Problem::Corner& corner, int row) {
      const auto first =
          corner.moved(Accumulator::first_row() + 8 * row, Accumulator::first_column());
      first_ = (Bits*)tensor.at(first.batch, first.row, first.column);
      room_ = first.row < problem.rows ? problem.columns - first.column : 0;
      stride_ = Contiguous ? 1 : tensor.column_stride;
      if (!Contiguous)
        fence_operand(stride_);  // or its multiples would be kept through the main loop
    }

    // Keeps the values where there are none to load.
    EXT_DEVICE void load(bool condition, int pair, Bits& low, Bits& high) const {
      if constexpr (Aligned) {
        load_pair_if(condition && 8 * pair < room_, first_ + 8 * pair, low, high);
      } else {
        low = load_if(condition && 8 * pair < room_, first_ + 8 * pair * stride_, low);
        high = load_if(condition && 8 * pair + 1 < room_, first_ + (8 * pair + 1) * stride_, high);
      }
    }

    EXT_DEVICE void store(int pair, Bits low, Bits high) const {
      if constexpr (Aligned) {
        store_pair_if(8 * pair < room_, first_ + 8 * pair, low, high);
      } else {
        store_if(8 * pair < room_, first_ + 8 * pair * stride_, low);
        store_if(8 * pair + 1 < room_, first_ + (8 * pair + 1) * stride_, high);
      }
    }

   private:
    Bits* first_;
    u64 stride_;
    int room_;
  };

  using ResultRow = Row<!Config::kSwapped, Config::kAligned>;
  using InitialRow = Row<false, false>;

  // Here a thread's rows run on through the fragments, eight apart.
  EXT_DEVICE u32& at(int row, int i) { return fragments[row / 2].at(row % 2, i); }

  template <class Visit>
  EXT_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int f = 0; f < Count; ++f) {
      fragments[f].for_each([&](u32& sum, int row, int i) { visit(sum, 2 * f + row, i); });
    }
  }

  EXT_DEVICE void add_initial() {
#pragma unroll
    for (int row = 0; row < 2 * Count; ++row) {
      const InitialRow initial(problem_, problem_.initial, corner_, row);
#pragma unroll
      for (int pair = 0; pair < Columns / 8; ++pair) {
        Bits low = 0, high = 0;
        initial.load(true, pair, low, high);
        at(row, 2 * pair) += low, at(row, 2 * pair + 1) += high;
      }
    }
  }

  // Loads come in runs, as none may pass a store.
  EXT_DEVICE void add_to_memory(int shift, bool is_stored) {
    constexpr int kPairs = Columns / 8, kRun = kPairs < 8 ? kPairs : 8;
#pragma unroll
    for (int start = 0; start < 2 * Count * kPairs; start += kRun) {
      const int row = start / kPairs, first = start % kPairs;
      const ResultRow result(problem_, problem_.out, corner_, row);
      const InitialRow initial(problem_, problem_.initial, corner_, row);
      u64 totals[kRun][2] = {};
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (Config::kInitial) initial.load(!is_stored, first + i, totals[i][0], totals[i][1]);
        result.load(is_stored, first + i, totals[i][0], totals[i][1]);
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const auto term = [&](int side) {
          return u64(i32(at(row, 2 * (first + i) + side))) << shift;
        };
        result.store(first + i, totals[i][0] + term(0), totals[i][1] + term(1));
      }
    }
  }

  EXT_DEVICE void store_pairs() {
#pragma unroll
    for (int row = 0; row < 2 * Count; ++row) {
      const ResultRow target(problem_, problem_.out, corner_, row);
#pragma unroll
      for (int pair = 0; pair < Columns / 8; ++pair) {
        if constexpr (sizeof(Out) == 2) {
          const u32 both = halves(row, pair);
          target.store(pair, both, both >> 16);
        } else {
          target.store(pair, at(row, 2 * pair), at(row, 2 * pair + 1));
        }
      }
    }
  }

  EXT_DEVICE void store_vectors() {
    const int quad_lane = thread_index() % 4;
    const auto first = corner_.moved(Accumulator::first_row(), 8 * quad_lane);
#pragma unroll
    for (int row = 0; row < 2 * Count; ++row) {
      Out* target = problem_.out.at(first.batch, first.row + 8 * row, 0) + first.column;
      const int room = 8 * row < problem_.rows - first.row ? problem_.columns - first.column : 0;
#pragma unroll
      for (int column = 0; column < Columns; column += 32) {
        u32 words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i] = halves(row, column / 8 + i);
        transpose_quad(words, quad_lane);
        store_16_bytes_if(column < room, target + column, words);
      }
    }
  }

  const Problem& problem_;
  const typename Problem::Corner corner_;
};

}  // namespace ext
