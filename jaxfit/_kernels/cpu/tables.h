// The bins of `n` rows and `p` columns, dense or sparse. The last bin holds the missing values.
#pragma once

#include <vector>

#include "threads.h"
#include "vectors.h"

namespace jaxfit {

constexpr Index kWordColumns = 8;

// Some of a table's columns, each with its place among them.
struct UsedFeatures {
  std::vector<int32_t> features, places;

  explicit UsedFeatures(Index p) : places(p, -1) {}
  void Add(Index j) {
    if (places[j] < 0) places[j] = features.size(), features.push_back(j);
  }
};

// Either layout may be null, unless a kernel says that it needs it.
struct Bins {
  const uint8_t* by_row;     // (n, row_stride). Histograms need it.
  const uint8_t* by_column;  // (p, column_stride). It makes a column quicker to read.
  Index n, p;
  int n_bins;
  Index row_stride = Width(p), column_stride = n;

  // The bytes that a row of `p` columns takes, in whole words.
  static Index Width(Index p) { return CeilDiv(p, kWordColumns) * kWordColumns; }

  struct Strided {
    const uint8_t* first;
    Index stride;
    uint8_t operator[](Index row) const { return first[row * stride]; }
  };

  Index size() const { return n * p; }
  Strided Column(Index j) const {
    return by_column ? Strided{by_column + j * column_stride, 1} : Strided{by_row + j, row_stride};
  }

  // Writes `size` rows of the used columns, each column filling `width` bytes.
  void Copy(const UsedFeatures& used, Index first, Index size, Index width, uint8_t* out) const {
    for (const Index j : used.features) {
      const Strided column = Column(j);
      if (by_column) std::copy_n(column.first + first, size, out);
      for (Index i = 0; !by_column && i < size; ++i) out[i] = column[first + i];
      std::fill(out + size, out + width, 0);
      out += width;
    }
  }
};

// Compressed rows, each with its entries in the order of their columns.
struct SparseBins {
  const int32_t *row_starts, *columns;
  const uint8_t* bins;
  const uint8_t* absent;  // (p,): the bin of a row that has no entry.
  const uint8_t* n_used;  // (p,): every bin but that of the missing values is lower.
  Index n, p;
  int n_bins;

  struct Searched {
    const SparseBins& table;
    int32_t j;
    uint8_t operator[](Index row) const {
      const Index at = table.FirstFrom(row, j);
      const bool is_stored = at < table.row_starts[row + 1] && table.columns[at] == j;
      return is_stored ? table.bins[at] : table.absent[j];
    }
  };

  Index size() const { return n + row_starts[n] + p; }
  Searched Column(Index j) const { return {*this, int32_t(j)}; }

  // Whether the rows lie within `m` entries, and those within the columns.
  bool IsSound(Index m) const {
    bool is_sound = row_starts[0] == 0 && row_starts[n] <= m;
    Vectorised([&is_sound, m, table = *this]() JAXFIT_INLINE {
      uint32_t n_faults = 0, last = 0;
      for (Index i = 0; i < table.n; ++i) n_faults += table.row_starts[i] > table.row_starts[i + 1];
      for (Index k = 0; k < m; ++k) last = std::max<uint32_t>(last, table.columns[k]);
      is_sound &= n_faults == 0 && last < table.p;
    });
    return is_sound;
  }

  // The row's first entry in column `j` or later, or else its end.
  Index FirstFrom(Index row, int32_t j) const {
    Index first = row_starts[row], size = row_starts[row + 1] - first;
    for (; size > 32; size -= size / 2) first += columns[first + size / 2] < j ? size / 2 : 0;
    int32_t n_before = 0;
    for (Index k = 0; k < size; ++k) n_before += columns[first + k] < j;
    return first + n_before;
  }

  // As `Bins::Copy`.
  void Copy(const UsedFeatures& used, Index first, Index size, Index width, uint8_t* out) const {
    for (const Index j : used.features) std::fill_n(out + used.places[j] * width, width, absent[j]);
    for (Index i = 0; i < size; ++i) {
      for (Index k = row_starts[first + i]; k < row_starts[first + i + 1]; ++k) {
        if (const Index place = used.places[columns[k]]; place >= 0)
          out[place * width + i] = bins[k];
      }
    }
  }
};

}  // namespace jaxfit
