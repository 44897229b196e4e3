#include "recovery/protocol/planner/host_loss_risk.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "recovery/protocol/placement.hpp"
#include "src/base/units.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup::protocol {
namespace {

/// The first rank of a group whose members all share a host. In any other group, Placement puts the
/// copies on different hosts.
std::optional<Rank> confined_group(const View& view, const GroupRule& rule) {
  const Mesh mesh = view.mesh();
  std::vector<bool> seen(view.world());
  for (Rank rank = 0; rank < view.world(); ++rank) {
    if (seen[rank]) continue;
    bool confined = true;
    for (const Rank member : rule.members(mesh, rank)) {
      seen[member] = true;
      confined = confined && view.peer(member).host == view.peer(rank).host;
    }
    if (confined) return rank;
  }
  return std::nullopt;
}

bool is_spread(const StateDeclaration& state) {
  return state.kind == StateKind::sharded || state.kind == StateKind::per_rank;
}

/// Calls `visit` with each set of ranks that hold all the copies of some range.
void for_each_set_of_holders(const View& view, std::span<const StateDeclaration> states,
                             int replicas,
                             const std::function<void(const std::vector<Rank>&)>& visit) {
  std::set<std::pair<std::string_view, bool>> layouts;
  for (const StateDeclaration& state : states) layouts.emplace(state.group, is_spread(state));
  for (const auto& [name, spread] : layouts) {
    for (const std::vector<Rank>& group : view.mesh().groups(name)) {
      visit(group);
      if (!spread) continue;
      const Placement placement(view, group, replicas);
      for (Rank owner = 0; owner < placement.size(); ++owner) {
        std::vector<Rank> holders;
        for (const Rank holder : placement.holders(owner)) holders.push_back(group[holder]);
        visit(holders);
      }
    }
  }
}

}  // namespace

std::optional<std::string> host_loss_risk(const View& view,
                                          std::span<const StateDeclaration> states, int replicas) {
  const auto is_vacant = [](const View::Slot& slot) { return slot.peer.member == MemberId::none; };
  const auto is_elsewhere = [&](const View::Slot& slot) {
    return slot.peer.host != view.peer(0).host;
  };
  if (std::ranges::any_of(view.ranks, is_vacant) ||
      std::ranges::none_of(view.ranks, is_elsewhere)) {
    return std::nullopt;
  }
  std::set<std::string_view> groups;
  for (const StateDeclaration& state : states) {
    if (is_spread(state) && replicas == 1) {
      return fmt::format("state {} has only one copy", quote(state.name));
    }
    if (!groups.insert(state.group).second) continue;
    if (const auto rank = confined_group(view, GroupRule::parse(state.group))) {
      return fmt::format("rank {}'s group {}, and so every copy of its state {}, lies on host {}",
                         *rank, state.group, quote(state.name), quote(view.peer(*rank).host));
    }
  }
  return std::nullopt;
}

Tolerance tolerance(const View& view, std::span<const StateDeclaration> states, int replicas) {
  Tolerance least{view.world() - 1, view.world() - 1};
  for_each_set_of_holders(view, states, replicas, [&](const std::vector<Rank>& holders) {
    std::set<std::string_view> hosts;
    for (const Rank rank : holders) hosts.insert(view.peer(rank).host);
    least.members = std::min(least.members, static_cast<int>(holders.size()) - 1);
    least.hosts = std::min(least.hosts, static_cast<int>(hosts.size()) - 1);
  });
  return least;
}

bool loses_state(const View& view, std::span<const StateDeclaration> states, int replicas,
                 const std::function<bool(MemberId)>& is_gone) {
  bool is_lost = false;
  for_each_set_of_holders(view, states, replicas, [&](const std::vector<Rank>& holders) {
    const auto has_gone = [&](Rank rank) { return is_gone(view.peer(rank).member); };
    is_lost = is_lost || std::ranges::all_of(holders, has_gone);
  });
  return is_lost;
}

bool needs_absent_members(const View& view, std::span<const StateDeclaration> states, int replicas,
                          const std::function<bool(MemberId)>& is_alive,
                          const std::function<bool(MemberId)>& is_present) {
  return fits(view.shape, view.world()) &&
         loses_state(view, states, replicas, std::not_fn(is_present)) &&
         !loses_state(view, states, replicas, std::not_fn(is_alive));
}

}  // namespace regroup::protocol
