// The mods of a decoding tile, in which each row has a head and a position of its own.
#pragma once

#include "attention/apply_mods.cuh"

namespace ext::sm80 {

template <class Mod>
struct RowMod {
  typename Mod::Head head;
  typename Mod::Row row;

  template <class Args>
  EXT_DEVICE void start(const Args& args, int batch, int head_index, int q) {
    head = Mod::head(args, batch, head_index);
    row = Mod::row(args, head, q);
  }

  template <class Args>
  EXT_DEVICE float apply(const Args& args, float score, int q, int kv) const {
    const Position at = {q, kv, kv - q, float(kv - q)};
    return Mod::apply(args, head, row, Mod::column(args, head, kv), score, at);
  }
};

template <class Config>
struct DecodeRow {
  int q;
  RowMod<typename Config::ScoreMod> score_mod;
  RowMod<typename Config::MaskMod> mask_mod;

  EXT_DEVICE void start(const typename Config::ModArgs& args, int batch, int head, int position) {
    q = position;
    score_mod.start(args, batch, head, q);
    mask_mod.start(args, batch, head, q);
  }
};

}  // namespace ext::sm80
