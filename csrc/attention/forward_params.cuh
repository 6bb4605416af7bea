// What every tiled forward kernel takes. `Input` is a tensor map, or a RowInput for cp.async.
#pragma once

#include "attention/epilogue.cuh"

namespace ext {

template <class Config, class Input, class Blocks = typename Config::Blocks>
struct ForwardParams {
  Input q, k, v;
  AttentionOutput output;
  AttentionSizes sizes;
  Extras<Config> extras;
  typename Config::Scheduler scheduler;
  Blocks blocks;
  float log2_scale;  // applied after the score_mod
  typename Config::ModArgs mod_args;
  typename Config::Pages pages;
};

}  // namespace ext
