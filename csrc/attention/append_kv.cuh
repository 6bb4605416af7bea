// Writes new keys and values into their slots of a paged cache. A CTA takes one token.
#pragma once

#include "attention/inputs.cuh"
#include "common/fp8.cuh"
#include "common/vector.cuh"

namespace ext {

// With Config::kVector of 8, all rows are contiguous and aligned.
template <class Config>
struct AppendKv {
  using Source = typename Config::Source;
  using Target = typename Config::Target;
  static constexpr int kThreads = 128, kVector = Config::kVector;

  struct Side {
    Target* cache;
    const Source* tokens;
    i64 cache_strides[4], token_strides[3];
    PerHead<float> scale;
    int heads, dim;
  };

  struct Params {
    Side sides[2];
    const typename Config::Slot* slots;
    i64 slot_stride, capacity, page_size;
  };

  template <class Value>
  using Vector = ext::Vector<Value, kVector>;

  static EXT_DEVICE void write(const Side& side, i64 page, i64 row) {
    const auto& to = side.cache_strides;
    const auto& from = side.token_strides;
    const u32 vectors = side.dim / kVector;
    for (u32 i = threadIdx.x; i < side.heads * vectors; i += kThreads) {
      const int head = i / vectors, column = i % vectors * kVector;
      const auto given = *reinterpret_cast<const Vector<Source>*>(
          side.tokens + blockIdx.x * from[0] + head * from[1] + column * from[2]);
      auto* target = reinterpret_cast<Vector<Target>*>(side.cache + page * to[0] + row * to[1] +
                                                       head * to[2] + column * to[3]);
      if constexpr (Config::kQuantizes) {
        const float scale = side.scale.or_one(0, head);
        Vector<Target> codes;
#pragma unroll
        for (int j = 0; j < kVector; ++j) codes.of[j] = round_to_fp8<4>(given.of[j] / scale, 0.f);
        *target = codes;
      } else {
        *target = given;
      }
    }
  }

  static EXT_DEVICE void run(const Params& p) {
    const i64 slot = p.slots[blockIdx.x * p.slot_stride];
    if (slot < 0 || slot >= p.capacity) return;
    write(p.sides[0], slot / p.page_size, slot % p.page_size);
    write(p.sides[1], slot / p.page_size, slot % p.page_size);
  }
};

}  // namespace ext
