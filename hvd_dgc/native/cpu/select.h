// Finds a tensor's k largest values while reading few of them twice.
#pragma once

#include <algorithm>

#include "cut.h"
#include "workspace.h"

namespace dgc::cpu {

// The values of a tensor that reach a floor, and their indices, in the room of some of its tiles.
template <class S>
struct Finalists {
  S* values;
  uint32_t* indices;
  int64_t room, count = 0;

  Finalists(const RowSpace& space, const dgc_row& row, int64_t first_tile, int64_t end_tile)
      : values(static_cast<S*>(space.values) + finalist_room(row, first_tile)),
        indices(space.finalists + finalist_room(row, first_tile)),
        room(finalist_room(row, end_tile) - finalist_room(row, first_tile)) {}

  bool overflowed() const { return count + kGroup > room; }

  // Looks at the group that starts at index `first`, where `left` values remain.
  DGC_INLINE void add(const S* group, int64_t first, int64_t left, Key<S> floor) {
    if (overflowed()) return;
    uint64_t bits = reaching_in_block<kGroup>(group, left, floor);
#ifdef __AVX512F__
    if (kWideMasks<S> && left >= kGroup) {
      const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
      for (int j = 0; j < kGroup; j += 16) {
        __mmask16 reach = bits >> j;
        __m512i places = _mm512_add_epi32(lanes, _mm512_set1_epi32(first + j));
        _mm512_storeu_ps(values + count,
                         _mm512_maskz_compress_ps(reach, _mm512_loadu_ps(group + j)));
        _mm512_storeu_si512(indices + count, _mm512_maskz_compress_epi32(reach, places));
        count += __builtin_popcount(reach);
      }
      return;
    }
#endif
    for (; bits; bits &= bits - 1) {
      values[count] = group[__builtin_ctzll(bits)];
      indices[count++] = first + __builtin_ctzll(bits);
    }
  }

  // Fills `chosen`, unless some are missing.
  bool choose(int64_t k, Key<S> floor, uint32_t* chosen) const {
    if (overflowed() || count < k) return false;
    uint32_t* end = chosen;
    top_k(values, count, k, 0, floor, end);
    for (int64_t i = 0; i < k; ++i) chosen[i] = indices[chosen[i]];
    return true;
  }
};

template <class S>
constexpr Key<S> kNoGuess = kMagnitude<S>;

// Before the main pass, the residual ends at the last step's cut. About k values will cross that,
// so a key that k / 2 reach already is likely to leave enough finalists, and not too many.
template <class S>
Key<S> guess_floor(const S* residual, const dgc_row& row) {
  constexpr int kGroups = 64, kSamples = kGroups * kGroup;
  // A second look is cheaper than the branches of a scalar catch, and where it finds a warm cache.
  if (!kWideMasks<S> || row.size < DGC_TILE || !selects_by_peaks(row)) return kNoGuess<S>;
  int64_t stride = row.size / kSamples, reach = most<int64_t>(4, row.k / stride / 2);
  S samples[kSamples];
  for (int64_t i = 0; i < kGroups; ++i)
    std::copy_n(residual + (i * stride + scramble(i) % stride) * kGroup, kGroup,
                samples + i * kGroup);
  return find_cut(samples, kSamples, reach, reach / 4, 0).threshold;
}

// Selects among the finalists that the main pass caught, if the guess was good.
template <class S>
bool select_by_guess(const dgc_row& row, const RowSpace& space) {
  Finalists<S> all(space, row, 0, tiles_of(row));
  for (int64_t tile = 0; tile < tiles_of(row); ++tile) {
    int64_t count = space.partials[tile].finalists;
    if (count < 0) return false;
    Finalists<S> caught(space, row, tile, tile + 1);
    memmove(all.values + all.count, caught.values, count * sizeof(S));
    memmove(all.indices + all.count, caught.indices, count * sizeof(uint32_t));
    all.count += count;
  }
  return all.choose(row.k, space.guess, space.chosen);
}

// Reads the groups with the highest peaks again, and selects there if the finalists fit.
template <class S>
bool select_by_peaks(const S* residual, const dgc_row& row, const RowSpace& space) {
  const S* peaks = static_cast<S*>(space.peaks);
  uint32_t* end = space.groups;
  Key<S> floor = top_k(peaks, ceil_div(row.size, kGroup), row.k, spare_groups(row), 0, end);
  Finalists<S> finalists(space, row, 0, tiles_of(row));
  for (const uint32_t* group = space.groups; group < end && !finalists.overflowed(); ++group) {
    prefetch_group(residual, group[least<int64_t>(24, end - group - 1)]);
    int64_t first = int64_t(*group) * kGroup;
    finalists.add(residual + first, first, row.size - first, floor);
  }
  return finalists.choose(row.k, floor, space.chosen);
}

template <class S>
void select(const S* residual, const dgc_row& row, const RowSpace& space) {
  uint32_t* chosen = space.chosen;
  if (selects_by_peaks(row) &&
      (select_by_guess<S>(row, space) || select_by_peaks(residual, row, space)))
    return;
  S* room = static_cast<S*>(space.values);
  take(residual, row.size, find_cut_by_sample(residual, row.size, row.k, room), chosen);
}

}  // namespace dgc::cpu
