#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "recovery/state/storage.hpp"
#include "src/kernels/elements.hpp"

namespace regroup {

/// A range of a sharded array that lives in the caller's tensors: see ShardedSpec::memory.
///
/// Where floats lie in a bfloat16 tensor, it keeps the rest of their bits. Those start as zeros, so
/// the values start as what the tensors hold.
class ExternalStorage {
 public:
  using Range = protocol::Range;

  /// `tensors` make up the whole array, whose elements are of `type`.
  ExternalStorage(Range range, DataType type, std::span<const Buffer> tensors);

  /// The count, type and place of the values, with null data.
  Buffer outline() const noexcept { return outline_; }

  /// Some memory that the values are made from: its own, if it has any.
  Buffer sample() const noexcept;

  /// `values` must lie where the tensors do. On a device, neither waits.
  void read(Range range, Buffer values) const;
  void write(Range range, ConstBuffer values) const;

  /// The elements that have some of their bits in `memory`.
  std::vector<Range> made_from(ConstBuffer memory) const;

  /// The elements outside its range that lie in `memory`. They are the caller's to write.
  std::vector<Range> others_in(ConstBuffer memory) const;

  /// Pages that have been lost since they were last taken: at least those that `range` needs.
  std::vector<ConstBuffer> take_lost(Range range);

 private:
  /// The part of the range that lies in one tensor.
  struct Segment {
    Range range;
    Buffer memory;
    std::size_t first_rest = 0;  ///< Its first index among the elements that are split.
    std::size_t guard = 0;
  };

  void guard(std::span<const Buffer> tensors);
  std::span<const Segment> segments_in(Range range) const;
  bool is_split(const Segment& segment) const noexcept;
  kernels::SplitFloats parts_of(const Segment& segment, std::uint64_t element) const noexcept;

  Range range_;
  std::vector<Buffer> tensors_;
  Buffer outline_;
  std::vector<Segment> segments_;
  std::size_t split_count_ = 0;
  Storage rest_;  // The lower halves of the split elements, then their carries.
  std::vector<PoisonGuard> guards_;
};

}  // namespace regroup
