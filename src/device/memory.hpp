#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "regroup/buffer.hpp"
#include "src/device/device.hpp"

// Memory and streams of this process's CUDA device. Any thread may call these functions. They throw
// device::Error if the device fails, and UsageError in a build or on a machine without CUDA.
namespace regroup::device {

/// Zeroed memory, which is freed with its last owner. Freeing never throws.
std::shared_ptr<void> allocate_cuda(std::size_t bytes, CudaStream stream);

/// Waits until `stream` has run all of its work, or has been abandoned.
void drain(CudaStream stream);

/// Sets the timeout of drain(), and so of every wait of the CUDA Device. A wait that exceeds it
/// throws an Error with Verdict::restart.
void set_drain_timeout(Duration timeout) noexcept;

/// Stops using the `stuck` streams, whose kernels will never end because NCCL's abort has hung. The
/// process can then still read its state and send it to other members. No allocate_cuda() memory is
/// freed from now on, because freeing waits for every stream.
void abandon(std::span<const CudaStream> stuck);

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

}  // namespace regroup::device
