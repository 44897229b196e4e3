#pragma once

#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "recovery/protocol/messages.hpp"

namespace regroup::protocol {

/// A living member, as the planner sees it.
struct Survivor {
  const Peer* peer = nullptr;
  Rank rank = -1;                           ///< In the last view.
  const Report* report = nullptr;           ///< Null for a spare that is not ready.
  std::optional<ModelCoords> model_coords;  ///< Which it has built, or is building, its model for.
  bool invited = false;  ///< It will report without an Offer: it has had one, or is a donor.
  bool leaving = false;
  /// The rank that it has built its model for, or else the one that its launcher has told it.
  std::optional<Rank> initial_rank;
};

struct Situation {
  const Policy& policy;
  const View& view;
  Generation generation = view.generation + 1;  ///< Of the next view.
  std::optional<MeshShape> shape;               ///< Once any member has set it.
  /// Every participant of `view` that lives, each with its report, and the spares.
  std::span<const Survivor> survivors;
  Fault fault;
  bool has_stepped = false;        ///< Known from heartbeats, in case no witness is left.
  bool expects_newcomers = false;  ///< One may yet arrive, and there is time to wait for it.
  int world_limit = 0;             ///< If not 0, the most ranks that the program has work for.
  std::string stop;  ///< If not empty, why the job must stop whatever else it could do.
};

/// Provisional ranks for spares that would make the job larger, or whole. Or, before any of those,
/// word to the participants that have to reach the others' call of run() or once() first.
struct Invitations {
  std::vector<std::pair<MemberId, Offer>> offers;
};

struct Plan {
  Decision decision;  ///< With every member's transfers.
  std::string summary;
};

/// What to do once all have reported: wait for the invited, if any; carry out a plan; or end the
/// job, with nothing worth saving. A pure function.
std::variant<Invitations, Plan, End> plan(const Situation& situation);

/// For a job that is running: whether the spares that are ready would make it larger, and else whom
/// to invite so that they will.
bool can_grow(const Situation& situation);
Invitations invite_to_grow(const Situation& situation, Position position);

/// The furthest position that any survivor has committed. See Progress.
Position agreed_position(std::span<const Survivor> survivors);

}  // namespace regroup::protocol
