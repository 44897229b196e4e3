#pragma once

#include <map>
#include <optional>
#include <string>

#include "recovery/protocol/coordinator/effects.hpp"
#include "recovery/protocol/coordinator/membership.hpp"
#include "recovery/protocol/coordinator/phase.hpp"

namespace regroup::protocol {

/// Decides when the launchers start all workers again, from a checkpoint: for an operator who has
/// new code, for a program that cannot change its size in process, and for a roll-back into a call
/// that the program has left. The job then ends with an End that has a Restart, and the driver puts
/// a new coordinator in this one's place. Part of the Coordinator.
class FullRestarts {
 public:
  /// `outlives_workers` says that the coordinator runs in no worker's process.
  FullRestarts(const Policy& policy, const CoordinatorState& state, const Membership& members,
               Effects& out, bool outlives_workers)
      : policy_(policy),
        state_(state),
        members_(members),
        out_(out),
        outlives_workers_(outlives_workers) {}

  /// For the coordinator that follows a restart.
  void follow(const Restart& restart) { followed_ = restart; }
  /// Turns away a worker that was started for the job's size before the last restart.
  std::optional<End> redirect(const Hello& hello) const;

  // While the job is running.

  /// For Command::Verb::restart_all.
  Answer request();
  bool is_requested() const noexcept { return is_requested_; }
  /// Whether a restart is wanted at the next step boundary: by the operator, or so as to grow.
  bool wants_boundary(Time now);
  /// Whether the job would shrink by a restart, if it could not replace a lost rank.
  bool can_resize() const { return members_.most_restart_size() > 0 && size_for_all() > 0; }

  // Once all participants have reported.

  /// The restart that wants_boundary() has asked for, if the ranks have a snapshot. If they have
  /// none but the job has a folder, this sets `stop`, so that the restart follows an emergency
  /// checkpoint.
  std::optional<End> at_boundary(const GenerationEnd& ending, std::string& stop);
  /// Takes the planner's choice. If that gives up because ranks are missing, returns a restart at a
  /// smaller size, or arranges for one after the emergency checkpoint.
  std::optional<End> instead_of(const std::variant<std::monostate, Plan, End>& choice);
  /// The restart that was to follow the emergency checkpoint, if any.
  std::optional<End> after_saving() const { return state_.stopping ? std::nullopt : after_saving_; }
  /// Answers a member's End that asks for a restart.
  End answer(End asked) const;

  /// Each member's own End, given the job's.
  std::map<MemberId, End> address(const End& end) const;
  /// How many workers start again. Any ranks beyond them are left to replacements.
  int staying() const;

 private:
  std::string why_impossible() const;
  int size_for_all() const;
  int same_size() const;
  bool have_snapshot() const;
  End restart(int world, const std::string& why) const;

  const Policy& policy_;
  const CoordinatorState& state_;
  const Membership& members_;
  Effects& out_;
  const bool outlives_workers_;

  std::optional<Restart> followed_;
  bool is_requested_ = false;
  bool may_grow_ = true;
  std::optional<Time> spare_since_;  ///< Since when there have been spares to grow with.
  std::optional<End> after_saving_;
};

}  // namespace regroup::protocol
