#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "regroup/buffer.hpp"
#include "src/device/device.hpp"
#include "src/device/pool.hpp"

// Memory and streams of this process's CUDA device. Any thread may call these functions. They throw
// device::Error if the device fails, and UsageError in a build or on a machine without CUDA.
namespace regroup::device {

/// Zeroed memory, which is freed with its last owner. Freeing never throws.
std::shared_ptr<void> allocate_cuda(std::size_t bytes, CudaStream stream);

/// See cuda::set_cache_release(). release_cache() calls that function, if there is one.
void set_cache_release(std::function<void()> release);
void release_cache();

/// Whether work on the device can write this host memory after the call that queued it has
/// returned. It loads no CUDA.
bool is_pinned(ConstBuffer memory);

/// Waits until `stream` has run all of its work, or has been abandoned.
void drain(CudaStream stream);

/// Sets the timeout of drain(), and so of every wait of the CUDA Device. A wait that exceeds it
/// throws an Error with Verdict::restart.
void set_drain_timeout(Duration timeout) noexcept;

/// No such wait times out before `until`. It replaces any earlier extension.
void extend_drains(std::chrono::steady_clock::time_point until) noexcept;

/// Stops using the `stuck` streams, whose kernels will never end because NCCL's abort has hung. The
/// process can then still read its state and send it to other members. No allocate_cuda() memory is
/// freed from now on, because freeing waits for every stream.
void abandon(std::span<const CudaStream> stuck);
bool has_abandoned_streams() noexcept;

/// The stream to use in place of `stream`: itself, or a private stream if it has been abandoned.
CudaStream route(CudaStream stream);

/// Uninitialised memory for the work that is put on `stream` while this object lives. It is
/// allocated and freed in stream order, so neither waits. One thread uses an object.
class Scratch {
 public:
  Scratch(std::size_t bytes, CudaStream stream);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <class T = std::byte>
  T* data() const noexcept {
    return static_cast<T*>(data_);
  }

 private:
  CudaStream stream_;
  void* data_;
};

/// Uninitialised pinned host memory. Keep it until the work that uses it has run.
class Pinned {
 public:
  explicit Pinned(std::size_t bytes);

  template <class T>
  T* data() const noexcept {
    return static_cast<T*>(data_.get());
  }

 private:
  Pool::Handle data_;
};

}  // namespace regroup::device
