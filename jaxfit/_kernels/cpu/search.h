// Choosing a node's least-squares split from its histogram.
#pragma once

#include "branch.h"
#include "histogram.h"
#include "splits.h"

namespace jaxfit {

template <class T>
Limits LimitsOf(const FixedPoint& point, T min_leaf_weight) {
  const double rounding = RoundingLevel<T>();
  const double squares =
      point.squares * point.per_gradient * (point.per_gradient / point.per_hessian);
  return {min_leaf_weight * (1 - rounding) * point.per_weight, rounding * rounding * squares,
          squares / point.weight, rounding, point.per_weight};
}

// Merits that differ by rounding alone tie, and the lowest feature wins. -1 means none.
inline Index BestFeature(const double* merits, Index p, const Limits& limits) {
  double best = 0;
  for (Index j = 0; j < p; ++j) best = std::max(best, merits[j]);
  if (!limits.IsWorthwhile(best)) return -1;
  Index j = 0;
  while (!(merits[j] >= limits.Tied(best))) ++j;
  return j;
}

struct Choice {
  Split split;
  double gain = 0;  // Zero if the node does not split.
  double weights[2] = {};
};

// The gain of every cut of one feature, with the missing values on either side.
//
// Cut `k` follows bin `k`, or for a category the `k`-th level in the order of their steps. The cuts
// run from the first bin that holds a row to the last, and the last sets the missing values apart.
template <class Sums>
class Cuts {
 public:
  // Of the bins before the last, only the first `n_used` are read.
  Cuts(const Sums* histogram, int n_bins, int n_used, bool is_categorical, int direction,
       Limits limits)
      : n_bins_(n_bins), is_categorical_(is_categorical), limits_(limits) {
    missing_ = histogram[n_bins - 1];
    is_categorical ? AddUpLevels(histogram, n_used) : AddUpBins(histogram, n_used);
    if (last_ < first_) return;
    Sums total = left_[last_];
    total += missing_;
    total_ = total.sums();
    if (is_categorical || direction || missing_.weight() > 0) {
      Evaluate(first_, last_, {}, direction, gains_[0]);
    } else {
      // `AddUpBins` has left only cuts that fill both leaves.
      Evaluate<true>(first_, last_, {}, 0, gains_[0]);
    }
    gains_[0][last_] = gains_[1][last_] = 0;
    if (missing_.weight() <= 0) return;
    Evaluate(first_, last_, missing_, direction, gains_[1]);
    // Setting the missing values apart is the last cut alone, so that unseen values stay with the
    // other values. They have no place in the order, so no direction binds it.
    Evaluate(last_, last_ + 1, {}, 0, gains_[0]);
  }

  double Merit() const { return best_ - (is_categorical_ ? limits_.Luck(last_ + 1) : 0); }

  // The first cut that ties with the best, which must have a positive gain.
  Choice Choose(int feature) const {
    const double tied = Tied(best_);
    int k = first_;
    while (k < last_ && Gain(k) < tied) ++k;
    return Made(feature, k, best_);
  }

  // Adds the gain of a cut after each bin of a numeric feature.
  void AddGains(double* __restrict gains) const {
    Vectorised([=]() JAXFIT_INLINE {
      for (int k = first_, last = last_; k < last; ++k) gains[k] += Gain(k);
    });
    if (first_ <= last_) gains[n_bins_ - 2] += Gain(last_);
  }

  // One of those cuts.
  Choice At(int feature, int cut) const {
    const int k = cut == n_bins_ - 2 ? last_ : cut;
    if (k < first_ || (k >= last_ && cut < n_bins_ - 2) || !(Gain(k) > 0)) return {};
    return Made(feature, k, Gain(k));
  }

 private:
  JAXFIT_INLINE double Gain(int k) const {
    return std::max(gains_[0][k], gains_[missing_.weight() > 0][k]);
  }

  double Tied(double gain) const { return limits_.TiedCut(gain, total_.weight); }

  Choice Made(int feature, int k, double gain) const {
    Choice choice{{feature, k == last_ ? n_bins_ - 2 : k}, gain};
    const double left = left_[k].weight();
    const bool is_heavier = limits_.IsHeavier(left, total_.weight);
    choice.split.missing_left = missing_.weight() > 0 ? gains_[0][k] < Tied(gain) : is_heavier;
    choice.weights[0] = left + (choice.split.missing_left ? missing_.weight() : 0);
    choice.weights[1] = total_.weight - choice.weights[0];
    if (is_categorical_) {
      // Levels that the node lacks go with the missing values.
      auto& set = choice.split.left_levels;
      for (int bin = 0; choice.split.missing_left && bin < n_bins_; ++bin)
        set[bin / 32] |= 1u << bin % 32;
      for (int i = 0; i <= last_; ++i) {
        if ((i <= k) != choice.split.missing_left) set[levels_[i] / 32] ^= 1u << levels_[i] % 32;
      }
      choice.split.cut = -1;
    }
    return choice;
  }

  // The bins at each end that are too light for a leaf, even with the missing values, act as one.
  // A cut after an empty bin repeats the one before it, and so is never the first to tie.
  void AddUpBins(const Sums* histogram, int n_used) {
    const double wanted = std::ceil(limits_.leaf_weight) - missing_.weight();
    const int64_t least = wanted > 1 ? std::min(wanted, 0x1p62) : 1;
    Vectorised([=]() JAXFIT_INLINE {
      Sums sum = {}, top = {};
      Index bin = 0, last = n_used;
      while (last > 0 && top.weight() < least) top += histogram[--last];
      while (bin < last && sum.weight() + histogram[bin].weight() < least) sum += histogram[bin++];
      first_ = bin, last_ = last;
#pragma GCC unroll 8
      for (; bin < last; ++bin) sum += histogram[bin], left_[bin] = sum;
      sum += top, left_[last] = sum;
    });
  }

  void AddUpLevels(const Sums* histogram, int n_used) {
    Sums total = missing_, sum = {};
    for (int bin = 0; bin < n_used; ++bin) total += histogram[bin];
    std::pair<uint64_t, int> order[kMaxBins];
    for (int bin = 0; bin < n_used; ++bin) {
      if (histogram[bin].weight() <= 0) continue;
      order[++last_] = {OrderedBits(limits_.LevelStep(histogram[bin].sums(), total.sums())), bin};
    }
    std::sort(order, order + last_ + 1);
    for (int i = 0; i <= last_; ++i) {
      sum += histogram[order[i].second];
      left_[i] = sum, levels_[i] = order[i].second;
    }
  }

  template <bool kLimitsHold = false>
  void Evaluate(int first, int end, Sums extra, double direction, double* gains) {
    Vectorised([=, limits = limits_, total = total_]() JAXFIT_INLINE {
      const Sums* __restrict cells = left_;
      double* __restrict out = gains;
      int64_t best = BitCast<int64_t>(best_);
      for (int k = first; k < end; ++k) {
        Sums cell;
        for (int lane = 0; lane < Sums::kLanes; ++lane)
          cell.lanes[lane] = cells[k].lanes[lane] + (kLimitsHold ? 0 : extra.lanes[lane]);
        const RowSums left = cell.sums();
        const double rest = total.weight - left.weight;
        const RowSums right{total.gradient - left.gradient, rest,
                            Sums::kHasHessians ? total.hessian - left.hessian : rest};
        out[k] = limits.Gain<kLimitsHold>(left, right, total.hessian, direction);
        best = std::max(best, BitCast<int64_t>(out[k]));
      }
      best_ = BitCast<double>(best);
    });
  }

  int n_bins_, first_ = 0, last_ = -1;
  bool is_categorical_;
  Limits limits_;
  double best_ = 0;
  RowSums total_ = {};
  Sums missing_, left_[kMaxBins];
  uint8_t levels_[kMaxBins];
  double gains_[2][kMaxBins];
};

template <class Sums, class T>
struct SplitSearch {
  Features<T> features;
  Limits limits;
  int n_bins;
  std::vector<int> n_used = std::vector<int>(features.p, n_bins - 1);  // By feature.

  Cuts<Sums> CutsOf(const Sums* histogram, Index j) const {
    return {histogram + j * kColumnCells, n_bins, n_used[j], features.is_categorical[j] != 0,
            features.monotone[j],         limits};
  }

  // No node has a bin that the root lacks. Small nodes spend their time on cells, not on rows.
  void LearnBinsInUse(const Sums* root) {
    for (Index j = 0; j < features.p; ++j) {
      while (n_used[j] > 1 && root[j * kColumnCells + n_used[j] - 1].weight() <= 0) --n_used[j];
    }
  }

  // What feature `j` of a node is compared with the others by.
  double Merit(const Sums* histogram, Index j, T gain_factor) const {
    return gain_factor > 0 ? gain_factor * CutsOf(histogram, j).Merit() : 0;
  }

  Choice Choose(const Sums* histogram, const double* merits) const {
    const Index j = BestFeature(merits, features.p, limits);
    return j < 0 ? Choice{} : CutsOf(histogram, j).Choose(j);
  }
};

}  // namespace jaxfit
