// From an address in any space to host memory, with every check on the way.
#include "core/machine.h"

namespace sim {
namespace {

void check_alignment(u64 address, u32 alignment) {
  if (address % alignment) fail("misaligned", address, " is no multiple of ", alignment);
}

void check_bounds(const char* space, u64 address, u64 size, u64 first, u64 end) {
  if (address < first || address + size > end) {
    fail("out of bounds", size, " bytes at ", space, " address ", address, " are outside ", first,
         " to ", end);
  }
}

}  // namespace

Block& Warp::owner_of(u32 shared_address) {
  const u32 rank = shared_address >> kRankShift;
  if (rank >= block.cluster.blocks.size()) {
    fail("out of bounds", "shared address ", shared_address, " is in no block of the cluster");
  }
  Block& owner = block.cluster.blocks[rank];
  if (!owner.running_warps) fail("race", "reaches into block ", owner.index, ", which has ended");
  return owner;
}

u8* Warp::shared(u32 address, u32 size, u32 alignment, Use use, Route route, Event end,
                 const Clock* known) {
  Block& owner = owner_of(address);
  address = within_block(address);
  check_alignment(address, alignment);
  check_bounds("shared", address, size, kFirstSharedAddress, owner.shared_memory.size());
  owner.history.record(address, size, {end, line, u16(index), use, route}, known ? *known : clock);
  return &owner.shared_memory[address];
}

u8* Warp::global(u64 address, u64 size, u32 alignment, Use use) {
  check_alignment(address, alignment);
  const std::vector<Region>& regions = machine().launch.regions;
  for (const Region& region : regions) {
    const bool inside = size <= region.size && address - region.address <= region.size - size;
    if (inside && (region.writable || use == Use::kRead)) return reinterpret_cast<u8*>(address);
  }
  const auto distance = [&](const Region& region) { return address - region.address; };
  const auto before = std::ranges::min_element(regions, {}, distance);
  if (before == regions.end()) fail("out of bounds", "the launch has no tensor");
  fail("out of bounds", use == Use::kRead ? "reads " : "writes ", size, " bytes at offset ",
       i64(distance(*before)), " of ", before->writable ? "an output" : "an input", " of ",
       before->size, " bytes");
}

u8* Warp::memory(Space space, u64 address, u32 size, Use use, int lane, const void* stored) {
  if (space == Space::kGeneric) {
    const Space named = Space(address >> 60);
    space = named >= Space::kShared && named <= Space::kParameter ? named : Space::kGlobal;
  }
  if (space == Space::kGlobal) return global(address, size, size, use);
  const u32 offset = address;
  if (space == Space::kShared) {
    const std::vector<u8>& bytes = block.shared_memory;
    const u32 own = offset - in_block(block.rank, 0);
    if (stored && u64(own) + size <= bytes.size() && !std::memcmp(&bytes[own], stored, size)) {
      use = Use::kRewrite;
    }
    return shared(offset, size, size, use, Route::kDirect, now);
  }
  check_alignment(offset, size);
  if (space == Space::kLocal) {
    const size_t each = local_memory.size() / 32;
    check_bounds("local", offset, size, 0, each);
    return &local_memory[lane * each + offset];
  }
  std::string& parameters = machine().launch.parameters;
  check_bounds("parameter", offset, size, 0, use == Use::kRead ? parameters.size() : 0);
  return reinterpret_cast<u8*>(&parameters[offset]);
}

}  // namespace sim
