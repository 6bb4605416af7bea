// A thread's rows of MX weights in shared memory, and their conversion to an MMA's A operand.
//
// The weights are the A operand because only that can come from registers. So the accumulators are
// transposed: their rows are the result's columns. To store them without an exchange, a quad takes
// 2 x Fragments neighbouring rows. Which of them is its row j differs from quad to quad, by
// twist(), so that loads meet no bank conflicts.
//
// A chunk is 128 of K: what one word of a row's scales covers. Lane i of a quad takes the whole of
// its block i, which needs one scale and few instructions. That permutes K within a chunk, and the
// tokens have to follow (mx_token_order.cuh).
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
  static constexpr int kDown = (Rows + 127) / 128;

  u8 bytes[kDown][Chunks * 512];
};

template <class Format, int Rows, int Chunks, int Fragments>
class ThreadWeights {
 protected:
  using Tile = WeightTile<Format, Rows, Chunks>;
  using Quad = QuadRows<Fragments>;

  // `warp_row` counts from the tile's first row, which is row `tile_row` of its expert.
  EXT_DEVICE ThreadWeights(int tile_row, int warp_row) {
    const u32 row = warp_row + Quad::first() + Quad::twist();
    data_ = Tile::place(row, 0);
    scales_ = swizzled(tile_row % 128 + row, threadIdx.x % 4, Chunks);
  }

  EXT_DEVICE void load(u32 (&words)[4], const Tile& tile, int j, int chunk, u32 vector) const {
    const int start = chunk * Tile::kChunkBytes;
    const u32 row = shared_address(&tile) + data_;
    const u32 moved = row ^ Tile::place(j, start % Tile::kRowBytes / 16 + vector);
    load_shared(words, moved + start / Tile::kRowBytes * sizeof(tile.bytes[0]));
  }

  // Of this lane's block.
  EXT_DEVICE u32 own_scale(const ScaleTiles<Rows, Chunks>& tiles, int j, int chunk) const {
    return load_shared_byte(((shared_address(&tiles) + scales_) ^ 16 * j) + 512 * chunk);
  }

  // Of all four blocks.
  EXT_DEVICE u32 four_scales(const ScaleTiles<Rows, Chunks>& tiles, int j, int chunk) const {
    return load_shared_word(((shared_address(&tiles) + (scales_ & ~3)) ^ 16 * j) + 512 * chunk);
  }

 private:
  u32 data_, scales_;
};

// The exact route. An element's bits go to the bottom of bf16's exponent and the top of its
// fraction, which makes it 2^-kOffset times its value, subnormals included. One multiplication then
// undoes that and applies the scale, if the scale's byte is below 128. Larger ones are rare, and
// take two. The e2m1 code `s ee m`, for one, becomes `s 000000ee m000000`, with a kOffset of 126.
template <class Format, int Rows, int Chunks, int Fragments>
class UpcastWeights : ThreadWeights<Format, Rows, Chunks, Fragments> {
  using Base = ThreadWeights<Format, Rows, Chunks, Fragments>;
  static constexpr int kCount = 2 * Fragments, kExponentBits = Format::kExponentBits;
  static constexpr u32 kOffset = 128 - (1 << (kExponentBits - 1));
  static constexpr u32 kTopBit = 128 << kExponentBits;  // just above the element's exponent
  static constexpr u32 kMask = (0x8000 + kTopBit - (kTopBit >> (Format::kBits - 1))) * 0x10001;

 public:
  using Operand = u32[4][4];  // four steps of an MMA: half a chunk of one fragment

  EXT_DEVICE UpcastWeights(int tile_row, int warp_row) : Base(tile_row, warp_row) {}

  // The padding of the scales may hold anything.
  EXT_DEVICE void start_chunk(const ScaleTiles<Rows, Chunks>& tiles, int chunk, int blocks_left) {
    const int lane = threadIdx.x % 4;
    u32 any = 0;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      any |= scales_[j] = lane < blocks_left ? this->own_scale(tiles, j, chunk) : 0;
    }
    has_large_ = __any_sync(kAllLanes, any > 127);
  }

  // If has_large(), enlarge() has to follow.
  EXT_DEVICE void convert(Operand& operand, const typename Base::Tile& tile, int chunk, int half,
                          int fragment) {
    const u32 lane = threadIdx.x % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int j = 2 * fragment + r;
      const u32 factor = (min(scales_[j], 127u) + kOffset) * 0x00800080;
      u32 words[4];
      this->load(words, tile, j, chunk, Format::kBits == 8 ? 2 * lane + half : lane);
#pragma unroll
      for (int pair = 0; pair < 8; ++pair) {
        const u32 bits = Format::kBits == 8 ? from_bytes(j, words[pair / 2], pair % 2)
                                            : from_nibbles(words[2 * half + pair / 4], pair % 4);
        operand[pair / 2][pair % 2 * 2 + r] = multiply_halves<bf16>(bits & kMask, factor);
      }
    }
  }

  EXT_DEVICE bool has_large() const { return has_large_; }

  EXT_DEVICE void enlarge(Operand& operand, int fragment) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int j = 2 * fragment + i % 2;
      if (scales_[j] == kNanScale) marks_[j] |= 0x80;
      operand[i / 4][i % 4] =
          multiply_halves<bf16>(operand[i / 4][i % 4], max(scales_[j], 127u) * 0x00800080);
    }
  }

  // For a whole warp: 1, or NaN if the row has held anything that is not finite.
  EXT_DEVICE float row_factor(int j) const {
    const u32 lanes = __ballot_sync(kAllLanes, marks_[j] & 0x80808080);
    return lanes >> (threadIdx.x & 28) & 15 ? not_a_number() : 1;
  }

 private:
  EXT_DEVICE u32 from_bytes(int j, u32 word, int pair) {
    // Only the codes that are not finite carry into a byte's top bit.
    if (pair == 0)
      marks_[j] |= (word & 0x7f7f7f7f) + (kExponentBits == 4 ? 0x01010101 : 0x04040404);
    return permute(word, 0, 0x9180 + 0x2222 * pair) << kExponentBits;
  }

  // One selection moves the signs of two pairs away from their other bits.
  static EXT_DEVICE u32 from_nibbles(u32 word, int pair) {
    const u32 signs = pair < 2 ? word << 8 : word, sizes = pair < 2 ? word << 2 : word >> 6;
    return select_bits(0x88008800, signs, sizes) << (pair % 2 ? 0 : 4);
  }

  u32 scales_[kCount], marks_[kCount] = {};
  bool has_large_;
};

}  // namespace ext::mx
