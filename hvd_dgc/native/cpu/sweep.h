// How the CPU kernels walk tensors: tiles over threads, and groups of values over vector lanes.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "../tensor.h"

namespace dgc::cpu {

constexpr auto nothing = [](auto...) {};

// For each row: `first` on all its tiles, `between` once, then `second` on all its tiles.
// Rows go in order, so a later phase finds the tensor in the cache.
template <class First, class Between, class Second>
void sweep(const dgc_call& call, First first, Between between, Second second) {
  struct Job {
    int64_t row, tile;
    bool second;
  };
  constexpr int64_t kReady = -1;
  const dgc_row* rows = rows_of(call.layout);
  std::vector<Job> jobs;
  std::vector<std::atomic<int64_t>> waiting(call.layout->rows);
  int64_t values = 0;
  for (int64_t row = 0; row < call.layout->rows; ++row) {
    int64_t tiles = waiting[row] = tiles_of(rows[row]);
    values += rows[row].size;
    for (int64_t tile = 0; tile < tiles; ++tile) jobs.push_back({row, tile, false});
    // Backwards, since the last tiles are the likeliest to be cached. Tile 0 needs no job.
    if constexpr (!std::is_same_v<const Second, decltype(nothing)>)
      while (--tiles > 0) jobs.push_back({row, tiles, true});
  }

  std::atomic<size_t> next = 0;
#pragma omp parallel num_threads(most <int64_t>(1, least(call.threads, values / DGC_TILE)))
  for (size_t i; (i = next++) < jobs.size();) {
    auto [row, tile, is_second] = jobs[i];
    if (is_second) {
      while (waiting[row] != kReady) std::this_thread::yield();
      second(row, tile);
      continue;
    }
    first(row, tile);
    if (--waiting[row] == 0) {
      between(row);
      waiting[row] = kReady;
      second(row, 0);
    }
  }
}

template <class Visit>
void for_tiles(const dgc_call& call, Visit visit) {
  sweep(call, visit, nothing, nothing);
}

// Calls `visit(first, count)` for each group of a tile. Inlined, full groups have a constant count.
template <class Visit>
__attribute__((flatten)) DGC_INLINE void for_groups(const dgc_row& row, int64_t tile, Visit visit) {
  int64_t first = tile * DGC_TILE, end = least<int64_t>(first + DGC_TILE, row.size);
  for (; first + kGroup <= end; first += kGroup) visit(first, kGroup);
  if (first < end) visit(first, int(end - first));
}

// The address may lie past the array's end, where pointer arithmetic is not allowed.
template <class V>
DGC_INLINE void prefetch_group(const V* array, int64_t group) {
  uintptr_t address = reinterpret_cast<uintptr_t>(array) + group * kGroup * sizeof(V);
  for (size_t line = 0; line < kGroup * sizeof(V); line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(address + line));
}

// Asks early for a later group. The loops are too long for the processor to look that far ahead.
template <class V>
DGC_INLINE V* prefetched(V* group) {
  prefetch_group(group, 16);
  return group;
}

// An array that may be absent. It then reads as zeros and discards what is written, which lets
// one loop without branches serve every combination of options.
template <class V>
class Stream {
 public:
  explicit Stream(V* array, bool read = true, bool write = true)
      : source_(array && read ? array : kZeros),
        target_(array && write ? array : sink_),
        source_mask_(array && read ? -1 : 0),
        target_mask_(array && write ? -1 : 0) {}
  Stream(const Stream&) = delete;

  DGC_INLINE const V* in(int64_t first) const {
    return prefetched(source_ + (first & source_mask_));
  }
  DGC_INLINE V* out(int64_t first) { return target_ + (first & target_mask_); }

 private:
  alignas(64) static constexpr V kZeros[kGroup] = {};
  alignas(64) V sink_[kGroup];
  const V* source_;
  V* target_;
  int64_t source_mask_, target_mask_;
};

// Calls `visit` with the tensor's Step under the layout's rule.
template <class T, class Visit>
void with_step(const dgc_call& call, const Tensor<T>& tensor, double scale, double trust,
               Visit visit) {
  with_rule(*call.layout,
            [&](auto adam) { visit(step_of<decltype(adam)::value>(tensor, scale, trust)); });
}

// Sums kept apart by lane, so that the result does not depend on the instruction set.
template <class S>
struct Lanes {
  alignas(64) S at[kGroup] = {};

  double total() const {
    double sum = 0;
    for (S lane : at) sum += lane;
    return sum;
  }
};

}  // namespace dgc::cpu
