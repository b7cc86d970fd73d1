// Choosing a node's least-squares split from its histogram.
#pragma once

#include "branch.h"
#include "histogram.h"
#include "splits.h"

namespace jaxfit {

// What a split must reach, in the units of the cells.
struct Limits {
  double leaf_weight, gain;
  double noise;  // What a blind split would gain on average, were there no signal.
  double rounding, per_weight;

  template <class T>
  static Limits Of(const FixedPoint& point, T min_leaf_weight) {
    const double rounding = RoundingLevel<T>();
    const double squares =
        point.squares * point.per_weight * (point.per_weight / point.per_hessian);
    return {min_leaf_weight * (1 - rounding) * point.per_weight, rounding * rounding * squares,
            squares / point.weight, rounding, point.per_weight};
  }
};

// Merits that differ by rounding alone tie, and the lowest feature wins. -1 means none.
inline Index BestFeature(const double* merits, Index p, const Limits& limits) {
  double best = 0;
  for (Index j = 0; j < p; ++j) best = std::max(best, merits[j]);
  if (!(best > 0 && best > limits.gain)) return -1;
  Index j = 0;
  while (!(merits[j] >= best * (1 - limits.rounding))) ++j;
  return j;
}

struct Choice {
  Split split;
  double gain = 0;  // Zero if the node does not split.
  double weights[2] = {};
};

// The gain of every cut of one feature, with the missing values on either side.
template <int kLanes>
class Cuts {
 public:
  // Of the bins before the last, only the first `n_used` are read.
  Cuts(const Cell<kLanes>* histogram, int n_bins, int n_used, bool is_categorical, int direction,
       Limits limits)
      : n_bins_(n_bins), n_used_(n_used), is_categorical_(is_categorical), limits_(limits) {
    missing_ = histogram[n_bins - 1];
    is_categorical ? AddUpLevels(histogram) : AddUpBins(histogram);
    if (n_ == 0) return;
    Cell<kLanes> total = left_[n_ - 1];
    total += missing_;
    total_weight_ = total.weight();
    Evaluate(0, n_ - 1, {}, total, direction, gains_[0]);
    gains_[0][n_ - 1] = gains_[1][n_ - 1] = 0;
    if (missing_.weight() <= 0) return;
    Evaluate(0, n_ - 1, missing_, total, direction, gains_[1]);
    // Setting the missing values apart is the last cut alone, so that unseen values stay with the
    // other values. They have no place in the order, so no direction binds it.
    Evaluate(n_ - 1, n_, {}, total, 0, gains_[0]);
  }

  // Each level adds one `noise` to the sum of squares, of which a free choice of levels takes most.
  // A numeric feature has about the luck of four levels.
  double Merit() const {
    return best_ - (is_categorical_ && n_ > 4 ? limits_.noise * (n_ - 4) : 0);
  }

  // The first cut that ties with the best, which must have a positive gain.
  Choice Choose(int feature) const {
    const double tied = Tied(best_);
    int k = 0;
    while (k + 1 < n_ && Gain(k) < tied) ++k;
    return Made(feature, k, best_);
  }

  // Adds the gain of a cut after each bin of a numeric feature, whether or not that is empty.
  void AddGains(double* gains) const {
    for (int k = 0; k + 1 < n_; ++k) {
      for (int bin = bins_[k]; bin < bins_[k + 1]; ++bin) gains[bin] += Gain(k);
    }
    if (n_ > 0) gains[n_bins_ - 2] += Gain(n_ - 1);
  }

  // One of those cuts.
  Choice At(int feature, int cut) const {
    const int k = std::upper_bound(bins_, bins_ + n_, cut) - bins_ - 1;
    if (k < 0 || (k + 1 == n_ && cut < n_bins_ - 2) || !(Gain(k) > 0)) return {};
    Choice choice = Made(feature, k, Gain(k));
    choice.split.cut = cut;
    return choice;
  }

 private:
  double Gain(int k) const {
    return missing_.weight() > 0 ? std::max(gains_[0][k], gains_[1][k]) : gains_[0][k];
  }

  // Few rows often give equal gains, which rounding must not tell apart. Many rows give a smooth
  // peak instead, whose neighbouring cuts really differ in the sixth digit.
  double Tied(double gain) const {
    const double rows = total_weight_ / limits_.per_weight;
    return gain * (1 - limits_.rounding * std::min(1.0, std::max(1.0 / 16, 256 / rows)));
  }

  Choice Made(int feature, int k, double gain) const {
    Choice choice{{feature, k + 1 == n_ ? n_bins_ - 2 : bins_[k]}, gain};
    const double left = left_[k].weight();
    const bool is_heavier = 2 * left >= total_weight_ * (1 - limits_.rounding);
    choice.split.missing_left = missing_.weight() > 0 ? gains_[0][k] < Tied(gain) : is_heavier;
    choice.weights[0] = left + (choice.split.missing_left ? missing_.weight() : 0);
    choice.weights[1] = total_weight_ - choice.weights[0];
    if (is_categorical_) {
      // Levels that the node lacks go with the missing values.
      auto& set = choice.split.left_levels;
      for (int bin = 0; choice.split.missing_left && bin < n_bins_; ++bin)
        set[bin / 32] |= 1u << bin % 32;
      for (int i = 0; i < n_; ++i) {
        if ((i <= k) != choice.split.missing_left) set[bins_[i] / 32] ^= 1u << bins_[i] % 32;
      }
      choice.split.cut = -1;
    }
    return choice;
  }

  // A cut after an empty bin would repeat the one before it.
  void AddUpBins(const Cell<kLanes>* histogram) {
    Vectorised([=, n_used = n_used_]() JAXFIT_INLINE {
      Cell<kLanes> sum = {};
      Index n = 0;
#pragma GCC unroll 4
      for (int bin = 0; bin < n_used; ++bin) {
        sum += histogram[bin];
        left_[n] = sum, bins_[n] = bin;
        n += histogram[bin].weight() > 0;
      }
      n_ = n;
    });
  }

  // In the order of their means, the best set of levels is a cut.
  void AddUpLevels(const Cell<kLanes>* histogram) {
    Cell<kLanes> total = missing_, sum = {};
    for (int bin = 0; bin < n_used_; ++bin) total += histogram[bin];
    // Each level is drawn towards the node's mean, so that rare ones do not take the extremes.
    const double mean = double(total.gradient()) / total.hessian();
    const double prior = limits_.leaf_weight / 2 * total.hessian() / total.weight();
    std::pair<uint64_t, int> order[kMaxBins];
    for (int bin = 0; bin < n_used_; ++bin) {
      const Cell<kLanes>& level = histogram[bin];
      const double step = (level.hessian() * mean - level.gradient()) / (level.hessian() + prior);
      if (level.weight() > 0) order[n_++] = {OrderedBits(step), bin};
    }
    std::sort(order, order + n_);
    for (int i = 0; i < n_; ++i) {
      sum += histogram[order[i].second];
      left_[i] = sum, bins_[i] = order[i].second;
    }
  }

  void Evaluate(int first, int end, const Cell<kLanes>& extra, const Cell<kLanes>& total,
                double direction, double* gains) {
    const double g = total.gradient(), w = total.weight(), h = total.hessian();
    const int64_t extra_g = extra.gradient(), extra_w = extra.weight(), extra_h = extra.hessian();
    Vectorised([=, least = limits_.leaf_weight]() JAXFIT_INLINE {
      const Cell<kLanes>* __restrict left = left_;
      double* __restrict out = gains;
      int64_t best = BitCast<int64_t>(best_);
      for (int k = first; k < end; ++k) {
        const double left_g = left[k].gradient() + extra_g, left_w = left[k].weight() + extra_w;
        const double left_h = kLanes > 2 ? left[k].hessian() + extra_h : left_w,
                     right_h = h - left_h;
        // The right step less the left, times both hessians. This form of the gain subtracts two
        // means, where the usual one subtracts their squares.
        const double rise = left_g * right_h - (g - left_g) * left_h;
        const bool is_allowed = (left_w >= least) & (w - left_w >= least) & (left_h > 0) &
                                (right_h > 0) & (direction * rise >= 0);
        const double gain = rise * rise / (left_h * right_h * h);
        out[k] = is_allowed ? gain : 0;
        best = std::max(best, BitCast<int64_t>(out[k]));
      }
      best_ = BitCast<double>(best);
    });
  }

  int n_bins_, n_used_, n_ = 0;
  bool is_categorical_;
  Limits limits_;
  double best_ = 0, total_weight_ = 0;
  Cell<kLanes> missing_, left_[kMaxBins];
  int32_t bins_[kMaxBins];
  double gains_[2][kMaxBins];
};

template <int kLanes, class T>
struct SplitSearch {
  Features<T> features;
  Limits limits;
  int n_bins;
  std::vector<int> n_used = std::vector<int>(features.p, n_bins - 1);  // By feature.

  Cuts<kLanes> CutsOf(const Cell<kLanes>* histogram, Index j) const {
    return {histogram + j * kColumnCells, n_bins, n_used[j], features.is_categorical[j] != 0,
            features.monotone[j],         limits};
  }

  // No node has a bin that the root lacks. Small nodes spend their time on cells, not on rows.
  void LearnBinsInUse(const Cell<kLanes>* root) {
    for (Index j = 0; j < features.p; ++j) {
      while (n_used[j] > 1 && root[j * kColumnCells + n_used[j] - 1].weight() <= 0) --n_used[j];
    }
  }

  // What feature `j` of a node is compared with the others by.
  double Merit(const Cell<kLanes>* histogram, Index j, T gain_factor) const {
    return gain_factor > 0 ? gain_factor * CutsOf(histogram, j).Merit() : 0;
  }

  Choice Choose(const Cell<kLanes>* histogram, const double* merits) const {
    const Index j = BestFeature(merits, features.p, limits);
    return j < 0 ? Choice{} : CutsOf(histogram, j).Choose(j);
  }
};

}  // namespace jaxfit
