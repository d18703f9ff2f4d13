// Exact top-k by magnitude, with ties going to the lower index.
#pragma once

#include "workspace.h"

namespace dgc::cpu {

// Takes the keys above `threshold`, and the first `ties` that equal it.
template <class K>
struct Cut {
  K threshold;
  int64_t ties;

  DGC_INLINE bool takes(K key) { return key > threshold || (key == threshold && ties-- > 0); }
};

// A cut that takes the k largest values, and up to `slack` more. At least k must reach `floor`.
// Each pass narrows the range fourfold by counting, which vectorises and needs no memory.
template <class S>
Cut<Key<S>> find_cut(const S* values, int64_t size, int64_t k, int64_t slack, Key<S> floor) {
  Key<S> low = floor, high = floor;
  for (int64_t i = 0; i < size; ++i) high = most(high, key_of(values[i]));
  int64_t above = 0;  // the number of keys over `high`
  for (bool first = true; low < high; first = false) {
    // The cut is seldom more than a few octaves below the largest key, so look there first.
    Key<S> stride = least<Key<S>>((high - low) / 4, first ? kOctave<S> : high);
    Key<S> pivots[3] = {high - 1 - 3 * stride, high - 1 - 2 * stride, high - 1 - stride};
    std::make_unsigned_t<Key<S>> over[3] = {};
    for (int64_t i = 0; i < size; ++i)
      for (int p = 0; p < 3; ++p) over[p] += key_of(values[i]) > pivots[p];
    for (int p = 0; p < 3; ++p) {
      int64_t count = over[p];
      if (count < k) {
        high = pivots[p], above = count;
        break;
      }
      if (count <= k + slack) return {pivots[p] + 1, count};
      low = pivots[p] + 1;
    }
  }
  return {low, k - above};
}

// One bit for each of `count` values, at most 64: whether its key reaches `floor`.
template <class S>
DGC_INLINE uint64_t reaching(const S* values, int count, Key<S> floor) {
  uint8_t flags[64] = {};
  for (int j = 0; j < count; ++j) flags[j] = key_of(values[j]) >= floor;
  uint64_t bits = 0;
  for (int j = 0; j < count; j += 8) {
    uint64_t eight;
    memcpy(&eight, flags + j, 8);
    bits |= (eight * 0x0102040810204080 >> 56) << j;  // gathers the bytes' low bits
  }
  return bits;
}

// Calls `visit` with the index of each value that reaches `floor`, among `span` from `first` on.
template <int span, class S, class Visit>
DGC_INLINE void for_reaching(const S* values, int64_t size, int64_t first, Key<S> floor,
                             Visit visit) {
  uint64_t bits = size - first >= span ? reaching(values + first, span, floor)
                                       : reaching(values + first, size - first, floor);
  for (; bits; bits &= bits - 1) visit(first + __builtin_ctzll(bits));
}

// Appends, in rising order, the indices of the k largest values and of up to `slack` more.
// Returns a key that they all reach.
template <class S>
Key<S> top_k(const S* values, int64_t size, int64_t k, int64_t slack, Key<S> floor,
             uint32_t*& out) {
  auto cut = find_cut(values, size, k, slack, floor);
  for (int64_t first = 0; first < size; first += 64)
    for_reaching<64>(values, size, first, cut.threshold + (cut.ties <= 0), [&](int64_t i) {
      if (cut.takes(key_of(values[i]))) *out++ = i;
    });
  return cut.threshold;
}

// Fills `space.chosen` by way of the peaks. Returns false if the finalists do not fit.
template <class S>
bool select_by_peaks(const S* residual, const dgc_row& row, const RowSpace& space) {
  const S* peaks = static_cast<S*>(space.peaks);
  uint32_t *groups_end = space.groups, *chosen = space.chosen;
  Key<S> floor = top_k(peaks, ceil_div(row.size, kGroup), row.k, spare_groups(row), 0, groups_end);
  S* values = static_cast<S*>(space.values);
  int64_t count = 0, room = finalist_room(row);
  for (const uint32_t* group = space.groups; group < groups_end; ++group) {
    if (count + kGroup > room) return false;
    prefetch_group(residual, group[least<int64_t>(24, groups_end - group - 1)]);
    for_reaching<kGroup>(residual, row.size, int64_t(*group) * kGroup, floor, [&](int64_t i) {
      values[count] = residual[i];
      space.finalists[count++] = i;
    });
  }
  top_k(values, count, row.k, 0, floor, chosen);
  for (int64_t i = 0; i < row.k; ++i) space.chosen[i] = space.finalists[space.chosen[i]];
  return true;
}

template <class S>
void select(const S* residual, const dgc_row& row, const RowSpace& space) {
  uint32_t* chosen = space.chosen;
  if (!(selects_by_peaks(row) && select_by_peaks(residual, row, space)))
    top_k(residual, row.size, row.k, 0, 0, chosen);
}

}  // namespace dgc::cpu
