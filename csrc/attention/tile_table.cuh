// The tiles of a packed batch, for one head. sequence_sort.cuh lists them on the device.
#pragma once

#include "common/ptx.cuh"

namespace ext {

// In the backward's workspaces, a sequence's queries are padded to a multiple of this.
constexpr int kQueryPadding = 16;

struct TokenSpan {
  int first, length;
};

// The entries of one sequence follow each other.
struct alignas(16) TileEntry {
  TokenSpan queries, keys;
  int sequence;
  int first_in_workspace;  // among the backward's padded queries, or the rows of decoding's splits
  int splits;              // of its keys, in decoding
  int ordinal;             // of the entry, within its sequence
};

struct TileTable {
  TileEntry* entries;
  u32* count;

  EXT_DEVICE u32 size() const { return __ldg(count); }

  EXT_DEVICE TileEntry at(u32 index) const {
    const int4* words = reinterpret_cast<const int4*>(entries + index);
    const int4 low = __ldg(words), high = __ldg(words + 1);
    return {{low.x, low.y}, {low.z, low.w}, high.x, high.y, high.z, high.w};
  }
};

}  // namespace ext
