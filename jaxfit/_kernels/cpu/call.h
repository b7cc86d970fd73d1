// One call from XLA: its buffers, each checked as it is taken, and the lanes of any vmap.
#pragma once

#include <complex>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace jaxfit {

namespace ffi = xla::ffi;

inline void Require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(fault);
}

// A buffer of one-byte flags. They are read as bytes, since a `bool` must hold 0 or 1.
struct Flag {};

template <class T>
constexpr ffi::DataType kDataType = ffi::DataType::INVALID;
template <>
inline constexpr auto kDataType<Flag> = ffi::DataType::PRED;
template <>
inline constexpr auto kDataType<uint8_t> = ffi::DataType::U8;
template <>
inline constexpr auto kDataType<uint16_t> = ffi::DataType::U16;
template <>
inline constexpr auto kDataType<uint32_t> = ffi::DataType::U32;
template <>
inline constexpr auto kDataType<int32_t> = ffi::DataType::S32;
template <>
inline constexpr auto kDataType<float> = ffi::DataType::F32;
template <>
inline constexpr auto kDataType<double> = ffi::DataType::F64;
template <>
inline constexpr auto kDataType<std::complex<float>> = ffi::DataType::C64;
template <>
inline constexpr auto kDataType<std::complex<double>> = ffi::DataType::C128;

// Under vmap every buffer has leading axes, of length 1 where the lanes share it.
class Lanes {
 public:
  Lanes(void* data, Index bytes_each, const Index* own, const std::vector<Index>& batch)
      : data_(static_cast<char*>(data)), bytes_each_(bytes_each), own_(own), batch_(&batch) {}

  void* At(Index lane) const {
    if (batch_->size() == 1) return data_ + (own_[0] > 1) * lane * bytes_each_;
    Index offset = 0, stride = bytes_each_;
    for (size_t axis = batch_->size(); axis--; lane /= (*batch_)[axis]) {
      offset += lane % own_[axis] * stride;
      stride *= own_[axis];
    }
    return data_ + offset;
  }

 private:
  char* data_;
  Index bytes_each_;
  const Index* own_;
  const std::vector<Index>* batch_;
};

template <class T>
struct Array : Lanes {
  using Element = std::conditional_t<std::is_same_v<T, Flag>, uint8_t, T>;
  Element* operator[](Index lane) const { return static_cast<Element*>(At(lane)); }
};

class Call {
 public:
  using Shape = std::initializer_list<Index>;

  // `result_rank` is that of the first result, outside vmap.
  Call(Threads threads, ffi::RemainingArgs arguments, ffi::RemainingRets results,
       ffi::Dictionary attributes, size_t result_rank)
      : threads_(threads), attributes_(attributes) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      arguments_.push_back(Unwrap(arguments.get<ffi::AnyBuffer>(i)));
    }
    for (size_t i = 0; i < results.size(); ++i) {
      results_.push_back(*Unwrap(results.get<ffi::AnyBuffer>(i)));
    }
    const auto shape = results_.at(0).dimensions();
    Require(shape.size() >= result_rank, "the first result has too few axes");
    batch_.assign(shape.begin(), shape.end() - result_rank);
  }

  Index n_arguments() const { return arguments_.size(); }

  bool HasFloat64() const {
    return std::any_of(arguments_.begin(), arguments_.end(), [](const ffi::AnyBuffer& buffer) {
      return buffer.element_type() == ffi::DataType::F64;
    });
  }

  // The length of an axis, counted as it would be outside vmap.
  Index ArgumentSize(size_t i, size_t axis) const { return Size(arguments_.at(i), axis); }
  Index NextArgumentSize(size_t axis) const { return ArgumentSize(n_arguments_taken_, axis); }
  Index ResultSize(size_t i, size_t axis) const { return Size(results_.at(i), axis); }

  Index Attribute(const char* name, Index least, Index most) const {
    const Index value = Unwrap(attributes_.get<int64_t>(name));
    Require(least <= value && value <= most, "an attribute is out of range");
    return value;
  }

  // The next argument or result, which must have this type and shape.
  template <class T>
  Array<T> Argument(Shape shape) {
    return {Take(arguments_.at(n_arguments_taken_++), kDataType<T>, shape, true)};
  }
  template <class T>
  Array<T> Result(Shape shape) {
    return {Take(results_.at(n_results_taken_++), kDataType<T>, shape, false)};
  }

  // Calls `run(lane, threads)`. Many lanes get a thread each, and few share all the threads.
  void ForLanes(Index nanoseconds_each, const std::function<void(Index, Threads)>& run) const {
    Require(n_arguments_taken_ == arguments_.size() && n_results_taken_ == results_.size(),
            "there are too many arguments or results");
    Index n = 1;
    for (Index size : batch_) n *= size;
    const Threads inner = n < 2 * threads_.count() ? threads_ : Threads();
    const Index at_once = std::clamp<Index>(10'000 / (nanoseconds_each + 1), 1, n / 16 + 1);
    threads_.Worth(n * nanoseconds_each).ForBlocks(n, at_once, [&](Index, Index first, Index size) {
      for (Index lane = first; lane < first + size; ++lane) run(lane, inner);
    });
  }

 private:
  template <class T>
  static T Unwrap(ffi::ErrorOr<T> value) {
    if (!value.has_value()) throw std::invalid_argument(value.error().message());
    return value.value();
  }

  Index Size(const ffi::AnyBuffer& buffer, size_t axis) const {
    Require(batch_.size() + axis < buffer.dimensions().size(), "a buffer has too few axes");
    const Index size = buffer.dimensions()[batch_.size() + axis];
    Require(size <= INT32_MAX, "an axis has more than 2**31 - 1 entries");
    return size;
  }

  Lanes Take(const ffi::AnyBuffer& buffer, ffi::DataType type, Shape shape, bool may_share) const {
    const auto found = buffer.dimensions();
    Require(buffer.element_type() == type, "a buffer has the wrong dtype");
    bool fits = found.size() == batch_.size() + shape.size() &&
                std::equal(shape.begin(), shape.end(), found.begin() + batch_.size());
    for (size_t axis = 0; fits && axis < batch_.size(); ++axis) {
      fits = found[axis] == batch_[axis] || (may_share && found[axis] == 1);
    }
    Require(fits, "a buffer has the wrong shape");
    Index bytes = ffi::ByteWidth(type);
    for (Index size : shape) bytes *= size;
    return {buffer.untyped_data(), bytes, found.begin(), batch_};
  }

  Threads threads_;
  ffi::Dictionary attributes_;
  std::vector<ffi::AnyBuffer> arguments_, results_;
  size_t n_arguments_taken_ = 0, n_results_taken_ = 0;
  std::vector<Index> batch_;
};

}  // namespace jaxfit
