// Exact top-k of an array by magnitude, with ties going to the lower index.
#pragma once

#ifdef __AVX512F__
#include <immintrin.h>
#endif

#include "../numbers.h"

namespace dgc::cpu {

// Whether one instruction compares 16 values, and another packs those that passed.
template <class S>
#ifdef __AVX512F__
constexpr bool kWideMasks = sizeof(S) == 4;
#else
constexpr bool kWideMasks = false;
#endif

// Takes the keys above `threshold`, and the first `ties` that equal it.
template <class K>
struct Cut {
  K threshold;
  int64_t ties;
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
#ifdef __AVX512F__
  if (kWideMasks<S> && count % 16 == 0) {
    uint64_t bits = 0;
    for (int j = 0; j < count; j += 16) {
      Key<S> keys[16];
      for (int i = 0; i < 16; ++i) keys[i] = key_of(values[j + i]);
      __mmask16 reach = _mm512_cmpge_epi32_mask(_mm512_loadu_si512(keys), _mm512_set1_epi32(floor));
      bits |= uint64_t(reach) << j;
    }
    return bits;
  }
#endif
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

// The same, with a constant count for a full block.
template <int span = 64, class S>
DGC_INLINE uint64_t reaching_in_block(const S* values, int64_t left, Key<S> floor) {
  return left >= span ? reaching(values, span, floor) : reaching(values, left, floor);
}

// Appends, in rising order, the indices of the values that a cut takes. Returns its threshold.
template <class S>
Key<S> take(const S* values, int64_t size, Cut<Key<S>> cut, uint32_t*& out) {
  uint32_t* next = out;
  for (int64_t first = 0; first < size; first += 64) {
    int64_t count = size - first;
    uint64_t bits = reaching_in_block(values + first, count, cut.threshold + 1);
    uint64_t ties =
        cut.ties > 0 ? reaching_in_block(values + first, count, cut.threshold) & ~bits : 0;
    for (; ties && cut.ties > 0; ties &= ties - 1, --cut.ties) bits |= ties & -ties;
    for (; bits; bits &= bits - 1) *next++ = first + __builtin_ctzll(bits);
  }
  out = next;
  return cut.threshold;
}

// The indices of the k largest values and of up to `slack` more. Returns a key that they all reach.
template <class S>
Key<S> top_k(const S* values, int64_t size, int64_t k, int64_t slack, Key<S> floor,
             uint32_t*& out) {
  return take(values, size, find_cut(values, size, k, slack, floor), out);
}

// The exact cut in one pass: a sample brackets it, and only the values in the bracket are searched.
// `space` has room for k values. Where the sample misleads, the whole tensor is searched.
template <class S>
Cut<Key<S>> find_cut_by_sample(const S* values, int64_t size, int64_t k, S* space) {
  int64_t samples = least(k, least<int64_t>(size / 64, 1 << 16));
  int64_t expected = k * samples / size, margin = 4 * sqrt(expected) + 1;
  if (expected < 64 || expected + margin > samples) return find_cut(values, size, k, 0, 0);
  int64_t stride = size / samples;
  for (int64_t i = 0; i < samples; ++i) space[i] = values[i * stride + scramble(i) % stride];
  Key<S> low = find_cut(space, samples, expected + margin, 0, 0).threshold;
  Key<S> high = find_cut(space, samples, expected - margin, 0, low).threshold;

  int64_t above = 0, count = 0;
  for (int64_t first = 0; first < size && count + 64 <= k; first += 64) {
    const S* block = values + first;
    uint64_t over = reaching_in_block(block, size - first, high + 1);
    above += __builtin_popcountll(over);
    uint64_t bits = reaching_in_block(block, size - first, low) & ~over;
    for (; bits; bits &= bits - 1) space[count++] = block[__builtin_ctzll(bits)];
  }
  bool holds = count + 64 <= k && above < k && k <= above + count;
  if (!holds) return find_cut(values, size, k, 0, 0);
  return find_cut(space, count, k - above, 0, low);
}

}  // namespace dgc::cpu
