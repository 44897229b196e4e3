#include "recovery/optimizer/publisher.hpp"

#include <utility>

#include "recovery/optimizer/passes.hpp"

namespace regroup::optimizer {
namespace {

/// The run's parameters as one buffer, if they lie back to back in this process.
std::optional<Buffer> values_of(const Run& run) {
  const Buffer whole = run.slots.front()->parameter.values.slice(0, run.count);
  std::size_t offset = 0;
  for (const Slot* slot : run.slots) {
    const auto address = reinterpret_cast<std::uintptr_t>(slot->parameter.values.data());
    if (address != reinterpret_cast<std::uintptr_t>(whole.data()) + offset) return std::nullopt;
    offset += slot->parameter.values.bytes();
  }
  return whole;
}

/// Calls visit(values, staged) for each parameter of a run, whose staging memory is `whole`.
template <class Visit>
void for_each_staged(const Run& run, Buffer whole, Visit visit) {
  std::size_t offset = 0;
  for (const Slot* slot : run.slots) {
    visit(slot->parameter.values, whole.slice(offset, slot->range.count));
    offset += slot->range.count;
  }
}

}  // namespace

bool held_everywhere(std::span<const Shard> shards) noexcept {
  return std::all_of(shards.begin(), shards.end(), [&](const Shard& shard) {
    return shard.count == 0 || shard.holders.size() == shards.size();
  });
}

Publisher::Publisher(const Layout& layout, Group group, const Gradients& gradients)
    : layout_(layout), group_(std::move(group)), gradients_(gradients) {}

std::vector<Buffer> Publisher::memory() const {
  std::vector<Buffer> buffers;
  for (const Run& run : runs_of(layout_, links_of(layout_, &Parameter::values))) {
    buffers.push_back(values_of(run).value());
  }
  return buffers;
}

void Publisher::arrange() {
  const std::span<const Slot> slots = layout_.slots();
  Links links = gradients_.links();
  for (std::size_t i = 0; i < links.size(); ++i) {
    const DataType type = slots[i].parameter.values.type();
    if (links[i] != no_link && slots[links[i]].parameter.values.type() != type) links[i] = no_link;
  }
  packed_ = runs_of(layout_, links);
  // A trainer with buffers of its own has its parameters gathered in place, however they lie.
  // For any other, a rank on which a run is scattered stages it, which keeps the operations few.
  if (layout_.has_gradients()) {
    links = links_of(layout_, &Parameter::values);
    keep_common(group_, links);
  }
  direct_ = runs_of(layout_, links);
}

void Publisher::broadcast(Rank root) const {
  const bool sends = group_.rank() == root;
  Batch batch = group_.batch();
  for (const Run& run : packed_) {
    if (sends) for_each_staged(run, staging(run), passes::convert);
    batch.broadcast(staging(run), root);
  }
  run_for_certain(batch);
  if (sends) return;
  for (const Run& run : packed_) {
    for_each_staged(run, staging(run),
                    [](Buffer values, Buffer staged) { passes::convert(staged, values); });
  }
}

void Publisher::all_gather(std::span<const Shard> shards, Mode mode) const {
  if (held_everywhere(shards)) return;
  const Rank self = group_.rank();
  const bool keeps = mode.keep_on_fault || mode.keep_copies;
  std::vector<const Run*> staged;
  Batch batch = group_.batch();
  for (const Run& run : keeps ? packed_ : direct_) {
    std::optional<Buffer> whole = keeps ? std::nullopt : values_of(run);
    if (!whole) {
      whole = staging(*staged.emplace_back(&run));
      run.for_each_part(shards, [&](const Slot& slot, Range part, Rank owner, Range place) {
        if (owner != self) return;
        passes::convert(slot.values(part), whole->slice(place.offset, place.count));
      });
    }
    for (const Spread& spread : spreads_of(run, *whole, shards)) {
      batch.all_gather(spread.block_of(self), spread.whole, spread.counts);
    }
  }
  mode.keep_on_fault ? run_for_certain(batch) : batch.run();

  for (const Run* run : staged) {
    run->for_each_part(shards, [&](const Slot& slot, Range part, Rank owner, Range place) {
      const bool held = std::ranges::count(shards[owner].holders, self) != 0;
      if (owner == self || (held && mode.keep_copies)) return;
      passes::convert(staging(*run).slice(place.offset, place.count), slot.values(part));
    });
  }
}

/// No sum is narrower than its parameter, so there is room.
Buffer Publisher::staging(const Run& run) const noexcept {
  const Buffer sums = gradients_.sums(run);
  const Buffer values(sums.data(), run.count, run.slots.front()->parameter.values.type());
  return sums.on_device() ? values.on(sums.stream()) : values;
}

/// On a device, a rank whose peer has aborted can finish with garbage and no error. That peer does
/// not enter the barrier.
void Publisher::run_for_certain(Batch& batch) const {
  if (!layout_.stream()) return batch.run();
  batch.start().wait();
  group_.barrier();
}

}  // namespace regroup::optimizer
