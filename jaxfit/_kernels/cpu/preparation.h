// Making a dense table ready for one tree: leaving out its padding, and merging its bins.
#pragma once

#include <cstring>

#include "branch.h"
#include "scratch.h"
#include "tables.h"

namespace jaxfit {

// Tables of many sizes share one compiled program by being padded, which should cost a tree
// nothing. Columns at the end that no node may split on need no histograms. Rows at the end that
// have no weight and the same bins all reach one leaf, so the first of them stands for the others.
template <class T>
Bins WithoutPadding(Bins bins, const T* weights, const Features<T>& features) {
  const auto is_ruled_out = [&](Index j) {
    for (Index row = 0; row < features.n_rows; ++row) {
      if (features.GainFactors(row)[j] > 0) return false;
    }
    return true;
  };
  while (bins.p > 1 && is_ruled_out(bins.p - 1)) --bins.p;

  // Whether the rows from `first` to `last` are such padding.
  const auto are_alike = [&](Index first, Index last) {
    int n_weighted = 0;
    for (Index i = first; i <= last; ++i) n_weighted += weights[i] > 0;
    const uint8_t* row = bins.by_row + first * bins.row_stride;
    return !n_weighted &&
           !std::memcmp(row, row + bins.row_stride, (last - first) * bins.row_stride);
  };
  for (const Index step : {256, 8}) {
    while (bins.n > step && are_alike(bins.n - 1 - step, bins.n - 1)) bins.n -= step;
  }
  return bins;
}

// A table's bins after `Thinning`: bin `b` of column `j` becomes `(b * kept[j] + phase[j]) / 256`.
class ThinnedBins {
 public:
  // Oblivious trees read only columns, and so need not have the rows.
  ThinnedBins(Threads threads, Bins fine, const uint16_t* kept, const uint16_t* phase,
              bool needs_rows)
      : by_row_(needs_rows ? fine.n * Bins::Width(fine.p) : 0),
        by_column_(fine.size()),
        bins_{needs_rows ? by_row_.data() : nullptr, by_column_.data(), fine.n, fine.p,
              fine.n_bins} {
    // Several rows are taken as one, so that the loop is long enough for vectors.
    const Index width = bins_.row_stride, n_joined = CeilDiv(256, width);
    std::vector<uint16_t> row_kept(n_joined * width), row_phase(n_joined * width);
    for (Index r = 0; r < n_joined; ++r) {
      std::copy_n(kept, fine.p, &row_kept[r * width]);
      std::copy_n(phase, fine.p, &row_phase[r * width]);
    }
    threads.Worth(fine.size() / 4).ForBlocks(fine.n, 4096, [&](Index, Index first, Index size) {
      Vectorised([=, coarse = bins_, by_row = by_row_.data(), by_column = by_column_.data(),
                  row_kept = row_kept.data(), row_phase = row_phase.data()]() JAXFIT_INLINE {
        const uint8_t missing = fine.n_bins - 1;
        const auto merged = [=](uint8_t bin, uint16_t n_kept, uint16_t shift) JAXFIT_INLINE {
          return bin == missing ? bin : uint8_t(uint16_t(bin * n_kept + shift) >> 8);
        };
        for (Index j = 0; j < fine.p; ++j) {
          const uint8_t* __restrict from = fine.by_column + j * fine.column_stride + first;
          uint8_t* __restrict to = by_column + j * coarse.column_stride + first;
          const uint16_t n_kept = kept[j], shift = phase[j];
          for (Index i = 0; i < size; ++i) to[i] = merged(from[i], n_kept, shift);
        }
        for (Index i = first; needs_rows && i < first + size; i += n_joined) {
          const Index n_rows = std::min(n_joined, first + size - i);
          uint8_t* __restrict to = by_row + i * width;
          for (Index r = 0; r < n_rows; ++r) {
            const uint8_t* from = fine.by_row + (i + r) * fine.row_stride;
            for (Index c = 0; c < width; c += kWordColumns) {
              std::memcpy(to + r * width + c, from + c, kWordColumns);
            }
          }
          for (Index c = 0; c < n_rows * width; ++c)
            to[c] = merged(to[c], row_kept[c], row_phase[c]);
        }
      });
    });
  }

  Bins bins() const { return bins_; }

 private:
  Scratch<uint8_t> by_row_, by_column_;
  Bins bins_;
};

}  // namespace jaxfit
