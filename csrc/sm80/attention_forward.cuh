// Attention's forward pass with mma.sync, for any GPU without a kernel of its own.
//
// A CTA takes one tile. Its warps hold kFragments x 16 queries each, and all of them load and
// iterate over the blocks. Two CTAs share an SM, and hide each other's waits. With wide values,
// kSlices warps have the same queries: each finds all their scores, and sums some of the columns.
//
//   barrier: K(n) is here, V is free   | load V(n), stage the mods' columns, S = Q K(n)
//   barrier: V(n) is here, K is free   | load K(n + 1), mods, softmax, O += P V(n)
//
// The rows of an FP8 cache arrive in a buffer of their own, and are widened ahead of their barrier.
#pragma once

#include "attention/apply_mods.cuh"
#include "attention/column_slices.cuh"
#include "attention/forward_params.cuh"
#include "sm80/paged_tile.cuh"

namespace ext::sm80 {

template <class Config>
struct AttentionForward {
  using Element = typename Config::Element;
  using ScoreMod = typename Config::ScoreMod;
  using MaskMod = typename Config::MaskMod;

  static constexpr int kRows = Config::kRows, kKeys = Config::kKeys;
  static constexpr int kFragments = Config::kFragments, kSlices = Config::kSlices;
  static constexpr int kThreads = 2 * kRows / kFragments * kSlices;

  using Params = ForwardParams<Config, RowInput>;

  struct Shared {
    Tile<kRows, Config::kQkDim> q;
    Tile<kKeys, Config::kQkDim> k;
    Tile<kKeys, Config::kVDim> v;
    StagedColumns<ScoreMod, kKeys> score_columns;
    StagedColumns<MaskMod, kKeys> mask_columns;
    Buffers<Tile<kKeys, (Config::kQkDim + 1) / 2>, Config::kFp8Cache> k_codes;
    Buffers<Tile<kKeys, (Config::kVDim + 1) / 2>, Config::kFp8Cache> v_codes;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  using Slices = ColumnSlices<Config::kVDim, kSlices>;
  using Accumulator = typename Slices::Accumulator;

  // Of 16 queries.
  struct Rows {
    OnlineSoftmax<Element> softmax{0.f};
    TileMod<ScoreMod, kKeys> score_mod;
  };

  static EXT_DEVICE bool is_second_slice() { return threadIdx.x / 32 % kSlices; }

  template <class Wide, class Codes>
  static EXT_DEVICE void load_block(const Params& p, Wide& wide, Codes& codes, const RowInput& rows,
                                    const LocatedTile<Config>& located, int kv_head, int kv_start) {
    const QueryTile& tile = located.tile;
    const Sequence<Config>& sequence = located.sequence;
    if constexpr (Config::kPaged) {
      using Gather = RowGather<kKeys, kThreads>;
      const CacheSlot slot = p.pages.find(tile.batch, kv_start + Gather::row_to_look_up(),
                                          sequence.begin_for(tile.q_start), sequence.length);
      if constexpr (Config::kFp8Cache) {
        Gather::load(codes[0], rows, kv_head, slot);
      } else {
        Gather::load(wide, rows, kv_head, slot);
      }
    } else {
      wide.template load<kThreads>(rows, sequence.keys(tile.batch), kv_head, kv_start);
    }
    commit_copies();
  }

  template <class Wide, class Codes>
  static EXT_DEVICE void await_block(Wide& wide, Codes& codes) {
    await_copies<0>();
    if constexpr (Config::kFp8Cache)
      RowGather<kKeys, kThreads>::template widen<Element>(wide, codes[0]);
    __syncthreads();
  }

  static EXT_DEVICE void run(const Params& p) {
    Shared& shared = dynamic_shared<Shared>();
    if (!p.scheduler.has_tile_for_cta()) return;
    const auto located =
        p.scheduler.template locate<kRows, /*ByKeys=*/false>(blockIdx.x, p.sizes, p.extras);
    const QueryTile tile = located.tile;
    const Sequence<Config> sequence = located.sequence;
    const int kv_head = u32(tile.head) / p.sizes.heads_per_kv_head;
    const StoredRows queries = sequence.queries(p.sizes, tile.batch);
    const auto own_row = [] { return thread_index() / 32 / kSlices * 16 * kFragments; };
    const auto first_query = [&](int f) {
      return tile.q_start + own_row() + 16 * f + Accumulator::first_row();
    };
    const auto load_keys = [&](KeyBlock block) {
      if (block.state == kMaskedOut) return;
      load_block(p, shared.k, shared.k_codes, p.k, located, kv_head, block.kv_start);
    };

    const KeyRange keys = keys_seen_by<kRows, kKeys>(p.sizes, sequence, tile.q_start);
    BlockIterator iterator(p.blocks.template open<kRows, kKeys>(tile, keys.end), keys);
    KeyBlock next = iterator.next();
    if (next.state != kMaskedOut) {
      shared.q.template load<kThreads>(p.q, queries, tile.head, tile.q_start);
    }
    load_keys(next);
    Accumulator acc[kFragments] = {};
    Rows rows[kFragments];
    const float logit_scale = p.extras.logit_scale(p.sizes, tile.batch, tile.head);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      rows[f].softmax.set_scale(ScoreMod::kActive ? p.log2_scale : p.log2_scale * logit_scale);
      rows[f].score_mod.start(p.mod_args, tile, first_query(f));
    }
    const Dropout dropout = p.extras.dropout(p.sizes, tile.batch, tile.head);

    while (next.state != kMaskedOut) {
      const int kv_start = next.kv_start;
      const bool masked = MaskMod::kActive && next.state == kPartial;
      await_block(shared.k, shared.k_codes);
      load_block(p, shared.v, shared.v_codes, p.v, located, kv_head, kv_start);
      if (threadIdx.x < 32) shared.score_columns.fill(p.mod_args, tile.batch, tile.head, kv_start);
      if (threadIdx.x >= kThreads - 32 && masked)
        shared.mask_columns.fill(p.mod_args, tile.batch, tile.head, kv_start);
      next = iterator.next();
      Fragment<kKeys> scores[kFragments] = {};
      multiply_rows<Element>(scores, shared.q, own_row(), shared.k);
      await_block(shared.v, shared.v_codes);
      load_keys(next);

      bool needs_rescale = false;
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        const int q = first_query(f);
        if (ScoreMod::kActive && Config::kScales) scores[f].scale_rows({logit_scale, logit_scale});
        if (ScoreMod::kActive)
          rows[f].score_mod.apply(p.mod_args, shared.score_columns, scores[f], q, kv_start);
        if (masked) {
          TileMod<MaskMod, kKeys> mask;
          mask.start(p.mod_args, tile, q);
          mask.apply(p.mod_args, shared.mask_columns, scores[f], q, kv_start);
        }
        if (sequence.cuts(tile.q_start, kRows, kv_start, kKeys))
          mask_boundary(scores[f], sequence, q, kv_start);
        needs_rescale |= Config::kMaxScores || rows[f].softmax.exceeds_threshold(scores[f]);
      }
      if (__any_sync(kAllLanes, needs_rescale)) {
#pragma unroll
        for (int f = 0; f < kFragments; ++f) acc[f].scale_rows(rows[f].softmax.rescale(scores[f]));
      }
      Operand<kKeys> probs[kFragments];
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        rows[f].softmax.to_exponents(scores[f]);
        rows[f].softmax.accept(rows[f].softmax.exponentiate_into(probs[f], scores[f]));
        if (Config::kDropout) p.extras.drop(probs[f], dropout, first_query(f), kv_start);
      }
      Slices::with_own(is_second_slice(), acc, [&](auto range, auto& own) {
        accumulate<Element>(own, probs, shared.v, range.kFirst);
      });
    }

#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const int q = first_query(f);
      const RowPair factors =
          store_totals(p.output, p.sizes, p.extras, tile, queries, q, rows[f].softmax.totals());
      if constexpr (kSlices == 1) {
        store_results<Config, Element, Config::kVDim>(p.output.out, queries, tile.head, q, acc[f],
                                                      factors);
      } else {
        Slices::with_own(is_second_slice(), acc, [&](auto range, auto& own) {
          store_results<Config, Element, decltype(range)::kDim, Config::kVDim>(
              p.output.out, queries, tile.head, q, own[f], factors, range.kFirst);
        });
      }
    }
  }
};

}  // namespace ext::sm80
