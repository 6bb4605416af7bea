// Split-KV attention over a paged cache, for sequences of few queries. Memory bounds it, so it
// serves every GPU. It also takes the longer sequences of top-k keys, and of the wide heads that
// sm90/attention_wide_forward.cuh does not.
//
// A CTA is persistent, and takes SplitTiles from a table. Where they fit, two share an SM, so that
// one loads while the other changes its tile. Each team takes one chunk of every block of keys. It
// has a pipeline of stages to itself, and meets the others only to combine their results. It is one
// warp, or for wide values two: both find the scores, and each sums half of the columns.
#pragma once

#include "attention/merged_row.cuh"
#include "attention/paged_keys.cuh"
#include "sm80/fp8_products.cuh"
#include "sm80/paged_tile.cuh"

namespace ext::sm80 {

template <class Config>
struct AttentionPagedDecode {
  using Element = typename Config::Element;

  static constexpr int kTeams = Config::kTeams, kTeamWarps = Config::kTeamWarps;
  static constexpr int kThreads = 32 * kTeams * kTeamWarps;
  static constexpr int kKeys = Config::kKeys, kStages = Config::kStages;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static_assert(kBlockKeys == kTeams * kKeys);
  static constexpr int kQkDim = Config::kQkDim, kVDim = Config::kVDim;
  static constexpr bool kOwnValues = !Config::kValuesInKeys;  // in MLA they are K's first columns
  static constexpr bool kFp8 = Config::kFp8Cache;
  static constexpr int kVColumns = CacheTile<Config, kKeys, kVDim>::kColumns * (kFp8 ? 2 : 1);
  static_assert(kTeamWarps == 1 || kVColumns % 128 == 0, "each warp takes whole swizzle atoms");

  using Scores = Fragment<kKeys>;
  using Accumulator = Fragment<kVColumns / kTeamWarps>;
  using Gather = RowGather<kKeys, 32 * kTeamWarps>;
  using Row = DecodeRow<Config>;

  using Params = PagedSplitParams<Config>;

  template <class K, class V, bool OwnValues = kOwnValues>
  struct Chunk {
    K k;
    V v;
    EXT_DEVICE V& values() { return v; }
  };
  template <class K, class V>
  struct Chunk<K, V, false> {
    K k;
    EXT_DEVICE K& values() { return k; }
  };
  using Stage = Chunk<CacheTile<Config, kKeys, kQkDim>, CacheTile<Config, kKeys, kVDim>>;

  union Team {
    Stage stages[kStages];
    float values[16][kVColumns + 8];
  };

  struct Shared {
    Tile<16, kQkDim> q;
    Team teams[kTeams];
    SplitStats stats[kTeams][16];
    float query_factors[16];  // with kFp8
    u32 next_index;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE auto probability_type() {
    if constexpr (kFp8)
      return f16();
    else
      return Element();
  }

  // For a whole warp. Blackwell spills wide FP8 heads, unless a team's addresses are uniform.
  static EXT_DEVICE u32 own_warp() {
    return __CUDA_ARCH__ >= 1000 ? warp_index() : threadIdx.x / 32;
  }
  static EXT_DEVICE int team(u32 warp = own_warp()) { return warp / kTeamWarps; }
  static EXT_DEVICE int first_column(u32 warp = own_warp()) {
    return warp % kTeamWarps * kVColumns / 2;
  }
  static EXT_DEVICE void sync_team() { kTeamWarps == 1 ? __syncwarp() : __syncthreads(); }

  static EXT_DEVICE void run(const Params& p) {
    Shared& shared = dynamic_shared<Shared>();
    const AttentionSizes& sizes = p.results.sizes;
    const u32 count = count_split_tiles(p.table, sizes);
    for (u32 index = blockIdx.x; index < count;) {
      const SplitTile<Config> tile(p.table, sizes, index);
      const u32 claimed = threadIdx.x == 0 ? atomicInc(p.counter, count - 1) : 0;
      attend(p, shared, tile);
      if (threadIdx.x == 0) shared.next_index = gridDim.x + claimed;
      __syncthreads();
      combine_teams(p, shared, tile);
      index = shared.next_index;
      __syncthreads();  // before the stages replace the values
    }
  }

  static EXT_DEVICE void attend(const Params& p, Shared& shared, const SplitTile<Config>& tile) {
    for (int row = threadIdx.x / 8; row < 16; row += kThreads / 8)
      shared.q.load_row(row, threadIdx.x % 8, p.q.row(0, tile.head(row), tile.token(row)), true);
    const KeyList<Config> keys(p, tile);
    const auto key_at = [&](int place) { return keys.key_at(p, place); };
    Row rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = Scores::first_row() + Scores::row_offset(r);
      rows[r].start(p.mod_args, keys.batch, tile.head(row), tile.position(row));
    }
    const float logit_scale = p.results.extras.logit_scale(p.results.sizes, 0, tile.head(0));
    OnlineSoftmax<decltype(probability_type())> softmax(
        Config::ScoreMod::kActive ? p.log2_scale : p.log2_scale * logit_scale);
    Accumulator acc[1] = {};

    // Round n loads chunk n, then uses chunk n + 1 - kStages. All teams take as many rounds.
    Team& own = shared.teams[team()];
    const int chunks = max(keys.end_place - keys.first_place - 1, 0) / kBlockKeys + 1;
    int place = keys.first_place + team() * kKeys;
    auto entry = keys.look_up(p, place + Gather::row_to_look_up());
#pragma unroll 1
    for (int n = 0; n < chunks + kStages - 1; ++n, place += kBlockKeys) {
      sync_team();
      const auto load = [&](auto... policy) {
        const CacheSlot slot = p.pages.checked(entry);
        Stage& stage = own.stages[n % kStages];
        Gather::load(stage.k, p.k, tile.kv_head, slot, policy...);
        if constexpr (kOwnValues) Gather::load(stage.v, p.v, tile.kv_head, slot, policy...);
      };
      if (place < keys.end_place) tile.entry.evict_first ? load(CachePolicy(true)) : load();
      commit_copies();
      entry = keys.look_up(
          p, place + kBlockKeys + Gather::row_to_look_up());  // a round ahead of its use
      if (n < kStages - 1) continue;
      await_copies<kStages - 1>();
      const int arrived = place - (kStages - 1) * kBlockKeys;
      const bool has_keys = arrived < keys.end_place;
      Stage& chunk = own.stages[(n + 1) % kStages];
      if (kFp8 && n == kStages - 1) {
        for (int row = threadIdx.x / 8; row < 16; row += kThreads / 8) {
          const float factor = prepare_queries<Element>(shared.q, row);
          if (threadIdx.x % 8 == 0) shared.query_factors[row] = factor;
        }
      }
      n == kStages - 1 ? __syncthreads() : sync_team();  // the first is for Q too
      if (!has_keys) continue;
      Scores scores[1] = {};
      Operand<kKeys> probs[1];
      find_scores(shared, chunk, scores);
      if (Config::kScales && Config::ScoreMod::kActive)
        scores[0].scale_rows({logit_scale, logit_scale});
      keys.modify(p, rows, arrived, key_at, scores[0]);
      acc[0].scale_rows(softmax.rescale(scores[0]));
      softmax.to_exponents(scores[0]);
      softmax.accept(softmax.exponentiate_into(probs[0], scores[0]));
      if constexpr (kFp8) {
        accumulate_fp8_values(acc[0], probs[0], chunk.values(), first_column());
      } else {
        accumulate<Element>(acc, probs, chunk.values(), first_column());
      }
    }
    sync_team();
    const RowTotals totals = softmax.totals();
    const int row = Scores::first_row();
    acc[0].for_each([&](float sum, int r, int i) {
      const int column =
          kFp8 ? fp8_value_column(i) : Scores::first_column() + Scores::column_offset(i);
      own.values[row + 8 * r][first_column() + column] = sum * totals.inverse_sum.of[r];
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (threadIdx.x % 4 == 0 && first_column(threadIdx.x / 32) == 0)
        shared.stats[team(threadIdx.x / 32)][row + 8 * r] = {totals.row_max.of[r],
                                                             totals.sum.of[r]};
    }
  }

  static EXT_DEVICE void find_scores(Shared& shared, Stage& chunk, Scores (&scores)[1]) {
    if constexpr (kFp8) {
      multiply_by_fp8_keys(scores[0], shared.q, chunk.k);
      const float* factors = shared.query_factors + Scores::first_row();
      scores[0].scale_rows({factors[0], factors[8]});
    } else {
      multiply_rows<Element>(scores, shared.q, 0, chunk.k);
    }
  }

  static EXT_DEVICE void combine_teams(const Params& p, Shared& shared,
                                       const SplitTile<Config>& tile) {
    using Merged = MergedRow<Config>;
#pragma unroll 1
    for (int row = threadIdx.x / 32; row < tile.rows; row += kThreads / 32) {
      const Merged merged = Merged::template of<kTeams>(kTeams, [&](int team) {
        return typename Merged::Part{&shared.stats[team][row], shared.teams[team].values[row]};
      });
      if (tile.entry.splits == 1) {
        merged.store_whole(p.results, tile.head(row), tile.token(row));
      } else {
        merged.store_split(p.results, tile.own_split(row));
      }
    }
  }
};

}  // namespace ext::sm80
