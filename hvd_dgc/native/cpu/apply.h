// From all ranks' payloads to new weights.
#pragma once

#include <algorithm>

#include "workspace.h"

namespace dgc::cpu {

inline int check_payloads(const dgc_call& call) {
  if (int status = check_headers(call)) return status;
  std::atomic<bool> sound = true;
  for_tiles(call, [&](int64_t index, int64_t tile) {
    const dgc_row& row = rows_of(call.layout)[index];
    if (!has_indices(row)) return;
    for (int64_t rank = first_sender(row); rank < senders_end(call, row); ++rank)
      if (!tile_is_sound(Payload(call, rank, row.shard), row, tile)) sound = false;
  });
  return sound ? DGC_OK : DGC_MALFORMED;
}

// Steps a whole tile, given that tile of the ranks' sum.
template <class T, class S>
void descend_everywhere(const Tensor<T> tensor, const S* sums, S ranks, S rate, int64_t tile) {
  int64_t first = tile * DGC_TILE, count = least<int64_t>(DGC_TILE, tensor.row.size - first);
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i)
    tensor.set_weight(first + i, descend(tensor.weight(first + i), sums[i], ranks, rate));
}

// A run of a row's values. Unlike a loop over Payload::value, this vectorises.
template <class S>
void decode(Payload payload, const dgc_row& row, int64_t first, int count, S* __restrict values) {
  if (row.route == DGC_EXACT)
    return void(std::copy_n(payload.at<S>(row.values_at) + first, count, values));
  const Ladder<S> ladder = payload.ladder<S>(row);
  const uint8_t* codes = payload.codes(row) + first;
  for (int j = 0; j < count; ++j) values[j] = ladder.decode(codes[j]);
}

// Adds the ranks' entries of a tile to the sums, in rank order.
template <class S>
void add_entries(const dgc_call& call, const dgc_row row, int64_t tile, S* __restrict sums) {
  constexpr int kBatch = 256;
  for (int64_t rank = first_sender(row); rank < senders_end(call, row); ++rank) {
    Payload payload(call, rank, row.shard);
    int64_t end = payload.starts(row)[tile + 1];
    for (int64_t first = payload.starts(row)[tile]; first < end; first += kBatch) {
      int count = least<int64_t>(kBatch, end - first);
      const uint16_t* indices = payload.indices(row) + first;
      S values[kBatch];
      decode(payload, row, first, count, values);
      for (int j = 0; j < count; ++j) sums[indices[j]] += values[j];
    }
  }
}

// Steps the weights of a tile that any rank has sent.
template <class T, class S>
void descend_at_entries(const dgc_call& call, const Tensor<T> tensor, S rate, int64_t tile) {
  const dgc_row row = tensor.row;
  int64_t first = tile * DGC_TILE;
  auto for_indices = [&](auto visit) {
    for (int64_t rank = first_sender(row); rank < senders_end(call, row); ++rank) {
      Payload payload(call, rank, row.shard);
      const uint32_t* starts = payload.starts(row) + tile;
      std::for_each(payload.indices(row) + starts[0], payload.indices(row) + starts[1], visit);
    }
  };
  S sums[DGC_TILE], ranks = call.ranks;
  // From this density on, most cache lines hold an entry and a vector pass is faster.
  if (16 * row.k * (senders_end(call, row) - first_sender(row)) >= row.size) {
    std::fill_n(sums, least<int64_t>(DGC_TILE, row.size - first), S(0));
    add_entries(call, row, tile, sums);
    return descend_everywhere(tensor, sums, ranks, rate, tile);
  }
  for_indices([&](int i) {
    sums[i] = 0;
    __builtin_prefetch(tensor.weights + first + i, 1);
    if constexpr (has_master<T>) __builtin_prefetch(tensor.master + first + i, 1);
  });
  add_entries(call, row, tile, sums);
  for_indices([&](int i) {
    tensor.set_weight(first + i, descend(tensor.weight(first + i), sums[i], ranks, rate));
    sums[i] = 0;  // another rank may have chosen the same index
  });
}

// The ranks' mean gradient for one tile of a dense tensor that went through the exchange.
template <class S>
void receive(const dgc_call& call, const dgc_row row, int64_t tile, S* __restrict mean) {
  int64_t first = tile * DGC_TILE, count = least<int64_t>(DGC_TILE, row.size - first);
  if (row.route == DGC_SUMMED) {
    std::copy_n(sums_of<S>(call, row) + first, count, mean);
  } else {
    std::fill_n(mean, count, S(0));
    for (int64_t rank = first_sender(row); rank < senders_end(call, row); ++rank) {
      Payload payload(call, rank, row.shard);
      for (int64_t i = 0; i < count; ++i) mean[i] += payload.value<S>(row, first + i);
    }
  }
  S ranks = call.ranks;
  for (int64_t i = 0; i < count; ++i) mean[i] /= ranks;
}

// A pass of a dense step over one tile, given that tile of the gradient.
template <Pass pass, class T, class S, bool adam, class G>
void update(const Tensor<T> tensor, const Step<S, adam> step, const G* gradient, int64_t tile,
            Partial& partial) {
  constexpr Access<adam, pass> access;
  Stream momentum(tensor.momentum, access.reads_moments);
  Lanes<S> weight_squares, squares;
  for_groups(tensor.row, tile, [&](int64_t first, int count) {
    const G* g = gradient + first % DGC_TILE;
    const S* u = momentum.in(first);
    S *new_u = momentum.out(first), *s = adam ? tensor.variance + first : nullptr;
    if constexpr (pass != kSecondHalf) {  // which finds these in the cache
      prefetched(g), prefetched(tensor.weights + first);
      if constexpr (adam) prefetched(s);
    }
#pragma GCC ivdep
    for (int j = 0; j < count; ++j) {
      S w = tensor.weight(first + j);
      Element<S> x{access.reads_gradient ? widen(g[j]) : 0, w, u[j], adam ? s[j] : 0, 0};
      S direction = step.template update<pass>(x);
      if constexpr (access.writes_moments) new_u[j] = x.u;
      if constexpr (access.writes_moments && adam) s[j] = x.s;
      if constexpr (pass == kFirstHalf) {
        weight_squares.at[j] += w * w;
        squares.at[j] += direction * direction;
      } else {
        tensor.set_weight(first + j, x.w);
      }
    }
  });
  if constexpr (pass != kFirstHalf) return;
  partial.weight_squares = weight_squares.total();
  partial.squares = squares.total();
}

template <Pass pass, class T, class S = State<T>>
void step_dense(const dgc_call& call, const Tensor<T>& tensor, double gain, int64_t tile,
                const RowSpace& space) {
  auto step_with = [&](const auto* gradient, double scale) {
    with_step(call, tensor, scale, pass == kFirstHalf ? 1 : space.trust,
              [&](auto step) { update<pass>(tensor, step, gradient, tile, space.partials[tile]); });
  };
  if (tensor.row.route == DGC_AVERAGED)
    return step_with(tensor.gradient + tile * DGC_TILE, gain * tensor.settings.gradient_scale);
  S mean[DGC_TILE];
  receive(call, tensor.row, tile, mean);
  step_with(mean, 1);
}

inline int apply(const dgc_call& call) {
  const dgc_layout& layout = *call.layout;
  if (int status = call.payload ? check_payloads(call) : DGC_OK) return status;

  Workspace workspace(layout, call.scratch);
  double gain = is_averaged(layout) ? measure_gain(call, workspace, 1) : 1;
  auto measure_tile = [&](int64_t index, int64_t tile) {
    with_tensor(call, index, [&](auto tensor) {
      if (tensor.takes_two_passes())
        step_dense<kFirstHalf>(call, tensor, gain, tile, workspace.rows[index]);
    });
  };
  auto find_trust = [&](int64_t index) {
    RowSpace& space = workspace.rows[index];
    with_tensor(call, index, [&](auto tensor) {
      bool measured = tensor.takes_two_passes();
      space.trust =
          trust_of(call, tensor, measured ? total(tensor.row, space, &Partial::weight_squares) : 0,
                   measured ? total(tensor.row, space, &Partial::squares) : 0);
    });
  };
  auto step_tile = [&](int64_t index, int64_t tile) {
    const RowSpace& space = workspace.rows[index];
    with_tensor(call, index, [&](auto tensor) {
      using S = typename decltype(tensor)::S;
      S rate = tensor.settings.lr * space.trust;
      if (has_indices(tensor.row))
        descend_at_entries(call, tensor, rate, tile);
      else if (tensor.row.k)
        descend_everywhere(tensor, sums_of<S>(call, tensor.row) + tile * DGC_TILE, S(call.ranks),
                           rate, tile);
      else if (tensor.takes_two_passes())
        step_dense<kSecondHalf>(call, tensor, gain, tile, space);
      else if (!tensor.skipped())
        step_dense<kWhole>(call, tensor, gain, tile, space);
    });
  };
  sweep(call, measure_tile, find_trust, step_tile);

  for (int64_t index = 0; index < layout.rows; ++index)
    close_row(call, index, workspace.rows[index].trust);
  close_model(call);
  return DGC_OK;
}

}  // namespace dgc::cpu
