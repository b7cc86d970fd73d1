// The handlers of the kernels for linear fits.
#pragma once

#include <optional>

#include "call.h"
#include "factors.h"
#include "quadratic.h"

namespace jaxfit {

template <class T>
struct ColumnArrays {
  Index k, n;
  Array<T> values;

  explicit ColumnArrays(Call& call)
      : k(call.ArgumentSize(0, 0)), n(call.ArgumentSize(0, 1)), values(call.Argument<T>({k, n})) {}
  Columns<T> operator[](Index lane) const { return {values[lane], k, n}; }
};

template <class T>
void HandleCombineColumns(Call& call) {
  const ColumnArrays<T> columns(call);
  const auto coef = call.Argument<T>({columns.k}), result = call.Result<T>({columns.n});
  call.ForLanes(50 + columns.k * columns.n / 8, [&](Index i, Threads threads) {
    CombineColumns<T>(threads, columns[i], coef[i], result[i]);
  });
}

template <class T>
void HandleCombineRows(Call& call) {
  const ColumnArrays<T> columns(call);
  const auto weights = call.Argument<T>({columns.n}), result = call.Result<T>({columns.k});
  call.ForLanes(50 + columns.k * columns.n / 8, [&](Index i, Threads threads) {
    CombineRows<T>(threads, columns[i], weights[i], result[i]);
  });
}

template <class T>
void HandleMaximum(Call& call) {
  const Index n = call.ArgumentSize(0, 0);
  const auto values = call.Argument<T>({n}), result = call.Result<T>({});
  call.ForLanes(50 + n / 8, [&](Index i, Threads) { *result[i] = Maximum<T>(values[i], n); });
}

template <class T>
void HandleGram(Call& call) {
  const ColumnArrays<T> columns(call);
  const Index k = columns.k, n = columns.n;
  const auto weights = call.Argument<T>({n}), result = call.Result<T>({k, k});
  std::optional<Array<T>> basis;
  if (call.n_arguments() > 2) basis = call.Argument<T>({k, k});
  call.ForLanes(500 + k * k * n / 16, [&](Index i, Threads threads) {
    Gram<T>(threads, columns[i], weights[i], basis ? (*basis)[i] : nullptr, result[i]);
  });
}

template <class T>
void HandleRowLengths(Call& call) {
  const ColumnArrays<T> columns(call);
  const Index k = columns.k, n = columns.n;
  const auto basis = call.Argument<T>({k, k}), middle = call.Argument<T>({k, k});
  const auto result = call.Result<T>({n});
  call.ForLanes(500 + k * k * n / 8, [&](Index i, Threads threads) {
    RowLengths<T>(threads, columns[i], basis[i], middle[i], result[i]);
  });
}

template <class T>
void HandleInvert(Call& call) {
  const Index k = call.ArgumentSize(0, 0);
  Require(k <= kMostFactored, "the matrix is too large");
  const auto matrix = call.Argument<T>({k, k}), result = call.Result<T>({k, k});
  call.ForLanes(k * k * k, [&](Index i, Threads) { Invert<T>(matrix[i], k, result[i]); });
}

template <class T>
void HandleFactorise(Call& call) {
  const ColumnArrays<T> columns(call);
  const Index k = columns.k, n = columns.n;
  Require(k <= kMostFactored, "there are too many columns");
  const auto weights = call.Argument<T>({n}), ridge = call.Argument<T>({k});
  const auto tolerance = call.Argument<T>({});
  const auto root = call.Result<T>({k, k}), projector = call.Result<T>({k, k});
  const auto sizes = call.Result<T>({k}), weight = call.Result<T>({});
  const auto rank = call.Result<int32_t>({});
  call.ForLanes(1000 + k * k * n / 16, [&](Index i, Threads threads) {
    Factorise<T>(threads, columns[i], weights[i], ridge[i], *tolerance[i], root[i], projector[i],
                 sizes[i], weight[i], rank[i]);
  });
}

template <class T>
void HandleStepFromFactor(Call& call) {
  const Index k = call.ArgumentSize(0, 0);
  Require(k <= kMostFactored, "the matrix is too large");
  const auto root = call.Argument<T>({k, k}), sizes = call.Argument<T>({k});
  const auto weight = call.Argument<T>({}), descent = call.Argument<T>({k});
  const auto rounding = call.Argument<T>({}), direction = call.Result<T>({k});
  const auto length = call.Result<T>({}), significant_length = call.Result<T>({});
  call.ForLanes(50 + 3 * k * k, [&](Index i, Threads) {
    StepFromFactor<T>(root[i], sizes[i], *weight[i], descent[i], *rounding[i], k, direction[i],
                      length[i], significant_length[i]);
  });
}

template <class T>
void HandleMinimiseQuadratic(Call& call) {
  const Index k = call.ArgumentSize(0, 0);
  const auto matrix = call.Argument<T>({k, k}), pull = call.Argument<T>({k});
  const auto start = call.Argument<T>({k}), l1 = call.Argument<T>({k});
  const auto lower = call.Argument<T>({k}), upper = call.Argument<T>({k});
  const auto result = call.Result<T>({k});
  call.ForLanes(1000 + 10 * k * k, [&](Index i, Threads) {
    ActiveSet<T>(matrix[i], pull[i], start[i], l1[i], lower[i], upper[i], k).Minimise(result[i]);
  });
}

}  // namespace jaxfit
