// Products with a table of `(k, n)` columns, where `n` is far the larger.
//
// A table is padded with zeros, so that many shapes share one program. The products leave out the
// last rows and columns if those are zero, or have no weight, and so spend little on the padding.
#pragma once

#include <cstring>
#include <optional>

#include "scratch.h"
#include "sort.h"
#include "vectors.h"

namespace jaxfit {

template <class T>
struct Columns {
  const T* values;
  Index k, n, stride = n;
  const T* operator[](Index j) const { return values + j * stride; }

  // The first rows of the first columns.
  Columns Corner(Index n_columns, Index n_rows) const {
    return {values, n_columns, n_rows, stride};
  }
  Columns WithoutLastZeroColumns() const {
    Index used = k;
    while (used && !UsedLength((*this)[used - 1], n)) --used;
    return Corner(used, n);
  }
  Columns WithoutLastZeroRows() const {
    Index used = 0;
    for (Index j = 0; j < k; ++j) used += UsedLength((*this)[j] + used, n - used);
    return Corner(k, used);
  }
};

// The size of the least corner of a `(k, k)` matrix outside which all is zero.
template <class T>
Index UsedCorner(const T* matrix, Index k) {
  const Columns<T> used = Columns<T>{matrix, k, k}.WithoutLastZeroColumns().WithoutLastZeroRows();
  return std::max(used.k, used.n);
}

constexpr Index kStripRows = 4096;
// A running sum loses digits, so it is passed on to a wider one after this many rows.
constexpr Index kRunRows = 512;

// Writes the `(n,)` sum of the columns, each times its coefficient. One of zero is not read.
template <class T>
void CombineColumns(Threads threads, Columns<T> columns, const T* coef, T* result) {
  threads = threads.Worth(columns.k * columns.n / 8);
  threads.ForBlocks(columns.n, kStripRows, [&](Index, Index first, Index size) {
    Vectorised([=]() JAXFIT_INLINE {
      T* __restrict out = result + first;
      std::fill_n(out, size, 0);
      for (Index j = 0; j < columns.k; ++j) {
        const T* __restrict x = columns[j] + first, c = coef[j];
        if (c == 0) continue;
        if (j + 1 == columns.k || coef[j + 1] == 0) {
          for (Index i = 0; i < size; ++i) out[i] += c * x[i];
          continue;
        }
        // Two columns at once halve the stores.
        const T* __restrict z = columns[j + 1] + first, d = coef[j + 1];
        for (Index i = 0; i < size; ++i) out[i] = (out[i] + c * x[i]) + d * z[i];
        ++j;
      }
    });
  });
}

// The sum of `n` products. Its lanes are added in pairs, since in a short sum `Sum` would spend
// most of its time on adding them one after another.
template <class T>
JAXFIT_INLINE inline double Dot(const T* x, const T* y, Index n) {
  typedef T Vector __attribute__((vector_size(32), aligned(sizeof(T)), may_alias));
  constexpr Index kLanes = 32 / sizeof(T);
  const Vector *a = reinterpret_cast<const Vector*>(x), *b = reinterpret_cast<const Vector*>(y);
  const Index n_vectors = n / kLanes;
  Vector sums[4] = {};
  Index i = 0;
  for (; i + 4 <= n_vectors; i += 4) {
    for (Index part = 0; part < 4; ++part) sums[part] += a[i + part] * b[i + part];
  }
  for (; i < n_vectors; ++i) sums[0] += a[i] * b[i];
  const Vector lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  double sum = double{lanes[0] + lanes[2]} + (lanes[1] + lanes[3]);
  if constexpr (kLanes == 8) sum += double{lanes[4] + lanes[6]} + (lanes[5] + lanes[7]);
  for (i = n_vectors * kLanes; i < n; ++i) sum += x[i] * y[i];
  return sum;
}

// Writes the `(k,)` sum of the rows, each times its weight.
template <class T>
void CombineRows(Threads threads, Columns<T> columns, const T* weights, T* result) {
  if (columns.n > kRunRows) columns = columns.Corner(columns.k, UsedLength(weights, columns.n));
  const Index k = columns.k, n_strips = CeilDiv(columns.n, kStripRows);
  const auto sum_strip = [=](Index first, Index size, auto* out) {
    Vectorised([=]() JAXFIT_INLINE {
      for (Index j = 0; j < k; ++j) {
        double sum = 0;
        for (Index run = 0; run < size; run += kRunRows) {
          const T *x = columns[j] + first + run, *w = weights + first + run;
          sum += Dot(x, w, std::min(kRunRows, size - run));
        }
        out[j] = sum;
      }
    });
  };
  if (n_strips <= 1) return sum_strip(0, columns.n, result);
  Scratch<double> parts(n_strips * k);
  threads = threads.Worth(k * columns.n / 8);
  threads.ForBlocks(columns.n, kStripRows, [&](Index strip, Index first, Index size) {
    sum_strip(first, size, &parts[strip * k]);
  });
  for (Index j = 0; j < k; ++j) {
    double sum = 0;
    for (Index strip = 0; strip < n_strips; ++strip) sum += parts[strip * k + j];
    result[j] = sum;
  }
}

// The largest of `n` values, or NaN if there is one.
template <class T>
T Maximum(const T* values, Index n) {
  Bits<T> largest = 0;
  Vectorised([&]() JAXFIT_INLINE {
    Bits<T> most = OrderedBits(-std::numeric_limits<T>::infinity());
    for (Index i = 0; i < n; ++i) {
      most = std::max<Bits<T>>(most, OrderedBits(values[i]) | -Bits<T>(values[i] != values[i]));
    }
    largest = most;
  });
  return FromOrderedBits<T>(largest);
}

// Three columns by three vectors of rows, or by three other columns, fit in the registers.
constexpr Index kTile = 3;

// A `(k, k)` matrix by which panels are multiplied. Most are triangular or diagonal, so each tile
// of its columns knows the rows in which it is not zero.
template <class T>
class Multiplier {
 public:
  struct Span {
    Index first, end;
  };

  template <class Entry>
  Multiplier(Index k, Entry entry)
      : k_(k), cells_(CeilDiv(k, kTile) * kTile * k), spans_(CeilDiv(k, kTile)) {
    for (Index j = 0; j < k; j += kTile) {
      Span span{k, 0};
      for (Index l = 0; l < k; ++l) {
        for (Index a = 0; a < kTile; ++a) {
          const T value = cells_[j * k + l * kTile + a] = j + a < k ? entry(l, j + a) : 0;
          if (value != 0) span = {std::min(span.first, l), l + 1};
        }
      }
      spans_[j / kTile] = span;
    }
  }

  // The `(k, kTile)` tile that begins at column `j`.
  const T* Tile(Index j) const { return &cells_[j * k_]; }
  Span NonZeroRows(Index j) const { return spans_[j / kTile]; }

 private:
  Index k_;
  Scratch<T> cells_;
  Scratch<Span> spans_;
};

// A few rows in cache, padded with zeros to whole tiles.
template <class T, int kBytes>
class Panel {
 public:
  // A sum over rows is kept in 64 bytes of lanes, whatever a vector holds, so that its bits are
  // one.
  static constexpr Index kLanes = 64 / sizeof(T), kRows = 5 * kTile * kLanes;
  static constexpr Index kParts = 64 / kBytes;
  typedef T Vector __attribute__((vector_size(kBytes), may_alias));

  explicit Panel(Index k) : k_(k), width_(CeilDiv(k, kTile) * kTile) {
    if (width_ > kNarrow) wide_ = Scratch<T>(width_ * kRows), cells_ = wide_.data();
  }
  Panel(Panel&&) = delete;

  T* operator[](Index j) const { return cells_ + j * kRows; }

  JAXFIT_INLINE void Load(Columns<T> columns, Index first, Index size) {
    length_ = CeilDiv(size, kTile * kLanes) * kTile * kParts;
    for (Index j = 0; j < width_; ++j) {
      const Index whole = j < k_ ? size * kParts / kLanes : 0, done = whole * kLanes / kParts;
      Vector* out = Vectors(j);
      for (Index i = whole; i < length_; ++i) out[i] = Vector{};
      if (j >= k_) continue;
      const T* given = columns[j] + first;
      const Index ahead = first + 2 * kRows <= columns.n ? kRows : 0;
      for (Index i = 0; i < whole; ++i) {
        // The processor cannot follow so many short runs, and would wait for each.
        __builtin_prefetch(given + i * (kLanes / kParts) + ahead, 0, 2);
        Vector part;
        std::memcpy(&part, given + i * (kLanes / kParts), kBytes);
        out[i] = part;
      }
      for (Index i = done; i < size; ++i) (*this)[j][i] = given[i];
    }
  }

  // Becomes `matrix.T @ from`.
  JAXFIT_INLINE void Turn(const Panel& from, const Multiplier<T>& matrix) {
    const Index length = length_ = from.length_;
    for (Index j = 0; j < width_; j += kTile) {
      const T* factors = matrix.Tile(j);
      const auto [first, end] = matrix.NonZeroRows(j);
      const Vector* in = from.Vectors(0);
      Vector* out = Vectors(j);
      for (Index i = 0; i < length; i += kTile) {
        Vector sums[kTile][kTile] = {};
        for (Index l = first; l < end; ++l) {
          for (Index a = 0; a < kTile; ++a) {
            for (Index b = 0; b < kTile; ++b) {
              sums[a][b] += factors[l * kTile + a] * in[l * kVectors + i + b];
            }
          }
        }
        for (Index a = 0; a < kTile; ++a) {
          for (Index b = 0; b < kTile; ++b) out[a * kVectors + i + b] = sums[a][b];
        }
      }
    }
  }

  // Writes the product of each of the first `size` rows with the same row of `other`.
  JAXFIT_INLINE void RowProducts(const Panel& other, Index size, T* result) const {
    Vector products[kVectors];
    for (Index i = 0; i < length_; i += kTile) {
      Vector sums[kTile] = {};
      for (Index j = 0; j < k_; ++j) {
        for (Index b = 0; b < kTile; ++b) sums[b] += Vectors(j)[i + b] * other.Vectors(j)[i + b];
      }
      for (Index b = 0; b < kTile; ++b) products[i + b] = sums[b];
    }
    std::memcpy(result, products, size * sizeof(T));
  }

  // Adds the lower triangle of `this @ diag(weights) @ this.T` to a `(k, k)` matrix.
  JAXFIT_INLINE void AddProducts(const Panel& weights, double* matrix) const {
    const Index length = length_;
    for (Index j = 0; j < width_; j += kTile) {
      Vector weighted[kTile][kVectors];
      for (Index a = 0; a < kTile; ++a) {
        const Vector *x = Vectors(j + a), *w = weights.Vectors(0);
        for (Index i = 0; i < length; ++i) weighted[a][i] = x[i] * w[i];
      }
      for (Index l = 0; l <= j; l += kTile) {
        const Vector* other = Vectors(l);
        Quarter totals[kTile][kTile] = {};
        for (Index part = 0; part < kParts; ++part) {
          Vector sums[kTile][kTile] = {};
          for (Index i = part; i < length; i += kParts) {
            for (Index a = 0; a < kTile; ++a) {
              for (Index b = 0; b < kTile; ++b)
                sums[a][b] += weighted[a][i] * other[b * kVectors + i];
            }
          }
          for (Index a = 0; a < kTile; ++a) {
            for (Index b = 0; b < kTile; ++b) AddQuarters(sums[a][b], totals[a][b]);
          }
        }
        for (Index a = 0; a < kTile && j + a < k_; ++a) {
          for (Index b = 0; b < kTile && l + b <= j + a; ++b) {
            const Quarter sum = totals[a][b];
            T total = sum[0] + sum[1];
            if constexpr (kLanes == 16) total += sum[2] + sum[3];
            matrix[(j + a) * k_ + l + b] += total;
          }
        }
      }
    }
  }

 private:
  typedef T Quarter __attribute__((vector_size(16)));
  static constexpr Index kVectors = kRows * kParts / kLanes;

  JAXFIT_INLINE Vector* Vectors(Index j) const { return reinterpret_cast<Vector*>((*this)[j]); }

  // Adds up the lanes in pairs of quarters, which is the same order for vectors of either size.
  JAXFIT_INLINE static void AddQuarters(const Vector& lanes, Quarter& total) {
    const Vector copy = lanes;
    Quarter quarters[kBytes / 16];
    std::memcpy(quarters, &copy, kBytes);
    for (Index q = 0; q < kBytes / 16; q += 2) total += quarters[q] + quarters[q + 1];
  }

  Index k_, width_, length_ = 0;
  // For the many small problems of a vmap, allocating would take longer than multiplying.
  static constexpr Index kNarrow = 9;
  alignas(64) T narrow_[kNarrow * kRows];
  Scratch<T> wide_;
  T* cells_ = narrow_;
};

// Runs `loops(first, second, third)` on panels of `k`, `k` and 1 columns.
template <class T, class Loops>
void WithPanels(Index k, Loops loops) {
#ifdef __x86_64__
  if (VectorBits() == 512) {
    Panel<T, 64> first(k), second(k), third(1);
    return With512([&]() JAXFIT_INLINE { loops(first, second, third); });
  }
#endif
  Panel<T, 32> first(k), second(k), third(1);
  Vectorised([&]() JAXFIT_INLINE { loops(first, second, third); });
}

// Few enough shares of the rows that each can have a `(k, k)` sum of its own.
inline Index ShareRows(Index n) { return std::max(kStripRows, CeilDiv(n, 32)); }

// Writes the `(k, k)` sum of each row's outer product with itself, times its weight. Rows are first
// taken into `basis`, unless it is null.
template <class T, class Result>
void Gram(Threads threads, Columns<T> columns, const T* weights, const T* basis, Result* result) {
  const Index width = columns.k, n = UsedLength(weights, columns.n);
  columns = columns.Corner(width, n);
  const Index k = basis ? UsedCorner(basis, width) : columns.WithoutLastZeroColumns().k;
  std::optional<Multiplier<T>> turn;
  if (basis) turn.emplace(k, [&](Index i, Index j) { return basis[i * width + j]; });
  const Index n_shares = CeilDiv(n, ShareRows(n));
  // For the many small problems of a vmap, allocating would take longer than multiplying.
  double few[256];
  const Scratch<double> many =
      n_shares * k * k > 256 ? Scratch<double>(n_shares * k * k) : Scratch<double>();
  double* parts = many ? many.data() : few;
  threads.Worth(k * k * n / 16).ForBlocks(n, ShareRows(n), [&](Index share, Index start, Index m) {
    double* sums = &parts[share * k * k];
    WithPanels<T>(k, [&](auto& rows, auto& other, auto& factors) JAXFIT_INLINE {
      std::fill_n(sums, k * k, 0);
      for (Index first = start; first < start + m; first += rows.kRows) {
        const Index size = std::min(rows.kRows, start + m - first);
        (basis ? other : rows).Load(columns, first, size);
        if (basis) rows.Turn(other, *turn);
        factors.Load({weights, 1, n}, first, size);
        rows.AddProducts(factors, sums);
      }
    });
  });
  std::fill_n(result, width * width, 0);
  for (Index j = 0; j < k; ++j) {
    for (Index l = 0; l <= j; ++l) {
      double sum = 0;
      for (Index share = 0; share < n_shares; ++share) sum += parts[(share * k + j) * k + l];
      result[j * width + l] = result[l * width + j] = sum;
    }
  }
}

// Writes each row's `(n,)` squared length under the matrix `basis @ middle @ basis.T`.
template <class T>
void RowLengths(Threads threads, Columns<T> columns, const T* basis, const T* middle, T* result) {
  const Index width = columns.k, k = UsedCorner(basis, width);
  const Index n = columns.Corner(k, columns.n).WithoutLastZeroRows().n;
  std::fill(result + n, result + columns.n, 0);
  const Multiplier<T> turn(k, [&](Index i, Index j) { return basis[i * width + j]; });
  // This triangle has the quadratic form of `middle`, at half the cost.
  const Multiplier<T> triangle(k, [&](Index i, Index j) {
    return i > j ? 0 : middle[i * width + j] + (i < j ? middle[j * width + i] : 0);
  });
  threads.Worth(k * k * n / 16).ForBlocks(n, ShareRows(n), [&](Index, Index start, Index m) {
    WithPanels<T>(k, [&](auto& rows, auto& turned, auto&) JAXFIT_INLINE {
      for (Index first = start; first < start + m; first += rows.kRows) {
        const Index size = std::min(rows.kRows, start + m - first);
        rows.Load(columns, first, size);
        turned.Turn(rows, turn);
        rows.Turn(turned, triangle);
        rows.RowProducts(turned, size, result + first);
      }
    });
  });
}

}  // namespace jaxfit
