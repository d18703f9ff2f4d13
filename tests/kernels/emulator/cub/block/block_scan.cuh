#pragma once

#include <cuda_runtime.h>

#include <numeric>

namespace cub {

template <class V, int threads>
struct BlockScan {
  using TempStorage = V[threads];
  V* values;

  explicit BlockScan(V* storage) : values(storage) {}

  void ExclusiveSum(V x, V& before, V& total) {
    values[threadIdx.x] = x;
    __syncthreads();
    if (threadIdx.x == 0) std::partial_sum(values, values + threads, values);
    __syncthreads();
    before = values[threadIdx.x] - x;
    total = values[threads - 1];
  }
};

}  // namespace cub
