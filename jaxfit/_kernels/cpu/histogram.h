// Sums of gradients by column and bin: where a fit spends most of its time.
#pragma once

#include "binning.h"
#include "fixed_point.h"
#include "tables.h"

namespace jaxfit {

// Cells from one column to the next. Any byte is a bin in bounds, and the spare cells keep equal
// bins of different columns out of one cache set.
constexpr Index kColumnCells = kMaxBins + 4;
// One task sums as many columns as share a cache line.
constexpr Index kSlabColumns = 64;

// The first `n_used` bins of each of some columns, and the last. No other cell is cleared or read.
struct UsedCells {
  const int* n_used;
  Index n_columns;
  int n_bins;

  Index size() const { return n_columns * kColumnCells; }

  template <class Visit>
  void ForEach(Visit visit) const {
    Vectorised([visit, used = *this]() JAXFIT_INLINE {
      for (Index j = 0; j < used.n_columns; ++j) {
        const Index first = j * kColumnCells, end = first + used.n_used[j];
        for (Index c = first; c < end; ++c) visit(c);
        visit(first + used.n_bins - 1);
      }
    });
  }
  template <class Sums>
  void Clear(Sums* cells) const {
    ForEach([cells](Index c) JAXFIT_INLINE { cells[c] = {}; });
  }
};

// One more than the highest of a column's `n` bins, apart from that of the missing values.
inline int BinsInUse(const uint8_t* column, Index n, int n_bins) {
  uint8_t highest = 0;
  Vectorised([=, &highest, missing = uint8_t(n_bins - 1)]() JAXFIT_INLINE {
    uint8_t own = 0;
    for (Index i = 0; i < n; ++i)
      own = std::max<uint8_t>(own, column[i] & -uint8_t(column[i] < missing));
    highest = own;
  });
  return highest + 1;
}

// Some row numbers.
struct Rows {
  const uint32_t* numbers;
  Index n;
};

// Adds rows of positive weight to the histograms of one slab of columns.
//
// Their bins are first copied into a block. It is then read once for each group of columns whose
// histograms fit the fastest cache, while the next block's rows are fetched from memory.
template <class Sums, class T>
class HistogramBuilder {
 public:
  HistogramBuilder(Bins bins, Gradients<T> rows, FixedPoint point, Index slab, Sums* cells)
      : table_(bins.by_row + slab * kSlabColumns),
        stride_(bins.row_stride),
        n_columns_(std::min(kSlabColumns, bins.p - slab * kSlabColumns)),
        rows_(rows),
        point_(point),
        histogram_(cells),
        words_(CeilDiv(n_columns_, kWordColumns) * kWordStride),
        terms_(kBlock) {}

  void Add(const std::vector<Rows>& lists) const {
    Rows waiting = {};
    for (const auto [numbers, n] : lists) {
      const Index size = CeilDiv(n, std::max<Index>(1, CeilDiv(n, kBlock)));
      for (Index first = 0; first < n; first += size) {
        const Rows next{numbers + first, std::min(size, n - first)};
        AddBlock(std::exchange(waiting, next), next);
      }
    }
    AddBlock(waiting, {});
  }

 private:
  static constexpr int kBlock = 1024, kWordStride = kBlock + 8, kGroup = Sums::kLanes > 1 ? 4 : 8,
                       kRun = 8;

  void AddBlock(Rows block, Rows next) const {
    if (block.n == 0) return;
    GatherBins<kSlabColumns / kWordColumns>(block);
    Quantise(block);
    const Index n_groups = CeilDiv(n_columns_, kGroup);
    for (Index group = 0; group < n_groups; ++group) {
      const Index begin = next.n * group / n_groups, end = next.n * (group + 1) / n_groups;
      AddGroup<kGroup>(group * kGroup, block.n, {next.numbers + begin, end - begin});
    }
  }

  template <int kWords>
  void GatherBins(Rows block) const {
    if constexpr (kWords > 1) {
      if (n_columns_ <= (kWords - 1) * kWordColumns) return GatherBins<kWords - 1>(block);
    }
    const uint8_t* table = table_;
    uint64_t* words = words_.data();
    for (Index i = 0, stride = stride_; i < block.n; ++i) {
      const uint8_t* row = table + block.numbers[i] * stride;
      for (int k = 0; k < kWords; ++k) std::memcpy(&words[k * kWordStride + i], row + 8 * k, 8);
    }
  }

  void Quantise(Rows block) const {
    Vectorised([=, point = point_, rows = rows_, terms = terms_.data()]() JAXFIT_INLINE {
      T weights[kBlock], gradients[kBlock], hessians[kBlock];
      const auto gather = [&](const T* from, T* to) JAXFIT_INLINE {
#pragma GCC unroll 4
        for (Index i = 0; i < block.n; ++i) to[i] = from[block.numbers[i]];
      };
      gather(rows.gradients, gradients);
      if (Sums::kHasHessians) gather(rows.hessians, hessians);
      if (point.common_weight > 0) {
        std::fill_n(weights, block.n, point.common_weight);
      } else {
        gather(rows.weights, weights);
      }
      for (Index i = 0; i < block.n; ++i)
        terms[i] = point.Quantised<Sums>(Gradients<T>{gradients, hessians, weights}, i);
    });
  }

  template <int kColumns>
  void AddGroup(Index column, Index n, Rows next) const {
    if constexpr (kColumns > 1) {
      if (column + kColumns > n_columns_) return AddGroup<kColumns - 1>(column, n, next);
    }
    const auto* words = reinterpret_cast<uint8_t*>(&words_[column / kWordColumns * kWordStride]) +
                        column % kWordColumns;
    // A slab of a row may lie across two cache lines.
    const Index last = 64 % stride_ != 0 && stride_ % 64 != 0 ? n_columns_ - 1 : 0;
    const bool is_uneven = !(point_.common_weight > 0);
    Vectorised([=, table = table_, stride = stride_, rows = rows_, terms = terms_.data(),
                sums = histogram_ + column * kColumnCells]() JAXFIT_INLINE {
      const auto fetch = [&](Index row) JAXFIT_INLINE {
        __builtin_prefetch(table + row * stride, 0, 2);
        if (last) __builtin_prefetch(table + row * stride + last, 0, 2);
        __builtin_prefetch(rows.gradients + row, 0, 2);
        if (is_uneven) __builtin_prefetch(rows.weights + row, 0, 2);
        if (Sums::kHasHessians) __builtin_prefetch(rows.hessians + row, 0, 2);
      };
      const auto add = [&](Index i) JAXFIT_INLINE {
        const Sums term = terms[i];
        // One load and some shifts are quicker than a load for each bin.
        static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
        std::conditional_t<kGroup == 8, uint64_t, uint32_t> bins;
        std::memcpy(&bins, words + i * kWordColumns, sizeof bins);
#pragma GCC unroll 8
        for (int j = 0; j < kColumns; ++j) (sums + j * kColumnCells)[bins >> 8 * j & 255] += term;
      };
      const Index pace = CeilDiv(kRun * next.n, n);
      Index i = 0;
      for (Index ahead = 0; i + kRun <= n; i += kRun) {
        for (Index stop = std::min(ahead + pace, next.n); ahead < stop; ++ahead) {
          fetch(next.numbers[ahead]);
        }
#pragma GCC unroll 8
        for (int k = 0; k < kRun; ++k) add(i + k);
      }
      for (; i < n; ++i) add(i);
    });
  }

  const uint8_t* table_;
  Index stride_, n_columns_;
  Gradients<T> rows_;
  FixedPoint point_;
  Sums* histogram_;
  Scratch<uint64_t> words_;
  Scratch<Sums> terms_;
};

}  // namespace jaxfit
