// The consumers of Hopper's attention forward for FP8 values of more than 192 columns.
// attention_forward.cuh has the other roles.
//
// FP8 wgmma keeps 13 fraction bits of its accumulators and drops the rest. So each block's P V
// starts from zero, and is added to fp32 accumulators by the FMA that rescales them. Since
// rescaling is then free, every block takes its maximum, and the largest probability can lie at the
// top of e4m3's range.
//
// Eight constant rows lie ahead of V^T: 1, 1.125 and so on, one for each of e4m3's mantissas. They
// give each row's denominator from the same rounded probabilities, through the same accumulator, as
// its numerators. Within one block, up to 1.5% of a sum is still dropped behind a dominant
// probability, and how much depends on the value's mantissa. Where the eight differ, a result is
// divided by the one that was truncated as it was. lse comes from the unrounded probabilities.
//
// A consumer's timetable for step n. S and a partial sum share registers, so V comes in two chunks.
//   tensor cores  | P V |     | P V |     | S = Q K(n) |
//   its warps           | add |     | add |            | mods, softmax, round to P(n) |
#pragma once

#include "sm90/attention_consumer.cuh"

namespace ext::sm90 {

template <class Kernel, class Config>
class Fp8Consumer : ForwardConsumer<Kernel, Config> {
  using Base = ForwardConsumer<Kernel, Config>;
  using Base::n_, Base::next_flags_, Base::params_, Base::shared_, Base::softmax_, Base::step;
  using Scores = typename Base::Scores;
  using VTile = typename Kernel::VTile;

  static constexpr int kKeys = Kernel::kKeys, kColumns = Kernel::kVDim,
                       kConstantRows = Kernel::kConstantRows;
  static constexpr int kChunk = 128;  // columns
  static_assert(kColumns == 2 * kChunk, "narrower values are upcast to bf16");

 public:
  using Base::Base;

  EXT_DEVICE void run() {
    write_constant_rows();
    this->start();
    take_step</*FollowsAnother=*/false>();
    while (!(next_flags_ & Step::kEnd)) take_step</*FollowsAnother=*/true>();
    this->end();
    add_values();
    store_tile();
  }

 private:
  // Each constant fills a whole row of 128 bytes, so the swizzle does not show.
  EXT_DEVICE void write_constant_rows() {
    const u32 word = thread_index() - 128, constants = 0x38383838 + word / 32 * 0x01010101;
    static_assert(kConstantRows * 128 == 256 * sizeof(u32), "each consumer thread writes a word");
#pragma unroll
    for (int stage = 0; stage < Kernel::kStages; ++stage)
      reinterpret_cast<u32*>(shared_.v[stage].bytes)[word] = constants;
    fence_async_proxy();
    named_barrier_sync<3, 256>();
  }

  template <bool FollowsAnother>
  EXT_DEVICE void take_step() {
    const u32 flags = next_flags_;
    const bool first = !FollowsAnother || (flags & Step::kFirst);
    if (first) this->await_queries();
    Scores scores;
    const auto tiles = this->await_keys();
    this->ping_pong_wait();
    if (FollowsAnother) add_values();
    this->issue_scores(scores, tiles);
    this->ping_pong_arrive();
    this->look_ahead(n_ + 1);
    if (first) {
      wgmma_wait<0>();  // ptxas would serialise the MMAs if one ran beside the stores
      if (FollowsAnother) store_tile();
      this->start_tile(this->own_tile(n_));
    }
    // Releasing V frees that step's slot too, which store_tile reads.
    if (FollowsAnother) shared_.v_pipeline.empty(n_ - 1).arrive_as_warp();
    this->score_mod_.fetch(params_.mod_args, step(n_).kv_start);
    const auto [q, kv_start] = this->template await_scores</*MmaRunning=*/false>(scores, flags);
    this->mask_scores(scores, flags, q, kv_start);
    factors_ = softmax_.rescale(scores);
    softmax_.to_exponents(scores);
    softmax_.accept(softmax_.exponentiate_into(probs_, scores));
    ++n_;
  }

  // Adds the previous step's weighted values.
  EXT_DEVICE void add_values() {
    shared_.v_pipeline.wait_full(n_ - 1);
    float first[(kConstantRows + kChunk) / 2];
    multiply_chunk<kConstantRows + kChunk>(first, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      denominators_[i] = fmaf(denominators_[i], factors_.of[i / 2], first[i]);
    add_chunk(first + kConstantRows / 2, 0);
    finish_adding(0);
    float second[kChunk / 2];
    multiply_chunk<kChunk>(second, kConstantRows + kChunk);
    add_chunk(second, kChunk);
    finish_adding(1);
  }

  // Within a basic block, ptxas issues the next MMA first, into registers that it does not
  // have. It cannot tell that the high flags are zero.
  EXT_DEVICE void finish_adding(int chunk) {
    fence_operand(acc_.values);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; again: @p nanosleep.u32 0; @p bra again; }" ::"r"(
            next_flags_ & 0x10000 << chunk));
    fence_operand(acc_.values);
  }

  template <int Columns>
  EXT_DEVICE void multiply_chunk(float (&partial)[Columns / 2], int first_row) {
    const u32 v = VTile::descriptor(shared_.v, (n_ - 1) % Kernel::kStages);
    fence_operand(probs_.words);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kKeys / 32; ++i) {
      Wgmma<Columns>::template issue<e4m3, false>(partial, probs_.words[i],
                                                  v + VTile::offset(first_row, 16 * i), i > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(partial);
  }

  EXT_DEVICE void add_chunk(const float* partial, int first_column) {
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      float& sum = acc_.values[first_column / 2 + i];
      sum = fmaf(sum, factors_.of[i / 2 % 2], partial[i]);
    }
  }

  // Returns the denominators for the mantissa 1, and corrects the accumulators that are nearer to
  // another.
  EXT_DEVICE RowPair match_denominators() {
    const int quad_lane = thread_index() % 4;
    RowPair plain;
    float corrections[4];
    bool differ = false;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i % 2 == 0) plain.of[i / 2] = __shfl_sync(kAllLanes, denominators_[i], 0, 4);
      const float expected = plain.of[i / 2] * fmaf(2 * quad_lane + i % 2, 0.125f, 1.f);
      corrections[i] = expected > 0.f ? expected * fast_reciprocal(denominators_[i]) : 1.f;
      differ |= fabsf(corrections[i] - 1.f) > 0x1p-8f;
    }
    if (__builtin_expect(__any_sync(kAllLanes, differ), false)) {
      const RowPair inverses = {fast_reciprocal(plain.of[0]), fast_reciprocal(plain.of[1])};
      acc_.for_each([&](float& sum, int row, int) {
        const u32 mantissa = (__float_as_uint(sum * inverses.of[row]) + (1 << 19)) >> 20 & 7;
        const float even = __shfl_sync(kAllLanes, corrections[2 * row], mantissa / 2, 4);
        const float odd = __shfl_sync(kAllLanes, corrections[2 * row + 1], mantissa / 2, 4);
        sum *= mantissa % 2 ? odd : even;
      });
    }
    return plain;
  }

  // For the tile that ended with the previous step.
  EXT_DEVICE void store_tile() {
    const QueryTile tile = this->own_tile(n_ - 1);
    const StoredRows queries = this->queries(n_ - 1);
    const int row = this->first_row(tile);
    const RowPair factors =
        store_totals(params_.output, params_.sizes, params_.extras, tile, queries, row,
                     softmax_.totals().divided_by(match_denominators()));
    store_rows<typename Config::Output, Config::kVDim>(params_.output.out, queries, tile.head, row,
                                                       acc_, factors);
    // A factor of zero would not clear a NaN.
    acc_ = {};
    denominators_[0] = denominators_[1] = denominators_[2] = denominators_[3] = 0.f;
  }

  Rounded<e4m3, kKeys> probs_;
  RowPair factors_;             // for the accumulators, before the MMA with probs_ is added
  float denominators_[4] = {};  // times their constants, as eight columns of a fragment
  Fragment<kColumns> acc_ = {};
};

}  // namespace ext::sm90
