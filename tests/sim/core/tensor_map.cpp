#include "core/tensor_map.h"

namespace sim {

std::string encode_tensor_map(u64 address, u32 element_bytes, const std::vector<i64>& sizes,
                              const std::vector<i64>& byte_strides, const std::vector<i64>& box,
                              u32 swizzle_bytes) {
  const auto require = [](bool condition, const char* rule) {
    if (!condition) fail("bad tensor map", rule);
  };
  const u32 rank = sizes.size(), pads_nibbles = element_bytes == 0;
  element_bytes += pads_nibbles;
  require(rank >= 1 && rank <= 5, "the rank must be 1 to 5");
  require(box.size() == rank && byte_strides.size() == rank - 1, "the ranks differ");
  require(address % 16 == 0, "the address must be a multiple of 16");
  const u64 row_bytes = box[0] * element_bytes;
  require(row_bytes % 16 == 0, "a box's row must be a multiple of 16 bytes");
  require(!swizzle_bytes || row_bytes <= swizzle_bytes, "a box's row must fit in the swizzle");
  if (pads_nibbles) {
    const auto is_odd = [](i64 bytes) { return bytes % 32 != 0; };
    require(!is_odd(address) && std::ranges::none_of(byte_strides, is_odd),
            "the address and the strides of nibbles must be multiples of 32");
    require(sizes[0] % 128 == 0 && box[0] == 128, "nibbles must come in rows of 128");
  }
  TensorMap map = {TensorMap::kSignature, address,       rank,
                   element_bytes,         swizzle_bytes, pads_nibbles};
  for (u32 dim = 0; dim < rank; ++dim) {
    const i64 stride = dim ? byte_strides[dim - 1] : element_bytes;
    require(sizes[dim] >= 1 && sizes[dim] <= 1ll << 32, "a size must be 1 to 2^32");
    require(box[dim] >= 1 && box[dim] <= 256, "a box's side must be 1 to 256");
    require(!dim || (stride % 16 == 0 && u64(stride) < 1ull << 40),
            "a stride must be a multiple of 16 bytes, below 2^40");
    map.box[dim] = box[dim], map.last[dim] = sizes[dim] - 1, map.byte_strides[dim] = stride;
  }
  std::string bytes(128, 0);
  std::memcpy(bytes.data(), &map, sizeof(map));
  return bytes;
}

}  // namespace sim
