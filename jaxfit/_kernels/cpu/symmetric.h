// Growing a symmetric tree, in which all the nodes of a level share their split.
//
// A few columns are a task. Each keeps a histogram for every leaf, with only as many cells as it
// has bins in use. When a leaf splits, its lighter side moves to a new slot and is summed there.
#pragma once

#include "grower.h"

namespace jaxfit {

template <class Sums, class T>
class SymmetricGrower {
 public:
  static constexpr bool kReadsRows = false;

  SymmetricGrower(Threads threads, Bins bins, Gradients<T> rows, FixedPoint point,
                  Features<T> features, T min_leaf_weight, Room room)
      : threads_(threads),
        bins_(bins),
        rows_(rows),
        features_(features),
        room_(room),
        depth_(std::clamp(room.max_depth, 0, std::ilogb(room.n_leaves))),
        point_(point),
        limits_(LimitsOf<T>(point_, min_leaf_weight)),
        slots_(bins.n),
        moved_(bins.n),
        moved_slots_(bins.n),
        terms_(bins.n),
        moved_terms_(bins.n) {}

  void Grow(GrownTree<T> tree) {
    std::fill_n(slots_.data(), bins_.n, 0);
    if (point_.IsUsable() && depth_ > 0) {
      Plant();
      for (int level = 0; level < depth_ && SplitLevel(level); ++level) {
      }
    }
    for (Index i = 0; i < bins_.n; ++i) tree.leaves[i] = leaves_[slots_[i]].number;
    WriteNodes(tree);
  }

 private:
  // One column's additions wait for each other when rows share a cell, and several overlap.
  static constexpr int kGroup = 4;

  struct Leaf {
    int number = 0;
    int link = 0;     // The entry of `links_` that names it.
    int sibling = 0;  // The slot that it was split from.
    double weight = std::numeric_limits<double>::infinity();
  };

  // A column's last cell holds its missing values.
  int Width(Index j) const { return starts_[j + 1] - starts_[j]; }
  Sums* Histogram(Index j, Index slot) const {
    return &histograms_[(starts_[j] << (depth_ - 1)) + slot * Width(j)];
  }
  const uint8_t* Column(Index j) const { return bins_.by_column + j * bins_.column_stride; }
  bool CanSplit(const Leaf& leaf) const { return leaf.weight >= 2 * limits_.leaf_weight; }
  Cuts<Sums> CutsOf(Index j, Index slot) const {
    return {Histogram(j, slot),    Width(j), Width(j) - 1, features_.is_categorical[j] != 0,
            features_.monotone[j], limits_};
  }

  void Plant() {
    for (Index j = 0; j < bins_.p; ++j) {
      starts_.push_back(starts_[j] + BinsInUse(Column(j), bins_.n, bins_.n_bins) + 1);
    }
    histograms_ = Scratch<Sums>(starts_.back() << (depth_ - 1));
    for (Index i = 0; i < bins_.n; ++i) {
      if (!(rows_.weights[i] > 0)) continue;
      terms_[i] = point_.Quantised<Sums>(rows_, i);
      moved_[n_moved_++] = i;
    }
  }

  bool SplitLevel(int level) {
    for (Index k = 0; k < n_moved_; ++k) {
      moved_terms_[k] = terms_[moved_[k]], moved_slots_[k] = slots_[moved_[k]];
    }
    std::vector<double> merits(bins_.p);
    std::vector<int> cuts(bins_.p);
    const Threads threads = threads_.Worth((n_moved_ + 100 * leaves_.size()) * bins_.p);
    threads.ForBlocks(bins_.p, kGroup, [&](Index, Index first, Index size) {
      SumNewSlots<kGroup>(first, size);
      for (Index j = first; j < first + size; ++j) {
        const T factor = features_.GainFactors(level)[j];
        if (factor > 0) merits[j] = factor * Pool(j, cuts[j]);
      }
    });
    n_summed_ = leaves_.size();
    const Index feature = BestFeature(merits.data(), bins_.p, limits_);
    if (feature >= 0) Divide(feature, cuts[feature], level);
    return feature >= 0;
  }

  template <int kColumns>
  void SumNewSlots(Index first, Index n_columns) const {
    if constexpr (kColumns > 1) {
      if (n_columns < kColumns) return SumNewSlots<kColumns - 1>(first, n_columns);
    }
    std::array<Sums*, kColumns> sums;
    std::array<Index, kColumns> widths;
    for (int j = 0; j < kColumns; ++j) {
      sums[j] = Histogram(first + j, 0), widths[j] = Width(first + j);
      std::fill(Histogram(first + j, n_summed_), Histogram(first + j, leaves_.size()), Sums{});
    }
    Vectorised([=, columns = Column(first), stride = bins_.column_stride, rows = moved_.data(),
                slots = moved_slots_.data(), terms = moved_terms_.data(), n = n_moved_,
                leaves = leaves_.data(), n_old = std::max(n_summed_, 1),
                n_slots = int(leaves_.size())]() JAXFIT_INLINE {
      for (Index k = 0; k < n; ++k) {
        const Sums term = terms[k];
        const Index slot = slots[k];
        const uint8_t* bins = columns + rows[k];
#pragma GCC unroll 4
        for (int j = 0; j < kColumns; ++j) {
          sums[j][slot * widths[j] + std::min<Index>(bins[j * stride], widths[j] - 1)] += term;
        }
      }
      for (int j = 0; j < kColumns; ++j) {
        for (int slot = n_old; slot < n_slots; ++slot) {
          Sums *rest = sums[j] + leaves[slot].sibling * widths[j],
               *part = sums[j] + slot * widths[j];
          for (Index bin = 0; bin < widths[j]; ++bin) rest[bin] -= part[bin];
        }
      }
    });
  }

  // The most that the leaves gain together from feature `j`, and the `cut` that does so. Each takes
  // its own set of a categorical feature's levels.
  double Pool(Index j, int& cut) const {
    double gains[kMaxBins];
    const int n = Width(j) - 1;
    std::fill_n(gains, n, 0);
    for (size_t slot = 0; slot < leaves_.size(); ++slot) {
      if (!CanSplit(leaves_[slot])) continue;
      const Cuts<Sums> own = CutsOf(j, slot);
      if (features_.is_categorical[j]) {
        gains[0] += std::max(own.Merit(), 0.0);
      } else {
        own.AddGains(gains);
      }
    }
    const double best = *std::max_element(gains, gains + n);
    while (gains[cut] < limits_.Tied(best)) ++cut;
    return best;
  }

  void Divide(Index j, int cut, int level) {
    const int width = Width(j), n_slots = leaves_.size();
    std::vector<uint16_t> destinations(n_slots * width);
    for (int slot = 0; slot < n_slots; ++slot) {
      std::fill_n(&destinations[slot * width], width, slot);
      const Choice choice = CanSplit(leaves_[slot]) ? ChoiceOf(j, slot, cut) : Choice{};
      if (!(choice.gain > limits_.gain)) continue;
      const int lighter = choice.weights[1] < choice.weights[0], first = leaves_[slot].number;
      const auto sides = choice.split.Sides(width);
      for (int bin = 0; bin < width; ++bin) {
        if (sides[bin] == lighter) destinations[slot * width + bin] = leaves_.size();
      }
      links_[leaves_[slot].link] = nodes_.size();
      nodes_.push_back(choice), nodes_.back().split = choice.split.Widened(width, bins_.n_bins);
      Leaf halves[2];
      for (int side : {0, 1}) {
        const int number = first + side * (room_.n_leaves >> (level + 1));
        halves[side] = {number, int(links_.size()), slot, choice.weights[side]};
        links_.push_back(~number);
      }
      leaves_[slot] = halves[!lighter], leaves_.push_back(halves[lighter]);
    }
    Index n_moved = 0;
    const uint8_t* column = Column(j);
    for (Index i = 0; i < bins_.n; ++i) {
      slots_[i] = destinations[slots_[i] * width + std::min<int>(column[i], width - 1)];
      moved_[n_moved] = i, n_moved += (slots_[i] >= n_slots) & (rows_.weights[i] > 0);
    }
    n_moved_ = n_moved;
  }

  Choice ChoiceOf(Index j, Index slot, int cut) const {
    const Cuts<Sums> own = CutsOf(j, slot);
    if (!features_.is_categorical[j]) return own.At(j, cut);
    return own.Merit() > limits_.gain ? own.Choose(j) : Choice{};
  }

  // A leaf may wait for a later level, so the nodes were not made in breadth-first order.
  void WriteNodes(GrownTree<T> tree) const {
    std::vector<int> queue(!nodes_.empty(), 0);
    for (size_t i = 0; i < queue.size(); ++i) {
      tree.splits.Set(i, nodes_[queue[i]].split);
      tree.root_gains[i] = point_.RootGain(nodes_[queue[i]].gain);
      for (int side : {0, 1}) {
        const int child = links_[1 + 2 * queue[i] + side];
        tree.children[2 * i + side] = child < 0 ? child : int(queue.size());
        if (child >= 0) queue.push_back(child);
      }
    }
    tree.Clear(queue.size(), room_.n_leaves - 1);
  }

  Threads threads_;
  Bins bins_;
  Gradients<T> rows_;
  Features<T> features_;
  Room room_;
  int depth_;
  FixedPoint point_;
  Limits limits_;
  Scratch<uint16_t> slots_;  // Each row's.
  Scratch<uint32_t> moved_;  // The rows that count in slots that have yet to be summed.
  Scratch<uint16_t> moved_slots_;
  Scratch<Sums> terms_, moved_terms_, histograms_;
  Index n_moved_ = 0;
  int n_summed_ = 0;
  std::vector<Index> starts_{0};
  std::vector<Leaf> leaves_{Leaf{}};  // By slot.
  std::vector<Choice> nodes_;
  std::vector<int> links_{~0};  // The root, and then each node's two children.
};

}  // namespace jaxfit
