#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "recovery/protocol/coordinator/effects.hpp"
#include "recovery/protocol/coordinator/link_checker.hpp"
#include "recovery/protocol/coordinator/membership.hpp"
#include "recovery/protocol/coordinator/phase.hpp"

namespace regroup::protocol {

/// Finds the members that are silent or have missed a deadline, knows which members the job cannot
/// lose, and says when excluded members are certain to be out. Part of the Coordinator.
///
/// Eviction is a means for the job to go on. It is no such means if it loses committed steps or
/// most of the members, so in those cases the silent get much longer than the heartbeat timeout.
class FailureDetector {
 public:
  /// The moment from which the next view is safe from the members that have been excluded.
  struct Fence {
    Time at{};
    /// No rank of the generation has reported, so the excluded ranks may be training on together.
    bool may_be_training = false;
  };

  FailureDetector(const Policy& policy, const CoordinatorState& state, const Membership& members,
                  LinkChecker& links, Effects& out)
      : policy_(policy), state_(state), members_(members), links_(links), out_(out) {}

  // What the job has to lose.

  /// A member has committed this step.
  void note_step(std::int64_t step, Time now);
  std::int64_t furthest_step() const noexcept { return furthest_step_; }

  /// Until a repair is complete, the copies of the state still lie as they did in `previous`.
  void begin_repair(View previous) {
    if (!view_before_repair_) view_before_repair_ = std::move(previous);
  }
  void end_repair() { view_before_repair_.reset(); }

  /// Whether the job has committed steps, and would have no copy of some state without `ids`.
  bool hold_last_copy(const std::set<MemberId>& ids) const;

  /// How long the job waits for silent members that it cannot do without: about as long as the
  /// steps since the last checkpoint have taken.
  Duration outage_timeout() const;

  // Deadlines.

  /// The members to evict because their heartbeats have stopped.
  std::vector<Exclusion> find_silent(bool has_lease_store, Time now);
  /// The spares that have not reported after an Offer, and the members whose saving has stalled.
  std::vector<Exclusion> find_overdue(Phase phase, Time phase_began, Time now) const;

  /// Whether silent members are being waited for. Any other deadline would fall on them, so none
  /// may be enforced.
  bool is_waiting(Time now) const noexcept { return now < waiting_until_; }
  /// See CoordinatorRole::stands_aside().
  bool stands_aside() const noexcept { return stands_aside_; }

  /// Whether members that held a last copy were given up while they may be alive. They may have
  /// saved their part of the state, so the others should save theirs.
  bool has_abandoned_copies() const noexcept { return has_abandoned_copies_; }
  void note_abandoned_copy() noexcept { has_abandoned_copies_ = true; }

  // Fencing.

  /// An excluded participant may believe until `lease_expiry` that it is still a member. That lease
  /// lasts one heartbeat timeout from the last contact, and has nothing to do with the lease store.
  void add_unfenced(MemberId id, Rank rank, Time lease_expiry) {
    unfenced_[id] = {lease_expiry, rank >= 0};
  }
  void note_death(MemberId id) { unfenced_.erase(id); }
  void clear_unfenced() { unfenced_.clear(); }
  bool has_unfenced() const noexcept { return !unfenced_.empty(); }
  Fence fence() const;

  /// Asks the driver, and a member on the same machine, to kill an excluded member's process.
  void request_kill(const Peer& peer, Time now);

 private:
  struct UnfencedMember {
    Time lease_expiry{};
    bool had_rank = false;
  };

  struct TimedStep {
    std::int64_t step = 0;
    Time at{};
  };

  Duration silence_limit(const Member& member) const;

  const Policy& policy_;
  const CoordinatorState& state_;
  const Membership& members_;
  LinkChecker& links_;
  Effects& out_;

  std::int64_t furthest_step_ = 0;
  Time furthest_step_at_{};
  std::optional<TimedStep> first_step_;  ///< The first that this coordinator has learnt of.
  std::optional<View> view_before_repair_;
  Time waiting_until_{};
  bool stands_aside_ = false;
  bool has_abandoned_copies_ = false;
  std::map<MemberId, UnfencedMember> unfenced_;
};

}  // namespace regroup::protocol
