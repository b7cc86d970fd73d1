// Choosing a node's least-squares split from its histogram.
#pragma once

#include "branch.h"
#include "histogram.h"
#include "splits.h"

namespace jaxfit {

template <class T>
Limits LimitsOf(const FixedPoint& point, T min_leaf_weight) {
  const double rounding = RoundingLevel<T>();
  const double squares = point.squares * point.per_weight * (point.per_weight / point.per_hessian);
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

  double Merit() const { return best_ - (is_categorical_ ? limits_.Luck(n_) : 0); }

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

  double Tied(double gain) const { return limits_.TiedCut(gain, total_weight_); }

  Choice Made(int feature, int k, double gain) const {
    Choice choice{{feature, k + 1 == n_ ? n_bins_ - 2 : bins_[k]}, gain};
    const double left = left_[k].weight();
    const bool is_heavier = limits_.IsHeavier(left, total_weight_);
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

  void AddUpLevels(const Cell<kLanes>* histogram) {
    Cell<kLanes> total = missing_, sum = {};
    for (int bin = 0; bin < n_used_; ++bin) total += histogram[bin];
    const auto sums = [](const Cell<kLanes>& cell) {
      return RowSums{double(cell.gradient()), double(cell.weight()), double(cell.hessian())};
    };
    std::pair<uint64_t, int> order[kMaxBins];
    for (int bin = 0; bin < n_used_; ++bin) {
      const Cell<kLanes>& level = histogram[bin];
      const double step = limits_.LevelStep(sums(level), sums(total));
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
    const auto evaluate = [=](auto to_double) {
      Vectorised([=, limits = limits_]() JAXFIT_INLINE {
        const Cell<kLanes>* __restrict left = left_;
        double* __restrict out = gains;
        int64_t best = BitCast<int64_t>(best_);
        for (int k = first; k < end; ++k) {
          const double left_g = to_double(left[k].gradient() + extra_g);
          const double left_w = to_double(left[k].weight() + extra_w);
          const double left_h = kLanes > 2 ? to_double(left[k].hessian() + extra_h) : left_w;
          const RowSums right{g - left_g, w - left_w, h - left_h};
          out[k] = limits.Gain({left_g, left_w, left_h}, right, h, direction);
          best = std::max(best, BitCast<int64_t>(out[k]));
        }
        best_ = BitCast<double>(best);
      });
    };
    if (VectorBits() == 256) return evaluate([](int64_t x) JAXFIT_INLINE { return ByHalves(x); });
    evaluate([](int64_t x) JAXFIT_INLINE { return double(x); });
  }

  // `double(x)` to the bit. AVX2 has no such conversion, so a loop with one would not vectorise.
  // Each half of `x` is written into the digits of a large power of two, which is then subtracted.
  JAXFIT_INLINE static double ByHalves(int64_t x) {
    const double high = BitCast<double>((uint64_t(x) >> 32) ^ 0x4530000080000000);
    const double low = BitCast<double>((uint64_t(x) & 0xffffffff) | 0x4330000000000000);
    return (high - (0x1p84 + 0x1p63 + 0x1p52)) + low;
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
