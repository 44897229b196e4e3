#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "regroup/buffer.hpp"
#include "src/device/errors.hpp"

// Memory on the member's CUDA device. Functions throw device::Error when the device fails them, and
// UsageError, with the reason, in a build or on a machine without CUDA.
namespace regroup::device {

/// Zeroed, and freed with its last owner. Freeing never throws.
std::shared_ptr<void> allocate(std::size_t bytes, CudaStream stream);

/// Between any two of host and device. Comes after what the buffers' streams already hold, and is
/// complete on return.
void copy(ConstBuffer from, Buffer to);

/// One checksum for each block of `values`, complete on return. The first block has `first_bytes`,
/// the last what is left, and the others `block_bytes`. Any one flipped bit changes a checksum.
void checksum_blocks(ConstBuffer values, std::size_t first_bytes, std::size_t block_bytes,
                     std::span<std::uint64_t> sums);

/// Waits until `stream` has run all that it holds.
void drain(CudaStream stream);

/// What bounds every wait above. Past it they throw an Error that asks for a restart.
void set_patience(Duration patience) noexcept;

/// For a process whose abort of NCCL hangs, so that it can still give its state away. From now on
/// the `stuck` streams are bypassed, and nothing is freed, since freeing waits for every stream.
void abandon(std::span<const CudaStream> stuck);

/// Where work for `stream` goes: there, unless it has been abandoned.
CudaStream route(CudaStream stream);

/// Memory, not zeroed, for what is put on `stream` while this object lives. It waits for nothing.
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
