// Number types, and the instructions that more than one generation has.
#pragma once

#define EXT_DEVICE __device__ __forceinline__

namespace ext {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

template <class Integer>
constexpr bool kIsSigned = Integer(-1) < Integer(1);

template <int Bytes>
EXT_DEVICE auto unsigned_zero() {
  if constexpr (Bytes == 1) return u8();
  if constexpr (Bytes == 2) return u16();
  if constexpr (Bytes == 4) return u32();
  if constexpr (Bytes == 8) return u64();
}

template <int Bytes>
using Unsigned = decltype(unsigned_zero<Bytes>());

constexpr u32 kAllLanes = 0xffffffffu;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

EXT_DEVICE constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
EXT_DEVICE constexpr u32 round_up(u32 a, u32 multiple) { return ceil_div(a, multiple) * multiple; }

EXT_DEVICE float infinity() { return __int_as_float(0x7f800000); }
EXT_DEVICE float not_a_number() { return __int_as_float(0x7fffffff); }

// Results below 2^-126 become zero.
EXT_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

EXT_DEVICE float fast_log2(float x) {
  float y;
  asm("lg2.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

EXT_DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// One instruction and not five, since subnormals count as zero, both in x and in the result.
EXT_DEVICE float flushed_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

EXT_DEVICE float max_or_nan(float a, float b) {
  float largest;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(largest) : "f"(a), "f"(b));
  return largest;
}

// The relative error is at most 2^-11.
EXT_DEVICE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// To the nearest even. It saturates, and NaN gives zero.
EXT_DEVICE i32 round_to_i8(float x) {
  i32 rounded;
  asm("cvt.rni.s8.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

struct bf16 {
  static constexpr bool kIsBfloat = true;
  u16 bits;

  EXT_DEVICE operator float() const { return __uint_as_float(u32(bits) << 16); }
  static EXT_DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

struct f16 {
  static constexpr bool kIsBfloat = false;
  u16 bits;

  EXT_DEVICE operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static EXT_DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

struct e4m3 {
  u8 bits;

  static EXT_DEVICE u32 pack(float2 low, float2 high) {
    u32 four;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(four)
        : "f"(low.x), "f"(low.y), "f"(high.x), "f"(high.y));
    return four;
  }
};

// Value i of 16-bit values that lie in words.
template <class Element>
EXT_DEVICE float half_at(const u32* words, int i) {
  return Element{u16(words[i / 2] >> i % 2 * 16)};
}

template <class Element>
EXT_DEVICE Unsigned<sizeof(Element)> rounded_bits(float value) {
  if constexpr (sizeof(Element) == 4) {
    return __float_as_uint(value);
  } else {
    return Element::pack(value, 0);
  }
}

// As __byte_perm, but a selector's top bit fills the byte with its sign.
EXT_DEVICE u32 permute(u32 low, u32 high, u32 selectors) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// The compiler would fold this into the masks around it, which takes more instructions.
EXT_DEVICE u32 select_bits(u32 mask, u32 where_set, u32 elsewhere) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(bits) : "r"(mask), "r"(where_set), "r"(elsewhere));
  return bits;
}

// Subnormals are kept. Ampere has no bf16 multiplication, so that one adds minus zero.
template <class Element>
EXT_DEVICE u32 multiply_halves(u32 a, u32 b) {
  u32 product;
  if constexpr (!Element::kIsBfloat) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else if constexpr (__CUDA_ARCH__ >= 900) {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
  }
  return product;
}

EXT_DEVICE u32 multiply_add_bf16(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

EXT_DEVICE u32 add_f16x2(u32 a, u32 b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Of each half, the larger magnitude, or NaN.
template <class Element>
EXT_DEVICE u32 larger_halves(u32 a, u32 b) {
  if constexpr (Element::kIsBfloat) {
    asm("{ .reg .b32 a, b; abs.bf16x2 a, %0; abs.bf16x2 b, %1; max.NaN.bf16x2 %0, a, b; }"
        : "+r"(a)
        : "r"(b));
  } else {
    asm("{ .reg .b32 a, b; abs.f16x2 a, %0; abs.f16x2 b, %1; max.NaN.f16x2 %0, a, b; }"
        : "+r"(a)
        : "r"(b));
  }
  return a;
}

// Of each bf16 half, the lesser of `bound` and |value| x factor + addend. NaN gives the bound.
EXT_DEVICE u32 bounded_line(u32 bound, u32 values, u32 factor, u32 addend) {
  asm("{ .reg .b32 line; abs.bf16x2 line, %1; fma.rn.bf16x2 line, line, %2, %3;"
      "  min.bf16x2 %0, %0, line; }"
      : "+r"(bound)
      : "r"(values), "r"(factor), "r"(addend));
  return bound;
}

// On Blackwell ptxas makes one instruction of this. PTX has that form only from CUDA 12.9 on.
EXT_DEVICE float max3(float a, float b, float c) { return fmaxf(fmaxf(a, b), c); }

// Blackwell has arithmetic on pairs of floats.
#if __CUDA_ARCH__ >= 1000
constexpr bool kHasPackedArithmetic = true;

EXT_DEVICE float2 add(float2 a, float2 b) {
  float2 sum;
  asm("{ .reg .b64 a, b; mov.b64 a, {%2, %3}; mov.b64 b, {%4, %5};"
      "  add.rn.f32x2 a, a, b; mov.b64 {%0, %1}, a; }"
      : "=f"(sum.x), "=f"(sum.y)
      : "f"(a.x), "f"(a.y), "f"(b.x), "f"(b.y));
  return sum;
}

EXT_DEVICE float2 multiply_add(float2 a, float factor, float addend) {
  asm("{ .reg .b64 a, b, c; mov.b64 a, {%0, %1}; mov.b64 b, {%2, %2}; mov.b64 c, {%3, %3};"
      "  fma.rn.f32x2 a, a, b, c; mov.b64 {%0, %1}, a; }"
      : "+f"(a.x), "+f"(a.y)
      : "f"(factor), "f"(addend));
  return a;
}
#else
constexpr bool kHasPackedArithmetic = false;

EXT_DEVICE float2 multiply_add(float2 a, float factor, float addend) {
  return {fmaf(a.x, factor, addend), fmaf(a.y, factor, addend)};
}
#endif

EXT_DEVICE float add(float a, float b) { return a + b; }

// Keeps the compiler from moving a value's computation or use across this point.
EXT_DEVICE void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
EXT_DEVICE void fence_operand(u64& value) { asm volatile("" : "+l"(value)::"memory"); }
EXT_DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }

template <class T, int Count>
EXT_DEVICE void fence_operand(T (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) fence_operand(values[i]);
}

// Keeps the compiler from merging a value's computation into each of its uses.
EXT_DEVICE int opaque(int value) {
  asm("" : "+r"(value));
  return value;
}

// threadIdx.x, read anew. What is derived from it then holds no register outside the code at hand.
EXT_DEVICE u32 thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// The shuffle tells the compiler that this is alike in all lanes.
EXT_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

template <class Shared>
EXT_DEVICE Shared& dynamic_shared() {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

// Whether what a copy reads is the first to leave L2. Otherwise it is as if there were no hint,
// whereas evict_normal costs up to a tenth of the bandwidth.
struct CachePolicy {
  u64 bits;

  EXT_DEVICE explicit CachePolicy(bool evict_first) {
    if (evict_first) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
    } else {
      asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(bits));
    }
  }
};

EXT_DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// For data that is read once. ptxas would move a weak load down to its use; this one stays put.
EXT_DEVICE void load_16_bytes(u32 (&words)[4], const void* source) {
  asm volatile("ld.relaxed.cta.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(source)
               : "memory");
}

EXT_DEVICE void load_shared(u32 (&words)[4], u32 address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

EXT_DEVICE u32 load_shared_byte(u32 address) {
  u32 byte;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(byte) : "r"(address));
  return byte;
}

EXT_DEVICE u32 load_shared_word(u32 address) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

EXT_DEVICE void store_shared(u32 address, const u32 (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

EXT_DEVICE void prefetch_to_l2(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// Hopper adds up to four floats in one instruction.
constexpr bool kHasVectorAtomics = __CUDA_ARCH__ >= 900;

EXT_DEVICE void add_to_global(float4* target, float4 values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(values.x),
               "f"(values.y), "f"(values.z), "f"(values.w));
}

// Count items, of which there may be none.
template <class T, int Count>
struct Buffers {
  T items[Count];
  EXT_DEVICE T& operator[](int i) { return items[i]; }
};

template <class T>
struct Buffers<T, 0> {};

}  // namespace ext
