// SHAP values by quadrature, in one pass down and up a tree for each row.
//
// Let each column be known with probability t. Of a branch, the splits on column j then let a row
// through with the chance f = s*t + w*(1 - t), where s is 1 if the row passes them all and w is the
// share of the training weight that does. A leaf contributes G = value * (the product of the f),
// and gives column j the integral of G * (s - w) / f over t from 0 to 1.
//
// Each edge multiplies G by the change in its column's f. On the way back up, it credits its column
// with the sum of G below it, times the change in (s - w) / f. So the work is linear in the edges.
#pragma once

#include "forest.h"
#include "tables.h"

namespace jaxfit {

// `(2, size)`: points strictly between 0 and 1, and then their weights.
struct Quadrature {
  const double* table;
  Index size;
};

// Explains one tree after another, for one block of rows.
class TreeExplainer {
 public:
  // The block is `n` of the rows of `bins`, from the `first` on, and their first `p` columns.
  TreeExplainer(const Forest<double>& forest, const double* weights, Quadrature rule,
                const Bins& bins, Index first, int n, Index p)
      : forest_(forest),
        weights_(weights),
        rule_(rule),
        bins_(bins),
        first_(first),
        n_(n),
        used_(p),
        codes_(n),
        patterns_(n) {}

  // Adds a tree's values for column `j` to the `n` numbers from `out + j * bins.n` on.
  void Add(Index tree, double* out) {
    const int32_t* children = forest_.children + 2 * forest_.Root(tree);
    const Index size = forest_.CheckedSize(tree, used_.places.size());
    if (children[0] == children[1]) return;
    ListEdges(tree, size);
    FindPatterns(tree, size);
    const Index n_patterns = examples_.size(), n_columns = used_.features.size();
    values_.assign(n_columns * n_patterns, 0);
    for (Index point = 0; point < rule_.size; point += kPoints) {
      SetFactors(point);
      for (Index i = 0; i < n_patterns; i += kBatch) Integrate(i, std::min(kBatch, n_patterns - i));
    }
    for (Index place = 0; place < n_columns; ++place) {
      double* __restrict column = out + used_.features[place] * bins_.n;
      const double* values = &values_[place * n_patterns];
#pragma GCC unroll 4
      for (int r = 0; r < n_; ++r) column[r] += values[patterns_[r]];
    }
  }

 private:
  static constexpr Index kPoints = 4, kBatch = 32;

  // A function of t, at `kPoints` of the rule's points.
  struct alignas(32) Curve {
    typedef double Points __attribute__((vector_size(8 * kPoints)));
    Points at;
  };

  // At an edge a row has failed an earlier split on the column, or fails this one, or passes.
  enum State : uint8_t { kFailed, kFails, kPasses };

  struct Edge {
    Index node;
    int32_t child;
    bool is_left;
    int place;             // Its column's place in `used_`.
    int depth;             // 1 for an edge from the root.
    int earlier;           // The depth of the last edge above it on that column, or 0.
    double share, before;  // The share of its node's weight that it takes, and w above it.
  };

  // By `State`: what an edge multiplies G by, and the weighted change in (s - w) / f.
  struct Factors {
    Curve ratio[3], credit[3];
  };

  const uint8_t* Column(int place) const {
    return bins_.by_column + used_.features[place] * bins_.n + first_;
  }

  // Lists the edges depth first.
  void ListEdges(Index tree, Index size) {
    const Index root = forest_.Root(tree);
    const int32_t* children = forest_.children + 2 * root;
    leaf_values_ = forest_.values + tree * forest_.n_leaves;
    node_weights_.resize(size);
    const auto weight = [&](int32_t at) {
      return at < 0 ? weights_[tree * forest_.n_leaves + ~at] : node_weights_[at];
    };
    for (Index i = size; i--;) {
      node_weights_[i] = weight(children[2 * i]) + weight(children[2 * i + 1]);
    }
    for (const int32_t j : std::exchange(used_.features, {})) used_.places[j] = -1;
    edges_.clear(), branch_.clear();
    pending_ = {{1, 1}, {0, 1}};
    while (!pending_.empty()) {
      const auto [at, depth] = pending_.back();
      pending_.pop_back();
      const int32_t feature = forest_.splits.feature[root + at / 2], child = children[at];
      used_.Add(feature);
      const double share = weight(at / 2) > 0 ? weight(child) / weight(at / 2) : 0;
      Edge edge{root + at / 2, child, at % 2 == 0, used_.places[feature], depth, 0, share, 1};
      branch_.resize(std::max<size_t>(branch_.size(), depth + 1));
      for (int d = depth - 1; d && !edge.earlier; --d) {
        const Edge& above = edges_[branch_[d]];
        if (above.place == edge.place) edge.earlier = d, edge.before = above.before * above.share;
      }
      branch_[depth] = edges_.size();
      edges_.push_back(edge);
      if (child < 0) continue;
      pending_.push_back({2 * Index{child} + 1, depth + 1});
      pending_.push_back({2 * Index{child}, depth + 1});
    }
  }

  // Rows that lie between the same thresholds in every column have the same values, so only one
  // example of each such pattern is explained. An oblivious tree has about as many as it has
  // leaves.
  void FindPatterns(Index tree, Index size) {
    examples_.clear();
    if (n_ <= kBatch / 2 || !Encode(tree, size)) {
      examples_.resize(n_);
      std::iota(examples_.begin(), examples_.end(), 0);
      patterns_ = examples_;
      return;
    }
    // Small codes index the table themselves, and others are hashed.
    const int n_bits = std::ilogb(n_) + 3;
    const bool is_hashed = n_codes_ >> n_bits;
    table_.assign(is_hashed ? 1 << n_bits : n_codes_, -1);
    for (int r = 0; r < n_; ++r) {
      uint64_t at = codes_[r];
      if (is_hashed) {
        at = at * 0x9e3779b97f4a7c15 >> (64 - n_bits);
        while (table_[at] >= 0 && codes_[examples_[table_[at]]] != codes_[r]) {
          at = (at + 1) & (table_.size() - 1);
        }
      }
      if (table_[at] < 0) table_[at] = examples_.size(), examples_.push_back(r);
      patterns_[r] = table_[at];
    }
  }

  // Gives each row a code with a digit for each column, or returns false if they need over 64 bits.
  bool Encode(Index tree, Index size) {
    starts_interval_.assign(used_.features.size(), {});
    for (Index node = forest_.Root(tree); node < forest_.Root(tree) + size; ++node) {
      auto& starts = starts_interval_[used_.places[forest_.splits.feature[node]]];
      forest_.ForThresholds(node, bins_.n_bins, [&](int bin) { starts[bin + 1] = true; });
    }
    std::fill(codes_.begin(), codes_.end(), 0);
    n_codes_ = 1;
    for (size_t place = 0; place < used_.features.size(); ++place) {
      if (n_codes_ >> 56) return false;
      uint64_t digits[kMaxBins] = {};
      for (int bin = 1; bin < kMaxBins; ++bin) {
        digits[bin] = digits[bin - 1] + starts_interval_[place][bin] * n_codes_;
      }
      n_codes_ += digits[kMaxBins - 1];
      const uint8_t* bins = Column(place);
      uint64_t* __restrict codes = codes_.data();
#pragma GCC unroll 4
      for (int r = 0, n = n_; r < n; ++r) codes[r] += digits[bins[r]];
    }
    return true;
  }

  // For the points from the `first` on. Any past the last have the weight zero.
  void SetFactors(Index first) {
    if (factors_.size() < edges_.size()) factors_.resize(edges_.size());
    Vectorised([=]() JAXFIT_INLINE {
      Curve points, weights;
      for (Index k = 0; k < kPoints; ++k) {
        const bool is_listed = first + k < rule_.size;
        points.at[k] = is_listed ? rule_.table[first + k] : 0.5;
        weights.at[k] = is_listed ? rule_.table[rule_.size + first + k] : 0;
      }
      const Curve::Points t = points.at, unknown = 1 - t, none = {}, failing = -1 / unknown;
      for (size_t e = 0; e < edges_.size(); ++e) {
        const Edge& edge = edges_[e];
        const double w = edge.before * edge.share;
        // No divisor is below t, whatever the weights.
        const Curve::Points inverse = 1 / (t + edge.before * unknown), passing = t + w * unknown;
        const Curve::Points earlier = (1 - edge.before) * inverse;
        const double value = edge.child < 0 ? leaf_values_[~edge.child] : 1;
        Factors& factors = factors_[e];
        factors.ratio[kFailed].at = none + value * edge.share;
        factors.ratio[kFails].at = value * w * unknown * inverse;
        factors.ratio[kPasses].at = value * passing * inverse;
        factors.credit[kFailed].at = none;
        factors.credit[kFails].at = weights.at * (failing - earlier);
        factors.credit[kPasses].at = weights.at * ((1 - w) / passing - earlier);
      }
    });
  }

  // Adds the terms of the current points to the values of `size` patterns, from the `first` on.
  void Integrate(Index first, Index size) {
    const Index n_columns = used_.features.size();
    batch_bins_.resize(n_columns * kBatch);
    for (Index place = 0; place < n_columns; ++place) {
      const uint8_t* bins = Column(place);
      for (Index r = 0; r < size; ++r) batch_bins_[place * kBatch + r] = bins[examples_[first + r]];
    }
    if (levels_.size() < branch_.size()) levels_.resize(branch_.size());
    if (Index(credits_.size()) < n_columns * kBatch) credits_.resize(n_columns * kBatch);
    Vectorised([=, forest = forest_, levels = levels_.data(), credits = credits_.data(),
                n_bins = bins_.n_bins]() JAXFIT_INLINE {
      const Curve::Points none = {};
      std::fill_n(levels[0].states, kBatch, kPasses);
      for (Index r = 0; r < size; ++r) {
        levels[0].product[r].at = none + 1, levels[0].sum[r].at = none;
        for (Index place = 0; place < n_columns; ++place) credits[place * kBatch + r].at = none;
      }
      for (size_t e = 0; e < edges_.size(); ++e) {
        const Edge edge = edges_[e];
        Level &level = levels[edge.depth], &above = levels[edge.depth - 1];
        SetStates(forest, edge, n_bins, &batch_bins_[edge.place * kBatch], size,
                  levels[edge.earlier].states, level.states);
        const Factors& factors = factors_[e];
        if (edge.child >= 0) {
          level.edge = e;
          for (Index r = 0; r < size; ++r) {
            level.product[r].at = above.product[r].at * factors.ratio[level.states[r]].at;
            level.sum[r].at = none;
          }
          continue;
        }
        Curve* credit = credits + edge.place * kBatch;
        for (Index r = 0; r < size; ++r) {
          const uint8_t state = level.states[r];
          const Curve::Points leaf = above.product[r].at * factors.ratio[state].at;
          above.sum[r].at += leaf, credit[r].at += leaf * factors.credit[state].at;
        }
        // Go back up as far as the node that the next edge leaves.
        const int next_depth = e + 1 < edges_.size() ? edges_[e + 1].depth : 1;
        for (Level* done = &above; done >= levels + next_depth; --done) {
          const Curve* by_state = factors_[done->edge].credit;
          credit = credits + edges_[done->edge].place * kBatch;
          for (Index r = 0; r < size; ++r) {
            const Curve::Points sum = done->sum[r].at;
            done[-1].sum[r].at += sum, credit[r].at += sum * by_state[done->states[r]].at;
          }
        }
      }
    });
    for (Index place = 0; place < n_columns; ++place) {
      for (Index r = 0; r < size; ++r) {
        const Curve& terms = credits_[place * kBatch + r];
        values_[place * examples_.size() + first + r] +=
            (terms.at[0] + terms.at[1]) + (terms.at[2] + terms.at[3]);
      }
    }
  }

  JAXFIT_INLINE static void SetStates(const Forest<double>& forest, const Edge& edge, int n_bins,
                                      const uint8_t* __restrict bins, Index size,
                                      const uint8_t* __restrict earlier,
                                      uint8_t* __restrict states) {
    const uint8_t if_left = kFails + edge.is_left, if_right = kPasses - edge.is_left;
    if (forest.splits.cut[edge.node] < 0) {
      for (Index r = 0; r < size; ++r) {
        states[r] = forest.GoesLeft(edge.node, bins[r], n_bins) ? if_left : if_right;
      }
    } else {
      const uint8_t cut = forest.splits.cut[edge.node], missing = n_bins - 1;
      const uint8_t if_missing = forest.splits.missing_left[edge.node] ? if_left : if_right;
#pragma GCC unroll 1
      for (Index r = 0; r < kBatch; ++r) {
        states[r] = bins[r] == missing ? if_missing : bins[r] <= cut ? if_left : if_right;
      }
    }
#pragma GCC unroll 1
    for (Index r = 0; r < kBatch; ++r) states[r] = earlier[r] == kPasses ? states[r] : 0;
  }

  // For one edge of the current branch and a batch of rows: the product of the f down to it, and
  // the sum of G over the leaves below it that have been visited.
  struct Level {
    Curve product[kBatch], sum[kBatch];
    uint8_t states[kBatch];
    size_t edge;
  };

  Forest<double> forest_;
  const double* weights_;
  Quadrature rule_;
  Bins bins_;
  Index first_;
  int n_;

  // The current tree.
  UsedFeatures used_;
  const double* leaf_values_ = nullptr;
  std::vector<double> node_weights_;
  std::vector<Edge> edges_;
  std::vector<size_t> branch_;                  // By depth, the last edge that was listed.
  std::vector<std::pair<Index, int>> pending_;  // Places in `children`, with their depths.
  std::vector<Factors> factors_;

  // Its patterns.
  std::vector<std::array<bool, kMaxBins>> starts_interval_;
  std::vector<uint64_t> codes_;
  uint64_t n_codes_ = 1;
  std::vector<int32_t> patterns_, examples_, table_;  // By row, by pattern and by code.
  std::vector<double> values_;                        // (columns, patterns)

  // The current batch.
  std::vector<uint8_t> batch_bins_;
  std::vector<Level> levels_;
  std::vector<Curve> credits_;
};

// Fills the first `p` columns and `n` rows of `(n_outputs, bins.p, bins.n)` values. Trees are added
// in order, so a row's bits do not depend on its block.
inline void ShapValues(Threads threads, const Forest<double>& forest, const double* weights,
                       Quadrature rule, const Bins& bins, Index n, Index p, double* values) {
  threads = threads.Worth(100 * n * forest.n_trees());
  // The longer a block, the more of its rows share a pattern.
  const Index size = std::clamp<Index>(CeilDiv(n, threads.count()), 1, 8192);
  threads.ForBlocks(n, size, [&](Index, Index first, int n_rows) {
    TreeExplainer explainer(forest, weights, rule, bins, first, n_rows, p);
    for (Index k = 0; k < forest.n_outputs; ++k) {
      double* out = values + k * bins.p * bins.n + first;
      for (Index j = 0; j < p; ++j) std::fill_n(out + j * bins.n, n_rows, 0);
      for (Index tree = k; tree < forest.n_trees(); tree += forest.n_outputs) {
        explainer.Add(tree, out);
      }
    }
  });
}

}  // namespace jaxfit
