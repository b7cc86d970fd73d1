// Which features a node may split on, and how.
#pragma once

#include <vector>

#include "threads.h"

namespace jaxfit {

template <class T>
struct Features {
  Index p, n_rows;
  const T* gain_factors;  // (n_rows, stride). Zero rules a feature out.
  const int32_t* monotone;
  const uint8_t* is_categorical;
  Index n_groups = -1;              // Negative if any features may share a branch.
  const uint8_t* groups = nullptr;  // (n_groups, stride)
  Index stride = p;

  const T* GainFactors(Index row) const { return gain_factors + row % n_rows * stride; }
};

// The splits above a node, as far as they limit its own.
class Branch {
 public:
  int level() const { return level_; }

  template <class T>
  T GainFactor(const Features<T>& features, Index j) const {
    return is_allowed_.empty() || is_allowed_[j] ? features.GainFactors(level_)[j] : 0;
  }

  // The branch below a split on `feature`, which may always be split on again.
  template <class T>
  Branch Extended(const Features<T>& features, Index feature) const {
    Branch below;
    below.level_ = level_ + 1;
    if (features.n_groups < 0) return below;
    below.is_allowed_.resize(features.p);
    below.is_allowed_[feature] = true;
    for (Index i = 0; i < (level_ ? Index(groups_.size()) : features.n_groups); ++i) {
      const uint8_t* group = level_ ? groups_[i] : features.groups + i * features.stride;
      if (!group[feature]) continue;
      below.groups_.push_back(group);
      for (Index j = 0; j < features.p; ++j) below.is_allowed_[j] |= group[j];
    }
    return below;
  }

 private:
  int level_ = 0;
  std::vector<const uint8_t*> groups_;  // Below the root, those that hold all its features.
  std::vector<uint8_t> is_allowed_;     // By feature, or empty if all are.
};

}  // namespace jaxfit
