#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "regroup/buffer.hpp"
#include "src/device/errors.hpp"

// The part of the CUDA runtime that Regroup uses, loaded on first need. Nothing here waits for a
// stream unless it says so. Any thread: each call makes the member's device the thread's current
// one.
//
// Functions throw UsageError where there is no CUDA or an argument is wrong, std::system_error when
// memory runs out, and Error for the rest. After one Error, every call throws it again.
namespace regroup::device::runtime {

/// Throws UsageError, with the reason, rather than return 0.
int device_count();

/// Makes `ordinal` the member's device. Without this it is the first caller's current device.
void select(int ordinal);

/// Makes the member's device current, for a library that looks.
void bind();

/// Likewise, even if the context is lost.
void bind_regardless() noexcept;

/// The member's device, if it has one yet. Loads nothing.
std::optional<int> ordinal() noexcept;

/// The error that cost this process its context, if any has. Loads nothing.
std::optional<Finding> loss();

/// Asks the context whether it still works, and returns loss().
std::optional<Finding> probe();

std::string pci_bus_id();

/// A stream that waits for no other, and lives as long as the process.
CudaStream private_stream();

/// Whether `data` is memory that the member's device can reach.
bool is_reachable(const void* data);
bool is_capturing(CudaStream stream);
bool is_idle(CudaStream stream);

void* allocate(std::size_t bytes);
/// Waits for every stream.
void release(void* data) noexcept;

/// Memory that exists between two points of a stream.
void* allocate(std::size_t bytes, CudaStream stream);
void release(void* data, CudaStream stream) noexcept;

void zero(void* data, std::size_t bytes, CudaStream stream);
/// Waits for the stream if one side is pageable host memory.
void copy(const void* from, void* to, std::size_t bytes, CudaStream stream);

/// Finds a kernel of kernels.cu.
const void* find_kernel(const char* name);
/// Runs at least `threads` threads, in whole blocks. Every kernel takes one struct.
void launch(const void* kernel, std::size_t threads, const void* arguments, CudaStream stream);

using Event = void*;
Event create_event();
void record(Event event, CudaStream stream);
bool has_happened(Event event);

}  // namespace regroup::device::runtime
