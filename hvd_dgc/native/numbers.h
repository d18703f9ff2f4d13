// Floating-point types as bits. Everything here is branch-free, so that loops over it vectorise.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "api.h"

#ifdef __CUDACC__
#define DGC_INLINE __host__ __device__ __forceinline__
#else
#define DGC_INLINE inline __attribute__((always_inline))
#endif

namespace dgc {

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

// The type of arithmetic and of state for weights of type T.
template <class T>
using State = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr bool has_master = sizeof(T) == 2;

// Calls `visit` with a value of the type that `dtype` names.
template <class Visit>
DGC_INLINE void with_dtype(int64_t dtype, Visit&& visit) {
  switch (dtype) {
    case DGC_FLOAT32: return visit(float{});
    case DGC_FLOAT64: return visit(double{});
    case DGC_FLOAT16: return visit(Half{});
    case DGC_BFLOAT16: return visit(BFloat{});
  }
}

template <class To, class From>
DGC_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
DGC_INLINE V least(V a, V b) {
  return a < b ? a : b;
}

template <class V>
DGC_INLINE V most(V a, V b) {
  return a < b ? b : a;
}

DGC_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

DGC_INLINE float widen(float x) { return x; }
DGC_INLINE double widen(double x) { return x; }
DGC_INLINE float widen(BFloat x) { return bit_cast<float>(uint32_t(x) << 16); }

DGC_INLINE float widen(Half x) {
  uint32_t sign = (uint32_t(x) & 0x8000) << 16, rest = (uint32_t(x) & 0x7fff) << 13;
  uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(rest + (113 << 23)) - 0x1p-14f);
  uint32_t normal = rest + (rest >= (31 << 23) ? 224 << 23 : 112 << 23);
  return bit_cast<float>(sign | (rest < (1 << 23) ? subnormal : normal));
}

// Rounds to nearest, ties to even.
template <class T>
DGC_INLINE T narrow(State<T> x) {
  if constexpr (!has_master<T>) {
    return x;
  } else {
    uint32_t bits = bit_cast<uint32_t>(x), rest = bits & 0x7fffffff;
    bool nan = rest > 0x7f800000;
    if constexpr (std::is_same_v<T, BFloat>) {
      return T(nan ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    } else {
      // Adding a half leaves exactly the precision of a subnormal in the low bits.
      uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(rest) + 0.5f) - (126 << 23);
      uint32_t normal = (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
      uint32_t number = rest < (113 << 23) ? subnormal : least(normal, 0x7c00u);
      return T((bits >> 16 & 0x8000) | (nan ? 0x7e00 : number));
    }
  }
}

// Magnitudes as integers of the same order. All NaNs share the largest key.
template <class S>
using Key = std::conditional_t<sizeof(S) == 4, int32_t, int64_t>;

template <class S>
constexpr Key<S> kOctave = Key<S>(1) << (sizeof(S) == 4 ? 23 : 52);

template <class S>
constexpr Key<S> kMagnitude = Key<S>(~std::make_unsigned_t<Key<S>>(0) >> 1);

template <class S>
constexpr Key<S> kInfinity = kMagnitude<S> - kOctave<S> + 1;

template <class S>
DGC_INLINE Key<S> key_of(S x) {
  return least<Key<S>>(bit_cast<Key<S>>(x) & kMagnitude<S>, kInfinity<S> + kOctave<S> / 2);
}

template <class S>
DGC_INLINE bool is_finite(S x) {
  return key_of(x) < kInfinity<S>;
}

// Idle momentum decays into subnormals, on which processors can be a hundred times slower.
template <class S>
DGC_INLINE S flush(S x) {
  return (bit_cast<Key<S>>(x) & kInfinity<S>) ? x : S(0);
}

DGC_INLINE uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// Unlike pow, this gives the same bits with every maths library.
DGC_INLINE double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}

}  // namespace dgc
