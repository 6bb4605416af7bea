// One pass of attention's backward on Hopper. attention/plans/backward.py combines the passes.
//
// 128 rows stay resident while blocks of columns stream past (backward_walk.cuh). Each side has a
// "qk" tile and a "v" tile: K and V for keys, Q and dO for queries. The Config picks the sums:
//
//   always        S  = resident qk x streamed qk^T
//   kQkSums       dP = resident v x streamed v^T;  sums += dS x streamed qk   (dK, or else dQ)
//   kValueSums    dV += P x streamed v
//   kAddsQueries  dQ += dS^T x resident qk, added to fp32 sums in global memory
//
// Roles
//   walker     warp 0              claims tiles, reads the coverage, computes the mods' columns
//   loader     warp 1              one thread, which issues every TMA load
//   consumers  warpgroups 1 and 2  64 rows each, and half of dQ each
//
// A consumer's timetable. With kAddsQueries they take turns, on named barriers 1 and 2.
//   tensor cores  | S, dP | the other's S, dP | dQ(n - 1), dV, dK | the other's dQ, dV, dK |
//   its warps     |       | P and dS          | send dQ, store dS | the next mask          |
// A product with both operands in shared memory takes all of its bandwidth, and a warp's own loads
// and stores wait. So those are all made beside dV and dK, whose left operands are in registers.
//
// Ring      full: arrivals; who waits             empty: arrivals; who waits
//   step    the walker; loader and consumers      8 consumer warps; the walker
//   rows    the loader and TMA; consumers         8 consumer warps, at a tile's end; the loader
//   qk, v   the loader and TMA; consumers         8 consumer warps; the loader
// dS has two buffers and no ring. A consumer takes a turn between storing dS(n) and the other's
// dQ(n), and between its own dQ(n) and the other's store of dS(n + 2). Barrier 3 ends a tile.
#pragma once

#include "common/backward_ends.cuh"
#include "sm90/tile.cuh"

namespace ext::sm90 {

template <class Config>
struct AttentionBackward {
  using Element = typename Config::Element;

  static constexpr int kRows = 128;
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kQkDim = (Config::kQkDim + 15) / 16 * 16;
  static constexpr int kVDim = (Config::kVDim + 15) / 16 * 16;
  static constexpr int kSteps = 4;
  static constexpr bool kKeysStay = Config::kKeysStay, kQkSums = Config::kQkSums;
  static constexpr bool kValueSums = Config::kValueSums, kAddsQueries = Config::kAddsQueries;
  static_assert(kKeysStay || !(kValueSums || kAddsQueries), "those sums need resident keys");
  static_assert(!kAddsQueries || (kQkSums && kColumns % 64 == 0), "dS^T is an operand of 64 rows");

  // The consumers divide dQ by queries if there are enough, and otherwise by dims.
  static constexpr int kSumsDim = (kQkDim + 63) / 64 * 64;
  static constexpr int kOwnDims = kColumns == 128 ? kSumsDim : kSumsDim / 2;

  using QkRows = Tile<kRows, kQkDim>;
  using VRows = Tile<kRows, kVDim>;
  using QkColumns = Tile<kColumns, kQkDim>;
  using VColumns = Tile<kColumns, kVDim>;
  using ScoreTile = Tile<kRows, kColumns>;

  struct Params {
    TensorMap qk_rows, v_rows, qk_columns, v_columns;
    RowOutput d_qk, d_v;
    float4* query_sums;
    TileOrder order;
    typename Config::Blocks blocks;
    BackwardInputs<Config> in;
  };

  struct Shared {
    QkRows qk_rows[Config::kRowStages];
    QkColumns qk_columns[Config::kStages];
    VColumns v_columns[Config::kVStages];
    Buffers<VRows, kQkSums * Config::kRowStages> v_rows;
    Buffers<ScoreTile, 2 * kAddsQueries> d_scores;
    Buffers<float4[kOwnDims * 4], 8 * kAddsQueries> outgoing;
    alignas(16) QueryStats stats[Config::kStages][kColumns];
    BackwardStep steps[kSteps];
    StagedMods<Config, kColumns> staged[kSteps];
    Ring<kSteps> step_ring;
    Ring<Config::kRowStages> row_ring;
    Ring<Config::kStages> qk_ring;
    Ring<Config::kVStages> v_ring;
    Scrubber scrubber;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (warp == 1 && elect_one()) {
      shared.step_ring.init(8), shared.row_ring.init(8);
      shared.qk_ring.init(8), shared.v_ring.init(8);
      shared.scrubber.init();
      fence_barrier_init();
    }
    __syncthreads();
    if (warp < 4) {
      shrink_registers<Config::kProducerRegisters>();
      if (warp == 0) walk(params, shared);
      if (warp == 1 && elect_one()) load(params, shared);
    } else {
      grow_registers<Config::kConsumerRegisters>();
      Consumer(params, shared, warp >= 8).run();
    }
  }

  static EXT_DEVICE void walk(const Params& params, Shared& shared) {
    const AttentionSizes& sizes = params.in.sizes;
    const u32 far = *params.in.far_flag;
    u32 n = 0;
    const auto publish = [&](const BackwardStep& step) {
      if ((step.flags & Step::kFirst) && elect_one()) {
        const int head = kKeysStay ? step.kv_head : step.head;
        QkRows::prefetch(params.qk_rows, step.row_start, head, step.batch);
        if (kQkSums) VRows::prefetch(params.v_rows, step.row_start, head, step.batch);
      }
      shared.step_ring.wait_empty(n);
      if (elect_one()) shared.steps[n % kSteps] = step;
      shared.staged[n % kSteps].fill(params.in.mod_args, step);
      shared.step_ring.full(n++).arrive_as_warp();
    };
    for (u32 index = blockIdx.x; index < params.order.tiles; index = params.order.claim_next()) {
      BackwardWalk<kRows, kColumns, kKeysStay> walk(sizes, params.in.extras, params.order, index);
      bool more = walk.advance(sizes, params.blocks);
      u32 first = Step::kFirst;
      do {
        BackwardStep step = walk.step;
        more = more && walk.advance(sizes, params.blocks);
        step.flags |= far | first | (more ? 0 : Step::kLast);
        publish(step);
        first = 0;
      } while (more);
    }
    shared.step_ring.wait_empty(n);
    if (elect_one()) shared.steps[n % kSteps].flags = Step::kEnd;
    shared.step_ring.full(n).arrive_as_warp();
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    for (u32 n = 0, tiles = 0;; ++n) {
      shared.step_ring.wait_full(n);
      const BackwardStep step = shared.steps[n % kSteps];
      const int column = step.column_start, column_head = kKeysStay ? step.head : step.kv_head;
      const int qk = shared.qk_ring.stage(n);
      shared.qk_ring.wait_empty(n);
      // The consumers look ahead to the end as to any step.
      if (step.flags & Step::kEnd) return shared.qk_ring.full(n).arrive();
      if (kKeysStay) {
        fence_async_proxy();  // after the consumers' ordinary loads of the stats
        const int q = step.flags & BackwardStep::kEmpty ? 0 : column;
        shared.qk_ring.full(n).expect(sizeof(shared.stats[0]));
        bulk_load(shared.stats[qk], params.in.stats + params.in.query_index(step, q),
                  sizeof(shared.stats[0]), shared.qk_ring.full(n));
      }
      // Keys beyond the valid ones are multiplied by zero for dQ, so they must be finite.
      shared.scrubber.template load<Config::kLengths && !kKeysStay>(
          shared.qk_columns[qk], params.qk_columns, shared.qk_ring.full(n), column, column_head,
          step.batch, step.limits.length);
      shared.v_ring.wait_empty(n);
      shared.v_columns[shared.v_ring.stage(n)].load(params.v_columns, shared.v_ring.full(n), column,
                                                    column_head, step.batch);
      if (!(step.flags & Step::kFirst)) continue;
      const int stage = shared.row_ring.stage(tiles), head = kKeysStay ? step.kv_head : step.head;
      Barrier& full = shared.row_ring.full(tiles);
      shared.row_ring.wait_empty(tiles++);
      if constexpr (kQkSums) {
        shared.v_rows[stage].template load</*Arrives=*/false>(params.v_rows, full, step.row_start,
                                                              head, step.batch);
      }
      shared.scrubber.template load<Config::kLengths && kAddsQueries>(
          shared.qk_rows[stage], params.qk_rows, full, step.row_start, head, step.batch,
          step.limits.length);
    }
  }

  class Consumer {
   public:
    EXT_DEVICE Consumer(const Params& params, Shared& shared, bool is_second)
        : params_(params), shared_(shared), is_second_(is_second) {}

    EXT_DEVICE void run() {
      if (is_second_) pass_turn();
      for (look_ahead(0); !(next_flags_ & Step::kEnd); ++tile_) {
        shared_.row_ring.wait_full(tile_);
        while (!take_step()) shared_.step_ring.empty(n_++).arrive_as_warp();
        if (kAddsQueries) add_last_query_sums();
        shared_.row_ring.empty(tile_).arrive_as_warp();
        if (kValueSums) {
          store_value_gradient(params_.in, step(), first_row(), params_.d_v, value_sums_);
        }
        if (kQkSums) store_qk_gradient(params_.in, step(), first_row(), params_.d_qk, qk_sums_);
        shared_.step_ring.empty(n_++).arrive_as_warp();
      }
      if (!is_second_) await_turn();  // leaves no barrier half arrived at
      if (kAddsQueries) bulk_wait_for_reads();
    }

   private:
    using Scores = Fragment<kColumns>;
    using Gradients = ScoreGradients<Config, kColumns>;

    EXT_DEVICE const BackwardStep& step() const { return shared_.steps[n_ % kSteps]; }
    EXT_DEVICE int first_row() const {
      return 16 * (thread_index() / 32 - 4) + Scores::first_row();
    }
    EXT_DEVICE void await_turn() {
      if (kAddsQueries) named_barrier_sync<1, 2, 256>(is_second_);
    }
    EXT_DEVICE void pass_turn() {
      if (kAddsQueries) named_barrier_arrive<2, 1, 256>(is_second_);
    }

    EXT_DEVICE void look_ahead(u32 n) {
      shared_.step_ring.wait_full(n);
      next_flags_ = __shfl_sync(kAllLanes, shared_.steps[n % kSteps].flags, 0);
      shared_.qk_ring.wait_full(n);
      gradients_.read_ahead(shared_.stats[shared_.qk_ring.stage(n)]);
    }

    // True if it was the tile's last.
    EXT_DEVICE bool take_step() {
      const u32 flags = next_flags_;
      Operand<kColumns> weights, d_scores;
      find_gradients(flags, weights, d_scores);
      if (!kQkSums) shared_.qk_ring.empty(n_).arrive_as_warp();
      if (kAddsQueries && !(flags & Step::kFirst)) {
        Fragment<kOwnDims> query_sums;
        await_turn();
        issue_query_sums(query_sums, n_ - 1);
        issue_sums(weights, d_scores, true);
        pass_turn();
        stage_query_sums</*SumsRunning=*/true>(query_sums);
        share(d_scores);
        send_query_sums();
        end_step();
      } else {
        await_turn();
        issue_sums(weights, d_scores, !(flags & Step::kFirst));
        pass_turn();
        share(d_scores);
        end_step();
      }
      return flags & Step::kLast;
    }

    EXT_DEVICE void find_gradients(u32 flags, Operand<kColumns>& weights,
                                   Operand<kColumns>& d_scores) {
      const auto& staged = shared_.staged[n_ % kSteps];
      const bool irregular = Gradients::is_irregular(flags);
      if (flags & BackwardStep::kNewHead) gradients_.start_head(params_.in, step(), first_row());
      const u64 hidden =
          irregular ? gradients_.find_hidden(params_.in, step(), staged, first_row()) : 0;
      Scores scores, d_weights;
      issue_scores(scores, d_weights);
      const typename Gradients::Context context = {
          params_.in,  step(), staged, shared_.stats[shared_.qk_ring.stage(n_)],
          first_row(), hidden};
      // It pays where the exponentials outlast the other consumer's products.
      constexpr bool kWeighsEarly = Gradients::kWeighsEarly && kQkSums && kColumns == 128;
      if constexpr (kWeighsEarly) {
        wgmma_wait<1>();
        pin(scores.values);
        gradients_.subtract_references(context, flags, scores);
        // The branch within keeps ptxas from moving the next wait ahead of the exponentials.
        gradients_.weigh(context, opaque(irregular), scores);
      }
      wgmma_wait<0>();
      pin(scores.values);
      if (kQkSums) pin(d_weights.values);
      if (!kValueSums) shared_.v_ring.empty(n_).arrive_as_warp();
      if (!kWeighsEarly) gradients_.subtract_references(context, flags, scores);
      gradients_.template finish<kWeighsEarly>(context, irregular, scores, d_weights, weights,
                                               d_scores);
    }

    EXT_DEVICE void end_step() {
      if (kAddsQueries) last_target_ = own_query_sums();
      look_ahead(n_ + 1);
      wgmma_wait<0>();
      pin_sums();
      if (kValueSums) shared_.v_ring.empty(n_).arrive_as_warp();
      if (kQkSums) shared_.qk_ring.empty(n_).arrive_as_warp();
    }

    template <class Rows, class Columns>
    EXT_DEVICE void issue_product(Scores& product, const Rows* rows, const Columns* columns,
                                  int stage, int dim, bool started) {
      const u32 a =
          Rows::descriptor(rows, shared_.row_ring.stage(tile_)) + Rows::offset(64 * is_second_, 0);
      const u32 b = Columns::descriptor(columns, stage);
#pragma unroll
      for (int i = 0; i < dim; i += 16) {
        Wgmma<kColumns>::template issue<Element, false>(
            product.values, a + Rows::offset(0, i), b + Columns::offset(0, i), started || i > 0);
      }
    }

    EXT_DEVICE void issue_scores(Scores& scores, Scores& d_weights) {
      const bool has_weights = gradients_.start_d_weights(d_weights);
      if (has_weights) pin(d_weights.values);
      await_turn();
      wgmma_fence();
      issue_product(scores, shared_.qk_rows, shared_.qk_columns, shared_.qk_ring.stage(n_), kQkDim,
                    false);
      wgmma_commit();
      shared_.v_ring.wait_full(n_);
      if constexpr (kQkSums) {
        wgmma_fence();
        issue_product(d_weights, &shared_.v_rows[0], shared_.v_columns, shared_.v_ring.stage(n_),
                      kVDim, has_weights);
        wgmma_commit();
      }
      pass_turn();
    }

    template <int Dim, class Columns>
    static EXT_DEVICE void accumulate(Fragment<Dim>& sums, const Operand<kColumns>& a,
                                      const Columns* columns, int stage, bool started) {
      const u32 b = Columns::descriptor(columns, stage);
#pragma unroll
      for (int i = 0; i < kColumns / 16; ++i) {
        Wgmma<Dim>::template issue<Element, true>(sums.values, a.words[i],
                                                  b + Columns::offset(16 * i, 0), started || i > 0);
      }
    }

    EXT_DEVICE void pin_sums() {
      if (kValueSums) pin(value_sums_.values);
      if (kQkSums) pin(qk_sums_.values);
    }

    EXT_DEVICE void issue_sums(Operand<kColumns>& weights, Operand<kColumns>& d_scores,
                               bool started) {
      if (kValueSums) pin(weights.words);
      if (kQkSums) pin(d_scores.words);
      pin_sums();
      wgmma_fence();
      if (kValueSums)
        accumulate(value_sums_, weights, shared_.v_columns, shared_.v_ring.stage(n_), started);
      if (kQkSums)
        accumulate(qk_sums_, d_scores, shared_.qk_columns, shared_.qk_ring.stage(n_), started);
      wgmma_commit();
    }

    EXT_DEVICE int own_query() const { return kColumns == 128 ? 64 * is_second_ : 0; }
    EXT_DEVICE int own_dim() const { return kColumns == 128 ? 0 : kOwnDims * is_second_; }

    EXT_DEVICE void share(const Operand<kColumns>& d_scores) {
      if constexpr (kAddsQueries) {
        shared_.d_scores[n_ % 2].store(d_scores, 16 * (thread_index() / 32 - 4));
        fence_async_proxy();  // also for the staged sums
        __syncwarp();
      }
    }

    EXT_DEVICE void issue_query_sums(Fragment<kOwnDims>& sums, u32 n) {
      if constexpr (kAddsQueries) {
        const u32 a =
            ScoreTile::descriptor(&shared_.d_scores[0], n % 2) + ScoreTile::offset(0, own_query());
        const u32 b = QkRows::descriptor(shared_.qk_rows, shared_.row_ring.stage(tile_)) +
                      QkRows::offset(0, own_dim());
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < kRows; key += 16) {
          Wgmma<kOwnDims>::template issue<Element, true, true>(
              sums.values, a + ScoreTile::offset(key, 0), b + QkRows::offset(key, 0), key > 0);
        }
        wgmma_commit();
      }
    }

    EXT_DEVICE float4* own_query_sums() const {
      const int q = step().column_start + own_query() + 16 * (thread_index() / 32 % 4);
      return query_sums_at<kSumsDim>(params_.query_sums, params_.in.query_index(step(), q),
                                     own_dim());
    }

    template <bool SumsRunning>
    EXT_DEVICE void stage_query_sums(Fragment<kOwnDims>& sums) {
      if constexpr (kAddsQueries) {
        bulk_wait_for_reads();
        __syncwarp();
        wgmma_wait<SumsRunning>();
        pin(sums.values);
        float4* target = shared_.outgoing[thread_index() / 32 - 4] + thread_index() % 32;
#pragma unroll
        for (int i = 0; i < kOwnDims / 8; ++i)
          target[32 * i] = reinterpret_cast<float4*>(sums.values)[i];
      }
    }

    EXT_DEVICE void send_query_sums() {
      if constexpr (kAddsQueries) {
        const auto& staged = shared_.outgoing[thread_index() / 32 - 4];
        if (elect_one()) bulk_add(last_target_, staged, sizeof(staged));
        bulk_commit();
      }
    }

    EXT_DEVICE void add_last_query_sums() {
      Fragment<kOwnDims> sums;
      named_barrier_sync<3, 256>();
      issue_query_sums(sums, n_);
      stage_query_sums</*SumsRunning=*/false>(sums);
      fence_async_proxy();
      __syncwarp();
      if (!(step().flags & BackwardStep::kEmpty)) send_query_sums();
    }

    const Params& params_;
    Shared& shared_;
    const bool is_second_;
    u32 n_ = 0, tile_ = 0;  // how many steps, and tiles, came before
    u32 next_flags_;
    float4* last_target_;  // of the previous step's dQ
    Gradients gradients_;
    Fragment<kQkDim> qk_sums_;
    Fragment<kVDim> value_sums_;
  };
};

}  // namespace ext::sm90
