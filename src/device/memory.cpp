#include "src/device/memory.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "src/base/check.hpp"
#include "src/base/units.hpp"
#include "src/device/backoff.hpp"
#include "src/device/launch.hpp"
#include "src/device/runtime.hpp"

namespace regroup::device {
namespace {

std::atomic<Duration> wait_limit = Duration(std::chrono::minutes(10));

std::atomic<bool> abandoned = false;
std::mutex stuck_mutex;
std::vector<CudaStream> stuck_streams;

}  // namespace

std::shared_ptr<void> allocate(std::size_t bytes, CudaStream stream) {
  const auto release = [](void* data) {
    if (!abandoned) runtime::release(data);
  };
  std::shared_ptr<void> memory(runtime::allocate(std::max<std::size_t>(bytes, 1)), release);
  runtime::zero(memory.get(), bytes, route(stream));
  return memory;
}

void copy(ConstBuffer from, Buffer to) {
  require(from.bytes() == to.bytes(), "cannot copy {} bytes into a buffer of {}", from.bytes(),
          to.bytes());
  if (from.bytes() == 0) return;
  if (!from.on_device() && !to.on_device()) {
    std::memmove(to.data(), from.data(), from.bytes());
    return;
  }
  // A copy of pageable memory would wait for its stream by itself, and without a limit.
  if (from.on_device()) drain(from.stream());
  if (to.on_device()) drain(to.stream());
  const CudaStream stream = to.on_device() ? to.stream() : from.stream();
  runtime::copy(from.data(), to.data(), from.bytes(), route(stream));
  drain(stream);
}

void checksum_blocks(ConstBuffer values, std::size_t first_bytes, std::size_t block_bytes,
                     std::span<std::uint64_t> sums) {
  if (sums.empty()) return;
  const std::size_t first = std::min(first_bytes, values.bytes());
  REGROUP_CHECK(block_bytes != 0 &&
                sums.size() == 1 + divide_up(values.bytes() - first, block_bytes));
  // A stream that is stuck must be found out before anything is put on it.
  drain(values.stream());
  const CudaStream stream = route(values.stream());
  const Scratch results(sums.size_bytes(), stream);
  runtime::zero(results.data(), sums.size_bytes(), stream);
  launch(Checksum{static_cast<const unsigned char*>(values.data()), values.bytes(), first,
                  block_bytes, sums.size(), results.data<std::uint64_t>()},
         stream);
  copy(ConstBuffer(results.data(), sums.size_bytes()).on(stream),
       {sums.data(), sums.size_bytes(), DataType::uint8});
}

void drain(CudaStream stream) {
  for (const Backoff backoff; !runtime::is_idle(route(stream)); backoff.pause()) {
    if (const Duration limit = wait_limit; backoff.elapsed() > limit) {
      throw Error({Verdict::restart,
                   fmt::format("a CUDA stream has not drained in {}", format_duration(limit))});
    }
  }
}

void set_patience(Duration patience) noexcept { wait_limit = patience; }

void abandon(std::span<const CudaStream> stuck) {
  const std::lock_guard lock(stuck_mutex);
  stuck_streams.insert(stuck_streams.end(), stuck.begin(), stuck.end());
  if (abandoned.exchange(true)) return;
  // The CUDA runtime's own exit handler would wait for the stuck kernels. This one runs before it.
  ::on_exit(
      [](int status, void* /*argument*/) {
        std::fflush(nullptr);
        ::_exit(status);
      },
      nullptr);
}

CudaStream route(CudaStream stream) {
  if (!abandoned) return stream;
  const std::lock_guard lock(stuck_mutex);
  const bool stuck = std::ranges::find(stuck_streams, stream) != stuck_streams.end();
  return stuck ? runtime::private_stream() : stream;
}

Scratch::Scratch(std::size_t bytes, CudaStream stream)
    : stream_(route(stream)), data_(runtime::allocate(std::max<std::size_t>(bytes, 1), stream_)) {}

Scratch::~Scratch() { runtime::release(data_, stream_); }

}  // namespace regroup::device
