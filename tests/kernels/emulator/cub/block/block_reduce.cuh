#pragma once

#include <cuda_runtime.h>

#include <numeric>

namespace cub {

template <class V, int threads>
struct BlockReduce {
  using TempStorage = V[threads];
  V* values;

  explicit BlockReduce(V* storage) : values(storage) {}

  // As in CUB, the other threads get no usable result.
  V Sum(V x) {
    values[threadIdx.x] = x;
    __syncthreads();
    return threadIdx.x == 0 ? std::accumulate(values, values + threads, V(0)) : V(-1);
  }
};

}  // namespace cub
