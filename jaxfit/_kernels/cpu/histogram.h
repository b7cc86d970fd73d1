// Sums of gradients by column and bin: where a fit spends most of its time.
//
// They are integers, so they do not depend on the order of the rows or on the number of threads,
// and a node's histogram less one child's is exactly the other's.
#pragma once

#include "binning.h"
#include "fixed_point.h"
#include "tables.h"

namespace jaxfit {

// The sums of weight times gradient, of weight and, if there are four lanes, of weight times
// hessian. With two lanes every hessian is 1. Adding a row is one vector instruction.
template <int kLanes>
struct alignas(8 * kLanes) Cell {
  int64_t lanes[kLanes];

  JAXFIT_INLINE int64_t gradient() const { return lanes[0]; }
  JAXFIT_INLINE int64_t weight() const { return lanes[1]; }
  JAXFIT_INLINE int64_t hessian() const { return lanes[kLanes / 2]; }

  JAXFIT_INLINE void operator+=(const Cell& other) {
    // A cell that is not in use may hold anything, and so may overflow.
    if constexpr (kLanes == 1) {
      lanes[0] = uint64_t(lanes[0]) + other.lanes[0];
    } else {
      typedef uint64_t Vector __attribute__((vector_size(8 * kLanes), may_alias));
      *reinterpret_cast<Vector*>(lanes) += *reinterpret_cast<const Vector*>(other.lanes);
    }
  }
  JAXFIT_INLINE void operator-=(const Cell& other) {
    for (int k = 0; k < kLanes; ++k) lanes[k] -= other.lanes[k];
  }
};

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
    for (Index i = 0; i < n; ++i) own = std::max<uint8_t>(own, column[i] < missing ? column[i] : 0);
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
//
// Packed rows go to cells of half the width, with their count in the gradient's low bits. Those
// cells are emptied into the histogram before a count can overflow.
template <int kLanes, class T, bool kIsPacked>
class HistogramBuilder {
 public:
  HistogramBuilder(Bins bins, Gradients<T> rows, FixedPoint point, Index slab, UsedCells used,
                   Cell<kLanes>* cells)
      : table_(bins.by_row + slab * kSlabColumns),
        stride_(bins.row_stride),
        n_columns_(std::min(kSlabColumns, bins.p - slab * kSlabColumns)),
        rows_(rows),
        point_(point),
        used_(used),
        histogram_(cells),
        words_(CeilDiv(n_columns_, kWordColumns) * kWordStride),
        terms_(kBlock),
        packed_(kIsPacked ? n_columns_ * kColumnCells : 0) {}

  void Add(const std::vector<Rows>& lists) const {
    if (kIsPacked) used_.Clear(packed_.data());
    Rows waiting = {};
    Index n_packed = 0;
    for (const auto [numbers, n] : lists) {
      const Index size = CeilDiv(n, std::max<Index>(1, CeilDiv(n, kBlock)));
      for (Index first = 0; first < n; first += size) {
        const Rows next{numbers + first, std::min(size, n - first)};
        AddBlock(std::exchange(waiting, next), next);
        if ((n_packed += next.n) > kMostCount) Unpack(), n_packed = next.n;
      }
    }
    AddBlock(waiting, {});
    Unpack();
  }

 private:
  static constexpr int kBlock = 2048, kWordStride = kBlock + 8,
                       kGroup = kLanes > 2 && !kIsPacked ? 4 : 8, kRun = 8;
  static constexpr int64_t kMostCount = 65535;
  using Term = Cell<kIsPacked ? kLanes / 2 : kLanes>;

  void Unpack() const {
    if (!kIsPacked) return;
    used_.ForEach([from = packed_.data(), to = histogram_](Index c) JAXFIT_INLINE {
      to[c].lanes[0] += from[c].lanes[0] >> 16;
      to[c].lanes[1] += (from[c].lanes[0] & kMostCount) * FixedPoint::kPackedUnit;
      if constexpr (kLanes > 2) to[c].lanes[2] += from[c].lanes[1];
      from[c] = {};
    });
  }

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
      const double inverse = 1 / point.largest_gradient;
      for (Index i = 0; i < block.n; ++i) {
        const Index row = block.numbers[i];
        const bool is_counted = kIsPacked || point.is_packed;
        const double weight = is_counted ? point.common_weight : rows.weights[row];
        const int64_t unit =
            is_counted ? FixedPoint::kPackedUnit : int64_t(weight * point.per_weight);
        const int64_t gradient = weight * point.per_weight * (rows.gradients[row] * inverse);
        const int64_t hessian = kLanes > 2 ? weight * point.per_hessian * rows.hessians[row] : 0;
        const int64_t packed[] = {gradient * (kIsPacked ? kMostCount + 1 : 0) + 1, hessian};
        const int64_t plain[] = {gradient, unit, hessian, 0};
        std::copy_n(kIsPacked ? packed : plain, sizeof(Term) / 8, terms[i].lanes);
      }
    });
  }

  template <int kColumns>
  void AddGroup(Index column, Index n, Rows next) const {
    if constexpr (kColumns > 1) {
      if (column + kColumns > n_columns_) return AddGroup<kColumns - 1>(column, n, next);
    }
    const auto* bins = reinterpret_cast<uint8_t*>(&words_[column / kWordColumns * kWordStride]) +
                       column % kWordColumns;
    // A slab of a row may lie across two cache lines.
    const Index last = 64 % stride_ != 0 && stride_ % 64 != 0 ? n_columns_ - 1 : 0;
    Vectorised([=, table = table_, stride = stride_, rows = rows_, terms = terms_.data(),
                sums = sums() + column * kColumnCells]() JAXFIT_INLINE {
      const auto fetch = [&](Index row) JAXFIT_INLINE {
        __builtin_prefetch(table + row * stride, 0, 2);
        if (last) __builtin_prefetch(table + row * stride + last, 0, 2);
        __builtin_prefetch(rows.gradients + row, 0, 2);
        if (!kIsPacked) __builtin_prefetch(rows.weights + row, 0, 2);
        if (kLanes > 2) __builtin_prefetch(rows.hessians + row, 0, 2);
      };
      const auto add = [&](Index i) JAXFIT_INLINE {
        const Term term = terms[i];
#pragma GCC unroll 8
        for (int j = 0; j < kColumns; ++j) {
          // Left to itself, the compiler adds the column's offset first, at two more instructions.
          Term* bin = sums + bins[i * kWordColumns + j];
          asm("" : "+r"(bin));
          bin[j * kColumnCells] += term;
        }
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

  Term* sums() const {
    if constexpr (kIsPacked) {
      return packed_.data();
    } else {
      return histogram_;
    }
  }

  const uint8_t* table_;
  Index stride_, n_columns_;
  Gradients<T> rows_;
  FixedPoint point_;
  UsedCells used_;
  Cell<kLanes>* histogram_;
  Scratch<uint64_t> words_;
  Scratch<Term> terms_, packed_;
};

}  // namespace jaxfit
