#include "recovery/state/replica_range.hpp"

#include <algorithm>
#include <utility>

#include "src/base/checksum.hpp"
#include "src/device/memory.hpp"
#include "src/kernels/checksum.hpp"

namespace regroup {

using protocol::overlap;
using protocol::Range;

static_assert(Workspace::host_run % ReplicaRange::block == 0 &&
              Workspace::device_run % ReplicaRange::block == 0);

ReplicaRange::ReplicaRange(Extent extent, Buffer memory, bool checksums)
    : extent_(extent),
      values_(memory),
      good_(blocks_in(extent.range).size()),
      sums_(checksums ? good_.size() : 0) {
  if (memory.on_device() || memory.data() == nullptr) return;
  storage_.guard = PoisonGuard({static_cast<std::byte*>(memory.data()), memory.bytes()});
}

ReplicaRange::ReplicaRange(Extent extent, DataType type, std::optional<CudaStream> device,
                           bool checksums)
    : ReplicaRange(extent, Buffer(), checksums) {
  storage_ = Storage::allocate(extent.range.size(), type, device);
  values_ = storage_.values;
}

ReplicaRange::ReplicaRange(Extent extent, ExternalStorage external_storage, bool checksums)
    : ReplicaRange(extent, external_storage.outline(), checksums) {
  external_storage_ = std::move(external_storage);
}

/// Calls visit(run, room) for parts of `range` that cut no further block. `room` can hold the run,
/// and lies where the piece does.
template <class Visit>
void ReplicaRange::for_each_run(Range range, Visit visit) const {
  const std::uint64_t length = on_device() ? Workspace::device_run : Workspace::host_run;
  const Workspace workspace(outline(range), length);
  for (Range run{range.begin, range.begin}; run.end < range.end;) {
    run = next_run(run, range, length);
    visit(run, workspace.first(run.size()));
  }
}

void ReplicaRange::read(Range range, Buffer values) const {
  if (!external_storage_) return copy(slice(range), values);
  if (values.on_device() == values_.on_device() && values.stream() == values_.stream()) {
    external_storage_->read(range, values);
    if (values.on_device()) device::drain(values.stream());
    return;
  }
  for_each_run(range, [&](Range run, Buffer room) {
    external_storage_->read(run, room);
    copy(room, values.slice(run.begin - range.begin, run.size()));
  });
}

void ReplicaRange::write(Range range, ConstBuffer values) {
  if (!external_storage_) return copy(values, slice(range));
  if (values.on_device() == values_.on_device() && values.stream() == values_.stream()) {
    external_storage_->write(range, values);
  } else {
    for_each_run(range, [&](Range run, Buffer room) {
      copy(values.slice(run.begin - range.begin, run.size()), room);
      external_storage_->write(run, room);
    });
  }
  if (values_.on_device()) device::drain(values_.stream());
}

void ReplicaRange::copy_from(const ReplicaRange& other, Range range) {
  if (!external_storage_) return other.read(range, slice(range));
  for_each_run(range, [&](Range run, Buffer room) {
    other.read(run, room);
    write(run, room);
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
  const std::uint64_t first = elements_of(blocks).begin;
  const auto values_of = [&](std::uint64_t index) {
    const Range elements = elements_of({index, index + 1});
    return values.slice(elements.begin - first, elements.size());
  };
  if (blocks.empty()) return;
  if (values.on_device()) {
    return device::checksum_blocks(values, values_of(blocks.begin).bytes(),
                                   block * size_of(values.type()), {sums, blocks.size()});
  }
  for (std::uint64_t index = blocks.begin; index < blocks.end; ++index) {
    const ConstBuffer part = values_of(index);
    *sums++ = kernels::checksum_ahead(part.data(), part.bytes());
  }
}

/// Calls visit(run, values) for the blocks that `range` touches. Without checksums nothing needs
/// their values, so a lodged piece does not put them together.
template <class Visit>
void ReplicaRange::inspect(Range range, Visit visit) const {
  const Range blocks = blocks_in(range);
  if (blocks.empty()) return;
  range = elements_of(blocks);
  if (!external_storage_ || sums_.empty()) return visit(range, outline(range));
  for_each_run(range, [&](Range run, Buffer room) {
    external_storage_->read(run, room);
    visit(run, room);
  });
}

void ReplicaRange::seal(Range range) {
  inspect(range, [&](Range run, ConstBuffer values) { seal(run, values); });
}

void ReplicaRange::seal(Range range, ConstBuffer values) {
  const Range blocks = blocks_in(range);
  if (!sums_.empty()) checksum_into(blocks, values, sums_.data() + blocks.begin);
  std::fill_n(good_.begin() + blocks.begin, blocks.size(), true);
}

bool ReplicaRange::verify(Range range) {
  bool all_good = true;
  inspect(range, [&](Range run, ConstBuffer values) { all_good &= verify(run, values); });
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

/// `found` has the present checksum of each block, if the piece keeps any.
bool ReplicaRange::compare(Range range, std::span<const std::uint64_t> found) {
  const Range blocks = blocks_in(range);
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
  }
}

void ReplicaRange::withdraw(Range range) {
  const Range blocks = blocks_in(range);
  std::fill_n(good_.begin() + blocks.begin, blocks.size(), false);
}

void ReplicaRange::give_back(Range range) {
  range = whole_blocks_in(range);
  if (range.empty()) return;
  withdraw(range);
  Storage::give_back(slice(range));
}

bool ReplicaRange::whole() {
  mark_poisoned(range());
  return std::find(good_.begin(), good_.end(), false) == good_.end();
}

void ReplicaRange::mark_corrupt(ConstBuffer memory) {
  if (!external_storage_) return mark_corrupt(elements_in(values_, extent_.range.begin, memory));
  for (const Range range : external_storage_->made_from(memory)) mark_corrupt(range);
}

/// It may look beyond `range`.
void ReplicaRange::mark_poisoned(Range range) {
  if (!external_storage_) return mark_corrupt(ConstBuffer(storage_.guard.take_lost()));
  for (const ConstBuffer lost : external_storage_->take_lost(range)) {
    mark_corrupt(lost);
    // The guard has wiped these too. As news, they make the job publish and run the step again.
    for (const Range others : external_storage_->others_in(lost)) note_damage(others);
  }
}

void ReplicaRange::note_damage(Range range) noexcept {
  damage_ = damage_.empty()
                ? range
                : Range{std::min(damage_.begin, range.begin), std::max(damage_.end, range.end)};
}

Range ReplicaRange::take_damage() {
  mark_poisoned(range());
  return std::exchange(damage_, {});
}

std::vector<Range> ReplicaRange::runs(Range range, bool of_good) const {
  std::vector<Range> found;
  const Range blocks = blocks_in(range);
  const auto end = good_.begin() + blocks.end;
  for (auto at = std::find(good_.begin() + blocks.begin, end, of_good); at != end;) {
    const auto stop = std::find(at, end, !of_good);
    const Range run{static_cast<std::uint64_t>(at - good_.begin()),
                    static_cast<std::uint64_t>(stop - good_.begin())};
    found.push_back(overlap(elements_of(run), range));
    at = std::find(stop, end, of_good);
  }
  return found;
}

std::uint64_t ReplicaRange::digest() const noexcept {
  return checksum(sums_.data(), sums_.size() * sizeof(std::uint64_t));
}

}  // namespace regroup
