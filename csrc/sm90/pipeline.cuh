// A pipeline of stages in shared memory, with a full and an empty mbarrier for each.
#pragma once

#include "sm90/ptx.cuh"

namespace ext::sm90 {

// Item n of a stream uses stage n % Stages.
template <int Stages>
class Pipeline {
 public:
  static EXT_DEVICE u32 stage(u32 n) { return n % Stages; }

  EXT_DEVICE void init(u32 readers, u32 writers = 1) {
    for (int i = 0; i < Stages; ++i) {
      full_[i].init(writers);
      empty_[i].init(readers);
    }
  }

  EXT_DEVICE Barrier& full(u32 n) { return full_[stage(n)]; }
  EXT_DEVICE Barrier& empty(u32 n) { return empty_[stage(n)]; }
  EXT_DEVICE void wait_full(u32 n) { full(n).wait(n / Stages & 1); }
  EXT_DEVICE void wait_empty(u32 n) { empty(n).wait(~(n / Stages) & 1); }

 private:
  Barrier full_[Stages], empty_[Stages];
};

}  // namespace ext::sm90
