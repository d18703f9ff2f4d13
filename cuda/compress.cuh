// From gradients to a payload.
#pragma once

#include "select.cuh"
#include "stream.cuh"

namespace dgc::gpu {

struct Sums {
  float sketch = 0;
  double weight_squares = 0;
};

// The one pass over a sparse tensor's span: residual, peaks, sketch and weight norm.
template <class T, class S, bool adam>
__device__ Sums accumulate(const Job& job, const Tensor<T>& tensor, const Step<S, adam>& step,
                           Place place, Histogram& peaks) {
  const RowSpace space = job.rows[place.row];
  bool reads = tensor.reads_weights(), writes = tensor.settings.shrink;
  S* moment = adam ? tensor.variance : tensor.momentum;
  S* sums = tensor.row.route == DGC_SUMMED ? sums_of<S>(job.call, tensor.row) : nullptr;
  Signs signs(job.call.step, tensor.row);
  float sketch = 0;
  S weight_squares = 0;
  auto load = [&](int64_t i) {
    S m = read_or_zero(moment, i);
    return Element<S>{read_or_zero(tensor.gradient, i), reads ? tensor.weight(i) : 0, m, m,
                      read_or_zero(tensor.residual, i)};
  };
  peaks.clear();
  for_span(tensor.row, place.block, load, [&](int64_t i, Element<S> x, bool inside) {
    if (inside) {
      weight_squares += x.w * x.w;
      step.accumulate(x);
      if (writes) tensor.set_weight(i, x.w);
      if (moment) moment[i] = adam ? x.s : x.u;
      if (sums) sums[i] = 0;
      if (tensor.residual) tensor.residual[i] = x.v;
      sketch += Signs::flip(float(x.g), signs.from(i), lane());
    }
    unsigned peak = warp_max(first_digit(x.v));
    if (inside && lane() == 0 && tensor.residual) {
      space.marks[i / kGroup] = peak;
      atomicAdd(peaks.bins + peak, 1u);
    }
  });
  peaks.add_to(space.histogram);
  return {sketch, weight_squares};
}

// Moves a dense tensor's span to its destination, and finds the range of its ladder.
template <class T, class S>
__device__ Sums collect(const Job& job, const Tensor<T>& tensor, S scale, Place place) {
  S* target = destination(job.call, tensor);
  Signs signs(job.call.step, tensor.row);
  U64 top = 0, inverted_bottom = 0;
  Sums sums;
  auto load = [&](int64_t i) {
    return Element<S>{read_or_zero(tensor.gradient, i), 0, 0, 0, read_or_zero(tensor.residual, i)};
  };
  for_span(tensor.row, place.block, load, [&](int64_t i, Element<S> x, bool inside) {
    if (!inside) return;
    S scaled = scale * x.g, due = x.v + scaled;
    if (tensor.residual) tensor.residual[i] = 0;
    if (target) target[i] = due;
    sums.sketch += Signs::flip(float(scaled), signs.from(i), lane());
    top = most(top, U64(key_of(due)));
    inverted_bottom = most(inverted_bottom, ~U64(key_of(due)));
  });
  top = warp_max(top), inverted_bottom = warp_max(inverted_bottom);
  if (lane() == 0) {
    atomicMax(&job.rows[place.row].search->top, top);
    atomicMax(&job.rows[place.row].search->inverted_bottom, inverted_bottom);
  }
  return sums;
}

__global__ void __launch_bounds__(kThreads, 3) read_gradients(Job job) {
  __shared__ Histogram peaks;
  Place place = job.place(kSpans);
  Sums sums;
  with_tensor(job.call, place.row, [&](auto tensor) {
    using S = typename decltype(tensor)::S;
    auto scale = [&] {
      return job.gain(spread_of(job.call.ledger[0])) * tensor.settings.gradient_scale;
    };
    if (tensor.row.k)
      with_shared_step(
          job, tensor, scale, [&] { return early_trust(job.call, tensor); },
          [&](auto step) { sums = accumulate(job, tensor, step, place, peaks); });
    else
      sums = collect(job, tensor, S(scale()), place);
  });
  float sketch = sum_by_lane(sums.sketch);
  double weight_squares = block_sum(sums.weight_squares);
  if (warp() == 0) job.partials[blockIdx.x].sketch[lane()] = sketch;
  if (threadIdx.x == 0) job.partials[blockIdx.x].weight_squares = weight_squares;
}

// Adds up a row's spans, and finds the floor of its finalists.
__global__ void __launch_bounds__(kThreads) total_rows(Job job) {
  int64_t index = blockIdx.x;
  const dgc_row& row = job.row(index);
  float sketch = 0;
  for (int64_t span = warp(); span < ceil_div(row.size, kSpan); span += kWarps)
    sketch += job.partial(index, span).sketch[lane()];
  sketch = sum_by_lane(sketch);
  double weight_squares = job.total(index, &Partial::weight_squares);
  if (warp() == 0) job.row_totals[index].sketch[lane()] = sketch;
  if (threadIdx.x == 0) job.row_totals[index].weight_squares = weight_squares;
  if (!selects(row)) return;
  const RowSpace space = job.rows[index];
  find_bin(space.histogram, row.k, [&](unsigned digit, unsigned) { space.search->floor = digit; });
}

template <class T, class S = State<T>>
__device__ void send_tile(const Job& job, const Tensor<T>& tensor, Place place) {
  const dgc_row& row = tensor.row;
  const RowSpace space = job.rows[place.row];
  Payload payload(job.call);
  U64 bottom = row.k ? space.search->threshold : ~space.search->inverted_bottom;
  Rounder<S> rounder(row, bottom, space.search->top);
  if (row.route == DGC_ROUNDED && place.block == 0 && threadIdx.x == 0)
    payload.ladder<S>(row) = rounder.ladder;

  // Returns what stays in the residual.
  auto send = [&](int64_t i, int64_t entry) -> S {
    S x = tensor.residual[i];
    if (row.route == DGC_ROUNDED) return rounder.send(x, payload.codes(row)[entry]);
    destination(job.call, tensor)[row.route == DGC_SUMMED ? i : entry] = x;
    return 0;
  };
  if (row.k) {
    for_selected(tensor, space, place.block, [&](int64_t i, int64_t entry) {
      if (has_indices(row)) payload.indices(row)[entry] = uint16_t(i);
      tensor.mark_sent(i, send(i, entry));
    });
  } else {
    int64_t end = least(row.size, (place.block + 1) * DGC_TILE);
    for (int64_t i = place.block * DGC_TILE + threadIdx.x; i < end; i += kThreads)
      tensor.residual[i] = send(i, i);
  }
}

__global__ void __launch_bounds__(kThreads) send_tiles(Job job) {
  Place place = job.place(kTiles);
  with_tensor(job.call, place.row, [&](auto tensor) { send_tile(job, tensor, place); });
}

// One block for each sketch, which adds up its rows. The first also writes the header.
__global__ void __launch_bounds__(kThreads) seal(Job job) {
  const dgc_layout& layout = *job.call.layout;
  Payload payload(job.call);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    Header& header = payload.header();
    header = {layout.fingerprint, job.call.step, job.call.audit ? header.checksum + 1 : 0};
  }
  if (is_averaged(layout)) return;
  float sketch = 0;
  double weight_squares = 0;
  int64_t note = 0;
  for (int64_t index = warp(); index < layout.rows; index += kWarps) {
    const dgc_row& row = job.row(index);
    if (row.sketch != blockIdx.x) continue;
    sketch += job.row_totals[index].sketch[lane()];
    if (lane() > 0) continue;
    weight_squares += job.row_totals[index].weight_squares;
    if (row.first == 0) note = row.note;
  }
  sketch = sum_by_lane(sketch);
  weight_squares = block_sum(weight_squares), note = block_sum(note);
  if (warp() == 0 && layout.shard == 0) payload.sketch(blockIdx.x)[lane()] = narrow<BFloat>(sketch);
  if (blockIdx.x > 0 && threadIdx.x == 0) job.call.ledger[note].weight_norm = sqrt(weight_squares);
}

inline void compress(Launcher& launcher, const dgc_call& call) {
  const dgc_layout& layout = *call.layout;
  launcher.clear(call.payload, layout.payload_bytes);
  if (call.audit) launcher.launch(add_checksum, launcher.blocks[kSpans]);
  if (!is_averaged(layout)) {
    if (call.clip_norm) measure(launcher, launcher.gradient_squares());
    launcher.clear_searches();
    launcher.launch(read_gradients, launcher.blocks[kSpans]);
    launcher.launch(total_rows, layout.rows);
    select(launcher, layout);
    launcher.launch(send_tiles, launcher.blocks[kTiles]);
  }
  launcher.launch(seal, most<int64_t>(layout.sketches, 1));
}

}  // namespace dgc::gpu
