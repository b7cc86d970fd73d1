// The kernels as XLA calls them. A handler checks its buffers, and hands each lane to an algorithm.
// `_kernels/native.py` passes the buffers in the order in which they are taken here.
#include <cstdlib>
#include <optional>

#include "algebra.h"
#include "call.h"
#include "centring.h"
#include "dense_finder.h"
#include "grower.h"
#include "host_forest.h"
#include "median.h"
#include "predictor.h"
#include "preparation.h"
#include "segments.h"
#include "shapley.h"
#include "sparse_finder.h"
#include "stages.h"
#include "symmetric.h"

namespace jaxfit {
namespace {

// The bins of a dense table, in one of its layouts or in both.
template <bool kByRow, bool kByColumn>
struct DenseArrays {
  Index n, p;
  int n_bins;
  std::optional<Array<uint8_t>> by_row, by_column;

  explicit DenseArrays(Call& call)
      : n(call.ArgumentSize(0, !kByRow)),
        p(kByColumn ? call.ArgumentSize(kByRow, 0) : call.Attribute("n_columns", 1, INT32_MAX)),
        n_bins(call.Attribute("n_bins", 2, kMaxBins)) {
    if (kByRow) by_row = call.Argument<uint8_t>({n, Bins::Width(p)});
    if (kByColumn) by_column = call.Argument<uint8_t>({p, n});
    Require(p > 0, "there are no columns");
  }
  Index size() const { return (n + 1000) * p; }
  Bins operator[](Index lane) const {
    return {kByRow ? (*by_row)[lane] : nullptr, kByColumn ? (*by_column)[lane] : nullptr, n, p,
            n_bins};
  }
};
using BinArrays = DenseArrays<true, true>;
using RowArrays = DenseArrays<true, false>;

struct SparseArrays {
  Index n, m, p;
  int n_bins;
  Array<int32_t> row_starts, columns;
  Array<uint8_t> bins, absent, n_used;

  explicit SparseArrays(Call& call)
      : n(call.ArgumentSize(0, 0) - 1),
        m(call.ArgumentSize(1, 0)),
        p(call.ArgumentSize(3, 0)),
        n_bins(call.Attribute("n_bins", 2, kMaxBins)),
        row_starts(call.Argument<int32_t>({n + 1})),
        columns(call.Argument<int32_t>({m})),
        bins(call.Argument<uint8_t>({m})),
        absent(call.Argument<uint8_t>({p})),
        n_used(call.Argument<uint8_t>({p})) {
    Require(n >= 0 && p > 0, "there are no columns, or the rows have no end");
  }
  Index size() const { return n + m + p; }
  SparseBins operator[](Index i) const {
    const SparseBins table{row_starts[i], columns[i], bins[i], absent[i], n_used[i], n, p, n_bins};
    Require(table.IsSound(m), "an entry lies outside the table");
    return table;
  }
};

template <class T>
struct GradientArrays {
  Array<T> gradients, hessians, weights;

  GradientArrays(Call& call, Index n, bool has_hessians)
      : gradients(call.Argument<T>({n})),
        hessians(has_hessians ? call.Argument<T>({n}) : gradients),
        weights(call.Argument<T>({n})),
        has_hessians_(has_hessians) {}
  Gradients<T> operator[](Index lane) const {
    return {gradients[lane], has_hessians_ ? hessians[lane] : nullptr, weights[lane]};
  }

 private:
  bool has_hessians_;
};

template <class T>
struct FeatureArrays {
  Index p, n_rows;
  Array<T> gain_factors;
  Array<int32_t> monotone;
  Array<Flag> is_categorical;
  Index n_groups;
  Array<Flag> groups;

  FeatureArrays(Call& call, Index n_columns, bool has_groups)
      : p(n_columns),
        n_rows(call.NextArgumentSize(0)),
        gain_factors(call.Argument<T>({n_rows, p})),
        monotone(call.Argument<int32_t>({p})),
        is_categorical(call.Argument<Flag>({p})),
        n_groups(has_groups ? call.NextArgumentSize(0) : -1),
        groups(has_groups ? call.Argument<Flag>({n_groups, p}) : is_categorical) {
    Require(n_rows > 0, "there are no gain factors");
  }
  Features<T> operator[](Index lane) const {
    return {p,        n_rows,      gain_factors[lane], monotone[lane], is_categorical[lane],
            n_groups, groups[lane]};
  }
};

struct SplitArrays {
  Array<int32_t> feature, cut;
  Array<Flag> missing_left;
  Array<uint32_t> left_levels;
  Index n_words;

  template <class... Sizes>
  static SplitArrays Arguments(Call& call, Sizes... nodes) {
    const Index words = call.Attribute("n_words", 0, kSetWords);
    return {call.Argument<int32_t>({nodes...}), call.Argument<int32_t>({nodes...}),
            call.Argument<Flag>({nodes...}), call.Argument<uint32_t>({nodes..., words}), words};
  }
  static SplitArrays Results(Call& call, Index nodes) {
    const Index words = call.Attribute("n_words", 0, kSetWords);
    return {call.Result<int32_t>({nodes}), call.Result<int32_t>({nodes}),
            call.Result<Flag>({nodes}), call.Result<uint32_t>({nodes, words}), words};
  }
  SplitTable operator[](Index lane) const {
    return {feature[lane], cut[lane], missing_left[lane], left_levels[lane], n_words};
  }
};

template <class T>
void HandleBinEdges(Call& call) {
  const Index n = call.ArgumentSize(0, 0), p = call.ArgumentSize(0, 1);
  const Index n_edges = call.Attribute("n_bins", 2, kMaxBins) - 1;
  const auto values = call.Argument<T>({n, p}), weights = call.Argument<T>({n});
  const auto edges = call.Result<T>({p, n_edges}), spreads = call.Result<T>({p});
  call.ForLanes(10 * n * p, [&](Index i, Threads threads) {
    BinEdges(threads, values[i], weights[i], n, p, n_edges, edges[i], spreads[i]);
  });
}

template <class T>
void HandleBinValues(Call& call) {
  const Index n = call.ArgumentSize(0, 0), p = call.ArgumentSize(0, 1);
  const Index n_edges = call.Attribute("n_bins", 2, kMaxBins) - 1;
  const auto values = call.Argument<T>({n, p}), edges = call.Argument<T>({p, n_edges});
  const bool has_levels = call.Attribute("has_levels", 0, 1);
  const auto flags = has_levels ? std::optional(call.Argument<Flag>({p})) : std::nullopt;
  const auto bins = call.Result<uint8_t>({p, n});
  call.ForLanes(4 * n * p, [&](Index i, Threads threads) {
    BinValues(threads, values[i], edges[i], flags ? (*flags)[i] : nullptr, n, p, n_edges, bins[i]);
  });
}

template <class T>
void HandleSelectMedian(Call& call) {
  const Index n = call.ArgumentSize(0, 0);
  const auto values = call.Argument<T>({n}), weights = call.Argument<T>({n});
  const auto median = call.Result<T>({}), ends = call.Result<T>({2});
  call.ForLanes(1000 + 10 * n, [&](Index i, Threads threads) {
    const Median<T> found = SelectMedian(threads, values[i], weights[i], n);
    *median[i] = found.value, ends[i][0] = found.lower, ends[i][1] = found.upper;
  });
}

template <class T>
void HandleSegmentSum(Call& call) {
  const Index n = call.ArgumentSize(0, 0), n_segments = call.ResultSize(0, 0);
  const Index n_quantities = call.Attribute("n_quantities", 0, kMostQuantities);
  Require(n_segments <= 65536, "too many sums are asked for");
  const auto segments = call.Argument<uint16_t>({n});
  const auto weights = call.Argument<T>({n});
  std::optional<Array<std::complex<T>>> pairs;
  std::optional<Array<T>> singles;
  if (n_quantities > 1) pairs = call.Argument<std::complex<T>>({n});
  if (n_quantities % 2) singles = call.Argument<T>({n});
  std::vector<Array<T>> sums;
  for (Index q = 0; q <= n_quantities; ++q) sums.push_back(call.Result<T>({n_segments}));
  call.ForLanes(2 * n, [&](Index i, Threads threads) {
    const Quantities<T> own{pairs ? (*pairs)[i] : nullptr, singles ? (*singles)[i] : nullptr};
    std::array<T*, kMostQuantities + 1> own_sums = {};
    for (Index q = 0; q <= n_quantities; ++q) own_sums[q] = sums[q][i];
    const std::array kernels{SegmentSum<0, T>, SegmentSum<1, T>, SegmentSum<2, T>,
                             SegmentSum<3, T>};
    kernels[n_quantities](threads, segments[i], weights[i], own, n, n_segments, own_sums);
  });
}

template <class Sums, class T>
using DenseGrower = Grower<DenseFinder<Sums, T>, Sums, T>;
template <class Sums, class T>
using SparseGrower = Grower<SparseFinder<Sums, T>, Sums, T>;

template <class Arrays, template <class, class> class Grower, class T>
void HandleGrowth(Call& call) {
  const Arrays bins(call);
  std::optional<Array<uint16_t>> kept, phase;
  if (call.Attribute("is_thinned", 0, std::is_same_v<Arrays, BinArrays>)) {
    kept = call.Argument<uint16_t>({bins.p}), phase = call.Argument<uint16_t>({bins.p});
  }
  const GradientArrays<T> rows(call, bins.n, call.Attribute("has_hessians", 0, 1));
  const FeatureArrays<T> features(call, bins.p, call.Attribute("has_groups", 0, 1));
  const auto min_leaf_weight = call.Argument<T>({});
  const auto max_depth = call.Argument<int32_t>({});
  const int n_leaves = call.Attribute("n_leaves", 2, 65536), n_nodes = n_leaves - 1;
  const bool best_first = call.Attribute("best_first", 0, 1);
  const auto splits = SplitArrays::Results(call, n_nodes);
  const auto children = call.Result<int32_t>({n_nodes, 2});
  const auto root_gains = call.Result<T>({n_nodes});
  const auto leaves = call.Result<uint16_t>({bins.n});
  call.ForLanes(bins.size(), [&](Index i, Threads threads) {
    const GrownTree<T> tree{splits[i], children[i], root_gains[i], leaves[i]};
    const Room room{n_leaves, best_first, *max_depth[i]};
    auto table = bins[i];
    Features<T> used = features[i];
    std::optional<ThinnedBins> thinned;
    if constexpr (std::is_same_v<Arrays, BinArrays>) {
      table = WithoutPadding(table, rows.weights[i], used);
      used.p = table.p;
      if (kept) {
        thinned.emplace(threads, table, (*kept)[i], (*phase)[i], Grower<WideCell, T>::kReadsRows);
        table = thinned->bins();
      }
    }
    constexpr bool kMayPack = std::is_same_v<T, float>;
    const FixedPoint point = ChooseFixedPoint(threads, rows[i], table.n, kMayPack);
    const auto grow = [&](const auto& cell) {
      Grower<std::decay_t<decltype(cell)>, T>(threads, table, rows[i], point, used,
                                              *min_leaf_weight[i], room)
          .Grow(tree);
    };
    if (point.weight_bits == kTableBits) {
      constexpr int kBits = kMayPack ? kTableBits : 0;
      point.has_hessians ? grow(Cell<true, kBits>{}) : grow(Cell<false, kBits>{});
    } else {
      point.has_hessians ? grow(Cell<true>{}) : grow(Cell<false>{});
    }
    if (table.n < bins.n)
      std::fill(leaves[i] + table.n, leaves[i] + bins.n, leaves[i][table.n - 1]);
  });
}

template <class T>
void HandleGrowTree(Call& call) {
  HandleGrowth<BinArrays, DenseGrower, T>(call);
}

template <class T>
void HandleGrowTreeOfRows(Call& call) {
  HandleGrowth<RowArrays, DenseGrower, T>(call);
}

template <class T>
void HandleGrowTreeOfEntries(Call& call) {
  HandleGrowth<SparseArrays, SparseGrower, T>(call);
}

template <class T>
void HandleGrowSymmetric(Call& call) {
  HandleGrowth<BinArrays, SymmetricGrower, T>(call);
}

template <class T>
void HandleHistogram(Call& call) {
  const BinArrays bins(call);
  const GradientArrays<T> rows(call, bins.n, true);
  const auto slots = call.Argument<int32_t>({bins.n});
  const Index n_slots = call.ResultSize(0, 0);
  const auto sums = call.Result<T>({n_slots, bins.p, bins.n_bins, 3});
  call.ForLanes(bins.n * bins.p, [&](Index i, Threads threads) {
    Histograms(threads, bins[i], rows[i], slots[i], n_slots, sums[i]);
  });
}

template <class T>
void HandleBestSplit(Call& call) {
  const Index n_slots = call.ArgumentSize(0, 0), p = call.ArgumentSize(0, 1);
  const Index n_bins = call.Attribute("n_bins", 2, kMaxBins), size = p * n_bins * 3;
  const auto sums = call.Argument<T>({n_slots, p, n_bins, 3});
  const FeatureArrays<T> features(call, p, false);
  const auto leaf_weight = call.Argument<T>({}), gain = call.Argument<T>({});
  const auto noise = call.Argument<T>({});
  const auto splits = SplitArrays::Results(call, n_slots);
  const auto gains = call.Result<T>({n_slots});
  call.ForLanes(n_slots * size, [&](Index i, Threads threads) {
    const Limits limits{*leaf_weight[i], *gain[i], *noise[i], RoundingLevel<T>(), 1};
    threads.Worth(n_slots * size).For(n_slots, [&](Index slot) {
      const Choice choice = BestSplit(sums[i] + slot * size, n_bins, features[i], slot, limits);
      splits[i].Set(slot, choice.split);
      gains[i][slot] = choice.gain;
    });
  });
}

template <class>
void HandlePartition(Call& call) {
  const BinArrays bins(call);
  const Index n_slots = call.ArgumentSize(2, 0);
  const auto splits = SplitArrays::Arguments(call, n_slots);
  const auto slots = call.Argument<int32_t>({bins.n});
  const auto goes_right = call.Result<Flag>({bins.n});
  call.ForLanes(2 * bins.n, [&](Index i, Threads threads) {
    Partition(threads, bins[i], splits[i], slots[i], n_slots, goes_right[i]);
  });
}

template <class T>
struct ForestArrays {
  Index n_rounds, n_outputs, n_nodes;
  SplitArrays splits;
  Array<int32_t> children;
  Array<T> values;

  explicit ForestArrays(Call& call)
      : n_rounds(call.NextArgumentSize(0)),
        n_outputs(call.NextArgumentSize(1)),
        n_nodes(call.NextArgumentSize(2)),
        splits(SplitArrays::Arguments(call, n_rounds, n_outputs, n_nodes)),
        children(call.Argument<int32_t>({n_rounds, n_outputs, n_nodes, 2})),
        values(call.Argument<T>({n_rounds, n_outputs, n_nodes + 1})) {
    Require(n_nodes > 0, "a tree has no root");
  }
  // The first `n_used` rounds.
  Forest<T> Of(Index lane, Index n_used) const {
    return {splits[lane], children[lane], values[lane], n_used, n_outputs, n_nodes + 1};
  }
};

// How many of the rows, the columns and the rounds are not padding.
struct Counts {
  Index n, p, n_rounds;

  Counts(const int32_t* counts, Index most_rows, Index most_columns, Index most_rounds)
      : n(std::clamp<Index>(counts[0], 0, most_rows)),
        p(std::clamp<Index>(counts[1], 0, most_columns)),
        n_rounds(std::clamp<Index>(counts[2], 0, most_rounds)) {}
};

template <class Arrays, class T>
void HandlePrediction(Call& call) {
  const Arrays bins(call);
  const ForestArrays<T> trees(call);
  const auto sums = call.Result<T>({trees.n_outputs, bins.n});
  call.ForLanes(2 * bins.n * trees.n_rounds * trees.n_outputs, [&](Index i, Threads threads) {
    MaskSteps<T> steps;
    Predict(threads, trees.Of(i, trees.n_rounds), bins[i], sums[i], bins.n, steps);
  });
}

template <class T>
void HandlePredictValues(Call& call) {
  const Index n = call.ArgumentSize(0, 0), p = call.ArgumentSize(0, 1);
  const int n_bins = call.Attribute("n_bins", 2, kMaxBins);
  const auto values = call.Argument<T>({n, p});
  const auto centres = call.Argument<T>({p}), edges = call.Argument<T>({p, n_bins - 1});
  const bool has_levels = call.Attribute("has_levels", 0, 1);
  const auto flags = has_levels ? std::optional(call.Argument<Flag>({p})) : std::nullopt;
  const ForestArrays<T> trees(call);
  const auto n_rounds = call.Argument<int32_t>({});
  const auto sums = call.Result<T>({trees.n_outputs, n});
  call.ForLanes(2 * n * (p + trees.n_rounds * trees.n_outputs), [&](Index i, Threads threads) {
    const Index n_used = std::clamp<Index>(*n_rounds[i], 0, trees.n_rounds);
    const Binner<T> binner(edges[i], n, p, n_bins - 1);
    const uint8_t* is_categorical = flags ? (*flags)[i] : nullptr;
    const Unbinned<T, T> table{values[i], centres[i], is_categorical, binner, p, 1, n, p, n_bins};
    MaskSteps<T> steps;
    Predict(threads, trees.Of(i, n_used), table, sums[i], n, steps);
  });
}

template <class>
void HandleShapValues(Call& call) {
  const DenseArrays<false, true> bins(call);
  const ForestArrays<double> trees(call);
  const auto weights = call.Argument<double>({trees.n_rounds, trees.n_outputs, trees.n_nodes + 1});
  const Index n_points = call.NextArgumentSize(1);
  const auto rule = call.Argument<double>({2, n_points});
  const auto counts = call.Argument<int32_t>({3});
  const auto values = call.Result<double>({trees.n_outputs, bins.p, bins.n});
  call.ForLanes(bins.n * trees.n_rounds * trees.n_nodes, [&](Index i, Threads threads) {
    const Counts used(counts[i], bins.n, bins.p, trees.n_rounds);
    ShapValues(threads, trees.Of(i, used.n_rounds), weights[i], {rule[i], n_points}, bins[i],
               used.n, used.p, values[i]);
  });
}

template <class T>
void HandlePredict(Call& call) {
  HandlePrediction<DenseArrays<false, true>, T>(call);
}

template <class T>
void HandlePredictOfRows(Call& call) {
  HandlePrediction<RowArrays, T>(call);
}

template <class T>
void HandlePredictOfEntries(Call& call) {
  HandlePrediction<SparseArrays, T>(call);
}

// joblib sets OMP_NUM_THREADS in its workers, whose threads would otherwise compete for the cores.
Index AllowedThreads(Index count) {
  static const Index most = [] {
    const char* text = std::getenv("PJRT_NPROC") ? nullptr : std::getenv("OMP_NUM_THREADS");
    return text ? std::strtoll(text, nullptr, 10) : 0;
  }();
  return most > 0 ? std::min(count, most) : count;
}

struct Kernel {
  const char* name;
  size_t result_rank;
  void (*in_float32)(Call&);
  void (*in_float64)(Call&);

  // No exception may cross into XLA.
  ffi::Error operator()(ffi::ThreadPool pool, ffi::RemainingArgs arguments,
                        ffi::RemainingRets results, ffi::Dictionary attributes) const {
    try {
      const Threads::Schedule schedule = [&](std::function<void()> task) {
        pool.Schedule(std::move(task));
      };
      Call call({AllowedThreads(pool.num_threads()), &schedule}, arguments, results, attributes,
                result_rank);
      (call.HasFloat64() ? in_float64 : in_float32)(call);
      return ffi::Error::Success();
    } catch (const std::bad_alloc&) {
      return {ffi::ErrorCode::kResourceExhausted, std::string(name) + " ran out of memory"};
    } catch (const std::exception& error) {
      return ffi::Error::InvalidArgument(std::string(name) + ": " + error.what());
    }
  }
};

const ffi::Ffi* Bind(Kernel kernel) {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(kernel)
      .release();
}

}  // namespace
}  // namespace jaxfit

#define JAXFIT_EXPORT extern "C" __attribute__((visibility("default")))
#define JAXFIT_KERNEL(name, result_rank, handler)                                            \
  JAXFIT_EXPORT XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) {                              \
    static const auto* bound =                                                               \
        jaxfit::Bind({#name, result_rank, jaxfit::handler<float>, jaxfit::handler<double>}); \
    return bound->Call(frame);                                                               \
  }

JAXFIT_KERNEL(jaxfit_bin_edges, 2, HandleBinEdges)
JAXFIT_KERNEL(jaxfit_bin_values, 2, HandleBinValues)
JAXFIT_KERNEL(jaxfit_select_median, 0, HandleSelectMedian)
JAXFIT_KERNEL(jaxfit_segment_sum, 1, HandleSegmentSum)
JAXFIT_KERNEL(jaxfit_grow_tree, 1, HandleGrowTree)
JAXFIT_KERNEL(jaxfit_grow_tree_of_rows, 1, HandleGrowTreeOfRows)
JAXFIT_KERNEL(jaxfit_grow_tree_of_entries, 1, HandleGrowTreeOfEntries)
JAXFIT_KERNEL(jaxfit_grow_symmetric, 1, HandleGrowSymmetric)
JAXFIT_KERNEL(jaxfit_histogram, 4, HandleHistogram)
JAXFIT_KERNEL(jaxfit_best_split, 1, HandleBestSplit)
JAXFIT_KERNEL(jaxfit_partition, 1, HandlePartition)
JAXFIT_KERNEL(jaxfit_predict, 2, HandlePredict)
JAXFIT_KERNEL(jaxfit_predict_of_rows, 2, HandlePredictOfRows)
JAXFIT_KERNEL(jaxfit_predict_of_entries, 2, HandlePredictOfEntries)
JAXFIT_KERNEL(jaxfit_predict_values, 2, HandlePredictValues)
JAXFIT_KERNEL(jaxfit_shap_values, 3, HandleShapValues)
JAXFIT_KERNEL(jaxfit_combine_columns, 1, HandleCombineColumns)
JAXFIT_KERNEL(jaxfit_combine_rows, 1, HandleCombineRows)
JAXFIT_KERNEL(jaxfit_maximum, 0, HandleMaximum)
JAXFIT_KERNEL(jaxfit_gram, 2, HandleGram)
JAXFIT_KERNEL(jaxfit_row_lengths, 1, HandleRowLengths)
JAXFIT_KERNEL(jaxfit_invert, 2, HandleInvert)
JAXFIT_KERNEL(jaxfit_factorise, 2, HandleFactorise)
JAXFIT_KERNEL(jaxfit_step_from_factor, 1, HandleStepFromFactor)
JAXFIT_KERNEL(jaxfit_minimise_quadratic, 1, HandleMinimiseQuadratic)

// `_kernels/centring.py` checks these buffers, which are NumPy's. Strides and sizes are in bytes.
JAXFIT_EXPORT void jaxfit_centre_columns(const void* table, const void* weights,
                                         const void* centres, void* result, void* largest,
                                         int64_t n, int64_t p, int64_t row_stride,
                                         int64_t column_stride, int64_t result_stride,
                                         int64_t table_size, int64_t result_size) {
  const auto centre = [&](auto given, auto rounded) {
    using Given = decltype(given);
    using T = decltype(rounded);
    jaxfit::CentreColumns<Given, T>({static_cast<const Given*>(table), n, p,
                                     row_stride / table_size, column_stride / table_size},
                                    static_cast<const T*>(weights), static_cast<const T*>(centres),
                                    static_cast<T*>(result), result_stride / result_size,
                                    static_cast<T*>(largest));
  };
  const auto round_to = [&](auto rounded) {
    table_size == 4 ? centre(float{}, rounded) : centre(double{}, rounded);
  };
  result_size == 4 ? round_to(float{}) : round_to(double{});
}

// `_kernels/host_forest.py` checks the buffers of these three. Null means no memory.
JAXFIT_EXPORT jaxfit::HostForest* jaxfit_keep_forest(const jaxfit::HostArrays* arrays) try {
  const jaxfit::FlushingSubnormals flushing;
  if (arrays->float_size == 4) return new jaxfit::HostForestOf<float>(*arrays);
  return new jaxfit::HostForestOf<double>(*arrays);
} catch (const std::bad_alloc&) {
  return nullptr;
}

JAXFIT_EXPORT void jaxfit_drop_forest(jaxfit::HostForest* forest) { delete forest; }

// The rows' strides are in bytes. It gives 0, or 1 for an unsound tree, or 2 for no memory.
JAXFIT_EXPORT int jaxfit_sum_leaves(jaxfit::HostForest* forest, const void* values, int64_t n,
                                    int64_t row_stride, int64_t column_stride, int64_t size,
                                    int64_t n_threads, void* sums, int64_t stride) try {
  const jaxfit::FlushingSubnormals flushing;
  forest->Sum({values, n, row_stride / size, column_stride / size, size},
              jaxfit::AllowedThreads(n_threads), sums, stride);
  return 0;
} catch (const std::bad_alloc&) {
  return 2;
} catch (const std::exception&) {
  return 1;
}

JAXFIT_EXPORT int jaxfit_vector_bits() { return jaxfit::VectorBits(); }
