// How a block streams through a span, and the kernels that only read.
#pragma once

#include "job.cuh"

namespace dgc::gpu {

// Calls `use(index, load(index), inside)` for each place of a span, with several loads in flight
// before the first use. A warp takes whole groups, and also visits places past the tensor's end.
// Scalar loads that are consecutive across a warp coalesce, whatever the tensor's alignment.
template <class Load, class Use>
__device__ void for_span(const dgc_row& row, int64_t span, Load load, Use use) {
  constexpr int kInFlight = 4;
  int64_t size = row.size, end = least(size, (span + 1) * kSpan);
#pragma unroll 1
  for (int64_t first = span * kSpan; first < end; first += kInFlight * kThreads) {
    decltype(load(0)) loaded[kInFlight] = {};
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      if (int64_t i = first + j * kThreads + threadIdx.x; i < size) loaded[j] = load(i);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      int64_t i = first + j * kThreads + threadIdx.x;
      use(i, loaded[j], i < size);
    }
  }
}

template <class V>
__device__ auto read_or_zero(const V* array, int64_t i) {
  return widen(array ? array[i] : V{});
}

// Calls `visit` with the tensor's Step, given functions for its scale and its trust.
template <class T, class Scale, class Trust, class Visit>
__device__ void with_shared_step(const Job& job, const Tensor<T>& tensor, Scale scale, Trust trust,
                                 Visit visit) {
  with_rule(*job.call.layout, [&](auto adam) {
    visit(computed_once([&] { return step_of<decltype(adam)::value>(tensor, scale(), trust()); }));
  });
}

__global__ void __launch_bounds__(kThreads) measure_spans(Job job) {
  Place place = job.place(kSpans);
  double squares = 0;
  with_tensor(job.call, place.row, [&](auto tensor) {
    for_span(
        tensor.row, place.block, [&](int64_t i) { return read_or_zero(tensor.gradient, i); },
        [&](int64_t, double g, bool) { squares += g * g; });
  });
  squares = block_sum(squares);
  if (threadIdx.x == 0) job.partials[blockIdx.x].squares = squares;
}

__global__ void __launch_bounds__(kThreads) measure_model(Job job, int64_t spans, double* result) {
  double squares = 0;
  for (int64_t span = threadIdx.x; span < spans; span += kThreads)
    squares += job.partials[span].squares;
  squares = block_sum(squares);
  if (threadIdx.x == 0) *result = squares;
}

inline void measure(Launcher& launcher, double* result) {
  launcher.launch(measure_spans, launcher.blocks[kSpans]);
  launcher.launch(measure_model, 1, launcher.blocks[kSpans], result);
}

__global__ void __launch_bounds__(kThreads) add_checksum(Job job) {
  Place place = job.place(kSpans);
  U64 sum = 0;
  with_tensor(job.call, place.row, [&](auto tensor) {
    for_span(
        tensor.row, place.block, [&](int64_t i) { return tensor.weights[i]; },
        [&](int64_t i, auto weight, bool) { sum += checksum_share(weight, i); });
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) atomicAdd(&Payload(job.call).header().checksum, sum);
}

}  // namespace dgc::gpu
