// A thread's rows of MX weights in shared memory, and their conversion to an MMA's A operand.
//
// The weights are the A operand because only that can come from registers. So the accumulators are
// transposed: their rows are the result's columns. To store them without an exchange, a quad takes
// 2 x Fragments neighbouring rows. Which of them is its row j differs from quad to quad, by
// twist(), so that loads meet no bank conflicts.
//
// A chunk is 128 of K: what one word of a row's scales covers. Lane i of a quad takes the whole of
// its block i, which needs one scale and few instructions. That permutes K within a chunk, and the
// tokens have to follow (mx_token_order.cuh). With KeepsOrder each lane reads the whole row instead,
// and picks what the MMA wants of it: half as many instructions again, but the tokens stay as they are.
#pragma once

#include "quant/mx_formats.cuh"

namespace ext::mx {

template <int Fragments>
struct QuadRows {
  static_assert(Fragments == 1 || Fragments == 2);
  static constexpr int kCount = 2 * Fragments;

  static EXT_DEVICE u32 first(u32 quad = thread_index() % 32 / 4) { return quad * kCount; }

  // The quad's row j is first() + (j ^ twist()).
  static EXT_DEVICE u32 twist(u32 quad = thread_index() % 32 / 4) {
    return Fragments == 2 ? quad % 2 ^ quad / 2 : (quad ^ quad / 4) % 2;
  }
};

// Chunks chunks of Rows rows, as swizzle atoms whose rows have TMA's swizzle of 64 or 128 bytes.
template <class Format, int Rows, int Chunks>
struct alignas(1024) WeightTile {
  static constexpr int kChunkBytes = 16 * Format::kBits;
  static constexpr int kRowBytes = kChunkBytes * Chunks < 128 ? 64 : 128;
  static constexpr int kAtoms = kChunkBytes * Chunks / kRowBytes;

  u8 bytes[kAtoms][Rows * kRowBytes];

  // Of 16 bytes within a swizzle atom. Exclusive or distributes over it.
  static EXT_DEVICE constexpr u32 place(u32 row, u32 vector) {
    return row * kRowBytes + (vector ^ (kRowBytes == 128 ? row % 8 : row / 2 % 4)) * 16;
  }
};

// Whole tiles of the 128 x 4 swizzle.
template <int Rows, int Chunks>
struct alignas(128) ScaleTiles {
  static constexpr int kDown = ceil_div(Rows, 128);

  u8 bytes[kDown][Chunks * 512];
};

template <class Format, int Chunks>
constexpr int kScaleTiles = Format::kScaleWords > 0 ? Chunks* Format::kScaleWords : 1;

template <class Format, int Rows, int Chunks>
using ScalesOf = ScaleTiles<Rows, kScaleTiles<Format, Chunks>>;

// For a whole warp: 1, or NaN if a lane of the quad has marked a code.
EXT_DEVICE float nan_if_marked(u32 marks) {
  const u32 lanes = __ballot_sync(kAllLanes, marks & 0x80808080);
  return lanes >> (threadIdx.x & 28) & 15 ? not_a_number() : 1;
}

template <class Format, int Rows, int Chunks, int Fragments>
class ThreadWeights {
 protected:
  using Tile = WeightTile<Format, Rows, Chunks>;
  using Quad = QuadRows<Fragments>;

  // `warp_row` counts from the tile's first row, which is row `tile_row` of its expert.
  EXT_DEVICE ThreadWeights(int tile_row, int warp_row) {
    const u32 row = warp_row + Quad::first() + Quad::twist();
    data_ = Tile::place(row, 0);
    scales_ = swizzled(tile_row % 128 + row, threadIdx.x % 4, kScaleTiles<Format, Chunks>);
  }

  EXT_DEVICE void load(u32 (&words)[4], const Tile& tile, int j, int chunk, u32 vector) const {
    const int start = chunk * Tile::kChunkBytes;
    const u32 row = shared_address(&tile) + data_;
    const u32 moved = row ^ Tile::place(j, start % Tile::kRowBytes / 16 + vector);
    load_shared(words, moved + start / Tile::kRowBytes * sizeof(tile.bytes[0]));
  }

  // The codes of this lane's eight pairs in half a chunk. With 4 bits they are in the half's words.
  template <bool KeepsOrder>
  EXT_DEVICE void load_half(u32 (&codes)[4], const Tile& tile, int j, int chunk, int half) const {
    constexpr int kVectors = Format::kBits / 2;
    const u32 lane = threadIdx.x % 4;
    if (!KeepsOrder) load(codes, tile, j, chunk, Format::kBits == 8 ? 2 * lane + half : lane);
#pragma unroll
    for (int i = 0; i < kVectors * KeepsOrder; ++i) {
      u32 words[4];
      load(words, tile, j, chunk, kVectors * half + i);
      if constexpr (Format::kBits == 8) {
        const u32 own = 0x10 + 0x22 * lane;
        codes[i] =
            permute(permute(words[0], words[1], own), permute(words[2], words[3], own), 0x5410);
      } else {
        // Each byte is a pair, whose nibbles have to lie four apart.
        const u32 own = 0x40 + 0x11 * lane;
        const u32 bytes =
            permute(permute(words[0], words[2], own), permute(words[1], words[3], own), 0x5410);
        codes[i] = codes[2 + i] = bytes ^ ((bytes ^ bytes >> 12) & 0xf0f0) * 0x1001;
      }
    }
  }

  // Of this lane's block.
  EXT_DEVICE u32 own_scale(const ScaleTiles<Rows, Chunks>& tiles, int j, int chunk) const {
    return load_shared_byte(((shared_address(&tiles) + scales_) ^ 16 * j) + 512 * chunk);
  }

  // Of all four blocks.
  EXT_DEVICE u32 four_scales(const ScalesOf<Format, Rows, Chunks>& tiles, int j, int tile) const {
    return load_shared_word(((shared_address(&tiles) + (scales_ & ~3)) ^ 16 * j) + 512 * tile);
  }

 private:
  u32 data_, scales_;
};

// The exact route. One multiplication undoes low_exponent_bits' offset and applies the scale, if
// the scale's byte is below 128. Larger ones are rare, and take two. scaled_weights.cuh has the
// formats that are not MX.
template <class Format, int Rows, int Chunks, int Fragments, bool KeepsOrder = false,
          bool IsMx = Format::kIsMx>
class UpcastWeights : ThreadWeights<Format, Rows, Chunks, Fragments> {
  using Base = ThreadWeights<Format, Rows, Chunks, Fragments>;
  static constexpr int kCount = 2 * Fragments;

 public:
  using Operand = u32[4][4];  // four steps of an MMA: half a chunk of one fragment

  EXT_DEVICE UpcastWeights(int tile_row, int warp_row) : Base(tile_row, warp_row) {}

  // The padding of the scales may hold anything.
  EXT_DEVICE void start_chunk(const ScaleTiles<Rows, Chunks>& tiles, int chunk, int blocks_left) {
    const int lane = threadIdx.x % 4;
    u32 any = 0;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      if constexpr (KeepsOrder) {
        scales_[j] = this->four_scales(tiles, j, chunk) & ~0u >> 8 * max(4 - blocks_left, 0);
      } else {
        scales_[j] = lane < blocks_left ? this->own_scale(tiles, j, chunk) : 0;
      }
      any |= scales_[j];
    }
    has_large_ = __any_sync(kAllLanes, any & 0x80808080);
  }

  // If has_large(), enlarge() has to follow.
  EXT_DEVICE void convert(Operand& operand, const typename Base::Tile& tile, int chunk, int half,
                          int fragment) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int j = 2 * fragment + r;
      u32 words[4];
      this->template load_half<KeepsOrder>(words, tile, j, chunk, half);
#pragma unroll
      for (int pair = 0; pair < 8; ++pair) {
        const u32 factor = (min(scale(j, half, pair / 2), 127u) + kBf16Offset<Format>)*0x00800080;
        const u32 word = Format::kBits == 8 ? words[pair / 2] : words[2 * half + pair / 4];
        if (Format::kBits == 8 && pair % 2 == 0) marks_[j] |= mark_not_finite<Format>(word);
        const u32 bits = low_exponent_bits<Format>(word, pair % (16 / Format::kBits));
        operand[pair / 2][pair % 2 * 2 + r] = multiply_halves<bf16>(bits, factor);
      }
    }
  }

  EXT_DEVICE bool has_large() const { return has_large_; }

  EXT_DEVICE void enlarge(Operand& operand, int half, int fragment) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int j = 2 * fragment + i % 2;
      const u32 own = scale(j, half, i / 4);
      if (own == kNanScale) marks_[j] |= 0x80;
      operand[i / 4][i % 4] =
          multiply_halves<bf16>(operand[i / 4][i % 4], max(own, 127u) * 0x00800080);
    }
  }

  // For a whole warp: 1, or NaN if the row has held anything that is not finite.
  EXT_DEVICE float row_factor(int j) const { return nan_if_marked(marks_[j]); }

 private:
  // For one of the half's four steps.
  EXT_DEVICE u32 scale(int j, int half, int step) const {
    return KeepsOrder ? permute(scales_[j], 0, 0x4440 + 2 * half + step / 2) : scales_[j];
  }

  u32 scales_[kCount], marks_[kCount] = {};
  bool has_large_;
};

}  // namespace ext::mx
