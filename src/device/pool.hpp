#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace regroup::device {

/// CUDA's handles that are not in use, by their size. Making one is slow, and destroying one can
/// wait for every stream, so they are reused and never destroyed. Any thread.
///
/// A pool must never be destroyed either, because CUDA may shut down before static destructors run.
class Pool {
 public:
  struct Return {
    Pool* pool = nullptr;
    std::size_t size = 0;

    void operator()(void* handle) const {
      const std::lock_guard lock(pool->mutex_);
      pool->unused_[size].push_back(handle);
    }
  };
  using Handle = std::unique_ptr<void, Return>;

  /// Calls `make` if no handle of that size is left.
  template <class Make>
  Handle take(Make make, std::size_t size = 0) {
    std::unique_lock lock(mutex_);
    std::vector<void*>& unused = unused_[size];
    if (unused.empty()) {
      lock.unlock();
      return {make(), {this, size}};
    }
    Handle handle(unused.back(), {this, size});
    unused.pop_back();
    return handle;
  }

 private:
  std::mutex mutex_;  // Guards `unused_`.
  std::map<std::size_t, std::vector<void*>> unused_;
};

}  // namespace regroup::device
