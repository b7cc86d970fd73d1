// Weighted values, and sorting them in linear time.
#pragma once

#include <math.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>

#include "../split_rules.h"
#include "scratch.h"
#include "vectors.h"

namespace jaxfit {

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class To, class From>
JAXFIT_INLINE inline To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// How many values there are up to the last that is not zero.
template <class T>
Index UsedLength(const T* values, Index n) {
  if (!n || values[n - 1] != 0) return n;
  Vectorised([&]() JAXFIT_INLINE {
    constexpr Index kRun = 128;
    Index end = n;
    for (; end >= kRun; end -= kRun) {
      Bits<T> any = 0;
      for (Index i = 0; i < kRun; ++i) any |= BitCast<Bits<T>>(values[end - kRun + i]);
      // The shift drops the sign of a negative zero.
      if (Bits<T>(any << 1)) break;
    }
    while (end && values[end - 1] == 0) --end;
    n = end;
  });
  return n;
}

// The relative size below which a difference between long sums is put down to rounding.
template <class T>
double RoundingLevel() {
  return std::pow(double{std::numeric_limits<T>::epsilon()}, 0.75);
}

// An unsigned integer that sorts as the value does.
template <class T>
JAXFIT_INLINE inline Bits<T> OrderedBits(T value) {
  constexpr int kSign = 8 * sizeof(T) - 1;
  const auto bits = BitCast<Bits<T>>(value);
  return bits ^ (-(bits >> kSign) | Bits<T>{1} << kSign);
}

template <class T>
JAXFIT_INLINE inline T FromOrderedBits(Bits<T> key) {
  constexpr Bits<T> kSign = Bits<T>{1} << (8 * sizeof(T) - 1);
  return BitCast<T>(key & kSign ? key ^ kSign : ~key);
}

// Row `k` of a sample from `n`. Steps of the golden ratio cannot fall in step with periodic data.
inline Index ScatteredRow(Index k, Index n) {
  return uint64_t{uint32_t(k * 2654435769u)} * n >> 32;
}

template <class T>
struct Weighted {
  T value, weight;
};

template <int kDigitBits, class T>
void SortByDigits(Scratch<Weighted<T>>& items, Index n) {
  constexpr int kRadix = 1 << kDigitBits, kDigits = (8 * sizeof(T) + kDigitBits - 1) / kDigitBits;
  const auto digit = [](T value, int d) {
    return OrderedBits(value) >> d * kDigitBits & (kRadix - 1);
  };
  uint32_t counts[kDigits][kRadix] = {};
  for (Index i = 0; i < n; ++i) {
    for (int d = 0; d < kDigits; ++d) ++counts[d][digit(items[i].value, d)];
  }
  Scratch<Weighted<T>> moved(n);
  for (int d = 0; n && d < kDigits; ++d) {
    uint32_t* places = counts[d];
    if (places[digit(items[0].value, d)] == n) continue;
    std::exclusive_scan(places, places + kRadix, places, uint32_t{0});
    const Weighted<T>* from = items.data();
    Weighted<T>* to = moved.data();
    for (Index i = 0; i < n; ++i) to[places[digit(from[i].value, d)]++] = from[i];
    std::swap(items, moved);
  }
}

constexpr Index kMostInserted = 16;

template <class T>
void SortByInsertion(Weighted<T>* items, Index n) {
  for (Index i = 1; i < n; ++i) {
    for (Index j = i; j && OrderedBits(items[j].value) < OrderedBits(items[j - 1].value); --j) {
      std::swap(items[j], items[j - 1]);
    }
  }
}

// A stable sort of the first `n` items by value. NaN goes to one end or the other.
template <class T>
void Sort(Scratch<Weighted<T>>& items, Index n) {
  if (n <= kMostInserted) return SortByInsertion(items.data(), n);
  n > 4096 ? SortByDigits<11>(items, n) : SortByDigits<8>(items, n);
}

template <class T>
double TotalWeight(const Weighted<T>* items, Index n) {
  double total = 0;
  for (Index i = 0; i < n; ++i) total += items[i].weight;
  return total;
}

}  // namespace jaxfit
