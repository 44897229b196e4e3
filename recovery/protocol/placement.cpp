#include "recovery/protocol/placement.hpp"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <unordered_map>

namespace regroup::protocol {

Range overlap(Range a, Range b) noexcept {
  const std::uint64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

std::vector<Range> subtract(Range wanted, std::vector<Range> held) {
  std::ranges::sort(held);
  std::vector<Range> missing;
  for (const Range range : held) {
    const Range before = overlap(wanted, {0, range.begin});
    if (!before.empty()) missing.push_back(before);
    wanted.begin = std::max(wanted.begin, range.end);
  }
  if (!wanted.empty()) missing.push_back(wanted);
  return missing;
}

Range shard_range(std::uint64_t count, std::uint64_t granule, int shards, int index) noexcept {
  const std::uint64_t units = (count + granule - 1) / granule;
  const auto boundary = [&](std::uint64_t i) {
    return std::min(count, (units / shards * i + std::min(i, units % shards)) * granule);
  };
  return {boundary(index), boundary(index + 1)};
}

Placement::Placement(const View& view, std::span<const Rank> group, int replicas)
    : copies_(std::min(replicas, static_cast<int>(group.size()))),
      holders_(group.size() * copies_) {
  const int ranks = size();
  std::unordered_map<std::string_view, int> numbers;
  std::vector<int> hosts;
  hosts.reserve(group.size());
  for (const Rank rank : group) {
    const auto next = static_cast<int>(numbers.size());
    hosts.push_back(numbers.try_emplace(view.ranks[rank].peer.host, next).first->second);
  }

  std::vector<Rank> ring(ranks);
  std::iota(ring.begin(), ring.end(), 0);
  std::ranges::stable_sort(ring, {}, [&](Rank rank) { return hosts[rank]; });
  const int spacing = ranks / copies_;
  for (int at = 0; at < ranks; ++at) {
    for (int copy = 0; copy < copies_; ++copy) {
      holders_[ring[at] * copies_ + copy] = ring[(at + copy * spacing) % ranks];
    }
  }
  if (numbers.size() > 1 && copies_ > 1) separate_copies(hosts);
}

void Placement::separate_copies(const std::vector<int>& hosts) {
  Rank elsewhere = 0;
  for (Rank owner = 0; owner < size(); ++owner) {
    const auto is_on_same_host = [&](Rank rank) { return hosts[rank] == hosts[owner]; };
    if (!std::ranges::all_of(holders(owner), is_on_same_host)) continue;
    do {
      elsewhere = (elsewhere + 1) % size();
    } while (is_on_same_host(elsewhere));
    holders_[(owner + 1) * copies_ - 1] = elsewhere;
  }
}

std::vector<Rank> Placement::held_by(Rank holder) const {
  std::vector<Rank> owners{holder};
  for (std::size_t i = 0; i < holders_.size(); ++i) {
    if (holders_[i] == holder && i % copies_ != 0) owners.push_back(static_cast<Rank>(i / copies_));
  }
  return owners;
}

}  // namespace regroup::protocol
