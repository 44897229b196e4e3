#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "recovery/protocol/declaration.hpp"
#include "recovery/protocol/view.hpp"

namespace regroup::protocol {

/// Explains why the loss of one host would destroy the last copy of some state. Empty if it would
/// not, or if the job has only one host.
std::optional<std::string> host_loss_risk(const View& view,
                                          std::span<const StateDeclaration> states, int replicas);

/// How many members, or how many hosts, can be lost at once in the worst case, with a copy of all
/// state left.
struct Tolerance {
  int members = 0;
  int hosts = 0;

  bool operator==(const Tolerance&) const = default;
};

Tolerance tolerance(const View& view, std::span<const StateDeclaration> states, int replicas);

/// Whether some state has all of its copies on members that are gone.
bool loses_state(const View& view, std::span<const StateDeclaration> states, int replicas,
                 const std::function<bool(MemberId)>& is_gone);

/// Whether the living members have a copy of all state, but those of them that are present do not.
/// False if the view's shape does not fit its size.
bool needs_absent_members(const View& view, std::span<const StateDeclaration> states, int replicas,
                          const std::function<bool(MemberId)>& is_alive,
                          const std::function<bool(MemberId)>& is_present);

}  // namespace regroup::protocol
