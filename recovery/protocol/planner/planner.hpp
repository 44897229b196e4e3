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
  Rank rank = -1;                           ///< Its rank in the last view, or -1.
  const Report* report = nullptr;           ///< Null for a spare that is not ready.
  std::optional<ModelCoords> model_coords;  ///< What it has built its model for, or is building.
  bool invited = false;  ///< It needs no Offer to report: it has had one, or is a participant.
  bool leaving = false;
  /// The rank that it has built its model for, or else the rank that its launcher gave it.
  std::optional<Rank> initial_rank;
};

/// All that the planner decides by.
struct Situation {
  const Policy& policy;
  const View& view;
  Generation generation = view.generation + 1;  ///< The number for the next view.
  std::optional<MeshShape> shape;               ///< Empty until a member has declared the mesh.
  /// Every living participant of `view`, each with its report, and the spares.
  std::span<const Survivor> survivors;
  Fault fault;
  bool has_stepped = false;  ///< Known from heartbeats, in case no member that stepped is left.
  bool expects_newcomers = false;  ///< A new process may yet join, and there is time to wait.
  int world_limit = 0;             ///< If not 0, the most ranks that the program has work for.
  std::string stop;           ///< If not empty, why the job must stop whatever else it could do.
  bool has_launchers = true;  ///< They hold the snapshots of dead members.
};

/// The offers that must be answered before a decision. They give provisional ranks to spares that
/// would fill or grow the job. Or, before any of those, they send participants on to the call of
/// run() or once() that the others have already begun.
struct Invitations {
  std::vector<std::pair<MemberId, Offer>> offers;
};

struct Plan {
  Decision decision;  ///< It has the transfers of all members.
  std::string summary;
};

/// Says what to do once all participants have reported: wait for spares, after sending the
/// invitations if there are any; carry out a plan; or end the job, because nothing is worth saving.
/// A pure function.
std::variant<Invitations, Plan, End> plan(const Situation& situation);

/// For a running job: whether the spares that are ready would make it larger.
bool can_grow(const Situation& situation);
/// For a running job: the spares that would make it larger, and have yet to be invited.
Invitations invite_to_grow(const Situation& situation, Position position);
/// For a running job with Options::warm_spares: sends idle spares to build a part of the model
/// each, the parts with the fewest spares first. An idle spare can still take any rank, so none is
/// sent unless every part then has one.
Invitations invite_to_warm_up(const Situation& situation, Position position);

/// The furthest position that any survivor has committed. See Progress.
Position agreed_position(std::span<const Survivor> survivors);

}  // namespace regroup::protocol
