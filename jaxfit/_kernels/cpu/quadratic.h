// The minimum of a quadratic with an L1 penalty and bounds, as in `reference/algebra.py`.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "threads.h"
#include "vectors.h"

namespace jaxfit {

// The Cholesky factor of the rows and columns of a matrix that belong to the free coordinates.
template <class T>
class FreeFactor {
 public:
  FreeFactor(const T* matrix, Index k) : matrix_(matrix), k_(k) {}

  const std::vector<Index>& members() const { return members_; }

  JAXFIT_INLINE void Add(Index j) {
    const Index m = members_.size();
    std::vector<double> row(m + 1);
    for (Index i = 0; i < m; ++i) row[i] = matrix_[j * k_ + members_[i]];
    SolveLower(row.data());
    // Rounding can leave the matrix just short of positive.
    const double own = matrix_[j * k_ + j], least = std::numeric_limits<T>::epsilon() * own;
    row[m] = std::sqrt(std::max(own - Dot(row.data(), row.data(), m), least));
    rows_.push_back(std::move(row));
    members_.push_back(j);
  }

  // Each later row is left one entry too long, which a Givens rotation folds into its neighbour.
  void Remove(Index place) {
    rows_.erase(rows_.begin() + place);
    members_.erase(members_.begin() + place);
    for (size_t i = place; i < rows_.size(); ++i) {
      const double a = rows_[i][i], b = rows_[i][i + 1], length = std::sqrt(a * a + b * b);
      const double cosine = a / length, sine = b / length;
      for (size_t later = i; later < rows_.size(); ++later) {
        double* pair = &rows_[later][i];
        const double x = pair[0], y = pair[1];
        pair[0] = cosine * x + sine * y, pair[1] = cosine * y - sine * x;
      }
      rows_[i].pop_back();
    }
  }

  JAXFIT_INLINE void Solve(double* vector) const {
    SolveLower(vector);
    for (size_t i = rows_.size(); i--;) {
      const double *row = rows_[i].data(), value = vector[i] /= row[i];
      for (size_t l = 0; l < i; ++l) vector[l] -= value * row[l];
    }
  }

 private:
  JAXFIT_INLINE static double Dot(const double* a, const double* b, Index n) {
    return Sum<double>(n, [&](int i) JAXFIT_INLINE { return a[i] * b[i]; });
  }

  JAXFIT_INLINE void SolveLower(double* vector) const {
    for (size_t i = 0; i < rows_.size(); ++i) {
      vector[i] = (vector[i] - Dot(rows_[i].data(), vector, i)) / rows_[i][i];
    }
  }

  const T* matrix_;
  Index k_;
  std::vector<Index> members_;
  std::vector<std::vector<double>> rows_;
};

template <class T>
class ActiveSet {
 public:
  ActiveSet(const T* matrix, const T* pull, const T* start, const T* l1, const T* lower,
            const T* upper, Index k)
      : matrix_(matrix),
        l1_(l1),
        lower_(lower),
        upper_(upper),
        k_(k),
        x_(start, start + k),
        pull_(pull, pull + k),
        sign_(k),
        factor_(matrix, k) {}

  void Minimise(T* result) {
    Vectorised([this]() JAXFIT_INLINE {
      for (Index j = 0; j < k_; ++j) {
        const bool is_held = x_[j] <= lower_[j] || x_[j] >= upper_[j] || (x_[j] == 0 && l1_[j] > 0);
        if (!is_held) Free(j, x_[j]);
      }
      for (Index turn = 0; turn < 10 * k_ + 50; ++turn) {
        if (Descend() && !FreeStrongest()) break;
      }
    });
    std::copy(x_.begin(), x_.end(), result);
  }

 private:
  JAXFIT_INLINE void Free(Index j, double side) {
    sign_[j] = side < 0 ? -1 : 1;
    factor_.Add(j);
  }

  // Moves towards the minimum over the free coordinates, and says whether nothing was in the way.
  JAXFIT_INLINE bool Descend() {
    const std::vector<Index>& free = factor_.members();
    const Index m = free.size();
    std::vector<double> move(m);
    for (Index i = 0; i < m; ++i) move[i] = pull_[free[i]] - l1_[free[i]] * sign_[free[i]];
    factor_.Solve(move.data());

    double share = 1, stop = 0;
    Index blocked = -1;
    for (Index i = 0; i < m; ++i) {
      const Index j = free[i];
      double limit = move[i] > 0 ? upper_[j] : lower_[j];
      if (l1_[j] > 0 && move[i] * sign_[j] < 0 && limit * sign_[j] < 0) limit = 0;
      const double room = move[i] == 0 ? 1 : (limit - x_[j]) / move[i];
      if (room < share) share = std::max(room, 0.0), stop = limit, blocked = i;
    }
    for (Index i = 0; share != 0 && i < m; ++i) {
      const double change = share * move[i];
      const T* row = matrix_ + free[i] * k_;
      x_[free[i]] += change;
      double* __restrict pull = pull_.data();
      for (Index l = 0, k = k_; l < k; ++l) pull[l] -= change * row[l];
    }
    if (blocked < 0) return true;
    x_[free[blocked]] = stop, sign_[free[blocked]] = 0;
    factor_.Remove(blocked);
    return false;
  }

  // Frees the held coordinates that are pulled hardest, and says whether there were any.
  JAXFIT_INLINE bool FreeStrongest() {
    std::vector<double> rises(k_), strains(k_);
    double strongest = 0;
    for (Index j = 0; j < k_; ++j) {
      if (sign_[j]) continue;
      const double up = x_[j] < upper_[j] ? pull_[j] - (x_[j] >= 0 ? l1_[j] : -l1_[j]) : 0;
      const double down = x_[j] > lower_[j] ? -pull_[j] - (x_[j] <= 0 ? l1_[j] : -l1_[j]) : 0;
      if (!(std::max(up, down) > 1e-12 * std::abs(pull_[j]))) continue;
      rises[j] = up - down, strains[j] = std::max(up, down) / std::sqrt(matrix_[j * k_ + j]);
      strongest = std::max(strongest, strains[j]);
    }
    for (Index j = 0; j < k_; ++j) {
      if (strains[j] > strongest / 2) Free(j, x_[j] == 0 ? rises[j] : x_[j]);
    }
    return strongest > 0;
  }

  const T *matrix_, *l1_, *lower_, *upper_;
  Index k_;
  std::vector<double> x_, pull_;
  std::vector<double> sign_;  // The side of zero that a free coordinate is on, or 0 if it is held.
  FreeFactor<T> factor_;
};

}  // namespace jaxfit
