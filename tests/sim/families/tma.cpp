// Bulk copies between global and shared memory, with a tensor map or without.
#include "core/decoder.h"
#include "core/groups.h"
#include "core/rule.h"
#include "core/tensor_map.h"
#include "families/mbarrier.h"

namespace sim {
namespace {

Rule kNibbleBytes{"TMA: the bytes that its barrier counts for 16 padded nibbles", 8, 16};
Rule kNibblePlace{"TMA: where 16 nibbles start in their 16 bytes", 0, 8};

struct BulkGroups : Groups {
  void check_finished() const override { refuse_unawaited("unfinished read"); }
};

// A copy's shared memory is contiguous, and this is the place of up to 16 bytes within it.
struct Piece {
  u32 offset;
  u8* global;
  u32 bytes;  // that lie inside the tensor; the rest are read as zero, and not written
};

struct Transfer {
  std::vector<Piece> pieces;
  u32 alignment = 16, swizzle_bytes = 0;
  bool pads_nibbles = false;

  u32 size() const { return 16 * pieces.size(); }
  u32 place(u32 start, const Piece& piece) const {
    return swizzled(start + piece.offset, swizzle_bytes) - start;
  }
};

Transfer linear_transfer(Warp& warp, u64 address, u32 size, Use use) {
  if (size % 16) fail("misaligned", "the size, ", size, ", is no multiple of 16");
  u8* data = warp.global(address, size, 16, use);
  Transfer transfer;
  for (u32 offset = 0; offset < size; offset += 16) {
    transfer.pieces.push_back({offset, data + offset, 16});
  }
  return transfer;
}

TensorMap read_map(Warp& warp, const Address& address, int lane) {
  TensorMap map;
  const u64 at = address.of(warp, lane);
  std::memcpy(&map, warp.memory(Space::kGeneric, at, 64, Use::kRead, lane), 64);
  std::memcpy(reinterpret_cast<u8*>(&map) + 64,
              warp.memory(Space::kGeneric, at + 64, 64, Use::kRead, lane), sizeof(map) - 64);
  if (map.signature != TensorMap::kSignature) fail("bad tensor map", "that is no tensor map");
  if (map.rank != address.coordinates.size()) fail("bad tensor map", "its rank is ", map.rank);
  return map;
}

Transfer tensor_transfer(Warp& warp, const Address& address, int lane, Use use) {
  const TensorMap map = read_map(warp, address, lane);
  const u32 row_bytes = map.box[0] * map.element_bytes;
  if (map.swizzle_bytes && row_bytes != map.swizzle_bytes) {
    fail("unknown instruction", "rows narrower than their swizzle are not modelled");
  }
  i64 start[5], rows = 1;
  for (u32 dim = 0; dim < map.rank; ++dim) {
    start[dim] = i32(warp[address.coordinates[dim]][lane]);
    if (start[dim] < 0 && use != Use::kRead) fail("out of bounds", "a negative coordinate");
    if (dim) rows *= map.box[dim];
  }
  const i64 first = start[0] * map.element_bytes, end = (map.last[0] + 1ll) * map.element_bytes;
  if (first % 16) fail("misaligned", "the box starts at byte ", first, " of its rows");
  if (map.pads_nibbles && (first % 128 || use != Use::kRead)) {
    fail("bad tensor map", "padded nibbles are only loaded, and from multiples of 128");
  }
  Transfer transfer = {{}, 128, map.swizzle_bytes, bool(map.pads_nibbles)};
  for (i64 row = 0; row < rows; ++row) {
    u64 row_address = map.address;
    bool inside = true;
    for (u32 dim = 1, rest = row; dim < map.rank; rest /= map.box[dim++]) {
      const i64 index = start[dim] + rest % map.box[dim];
      inside &= index >= 0 && index <= map.last[dim];
      row_address += index * map.byte_strides[dim];
    }
    for (i64 at = first; at < first + row_bytes; at += 16) {
      const u32 bytes =
          inside && at >= 0 ? std::clamp<i64>(end - at, 0, 16) >> map.pads_nibbles : 0;
      u8* data =
          bytes ? warp.global(row_address + (at >> map.pads_nibbles), bytes, 8, use) : nullptr;
      transfer.pieces.push_back({transfer.size(), data, bytes});
    }
  }
  // On an H100, such a load faults if the map's own address is not mapped.
  const auto is_empty = [](const Piece& piece) { return piece.bytes == 0; };
  if (use == Use::kRead && std::ranges::all_of(transfer.pieces, is_empty))
    warp.global(map.address, 1, 1, use);
  return transfer;
}

// The global side of a copy. Without a tensor map, its size follows the addresses.
struct GlobalSide {
  Address address;
  Reg size = kNoRegister;

  Transfer transfer(Warp& warp, int lane, Use use) const {
    if (size == kNoRegister) return tensor_transfer(warp, address, lane, use);
    return linear_transfer(warp, address.of(warp, lane), warp[size][lane], use);
  }
};

void load_into(Warp& warp, u32 target, u32 barrier_address, const Transfer& transfer) {
  Mbarrier& barrier = Mbarrier::at(warp, barrier_address);
  const Event end = barrier.phase_end();
  u8* shared = warp.shared(target, transfer.size(), transfer.alignment, Use::kWrite,
                           Route::kAsyncProxy, end);
  auto task = warp.machine().defer(warp, [=, &barrier] {
    for (const Piece& piece : transfer.pieces) {
      u8* place = shared + transfer.place(target, piece);
      std::fill_n(place, 16, 0);
      if (transfer.pads_nibbles) std::fill_n(place + 8, 8, kPoison), place += kNibblePlace;
      std::copy_n(piece.global, piece.bytes, place);
    }
    barrier.complete_bytes(end,
                           transfer.pieces.size() * (transfer.pads_nibbles ? kNibbleBytes : 16));
  });
  warp.owner_of(target).states.get<IncomingCopies>().add(std::move(task), warp.line);
}

Action load(Decoder& d, int rank) {
  d.require({"global"});
  const bool multicasts = d.take("multicast::cluster"), has_policy = d.take("L2::cache_hint");
  const bool is_paired = rank && !multicasts && d.take("cta_group::2");
  const Address target = d.address();
  const GlobalSide source = {d.address(rank), rank ? kNoRegister : d.in()};
  const Address barrier = d.address();
  const Reg receivers = multicasts ? d.in() : kNoRegister;
  if (has_policy) d.in();
  return [=](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      const Transfer transfer = source.transfer(warp, lane, Use::kRead);
      for (const Piece& piece : transfer.pieces) warp.machine().counts.loaded_bytes += piece.bytes;
      const u32 to = target.of(warp, lane), done = barrier.of(warp, lane);
      if ((to ^ done) >> (kRankShift + is_paired)) {
        fail("barrier misuse", "the mbarrier is not in the block, or the pair, that gets the copy");
      }
      if (!multicasts) return load_into(warp, to, done, transfer);
      for_lanes(u16(warp[receivers][lane]), [&](int rank) {
        load_into(warp, in_block(rank, to), in_block(rank, done), transfer);
      });
    });
  };
}

void write_piece(const Piece& piece, const u8* data, bool adds) {
  if (!adds) return void(std::copy_n(data, piece.bytes, piece.global));
  for (int i = 0; i < 4; ++i) {
    reinterpret_cast<float*>(piece.global)[i] += reinterpret_cast<const float*>(data)[i];
  }
}

Action store(Decoder& d, int rank, bool adds) {
  d.require({"global", "bulk_group"});
  GlobalSide target = {d.address(rank)};
  const Address source = d.address();
  if (!rank) target.size = d.in();
  return [=](Warp& warp, Lanes lanes) {
    BulkGroups& groups = warp.states.get<BulkGroups>();
    for_lanes(lanes, [&](int lane) {
      const Transfer transfer = target.transfer(warp, lane, Use::kWrite);
      const u32 from = source.of(warp, lane);
      const u8* shared = warp.shared(from, transfer.size(), transfer.alignment, Use::kRead,
                                     Route::kAsyncProxy, groups.join(warp, lanes));
      // Reading the source and writing the target can be awaited apart.
      const auto in_flight = std::make_shared<std::vector<u8>>();
      const auto reading = warp.machine().defer(
          warp, [=, size = transfer.size()] { in_flight->assign(shared, shared + size); });
      const auto write = [=] {
        reading->finish();
        for (const Piece& piece : transfer.pieces) {
          write_piece(piece, in_flight->data() + transfer.place(from, piece), adds);
        }
      };
      groups.add(reading);
      groups.add(warp.machine().defer(warp, write), /*late=*/true);
    });
  };
}

int take_rank(Decoder& d) {
  if (!d.take("tensor")) return 0;
  d.take("tile");
  return d.take_one({"1d", "2d", "3d", "4d", "5d"})[0] - '0';
}

Action copy(Decoder& d) {
  const int rank = take_rank(d);
  d.take_one({"shared::cta", "shared::cluster"});
  return d.take("mbarrier::complete_tx::bytes") ? load(d, rank) : store(d, rank, false);
}

Action reduce(Decoder& d) {
  d.require({"shared::cta", "add", "f32"});
  return store(d, 0, true);
}

Action prefetch(Decoder& d) {
  const int rank = take_rank(d);
  d.require({"L2", "global"});
  const bool has_policy = d.take("L2::cache_hint");
  const GlobalSide source = {d.address(rank), rank ? kNoRegister : d.in()};
  if (has_policy) d.in();
  return [=](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) { source.transfer(warp, lane, Use::kRead); });
  };
}

Action commit(Decoder&) {
  return [](Warp& warp, Lanes lanes) { warp.states.get<BulkGroups>().commit(lanes); };
}

Action wait(Decoder& d) {
  const bool for_writes = !d.take("read");
  return [=, left = d.constant()](Warp& warp, Lanes lanes) {
    warp.states.get<BulkGroups>().wait(warp, lanes, left, for_writes);
  };
}

Action proxy_fence(Decoder& d) {
  if (d.take("global")) return do_nothing();
  d.take_any({"shared::cta", "shared::cluster"});
  return [](Warp& warp, Lanes) {
    warp.clock.fence();
    warp.tick();
  };
}

const Family kTma = {{"cp.async.bulk", copy},
                     {"cp.reduce.async.bulk", reduce},
                     {"cp.async.bulk.prefetch", prefetch},
                     {"cp.async.bulk.commit_group", commit},
                     {"cp.async.bulk.wait_group", wait},
                     {"fence.proxy.async", proxy_fence}};

}  // namespace
}  // namespace sim
