// Predicting for NumPy's rows without XLA, which would take longer to call than one row takes.
#pragma once

#include <system_error>

#include "predictor.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace jaxfit {

// While it lives, this thread takes subnormal numbers for zero, as XLA's threads do.
class FlushingSubnormals {
 public:
  FlushingSubnormals() : saved_(Get()) { Set(saved_ | kFlags); }
  ~FlushingSubnormals() { Set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlags = 0x8040;
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t flags) { _mm_setcsr(flags); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlags = 1 << 24;
  static uint64_t Get() {
    uint64_t flags;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void Set(uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags) : "memory"); }
#else
  static constexpr uint64_t kFlags = 0;
  static uint64_t Get() { return 0; }
  static void Set(uint64_t) {}
#endif
  uint64_t saved_;
};

// A model's arrays, as `_kernels/host_forest.py` lists them. They must outlive its `HostForest`.
struct HostArrays {
  const void *centres, *edges;
  const uint8_t* is_categorical;
  int32_t *feature, *cut;
  uint8_t* missing_left;
  uint32_t* left_levels;
  const int32_t* children;
  const void* leaves;
  int64_t p, n_bins, n_words, n_rounds, n_outputs, n_leaves, float_size;
};

// `(n, p)` floats of `size` bytes. The strides count values.
struct HostRows {
  const void* values;
  Index n, row_stride, column_stride, size;
};

class HostForest {
 public:
  virtual ~HostForest() = default;
  // Writes the first `rows.n` of `(n_outputs, stride)` sums. Several threads may call it at once.
  virtual void Sum(HostRows rows, Index n_threads, void* sums, Index stride) = 0;
};

// It keeps what depends on the model alone, which takes as long to find as 1,000 rows to predict.
template <class T>
class HostForestOf final : public HostForest {
 public:
  explicit HostForestOf(const HostArrays& a)
      : arrays_(a),
        forest_{{a.feature, a.cut, a.missing_left, a.left_levels, int(a.n_words)},
                a.children,
                static_cast<const T*>(a.leaves),
                a.n_rounds,
                a.n_outputs,
                a.n_leaves},
        binner_(static_cast<const T*>(a.edges), kMaskRows, a.p, a.n_bins - 1) {}

  void Sum(HostRows rows, Index n_threads, void* sums, Index stride) override {
    const Threads::Schedule schedule = [](std::function<void()> task) {
      try {
        std::thread([task = std::move(task)] {
          const FlushingSubnormals flushing;
          task();
        }).detach();
      } catch (const std::system_error&) {
        // The caller does whatever no other thread begins.
      }
    };
    const auto sum = [&](auto number) {
      using Value = decltype(number);
      const Unbinned<T, Value> table{static_cast<const Value*>(rows.values),
                                     static_cast<const T*>(arrays_.centres),
                                     arrays_.is_categorical,
                                     binner_,
                                     rows.row_stride,
                                     rows.column_stride,
                                     rows.n,
                                     arrays_.p,
                                     int(arrays_.n_bins)};
      Predict({n_threads, &schedule}, forest_, table, static_cast<T*>(sums), stride, steps_);
    };
    rows.size == sizeof(T) ? sum(T{}) : sum(double{});
  }

 private:
  const HostArrays arrays_;
  const Forest<T> forest_;
  const Binner<T> binner_;
  MaskSteps<T> steps_;
};

}  // namespace jaxfit
