// What Hopper's kernels for head dims above 256 are built from.
//
// 64 rows of 512 fp32 sums are half of the register file. So a tile has 64 rows, and two warpgroups
// keep half of its columns each. The first also finds the scores, and hands its weights over.
// cp.async loads everything, since it can gather rows and put zeros in place of any of them.
//
// Roles
//   scheduler  warp 0         claims tiles, and publishes their steps
//   loaders    warps 2 to 7   three pairs, each with one buffer: the resident one, and two streamed
//   scorer     warpgroup 2    the scores, and the first half of the columns
//   partner    warpgroup 3    the second half
// A pair of loaders awaits its own copies and fences them for wgmma, while the others' are in flight.
#pragma once

#include "attention/block_iterator.cuh"
#include "attention/column_slices.cuh"
#include "sm80/tile.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tile.cuh"

namespace ext::sm90::wide {

constexpr int kRows = 64;
constexpr int kLoaderWarps = 2, kLoaderThreads = 32 * kLoaderWarps;
constexpr int kScorerWarps = 4, kConsumerWarps = 8;

// A consumer thread's first row within the tile.
EXT_DEVICE int first_row() { return thread_index() / 32 % 4 * 16 + Fragment<16>::first_row(); }

// load_streamed takes the number of its buffer.
template <class Schedule, class LoadResident, class LoadStreamed, class Score, class Partner>
EXT_DEVICE void run_roles(Schedule schedule, LoadResident load_resident, LoadStreamed load_streamed,
                          Score score, Partner partner) {
  const int warp = warp_index();
  if (warp < 8) {
    setmaxnreg_dec<56>();
    if (warp == 0) schedule();
    if (warp / kLoaderWarps == 1) load_resident();
    if (warp >= 4) load_streamed(warp / kLoaderWarps % 2);
  } else if (warp < 12) {
    setmaxnreg_inc<224>();
    score();
  } else {
    setmaxnreg_inc<176>();
    partner();
  }
}

struct QueryRow {
  const u16* source;
  bool exists;
};

// Where a role is in the stream of steps.
struct Cursor {
  u32 step, tile;  // how many came before
  u32 flags;

  EXT_DEVICE bool is_first() const { return flags & Step::kFirst; }
  EXT_DEVICE bool is_last() const { return flags & Step::kLast; }
};

// The scheduler writes it, and every other role reads all of it.
template <class Content>
class StepQueue {
 public:
  EXT_DEVICE void init() { pipeline_.init(3 * kLoaderWarps + kConsumerWarps); }

  // Run by one whole warp, which fills the step's content.
  template <class Fill>
  EXT_DEVICE void publish(u32 n, u32 flags, Fill fill) {
    pipeline_.wait_empty(n);
    if (elect_one()) flags_[n % kSteps] = flags;
    if (!(flags & Step::kEnd)) fill(contents_[n % kSteps]);
    pipeline_.full(n).arrive_as_warp();
  }

  // Calls visit(content, cursor) for each step.
  template <class Visit>
  EXT_DEVICE void follow(Visit visit) {
    for (Cursor at = {};; at.tile += at.is_last(), ++at.step) {
      pipeline_.wait_full(at.step);
      at.flags = __shfl_sync(kAllLanes, flags_[at.step % kSteps], 0);
      if (at.flags & Step::kEnd) return;
      visit(contents_[at.step % kSteps], at);
      pipeline_.empty(at.step).arrive_as_warp();
    }
  }

 private:
  static constexpr int kSteps = 4;

  Content contents_[kSteps];
  u32 flags_[kSteps];
  Pipeline<kSteps> pipeline_;
};

// Fills item n of a pipeline with the cp.async that `copy` starts. Run by a pair of loaders.
template <int Stages, class Copy>
EXT_DEVICE void fill(Pipeline<Stages>& pipeline, u32 n, Copy copy) {
  pipeline.wait_empty(n);
  copy();
  sm80::commit_copies();
  sm80::await_copies<0>();
  fence_async_proxy();
  pipeline.full(n).arrive_as_warp();
}

// cp.async writes it, and wgmma reads it. Both generations' tiles have one layout.
template <int Rows, int Dim>
struct alignas(1024) CopiedTile : sm80::Tile<Rows, Dim> {
  using Layout = sm90::Tile<Rows, Dim>;

  EXT_DEVICE u32 descriptor() const {
    return Layout::descriptor(reinterpret_cast<const Layout*>(this), 0);
  }
};

// result = a x b^T. It returns once that is complete.
template <class Element, int Columns, int Dim>
EXT_DEVICE void multiply_rows(Fragment<Columns>& result, const CopiedTile<kRows, Dim>& a,
                              const CopiedTile<Columns, Dim>& b) {
  const u32 left = a.descriptor(), right = b.descriptor();
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < Dim; k += 16) {
    Wgmma<Columns>::template issue<Element, false>(result.values,
                                                   left + Tile<kRows, Dim>::offset(0, k),
                                                   right + Tile<Columns, Dim>::offset(0, k), k > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  fence_operand(result.values);
}

// acc = weights x a range of b's columns + (started ? acc : 0). It returns once that is complete.
// An MMA takes up to 128 columns: ptxas holds each to the registers that a thread starts with.
template <class Element, class Range, int K, int Dim>
EXT_DEVICE void accumulate(Fragment<Range::kColumns>& acc, Operand<K>& weights,
                           const CopiedTile<K, Dim>& b, bool started) {
  const u32 right = b.descriptor();
  const auto issue = [&](auto part, int k) {
    using Part = decltype(part);
    auto& sums = reinterpret_cast<float (&)[Part::kColumns / 2]>(acc.values[Part::kFirst / 2]);
    Wgmma<Part::kColumns>::template issue<Element, true>(
        sums, weights.words[k / 16], right + Tile<K, Dim>::offset(k, Range::kFirst + Part::kFirst),
        started || k > 0);
  };
  fence_operand(weights.words);
  fence_operand(acc.values);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < K; k += 16) {
    issue(ColumnRange<0, (Range::kDim < 128 ? Range::kDim : 128)>(), k);
    if constexpr (Range::kDim > 128) issue(ColumnRange<128, Range::kDim - 128>(), k);
  }
  wgmma_commit();
  wgmma_wait<0>();
  fence_operand(acc.values);
}

// Takes a step's weights from the scorer to its partner, whose threads hold them alike.
// `Extra` is alike in the four threads that share rows.
template <int Columns, class Extra = bool>
class Handoff {
 public:
  EXT_DEVICE void init() { pipeline_.init(kScorerWarps, kScorerWarps); }

  EXT_DEVICE void send(u32 n, const Operand<Columns>& weights, Extra extra = {}) {
    const u32 thread = thread_index() % 128;
    pipeline_.wait_empty(n);
#pragma unroll
    for (int i = 0; i < Columns / 16; ++i) {
      const u32(&words)[4] = weights.words[i];
      words_[i][thread] = {words[0], words[1], words[2], words[3]};
    }
    if (thread % 4 == 0) extras_[thread / 4] = extra;
    pipeline_.full(n).arrive_as_warp();
  }

  EXT_DEVICE Extra receive(u32 n, Operand<Columns>& weights) {
    const u32 thread = thread_index() % 128;
    pipeline_.wait_full(n);
#pragma unroll
    for (int i = 0; i < Columns / 16; ++i) {
      const uint4 vector = words_[i][thread];
      u32(&words)[4] = weights.words[i];
      words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
    }
    const Extra extra = extras_[thread / 4];
    pipeline_.empty(n).arrive_as_warp();
    return extra;
  }

 private:
  uint4 words_[Columns / 16][128];
  Extra extras_[32];
  Pipeline<1> pipeline_;
};

}  // namespace ext::sm90::wide
