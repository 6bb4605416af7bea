// tcgen05.mma, cp and commit. One thread issues them, and they run in its order.
//
// Only what Triton's kernels confirm is modelled: one block, M = 128, and the 128-byte swizzle.
#include "core/groups.h"
#include "families/mbarrier.h"
#include "families/shared_matrix.h"
#include "families/tensor_memory.h"

namespace sim {
namespace {

Rule kLeadingBit{"matrix descriptor: the first bit of the leading offset", 16, 32};
Rule kStrideBit{"matrix descriptor: the first bit of the stride", 32, 33};
Rule kSwizzleWidth{"matrix descriptor: the bytes of swizzle 2", 128, 64};
Rule kColumnUnit{"instruction descriptor: the unit of N", 8, 4};
Rule kLeftTypeBit{"instruction descriptor: the first bit of A's type", 7, 10};
Rule kRightTypeBit{"instruction descriptor: the first bit of B's type", 10, 7};
Rule kBfloatCode{"instruction descriptor: the code of bf16", 1, 0};
Rule kSignedCode{"instruction descriptor: the code of s8", 1, 0};
Rule kE5m2Code{"instruction descriptor: the code of e5m2", 1, 0};
Rule kNibbleCode{"instruction descriptor: the code of e2m1", 5, 4};
Rule kTransposeBit{"instruction descriptor: the bit that transposes B", 16, 15};
Rule kLeftByteBit{"instruction descriptor: the first bit of A's scale byte", 29, 30};
Rule kRightByteBit{"instruction descriptor: the first bit of B's scale byte", 4, 5};
Rule kAccumulatesIf{"mma: the predicate that accumulates", 1, 0};
Rule kHalfOrder{"mma: the half of a cell that holds an even k", 0, 1};
Rule kByteOrder{"mma: the byte of a cell that holds the first k", 0, 3};
Rule kNibbleOrder{"mma: the nibble that holds an even k", 0, 1};
Rule kNibblePlace{"mma: where 16 nibbles start in their 16 bytes", 0, 8};
Rule kScaleBias{"mma: the scale byte that means 1", 127, 128};
Rule kScaleLanes{"mma: the rows whose scales share a column", 32, 128};
Rule kCopiedQuadrants{"cp: the quadrants that get a copy", 4, 1};
Rule kCopyOrder{"cp: what turns a word's number into its column", 0, 1};
Rule kRunsInOrder{"whether a thread's mma and cp run in order", 1, 0};

constexpr int kRows = 128;
using Place = TensorMemory::Place;

// A thread's.
struct Queue {
  Event last;
  std::shared_ptr<Task> last_commit;
};

struct Queues : FamilyState {
  Queue of_lanes[32];
};

// One mma or cp.
class Operation {
 public:
  Operation(Warp& warp, int lane) : warp_(warp), known_(TensorOrder::of(warp).known) {
    Event& last = warp.states.get<Queues>().of_lanes[lane].last;
    if (!last.time) last.agent = warp.block.cluster.new_agent();
    if (kRunsInOrder) known_.see(last);
    end_ = last = {last.agent, last.time + 1};
  }

  const u8* piece(u32 address) const {
    return warp_.shared(address, 16, 16, Use::kRead, Route::kAsyncProxy, end_, &known_);
  }

  // In every lane. Returns lane 0's first.
  u32* columns(u32 address, int count, Use use) const {
    TensorMemory& memory = TensorMemory::of(warp_);
    memory.record(warp_, Place(address), kRows, count, use, end_, known_);
    return memory.cells[0] + Place(address).column;
  }

 private:
  Warp& warp_;
  Clock known_;
  Event end_;
};

SharedMatrix described(u64 bits, u32 swizzle) {
  if (!swizzle) bits &= ~(7ull << 49);  // the base offset, which only shifts a swizzle
  if ((bits & ~0x3fff3fff3fff) != (u64(swizzle) << 61 | 1ull << 46)) {
    fail("bad descriptor", "its constant, its swizzle or a reserved bit is not as modelled");
  }
  const auto field = SharedMatrix::field;
  return {field(bits, 0), field(bits, kLeadingBit), field(bits, kStrideBit),
          swizzle ? u32(kSwizzleWidth) : 0};
}

enum class Kind { kHalves, kBytes, kIntegers, kScaled };

struct Element {
  const float* values;
  int bits;

  Element(Kind kind, int code) {
    static constexpr float kNibbles[] = {0,   0.5,  1,  1.5,  2,  3,  4,  6,
                                         -0., -0.5, -1, -1.5, -2, -3, -4, -6};
    if (kind == Kind::kScaled && code == kNibbleCode) {
      values = kNibbles, bits = 4;
      return;
    }
    if (code > 1) fail("bad descriptor", "type ", code, " is not modelled");
    const Type& type =
        *find_type(kind == Kind::kHalves     ? (code == kBfloatCode ? "bf16" : "f16")
                   : kind == Kind::kIntegers ? (code == kSignedCode ? "s8" : "u8")
                                             : (code == kE5m2Code ? "e5m2" : "e4m3"));
    values = value_table(type), bits = type.bits;
  }

  int in_piece() const { return bits == 16 ? 8 : 16; }

  float at(const u8* piece, int i) const {
    if (bits == 4) return values[piece[kNibblePlace + i / 2] >> 4 * (i % 2 ^ kNibbleOrder) & 15];
    return values[bits == 8 ? piece[i] : reinterpret_cast<const u16*>(piece)[i]];
  }
};

// Of one operand: [k][row of M or N].
using Values = float[32][256];

void read_shared(Values& values, const Operation& operation, u64 descriptor, const Element& type,
                 int rows, bool is_transposed) {
  const SharedMatrix layout = described(descriptor, 2);
  const int each = type.in_piece();
  if (is_transposed && (type.bits == 4 || rows * 16 / each % 128)) {
    fail("bad descriptor", "a transposed operand must have whole swizzled rows of bytes or halves");
  }
  for (int i = 0; i < 2 * rows; ++i) {
    const int k = is_transposed ? i % (2 * each) : i % 2 * each;
    const int row = is_transposed ? i / (2 * each) * each : i / 2;
    const u8* piece = operation.piece(is_transposed ? layout.across_k(k, row * 16 / each)
                                                    : layout.along_k(row, i % 2 * 16));
    for (int j = 0; j < each; ++j)
      (is_transposed ? values[k][row + j] : values[k + j][row]) = type.at(piece, j);
  }
}

void read_cells(Values& values, const Operation& operation, u32 address, const Element& type) {
  if (type.bits == 4) fail("bad descriptor", "nibbles in tensor memory are not modelled");
  const u32* cells = operation.columns(address, 8, Use::kRead);
  const int order = type.bits == 16 ? kHalfOrder : kByteOrder;
  for (int row = 0; row < kRows; ++row, cells += TensorMemory::kColumns) {
    for (int k = 0; k < 2 * type.in_piece(); ++k)
      values[k][row] = type.at(reinterpret_cast<const u8*>(cells), k ^ order);
  }
}

// Each quadrant multiplies its own 32 rows of A, with its own copy of the scales.
void read_scales(double (&scales)[4][256], const Operation& operation, u32 address, int rows,
                 int byte) {
  const u32* cells = operation.columns(address, (rows + 31) / 32, Use::kRead);
  for (int quadrant = 0; quadrant < 4; ++quadrant) {
    for (int row = 0; row < rows; ++row) {
      const u8 scale =
          cells[(32 * quadrant + row % 32) * TensorMemory::kColumns + row / kScaleLanes] >>
          8 * byte;
      scales[quadrant][row] = scale == 255 ? NAN : std::ldexp(1, scale - kScaleBias);
    }
  }
}

// Returns N.
int check_instruction(u32 bits, Kind kind) {
  const u32 free_bits =
      0x3f << 7 | 1 << 16 | 0x3f << 17 | (kind == Kind::kScaled ? 3 << 4 | 3 << 29 : 0);
  const u32 sums = kind == Kind::kScaled ? 1 << 23 : kind == Kind::kIntegers ? 2 << 4 : 1 << 4;
  const int columns = (bits >> 17 & 63) * kColumnUnit;
  if ((bits & ~free_bits) != (sums | kRows / 16 << 24) || !columns || columns % 16 ||
      columns > 256) {
    fail("bad descriptor", "the instruction descriptor ", bits, " is not modelled");
  }
  return columns;
}

Action mma(Decoder& d) {
  d.require({"cta_group::1"});
  const auto name = d.take_one({"kind::f16", "kind::f8f6f4", "kind::i8", "kind::mxf8f6f4"});
  const Kind kind = name == "kind::f16"      ? Kind::kHalves
                    : name == "kind::f8f6f4" ? Kind::kBytes
                    : name == "kind::i8"     ? Kind::kIntegers
                                             : Kind::kScaled;
  if (kind == Kind::kScaled)
    d.require({"block_scale"}), d.take("block32") || d.take("scale_vec::1X");
  const Address target = d.address();
  const bool a_is_shared = d.next_kind() != 'a';
  const Address a = a_is_shared ? Address{d.in()} : d.address();
  const Reg b = d.in(), descriptor = d.in();
  Address a_scales = {}, b_scales = {};
  if (kind == Kind::kScaled) a_scales = d.address(), b_scales = d.address();
  return [=, predicate = d.in()](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      const Operation operation(warp, lane);
      const u32 bits = warp[descriptor][lane];
      const int columns = check_instruction(bits, kind);
      const Element left_type(kind, bits >> kLeftTypeBit & 7),
          right_type(kind, bits >> kRightTypeBit & 7);
      Values left, right;
      a_is_shared ? read_shared(left, operation, a.of(warp, lane), left_type, kRows, false)
                  : read_cells(left, operation, a.of(warp, lane), left_type);
      read_shared(right, operation, warp[b][lane], right_type, columns, bits >> kTransposeBit & 1);
      double of_rows[4][256], of_columns[4][256];
      if (kind == Kind::kScaled) {
        read_scales(of_rows, operation, a_scales.of(warp, lane), kRows, bits >> kLeftByteBit & 3);
        read_scales(of_columns, operation, b_scales.of(warp, lane), columns,
                    bits >> kRightByteBit & 3);
      }
      u32* cells = operation.columns(target.of(warp, lane), columns, Use::kWrite);
      for (int row = 0; row < kRows; ++row, cells += TensorMemory::kColumns) {
        if (int(warp[predicate][lane] & 1) != kAccumulatesIf) std::fill_n(cells, columns, 0);
        float sums[256] = {};  // those of 32 products of 8-bit integers are exact
        for (int k = 0; k < 2 * left_type.in_piece(); ++k) {
          for (int n = 0; n < columns; ++n) sums[n] += left[k][row] * right[k][n];
        }
        for (int n = 0; n < columns * (kind == Kind::kScaled); ++n) {
          sums[n] = sums[n] * of_rows[row / 32][row] * of_columns[row / 32][n];
        }
        for (int n = 0; n < columns; ++n) {
          cells[n] = kind == Kind::kIntegers ? cells[n] + i32(sums[n])
                                             : std::bit_cast<u32>(as_float(cells[n]) + sums[n]);
        }
      }
    });
  };
}

Action copy(Decoder& d) {
  d.require({"cta_group::1", "32x128b", "warpx4"});
  const Address target = d.address();
  return [=, descriptor = d.in()](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      const Operation operation(warp, lane);
      const SharedMatrix layout = described(warp[descriptor][lane], 0);
      u32* cells = operation.columns(target.of(warp, lane), 4, Use::kWrite);
      for (int row = 0; row < 32; ++row) {
        const u32* words = reinterpret_cast<const u32*>(operation.piece(layout.along_k(row, 0)));
        for (int i = 0; i < 4 * kCopiedQuadrants; ++i) {
          cells[(i / 4 * 32 + row) * TensorMemory::kColumns + (i % 4 ^ kCopyOrder)] = words[i % 4];
        }
      }
    });
  };
}

// It implies the fence before a barrier.
Action commit(Decoder& d) {
  d.require({"cta_group::1", "mbarrier::arrive::one", "b64"});
  d.take("shared::cluster");
  return [address = d.address()](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      Queue& queue = warp.states.get<Queues>().of_lanes[lane];
      Mbarrier& barrier = Mbarrier::at(warp, address.of(warp, lane));
      TensorOrder::of(warp).fence_before_barrier(warp);
      Clock known;
      warp.release(known);
      known.see(queue.last);
      queue.last_commit =
          warp.machine().defer(warp, [known, earlier = queue.last_commit, &barrier] {
            if (earlier) earlier->finish();
            barrier.arrive(known, 1);
          });
      warp.block.states.get<IncomingCopies>().add(queue.last_commit, warp.line);
    });
  };
}

const Family kTensorProducts = {
    {"tcgen05.mma", mma}, {"tcgen05.cp", copy}, {"tcgen05.commit", commit}};

}  // namespace
}  // namespace sim
