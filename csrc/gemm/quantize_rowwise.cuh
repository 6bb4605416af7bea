// Quantises 16-bit operands to e4m3 with row-wise scales, as MXFP8 and mx_requantize.cuh would.
//
// A result's rows are padded with zeros to a multiple of 128. A group is flagged if the blocks of
// any of its rows lie too far apart for one scale.
#pragma once

#include "common/predicated.cuh"
#include "common/row_tokens.cuh"
#include "quant/mx_rows.cuh"

namespace ext::mx {

// Of the largest magnitudes of a row's blocks, as bits. Blocks of zeros do not count.
struct alignas(8) Spread {
  u32 max_bits, below_min;

  static EXT_DEVICE Spread of(u32 largest) { return {largest, largest - 1}; }

  EXT_DEVICE void take(const Spread& other) {
    max_bits = max(max_bits, other.max_bits), below_min = min(below_min, other.below_min);
  }

  EXT_DEVICE u32 scale() const { return scale_for<E4M3>(max_bits, true); }

  EXT_DEVICE bool is_too_wide() const {
    return is_out_of_range<E4M3>(scale(), scale_for<E4M3>(min(below_min, max_bits - 1) + 1, true));
  }
};

// A stack of matrices, one for each group; or one matrix whose rows the groups divide. With
// Config::kGathers, x has the tokens of those rows.
template <class Element>
struct RowwiseProblem {
  Groups groups;
  const Element* x;
  i64 matrix_stride, row_stride;
  RowTokens tokens;
  int matrices, matrix_rows, columns;
  u8* data;
  i64 data_stride;
  float* factors;
  int factors_stride;  // from one group's to the next
  GroupFlags* flags;
};

// kWarps warps take a row, and keep as much of it in registers as fits. A CTA has several short rows,
// since CTAs start too slowly for one each. kReorders gives the order of mx_requantize.cuh for e2m1.
template <class Config>
struct QuantizeRowwise {
  using Element = typename Config::Element;
  using Params = RowwiseProblem<Element>;
  static constexpr int kWarps = Config::kWarps, kRows = Config::kRows;
  static constexpr int kHeld = 4, kStride = 256 * kWarps;

  static EXT_DEVICE void run(const Params& params) {
    const u32 count = params.matrices * params.matrix_rows;
    const u32 line = min(blockIdx.x * kRows + warp_index() / kWarps, count - 1);
    const u32 matrix = line / params.matrix_rows, row = line % params.matrix_rows;
    const Element* x = params.x + matrix * params.matrix_stride +
                       (Config::kGathers ? params.tokens.at(row) : row) * params.row_stride;
    const int own = threadIdx.x % (32 * kWarps) * 8;
    const auto load = [&](int first) {
      EightOf<Element> vector = {};
      if (first + own < params.columns) vector.load(x + first + own);
      return vector;
    };
    EightOf<Element> held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = load(i * kStride);
    Spread spread = Spread::of(0);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) spread.take(Spread::of(held[i].largest_in_block()));
#pragma unroll 1
    for (int first = kHeld * kStride; first < params.columns; first += kStride) {
      spread.take(Spread::of(load(first).largest_in_block()));
    }
    spread = of_whole_row(spread);

    u8* data = params.data + line * params.data_stride;
    const auto store = [&](int first, const EightOf<Element>& vector) {
      const u64 codes = vector.template encoded<E4M3>(spread.scale());
      const bool exists = first + own < params.data_stride;
      if constexpr (Config::kReorders) {
        u8* target = data + first + own / 128 * 128 + own % 32 * 4 + own % 128 / 32 * 4;
        store_if(exists, reinterpret_cast<u32*>(target), u32(codes));
        store_if(exists, reinterpret_cast<u32*>(target + 16), u32(codes >> 32));
      } else {
        store_if(exists, reinterpret_cast<u64*>(data + first + own), codes);
      }
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) store(i * kStride, held[i]);
#pragma unroll 1
    for (int first = kHeld * kStride; first < params.columns; first += kStride)
      store(first, load(first));

    if (warp_index() % kWarps) return;
    params.factors[matrix * params.factors_stride + row] = scale_value(spread.scale());
    if (!spread.is_too_wide()) return;
    const int group =
        Config::kRagged ? GroupCursor<OneUnit>(params.groups, {}).with_row(row).index : matrix;
    if (group < params.groups.count) params.flags[group].exceeds_range = 1;
  }

  static EXT_DEVICE Spread of_whole_row(const Spread& own) {
    const auto of_warp = [](const Spread& each) -> Spread {
      return {__reduce_max_sync(kAllLanes, each.max_bits),
              __reduce_min_sync(kAllLanes, each.below_min)};
    };
    if constexpr (kWarps == 1) return of_warp(own);
    __shared__ Spread of_warps[kRows * kWarps];
    of_warps[threadIdx.x / 32] = of_warp(own);
    __syncthreads();
    return of_warp(of_warps[warp_index() / kWarps * kWarps + threadIdx.x % kWarps]);
  }
};

// The result is transposed. A CTA takes 64 columns of one group: it goes down to find
// their spreads, and back up to round them. A warp holds a block of each column, and a lane eight
// rows of eight columns. A warp's first and last blocks are read once. Keeping more would take
// the room in L1 that the loads need.
template <class Config>
struct QuantizeColumnwise {
  using Element = typename Config::Element;
  using Params = RowwiseProblem<Element>;
  static constexpr int kWarps = Config::kWarps, kStride = 32 * kWarps;
  // A few values can all be small by chance. So a shorter block is not taken as the bottom.
  static constexpr int kShortestBlock = 8;

  struct Shared {
    EightOf<Element> first_blocks[8][32 * kWarps];
    Spread of_threads[2][kWarps][32];
  };

  static EXT_DEVICE void run(const Params& params) {
    // Every group gathers from the same tokens, and a strip of those stays in L2.
    const u32 strips = ceil_div(params.columns, 64), groups = params.groups.count;
    const u32 index = Config::kGathers ? blockIdx.x % groups : blockIdx.x / strips;
    const u32 strip = Config::kGathers ? blockIdx.x / groups : blockIdx.x % strips;
    const Group group = Config::kRagged ? GroupCursor<OneUnit>(params.groups, {}).with_unit(index)
                                        : Group{int(index), 0, params.matrix_rows};
    const int lane = threadIdx.x % 32, column = strip * 64 + lane % 8 * 8;
    const int down = lane / 8 * 8, rows = column < params.columns ? group.size() : 0;
    const int padded_rows = round_up(group.size(), 128);
    const Element* x = params.x + index * params.matrix_stride + column +
                       (Config::kGathers ? 0 : (group.start + down) * params.row_stride);
    Shared& shared = dynamic_shared<Shared>();
    EightOf<Element> held[8];
    const auto load = [&](int first) {
      const bool has_token = Config::kGathers && first + lane < group.size();
      const u32 token = has_token ? params.tokens.at(group.start + first + lane) : 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = Config::kGathers ? __shfl_sync(kAllLanes, token, down + i) : first + i;
        held[i] = {};
        if (first + down + i < rows) held[i].load(x + row * params.row_stride);
      }
    };

    Spread spreads[] = {Spread::of(0), Spread::of(0)};  // of columns lane / 8 * 2 and the next
    int first = 32 * warp_index();
#pragma unroll 1
    for (; first < padded_rows; first += kStride) {
      load(first);
      if (first < kStride && first + kStride < padded_rows) {
#pragma unroll
        for (int i = 0; i < 8; ++i) shared.first_blocks[i][threadIdx.x] = held[i];
      }
      const u32 pair = largest_of_own_pair(held);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const u32 largest = __float_as_uint(Element{u16(pair >> 16 * side)});
        spreads[side].take({largest, rows - first < kShortestBlock ? ~0u : largest - 1});
      }
    }
    join_warps(spreads);
    float inverses[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      inverses[i] =
          __shfl_sync(kAllLanes, inverse_value(spreads[i % 2].scale()), lane % 8 + i / 2 * 8);
    }
    if (threadIdx.x < 32 && column < params.columns) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        params.factors[index * params.factors_stride + column + lane / 8 * 2 + side] =
            scale_value(spreads[side].scale());
        if (spreads[side].is_too_wide()) params.flags[index].exceeds_range = 1;
      }
    }

    const i64 line = Config::kRagged ? column : i64(index) * params.columns + column;
    u8* data = params.data + line * params.data_stride +
               (Config::kRagged ? group.padded_start() : 0) + down;
#pragma unroll 1
    while ((first -= kStride) >= 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float values[8];
#pragma unroll
        for (int row = 0; row < 8; ++row)
          values[row] = half_at<Element>(held[row].words, i) * inverses[i];
        store_if(column < params.columns,
                 reinterpret_cast<u64*>(data + i * params.data_stride + first),
                 E4M3::encode(values));
      }
      if (first < kStride) break;
      if (first < 2 * kStride) {
#pragma unroll
        for (int i = 0; i < 8; ++i) held[i] = shared.first_blocks[i][threadIdx.x];
      } else {
        load(first - kStride);
      }
    }
  }

  // Lanes that are eight apart exchange half of what they have, twice.
  static EXT_DEVICE u32 largest_of_own_pair(const EightOf<Element> (&held)[8]) {
    u32 pairs[4];
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      pairs[w] = held[0].words[w];
#pragma unroll
      for (int row = 1; row < 8; ++row)
        pairs[w] = larger_halves<Element>(pairs[w], held[row].words[w]);
    }
#pragma unroll
    for (int half = 2; half > 0; half /= 2) {
      const bool is_upper = threadIdx.x & 8 * half;
#pragma unroll
      for (int w = 0; w < half; ++w) {
        const u32 received =
            __shfl_xor_sync(kAllLanes, is_upper ? pairs[w] : pairs[w + half], 8 * half);
        pairs[w] = larger_halves<Element>(is_upper ? pairs[w + half] : pairs[w], received);
      }
    }
    return pairs[0];
  }

  static EXT_DEVICE void join_warps(Spread (&spreads)[2]) {
    auto& of_threads = dynamic_shared<Shared>().of_threads;
    const int lane = threadIdx.x % 32;
    for (int side = 0; side < 2; ++side) of_threads[side][threadIdx.x / 32][lane] = spreads[side];
    __syncthreads();
#pragma unroll 4
    for (int warp = 0; warp < kWarps; ++warp) {
      for (int side = 0; side < 2; ++side) spreads[side].take(of_threads[side][warp][lane]);
    }
  }
};

}  // namespace ext::mx
