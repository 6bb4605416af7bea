// The work of attention_wide_forward.cuh in a dense or packed call: tiles of queries, with their
// heads packed as in head_packing.cuh, and the blocks of keys that each sees.
#pragma once

#include "attention/apply_mods.cuh"
#include "attention/forward_params.cuh"
#include "attention/head_packing.cuh"
#include "sm90/wide_heads.cuh"

namespace ext::sm90::wide {

template <class Config>
struct DenseWork {
  using ScoreMod = typename Config::ScoreMod;
  using MaskMod = typename Config::MaskMod;
  using Params = ForwardParams<Config, RowInput>;

  static constexpr int kKeys = 64, kHeadRows = kRows / Config::kTileHeads;

  struct Content {
    ForwardStep<Config> block;
    StagedColumns<ScoreMod, kKeys> score_columns;
    StagedColumns<MaskMod, kKeys> mask_columns;
  };

  // One row of a tile.
  struct Query {
    QueryTile tile;  // with its own head
    StoredRows stored;
    int position;

    EXT_DEVICE Query(const Params& p, const Content& step, int row = first_row())
        : tile(step.block.tile),
          stored(step.block.sequence.queries(p.sizes, tile.batch)),
          position(tile.q_start + row % kHeadRows) {
      if (!Config::kSpareWarps || has_packed_head(p.sizes, tile, row / kHeadRows)) {
        tile.head += row / kHeadRows;
      } else {
        stored.end = tile.q_start;
      }
    }
  };

  static EXT_DEVICE bool has_tile_for_cta(const Params& p) {
    return p.scheduler.has_tile_for_cta();
  }

  static EXT_DEVICE void schedule(const Params& p, StepQueue<Content>& steps) {
    u32 n = 0;
    schedule_own_tiles<kHeadRows, kKeys, Config, kRows>(p, [&](const ForwardStep<Config>& block) {
      steps.publish(n++, block.flags, [&](Content& step) {
        const QueryTile tile = block.tile;
        if (elect_one()) step.block = block;
        step.score_columns.fill(p.mod_args, tile.batch, tile.head, block.kv_start);
        if (block.flags & Step::kNeedsMask)
          step.mask_columns.fill(p.mod_args, tile.batch, tile.head, block.kv_start);
      });
    });
  }

  static EXT_DEVICE QueryRow query(const Params& p, const Content& step, int row) {
    const Query query(p, step, row);
    return {p.q.row(query.stored.batch, query.tile.head, query.position),
            query.position < query.stored.end};
  }

  class Keys {
   public:
    EXT_DEVICE Keys(const Params& p, const Content& step)
        : stored_(step.block.sequence.keys(step.block.tile.batch)),
          head_(u32(step.block.tile.head) / p.sizes.heads_per_kv_head),
          start_(step.block.kv_start) {}

    template <class Tile>
    EXT_DEVICE void load(Tile& tile, const RowInput& input) const {
      tile.template load<kLoaderThreads>(input, stored_, head_, start_);
    }

   private:
    const StoredRows stored_;
    const int head_, start_;
  };

  // What a thread of the scorer keeps for its two rows.
  class Rows {
   public:
    EXT_DEVICE void start(const Params& p, const Content& step) {
      const Query query(p, step);
      q_ = query.position;
      dropout_ = p.extras.dropout(p.sizes, query.tile.batch, query.tile.head);
      score_mod_.start(p.mod_args, query.tile, q_);
      mask_mod_.start(p.mod_args, query.tile, q_);
    }

    EXT_DEVICE void fetch(const Params& p, const Content& step) {
      score_mod_.fetch(p.mod_args, step.block.kv_start);
    }

    EXT_DEVICE void modify(const Params& p, const Content& step, u32 flags,
                           Fragment<kKeys>& scores) {
      const int kv_start = step.block.kv_start;
      if (ScoreMod::kActive) score_mod_.apply(p.mod_args, step.score_columns, scores, q_, kv_start);
      if (MaskMod::kActive && (flags & Step::kNeedsMask))
        mask_mod_.apply(p.mod_args, step.mask_columns, scores, q_, kv_start);
      if (flags & Step::kBoundary) mask_boundary(scores, step.block.sequence, q_, kv_start);
    }

    EXT_DEVICE void drop(const Params& p, const Content& step, Operand<kKeys>& probs) const {
      if (Config::kDropout) p.extras.drop(probs, dropout_, q_, step.block.kv_start);
    }

   private:
    int q_;
    Dropout dropout_;
    TileMod<ScoreMod, kKeys> score_mod_;
    TileMod<MaskMod, kKeys> mask_mod_;
  };

  // Returns the factors for the results.
  static EXT_DEVICE RowPair store_totals(const Params& p, const Content& step, RowTotals totals) {
    const Query query(p, step);
    return ext::store_totals(p.output, p.sizes, p.extras, query.tile, query.stored, query.position,
                             totals);
  }

  template <class Range>
  static EXT_DEVICE void store(const Params& p, const Content& step, Fragment<Range::kColumns>& acc,
                               RowPair factors) {
    const Query query(p, step);
    store_results<Config, typename Config::Element, Range::kDim, Config::kVDim>(
        p.output.out, query.stored, query.tile.head, query.position, acc, factors, Range::kFirst);
  }
};

}  // namespace ext::sm90::wide
