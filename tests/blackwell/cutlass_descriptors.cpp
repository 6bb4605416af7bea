// Prints a static_assert for each of our descriptors, with the value that CUTLASS computes.
// clang-format off
#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
// clang-format on

using namespace cute;
using cutlass::detail::float_e2m1_unpacksmem_t, cutlass::float_ue8m0_t;
constexpr auto kK = UMMA::Major::K, kN = UMMA::Major::MN;

template <class... Arguments>
void expect(uint64_t value, const char* call, Arguments... arguments) {
  printf("\nstatic_assert(%lluull == ", static_cast<unsigned long long>(value));
  printf(call, arguments...);
  printf(");\n");
}

template <class Type, int N>
void floats(const char* name) {
  expect(UMMA::make_instr_desc<Type, Type, float, 128, N, kK, kK>().desc_,
         "float_mma_descriptor<%s>(%d, false)", name, N);
  expect(UMMA::make_instr_desc<Type, Type, float, 128, N, kK, kN>().desc_,
         "float_mma_descriptor<%s>(%d, true)", name, N);
  expect(UMMA::make_instr_desc<Type, Type, float, 128, N, kN, kN>().desc_,
         "float_mma_descriptor<%s>(%d, true, true)", name, N);
}

template <class Left, class Right, int... Ns>
void integers(const char* names) {
  (expect(UMMA::make_instr_desc<Left, Right, int32_t, 128, Ns, kK, kK>().desc_,
          "integer_mma_descriptor<%s>(%d)", names, Ns),
   ...);
}

// The top bits of an address in tensor memory choose a scale's byte.
template <class Left, class Right, int N>
void scaled(const char* names) {
  for (uint32_t block = 0; block < 4; ++block) {
    const auto make = [](uint32_t address) {
      return UMMA::make_runtime_instr_desc_block_scaled<Left, Right, float, float_ue8m0_t, 128, N,
                                                        kK, kK>(address, address);
    };
    expect(make(block << 30) >> 32, "scaled_mma_descriptor<%s>(%d, %u)", names, N, block);
  }
}

template <int N>
void paired() {
  expect(UMMA::make_instr_desc<bfloat16_t, bfloat16_t, float, 256, N, kK, kK>().desc_,
         "for_pair(float_mma_descriptor<bf16>(%d, false))", N);
  expect(UMMA::make_instr_desc<half_t, half_t, float, 256, N, kN, kK>().desc_,
         "for_pair(float_mma_descriptor<f16>(%d, false, true))", N);
  for (uint32_t block : {0, 2}) {
    const uint32_t address = block << 30;
    expect(UMMA::make_runtime_instr_desc_block_scaled<float_e2m1_unpacksmem_t, float_e4m3_t, float,
                                                      float_ue8m0_t, 256, N, kK, kK>(address,
                                                                                     address) >>
               32,
           "for_pair(scaled_mma_descriptor<mx::E2M1, mx::E4M3>(%d, %u))", N, block);
    expect(
        UMMA::make_runtime_instr_desc_block_scaled<float_e2m1_t, float_e2m1_t, float, float_ue8m0_t,
                                                   256, N, kK, kK>(address, address) >>
            32,
        "for_pair(packed_mma_descriptor(%d, %u))", N, block);
  }
  expect(UMMA::make_instr_desc_block_scaled<float_e2m1_t, float_e2m1_t, float,
                                            cutlass::float_ue4m3_t, 256, N, kK, kK>()
             .desc_,
         "for_pair(nvfp4_mma_descriptor(%d))", N);
}

// On the host, every address counts as zero.
template <UMMA::Major Major, class Type, class Layout>
uint64_t matrix(Layout layout) {
  alignas(1024) static Type tile[256 * 128];
  const auto tensor = make_tensor(make_smem_ptr(tile), layout);
  const auto step = make_shape(size<0>(layout), Int<32 / sizeof(Type)>());
  return UMMA::make_umma_desc<Major>(local_tile(tensor, step, make_coord(0, 0))).desc_;
}

int main() {
  floats<bfloat16_t, 64>("bf16"), floats<bfloat16_t, 128>("bf16");
  floats<bfloat16_t, 192>("bf16"), floats<bfloat16_t, 256>("bf16");
  floats<half_t, 64>("f16"), floats<half_t, 128>("f16"), floats<float_e4m3_t, 128>("e4m3");
  integers<int8_t, int8_t, 16, 32, 64, 128, 256>("i8, i8"),
      integers<int8_t, uint8_t, 128>("i8, u8");
  integers<uint8_t, int8_t, 128>("u8, i8"), integers<uint8_t, uint8_t, 128>("u8, u8");
  scaled<float_e4m3_t, float_e4m3_t, 128>("mx::E4M3, mx::E4M3");
  scaled<float_e4m3_t, float_e5m2_t, 256>("mx::E4M3, mx::E5M2");
  scaled<float_e5m2_t, float_e2m1_unpacksmem_t, 256>("mx::E5M2, mx::E2M1");
  paired<16>(), paired<208>(), paired<256>();

  const auto square = Shape<_128, _128>();
  expect(matrix<kK, half_t>(tile_to_shape(UMMA::Layout_K_SW128_Atom<half_t>(), square)), "%s",
         "with_contiguous_k(0)");
  expect(matrix<kK, int8_t>(tile_to_shape(UMMA::Layout_K_SW128_Atom<int8_t>(), square)), "%s",
         "with_contiguous_k(0)");
  expect(matrix<kN, half_t>(
             tile_to_shape(UMMA::Layout_MN_SW128_Atom<half_t>(), square, Step<_2, _1>())),
         "%s", "with_contiguous_n(0, 16384)");
  expect(matrix<kN, half_t>(tile_to_shape(UMMA::Layout_MN_SW128_Atom<half_t>(), Shape<_256, _64>(),
                                          Step<_2, _1>())),
         "%s", "with_contiguous_n(0, 8192)");
  expect(matrix<kN, int8_t>(
             tile_to_shape(UMMA::Layout_MN_SW128_Atom<int8_t>(), square, Step<_2, _1>())),
         "%s", "with_contiguous_n(0, 0)");

  UMMA::SmemDescriptor scales;
  scales.start_address_ = 0x12340 >> 4, scales.stride_byte_offset_ = 128 >> 4, scales.version_ = 1;
  scales.layout_type_ = uint8_t(UMMA::LayoutType::SWIZZLE_NONE);
  expect(scales.desc_, "%s", "scale_tile(0x12340)");
}
