// Centring the rows of a user's table, and storing them column by column.
#pragma once

#include "sort.h"

namespace jaxfit {

// `(n, p)` values, whose strides count values and not bytes.
template <class Given>
struct Strided {
  const Given* values;
  Index n, p, row_stride, column_stride;
};

// Writes each value less its column's two `(2, p)` centres, or zero in a row without weight. Column
// `j` begins at `result + j * stride`, and `largest[j]` is its largest size, or NaN if it has one.
template <class Given, class T>
void CentreColumns(Strided<Given> table, const T* weights, const T* centres, T* result,
                   Index stride, T* largest) {
  using Wider = std::common_type_t<Given, T>;
  // These rows stay in the cache while each of their columns is taken.
  constexpr Index kRows = 128, kLine = 64 / sizeof(Given);
  std::fill_n(largest, table.p, 0);
  Vectorised([=]() JAXFIT_INLINE {
    for (Index first = 0; first < table.n; first += kRows) {
      const Index size = std::min(kRows, table.n - first), step = table.row_stride;
      const Given* rows = table.values + first * step;
      const bool reads_ahead =
          step == table.p && table.column_stride == 1 && first + 2 * kRows <= table.n;
      Bits<T> masks[kRows];
      for (Index i = 0; i < size; ++i) masks[i] = -Bits<T>(weights[first + i] != 0);
      for (Index j = 0; j < table.p; ++j) {
        // Going down a column, the processor would wait for each of the next rows in turn.
        for (Index i = 0; reads_ahead && i < kRows; i += kLine) {
          __builtin_prefetch(rows + (step + j) * kRows + i, 0, 2);
        }
        const Given* x = rows + j * table.column_stride;
        const Wider centre = centres[j];
        const T rest = centres[table.p + j];
        T centred[kRows];
        for (Index i = 0; i < size; ++i) centred[i] = T(x[i * step] - centre) - rest;
        T* __restrict out = result + j * stride + first;
        // As integers, the largest is found a vector at a time, and NaN lies above infinity.
        Bits<T> most = BitCast<Bits<T>>(largest[j]);
        for (Index i = 0; i < size; ++i) {
          const Bits<T> bits = BitCast<Bits<T>>(centred[i]) & masks[i];
          out[i] = BitCast<T>(bits);
          most = std::max<Bits<T>>(most, bits & ~Bits<T>{0} >> 1);
        }
        largest[j] = BitCast<T>(most);
      }
    }
  });
}

}  // namespace jaxfit
