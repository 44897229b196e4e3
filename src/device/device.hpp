#pragma once

// The seam between code that works on arrays and the kind of memory that holds them. Code above
// this folder asks `device::of(buffer)` for a Device, and does not test for CUDA itself.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "regroup/buffer.hpp"
#include "src/device/errors.hpp"
#include "src/kernels/optimizer.hpp"

namespace regroup::device {

/// Where memory lies: on the CUDA device, used in the order of this stream, or else on the host.
using Location = std::optional<CudaStream>;

inline Location location_of(ConstBuffer memory) noexcept {
  return memory.on_device() ? Location(memory.stream()) : std::nullopt;
}

inline Buffer buffer_at(Location location, void* data, std::size_t count, DataType type) noexcept {
  const Buffer values(data, count, type);
  return location ? values.on(*location) : values;
}

/// An array that the library owns. It is freed, without throwing, with the last copy of `owner`.
struct Allocation {
  std::shared_ptr<void> owner;
  Buffer values;
  /// The whole host pages that were mapped for `values`. Empty for any other memory.
  std::span<std::byte> host_pages = {};
};

/// The arguments of one kernels::add_squares().
struct SquaresPart {
  ConstBuffer values;
  std::size_t offset = 0;
  kernels::ExactSum* sum = nullptr;
};

/// What can be done with one kind of memory. There are two implementations, the host and CUDA.
/// They have no state, and any thread may use them, even while the process exits.
///
/// On the host, every call is complete when it returns. On CUDA, a call only puts work on the
/// stream of its first buffer, unless its comment says that it waits. CUDA calls throw
/// device::Error if the device fails, and UsageError in a build or on a machine without CUDA.
class Device {
 public:
  // Properties.

  /// Whether the processor can read and write this memory. If it cannot, data for another member or
  /// for a checkpoint is staged through host memory, and a SIGBUS cannot come from this memory.
  virtual bool is_host_accessible() const noexcept = 0;

  /// Whether a collective can end with garbage and no error, as NCCL's do when a peer aborts.
  virtual bool collectives_may_fail_silently() const noexcept = 0;

  /// How many elements to process at a time, when several passes go over a long array. The host
  /// returns `cache_sized`, so that later passes find the run in the cache. CUDA waits once for the
  /// checksums of each run, so it returns a large power of two: 2^24 if each run `needs_scratch`.
  virtual std::uint64_t run_length(std::uint64_t cache_sized, bool needs_scratch) const = 0;

  // Memory. New memory has the count, type and location of `like`, whose data is not used.

  /// Zeroed memory for long-lived arrays.
  virtual Allocation allocate(ConstBuffer like) const = 0;

  /// Temporary memory with any contents. Neither allocating nor freeing it waits for a stream.
  virtual Allocation allocate_scratch(ConstBuffer like) const = 0;

  /// Waits until all work on the stream of `memory` has finished.
  virtual void synchronize(ConstBuffer memory) const = 0;

  /// Copies bytes within this device, or between it and the host, and waits. See device::copy().
  virtual void copy(ConstBuffer from, Buffer to) const = 0;

  virtual void zero(Buffer values) const = 0;

  /// Computes one checksum for each block of `values`, and waits. The first block has
  /// `first_bytes`, the last has what is left, and the others have `block_bytes`. `sums` is host
  /// memory, and not empty. Each kind of device has its own checksum function.
  virtual void checksum_blocks(ConstBuffer values, std::size_t first_bytes, std::size_t block_bytes,
                               std::span<std::uint64_t> sums) const = 0;

  // The optimizer's kernels, which "src/kernels/optimizer.hpp" describes. Every device gives the
  // same bits, except in the payload of a NaN. All arrays must lie on this device.

  virtual void convert(ConstBuffer from, Buffer to) const = 0;
  virtual void split(ConstBuffer values, kernels::SplitFloats parts) const = 0;
  virtual void join(kernels::SplitFloats parts, Buffer values) const = 0;
  virtual void accumulate(ConstBuffer terms, float* sums, kernels::Term term) const = 0;

  /// Sets `*overflow`, which lies on this device, to 1 if a term does not fit `format`.
  virtual void accumulate(ConstBuffer terms, std::int64_t* sums, kernels::Term term,
                          kernels::FixedPoint format, std::int32_t* overflow) const = 0;

  /// Waits once for all of `parts`, which must share a stream. Their sums are host objects.
  virtual void add_squares(std::span<const SquaresPart> parts) const = 0;

  virtual void adamw(const kernels::AdamWFactors& factors, ConstBuffer gradients,
                     kernels::AdamWArrays state, Buffer parameters) const = 0;

 protected:
  // Trivial, so that the devices outlive static destruction: an exit handler may still save state.
  ~Device() = default;
};

extern const Device& host_device;
extern const Device& cuda_device;

inline const Device& at(Location location) noexcept { return location ? cuda_device : host_device; }
inline const Device& of(ConstBuffer memory) noexcept { return at(location_of(memory)); }

/// See Device::allocate().
inline Allocation allocate(std::size_t count, DataType type, Location location) {
  return at(location).allocate(buffer_at(location, nullptr, count, type));
}

/// Copies between any two locations, after the work that the buffers' streams already hold. The
/// copy is complete on return. Throws UsageError if the buffers differ in their number of bytes.
void copy(ConstBuffer from, Buffer to);

/// Returns to the system the huge pages that lie wholly inside `values`, a part of a host
/// Allocation. They read as zeros afterwards. Releasing less would split a huge page, and free
/// nothing.
void release_host_pages(Buffer values) noexcept;

/// Whether `buffer` has one of the types in which gradients are summed.
inline bool holds_sums(ConstBuffer buffer) noexcept {
  const DataType type = buffer.type();
  return type == DataType::float32 || type == DataType::bfloat16 || type == DataType::int64;
}

}  // namespace regroup::device
