// Sums and maxima over a warp or a block. All threads must call them, and the order of the
// additions is fixed.
#pragma once

#include <cuda_runtime.h>

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "../hvd_dgc/native/tensor.h"

namespace dgc::gpu {

using U64 = unsigned long long;

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr int kWarps = kThreads / kWarp;
constexpr unsigned kAllLanes = 0xffffffff;
static_assert(kWarp == kGroup, "a lane stands for one place in a group, and one sketch bucket");

__device__ inline int lane() { return threadIdx.x % kWarp; }
__device__ inline int warp() { return threadIdx.x / kWarp; }

template <class V>
__device__ V warp_max(V x) {
  for (int step = kWarp / 2; step; step /= 2) x = most(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
__device__ inline unsigned warp_max(unsigned x) { return __reduce_max_sync(kAllLanes, x); }
#endif

// Only thread 0 gets the result.
template <class V>
__device__ V block_sum(V x) {
  __shared__ typename cub::BlockReduce<V, kThreads>::TempStorage storage;
  V sum = cub::BlockReduce<V, kThreads>(storage).Sum(x);
  __syncthreads();
  return sum;
}

// The sum over the threads before this one.
template <class V>
__device__ V block_prefix(V x, V& total) {
  __shared__ typename cub::BlockScan<V, kThreads>::TempStorage storage;
  cub::BlockScan<V, kThreads>(storage).ExclusiveSum(x, x, total);
  __syncthreads();
  return x;
}

// The sum over the warps, for each lane. Only warp 0 gets the result.
__device__ inline float sum_by_lane(float x) {
  __shared__ float values[kThreads];
  values[threadIdx.x] = x;
  __syncthreads();
  for (int other = 1; warp() == 0 && other < kWarps; ++other) x += values[other * kWarp + lane()];
  __syncthreads();
  return x;
}

// Lets one thread compute for all. Many GPUs are slow at the double precision that this takes.
template <class Compute>
__device__ auto computed_once(Compute compute) {
  using V = decltype(compute());
  __shared__ double storage[(sizeof(V) + 7) / 8];
  if (threadIdx.x == 0) *reinterpret_cast<V*>(storage) = compute();
  __syncthreads();
  return *reinterpret_cast<V*>(storage);
}

}  // namespace dgc::gpu
