#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "recovery/protocol/view.hpp"

namespace regroup::protocol {

/// Elements of an array, from `begin` up to `end`.
struct Range {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  std::uint64_t size() const noexcept { return end - begin; }
  bool empty() const noexcept { return begin >= end; }
  auto operator<=>(const Range&) const = default;
};

/// The intersection, which may be empty.
Range overlap(Range a, Range b) noexcept;

/// The parts of `wanted` that no range of `held` covers, in order.
std::vector<Range> subtract(Range wanted, std::vector<Range> held);

/// Shard `index` of `shards`. Shards begin at multiples of `granule`, and their sizes differ by at
/// most one granule.
Range shard_range(std::uint64_t count, std::uint64_t granule, int shards, int index) noexcept;

/// Which ranks of a group hold copies of the shard that each rank owns. It is immutable.
///
/// The ranks stand in a ring, sorted by host, and a shard's copies are spaced evenly around the
/// ring. That works for any size and loads all ranks alike. It also puts the copies on different
/// hosts, unless one host has more than its share of the ranks. In that case the other hosts take
/// on extra copies, because surviving the loss of a host matters more than balance.
class Placement {
 public:
  /// `group` holds world ranks of `view`.
  Placement(const View& view, std::span<const Rank> group, int replicas);

  int size() const noexcept { return static_cast<int>(holders_.size()) / copies_; }

  /// The holders of `owner`'s shard, as ranks within the group, with `owner` first.
  std::span<const Rank> holders(Rank owner) const noexcept {
    return std::span(holders_).subspan(static_cast<std::size_t>(owner) * copies_, copies_);
  }

  /// The owners of the shards that `holder` has, with `holder` itself first.
  std::vector<Rank> held_by(Rank holder) const;

 private:
  /// Moves one copy to another host, for each shard whose copies all share a host.
  void separate_copies(const std::vector<int>& hosts);

  int copies_;
  std::vector<Rank> holders_;
};

}  // namespace regroup::protocol
