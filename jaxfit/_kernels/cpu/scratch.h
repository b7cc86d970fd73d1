// Working memory that is kept between calls, since fresh pages cost more than most kernels' work.
#pragma once

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "threads.h"

namespace jaxfit {

class ScratchPool {
 public:
  struct Block {
    void* data = nullptr;
    size_t bytes = 0;
  };

  // It is never destroyed, as XLA's threads may outlive static objects.
  static ScratchPool& Get() {
    static ScratchPool* pool = new ScratchPool;
    return *pool;
  }

  Block Take(size_t bytes) {
    if (bytes <= kSmall) return {::operator new(bytes, Alignment(bytes)), bytes};
#ifndef JAXFIT_SANITIZE  // A sanitizer must know each block's exact size and lifetime.
    const std::lock_guard lock(mutex_);
    for (size_t i = kept_.size(); i--;) {
      if (const Block block = kept_[i]; bytes <= block.bytes && block.bytes <= 2 * bytes) {
        kept_.erase(kept_.begin() + i);
        kept_bytes_ -= block.bytes;
        return block;
      }
    }
#endif
    void* data = ::operator new(bytes, Alignment(bytes));
#ifdef __linux__
    if (bytes >= kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
#endif
    return {data, bytes};
  }

  void Give(Block block) {
    if (block.bytes <= kSmall) return ::operator delete(block.data, Alignment(block.bytes));
    const std::lock_guard lock(mutex_);
    kept_.push_back(block);
    kept_bytes_ += block.bytes;
    while (kept_bytes_ > kMostBytes || kept_.size() > kMostBlocks) {
      kept_bytes_ -= kept_.front().bytes;
      ::operator delete(kept_.front().data, Alignment(kept_.front().bytes));
      kept_.erase(kept_.begin());
    }
  }

 private:
  static constexpr size_t kMostBytes = size_t{64} << 20, kMostBlocks = 1024, kHugePage = 2 << 20;
  // The allocator serves these sooner than threads can take turns at the pool.
  static constexpr size_t kSmall = 16 << 10;

  // Giving a block back must not allocate, since destructors do it.
  ScratchPool() { kept_.reserve(kMostBlocks + 1); }
  static std::align_val_t Alignment(size_t bytes) {
    return std::align_val_t{bytes >= kHugePage ? kHugePage : 64};
  }

  std::mutex mutex_;
  std::vector<Block> kept_;
  size_t kept_bytes_ = 0;
};

// An uninitialised array.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(Index n) : block_(ScratchPool::Get().Take(std::max<Index>(n, 1) * sizeof(T))) {}
  Scratch(Scratch&& other) noexcept : block_(std::exchange(other.block_, {})) {}
  Scratch& operator=(Scratch other) noexcept {
    std::swap(block_, other.block_);
    return *this;
  }
  ~Scratch() {
    if (block_.data) ScratchPool::Get().Give(block_);
  }

  explicit operator bool() const { return block_.data; }
  T* data() const { return static_cast<T*>(block_.data); }
  T& operator[](Index i) const { return data()[i]; }

 private:
  ScratchPool::Block block_;
};

}  // namespace jaxfit
