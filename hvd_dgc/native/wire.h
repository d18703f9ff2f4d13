// The payload: typed views of its sections, the one-byte code, and the checks on received bytes.
#pragma once

#include "numbers.h"

namespace dgc {

struct Header {
  int64_t fingerprint, step;
  unsigned long long checksum;  // of the weights, or 0 in steps without an audit
};

// One weight's share of the checksum. Shares are added, so their order does not matter.
template <class T>
DGC_INLINE uint64_t checksum_share(T weight, int64_t index) {
  return uint64_t(bit_cast<Key<State<T>>>(widen(weight))) * (2 * uint64_t(index) + 1);
}

// A sign and 127 magnitudes, evenly spaced as keys, from a tensor's largest value down to its
// smallest. Rung 0 is zero: values over 16 octaves below the top wait in the residual.
template <class S>
struct Ladder {
  Key<S> top, spacing;

  static DGC_INLINE Ladder spanning(Key<S> bottom, Key<S> top) {
    Key<S> range = least<Key<S>>(top - bottom, 16 * kOctave<S>);
    return {top, range / 126 + 1};
  }

  DGC_INLINE uint8_t encode(S x) const {
    // Division in floating point vectorises. A quotient that is off by one is still a near rung.
    S below = least(S(top - key_of(x)) / S(spacing) + S(0.5), S(127));
    int32_t rung = key_of(x) == 0 ? 0 : 127 - int32_t(below);
    return uint8_t(rung | (bit_cast<Key<S>>(x) < 0) << 7);
  }

  DGC_INLINE S decode(uint8_t code) const {
    using Bits = std::make_unsigned_t<Key<S>>;
    Bits rung = code & 127, sign = Bits(code >> 7) << (8 * sizeof(S) - 1);
    Bits magnitude = Bits(top) - least(Bits(top), (127 - rung) * Bits(spacing));
    return bit_cast<S>(rung ? sign | magnitude : 0);
  }
};

// Turns the values of a row, whose keys reach from `bottom` to `top`, into codes.
template <class S>
struct Rounder {
  S factor;
  Ladder<S> ladder;

  DGC_INLINE Rounder(const dgc_row& row, Key<S> bottom, Key<S> top)
      : factor(1 + row.overshoot / S(100)),
        ladder(Ladder<S>::spanning(key_of(factor * bit_cast<S>(bottom)),
                                   key_of(factor * bit_cast<S>(top)))) {}

  // Returns what is left of `x`. Its rung is within a factor of two, so the difference is exact.
  DGC_INLINE S send(S x, uint8_t& code) const {
    code = ladder.encode(factor * x);
    return is_finite(x) ? x - ladder.decode(code) : 0;
  }
};

DGC_INLINE const dgc_row* rows_of(const dgc_layout* layout) {
  return reinterpret_cast<const dgc_row*>(layout + 1);
}

DGC_INLINE const int64_t* shard_bounds(const dgc_layout* layout) {
  return reinterpret_cast<const int64_t*>(rows_of(layout) + layout->rows);
}

// One shard of one worker's payload.
struct Payload {
  char* bytes;

  // The one that this rank writes.
  DGC_INLINE explicit Payload(const dgc_call& call) : bytes(static_cast<char*>(call.payload)) {}

  // One that it has received.
  DGC_INLINE Payload(const dgc_call& call, int64_t rank, int64_t shard) : Payload(call) {
    const int64_t* bounds = shard_bounds(call.layout) + shard;
    bytes += call.ranks * bounds[0] + rank * (bounds[1] - bounds[0]);
  }

  template <class V>
  DGC_INLINE V* at(int64_t offset) const {
    return reinterpret_cast<V*>(bytes + offset);
  }

  DGC_INLINE Header& header() const { return *at<Header>(0); }
  DGC_INLINE BFloat* sketch(int64_t index) const {
    return at<BFloat>(sizeof(Header)) + index * DGC_BUCKETS;
  }

  // Tile t holds the entries from starts[t] up to starts[t + 1], in order of index.
  DGC_INLINE uint32_t* starts(const dgc_row& row) const { return at<uint32_t>(row.starts_at); }
  DGC_INLINE uint16_t* indices(const dgc_row& row) const { return at<uint16_t>(row.indices_at); }
  DGC_INLINE uint8_t* codes(const dgc_row& row) const { return at<uint8_t>(row.values_at); }

  template <class S>
  DGC_INLINE Ladder<S>& ladder(const dgc_row& row) const {
    return *at<Ladder<S>>(row.ladder_at);
  }

  template <class S>
  DGC_INLINE S value(const dgc_row& row, int64_t entry) const {
    if (row.route == DGC_EXACT) return at<S>(row.values_at)[entry];
    return ladder<S>(row).decode(codes(row)[entry]);
  }
};

DGC_INLINE int64_t tiles_of(const dgc_row& row) { return ceil_div(row.size, DGC_TILE); }

DGC_INLINE bool selects(const dgc_row& row) { return row.k && row.route != DGC_WATCHED; }

DGC_INLINE bool has_indices(const dgc_row& row) { return selects(row) && row.route != DGC_SUMMED; }

// The ranks whose payloads hold a row are those from the first up to the end.
DGC_INLINE int64_t first_sender(const dgc_row& row) { return most<int64_t>(row.sender, 0); }

DGC_INLINE int64_t senders_end(const dgc_call& call, const dgc_row& row) {
  return row.sender < 0 ? call.ranks : row.sender + 1;
}

// A tensor's place in the allreduce buffer of its precision.
template <class S>
DGC_INLINE S* sums_of(const dgc_call& call, const dgc_row& row) {
  void* buffer = sizeof(S) == 4 ? static_cast<void*>(call.sum32) : call.sum64;
  return reinterpret_cast<S*>(static_cast<char*>(buffer) + row.values_at);
}

DGC_INLINE int check_headers(const dgc_call& call) {
  if (call.layout->relay) return DGC_OK;
  if (call.layout->workers && call.layout->workers != call.ranks) return DGC_PLANS_DIFFER;
  int status = DGC_OK;
  unsigned long long checksum = 0;
  for (int64_t i = 0; i < call.ranks * call.layout->shards; ++i) {
    const Header& header = Payload(call, i % call.ranks, i / call.ranks).header();
    if (header.fingerprint != call.layout->fingerprint) return DGC_PLANS_DIFFER;
    if (header.step != call.step) status = DGC_STEPS_DIFFER;
    if (!checksum) checksum = header.checksum;
    if (!status && header.checksum && header.checksum != checksum) status = DGC_WEIGHTS_DIFFER;
  }
  return status;
}

// Whether a tile's entries lie inside the section, and its indices rise and stay inside the
// tensor. `lanes` callers can share the work, each passing its own `lane`.
DGC_INLINE bool tile_is_sound(Payload payload, const dgc_row& row, int64_t tile, int lane = 0,
                              int lanes = 1) {
  int64_t begin = payload.starts(row)[tile], end = payload.starts(row)[tile + 1];
  if (begin > end || end > row.k) return false;
  if ((tile == 0 && begin != 0) || (tile + 1 == tiles_of(row) && end != row.k)) return false;
  const uint16_t* indices = payload.indices(row);
  int disorder = 0;
  for (int64_t entry = begin + 1 + lane; entry < end; entry += lanes)
    disorder |= indices[entry - 1] >= indices[entry];
  return !disorder && (begin == end || tile * DGC_TILE + indices[end - 1] < row.size);
}

// The mean squared norm of the ranks' sketches, and the squared norm of their mean.
struct Energies {
  double local = 0, mean = 0;

  DGC_INLINE Energies(const dgc_call& call, int64_t sketch) {
    for (int bucket = 0; bucket < DGC_BUCKETS; ++bucket) {
      double sum = 0;
      for (int64_t rank = 0; rank < call.ranks; ++rank) {
        double x = widen(Payload(call, rank, 0).sketch(sketch)[bucket]);
        sum += x;
        local += x * x / call.ranks;
      }
      mean += sum / call.ranks * (sum / call.ranks);
    }
  }
};

inline const char* explain(int status) {
  switch (status) {
    case DGC_OK: return "no error";
    case DGC_PLANS_DIFFER:
      return "the ranks differ in their options, parameters, warm-up stage or hvd-dgc version";
    case DGC_STEPS_DIFFER:
      return "the ranks have taken different numbers of steps; after loading on one rank, "
             "broadcast the optimizer's state";
    case DGC_WEIGHTS_DIFFER:
      return "the ranks' weights differ; broadcast them before the first step and after loading, "
             "and change them on all ranks or on none";
    case DGC_MALFORMED: return "a received payload is malformed";
    default: return "unknown status";
  }
}

}  // namespace dgc
