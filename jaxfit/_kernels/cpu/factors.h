// Inverting small matrices, and Gram matrices of any rank, as `reference/algebra.py` does.
#pragma once

#include <array>
#include <cmath>
#include <limits>

#include "products.h"

namespace jaxfit {

// An intercept and 32 columns.
constexpr Index kMostFactored = 33;
using Entries = std::array<double, kMostFactored>;

struct Square {
  Index k;
  double cells[kMostFactored * kMostFactored];

  // Takes each cell from `entry(i, j)`.
  template <class Entry>
  Square(Index k, Entry entry) : k(k) {
    for (Index i = 0; i < k; ++i) {
      for (Index j = 0; j < k; ++j) cells[i * k + j] = entry(i, j);
    }
  }
  explicit Square(Index k) : Square(k, [](Index i, Index j) { return i == j; }) {}

  double& operator()(Index i, Index j) { return cells[i * k + j]; }
  double operator()(Index i, Index j) const { return cells[i * k + j]; }

  Square Transposed() const {
    return {k, [&](Index i, Index j) { return (*this)(j, i); }};
  }
  Square operator*(const Square& other) const {
    return {k, [&](Index i, Index j) {
              double sum = 0;
              for (Index l = 0; l < k; ++l) sum += (*this)(i, l) * other(l, j);
              return sum;
            }};
  }
};

// By Gauss-Jordan elimination. A singular matrix gives entries that are not finite.
template <class T>
void Invert(const T* matrix, Index width, T* result) {
  // A padded matrix ends as the identity does, and so does its inverse.
  Index k = 0;
  for (Index i = 0; i < width; ++i) {
    for (Index j = 0; j < width; ++j) {
      if (matrix[i * width + j] != (i == j)) k = std::max({k, i + 1, j + 1});
    }
  }
  std::copy_n(matrix, width * width, result);
  Square left(k, [&](Index i, Index j) { return matrix[i * width + j]; }), right(k);
  for (Index j = 0; j < k; ++j) {
    Index best = j;
    for (Index i = j; i < k; ++i) best = std::abs(left(i, j)) > std::abs(left(best, j)) ? i : best;
    const double reciprocal = 1 / left(best, j);
    for (Square* side : {&left, &right}) {
      for (Index l = 0; l < k; ++l) {
        std::swap((*side)(j, l), (*side)(best, l));
        (*side)(j, l) *= reciprocal;
      }
    }
    for (Index i = 0; i < k; ++i) {
      const double factor = i == j ? 0 : left(i, j);
      for (Index l = 0; l < k; ++l) {
        left(i, l) -= factor * left(j, l), right(i, l) -= factor * right(j, l);
      }
    }
  }
  for (Index i = 0; i < k; ++i) std::copy_n(&right(i, 0), k, result + i * width);
}

// Hestenes' method: rotates the rows until they are orthogonal. Their lengths are then the singular
// values, and the rows of the rotation are the left singular vectors, or the eigenvectors.
inline Square Decompose(Square rows, Entries& singular) {
  const Index k = rows.k;
  Square rotation(k);
  const auto dot = [&](Index a, Index b) {
    double sum = 0;
    for (Index l = 0; l < k; ++l) sum += rows(a, l) * rows(b, l);
    return sum;
  };
  for (int sweep = 0, has_turned = 1; has_turned && sweep < 40; ++sweep) {
    has_turned = 0;
    for (Index a = 0; a < k; ++a) {
      for (Index b = 0; b < a; ++b) {
        const double own = dot(a, a), other = dot(b, b), shared = dot(a, b);
        if (!(std::abs(shared) > 1e-15 * std::sqrt(own * other) + 1e-100)) continue;
        const double gap = (other - own) / (2 * shared);
        const double tangent = std::copysign(1, gap) / (std::abs(gap) + std::sqrt(1 + gap * gap));
        const double cosine = 1 / std::sqrt(1 + tangent * tangent), sine = cosine * tangent;
        for (Square* turned : {&rows, &rotation}) {
          for (Index l = 0; l < k; ++l) {
            const double x = (*turned)(a, l), y = (*turned)(b, l);
            (*turned)(a, l) = cosine * x - sine * y, (*turned)(b, l) = sine * x + cosine * y;
          }
        }
        has_turned = 1;
      }
    }
  }
  for (Index a = 0; a < k; ++a) singular[a] = std::sqrt(dot(a, a));
  return rotation;
}

// Writes the transposed inverse of the Cholesky factor, and says whether that can be trusted.
template <class T>
bool RootIfEasy(const Square& matrix, T* root) {
  static const double most_inflation = 1 / std::cbrt(double{std::numeric_limits<T>::epsilon()});
  const Index k = matrix.k;
  Square factor(k), inverse(k);
  for (Index i = 0; i < k; ++i) {
    for (Index j = 0; j <= i; ++j) {
      double rest = matrix(i, j);
      for (Index l = 0; l < j; ++l) rest -= factor(i, l) * factor(j, l);
      if (j < i) factor(i, j) = rest * inverse(j, j);
      if (j == i) inverse(i, i) = matrix(i, i) > 0 ? 1 / std::sqrt(rest) : 0;
    }
    for (Index j = 0; j < i; ++j) {
      double sum = 0;
      for (Index l = j; l < i; ++l) sum -= factor(i, l) * inverse(l, j);
      inverse(i, j) = sum * inverse(i, i);
    }
  }
  bool is_easy = true;
  for (Index j = 0; j < k; ++j) {
    double inflation = 0;
    for (Index i = 0; i < k; ++i) {
      root[j * k + i] = inverse(i, j);
      inflation += inverse(i, j) * inverse(i, j) * matrix(j, j);
    }
    is_easy &= inflation < most_inflation;
  }
  return is_easy;
}

template <class T>
void RevealRank(Threads threads, Columns<T> columns, const T* weights, const T* ridge,
                const Square& matrix, T tolerance, T* root, T* projector) {
  const Index k = matrix.k;
  Entries means, spreads, lengths, values, singular;
  for (Index j = 0; j < k; ++j) {
    means[j] = j && matrix(0, 0) > 0 ? matrix(0, j) / matrix(0, 0) : 0;
    const double squares = matrix(j, j), centred = squares - means[j] * matrix(0, j);
    spreads[j] = squares > 0 ? std::sqrt(std::max(centred, squares / 100)) : 1;
  }
  const Square to(k, [&](Index i, Index j) { return spreads[i] * ((i == j) + !i * means[j]); });
  const Square from(k, [&](Index i, Index j) { return ((i == j) - !i * means[j]) / spreads[j]; });
  const auto largest = [&](const Entries& all) { return *std::max_element(&all[0], &all[0] + k); };

  const Square axes = Decompose(from.Transposed() * matrix * from, values);
  const double least = std::numeric_limits<T>::epsilon() * largest(values);
  for (Index j = 0; j < k; ++j) lengths[j] = std::sqrt(std::max(values[j], least));
  const Square rough = from * Square(k, [&](Index i, Index j) { return axes(j, i) / lengths[j]; });
  std::copy_n(rough.cells, k * k, root);
  Square again = Square(k, [&](Index i, Index j) { return rough(j, i) * ridge[j]; }) * rough;
  Square of_rows(k);
  Gram(threads, columns, weights, root, of_rows.cells);
  for (Index i = 0; i < k * k; ++i) again.cells[i] += of_rows.cells[i];

  const Square turn = Decompose(again, values);
  const Square factor =
      Square(k, [&](Index i, Index j) { return axes(j, i) * lengths[j]; }) *
      Square(k, [&](Index i, Index j) { return turn(j, i) * std::sqrt(values[j]); });
  const Square directions = Decompose(factor, singular), basis = from * directions.Transposed();
  const double limit = tolerance * largest(singular);
  const Square lost(k, [&](Index i, Index j) { return singular[j] > limit ? 0 : basis(i, j); });
  const Square dropped = lost * directions * to;
  for (Index i = 0; i < k; ++i) {
    for (Index j = 0; j < k; ++j) {
      const bool is_present = matrix(i, i) > 0;
      root[i * k + j] = is_present && singular[j] > limit ? basis(i, j) / singular[j] : 0;
      projector[i * k + j] = is_present && matrix(j, j) > 0 ? (i == j) - dropped(i, j) : 0;
    }
  }
}

// Writes the fields of a `FactoredStep`. `rounding` is the error of `descent`, per unit of `sizes`.
template <class T>
void StepFromFactor(const T* root, const T* sizes, T weight, const T* descent, T rounding,
                    Index width, T* direction, T* length, T* significant_length) {
  const Index k = UsedCorner(root, width);
  const double total = weight > 0 ? weight : 1, unit = 1 / std::sqrt(total);
  Entries whitened, excess;
  // A gradient that is not finite must show in the length, even in a column that is left out.
  T faults = 0;
  for (Index i = 0; i < width; ++i) faults += 0 * descent[i];
  for (Index j = 0; j < k; ++j) {
    double sum = 0, squares = 0;
    for (Index i = 0; i < k; ++i) {
      const double entry = root[i * width + j] * unit;
      sum += descent[i] * entry, squares += (sizes[i] * entry) * (sizes[i] * entry);
    }
    whitened[j] = sum, excess[j] = std::max(std::abs(sum) - rounding * std::sqrt(squares), 0.0);
  }
  const auto norm = [k](const Entries& vector) {
    double size = 0, squares = 0;
    for (Index j = 0; j < k; ++j) size = std::max(size, std::abs(vector[j]));
    for (Index j = 0; j < k; ++j) squares += std::pow(vector[j] / (size > 0 ? size : 1), 2);
    return size * std::sqrt(squares);
  };
  const double whole = norm(whitened);
  *length = whole + faults, *significant_length = norm(excess) + faults;
  for (Index j = 0; j < k; ++j) whitened[j] /= whole > 0 ? whole : 1;
  for (Index i = 0; i < width; ++i) {
    double sum = 0;
    for (Index j = 0; i < k && j < k; ++j) sum += root[i * width + j] * whitened[j];
    direction[i] = sum * unit * total;
  }
}

// Spreads a `(k, k)` matrix out to the corner of a `(width, width)` one, in place.
template <class T>
void PadSquare(T* matrix, Index k, Index width) {
  if (k == width) return;
  for (Index i = width; i--;) {
    const Index given = i < k ? k : 0;
    if (given) std::memmove(matrix + i * width, matrix + i * k, k * sizeof(T));
    std::fill(matrix + i * width + given, matrix + (i + 1) * width, 0);
  }
}

// Writes the fields of an `InverseGramFactor`. Directions shorter than `tolerance` of the longest
// are dropped.
template <class T>
void Factorise(Threads threads, Columns<T> columns, const T* weights, const T* ridge, T tolerance,
               T* root, T* projector, T* sizes, T* weight, int32_t* rank) {
  const Index width = columns.k, n = UsedLength(weights, columns.n);
  const Index n_used = columns.Corner(width, n).WithoutLastZeroColumns().k;
  const Index k = std::max(n_used, UsedLength(ridge, width));
  columns = columns.Corner(k, n);
  Square matrix(k);
  Gram<T>(threads, columns, weights, nullptr, matrix.cells);
  double total = 0;
  Vectorised([&]() JAXFIT_INLINE {
    total = Sum<double>(n, [&](int i) JAXFIT_INLINE { return weights[i]; });
  });
  *weight = total;
  std::fill_n(projector, k * k, 0);
  std::fill_n(sizes, width, 0);
  for (Index j = 0; j < k; ++j) {
    sizes[j] = std::sqrt(matrix(j, j) / (total > 0 ? total : 1));
    matrix(j, j) += ridge[j];
    projector[j * k + j] = matrix(j, j) > 0;
  }
  if (!RootIfEasy(matrix, root)) {
    RevealRank(threads, columns, weights, ridge, matrix, tolerance, root, projector);
  }
  *rank = 0;
  for (Index j = 0; j < k; ++j) {
    Index i = 0;
    while (i < k && root[i * k + j] == 0) ++i;
    *rank += i < k;
  }
  PadSquare(root, k, width);
  PadSquare(projector, k, width);
}

}  // namespace jaxfit
