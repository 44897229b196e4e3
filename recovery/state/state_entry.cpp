#include "recovery/state/state_entry.hpp"

#include <algorithm>

#include "src/base/check.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup {

using namespace protocol;

void StateEntry::lay_out(const View& view, int self, int replicas) {
  wanted.clear();
  mirror_holders.clear();
  mirrors.clear();
  shards.clear();
  copies.clear();
  if (self >= view.world()) return;  // A participant with no rank only donates.

  group = GroupRule::parse(declaration.group).members(view.mesh(), self);
  rank = std::find(group.begin(), group.end(), self) - group.begin();
  if (is_sharded()) {
    lay_out_shards(Placement(view, group, replicas));
  } else if (is_per_rank()) {
    lay_out_mirrors(Placement(view, group, replicas), view);
  } else {
    wanted.push_back({no_stable_id, {0, memory.count()}});
  }
}

void StateEntry::lay_out_shards(const Placement& placement) {
  const auto range_of = [&](Rank owner) {
    return shard_range(declaration.count, declaration.granule, placement.size(), owner);
  };
  for (Rank owner = 0; owner < placement.size(); ++owner) {
    const std::span<const Rank> holders = placement.holders(owner);
    const Range range = range_of(owner);
    shards.push_back({range.begin, range.size(), {holders.begin(), holders.end()}});
  }
  for (const Rank owner : placement.held_by(rank)) {
    wanted.push_back({no_stable_id, range_of(owner)});
    copies.push_back({owner, range_of(owner).begin});
  }
}

void StateEntry::lay_out_mirrors(const Placement& placement, const View& view) {
  const auto extent_of = [&](Rank owner) {
    return Extent{view.ranks[group[owner]].stable_id.number, {0, memory.count()}};
  };
  wanted.push_back(extent_of(rank));
  for (const Rank holder : placement.holders(rank).subspan(1)) {
    mirror_holders.push_back(group[holder]);
  }
  for (const Rank owner : placement.held_by(rank)) {
    if (owner != rank) mirrors.push_back({group[owner], make_replica_range(extent_of(owner))});
  }
}

void StateEntry::settle() {
  replica_ranges.remove_if([&](const ReplicaRange& replica) {
    const auto matches = [&](const Extent& extent) { return is_same(extent, replica.extent()); };
    const auto is_for_mirror = [&](const Mirror& mirror) { return matches(mirror.next.extent()); };
    return std::ranges::none_of(wanted, matches) && std::ranges::none_of(mirrors, is_for_mirror);
  });
  for (std::size_t index = 0; index < copies.size(); ++index) {
    const ReplicaRange* replica = held(index);
    REGROUP_CHECK(replica != nullptr);
    copies[index].values = replica->outline(replica->range());
  }
}

ReplicaRange* StateEntry::find(const Extent& extent) {
  const auto found =
      std::find_if(replica_ranges.begin(), replica_ranges.end(),
                   [&](const ReplicaRange& replica) { return is_same(replica.extent(), extent); });
  return found == replica_ranges.end() ? nullptr : &*found;
}

ReplicaRange StateEntry::make_replica_range(const Extent& extent) const {
  if (is_in_place()) return {extent, memory, checksums};
  if (!external_storages.empty()) {
    return {extent, ExternalStorage(extent.range, declaration.type, external_storages), checksums};
  }
  // Shards lie where the caller has asked. Saved copies and mirrors always lie on the host.
  return {extent, declaration.type, is_sharded() ? device::location_of(memory) : std::nullopt,
          checksums};
}

void StateEntry::fit(ReplicaRange& replica, std::uint64_t count) const {
  if (replica.range().size() != count)
    replica = make_replica_range({replica.extent().stable_id, {0, count}});
}

void StateEntry::fit_memory(std::uint64_t count) {
  if (memory.count() == count) return;
  const Buffer given = resize(count);
  require(given.count() == count && given.type() == declaration.type,
          "state '{}' was to be resized to {} x {}, but got {} x {}", declaration.name, count,
          to_string(declaration.type), given.count(), to_string(given.type()));
  memory = given;
}

ReplicaRange& StateEntry::renew(std::uint64_t count) {
  Extent& own = wanted.front();
  replica_ranges.remove_if(
      [&](const ReplicaRange& replica) { return is_same(replica.extent(), own); });
  if (is_in_place()) fit_memory(count);
  own.range = {0, count};
  return replica_ranges.emplace_back(make_replica_range(own));
}

ResizableState::ResizableState(std::shared_ptr<StateEntry> entry) noexcept
    : entry_(std::move(entry)) {}

void ResizableState::assign(Buffer memory) const {
  StateEntry& entry = *entry_;
  const std::string& name = entry.declaration.name;
  require(memory.type() == entry.declaration.type && memory.count() <= max_state_count &&
              (memory.data() != nullptr || memory.count() == 0),
          "state '{}' needs memory for at most 2^48 x {}", name, to_string(entry.declaration.type));
  ReplicaRange* in_place = entry.is_in_place() ? entry.held(0) : nullptr;
  const bool was_whole = in_place != nullptr && in_place->is_whole();
  // Switch to the new memory even if the call is refused below, since the old memory may be gone.
  entry.memory = memory;
  if (in_place == nullptr) return;
  ReplicaRange& replica = entry.renew(memory.count());
  require(entry.updating, "state '{}' can only be resized in an update", name);
  if (was_whole) replica.compute_checksums();
}

}  // namespace regroup
