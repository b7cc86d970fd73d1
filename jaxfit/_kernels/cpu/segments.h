// Weighted sums by segment, such as by leaf.
#pragma once

#include <array>
#include <complex>
#include <cstring>

#include "sort.h"

namespace jaxfit {

// With the weights, three quantities fill one vector, so a row costs one addition.
constexpr int kMostQuantities = 3;

// The first two of several, and the last of an odd number.
template <class T>
struct Quantities {
  const std::complex<T>* pairs;
  const T* singles;
};

// Writes the `(n_segments,)` sums of each `weights * quantity`, and last of the weights.
// A row whose segment is `n_segments` or more is left out.
template <int kQuantities, class T>
void SegmentSum(Threads threads, const uint16_t* segments, const T* weights,
                Quantities<T> quantities, Index n, Index n_segments,
                std::array<T*, kMostQuantities + 1> sums) {
  n = UsedLength(weights, n);
  constexpr int kWidth = kQuantities < 2 ? 2 : 4;
  typedef double Cell __attribute__((vector_size(8 * kWidth)));
  // Neighbouring rows add to different copies, or each would wait for the one before.
  const Index copies = n_segments <= 256 && n > 32 * n_segments ? 4 : 1;
  const Index block_rows = std::max<Index>({8192, 8 * n_segments, n / 256}),
              n_blocks = CeilDiv(n, block_rows);
  const Index table_size = (n_segments + 1) * copies * kWidth;
  const Index copy_size = copies > 1 ? n_segments + 1 : 0;
  Scratch<double> tables(n_blocks * table_size);

  threads.Worth(n).ForBlocks(n, block_rows, [&](Index block, Index first, Index size) {
    Vectorised([=, table = &tables[block * table_size]]() JAXFIT_INLINE {
      std::fill_n(table, table_size, 0.0);
      const Index spare = n_segments;
      const auto add = [&](Index i, Index copy) JAXFIT_INLINE {
        Cell term, cell;
        if constexpr (kWidth == 2) {
          term = Cell{kQuantities ? quantities.singles[i] : 1, 1};
        } else {
          typedef T Given __attribute__((vector_size(4 * sizeof(T))));
          const Given given{quantities.pairs[i].real(), quantities.pairs[i].imag(),
                            kQuantities > 2 ? quantities.singles[i] : 1, 1};
          term = __builtin_convertvector(given * weights[i], Cell);
        }
        if (kWidth == 2) term *= double{weights[i]};
        double* place = table + (std::min<Index>(segments[i], spare) + copy * copy_size) * kWidth;
        std::memcpy(&cell, place, sizeof cell);
        cell += term;
        std::memcpy(place, &cell, sizeof cell);
      };
      Index i = first;
      for (; i + 4 <= first + size; i += 4) add(i, 0), add(i + 1, 1), add(i + 2, 2), add(i + 3, 3);
      for (; i < first + size; ++i) add(i, 0);
    });
  });
  for (Index segment = 0; segment < n_segments; ++segment) {
    double total[kWidth] = {};
    for (Index block = 0; block < n_blocks; ++block) {
      const double* own = &tables[block * table_size + segment * kWidth];
      for (Index copy = 0; copy < copies; ++copy) {
        for (int q = 0; q < kWidth; ++q) total[q] += own[copy * copy_size * kWidth + q];
      }
    }
    for (int q = 0; q <= kQuantities; ++q) sums[q][segment] = total[q];
  }
}

}  // namespace jaxfit
