// Adding up the leaves that rows reach. Rounds are added in order, so that a row's bits do not
// depend on the rows beside it.
#pragma once

#include <mutex>
#include <optional>

#include "masks.h"

namespace jaxfit {

// A dense table whose `n` rows lie `stride` apart, which is binned a block at a time.
template <class T, class Value>
struct Unbinned {
  const Value* values;
  const T* centres;
  const uint8_t* is_categorical;  // Null if no column is.
  const Binner<T>& binner;
  Index stride, column_stride, n, p;
  int n_bins;

  // As `Bins::Copy`.
  void Copy(const UsedFeatures& used, Index first, Index size, Index width, uint8_t* out) const {
    for (Index done = 0; done < size; done += binner.kBlock) {
      const int part = std::min<Index>(binner.kBlock, size - done);
      for (const Index j : used.features) {
        binner.Bin(j, values + (first + done) * stride + j * column_stride, stride, part,
                   centres[j], is_categorical && is_categorical[j],
                   out + used.places[j] * width + done);
      }
    }
    for (const Index j : used.features) {
      std::fill_n(out + used.places[j] * width + size, width - size, 0);
    }
  }
};

// Adds some trees to the sums of 8 rows. A tree's `leaves` lie `kMaskRows` after those of the last,
// and its `values` lie `stride` after.
template <class T>
JAXFIT_INLINE inline void AddLeaves(const uint8_t* leaves, const T* values, Index stride,
                                    Index n_trees, T* totals) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  T sums[8];
#pragma GCC unroll 8
  for (int r = 0; r < 8; ++r) sums[r] = totals[r];
  for (; n_trees--; leaves += kMaskRows, values += stride) {
    // Loads are the bottleneck, so the leaves come in one. As vectors, the lookups would be slower.
    uint64_t bytes;
    std::memcpy(&bytes, leaves, 8);
#pragma GCC unroll 4
    for (int r = 0; r < 8; r += 2, bytes >>= 16) {
      asm("" : "+r"(bytes));
      sums[r] += values[bytes & 255], sums[r + 1] += values[bytes >> 8 & 255];
    }
  }
  // Plain stores would lead the compiler to keep the sums in one vector.
#pragma GCC unroll 8
  for (int r = 0; r < 8; ++r) const_cast<volatile T*>(totals)[r] = sums[r];
}

// A forest as steps on masks, which are found when they are first needed.
template <class T>
class MaskSteps {
 public:
  struct Found {
    UsedFeatures used;
    MaskedForest<T> masked;
    Found(const Forest<T>& forest, Index p, int n_bins) : used(p), masked(forest, n_bins, used) {}
  };

  const Found& Of(const Forest<T>& forest, Index p, int n_bins) {
    const std::lock_guard lock(mutex_);
    return found_ ? *found_ : found_.emplace(forest, p, n_bins);
  }

 private:
  std::mutex mutex_;
  std::optional<Found> found_;
};

// Visits every node for a block of rows at once, and looks up only the leaves row by row.
template <class T, class Table>
void PredictByMasks(Threads threads, const Forest<T>& forest, const Table& table, T* sums,
                    Index stride, MaskSteps<T>& steps) {
  const auto& found = steps.Of(forest, table.p, table.n_bins);
  const UsedFeatures& used = found.used;
  const MaskedForest<T>& masked = found.masked;
  threads.ForBlocks(table.n, kMaskRows, [&](Index, Index first, int size) {
    const Scratch<Mask> block(8 * used.features.size()), above(masked.n_masks());
    table.Copy(used, first, size, kMaskRows, reinterpret_cast<uint8_t*>(block.data()));
    masked.Compare(reinterpret_cast<uint8_t*>(block.data()), above.data());
    Vectorised([=, &masked, above = above.data()]() JAXFIT_INLINE {
      // This many trees are added to a row's sum while it is in a register.
      constexpr Index kGroup = 8;
      Mask reached[MaskedForest<T>::kWorkingMasks], leaves[kGroup][8];
      for (Index k = 0; k < forest.n_outputs; ++k) {
        T totals[kMaskRows] = {};
        for (Index round = 0; round < forest.n_rounds; round += kGroup) {
          const Index tree = round * forest.n_outputs + k;
          const Index n_trees = std::min(kGroup, forest.n_rounds - round);
          for (Index g = 0; g < n_trees; ++g) {
            masked.FindLeaves(tree + g * forest.n_outputs, above, reached, leaves[g]);
          }
          for (Index r = 0; r < size; r += 8) {
            AddLeaves(reinterpret_cast<uint8_t*>(leaves) + r,
                      forest.values + tree * forest.n_leaves, forest.n_outputs * forest.n_leaves,
                      n_trees, totals + r);
          }
        }
        std::copy_n(totals, size, sums + k * stride + first);
      }
    });
  });
}

// Takes each row down each tree. A few such walks advance together, so that their lookups overlap.
// A walk checks the nodes that it meets, and a few rows never touch the others.
template <class T, class Table>
void PredictByWalks(Threads threads, const Forest<T>& forest, const Table& table, T* sums,
                    Index stride) {
  constexpr int kWalks = 64;
  UsedFeatures used(table.p);
  // Finding out which columns are used may take longer than reading them all.
  const bool reads_all = table.n * table.p < forest.n_trees() * forest.n_leaves;
  for (Index j = 0; reads_all && j < table.p; ++j) used.Add(j);
  for (Index tree = 0; !reads_all && tree < forest.n_trees(); ++tree) {
    const int32_t* features = forest.splits.feature + forest.Root(tree);
    for (Index i = forest.CheckedSize(tree, table.p); i--;) used.Add(features[i]);
  }
  const Index block_rows = std::clamp<Index>(CeilDiv(table.n, threads.count()), 1, 1024);
  std::vector<Index> column_starts(table.p);
  for (const Index j : used.features) column_starts[j] = used.places[j] * block_rows;
  threads.ForBlocks(table.n, block_rows, [&](Index, Index first, int size) {
    const Scratch<uint8_t> block(used.features.size() * block_rows);
    table.Copy(used, first, size, block_rows, block.data());
    const Forest<T> trees = forest;  // No store can change a copy, so it stays in registers.
    const Index* starts = column_starts.data();
    const uint64_t p = table.p, n_nodes = trees.n_leaves - 1;
    const int missing = table.n_bins - 1;
    for (Index tree = 0, row = 0, output = 0; tree < trees.n_trees();) {
      struct Walk {
        Index root, at;
        const uint8_t* row;
        const T* values;
        T* sum;
      } walks[kWalks], *going[kWalks];
      int n = 0;
      for (; n < kWalks && tree < trees.n_trees(); ++n) {
        walks[n] = {trees.Root(tree), 0, &block[row], trees.values + tree * trees.n_leaves,
                    sums + output * stride + first + row};
        going[n] = &walks[n];
        if (++row < size) continue;
        trees.Prefetch(tree);
        row = 0, ++tree, output = output + 1 == trees.n_outputs ? 0 : output + 1;
      }
      Walk** end = going + n;
      for (uint64_t depth = 0; end > going; ++depth) {
        trees.RequireSound(depth < n_nodes);
        for (Walk **next = going, **last = std::exchange(end, going); next < last; ++next) {
          Walk& walk = **next;
          trees.RequireSound(uint64_t(walk.at) < n_nodes);
          const Index node = walk.root + walk.at;
          const uint64_t feature = trees.splits.feature[node];
          trees.RequireSound(feature < p);
          const int bin = walk.row[starts[feature]], cut = trees.splits.cut[node];
          Index side = bin > cut;
          if (__builtin_expect(cut < 0 || bin == missing, 0)) {
            side = !trees.GoesLeft(node, bin, missing + 1);
          }
          walk.at = trees.children[2 * node + side];
          *end = &walk, end += walk.at >= 0;
        }
      }
      for (const Walk* walk = walks; walk < walks + n; ++walk) {
        trees.RequireSound(~walk->at < trees.n_leaves);
        *walk->sum += walk->values[~walk->at];
      }
    }
  });
}

// From a table of `n` rows to the first `n` of `(n_outputs, stride)` sums.
template <class T, class Table>
void Predict(Threads threads, const Forest<T>& forest, const Table& table, T* sums, Index stride,
             MaskSteps<T>& steps) {
  // Turning the trees into steps on masks takes as long as the walks of about this many rows.
  constexpr Index kFewRows = 24;
  if (table.n > kFewRows && forest.n_leaves <= MaskedForest<T>::kMostLeaves) {
    threads = threads.Worth(table.n * (forest.n_trees() + table.p));
    return PredictByMasks(threads, forest, table, sums, stride, steps);
  }
  for (Index k = 0; k < forest.n_outputs; ++k) std::fill_n(sums + k * stride, table.n, 0);
  PredictByWalks(threads.Worth(10 * table.n * forest.n_trees()), forest, table, sums, stride);
}

}  // namespace jaxfit
