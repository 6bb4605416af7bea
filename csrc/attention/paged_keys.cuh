// What the split-KV kernels of a paged cache share: their parameters, and the keys of a SplitTile.
#pragma once

#include "attention/page_table.cuh"
#include "attention/split_tile.cuh"
#include "sm80/decode_rows.cuh"

namespace ext {

template <class Config>
struct PagedSplitParams {
  RowInput q, k, v;
  SplitResults<Config> results;
  SplitTable table;
  u32* counter;
  typename Config::Pages pages;
  const typename Config::Index* indices;  // with kTopK: [tokens, top_k]
  i64 index_strides[2];
  int top_k;
  float log2_scale;
  typename Config::ModArgs mod_args;
};

// A tile's keys, as places in a list: its sequence's keys, or its token's indices.
template <class Config>
struct KeyList {
  using Params = PagedSplitParams<Config>;

  Sequence<Config> sequence;
  int batch, token, begin, end, last_position;
  int first_place, end_place;  // of the tile's split, which may be empty

  EXT_DEVICE KeyList(const Params& p, const SplitTile<Config>& tile)
      : sequence(p.results.extras.sequence(p.results.sizes, 0)),
        batch(tile.entry.sequence),
        token(tile.token(0)),
        last_position(tile.position(Config::kTileRows - 1)) {
    sequence.length = tile.entry.keys.length;
    begin = sequence.begin_for(tile.position(0)), end = sequence.end_for(last_position);
    const u32 places = Config::kTopK && end > 0 ? p.top_k : max(end, 0);
    const auto place_of = [&](u32 block) {
      const u32 first = Config::kTopK ? 0 : u32(begin) / Config::kBlockKeys;
      return int(min(u64(first + block) * Config::kBlockKeys, u64(places)));
    };
    const SplitEntry& entry = tile.entry;
    first_place = place_of(entry.first_block);
    end_place = entry.split + 1 < entry.splits ? place_of(entry.end_block) : places;
  }

  // Negative for none.
  EXT_DEVICE int key_at(const Params& p, int place) const {
    if constexpr (!Config::kTopK) return place;
    if (place >= p.top_k) return -1;
    const i64 key = read(p.indices + token * p.index_strides[0] + place * p.index_strides[1]);
    const bool is_before_end = key < end;
    return is_before_end && key >= 0 ? key : -1;
  }

  EXT_DEVICE auto look_up(const Params& p, int place) const {
    return p.pages.look_up(batch, key_at(p, place), begin, end);
  }

  // Applies the mods, and masks what a row does not see. key_of(place) is as `key_at`.
  template <int Keys, class KeyOf>
  EXT_DEVICE void modify(const Params& p, const sm80::DecodeRow<Config> (&rows)[2], int place,
                         KeyOf key_of, Fragment<Keys>& scores) const {
    using Scores = Fragment<Keys>;
    const bool is_cut = Config::kTopK || place + Keys > sequence.end_for(rows[0].q) ||
                        place < sequence.begin_for(last_position);
    if (!Config::ScoreMod::kActive && !Config::MaskMod::kActive && !is_cut) return;
    scores.for_each([&](float& score, int r, int i) {
      const int q = rows[r].q;
      const int key = key_of(place + Scores::first_column() + Scores::column_offset(i));
      const int kv = max(key, 0);
      score = rows[r].score_mod.apply(p.mod_args, score, q, kv);
      score = rows[r].mask_mod.apply(p.mod_args, score, q, kv);
      if (key < sequence.begin_for(q) || key >= sequence.end_for(q)) score = -infinity();
    });
  }
};

}  // namespace ext
