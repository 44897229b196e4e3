#include "recovery/optimizer/runs.hpp"

#include <limits>
#include <unordered_map>
#include <utility>

namespace regroup::optimizer {

Adjacency adjacency_of(const ParameterLayout& layout, Buffer Parameter::*memory) {
  const std::span<const Slot> slots = layout.slots();
  std::unordered_map<const void*, std::int32_t> beginning_at;
  for (std::int32_t i = 0; i < std::ssize(slots); ++i) {
    if (!slots[i].range.empty()) beginning_at.emplace((slots[i].parameter.*memory).data(), i);
  }
  Adjacency adjacency(slots.size(), no_slot);
  for (const auto& [data, i] : beginning_at) {
    const Buffer own = slots[i].parameter.*memory;
    const auto next = beginning_at.find(own.slice(own.count(), 0).data());
    if (next != beginning_at.end() &&
        (slots[next->second].parameter.*memory).type() == own.type()) {
      adjacency[i] = next->second;
    }
  }
  return adjacency;
}

Adjacency adjacency_in_order(const ParameterLayout& layout) {
  Adjacency adjacency(layout.slots().size(), no_slot);
  std::int32_t next = no_slot;
  for (auto i = static_cast<std::int32_t>(adjacency.size()); i-- > 0;) {
    if (!layout.slots()[i].range.empty()) adjacency[i] = std::exchange(next, i);
  }
  return adjacency;
}

void keep_common(const Group& group, Adjacency& adjacency) {
  // The maximum of -x is -min(x). So one all_reduce gives both the greatest and the least of each
  // entry, which are equal only if all ranks agree.
  Adjacency greatest = adjacency;
  for (const std::int32_t follower : adjacency) greatest.push_back(-follower);
  group.all_reduce(greatest, ReduceOp::max);
  for (std::size_t i = 0; i < adjacency.size(); ++i) {
    if (greatest[i] != -greatest[adjacency.size() + i]) adjacency[i] = no_slot;
  }
}

std::vector<Run> runs_of(const ParameterLayout& layout, const Adjacency& adjacency,
                         std::size_t first, std::size_t end) {
  const auto next = [&](std::size_t i) {
    const auto follower = static_cast<std::size_t>(adjacency[i]);
    return adjacency[i] != no_slot && follower >= first && follower < end ? follower : end;
  };
  std::vector<bool> follows(end - first + 1);
  for (std::size_t i = first; i < end; ++i) follows[next(i) - first] = true;

  std::vector<Run> runs;
  for (std::size_t head = first; head < end; ++head) {
    if (follows[head - first] || layout.slots()[head].range.empty()) continue;
    Run& run = runs.emplace_back();
    for (std::size_t i = head; i != end; i = next(i)) {
      run.slots.push_back(&layout.slots()[i]);
      run.count += run.slots.back()->range.size();
    }
  }
  return runs;
}

void add_sharded_buffers(const Run& run, Buffer memory, std::span<const Shard> shards,
                         std::vector<detail::ShardedBuffer>& buffers) {
  Rank last = std::numeric_limits<Rank>::max();
  run.for_each_part(shards, [&](const Slot&, Range part, Rank owner, std::size_t offset) {
    if (owner < std::exchange(last, owner)) {
      buffers.push_back({memory.slice(offset, 0), std::vector<std::size_t>(shards.size())});
    }
    auto& [whole, counts] = buffers.back();
    whole = whole.slice(0, whole.count() + part.size());
    counts[owner] += part.size();
  });
}

}  // namespace regroup::optimizer
