// Exact top-k by radix selection, with ties going to the lower index.
//
// The main pass leaves a histogram of the groups' peaks. Values below the k-th highest peak cannot
// be among the k largest, so the passes here read only the others, the finalists.
#pragma once

#include "job.cuh"

namespace dgc::gpu {

// The number of key bits below the digit of a pass.
template <class S>
DGC_INLINE int shift_of(int pass) {
  return most(0, int(8 * sizeof(S)) - 1 - (pass + 1) * kDigitBits);
}

template <class S>
constexpr int kPasses = (8 * sizeof(S) - 1 + kDigitBits - 1) / kDigitBits;

template <class S>
__device__ unsigned first_digit(S x) {
  return key_of(x) >> shift_of<S>(0);
}

// A block's counts, which it adds to the tensor's at the end.
struct Histogram {
  unsigned bins[kBins];

  __device__ void clear() {
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) bins[bin] = 0;
    __syncthreads();
  }

  __device__ void add_to(unsigned* totals) {
    __syncthreads();
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads)
      if (bins[bin]) atomicAdd(totals + bin, bins[bin]);
  }
};

// Empties a histogram. If it held `wanted` or more, one thread calls `found` with the bin of the
// wanted-th largest, and the count in the bins above.
template <class Found>
__device__ void find_bin(unsigned* histogram, unsigned wanted, Found found) {
  constexpr int kEach = kBins / kThreads;
  int highest = kBins - 1 - threadIdx.x * kEach;
  unsigned counts[kEach], own = 0, total;
  for (int j = 0; j < kEach; ++j) {
    own += counts[j] = histogram[highest - j];
    histogram[highest - j] = 0;
  }
  unsigned above = block_prefix(own, total);
  for (int j = 0; j < kEach; above += counts[j++])
    if (above < wanted && wanted <= above + counts[j]) found(highest - j, above);
}

// A thread takes a run of consecutive groups, so that the order of threads is the order of indices.
template <class Visit>
__device__ void for_own_groups(const dgc_row& row, int64_t tile, Visit visit) {
  constexpr int kEach = DGC_TILE / kGroup / kThreads;
  int64_t first = (tile * kThreads + threadIdx.x) * kEach;
  for (int64_t group = first; group < least(first + kEach, ceil_div(row.size, kGroup)); ++group)
    visit(group);
}

template <class T, class Visit>
__device__ void for_finalists(const Tensor<T>& tensor, const RowSpace& space, int64_t tile,
                              Visit visit) {
  for_own_groups(tensor.row, tile, [&](int64_t group) {
    for (unsigned bits = space.marks[group]; bits; bits &= bits - 1) {
      int64_t i = group * kGroup + __ffs(bits) - 1;
      visit(i, U64(key_of(tensor.residual[i])));
    }
  });
}

template <class T>
__device__ void mark_finalists(const Tensor<T>& tensor, const RowSpace& space, int64_t tile) {
  unsigned floor = space.search->floor;
  for_own_groups(tensor.row, tile, [&](int64_t group) {
    unsigned bits = 0;
    if (space.marks[group] >= floor) {
      int count = least<int64_t>(kGroup, tensor.row.size - group * kGroup);
#pragma unroll 8
      for (int j = 0; j < count; ++j)
        bits |= unsigned(first_digit(tensor.residual[group * kGroup + j]) >= floor) << j;
    }
    space.marks[group] = bits;
  });
}

// Counts the next digit of the finalists that match the threshold so far.
__global__ void __launch_bounds__(kThreads) count_digits(Job job, int pass) {
  __shared__ Histogram histogram;
  Place place = job.place(kTiles);
  const RowSpace space = job.rows[place.row];
  with_tensor(job.call, place.row, [&](auto tensor) {
    using S = typename decltype(tensor)::S;
    if (!tensor.row.k || pass >= kPasses<S>) return;
    if (pass == 0) mark_finalists(tensor, space, place.block);
    histogram.clear();
    U64 known = space.search->threshold, top = 0;
    for_finalists(tensor, space, place.block, [&](int64_t, U64 key) {
      if ((key - known) >> shift_of<S>(pass - 1) == 0)
        atomicAdd(histogram.bins + ((key - known) >> shift_of<S>(pass)), 1u);
      top = most(top, key);
    });
    histogram.add_to(space.histogram);
    if (pass == 0) {
      top = warp_max(top);
      if (lane() == 0) atomicMax(&space.search->top, top);
    }
  });
}

__global__ void __launch_bounds__(kThreads) choose_digit(Job job, int pass) {
  const dgc_row& row = job.row(blockIdx.x);
  bool wide = row.dtype == DGC_FLOAT64;
  if (!selects(row) || pass >= (wide ? kPasses<double> : kPasses<float>)) return;
  const RowSpace space = job.rows[blockIdx.x];
  find_bin(space.histogram, row.k - space.search->above, [&](U64 digit, unsigned above) {
    space.search->threshold += digit << (wide ? shift_of<double>(pass) : shift_of<float>(pass));
    space.search->above += above;
  });
}

// Two counts in one word, so that one scan serves both. Neither can reach 2^32.
struct Tally {
  U64 word;

  __device__ void count(U64 key, U64 threshold) {
    word += key > threshold ? 1ull << 32 : key == threshold;
  }
  __device__ unsigned equal() const { return unsigned(word); }
  __device__ unsigned taken(unsigned ties) const { return (word >> 32) + least(equal(), ties); }
};

template <class T>
__device__ U64 own_tally(const Tensor<T>& tensor, const RowSpace& space, int64_t tile) {
  Tally tally{0};
  U64 threshold = space.search->threshold;
  for_finalists(tensor, space, tile, [&](int64_t, U64 key) { tally.count(key, threshold); });
  return tally.word;
}

__global__ void __launch_bounds__(kThreads) tally_tiles(Job job) {
  Place place = job.place(kTiles);
  if (!job.row(place.row).k) return;
  const RowSpace space = job.rows[place.row];
  U64 tally = 0;
  with_tensor(job.call, place.row,
              [&](auto tensor) { tally = own_tally(tensor, space, place.block); });
  tally = block_sum(tally);
  if (threadIdx.x == 0) space.tallies[place.block] = tally;
}

// Turns each tile's tally into that of all tiles before it.
__global__ void __launch_bounds__(kThreads) place_tiles(Job job) {
  const dgc_row& row = job.row(blockIdx.x);
  if (!selects(row)) return;
  const RowSpace space = job.rows[blockIdx.x];
  uint32_t* starts = has_indices(row) ? Payload(job.call).starts(row) : nullptr;
  U64 earlier = 0, total;
  for (int64_t first = 0; first < tiles_of(row); first += kThreads, earlier += total) {
    int64_t tile = first + threadIdx.x;
    Tally before{earlier + block_prefix(tile < tiles_of(row) ? space.tallies[tile] : 0, total)};
    if (tile >= tiles_of(row)) continue;
    space.tallies[tile] = before.word;
    if (starts) starts[tile] = before.taken(row.k - space.search->above);
  }
  if (starts && threadIdx.x == 0) starts[tiles_of(row)] = row.k;
}

// Calls `visit(index, entry)` for each of a tile's selected values.
template <class T, class Visit>
__device__ void for_selected(const Tensor<T>& tensor, const RowSpace& space, int64_t tile,
                             Visit visit) {
  U64 threshold = space.search->threshold, total;
  unsigned ties = tensor.row.k - space.search->above;
  Tally tally{space.tallies[tile] + block_prefix(own_tally(tensor, space, tile), total)};
  for_finalists(tensor, space, tile, [&](int64_t i, U64 key) {
    unsigned entry = tally.taken(ties);
    tally.count(key, threshold);
    if (tally.taken(ties) > entry) visit(i, entry);
  });
}

inline void select(Launcher& launcher, const dgc_layout& layout) {
  int passes = 0;
  for (const dgc_row* row = rows_of(&layout); row < rows_of(&layout) + layout.rows; ++row)
    if (selects(*row))
      passes = most(passes, row->dtype == DGC_FLOAT64 ? kPasses<double> : kPasses<float>);
  if (passes == 0) return;
  for (int pass = 0; pass < passes; ++pass) {
    launcher.launch(count_digits, launcher.blocks[kTiles], pass);
    launcher.launch(choose_digit, layout.rows, pass);
  }
  launcher.launch(tally_tiles, launcher.blocks[kTiles]);
  launcher.launch(place_tiles, layout.rows);
}

}  // namespace dgc::gpu
