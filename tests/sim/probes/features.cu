// Small kernels, each of which shows one hardware feature. probes/__init__.py has their results.
#include "sm80/ptx.cuh"
#include "sm90/cluster.cuh"

using namespace ext;
using namespace ext::sm90;

struct Params {
  TensorMap in_map, out_map;  // of 4-byte values in rows of 40, with boxes of 16 x 32
  const u32* in;
  u32* out;
  int option;
};

#define PROBE(name) extern "C" __global__ void name(const __grid_constant__ Params p)

extern __shared__ __align__(1024) u32 shared[];
EXT_DEVICE Barrier& barrier() { return *reinterpret_cast<Barrier*>(shared + 8192); }
EXT_DEVICE void proxy_fence() { asm volatile("fence.proxy.async;" ::: "memory"); }

EXT_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

EXT_DEVICE void copy(u32* to, const u32* from, int words) {
  for (int i = threadIdx.x; i < words; i += blockDim.x) to[i] = from[i];
  proxy_fence();
  __syncthreads();
}

EXT_DEVICE void expect_a_box() {
  if (threadIdx.x == 0) {
    barrier().init(1);
    barrier().arrive_expecting(2048);
    proxy_fence();
  }
  __syncthreads();
}

EXT_DEVICE void finish_bulk_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

PROBE(tma_swizzle_and_zero_fill) {
  expect_a_box();
  if (threadIdx.x == 0) tma_load(shared_address(shared), p.in_map, barrier(), 16, -3, 0, 0);
  barrier().wait(0);
  copy(p.out, shared, 512);
}

PROBE(tma_store_clips) {
  copy(shared, p.in, 512);
  if (threadIdx.x > 0) return;
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %4}], [%1];"
               :
               : "l"(&p.out_map), "r"(shared_address(shared)), "r"(16), "r"(5), "r"(0));
  finish_bulk_stores();
}

PROBE(bulk_copy_and_reduce) {
  expect_a_box();
  if (threadIdx.x > 0) return;
  const u32 buffer = shared_address(shared);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 2048, [%2];"
      :
      : "r"(buffer), "l"(p.in), "r"(barrier().address()));
  barrier().wait(0);
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 1024;"
               :
               : "l"(p.out), "r"(buffer));
  finish_bulk_stores();
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 1024;"
               :
               : "l"(p.out), "r"(buffer + 1024));
  finish_bulk_stores();
}

// Block 1 loads for both. Each then adds a word of the other's shared memory.
extern "C" __global__ void __cluster_dims__(2) multicast(const __grid_constant__ Params p) {
  expect_a_box();
  shared[512] = 1000 * blockIdx.x;
  cluster_sync();
  if (blockIdx.x == 1 && threadIdx.x == 0) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%3, %4, %5, %5}], [%2], %6;"
        :
        : "r"(shared_address(shared)), "l"(&p.in_map), "r"(barrier().address()), "r"(16), "r"(-3),
          "r"(0), "h"(u16(3)));
  }
  barrier().wait(0);
  u32 theirs;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2; ld.shared::cluster.u32 %0, [%0];"
               : "=r"(theirs)
               : "r"(shared_address(shared + 512)), "r"(1 - blockIdx.x));
  for (int i = threadIdx.x; i < 512; i += blockDim.x) {
    p.out[512 * blockIdx.x + i] = shared[i] + theirs;
  }
  cluster_sync();
}

PROBE(cp_async_arrives) {
  const int i = threadIdx.x;
  if (i == 0) barrier().init(blockDim.x);
  __syncthreads();
  sm80::copy_16_bytes_or_zeros(shared_address(shared + 4 * i), p.in + 4 * i, i % 3);
  barrier().arrive_after_copies();
  barrier().wait(0);
  copy(p.out, shared, 512);
}

extern "C" __global__ void __cluster_dims__(2) st_async(const __grid_constant__ Params p) {
  if (threadIdx.x == 0) barrier().init(1), barrier().arrive_expecting(512), fence_barrier_init();
  cluster_sync();
  const u32 other = 1 - blockIdx.x, *own = p.in + 128 * blockIdx.x + 4 * threadIdx.x;
  send_16_bytes(in_cta(other, shared_address(shared + 4 * threadIdx.x)),
                {own[0], own[1], own[2], own[3]}, in_cta(other, barrier().address()));
  barrier().wait(0);
  copy(p.out + 128 * blockIdx.x, shared, 128);
}

PROBE(cp_async_zero_fill) {
  const int i = threadIdx.x;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.wait_all;"
               :
               : "r"(shared_address(shared + 4 * i)), "l"(p.in + 4 * i), "r"(i % 5 * 4));
  __syncthreads();
  copy(p.out, shared, 512);
}

// Four 8 x 8 matrices are transposed three times, by a different instruction each time.
PROBE(matrix_moves) {
  copy(shared, p.in, 128);
  if (threadIdx.x < 32) {
    u32 r[4];
    const u32 row = shared_address(shared + 4 * threadIdx.x);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row));
    for (int i = 0; i < 4; ++i) {
      p.out[128 + 32 * i + threadIdx.x] = r[i];
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(r[i]));
    }
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
                 :
                 : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(row + 512));
  }
  __syncthreads();
  copy(p.out, shared + 128, 128);
}

PROBE(divergence_and_shuffles) {
  const u32 lane = threadIdx.x % 32;
  u32 x = p.in[threadIdx.x] % 8, steps = 0;
  for (u32 n = x + 1; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
  const u32 odd = __ballot_sync(kAllLanes, x % 2);
  u32* out = p.out + 6 * threadIdx.x;
  out[0] = steps;
  out[1] = x % 2 ? __reduce_add_sync(odd, x) : __reduce_max_sync(~odd, x);
  out[2] = __shfl_up_sync(kAllLanes, x, 3, 8);
  out[3] = __shfl_down_sync(kAllLanes, x, 5, 16);
  out[4] = __shfl_sync(kAllLanes, x, lane * 7, 4);
  out[5] = __syncthreads_count(x > 2);
}

PROBE(atomics) {
  shared[threadIdx.x] = 0;
  __syncthreads();
  const u32 x = p.in[threadIdx.x];
  atomicAdd(shared + x % 4, x);
  atomicMax(shared + 4, x);
  atomicOr(shared + 5, x);
  atomicInc(shared + 6, 99);
  __syncthreads();
  copy(p.out, shared, 8);
  atomicAdd(reinterpret_cast<float*>(p.out + 7), 0.5f);
}

PROBE(mma_sync) {
  const u32* in = p.in + 6 * threadIdx.x;
  float* sums = reinterpret_cast<float*>(p.out) + 8 * threadIdx.x;
  u32* whole = p.out + 8 * threadIdx.x + 4;
#define MMA(TYPES, KIND, D, START)                                     \
  asm("mma.sync.aligned." TYPES                                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "                \
      "{%10, %10, %10, %10};"                                          \
      : "=" KIND(D[0]), "=" KIND(D[1]), "=" KIND(D[2]), "=" KIND(D[3]) \
      : "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3]), "r"(in[4]), "r"(in[5]), KIND(START))
  MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "f", sums, 3.f);
  MMA("m16n8k32.row.col.s32.s8.u8.s32", "r", whole, 3);
}

// The option's bits: two for the swizzle, then whether A is transposed, and B.
PROBE(wgmma_layouts) {
  copy(shared, p.in, 8192);
  const u64 layout = u64(p.option & 3) << 62 | u64(1024 >> 4) << 32 | 2048 >> 4 << 16;
  const u64 a = layout | shared_address(shared) >> 4, b = a + (16384 >> 4);
  float d[16] = {};
  fence_operand(d);
  wgmma_fence();
#define WGMMA(TRANSPOSES)                                                                         \
  asm volatile(                                                                                   \
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8," \
      "%9, %10, %11, %12, %13, %14, %15}, %16, %17, 1, 1, 1, " TRANSPOSES                         \
      "; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"                       \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),       \
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),   \
        "+f"(d[14]), "+f"(d[15])                                                                  \
      : "l"(a), "l"(b))
  if (p.option >> 2 == 0) WGMMA("0, 0");
  if (p.option >> 2 == 1) WGMMA("1, 0");
  if (p.option >> 2 == 2) WGMMA("0, 1");
  if (p.option >> 2 == 3) WGMMA("1, 1");
  for (int i = 0; i < 16; ++i) p.out[16 * threadIdx.x + i] = __float_as_uint(d[i]);
}

// Adds 128 products of e4m3 for each of 64 x 32 sums, with the 128-byte swizzle.
PROBE(wgmma_in_fp8) {
  copy(shared, p.in, 8192);
  const u32 a = shared_address(shared) >> 4, b = a + (16384 >> 4);
  float sums[16] = {};
  fence_operand(sums);
  wgmma_fence();
  for (int i = 0; i < 4; ++i) Wgmma<32>::issue<e4m3, false>(sums, a + 2 * i, b + 2 * i, true);
  wgmma_commit();
  wgmma_wait<0>();
  fence_operand(sums);
  for (int i = 0; i < 16; ++i) p.out[16 * threadIdx.x + i] = __float_as_uint(sums[i]);
}
