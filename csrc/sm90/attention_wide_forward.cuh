// Attention's forward on Hopper for head dims above 256. wide_heads.cuh has the roles.
//
// Config::Work says what a tile's rows and keys are: wide_dense_work.cuh or wide_paged_work.cuh.
// The streamed buffers hold K and V, or in MLA, where V is K's first columns, two blocks of K.
//
//   tensor cores  | S = Q K(n) |               | O += P V(n), by both warpgroups |
//   the scorer    |            | mods, softmax |
//
// Pipeline  full: arrivals; who waits   empty: arrivals; who waits
//   q       its loaders; the scorer     the scorer, after a tile's last S; its loaders
//   k       its loaders; the scorer     the scorer, or in MLA both warpgroups; its loaders
//   v       its loaders; both           both; its loaders
#pragma once

#include "sm90/wide_dense_work.cuh"
#include "sm90/wide_paged_work.cuh"

namespace ext::sm90 {

template <class Config>
struct AttentionWideForward {
  using Element = typename Config::Element;
  using Work = typename Config::Work;
  using Params = typename Work::Params;
  using Content = typename Work::Content;
  using Slices = ColumnSlices<Config::kVDim, 2>;

  static constexpr int kKeys = Work::kKeys;
  static constexpr bool kValuesInKeys = Config::kValuesInKeys;
  static constexpr int kKeyStages = kValuesInKeys ? 2 : 1;

  struct alignas(16) RowFactors {
    RowPair before, after;  // for the sums so far, and for a tile's results
  };

  struct Shared {
    wide::CopiedTile<wide::kRows, Config::kQkDim> q;
    wide::CopiedTile<kKeys, Config::kQkDim> k[kKeyStages];
    Buffers<wide::CopiedTile<kKeys, Config::kVDim>, !kValuesInKeys> v;
    wide::Handoff<kKeys, RowFactors> handoff;
    wide::StepQueue<Content> steps;
    Pipeline<1> q_pipeline, v_pipeline;
    Pipeline<kKeyStages> k_pipeline;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& p) {
    using namespace wide;
    Shared& shared = dynamic_shared<Shared>();
    if (!Work::has_tile_for_cta(p)) return;
    if (threadIdx.x == 0) {
      shared.steps.init(), shared.handoff.init();
      shared.q_pipeline.init(kScorerWarps, kLoaderWarps);
      shared.k_pipeline.init(kValuesInKeys ? kConsumerWarps : kScorerWarps, kLoaderWarps);
      shared.v_pipeline.init(kConsumerWarps, kLoaderWarps);
    }
    __syncthreads();
    run_roles([&] { Work::schedule(p, shared.steps); }, [&] { load_queries(p, shared); },
              [&](u32 buffer) { load_keys(p, shared, buffer); }, [&] { score(p, shared); },
              [&] { follow_scorer(p, shared); });
  }

  static EXT_DEVICE void load_queries(const Params& p, Shared& shared) {
    shared.steps.follow([&](const Content& step, wide::Cursor at) {
      if (!at.is_first()) return;
      wide::fill(shared.q_pipeline, at.tile, [&] {
#pragma unroll 1
        for (int row = thread_index() % wide::kLoaderThreads / 8; row < wide::kRows;
             row += wide::kLoaderThreads / 8) {
          const auto [source, exists] = Work::query(p, step, row);
          shared.q.load_row(row, thread_index() % 8, source, exists);
        }
      });
    });
  }

  static EXT_DEVICE void load_keys(const Params& p, Shared& shared, u32 buffer) {
    shared.steps.follow([&](const Content& step, wide::Cursor at) {
      if (kValuesInKeys && at.step % 2 != buffer) return;
      const typename Work::Keys keys(p, step);  // looks pages up while the buffer is still in use
      if (kValuesInKeys || buffer == 0) {
        wide::fill(shared.k_pipeline, at.step,
                   [&] { keys.load(shared.k[at.step % kKeyStages], p.k); });
      } else if constexpr (!kValuesInKeys) {
        wide::fill(shared.v_pipeline, at.step, [&] { keys.load(shared.v[0], p.v); });
      }
    });
  }

  static EXT_DEVICE void score(const Params& p, Shared& shared) {
    Fragment<Slices::First::kColumns> acc = {};
    OnlineSoftmax<Element> softmax(p.log2_scale);
    typename Work::Rows rows;
    shared.steps.follow([&](const Content& step, wide::Cursor at) {
      if (at.is_first()) {
        softmax.reset();
        rows.start(p, step);
        shared.q_pipeline.wait_full(at.tile);
      }
      rows.fetch(p, step);
      Fragment<kKeys> scores;
      shared.k_pipeline.wait_full(at.step);
      wide::multiply_rows<Element>(scores, shared.q, shared.k[at.step % kKeyStages]);
      if (!kValuesInKeys) shared.k_pipeline.empty(at.step).arrive_as_warp();
      shared.q_pipeline.empty(at.tile).arrive_as_warp(at.is_last());

      rows.modify(p, step, at.flags, scores);
      RowFactors factors = {{1.f, 1.f}};
      if (__any_sync(kAllLanes, Config::kMaxScores || softmax.exceeds_threshold(scores)))
        factors.before = softmax.rescale(scores);
      softmax.to_exponents(scores);
      Operand<kKeys> probs;
      softmax.accept(softmax.exponentiate_into(probs, scores));
      rows.drop(p, step, probs);
      if (at.is_last()) factors.after = Work::store_totals(p, step, softmax.totals());
      shared.handoff.send(at.step, probs, factors);
      add_values<typename Slices::First>(p, shared, step, at, probs, factors, acc);
    });
  }

  static EXT_DEVICE void follow_scorer(const Params& p, Shared& shared) {
    Fragment<Slices::Second::kColumns> acc = {};
    shared.steps.follow([&](const Content& step, wide::Cursor at) {
      Operand<kKeys> probs;
      const RowFactors factors = shared.handoff.receive(at.step, probs);
      add_values<typename Slices::Second>(p, shared, step, at, probs, factors, acc);
    });
  }

  template <class Range>
  static EXT_DEVICE void add_values(const Params& p, Shared& shared, const Content& step,
                                    wide::Cursor at, Operand<kKeys>& probs, RowFactors factors,
                                    Fragment<Range::kColumns>& acc) {
    const bool started = !at.is_first();
    const bool rescales = factors.before.of[0] != 1.f || factors.before.of[1] != 1.f;
    if (__any_sync(kAllLanes, started && rescales)) acc.scale_rows(factors.before);
    if constexpr (kValuesInKeys) {  // the handoff shows that they have arrived
      wide::accumulate<Element, Range>(acc, probs, shared.k[at.step % kKeyStages], started);
      shared.k_pipeline.empty(at.step).arrive_as_warp();
    } else {
      shared.v_pipeline.wait_full(at.step);
      wide::accumulate<Element, Range>(acc, probs, shared.v[0], started);
      shared.v_pipeline.empty(at.step).arrive_as_warp();
    }
    if (at.is_last()) Work::template store<Range>(p, step, acc, factors.after);
  }
};

}  // namespace ext::sm90
