// The arithmetic of every method, for all back ends. docs/algorithms.md states it in words.
//
// Build without contraction. The explicit fused multiply-adds are the ones that torch's SGD makes.
#pragma once

#include "numbers.h"

namespace dgc {

// One position of a tensor: gradient, weight, momentum, variance and residual.
template <class S>
struct Element {
  S g, w, u, s, v;
};

// A master copy counts only while it rounds to the weight. So it follows a weight that was
// loaded, broadcast or clamped from outside, and nobody has to announce such a change.
template <class T>
DGC_INLINE State<T> true_weight(T weight, State<T> master) {
  if constexpr (has_master<T>) return narrow<T>(master) == weight ? master : widen(weight);
  return widen(weight);
}

// The ratio of LARS and of LAMB. `direction` is the norm of the gradient or of Adam's update.
DGC_INLINE double trust_ratio(const dgc_layout& layout, const dgc_settings& settings,
                              double weights, double direction) {
  if (settings.trust == 0 || weights == 0 || direction == 0) return 1;
  if (!layout.adam) direction += settings.decay * weights + settings.epsilon;
  double ratio = settings.trust * weights / direction;
  return settings.trust_clip ? least(1.0, ratio / settings.lr) : ratio;
}

DGC_INLINE double spread_of(const dgc_note& note) { return most(note.spread, 1.0); }

// The factor on all gradients, given the model's spread and the sum of their squares.
DGC_INLINE double gradient_gain(const dgc_call& call, double spread, double squares) {
  double gain = call.gain * (call.shrunk ? spread : 1);
  if (call.clip_norm == 0) return gain;
  return gain * least(1.0, call.clip_norm * spread / (gain * sqrt(squares) + 1e-6));
}

// A dense step with a trust ratio takes two passes, since the ratio needs whole norms.
enum Pass { kWhole, kFirstHalf, kSecondHalf };

// What a pass touches. Adam updates its moments in the first half, and SGD in the second.
template <bool adam, Pass pass>
struct Access {
  static constexpr bool writes_moments = pass != (adam ? kSecondHalf : kFirstHalf);
  static constexpr bool reads_moments = adam || writes_moments;
  static constexpr bool reads_gradient = !adam || writes_moments;
};

// The coefficients of one tensor's step, and what they do to an element.
template <class S, bool adam>
struct Step {
  S scale, decay, shrink, carry, lookahead, inner_rate, rate;
  S beta2, variance_carry, residual_carry, fresh1, fresh2, unbias1, unbias2, epsilon;
  Key<S> nesterov_mask;

  // `scale` multiplies the gradient, and `trust` the learning rate.
  DGC_INLINE Step(const dgc_settings& settings, const dgc_note& note, bool sparse, double scale,
                  double trust)
      : scale(scale),
        decay(settings.decay),
        shrink(adam && !sparse ? settings.shrink
                               : 1 - settings.lr * (adam ? trust : 1) * settings.shrink),
        carry(settings.momentum),
        lookahead(settings.nesterov ? settings.momentum : 1),
        inner_rate(settings.velocity ? settings.lr * trust : 1),
        rate(settings.velocity ? 1 : settings.lr * trust),
        beta2(settings.beta2),
        fresh1(1 - settings.momentum),
        fresh2(1 - settings.beta2),
        nesterov_mask(settings.nesterov ? -1 : 0) {
    // At the first sparse step, a velocity gives up its rate and Adam's moments start again.
    bool turning = sparse && !note.compressed;
    if (turning && settings.velocity) carry = note.unit ? settings.momentum / note.unit : 0;
    // A job that has shrunk to one worker turns the other way.
    if (!sparse && note.compressed && settings.velocity) carry = settings.momentum * note.unit;
    variance_carry = turning ? 0 : beta2;
    residual_carry = sparse == bool(note.compressed);
    int64_t steps = turning ? 1 : int64_t(note.age) + 1;
    double correction = adam ? sqrt(1 - power(settings.beta2, steps)) : 1;
    unbias1 = adam ? 1 / (1 - power(settings.momentum, steps)) : 1;
    unbias2 = 1 / correction;
    epsilon = settings.raw_epsilon ? settings.epsilon / correction : settings.epsilon;
  }

  // A sparse step's share of the residual. Leaves the scaled gradient in `g`.
  DGC_INLINE void accumulate(Element<S>& x) const {
    S h = decayed(x);
    if constexpr (adam) {
      update_variance(x, h);
      x.v = residual_carry * x.v + h / deviation(x);
    } else {
      x.u = flush(carry * x.u + h);
      x.v += heading(x.u, h);
    }
    x.w *= shrink;
  }

  // A pass of a dense step. Returns what the trust ratio takes the norm of.
  template <Pass pass>
  DGC_INLINE S update(Element<S>& x) const {
    S h = decayed(x);
    if constexpr (adam) {
      if constexpr (pass != kSecondHalf) {
        x.u *= residual_carry;
        x.u = flush(x.u + fresh1 * (h - x.u));
        update_variance(x, h);
      }
      S direction = std::fma(shrink, x.w, unbias1 * x.u / deviation(x));
      x.w = std::fma(-rate, direction, x.w);
      return direction;
    } else {
      h *= inner_rate;
      x.u = flush(carry * x.u + h);
      x.w = std::fma(-rate, heading(x.u, h), x.w * shrink);
      return x.g;
    }
  }

 private:
  DGC_INLINE S decayed(Element<S>& x) const {
    x.g *= scale;
    return std::fma(decay, x.w, x.g);
  }

  // The momentum, or Nesterov's look ahead of it. A branch here would stop vectorisation.
  DGC_INLINE S heading(S u, S h) const {
    return std::fma(lookahead, u, bit_cast<S>(bit_cast<Key<S>>(h) & nesterov_mask));
  }

  DGC_INLINE void update_variance(Element<S>& x, S h) const {
    x.s = flush(variance_carry * x.s + fresh2 * h * h);
  }

  DGC_INLINE S deviation(const Element<S>& x) const { return std::sqrt(x.s) * unbias2 + epsilon; }
};

// The last line of a sparse step: plain SGD on the ranks' mean.
template <class S>
DGC_INLINE S descend(S weight, S sum, S ranks, S rate) {
  return std::fma(-rate, sum / ranks, weight);
}

// Records a finished step.
DGC_INLINE void advance(dgc_note& note, const dgc_settings& settings, bool sparse, double trust) {
  note.age = sparse && !note.compressed ? 1 : note.age + 1;
  note.unit = settings.lr * trust;
  note.compressed = sparse;
}

// Random signs that all ranks share and that change at every step. Summed into buckets under
// these signs, a vector keeps its norm on average, and the sum is linear.
struct Signs {
  uint32_t seed;

  DGC_INLINE Signs(int64_t step, const dgc_row& row)
      : seed(scramble(scramble(uint32_t(step)) + scramble(row.note) + uint32_t(row.first))) {}

  // The signs of the DGC_BUCKETS values from `first` on, one bit each.
  DGC_INLINE uint32_t from(int64_t first) const {
    return scramble(seed + uint32_t(first / DGC_BUCKETS));
  }

  static DGC_INLINE float flip(float x, uint32_t signs, uint32_t bucket) {
    return bit_cast<float>(bit_cast<uint32_t>(x) ^ (signs << bucket & 0x80000000));
  }
};

// A float, so that front ends can divide gradients by exactly this number.
DGC_INLINE float estimate_spread(double local_energy, double mean_energy, int64_t ranks) {
  return mean_energy > 0 ? sqrt(least(double(ranks), local_energy / mean_energy)) : 1;
}

// Smooths one step's sketch energies into a note.
DGC_INLINE void observe(dgc_note& note, double local_energy, double mean_energy, int64_t ranks) {
  if (!is_finite(local_energy)) return;
  note.local_energy = 0.9 * note.local_energy + 0.1 * local_energy;
  note.mean_energy = 0.9 * note.mean_energy + 0.1 * mean_energy;
  note.spread = estimate_spread(note.local_energy, note.mean_energy, ranks);
}

// LAMB's ratio in a sparse step, where Adam's update is never formed. Its norm is taken to be what
// the first moment leaves of normalised noise, which is most of a gradient.
DGC_INLINE double lamb_trust(const dgc_layout& layout, const dgc_settings& settings,
                             const dgc_row& row, const dgc_note& note) {
  if (settings.trust == 0) return 1;
  double beta = settings.momentum, faded = power(beta, int64_t(note.age) + 1);
  double energy = row.whole * (1 - beta) / (1 + beta) * (1 + faded) / (1 - faded);
  double decay = settings.shrink * note.weight_norm;
  return trust_ratio(layout, settings, note.weight_norm, sqrt(energy + decay * decay));
}

// The factor on a sparse tensor's learning rate, given the squared norm of its mean sketch.
DGC_INLINE double sparse_trust(const dgc_layout& layout, const dgc_settings& settings,
                               const dgc_row& row, const dgc_note& note, double mean_energy) {
  // A rank's own variance is larger than the mean gradient's, which would shorten Adam's steps.
  if (layout.adam) return spread_of(note) * lamb_trust(layout, settings, row, note);
  return trust_ratio(layout, settings, note.weight_norm, sqrt(mean_energy));
}

}  // namespace dgc
