#pragma once

#include <span>
#include <vector>

#include "src/transport/fabric.hpp"

namespace regroup::collective {

/// Which members of a group share a machine. Members are numbered by their rank in the group. Every
/// member computes the same topology, apart from `self`. It does not change once it is built.
struct Topology {
  /// `entries` are roster indices, in the order of the group's ranks.
  Topology(const transport::Fabric& fabric, std::span<const int> entries);

  int size() const noexcept { return static_cast<int>(machine_of.size()); }
  int machines() const noexcept { return static_cast<int>(members.size()); }

  /// Whether the group uses a Tree and the hierarchical algorithms. It does not if it is on one
  /// machine, or if it has one member a machine and so few that a message from each to each is
  /// quicker than a second hop.
  bool is_hierarchical() const noexcept;

  /// The members of each machine, ascending. Machines are numbered in the order of their first
  /// member.
  std::vector<std::vector<int>> members;
  std::vector<int> machine_of;  ///< The machine of each member.
  int self = 0;
  bool contiguous = true;  ///< Whether the ranks of each machine are consecutive.
};

}  // namespace regroup::collective
