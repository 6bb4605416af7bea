// Loads, stores, atomics and addresses. Global memory is sequentially consistent here.
#include "core/decoder.h"

namespace sim {
namespace {

void take_ordering(Decoder& d) {
  d.take_any({"weak", "volatile", "relaxed", "release", "acquire", "acq_rel"});
  d.take_any({"cta", "cluster", "gpu", "sys"});
}

void take_cache_hints(Decoder& d) {
  d.take_any({"ca", "cg", "cs", "wb"});
  d.take_any({"L1::no_allocate", "L1::evict_first", "L1::evict_last"});
  d.take_any({"L2::64B", "L2::128B", "L2::256B"});
}

// An acquiring load that finds what it found last time is a spin: it waits for a change.
struct Spin : FamilyState {
  int line = 0;
  u64 address, value;

  bool repeats(int new_line, u64 new_address, u64 new_value) {
    if (line == new_line && address == new_address && value == new_value) return true;
    line = new_line, address = new_address, value = new_value;
    return false;
  }
};

Action ld(Decoder& d) {
  const bool acquires = d.take("acquire");
  take_ordering(d), take_cache_hints(d), d.take("nc");
  const Space space = d.space();
  const int count = d.vector_size();
  const Type type = d.type();
  const std::vector<Reg> outs = d.outs(count);
  const Address address = d.address();
  return [=, size = type.bytes()](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      const u64 at = address.of(warp, lane);
      const u8* source = warp.memory(space, at, count * size, Use::kRead, lane);
      for (int i = 0; i < count; ++i) {
        u64 value = 0;
        std::memcpy(&value, source + i * size, size);
        if (acquires && lanes == 1u << lane &&
            warp.states.get<Spin>().repeats(warp.line, at, value)) {
          return warp.wait_for("a word of memory to change from", value);
        }
        warp[outs[i]][lane] = type.extend(value);
      }
    });
  };
}

Action st(Decoder& d) {
  take_ordering(d), take_cache_hints(d);
  const Space space = d.space();
  const int count = d.vector_size(), size = d.type().bytes();
  const Address address = d.address();
  const std::vector<Reg> values = d.ins(count);
  return [=](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      u8 bytes[32];
      for (int i = 0; i < count; ++i) std::memcpy(bytes + i * size, &warp[values[i]][lane], size);
      const u64 at = address.of(warp, lane);
      std::memcpy(warp.memory(space, at, count * size, Use::kWrite, lane, bytes), bytes,
                  count * size);
    });
  };
}

u64 combine(std::string_view operation, const Type& type, u64 old, u64 b, u64 c, bool flushes) {
  if (type.is_float()) {
    const auto flush = [&](float x) { return flushes ? flush_subnormal(x) : x; };
    return bits_of(flush(flush(as_float(old)) + flush(as_float(b))));
  }
  const i64 x = type.extend(old), y = type.extend(b);
  const bool less = type.is_signed() ? x < y : u64(x) < u64(y);
  if (operation == "add") return old + b;
  if (operation == "inc") return less ? old + 1 : 0;
  if (operation == "min") return less ? old : b;
  if (operation == "max") return less ? b : old;
  if (operation == "and") return old & b;
  if (operation == "or") return old | b;
  return operation == "exch" ? b : x == y ? c : old;
}

template <bool Returns>
Action atomic(Decoder& d) {
  take_ordering(d);
  const Space space = d.space();
  const auto operation = d.take_one({"add", "inc", "min", "max", "and", "or", "exch", "cas"});
  const int count = d.vector_size();
  const Type type = d.type({"b32", "b64", "u32", "u64", "s32", "s64", "f32"});
  d.check(!type.is_float() || operation == "add", "floats are only added");
  const std::vector<Reg> outs = Returns ? d.outs(count) : std::vector<Reg>(count, kSink);
  const Address address = d.address();
  const std::vector<Reg> values = d.ins(count);
  const Reg swap = operation == "cas" ? d.in() : kSink;
  return [=, size = type.bytes()](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      u8* target = warp.memory(space, address.of(warp, lane), count * size, Use::kAtomic, lane);
      for (int i = 0; i < count; ++i, target += size) {
        u64 old = 0;
        std::memcpy(&old, target, size);
        const u64 result = combine(operation, type, old, warp[values[i]][lane], warp[swap][lane],
                                   space != Space::kShared);
        std::memcpy(target, &result, size);
        warp[outs[i]][lane] = old;
      }
    });
  };
}

Action cvta(Decoder& d) {
  const bool from_generic = d.take("to");
  const u64 base = window(d.space());
  d.type({"u64"});
  const Reg out = d.out();
  return each_lane(out, [=](u64 a) { return from_generic ? a - base : a + base; }, d.in());
}

// A prefetch never faults.
Action prefetch(Decoder& d) {
  d.space(), d.take_one({"L1", "L2", "tensormap"}), d.address();
  return do_nothing();
}

Action fence(Decoder& d) {
  d.take_any({"sc", "acq_rel"}), d.take_one({"cta", "cluster", "gpu", "gl", "sys"});
  return do_nothing();
}

const Family kLoadStore = {{"ld", ld},
                           {"st", st},
                           {"atom", atomic<true>},
                           {"red", atomic<false>},
                           {"cvta", cvta},
                           {"prefetch", prefetch},
                           {"fence", fence},
                           {"membar", fence}};

}  // namespace
}  // namespace sim
