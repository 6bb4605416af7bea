// Allocating tensor memory, moving registers to and from it, and tcgen05's waits and fences.
#include "families/tensor_memory.h"

namespace sim {
namespace {

Rule kLaneShift{"address: the first bit of the lane", 16, 17};
Rule kRowOrder{"32x32b: what turns a register's number into its column", 0, 1};
Rule kLowerRowBit{"16x256b: the bit of a register's number that adds 8 lanes", 1, 0};
Rule kQuadColumns{"16x256b: the columns between a quad's threads", 2, 0};
Rule kNarrowLowerRowBit{"16x128b: the bit of a register's number that adds 8 lanes", 0, 1};
Rule kNarrowQuadOrder{"16x128b: what turns a thread's place in its quad into its column", 0, 1};
Rule kReducedFrom{"ld.red: the first column that it reduces", 0, 1};
Rule kMaximumSign{"ld.red: the sign with which .max compares", 1, -1};
Rule kAbsoluteMask{"ld.red: the bits that .abs keeps", 0x7fffffff, -1};
Rule kNanWins{"ld.red: whether NaN wins with .NaN", 1, 0};
Rule kNanLoses{"ld.red: whether NaN loses without .NaN", 1, 0};

// A warp's loads, or its stores.
template <Use>
struct Moves : FamilyState {
  Event last, registers;  // the registers are free earlier than a fence lets others know
  int unawaited_line = 0;

  Event start(Warp& warp) {
    if (!last.time)
      last.agent = warp.block.cluster.new_agent(), registers.agent = warp.block.cluster.new_agent();
    registers.time = ++last.time, unawaited_line = warp.line;
    return last;
  }

  void wait(Warp& warp) {
    if (!last.time) return;
    TensorOrder& order = TensorOrder::of(warp);
    order.known.see(last), order.awaited.see(last), warp.clock.see(registers);
    if (!warp.machine().schedule.strict_order) order.fence_before_barrier(warp);
    unawaited_line = 0;
  }

  void check_finished() const override {
    if (unawaited_line)
      fail("unfinished write", "ends without waiting for <line ", unawaited_line, ">");
  }
};

void take_sync(Decoder& d) {
  d.require({"sync", "aligned"});
  d.instruction.aligned = true;
}

struct Shape {
  enum Kind { k32x32b, k16x128b, k16x256b } kind;
  int registers;

  explicit Shape(Decoder& d) {
    const auto name = d.take_one({"32x32b", "16x128b", "16x256b"});
    kind = name == "32x32b" ? k32x32b : name == "16x128b" ? k16x128b : k16x256b;
    registers = std::stoi(d.take_starting_with('x').substr(1)) << kind;
  }

  // The lane and the column of a thread's register.
  std::pair<int, int> cell_of(int r, int t) const {
    if (kind == k32x32b) return {t, r ^ kRowOrder};
    if (kind == k16x128b) {
      const int lower = kNarrowLowerRowBit;
      const int vector = r / 4 * 2 + (r >> (1 - lower) & 1);
      return {t / 4 + 8 * (r >> lower & 1), 4 * vector + (t % 4 ^ kNarrowQuadOrder)};
    }
    const int lower = kLowerRowBit;
    return {t / 4 + 8 * (r >> lower & 1),
            r / 4 * 8 + t % 4 * kQuadColumns + (r >> (1 - lower) & 1)};
  }

  // Calls visit(cell, register, thread) for each.
  template <Use How, class Visit>
  void for_each(Warp& warp, const Address& address, Visit visit) const {
    const TensorMemory::Place first(uniform(warp, kAllLanes, address.base) + address.offset);
    const int lanes = kind == k32x32b ? 32 : 16;
    if (first.lane % lanes || first.lane / 32 != warp.index % 4) {
      fail("out of bounds", "it cannot start at lane ", first.lane, " of tensor memory");
    }
    TensorMemory& memory = TensorMemory::of(warp.block);
    const Event end = warp.states.get<Moves<How>>().start(warp);
    memory.record(warp, first, lanes, registers * 32 / lanes, How, end,
                  TensorOrder::of(warp).known);
    for (int r = 0; r < registers; ++r) {
      for (int t = 0; t < 32; ++t) {
        const auto [lane, column] = cell_of(r, t);
        visit(memory.cells[first.lane + lane][first.column + column], r, t);
      }
    }
  }
};

struct Reduction {
  bool is_maximum, is_absolute, keeps_nan;

  u64 of_thread(Warp& warp, const std::vector<Reg>& registers, int thread) const {
    const float sign = is_maximum ? +kMaximumSign : -kMaximumSign;
    float best = NAN;
    for (size_t r = kReducedFrom; r < registers.size(); ++r) {
      const float value = as_float(warp[registers[r]][thread] & (is_absolute ? kAbsoluteMask : -1));
      if (value != value && (keeps_nan ? +kNanWins : !kNanLoses)) return bits_of(value);
      best = std::fmax(best, sign * value);
    }
    return bits_of(sign * best);
  }
};

Action load(Decoder& d) {
  take_sync(d);
  const bool reduces = d.take("red");
  const Shape shape(d);
  Reduction reduction = {};
  if (reduces) reduction = {d.take_one({"max", "min"}) == "max", d.take("abs"), d.take("NaN")};
  d.check(!reduces || shape.kind == Shape::k32x32b, "a row is spread over threads");
  d.type({reduces ? "f32" : "b32"});
  const std::vector<Reg> values = d.unchecked(shape.registers);
  std::vector<Reg> results = values;
  if (reduces) results.push_back(d.unchecked(1)[0]);
  return [=, address = d.address()](Warp& warp, Lanes) {
    shape.for_each<Use::kRead>(warp, address,
                               [&](u32 cell, int r, int t) { warp[values[r]][t] = cell; });
    for (int t = 0; t < 32 * reduces; ++t)
      warp[results.back()][t] = reduction.of_thread(warp, values, t);
    if (!warp.machine().schedule.strict_order) return;
    const Event end = warp.states.get<Moves<Use::kRead>>().registers;
    for (const Reg reg : results) warp.register_states[reg] = {end, warp.line, true};
  };
}

Action store(Decoder& d) {
  take_sync(d);
  const Shape shape(d);
  d.type({"b32"});
  const Address address = d.address();
  return [=, values = d.ins(shape.registers)](Warp& warp, Lanes) {
    shape.for_each<Use::kWrite>(warp, address,
                                [&](u32& cell, int r, int t) { cell = warp[values[r]][t]; });
  };
}

template <Use How>
Action wait(Decoder& d) {
  take_sync(d);
  return [](Warp& warp, Lanes) { warp.states.get<Moves<How>>().wait(warp); };
}

Action allocate(Decoder& d) {
  const int sides = take_cta_group(d);
  take_sync(d), d.require({"shared::cta", "b32"});
  const Address slot = d.address();
  return [=, columns = d.in()](Warp& warp, Lanes lanes) {
    TensorMemory::of(warp.block)
        .allocate(warp, slot.of(warp, 0), uniform(warp, lanes, columns), sides);
  };
}

Action free(Decoder& d) {
  const int sides = take_cta_group(d);
  take_sync(d), d.require({"b32"});
  const Reg address = d.in(), columns = d.in();
  return [=](Warp& warp, Lanes lanes) {
    TensorMemory::of(warp.block)
        .free(warp, uniform(warp, lanes, address), uniform(warp, lanes, columns), sides);
  };
}

Action relinquish(Decoder& d) {
  take_sync(d), take_cta_group(d);
  return [](Warp& warp, Lanes) { TensorMemory::of(warp.block).forbid_allocations(); };
}

Action fence_before(Decoder&) {
  return [](Warp& warp, Lanes) { TensorOrder::of(warp).fence_before_barrier(warp); };
}

Action fence_after(Decoder&) {
  return [](Warp& warp, Lanes) { TensorOrder::of(warp).fence_after_barrier(warp); };
}

const Family kTensorMemory = {{"tcgen05.ld", load},
                              {"tcgen05.st", store},
                              {"tcgen05.wait::ld", wait<Use::kRead>},
                              {"tcgen05.wait::st", wait<Use::kWrite>},
                              {"tcgen05.alloc", allocate},
                              {"tcgen05.dealloc", free},
                              {"tcgen05.relinquish_alloc_permit", relinquish},
                              {"tcgen05.fence::before_thread_sync", fence_before},
                              {"tcgen05.fence::after_thread_sync", fence_after}};

}  // namespace

TensorMemory::Place::Place(u32 address) : lane(address >> kLaneShift), column(address & 0xffff) {}

void TensorMemory::allocate(Warp& warp, u32 slot, u32 columns, int sides) {
  if ((sides_ = sides) == 2) {
    if (request_) fail("bad allocation", "a pair's second allocation is not modelled");
    request_ = {warp.index, within_block(slot), columns, warp.now};
    const auto& other = of(peer_of(warp.block)).request_;
    if (other &&
        (other->warp != warp.index || other->slot != request_->slot || other->columns != columns)) {
      fail("bad allocation", "the peer allocates with another warp, slot or number of columns");
    }
  }
  const u32 address = place(warp, columns);
  std::memcpy(warp.shared(slot, 4, 4, Use::kWrite, Route::kDirect, warp.now), &address, 4);
}

// Where it lies differs from block to block, or from pair to pair.
u32 TensorMemory::place(const Warp& warp, u32 columns) {
  if (columns < 32 || !std::has_single_bit(columns) || columns > largest_allowed_) {
    fail("bad allocation", columns, " columns, where a power of two from 32 to ", largest_allowed_,
         " is due");
  }
  largest_allowed_ = columns;
  for (u32 tried = 0; tried < kColumns; tried += columns) {
    const u32 first = (tried + (warp.block.index / sides_ + 1) * columns) % kColumns;
    const auto after = allocations_.upper_bound(first);
    if (after != allocations_.begin() && std::prev(after)->first + std::prev(after)->second > first)
      continue;
    for (auto& lane : cells) std::fill_n(lane + first, columns, ~0u);
    allocations_[first] = columns;
    return first;
  }
  fail("deadlock", "no ", columns, " columns of tensor memory are free");
}

void TensorMemory::free(Warp& warp, u32 address, u32 columns, int sides) {
  const auto found = allocations_.find(address);
  if (found == allocations_.end() || found->second != columns || sides != sides_) {
    fail("bad allocation", "no ", columns, " columns are allocated at ", address,
         " for that cta_group");
  }
  allocations_.erase(found);
  // A pair's two frees need no order between them, but each has to follow all uses in both blocks.
  const Use use = sides == 2 ? Use::kAtomic : Use::kWrite;
  const Clock& known = TensorOrder::of(warp).known;
  remember(warp, Place(address), kLanes, columns, use, warp.now, known);
  if (sides == 1) return;
  TensorMemory& other = of(peer_of(warp.block));
  if (!other.request_ || !warp.clock.has_seen(other.request_->made)) {
    fail("bad allocation", "frees without knowing that the peer has allocated");
  }
  other.remember(warp, Place(address), kLanes, columns, use, warp.now, known);
}

void TensorMemory::check_finished() const {
  if (!allocations_.empty())
    fail("bad allocation", "the block ends without freeing its tensor memory");
}

void TensorMemory::record(Warp& warp, Place first, int lanes, int columns, Use use, Event end,
                          const Clock& known) {
  const auto holds = [&](const auto& each) {
    return u32(first.column) >= each.first &&
           u32(first.column + columns) <= each.first + each.second;
  };
  if (first.lane + lanes > kLanes || std::ranges::none_of(allocations_, holds)) {
    fail("out of bounds", lanes, " x ", columns, " cells at lane ", first.lane, " and column ",
         first.column, " of tensor memory are not allocated");
  }
  remember(warp, first, lanes, columns, use, end, known);
}

void TensorMemory::remember(Warp& warp, Place first, int lanes, int columns, Use use, Event end,
                            const Clock& known) {
  const Access access = {end, warp.line, u16(warp.index), use, Route::kDeferred};
  for (int lane = first.lane; lane < first.lane + lanes; lane += 16) {
    history_.record(lane / 16 * kColumns + first.column, columns, access, known);
  }
}

TensorOrder& TensorOrder::of(Warp& warp) {
  TensorOrder& order = warp.states.get<TensorOrder>();
  if (!warp.machine().schedule.strict_order) order.fence_after_barrier(warp);
  return order;
}

}  // namespace sim
