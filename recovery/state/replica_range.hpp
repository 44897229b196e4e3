#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "recovery/protocol/declaration.hpp"
#include "recovery/protocol/placement.hpp"
#include "recovery/state/external_storage.hpp"

namespace regroup {

/// A range of one state's array.
struct Extent {
  int stable_id = protocol::no_stable_id;
  protocol::Range range;

  bool operator==(const Extent&) const = default;
};

/// An extent's values, and which of its blocks can be trusted. A new piece has none that can.
///
/// Blocks begin at multiples of `block` in the whole array, so every copy of a range has the same
/// ones. Ranges are in elements of the whole array, and stand for all the blocks that they touch.
/// One thread at a time may use it.
class ReplicaRange {
 public:
  using Range = protocol::Range;
  static constexpr std::uint64_t block = 4096;

  /// In the caller's memory. Without `checksums`, only damage that is reported is known.
  ReplicaRange(Extent extent, Buffer memory, bool checksums);

  /// In memory of its own, zeroed.
  ReplicaRange(Extent extent, DataType type, std::optional<CudaStream> device, bool checksums);

  /// In the caller's tensors, which other pieces of the state may share. As good blocks are right
  /// at the committed position, pieces never write different values to one place.
  ReplicaRange(Extent extent, ExternalStorage external_storage, bool checksums);

  const Extent& extent() const noexcept { return extent_; }
  Range range() const noexcept { return extent_.range; }
  bool on_device() const noexcept { return values_.on_device(); }
  bool lodged() const noexcept { return external_storage_.has_value(); }

  /// Of a lodged piece, only some of the memory that they are made from.
  Buffer values() const noexcept {
    return external_storage_ ? external_storage_->sample() : values_;
  }

  // For all of these, `range` must lie inside the extent.

  /// Not for a lodged piece.
  Buffer slice(Range range) const noexcept {
    return values_.slice(range.begin - extent_.range.begin, range.size());
  }

  /// The slice, but with null data if the piece is lodged.
  Buffer outline(Range range) const noexcept {
    return external_storage_ ? values_.slice(0, range.size()) : slice(range);
  }

  /// Whether the host can use a slice. If not, it must read() and write().
  bool is_plain() const noexcept { return !external_storage_ && !values_.on_device(); }

  /// To and from host or device memory. Complete on return.
  void read(Range range, Buffer values) const;
  void write(Range range, ConstBuffer values);
  void copy_from(const ReplicaRange& other, Range range);

  /// The part of `range` that cuts no block.
  Range whole_blocks_in(Range range) const noexcept;

  /// Takes the blocks' present contents as right.
  void seal(Range range);
  void seal() { seal(range()); }

  /// Condemns the blocks that no longer match their checksums. Returns whether all are good.
  bool verify(Range range);
  bool verify() { return verify(range()); }

  /// Likewise for whole blocks whose `values` are at hand, which spares a lodged piece a read().
  void seal(Range range, ConstBuffer values);
  bool verify(Range range, ConstBuffer values);

  /// verify() and read() into host memory that will not be used soon, in one pass where it can.
  bool read_verified(Range range, Buffer values);

  void mark_corrupt(Range range);

  /// Like mark_corrupt(), for blocks that are only out of date: it is no news.
  void withdraw(Range range);

  /// Withdraws the whole blocks in `range`, and returns what it can of their memory to the system.
  /// Only for plain memory of its own.
  void give_back(Range range);

  /// Condemns what it has of `memory`.
  void mark_corrupt(ConstBuffer memory);

  /// Whether every block is good, as far as is known without reading it.
  bool whole();

  /// The longest runs of good, or of bad, blocks within `range`.
  std::vector<Range> good(Range range) const { return runs(range, true); }
  std::vector<Range> bad(Range range) const { return runs(range, false); }

  /// Spans the blocks that have turned bad since the last call, by a SIGBUS too, and what a
  /// lodged piece's tensors have lost outside its range. Usually empty.
  Range take_damage();

  /// Equal for two whole copies of an extent, in the same kind of memory, that hold the same.
  std::uint64_t digest() const noexcept;

 private:
  /// Indices of the blocks that `range` touches.
  Range blocks_in(Range range) const noexcept;
  Range elements_of(Range blocks) const noexcept;
  void checksum_into(Range blocks, ConstBuffer values, std::uint64_t* sums) const;
  bool compare(Range range, std::span<const std::uint64_t> found);
  template <class Visit>
  void for_each_run(Range range, Visit visit) const;
  template <class Visit>
  void inspect(Range range, Visit visit) const;
  std::vector<Range> runs(Range range, bool of_good) const;
  void note_damage(Range range) noexcept;
  void mark_poisoned(Range range);

  Extent extent_;
  Storage storage_;
  Buffer values_;  // Its data is null if the piece is lodged.
  std::optional<ExternalStorage> external_storage_;
  std::vector<bool> good_;
  std::vector<std::uint64_t> sums_;  // Empty without checksums.
  Range damage_;
};

}  // namespace regroup
