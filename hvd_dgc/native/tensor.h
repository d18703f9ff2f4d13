// A typed view of one row of a call, and the space that back ends carve out of the scratch memory.
#pragma once

#include "formulas.h"
#include "wire.h"

namespace dgc {

template <class T>
struct Tensor {
  using S = State<T>;

  const dgc_row& row;
  dgc_settings settings = {};
  dgc_note& note;
  T *weights, *gradient = nullptr;
  S *master = nullptr, *momentum = nullptr, *variance = nullptr, *residual;

  DGC_INLINE Tensor(const dgc_call& call, int64_t index)
      : row(rows_of(call.layout)[index]), note(call.ledger[row.note]) {
    auto find = [&](auto*& array, dgc_column column) {
      array = static_cast<std::decay_t<decltype(array)>>(
          call.addresses[column * call.layout->tensors + row.tensor]);
      if (array) array += row.first;
    };
    find(residual, DGC_RESIDUAL);
    find(weights, call.layout->relay ? DGC_RESIDUAL : DGC_WEIGHTS);
    if (call.layout->relay) {
      settings.lr = -call.ranks;
      return;
    }
    settings = call.settings[row.settings];
    find(gradient, DGC_GRADIENT);
    find(master, DGC_MASTER);
    find(momentum, DGC_MOMENTUM);
    find(variance, DGC_VARIANCE);
    // The variance goes on, so that any rank's copy can serve a rank that has none.
    if (row.route == DGC_WATCHED) momentum = residual = nullptr;
  }

  // Whether a sparse step has to read the weights at all.
  DGC_INLINE bool reads_weights() const {
    return settings.shrink || settings.trust || (settings.decay && (residual || variance));
  }

  DGC_INLINE bool skipped() const { return row.route == DGC_AVERAGED && !gradient; }

  DGC_INLINE bool takes_two_passes() const { return !row.k && settings.trust && !skipped(); }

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
  with_dtype(rows_of(call.layout)[index].dtype,
             [&](auto zero) { visit(Tensor<decltype(zero)>(call, index)); });
}

// Calls `visit` with a constant that tells whether the layout's rule is Adam's.
template <class Visit>
DGC_INLINE void with_rule(const dgc_layout& layout, Visit&& visit) {
  layout.adam ? visit(std::true_type()) : visit(std::false_type());
}

template <bool adam, class T>
DGC_INLINE Step<State<T>, adam> step_of(const Tensor<T>& tensor, double scale, double trust) {
  return {tensor.settings, tensor.note, tensor.row.k > 0, scale, trust};
}

// Where a tensor's values go. Those to be rounded wait in the residual for their ladder.
template <class T>
DGC_INLINE State<T>* destination(const dgc_call& call, const Tensor<T>& tensor) {
  if (tensor.row.route == DGC_WATCHED) return nullptr;
  if (tensor.row.route == DGC_ROUNDED) return tensor.residual;
  if (tensor.row.route == DGC_SUMMED) return sums_of<State<T>>(call, tensor.row);
  return Payload(call).at<State<T>>(tensor.row.values_at);
}

// The route DGC_AVERAGED is for all of a layout's rows or for none.
DGC_INLINE bool is_averaged(const dgc_layout& layout) { return layout.sketches == 0; }

// The factor on a tensor's learning rate, given the sums of squares from a first half if it had
// one. A sparse tensor with a sketch of its own goes by that instead.
template <class T>
DGC_INLINE double trust_of(const dgc_call& call, const Tensor<T>& tensor, double weight_squares,
                           double squares) {
  if (tensor.takes_two_passes())
    return trust_ratio(*call.layout, tensor.settings, sqrt(weight_squares), sqrt(squares));
  if (!tensor.row.sketch) return 1;
  Energies energies(call, tensor.row.sketch);
  dgc_note note = tensor.note;  // the tensor's other ranges read it too
  observe(note, energies.local, energies.mean, call.ranks);
  return sparse_trust(*call.layout, tensor.settings, tensor.row, note, energies.mean);
}

// The factor on a sparse tensor's decoupled decay, which has to be known before the exchange.
template <class T>
DGC_INLINE double early_trust(const dgc_call& call, const Tensor<T>& tensor) {
  return call.layout->adam ? lamb_trust(*call.layout, tensor.settings, tensor.row, tensor.note) : 1;
}

// Records a tensor's finished step.
DGC_INLINE void close_row(const dgc_call& call, int64_t index, double trust) {
  with_tensor(call, index, [&](auto tensor) {
    if (call.layout->relay || tensor.row.first || tensor.skipped()) return;
    advance(tensor.note, tensor.settings, tensor.row.k, trust);
    if (!tensor.row.sketch) return;
    Energies energies(call, tensor.row.sketch);
    observe(tensor.note, energies.local, energies.mean, call.ranks);
  });
}

// Takes in the shared sketch, and estimates the model's spread from all sketches.
// The rows must be closed first.
DGC_INLINE void close_model(const dgc_call& call) {
  if (is_averaged(*call.layout) || call.layout->relay) return;
  dgc_note& model = call.ledger[0];
  Energies shared(call, 0);
  observe(model, shared.local, shared.mean, call.ranks);
  double local = model.local_energy, mean = model.mean_energy;
  for (int64_t i = 0; call.layout->sketches > 1 && i < call.layout->rows; ++i) {
    if (rows_of(call.layout)[i].first) continue;
    const dgc_note& note = call.ledger[rows_of(call.layout)[i].note];
    local += note.local_energy;
    mean += note.mean_energy;
  }
  model.spread = estimate_spread(local, mean, call.ranks);
}

// Selection first finds the largest magnitude, the peak, of each group of this many values.
// The k largest values lie in the k groups with the highest peaks, so the rest need no second look.
constexpr int kGroup = DGC_BUCKETS;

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
