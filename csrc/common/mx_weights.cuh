// A thread's rows of MX weights in shared memory, and their conversion to an MMA's left operand.
//
// The weights are the left operand because only that can come from registers. So the sums are
// transposed: their rows are the result's columns. To store them without an exchange, a quad takes
// 2 x Fragments neighbouring rows. Which of them is its row j differs from quad to quad, by
// twist(), so that loads meet no bank conflicts.
//
// A chunk is 128 of K: what one word of a row's scales covers.
#pragma once

#include "common/mx_formats.cuh"

namespace ext::mx {

template <int Fragments>
struct QuadRows {
  static_assert(Fragments == 1 || Fragments == 2);
  static constexpr int kCount = 2 * Fragments;

  static EXT_DEVICE u32 first() { return thread_index() % 32 / 4 * kCount; }

  // The quad's row j is first() + (j ^ twist()).
  static EXT_DEVICE u32 twist() {
    const u32 quad = thread_index() % 32 / 4;
    return Fragments == 2 ? quad % 2 ^ quad / 2 : (quad ^ quad / 4) % 2;
  }
};

// Chunks chunks of Rows rows, as panels whose rows have TMA's swizzle of 64 or 128 bytes.
template <class Format, int Rows, int Chunks>
struct alignas(1024) WeightTile {
  static constexpr int kChunkBytes = 16 * Format::kBits;
  static constexpr int kRowBytes = kChunkBytes * Chunks < 128 ? 64 : 128;
  static constexpr int kPanels = kChunkBytes * Chunks / kRowBytes;

  u8 bytes[kPanels][Rows * kRowBytes];

  // Of 16 bytes within a panel. Exclusive or distributes over it.
  static EXT_DEVICE constexpr u32 place(u32 row, u32 piece) {
    return row * kRowBytes + (piece ^ (kRowBytes == 128 ? row % 8 : row / 2 % 4)) * 16;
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
    scales_ = swizzled(tile_row % 128 + row, 0, Chunks);
  }

  EXT_DEVICE void load(u32 (&words)[4], const Tile& tile, int j, int chunk, u32 piece) const {
    const int start = chunk * Tile::kChunkBytes;
    const u32 row = shared_address(&tile) + data_;
    const u32 moved = row ^ Tile::place(j, start % Tile::kRowBytes / 16 + piece);
    load_shared(words, moved + start / Tile::kRowBytes * sizeof(tile.bytes[0]));
  }

  EXT_DEVICE u32 scale_word(const ScaleTiles<Rows, Chunks>& tiles, int j, int chunk) const {
    return load_shared(((shared_address(&tiles) + scales_) ^ 16 * j) + 512 * chunk);
  }

 private:
  u32 data_, scales_;
};

// The exact route. An element's bits go to the bottom of bf16's exponent and the top of its
// fraction, which makes it 2^-kOffset times its value, subnormals included. One multiplication then
// undoes that and applies the scale, if the scale's byte is below 128. Larger ones are rare, and
// take two.
template <class Format, int Rows, int Chunks, int Fragments>
class WeightsInBf16 : protected ThreadWeights<Format, Rows, Chunks, Fragments> {
 public:
  EXT_DEVICE WeightsInBf16(int tile_row, int warp_row)
      : ThreadWeights<Format, Rows, Chunks, Fragments>(tile_row, warp_row) {}

  // For a whole warp: 1, or NaN if the row has held anything that is not finite.
  EXT_DEVICE float row_factor(int j) const {
    const u32 lanes = __ballot_sync(kAllLanes, marks_[j] & kTopBit * 0x10001);
    return lanes >> (threadIdx.x & 28) & 15 ? not_a_number() : 1;
  }

 protected:
  using Tile = WeightTile<Format, Rows, Chunks>;
  static constexpr int kExponentBits = Format::kExponentBits;
  static constexpr u32 kOffset = 128 - (1 << (kExponentBits - 1));
  static constexpr u32 kTopBit = 128 << kExponentBits;  // just above the element's exponent
  static constexpr u32 kMask = (0x8000 + kTopBit - (kTopBit >> (Format::kBits - 1))) * 0x10001;

  // From two elements of row j, each at the top of a byte that is extended by its sign.
  EXT_DEVICE u32 placed(int j, u32 extended) {
    const u32 bits = extended << kExponentBits & kMask;
    // Only the codes that are not finite carry into kTopBit.
    if (Format::kBits == 8) marks_[j] |= bits + (kExponentBits == 4 ? 0x00100010 : 0x00800080);
    return bits;
  }

  EXT_DEVICE u32 second_factor(int j, u32 scale) {
    if (scale == kNanScale) marks_[j] |= kTopBit;
    return max(scale, 127u) * 0x00800080;
  }

 private:
  u32 marks_[2 * Fragments] = {};
};

// With K in its own order, for tokens that an MMA reads from shared memory.
template <class Format, int Rows, int Chunks, int Fragments>
class WidenedWeights : public WeightsInBf16<Format, Rows, Chunks, Fragments> {
  using Base = WeightsInBf16<Format, Rows, Chunks, Fragments>;

 public:
  using Base::Base;

  // The padding of the scales may hold anything.
  EXT_DEVICE void start_chunk(const ScaleTiles<Rows, Chunks>& tiles, int chunk, int blocks_left) {
    const u32 exists = blocks_left > 3 ? ~0u : ~(~0u << 8 * max(blocks_left, 0));
    u32 any = 0;
#pragma unroll
    for (int j = 0; j < 2 * Fragments; ++j) {
      any |= scales_[j] = this->scale_word(tiles, j, chunk) & exists;
    }
    has_large_ = __any_sync(kAllLanes, any & 0x80808080);
  }

  // For 64 of K, which is four steps of an MMA.
  EXT_DEVICE void convert(u32 (&operand)[4][4], const typename Base::Tile& tile, int chunk,
                          int half, int fragment) {
    const u32 lane = threadIdx.x % 4;
    // For 4 bits, this takes one byte of a word and the same one of its shifted copy.
    const u32 selector = Format::kBits == 4 ? 0xc480 + 0x1111 * lane : 0x9180 + 0x2222 * lane;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int j = 2 * fragment + r;
      const u32 large = permute(scales_[j], 0, 0xba98), capped = (scales_[j] | large) & 0x7f7f7f7f;
      u32 words[4];
#pragma unroll
      for (int pair = 0; pair < 8; ++pair) {
        constexpr int kPerPiece = 16 / Format::kBits;
        const int i = pair % kPerPiece, block = 2 * half + pair / 4;
        if (i == 0) this->load(words, tile, j, chunk, (8 * half + pair) / kPerPiece);
        const u32 extended = Format::kBits == 4 ? permute(words[i] << 4, words[i], selector)
                                                : permute(words[2 * i], words[2 * i + 1], selector);
        const u32 factor = (permute(capped, 0, 0x4040 + 0x101 * block) + Base::kOffset * 0x10001)
                           << 7;
        operand[pair / 2][pair % 2 * 2 + r] =
            multiply_halves<bf16>(this->placed(j, extended), factor);
      }
    }
    if (!has_large_) return;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int r = i % 2, pair = i / 2, j = 2 * fragment + r;
      const u32 factor = this->second_factor(j, scales_[j] >> 8 * (2 * half + pair / 4) & 255);
      u32& both = operand[pair / 2][pair % 2 * 2 + r];
      both = multiply_halves<bf16>(both, factor);
    }
  }

 private:
  u32 scales_[2 * Fragments];
  bool has_large_;
};

// The fast route (mx_fold.cuh). Lane i of a quad takes block i of a chunk, as e4m3.
template <class Format, int Rows, int Chunks, int Fragments>
class FoldedWeights : ThreadWeights<Format, Rows, Chunks, Fragments> {
  using Base = ThreadWeights<Format, Rows, Chunks, Fragments>;
  using Quad = QuadRows<Fragments>;

 public:
  // `tops` has a byte for each of the expert's rows.
  EXT_DEVICE FoldedWeights(int tile_row, int warp_row, const u8* tops) : Base(tile_row, warp_row) {
    const auto* own = tops + tile_row + warp_row + Quad::first();
    tops_ = permute(*reinterpret_cast<const Unsigned<Quad::kCount>*>(own), 0,
                    0x3210 ^ 0x1111 * Quad::twist());
  }

  EXT_DEVICE void convert(u32 (&operand)[4][4], const typename Base::Tile& tile,
                          const ScaleTiles<Rows, Chunks>& tiles, int chunk, int fragment) const {
    const u32 lane = threadIdx.x % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int j = 2 * fragment + r;
      const u32 shift = top(j) - permute(this->scale_word(tiles, j, chunk), 0, 0x4440 + lane);
      u32 words[4];
      if constexpr (Format::kBits == 8) {
        const u32 factor = folding_factor(shift);
#pragma unroll
        for (int w = 0; w < 8; ++w) {
          if (w % 4 == 0) this->load(words, tile, j, chunk, 2 * lane + w / 4);
          operand[w / 2][w % 2 * 2 + r] = fold(words[w % 4], factor);
        }
      } else {
        // A table of the eight magnitudes, times 64 and over 2^shift.
        const u32 low = 0x6c686000 - min(shift, 11u) * 0x08080800;
        const u32 high = 0x7c787470 - min(shift, 11u) * 0x08080808;
        this->load(words, tile, j, chunk, lane);
#pragma unroll
        for (int w = 0; w < 8; ++w) {
          const u32 codes = words[w / 2];
          const u32 sizes = permute(low, high, (codes & 0x77777777) >> w % 2 * 16);
          const u32 signs = permute(codes << 4, codes, w % 2 ? 0x7362 : 0x5140);
          operand[w / 2][w % 2 * 2 + r] = sizes | signs & 0x80808080;
        }
      }
    }
  }

  EXT_DEVICE float row_factor(int j) const {
    return scale_value(top(j)) * (Format::kBits == 4 ? 1.f / 64 : 1.f);
  }

 private:
  EXT_DEVICE u32 top(int j) const { return tops_ >> 8 * j & 255; }

  u32 tops_;
};

}  // namespace ext::mx
