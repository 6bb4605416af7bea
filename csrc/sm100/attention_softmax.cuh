// From one block of scores in TMEM to its probabilities there. A thread has a whole row.
//
// That is how tcgen05 loads, how it stores, and how an MMA reads its A operand. So no value
// passes between threads, and a row's maximum is a tree within one, or comes with the load.
//
// A light score_mod runs in registers. A mask, a costly mod and dropout have no room there beside
// a whole row, so they pass over it in TMEM, a chunk at a time.
#pragma once

#include "attention/apply_mods.cuh"
#include "common/fp8.cuh"
#include "sm100/exp2.cuh"
#include "sm100/tmem.cuh"

namespace ext::sm100 {

constexpr int kChunkKeys = 32;

template <class Mod, int Keys>
struct ColumnVectors {
  StagedColumns<Mod, kChunkKeys> chunks[Keys / kChunkKeys];

  template <class Args, class Config>
  EXT_DEVICE void fill(const Args& args, const ForwardStep<Config>& step) {
#pragma unroll 1
    for (int i = 0; i < Keys / kChunkKeys * Mod::kHasColumns; ++i) {
      chunks[i].fill(args, step.tile.batch, step.tile.head, step.kv_start + kChunkKeys * i);
    }
  }
};

template <class Config, int Keys>
class RowSoftmax {
  using Element = typename Config::Element;
  using ScoreMod = typename Config::ScoreMod;
  using MaskMod = typename Config::MaskMod;
  using Args = typename Config::ModArgs;
  using Scores = WholeRow<Keys>;
  using Chunk = WholeRow<kChunkKeys>;
  using ScoreColumns = ColumnVectors<ScoreMod, Keys>;
  using MaskColumns = ColumnVectors<MaskMod, Keys>;
  template <class Mod>
  using ChunkMod = TileMod<Mod, kChunkKeys, Chunk>;
  static constexpr int kChunks = Keys / kChunkKeys;
  static constexpr bool kIsFp8 = sizeof(Element) == 1;

  static constexpr int kVectorKeys = 64 / sizeof(Element);  // in 16 columns of P

 public:
  // The keys whose probabilities are handed on ahead of the others'.
  static constexpr int kEarlyKeys = Config::kDropout ? 0 : Keys - kVectorKeys;

  EXT_DEVICE RowSoftmax(const Args& args, const Extras<Config>& extras, float log2_scale)
      : args_(args), extras_(extras), log2_scale_(log2_scale), softmax_(log2_scale) {}

  EXT_DEVICE void start_tile(const AttentionSizes& sizes, QueryTile tile) {
    q_ = tile.q_start + thread_index() % 128;
    softmax_.reset();
    dropout_ = extras_.dropout(sizes, tile.batch, tile.head);
    logit_scale_ = extras_.logit_scale(sizes, tile.batch, tile.head);
    if (Config::kScales && !ScoreMod::kActive) softmax_.set_scale(log2_scale_ * logit_scale_);
    score_mod_.start(args_, tile, q_);
    ChunkMod<typename Config::Rises> rises;
    rises.start(args_, tile, q_);
    rises_ = rises.of_any_position(args_, 0) == 0;
  }

  EXT_DEVICE void fetch(const ForwardStep<Config>& step) { score_mod_.fetch(args_, step.kv_start); }

  // The probabilities replace the scores. Only if a maximum has grown enough does it call
  // await_acc, and rescale the accumulator.
  template <class AwaitAcc>
  EXT_DEVICE void exponentiate(const ForwardStep<Config>& step, u32 flags,
                               const ScoreColumns& score_columns, const MaskColumns& mask_columns,
                               u32 address, u32 acc, AwaitAcc await_acc, Barrier& early_probs) {
    const bool is_masked = MaskMod::kActive && (flags & Step::kNeedsMask);
    const bool is_modified = Config::kCostlyScores || is_masked;
    if (is_modified) modify_in_place(step, is_masked, score_columns, mask_columns, address);
    Scores scores;
    float largest = load_scores(scores, address, rises_ || is_modified);
    if (ScoreMod::kActive && !is_modified) {
      modify(scores, step, score_columns);
      // A monotone mod takes the extreme logit to the largest score.
      if (Config::kMonotone) largest = score_mod_.of_any_position(args_, largest * logit_scale_);
    }
    if (flags & Step::kBoundary) mask_boundary(scores, step.sequence, q_, step.kv_start);
    if (!kHasLoadReduce || !(Config::kMonotone || is_modified) || (flags & Step::kBoundary)) {
      largest = tree_max<Keys>([&](int i) { return scores.values[i]; });
    }
    const bool rescales =
        __any_sync(kAllLanes, Config::kMaxScores || softmax_.exceeds_threshold(largest));
    float factor = 1;
    if (rescales) factor = softmax_.rescale(scores, [&](int) { return largest; }).of[0];
    if (kIsFp8) denominator_ = flags & Step::kFirst ? 0.f : denominator_ * factor;
    if (rescales && !(flags & Step::kFirst)) await_acc(), rescale_acc(acc, factor);
    softmax_.to_exponents(scores);
    store_probs<0, kEarlyKeys>(scores, address);
    if constexpr (kEarlyKeys > 0) {
      await_stores();
      hand_over(early_probs);
      end_basic_block(flags);
    }
    store_probs<kEarlyKeys, Keys>(scores, address);
    if constexpr (Config::kDropout) drop_in_place(step.kv_start, address);
    await_stores();
  }

  EXT_DEVICE int query() const { return q_; }
  EXT_DEVICE RowTotals totals() const {
    return kIsFp8 ? softmax_.totals().divided_by({denominator_}) : softmax_.totals();
  }

 private:
  EXT_DEVICE void modify(ChunkMod<ScoreMod>& mod, Chunk& chunk, int i,
                         const ForwardStep<Config>& step, const ScoreColumns& columns) const {
    if (Config::kScales) chunk.scale_rows({logit_scale_});
    mod.apply(args_, columns.chunks[i], chunk, q_, step.kv_start + kChunkKeys * i);
  }

  EXT_DEVICE void modify(Scores& scores, const ForwardStep<Config>& step,
                         const ScoreColumns& columns) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      ChunkMod<ScoreMod> fetched = score_mod_;
      if (i + 1 < kChunks) score_mod_.fetch(args_, step.kv_start + kChunkKeys * (i + 1));
      modify(fetched, reinterpret_cast<Chunk*>(&scores)[i], i, step, columns);
    }
  }

  EXT_DEVICE void modify_in_place(const ForwardStep<Config>& step, bool is_masked,
                                  const ScoreColumns& score_columns,
                                  const MaskColumns& mask_columns, u32 address) {
    ChunkMod<MaskMod> mask;
    if (is_masked) mask.start(args_, step.tile, q_);
#pragma unroll 1
    for (int i = 0; i < kChunks; ++i, address += kChunkKeys) {
      ChunkMod<ScoreMod> fetched = score_mod_;
      if (i + 1 < kChunks) score_mod_.fetch(args_, step.kv_start + kChunkKeys * (i + 1));
      Chunk chunk;
      load(chunk, address);
      if (ScoreMod::kActive) modify(fetched, chunk, i, step, score_columns);
      if (is_masked)
        mask.apply(args_, mask_columns.chunks[i], chunk, q_, step.kv_start + kChunkKeys * i);
      store_row<kChunkKeys>(address, reinterpret_cast<const u32*>(chunk.values));
    }
    await_stores();
  }

  // On sm_103 it returns their largest or their least.
  static EXT_DEVICE float load_scores(Scores& scores, u32 address, bool wants_largest) {
    if constexpr (kHasLoadReduce &&
                  (Config::kMonotone || Config::kCostlyScores || MaskMod::kActive)) {
      return wants_largest ? load_and_reduce<kLargest>(scores, address)
                           : load_and_reduce<kLeast>(scores, address);
    } else {
      load(scores, address);
      return 0;
    }
  }

  // Or else ptxas moves the last exponentials ahead of the early hand-over. The loop never runs.
  static EXT_DEVICE void end_basic_block(u32 flags) {
#pragma unroll 1
    while (opaque(flags) & Step::kEnd) __nanosleep(0);
  }

  // sm_103 has twice the special function units. The last keys would only delay the hand-over.
  static EXT_DEVICE constexpr bool takes_polynomial(int key) {
    return !kHasLoadReduce && key < Keys - 32 && key % 8 < 2;
  }

  // Sixteen columns at a time, so that the stores run beside the exponentials.
  template <int FirstKey, int EndKey>
  EXT_DEVICE void store_probs(const Scores& exponents, u32 address) {
    constexpr int kPerWord = 4 / sizeof(Element);
#pragma unroll
    for (int first = FirstKey; first < EndKey; first += kVectorKeys) {
      WholeRow<kVectorKeys> chunk;
      softmax_.accept({tree_sum<kVectorKeys / 2>([&](int pair) {
        const int key = first + 2 * pair;
        const float2 x = {exponents.values[key], exponents.values[key + 1]};
        const float2 probs =
            takes_polynomial(key) ? polynomial_exp2(x) : float2{fast_exp2(x.x), fast_exp2(x.y)};
        chunk.values[2 * pair] = probs.x, chunk.values[2 * pair + 1] = probs.y;
        return probs;
      })});
      u32 words[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float* probs = chunk.values + kPerWord * i;
        if constexpr (kPerWord == 2) {
          words[i] = Element::pack(probs[0], probs[1]);
        } else {
          words[i] = Element::pack({probs[0], probs[1]}, {probs[2], probs[3]});
        }
      }
      store_row<16>(address + first / kPerWord, words);
      if constexpr (kIsFp8) denominator_ += sum_of_e4m3(words);
    }
  }

  // Pairs of fp16 hold the sums of eight probabilities to within 0.15%, and cannot overflow.
  static EXT_DEVICE float sum_of_e4m3(const u32 (&words)[16]) {
    return tree_sum<4>([&](int group) {
      const auto of_word = [&](int i) {
        u32 low, high;
        e4m3_to_halves(words[4 * group + i], low, high);
        return add_f16x2(low, high);
      };
      const u32 pair =
          add_f16x2(add_f16x2(of_word(0), of_word(1)), add_f16x2(of_word(2), of_word(3)));
      return float2{f16{u16(pair)}, f16{u16(pair >> 16)}};
    });
  }

  EXT_DEVICE void drop_in_place(int kv_start, u32 address) const {
    await_stores();
#pragma unroll 1
    for (int first = 0; first < Keys / 2; first += 32) {
      WholeRow<32> pairs;
      load(pairs, address + first);
      u32* words = reinterpret_cast<u32*>(pairs.values);
      const u32 counter = Dropout::counter(q_, kv_start + 2 * first);
#pragma unroll
      for (int i = 0; i < 32; ++i)
        extras_.drop_pair(words[i], dropout_, counter + Dropout::counter(0, 2 * i));
      store_row<32>(address + first, words);
    }
  }

  static EXT_DEVICE void rescale_acc(u32 address, float factor) {
#pragma unroll 1
    for (int first = 0; first < Config::kVDim; first += 32) {
      WholeRow<32> acc;
      load(acc, address + first);
      acc.scale_rows({factor});
      store_row<32>(address + first, reinterpret_cast<const u32*>(acc.values));
    }
  }

  const Args& args_;
  const Extras<Config>& extras_;
  const float log2_scale_;
  OnlineSoftmax<Element, 1> softmax_;
  ChunkMod<ScoreMod> score_mod_;
  Dropout dropout_;
  float logit_scale_;
  float denominator_;  // the sum of the probabilities as rounded to FP8
  int q_;
  bool rises_;
};

}  // namespace ext::sm100
