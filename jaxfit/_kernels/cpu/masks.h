// Taking a block of rows down trees with one bit for each row, so that a vector holds 256 of them.
//
// A mask is a set of rows. The rows that go right at a node are those that reach it and lie above
// its threshold. The mask of each threshold is found once, whichever nodes and trees share it.
#pragma once

#include "forest.h"
#include "tables.h"

namespace jaxfit {

constexpr int kMaskRows = 1024;

struct alignas(64) Mask {
  typedef uint64_t Word __attribute__((vector_size(32)));
  static constexpr int kWords = kMaskRows / 256;
  Word words[kWords];
};

// Turns a byte for each row into a mask for each of the byte's bits, and back. The masks list the
// rows in another order, which no operation on sets depends on.
JAXFIT_INLINE inline void TransposeBits(Mask* masks) {
  for (int w = 0; w < Mask::kWords; ++w) {
    Mask::Word words[8];
    for (int i = 0; i < 8; ++i) words[i] = masks[i].words[w];
    uint64_t lower = 0x0f0f0f0f0f0f0f0f;
#pragma GCC unroll 3
    for (int step = 4; step; step /= 2, lower ^= lower << step) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        if (i & step) continue;
        const Mask::Word swapped = (words[i] >> step ^ words[i + step]) & lower;
        words[i] ^= swapped << step, words[i + step] ^= swapped;
      }
    }
    for (int i = 0; i < 8; ++i) masks[i].words[w] = words[i];
  }
}

// Trees of up to 256 leaves, as steps on masks.
template <class T>
class MaskedForest {
 public:
  static constexpr int kMostLeaves = 256;
  static constexpr Index kWorkingMasks = kMostLeaves / 2 + 1;

  // Checks the trees, and lists the columns that they split on in `used`.
  MaskedForest(const Forest<T>& forest, int n_bins, UsedFeatures& used) : forest_(forest) {
    for (int leaf = 0; leaf < kMostLeaves; ++leaf) leftmost_[kMostLeaves + ~leaf] = leaf;
    steps_.reserve(forest.n_trees() * (forest.n_leaves - 1));
    for (Index tree = 0; tree < forest.n_trees(); ++tree) AddTree(tree, n_bins, used);
    starts_.push_back({Index(steps_.size()), Index(more_tests_.size()), 0});
  }

  Index n_masks() const { return n_masks_; }

  // Fills `n_masks()` masks, from `kMaskRows` bins of each used column, which it overwrites.
  void Compare(uint8_t* block, Mask* above) const {
    Vectorised([=]() JAXFIT_INLINE {
      above[0] = {};
      for (size_t place = 0; place < columns_.size(); ++place) {
        Mask* bits = reinterpret_cast<Mask*>(block) + 8 * place;
        TransposeBits(bits);
        Mask low[17], high[17];
        AtLeast(bits, low), AtLeast(bits + 4, high);
        for (const int least : columns_[place].leasts) {
          const int h = least / 16, l = least % 16, mask = columns_[place].masks[least];
          for (int w = 0; w < Mask::kWords; ++w) {
            above[mask].words[w] = high[h + 1].words[w] | (high[h].words[w] & low[l].words[w]);
          }
        }
      }
    });
  }

  // Writes each row's leaf as a byte of the 8 masks `leaves`, using `kWorkingMasks` in `reached`.
  JAXFIT_INLINE void FindLeaves(Index tree, const Mask* above, Mask* reached, Mask* leaves) const {
    const Start start = starts_[tree];
    const Mask::Word none = {};
    for (int w = 0; w < Mask::kWords; ++w) {
      reached[0].words[w] = ~none;
      for (int bit = 0; bit < 8; ++bit) {
        leaves[bit].words[w] = none - uint64_t(start.leftmost >> bit & 1);
      }
    }
    const int32_t* tests = more_tests_.data() + start.test;
    const Step *step = steps_.data() + start.step, *end = steps_.data() + starts_[tree + 1].step;
    while (step < end) {
      // The nodes of a level in a depthwise tree all flip the same bit.
      const unsigned flips = step->flips;
      Mask::Word turned[Mask::kWords] = {};
      do {
        const Step now = *step;
        Mask::Word right[Mask::kWords];
#pragma GCC unroll 4
        for (int w = 0; w < Mask::kWords; ++w) {
          right[w] = above[now.tests[0]].words[w] ^ above[now.tests[1]].words[w];
        }
        for (int i = 0; i < now.n_more; ++i, ++tests) {
#pragma GCC unroll 4
          for (int w = 0; w < Mask::kWords; ++w) right[w] ^= above[*tests].words[w];
        }
#pragma GCC unroll 4
        for (int w = 0; w < Mask::kWords; ++w) {
          const Mask::Word here = reached[now.slot].words[w], goes = here & right[w];
          reached[now.slot].words[w] = here ^ goes, reached[now.right_slot].words[w] = goes;
          turned[w] |= goes;
        }
      } while (++step < end && step->flips == flips);
      for (unsigned bits = flips; bits; bits &= bits - 1) {
#pragma GCC unroll 4
        for (int w = 0; w < Mask::kWords; ++w) leaves[__builtin_ctz(bits)].words[w] ^= turned[w];
      }
    }
    TransposeBits(leaves);
  }

 private:
  static constexpr uint8_t kSpareSlot = kWorkingMasks - 1;

  // One node. Its rows are in a slot of `reached`, where those that go left stay.
  struct Step {
    // The masks of its thresholds are these, and the next `n_more` of `more_tests_`.
    int32_t tests[2];
    uint16_t n_more;
    uint8_t slot, right_slot;
    // A row is counted at the leftmost leaf below it. Going right flips these bits of that number.
    uint8_t flips;
  };
  struct Start {
    Index step, test;
    int leftmost;
  };
  // For each of a column's `leasts`, `masks[least]` names the rows whose bin is at least that.
  struct Column {
    std::vector<uint8_t> leasts;
    std::array<int32_t, kMaxBins> masks = {};
  };

  // For `k` from 0 to 16, the rows in which the number with these four bits is at least `k`.
  JAXFIT_INLINE static void AtLeast(const Mask* bits, Mask* at_least) {
    for (int w = 0; w < Mask::kWords; ++w) {
      Mask::Word sets[16];
      sets[0] = ~Mask::Word{};
#pragma GCC unroll 4
      for (int bit = 0; bit < 4; ++bit) {
#pragma GCC unroll 8
        for (int k = 0, n = 1 << bit; k < n; ++k) {
          sets[k + (1 << bit)] = sets[k] & bits[bit].words[w];
          sets[k] |= bits[bit].words[w];
        }
      }
#pragma GCC unroll 16
      for (int k = 0; k < 16; ++k) at_least[k].words[w] = sets[k];
      at_least[16].words[w] = Mask::Word{};
    }
  }

  void AddTree(Index tree, int n_bins, UsedFeatures& used) {
    const Index root = forest_.Root(tree), size = forest_.CheckedSize(tree, used.places.size());
    const int32_t* children = forest_.children + 2 * root;
    // A child of either kind indexes these, which spares branches that could not be predicted.
    uint8_t *leftmost = &leftmost_[kMostLeaves], *slots = &slots_[kMostLeaves];
    for (Index i = size; i--;) leftmost[i] = leftmost[children[2 * i]];
    const Index first = steps_.size();
    starts_.push_back({first, Index(more_tests_.size()), leftmost[0]});
    steps_.resize(first + size);
    slots[0] = 0;
    for (int i = 0, n_slots = 1; i < size; ++i) {
      const int32_t left = children[2 * i], right = children[2 * i + 1];
      Step step = StepOf(root + i, n_bins, used);
      // A right child takes over the slot if the left one is a leaf, which needs none.
      const uint8_t choices[] = {uint8_t(n_slots), slots[i], kSpareSlot, kSpareSlot};
      n_slots += (left | right) >= 0;
      slots[left] = step.slot = slots[i];
      slots[right] = step.right_slot = choices[(left < 0) + 2 * (right < 0)];
      step.flips = leftmost[i] ^ leftmost[right];
      steps_[first + i] = step;
    }
  }

  // A step with the masks of a node's thresholds.
  JAXFIT_INLINE Step StepOf(Index node, int n_bins, UsedFeatures& used) {
    const int32_t feature = forest_.splits.feature[node], cut = forest_.splits.cut[node];
    if (used.places[feature] < 0) used.Add(feature), columns_.emplace_back();
    Column& column = columns_[used.places[feature]];
    const auto mask_of = [&](int threshold) JAXFIT_INLINE {
      int32_t& mask = column.masks[threshold + 1];
      if (!mask) column.leasts.push_back(threshold + 1), mask = n_masks_++;
      return mask;
    };
    Step step{};
    if (cut >= 0) {
      // `ForThresholds` without its branch. Mask 0 is empty.
      step.tests[0] = mask_of(std::min(cut, n_bins - 2));
      step.tests[1] = mask_of(n_bins - 2) * (forest_.splits.missing_left[node] != 0);
      return step;
    }
    forest_.ForThresholds(node, n_bins, [&](int threshold) {
      more_tests_.push_back(mask_of(threshold)), ++step.n_more;
    });
    return step;
  }

  Forest<T> forest_;
  std::vector<Start> starts_;
  std::vector<Step> steps_;
  std::vector<int32_t> more_tests_;
  std::vector<Column> columns_;
  uint8_t leftmost_[2 * kMostLeaves] = {}, slots_[2 * kMostLeaves] = {};
  int32_t n_masks_ = 1;
};

}  // namespace jaxfit
