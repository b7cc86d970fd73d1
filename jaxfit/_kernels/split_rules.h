// The formulas that choose a split, for the C++ and the CUDA kernels alike.
//
// `reference/search.py` is their specification. CUDA's run-time compiler has no standard library,
// so this includes nothing.
#pragma once

namespace jaxfit {

constexpr int kMaxBins = 256, kSetWords = kMaxBins / 32;

// The power of two that makes `total` fill 60 bits. Whole weights then stay exact, and no number
// of rows can overflow a sum.
inline double PerUnit(double total) {
  return total > 0 && total <= 0x1.fffffffffffffp1023 ? ldexp(1.0, 59 - ilogb(total)) : 0;
}

// The weighted sums of some rows' gradients, of ones and of their hessians.
struct RowSums {
  double gradient, weight, hessian;
};

// What a split must reach, in the units of a histogram's integers.
struct Limits {
  double leaf_weight, gain;
  double noise;       // What a blind split would gain on average, were there no signal.
  double rounding;    // The relative difference that is put down to rounding.
  double per_weight;  // The integer that stands for a weight of 1.

  // The fall in the sum of squares from dividing rows whose hessians total `hessian`. The right
  // step less the left must not have the opposite sign of `direction`, and each side must fill a
  // leaf, unless those limits are known to hold. Otherwise it is zero. Nothing branches, so that a
  // loop over cuts can be vectorised.
  template <bool kLimitsHold = false>
  __attribute__((always_inline)) double Gain(RowSums left, RowSums right, double hessian,
                                             double direction) const {
    // The right step less the left, times both hessians. This form of the gain subtracts two means,
    // where the usual one subtracts their squares.
    const double rise = left.gradient * right.hessian - right.gradient * left.hessian;
    const double divisor = left.hessian * right.hessian * hessian;
    const bool is_allowed = kLimitsHold ? divisor > 0
                                        : (left.weight >= leaf_weight) &
                                              (right.weight >= leaf_weight) & (left.hessian > 0) &
                                              (right.hessian > 0) & (direction * rise >= 0);
    const double fall = rise * rise / divisor;
    return is_allowed ? fall : 0;
  }

  // In the order of their steps, the best set of a category's levels is a cut. Each step is drawn
  // towards the node's, so that rare levels do not take the extremes.
  double LevelStep(RowSums level, RowSums node) const {
    const double prior = leaf_weight / 2 * node.hessian / node.weight;
    const double mean = node.gradient / node.hessian;
    return (level.hessian * mean - level.gradient) / (level.hessian + prior);
  }

  // What a category gains by chance beyond a numeric feature, which has about the luck of four
  // levels. Each level adds one `noise` to the sum of squares, and a free choice takes most of it.
  double Luck(int n_levels) const { return n_levels > 4 ? noise * (n_levels - 4) : 0; }

  // The least that ties with the `best` merit among features, or gain among leaves.
  double Tied(double best) const { return best * (1 - rounding); }

  // The same among the cuts of one feature, in a node of this `weight`. Few rows often give equal
  // gains, which rounding must not tell apart. Many rows give a smooth peak instead, whose
  // neighbouring cuts really differ in the sixth digit.
  double TiedCut(double best, double weight) const {
    const double share = 256 / (weight / per_weight);
    return best * (1 - rounding * (share > 1 ? 1 : share > 1.0 / 16 ? share : 1.0 / 16));
  }

  // Where a node has no missing values, any that come later go to the heavier side.
  bool IsHeavier(double left, double total) const { return 2 * left >= total * (1 - rounding); }

  bool IsWorthwhile(double merit) const { return merit > 0 && merit > gain; }
};

}  // namespace jaxfit
