// Finding nodes' splits in a sparse table, in time and memory that follow its entries.
//
// A histogram lists only the cells that the node's entries fill, of the features that it could
// still split on. The cell of the absent entries is what those leave of the node's total. Sums are
// the same integers as a dense table's, and so the tree is the same.
#pragma once

#include "node.h"

namespace jaxfit {

template <class Sums, class T>
class SparseFinder {
  struct Feature {
    int32_t number, n_cells;
    double merit;
  };

  // A histogram of one slab of columns. Each feature's cells follow those of the one before.
  struct Part {
    std::vector<Feature> features;
    Scratch<Sums> cells;
    Scratch<uint8_t> places;  // Each cell's bin, or `n_used` for that of the missing values.
    Index n_cells = 0;
    Sums total = {};
    double best = 0;
  };

 public:
  using Table = SparseBins;
  using Histogram = std::unique_ptr<Part[]>;
  using Node = jaxfit::Node<Histogram>;
  using Pair = jaxfit::Pair<Node>;
  static constexpr bool kIsReentrant = false;  // All nodes share `sums_`.

  SparseFinder(Threads threads, SparseBins bins, Gradients<T> rows, FixedPoint point,
               const SplitSearch<Sums, T>& search)
      : bins_(bins), rows_(rows), point_(point), search_(search), first_cells_(bins.p + 1) {
    for (Index j = 0; j < bins.p; ++j) first_cells_[j + 1] = first_cells_[j] + NumUsed(j) + 1;
    sums_ = Scratch<Sums>(first_cells_.back());
    // Every slab looks at every row, so short rows are not worth many.
    const Index n_entries = bins.row_starts[bins.n];
    const Index n_slabs = std::min(threads.count(), 1 + n_entries / (2 * bins.n + 1));
    std::vector<int32_t> sample(std::min<Index>(n_entries, 64 * n_slabs));
    for (size_t k = 0; k < sample.size(); ++k) sample[k] = bins.columns[ScatteredRow(k, n_entries)];
    std::sort(sample.begin(), sample.end());
    for (Index s = 1; s < n_slabs; ++s) slabs_.push_back(sample[s * sample.size() / n_slabs]);
    slabs_.push_back(bins.p);
  }

  Index Cost(const Node& node) const {
    return 20 * node.Size() + 5 * node.histogram[0].n_cells * n_slabs();
  }

  // Leaves share no entries, so all their histograms together are no larger than the table.
  bool MayWait(const Node&) const { return true; }

  // Only the root has no sibling.
  void Find(Threads threads, const std::vector<Pair>& pairs) const {
    for (const Pair& pair : pairs) pair.summed->histogram = std::make_unique<Part[]>(n_slabs());
    threads.For(n_slabs(), [&](Index slab) {
      for (const Pair& pair : pairs) {
        pair.sibling ? FindPair(*pair.summed, *pair.sibling, slab) : FindRoot(*pair.summed, slab);
      }
    });
    for (const Pair& pair : pairs) {
      for (Node* node : {pair.summed, pair.sibling}) {
        if (node && node->is_searched) node->choice = Choose(node->histogram.get());
      }
    }
  }

 private:
  Index n_slabs() const { return slabs_.size() - 1; }
  int NumUsed(Index j) const { return std::min<int>(bins_.n_used[j], bins_.n_bins - 1); }

  void FindRoot(Node& root, Index slab) const {
    const Index first = first_cells_[slabs_[slab]], end = first_cells_[slabs_[slab + 1]];
    std::fill(sums_.data() + first, sums_.data() + end, Sums{});
    if (first == end) return;
    Part& part = root.histogram[slab] = Summed(root, slab, end - first);
    for (Index j = slabs_[slab]; j < slabs_[slab + 1]; ++j) {
      Append(root, part, j, NumUsed(j) + 1,
             [sums = &sums_[first_cells_[j]]](int k) { return std::pair(k, sums[k]); });
    }
  }

  // Only the parent's cells of `sums_` are cleared and read. Its histogram shrinks in place.
  void FindPair(Node& summed, Node& sibling, Index slab) const {
    Part& rest = sibling.histogram[slab];
    const std::vector<Feature> features = std::exchange(rest.features, {});
    rest.best = 0;
    if (features.empty()) return;
    const uint8_t* places = rest.places.data();
    for (const Feature& feature : features) {
      Sums* sums = &sums_[first_cells_[feature.number]];
      for (int k = 0; k < feature.n_cells; ++k) sums[*places++] = {};
    }
    Part& part = summed.histogram[slab] = Summed(summed, slab, rest.n_cells);
    rest.total -= part.total, rest.n_cells = 0;
    rest.features.reserve(features.size());
    places = rest.places.data();
    const Sums* cells = rest.cells.data();
    for (const Feature& feature : features) {
      const Sums* sums = &sums_[first_cells_[feature.number]];
      Append(summed, part, feature.number, feature.n_cells,
             [=](int k) { return std::pair(places[k], sums[places[k]]); });
      Append(sibling, rest, feature.number, feature.n_cells, [=](int k) {
        Sums cell = cells[k];
        cell -= sums[places[k]];
        return std::pair(places[k], cell);
      });
      places += feature.n_cells, cells += feature.n_cells;
    }
  }

  // Adds the node's entries to `sums_`, and makes room for the cells that they may have filled.
  Part Summed(const Node& node, Index slab, Index most_cells) const {
    Part part;
    Index n_entries = 0;
    Vectorised([&, bins = bins_, first_cells = first_cells_.data(), sums = sums_.data(),
                first = slabs_[slab], end = slabs_[slab + 1]]() JAXFIT_INLINE {
      // Cells are listed a batch ahead of their sums, so that they have time to reach the cache.
      constexpr int kAhead = 32;
      Sums spare = {}, terms[kAhead] = {}, total = {}, *cells[kAhead];
      std::fill_n(cells, kAhead, &spare);
      size_t count = 0;
      for (Index s = 0; s < node.n_shards(); ++s) {
        const Rows rows = node.Shard(s);
        for (Index i = 0; i < rows.n; ++i) {
          const Index row = rows.numbers[i];
          const Sums term = point_.Quantised<Sums>(rows_, row);
          total += term;
          const Index stop = end < bins.p ? bins.FirstFrom(row, end) : bins.row_starts[row + 1];
          for (Index k = first ? bins.FirstFrom(row, first) : bins.row_starts[row]; k < stop; ++k) {
            const Index j = std::clamp(bins.columns[k], first, end - 1), at = count++ % kAhead;
            *cells[at] += terms[at];
            cells[at] = sums + std::min(first_cells[j] + bins.bins[k], first_cells[j + 1] - 1);
            terms[at] = term;
            __builtin_prefetch(cells[at], 1);
          }
        }
      }
      for (int at = 0; at < kAhead; ++at) *cells[at] += terms[at];
      part.total = total, n_entries = count;
    });
    const Index room = std::min(n_entries, most_cells) + 1;
    part.cells = Scratch<Sums>(room), part.places = Scratch<uint8_t>(room);
    return part;
  }

  // Lists those of `n` places and cells that have weight, if feature `j` can split the node.
  template <class CellAt>
  void Append(const Node& node, Part& part, Index j, int n, CellAt cell_at) const {
    if (!node.is_searched) return;
    Sums *cells = &part.cells[part.n_cells], stored = {};
    uint8_t* places = &part.places[part.n_cells];
    int n_kept = 0;
    for (int k = 0; k < n; ++k) {
      const auto [place, cell] = cell_at(k);
      places[n_kept] = place, cells[n_kept] = cell, stored += cell;
      n_kept += cell.weight() > 0;
    }
    // One side of any split has no absent entry.
    if (n_kept == 0 || stored.weight() < search_.limits.leaf_weight) return;
    const double factor = node.branch.GainFactor(search_.features, j);
    Feature feature{int32_t(j), n_kept, 0};
    if (factor > 0 && !(factor * MostGain(cells, n_kept, stored, part.total) < 0.999 * part.best)) {
      feature.merit = factor * CutsOf(feature, cells, places, part.total).Merit();
      part.best = std::max(part.best, feature.merit);
    }
    part.features.push_back(feature), part.n_cells += n_kept;
  }

  // No split gains more than a leaf for every cell would. That rules most features out cheaply.
  static double MostGain(const Sums* cells, int n, const Sums& stored, const Sums& total) {
    const RowSums all = total.sums();
    const double mean = all.gradient / all.hessian;
    double squares = 0;
    for (int k = 0; k < n; ++k) {
      const RowSums cell = cells[k].sums();
      const double excess = cell.gradient - mean * cell.hessian;
      squares += excess * excess / cell.hessian;
    }
    return squares * all.hessian / (all.hessian - stored.sums().hessian);
  }

  Cuts<Sums> CutsOf(Feature feature, const Sums* cells, const uint8_t* places,
                    const Sums& total) const {
    const int j = feature.number, n_used = NumUsed(j), missing = bins_.n_bins - 1;
    const auto bin = [=](int place) { return place < n_used ? place : missing; };
    Sums column[kMaxBins], rest = total;
    std::fill_n(column, n_used, Sums{}), column[missing] = {};
    for (int k = 0; k < feature.n_cells; ++k) column[bin(places[k])] = cells[k], rest -= cells[k];
    column[bin(bins_.absent[j])] += rest;
    const Features<T>& features = search_.features;
    return {
        column,        bins_.n_bins, n_used, features.is_categorical[j] != 0, features.monotone[j],
        search_.limits};
  }

  // As `BestFeature` does.
  Choice Choose(const Part* parts) const {
    double best = 0;
    for (Index slab = 0; slab < n_slabs(); ++slab) best = std::max(best, parts[slab].best);
    if (!(best > 0 && best > search_.limits.gain)) return {};
    for (const Part* part = parts;; ++part) {
      Index at = 0;
      for (const Feature& feature : part->features) {
        if (feature.merit >= search_.limits.Tied(best)) {
          return CutsOf(feature, &part->cells[at], &part->places[at], part->total)
              .Choose(feature.number);
        }
        at += feature.n_cells;
      }
    }
  }

  SparseBins bins_;
  Gradients<T> rows_;
  FixedPoint point_;
  const SplitSearch<Sums, T>& search_;
  std::vector<Index> first_cells_;    // Of each column, in `sums_`.
  std::vector<int32_t> slabs_ = {0};  // The first column of each, and then `p`.
  Scratch<Sums> sums_;
};

}  // namespace jaxfit
