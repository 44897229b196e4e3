#pragma once

#include <span>
#include <vector>

#include "src/transport/fabric.hpp"

namespace regroup::collective {

/// Who in a group shares memory with whom. The same on every member.
struct Topology {
  /// `entries` are roster indices, in the order of the group's ranks.
  Topology(const transport::Fabric& fabric, std::span<const int> entries);

  int size() const noexcept { return static_cast<int>(machine_of.size()); }
  int machines() const noexcept { return static_cast<int>(members.size()); }

  /// Whether the group needs a Tree and Relays. If not, it is on one machine, or has so few members
  /// that a message from each to each is quicker than a second hop.
  bool is_hierarchical() const noexcept;

  std::vector<std::vector<int>> members;  ///< Of each machine, in the order of their first.
  std::vector<int> machine_of;
  int self = 0;
  bool contiguous = true;  ///< Listing `members` gives rank order.
};

}  // namespace regroup::collective
