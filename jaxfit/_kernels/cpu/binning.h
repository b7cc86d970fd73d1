// Cutting columns at their weighted quantiles, and replacing each value by the number of its bin.
#pragma once

#include "sort.h"

namespace jaxfit {

// A standard deviation from the quartiles of the bins' largest values.
template <class T>
T Spread(const T* first, const T* end) {
  constexpr T kNormalMad = 0.6744897501960817;
  while (first < end && !std::isfinite(*first)) ++first;
  while (first < end && !std::isfinite(end[-1])) --end;
  if (first == end) return 0;
  const Index outer = (end - first - 1) / 4;
  return (end[-1 - outer] / 2 - first[outer] / 2) / kNormalMad;
}

// Shortens a long column to what decides its edges, and returns how many items are left.
//
// The values are spread over buckets. A bucket in which no bin can end becomes a single item, with
// its least value and its whole weight.
template <class T>
Index Condense(Weighted<T>* items, Index n, int n_edges) {
  constexpr int kBuckets = 8192, kSample = 1024, kTail = 4;
  constexpr T kInfinity = std::numeric_limits<T>::infinity();
  if (n < 4 * kBuckets) return n;
  T sample[kSample];
  for (int k = 0; k < kSample; ++k) sample[k] = items[ScatteredRow(k, n)].value;
  std::sort(sample, sample + kSample);
  const T low = sample[kTail], per_value = kBuckets / (sample[kSample - 1 - kTail] - low);
  const Scratch<uint16_t> places(n);
  Vectorised([=, out = places.data()]() JAXFIT_INLINE {
    for (Index i = 0; i < n; ++i) {
      // This rises with the value even where the range is zero or infinite, since NaN goes first.
      const T place = (items[i].value - low) * per_value;
      out[i] = items[i].value == kInfinity ? kBuckets
                                           : int(std::min<T>(place > 0 ? place : 0, kBuckets));
    }
  });

  struct Bucket {
    double weight;
    T least, most;
  };
  std::vector<Bucket> buckets(kBuckets + 1, {0, kInfinity, -kInfinity});
  for (Index i = 0; i < n; ++i) {
    Bucket& bucket = buckets[places[i]];
    bucket.weight += items[i].weight;
    bucket.least = std::min(bucket.least, items[i].value);
    bucket.most = std::max(bucket.most, items[i].value);
  }
  double total = 0, running = 0;
  Index n_occupied = 0, n_kept = 0;
  for (const Bucket& bucket : buckets) total += bucket.weight, n_occupied += bucket.weight > 0;
  const double margin = 16 * RoundingLevel<T>(), per_weight = n_edges / total;
  std::vector<uint8_t> is_kept(buckets.size());
  for (size_t b = 0; b < buckets.size(); ++b) {
    const double before = std::floor(running * per_weight - margin);
    running += buckets[b].weight;
    const bool holds_quantile = std::floor(running * per_weight + margin) > before;
    is_kept[b] = buckets[b].least < buckets[b].most && (holds_quantile || n_occupied <= n_edges);
  }
  for (Index i = 0; i < n; ++i) items[n_kept] = items[i], n_kept += is_kept[places[i]];
  for (size_t b = 0; b < buckets.size(); ++b) {
    if (is_kept[b] || !(buckets[b].weight > 0)) continue;
    // What rounding drops from a sum of several rows' weights goes in a second item.
    const T weight = buckets[b].weight, rest = buckets[b].weight - weight;
    items[n_kept++] = {buckets[b].least, weight};
    if (rest != 0 && std::isfinite(rest)) items[n_kept++] = {buckets[b].least, rest};
  }
  return n_kept;
}

// The values among `n` sorted items that would fill two bins or more.
template <class T>
std::vector<T> FrequentValues(const Weighted<T>* items, Index n, int n_edges) {
  // Just short of two, so that rounding does not decide a value that fills exactly two.
  const double least = 1.999 * TotalWeight(items, n) / n_edges;
  std::vector<T> found;
  double held = 0;
  for (Index i = 0; i < n; ++i) {
    held += items[i].weight;
    if (i + 1 < n && items[i + 1].value == items[i].value) continue;
    if (held >= least) found.push_back(items[i].value);
    held = 0;
  }
  return found;
}

// Writes the `n_edges` edges of the column whose values lie `stride` apart, and returns its spread.
template <class T>
T ColumnEdges(const T* values, Index stride, const T* weights, Index n_rows, int n_edges,
              T* edges) {
  Scratch<Weighted<T>> items;
  const auto gather = [&](auto is_wanted) {
    // A sort may have left a shorter buffer in its place.
    items = {};
    items = Scratch<Weighted<T>>(n_rows);
    Index n = 0;
    for (Index i = 0; i < n_rows; ++i) {
      const T value = values[i * stride];
      items[n] = {value == 0 ? 0 : value, weights[i]};
      n += weights[i] > 0 && !std::isnan(value) && is_wanted(value);
    }
    return n;
  };
  const auto count_distinct = [&](Index n) {
    Index count = n > 0;
    for (Index i = 1; i < n && count <= n_edges; ++i) count += items[i].value != items[i - 1].value;
    return count;
  };
  Index n = gather([](T) { return true; });
  n = Condense(items.data(), n, n_edges);
  Sort(items, n);
  const std::vector<T> frequent = FrequentValues(items.data(), n, n_edges);
  if (!frequent.empty() && Index(frequent.size()) < n_edges && count_distinct(n) > n_edges) {
    n = gather(
        [&](T value) { return !std::binary_search(frequent.begin(), frequent.end(), value); });
    const T fair = TotalWeight(items.data(), n) / (n_edges - frequent.size());
    for (size_t k = 0; k < frequent.size() && n < n_rows; ++k) items[n++] = {frequent[k], fair};
    n = Condense(items.data(), n, n_edges);
    Sort(items, n);
  }
  const Index n_distinct = count_distinct(n);

  // The margin keeps a quantile that falls exactly on a row's end in that row.
  const double margin = 8 * RoundingLevel<T>(), per_weight = n_edges / TotalWeight(items.data(), n);
  T tops[kMaxBins];
  int n_closed = 0;
  double running = 0, next_quantile = 1;
  for (Index i = 0; i + 1 < n && n_closed + 1 < n_edges; ++i) {
    running += items[i].weight;
    const double passed = running * per_weight + margin;
    const T top = items[i].value, next = items[i + 1].value;
    if (top == next || (n_distinct > n_edges && passed < next_quantile)) continue;
    next_quantile = std::floor(passed) + 1;
    // Between neighbouring floats, or beside an infinity, no midpoint separates the two.
    const T middle = top / 2 + next / 2;
    edges[n_closed] = top <= middle && middle < next ? middle : top;
    tops[n_closed++] = top;
  }
  std::fill(edges + n_closed, edges + n_edges, std::numeric_limits<T>::infinity());
  if (n) tops[n_closed++] = items[n - 1].value;
  return Spread(tops, tops + n_closed);
}

// From `(n, p)` values and `(n,)` weights to `(p, n_edges)` edges and `(p,)` spreads.
template <class T>
void BinEdges(Threads threads, const T* values, const T* weights, Index n, Index p, int n_edges,
              T* edges, T* spreads) {
  threads.Worth(10 * n * p).For(p, [&](Index j) {
    spreads[j] = ColumnEdges(values + j, p, weights, n, n_edges, edges + j * n_edges);
  });
}

// Finds the bins of values: how many of a column's edges lie below each, or `n_edges` for NaN.
//
// The range of the edges is cut into equal buckets, so only those in a value's own bucket need to
// be bisected. Unless the column is very skewed, there is one at most.
template <class T>
class Binner {
 public:
  static constexpr int kBlock = 512;

  // For `(p, n_edges)` edges, and a table of `n` rows.
  Binner(const T* edges, Index n, Index p, int n_edges) : edges_(edges), n_edges_(n_edges) {
    // Filling the buckets takes as long as bisecting all the edges for this many rows.
    if (n < 64) return;
    columns_ = Scratch<Buckets>(p);
    for (Index j = 0; j < p; ++j) Fill(columns_[j], edges + j * n_edges);
  }

  // Bins up to `kBlock` values of column `j`, which lie `stride` apart, less their `centre`. If it
  // `is_categorical`, its edges are its levels, and any other value is missing.
  template <class Value>
  void Bin(Index j, const Value* values, Index stride, int size, T centre, bool is_categorical,
           uint8_t* out) const {
    Vectorised([=, buckets = columns_ ? &columns_[j] : nullptr, edges = edges_ + j * n_edges_,
                n_edges = n_edges_]() JAXFIT_INLINE {
      Value read[kBlock];
      T column[kBlock];
      Bits<T> keys[kBlock];
      uint32_t found[kBlock];
#pragma GCC unroll 8
      for (int i = 0; i < size; ++i) read[i] = values[i * stride];
      for (int i = 0; i < size; ++i) keys[i] = Key(column[i] = Centred(read[i], centre));
      if (buckets) {
        for (int i = 0; i < size; ++i) found[i] = buckets->Of(column[i]);
#pragma GCC unroll 8
        for (int i = 0; i < size; ++i) {
          size_t count = buckets->n_before[found[i]];
          asm("" : "+r"(count));  // As vectors, these lookups would be slower.
          found[i] = count + (buckets->keys[count] < keys[i]);
        }
        for (size_t step = buckets->first_step; step; step /= 2) {
#pragma GCC unroll 4
          for (int i = 0; i < size; ++i) {
            size_t count = found[i];
            asm("" : "+r"(count));
            found[i] = count + step * (buckets->keys[count + step - 1] < keys[i]);
          }
        }
      }
      for (int i = 0; !buckets && i < size; ++i) {
        int count = 0;
        for (int step = kMaxBins / 2; step; step /= 2) {
          const int next = std::min(count + step, n_edges);
          count += (next - count) * (Key(edges[next - 1]) < keys[i]);
        }
        found[i] = count;
      }
      for (int i = 0; is_categorical && i < size; ++i) {
        const T level = edges[std::min<int>(found[i], n_edges - 1)];
        const bool is_finite = std::isfinite(level), is_listed = (level == column[i]) & is_finite;
        found[i] = is_listed ? found[i] : n_edges;
      }
      for (int i = 0; i < size; ++i) out[i] = column[i] != column[i] ? n_edges : found[i];
    });
  }

 private:
  static constexpr int kBuckets = 1024;
  static constexpr T kLargest = std::numeric_limits<T>::max();

  struct Buckets {
    T lowest, scale;
    // After a bucket's first edge, steps from this size down cover the others of any bucket.
    int first_step;
    uint8_t n_before[kBuckets];      // How many edges lie in earlier buckets.
    Bits<T> keys[3 * kMaxBins / 2];  // The edges, and then keys that are below no value.

    // It never falls as the value rises, however it rounds. NaN is in the first bucket.
    JAXFIT_INLINE int Of(T value) const {
      const T place = (value - lowest) * scale, above = place > 0 ? place : 0;
      return above < kBuckets - 1 ? above : kBuckets - 1;
    }
  };

  void Fill(Buckets& buckets, const T* edges) const {
    int first = 0, end = n_edges_;
    while (end && !(edges[end - 1] <= kLargest)) --end;
    while (first < end && !std::isfinite(edges[first])) ++first;
    buckets.lowest = first < end ? edges[first] : 0;
    const T half_range = first < end ? edges[end - 1] / 2 - edges[first] / 2 : 0;
    buckets.scale = half_range > 0 ? std::min(kBuckets / 2 / half_range, kLargest) : 1;
    uint8_t counts[kBuckets] = {};
    int most = 1;
    for (int i = 0; i < end; ++i) most = std::max<int>(most, ++counts[buckets.Of(edges[i])]);
    std::exclusive_scan(counts, counts + kBuckets, buckets.n_before, 0);
    buckets.first_step = most > 1 ? 1 << std::ilogb(most - 1) : 0;
    for (int i = 0; i < end; ++i) buckets.keys[i] = Key(edges[i]);
    std::fill(buckets.keys + end, std::end(buckets.keys), -1);
  }

  // Adding zero makes both zeros one.
  JAXFIT_INLINE static Bits<T> Key(T value) { return OrderedBits(value + 0); }

  // A value with more digits than `T` is centred as a `FloatPair` is, which keeps them.
  template <class Value>
  JAXFIT_INLINE static T Centred(Value value, T centre) {
    if (std::is_same_v<Value, T>) return value - centre;
    // NumPy rounds these values up to the least normal number, but XLA's threads would flush them.
    constexpr Value kLeast = std::numeric_limits<T>::min();
    constexpr Value kRoundsUp = kLeast * (1 - Value{std::numeric_limits<T>::epsilon()} / 2);
    const auto size = std::abs(value);
    const bool rounds_up = (size >= kRoundsUp) & (size < kLeast);
    const T high = rounds_up ? std::copysign(kLeast, value) : value, low = value - high;
    return (high - centre) + (std::abs(high) <= kLargest ? low : 0);
  }

  const T* edges_;
  int n_edges_;
  Scratch<Buckets> columns_;
};

// From `(n, p)` values to `(p, n)` bins. `is_categorical` is null if no column is.
template <class T>
void BinValues(Threads threads, const T* values, const T* edges, const uint8_t* is_categorical,
               Index n, Index p, int n_edges, uint8_t* bins) {
  const Binner<T> binner(edges, n, p, n_edges);
  threads.Worth(3 * n * p).ForBlocks(n, binner.kBlock, [&](Index, Index first, int size) {
    for (Index j = 0; j < p; ++j) {
      binner.Bin(j, values + first * p + j, p, size, 0, is_categorical && is_categorical[j],
                 bins + j * n + first);
    }
  });
}

}  // namespace jaxfit
