// The stages of growing a tree, one at a time, for a mesh that must sum between them.
//
// A row's slot is its node's place in a batch of nodes. Any other number leaves the row out.
#pragma once

#include <stdexcept>

#include "search.h"

namespace jaxfit {

using WideCell = Cell<true>;

// Writes the `(n_slots, p, n_bins, 3)` weighted sums of the gradients, of ones and of the hessians.
template <class T>
void Histograms(Threads threads, Bins bins, Gradients<T> rows, const int32_t* slots, Index n_slots,
                T* sums) {
  threads = threads.Worth(bins.n * bins.p / 2);
  const FixedPoint point = ChooseFixedPoint(threads, rows, bins.n, false);
  std::fill_n(sums, n_slots * bins.p * bins.n_bins * 3, 0);
  if (!point.IsUsable()) return;
  std::vector<std::vector<uint32_t>> members(n_slots);
  for (Index i = 0; i < bins.n; ++i) {
    if (0 <= slots[i] && slots[i] < n_slots && rows.weights[i] > 0) members[slots[i]].push_back(i);
  }
  const Index n_slabs = CeilDiv(bins.p, kSlabColumns);
  const std::vector<int> n_used(kSlabColumns, bins.n_bins - 1);
  threads.For(n_slots * n_slabs, [&](Index task) {
    const Index slot = task / n_slabs, first = task % n_slabs * kSlabColumns;
    const Index n_columns = std::min(kSlabColumns, bins.p - first);
    if (members[slot].empty()) return;
    const Scratch<WideCell> cells(n_columns * kColumnCells);
    const UsedCells used{n_used.data(), n_columns, bins.n_bins};
    used.Clear(cells.data());
    HistogramBuilder<WideCell, T>(bins, rows, point, task % n_slabs, cells.data())
        .Add({{members[slot].data(), Index(members[slot].size())}});
    T* out = sums + (slot * bins.p + first) * bins.n_bins * 3;
    for (Index j = 0; j < n_columns; ++j) {
      for (int bin = 0; bin < bins.n_bins; ++bin) {
        const RowSums cell = cells[j * kColumnCells + bin].sums();
        *out++ = cell.gradient / point.per_gradient * point.largest_gradient;
        *out++ = cell.weight / point.per_weight;
        *out++ = cell.hessian / point.per_hessian;
      }
    }
  });
}

// The best split of a node with `(p, n_bins, 3)` sums. `limits` and the gain are in their units.
template <class T>
Choice BestSplit(const T* sums, int n_bins, Features<T> features, Index slot, Limits limits) {
  const Index p = features.p;
  double per_unit[3];
  for (int lane = 0; lane < 3; ++lane) {
    double largest = 0;
    for (Index j = 0; j < p; ++j) {
      double size = 0;
      for (int bin = 0; bin < n_bins; ++bin) size += std::abs(sums[(j * n_bins + bin) * 3 + lane]);
      if (!std::isfinite(size)) return {};
      largest = std::max(largest, size);
    }
    if (!std::isnormal(per_unit[lane] = PerUnit(largest))) return {};
  }
  const Scratch<WideCell> cells(p * kColumnCells);
  for (Index j = 0; j < p; ++j) {
    for (int bin = 0; bin < n_bins; ++bin) {
      WideCell& cell = cells[j * kColumnCells + bin] = {};
      for (int lane = 0; lane < 3; ++lane) cell.lanes[lane] = *sums++ * per_unit[lane];
    }
  }
  const double per_gain = per_unit[0] * (per_unit[0] / per_unit[2]);
  limits = {limits.leaf_weight * (1 - limits.rounding) * per_unit[1], limits.gain * per_gain,
            limits.noise * per_gain, limits.rounding, per_unit[1]};
  const SplitSearch<WideCell, T> search{features, limits, n_bins};
  std::vector<double> merits(p);
  for (Index j = 0; j < p; ++j)
    merits[j] = search.Merit(cells.data(), j, features.GainFactors(slot)[j]);
  Choice choice = search.Choose(cells.data(), merits.data());
  choice.gain /= per_gain;
  return choice;
}

// Writes whether the split in each row's slot sends it right.
inline void Partition(Threads threads, Bins bins, SplitTable splits, const int32_t* slots,
                      Index n_slots, uint8_t* goes_right) {
  std::vector<std::array<uint8_t, kMaxBins>> sides(n_slots);
  for (Index slot = 0; slot < n_slots; ++slot) {
    if (splits.feature[slot] < 0 || splits.feature[slot] >= bins.p) {
      throw std::invalid_argument("a split's feature is not one of the columns");
    }
    sides[slot] = splits.Get(slot).Sides(bins.n_bins);
  }
  threads.Worth(2 * bins.n).ForBlocks(bins.n, 16384, [&](Index, Index first, Index size) {
    for (Index i = first; i < first + size; ++i) {
      const Index slot = slots[i];
      goes_right[i] = 0 <= slot && slot < n_slots &&
                      sides[slot][bins.by_column[splits.feature[slot] * bins.n + i]];
    }
  });
}

}  // namespace jaxfit
