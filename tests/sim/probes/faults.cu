// Kernels with one mistake each, on the line that is marked. They follow features.cu.

PROBE(waits_for_too_many_bytes) {
  expect_a_box();
  barrier().wait(0);  // here
}

PROBE(skips_a_barrier_in_some_lanes) {
  if (threadIdx.x % 2) __syncwarp();  // here
  asm volatile("bar.sync 1, 160;");
}

PROBE(reads_past_a_tensor) {
  p.out[0] = p.in[8192];  // here
}

PROBE(writes_an_input) {
  const_cast<u32*>(p.in)[0] = 1;  // here
}

PROBE(writes_past_shared_memory) {
  shared[9000 + threadIdx.x] = 1;  // here
}

PROBE(reads_an_unaligned_vector) {
  p.out[0] = __ldcg(reinterpret_cast<const uint4*>(p.in + 1)).w;  // here
}

PROBE(reads_before_a_load_ends) {
  expect_a_box();
  if (threadIdx.x == 0) tma_load(shared_address(shared), p.in_map, barrier(), 0, 0, 0, 0);
  __syncthreads();
  p.out[threadIdx.x] = shared[threadIdx.x];  // here
  barrier().wait(0);
}

PROBE(reads_before_cp_async_ends) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;"
               :
               : "r"(shared_address(shared + threadIdx.x)), "l"(p.in)
               : "memory");
  p.out[threadIdx.x] = shared[threadIdx.x];  // here
}

PROBE(omits_a_barrier) {
  shared[threadIdx.x] = 1;
  __syncwarp();
  p.out[threadIdx.x] = shared[threadIdx.x ^ 32];  // here
}

EXT_DEVICE void start_product(float (&sums)[8]) {
  const u32 tile = shared_address(shared) >> 4;
  Wgmma<16>::issue<bf16, false>(sums, tile, tile, true);
  wgmma_commit();
}

PROBE(overwrites_an_operand) {
  float sums[8] = {};
  wgmma_fence();
  start_product(sums);
  __syncthreads();
  shared[threadIdx.x] = 0;  // here
  wgmma_wait<0>();
}

PROBE(reads_running_sums) {
  float sums[8] = {};
  wgmma_fence();
  start_product(sums);
  p.out[threadIdx.x] = sums[0];  // here
  wgmma_wait<0>();
}

PROBE(omits_the_wgmma_fence) {
  float sums[8] = {};
  wgmma_fence();
  sums[3] = *reinterpret_cast<const volatile float*>(p.in);
  start_product(sums);  // here
  wgmma_wait<0>();
}

PROBE(omits_the_proxy_fence) {
  float sums[8] = {};
  shared[threadIdx.x] = 0;
  __syncthreads();
  wgmma_fence();
  start_product(sums);  // here
  wgmma_wait<0>();
}

PROBE(refills_without_a_proxy_fence) {
  expect_a_box();
  p.out[threadIdx.x] = shared[threadIdx.x];
  __syncthreads();
  if (threadIdx.x == 0) tma_load(shared_address(shared), p.in_map, barrier(), 0, 0, 0, 0);  // here
  barrier().wait(0);
}

PROBE(reads_unwritten_shared_memory) { p.out[threadIdx.x] = shared[threadIdx.x]; }
