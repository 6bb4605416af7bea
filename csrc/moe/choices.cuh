// The router's choices, and where a stable sort by expert puts them.
#pragma once

#include "common/ptx.cuh"

namespace ext::moe {

// Choice i is number i % top_k of token i / top_k.
template <class Value>
struct ByChoice {
  const Value* data;
  i64 token_stride, rank_stride;
  u32 top_k;

  EXT_DEVICE Value at(u32 choice) const {
    return data[choice / top_k * token_stride + choice % top_k * rank_stride];
  }
};

template <class Id>
struct Choices {
  ByChoice<Id> ids;
  int count, experts;

  // An id that names no expert sorts last, beyond the GEMMs' groups.
  EXT_DEVICE int key(u32 choice) const {
    const i64 id = ids.at(choice);
    return id < 0 || id >= experts ? experts : id;
  }
};

struct Routes {
  int* offs;       // [experts]: the end of each one's rows
  int* row_of;     // [choices]; -1 where there is no expert
  int* choice_of;  // [rows]

  EXT_DEVICE void link(int choice, int row, bool has_expert) const {
    row_of[choice] = has_expert ? row : -1;
    choice_of[row] = choice;
  }
};

}  // namespace ext::moe
