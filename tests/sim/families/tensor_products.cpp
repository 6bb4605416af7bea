// tcgen05.mma, cp and commit. One thread issues them, and they run in its order.
//
// Only what Triton's kernels confirm is modelled: 128 rows for each block, and a pair's A in shared
// memory.
#include "core/groups.h"
#include "families/mbarrier.h"
#include "families/tensor_operands.h"

namespace sim {
namespace {

Rule kColumnUnit{"instruction descriptor: the unit of N", 8, 4};
Rule kLeftTypeBit{"instruction descriptor: the first bit of A's type", 7, 10};
Rule kRightTypeBit{"instruction descriptor: the first bit of B's type", 10, 7};
Rule kLeftTransposeBit{"instruction descriptor: the bit that transposes A", 15, 16};
Rule kRightTransposeBit{"instruction descriptor: the bit that transposes B", 16, 15};
Rule kLeftByteBit{"instruction descriptor: the first bit of A's scale byte", 29, 30};
Rule kRightByteBit{"instruction descriptor: the first bit of B's scale byte", 4, 5};
Rule kE8m0Flag{"instruction descriptor: the value of bit 23 for e8m0 scales", 1, 0};
Rule kAccumulatesIf{"mma: the predicate that accumulates", 1, 0};
Rule kSideOfFirstHalf{"pair: the block that holds the first half of B", 0, 1};
Rule kOtherSidesRows{"pair: whether a block multiplies its peer's A", 0, 1};
Rule kOtherSidesScales{"pair: whether a block takes its peer's scales", 0, 1};
Rule kOtherSidesCopy{"pair: whether cp reads the peer's shared memory", 0, 1};
Rule kMaskShift{"commit: the rank that its mask's lowest bit stands for", 0, 1};
Rule kCopiedQuadrants{"cp: the quadrants that get a copy", 4, 1};
Rule kCopyOrder{"cp: what turns a word's number into its column", 0, 1};

Kind take_kind(Decoder& d) {
  if (d.take("kind::f16")) return Kind::kF16;
  if (d.take("kind::f8f6f4")) return Kind::kF8;
  if (d.take("kind::i8")) return Kind::kI8;
  d.require({"block_scale"});
  if (d.take("kind::mxf4nvf4")) return d.require({"block16"}), Kind::kNvF4;
  if (d.take("kind::mxf4")) return d.take("block32") || d.take("scale_vec::2X"), Kind::kMxF4;
  d.require({"kind::mxf8f6f4"}), d.take("block32") || d.take("scale_vec::1X");
  return Kind::kMxF8;
}

// One thread's MMA.
struct Mma {
  Kind kind;
  int sides;
  bool a_is_shared, accumulates;
  u64 a, b;
  u32 target, descriptor, a_scales, b_scales;

  bool is_scaled() const { return kind >= Kind::kMxF8; }
  int scale_blocks() const { return kind == Kind::kNvF4 ? 4 : kind == Kind::kMxF4 ? 2 : 1; }
  int field(int first_bit, int bits) const { return descriptor >> first_bit & (1 << bits) - 1; }
  int columns() const { return field(17, 6) * kColumnUnit; }

  void check() const {
    const u32 free_bits = 0x3f << 7 | 3 << 15 | 0x3f << 17 | (is_scaled() ? 3 << 4 | 3 << 29 : 0);
    const u32 sums = is_scaled()         ? ((kind != Kind::kNvF4) == kE8m0Flag) << 23
                     : kind == Kind::kI8 ? 2 << 4
                                         : 1 << 4;
    if ((descriptor & ~free_bits) != (sums | sides * kMmaRows / 16 << 24) || !columns() ||
        columns() % 16 || columns() > 256) {
      fail("bad descriptor", "the instruction descriptor ", descriptor, " is not modelled");
    }
    if (field(kLeftTransposeBit, 1) && (!a_is_shared || kind != Kind::kF16)) {
      fail("bad descriptor", "only an A of 16 bits in shared memory can be transposed");
    }
  }

  void run(const Operation& operation) const {
    const SharedOperand of_a = {
        a, {kind, field(kLeftTypeBit, 3)}, bool(field(kLeftTransposeBit, 1))};
    const SharedOperand of_b = {
        b, {kind, field(kRightTypeBit, 3)}, bool(field(kRightTransposeBit, 1))};
    const int share = columns() / sides, other = sides - 1;
    Values left, right;
    for (int half = 0; half < sides; ++half) {
      of_b.read(right, operation, half ^ (other & kSideOfFirstHalf), half * share, share);
    }
    for (int side = 0; side < sides; ++side) {
      a_is_shared ? of_a.read(left, operation, side ^ (other & kOtherSidesRows), 0, kMmaRows)
                  : read_cells(left, operation, a, of_a.type);
      multiply(operation, side, left, right, /*depth=*/2 * of_a.type.in_piece());
    }
  }

  void multiply(const Operation& operation, int side, const Values& left, const Values& right,
                int depth) const {
    const int n_size = columns(), blocks = scale_blocks(), each = depth / blocks;
    Scales of_rows[4], of_columns[4];
    for (int block = 0; block < blocks * is_scaled(); ++block) {
      const int source = side ^ (sides - 1 & kOtherSidesScales);
      const bool is_e8m0 = kind != Kind::kNvF4;
      ScaleOperand{a_scales, kMmaRows, field(kLeftByteBit, 2), is_e8m0}.read(
          of_rows[block], operation, source, block);
      ScaleOperand{b_scales, n_size, field(kRightByteBit, 2), is_e8m0}.read(
          of_columns[block], operation, source, block);
    }
    u32* cells = operation.columns(side, target, n_size, Use::kWrite);
    for (int row = 0; row < kMmaRows; ++row, cells += TensorMemory::kColumns) {
      if (!accumulates) std::fill_n(cells, n_size, 0);
      for (int block = 0; block < blocks; ++block) {
        float sums[256] = {};  // those of 32 products of 8-bit integers are exact
        for (int k = block * each; k < (block + 1) * each; ++k) {
          for (int n = 0; n < n_size; ++n) sums[n] += left[k][row] * right[k][n];
        }
        for (int n = 0; n < n_size * is_scaled(); ++n) {
          sums[n] = sums[n] * of_rows[block][row / 32][row] * of_columns[block][row / 32][n];
        }
        for (int n = 0; n < n_size; ++n) {
          cells[n] = kind == Kind::kI8 ? cells[n] + i32(sums[n])
                                       : std::bit_cast<u32>(as_float(cells[n]) + sums[n]);
        }
      }
    }
  }
};

Action mma(Decoder& d) {
  const int sides = take_cta_group(d);
  const Kind kind = take_kind(d);
  const Address target = d.address();
  const bool a_is_shared = d.next_kind() != 'a', is_scaled = kind >= Kind::kMxF8;
  d.check(a_is_shared || sides == 1, "a pair's A in tensor memory is not modelled");
  const Address a = a_is_shared ? Address{d.in()} : d.address();
  const Reg b = d.in(), descriptor = d.in();
  Address a_scales = {}, b_scales = {};
  if (is_scaled) a_scales = d.address(), b_scales = d.address();
  return [=, predicate = d.in()](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      const Mma mma = {.kind = kind,
                       .sides = sides,
                       .a_is_shared = a_is_shared,
                       .accumulates = int(warp[predicate][lane] & 1) == kAccumulatesIf,
                       .a = a.of(warp, lane),
                       .b = warp[b][lane],
                       .target = u32(target.of(warp, lane)),
                       .descriptor = u32(warp[descriptor][lane]),
                       .a_scales = u32(a_scales.of(warp, lane)),
                       .b_scales = u32(b_scales.of(warp, lane))};
      mma.check();
      warp.machine().counts.mma_columns += sides * mma.columns();
      mma.run(Operation(warp, lane, sides));
    });
  };
}

Action copy(Decoder& d) {
  const int sides = take_cta_group(d);
  d.require({"32x128b", "warpx4"});
  const Address target = d.address();
  return [=, descriptor = d.in()](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      const Operation operation(warp, lane, sides);
      const SharedMatrix layout = described(warp[descriptor][lane], /*is_swizzled=*/false);
      for (int side = 0; side < sides; ++side) {
        u32* cells = operation.columns(side, target.of(warp, lane), 4, Use::kWrite);
        for (int row = 0; row < 32; ++row) {
          const u32* words = reinterpret_cast<const u32*>(
              operation.piece(side ^ (sides - 1 & kOtherSidesCopy), layout.along_k(row, 0)));
          for (int i = 0; i < 4 * kCopiedQuadrants; ++i) {
            cells[(i / 4 * 32 + row) * TensorMemory::kColumns + (i % 4 ^ kCopyOrder)] =
                words[i % 4];
          }
        }
      }
    });
  };
}

void commit_to(Warp& warp, Queue& queue, u32 address) {
  Mbarrier& barrier = Mbarrier::at(warp, address);
  Clock known;
  warp.release(known);
  known.see(queue.last);
  queue.last_commit = warp.machine().defer(warp, [known, earlier = queue.last_commit, &barrier] {
    if (earlier) earlier->finish();
    barrier.arrive(known, 1);
  });
  warp.owner_of(address).states.get<IncomingCopies>().add(queue.last_commit, warp.line);
}

// It implies the fence before a barrier.
Action commit(Decoder& d) {
  take_cta_group(d);
  d.require({"mbarrier::arrive::one", "b64"});
  d.take("shared::cluster");
  const bool multicasts = d.take("multicast::cluster");
  const Address address = d.address();
  const Reg receivers = multicasts ? d.in() : kNoRegister;
  return [=](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      Queue& queue = Queue::of(warp, lane);
      const u32 barrier = address.of(warp, lane);
      TensorOrder::of(warp).fence_before_barrier(warp);
      if (!multicasts) return commit_to(warp, queue, barrier);
      for_lanes(u16(warp[receivers][lane]) << kMaskShift,
                [&](int rank) { commit_to(warp, queue, in_block(rank, barrier)); });
    });
  };
}

const Family kTensorProducts = {
    {"tcgen05.mma", mma}, {"tcgen05.cp", copy}, {"tcgen05.commit", commit}};

}  // namespace
}  // namespace sim
