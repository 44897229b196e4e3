#include "recovery/optimizer/runs.hpp"

#include <limits>
#include <numeric>
#include <unordered_map>
#include <utility>

namespace regroup::optimizer {

Links links_of(const Layout& layout, Buffer Parameter::*memory) {
  const std::span<const Slot> slots = layout.slots();
  std::unordered_map<const void*, std::int32_t> beginning_at;
  for (std::int32_t i = 0; i < std::ssize(slots); ++i) {
    if (slots[i].range.count != 0) beginning_at.emplace((slots[i].parameter.*memory).data(), i);
  }
  Links links(slots.size(), no_link);
  for (const auto& [data, i] : beginning_at) {
    const Buffer own = slots[i].parameter.*memory;
    const auto next = beginning_at.find(own.slice(own.count(), 0).data());
    if (next != beginning_at.end() &&
        (slots[next->second].parameter.*memory).type() == own.type()) {
      links[i] = next->second;
    }
  }
  return links;
}

Links links_in_order(const Layout& layout) {
  Links links(layout.slots().size(), no_link);
  std::int32_t next = no_link;
  for (auto i = static_cast<std::int32_t>(links.size()); i-- > 0;) {
    if (layout.slots()[i].range.count != 0) links[i] = std::exchange(next, i);
  }
  return links;
}

void keep_common(const Group& group, Links& links) {
  // The greatest of a value and of its negative show whether all ranks gave the same.
  Links greatest = links;
  for (const std::int32_t link : links) greatest.push_back(-link);
  group.all_reduce(greatest, ReduceOp::max);
  for (std::size_t i = 0; i < links.size(); ++i) {
    if (greatest[i] != -greatest[links.size() + i]) links[i] = no_link;
  }
}

std::vector<Run> runs_of(const Layout& layout, const Links& links, std::size_t first,
                         std::size_t end) {
  const auto next = [&](std::size_t i) {
    const auto link = static_cast<std::size_t>(links[i]);
    return links[i] != no_link && link >= first && link < end ? link : end;
  };
  std::vector<bool> follows(end - first + 1);
  for (std::size_t i = first; i < end; ++i) follows[next(i) - first] = true;

  std::vector<Run> runs;
  for (std::size_t head = first; head < end; ++head) {
    if (follows[head - first] || layout.slots()[head].range.count == 0) continue;
    Run& run = runs.emplace_back();
    for (std::size_t i = head; i != end; i = next(i)) {
      run.slots.push_back(&layout.slots()[i]);
      run.count += run.slots.back()->range.count;
    }
  }
  return runs;
}

Buffer Spread::block_of(Rank owner) const noexcept {
  return whole.slice(std::reduce(counts.begin(), counts.begin() + owner), counts[owner]);
}

std::vector<Spread> spreads_of(const Run& run, Buffer memory, std::span<const Shard> shards) {
  std::vector<Spread> spreads;
  Rank last = std::numeric_limits<Rank>::max();
  run.for_each_part(shards, [&](const Slot&, Range, Rank owner, Range place) {
    if (owner < std::exchange(last, owner)) {
      spreads.push_back({memory.slice(place.offset, 0), std::vector<std::size_t>(shards.size())});
    }
    Spread& spread = spreads.back();
    spread.whole = spread.whole.slice(0, spread.whole.count() + place.count);
    spread.counts[owner] += place.count;
  });
  return spreads;
}

}  // namespace regroup::optimizer
