// The optional inputs of an attention call: lengths, a window, sinks, dropout and FP8 scales.
#pragma once

#include "attention/mod_math.cuh"
#include "attention/sequence.cuh"
#include "attention/softmax.cuh"

namespace ext {

// Keeps or drops a probability by a hash of its position, so every kernel and layout sees one mask.
// attention/dropout.py is the same function.
class Dropout {
 public:
  Dropout() = default;

  EXT_DEVICE Dropout(u64 seed, u32 head) {
    const u64 key = mix(mix(seed) + head);
    first_ = key, second_ = key >> 32;
  }

  // The counter of (q + i, kv + j) is the sum of those of (q, kv) and (i, j).
  static EXT_DEVICE constexpr u32 counter(u32 q, u32 kv) {
    return q * 0x85ebca77u + kv * 0x9e3779b1u;
  }

  EXT_DEVICE u32 hash(u32 counter) const {
    u32 x = first_ + counter;
    x = (x ^ x >> 16 ^ second_) * 0x21f0aaadu;
    return (x ^ x >> 15) * 0x735a2d97u;
  }

 private:
  static EXT_DEVICE u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
  }

  u32 first_, second_;
};

// Stands in for the PageTable of keys that are not paged.
struct NoPages {};

// One number for each batch entry and head.
template <class T>
struct PerHead {
  const T* data;  // may be null where the Config allows for that
  i64 batch_stride, head_stride;

  EXT_DEVICE auto at(int batch, int head) const {
    return read(data + batch * batch_stride + head * head_stride);
  }
  EXT_DEVICE float or_one(int batch, int head) const { return data ? at(batch, head) : 1.f; }
};

// The Config's kLengths, kWindow, kSinks, kDropout and kScales say which of these are present.
template <class Config>
struct Extras {
  PerHead<typename Config::Length> lengths;
  PerHead<typename Config::Sink> sinks;
  PerHead<float> q_scale, k_scale, v_scale;
  const i64* seed;
  u32 drop_below;
  float keep_scale;  // 1 / (1 - p)
  int bottom_right;  // the diagonals move with the last valid key
  int lower_diagonal;

  // PackedScheduler adds what it knows of a packed one.
  EXT_DEVICE Sequence<Config> sequence(const AttentionSizes& sizes, int batch) const {
    Sequence<Config> sequence = {sizes.keys};
    int shift = 0;
    if constexpr (Config::kLengths) {
      sequence.length = min(max(i64(lengths.at(batch, 0)), 0ll), i64(sizes.keys.length));
      if (bottom_right) shift = sequence.length - sizes.keys.length;
    }
    sequence.diagonal += shift;
    if constexpr (Config::kWindow) sequence.lower_diagonal = lower_diagonal + shift;
    return sequence;
  }

  EXT_DEVICE Dropout dropout(const AttentionSizes& sizes, int batch, int head) const {
    if constexpr (!Config::kDropout) return {};
    return Dropout(read(seed), batch * sizes.heads + head);
  }

  EXT_DEVICE bool keeps(const Dropout& dropout, u32 counter) const {
    return dropout.hash(counter) >= drop_below;
  }

  // Of two neighbouring 16-bit probabilities, the first of which has that counter.
  EXT_DEVICE void drop_pair(u32& probs, const Dropout& dropout, u32 counter) const {
    if (!keeps(dropout, counter)) probs &= 0xffff0000u;
    if (!keeps(dropout, counter + Dropout::counter(0, 1))) probs &= 0xffffu;
  }

  // Zeroes the dropped ones among the probabilities of rows q and q + 8.
  template <int Keys>
  EXT_DEVICE void drop(Operand<Keys>& probs, const Dropout& dropout, int q, int kv_start) const {
    using Scores = Fragment<Keys>;
    const u32 first = Dropout::counter(q, kv_start + Scores::first_column());
#pragma unroll
    for (int i = 0; i < Keys / 4; ++i) {
      const int row = i % 2, pair = i / 2;
      drop_pair(probs.at(row, pair), dropout,
                first + Dropout::counter(Scores::row_offset(row), 8 * pair));
    }
  }

  // The factor of the logits, Q K^T. The softmax needs it above zero.
  EXT_DEVICE float logit_scale(const AttentionSizes& sizes, int batch, int head) const {
    if constexpr (!Config::kScales) return 1.f;
    const float scale =
        q_scale.or_one(batch, head) * k_scale.or_one(batch, u32(head) / sizes.heads_per_kv_head);
    return scale >= 0.f ? fmaxf(scale, 0x1p-60f) : not_a_number();
  }

  // Gives a finished row its sink, and the factors for dropout and for V.
  EXT_DEVICE void finish_row(const AttentionSizes& sizes, int batch, int head, float& factor,
                             float& lse, float& largest) const {
    if constexpr (Config::kSinks) {
      const float sink = sinks.at(batch, head), larger = fmaxf(sink, lse);
      largest = fmaxf(largest, sink);
      if (sink != -infinity()) {
        const float keys = fast_exp2((lse - larger) * kLog2E);
        const float total = keys + fast_exp2((sink - larger) * kLog2E);
        factor *= keys * fast_reciprocal(total);
        lse = fmaf(fast_log2(total), kLn2, larger);
      }
    }
    if constexpr (Config::kDropout) factor *= keep_scale;
    if constexpr (Config::kScales) {
      factor *= v_scale.or_one(batch, u32(head) / sizes.heads_per_kv_head);
    }
  }
};

}  // namespace ext
