#include "src/device/memory.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <vector>

#include "src/base/units.hpp"
#include "src/device/backoff.hpp"
#include "src/device/runtime.hpp"

namespace regroup::device {
namespace {

std::atomic<Duration> drain_timeout = Duration(std::chrono::minutes(10));
std::atomic<std::chrono::steady_clock::time_point> drain_extension;

std::atomic<bool> abandoned = false;
std::mutex stuck_mutex;  // Guards `stuck_streams`.
std::vector<CudaStream> stuck_streams;

struct CacheRelease {
  std::mutex mutex;  // Guards `function`.
  std::function<void()> function;
};

CacheRelease& cache_release() {
  static CacheRelease& instance = *new CacheRelease;  // Exit handlers may still allocate.
  return instance;
}

/// A caching allocator may hold nearly all of the device's memory, and use little of it.
template <class Allocate>
void* retrying_without_cache(Allocate allocate) {
  try {
    return allocate();
  } catch (const std::system_error&) {
    release_cache();
    return allocate();
  }
}

}  // namespace

void set_cache_release(std::function<void()> release) {
  const std::lock_guard lock(cache_release().mutex);
  cache_release().function.swap(release);
}

void release_cache() {
  std::unique_lock lock(cache_release().mutex);
  const std::function<void()> release = cache_release().function;
  lock.unlock();
  if (release && !abandoned) release();  // Freeing waits for every stream.
}

bool is_pinned(ConstBuffer memory) {
  return runtime::ordinal() && !memory.on_device() && memory.count() != 0 &&
         runtime::is_reachable(memory.data());
}

std::shared_ptr<void> allocate_cuda(std::size_t bytes, CudaStream stream) {
  const auto release = [](void* data) {
    if (!abandoned) runtime::release(data);
  };
  const auto allocate = [&] { return runtime::allocate(std::max<std::size_t>(bytes, 1)); };
  std::shared_ptr<void> memory(retrying_without_cache(allocate), release);
  runtime::zero(memory.get(), bytes, route(stream));
  return memory;
}

void drain(CudaStream stream) {
  for (const Backoff backoff; !runtime::is_idle(route(stream)); backoff.pause()) {
    const Duration limit = drain_timeout;
    if (backoff.elapsed() > limit && std::chrono::steady_clock::now() > drain_extension.load()) {
      throw Error({Verdict::restart,
                   fmt::format("a CUDA stream has not drained in {}", format_duration(limit))});
    }
  }
}

void set_drain_timeout(Duration timeout) noexcept { drain_timeout = timeout; }

void extend_drains(std::chrono::steady_clock::time_point until) noexcept {
  drain_extension = until;
}

void abandon(std::span<const CudaStream> stuck) {
  const std::lock_guard lock(stuck_mutex);
  stuck_streams.insert(stuck_streams.end(), stuck.begin(), stuck.end());
  if (abandoned.exchange(true)) return;
  // The CUDA runtime's exit handler would wait for the stuck kernels for ever. Exit handlers run in
  // reverse order of registration, so this handler runs first and ends the process.
  ::on_exit(
      [](int status, void* /*argument*/) {
        std::fflush(nullptr);
        ::_exit(status);
      },
      nullptr);
}

bool has_abandoned_streams() noexcept { return abandoned; }

CudaStream route(CudaStream stream) {
  if (!abandoned) return stream;
  const std::lock_guard lock(stuck_mutex);
  const bool stuck = std::ranges::find(stuck_streams, stream) != stuck_streams.end();
  return stuck ? runtime::private_stream() : stream;
}

Scratch::Scratch(std::size_t bytes, CudaStream stream)
    : stream_(route(stream)), data_(retrying_without_cache([&] {
        return runtime::allocate(std::max<std::size_t>(bytes, 1), stream_);
      })) {}

Scratch::~Scratch() { runtime::release(data_, stream_); }

Pinned::Pinned(std::size_t bytes) {
  static Pool& pool = *new Pool;
  const std::size_t size = std::bit_ceil(std::max<std::size_t>(bytes, 64));
  data_ = pool.take([&] { return runtime::allocate_pinned(size); }, size);
}

}  // namespace regroup::device
