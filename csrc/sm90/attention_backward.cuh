// One pass of attention's backward on Hopper. attention/backward_passes.py combines the passes.
// attention_backward_producer.cuh says what a pass computes.
//
// Roles
//   scheduler  warp 0              claims tiles, reads the sparsity map, computes the mods' columns
//   producer   warp 1              one thread, which issues every TMA load
//   consumers  warpgroups 1 and 2  64 rows each, and half of dQ each
//
// A consumer's timetable. With kFusedDq they ping-pong, on named barriers 1 and 2.
//   tensor cores  | S, dP | the other's S, dP | dQ(n - 1), dV, dK | the other's dQ, dV, dK |
//   its warps     |       | P and dS          | send dQ, store dS | the next mask          |
// An MMA with both operands in shared memory takes all of its bandwidth, and a warp's own loads
// and stores wait. So those are all made beside dV and dK, whose A operands are in registers.
//
// Pipeline  full: arrivals; who waits              empty: arrivals; who waits
//   step    the scheduler; producer and consumers  8 consumer warps; the scheduler
//   rows    the producer and TMA; consumers        8 consumer warps, at a tile's end; the producer
//   qk, v   the producer and TMA; consumers        8 consumer warps; the producer
// dS has two buffers and no pipeline. A consumer takes a turn between storing dS(n) and the other's
// dQ(n), and between its own dQ(n) and the other's store of dS(n + 2). Barrier 3 ends a tile.
#pragma once

#include "sm90/attention_backward_producer.cuh"

namespace ext::sm90 {

template <class Config>
struct AttentionBackward {
  using Element = typename Config::Element;
  using Producer = BackwardProducer<Config>;
  using Params = typename Producer::Params;

  static constexpr int kRows = Producer::kRows, kColumns = Config::kColumns;
  static constexpr int kQkDim = Producer::kQkDim, kVDim = Producer::kVDim;
  static constexpr int kSteps = Producer::kSteps;
  static constexpr bool kQkGradient = Config::kQkGradient, kVGradient = Config::kVGradient;
  static constexpr bool kFusedDq = Config::kFusedDq;
  static_assert(!kFusedDq || (kQkGradient && kColumns % 64 == 0), "dS^T is an operand of 64 rows");

  // The consumers divide dQ by queries if there are enough, and otherwise by dims.
  static constexpr int kDqAccDim = kDqAccDimOf<Config>;
  static constexpr int kOwnDims = kColumns == 128 ? kDqAccDim : kDqAccDim / 2;

  using QkRows = typename Producer::QkRows;
  using VRows = typename Producer::VRows;
  using ScoreTile = Tile<kRows, kColumns>;

  struct Shared {
    QkRows qk_rows[Config::kRowStages];
    typename Producer::QkColumns qk_columns[Config::kStages];
    typename Producer::VColumns v_columns[Config::kVStages];
    Buffers<VRows, kQkGradient * Config::kRowStages> v_rows;
    Buffers<ScoreTile, 2 * kFusedDq> d_scores;
    Buffers<float4[kOwnDims * 4], 8 * kFusedDq> outgoing;
    alignas(16) QueryStats stats[Config::kStages][kColumns];
    BackwardStep<Config> steps[kSteps];
    StagedMods<Config, kColumns> staged[kSteps];
    Pipeline<kSteps> step_pipeline;
    Pipeline<Config::kRowStages> row_pipeline;
    Pipeline<Config::kStages> qk_pipeline;
    Pipeline<Config::kVStages> v_pipeline;
    ZeroFill zero_fill;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    if (!params.scheduler.has_tile_for_cta()) return;
    const int warp = warp_index();
    if (warp == 1 && elect_one()) {
      shared.step_pipeline.init(8), shared.row_pipeline.init(8);
      shared.qk_pipeline.init(8), shared.v_pipeline.init(8);
      shared.zero_fill.init();
      fence_barrier_init();
    }
    __syncthreads();
    if (warp < 4) {
      setmaxnreg_dec<Config::kProducerRegisters>();
      if (warp == 0) Producer::schedule(params, shared);
      if (warp == 1 && elect_one()) Producer::load(params, shared);
    } else {
      setmaxnreg_inc<Config::kConsumerRegisters>();
      Consumer(params, shared, warp >= 8).run();
    }
  }

  class Consumer {
   public:
    EXT_DEVICE Consumer(const Params& params, Shared& shared, bool is_second)
        : params_(params), shared_(shared), is_second_(is_second) {
      // Up to 12.8, ptxas serialises these passes' MMAs if an accumulator starts undefined.
      if (!kFusedDq) qk_acc_ = {}, v_acc_ = {};
    }

    EXT_DEVICE void run() {
      if (is_second_) ping_pong_arrive();
      for (look_ahead(0); !(next_flags_ & Step::kEnd); ++tile_) {
        shared_.row_pipeline.wait_full(tile_);
        while (!take_step()) shared_.step_pipeline.empty(n_++).arrive_as_warp();
        if (kFusedDq) add_last_dq();
        shared_.row_pipeline.empty(tile_).arrive_as_warp();
        if (kVGradient) {
          store_value_gradient(params_.in, step(), first_row(), params_.d_v, v_acc_);
        }
        if (kQkGradient) store_qk_gradient(params_.in, step(), first_row(), params_.d_qk, qk_acc_);
        shared_.step_pipeline.empty(n_++).arrive_as_warp();
      }
      if (!is_second_) ping_pong_wait();  // leaves no barrier half arrived at
      if (kFusedDq) bulk_wait_for_reads();
    }

   private:
    using Scores = Fragment<kColumns>;
    using Gradients = ScoreGradients<Config, kColumns>;
    // The next step's loads then share the wait for this one's stores. That gains 2% to 6% at narrow
    // dims. At wider ones, shared memory has no bandwidth to spare.
    static constexpr bool kLooksAheadEarly = kQkDim + kVDim < 256 && Config::kStages > 2;

    EXT_DEVICE const BackwardStep<Config>& step() const { return shared_.steps[n_ % kSteps]; }
    EXT_DEVICE int first_row() const {
      return 16 * (thread_index() / 32 - 4) + Scores::first_row();
    }
    EXT_DEVICE void ping_pong_wait() {
      if (kFusedDq) named_barrier_sync<1, 2, 256>(is_second_);
    }
    EXT_DEVICE void ping_pong_arrive() {
      if (kFusedDq) named_barrier_arrive<2, 1, 256>(is_second_);
    }

    EXT_DEVICE void look_ahead(u32 n) {
      await_step(n);
      read_statistics(n);
    }

    EXT_DEVICE void read_statistics(u32 n) {
      gradients_.read_ahead(shared_.stats[shared_.qk_pipeline.stage(n)]);
    }

    EXT_DEVICE void await_step(u32 n) {
      shared_.step_pipeline.wait_full(n);
      next_flags_ = __shfl_sync(kAllLanes, shared_.steps[n % kSteps].flags, 0);
      shared_.qk_pipeline.wait_full(n);
    }

    // True if it was the tile's last.
    EXT_DEVICE bool take_step() {
      const u32 flags = next_flags_;
      Operand<kColumns> probs, d_scores;
      find_gradients(flags, probs, d_scores);
      if (!kQkGradient) shared_.qk_pipeline.empty(n_).arrive_as_warp();
      if (kFusedDq && !(flags & Step::kFirst)) {
        Fragment<kOwnDims> dq_acc;
        float4* const target = kLooksAheadEarly ? own_dq_acc() : nullptr;
        ping_pong_wait();
        issue_dq(dq_acc, n_ - 1);
        issue_gradients(probs, d_scores, true);
        ping_pong_arrive();
        if (kLooksAheadEarly) await_step(n_ + 1);
        stage_dq</*MmaRunning=*/true>(dq_acc);
        if (kLooksAheadEarly) read_statistics(n_ + 1);
        share(d_scores);
        send_dq();
        if (kLooksAheadEarly) {
          last_target_ = target;
          release_step();
        } else {
          end_step();
        }
      } else {
        ping_pong_wait();
        issue_gradients(probs, d_scores, !(flags & Step::kFirst));
        ping_pong_arrive();
        share(d_scores);
        end_step();
      }
      return flags & Step::kLast;
    }

    EXT_DEVICE void find_gradients(u32 flags, Operand<kColumns>& probs,
                                   Operand<kColumns>& d_scores) {
      const auto& staged = shared_.staged[n_ % kSteps];
      const bool irregular = Gradients::is_irregular(flags);
      if (flags & Step::kNewHead) gradients_.start_head(params_.in, step(), first_row());
      const u64 masked_out =
          irregular ? gradients_.find_masked_out(params_.in, step(), staged, first_row()) : 0;
      Scores scores, d_probs;
      issue_scores(scores, d_probs);
      const typename Gradients::Context context = {
          params_.in,  step(),    staged, shared_.stats[shared_.qk_pipeline.stage(n_)],
          first_row(), masked_out};
      // It pays where the exponentials outlast the other consumer's MMAs.
      constexpr bool kExponentiatesEarly =
          Gradients::kExponentiatesEarly && kQkGradient && kColumns == 128;
      if constexpr (kExponentiatesEarly) {
        wgmma_wait<1>();
        fence_operand(scores.values);
        gradients_.subtract_row_maxima(context, flags, scores);
        // The branch within keeps ptxas from moving the next wait ahead of the exponentials.
        gradients_.exponentiate(context, opaque(irregular), scores);
      }
      wgmma_wait<0>();
      fence_operand(scores.values);
      if (kQkGradient) fence_operand(d_probs.values);
      if (!kVGradient) shared_.v_pipeline.empty(n_).arrive_as_warp();
      if (!kExponentiatesEarly) gradients_.subtract_row_maxima(context, flags, scores);
      gradients_.template finish<kExponentiatesEarly>(context, irregular, scores, d_probs, probs,
                                                      d_scores);
    }

    EXT_DEVICE void end_step() {
      if (kFusedDq) last_target_ = own_dq_acc();
      look_ahead(n_ + 1);
      release_step();
    }

    EXT_DEVICE void release_step() {
      wgmma_wait<0>();
      fence_accumulators();
      if (kVGradient) shared_.v_pipeline.empty(n_).arrive_as_warp();
      if (kQkGradient) shared_.qk_pipeline.empty(n_).arrive_as_warp();
    }

    template <class Rows, class Columns>
    EXT_DEVICE void issue_mma(Scores& result, const Rows* rows, const Columns* columns, int stage,
                              int dim, bool started) {
      const u32 a = Rows::descriptor(rows, shared_.row_pipeline.stage(tile_)) +
                    Rows::offset(64 * is_second_, 0);
      const u32 b = Columns::descriptor(columns, stage);
#pragma unroll
      for (int i = 0; i < dim; i += 16) {
        Wgmma<kColumns>::template issue<Element, false>(
            result.values, a + Rows::offset(0, i), b + Columns::offset(0, i), started || i > 0);
      }
    }

    EXT_DEVICE void issue_scores(Scores& scores, Scores& d_probs) {
      const bool has_d_probs = gradients_.start_d_probs(d_probs);
      if (has_d_probs) fence_operand(d_probs.values);
      ping_pong_wait();
      wgmma_fence();
      issue_mma(scores, shared_.qk_rows, shared_.qk_columns, shared_.qk_pipeline.stage(n_), kQkDim,
                false);
      wgmma_commit();
      shared_.v_pipeline.wait_full(n_);
      if constexpr (kQkGradient) {
        wgmma_fence();
        issue_mma(d_probs, &shared_.v_rows[0], shared_.v_columns, shared_.v_pipeline.stage(n_),
                  kVDim, has_d_probs);
        wgmma_commit();
      }
      ping_pong_arrive();
    }

    template <int Dim, class Columns>
    static EXT_DEVICE void accumulate(Fragment<Dim>& acc, const Operand<kColumns>& a,
                                      const Columns* columns, int stage, bool started) {
      const u32 b = Columns::descriptor(columns, stage);
#pragma unroll
      for (int i = 0; i < kColumns / 16; ++i) {
        Wgmma<Dim>::template issue<Element, true>(acc.values, a.words[i],
                                                  b + Columns::offset(16 * i, 0), started || i > 0);
      }
    }

    EXT_DEVICE void fence_accumulators() {
      if (kVGradient) fence_operand(v_acc_.values);
      if (kQkGradient) fence_operand(qk_acc_.values);
    }

    EXT_DEVICE void issue_gradients(Operand<kColumns>& probs, Operand<kColumns>& d_scores,
                                    bool started) {
      if (kVGradient) fence_operand(probs.words);
      if (kQkGradient) fence_operand(d_scores.words);
      fence_accumulators();
      wgmma_fence();
      if (kVGradient)
        accumulate(v_acc_, probs, shared_.v_columns, shared_.v_pipeline.stage(n_), started);
      if (kQkGradient)
        accumulate(qk_acc_, d_scores, shared_.qk_columns, shared_.qk_pipeline.stage(n_), started);
      wgmma_commit();
    }

    EXT_DEVICE int own_query() const { return kColumns == 128 ? 64 * is_second_ : 0; }
    EXT_DEVICE int own_dim() const { return kColumns == 128 ? 0 : kOwnDims * is_second_; }

    EXT_DEVICE void share(const Operand<kColumns>& d_scores) {
      if constexpr (kFusedDq) {
        shared_.d_scores[n_ % 2].store(d_scores, 16 * (thread_index() / 32 - 4));
        fence_async_proxy();  // also for the staged dQ
        __syncwarp();
      }
    }

    EXT_DEVICE void issue_dq(Fragment<kOwnDims>& acc, u32 n) {
      if constexpr (kFusedDq) {
        const u32 a =
            ScoreTile::descriptor(&shared_.d_scores[0], n % 2) + ScoreTile::offset(0, own_query());
        const u32 b = QkRows::descriptor(shared_.qk_rows, shared_.row_pipeline.stage(tile_)) +
                      QkRows::offset(0, own_dim());
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < kRows; key += 16) {
          Wgmma<kOwnDims>::template issue<Element, true, true>(
              acc.values, a + ScoreTile::offset(key, 0), b + QkRows::offset(key, 0), key > 0);
        }
        wgmma_commit();
      }
    }

    EXT_DEVICE float4* own_dq_acc() const {
      const int q = step().column_start + own_query() + 16 * (thread_index() / 32 % 4);
      if (!has_dq_acc(step(), q)) return nullptr;
      return dq_acc_at<kDqAccDim>(params_.dq_acc, params_.in.query_index(step(), q), own_dim());
    }

    template <bool MmaRunning>
    EXT_DEVICE void stage_dq(Fragment<kOwnDims>& acc) {
      if constexpr (kFusedDq) {
        bulk_wait_for_reads();
        __syncwarp();
        wgmma_wait<MmaRunning>();
        fence_operand(acc.values);
        float4* target = shared_.outgoing[thread_index() / 32 - 4] + thread_index() % 32;
#pragma unroll
        for (int i = 0; i < kOwnDims / 8; ++i)
          target[32 * i] = reinterpret_cast<float4*>(acc.values)[i];
      }
    }

    EXT_DEVICE void send_dq() {
      if constexpr (kFusedDq) {
        const auto& staged = shared_.outgoing[thread_index() / 32 - 4];
        if ((!Config::kPacked || last_target_) && elect_one())
          bulk_add(last_target_, staged, sizeof(staged));
        bulk_commit();
      }
    }

    EXT_DEVICE void add_last_dq() {
      Fragment<kOwnDims> acc;
      named_barrier_sync<3, 256>();
      issue_dq(acc, n_);
      stage_dq</*MmaRunning=*/false>(acc);
      fence_async_proxy();
      __syncwarp();
      if (!(step().flags & Step::kEmpty)) send_dq();
    }

    const Params& params_;
    Shared& shared_;
    const bool is_second_;
    u32 n_ = 0, tile_ = 0;  // how many steps, and tiles, came before
    u32 next_flags_;
    float4* last_target_;  // of the previous step's dQ
    Gradients gradients_;
    Fragment<kQkDim> qk_acc_;
    Fragment<kVDim> v_acc_;
  };
};

}  // namespace ext::sm90
