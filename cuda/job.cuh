// A call as the device sees it: its tables, its scratch memory, and which block does what.
#pragma once

#include <vector>

#include "block.cuh"

namespace dgc::gpu {

constexpr int kSpan = 8192;  // values that a block streams through
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;

// The ways to cut all tensors into blocks. One launch covers them all.
enum Grid {
  kSpans,       // of all rows
  kDenseSpans,  // of the rows whose every weight changes
  kTiles,       // of the rows that select or round
  kGrids
};

inline int64_t blocks_of(const dgc_row& row, int grid) {
  if (grid == kTiles) return selects(row) || row.route == DGC_ROUNDED ? tiles_of(row) : 0;
  return grid == kSpans || !has_indices(row) ? ceil_div(row.size, kSpan) : 0;
}

// What one span contributes to sums over its tensor.
struct Partial {
  float sketch[DGC_BUCKETS];
  double weight_squares, squares;
};

// The state of one tensor's radix selection. Starts as zeros.
struct Search {
  U64 threshold;  // the digits of the k-th largest key that are known so far
  U64 top, inverted_bottom;
  unsigned above;  // the number of keys known to be larger than the k-th
  unsigned floor;  // the first digit of the k-th highest peak
};

struct RowSpace {
  int64_t first_block[kGrids];
  Search* search;
  unsigned* histogram;
  unsigned* marks;  // for each group: its peak's first digit, then a bit for each finalist
  U64* tallies;     // for each tile: how many keys exceed the threshold, and how many equal it
};

struct Place {
  int64_t row, block;
};

struct Job {
  dgc_call call;
  const RowSpace* rows;
  Partial* partials;    // one for each of kSpans
  double* trust;        // one for each row
  Partial* row_totals;  // one for each row
  double* gradient_squares;

  // This block's row, and its number within the row.
  __device__ Place place(Grid grid) const {
    int64_t low = 0, high = call.layout->rows;
    while (high - low > 1) {
      int64_t middle = (low + high) / 2;
      (rows[middle].first_block[grid] <= blockIdx.x ? low : high) = middle;
    }
    return {low, blockIdx.x - rows[low].first_block[grid]};
  }

  __device__ const dgc_row& row(int64_t index) const { return rows_of(call.layout)[index]; }

  __device__ Partial& partial(int64_t index, int64_t span) const {
    return partials[rows[index].first_block[kSpans] + span];
  }

  // A sum over a row's spans, for thread 0.
  __device__ double total(int64_t index, double Partial::*field) const {
    double sum = 0;
    for (int64_t span = threadIdx.x; span < ceil_div(row(index).size, kSpan); span += kThreads)
      sum += partial(index, span).*field;
    return block_sum(sum);
  }

  __device__ double gain(double spread) const {
    return gradient_gain(call, spread, call.clip_norm ? *gradient_squares : 0);
  }

  __device__ bool faulty() const { return call.ledger[0].fault != DGC_OK; }
};

// Lays a job out in the scratch memory, and puts work for it on the caller's stream.
class Launcher {
 public:
  int64_t blocks[kGrids] = {};
  int64_t scratch_bytes;
  cudaError_t error = cudaSuccess;

  explicit Launcher(const dgc_call& call) : host_(call), spaces_(call.layout->rows) {
    const dgc_layout& layout = *call.layout;
    const dgc_row* rows = rows_of(&layout);
    Arena arena(call.scratch);
    job_.call = call;
    job_.call.layout = reinterpret_cast<dgc_layout*>(arena.take(layout_bytes()));
    job_.call.addresses = arena.take<void*>(DGC_COLUMNS * layout.tensors);
    job_.rows = arena.take<RowSpace>(layout.rows);
    tables_.resize(arena.used());
    job_.call.settings = arena.take<dgc_settings>(layout.settings);

    searches_ = arena.take(0);
    for (int64_t i = 0; i < layout.rows; ++i) {
      spaces_[i].search = arena.take<Search>(1);
      spaces_[i].histogram = arena.take<unsigned>(selects(rows[i]) ? kBins : 0);
    }
    searches_end_ = arena.take(0);
    for (int64_t i = 0; i < layout.rows; ++i) {
      spaces_[i].marks =
          arena.take<unsigned>(selects(rows[i]) ? ceil_div(rows[i].size, kGroup) : 0);
      spaces_[i].tallies = arena.take<U64>(selects(rows[i]) ? tiles_of(rows[i]) : 0);
      for (int grid = 0; grid < kGrids; ++grid) {
        spaces_[i].first_block[grid] = blocks[grid];
        blocks[grid] += blocks_of(rows[i], grid);
      }
    }
    job_.partials = arena.take<Partial>(blocks[kSpans]);
    job_.trust = arena.take<double>(layout.rows);
    job_.row_totals = arena.take<Partial>(layout.rows);
    job_.gradient_squares = arena.take<double>(1);
    scratch_bytes = arena.used();
  }

  void upload() {
    auto stage = [&](const void* place, const void* source, size_t bytes) {
      auto offset = static_cast<const char*>(place) - static_cast<char*>(host_.scratch);
      if (bytes) memcpy(tables_.data() + offset, source, bytes);
    };
    stage(job_.call.layout, host_.layout, layout_bytes());
    stage(job_.call.addresses, host_.addresses,
          DGC_COLUMNS * host_.layout->tensors * sizeof(void*));
    stage(job_.rows, spaces_.data(), spaces_.size() * sizeof(RowSpace));
    copy(host_.scratch, tables_.data(), tables_.size());
    copy(const_cast<dgc_settings*>(job_.call.settings), host_.settings,
         host_.layout->settings * sizeof(dgc_settings));
  }

  void clear(void* memory, size_t bytes) {
    if (!error && bytes) error = cudaMemsetAsync(memory, 0, bytes, stream());
  }

  void clear_searches() { clear(searches_, searches_end_ - searches_); }

  double* gradient_squares() const { return job_.gradient_squares; }

  template <class... Arguments>
  void launch(void (*kernel)(Job, Arguments...), int64_t count, Arguments... arguments) {
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(count);
    config.blockDim = dim3(kThreads);
    config.stream = stream();
    if (!error && count) error = cudaLaunchKernelEx(&config, kernel, job_, arguments...);
  }

 private:
  cudaStream_t stream() const { return static_cast<cudaStream_t>(host_.stream); }

  size_t layout_bytes() const {
    const dgc_layout& layout = *host_.layout;
    return sizeof layout + layout.rows * sizeof(dgc_row) + (layout.shards + 1) * sizeof(int64_t);
  }

  // The driver takes pageable memory at once, without waiting for the stream, up to this size.
  void copy(void* target, const void* source, size_t bytes) {
    constexpr size_t kPiece = 64 * 1024;
    for (size_t done = 0; !error && done < bytes; done += kPiece)
      error = cudaMemcpyAsync(static_cast<char*>(target) + done,
                              static_cast<const char*>(source) + done, least(kPiece, bytes - done),
                              cudaMemcpyDefault, stream());
  }

  const dgc_call& host_;
  Job job_;
  std::vector<RowSpace> spaces_;
  std::vector<char> tables_;
  char *searches_, *searches_end_;
};

}  // namespace dgc::gpu
