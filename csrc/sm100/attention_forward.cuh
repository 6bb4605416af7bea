// Attention's forward pass on Blackwell.
//
// A thread block is persistent and runs one stream of steps (block_walk.cuh). A tile has two halves
// of 128 queries, which share each block of keys, and take turns on the tensor cores:
//   tensor cores  | O0 += P0 V(n) | S0 = Q0 K(n + 1) | O1 += P1 V(n) | S1 = Q1 K(n + 1) |
//   softmax 0                                        | S0 to P0, for step n + 1         |
//   softmax 1     | S1 to P1, for step n             |
//
// Roles
//   storers  warpgroup 0         scale a finished O, and write it
//   softmax  warpgroups 1 and 2  a half each (attention_softmax.cuh)
//   walker   warp 12             claims tiles, reads the block mask, computes the mods' columns
//   loader   warp 13             one thread, which issues every TMA load
//   issuer   warp 14             one thread, which issues every product
//
// Ring      full: arrivals; who waits                    empty: arrivals; who waits
//   step    the walker; all others                       each of their warps; the walker
//   q k v   the loader and TMA; the issuer               the last product with it; the loader
//   scores  the product S; that half's softmax           its 4 warps, when P is there; the issuer
//   sums    a tile's last O, and the 4 softmax warps     the 4 storers; the issuer, and the softmax
//           with its factors; the storers                before it writes the next factors
// The last two, and q, have an item for each half. Products finish in order, so S needs no wait
// before it overwrites P, and a softmax that has S may rescale O.
//
// Tensor memory has S0, S1, O0 and O1, in 128 columns each. P replaces the start of its S.
#pragma once

#include "common/store_rows.cuh"
#include "sm100/attention_softmax.cuh"

namespace ext::sm100 {

// The blocks that either half sees, from a source that covers tiles of 128 x 128.
template <class Source>
struct PairedBlocks {
  Source source;
  int q_len;

  EXT_DEVICE Coverage of_half(QueryTile tile, int half, int kv_start) const {
    return source.at(tile.batch, tile.head, min(tile.q_start + 128 * half, q_len - 1), kv_start);
  }

  struct Row {
    const PairedBlocks& blocks;
    QueryTile tile;
    int count;

    EXT_DEVICE KeyBlock at(int i) const {
      const int kv_start = (count - 1 - i) * 128;
      const Coverage upper = blocks.of_half(tile, 0, kv_start);
      return {kv_start, upper == blocks.of_half(tile, 1, kv_start) ? upper : kPartial};
    }
  };

  template <int Rows, int Keys>
  EXT_DEVICE Row open(QueryTile tile, int kv_end) const {
    return {*this, tile, (kv_end + 127) / 128};
  }
};

template <class Config>
struct AttentionForward {
  using Element = typename Config::Element;
  using ScoreMod = typename Config::ScoreMod;
  using MaskMod = typename Config::MaskMod;

  static constexpr int kHalf = 128, kRows = 2 * kHalf, kKeys = 128, kSteps = 8;
  static constexpr int kStages = Config::kStages, kQStages = Config::kQStages;
  static constexpr Kind kKind = sizeof(Element) == 2 ? kHalves : kBytes;
  // Tiles count in 16-bit units. A product takes whole swizzled rows of V, which zeros fill up.
  static constexpr int kQkUnits = Config::kQkDim * sizeof(Element) / 2;
  static constexpr int kVUnits = (Config::kVDim * sizeof(Element) + 127) / 128 * 64;
  static constexpr int kKeysOfAProduct = 32 / sizeof(Element);
  static constexpr u32 kSums = 2 * kKeys;

  using QkTile = Tile<128, kQkUnits>;
  using VTile = Tile<kKeys, kVUnits>;

  struct Params {
    TensorMap q, k, v;
    AttentionOutput output;
    AttentionSizes sizes;
    Extras<Config> extras;
    TileOrder order;
    PairedBlocks<typename Config::Blocks> blocks;
    float log2_scale;  // applied after the score_mod
    typename Config::ModArgs mod_args;
  };

  struct Shared {
    QkTile q[kQStages], k[kStages];
    VTile v[kStages];
    float factors[2][kHalf];
    Step steps[kSteps][2];
    ColumnPieces<ScoreMod, kKeys> score_columns[kSteps];
    ColumnPieces<MaskMod, kKeys> mask_columns[kSteps];
    Ring<kSteps> step_ring;
    Ring<kQStages> q_ring;
    Ring<kStages> k_ring, v_ring;
    Ring<2> scores_ring, sums_ring;
    Scrubber scrubber;
    TensorMemory<512, 4> memory;

    EXT_DEVICE const Step& await_step(u32 n, int half = 0) {
      step_ring.wait_full(n);
      return steps[n % kSteps][half];
    }
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (warp == 13 && elect_one()) {
      prefetch_tensor_map(params.q);
      prefetch_tensor_map(params.k);
      prefetch_tensor_map(params.v);
      shared.step_ring.init(12 + 2);
      shared.q_ring.init(1), shared.k_ring.init(1), shared.v_ring.init(1);
      shared.scores_ring.init(4), shared.sums_ring.init(4, 1 + 4);
      if (Config::kLengths) shared.scrubber.init();
      fence_barrier_init();
    }
    shared.memory.allocate();
    __syncthreads();
    if (warp < 4) {
      shrink_registers<40>();
      store(params, shared, warp);
    } else if (warp < 12) {
      grow_registers<216>();
      weigh(params, shared, warp / 8);
    } else {
      shrink_registers<40>();
      if (warp == 12) walk(params, shared);
      if (warp == 13 && elect_one()) load(params, shared);
      if (warp == 14 && elect_one()) Issuer{shared, shared.memory.first()}.run();
    }
  }

  static EXT_DEVICE void walk(const Params& params, Shared& shared) {
    u32 n = 0;
    const auto publish = [&](const Step& step) {
      const auto [batch, head, q_start] = step.tile;
      const u32 slot = shared.step_ring.stage(n), lane = threadIdx.x % 32;
      const Step own = of_half(params, step, lane % 2);
      if ((step.flags & Step::kFirst) && lane < 2)
        QkTile::prefetch(params.q, own.tile.q_start, head, batch);
      shared.step_ring.wait_empty(n);
      if (lane < 2) shared.steps[slot][lane] = own;
      if (!(step.flags & Step::kEnd)) shared.score_columns[slot].fill(params.mod_args, step);
      if (step.flags & Step::kMasked) shared.mask_columns[slot].fill(params.mod_args, step);
      shared.step_ring.full(n++).arrive_as_warp();
    };
    walk_own_tiles<kRows, kKeys>(params, publish);
  }

  // A half from which the block is hidden has all of it clipped.
  static EXT_DEVICE Step of_half(const Params& params, Step step, int half) {
    const Coverage coverage =
        step.flags & Step::kMasked ? params.blocks.of_half(step.tile, half, step.kv_start) : kFull;
    step.tile.q_start += kHalf * half;
    if (coverage == kHidden) step.limits.diagonal = -step.tile.q_start - kHalf;
    step.flags &= ~(Step::kMasked | Step::kClipped);
    if (coverage == kPartial) step.flags |= Step::kMasked;
    if (step.kv_start + kKeys > step.limits.end_for(step.tile.q_start))
      step.flags |= Step::kClipped;
    return step;
  }

  // In the order of use.
  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    for (u32 n = 0, halves = 0;; ++n) {
      const Step step = shared.await_step(n);
      if (step.flags & Step::kEnd) return;
      shared.step_ring.empty(n).arrive();
      const int batch = step.tile.batch, head = step.tile.head, q_start = step.tile.q_start;
      const int kv_head = u32(head) / params.sizes.heads_per_kv_head;
      const auto load_q = [&](int half) {
        if (!(step.flags & Step::kFirst)) return;
        shared.q_ring.wait_empty(halves);
        shared.q[halves % kQStages].load(params.q, shared.q_ring.full(halves),
                                         q_start + kHalf * half, head, batch);
        ++halves;
      };
      shared.k_ring.wait_empty(n);
      shared.k[n % kStages].load(params.k, shared.k_ring.full(n), step.kv_start, kv_head, batch);
      load_q(0), load_q(1);
      shared.v_ring.wait_empty(n);
      shared.scrubber.template load<Config::kLengths>(shared.v[n % kStages], params.v,
                                                      shared.v_ring.full(n), step.kv_start, kv_head,
                                                      batch, step.limits.length);
    }
  }

  struct Issuer {
    Shared& shared;
    const u32 memory;
    u32 scored = 0, summed = 0;  // tiles that are done with Q, and with O

    EXT_DEVICE void run() {
      u32 flags = take_flags(0);
      multiply_keys(0, 0, flags), multiply_keys(0, 1, flags);
#pragma unroll 1
      for (u32 n = 0; !(flags & Step::kEnd); ++n) {
        const u32 next = take_flags(n + 1);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          multiply_values(n, half, flags);
          if (!(next & Step::kEnd)) multiply_keys(n + 1, half, next);
        }
        flags = next;
      }
      await_last_commit(shared.sums_ring, 2 * summed);
    }

    EXT_DEVICE u32 take_flags(u32 n) {
      const u32 flags = shared.await_step(n).flags;
      shared.step_ring.empty(n).arrive();
      return flags;
    }

    EXT_DEVICE void multiply_keys(u32 n, int half, u32 flags) {
      const u32 item = 2 * scored + half;
      const u64 q = with_contiguous_k(shared.q[item % kQStages].address(0, 0));
      const u64 k = with_contiguous_k(shared.k[n % kStages].address(0, 0));
      if (flags & Step::kFirst) shared.q_ring.wait_full(item);
      if (half == 0) shared.k_ring.wait_full(n);
      fence_after_barrier();
#pragma unroll
      for (int unit = 0; unit < kQkUnits; unit += 16) {
        const u32 offset = QkTile::offset(0, unit);
        multiply<kKind>(memory + kKeys * half, q + offset, k + offset,
                        float_product<Element>(kKeys, false), unit > 0);
      }
      arrive_when_finished(shared.scores_ring.full(2 * n + half));
      if (flags & Step::kLast) arrive_when_finished(shared.q_ring.empty(item)), scored += half;
      if (half == 1) arrive_when_finished(shared.k_ring.empty(n));
    }

    EXT_DEVICE void multiply_values(u32 n, int half, u32 flags) {
      const u32 item = 2 * summed + half;
      const u64 v = with_contiguous_n(shared.v[n % kStages].address(0, 0),
                                      VTile::kPanels > 1 ? VTile::kPanelBytes : 0);
      if (half == 0) shared.v_ring.wait_full(n);
      if (flags & Step::kFirst) shared.sums_ring.wait_empty(item);
      shared.scores_ring.wait_empty(2 * (n + 1) + half);
      fence_after_barrier();
#pragma unroll
      for (int i = 0; i < kKeys / kKeysOfAProduct; ++i) {
        multiply_cells<kKind>(memory + kSums + 128 * half, memory + kKeys * half + 8 * i,
                              v + VTile::offset(kKeysOfAProduct * i, 0),
                              float_product<Element>(2 * kVUnits / sizeof(Element), true),
                              i > 0 || !(flags & Step::kFirst));
      }
      if (half == 1) arrive_when_finished(shared.v_ring.empty(n));
      if (flags & Step::kLast) arrive_when_finished(shared.sums_ring.full(item)), summed += half;
    }
  };

  static EXT_DEVICE void weigh(const Params& params, Shared& shared, int half) {
    RowSoftmax<Config, kKeys> softmax(params.mod_args, params.extras, params.log2_scale);
    const u32 memory = shared.memory.own_lanes() + 128 * half;
    for (u32 n = 0, item = half;; ++n) {
      const Step& step = shared.await_step(n, half);
      const u32 flags = __shfl_sync(kAllLanes, step.flags, 0), slot = n % kSteps;
      if (flags & Step::kEnd) return;
      if (flags & Step::kFirst) softmax.start_tile(params.sizes, step.tile);
      softmax.fetch(step);
      shared.scores_ring.wait_full(2 * n + half);
      fence_after_barrier();
      softmax.template weigh<Config::kVDim>(step, flags, shared.score_columns[slot],
                                            shared.mask_columns[slot], memory, memory + kSums);
      hand_over(shared.scores_ring.empty(2 * n + half));
      if (flags & Step::kLast) {
        const RowPair factors =
            store_totals<WholeRow<kKeys>>(params.output, params.sizes, params.extras, step.tile,
                                          softmax.query(), softmax.totals());
        shared.sums_ring.wait_empty(item);
        shared.factors[half][thread_index() % kHalf] = factors.of[0];
        shared.sums_ring.full(item).arrive_as_warp();
        item += 2;
      }
      shared.step_ring.empty(n).arrive_as_warp();
    }
  }

  static EXT_DEVICE void store(const Params& params, Shared& shared, int warp) {
    for (u32 n = 0, item = 0;; ++n) {
      const Step& step = shared.await_step(n);
      const u32 flags = __shfl_sync(kAllLanes, step.flags, 0);
      if (flags & Step::kEnd) break;
#pragma unroll 1
      for (int half = 0; half < 2 && (flags & Step::kLast); ++half, ++item) {
        shared.sums_ring.wait_full(item);
        fence_after_barrier();
        store_half(params, shared, step.tile, half, 32 * warp);
        hand_over(shared.sums_ring.empty(item));
      }
      shared.step_ring.empty(n).arrive_as_warp();
    }
    shared.memory.free();
  }

  static EXT_DEVICE void store_half(const Params& params, Shared& shared, QueryTile tile, int half,
                                    int first_row) {
    const u32 memory = shared.memory.own_lanes() + kSums + 128 * half;
#pragma unroll 1
    for (int piece = 0; piece < Config::kVDim / 16; ++piece) {
      const int lower = piece % 2, column = piece / 2 * 32;
      Fragment<32> sums;
      start_loading(sums, memory + column, lower);
      const int row = first_row + 16 * lower + sums.first_row();
      const RowPair factors = {shared.factors[half][row], shared.factors[half][row + 8]};
      RowOutput output = params.output.out;
      output.data += column;
      await_loads();
      pin(sums.values);
      store_rows<typename Config::Output, 32>(output, tile.batch, tile.head,
                                              tile.q_start + kHalf * half + row, params.sizes.q_len,
                                              sums, factors);
    }
  }
};

}  // namespace ext::sm100
