// The integers in which one tree's gradients are summed.
//
// Sums of integers do not depend on the order of the rows or on the number of threads, and a node's
// histogram less one child's is exactly the other's.
#pragma once

#include "sort.h"

namespace jaxfit {

// A row whose weight is not positive counts for nothing, whatever else it holds.
template <class T>
struct Gradients {
  const T *gradients, *hessians, *weights;
};

// AVX2 cannot convert between doubles and 64-bit integers, so a loop with a cast would not
// vectorise. A number of under 51 bits that is added to this one stands in its low bits.
constexpr double kShift = 0x1.8p52;

JAXFIT_INLINE inline int64_t SmallToInteger(double x) {
  return BitCast<uint64_t>(x + kShift) - BitCast<uint64_t>(kShift);
}
JAXFIT_INLINE inline double SmallToDouble(uint64_t x) {
  return BitCast<double>(x + BitCast<uint64_t>(kShift)) - kShift;
}
// Any integer, by the same means for each of its halves.
JAXFIT_INLINE inline double LargeToDouble(uint64_t x) {
  const double high = BitCast<double>((x >> 32) ^ 0x4530000080000000);
  const double low = BitCast<double>((x & 0xffffffff) | 0x4330000000000000);
  return (high - (0x1p84 + 0x1p63 + 0x1p52)) + low;
}

// The sums of weight times gradient, of weight, and of weight times hessian. Without hessians each
// is 1. A packed cell counts the weight in the low `kWeightBits` of the gradient's word. Adding a
// row is one instruction.
template <bool kWithHessians, int kWeightBits = 0>
struct alignas((kWithHessians ? 16 : 8) * (kWeightBits ? 1 : 2)) Cell {
  static constexpr bool kHasHessians = kWithHessians, kIsPacked = kWeightBits > 0;
  static constexpr int kLanes = (kHasHessians ? 2 : 1) * (kIsPacked ? 1 : 2);

  int64_t lanes[kLanes];

  JAXFIT_INLINE static Cell Of(int64_t gradient, int64_t weight, int64_t hessian) {
    Cell cell = {};
    cell.lanes[0] = (uint64_t(gradient) << kWeightBits) + (kIsPacked ? weight : 0);
    if constexpr (!kIsPacked) cell.lanes[1] = weight;
    if constexpr (kHasHessians) cell.lanes[kLanes / 2] = hessian;
    return cell;
  }

  JAXFIT_INLINE int64_t gradient() const {
    // AVX2 cannot shift a signed word, so the sign bit is turned into an offset and back.
    constexpr uint64_t kSign = uint64_t{1} << 63;
    return ((lanes[0] ^ kSign) >> kWeightBits) - (kSign >> kWeightBits);
  }
  JAXFIT_INLINE int64_t weight() const {
    return kIsPacked ? lanes[0] & ((1 << kWeightBits) - 1) : lanes[!kIsPacked];
  }
  JAXFIT_INLINE int64_t hessian() const { return kHasHessians ? lanes[kLanes / 2] : weight(); }

  JAXFIT_INLINE RowSums sums() const {
    const auto to_double = [](int64_t x) JAXFIT_INLINE {
      return kIsPacked ? SmallToDouble(x) : LargeToDouble(x);
    };
    return {to_double(gradient()), to_double(weight()), to_double(hessian())};
  }

  JAXFIT_INLINE void operator+=(const Cell& other) {
    // A cell that is not in use may hold anything, and so may overflow.
    if constexpr (kLanes == 1) {
      lanes[0] = uint64_t(lanes[0]) + other.lanes[0];
    } else {
      typedef uint64_t Vector __attribute__((vector_size(8 * kLanes), may_alias));
      *reinterpret_cast<Vector*>(lanes) += *reinterpret_cast<const Vector*>(other.lanes);
    }
  }
  JAXFIT_INLINE void operator-=(const Cell& other) {
    for (int k = 0; k < kLanes; ++k) lanes[k] = uint64_t(lanes[k]) - other.lanes[k];
  }
};

// The bits for the weight in a packed cell that holds a whole table's rows, or only a run of them.
constexpr int kTableBits = 24, kRunBits = 16;

// What a cell's integers stand for.
struct FixedPoint {
  int weight_bits = 0;        // One of those two, or 0 if no cell can be packed.
  bool has_hessians = false;  // Whether any row's is other than 1.
  double largest_gradient = 0;
  // The integers for a weight of 1 times the largest gradient, times 1, and times a hessian of 1.
  double per_gradient = 0, per_weight = 0, per_hessian = 0;
  double weight = 0;          // The total.
  double common_weight = -1;  // That of every row that counts, if they share one.
  double squares = 0;         // The sum of weight * (gradient / largest_gradient)**2 / hessian.

  // The cell of row `i`, which must have a positive weight.
  template <class Sums, class T>
  JAXFIT_INLINE Sums Quantised(Gradients<T> rows, Index i) const {
    const auto whole = [row_weight = double{rows.weights[i]}](double per_unit,
                                                              double value) JAXFIT_INLINE {
      const double term = row_weight * per_unit * value;
      return Sums::kIsPacked ? SmallToInteger(term) : int64_t(term + std::copysign(0.5, term));
    };
    return Sums::Of(whole(per_gradient, rows.gradients[i] * (1 / largest_gradient)),
                    whole(per_weight, 1),
                    Sums::kHasHessians ? whole(per_hessian, rows.hessians[i]) : 0);
  }

  // The square root of a gain, in the units of the gradients.
  double RootGain(double gain) const {
    return std::sqrt(gain) * (std::sqrt(per_hessian) / per_gradient) * largest_gradient;
  }
  bool IsUsable() const {
    return std::isnormal(per_gradient) && std::isnormal(per_weight) && std::isnormal(per_hessian) &&
           std::isnormal(largest_gradient);
  }
};

// A compiler moves the load of a value behind `?:`, and then cannot vectorise the loop.
template <class T>
JAXFIT_INLINE inline T Where(bool condition, T yes, T no) {
  const Bits<T> mask = -Bits<T>(condition);
  return BitCast<T>((mask & BitCast<Bits<T>>(yes)) | (~mask & BitCast<Bits<T>>(no)));
}

// The totals fill 60 bits, in units that are powers of two, so that whole weights stay exact.
//
// If `may_pack`, weights that are all equal or all whole are only counted, and the count fits
// beside the gradients. That leaves them enough bits for float32, in which a tree ignores gains
// below 2**-34 of the sum of squares.
template <class T>
FixedPoint ChooseFixedPoint(Threads threads, Gradients<T> rows, Index n, bool may_pack) {
  constexpr int kBlock = 2048;
  struct Part {
    T largest, common_weight;
    T unit;  // Of the sums of gradients: `largest`, clamped so that its inverse is a normal number.
    bool are_whole, has_hessians = false;
    double weight, hessian, sizes, squares;
  };
  std::vector<Part> parts(CeilDiv(n, kBlock));
  threads.Worth(n).ForBlocks(n, kBlock, [&](Index block, Index first, int size) {
    Vectorised([=, part = &parts[block]]() JAXFIT_INLINE {
      T w[kBlock], g[kBlock];
      // Sizes compare as their bits do, and NaN is then the largest.
      Bits<T> largest = 0, lightest = -1, heaviest = 0, fractions = 0;
      for (int i = 0; i < size; ++i) {
        const T weight = rows.weights[first + i];
        w[i] = Where<T>(weight > 0, weight, 0);
        g[i] = Where<T>(weight > 0, std::abs(rows.gradients[first + i]), 0);
        largest = std::max(largest, BitCast<Bits<T>>(g[i]));
        // Less one, a weight of zero wraps round to the top.
        lightest = std::min(lightest, BitCast<Bits<T>>(w[i]) - 1);
        heaviest = std::max(heaviest, BitCast<Bits<T>>(w[i]));
        fractions |= BitCast<Bits<T>>(w[i] - std::floor(w[i]));
      }
      part->largest = BitCast<T>(largest), part->are_whole = !fractions;
      part->common_weight = lightest + 1 == heaviest ? BitCast<T>(heaviest) : -1;
      constexpr T kLeast = std::numeric_limits<T>::min();
      part->unit = std::clamp(part->largest, kLeast, 1 / kLeast);
      const T inverse = 1 / part->unit;
      const auto weights = [&](int i) JAXFIT_INLINE { return w[i]; };
      const auto sizes = [&](int i) JAXFIT_INLINE { return w[i] * (g[i] * inverse); };
      part->weight = part->hessian = Sum<T>(size, weights), part->sizes = Sum<T>(size, sizes);
      for (int i = 0; i < size; ++i) g[i] = sizes(i) * (g[i] * inverse);
      if (rows.hessians) {
        int n_others = 0;
        for (int i = 0; i < size; ++i) {
          const T given = rows.hessians[first + i], hessian = Where<T>(w[i] > 0, given, 1);
          g[i] /= std::abs(hessian), w[i] *= std::abs(hessian), n_others += hessian != 1;
        }
        part->has_hessians = n_others > 0;
        part->hessian = Sum<T>(size, weights);
      }
      part->squares = Sum<T>(size, [&](int i) JAXFIT_INLINE { return g[i]; });
    });
  });
  FixedPoint point;
  double hessian = 0, sizes = 0;
  bool are_whole = true;
  for (const Part& part : parts) {
    if (!std::isfinite(part.largest)) return {};
    point.largest_gradient = std::max<double>(point.largest_gradient, part.largest);
    if (part.weight > 0) {
      const bool agrees = point.weight == 0 || point.common_weight == part.common_weight;
      point.common_weight = agrees ? part.common_weight : -1;
    }
    point.weight += part.weight, hessian += part.hessian, are_whole &= part.are_whole;
    point.has_hessians |= part.has_hessians;
  }
  // Gradients that are all zero still leave weights to sum.
  point.largest_gradient = std::max<double>(point.largest_gradient, std::numeric_limits<T>::min());
  for (const Part& part : parts) {
    const double share = part.unit / point.largest_gradient;
    sizes += part.sizes * share, point.squares += part.squares * share * share;
  }
  point.per_gradient = point.per_weight = PerUnit(point.weight);
  point.per_hessian = PerUnit(hessian);

  const double unit = point.common_weight > 0 ? point.common_weight : are_whole;
  if (may_pack && point.weight < 0.999 * (1 << kTableBits) * unit) {
    // The gradients' sizes then total under 2**38.
    point.weight_bits = kTableBits, point.per_gradient = PerUnit(sizes) / (1 << (kTableBits - 2));
  } else if (may_pack && point.common_weight > 0) {
    point.weight_bits = kRunBits, point.per_gradient = 0x1p30 / unit;
  } else {
    return point;
  }
  // The hessians total under 2**50, which `SmallToDouble` can convert.
  point.per_weight = 1 / unit;
  point.per_hessian = point.has_hessians ? point.per_hessian / (1 << 10) : point.per_weight;
  return point;
}

}  // namespace jaxfit
