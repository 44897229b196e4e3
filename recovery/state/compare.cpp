#include "recovery/state/compare.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

#include "src/base/checksum.hpp"

namespace regroup {
namespace {

using Digests = std::vector<std::int64_t>;

/// The states that are the same on every rank of their group, by the group's name. A model can have
/// tens of thousands of tensors, so all states of a group are compared in one operation.
std::map<std::string, std::vector<StateEntry*>> whole_states_by_group(StateTable& table) {
  std::map<std::string, std::vector<StateEntry*>> groups;
  for (const auto& entry : table.entries()) {
    if (entry->is_sharded() || entry->is_per_rank() || entry->group.size() <= 1) continue;
    groups[entry->declaration.group].push_back(entry.get());
  }
  return groups;
}

/// For each shard that this member holds, the digests of all its holders.
std::vector<Digests> gather_shard_digests(StateEntry& entry, const Group& group) {
  std::vector<Digests> all(entry.wanted.size());
  Digests own;
  for (std::size_t index = 0; index < all.size(); ++index) {
    own.push_back(static_cast<std::int64_t>(entry.held(index)->digest()));
  }

  // Two ranks may share several shards, so both must go through them in the same order.
  std::vector<std::size_t> order(all.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t index) { return entry.copies[index].owner; });
  Batch batch = group.batch();
  for (const std::size_t index : order) {
    const std::vector<Rank>& holders = entry.shards[entry.copies[index].owner].holders;
    all[index].assign(holders.size(), own[index]);
    for (std::size_t i = 0; i < holders.size(); ++i) {
      if (holders[i] == entry.rank) continue;
      batch.send({&own[index], 1}, holders[i]).recv({&all[index][i], 1}, holders[i]);
    }
  }
  batch.run();
  return all;
}

/// Adds a Difference to `found` unless all `digests` are equal. They are the digests of all copies
/// of `replica`, including this member's.
void judge(StateEntry& entry, ReplicaRange& replica, Digests digests,
           std::vector<Difference>& found) {
  using enum Difference::Verdict;
  const auto own = static_cast<std::int64_t>(replica.digest());
  if (std::ranges::count(digests, own) == std::ssize(digests)) return;
  // If any value has a majority, it is the median.
  const auto middle = digests.begin() + std::ssize(digests) / 2;
  std::ranges::nth_element(digests, middle);
  const bool has_majority = 2 * std::ranges::count(digests, *middle) > std::ssize(digests);
  found.push_back({&entry, &replica,
                   !has_majority    ? disputed
                   : *middle == own ? upheld
                                    : outvoted});
}

void compare_whole_states(std::span<StateEntry* const> entries, const Group& group,
                          std::vector<Difference>& found) {
  Digests own;
  for (StateEntry* entry : entries)
    own.push_back(static_cast<std::int64_t>(entry->held(0)->digest()));

  // Usually all ranks agree, which one small all_reduce shows: the maximum of ~x is ~min(x), so it
  // gives both the greatest and the least summary.
  const auto summary = static_cast<std::int64_t>(checksum(own.data(), own.size() * sizeof own[0]));
  std::array extremes{summary, ~summary};
  group.all_reduce(extremes, ReduceOp::max);
  if (extremes[0] == ~extremes[1]) return;

  Digests all(own.size() * group.size());
  group.all_gather(own, all);
  for (std::size_t index = 0; index < entries.size(); ++index) {
    Digests copies;
    for (std::size_t at = index; at < all.size(); at += own.size()) copies.push_back(all[at]);
    judge(*entries[index], *entries[index]->held(0), std::move(copies), found);
  }
}

}  // namespace

std::vector<Difference> compare_copies(StateTable& table, const GroupOf& group_of) {
  std::vector<Difference> found;
  for (const auto& [name, entries] : whole_states_by_group(table)) {
    compare_whole_states(entries, group_of(name), found);
  }
  for (const auto& entry : table.entries()) {
    if (!entry->is_sharded()) continue;
    std::vector<Digests> digests = gather_shard_digests(*entry, group_of(entry->declaration.group));
    for (std::size_t index = 0; index < digests.size(); ++index) {
      judge(*entry, *entry->held(index), std::move(digests[index]), found);
    }
  }
  return found;
}

bool are_separate_faults(const ReplicaRange& replica, const Group& holders) {
  constexpr std::size_t word = 8;  // What one fault can hit, and the largest element.
  const protocol::Range bad = replica.bad(replica.range()).front();
  std::array least{static_cast<std::int64_t>(bad.begin), replica.has_lost_pages() ? 0L : 1L};
  holders.all_reduce(least, ReduceOp::min);
  if (least[1] == 0) return true;

  // The first block that is bad anywhere is sample enough.
  const auto begin = static_cast<std::uint64_t>(least[0]);
  const protocol::Range block = overlap(replica.range(), {begin, begin + ReplicaRange::block});
  std::vector<std::uint8_t> low(ReplicaRange::block * word);
  if (!block.empty()) replica.read(block, {low.data(), block.size(), replica.values().type()});
  std::vector<std::uint8_t> high = low;
  holders.all_reduce(low, ReduceOp::min);
  holders.all_reduce(high, ReduceOp::max);
  const std::size_t differing = std::inner_product(low.begin(), low.end(), high.begin(), 0UL,
                                                   std::plus(), std::not_equal_to());
  return differing > 0 && differing <= word;
}

}  // namespace regroup
