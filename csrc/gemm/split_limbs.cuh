// Copies an integer tensor of any strides into limbs of one byte, [limb, batch, row, K], whose rows
// are padded with zeros to a multiple of 16. It also finds which limbs the values need (LimbUse).
//
// A thread takes 16 values along K. Where the source's rows are its contiguous dimension, a chunk
// is few vectors wide and many rows high, so that neighbouring threads read neighbouring values.
#pragma once

#include "common/strided.cuh"

namespace ext {

template <class Value, int Dims>
struct SplitOperand {
  using Bits = Unsigned<sizeof(Value)>;
  static constexpr int kLimbs = sizeof(Value);
  static constexpr int kThreads = 256;

  struct Params {
    BatchShape<Dims> batches;
    Strided<const Bits, Dims> source;
    u8* limbs;
    i64 limb_bytes;  // the limbs are followed by the bytes of LimbUse
    int rows, k_size, vectors;
    u32 log2_chunk_vectors, k_chunks, m_chunks, chunks, ctas;
    int is_aligned;  // the source's rows are contiguous, and start at multiples of 16 bytes
  };

  static EXT_DEVICE void split(const Params& params, u32 cta) {
    const int vectors = params.vectors, shift = params.log2_chunk_vectors;
    Bits magnitudes = 0;
    for (u32 chunk = cta; chunk < params.chunks; chunk += params.ctas) {
      const u32 down = chunk / params.k_chunks, batch = down / params.m_chunks;
      const int vector = (chunk % params.k_chunks << shift) + threadIdx.x % (1 << shift);
      const int row = down % params.m_chunks * (kThreads >> shift) + (threadIdx.x >> shift);
      if (row >= params.rows || vector >= vectors) continue;
      u32 words[4 * kLimbs] = {};
      load(words, params, params.source.at(params.batches.split(batch), row, 16 * vector),
           params.k_size - 16 * vector);
#pragma unroll
      for (int i = 0; i < 16; ++i) magnitudes |= magnitude(value_at(words, i));
      u8* target = params.limbs + ((i64(batch) * params.rows + row) * vectors + vector) * 16;
#pragma unroll
      for (int limb = 0; limb < kLimbs; ++limb) {
        *reinterpret_cast<uint4*>(target + limb * params.limb_bytes) = {
            limbs_of(words, 0, limb), limbs_of(words, 4, limb), limbs_of(words, 8, limb),
            limbs_of(words, 12, limb)};
      }
    }
    if constexpr (kLimbs > 1) {
      u32 needed = 1;
#pragma unroll 1
      for (int limb = 1; limb < kLimbs; ++limb) {
        needed |= bool(__syncthreads_or(magnitudes >> 8 * limb != 0)) << limb;
      }
      if (threadIdx.x == 0) params.limbs[kLimbs * params.limb_bytes + cta] = needed;
    }
  }

  static EXT_DEVICE void load(u32 (&words)[4 * kLimbs], const Params& params, const Bits* source,
                              int count) {
    if (params.is_aligned && count >= 16) {
#pragma unroll
      for (int i = 0; i < 4 * kLimbs; i += 4) {
        const uint4 four = reinterpret_cast<const uint4*>(source)[i / 4];
        words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
      }
      return;
    }
    Bits values[16];
#pragma unroll
    for (int i = 0; i < 16; ++i)
      values[i] = i < count ? source[i * params.source.column_stride] : 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      words[i * kLimbs / 4] |= u32(values[i]) << i * kLimbs % 4 * 8;
      if constexpr (kLimbs == 8) words[2 * i + 1] = values[i] >> 32;
    }
  }

  static EXT_DEVICE Bits value_at(const u32 (&words)[4 * kLimbs], int i) {
    if constexpr (kLimbs == 8) return u64(words[2 * i + 1]) << 32 | words[2 * i];
    return words[i * kLimbs / 4] >> i * kLimbs % 4 * 8;
  }

  // Its highest bit is the highest that the value needs, counting a sign.
  static EXT_DEVICE Bits magnitude(Bits value) {
    return kIsSigned<Value> ? value ^ value << 1 : value;
  }

  // Of four values from `first` on.
  static EXT_DEVICE u32 limbs_of(const u32 (&words)[4 * kLimbs], int first, int limb) {
    const auto pair = [&](int i) {
      const int low = i * kLimbs + limb, high = low + kLimbs;
      return __byte_perm(words[low / 4], words[high / 4], low % 4 + (4 + high % 4) * 16);
    };
    return kLimbs == 1 ? words[first / 4] : __byte_perm(pair(first), pair(first + 2), 0x5410);
  }
};

// One or two operands in one launch.
template <class First, class... Second>
struct SplitLimbs;

template <class Only>
struct SplitLimbs<Only> {
  using Params = typename Only::Params;

  static EXT_DEVICE void run(const Params& params) { Only::split(params, blockIdx.x); }
};

template <class First, class Second>
struct SplitLimbs<First, Second> {
  struct Params {
    typename First::Params first;
    typename Second::Params second;
  };

  static EXT_DEVICE void run(const Params& params) {
    if (blockIdx.x < params.first.ctas) return First::split(params.first, blockIdx.x);
    Second::split(params.second, blockIdx.x - params.first.ctas);
  }
};

}  // namespace ext
