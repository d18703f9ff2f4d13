// From all ranks' payloads to new weights.
//
// The host does not wait for the checks. A failed one is recorded in the ledger, and every later
// kernel here then does nothing.
#pragma once

#include "stream.cuh"

namespace dgc::gpu {

// One block for each tile, and a last one for the headers.
__global__ void __launch_bounds__(kThreads) check_payloads(Job job) {
  int status = computed_once([&] { return check_headers(job.call); });
  if (blockIdx.x + 1 == gridDim.x) {
    if (status && threadIdx.x == 0) job.call.ledger[0].fault = status;
    return;
  }
  Place place = job.place(kTiles);
  const dgc_row& row = job.row(place.row);
  if (status || !has_indices(row)) return;
  for (int64_t rank = first_sender(row); rank < senders_end(job.call, row); ++rank)
    if (!tile_is_sound(Payload(job.call, rank, row.shard), row, place.block, threadIdx.x, kThreads))
      job.call.ledger[0].fault = DGC_MALFORMED;
}

// The entry of a tile that holds `index`, or -1.
__device__ inline int64_t find_entry(Payload payload, const dgc_row& row, int64_t tile, int index) {
  const uint16_t* indices = payload.indices(row);
  int64_t low = payload.starts(row)[tile], high = payload.starts(row)[tile + 1];
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (indices[middle] == index) return middle;
    if (indices[middle] < index)
      low = middle + 1;
    else
      high = middle;
  }
  return -1;
}

// The lowest rank that sent an index adds up all ranks' values for it, so no atomics are needed.
template <class T, class S>
__device__ void descend_at_entry(const dgc_call& call, const Tensor<T>& tensor, S rate,
                                 int64_t tile, int64_t sender, int index) {
  S sum = 0;
  for (int64_t rank = first_sender(tensor.row); rank < senders_end(call, tensor.row); ++rank) {
    Payload payload(call, rank, tensor.row.shard);
    int64_t entry = find_entry(payload, tensor.row, tile, index);
    if (entry < 0) continue;
    if (rank < sender) return;
    sum += payload.value<S>(tensor.row, entry);
  }
  int64_t i = tile * DGC_TILE + index;
  tensor.set_weight(i, descend(tensor.weight(i), sum, S(call.ranks), rate));
}

__global__ void __launch_bounds__(kThreads) descend_at_entries(Job job) {
  Place place = job.place(kTiles);
  const dgc_row& row = job.row(place.row);
  if (job.faulty() || !has_indices(row)) return;
  int senders = senders_end(job.call, row) - first_sender(row);
  int team = most(kWarp, kThreads / senders);  // threads for each sender's entries
  with_tensor(job.call, place.row, [&](auto tensor) {
    typename decltype(tensor)::S rate = tensor.settings.lr * job.trust[place.row];
    for (int slot = threadIdx.x; slot < senders * team; slot += kThreads) {
      int64_t sender = first_sender(row) + slot / team;
      Payload payload(job.call, sender, row.shard);
      const uint32_t* starts = payload.starts(row) + place.block;
      for (int64_t entry = int64_t(starts[0]) + slot % team; entry < starts[1]; entry += team)
        descend_at_entry(job.call, tensor, rate, place.block, sender, payload.indices(row)[entry]);
    }
  });
}

template <class T, class S = State<T>>
__device__ void descend_everywhere(const Job& job, const Tensor<T>& tensor, Place place) {
  const S* sums = sums_of<S>(job.call, tensor.row);
  S rate = tensor.settings.lr * job.trust[place.row], ranks = job.call.ranks;
  for_span(
      tensor.row, place.block,
      [&](int64_t i) { return descend(tensor.weight(i), sums[i], ranks, rate); },
      [&](int64_t i, S w, bool inside) {
        if (inside) tensor.set_weight(i, w);
      });
}

// The ranks' mean gradient at one place of a dense tensor that went through the exchange.
template <class S>
__device__ S receive(const dgc_call& call, const dgc_row& row, int64_t i) {
  if (row.route == DGC_SUMMED) return sums_of<S>(call, row)[i] / S(call.ranks);
  S sum = 0;
  for (int64_t rank = first_sender(row); rank < senders_end(call, row); ++rank)
    sum += Payload(call, rank, row.shard).value<S>(row, i);
  return sum / S(call.ranks);
}

// A pass of a dense step over one span.
template <Pass pass, class T, class S, bool adam>
__device__ void update(const Job& job, const Tensor<T>& tensor, const Step<S, adam>& step,
                       Place place) {
  using Touches = Access<adam, pass>;
  S weight_squares = 0, squares = 0;
  auto gradient = [&](int64_t i) {
    return tensor.row.route == DGC_AVERAGED ? widen(tensor.gradient[i])
                                            : receive<S>(job.call, tensor.row, i);
  };
  auto load = [&](int64_t i) {
    return Element<S>{Touches::reads_gradient ? gradient(i) : 0, tensor.weight(i),
                      Touches::reads_moments ? read_or_zero(tensor.momentum, i) : 0,
                      adam ? tensor.variance[i] : 0, 0};
  };
  for_span(tensor.row, place.block, load, [&](int64_t i, Element<S> x, bool inside) {
    if (!inside) return;
    weight_squares += x.w * x.w;
    S direction = step.template update<pass>(x);
    squares += direction * direction;
    if (Touches::writes_moments && tensor.momentum) tensor.momentum[i] = x.u;
    if (Touches::writes_moments && adam) tensor.variance[i] = x.s;
    if (pass != kFirstHalf) tensor.set_weight(i, x.w);
  });
  if constexpr (pass == kFirstHalf) {
    double weights = block_sum<double>(weight_squares), directions = block_sum<double>(squares);
    if (threadIdx.x == 0) {
      job.partial(place.row, place.block).weight_squares = weights;
      job.partial(place.row, place.block).squares = directions;
    }
  }
}

// Each span belongs to kWhole or to both halves, and leaves the other launches at once.
template <Pass pass>
__global__ void __launch_bounds__(kThreads, 3) step_spans(Job job) {
  if (job.faulty()) return;
  Place place = job.place(kDenseSpans);
  with_tensor(job.call, place.row, [&](auto tensor) {
    if (tensor.skipped() || tensor.takes_two_passes() == (pass == kWhole)) return;
    if (pass == kWhole && tensor.row.k) return descend_everywhere(job, tensor, place);
    auto scale = [&] {
      return tensor.row.route == DGC_AVERAGED ? job.gain(1) * tensor.settings.gradient_scale : 1;
    };
    with_shared_step(
        job, tensor, scale, [&] { return pass == kFirstHalf ? 1 : job.trust[place.row]; },
        [&](auto step) { update<pass>(job, tensor, step, place); });
  });
}

__global__ void __launch_bounds__(kThreads) find_trust(Job job) {
  if (job.faulty()) return;
  int64_t index = blockIdx.x;
  with_tensor(job.call, index, [&](auto tensor) {
    double weights = 0, directions = 0;
    if (tensor.takes_two_passes()) {
      weights = job.total(index, &Partial::weight_squares);
      directions = job.total(index, &Partial::squares);
    }
    if (threadIdx.x == 0) job.trust[index] = trust_of(job.call, tensor, weights, directions);
  });
}

__global__ void __launch_bounds__(kThreads) close_step(Job job) {
  if (job.faulty()) return;
  for (int64_t index = threadIdx.x; index < job.call.layout->rows; index += kThreads)
    close_row(job.call, index, job.trust[index]);
  __syncthreads();
  if (threadIdx.x == 0) close_model(job.call);
}

inline void apply(Launcher& launcher, const dgc_call& call) {
  const dgc_layout& layout = *call.layout;
  if (call.payload) launcher.launch(check_payloads, launcher.blocks[kTiles] + 1);
  if (call.clip_norm && is_averaged(layout)) measure(launcher, launcher.gradient_squares());
  if (layout.adaptive) launcher.launch(step_spans<kFirstHalf>, launcher.blocks[kDenseSpans]);
  launcher.launch(find_trust, layout.rows);
  if (layout.adaptive) launcher.launch(step_spans<kSecondHalf>, launcher.blocks[kDenseSpans]);
  launcher.launch(step_spans<kWhole>, launcher.blocks[kDenseSpans]);
  launcher.launch(descend_at_entries, launcher.blocks[kTiles]);
  launcher.launch(close_step, 1);
}

}  // namespace dgc::gpu
