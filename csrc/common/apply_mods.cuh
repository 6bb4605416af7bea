// Applies generated functors to a fragment of scores. A functor is split by what its work depends on:
//
//   Head   head(args, batch, head)     once a tile
//   Row    row(args, head, q)          once a tile for each row
//   Column column(args, head, kv)      once a block for each key, shared through shared memory
//   apply(args, head, row, column, product, position)   for each score
//
// kActive is false for the identity. kRolled asks for a loop instead of a copy for each score.
#pragma once

#include "common/block_walk.cuh"
#include "common/fragment.cuh"
#include "common/mod_math.cuh"

namespace ext {

template <class Mod, int Keys, bool Present = Mod::kHasColumns>
struct alignas(16) StagedColumns {
  typename Mod::Column columns[Keys];

  // Run by one whole warp.
  template <class Args>
  EXT_DEVICE void fill(const Args& args, const Step& step) {
    const auto head = Mod::head(args, step.tile.batch, step.tile.head);
#pragma unroll(Mod::kRolledColumns ? 1 : 4)
    for (int first = 0; first < Keys; first += 32) {
      const int i = first + threadIdx.x % 32;
      if (Keys % 32 == 0 || i < Keys) columns[i] = Mod::column(args, head, step.kv_start + i);
    }
  }
  EXT_DEVICE typename Mod::Column at(int i) const { return columns[i]; }
};

template <class Mod, int Keys>
struct StagedColumns<Mod, Keys, false> {
  template <class Args>
  EXT_DEVICE void fill(const Args&, const Step&) {}
  EXT_DEVICE typename Mod::Column at(int) const { return {}; }
};

// A functor with the values that it keeps for a tile. `q` is the thread's first row.
template <class Mod>
class TileMod {
 public:
  template <class Args>
  EXT_DEVICE void start(const Args& args, QueryTile tile, int q) {
    head_ = Mod::head(args, tile.batch, tile.head);
    rows_[0] = Mod::row(args, head_, q);
    rows_[1] = Mod::row(args, head_, q + 8);
  }

  template <class Args, int Keys>
  EXT_DEVICE void apply(const Args& args, const StagedColumns<Mod, Keys>& staged,
                        Fragment<Keys>& scores, int q, int kv_start) const {
    using Scores = Fragment<Keys>;
    const int first_column = Scores::first_column(), kv = kv_start + first_column;
    const int distance = opaque(kv - q);
    const auto modified = [&](float score, int row, int i) {
      const int down = Scores::row_offset(row), right = Scores::column_offset(i);
      const Position position = {q + down, kv + right, distance + (right - down),
                                 float(distance) + float(right - down)};
      return Mod::apply(args, head_, rows_[row],
                        staged.at(first_column + right), score, position);
    };
    if constexpr (Mod::kRolled) {
      float in_memory[Scores::kPerRow][2];
      scores.for_each([&](float score, int row, int i) { in_memory[i][row] = score; });
#pragma unroll 1
      for (int i = 0; i < Scores::kPerRow; ++i) {
        in_memory[i][0] = modified(in_memory[i][0], 0, i);
        in_memory[i][1] = modified(in_memory[i][1], 1, i);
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

 private:
  typename Mod::Head head_;
  typename Mod::Row rows_[2];
};

// Hides the keys beyond the last one, and beyond the causal diagonal.
template <int Keys>
EXT_DEVICE void clip_scores(Fragment<Keys>& scores, const AttentionSizes& sizes, int q,
                            int kv_start) {
  using Scores = Fragment<Keys>;
  const int kv = kv_start + Scores::first_column();
  int visible[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int end = sizes.causal ? min(sizes.kv_len, q + Scores::row_offset(row) + 1) : sizes.kv_len;
    visible[row] = end - kv;
  }
  scores.for_each([&](float& score, int row, int i) {
    if (Scores::column_offset(i) >= visible[row]) score = -infinity();
  });
}

}  // namespace ext
