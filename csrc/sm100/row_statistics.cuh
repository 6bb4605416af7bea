// sm80/row_statistics.cuh with its scores from tcgen05. They have to be those of the backward's
// passes bit for bit, and nothing says that mma.sync sums alike.
#pragma once

#include "sm100/tmem.cuh"
#include "sm80/row_statistics.cuh"

namespace ext::sm100 {

// For eight warps. Thread 0 issues the MMAs, and all wait for them.
class TmemScores {
 public:
  struct Shared {
    Barrier multiplied;
    Tmem<32, 8> tmem;
  };

  EXT_DEVICE explicit TmemScores(Shared& shared) : shared_(shared) {
    if (threadIdx.x == 0) shared.multiplied.init(1);
    shared.tmem.allocate();
  }

  EXT_DEVICE ~TmemScores() { shared_.tmem.free(); }

  static EXT_DEVICE int warp_row() { return warp_index() % 4 * 32 + warp_index() / 4 * 16; }

  template <class Element, int Dim>
  EXT_DEVICE void multiply(Fragment<32> (&scores)[1], const sm80::Tile<128, Dim>& q,
                           const sm80::Tile<32, Dim>& k) {
    fence_async_proxy();
    __syncthreads();
    if (threadIdx.x == 0) {
      fence_after_barrier();
      const auto descriptor = [](const auto& tile, int column) {
        return with_contiguous_k(shared_address(tile.bytes) + column / 64 * tile.kAtomBytes +
                                 column % 64 * 2);
      };
#pragma unroll
      for (int column = 0; column < Dim; column += 16) {
        mma_ss<kF16>(shared_.tmem.first(), descriptor(q, column), descriptor(k, column),
                     float_mma_descriptor<Element>(32, false), column > 0);
      }
      tcgen05_commit(shared_.multiplied);
    }
    __syncwarp();
    shared_.multiplied.wait(blocks_++ % 2);
    fence_after_barrier();
    load(scores[0], shared_.tmem.own_lanes(), /*half=*/warp_index() / 4);
    fence_before_barrier();
  }

 private:
  Shared& shared_;
  u32 blocks_ = 0;
};

template <class Config>
struct RowStatistics {
  using Kernel = sm80::RowStatistics<Config, TmemScores>;
  using Params = typename Kernel::Params;

  static EXT_DEVICE void run(const Params& params) { Kernel::run(params); }
};

}  // namespace ext::sm100
