#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "recovery/protocol/placement.hpp"
#include "src/device/device.hpp"
#include "src/health/poison_guard.hpp"

namespace regroup {

/// Stores a range of a sharded array in the caller's tensors: see ShardedSpec::memory.
///
/// A float32 element in a bfloat16 tensor is *split*: the tensor holds its rounded value, and this
/// object keeps the 17 bits that restore it. Those bits start as zeros, so every element starts as
/// what its tensor holds.
///
/// It belongs to a ReplicaRange, and one thread at a time may use it.
class ExternalStorage {
 public:
  using Range = protocol::Range;

  /// `tensors` make up the whole array, whose elements are of `type`.
  ExternalStorage(Range range, DataType type, std::span<const Buffer> tensors);

  /// The count, type and location of the values, with null data.
  Buffer outline() const noexcept { return outline_; }

  /// Some memory that the values are stored in, for fault injection: the extra bits of the split
  /// elements if there are any, and otherwise the first tensor.
  Buffer sample() const noexcept;

  /// `values` must have the same location as the tensors. On CUDA, neither function waits.
  void read(Range range, Buffer values) const;
  void write(Range range, ConstBuffer values) const;

  /// The elements that have some of their bits in `memory`.
  std::vector<Range> elements_stored_in(ConstBuffer memory) const;

  /// The elements of the tensors that lie in `memory`, but outside this object's range. The caller
  /// writes those elements itself, in a publish hook.
  std::vector<Range> elements_outside_range_in(ConstBuffer memory) const;

  /// Returns and forgets the pages that a SIGBUS has replaced: at least those that `range` is
  /// stored in.
  std::vector<ConstBuffer> take_lost(Range range);

 private:
  /// The part of the range that lies in one tensor.
  struct Segment {
    Range range;
    Buffer memory;
    std::size_t first_split = 0;  ///< How many split elements the earlier segments have.
    std::size_t guard = 0;        ///< An index into `guards_`.
  };

  void guard_tensors();
  std::span<const Segment> segments_in(Range range) const;
  bool is_split(const Segment& segment) const noexcept;
  kernels::SplitFloats split_form_of(const Segment& segment, std::uint64_t element) const noexcept;

  Range range_;
  std::vector<Buffer> tensors_;
  Buffer outline_;
  std::vector<Segment> segments_;
  std::size_t split_count_ = 0;
  device::Allocation extra_bits_;  // The lower halves of the split elements, then their carries.
  PoisonGuard extra_bits_guard_;
  std::vector<PoisonGuard> guards_;
};

}  // namespace regroup
