// Adding up the leaves that binned rows reach.
#pragma once

#include <stdexcept>

#include "splits.h"
#include "tables.h"

namespace jaxfit {

// `(n_rounds, n_outputs)` trees, each with room for `n_leaves - 1` nodes.
template <class T>
struct Forest {
  SplitTable splits;
  const int32_t* children;
  const T* values;
  Index n_rounds, n_outputs, n_leaves;
};

template <class T>
class Predictor {
 public:
  Predictor(Forest<T> forest, Index p, int n_bins)
      : forest_(forest), p_(p), n_bins_(n_bins), used_(p) {
    for (Index t = 0; t < forest.n_rounds * forest.n_outputs; ++t) trees_.push_back(Check(t));
  }

  // From a table's bins to `(n_outputs, n)` sums. Rounds are added in order, so that a row's bits
  // do not depend on the rows beside it.
  template <class Table>
  void Predict(Threads threads, const Table& table, T* sums) const {
    const Index n = table.n;
    threads.Worth(2 * n * trees_.size()).ForBlocks(n, kBlock, [&](Index, Index first, int size) {
      const int width = CeilDiv(size, kVector) * kVector;
      const Scratch<uint8_t> block(used_.features.size() * width);
      table.Copy(used_, first, size, width, block.data());
      for (Index k = 0; k < forest_.n_outputs; ++k) {
        T* own = sums + k * n + first;
        std::fill_n(own, size, 0);
        for (size_t t = k; t < trees_.size(); t += forest_.n_outputs) {
          const bool compares = trees_[t].fits_bytes && size > 8;
          compares ? CompareAll(trees_[t], block.data(), width, size, own)
                   : Descend(trees_[t], block.data(), width, size, own);
        }
      }
    });
  }

 private:
  static constexpr int kBlock = 1024, kVector = 64;

  struct Tree {
    Index first_node, n_nodes;
    const T* values;
    bool fits_bytes;  // Whether it has no set of levels, and a byte can name any node or leaf.
  };

  // A child comes after its parent, so every descent ends.
  Tree Check(Index t) {
    const Index room = forest_.n_leaves - 1;
    Tree tree{t * room, 1, forest_.values + t * forest_.n_leaves, forest_.n_leaves <= 128};
    for (Index i = 0; i < tree.n_nodes; ++i) {
      const Index node = tree.first_node + i, feature = forest_.splits.feature[node];
      const Index cut = forest_.splits.cut[node];
      bool is_sound = 0 <= feature && feature < p_ && -1 <= cut && cut < kMaxBins;
      for (const Index child : {forest_.children[2 * node], forest_.children[2 * node + 1]}) {
        is_sound &= ((i < child) & (child < room)) | ((child < 0) & (~child < forest_.n_leaves));
        tree.n_nodes = std::max(tree.n_nodes, child + 1);
      }
      if (!is_sound) throw std::invalid_argument("a node points outside its tree or the table");
      tree.fits_bytes &= cut >= 0;
      used_.Add(feature);
    }
    return tree;
  }

  // Makes every split for every row, which needs no lookup and so takes a vector of rows at a time.
  void CompareAll(const Tree& tree, const uint8_t* block, int width, int size, T* sums) const {
    Vectorised([=, splits = forest_.splits, children = forest_.children, n_bins = n_bins_,
                places = used_.places.data()]() JAXFIT_INLINE {
      alignas(64) uint8_t at[kBlock];
      std::memset(at, 0, width);
      for (Index i = 0; i < tree.n_nodes; ++i) {
        const Index node = tree.first_node + i;
        const uint8_t* __restrict bins = block + places[splits.feature[node]] * Index{width};
        const uint8_t here = i, left = children[2 * node], right = children[2 * node + 1];
        // The shift wraps the bin of the missing values round to zero.
        const uint8_t shift = splits.missing_left[node] ? kMaxBins + 1 - n_bins : 0;
        const uint8_t cut = std::min(splits.cut[node], n_bins - 2) + shift;
        for (int first = 0; first < width; first += kVector) {
#pragma GCC unroll 1
          for (int r = first; r < first + kVector; ++r) {
            const uint8_t next = uint8_t(bins[r] + shift) > cut ? right : left;
            at[r] = at[r] == here ? next : at[r];
          }
        }
      }
      T* __restrict out = sums;
      for (int r = 0; r < width; ++r) at[r] = ~at[r];
#pragma GCC unroll 8
      for (int r = 0; r < size; ++r) {
        size_t leaf = at[r];
        asm("" : "+r"(leaf));  // As vectors, these lookups would be slower.
        out[r] += tree.values[leaf];
      }
    });
  }

  // Takes all rows down a level at a time, so that their lookups overlap.
  void Descend(const Tree& tree, const uint8_t* block, int width, int size, T* sums) const {
    const SplitTable splits = forest_.splits;
    const int32_t* places = used_.places.data();
    int32_t at[kBlock], rows[kBlock];
    std::fill_n(at, size, 0);
    std::iota(rows, rows + size, 0);
    for (int n = size, n_left = 0; n; n = std::exchange(n_left, 0)) {
      for (int k = 0; k < n; ++k) {
        const Index row = rows[k], node = tree.first_node + at[row];
        const int bin = block[places[splits.feature[node]] * Index{width} + row];
        bool left = bin <= splits.cut[node];
        if (bin / 32 < splits.n_words) {
          left |= splits.left_levels[node * splits.n_words + bin / 32] >> bin % 32 & 1;
        }
        const bool is_missing = bin == n_bins_ - 1;
        left = (left & !is_missing) | (is_missing & (splits.missing_left[node] != 0));
        at[row] = forest_.children[2 * node + !left];
        rows[n_left] = row, n_left += at[row] >= 0;
      }
    }
    for (int r = 0; r < size; ++r) sums[r] += tree.values[~at[r]];
  }

  Forest<T> forest_;
  Index p_;
  int n_bins_;
  UsedFeatures used_;
  std::vector<Tree> trees_;
};

}  // namespace jaxfit
