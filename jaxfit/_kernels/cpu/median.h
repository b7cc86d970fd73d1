// The weighted median: the mean of the quantile function over the middle unit of weight.
//
// A value's balance is the weight at or below it, less that above. As in Floyd and Rivest's
// selection, a sample brackets the values at which it crosses zero, and only those are sorted.
#pragma once

#include <optional>

#include "sort.h"

namespace jaxfit {

template <class T>
struct Median {
  T value;
  T lower, upper;  // The first and the last value of the middle unit of weight.
};

template <class T>
struct Bracketed {
  Scratch<Weighted<T>> items;  // Those of positive weight, unless the bracket is a single value.
  Index n = 0;
  double below = 0, inside = 0, total = 0;  // The weight below the bracket, in it, and of all rows.
};

template <class T>
Bracketed<T> Within(Threads threads, const T* values, const T* weights, Index n, T low, T high) {
  constexpr int kBlock = 16384, kRun = 512;
  std::vector<Bracketed<T>> parts(CeilDiv(n, kBlock));
  threads.Worth(n).ForBlocks(n, kBlock, [&](Index block, Index first, Index size) {
    const Scratch<Weighted<T>> room(size);
    Vectorised([=, out = room.data(), result = &parts[block]]() JAXFIT_INLINE {
      Bracketed<T> part;
      for (Index run = first; run < first + size; run += kRun) {
        const int m = std::min<Index>(kRun, first + size - run);
        const T *x = values + run, *w = weights + run;
        T counted[kRun], lower[kRun];
        uint8_t is_inside[kRun + 8];
        for (int i = 0; i < m; ++i) {
          counted[i] = w[i] > 0 ? w[i] : 0;
          lower[i] = x[i] < low ? counted[i] : 0;
          is_inside[i] = (w[i] > 0) & !(x[i] < low) & !(x[i] > high);
        }
        part.total += Sum<double>(m, [&](int i) JAXFIT_INLINE { return counted[i]; });
        part.below += Sum<double>(m, [&](int i) JAXFIT_INLINE { return lower[i]; });
        uint16_t inside[kRun];
        int n_inside = 0;
        for (int i = 0; i < m; ++i) inside[n_inside] = i, n_inside += is_inside[i];
        for (int k = 0; k < n_inside; ++k) out[part.n++] = {x[inside[k]], w[inside[k]]};
      }
      *result = std::move(part);
    });
    Bracketed<T>& part = parts[block];
    part.inside = TotalWeight(room.data(), part.n);
    if (low == high) part.n = 0;
    // Room for all the rows of every block would take twice the memory of the values.
    part.items = Scratch<Weighted<T>>(part.n);
    std::copy_n(room.data(), part.n, part.items.data());
  });
  Index n_inside = 0;
  for (const Bracketed<T>& part : parts) n_inside += part.n;
  Bracketed<T> found{Scratch<Weighted<T>>(n_inside)};
  for (const Bracketed<T>& part : parts) {
    std::copy_n(part.items.data(), part.n, found.items.data() + found.n);
    found.n += part.n;
    found.below += part.below, found.inside += part.inside, found.total += part.total;
  }
  return found;
}

constexpr int kMostCompared = 256;

// The bracket of few values, from comparing each with all the others, a vector at a time.
template <class T>
std::pair<T, T> BracketOfFew(const T* values, const T* weights, int n) {
  constexpr T kInfinity = std::numeric_limits<T>::infinity();
  T low = -kInfinity, high = kInfinity;
  Vectorised([&]() JAXFIT_INLINE {
    const int padded = CeilDiv(n, kPartialSums) * kPartialSums;
    alignas(64) T own[kMostCompared], counted[kMostCompared], below[kMostCompared];
    for (int i = 0; i < padded; ++i) own[i] = counted[i] = below[i] = 0;
    for (int i = 0; i < n; ++i) own[i] = values[i], counted[i] = weights[i] > 0 ? weights[i] : 0;
    for (int j = 0; j < n; j += 4) {
      const T a = own[j], b = own[j + 1], c = own[j + 2], d = own[j + 3];
      const T u = counted[j], v = counted[j + 1], w = counted[j + 2], x = counted[j + 3];
      for (int i = 0; i < padded; ++i) {
        const T cut = own[i];
        below[i] +=
            ((a <= cut ? u : 0) + (b <= cut ? v : 0)) + ((c <= cut ? w : 0) + (d <= cut ? x : 0));
      }
    }
    const T total = Sum<T>(n, [&](int j) JAXFIT_INLINE { return counted[j]; });
    const T margin = std::min<T>(total, 1);
    // As integers, the largest and the least are found a vector at a time.
    Bits<T> least = OrderedBits(-kInfinity), most = OrderedBits(kInfinity);
    for (int i = 0; i < padded; ++i) {
      const T balance = 2 * below[i] - total;
      const Bits<T> key = OrderedBits(own[i]);
      least = std::max<Bits<T>>(least, key & -Bits<T>(balance < -margin));
      most = std::min<Bits<T>>(most, key | -Bits<T>(!(balance > margin)));
    }
    low = FromOrderedBits<T>(least), high = FromOrderedBits<T>(most);
  });
  return {low, high};
}

// Two values that all but surely enclose the median.
template <class T>
std::pair<T, T> Bracket(const T* values, const T* weights, Index n) {
  constexpr T kInfinity = std::numeric_limits<T>::infinity();
  if (n <= kMostCompared) return BracketOfFew(values, weights, n);
  if (n < 1024) return {-kInfinity, kInfinity};
  const Index size = std::pow(n, 2.0 / 3);
  Scratch<Weighted<T>> sample(size);
  for (Index k = 0; k < size; ++k) {
    const Index row = ScatteredRow(k, n);
    sample[k] = {values[row], weights[row] > 0 ? weights[row] : 0};
  }
  Sort(sample, size);
  double total = TotalWeight(sample.data(), size), squares = 0, balance = -total;
  for (Index k = 0; k < size; ++k) squares += double{sample[k].weight} * sample[k].weight;
  const double margin = 3.5 * std::sqrt(squares);
  T low = -kInfinity;
  for (Index k = 0; k < size; ++k) {
    if (balance > margin) return {low, sample[k].value};
    balance += 2.0 * sample[k].weight;
    if (balance < -margin) low = sample[k].value;
  }
  return {low, kInfinity};
}

// The median among `n` sorted items, where `balance` is that of a value below them all.
template <class T>
Median<T> MedianOfSorted(const Weighted<T>* items, Index n, double balance, double window) {
  T lower = std::numeric_limits<T>::quiet_NaN(), upper = lower;
  double covered = -window, excess = 0;
  for (Index i = 0; i < n && covered < window; ++i) {
    balance += 2.0 * items[i].weight;
    if (balance <= covered) continue;
    upper = items[i].value;
    if (covered == -window) lower = upper;
    excess += (std::min(balance, window) - covered) / (2 * window) * (double{upper} - lower);
    covered = balance;
  }
  return {T(lower + excess), lower, upper};
}

inline bool MissesMedian(double below, double inside, double total) {
  const double window = std::min(total, 1.0);
  return 2 * below - total > -window || 2 * (below + inside) - total < window;
}

// The median of few values, if fewer still lie in its bracket. Unlike `Within` this allocates
// nothing, which for the many small problems of a vmap would take most of the time.
template <class T>
std::optional<Median<T>> MedianOfFew(const T* values, const T* weights, int n, T low, T high) {
  Weighted<T> items[kMostCompared];
  int n_inside = 0;
  double total = 0, below = 0;
  Vectorised([&]() JAXFIT_INLINE {
    T counted[kMostCompared], lower[kMostCompared];
    uint8_t is_inside[kMostCompared] = {};
    for (int i = 0; i < n; ++i) {
      counted[i] = weights[i] > 0 ? weights[i] : 0;
      lower[i] = values[i] < low ? counted[i] : 0;
      is_inside[i] = (weights[i] > 0) & !(values[i] < low) & !(values[i] > high);
    }
    total = Sum<double>(n, [&](int i) JAXFIT_INLINE { return counted[i]; });
    below = Sum<double>(n, [&](int i) JAXFIT_INLINE { return lower[i]; });
    for (int first = 0; first < n; first += 8) {
      uint64_t any;
      std::memcpy(&any, is_inside + first, 8);
      for (int i = first; any && i < std::min(first + 8, n); ++i) {
        items[n_inside] = {values[i], weights[i]}, n_inside += is_inside[i];
      }
    }
  });
  if (n_inside > kMostInserted || MissesMedian(below, TotalWeight(items, n_inside), total))
    return {};
  if (low == high) return Median<T>{low, low, low};
  SortByInsertion(items, n_inside);
  return MedianOfSorted(items, n_inside, 2 * below - total, std::min(total, 1.0));
}

template <class T>
Median<T> SelectMedian(Threads threads, const T* values, const T* weights, Index n) {
  constexpr T kInfinity = std::numeric_limits<T>::infinity();
  n = UsedLength(weights, n);
  const auto [low, high] = Bracket(values, weights, n);
  if (n <= kMostCompared) {
    if (const auto median = MedianOfFew<T>(values, weights, n, low, high)) return *median;
  }
  Bracketed<T> found = Within(threads, values, weights, n, low, high);
  const double window = std::min(found.total, 1.0);
  if (MissesMedian(found.below, found.inside, found.total)) {
    found = Within(threads, values, weights, n, -kInfinity, kInfinity);
  } else if (low == high) {
    return {low, low, low};
  }
  Sort(found.items, found.n);
  return MedianOfSorted(found.items.data(), found.n, 2 * found.below - found.total, window);
}

}  // namespace jaxfit
