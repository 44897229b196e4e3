#include "recovery/optimizer/parameter_exchange.hpp"

#include <algorithm>
#include <optional>
#include <utility>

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

}  // namespace

bool held_everywhere(std::span<const Shard> shards) noexcept {
  return std::ranges::all_of(shards, [&](const Shard& shard) {
    return shard.count == 0 || shard.holders.size() == shards.size();
  });
}

ParameterExchange::ParameterExchange(const ParameterLayout& layout, Group group,
                                     const GradientSums& gradients)
    : layout_(layout), group_(std::move(group)), gradients_(gradients) {}

std::vector<Buffer> ParameterExchange::memory() const {
  std::vector<Buffer> buffers;
  for (const Run& run : runs_of(layout_, adjacency_of(layout_, &Parameter::values))) {
    buffers.push_back(values_of(run).value());
  }
  return buffers;
}

void ParameterExchange::arrange() {
  const std::span<const Slot> slots = layout_.slots();
  Adjacency adjacency = gradients_.adjacency();
  for (std::size_t i = 0; i < adjacency.size(); ++i) {
    const DataType type = slots[i].parameter.values.type();
    if (adjacency[i] != no_slot && slots[adjacency[i]].parameter.values.type() != type)
      adjacency[i] = no_slot;
  }
  packed_ = runs_of(layout_, adjacency);
  // A trainer with its own gradient buffers lays out its parameters on purpose, so they are
  // gathered in place, in runs that are contiguous on every rank. Otherwise the runs stay as long
  // as possible, which keeps the collectives few, and a rank on which a run is not contiguous
  // stages it.
  if (layout_.has_gradients()) {
    adjacency = adjacency_of(layout_, &Parameter::values);
    keep_common(group_, adjacency);
  }
  direct_ = runs_of(layout_, adjacency);
}

/// Calls visit(values, staged) for each parameter of `run`, with its part of the staging memory.
template <class Visit>
void ParameterExchange::for_each_staged(const Run& run, Visit visit) const {
  std::size_t offset = 0;
  for (const Slot* slot : run.slots) {
    visit(slot->parameter.values, staging(run).slice(offset, slot->range.size()));
    offset += slot->range.size();
  }
}

void ParameterExchange::broadcast(Rank root) const {
  const device::Device& device = layout_.device();
  const bool sends = group_.rank() == root;
  Batch batch = group_.batch();
  for (const Run& run : packed_) {
    if (sends) {
      for_each_staged(run, [&](Buffer values, Buffer staged) { device.convert(values, staged); });
    }
    batch.broadcast(staging(run), root);
  }
  run_and_confirm(batch);
  if (sends) return;
  for (const Run& run : packed_) {
    for_each_staged(run, [&](Buffer values, Buffer staged) { device.convert(staged, values); });
  }
}

void ParameterExchange::all_gather(std::span<const Shard> shards, Mode mode) const {
  if (held_everywhere(shards)) return;
  const Rank self = group_.rank();
  const bool keeps = mode.keep_on_fault || mode.keep_copies;
  std::vector<const Run*> staged;
  std::vector<detail::ShardedBuffer> buffers;
  for (const Run& run : keeps ? packed_ : direct_) {
    std::optional<Buffer> whole = keeps ? std::nullopt : values_of(run);
    if (!whole) {
      whole = staging(*staged.emplace_back(&run));
      run.for_each_part(shards, [&](const Slot& slot, Range part, Rank owner, std::size_t offset) {
        if (owner != self) return;
        layout_.device().convert(slot.values(part), whole->slice(offset, part.size()));
      });
    }
    add_sharded_buffers(run, *whole, shards, buffers);
  }
  Batch batch = gather_from_owners(group_, buffers);
  mode.keep_on_fault ? run_and_confirm(batch) : batch.run();

  for (const Run* run : staged) {
    run->for_each_part(shards, [&](const Slot& slot, Range part, Rank owner, std::size_t offset) {
      const bool held = std::ranges::count(shards[owner].holders, self) != 0;
      if (owner == self || (held && mode.keep_copies)) return;
      layout_.device().convert(staging(*run).slice(offset, part.size()), slot.values(part));
    });
  }
}

/// The memory of the run's sums, viewed as the parameters' type. It is large enough, since no sum
/// has fewer bytes than its parameter.
Buffer ParameterExchange::staging(const Run& run) const noexcept {
  return device::buffer_at(layout_.location(), gradients_.sums(run).data(), run.count,
                           run.slots.front()->parameter.values.type());
}

/// Runs `batch`, and returns only if its results are valid. With NCCL, a rank whose peer has
/// aborted can finish with garbage and no error. Such a peer does not enter the barrier, which then
/// throws.
void ParameterExchange::run_and_confirm(Batch& batch) const {
  if (!layout_.device().collectives_may_fail_silently()) return batch.run();
  batch.start().wait();
  group_.barrier();
}

}  // namespace regroup::optimizer
