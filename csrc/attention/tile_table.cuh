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
  int ordinal;             // of the tile, within its sequence
};

template <class Entry>
struct EntryTable {
  Entry* entries;
  u32* count;

  EXT_DEVICE u32 size() const { return __ldg(count); }

  EXT_DEVICE Entry at(u32 index) const {
    int4 words[sizeof(Entry) / 16];
#pragma unroll
    for (int i = 0; i < sizeof(Entry) / 16; ++i)
      words[i] = __ldg(reinterpret_cast<const int4*>(entries + index) + i);
    Entry entry;
    memcpy(&entry, words, sizeof(entry));
    return entry;
  }
};

using TileTable = EntryTable<TileEntry>;

}  // namespace ext
