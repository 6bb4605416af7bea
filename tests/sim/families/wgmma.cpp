// Hopper's warpgroup products. Each warp computes its 16 rows at once. For the checks, its operands
// are being read, and its results written, until the wait: so every moment of completion is
// covered.
#include <cstdio>

#include "core/groups.h"
#include "families/product.h"
#include "families/shared_matrix.h"

namespace sim {
namespace {

struct ProductGroups : Groups {
  void check_finished() const override { refuse_unawaited("busy register"); }

  // Which registers ptxas will reuse is not known here, so every group has to start with a fence.
  bool is_fenced = false;
};

SharedMatrix described(u64 bits) {
  if (bits & ~0xc0003fff3fff3fff) {
    fail("bad descriptor", "it has a reserved bit, or a base offset, which is not modelled");
  }
  const auto field = SharedMatrix::field;
  return {field(bits, 0), field(bits, 16), field(bits, 32), bits >> 62 ? 256u >> (bits >> 62) : 0};
}

// Calls put(row, k, value) for `count` rows of M or N, numbered from zero.
template <class Put>
void read_operand(Warp& warp, Reg descriptor, bool transposed, int first, int count,
                  const Type& type, const float* values, Event end, Put put) {
  const SharedMatrix layout = described(uniform(warp, kAllLanes, descriptor, 64));
  const auto piece = [&](u32 address) {
    return warp.shared(in_block(warp.block.rank, address), 16, 16, Use::kRead, Route::kAsyncProxy,
                       end);
  };
  for (int i = 0; i < 2 * count; ++i) {
    if (transposed) {
      const int k = i % 16, row = i / 16 * 8;
      const u16* data = reinterpret_cast<const u16*>(piece(layout.across_k(k, 2 * (first + row))));
      for (int j = 0; j < 8; ++j) put(row + j, k, values[data[j]]);
    } else if (const u8* data = piece(layout.along_k(first + i / 2, i % 2 * 16)); type.bits == 8) {
      for (int j = 0; j < 16; ++j) put(i / 2, i % 2 * 16 + j, values[data[j]]);
    } else {
      const u16* halves = reinterpret_cast<const u16*>(data);
      for (int j = 0; j < 8; ++j) put(i / 2, i % 2 * 8 + j, values[halves[j]]);
    }
  }
}

void claim(Warp& warp, const std::vector<Reg>& registers, Event end, bool as_results) {
  for (const Reg reg : registers) {
    RegisterState& state = warp.register_states[reg];
    // Products may follow each other into one accumulator, or share an A operand.
    if (state.is_result != as_results && !warp.clock.has_seen(state.busy_until)) {
      fail("busy register", "uses a register of <line ", state.line, ">, before waiting for that");
    }
    if (state.written_after == warp.register_fences) {
      fail("missing wgmma fence", "no wgmma.fence follows the last write to one of its registers");
    }
    state = {end, warp.line, as_results};
  }
}

void take_sync(Decoder& d) {
  d.require({"sync", "aligned"});
  d.instruction.aligned = true;
}

Action mma_async(Decoder& d) {
  take_sync(d);
  int columns = 0, depth = 0;
  std::sscanf(d.take_starting_with('m').c_str(), "m64n%dk%d", &columns, &depth);
  const Product::Types types(d);
  d.check(columns && columns % 8 == 0 && columns <= 256 && depth == types.depth(), "a bad shape");
  const std::vector<Reg> sums = d.unchecked(columns / 2);
  const std::vector<Reg> a = d.next_kind() == 'v' ? d.unchecked(4) : d.ins(1);
  const Reg b = d.in(), accumulates = d.in();
  const bool a_is_shared = a.size() == 1, has_layouts = types.a.bits == 16;
  if (types.sums.is_float()) d.check(d.constant() == 1 && d.constant() == 1, "it negates");
  const bool transposes_a = has_layouts && a_is_shared && d.constant();
  const bool transposes_b = has_layouts && d.constant();
  return [=](Warp& warp, Lanes lanes) {
    ProductGroups& groups = warp.states.get<ProductGroups>();
    if (!groups.is_fenced) fail("missing wgmma fence", "its group does not start with one");
    const Event end = groups.join(warp, lanes);
    Product product(types, columns);
    if (a_is_shared) {
      read_operand(warp, a[0], transposes_a, warp.index % 4 * 16, 16, types.a, types.a_values, end,
                   [&](int row, int k, float value) { product.a[row][k] = value; });
    } else {
      claim(warp, a, end, false);
      product.load_a(warp, a);
    }
    read_operand(warp, b, transposes_b, 0, columns, types.b, types.b_values, end,
                 [&](int column, int k, float value) { product.b[k][column] = value; });
    claim(warp, sums, end, true);
    const Reg* previous = uniform(warp, lanes, accumulates, 1) ? sums.data() : nullptr;
    if (types.a.is_float() && types.a.bits == 8) {
      product.finish_truncating(warp, sums, previous);
    } else {
      product.finish(warp, sums, previous);
    }
  };
}

Action fence(Decoder& d) {
  take_sync(d);
  return [](Warp& warp, Lanes) {
    ++warp.register_fences;
    warp.states.get<ProductGroups>().is_fenced = true;
  };
}

Action commit(Decoder& d) {
  take_sync(d);
  return [](Warp& warp, Lanes lanes) {
    ProductGroups& groups = warp.states.get<ProductGroups>();
    groups.commit(lanes);
    groups.is_fenced = false;
  };
}

Action wait(Decoder& d) {
  take_sync(d);
  return [left = d.constant()](Warp& warp, Lanes lanes) {
    warp.states.get<ProductGroups>().wait(warp, lanes, left);
  };
}

const Family kWgmma = {{"wgmma.mma_async", mma_async},
                       {"wgmma.fence", fence},
                       {"wgmma.commit_group", commit},
                       {"wgmma.wait_group", wait}};

}  // namespace
}  // namespace sim
