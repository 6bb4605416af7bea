// Split-KV decoding: attention for a few queries. Memory bounds it, so it serves Hopper too.
//
// A tile is 16 rows, packed from the queries of a GQA group. Its chunks of keys are
// dealt out in turn to every warp of `splits` CTAs, which evens out windows and lengths.
// A warp has a pipeline of stages to itself, and meets the others only to combine their results.
// It evaluates the mask before it loads a chunk, and skips one that is masked out.
#pragma once

#include "attention/split_kv_combine.cuh"
#include "sm80/decode_rows.cuh"
#include "sm80/tile.cuh"

namespace ext::sm80 {

template <class Config>
struct AttentionDecode {
  using Element = typename Config::Element;
  using MaskMod = typename Config::MaskMod;

  static constexpr int kWarps = Config::kWarps, kKeys = Config::kKeys, kStages = Config::kStages;
  static constexpr int kVDim = Config::kVDim;

  using Scores = Fragment<kKeys>;
  using VTile = Tile<kKeys, kVDim>;

  struct Params {
    RowInput q, k, v;
    SplitResults<Config> results;
    BlockLists lists;  // absent if partial.counts is null
    u32 packed_heads, tiles_per_pack, tiles;
    int evict_first;
    float log2_scale;
    typename Config::ModArgs mod_args;
  };

  struct Shared {
    Tile<16, Config::kQkDim> q;
    SplitStats probs[kWarps][16];
    union {
      struct {
        Tile<kKeys, Config::kQkDim> k;
        VTile v;
      } stages[kStages];
      float values[16][VTile::kColumns + 8];
    } of_warp[kWarps];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  struct PackedTile {
    int batch, first_head, first_row, rows, q_len;

    EXT_DEVICE PackedTile(const Params& p) : q_len(p.results.sizes.q_len) {
      const u32 tile = blockIdx.x % p.tiles, flat_head = tile / p.tiles_per_pack * p.packed_heads;
      batch = flat_head / p.results.sizes.heads, first_head = flat_head % p.results.sizes.heads;
      first_row = tile % p.tiles_per_pack * 16;
      rows = min(int(p.packed_heads) * q_len - first_row, 16);
    }

    // Rows past the end repeat the last one.
    EXT_DEVICE int head(int row) const {
      return first_head + (first_row + min(row, rows - 1)) / q_len;
    }
    EXT_DEVICE int query(int row) const { return (first_row + min(row, rows - 1)) % q_len; }
  };

  struct Row : DecodeRow<Config> {
    Dropout dropout;
  };

  struct Chunk {
    int start = 0, end = 0;  // equal when there is none
    u32 masked_out = 0;      // a bit for each of the thread's scores
  };

  // Yields this warp's chunks that have a visible score, examining 32 candidates at a time.
  class ChunkIterator {
   public:
    EXT_DEVICE ChunkIterator(const Params& p, const PackedTile& tile)
        : p_(p),
          tile_(tile),
          sequence_(p.results.extras.sequence(p.results.sizes, tile.batch)),
          end_(max(sequence_.end_for(tile.q_len - 1), 0)),
          examined_(blockIdx.x / p.tiles * kWarps + threadIdx.x / 32) {
      count_ = (end_ + kKeys - 1) / kKeys;
      if (!p.lists.partial.counts) {
        examined_ += u32(sequence_.begin_for(0)) / kKeys;
        return;
      }
      partial_count_ = p.lists.partial.count(tile.batch, tile.first_head, 0);
      count_ = (partial_count_ + p.lists.full.count(tile.batch, tile.first_head, 0)) *
               chunks_per_block();
    }

    EXT_DEVICE Chunk next(const Row (&rows)[2]) {
      while (true) {
        while (waiting_ == 0) {
          if (examined_ >= count_) return {};
          const int workers = p_.results.splits * kWarps;
          candidate_ = candidate(examined_ + threadIdx.x % 32 * workers);
          waiting_ = __ballot_sync(kAllLanes, candidate_.start < candidate_.end);
          examined_ += 32 * workers;
        }
        const int lane = __ffs(waiting_) - 1;
        waiting_ &= waiting_ - 1;
        Chunk chunk = {__shfl_sync(kAllLanes, candidate_.start, lane),
                       __shfl_sync(kAllLanes, candidate_.end, lane)};
        const bool masked = MaskMod::kActive && __shfl_sync(kAllLanes, candidate_.masked_out, lane);
        const bool is_in_window =
            !Config::kWindow || chunk.start >= sequence_.begin_for(tile_.q_len - 1);
        if (!masked && is_in_window && chunk.start + kKeys <= min(chunk.end, sequence_.end_for(0)))
          return chunk;
#pragma unroll(MaskMod::kRolled ? 1 : Scores::kPerRow)
        for (int i = 0; i < Scores::kPerRow; ++i) {
          const int kv = chunk.start + Scores::first_column() + Scores::column_offset(i);
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            const bool masked_out =
                kv >= min(chunk.end, sequence_.end_for(rows[r].q)) ||
                (Config::kWindow && kv < sequence_.begin_for(rows[r].q)) ||
                (masked && rows[r].mask_mod.apply(p_.mod_args, 0.f, rows[r].q, kv) != 0.f);
            chunk.masked_out |= u32(masked_out) << (2 * i + r);
          }
        }
        if (__any_sync(kAllLanes, __popc(chunk.masked_out) < 2 * Scores::kPerRow)) return chunk;
      }
    }

   private:
    EXT_DEVICE u32 chunks_per_block() const { return (p_.lists.kv_block + kKeys - 1) / kKeys; }

    // Here `masked_out` says whether the mask applies.
    EXT_DEVICE Chunk candidate(int i) const {
      const BlockLists& lists = p_.lists;
      if (i >= count_) return {};
      if (!lists.partial.counts) return {i * kKeys, end_, true};
      const int entry = i / chunks_per_block();
      const bool is_partial = entry < partial_count_;
      const int block =
          is_partial ? lists.partial.index(tile_.batch, tile_.first_head, 0, entry)
                     : lists.full.index(tile_.batch, tile_.first_head, 0, entry - partial_count_);
      if (block < 0 || block >= lists.kv_blocks) return {};
      const int first = block * lists.kv_block;
      return {first + int(i % chunks_per_block()) * kKeys, min(first + lists.kv_block, end_),
              is_partial};
    }

    const Params& p_;
    const PackedTile& tile_;
    const Sequence<Config> sequence_;
    const int end_;
    int examined_, count_, partial_count_ = 0;
    u32 waiting_ = 0;
    Chunk candidate_;
  };

  static EXT_DEVICE void run(const Params& p) {
    Shared& shared = dynamic_shared<Shared>();
    const AttentionSizes& sizes = p.results.sizes;
    const PackedTile tile(p);
    const int warp = threadIdx.x / 32, kv_head = u32(tile.first_head) / sizes.heads_per_kv_head;
    for (int row = threadIdx.x / 8; row < 16; row += 4 * kWarps) {
      shared.q.load_row(row, threadIdx.x % 8, p.q.row(tile.batch, tile.head(row), tile.query(row)),
                        true);
    }
    commit_copies();
    Row rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = Scores::first_row() + Scores::row_offset(r), head = tile.head(row);
      rows[r].start(p.mod_args, tile.batch, head, tile.query(row));
      rows[r].dropout = p.results.extras.dropout(sizes, tile.batch, head);
    }

    auto& stages = shared.of_warp[warp].stages;
    ChunkIterator iterator(p, tile);
    Chunk queue[kStages];
    OnlineSoftmax<Element> softmax(p.log2_scale);
    Fragment<VTile::kColumns> acc[1] = {};
    // Round n loads chunk n, then uses chunk n + 1 - kStages.
#pragma unroll 1
    for (int n = 0;; ++n) {
#pragma unroll
      for (int i = 1; i < kStages; ++i) queue[i - 1] = queue[i];
      const Chunk last = queue[kStages - 1] = iterator.next(rows);
      __syncwarp();
      if (last.start < last.end && p.evict_first) {
        load(p, stages[n % kStages], tile.batch, kv_head, last, CachePolicy(true));
      } else if (last.start < last.end) {
        load(p, stages[n % kStages], tile.batch, kv_head, last);
      }
      commit_copies();
      if (n < kStages - 1) continue;
      await_copies<kStages - 1>();
      __syncwarp();
      if (n == kStages - 1) __syncthreads();  // for Q
      if (queue[0].start == queue[0].end) break;
      Scores scores[1] = {};
      Operand<kKeys> probs[1];
      multiply_rows<Element>(scores, shared.q, 0, stages[(n + 1) % kStages].k);
      acc[0].scale_rows(exponentiate(p, rows, queue[0], softmax, scores[0]));
      scores[0].template pack<Element>(probs[0]);
      accumulate<Element>(acc, probs, stages[(n + 1) % kStages].v);
    }
    merge_warps(p, shared, tile, softmax.totals(), acc[0]);
  }

  template <class Stage, class... Policy>
  static EXT_DEVICE void load(const Params& p, Stage& stage, int batch, int head, Chunk chunk,
                              Policy... policy) {
    stage.k.template load<32>(p.k, {batch, chunk.end}, head, chunk.start, policy...);
    stage.v.template load<32>(p.v, {batch, chunk.end}, head, chunk.start, policy...);
  }

  // Turns logits into probabilities. Returns the factors for the accumulators so far.
  static EXT_DEVICE RowPair exponentiate(const Params& p, const Row (&rows)[2], Chunk chunk,
                                         OnlineSoftmax<Element>& softmax, Scores& scores) {
    const int first = chunk.start + Scores::first_column();
    scores.for_each([&](float& score, int r, int i) {
      score =
          rows[r].score_mod.apply(p.mod_args, score, rows[r].q, first + Scores::column_offset(i));
      if (chunk.masked_out >> (2 * i + r) & 1) score = -infinity();
    });
    const RowPair factors = softmax.rescale(scores);
    softmax.to_exponents(scores);
    softmax.accept(softmax.exponentiate_in_place(scores));
    scores.for_each([&](float& prob, int r, int i) {
      const u32 counter = Dropout::counter(rows[r].q, first + Scores::column_offset(i));
      if (Config::kDropout && !p.results.extras.keeps(rows[r].dropout, counter)) prob = 0.f;
    });
    return factors;
  }

  static EXT_DEVICE void merge_warps(const Params& p, Shared& shared, const PackedTile& tile,
                                     const RowTotals& totals, Fragment<VTile::kColumns>& acc) {
    const int warp = threadIdx.x / 32, row = acc.first_row();
    acc.for_each([&](float sum, int r, int i) {
      shared.of_warp[warp].values[row + 8 * r][acc.first_column() + acc.column_offset(i)] =
          sum * totals.inverse_sum.of[r];
    });
#pragma unroll
    for (int r = 0; r < 2; ++r)
      shared.probs[warp][row + 8 * r] = {totals.row_max.of[r], totals.sum.of[r]};
    __syncthreads();
    for (int i = threadIdx.x; i < tile.rows * kVDim; i += 32 * kWarps) {
      const int row = i / kVDim, column = i % kVDim;
      const CombinedColumn merged = combine(kWarps, [&](int part) {
        return CombinedColumn{shared.probs[part][row], shared.of_warp[part].values[row][column]};
      });
      p.results.store(tile.batch, tile.head(row), tile.query(row), column, blockIdx.x / p.tiles,
                      merged);
    }
  }
};

}  // namespace ext::sm80
