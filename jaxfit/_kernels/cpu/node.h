// A node of a tree that is growing.
#pragma once

#include "search.h"

namespace jaxfit {

struct Range {
  Index begin, end;
};

template <class Histogram>
struct Node {
  const uint32_t* order;
  // Where its rows are in `order`: those that count, by shard, and then the rest.
  std::vector<Range> ranges;
  Branch branch = {};
  bool is_searched = false;
  Choice choice = {};
  Histogram histogram = {};
  std::vector<Node> children = {};       // Empty unless one of them had to be searched.
  int first_leaf = 0, n_leaves[2] = {};  // The numbers that each side takes up.

  Index n_shards() const { return ranges.size() / 2; }
  Rows Shard(Index s) const { return {order + ranges[s].begin, ranges[s].end - ranges[s].begin}; }
  Index Size() const {
    Index n = 0;
    for (Index s = 0; s < n_shards(); ++s) n += Shard(s).n;
    return n;
  }
  int FirstLeaf(int side) const { return first_leaf + side * n_leaves[0]; }
};

// The histogram of `summed` comes from its rows. Any `sibling` holds that of their parent.
template <class Node>
struct Pair {
  Node *summed, *sibling;
};

}  // namespace jaxfit
