// A model's trees as Python holds them, and the checks that make it safe to follow their nodes.
#pragma once

#include <stdexcept>

#include "splits.h"

namespace jaxfit {

// `(n_rounds, n_outputs)` trees, each with room for `n_leaves - 1` nodes.
template <class T>
struct Forest {
  SplitTable splits;
  const int32_t* children;
  const T* values;
  Index n_rounds, n_outputs, n_leaves;

  Index n_trees() const { return n_rounds * n_outputs; }
  Index Root(Index tree) const { return tree * (n_leaves - 1); }

  JAXFIT_INLINE static void RequireSound(bool is_sound) {
    if (__builtin_expect(!is_sound, 0)) Refuse();
  }
  [[noreturn]] __attribute__((noinline)) static void Refuse() {
    throw std::invalid_argument("a node points outside its tree or the table");
  }

  // Asks for a tree's first 32 nodes, for which a walk would otherwise wait one after another.
  JAXFIT_INLINE void Prefetch(Index tree) const {
    for (Index node = Root(tree); node < Root(tree) + std::min<Index>(n_leaves - 1, 32);
         node += 8) {
      __builtin_prefetch(splits.feature + node), __builtin_prefetch(splits.cut + node);
      __builtin_prefetch(children + 2 * node);
    }
  }

  // How many nodes of a tree are in use. They must be in breadth-first order, in which the children
  // are numbered 1, 2, 3 and so on. Each node but the root then has one parent, which precedes it.
  Index CheckedSize(Index tree, Index p) const {
    Index size = 1;
    for (Index root = Root(tree), node = root; node < root + size; ++node) {
      const Index feature = splits.feature[node], cut = splits.cut[node];
      bool is_sound = (0 <= feature) & (feature < p) & (-1 <= cut) & (cut < kMaxBins);
      for (const Index child : {children[2 * node], children[2 * node + 1]}) {
        is_sound &= (child == size) | ((child < 0) & (~child < n_leaves));
        size += child >= 0;
      }
      RequireSound(is_sound && size < n_leaves);
    }
    return size;
  }

  JAXFIT_INLINE bool GoesLeft(Index node, int bin, int n_bins) const {
    bool left = bin <= splits.cut[node];
    if (splits.cut[node] < 0 && bin / 32 < splits.n_words) {
      left = splits.left_levels[node * splits.n_words + bin / 32] >> bin % 32 & 1;
    }
    const bool is_missing = bin == n_bins - 1;
    return (left & !is_missing) | (is_missing & (splits.missing_left[node] != 0));
  }

  // Any split as thresholds from -1 to `n_bins - 2`: a bin goes right if it is above an odd number
  // of them. A numeric split has its cut, and one more if the missing values go left.
  template <class Visit>
  void ForThresholds(Index node, int n_bins, const Visit& visit) const {
    bool is_left = false;
    if (splits.cut[node] >= 0) {
      visit(std::min(splits.cut[node], n_bins - 2));
    } else {
      is_left = true;
      for (int first = 0; first < n_bins - 1; first += 32) {
        const Index word = first / 32, size = std::min(32, n_bins - 1 - first);
        const uint32_t set =
            word < splits.n_words ? splits.left_levels[node * splits.n_words + word] : 0;
        uint32_t changes = (set ^ (set << 1 | is_left)) & ~0u >> (32 - size);
        for (; changes; changes &= changes - 1) visit(first + __builtin_ctz(changes) - 1);
        is_left = set >> (size - 1) & 1;
      }
    }
    if (is_left != (splits.missing_left[node] != 0)) visit(n_bins - 2);
  }
};

}  // namespace jaxfit
