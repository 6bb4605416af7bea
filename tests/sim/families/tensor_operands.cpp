#include "families/tensor_operands.h"

namespace sim {
namespace {

Rule kLeadingBit{"matrix descriptor: the first bit of the leading offset", 16, 32};
Rule kStrideBit{"matrix descriptor: the first bit of the stride", 32, 33};
Rule kWideSwizzle{"matrix descriptor: the bytes of swizzle 2", 128, 64};
Rule kMiddleSwizzle{"matrix descriptor: the bytes of swizzle 4", 64, 32};
Rule kNarrowSwizzle{"matrix descriptor: the bytes of swizzle 6", 32, 64};
Rule kBfloatCode{"instruction descriptor: the code of bf16", 1, 0};
Rule kSignedCode{"instruction descriptor: the code of s8", 1, 0};
Rule kE5m2Code{"instruction descriptor: the code of e5m2", 1, 0};
Rule kNibbleCode{"instruction descriptor: the code of padded e2m1", 5, 4};
Rule kPackedCode{"instruction descriptor: the code of packed e2m1", 1, 5};
Rule kHalfOrder{"mma: the half of a cell that holds an even k", 0, 1};
Rule kByteOrder{"mma: the byte of a cell that holds the first k", 0, 3};
Rule kNibbleOrder{"mma: the nibble that holds an even k", 0, 1};
Rule kNibblePlace{"mma: where 16 padded nibbles start in their 16 bytes", 0, 8};
Rule kScaleBias{"mma: the e8m0 scale that means 1", 127, 128};
Rule kScaleLanes{"mma: the rows whose scales share a column", 32, 128};
Rule kScaleStep{"mma: the bytes between the scales of one instruction", 1, 0};
Rule kRunsInOrder{"whether a thread's mma and cp run in order", 1, 0};

struct Queues : FamilyState {
  Queue of_lanes[32];
};

}  // namespace

Queue& Queue::of(Warp& warp, int lane) { return warp.states.get<Queues>().of_lanes[lane]; }

Operation::Operation(Warp& warp, int lane, int sides)
    : warp_(warp), known_(TensorOrder::of(warp).known) {
  if (sides == 2 && warp.block.rank % 2) fail("divergence", "only a pair's leader may issue it");
  if (TensorMemory::of(warp.block).sides() != sides) {
    fail("bad allocation", "tensor memory was allocated for another cta_group");
  }
  Event& last = Queue::of(warp, lane).last;
  if (!last.time) last.agent = warp.block.cluster.new_agent();
  if (kRunsInOrder) known_.see(last);
  end_ = last = {last.agent, last.time + 1};
}

const u8* Operation::piece(int side, u32 address) const {
  return warp_.shared(in_block(warp_.block.rank + side, address), 16, 16, Use::kRead,
                      Route::kAsyncProxy, end_, &known_);
}

u32* Operation::columns(int side, u32 address, int count, Use use) const {
  TensorMemory& memory = TensorMemory::of(side ? peer_of(warp_.block) : warp_.block);
  const TensorMemory::Place first(address);
  memory.record(warp_, first, kMmaRows, count, use, end_, known_);
  return memory.cells[0] + first.column;
}

Element::Element(Kind kind, int code) : is_packed_(kind >= Kind::kMxF4) {
  static constexpr float kNibbles[] = {0,   0.5,  1,  1.5,  2,  3,  4,  6,
                                       -0., -0.5, -1, -1.5, -2, -3, -4, -6};
  if (kind >= Kind::kMxF8 && code == (is_packed_ ? kPackedCode : kNibbleCode)) {
    values_ = kNibbles, bits = 4;
    return;
  }
  if (code > 1 || is_packed_) fail("bad descriptor", "type ", code, " is not modelled");
  const Type& type = *find_type(kind == Kind::kF16  ? (code == kBfloatCode ? "bf16" : "f16")
                                : kind == Kind::kI8 ? (code == kSignedCode ? "s8" : "u8")
                                                    : (code == kE5m2Code ? "e5m2" : "e4m3"));
  values_ = value_table(type), bits = type.bits;
}

float Element::at(const u8* piece, int i) const {
  if (bits != 4) return values_[bits == 8 ? piece[i] : reinterpret_cast<const u16*>(piece)[i]];
  return values_[piece[(is_packed_ ? 0 : +kNibblePlace) + i / 2] >> 4 * (i % 2 ^ kNibbleOrder) &
                 15];
}

SharedMatrix described(u64 bits, bool is_swizzled) {
  const int widths[8] = {0, 0, kWideSwizzle, 0, kMiddleSwizzle, 0, kNarrowSwizzle};
  const u64 swizzle = is_swizzled ? bits >> 61 : 0;
  if (!is_swizzled) bits &= ~(7ull << 49);  // the base offset, which only shifts a swizzle
  if ((bits & ~0x3fff3fff3fff) != (swizzle << 61 | 1ull << 46) ||
      is_swizzled != bool(widths[swizzle])) {
    fail("bad descriptor", "its constant, its swizzle or a reserved bit is not as modelled");
  }
  const auto field = SharedMatrix::field;
  return {field(bits, 0), field(bits, kLeadingBit), field(bits, kStrideBit), u32(widths[swizzle])};
}

void SharedOperand::read(Values& values, const Operation& operation, int side, int first,
                         int rows) const {
  const SharedMatrix layout = described(descriptor, /*is_swizzled=*/true);
  const int each = type.in_piece();
  if (is_transposed && (type.bits == 4 || rows * 16 / each % layout.width)) {
    fail("bad descriptor", "a transposed operand must have whole swizzled rows of bytes or halves");
  }
  for (int i = 0; i < 2 * rows; ++i) {
    const int k = is_transposed ? i % (2 * each) : i % 2 * each;
    const int row = is_transposed ? i / (2 * each) * each : i / 2;
    const u8* piece = operation.piece(side, is_transposed ? layout.across_k(k, row * 16 / each)
                                                          : layout.along_k(row, i % 2 * 16));
    for (int j = 0; j < each; ++j)
      (is_transposed ? values[k][first + row + j] : values[k + j][first + row]) = type.at(piece, j);
  }
}

void read_cells(Values& values, const Operation& operation, u32 address, const Element& type) {
  if (type.bits == 4) fail("bad descriptor", "nibbles in tensor memory are not modelled");
  const u32* cells = operation.columns(/*side=*/0, address, 8, Use::kRead);
  const int order = type.bits == 16 ? kHalfOrder : kByteOrder;
  for (int row = 0; row < kMmaRows; ++row, cells += TensorMemory::kColumns) {
    for (int k = 0; k < 2 * type.in_piece(); ++k)
      values[k][row] = type.at(reinterpret_cast<const u8*>(cells), k ^ order);
  }
}

void ScaleOperand::read(Scales& scales, const Operation& operation, int side, int block) const {
  const int byte = first_byte + block * kScaleStep;
  if (byte > 3) fail("bad descriptor", "its scales end beyond their column");
  const u32* cells = operation.columns(side, address, (rows + 31) / 32, Use::kRead);
  const float* e4m3 = value_table(*find_type("e4m3"));
  for (int quadrant = 0; quadrant < 4; ++quadrant) {
    for (int row = 0; row < rows; ++row) {
      const u8 scale =
          cells[(32 * quadrant + row % 32) * TensorMemory::kColumns + row / kScaleLanes] >>
          8 * byte;
      scales[quadrant][row] = !is_e8m0       ? e4m3[scale]
                              : scale == 255 ? NAN
                                             : std::ldexp(1, scale - kScaleBias);
    }
  }
}

}  // namespace sim
