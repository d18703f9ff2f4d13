// Enough of CUDA to run the kernels' own source on a CPU, where no GPU is at hand.
//
// Blocks run one after another, and a block's threads are coroutines that switch at barriers. Both
// orders flip at every launch, so a missing barrier tends to show. It says nothing about speed,
// streams or the memory model.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

enum cudaError_t { cudaSuccess };
enum cudaMemcpyKind { cudaMemcpyDefault };
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int kMaxThreads = 1024, kStackBytes = 64 * 1024;

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

struct Thread {
  jmp_buf place;
  bool created, done;
  alignas(64) char stack[kStackBytes];
};

inline Thread threads[kMaxThreads];
inline Barrier block_barrier, warp_barriers[kMaxThreads / 32];
inline jmp_buf scheduler;
inline std::function<void()> body;
inline bool progressed, backwards;
inline long launches;

inline void yield() {
  if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

inline void wait(Barrier& barrier, unsigned count) {
  unsigned generation = barrier.generation;
  progressed = true;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  do yield();
  while (barrier.generation == generation);
}

inline void live() {
  for (;;) {
    body();
    progressed = threads[threadIdx.x].done = true;
    yield();
  }
}

__attribute__((noinline)) inline void resume(Thread& thread) {
  if (_setjmp(scheduler)) return;
  if (thread.created) _longjmp(thread.place, 1);
  thread.created = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, kStackBytes};
  makecontext(&context, live, 0);
  setcontext(&context);
}

inline void run_block() {
  for (unsigned i = 0; i < blockDim.x; ++i) threads[i].done = false;
  for (bool running = true; running;) {
    running = progressed = false;
    for (unsigned i = 0; i < blockDim.x; ++i) {
      threadIdx.x = backwards ? blockDim.x - 1 - i : i;
      if (threads[threadIdx.x].done) continue;
      running = true;
      resume(threads[threadIdx.x]);
    }
    if (running && !progressed) fputs("not all threads reach a barrier\n", stderr), abort();
  }
}

// Shows every lane's value to `combine`.
template <class V, class Combine>
V across_warp(V x, Combine combine) {
  static V values[kMaxThreads];
  values[threadIdx.x] = x;
  wait(warp_barriers[threadIdx.x / 32], 32);
  V result = combine(values + threadIdx.x / 32 * 32);
  wait(warp_barriers[threadIdx.x / 32], 32);
  return result;
}

}  // namespace emulator

extern "C" __attribute__((used)) inline long emulated_launches() { return emulator::launches; }

inline void __syncthreads() { emulator::wait(emulator::block_barrier, blockDim.x); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

template <class V>
V __shfl_xor_sync(unsigned, V x, int step) {
  return emulator::across_warp(x, [&](V* lanes) { return lanes[threadIdx.x % 32 ^ step]; });
}

template <class V>
V __reduce_max_sync(unsigned, V x) {
  return emulator::across_warp(x, [](V* lanes) { return *std::max_element(lanes, lanes + 32); });
}

template <class V>
void atomicAdd(V* target, V x) {
  static_assert(std::is_integral_v<V>, "floating-point atomics add in no fixed order");
  *target += x;
}

template <class V>
void atomicMax(V* target, V x) {
  *target = std::max(*target, x);
}

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }

inline cudaError_t cudaMemsetAsync(void* target, int byte, size_t bytes, cudaStream_t) {
  memset(target, byte, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  memcpy(target, source, bytes);
  return cudaSuccess;
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel,
                               Arguments... arguments) {
  gridDim = config->gridDim, blockDim = config->blockDim;
  emulator::body = [&] { kernel(arguments...); };
  emulator::backwards = __builtin_parityl(++emulator::launches);
  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx.x = emulator::backwards ? gridDim.x - 1 - i : i;
    emulator::run_block();
  }
  return cudaSuccess;
}
