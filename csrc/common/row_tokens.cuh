// Which token each row of an expert layer has, for kernels that gather them.
#pragma once

#include "common/ptx.cuh"

namespace ext {

struct RowTokens {
  const int* choice_of;  // each row's, which is token * top_k + rank
  u32 choices, top_k;

  // No choice, however bad, leads outside the tokens.
  EXT_DEVICE u32 at(u32 row) const { return min(choice_of[row], choices - 1) / top_k; }
};

}  // namespace ext
