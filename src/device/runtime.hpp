#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "regroup/buffer.hpp"
#include "src/device/errors.hpp"

// The part of the CUDA driver that Regroup uses, loaded on first use. No function waits for a
// stream unless its comment says so. Any thread may call them: each call first makes this process's
// device the thread's current device.
//
// Functions throw UsageError if there is no CUDA or an argument is wrong, std::system_error if
// memory runs out, and Error for anything else. An Error means that the CUDA context is lost, so
// every later call throws the same Error.
namespace regroup::device::runtime {

/// Throws UsageError, with the reason, rather than return 0.
int device_count();

/// Makes `ordinal` this process's device. The default is the current device of the first thread
/// that calls bind().
void select(int ordinal);

/// Makes this process's device the calling thread's current device, which is the one NCCL uses.
void bind();

/// Like bind(), but it ignores errors, so it works even if the context is lost.
void bind_regardless() noexcept;

/// This process's device, if one has been chosen. Does not load CUDA.
std::optional<int> ordinal() noexcept;

/// The error that cost this process its context, if there was one. Does not load CUDA.
std::optional<Finding> loss();

/// Makes a harmless CUDA call, to see whether the context still works, and returns loss().
std::optional<Finding> probe();

std::string pci_bus_id();

/// A new stream, which waits for another only when it is told to. It cannot be destroyed.
CudaStream create_stream(bool has_high_priority = false);

/// One such stream, which never waits for another.
CudaStream private_stream();

/// Whether `data` is memory that this process's device can access.
bool is_reachable(const void* data);
bool is_capturing(CudaStream stream);
bool is_idle(CudaStream stream);

void* allocate(std::size_t bytes);
/// Frees memory from allocate(bytes). Waits for every stream.
void release(void* data) noexcept;

/// Stream-ordered memory, which is valid for the work put on `stream` between the two calls.
void* allocate(std::size_t bytes, CudaStream stream);
void release(void* data, CudaStream stream) noexcept;

/// Pinned host memory, which kernels can access and copies need not wait for. It cannot be freed.
void* allocate_pinned(std::size_t bytes);

void zero(void* data, std::size_t bytes, CudaStream stream);
/// Waits for the stream if one side is pageable host memory.
void copy(const void* from, void* to, std::size_t bytes, CudaStream stream);

/// Finds a kernel of kernels.cu.
const void* find_kernel(const char* name);
/// Runs at least `threads` threads, in whole blocks. `arguments` points to the kernel's struct.
void launch(const void* kernel, std::size_t threads, const void* arguments, CudaStream stream);

using Event = void*;
Event create_event();
void record(Event event, CudaStream stream);
bool has_happened(Event event);
/// Makes later work on `stream` wait for what `event` marks now.
void wait(CudaStream stream, Event event);

}  // namespace regroup::device::runtime
