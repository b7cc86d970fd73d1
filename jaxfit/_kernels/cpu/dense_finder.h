// Finding nodes' splits in a table that has a byte for every cell.
#pragma once

#include "node.h"

namespace jaxfit {

template <class Sums, class T>
class DenseFinder {
 public:
  using Table = Bins;
  using Histogram = Scratch<Sums>;
  using Node = jaxfit::Node<Histogram>;
  using Pair = jaxfit::Pair<Node>;
  static constexpr bool kIsReentrant = true;

  DenseFinder(Threads, Bins bins, Gradients<T> rows, FixedPoint point, SplitSearch<Sums, T>& search)
      : bins_(bins),
        rows_(rows),
        point_(point),
        search_(search),
        n_slabs_(CeilDiv(bins.p, kSlabColumns)) {}

  // Of dividing a node, in nanoseconds.
  Index Cost(const Node& node) const { return (node.Size() + 1000) * bins_.p; }

  // Of searching one node's histogram, once the root's has shown which bins are in use.
  Index SearchCost() const {
    return std::accumulate(search_.n_used.begin(), search_.n_used.end(), Index{0});
  }

  // Whether a leaf keeps its histogram until its turn. Leaves share no rows, so few can be this
  // large. The children of the others are both summed.
  bool MayWait(const Node& node) const {
    const Index bytes = bins_.p * kColumnCells * sizeof(Sums);
    return node.Size() * std::max(kHeldHistograms, kHeldBytes / bytes) >= bins_.n;
  }

  // A task sums some shards of one slab of one node. The last to finish a slab searches it.
  void Find(Threads threads, const std::vector<Pair>& pairs) {
    struct Task {
      Index pair, slab, piece, n_pieces;
    };
    struct Slab {
      std::mutex mutex;
      Index n_done = 0;
    };
    std::vector<Task> tasks;
    std::vector<Slab> slabs(pairs.size() * n_slabs_);
    std::vector<double> merits(pairs.size() * 2 * bins_.p);
    Index n_rows = 1;
    for (const Pair& pair : pairs) n_rows += pair.summed->Size();
    for (Index i = 0; i < Index(pairs.size()); ++i) {
      pairs[i].summed->histogram = Scratch<Sums>(bins_.p * kColumnCells);
      const Index wanted =
          4 * (threads.count() - 1) * pairs[i].summed->Size() / (n_rows * n_slabs_);
      const Index n_pieces = std::min(wanted + 1, pairs[i].summed->n_shards());
      for (Index k = 0; k < n_slabs_ * n_pieces; ++k)
        tasks.push_back({i, k % n_slabs_, k / n_slabs_, n_pieces});
    }

    threads.For(tasks.size(), [&](Index t) {
      const auto [i, slab, piece, n_pieces] = tasks[t];
      const Index first = slab * kSlabColumns, end = std::min(first + kSlabColumns, bins_.p);
      const UsedCells used{&search_.n_used[first], end - first, bins_.n_bins};
      Sums* sums = &pairs[i].summed->histogram[first * kColumnCells];
      const Index n_shards = pairs[i].summed->n_shards();
      if (n_pieces == 1) {
        SumShards(*pairs[i].summed, slab, 0, n_shards, sums, used);
      } else {
        const Scratch<Sums> own(used.size());
        SumShards(*pairs[i].summed, slab, n_shards * piece / n_pieces,
                  n_shards * (piece + 1) / n_pieces, own.data(), used);
        Slab& shared = slabs[i * n_slabs_ + slab];
        const std::lock_guard lock(shared.mutex);
        if (shared.n_done++ == 0) used.Clear(sums);
        used.ForEach([sums, part = own.data()](Index c) JAXFIT_INLINE { sums[c] += part[c]; });
        if (shared.n_done < n_pieces) return;
      }
      for (Index j = first; j < end; ++j) Compare(pairs[i], j, &merits[2 * i * bins_.p]);
    });

    for (size_t i = 0; i < 2 * pairs.size(); ++i) {
      Node* node = i % 2 ? pairs[i / 2].sibling : pairs[i / 2].summed;
      if (!node || !node->is_searched) continue;
      node->choice = search_.Choose(node->histogram.data(), &merits[i * bins_.p]);
      if (node->branch.level() == 0) search_.LearnBinsInUse(node->histogram.data());
    }
  }

 private:
  // Leaves that wait for their turn may hold this many histograms, or as many as fill these bytes.
  static constexpr Index kHeldHistograms = 64, kHeldBytes = 64 << 20;

  void SumShards(const Node& node, Index slab, Index first, Index end, Sums* sums,
                 UsedCells used) const {
    used.Clear(sums);
    std::vector<Rows> lists;
    for (Index s = first; s < end; ++s) lists.push_back(node.Shard(s));
    if constexpr (!Sums::kIsPacked && std::is_same_v<T, float>) {
      if (point_.weight_bits == kRunBits) return SumInRuns(lists, slab, sums, used);
    }
    HistogramBuilder<Sums, T>(bins_, rows_, point_, slab, sums).Add(lists);
  }

  // Packed cells are quicker to add to. They are emptied before a count can overflow.
  void SumInRuns(const std::vector<Rows>& lists, Index slab, Sums* sums, UsedCells used) const {
    using Packed = Cell<Sums::kHasHessians, kRunBits>;
    constexpr Index kMostRows = (1 << kRunBits) - 1;
    const Scratch<Packed> packed(used.size());
    const HistogramBuilder<Packed, T> builder(bins_, rows_, point_, slab, packed.data());
    for (const auto [numbers, n] : lists) {
      for (Index first = 0; first < n; first += kMostRows) {
        used.Clear(packed.data());
        builder.Add({{numbers + first, std::min(kMostRows, n - first)}});
        used.ForEach([sums, run = packed.data()](Index c) JAXFIT_INLINE {
          sums[c] += Sums::Of(run[c].gradient(), run[c].weight(), run[c].hessian());
        });
      }
    }
  }

  // Writes the merits of feature `j` for a pair of nodes, which are `p` apart.
  void Compare(Pair pair, Index j, double* merits) const {
    const auto merit = [&](const Node* node) {
      return search_.Merit(node->histogram.data(), j, node->branch.GainFactor(search_.features, j));
    };
    if (pair.summed->is_searched) merits[j] = merit(pair.summed);
    if (!pair.sibling || !pair.sibling->is_searched) return;
    UsedCells{&search_.n_used[j], 1, bins_.n_bins}.ForEach(
        [rest = &pair.sibling->histogram[j * kColumnCells],
         part = &pair.summed->histogram[j * kColumnCells]](Index c)
            JAXFIT_INLINE { rest[c] -= part[c]; });
    merits[bins_.p + j] = merit(pair.sibling);
  }

  Bins bins_;
  Gradients<T> rows_;
  FixedPoint point_;
  SplitSearch<Sums, T>& search_;
  Index n_slabs_;
};

}  // namespace jaxfit
