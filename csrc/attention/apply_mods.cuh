// Applies generated functors to a fragment of scores. A functor is split by what its work depends
// on:
//
//   Head   head(args, batch, head)     once a tile
//   Row    row(args, head, q)          once a tile for each row
//   Column column(args, head, kv)      once a block for each key, shared through shared memory
//   apply(args, head, row, column, logit, position)   for each score
//
// With kStreams, streamed_row(args, row) names a row of a dense 16-bit bias, which is read here, in
// wide loads and ahead of its use. Its length is a multiple of 8, and it is aligned to 16 bytes.
// In a backward pass the keys may be the rows, and `differentiate` stands in place of `apply`.
// kActive is false for the identity. kRolled asks for a loop instead of a copy for each score.
#pragma once

#include "attention/block_iterator.cuh"
#include "attention/mod_math.cuh"
#include "common/fragment.cuh"

namespace ext {

template <class Mod, int Keys, bool Present = Mod::kHasColumns>
struct alignas(16) StagedColumns {
  static_assert(Keys % 32 == 0, "each lane takes as many keys");
  typename Mod::Column columns[Keys];

  // Run by one whole warp.
  template <class Args>
  EXT_DEVICE void fill(const Args& args, int batch, int head_index, int start) {
    const auto head = Mod::head(args, batch, head_index);
#pragma unroll(Mod::kRolledColumns ? 1 : 4)
    for (int first = 0; first < Keys; first += 32) {
      const int i = first + threadIdx.x % 32;
      columns[i] = Mod::column(args, head, start + i);
    }
  }
  EXT_DEVICE typename Mod::Column at(int i) const { return columns[i]; }
};

template <class Mod, int Keys>
struct StagedColumns<Mod, Keys, false> {
  template <class Args>
  EXT_DEVICE void fill(const Args&, int, int, int) {}
  EXT_DEVICE typename Mod::Column at(int) const { return {}; }
};

// The values that a functor keeps for a tile. `row` is the first of the thread's two.
template <class Mod>
struct RowValues {
  typename Mod::Head head;
  typename Mod::Row rows[2];

  template <class Args>
  EXT_DEVICE void start(const Args& args, int batch, int head_index, int row) {
    head = Mod::head(args, batch, head_index);
    rows[0] = Mod::row(args, head, row);
    rows[1] = Mod::row(args, head, row + 8);
  }
};

// A functor as the forward pass applies it. `q` is the thread's first row.
template <class Mod, int Keys, class Scores = Fragment<Keys>>
class TileMod {
 public:
  template <class Args>
  EXT_DEVICE void start(const Args& args, QueryTile tile, int q) {
    kept_.start(args, tile.batch, tile.head, q);
  }

  // Starts the loads for the next call of `apply`.
  template <class Args>
  EXT_DEVICE void fetch(const Args& args, int kv_start) {
    if constexpr (Mod::kStreams && kHasWholeRow) {
      const auto source = Mod::streamed_row(args, kept_.rows[0]);
      const int last = min(source.size, 1ll << 30) - 8;
#pragma unroll
      for (int i = 0; i < Keys / 8; ++i)
        load_16_bytes(streamed_[0][i], source.data + min(kv_start + 8 * i, last));
      prefetch_to_l2(source.data + min(max(kv_start - 128, 0), last));
    } else if constexpr (Mod::kStreams) {
      const int quad_lane = thread_index() % 4;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto source = Mod::streamed_row(args, kept_.rows[row]);
        const int last = min(source.size, 1ll << 30) - 8;
#pragma unroll
        for (int i = 0; i < Keys / 32; ++i) {
          load_16_bytes(streamed_[row][i],
                        source.data + min(kv_start + 32 * i + 8 * quad_lane, last));
        }
        // Blocks mostly come last to first.
        prefetch_to_l2(source.data + max(kv_start - Keys + Keys / 4 * quad_lane, 0));
      }
    }
  }

  template <class Args>
  EXT_DEVICE void apply(const Args& args, const StagedColumns<Mod, Keys>& staged, Scores& scores,
                        int q, int kv_start) {
    if constexpr (Mod::kStreams && !kHasWholeRow) {
      // Adds zero, but only once the scores exist: waiting for the loads must not delay an MMA.
      const int quad_lane = thread_index() % 4 + (__float_as_int(scores.at(0, 0)) & kv_start >> 31);
#pragma unroll
      for (int i = 0; i < Keys / 16; ++i) transpose_quad(streamed_[i % 2][i / 2], quad_lane);
    }
    const int first_column = Scores::first_column(), kv = kv_start + first_column;
    const int distance = opaque(kv - q);
    const auto modified = [&](float score, int row, int i) {
      const int down = Scores::row_offset(row), right = Scores::column_offset(i);
      const Position position = {q + down, kv + right, distance + (right - down),
                                 float(distance) + float(right - down), streamed(args, row, i)};
      return Mod::apply(args, kept_.head, kept_.rows[row], staged.at(first_column + right), score,
                        position);
    };
    if constexpr (Mod::kRolled) {
      float in_memory[Scores::kPerRow][Scores::kRows];
      scores.for_each([&](float score, int row, int i) { in_memory[i][row] = score; });
#pragma unroll 1
      for (int i = 0; i < Scores::kPerRow; ++i) {
        in_memory[i][0] = modified(in_memory[i][0], 0, i);
        if constexpr (Scores::kRows == 2) in_memory[i][1] = modified(in_memory[i][1], 1, i);
      }
      scores.for_each([&](float& score, int row, int i) { score = in_memory[i][row]; });
    } else {
      scores.for_each([&](float& score, int row, int i) {
        // Keeps ptxas from reading every column first, for which there are too few registers.
        if (Mod::kHasColumns && row == 0 && i % 8 == 0) __syncwarp();
        score = modified(score, row, i);
      });
    }
  }

  // For a functor that ignores the position.
  template <class Args>
  EXT_DEVICE float of_any_position(const Args& args, float score) const {
    return Mod::apply(args, kept_.head, kept_.rows[0], {}, score, {});
  }

 private:
  static_assert(!(Mod::kStreams && Mod::kRolled), "a loop cannot index registers");
  static constexpr bool kHasWholeRow = Scores::kRows == 1;

  template <class Args>
  EXT_DEVICE float streamed(const Args& args, int row, int i) const {
    if constexpr (Mod::kStreams) {
      using Element = typename decltype(Mod::streamed_row(args, kept_.rows[0]))::Element;
      return Element{u16(streamed_[row][i / 8][i / 2 % 4] >> (i % 2 * 16))};
    } else {
      return 0.f;
    }
  }

  u32 streamed_[Scores::kRows][Scores::kPerRow / 8][4];
  RowValues<Mod> kept_;
};

// Masks the keys beyond the last one, and those outside the diagonals.
template <class Scores, class Config>
EXT_DEVICE void mask_boundary(Scores& scores, Sequence<Config> sequence, int q, int kv_start) {
  const int kv = kv_start + Scores::first_column();
  int begin[Scores::kRows], end[Scores::kRows];
#pragma unroll
  for (int row = 0; row < Scores::kRows; ++row) {
    begin[row] = sequence.begin_for(q + Scores::row_offset(row)) - kv;
    end[row] = sequence.end_for(q + Scores::row_offset(row)) - kv;
  }
  scores.for_each([&](float& score, int row, int i) {
    const int column = Scores::column_offset(i);
    if (column >= end[row] || (Config::kWindow && column < begin[row])) score = -infinity();
  });
}

}  // namespace ext
