#include "recovery/state/replica_range.hpp"

#include <algorithm>
#include <utility>

#include "recovery/state/addresses.hpp"
#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/device/kernel_bodies.hpp"
#include "src/kernels/checksum.hpp"

namespace regroup {

using protocol::overlap;
using protocol::Range;

ReplicaRange::ReplicaRange(Extent extent, Buffer memory, bool checksums)
    : extent_(extent),
      guard_(guard_for(memory)),
      values_(memory),
      good_(blocks_in(extent.range).size()),
      sums_(checksums ? good_.size() : 0) {}

ReplicaRange::ReplicaRange(Extent extent, DataType type, device::Location location, bool checksums)
    : ReplicaRange(extent, Buffer(), checksums) {
  const device::Allocation memory = device::allocate(extent.range.size(), type, location);
  owner_ = memory.owner;
  guard_ = PoisonGuard(memory.host_pages);
  values_ = memory.values;
}

ReplicaRange::ReplicaRange(Extent extent, ExternalStorage external_storage, bool checksums)
    : ReplicaRange(extent, external_storage.outline(), checksums) {
  external_storage_ = std::move(external_storage);
}

/// Calls visit(run, scratch) for consecutive runs of `range`, which are cut between blocks.
/// `scratch` is as long as the run, and located where the values are.
template <class Visit>
void ReplicaRange::for_each_run(Range range, Visit visit) const {
  const std::uint64_t length = device().run_length(cache_run, /*needs_scratch=*/true);
  const device::Allocation scratch = allocate_scratch(range, length);
  for (Range run{range.begin, range.begin}; run.end < range.end;) {
    run = next_run(run, range, length);
    visit(run, scratch.values.slice(0, run.size()));
  }
}

void ReplicaRange::read(Range range, Buffer values) const {
  if (!external_storage_) return copy(slice(range), values);
  if (device::location_of(values) == device::location_of(values_)) {
    external_storage_->read(range, values);
    return device().synchronize(values);
  }
  for_each_run(range, [&](Range run, Buffer scratch) {
    external_storage_->read(run, scratch);
    copy(scratch, values.slice(run.begin - range.begin, run.size()));
  });
}

void ReplicaRange::write(Range range, ConstBuffer values) {
  if (!external_storage_) return copy(values, slice(range));
  if (device::location_of(values) == device::location_of(values_)) {
    external_storage_->write(range, values);
  } else {
    for_each_run(range, [&](Range run, Buffer scratch) {
      copy(values.slice(run.begin - range.begin, run.size()), scratch);
      external_storage_->write(run, scratch);
    });
  }
  device().synchronize(values_);
}

void ReplicaRange::copy_from(const ReplicaRange& other, Range range) {
  if (!external_storage_) return other.read(range, slice(range));
  for_each_run(range, [&](Range run, Buffer scratch) {
    other.read(run, scratch);
    write(run, scratch);
  });
}

Range ReplicaRange::blocks_in(Range range) const noexcept {
  range = overlap(range, extent_.range);
  if (range.empty()) return {};
  const std::uint64_t first = extent_.range.begin / block;
  return {range.begin / block - first, (range.end - 1) / block + 1 - first};
}

Range ReplicaRange::elements_of(Range blocks) const noexcept {
  const std::uint64_t first = extent_.range.begin / block;
  return overlap({(first + blocks.begin) * block, (first + blocks.end) * block}, extent_.range);
}

Range ReplicaRange::whole_blocks_in(Range range) const noexcept {
  if (range.begin != extent_.range.begin) range.begin = (range.begin + block - 1) / block * block;
  if (range.end != extent_.range.end) range.end = range.end / block * block;
  return overlap(range, extent_.range);
}

void ReplicaRange::checksum_into(Range blocks, ConstBuffer values, std::uint64_t* sums) const {
  if (blocks.empty()) return;
  const std::size_t size = size_of(values.type());
  const Range first_block = elements_of({blocks.begin, blocks.begin + 1});
  device::of(values).checksum_blocks(values, first_block.size() * size, block * size,
                                     {sums, blocks.size()});
}

/// Calls visit(run, values) for runs that cover the blocks that `range` touches. The values are
/// needed only for checksums. So without checksums, values in external storage are not read, and
/// `values` has null data.
template <class Visit>
void ReplicaRange::with_values(Range range, Visit visit) const {
  const Range blocks = blocks_in(range);
  if (blocks.empty()) return;
  range = elements_of(blocks);
  if (!external_storage_ || sums_.empty()) return visit(range, outline(range));
  for_each_run(range, [&](Range run, Buffer scratch) {
    external_storage_->read(run, scratch);
    visit(run, scratch);
  });
}

void ReplicaRange::compute_checksums(Range range) {
  with_values(range, [&](Range run, ConstBuffer values) { compute_checksums(run, values); });
}

void ReplicaRange::compute_checksums(Range range, ConstBuffer values) {
  const Range blocks = blocks_in(range);
  if (blocks.size() != good_.size()) fetch_checksums();
  if (!sums_.empty()) checksum_into(blocks, values, sums_.data() + blocks.begin);
  are_host_sums_current_ = true;
  are_device_sums_current_ = false;
  std::fill_n(good_.begin() + blocks.begin, blocks.size(), true);
}

void ReplicaRange::accept_checksums(Range range, std::span<const std::uint64_t> found) {
  const Range blocks = blocks_in(range);
  REGROUP_CHECK(found.size() == blocks.size());
  fetch_checksums();
  if (!sums_.empty()) std::ranges::copy(found, sums_.data() + blocks.begin);
  are_device_sums_current_ = false;
  std::fill_n(good_.begin() + blocks.begin, blocks.size(), true);
}

bool ReplicaRange::verify(Range range) {
  bool all_good = true;
  with_values(range, [&](Range run, ConstBuffer values) { all_good &= verify(run, values); });
  return all_good;
}

bool ReplicaRange::verify(Range range, ConstBuffer values) {
  const Range blocks = blocks_in(range);
  thread_local std::vector<std::uint64_t> found;
  if (!sums_.empty()) {
    found.resize(blocks.size());
    checksum_into(blocks, values, found.data());
  }
  return compare(range, found);
}

bool ReplicaRange::read_verified(Range range, Buffer values) {
  const auto in_two_passes = [&](Range part) {
    if (part.empty()) return true;
    read(part, values.slice(part.begin - range.begin, part.size()));
    return verify(part);
  };
  const Range whole = whole_blocks_in(range);
  if (!is_plain() || sums_.empty() || whole.empty()) return in_two_passes(range);

  const Range blocks = blocks_in(whole);
  std::vector<std::uint64_t> found;
  found.reserve(blocks.size());
  const kernels::Streamer streamer;
  for (std::uint64_t index = blocks.begin; index < blocks.end; ++index) {
    const Range elements = elements_of({index, index + 1});
    const Buffer from = slice(elements);
    const Buffer to = values.slice(elements.begin - range.begin, elements.size());
    found.push_back(streamer.pack({static_cast<const std::byte*>(from.data()), from.bytes()},
                                  static_cast<std::byte*>(to.data())));
  }
  return compare(whole, found) && in_two_passes({range.begin, whole.begin}) &&
         in_two_passes({whole.end, range.end});
}

bool ReplicaRange::copy_verified(ReplicaRange& other, Range range) {
  const bool has_same_blocks =
      whole_blocks_in(range) == range && other.whole_blocks_in(range) == range;
  if (has_same_blocks && is_plain() && other.is_plain() && !other.sums_.empty()) {
    if (!other.read_verified(range, slice(range))) return false;
    const Range blocks = other.blocks_in(range);
    accept_checksums(range, std::span(other.sums_).subspan(blocks.begin, blocks.size()));
    return true;
  }
  if (!other.verify(range)) return false;
  copy_from(other, range);
  // Check again: the copy may have been the first access to a poisoned page.
  if (!other.verify(range)) return false;
  compute_checksums(whole_blocks_in(range));
  return true;
}

/// `found` is not used if this object keeps no checksums.
bool ReplicaRange::compare(Range range, std::span<const std::uint64_t> found) {
  const Range blocks = blocks_in(range);
  fetch_checksums();
  mark_poisoned(range);
  bool all_good = true;
  for (std::uint64_t index = blocks.begin; index < blocks.end; ++index) {
    if (!sums_.empty() && found[index - blocks.begin] != sums_[index]) {
      mark_corrupt(elements_of({index, index + 1}));
    }
    all_good = all_good && good_[index];
  }
  return all_good;
}

void ReplicaRange::mark_corrupt(Range range) {
  const Range blocks = blocks_in(range);
  for (std::uint64_t index = blocks.begin; index < blocks.end; ++index) {
    if (good_[index]) note_damage(elements_of({index, index + 1}));
    good_[index] = false;
    is_known_whole_ = false;
  }
}

void ReplicaRange::mark_stale(Range range) {
  const Range blocks = blocks_in(range);
  std::fill_n(good_.begin() + blocks.begin, blocks.size(), false);
  is_known_whole_ = false;
}

void ReplicaRange::release_memory(Range range) {
  range = whole_blocks_in(range);
  if (range.empty()) return;
  mark_stale(range);
  device::release_host_pages(slice(range));
}

bool ReplicaRange::is_whole() {
  mark_poisoned(range());
  is_known_whole_ = is_known_whole_ || std::find(good_.begin(), good_.end(), false) == good_.end();
  return is_known_whole_;
}

void ReplicaRange::mark_corrupt(ConstBuffer memory) {
  if (!external_storage_) return mark_corrupt(elements_in(values_, extent_.range.begin, memory));
  for (const Range range : external_storage_->elements_stored_in(memory)) mark_corrupt(range);
}

/// Marks as corrupt the blocks whose pages a SIGBUS has replaced: at least those in `range`.
void ReplicaRange::mark_poisoned(Range range) {
  const auto mark_lost = [&](ConstBuffer pages) {
    has_lost_pages_ |= pages.count() != 0;
    mark_corrupt(pages);
  };
  if (!external_storage_) return mark_lost(guard_.take_lost());
  for (const ConstBuffer lost : external_storage_->take_lost(range)) {
    mark_lost(lost);
    // The lost pages may also hold elements of the caller's tensors outside this extent. Reporting
    // those as damage makes the job publish them again, and then redo the step.
    for (const Range others : external_storage_->elements_outside_range_in(lost))
      note_damage(others);
  }
}

void ReplicaRange::note_damage(Range range) noexcept {
  damage_ = damage_.empty()
                ? range
                : Range{std::min(damage_.begin, range.begin), std::max(damage_.end, range.end)};
}

Range ReplicaRange::take_damage() {
  mark_poisoned(range());
  has_lost_pages_ = false;
  return std::exchange(damage_, {});
}

std::vector<Range> ReplicaRange::ranges_where(Range range, bool is_good) const {
  std::vector<Range> found;
  const Range blocks = blocks_in(range);
  const auto end = good_.begin() + blocks.end;
  for (auto at = std::find(good_.begin() + blocks.begin, end, is_good); at != end;) {
    const auto stop = std::find(at, end, !is_good);
    const Range run{static_cast<std::uint64_t>(at - good_.begin()),
                    static_cast<std::uint64_t>(stop - good_.begin())};
    found.push_back(overlap(elements_of(run), range));
    at = std::find(stop, end, is_good);
  }
  return found;
}

std::uint64_t ReplicaRange::digest() const {
  fetch_checksums();
  return checksum(sums_.data(), sums_.size() * sizeof(std::uint64_t));
}

device::ChecksumArray ReplicaRange::array_to_compare() {
  const device::ChecksumArray array = array_on_device();
  if (!are_device_sums_current_) {
    copy({sums_.data(), sums_.size(), DataType::int64}, device_sums_.values.slice(0, sums_.size()));
    device().zero(device_sums_.values.slice(sums_.size(), sums_.size()));
    are_device_sums_current_ = true;
  }
  return array;
}

device::ChecksumArray ReplicaRange::array_to_store() {
  const device::ChecksumArray array = array_on_device();
  if (!is_known_whole_) std::fill(good_.begin(), good_.end(), true);
  is_known_whole_ = are_device_sums_current_ = true;
  are_host_sums_current_ = false;
  return array;
}

device::ChecksumArray ReplicaRange::array_on_device() {
  if (!device_sums_.owner) {
    device_sums_ = device::allocate(2 * sums_.size(), DataType::int64, values_.stream());
  }
  const std::size_t size = size_of(values_.type());
  auto* const sums = static_cast<std::uint64_t*>(device_sums_.values.data());
  return {static_cast<const unsigned char*>(values_.data()),
          values_.bytes(),
          elements_of({0, 1}).size() * size,
          block * size,
          sums,
          sums + sums_.size()};
}

void ReplicaRange::fetch_checksums() const {
  if (are_host_sums_current_) return;
  copy(device_sums_.values.slice(0, sums_.size()), {sums_.data(), sums_.size(), DataType::int64});
  are_host_sums_current_ = true;
}

}  // namespace regroup
