// A typed view of one row of a call, and the space that back ends carve out of the scratch memory.
#pragma once

#include "formulas.h"
#include "wire.h"

namespace dgc {

DGC_INLINE const dgc_row* rows_of(const dgc_plan* plan) {
  return reinterpret_cast<const dgc_row*>(plan + 1);
}

template <class T>
struct Tensor {
  using S = State<T>;

  const dgc_row& row;
  const dgc_settings& settings;
  dgc_note& note;
  T *weights, *gradient;
  S *master, *momentum, *variance, *residual;

  DGC_INLINE Tensor(const dgc_call& call, int64_t index)
      : row(rows_of(call.plan)[index]),
        settings(call.settings[row.settings]),
        note(call.ledger[row.note]) {
    auto column = [&](dgc_column c) { return call.addresses[c * call.plan->rows + index]; };
    weights = static_cast<T*>(column(DGC_WEIGHTS));
    gradient = static_cast<T*>(column(DGC_GRADIENT));
    master = static_cast<S*>(column(DGC_MASTER));
    momentum = static_cast<S*>(column(DGC_MOMENTUM));
    variance = static_cast<S*>(column(DGC_VARIANCE));
    residual = static_cast<S*>(column(DGC_RESIDUAL));
  }

  DGC_INLINE bool skipped() const { return row.route == DGC_AVERAGED && !gradient; }

  DGC_INLINE S weight(int64_t i) const {
    return true_weight(weights[i], has_master<T> ? master[i] : S(0));
  }

  DGC_INLINE void set_weight(int64_t i, S w) const {
    weights[i] = narrow<T>(w);
    if constexpr (has_master<T>) master[i] = w;
  }

  // Leaves `remainder` of a selected value in the residual, and masks its momentum.
  DGC_INLINE void mark_sent(int64_t i, S remainder) const {
    residual[i] = remainder;
    if (momentum) momentum[i] = 0;
  }
};

// Calls `visit` with row `index` as a Tensor of its dtype.
template <class Visit>
DGC_INLINE void with_tensor(const dgc_call& call, int64_t index, Visit&& visit) {
  with_dtype(rows_of(call.plan)[index].dtype,
             [&](auto zero) { visit(Tensor<decltype(zero)>(call, index)); });
}

// Calls `visit` with the tensor's Step under the plan's rule.
template <class T, class Visit>
DGC_INLINE void with_step(const dgc_call& call, const Tensor<T>& tensor, double scale, double trust,
                          Visit&& visit) {
  bool sparse = tensor.row.k;
  if (call.plan->adam)
    visit(Step<State<T>, true>(tensor.settings, tensor.note, sparse, scale, trust));
  else
    visit(Step<State<T>, false>(tensor.settings, tensor.note, sparse, scale, trust));
}

// The route DGC_AVERAGED is for all of a plan's rows or for none.
DGC_INLINE bool is_averaged(const dgc_plan& plan) { return plan.sketches == 0; }

// Takes in the sketches of a sparse tensor that has its own, and returns its trust.
template <class T>
DGC_INLINE double read_own_sketch(const dgc_call& call, const Tensor<T>& tensor) {
  Energies energies(call, tensor.row.sketch);
  observe(tensor.note, energies.local, energies.mean, call.ranks);
  return sparse_trust(*call.plan, tensor.settings, tensor.note, energies.mean);
}

// Records a tensor's finished step.
DGC_INLINE void close_row(const dgc_call& call, int64_t index, double trust) {
  with_tensor(call, index, [&](auto tensor) {
    if (!tensor.skipped()) advance(tensor.note, tensor.settings, tensor.row.k, trust);
  });
}

// Takes in the shared sketch, and estimates the model's spread from all sketches.
DGC_INLINE void close_model(const dgc_call& call) {
  if (is_averaged(*call.plan)) return;
  dgc_note& model = call.ledger[0];
  Energies shared(call, 0);
  observe(model, shared.local, shared.mean, call.ranks);
  double local = model.local_energy, mean = model.mean_energy;
  for (int64_t i = 0; call.plan->sketches > 1 && i < call.plan->rows; ++i) {
    const dgc_note& note = call.ledger[rows_of(call.plan)[i].note];
    local += note.local_energy;
    mean += note.mean_energy;
  }
  model.spread = estimate_spread(local, mean, call.ranks);
}

// Selection first finds the largest magnitude, the peak, of each group of this many values.
// The k largest values lie in the k groups with the highest peaks, so the rest need no second look.
constexpr int kGroup = DGC_BUCKETS;

DGC_INLINE bool selects_by_peaks(const dgc_row& row) {
  return row.k && row.k * kGroup <= row.size / 3;
}

DGC_INLINE int64_t state_bytes(const dgc_row& row) { return row.dtype == DGC_FLOAT64 ? 8 : 4; }

// Hands out aligned pieces of the scratch memory. With a null base it only counts them.
class Arena {
 public:
  explicit Arena(void* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class V = char>
  V* take(int64_t count) {
    V* piece = reinterpret_cast<V*>(base_ + used_);
    used_ += ceil_div(count * sizeof(V), 64) * 64;
    return piece;
  }

  int64_t used() const { return used_; }

 private:
  uintptr_t base_;
  int64_t used_ = 0;
};

}  // namespace dgc
