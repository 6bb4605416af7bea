// From one block of scores in tensor memory to its weights there. A thread has a whole row.
//
// That is how tcgen05 loads, how it stores, and how a product reads its left operand. So no value
// passes between threads, and a row's maximum is a tree within one, or comes with the load.
#pragma once

#include "common/apply_mods.cuh"
#include "sm100/tensor_memory.cuh"

namespace ext::sm100 {

template <class Config, int Keys>
class RowSoftmax {
  using Element = typename Config::Element;
  using ScoreMod = typename Config::ScoreMod;
  using MaskMod = typename Config::MaskMod;
  using Args = typename Config::ModArgs;
  using Scores = WholeRow<Keys>;
  // The largest new score then comes from the largest product, or else from the least.
  static constexpr bool kLoadsExtreme = kHasLoadReduce && Config::kMonotone;

 public:
  EXT_DEVICE RowSoftmax(const Args& args, const Extras<Config>& extras, float log2_scale)
      : args_(args), extras_(extras), log2_scale_(log2_scale), softmax_(log2_scale) {}

  EXT_DEVICE void start_tile(const AttentionSizes& sizes, QueryTile tile) {
    q_ = tile.q_start + thread_index() % 128;
    softmax_.reset();
    dropout_ = extras_.dropout(sizes, tile.batch, tile.head);
    product_scale_ = extras_.product_scale(sizes, tile.batch, tile.head);
    if (Config::kScales && !ScoreMod::kActive) softmax_.set_scale(log2_scale_ * product_scale_);
    score_mod_.start(args_, tile, q_);
    TileMod<typename Config::Rises, Keys, Scores> rises;
    rises.start(args_, tile, q_);
    rises_ = rises.of_any_position(args_, 0) == 0;
  }

  EXT_DEVICE void fetch(const Step& step) { score_mod_.fetch(args_, step.kv_start); }

  // The weights replace the scores. The sums are rescaled only if a maximum has grown enough.
  template <int SumColumns>
  EXT_DEVICE void weigh(const Step& step, u32 flags,
                        const StagedColumns<ScoreMod, Keys>& score_columns,
                        const StagedColumns<MaskMod, Keys>& mask_columns, u32 address, u32 sums) {
    Scores scores;
    const float extreme = load_scores(scores, address);
    if constexpr (ScoreMod::kActive) {
      if (Config::kScales) scores.scale_rows({product_scale_});
      score_mod_.apply(args_, score_columns, scores, q_, step.kv_start);
    }
    float largest;
    if (kLoadsExtreme && !(flags & (Step::kMasked | Step::kClipped))) {
      largest =
          ScoreMod::kActive ? score_mod_.of_any_position(args_, extreme * product_scale_) : extreme;
    } else {
      if (MaskMod::kActive && (flags & Step::kMasked)) {
        TileMod<MaskMod, Keys, Scores> mask;
        mask.start(args_, step.tile, q_);
        mask.apply(args_, mask_columns, scores, q_, step.kv_start);
      }
      if (flags & Step::kClipped) clip_scores(scores, step.limits, q_, step.kv_start);
      largest = tree_max<Keys>([&](int i) { return scores.values[i]; });
    }
    const bool rebases =
        __any_sync(kAllLanes, Config::kMaxScores || softmax_.is_outgrown_by(largest));
    float factor = 1;
    if (rebases) factor = softmax_.rebase(scores, [&](int) { return largest; }).of[0];
    softmax_.to_exponents(scores);
    store_weights(scores, step.kv_start, address);
    if (rebases && !(flags & Step::kFirst)) rescale<SumColumns>(sums, factor);
    await_stores();
  }

  EXT_DEVICE int query() const { return q_; }
  EXT_DEVICE RowTotals totals() const { return softmax_.totals(); }

 private:
  EXT_DEVICE float load_scores(Scores& scores, u32 address) const {
    if constexpr (kLoadsExtreme) {
      return rises_ ? load_and_reduce<kLargest>(scores, address)
                    : load_and_reduce<kLeast>(scores, address);
    } else {
      load(scores, address);
      return 0;
    }
  }

  // Sixteen columns at a time, so that the stores run beside the exponentials.
  EXT_DEVICE void store_weights(const Scores& exponents, int kv_start, u32 address) {
    constexpr int kPerWord = 4 / sizeof(Element), kPerPiece = 16 * kPerWord;
#pragma unroll
    for (int first = 0; first < Keys; first += kPerPiece) {
      WholeRow<kPerPiece> piece;
      piece.for_each([&](float& exponent, int, int i) { exponent = exponents.values[first + i]; });
      softmax_.accept(softmax_.weigh_in_place(piece));
      u32 words[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float* weights = piece.values + kPerWord * i;
        if constexpr (kPerWord == 2) {
          words[i] = Element::pack(weights[0], weights[1]);
        } else {
          words[i] = Element::pack({weights[0], weights[1]}, {weights[2], weights[3]});
        }
        if constexpr (Config::kDropout) {
          extras_.drop_pair(words[i], dropout_,
                            Dropout::counter(q_, kv_start) + Dropout::counter(0, first + 2 * i));
        }
      }
      store_row<16>(address + first / kPerWord, words);
    }
  }

  template <int Columns>
  static EXT_DEVICE void rescale(u32 address, float factor) {
#pragma unroll 1
    for (int first = 0; first < Columns; first += 32) {
      WholeRow<32> sums;
      load(sums, address + first);
      sums.scale_rows({factor});
      store_row<32>(address + first, reinterpret_cast<const u32*>(sums.values));
    }
  }

  const Args& args_;
  const Extras<Config>& extras_;
  const float log2_scale_;
  OnlineSoftmax<Element, 1> softmax_;
  TileMod<ScoreMod, Keys, Scores> score_mod_;
  Dropout dropout_;
  float product_scale_;
  int q_;
  bool rises_;
};

}  // namespace ext::sm100
