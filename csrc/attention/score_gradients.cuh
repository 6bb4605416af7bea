// The part of a backward step between its MMAs: from S = Q K^T and dP = dO V^T to the probabilities
// P and to dS, the gradient of the scaled logit. With Config::kKvStationary all four are
// transposed.
#pragma once

#include "attention/apply_mods.cuh"
#include "attention/backward_block_iterator.cuh"
#include "attention/table_gradients.cuh"

namespace ext {

// What is added to a query's scores and to its dP. `offset` is -lse, in base 2 unless there is a
// score_mod, and -infinity if no key is visible.
struct alignas(8) QueryStats {
  float offset, minus_delta;
};

// Whether a row's lse is too large to hold its statistics. Up to that, lse's error in a probability
// is below the probability's own rounding.
template <class Element>
EXT_DEVICE bool is_far(QueryStats stats) {
  return fabsf(stats.offset) > (Element::kIsBfloat ? 8192.f : 1024.f) &&
         stats.offset != -infinity();
}

// What the launches of one backward tell each other. backward_preprocess.cuh starts it.
struct BackwardControl {
  // `far_hint` gets this value if a row is far. No launch could clear it first, so it may also have
  // it by chance. That only costs a look at every row.
  static constexpr u32 kMayBeFar = 0x5fa2c0de;

  u32 tile_counters[3];  // one for each pass, since passes overlap
  u32 far_flag;          // Step::kFar if some rows have row_maxima
  u32 far_hint;
};

// What every backward kernel takes.
template <class Config>
struct BackwardInputs {
  AttentionSizes sizes;
  Extras<Config> extras;
  QueryStats* stats;  // [batch, heads, padded_q_len]
  float* row_maxima;  // likewise. Zero, but for far rows: see sm80/row_statistics.cuh
  BackwardControl* control;
  int padded_q_len;
  float scale, log2_scale;
  typename Config::ModArgs mod_args;

  EXT_DEVICE i64 query_index(const BackwardStep<Config>& step, int q) const {
    if constexpr (Config::kPacked)
      return i64(step.head) * padded_q_len + (step.sequence.padded_origin + q);
    return (i64(step.batch) * sizes.heads + step.head) * padded_q_len + q;
  }
};

// What a pass takes. `Input` is a tensor map, or a RowInput for cp.async.
template <class Config, class Input>
struct BackwardParams {
  Input qk_rows, v_rows, qk_columns, v_columns;
  RowOutput d_qk, d_v;
  float4* dq_acc;
  typename Config::Scheduler scheduler;
  typename Config::Blocks blocks;
  BackwardInputs<Config> in;
};

template <class Config, int Columns>
struct StagedMods {
  StagedColumns<typename Config::ScoreMod, Columns> score;
  StagedColumns<typename Config::MaskMod, Columns> mask;

  // Run by one whole warp.
  EXT_DEVICE void fill(const typename Config::ModArgs& args, const BackwardStep<Config>& step) {
    score.fill(args, step.batch, step.head, step.column_start);
    if (step.flags & Step::kNeedsMask) mask.fill(args, step.batch, step.head, step.column_start);
  }
};

template <class Config, int Columns>
class ScoreGradients {
  using Element = typename Config::Element;
  using ScoreMod = typename Config::ScoreMod;
  using MaskMod = typename Config::MaskMod;
  using Inputs = BackwardInputs<Config>;
  using Scores = Fragment<Columns>;
  using Staged = StagedMods<Config, Columns>;
  static constexpr bool kKvStationary = Config::kKvStationary;
  // With Config::kReadsAhead, the columns' QueryStats are read before the MMAs, and dP
  // starts from them. An MMA that is running leaves no bandwidth for other reads.
  static constexpr bool kStartsDProbs =
      Config::kReadsAhead && Config::kQkGradient && !Config::kDropout;
  static_assert(!Config::kReadsAhead || (kKvStationary && !ScoreMod::kRolled));

 public:
  EXT_DEVICE void read_ahead(const QueryStats* stats) {
    if constexpr (Config::kReadsAhead) {
#pragma unroll
      for (int pair = 0; pair < Columns / 8; ++pair) ahead_[pair] = two_columns(stats, pair);
    }
  }

  // Returns whether the MMA has to add to what is there.
  EXT_DEVICE bool start_d_probs(Scores& d_probs) const {
    if (kStartsDProbs)
      d_probs.for_each([&](float& x, int, int i) { x = ahead_[i / 2].of[i % 2].minus_delta; });
    return kStartsDProbs;
  }

  // `row` is the thread's first, within the tile.
  EXT_DEVICE void start_head(const Inputs& in, const BackwardStep<Config>& step, int row) {
    row += step.row_start;
    score_mod_.start(in.mod_args, step.batch, step.head, row);
    dropout_ = in.extras.dropout(in.sizes, step.batch, step.head);
    if constexpr (!kKvStationary) {
      row_stats_[0] = in.stats[in.query_index(step, row)];
      row_stats_[1] = in.stats[in.query_index(step, row + 8)];
    }
  }

  // A bit for each score that is masked out.
  EXT_DEVICE u64 find_masked_out(const Inputs& in, const BackwardStep<Config>& step,
                                 const Staged& staged, int row) const {
    static_assert(Columns <= 128, "a thread's scores have a bit each");
    const Corner corner(step, row);
    u64 masked_out = 0;
    if (MaskMod::kActive && (step.flags & Step::kNeedsMask)) {
      RowValues<MaskMod> mask;
      mask.start(in.mod_args, step.batch, step.head, corner.row);
#pragma unroll(MaskMod::kRolled ? 1 : Scores::kPerRow)
      for (int i = 0; i < Scores::kPerRow; ++i) {
        if (MaskMod::kHasColumns && i % 8 == 0) __syncwarp();  // as in TileMod::apply
        const auto column = staged.mask.at(Scores::first_column() + Scores::column_offset(i));
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const float kept =
              MaskMod::apply(in.mod_args, mask.head, mask.rows[r], column, 0.f, corner.at(r, i));
          if (kept != 0.f) masked_out |= 1ull << bit(r, i);
        }
      }
    }
    if (step.flags & Step::kBoundary) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int at = corner.row + Scores::row_offset(r);
        const Sequence<Config>& sequence = step.sequence;
        const bool exists = at < (kKvStationary ? sequence.length : sequence.query_end(in.sizes));
        const int first = kKvStationary ? at - sequence.diagonal : sequence.begin_for(at);
        const int end = !exists         ? (kKvStationary ? sequence.query_begin() : 0)
                        : kKvStationary ? sequence.end_seeing(in.sizes, at)
                                        : sequence.end_for(at);
        const u32 visible =
            columns_before(end - corner.column) & ~columns_before(first - corner.column);
        masked_out |= u64(~visible & columns_before(Columns)) << bit(r, 0);
      }
    }
    return masked_out;
  }

  struct Context {
    const Inputs& in;
    const BackwardStep<Config>& step;
    const Staged& staged;
    const QueryStats* column_stats;  // of the step's queries, if they are its columns
    int row;
    u64 masked_out;
    bool is_repeat = false;  // another warp has the same scores, and adds to the tables for both
  };

  // Whether a step needs the slower form of `exponentiate` and `finish`.
  static EXT_DEVICE bool is_irregular(u32 flags) {
    return flags & (Step::kNeedsMask | Step::kBoundary | (ScoreMod::kActive ? Step::kFar : 0));
  }

  // Turns the logits into the scores that the softmax saw.
  EXT_DEVICE void modify(const Context& at, Scores& scores) const {
    const Corner corner(at.step, at.row);
    Scores in_memory;
    Scores& work = ScoreMod::kRolled ? in_memory : scores;
    if (ScoreMod::kRolled) copy(in_memory, scores);
    for_each_score(at, [&](int r, int i, QueryStats) {
      const float score = differentiate(at, r, i, work.at(r, i), corner.at(r, i)).score;
      work.at(r, i) = at.masked_out >> bit(r, i) & 1 ? -infinity() : score;
    });
    if (ScoreMod::kRolled) copy(scores, in_memory);
  }

  // Comes before `exponentiate` or `finish`. With a score_mod, those subtract the maxima
  // themselves.
  EXT_DEVICE void subtract_row_maxima(const Context& at, u32 flags, Scores& logits) const {
    if (ScoreMod::kActive || !(flags & Step::kFar)) return;
    const FarRows far = {true, true, first_row_max(at)};
    logits.for_each([&](float& x, int r, int i) { x = far.relative(x, r, i); });
  }

  // Whether `exponentiate` can run ahead, while dP is still being computed.
  static constexpr bool kExponentiatesEarly =
      !ScoreMod::kDerivativesNeedScore && !ScoreMod::kRolled;

  // Turns the logits into probabilities.
  EXT_DEVICE void exponentiate(const Context& at, bool irregular, Scores& scores) const {
    const Corner corner(at.step, at.row);
    const auto all = [&](u64 masked_out, FarRows far) {
      for_each_score(at, [&](int r, int i, QueryStats stats) {
        float& score = scores.at(r, i);
        score =
            masked_out >> bit(r, i) & 1
                ? 0.f
                : prob(at,
                       far.relative(differentiate(at, r, i, score, corner.at(r, i)).score, r, i),
                       stats);
      });
    };
    irregular ? all(at.masked_out, far_rows(at)) : all(0, {});
  }

  // Takes the logits, or else the probabilities. Also adds to the gradients of learned tables.
  template <bool HasProbs>
  EXT_DEVICE void finish(const Context& at, bool irregular, Scores& scores, Scores& d_probs,
                         Operand<Columns>& probs, Operand<Columns>& d_scores) const {
    const Corner corner(at.step, at.row);
    const u32 counter = corner.dropout_counter();
    TableGradients<ScoreMod, Columns> tables;
    const auto all = [&](u64 masked_out, FarRows far, Scores& scores, Scores& d_probs) {
      for_each_score(at, [&](int r, int i, QueryStats stats) {
        float &score = scores.at(r, i), &d_prob = d_probs.at(r, i);
        const auto mod = differentiate(at, r, i, score, corner.at(r, i));
        const bool is_masked_out = masked_out >> bit(r, i) & 1;
        if (!HasProbs) score = is_masked_out ? 0.f : prob(at, far.relative(mod.score, r, i), stats);
        const bool dropped = is_dropped(at, counter, r, i);
        if (Config::kDropout) d_prob = dropped ? 0.f : d_prob * at.in.extras.keep_scale;
        // A masked-out score's dP and derivatives may be NaN.
        const float d_score = score * (kStartsDProbs ? d_prob : d_prob + stats.minus_delta);
        d_prob = is_masked_out ? 0.f : d_score * mod.derivative;
        if (dropped) score = 0.f;
#pragma unroll
        for (int g = 0; g < ScoreMod::kGradientTables; ++g) {
          tables.add(g, r, i,
                     is_masked_out || at.is_repeat ? 0.f : d_score * mod.tables[g].derivative,
                     mod.tables[g].gradient);
        }
      });
    };
    const auto round = [&] {
      scores.template pack<Element>(probs);
      d_probs.template pack<Element>(d_scores);
    };
    if constexpr (ScoreMod::kRolled) {
      Scores in_memory[2];
      copy(in_memory[0], scores), copy(in_memory[1], d_probs);
      all(at.masked_out, far_rows(at), in_memory[0], in_memory[1]);
      copy(scores, in_memory[0]), copy(d_probs, in_memory[1]);
      round();
    } else if (irregular) {
      all(at.masked_out, far_rows(at), scores, d_probs), round();
    } else {
      all(0, {}, scores, d_probs), round();
    }
    tables.flush([&](int g, int r, int i, int across) {
      const bool by_distance = ScoreMod::reach(g) == kByDistance;
      return differentiate(at, r, i, 0.f, by_distance ? corner.diagonal(across) : corner.at(r, i))
          .tables[g]
          .gradient;
    });
  }

  // `finish` in two phases, for a kernel that hands P on before dP exists. Between them a thread
  // keeps one value for each score, which is too little for the gradients of learned tables.
  static constexpr bool kHasTwoPhases = ScoreMod::kGradientTables == 0 && !ScoreMod::kRolled;

  // Turns the logits into the factors of dS: P times the mod's derivative. Returns a bit for each
  // score that dropout drops.
  EXT_DEVICE u64 find_probs(const Context& at, bool irregular, Scores& scores,
                            Operand<Columns>& probs) const {
    const Corner corner(at.step, at.row);
    const u32 counter = corner.dropout_counter();
    u64 dropped = 0;
    const auto all = [&](u64 masked_out, FarRows far) {
      Scores kept;
      for_each_score(at, [&](int r, int i, QueryStats stats) {
        const auto mod = differentiate(at, r, i, scores.at(r, i), corner.at(r, i));
        const bool drops = is_dropped(at, counter, r, i);
        const float p =
            masked_out >> bit(r, i) & 1 ? 0.f : prob(at, far.relative(mod.score, r, i), stats);
        scores.at(r, i) = p * mod.derivative;
        kept.at(r, i) = drops ? 0.f : p;
        dropped |= u64(drops) << bit(r, i);
      });
      kept.template pack<Element>(probs);
    };
    irregular ? all(at.masked_out, far_rows(at)) : all(0, {});
    return dropped;
  }

  EXT_DEVICE void find_d_scores(const Context& at, bool irregular, u64 dropped, Scores& factors,
                                Scores& d_probs, Operand<Columns>& d_scores) const {
    const auto all = [&](u64 masked_out) {
      for_each_score(at, [&](int r, int i, QueryStats stats) {
        float& d_prob = d_probs.at(r, i);
        if (Config::kDropout)
          d_prob = dropped >> bit(r, i) & 1 ? 0.f : d_prob * at.in.extras.keep_scale;
        // A masked-out score's dP and factor may be NaN.
        d_prob =
            masked_out >> bit(r, i) & 1 ? 0.f : factors.at(r, i) * (d_prob + stats.minus_delta);
      });
      d_probs.template pack<Element>(d_scores);
    };
    irregular ? all(at.masked_out) : all(0);
  }

 private:
  // The thread's first row and first column in a step.
  struct Corner {
    int row, column, distance;

    EXT_DEVICE Corner(const BackwardStep<Config>& step, int row_in_tile)
        : row(step.row_start + row_in_tile),
          column(step.column_start + Scores::first_column()),
          distance(opaque(kKvStationary ? row - column : column - row)) {}

    EXT_DEVICE Position at(int r, int i) const {
      const int down = Scores::row_offset(r), right = Scores::column_offset(i);
      const int further = kKvStationary ? down - right : right - down;
      return {kKvStationary ? column + right : row + down,
              kKvStationary ? row + down : column + right, distance + further,
              float(distance) + float(further)};
    }

    EXT_DEVICE u32 dropout_counter() const { return counter_of(row, column); }

    EXT_DEVICE Position diagonal(int across) const {
      across -= Scores::first_column() - Scores::first_row();
      const int moved = kKvStationary ? distance - across : distance + across;
      return {0, 0, moved, float(moved)};
    }
  };

  struct FarRows {
    bool may_exist, exist;    // the first is known to the compiler
    const float* row_maxima;  // from the thread's first query on

    // A mod may come out an ulp higher here than for the row's maximum, which must not overflow.
    EXT_DEVICE float relative(float score, int r, int i) const {
      if (!may_exist) return score;
      const int query = kKvStationary ? Scores::column_offset(i) : Scores::row_offset(r);
      const float row_max = exist ? __ldg(row_maxima + query) : 0.f;
      return fminf(__fsub_rn(score, row_max), row_max == 0.f ? infinity() : 0.f);
    }
  };

  static EXT_DEVICE const float* first_row_max(const Context& at) {
    const int query =
        kKvStationary ? at.step.column_start + Scores::first_column() : at.step.row_start + at.row;
    // The one step of a tile that sees nothing lies beyond the queries.
    const int within = at.step.flags & Step::kEmpty ? at.step.sequence.query_begin() : query;
    return at.in.row_maxima + at.in.query_index(at.step, within);
  }

  static EXT_DEVICE FarRows far_rows(const Context& at) {
    return {ScoreMod::kActive, bool(at.step.flags & Step::kFar), first_row_max(at)};
  }

  struct alignas(16) TwoQueries {
    QueryStats of[2];
  };

  static EXT_DEVICE TwoQueries two_columns(const QueryStats* stats, int pair) {
    return reinterpret_cast<const TwoQueries*>(stats + Scores::first_column())[4 * pair];
  }

  template <class Visit>
  EXT_DEVICE void for_each_score(const Context& at, Visit visit) const {
#pragma unroll(ScoreMod::kRolled ? 1 : Columns / 8)
    for (int pair = 0; pair < Columns / 8; ++pair) {
      if (ScoreMod::kHasColumns && pair % 2 == 0) __syncwarp();  // as in TileMod::apply
      TwoQueries stats = kKvStationary ? two_columns(at.column_stats, pair)
                                       : TwoQueries{row_stats_[0], row_stats_[1]};
      if (Config::kReadsAhead)
        stats.of[0].offset = ahead_[pair].of[0].offset,
        stats.of[1].offset = ahead_[pair].of[1].offset;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        visit(j / 2, 2 * pair + j % 2, stats.of[kKvStationary ? j % 2 : j / 2]);
    }
  }

  EXT_DEVICE auto differentiate(const Context& at, int r, int i, float logit,
                                Position position) const {
    const auto column = at.staged.score.at(Scores::first_column() + Scores::column_offset(i));
    return ScoreMod::differentiate(at.in.mod_args, score_mod_.head, score_mod_.rows[r], column,
                                   logit, position);
  }

  // A mod's scores, finfo.min for one, may overflow if they are scaled first.
  static EXT_DEVICE float prob(const Context& at, float score, QueryStats stats) {
    return fast_exp2(ScoreMod::kActive ? (score + stats.offset) * kLog2E
                                       : fmaf(score, at.in.log2_scale, stats.offset));
  }

  static EXT_DEVICE constexpr u32 counter_of(int row, int column) {
    return kKvStationary ? Dropout::counter(column, row) : Dropout::counter(row, column);
  }

  EXT_DEVICE bool is_dropped(const Context& at, u32 corner_counter, int r, int i) const {
    const u32 offset = counter_of(Scores::row_offset(r), Scores::column_offset(i));
    return Config::kDropout && !at.in.extras.keeps(dropout_, corner_counter + offset);
  }

  static EXT_DEVICE constexpr int bit(int row, int i) { return row * Scores::kPerRow + i; }

  // A bit for each of the thread's columns whose offset is below `end`.
  static EXT_DEVICE u32 columns_before(int end) {
    end = min(max(end, 0), Columns);
    return (1ull << (end / 8 * 2 + min(end % 8, 2))) - 1;
  }

  static EXT_DEVICE void copy(Scores& to, const Scores& from) {
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) to.values[i] = from.values[i];
  }

  RowValues<ScoreMod> score_mod_;
  Dropout dropout_;
  QueryStats row_stats_[2];
  TwoQueries ahead_[Config::kReadsAhead ? Columns / 8 : 1];
};

}  // namespace ext
