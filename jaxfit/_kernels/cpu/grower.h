// Growing one tree.
//
// The rows are cut into shards, and each shard keeps its own row numbers grouped by node. Heavy
// nodes are split by all threads together, and each light one is a task for one thread. Rows of no
// weight need a leaf too, so each shard keeps them in a second range, which is never summed.
#pragma once

#include <tuple>

#include "node.h"

namespace jaxfit {

template <class T>
struct GrownTree {
  SplitTable splits;  // For n_leaves - 1 nodes, in breadth-first order.
  int32_t* children;  // (nodes, 2): a later node, or the complement of a leaf's number.
  T* root_gains;
  uint16_t* leaves;  // (n,). Leaves are numbered from the left.

  void Clear(Index first_node, Index end) const {
    for (Index i = first_node; i < end; ++i) {
      splits.Set(i, {});
      root_gains[i] = 0;
      children[2 * i] = children[2 * i + 1] = ~0;
    }
  }
};

struct Room {
  int n_leaves;
  bool best_first;  // Or else by level, within a complete tree that numbers the leaves.
  int max_depth;
};

// A `Finder` sums the histograms of one kind of table, and finds the nodes' splits in them.
template <class Finder, class Sums, class T>
class Grower {
 public:
  using Table = typename Finder::Table;
  static constexpr bool kReadsRows = true;

  Grower(Threads threads, Table bins, Gradients<T> rows, FixedPoint point, Features<T> features,
         T min_leaf_weight, Room room)
      : all_threads_(threads),
        threads_(threads.Worth(bins.size() / 2)),
        bins_(bins),
        rows_(rows),
        room_(room),
        n_shards_(threads_.count() > 1 ? std::clamp<Index>(bins.n / 4096, 1, 2 * threads_.count())
                                       : 1),
        point_(point),
        search_{features, LimitsOf(point_, min_leaf_weight), bins.n_bins},
        finder_(threads_, bins, rows, point_, search_),
        order_(bins.n) {
    if (!room.best_first) room_.max_depth = std::min(room.max_depth, std::ilogb(room.n_leaves));
  }

  void Grow(GrownTree<T> tree) {
    Node root{order_.data(), std::vector<Range>(2 * n_shards_)};
    threads_.For(n_shards_, [&](Index s) {
      const Range all{bins_.n * s / n_shards_, bins_.n * (s + 1) / n_shards_};
      const Index middle = Separate(
          all, [&](Index i) { return all.begin + i; },
          [weights = rows_.weights](Index row) { return !(weights[row] > 0); });
      root.ranges[s] = {all.begin, middle}, root.ranges[n_shards_ + s] = {middle, all.end};
    });
    root.is_searched = point_.IsUsable() && room_.max_depth > 0;
    if (root.is_searched) Search(threads_, {{&root, nullptr}});
    if constexpr (Finder::kIsReentrant) {
      // A small table's time goes on searching its nodes, and not on summing its rows.
      const Index n_nodes = std::min<Index>(
          {room_.n_leaves, Index{1} << std::clamp(room_.max_depth, 0, 16), root.Size() / 32});
      threads_ = all_threads_.Worth((bins_.size() + n_nodes * finder_.SearchCost()) / 2);
    }
    room_.best_first ? GrowBestFirst(root) : GrowByLevel(root);

    const std::vector<Node*> nodes = Numbered(root);
    // By shard, so that no two threads write to one cache line.
    threads_.For(n_shards_, [&](Index s) {
      for (const Node* node : nodes) WriteLeaves(*node, s, tree.leaves);
    });
    WriteNodes(nodes, tree);
    // From the bottom, since destructors would recurse as deep as the tree is.
    for (size_t i = nodes.size(); i--;) nodes[i]->children.clear();
  }

 private:
  using Node = jaxfit::Node<typename Finder::Histogram>;

  bool CanSplit(const Node& parent, int side) const {
    return parent.branch.level() + 1 < room_.max_depth &&
           parent.choice.weights[side] >= 2 * search_.limits.leaf_weight;
  }
  bool HasWorkBelow(const Node& node) const {
    return node.choice.gain > 0 && (CanSplit(node, 0) || CanSplit(node, 1));
  }
  bool IsHeavy(const Node& node) const {
    const bool is_large = node.Size() * 3 * threads_.count() > bins_.n;
    return threads_.count() > 1 && (is_large || !Finder::kIsReentrant);
  }

  // A light node's whole subtree is one task, so that its histograms stay in one thread's cache.
  void GrowByLevel(Node& root) {
    std::vector<Node*> heavy, light;
    const auto enlist = [&](Node* node) {
      if (HasWorkBelow(*node)) (IsHeavy(*node) ? heavy : light).push_back(node);
    };
    for (enlist(&root); !heavy.empty();) {
      const std::vector<Node*> level = std::exchange(heavy, {});
      Divide(threads_, level);
      for (Node* node : level) enlist(&node->children[0]), enlist(&node->children[1]);
    }
    SortBySize(light);
    threads_.For(light.size(), [&](Index i) { GrowSubtree(*light[i]); });
  }

  static void SortBySize(std::vector<Node*>& nodes) {
    std::sort(nodes.begin(), nodes.end(), [](Node* a, Node* b) { return a->Size() > b->Size(); });
  }

  void GrowSubtree(Node& node) {
    if (!HasWorkBelow(node)) return;
    Divide({}, {&node});
    for (Node& child : node.children) GrowSubtree(child);
  }

  void GrowBestFirst(Node& root) {
    std::vector<Node*> waiting;  // The leaves that could split, from the oldest.
    if (root.choice.gain > 0) waiting.push_back(&root);
    for (int n_spare = room_.n_leaves - 1; n_spare > 0 && !waiting.empty();) {
      Node& best = TakeBest(waiting);
      if (--n_spare > 0 && IsDue(best)) DivideAhead(best, waiting, n_spare);
      for (Node& child : best.children) {
        if (child.choice.gain > 0) waiting.push_back(&child);
      }
    }
    for (Node* node : waiting) node->choice = {}, node->children.clear();
  }

  bool IsDue(const Node& node) const { return node.children.empty() && HasWorkBelow(node); }
  static bool GainsMore(const Node* a, const Node* b) { return a->choice.gain > b->choice.gain; }

  // Gains that differ by rounding alone tie. The lowest feature wins, then bin, then the oldest.
  Node& TakeBest(std::vector<Node*>& waiting) const {
    const Node* top = *std::min_element(waiting.begin(), waiting.end(), GainsMore);
    const auto rank = [tied = search_.limits.Tied(top->choice.gain)](const Node* node) {
      const Choice& own = node->choice;
      return std::tuple(own.gain < tied, own.split.feature, own.split.cut);
    };
    const auto place = std::min_element(waiting.begin(), waiting.end(),
                                        [&](Node* a, Node* b) { return rank(a) < rank(b); });
    Node& best = **place;
    waiting.erase(place);
    return best;
  }

  // One light node cannot keep all threads busy, so the others divide those whose turn is likely to
  // come. The order of the turns, and so the tree, does not depend on which they are.
  void DivideAhead(Node& best, const std::vector<Node*>& waiting, Index n_spare) {
    std::vector<Node*> batch{&best};
    if (threads_.count() > 1 && !IsHeavy(best)) {
      std::vector<Node*> likely(std::min<Index>(waiting.size(), n_spare / 2));
      std::partial_sort_copy(waiting.begin(), waiting.end(), likely.begin(), likely.end(),
                             GainsMore);
      for (Node* node : likely) {
        if (Index(batch.size()) == 4 * threads_.count()) break;
        if (IsDue(*node) && !IsHeavy(*node)) batch.push_back(node);
      }
    }
    if (batch.size() == 1) return Divide(threads_.Worth(finder_.Cost(best)), batch);
    SortBySize(batch);
    threads_.For(batch.size(), [&](Index i) { Divide({}, {batch[i]}); });
  }

  // Moves each node's rows to its two new children, and finds their splits.
  void Divide(Threads threads, const std::vector<Node*>& nodes) {
    for (Node* node : nodes) {
      const Branch below = node->branch.Extended(search_.features, node->choice.split.feature);
      node->children.reserve(2);
      for (int side : {0, 1})
        node->children.push_back({node->order, node->ranges, below, CanSplit(*node, side)});
    }
    threads.For(nodes.size() * n_shards_,
                [&](Index i) { Partition(*nodes[i / n_shards_], i % n_shards_); });
    std::vector<Pair<Node>> pairs;
    for (Node* node : nodes) {
      if (!node->histogram) {
        for (Node& child : node->children) {
          if (child.is_searched) pairs.push_back({&child, nullptr});
        }
        continue;
      }
      const int smaller = node->children[1].Size() < node->children[0].Size();
      pairs.push_back({&node->children[smaller], &node->children[!smaller]});
      pairs.back().sibling->histogram = std::move(node->histogram);
    }
    Search(threads, pairs);
  }

  void Partition(Node& node, Index shard) {
    const auto sides = node.choice.split.Sides(bins_.n_bins);
    const auto column = bins_.Column(node.choice.split.feature);
    for (const Index s : {shard, n_shards_ + shard}) {
      node.children[0].ranges[s].end = node.children[1].ranges[s].begin = Separate(
          node.ranges[s], [rows = &order_[node.ranges[s].begin]](Index i) { return rows[i]; },
          [&](Index row) { return sides[column[row]]; });
    }
  }

  // Fills a range of `order_` with the rows that stay left and then the others, each in their
  // order, and returns where the others begin.
  template <class RowAt, class GoesRight>
  Index Separate(Range range, RowAt row_at, GoesRight goes_right) const {
    // A long range goes in a few pieces, so that the rows set aside take little memory.
    const Index size = range.end - range.begin;
    const Index piece = std::min(size, std::max<Index>(1 << 20, CeilDiv(size, 8)));
    const Scratch<uint32_t> spare(piece);
    uint32_t *rows = &order_[range.begin], *right = spare.data();
    Index n_left = 0;
    for (Index first = 0; first < size; first += piece) {
      const Index end = std::min(size, first + piece);
      Index n_right = 0;
#pragma GCC unroll 4
      for (Index i = first; i < end; ++i) {
        const uint32_t row = row_at(i);
        rows[i - n_right] = right[n_right] = row;
        n_right += goes_right(row);
      }
      std::copy_n(right, n_right, rows + end - n_right);
      n_left = std::rotate(rows + n_left, rows + first, rows + end - n_right) - rows;
    }
    return range.begin + n_left;
  }

  void Search(Threads threads, const std::vector<Pair<Node>>& pairs) {
    finder_.Find(threads, pairs);
    for (const Pair<Node>& pair : pairs) {
      for (Node* node : {pair.summed, pair.sibling}) {
        if (!node) continue;
        const bool may_stay = !room_.best_first || finder_.MayWait(*node);
        if (!(HasWorkBelow(*node) && may_stay)) node->histogram = {};
      }
    }
  }

  // All nodes in breadth-first order, once their leaves have numbers.
  std::vector<Node*> Numbered(Node& root) const {
    std::vector<Node*> nodes{&root};
    for (size_t i = 0; i < nodes.size(); ++i) {
      for (Node& child : nodes[i]->children) nodes.push_back(&child);
    }
    const auto n_leaves = [&](const Node& node, int side) {
      if (!room_.best_first) return room_.n_leaves >> (node.branch.level() + 1);
      if (node.children.empty()) return int(side == 0 || node.choice.gain > 0);
      return node.children[side].n_leaves[0] + node.children[side].n_leaves[1];
    };
    for (size_t i = nodes.size(); i--;) {
      for (int side : {0, 1}) nodes[i]->n_leaves[side] = n_leaves(*nodes[i], side);
    }
    for (Node* node : nodes) {
      if (node->children.empty()) continue;
      for (int side : {0, 1}) node->children[side].first_leaf = node->FirstLeaf(side);
    }
    return nodes;
  }

  void WriteLeaves(const Node& node, Index shard, uint16_t* leaves) const {
    if (!node.children.empty()) return;
    const auto sides = node.choice.split.Sides(bins_.n_bins);
    const auto column = bins_.Column(node.choice.split.feature);
    const uint32_t* rows = order_.data();
    const int first = node.first_leaf, step = node.n_leaves[0];
    for (const auto [begin, end] : {node.ranges[shard], node.ranges[n_shards_ + shard]}) {
#pragma GCC unroll 4
      for (Index i = begin; i < end; ++i) leaves[rows[i]] = first + step * sides[column[rows[i]]];
    }
  }

  void WriteNodes(const std::vector<Node*>& nodes, GrownTree<T> tree) const {
    int i = 0, n_named = 1;
    for (const Node* node : nodes) {
      if (!(node->choice.gain > 0)) continue;
      tree.splits.Set(i, node->choice.split);
      tree.root_gains[i] = point_.RootGain(node->choice.gain);
      for (int side : {0, 1}) {
        const bool splits = !node->children.empty() && node->children[side].choice.gain > 0;
        tree.children[2 * i + side] = splits ? n_named++ : ~node->FirstLeaf(side);
      }
      ++i;
    }
    tree.Clear(i, room_.n_leaves - 1);
  }

  Threads all_threads_, threads_;
  Table bins_;
  Gradients<T> rows_;
  Room room_;
  Index n_shards_;
  FixedPoint point_;
  SplitSearch<Sums, T> search_;
  Finder finder_;
  Scratch<uint32_t> order_;
};

}  // namespace jaxfit
