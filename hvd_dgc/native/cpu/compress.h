// From gradients to a payload.
#pragma once

#include <algorithm>

#include "select.h"

namespace dgc::cpu {

// The one pass over a sparse tensor's tile: residual, peaks, sketch and weight norm.
template <class T, class S, bool adam>
void accumulate(const Tensor<T>& tensor, const Step<S, adam> step, Signs signs, int64_t tile,
                const RowSpace& space) {
  bool reads = tensor.reads_weights(), writes = tensor.settings.shrink;
  Stream gradient(tensor.gradient), weights(tensor.weights, reads, writes);
  Stream master(tensor.master, reads, writes), moment(adam ? tensor.variance : tensor.momentum);
  Key<S>* peaks = selects_by_peaks(tensor.row) ? static_cast<Key<S>*>(space.peaks) : nullptr;
  Stream residual(tensor.residual);
  Finalists<S> finalists(space, tensor.row, tile, tile + 1);
  const Key<S> guess = space.guess;
  Lanes<float> sketch;
  Lanes<S> weight_squares;

  for_groups(tensor.row, tile, [&](int64_t first, int count) {
    const T *g = gradient.in(first), *w = weights.in(first);
    const S *exact = master.in(first), *m = moment.in(first), *v = residual.in(first);
    T* new_w = weights.out(first);
    S *new_exact = master.out(first), *new_m = moment.out(first), *new_v = residual.out(first);
    uint32_t group_signs = signs.from(first);
    Key<S> peak = 0;
#pragma GCC ivdep
    for (int j = 0; j < count; ++j) {
      Element<S> x{widen(g[j]), true_weight(w[j], exact[j]), m[j], m[j], v[j]};
      weight_squares.at[j] += x.w * x.w;
      step.accumulate(x);
      new_w[j] = narrow<T>(x.w);
      if constexpr (has_master<T>) new_exact[j] = x.w;
      new_m[j] = adam ? x.s : x.u;
      new_v[j] = x.v;
      peak = most(peak, key_of(x.v));
      sketch.at[j] += Signs::flip(float(x.g), group_signs, j);
    }
    if (peaks) memcpy(peaks + first / kGroup, &peak, sizeof peak);
    if (guess != kNoGuess<S>) finalists.add(new_v, first, count, guess);
  });
  std::copy_n(sketch.at, DGC_BUCKETS, space.partials[tile].sketch);
  space.partials[tile].weight_squares = weight_squares.total();
  space.partials[tile].finalists = finalists.overflowed() ? -1 : finalists.count;
}

template <class T, class S>
void collect(const Tensor<T>& tensor, S scale, Signs signs, int64_t tile, S* destination,
             const RowSpace& space) {
  Stream gradient(tensor.gradient);
  Stream residual(tensor.residual), target(destination);
  Lanes<float> sketch;
  for_groups(tensor.row, tile, [&](int64_t first, int count) {
    const T* g = gradient.in(first);
    const S* v = residual.in(first);
    S *new_v = residual.out(first), *sent = target.out(first);
    uint32_t group_signs = signs.from(first);
#pragma GCC ivdep
    for (int j = 0; j < count; ++j) {
      S scaled = scale * widen(g[j]), due = v[j] + scaled;
      new_v[j] = 0;
      sent[j] = due;
      sketch.at[j] += Signs::flip(float(scaled), group_signs, j);
    }
  });
  std::copy_n(sketch.at, DGC_BUCKETS, space.partials[tile].sketch);
}

// Puts one byte for each of the values into the payload, and leaves what rounding lost of them.
template <class S>
void round_values(S* values, int64_t count, const dgc_row& row, Payload payload) {
  Key<S> bottom = kMagnitude<S>, top = 0;
  for (int64_t i = 0; i < count; ++i) {
    bottom = least(bottom, key_of(values[i]));
    top = most(top, key_of(values[i]));
  }
  const Rounder<S> rounder(row, bottom, top);
  payload.ladder<S>(row) = rounder.ladder;
  uint8_t* codes = payload.codes(row);
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) values[i] = rounder.send(values[i], codes[i]);
}

inline void pack_indices(const uint32_t* chosen, const dgc_row& row, Payload payload) {
  std::copy_n(chosen, row.k, payload.indices(row));  // keeps the low 16 bits
  for (int64_t tile = 0; tile <= tiles_of(row); ++tile)
    payload.starts(row)[tile] = std::lower_bound(chosen, chosen + row.k, tile * DGC_TILE) - chosen;
}

template <class T, class S = State<T>>
void send_selected(const dgc_call& call, const Tensor<T>& tensor, const RowSpace& space) {
  const dgc_row& row = tensor.row;
  const uint32_t* chosen = space.chosen;
  Payload payload(call);
  if (row.route == DGC_SUMMED) {
    S* sums = sums_of<S>(call, row);
    std::fill_n(sums, row.size, S(0));
    for (int64_t i = 0; i < row.k; ++i) sums[chosen[i]] = tensor.residual[chosen[i]];
  } else {
    pack_indices(chosen, row, payload);
    S* values =
        row.route == DGC_EXACT ? payload.at<S>(row.values_at) : static_cast<S*>(space.values);
    for (int64_t i = 0; i < row.k; ++i) values[i] = tensor.residual[chosen[i]];
    if (row.route == DGC_ROUNDED) {
      round_values(values, row.k, row, payload);
      for (int64_t i = 0; i < row.k; ++i) tensor.mark_sent(chosen[i], values[i]);
      return;
    }
  }
  for (int64_t i = 0; i < row.k; ++i) tensor.mark_sent(chosen[i], 0);
}

// Adds up the rows' sketches, and the weight norms of the tensors that have their own.
inline void pack_sketches(const dgc_call& call, const Workspace& workspace) {
  const dgc_row* rows = rows_of(call.layout);
  std::vector<Partial> totals(call.layout->sketches);
  for (int64_t i = 0; i < call.layout->rows; ++i) {
    Partial& sum = totals[rows[i].sketch];
    for (int64_t tile = 0; tile < tiles_of(rows[i]); ++tile)
      for (int j = 0; j < DGC_BUCKETS; ++j)
        sum.sketch[j] += workspace.rows[i].partials[tile].sketch[j];
    if (!rows[i].sketch) continue;
    sum.weight_squares += total(rows[i], workspace.rows[i], &Partial::weight_squares);
    call.ledger[rows[i].note].weight_norm = sqrt(sum.weight_squares);
  }
  if (call.layout->shard) return;
  for (size_t s = 0; s < totals.size(); ++s)
    for (int j = 0; j < DGC_BUCKETS; ++j)
      Payload(call).sketch(s)[j] = narrow<BFloat>(totals[s].sketch[j]);
}

inline uint64_t checksum(const dgc_call& call) {
  std::atomic<uint64_t> sum = 1;
  for_tiles(call, [&](int64_t index, int64_t tile) {
    with_tensor(call, index, [&](auto tensor) {
      uint64_t share = 0;
      for_groups(tensor.row, tile, [&](int64_t first, int count) {
        for (int64_t i = first; i < first + count; ++i)
          share += checksum_share(tensor.weights[i], i);
      });
      sum += share;
    });
  });
  return sum;
}

inline void compress(const dgc_call& call) {
  Payload payload(call);
  memset(payload.bytes, 0, call.layout->payload_bytes);  // no stale memory leaves in the padding
  payload.header() = {call.layout->fingerprint, call.step, call.audit ? checksum(call) : 0};
  if (is_averaged(*call.layout)) return;

  Workspace workspace(*call.layout, call.scratch);
  double gain = measure_gain(call, workspace, spread_of(call.ledger[0]));
  for (int64_t index = 0; index < call.layout->rows; ++index)
    with_tensor(call, index, [&](auto tensor) {
      workspace.rows[index].guess = guess_floor(tensor.residual, tensor.row);
    });
  auto read_tile = [&](int64_t index, int64_t tile) {
    with_tensor(call, index, [&](auto tensor) {
      using S = typename decltype(tensor)::S;
      const RowSpace& space = workspace.rows[index];
      double scale = gain * tensor.settings.gradient_scale;
      Signs signs(call.step, tensor.row);
      if (tensor.row.k)
        with_step(call, tensor, scale, early_trust(call, tensor),
                  [&](auto step) { accumulate(tensor, step, signs, tile, space); });
      else
        collect(tensor, S(scale), signs, tile, destination(call, tensor), space);
    });
  };
  auto send_row = [&](int64_t index) {
    with_tensor(call, index, [&](auto tensor) {
      const RowSpace& space = workspace.rows[index];
      if (selects(tensor.row)) {
        select(tensor.residual, tensor.row, space);
        send_selected(call, tensor, space);
      } else if (tensor.row.route == DGC_ROUNDED) {
        round_values(tensor.residual, tensor.row.size, tensor.row, payload);
      }
    });
  };
  sweep(call, read_tile, send_row, nothing);
  pack_sketches(call, workspace);
}

}  // namespace dgc::cpu
