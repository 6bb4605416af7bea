// Tiles in shared memory, and a warp's MMAs with them.
#pragma once

#include "common/fragment.cuh"
#include "sm80/ptx.cuh"

namespace ext::sm80 {

// Rows x Dim 16-bit values, with zeros up to a multiple of 16 columns. They lie in swizzle atoms of
// 64 columns, in which the 16-byte vector p of row r is at vector p ^ (r % 8).
template <int Rows, int Dim>
struct alignas(128) Tile {
  static constexpr int kColumns = round_up(Dim, 16);
  static constexpr int kAtoms = ceil_div(Dim, 64);
  static constexpr u32 kAtomBytes = Rows * 128;

  u8 bytes[kAtoms * kAtomBytes];

  EXT_DEVICE u32 vector_address(int row, int vector) const {
    return shared_address(bytes) + vector / 8 * kAtomBytes + row * 128 +
           (vector % 8 ^ row % 8) * 16;
  }

  // Starts to copy one row, or zeros. Eight threads take a vector of each swizzle atom each.
  template <class... Policy>
  EXT_DEVICE void load_row(int row, int vector, const u16* source, bool exists, Policy... policy) {
    const u32 target = shared_address(bytes) + row * 128 + (vector ^ row % 8) * 16;
    load_vectors(target, vector, source + 8 * vector, exists, policy...);
  }

  // Starts to copy the rows from `first` on. Those from `rows.end` on become zeros.
  template <int Threads, class... Policy>
  EXT_DEVICE void load(const RowInput& input, StoredRows rows, int head, int first,
                       Policy... policy) {
    static_assert(Rows % (Threads / 8) == 0, "every thread takes as many rows");
    const u32 thread = thread_index() % Threads, vector = thread % 8, row = thread / 8;
    const u16* source = input.row(rows.batch, head, first + row) + 8 * vector;
    const u32 target = shared_address(bytes) + row * 128 + (vector ^ row % 8) * 16;
    const int rows_left = rows.end - first - row;
#pragma unroll
    for (int down = 0; down < Rows; down += Threads / 8) {
      load_vectors((target ^ down % 8 * 16) + down * 128, vector, source, down < rows_left,
                   policy...);
      source += Threads / 8 * input.row_stride;
    }
  }

  // This lane's address for ldmatrix, for the 16 x 16 square at the corner. Its four matrices run
  // down first, or across first. Move it with `at`.
  template <bool DownFirst>
  EXT_DEVICE u32 corner(int row = 0, int column = 0) const {
    const u32 lane = thread_index() % 32;
    const u32 down = DownFirst ? lane % 16 : lane % 8 + lane / 16 * 8;
    const u32 across = DownFirst ? lane / 16 : lane / 8 % 2;
    return at(shared_address(bytes) + down * 128 + (across ^ lane % 8) * 16, row, column);
  }

  // Both steps are multiples of 16. The columns of two moves must have no bit in common.
  static EXT_DEVICE u32 at(u32 corner, int row, int column) {
    return (corner ^ column % 64 * 2) + column / 64 * kAtomBytes + row * 128;
  }

  // One warp's 16 rows of the first swizzle atom.
  template <int Columns>
  EXT_DEVICE void store(Operand<Columns>& operand, int first_row, int first_column) {
    static_assert(Dim <= 64);
    const u32 lane = thread_index() % 32, row = first_row + lane / 4;
#pragma unroll
    for (int i = 0; i < Columns / 4; ++i) {
      const int pair = i / 2;
      u8* vector = bytes + (row + i % 2 * 8) * 128 + (first_column / 8 ^ lane / 4 ^ pair) * 16;
      reinterpret_cast<u32*>(vector)[lane % 4] = operand.at(i % 2, pair);
    }
  }

 private:
  template <class... Policy>
  static EXT_DEVICE void load_vectors(u32 target, int vector, const u16* source, bool exists,
                                      Policy... policy) {
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      const int left = Dim - 64 * atom,
                size = left >= 64 ? 16 : min(max(2 * (left - 8 * vector), 0), 16);
      copy_16_bytes(target + atom * kAtomBytes, source + 64 * atom, exists ? size : 0, policy...);
    }
  }
};

// For each of a warp's Count fragments of 16 rows: acc += a's rows x b's rows^T.
template <class Element, int Count, int Columns, int RowsOfA, int RowsOfB, int Dim>
EXT_DEVICE void multiply_rows(Fragment<Columns> (&acc)[Count], const Tile<RowsOfA, Dim>& a,
                              int first_of_a, const Tile<RowsOfB, Dim>& b, int first_of_b = 0) {
  const u32 a_corner = a.template corner<true>(first_of_a),
            b_corner = b.template corner<false>(first_of_b);
#pragma unroll
  for (int k = 0; k < Dim; k += 16) {
    u32 left[Count][4], right[4];
#pragma unroll
    for (int f = 0; f < Count; ++f) load_matrices<false>(left[f], a.at(a_corner, 16 * f, k));
#pragma unroll
    for (int n = 0; n < Columns; n += 16) {
      load_matrices<false>(right, b.at(b_corner, n, k));
#pragma unroll
      for (int f = 0; f < Count; ++f) {
        multiply<Element>(acc[f].values + n / 2, left[f], right[0], right[1]);
        multiply<Element>(acc[f].values + n / 2 + 4, left[f], right[2], right[3]);
      }
    }
  }
}

// acc += a x b, over `K` rows of b. a_of(words, f, k) gives 16 columns of a's fragment f.
template <class Element, int K, int Count, int Columns, class B, class A>
EXT_DEVICE void accumulate(Fragment<Columns> (&acc)[Count], A a_of, const B& b,
                           int first_column = 0) {
  const u32 corner = b.template corner<true>(0, first_column);
#pragma unroll
  for (int k = 0; k < K; k += 16) {
    u32 a[Count][4], right[4];
#pragma unroll
    for (int f = 0; f < Count; ++f) a_of(a[f], f, k);
#pragma unroll
    for (int n = 0; n < Columns; n += 16) {
      load_matrices<true>(right, b.at(corner, k, n));
#pragma unroll
      for (int f = 0; f < Count; ++f) {
        multiply<Element>(acc[f].values + n / 2, a[f], right[0], right[1]);
        multiply<Element>(acc[f].values + n / 2 + 4, a[f], right[2], right[3]);
      }
    }
  }
}

template <class Element, int Count, int Columns, int K, class B>
EXT_DEVICE void accumulate(Fragment<Columns> (&acc)[Count], const Operand<K> (&a)[Count],
                           const B& b, int first_column = 0) {
  const auto from_registers = [&](u32(&words)[4], int f, int k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = a[f].words[k / 16][i];
  };
  accumulate<Element, K>(acc, from_registers, b, first_column);
}

}  // namespace ext::sm80
