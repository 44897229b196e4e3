#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "regroup/buffer.hpp"
#include "regroup/options.hpp"

/// A process uses one CUDA device: the device set here, or else the current device of the first
/// thread that hands Regroup a device buffer. See docs/gpu.md.
///
/// Any thread may call these functions. They throw UsageError, with the reason, in a build or on a
/// machine without CUDA, and std::runtime_error if the device fails.
namespace regroup::cuda {

/// The number of CUDA devices that this process sees. It throws rather than return 0.
REGROUP_API int device_count();

/// Makes `ordinal` this process's device, and the calling thread's current one.
REGROUP_API void set_device(int ordinal);

/// Sets and returns the device that Megatron would: LOCAL_RANK if that is set, else `rank` modulo
/// the number of devices.
REGROUP_API int choose_device(Rank rank);

/// The same, for use before Job::join(), which lets a spare start CUDA while it waits. If
/// Options::device is empty, it is set to the device's name, so that the job can refuse the device
/// once it has failed. A member with no rank that finds no device throws std::runtime_error, since
/// a UsageError would end the whole job.
REGROUP_API int choose_device(Options& options);

/// Tells Regroup how to return the unused memory of a caching allocator, such as PyTorch's, to
/// CUDA. Any thread may call `release`: when an allocation has failed, which is then tried again,
/// and before communicators are rebuilt. It replaces the last such function, and may be null. This
/// needs no CUDA.
REGROUP_API void set_cache_release(std::function<void()> release);

// The rest is for programs that do not link the CUDA runtime themselves.

/// Zeroed device memory. Copies of an Array share the memory, which is freed with the last of them.
class REGROUP_API Array {
 public:
  Array() = default;
  Array(std::size_t count, DataType type, CudaStream stream = {});

  Buffer buffer() const noexcept { return buffer_; }

 private:
  std::shared_ptr<void> memory_;
  Buffer buffer_;
};

/// Copies between host and device memory in any direction, after the work that the buffers' streams
/// already hold. The copy is complete on return.
REGROUP_API void copy(ConstBuffer from, Buffer to);

/// Like cudaStreamSynchronize(), but it does not wait for ever if NCCL's abort hangs.
REGROUP_API void synchronize(CudaStream stream = {});

}  // namespace regroup::cuda
