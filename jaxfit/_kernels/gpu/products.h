// Products with a table of `(k, n)` columns, where `k` is at most 32 and `n` far larger.
//
// A library's matrix products read such a table several times, and store what lies between. Here a
// thread takes whole rows into its registers. So the code is compiled for each `kWidth`, which is
// `k` rounded up to a multiple of 8. Sums run in a fixed order, whatever the blocks and the
// threads.
#pragma once

#include "block.h"

namespace jaxfit::gpu {

// Four neighbours in shared memory, which one instruction reads.
template <class T>
struct alignas(16) Four {
  T at[4];
};

template <class T>
Four<T>* SharedFours() {
  return reinterpret_cast<Four<T>*>(SharedWords());
}

// A `(k, k)` matrix in shared memory, padded with zeros to `kWidth` columns and as many lines.
template <class T, U32 kWidth>
struct SharedMatrix {
  static constexpr U32 kFours = kWidth * kWidth / 4;
  Four<T>* first;

  template <class Entry>
  void Fill(U32 k, Entry entry) const {
    Each(kWidth * kWidth, [&](U32 cell) {
      const U32 i = cell / kWidth, j = cell % kWidth;
      first[cell / 4].at[cell % 4] = i < k && j < k ? entry(i, j) : 0;
    });
  }
  // Columns `j` to `j + 3` of line `i`.
  Four<T> At(U32 i, U32 j) const { return first[(i * kWidth + j) / 4]; }
};

// The rows that one thread holds. Two floats fit where one double does, and then share each read of
// a matrix.
template <class T>
constexpr U32 kRowsHeld = 8 / sizeof(T);

template <class T, U32 kWidth>
struct Rows {
  static constexpr U32 kCount = kRowsHeld<T>;
  Index numbers[kCount];
  T values[kCount][kWidth] = {};

  // Rows `first`, `first + stride` and so on. The last of the `n` stands in for any beyond it.
  Rows(Index first, Index stride, Index n) {
#pragma unroll
    for (U32 r = 0; r < kCount; ++r) numbers[r] = Min(first + r * stride, n - 1);
  }

  void Load(In<T> columns, U32 k, Index n) {
#pragma unroll
    for (U32 i = 0; i < kCount * kWidth; ++i) {
      const U32 j = i / kCount, r = i % kCount;
      if (j < k) values[r][j] = columns[j * n + numbers[r]];
    }
  }

  // Each row times the `basis`.
  void LoadInBasis(In<T> columns, U32 k, Index n, SharedMatrix<T, kWidth> basis) {
    struct Column {
      T at[kCount];
    };
    const auto load = [&](U32 i) {
      Column column;
#pragma unroll
      for (U32 r = 0; r < kCount; ++r) column.at[r] = columns[i * n + numbers[r]];
      return column;
    };
    InBatches<8, U32>(0, k, 1, load, [&](U32 i, Column column) {
#pragma unroll
      for (U32 j = 0; j < kWidth; j += 4) {
        const Four<T> factors = basis.At(i, j);
#pragma unroll
        for (U32 step = 0; step < 4 * kCount; ++step) {
          T& sum = values[step / 4][j + step % 4];
          sum = fma(column.at[step / 4], factors.at[step % 4], sum);
        }
      }
    });
  }
};

// Calls `kernel.Run<kWidth>()`.
template <class Kernel>
void AtWidth(const Kernel& kernel, Index k) {
  if (k <= 8) return kernel.template Run<8>();
  if (k <= 16) return kernel.template Run<16>();
  k <= 24 ? kernel.template Run<24>() : kernel.template Run<32>();
}

// A task sums a span of rows, a tile at a time. The columns are in groups of four, and a thread
// multiplies one pair of groups in one slice of the tile's rows.
template <class T>
struct Gram {
  In<T> columns, weights;
  In<T> basis;   // Empty if there is none.
  Out<T> spans;  // (tasks, k, k)
  Index k, tile_rows, span, n_slices;

  void operator()() const { AtWidth(*this, k); }

  // How shared memory is divided. `passes.py` makes room for the same.
  struct Layout {
    U32 n_groups, n_pairs, n_items, line;
    Four<T>*plain, *weighted;  // (n_groups, line): the tile, and the tile times its weights.
    Four<T>* sums;             // (4, n_items)
    Four<T>* rest;
  };
  Layout Divided() const {
    const U32 n_groups = (k + 3) / 4, n_pairs = n_groups * (n_groups + 1) / 2;
    // One spare entry puts a row's groups in different banks.
    const U32 n_items = n_pairs * n_slices, line = tile_rows + 1, tile = n_groups * line;
    Four<T>* first = SharedFours<T>();
    return {n_groups, n_pairs,      n_items,          line,
            first,    first + tile, first + 2 * tile, first + 2 * tile + 4 * n_items};
  }

  template <U32 kWidth>
  void Run() const {
    const Index n = weights.size();
    const Layout shared = Divided();
    const SharedMatrix<T, kWidth> matrix{shared.rest};
    if (basis.size()) matrix.Fill(k, [&](U32 i, U32 j) { return basis[i * k + j]; });
    EachTask((n + span - 1) / span, [&](Index task) {
      for (Index first = task * span; first < Min(n, (task + 1) * span); first += tile_rows) {
        Each(tile_rows / kRowsHeld<T>, [&](U32 i) { FillTile(shared, matrix, first, i); });
        Each(shared.n_items, [&](U32 item) { AddPair(shared, item, first == task * span); });
      }
      Each(k * k, [&](U32 entry) { spans[task * k * k + entry] = Total(shared, entry); });
    });
  }

  template <U32 kWidth>
  void FillTile(Layout shared, SharedMatrix<T, kWidth> matrix, Index first, U32 i) const {
    const Index n = weights.size();
    const U32 stride = tile_rows / kRowsHeld<T>;
    Rows<T, kWidth> rows(first + i, stride, n);
    T row_weights[kRowsHeld<T>];
#pragma unroll
    for (U32 r = 0; r < kRowsHeld<T>; ++r) {
      row_weights[r] = first + i + r * stride < n ? weights[rows.numbers[r]] : 0;
    }
    basis.size() ? rows.LoadInBasis(columns, k, n, matrix) : rows.Load(columns, k, n);
#pragma unroll
    for (U32 step = 0; step < kRowsHeld<T> * kWidth / 4; ++step) {
      const U32 group = step / kRowsHeld<T>, r = step % kRowsHeld<T>;
      if (group >= shared.n_groups) break;
      const T *x = &rows.values[r][4 * group], w = row_weights[r];
      const U32 place = group * shared.line + i + r * stride;
      shared.plain[place] = {{x[0], x[1], x[2], x[3]}};
      shared.weighted[place] = {{w * x[0], w * x[1], w * x[2], w * x[3]}};
    }
  }

  // Groups `low` and `high >= low` are pair `high * (high + 1) / 2 + low`.
  void AddPair(Layout shared, U32 item, bool is_first) const {
    U32 low = item % shared.n_pairs, high = 0;
    while (low > high) low -= ++high;
    const Four<T>*left = shared.weighted + low * shared.line,
          *right = shared.plain + high * shared.line;
    T sums[16] = {};
#pragma unroll 4
    for (U32 row = item / shared.n_pairs; row < U32(tile_rows); row += U32(n_slices)) {
      const Four<T> a = left[row], b = right[row];
#pragma unroll
      for (U32 i = 0; i < 16; ++i) sums[i] = fma(a.at[i / 4], b.at[i % 4], sums[i]);
    }
#pragma unroll
    for (U32 u = 0; u < 4; ++u) {
      Four<T> total = is_first ? Four<T>{} : shared.sums[u * shared.n_items + item];
#pragma unroll
      for (U32 v = 0; v < 4; ++v) total.at[v] += sums[4 * u + v];
      shared.sums[u * shared.n_items + item] = total;
    }
  }

  // Both halves of the matrix read the same sums, so that it is exactly symmetric.
  T Total(Layout shared, U32 entry) const {
    const U32 i = Min(entry / U32(k), entry % U32(k)), j = Max(entry / U32(k), entry % U32(k));
    T sum = 0;
    for (U32 item = j / 4 * (j / 4 + 1) / 2 + i / 4; item < shared.n_items;
         item += shared.n_pairs) {
      sum += shared.sums[i % 4 * shared.n_items + item].at[j % 4];
    }
    return sum;
  }
};

// For each row `x`, and with `z = x @ basis`, the length `z @ middle @ z`.
template <class T>
struct RowLengths {
  In<T> columns, basis, middle;
  Out<T> lengths;
  Index k;

  void operator()() const { AtWidth(*this, k); }

  template <U32 kWidth>
  void Run() const {
    using Matrix = SharedMatrix<T, kWidth>;
    const Matrix turn{SharedFours<T>()}, triangle{SharedFours<T>() + Matrix::kFours};
    turn.Fill(k, [&](U32 i, U32 j) { return basis[i * k + j]; });
    // Folding the matrix onto its upper triangle halves the work.
    triangle.Fill(k, [&](U32 i, U32 j) {
      return i > j ? 0 : middle[i * k + j] + (i < j ? middle[j * k + i] : 0);
    });
    const Index n = lengths.size(), stride = (n + kRowsHeld<T> - 1) / kRowsHeld<T>;
    EachInGrid(stride, [&](Index first) {
      Rows<T, kWidth> rows(first, stride, n);
      rows.LoadInBasis(columns, k, n, turn);
      // The compiler cannot tell that this adds zero. It would otherwise read the whole triangle
      // before the loop, into more registers than there are.
      const Matrix folded{triangle.first + (rows.numbers[0] >> 40)};
      T totals[kRowsHeld<T>] = {};
#pragma unroll
      for (U32 i = 0; i < kWidth; ++i) {
        T sums[kRowsHeld<T>] = {};
#pragma unroll
        for (U32 j = i / 4 * 4; j < kWidth; j += 4) {
          const Four<T> factors = folded.At(i, j);
#pragma unroll
          for (U32 step = 0; step < 4 * kRowsHeld<T>; ++step) {
            const U32 r = step % kRowsHeld<T>, u = step / kRowsHeld<T>;
            if (j + u >= i) sums[r] = fma(factors.at[u], rows.values[r][j + u], sums[r]);
          }
        }
#pragma unroll
        for (U32 r = 0; r < kRowsHeld<T>; ++r)
          totals[r] = fma(sums[r], rows.values[r][i], totals[r]);
      }
#pragma unroll
      for (U32 r = 0; r < kRowsHeld<T>; ++r) {
        if (first + r * stride < n) lengths[rows.numbers[r]] = totals[r];
      }
    });
  }
};

}  // namespace jaxfit::gpu
