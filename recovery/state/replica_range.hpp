#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "recovery/protocol/declaration.hpp"
#include "recovery/protocol/placement.hpp"
#include "recovery/state/external_storage.hpp"
#include "src/device/device.hpp"

namespace regroup {

namespace device {
struct ChecksumArray;
}

using device::copy;

/// A range of one state's array. Per-rank state has a separate array for each stable id.
struct Extent {
  int stable_id = protocol::no_stable_id;
  protocol::Range range;

  bool operator==(const Extent&) const = default;
};

/// Long ranges are processed in runs. This returns the run of `all` that follows `run`. It ends at
/// the next multiple of `length`, or at the end of `all`.
inline protocol::Range next_run(protocol::Range run, protocol::Range all,
                                std::uint64_t length) noexcept {
  return {run.end, std::min(all.end, (run.end / length + 1) * length)};
}

/// This member's copy of one extent: the values, and a checksum and a flag for each block of them.
/// A block is *good* if it is known to hold the state's committed values, and otherwise *bad*. All
/// blocks are bad at first. Only good blocks are reported to the planner, sent or saved.
///
/// Blocks begin at multiples of `block` in the whole array, so every copy of a range has the same
/// blocks. A Range argument counts elements of the whole array. The functions that check or mark
/// blocks apply to every block that the range touches.
///
/// One thread at a time may use an object.
class ReplicaRange {
 public:
  using Range = protocol::Range;
  static constexpr std::uint64_t block = 4096;

  /// The length of a run on the host. Three states and their gradient, as in AdamW, then fit a
  /// core's cache.
  static constexpr std::uint64_t cache_run = 2 * block;

  /// The values are the caller's `memory`. Without `checksums`, damage is found only if it raises a
  /// SIGBUS or is reported.
  ReplicaRange(Extent extent, Buffer memory, bool checksums);

  /// The values lie in newly allocated, zeroed memory.
  ReplicaRange(Extent extent, DataType type, device::Location location, bool checksums);

  /// The values lie in the caller's tensors. During a repair, an old and a new replica range may
  /// share those tensors. That is safe, because both hold the values of the committed position.
  ReplicaRange(Extent extent, ExternalStorage external_storage, bool checksums);

  const Extent& extent() const noexcept { return extent_; }
  Range range() const noexcept { return extent_.range; }
  const device::Device& device() const noexcept { return device::of(values_); }
  bool is_external() const noexcept { return external_storage_.has_value(); }

  /// Whether the processor can use a slice() directly. If not, go through read() and write().
  bool is_plain() const noexcept { return !is_external() && device().is_host_accessible(); }

  /// All the values. With external storage there is no such array, and the result is only some of
  /// the memory that the values are stored in.
  Buffer values() const noexcept { return is_external() ? external_storage_->sample() : values_; }

  // In all functions below, `range` must lie inside the extent.

  /// The values of `range`. Not for external storage.
  Buffer slice(Range range) const noexcept {
    return values_.slice(range.begin - extent_.range.begin, range.size());
  }

  /// The count, type and location of the values of `range`. It equals slice(), except that its data
  /// is null with external storage.
  Buffer outline(Range range) const noexcept {
    return is_external() ? values_.slice(0, range.size()) : slice(range);
  }

  /// Temporary memory, located where the values are, for a run of up to `length` in `range`.
  device::Allocation allocate_scratch(Range range, std::uint64_t length) const {
    return device().allocate_scratch(values_.slice(0, std::min(range.size(), length)));
  }

  /// These copy values to or from any location, and are complete on return. They neither check nor
  /// change checksums and flags.
  void read(Range range, Buffer values) const;
  void write(Range range, ConstBuffer values);
  void copy_from(const ReplicaRange& other, Range range);

  /// The part of `range` that consists of whole blocks.
  Range whole_blocks_in(Range range) const noexcept;

  /// Accepts the blocks' present contents: computes their checksums, and marks them good.
  void compute_checksums(Range range);
  void compute_checksums() { compute_checksums(range()); }

  /// Marks as corrupt the blocks that no longer match their checksums. Returns whether all blocks
  /// in the range are good.
  bool verify(Range range);
  bool verify() { return verify(range()); }

  /// The same two, for a range of whole blocks whose `values` the caller already has. With external
  /// storage, this saves a read().
  void compute_checksums(Range range, ConstBuffer values);
  bool verify(Range range, ConstBuffer values);

  /// The same two, for a range of whole blocks whose present checksums the caller already has.
  void accept_checksums(Range range, std::span<const std::uint64_t> found);
  bool compare(Range range, std::span<const std::uint64_t> found);

  /// Does verify() and read(), in one pass where possible. `values` is host memory that will not be
  /// used soon, so the copy bypasses the cache.
  bool read_verified(Range range, Buffer values);

  /// Does copy_from() and verifies `other`, in one pass where possible. If `other` is good there,
  /// this returns true, and marks the blocks that the copy has filled whole as good.
  bool copy_verified(ReplicaRange& other, Range range);

  /// Marks blocks bad because they are damaged. take_damage() will report those that were good.
  void mark_corrupt(Range range);

  /// Marks as corrupt every block that has a byte in `memory`.
  void mark_corrupt(ConstBuffer memory);

  /// Marks blocks bad because they are out of date. take_damage() does not report that.
  void mark_stale(Range range);

  /// Marks the whole blocks in `range` as out of date, and returns as much of their memory as
  /// possible to the system. Only for host memory that this object has allocated.
  void release_memory(Range range);

  /// Whether every block is good, as far as is known without reading the values.
  bool is_whole();

  /// The maximal ranges of good, or of bad, blocks within `range`.
  std::vector<Range> good(Range range) const { return ranges_where(range, true); }
  std::vector<Range> bad(Range range) const { return ranges_where(range, false); }

  /// One range that covers all blocks found corrupt since the last call, including by a SIGBUS.
  /// With external storage it also covers pages that the tensors have lost outside the extent.
  /// Empty if there was no damage.
  Range take_damage();

  /// Whether a SIGBUS is known to have caused some of the damage that take_damage() will report.
  bool has_lost_pages() const noexcept { return has_lost_pages_; }

  /// A checksum of the blocks' checksums. It is equal for two whole copies of an extent if they
  /// hold the same values on the same kind of device.
  std::uint64_t digest() const;

  /// Whether the checksums can lie on the device, where DeviceChecksums works on them with no wait.
  /// The functions above fetch them when they need them.
  bool can_keep_checksums_on_device() const noexcept {
    return values_.on_device() && !is_external() && !sums_.empty();
  }

  /// The values and their checksums on the device, for a comparison. The marks are clear unless an
  /// earlier comparison has found damage that is not yet repaired.
  device::ChecksumArray array_to_compare();

  /// The same, for a launch that accepts the present contents. It marks all blocks good.
  device::ChecksumArray array_to_store();

 private:
  /// Convert between elements of the whole array and indices into `good_` and `sums_`.
  Range blocks_in(Range range) const noexcept;
  Range elements_of(Range blocks) const noexcept;

  device::ChecksumArray array_on_device();
  void fetch_checksums() const;
  void checksum_into(Range blocks, ConstBuffer values, std::uint64_t* sums) const;
  template <class Visit>
  void for_each_run(Range range, Visit visit) const;
  template <class Visit>
  void with_values(Range range, Visit visit) const;
  std::vector<Range> ranges_where(Range range, bool is_good) const;
  void note_damage(Range range) noexcept;
  void mark_poisoned(Range range);

  Extent extent_;
  std::shared_ptr<void> owner_;  // Null unless this object has allocated the values.
  PoisonGuard guard_;
  Buffer values_;  // With external storage its data is null.
  std::optional<ExternalStorage> external_storage_;
  std::vector<bool> good_;
  bool is_known_whole_ = false;              // It saves is_whole() a search.
  mutable std::vector<std::uint64_t> sums_;  // Empty without checksums.
  device::Allocation device_sums_;           // The checksums, followed by the marks.
  mutable bool are_host_sums_current_ = true;
  bool are_device_sums_current_ = false;
  bool has_lost_pages_ = false;
  Range damage_;
};

}  // namespace regroup
